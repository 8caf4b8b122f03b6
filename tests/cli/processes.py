"""Real commands in the background, for tests that signal them or count what they leave behind."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time

import psutil

from tests.warm import SPARE

PATIENCE = 150


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.02)
    return result


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_spare(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name() == SPARE


class Job:
    """`python ARGUMENTS`. On leaving the block, whatever is left of it is killed."""

    def __init__(self, *arguments, cwd=None, env=None):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        self._seen = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.kill()
        self.process.wait()
        self._log.close()

    @property
    def text(self):
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def descendants(self):
        """Every process below this one that has been seen so far, alive or not."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                below = psutil.Process(self.process.pid).children(recursive=True)
                self._seen |= {process for process in below if not is_spare(process)}
        return self._seen

    def rank(self, rank):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if alive(child) and child.environ().get("RANK") == str(rank))

    def wait_for(self, text, count=1):
        wait_until(lambda: self.process.poll() is not None or self.text.count(text) >= count, repr(text))
        assert self.text.count(text) >= count, self.text
        self.descendants()

    def finish(self):
        """The exit status, once this process and all that were seen below it have ended."""
        status = self.process.wait(PATIENCE)
        wait_until(lambda: not any(map(alive, self._seen)), "the orphans to end")
        return status
