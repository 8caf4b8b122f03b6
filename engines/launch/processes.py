"""The rank processes of one node: started together, watched, and never left behind."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping

from shardwise.engines.launch.failures import Failure

# It reads before it imports anything, so that it finds modules where the launcher does.
_RANK_PROGRAM = """\
import sys
from multiprocessing.connection import Connection
_connection = Connection(int(sys.argv[1]))
try:
    sys.path[:], sys.argv[:] = _connection.recv()
    _message = [_connection.recv_bytes()]
except EOFError:
    sys.exit(1)
from shardwise.engines.launch.job import serve as _serve
_serve(_connection, _message)
"""

# Each line adds a process group or takes it back. Its input ends when the launcher does, however that dies.
# A thread inside each rank could not do this for a rank that is stopped or stuck holding the GIL.
_REAPER_PROGRAM = """\
import contextlib, os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
groups = set()
for line in sys.stdin:
    groups ^= {int(line)}
for group in groups:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
"""

_POLL_SECONDS = 0.05


class RankProcesses:
    """Each rank leads its own session, so ending it also ends what it started, such as loader workers."""

    def __init__(self) -> None:
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        self.results: dict[int, bytes] = {}
        self.failures: dict[int, Failure] = {}
        self._connections: dict[int, multiprocessing.connection.Connection] = {}
        self._stopped_with: int | None = None
        self._last_signal: int | None = None
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _REAPER_PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def start(self, job: bytes, environments: Mapping[int, Mapping[str, str]]) -> None:
        flags = ["-P", *["-O"] * sys.flags.optimize, *(f"-W{option}" for option in sys.warnoptions)]
        for rank, environment in environments.items():
            self._connections[rank], theirs = multiprocessing.Pipe()
            with theirs:
                self.running[rank] = subprocess.Popen(
                    [sys.executable, *flags, "-c", _RANK_PROGRAM, str(theirs.fileno())],
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self._tell_reaper(self.running[rank].pid)
            if self._last_signal:  # it came before this rank existed
                self.running[rank].send_signal(self._last_signal)
        for connection in self._connections.values():
            with contextlib.suppress(ConnectionError):  # `poll` reports a rank that is dead already
                connection.send((sys.path, sys.argv))
                connection.send_bytes(job)

    def poll(self) -> None:
        """Wait briefly, then take in what the ranks have sent and which of them have ended."""
        multiprocessing.connection.wait(self._connections.values(), _POLL_SECONDS)
        for rank, process in list(self.running.items()):
            returncode = process.poll()  # before reading, so that a rank's last words are not missed
            self._read(rank)
            if returncode is None:
                continue
            self._forget(rank)
            if returncode and -returncode != self._stopped_with:
                self.failures.setdefault(rank, Failure.from_exit(rank, returncode))

    def send_signal(self, number: int) -> None:
        self._last_signal = number
        for process in list(self.running.values()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def stop(self, number: int | None, seconds: float) -> None:
        """Send a signal and give the ranks some time to end. Dying of that signal is no failure."""
        if number is not None:
            self._stopped_with = number
            self.send_signal(number)
        deadline = time.monotonic() + seconds
        while self.running and time.monotonic() < deadline:
            self.poll()

    def close(self) -> None:
        killed = [self._forget(rank) for rank in list(self.running)]
        self._reaper.communicate()
        for process in killed:
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver: it dies on return
                process.wait(30)

    def _read(self, rank: int) -> None:
        connection = self._connections.get(rank)
        if connection is None or not connection.poll():
            return
        with self._connections.pop(rank), contextlib.suppress(EOFError, OSError):
            message = connection.recv()
            if isinstance(message, Failure):
                self.failures[rank] = message
            else:
                self.results[rank] = message

    def _forget(self, rank: int) -> subprocess.Popen[bytes]:
        process = self.running.pop(rank)
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        self._tell_reaper(process.pid)
        if connection := self._connections.pop(rank, None):
            connection.close()
        return process

    def _tell_reaper(self, group: int) -> None:
        assert self._reaper.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(b"%d\n" % group)
