"""Starts Python programs with their libraries imported, which would otherwise take most of their time.

Inside `starts()`, a `Popen` of this Python is served by a fork of a *spare*: a process that has imported `LIBRARIES`
and done nothing else. The fork runs the program as `python` would, and is adopted by the caller, so process ids,
signals, sessions and exit statuses are real. Only an ancestor can adopt, so each such program keeps a spare of its own
for the programs that it starts in turn. shardwise itself is always imported afresh.

What a fork cannot imitate starts as usual: other flags than -u and -P, and other values of `READ_AT_START`.
"""

import _posixsubprocess
import atexit
import builtins
import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
import types

LIBRARIES = [
    *("torch._dynamo", "torch.distributed.run", "torch.distributed.tensor", "pytest", "hypothesis"),
    *("lightning", "pytorch_lightning", "catalyst.dl", "transformers.trainer", "peft", "omegaconf"),
]
READ_AT_START = (b"PYTHON", b"LD_", b"MALLOC_", b"OMP_", b"HF_")
#: The name of a spare process, by which tests that count processes leave it out.
SPARE = "spare"

_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_ROOM_FOR_ENVIRONMENT = 2**16
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_fork_exec = _posixsubprocess.fork_exec
_first_spare = None


@contextlib.contextmanager
def starts():
    global _first_spare
    if _prctl is None:
        yield
        return
    if _first_spare is None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, __file__, str(theirs.fileno())]
        roomy = os.environ | {"ROOM": " " * _ROOM_FOR_ENVIRONMENT}
        null = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with theirs:
            process = subprocess.Popen(command, env=roomy, pass_fds=[theirs.fileno()], **null)
        _first_spare = Spare(ours, _read_at_start(os.environb))
        atexit.register(lambda: (ours.close(), process.kill(), process.wait()))
    _start_through(_first_spare.fork_exec)
    try:
        yield
    finally:
        _start_through(_fork_exec)


def _start_through(function):
    subprocess._fork_exec = _posixsubprocess.fork_exec = function  # the second is multiprocessing's


def _read_at_start(environment):
    """Without the hash seed, which forks share anyway, and which Catalyst sets in every process that it runs in."""
    names = [name for name in environment if name.startswith(READ_AT_START) and name != b"PYTHONHASHSEED"]
    return {name: environment[name] for name in names}


class Spare:
    """The caller's end of a spare, which ends when this is closed."""

    def __init__(self, connection, variables):
        self._connection, self._variables = connection, variables
        self._owner, self._lock = os.getpid(), threading.Lock()

    def fork_exec(self, *arguments):
        """Takes what `_posixsubprocess.fork_exec` does, and returns the child's id."""
        command, _, _, kept, folder, entries, stdin, _, _, stdout, _, stderr, _, ready = arguments[:14]
        _, new_session, group = arguments[14:17]
        python, *words = map(os.fsdecode, command)
        environment = dict(os.environb if entries is None else (one.split(b"=", 1) for one in entries))
        flags = []
        while words and words[0] in ("-u", "-P"):
            flags.append(words.pop(0))
        if (
            python != sys.executable
            or not words
            or (words[0].startswith("-") and words[0] not in ("-c", "-m"))
            or _read_at_start(environment) != self._variables
            or os.getpid() != self._owner
            or group != -1
            or arguments[-2] is not None  # a function to call before the program
        ):
            return _fork_exec(*arguments)
        files = {place: place if file == -1 else file for place, file in enumerate([stdin, stdout, stderr])}
        files |= {file: file for file in (*kept, ready)}
        request = types.SimpleNamespace(flags=flags, words=words, environment=environment, places=list(files))
        request.folder, request.ready = os.path.abspath(folder or "."), ready
        request.new_session, request.parent = new_session, self._owner
        with self._lock:
            _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(self._connection, [pickle.dumps(request)], list(files.values()))
                return int(self._connection.recv(32))
            finally:
                _prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _wait_for_a_request(connection):
    """A spare's life. It returns only in a grandchild, once the caller has adopted that."""
    _prctl(_PR_SET_NAME, SPARE.encode(), 0, 0, 0)
    while True:
        message, files, _, _ = socket.recv_fds(connection, 2**20, 64)
        if not message:
            os._exit(0)
        reading, writing = os.pipe()
        if not (between := os.fork()):
            if child := os.fork():
                os.write(writing, b"%d" % child)
                os._exit(0)
            connection.close()
            os.close(reading), os.close(writing)
            return pickle.loads(message), files
        os.waitpid(between, 0)
        connection.send(os.read(reading, 32))
        for file in (*files, reading, writing):
            os.close(file)


