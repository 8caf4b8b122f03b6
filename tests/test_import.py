"""Importing shardwise, any of its packages or a plugin changes nothing else in the process."""

import subprocess
import sys

import pytest

PROGRAM = """
import ast, atexit, contextlib, importlib, importlib.util, logging, os, pathlib, signal, threading, warnings

root = pathlib.Path(importlib.util.find_spec("shardwise").origin).parent
files = {
    ".".join(["shardwise", *path.relative_to(root).with_suffix("").parts]).removesuffix(".__init__"): path
    for folder, _, names in os.walk(root, followlinks=True)
    for path in (pathlib.Path(folder, name) for name in names if name.endswith(".py") and name != "__main__.py")
}
# What other packages do when they are imported is not ours, so they go first.
for name, path in list(files.items()):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import | ast.ImportFrom) and "shardwise" not in (line := ast.unparse(node)):
            if "torch_xla" not in line:
                with contextlib.suppress(ImportError):
                    exec(line, {})
with contextlib.suppress(ImportError):
    import pytorch_lightning  # which the plugin registers with too

import torch
from torch._dynamo import config
from torch.nn.modules import module
from torch.optim import optimizer


def state():
    return {
        "aten kernels": sorted(torch.library._impls),
        "warnings filters": list(warnings.filters),
        "safe globals": set(torch.serialization.get_safe_globals()),
        "the compiler's subclasses": set(config.nontraceable_tensor_subclasses),
        "global hooks": [len(table) for owner in (module, optimizer) for key, table in vars(owner).items()
                         if key.startswith("_global_") and isinstance(table, dict)],
        "methods": [dict(vars(kind)) for kind in (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)],
        "exit handlers": (atexit._ncallbacks(), len(threading._threading_atexits)),
        "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "environment": dict(os.environ),
        "threads": (threading.active_count(), torch.get_num_threads()),
        "random state": torch.get_rng_state().tolist(),
        "logging": (logging.root.level, list(logging.root.handlers)),
    }


before, imported = state(), 0
for name in sorted(files):
    if ".xla" not in name:
        with contextlib.suppress(ImportError):  # of a host that is not installed
            importlib.import_module(name)
            imported += 1
    after = state()
    for key in before:
        if before[key] != after[key]:
            print(f"importing {name} changes the {key} to {after[key]!r:.300}")
    before = after
assert imported > len(files) / 2
"""


@pytest.mark.scripts
@pytest.mark.cold
def test_importing_changes_nothing_in_the_process():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=150)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
