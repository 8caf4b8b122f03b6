"""What travels from the launcher to a rank, and what the rank does with it.

A rank does not import the user's script again. The script therefore needs no `__main__` guard and may be a
notebook, but what its top level would set on each rank under torchrun must be carried over, as `Settings`.
"""

import atexit
import contextlib
import dataclasses
import faulthandler
import importlib
import io
import operator
import os
import pickle
import signal
import sys
import threading
import types
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from shardwise.engines import registry
from shardwise.engines.checkpoint.background import wait_for_all
from shardwise.engines.compat.distributed import chosen_default_device
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.launch.failures import Failure
from shardwise.engines.ranks import randomness
from shardwise.engines.ranks.preemption import Preempted

#: Attributes below `torch.backends`. Setting one changes those after it, so the order matters.
_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.benchmark_limit",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "mkldnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


@dataclasses.dataclass
class Settings:
    default_dtype: torch.dtype
    default_device: torch.device | None
    deterministic: bool
    warn_only: bool
    matmul_precision: str
    flags: dict[str, Any]
    attention_kernels: dict[str, bool]
    random: tuple[int, randomness.RandomState] | None
    plugins: list[str]
    parallelisms: dict[str, tuple[Any, tuple[str, ...]]]

    @classmethod
    def capture(cls) -> "Settings":
        # A seed that torch drew has 64 random bits. Ranks of an unseeded script must draw differently.
        seeded = torch.initial_seed() < 2**32
        matmul_precision = "highest"
        with contextlib.suppress(RuntimeError):  # it has no answer once `fp32_precision` was set per backend
            matmul_precision = torch.get_float32_matmul_precision()
        cuda = torch.backends.cuda
        return cls(
            default_dtype=torch.get_default_dtype(),
            default_device=chosen_default_device(),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            matmul_precision=matmul_precision,
            flags={path: value for path in _FLAGS if (value := _flag(path)) is not None},
            attention_kernels={name: getattr(cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS},
            random=(torch.initial_seed(), randomness.capture(only_torch=True)) if seeded else None,
            plugins=[name for name in list(sys.modules) if name.rpartition(".")[0] == "shardwise.plugins"],
            parallelisms=registry.registered_classes(),
        )

    def restore(self) -> None:
        torch.set_default_dtype(self.default_dtype)
        if self.deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self.warn_only)
        if self.matmul_precision != "highest":
            torch.set_float32_matmul_precision(self.matmul_precision)
        for path, value in self.flags.items():
            if _flag(path) != value:  # torch refuses to read a flag that was set in both its old and new way
                owner, _, name = f"backends.{path}".rpartition(".")
                setattr(operator.attrgetter(owner)(torch), name, value)
        for name, enabled in self.attention_kernels.items():
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)
        for name, (parallelism, aliases) in self.parallelisms.items():
            if name not in registry.engine_names():
                registry.register_parallelism(name, parallelism, aliases=aliases)
        for plugin in self.plugins:  # importing one registers its strategy names
            importlib.import_module(plugin)
        if self.random:
            torch.manual_seed(self.random[0])  # which reaches the GPUs' generators too
            randomness.restore(self.random[1])
        if self.default_device is not None:
            torch.set_default_device(self.default_device)


def _flag(path: str) -> Any:
    """None where this version of torch lacks it, or has no answer."""
    try:
        return operator.attrgetter(path)(torch.backends)
    except (AttributeError, RuntimeError):
        return None


class _Pickler(cloudpickle.Pickler):
    """Notes the script's own classes and functions, which plain pickle looks for in `__main__`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.from_main: dict[str, Any] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):  # cloudpickle 3.1.3 drops the file name, which tracebacks need
            return _code_in_file, (*self.dispatch_table[types.CodeType](obj), obj.co_filename)
        # cloudpickle takes a module of a subclass, such as torch.backends.cudnn, for an ordinary object.
        of_a_subclass = isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType
        if of_a_subclass and sys.modules.get(module := obj.__name__) is obj:
            return importlib.import_module, (module,)
        name = obj.__qualname__ if isinstance(obj, type | types.FunctionType) else None
        if name and vars(sys.modules["__main__"]).get(name) is obj:
            self.from_main[name] = obj
        return super().reducer_override(obj)


def _code_in_file(build: Callable[..., types.CodeType], args: tuple[Any, ...], file: str) -> types.CodeType:
    return build(*args).replace(co_filename=file)


def pack(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """The job as bytes. Tensors are copied, where multiprocessing would share their memory between ranks."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump((Settings.capture(), fn, args))
        pickler.dump(dict(pickler.from_main))
    except Exception as error:
        raise ShardwiseError(
            f"The function or its arguments cannot be sent to the ranks: {error}. "
            "Create that object inside the function."
        ) from error
    return file.getvalue()


def serve(connection: Connection, message: list[bytes]) -> None:
    """A rank's whole life: run the job, then send rank 0's pickled result or a `Failure`."""
    rank = int(os.environ["RANK"])
    os.set_inheritable(connection.fileno(), False)
    if isinstance(sys.stdout, io.TextIOWrapper):  # whole lines, and none lost when the rank is killed
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    faulthandler.enable()
    faulthandler.register(signal.SIGQUIT, all_threads=False)
    sys.unraisablehook = _interrupt_again
    atexit.register(_leave_process_group)
    process = os.getpid()
    try:
        result = _run(message)
        connection.send(_pickled(result if rank == 0 else None))
    except Preempted as stop:
        connection.send(Failure.from_exception(rank, stop))
        raise
    except SystemExit:
        raise
    except BaseException as error:
        if os.getpid() != process:  # a fork of this rank speaks for itself
            raise
        atexit.unregister(_leave_process_group)  # it may wait for peers that are gone
        sys.last_value = error  # by which an engine that closes at exit knows not to wait either
        connection.send(Failure.from_exception(rank, error))
        sys.exit(1)


def _run(message: list[bytes]) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(message.pop()))  # popped, so that the bytes can be freed
    settings, fn, args = unpickler.load()
    vars(sys.modules["__main__"]).update(unpickler.load())
    del unpickler
    settings.restore()
    result = fn(*args)
    wait_for_all()  # so that a background save which fails reaches the launcher as its error
    return result


def _pickled(result: Any) -> bytes:
    try:
        return cloudpickle.dumps(result)
    except Exception as error:
        raise ShardwiseError(
            f"The function's result cannot be sent to the launcher: {error}. "
            "Return plain values, such as engine.full_state_dict(model)."
        ) from error


def _interrupt_again(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python would print a Ctrl-C that lands in a finalizer, and go on."""
    if not isinstance(unraisable.exc_value, KeyboardInterrupt):
        sys.__unraisablehook__(unraisable)
        return
    # Sent at once, it would land in this hook.
    later = threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    later.daemon = True
    later.start()


def _leave_process_group() -> None:
    # gloo's threads can abort a process that ends with a live group.
    if dist.is_initialized():
        dist.destroy_process_group()
