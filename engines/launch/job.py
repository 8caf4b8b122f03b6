"""What travels from the launcher to a rank, and what the rank does with it.

A rank does not import the user's script again. The script therefore needs no `__main__` guard and may be a
notebook, but what its top level has set up must be carried over: see `_Settings`.
"""

import atexit
import contextlib
import dataclasses
import faulthandler
import importlib
import io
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
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.launch.failures import Failure


@dataclasses.dataclass
class _Settings:
    """The state of the launching process that a script's top level would set on each rank under torchrun."""

    default_dtype: torch.dtype
    deterministic: bool
    warn_only: bool
    matmul_precision: str
    random: tuple[int, torch.Tensor] | None
    plugins: list[str]
    parallelisms: dict[str, tuple[Any, tuple[str, ...]]]

    @classmethod
    def capture(cls) -> "_Settings":
        # A seed that torch drew has 64 random bits. Ranks of an unseeded script must draw differently.
        seeded = torch.initial_seed() < 2**32
        matmul_precision = "highest"
        with contextlib.suppress(RuntimeError):  # it has no answer once `fp32_precision` was set per backend
            matmul_precision = torch.get_float32_matmul_precision()
        return cls(
            default_dtype=torch.get_default_dtype(),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            matmul_precision=matmul_precision,
            random=(torch.initial_seed(), torch.get_rng_state()) if seeded else None,
            plugins=[name for name in list(sys.modules) if name.rpartition(".")[0] == "shardwise.plugins"],
            parallelisms=registry.registered_classes(),
        )

    def restore(self) -> None:
        torch.set_default_dtype(self.default_dtype)
        if self.deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self.warn_only)
        if self.matmul_precision != "highest":
            torch.set_float32_matmul_precision(self.matmul_precision)
        for name, (parallelism, aliases) in self.parallelisms.items():
            if name not in registry.engine_names():
                registry.register_parallelism(name, parallelism, aliases=aliases)
        for plugin in self.plugins:  # importing one registers its strategy names
            importlib.import_module(plugin)
        if self.random:
            torch.manual_seed(self.random[0])
            torch.set_rng_state(self.random[1])


class _Pickler(cloudpickle.Pickler):
    """Notes the script's own classes and functions, which plain pickle looks for in `__main__`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.from_main: dict[str, Any] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):  # cloudpickle 3.1.3 drops the file name, which tracebacks need
            return _code_in_file, (*self.dispatch_table[types.CodeType](obj), obj.co_filename)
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
        pickler.dump((_Settings.capture(), fn, args))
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
    except SystemExit:
        raise
    except BaseException as error:
        if os.getpid() != process:  # a fork of this rank speaks for itself
            raise
        atexit.unregister(_leave_process_group)  # it may wait for peers that are gone
        connection.send(Failure.from_exception(rank, error))
        sys.exit(1)


def _run(message: list[bytes]) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(message.pop()))  # popped, so that the bytes can be freed
    settings, fn, args = unpickler.load()
    vars(sys.modules["__main__"]).update(unpickler.load())
    del unpickler
    settings.restore()
    return fn(*args)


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
