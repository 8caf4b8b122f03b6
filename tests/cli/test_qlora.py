"""`shardwise train finetune quantize=nf4`: from a folder to an adapter for the quantized model."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from shardwise.cli import main
from shardwise.demo import Documents, pad
from tests.cli.processes import wait_until
from tests.cli.test_check import check
from tests.cli.test_finetune import JSONL, job, losses, tokenizer, transformers, validation_loss  # noqa: F401
from tests.cli.test_train import train
from tests.engines.quantized.models import base, exact, peft


def loss_with_peft(start, adapter, data, kind="double", **split):
    model = peft.PeftModel.from_pretrained(exact(base(start, kind)), adapter)
    with torch.no_grad():
        return model(**pad(list(Documents(data, adapter, split="validation", **split)))).loss.item()


def paths(job):  # noqa: F811
    return [one.partition("=")[2] for one in job[1:3]]


@pytest.fixture(scope="module")
def alone(job, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("alone")
    settings = "quantize=nf4", "checkpoint.every=1", "checkpoint.keep=null", f"output={folder}"
    assert main(["train", *job, "devices=1", "engine=single", *settings]) == 0
    return folder


@pytest.mark.parametrize("host", ["plain", "lightning"])
def test_three_ranks_follow_one_and_peft_loads_the_adapter(ranks, job, alone, tmp_path, host):  # noqa: F811
    ranks(3).run(train, *job, "quantize=nf4", f"host={host}", f"output={tmp_path}")
    assert losses(tmp_path) == pytest.approx(losses(alone), abs=1e-4)
    start, data = paths(job)
    assert loss_with_peft(start, tmp_path / "model", data, holdout=0.2) == pytest.approx(
        losses(alone)[-1], abs=1e-4
    )
    assert abs(losses(alone)[-1] - validation_loss(tmp_path / "model", job)) > 1e-3


def test_a_quantized_folder_needs_no_key(ranks, job, alone, tmp_path):  # noqa: F811
    start = shutil.copytree(paths(job)[0], tmp_path / "start")
    base(paths(job)[0], "double").save_pretrained(start)
    ranks(2).run(train, *job, f"pretrained={start}", f"output={tmp_path / 'run'}")
    assert losses(tmp_path / "run") == pytest.approx(losses(alone), abs=1e-4)
    assert main(
        ["train", *job, f"pretrained={start}", "quantize=int8", "devices=1", f"output={tmp_path / 'no'}"]
    )


def test_merging_dequantizes_and_keeps_the_loss(job, alone, tmp_path):  # noqa: F811
    assert main(["export", str(alone), str(tmp_path / "merged"), "--merge"]) == 0
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    assert validation_loss(tmp_path / "merged", job) == pytest.approx(losses(alone)[-1], abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("quantize=nf4 lora=null", "only adapters can learn"),
        ("quantize=int4", "int8"),
        ("quantize=true", "nf4"),
        ("quantize=fp4 resume=true", "quantize=nf4, not fp4"),
    ],
)
def test_what_cannot_train_is_refused(job, alone, capsys, settings, cause):  # noqa: F811
    assert main(["train", *job, "devices=1", "engine=single", f"output={alone}", *settings.split()])
    assert cause in " ".join(capsys.readouterr().err.split())


def test_a_check_in_evaluation_mode_passes(ranks, job):  # noqa: F811
    flags = "--engines", "fsdp", "--eval", "--steps", "1"
    status, output = ranks(2).run(check, *job, "quantize=nf4", *flags)[0]
    assert status == 0, output


@pytest.mark.scripts
@pytest.mark.timeout(900)
def test_smollm2_is_killed_resumes_on_other_ranks_and_exports_an_adapter(tmp_path):
    (data := tmp_path / "sums.jsonl").write_text(JSONL, encoding="utf-8")
    run = tmp_path / "run"
    (config := tmp_path / "qlora.yaml").write_text(
        f"quantize: nf4\nsteps: 2\nbatch_size: 3\nlog_every: 1\noutput: {run}\ncheckpoint: {{every: 1}}\n"
        f"data: {{path: {data}, holdout: 0.1}}\noptimizer: {{_target_: bitsandbytes.optim.AdamW8bit}}\n"
    )
    command = [sys.executable, "-m", "shardwise", "train", "finetune", config]
    with subprocess.Popen([*command, "devices=2"], start_new_session=True) as first:
        wait_until(
            lambda: first.poll() is not None or any(run.glob("checkpoints/step*/shardwise.jsonl")),
            "a checkpoint",
        )
        os.killpg(first.pid, signal.SIGKILL)
    assert not (run / "model").exists()
    second = subprocess.run([*command, "devices=3"], text=True, capture_output=True)
    assert second.returncode == 0, second.stderr
    assert "Resuming after step 1" in second.stdout
    assert len(losses(run)) == 3
    found = loss_with_peft("HuggingFaceTB/SmolLM2-135M-Instruct", run / "model", data, holdout=0.1)
    assert found == pytest.approx(losses(run)[-1], abs=1e-3)
