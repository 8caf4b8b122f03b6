"""Ways to disturb a save, and to watch its memory."""

import contextlib
import resource
import sys
import threading

import psutil


@contextlib.contextmanager
def limited(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (before[0] if limit is None else limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def held_back():
    """A thread that starts inside does nothing until the block ends."""
    released = threading.Event()
    threading.setprofile(lambda *_: released.wait() and sys.setprofile(None))
    try:
        yield
    finally:
        threading.setprofile(None)
        released.set()


def peak_growth(call):
    """Bytes by which the resident set grew at most."""
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = psutil.Process().memory_info().rss
    call()
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) * 1024 for line in file if line.startswith("VmHWM")) - before
