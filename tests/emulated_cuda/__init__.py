"""Importing this, before torch, gives torch's CPU build two CUDA devices: `pytest -p tests.emulated_cuda -m gpu`.

- Tensors are on `cuda:0` or `cuda:1`, and mixing devices raises. Each thread has its own current device.
- Backward, and so every hook, runs on autograd's thread for the device.
- New memory holds NaN, and using freed memory raises.
- The devices share a random generator, which is not the CPU's.
- A copy to the host that does not block arrives only when the host waits for it: for the device, or for a later event
  of its stream. Writing to pinned memory before then, while the device copies from it, raises.
- `torch.cuda.memory_allocated` and its peak count the bytes of the tensors, but not what a kernel needs inside.
- Under `torch.cuda.set_sync_debug_mode("error")`, whatever makes the host wait raises.

It shows neither the order of kernels on several streams nor speed, and the kernels are the CPU's. The pool's
NCCL is `tests/strict_nccl.py`.
"""

import ctypes
import importlib.metadata
import os
import pathlib
import re
import subprocess
import sys
import zlib

import pytest

SOURCE = pathlib.Path(__file__).with_name("device.cpp")


def _compiled():
    torch = importlib.metadata.distribution("torch")
    home, key = torch.locate_file("torch"), zlib.crc32(SOURCE.read_bytes() + torch.version.encode())
    library = SOURCE.parent / "__pycache__" / f"device-{key:08x}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        compiling = ["-std=c++20", "-fPIC", "-DAT_PER_OPERATOR_HEADERS", f"-I{home}/include", SOURCE]
        linking = ["-shared", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run([os.environ.get("CXX", "c++"), *compiling, *linking, "-o", partial], check=True)
        partial.replace(library)
    return library


def pytest_runtest_setup(item):
    if "on-one-gpu" in item.name or "gloo" in item.name:
        pytest.skip("gloo cannot carry an emulated device's tensors")
    if item.path.name == "test_memory.py":
        pytest.skip("the stand-in for NCCL keeps what is in flight")
    if item.get_closest_marker("scripts"):
        pytest.skip("needs a real GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if missing := re.search(r"Could not run '(\S+)' with arguments from the '\w*CUDA'", str(error)):
            pytest.skip(f"{missing[1]} has no kernel for the CPU")
        raise


assert "torch" not in sys.modules, "torch asks for CUDA once, when it is imported."
library = ctypes.CDLL(_compiled(), ctypes.RTLD_GLOBAL)
for module in ("api", "batch_norm"):
    importlib.import_module(f"{__name__}.{module}")
