"""A program that starts from a spare cannot tell, but for the libraries that it finds imported."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

pytestmark = [pytest.mark.scripts, pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")]

PROGRAM = """
import atexit, json, os, signal, sys
atexit.register(print, json.dumps({
    "is_warm": "torch" in sys.modules,
    "names": [__name__, globals().get("__file__"), sys.argv, sys.orig_argv, sys.path[:2], os.getcwd()],
    "family": [os.getppid(), os.getsid(0) == os.getpid()],
    "signals": [repr(signal.getsignal(2)), list(signal.pthread_sigmask(signal.SIG_BLOCK, []))],
    "input": [os.environ["GIVEN"], sys.stdin.read()],
}))
raise KeyError("the end")
"""


@pytest.mark.parametrize(
    "words", [["-c", PROGRAM], ["-u", "-m", "program"], ["-P", "program.py"]], ids=["c", "m", "P"]
)
def test_it_sees_and_leaves_what_a_new_interpreter_does(words, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def outcome(**how):
        how |= {"cwd": tmp_path, "env": os.environ | {"GIVEN": "1"}, "start_new_session": True, "input": "2"}
        done = subprocess.run([sys.executable, *words, "x"], capture_output=True, text=True, **how)
        return json.loads(done.stdout) | {"end": (done.returncode, done.stderr.splitlines()[-1])}

    cold = outcome(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))  # as in a terminal
    assert not cold["is_warm"]
    assert outcome() == cold | {"is_warm": True}


def test_its_own_programs_are_warm_children_with_other_seeds():
    child = "import os, sys; print(os.getppid(), sys.modules['torch'].initial_seed(), flush=True)"
    parent = f"import subprocess, sys; {child}; subprocess.run([sys.executable, '-c', {child!r}]); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", parent], env=os.environ | {"GIVEN": "1"}, **pipes
    ) as process:
        parents, seeds = zip(*(map(int, process.stdout.readline().split()) for _ in range(2)), strict=True)
        assert parents == (os.getpid(), process.pid)
        assert len(set(seeds)) == 2
        assert psutil.Process(process.pid).environ()["GIVEN"] == "1"
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_a_thread_finds_its_libraries_for_as_long_as_it_can_run():
    """The watch on a rank's launcher is such a thread, and psutil looks itself up in `sys.modules`."""
    program = """
import os, sys, threading, psutil

def watch():
    while "psutil" in sys.modules:
        pass
    os._exit(1)

sys.setswitchinterval(1e-6)
threading.Thread(target=watch, daemon=True).start()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