def _become_a_program(connection):
    """Returns the request, in a process that is set up as it asks."""
    variables = _read_at_start(os.environb)
    while True:
        request, files = _wait_for_a_request(connection)
        while os.getppid() != request.parent:
            os.kill(request.parent, 0)  # raises if nobody is left to wait for
            time.sleep(0.001)
        if request.new_session:
            os.setsid()
        ours, connection = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            break
        ours.close()
        for file in files:
            os.close(file)
    connection.close()
    _prctl(_PR_SET_NAME, b"python", 0, 0, 0)
    # Each file first moves above all the places, so that none is overwritten.
    *files, spare = (_moved_above(file, max(request.places)) for file in (*files, ours.detach()))
    for place, file in zip(request.places, files, strict=True):
        os.dup2(file, place)
        os.close(file)
    atexit.register((spare := socket.socket(fileno=spare)).close)
    _start_through(Spare(spare, variables).fork_exec)
    os.chdir(request.folder)
    _set_environment(request.environment)
    _repeat_what_imports_did()
    os.close(request.ready)  # for which `Popen` waits
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    return request


def _moved_above(file, number):
    moved = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, number + 1)
    os.close(file)
    return moved


def _set_environment(environment):
    """Also where other processes read it, as psutil does."""
    os.environb.clear()
    os.environb.update(environment)
    with open("/proc/self/stat") as status:
        start, end = map(int, status.read().rpartition(")")[2].split()[47:49])
    text = b"".join(b"%s=%s\0" % entry for entry in environment.items())
    ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)


def _repeat_what_imports_did():
    """They drew seeds, and Lightning read its rank."""
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()
    if lightning := sys.modules.get("lightning.fabric.utilities.rank_zero"):
        lightning.rank_zero_only.rank = lightning._get_rank() or 0


def _run(flags, words):
    """As `python *flags *words`. Errors and the exit are left to the interpreter."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__builtins__, sys.orig_argv = builtins, [sys.executable, *flags, *words]
    if "-u" in flags:
        sys.stdout.reconfigure(write_through=True, line_buffering=True)
    first, *rest = words
    if "-P" not in flags:
        sys.path.insert(0, {"-c": "", "-m": os.getcwd()}.get(first, os.path.dirname(os.path.realpath(first))))
    importlib.invalidate_caches()
    sys.argv[:] = [first, *rest[first in ("-c", "-m") :]]
    if first == "-m":
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(first)
        with open(first, "rb") as script:
            code = compile(script.read(), main.__file__, "exec")
        exec(code, vars(main))


def _forget(modules, phase, _):
    """Or the interpreter would take the libraries apart at exit, and so copy all the pages that it shares.

    It waits for the end of the interpreter's last collection, until which threads and finalizers may look for them.
    """
    if phase == "stop" and sys.is_finalizing():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))
        for name in modules:
            sys.modules.pop(name, None)


if __name__ == "__main__":
    del sys.path[0]
    imported, own = {}, set(sys.modules)
    atexit.register(gc.callbacks.append, functools.partial(_forget, imported))
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())  # which are meant for the programs
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()
    for library in LIBRARIES:
        with contextlib.suppress(ImportError):
            importlib.import_module(library)
    imported |= {name: module for name, module in sys.modules.items() if name not in own}
    gc.freeze()
    gc.enable()
    asked = _become_a_program(socket.socket(fileno=int(sys.argv[1])))
    _run(asked.flags, asked.words)
