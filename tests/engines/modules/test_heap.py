"""What glibc keeps of freed tensors, seen in a new process's resident memory."""

import os
import platform
import subprocess
import sys

import pytest

from shardwise.engines.modules import heap

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")

# By its path, which spares the import of torch.
PROGRAM = """
import pathlib, runpy, sys

def resident_mib():
    return int(pathlib.Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) // 1024

heap = runpy.run_path(sys.argv[1])
before = resident_mib()
heap["keep_freed_memory"](int(sys.argv[2]) * 2**20)
blocks = [b"x" * (8 * 2**20) for _ in range(12)]
del blocks
kept = resident_mib() - before
heap["return_freed_memory"]()
print(kept, resident_mib() - before)
"""


@pytest.mark.parametrize(
    ("asked", "settings", "kept"),
    [
        (200, {}, 96),
        (10_000, {}, 96),
        (80, {}, 16),  # trimmed on reaching 80, and the rest is freed after that
        (1, {}, 0),
        (200, {"MALLOC_TRIM_THRESHOLD_": "131072"}, 0),
        (200, {"MALLOC_MMAP_THRESHOLD_": "65536"}, 0),
        (200, {"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=131072"}, 0),
    ],
)
def test_freed_memory_stays_up_to_what_was_asked_unless_the_user_has_chosen(asked, settings, kept):
    command = [sys.executable, "-c", PROGRAM, heap.__file__, str(asked)]
    untuned = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC", "GLIBC"))}
    output = subprocess.check_output(command, env=untuned | settings, text=True)
    assert list(map(int, output.split())) == pytest.approx([kept, 0], abs=4)
