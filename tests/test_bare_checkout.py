"""`make test-gpu` and `make bench-gpu` on a stock image, which lacks many of our dependencies."""

import os
import pathlib
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.engines.conformance.harness import ENGINES
from tests.gpu_run import MOST_TELLING

ROOT = pathlib.Path(__file__).parent.parent
ABSENT = (
    "omegaconf",
    "hydra_slayer",
    "catalyst",
    "torchdata",
    "fairscale",
    "deepspeed",
    "trl",
    "moto",
    "s3fs",
)

pytestmark = [pytest.mark.scripts, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Calls make with a Python that has this one's packages, but for those above and shardwise itself."""
    folder = tmp_path_factory.mktemp("stock")
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for entry in pathlib.Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.lower().startswith((*ABSENT, "shardwise", "__editable__")):
            (packages / entry.name).symlink_to(entry)
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "MAKE"))
    }

    def call(target, arguments):
        command = ["make", "--silent", target, f"PYTHON={folder}/bin/python", f"ARGS={arguments}"]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return call


def cases(output):
    return [line for line in output.splitlines() if "::" in line]


def test_every_gpu_test_is_collected_and_the_most_telling_come_first(make):
    collected = cases(make("test-gpu", "--collect-only -q"))
    everything = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu or gpu"]  # no GPU run
    assert sorted(collected) == sorted(cases(subprocess.check_output(everything, cwd=ROOT, text=True)))
    first = [case.partition("::")[2].partition("[")[0] for case in collected]
    expected = [test for test in MOST_TELLING for _ in ENGINES]
    assert first[: len(expected)] == expected
    assert len({case.partition("::")[0] for case in collected[: len(expected) + 30]}) >= 8


def test_a_run_that_is_out_of_time_says_so(make):
    output = make("test-gpu", "--minutes 0 -m 'not gpu' tests/engines/conformance/test_precision.py -rs")
    assert "not reached in 0 minutes" in output
    assert "passed" not in output


def test_the_gpu_benchmark_runs_on_one_device(make):
    output = make("bench-gpu", "--model tiny --rounds 1 --ranks 1 --memory-ranks 1 --only fsdp")
    assert [line.split("|")[1].strip() for line in output.splitlines() if line.startswith("| f")] == [
        "fsdp"
    ] * 4
