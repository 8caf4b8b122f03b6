"""What travels from the launcher to a rank, and what the rank does with it.

A rank does not import the user's script again. The script therefore needs no `__main__` guard and may be a
notebook, but what its top level has set up must be carried over: see `Settings`.
"""

import atexit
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
import torch.distributed as dist

from shardwise.engines.checkpoint.background import wait_for_all
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.launch.failures import Failure
from shardwise.engines.launch.settings import Settings
from shardwise.engines.ranks.preemption import Preempted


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
