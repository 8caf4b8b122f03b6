import json
import subprocess
import sys

import pytest

from tests.manual import ROOT


@pytest.mark.scripts
def test_the_counts_of_torch_are_what_its_source_says_and_ours_are_taken():
    command = [sys.executable, "-m", "benchmarks.host_cost", "--json", "--blocks", "2"]
    counts = json.loads(subprocess.check_output([*command, "plain", "torch-fsdp2", "fsdp"], cwd=ROOT))
    assert counts["plain"]["collectives"] == 0
    # A block is gathered twice and reduced once, and the root is gathered once.
    assert counts["torch-fsdp2"]["collectives"] == 2 * 3 + 2
    assert counts["fsdp"]["ops"] > counts["plain"]["ops"]
    assert counts["fsdp"]["collectives"] >= 2 * 3 + 2
