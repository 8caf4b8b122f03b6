"""A real model from the hub: the example through a kill, and the memory that loading it takes."""

import json
import os
import pathlib
import signal
import subprocess
import sys
import time

import pytest

import shardwise

pytest.importorskip("accelerate")

from examples import finetune_smollm2

pytestmark = [pytest.mark.scripts, pytest.mark.timeout(900)]


def test_the_example_is_killed_during_a_save_and_resumes_on_other_ranks(tmp_path):
    command = [sys.executable, finetune_smollm2.__file__, tmp_path]
    with subprocess.Popen([*command, "2"], start_new_session=True) as first:
        while first.poll() is None and not any(tmp_path.glob(".checkpoint-4.draft/*rank*")):
            time.sleep(0.02)
        os.killpg(first.pid, signal.SIGKILL)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    before = json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())["log_history"]

    written = subprocess.check_output([*command, "3"], text=True)
    assert written.splitlines()[-1] == finetune_smollm2.ANSWER
    assert written.count("'loss'") == 4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-6", "model"]
    after = json.loads((tmp_path / "checkpoint-6/trainer_state.json").read_text())["log_history"]
    assert after[:2] == before


def resident_bytes(field):
    status = dict(line.split(":", 1) for line in pathlib.Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def share_of_the_model_added(source):
    import transformers.models.llama.modeling_llama  # noqa: F401

    import shardwise.engines.data_parallel.units

    pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    with shardwise.create_engine("fsdp", device="cpu") as engine:
        model = finetune_smollm2.load(engine, source)
        return engine.all_gather_object((resident_bytes("VmHWM") - before) / (4 * model.num_parameters()))


def test_loading_adds_under_six_tenths_of_the_model_to_each_of_four_ranks():
    shares = shardwise.launch(share_of_the_model_added, 4, finetune_smollm2.download())
    print(shares)
    assert max(shares) < 0.6
