"""`torch.cuda` for the emulated devices. A CPU build lacks its C functions, but has those of `torch.accelerator`."""

import contextlib
import ctypes
import time
import types

import torch
import torch._dynamo  # which would look for Triton and real streams if it saw a GPU while being imported
from torch import accelerator

from tests.emulated_cuda import library

assert torch.version.cuda is None, "The emulated devices need torch's CPU build."
generator = torch.Generator()
library.emulated_set_generator(ctypes.c_void_p(generator._cdata))
library.emulated_allocated.restype = library.emulated_most_allocated.restype = ctypes.c_size_t
_resize_on_host = torch.UntypedStorage.resize_


def _index(device):
    return torch.cuda._get_device_index(device, optional=True)


def _new_storage(kind, *arguments, **keywords):
    if torch.device(keywords.get("device") or "cpu").type != "cuda":
        return torch._C.StorageBase.__new__(kind, *arguments, **keywords)
    return torch.empty(*arguments or [0], dtype=torch.uint8, **keywords).untyped_storage()


def _resize(storage, size):
    if storage.device.type != "cuda":
        return _resize_on_host(storage, size)
    library.emulated_resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


@contextlib.contextmanager
def _on_stream(stream):
    before = accelerator.current_stream()
    accelerator.set_stream(stream)
    try:
        yield
    finally:
        accelerator.set_stream(before)


def copies_in_background():
    """Between the host and a device, on other streams than the default one, and not yet waited for."""
    return library.emulated_copies_in_background()


class Device(accelerator.device_index):
    def __init__(self, device):
        super().__init__(None if device is None else _index(device))


class Event(torch.Event):
    def __new__(cls, *_, **__):
        return super().__new__(cls, "cuda")

    def record(self, stream=None):
        super().record(stream or accelerator.current_stream())
        self.seconds = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.seconds - self.seconds)


def _histc(values, *arguments):
    """CUDA's also counts whole numbers, as transformers' routers ask."""
    return torch.ops.aten.histc.out(
        values.double(), *arguments, out=values.new_empty(0, dtype=torch.double)
    ).to(values.dtype)


_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("histc", _histc, "CUDA")
torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = _new_storage, _resize
vars(torch.cuda).update(
    _lazy_init=lambda: None,
    is_available=lambda: True,
    is_initialized=lambda: True,
    is_bf16_supported=lambda *_, **__: True,
    is_current_stream_capturing=lambda: False,
    get_device_capability=lambda device=None: (9, 0),
    get_device_properties=lambda device=None: types.SimpleNamespace(
        name="emulated", major=9, minor=0, memory_clock_rate=0, memory_bus_width=0
    ),
    empty_cache=lambda: None,
    device_count=lambda: 2,
    current_device=accelerator.current_device_index,
    set_device=lambda device: accelerator.set_device_index(_index(device)),
    device=Device,
    current_stream=lambda device=None: accelerator.current_stream(device),
    synchronize=lambda device=None: accelerator.synchronize(device),
    Event=Event,
    Stream=torch.Stream,
    stream=_on_stream,
    memory_allocated=lambda device=None: library.emulated_allocated(_index(device)),
    max_memory_allocated=lambda device=None: library.emulated_most_allocated(_index(device)),
    reset_peak_memory_stats=lambda device=None: library.emulated_reset_most_allocated(_index(device)),
    default_generators=(generator, generator),
    manual_seed=generator.manual_seed,
    manual_seed_all=generator.manual_seed,
    get_rng_state=lambda device=None: generator.get_state(),
    set_rng_state=lambda state, device=None: generator.set_state(state),
    set_sync_debug_mode=lambda mode: library.emulated_forbid_waits(mode in (2, "error")),
)
