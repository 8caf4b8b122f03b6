import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "yaml_engine.py"


@pytest.mark.scripts
def test_the_example_trains_under_the_engine_that_an_override_names(tmp_path):
    command = [sys.executable, EXAMPLE, "engine.name=zero1", "engine.precision=16"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, last = map(float, re.fullmatch(r"oss in fp16: loss (\S+) -> (\S+)\n", done.stdout).groups())
    assert last < first / 2
