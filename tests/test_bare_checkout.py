"""`make test-gpu` and `make bench-gpu` on a machine that lacks many of our dependencies."""

import importlib.metadata
import os
import pathlib
import subprocess
import sys
import venv

import pytest
from packaging.requirements import Requirement

from tests.engines.conformance.harness import ENGINES
from tests.gpu_run import MOST_TELLING

ROOT = pathlib.Path(__file__).parent.parent
BARE = ["torch", "numpy", "pytest"]
STOCK = [*BARE, "cloudpickle", "hypothesis", "psutil", "pytest-timeout", "safetensors", "transformers"]

pytestmark = [pytest.mark.scripts, pytest.mark.timeout(600)]


def installed_paths(names):
    """What these distributions, and those that they need, have put into site-packages."""
    paths, waiting, seen = set(), list(names), set()
    while waiting:
        if (distribution := importlib.metadata.distribution(waiting.pop())).name in seen:
            continue
        seen.add(distribution.name)
        paths |= {
            distribution.locate_file(top) for top in {file.parts[0] for file in distribution.files} - {".."}
        }
        needs = map(Requirement, distribution.requires or [])
        waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return paths


def make_with(names, folder):
    """Calls make with a Python that has only these packages."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for path in installed_paths(names):
        (packages / path.name).symlink_to(path)
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "MAKE"))
    }

    def call(target, arguments):
        command = ["make", "--silent", target, f"PYTHON={folder}/bin/python", f"ARGS={arguments}"]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return call


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    return make_with(STOCK, tmp_path_factory.mktemp("stock"))


def cases(output):
    return [line for line in output.splitlines() if "::" in line]


def test_it_starts_with_only_torch_numpy_and_pytest_and_names_what_it_lacks(tmp_path):
    output = make_with(BARE, tmp_path)("test-gpu", "--collect-only -q")
    assert {case.partition("::")[2].partition("[")[0] for case in cases(output)} >= set(MOST_TELLING)
    assert "needs hypothesis" in output
    assert "test_options.py::" in output  # which imports the engine
    assert "Warning" not in output


def test_every_gpu_test_is_collected_and_the_most_telling_come_first(make):
    collected = cases(make("test-gpu", "--collect-only -q"))
    everything = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu or gpu"]  # no GPU run
    existing = cases(subprocess.check_output(everything, cwd=ROOT, text=True))
    # The command line and the hosts need libraries that a stock image lacks.
    assert sorted(collected) == sorted(
        case for case in existing if case.split("/")[1] not in ("cli", "plugins")
    )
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
    ] * 6
