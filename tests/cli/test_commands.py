"""Arguments, refusals and the commands that need no ranks."""

import importlib.metadata
import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import yaml

from shardwise.cli import main
from shardwise.cli.output import Output
from shardwise.cli.recipe import read_recipe
from shardwise.engines.errors import ConfigError
from tests.cli import task
from tests.cli.reference import TASK, assert_ends_as


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def refusal(capsys):
    def run(*arguments, status=2):
        capsys.readouterr()
        assert main(list(arguments)) == status
        error = capsys.readouterr().err
        assert "Traceback" not in error
        assert error.splitlines()[-1].startswith("error: ")
        return error

    return run


def train(*arguments):
    assert main(["train", TASK, "devices=1", "output=run", *arguments]) == 0


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_version_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "shardwise", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"shardwise {importlib.metadata.version('shardwise')}\n"
    assert "torch" not in done.stderr.split()


@pytest.mark.parametrize("command", [[], ["train"], ["config"], ["export"]], ids=str)
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    assert f"example:\n  shardwise {' '.join(command)}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian gpt", "Did you mean 'train'"),
        ("train", "No config given"),
        ("train gtp", "Did you mean 'gpt'"),
        ("train gpt engine.name=fspd", "Did you mean 'fsdp'"),
        ("train gpt step=3", "Unknown key 'step'. Did you mean 'steps'"),
        ("train gpt steps=3 fsdp", "expected key=value"),
        ("train gpt steps=0", "'steps' must be above 0"),
        ("train gpt steps=many", "'steps' takes a whole number"),
        ("train gpt host=lighting", "Did you mean 'lightning'"),
        ("train gpt checkpoint.evry=3", "Did you mean 'every'"),
        ("train gpt data.pth=a", "Did you mean 'path'"),
        ("train gpt devices=1 loss=null", "'loss' needs a '_target_'"),
        ("train gpt microbatch_size=0", "'microbatch_size' must be above 0"),
        ("train gpt loss_weight=token", "Did you mean 'tokens'"),
        ("train gpt validation.every=5", "'validation.data' needs a '_target_'"),
        ("train gpt devices=1 export=true", "only the models of transformers and PEFT"),
        ("train finetune", "Add data.path="),
        ("train finetune data.path=a.txt pretrained=./nowhere", "./nowhere is no folder"),
        ("train gpt optimizer._target_=torch.optim.Adamw", "Did you mean 'torch.optim.Adam"),
        ("train gpt model.width=${nothing}", "model.width"),
        ("train gpt engine=single devices=2", "Use devices=1"),
        ("train gpt resume=true", "needs the output"),
        ("train gpt devices=1 data.path=none.txt", "data: Cannot read none.txt: No such file"),
        ("train gpt devices=1 data.path=.", "Is a directory"),
        ("train gpt devices=1 model.heads=5", "does not split into 5 heads"),
        ("train gpt devices=1 optimizer.lr=-1", "optimizer: ValueError: Invalid learning rate"),
        ("train gpt sample.length=long", "'sample.length' takes a number"),
        ("config gpt engine.precison=bf16", "Did you mean 'precision'"),
    ],
)
def test_bad_input_gets_a_short_message_and_leaves_nothing(refusal, tmp_path, arguments, message):
    assert message in refusal(*arguments.split())
    assert not list(tmp_path.iterdir())


def test_export_of_nothing_fails(refusal):
    assert "No checkpoint is there" in refusal("export", "nowhere", "model.pt", status=1)


def test_a_variable_may_keep_the_name_of_a_later_key(tmp_path):
    (tmp_path / "more.yaml").write_text(
        "pretrained: mine.pt\nloss_weight: 0.5\nmodel: {width: '${pretrained}'}\nclip_norm: ${loss_weight}"
    )
    recipe = read_recipe([TASK, "more.yaml"])
    assert (recipe.pretrained, recipe.model["width"], recipe.clip_norm) == (None, "mine.pt", 0.5)


def test_a_deepspeed_file_gives_train_its_engine(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}, "steps_per_print": 5}')
    assert read_recipe([TASK, "ds.json"]).engine["name"] == "fsdp"


def test_keys_and_numbers_may_be_spelled_as_people_type_them():
    recipe = read_recipe(["gpt"], ["host=Lightning", "steps=1e3", "model.blocks='2'", "output=2024"])
    assert (recipe.host, recipe.steps, recipe.model["blocks"], recipe.output) == (
        "lightning",
        1000,
        2,
        "2024",
    )


def test_restarts_need_an_output(refusal, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    assert "Give one, such as output=" in refusal("train", "gpt")


def test_error_in_a_module_beside_the_config_names_its_line(refusal, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/my_loss.py").write_text("def loss(output, target):\n    return 1 / 0\n")
    (tmp_path / "project/more.yaml").write_text("loss: {_target_: my_loss.loss}\n")
    arguments = ["train", TASK, "project/more.yaml", "devices=1"]
    assert refusal(*arguments, status=1).endswith(
        "my_loss.py:2):\nerror: ZeroDivisionError: division by zero\n"
    )
    with pytest.raises(ZeroDivisionError):
        main([*arguments, "--traceback"])


def test_config_prints_the_canonical_engine_block(capsys):
    assert main(["config", "gpt", "engine.name=ZeRO3", "engine.precision=bf16-mixed"]) == 0
    block = yaml.safe_load(capsys.readouterr().out)
    assert (block["name"], block["precision"], block["timeout"]) == ("fsdp", "bf16", 1800)
    assert main(["config", "--schema"]) == 0
    assert "engine" in json.loads(capsys.readouterr().out)["properties"]


def test_export_gives_files_that_plain_torch_loads_and_overwrites_only_if_forced(refusal, reference):
    train()
    assert main(["export", "run", "model.safetensors"]) == 0
    torch.testing.assert_close(safetensors.torch.load_file("model.safetensors"), dict(reference[1]))
    assert main(["export", "run/checkpoints/step-000006", "state.pt"]) == 0
    assert "add --force" in refusal("export", "run", "state.pt")
    assert torch.load("state.pt")["scheduler"]["last_epoch"] == 6
    assert main(["export", "run", "state.pt", "--force", "--only", "model"]) == 0
    task.net().load_state_dict(torch.load("state.pt"))


@pytest.mark.parametrize("name", ["run", "run/notes.txt", "run/metrics.jsonl", "run/config.yaml"])
def test_output_with_other_files_is_refused_even_with_resume(refusal, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine: 1\n")
    assert "Choose another output" in refusal("train", TASK, "output=run", "resume=true")
    assert contents(tmp_path) == {tmp_path / name: b"mine: 1\n"}


def test_finished_run_is_untouched_until_it_is_resumed_with_more_steps(refusal, reference, tmp_path):
    train("steps=5")
    before = contents(tmp_path)
    for arguments, message in {
        "steps=5": "holds a finished run",
        "steps=8": "steps=5, not 8. Choose another output, or add resume=true",
        "resume=true rate=0.2": "optimizer.lr=0.1, not 0.2",
        "resume=true steps=4": "has reached step 5",
    }.items():
        assert message in refusal("train", TASK, "devices=1", "output=run", *arguments.split())
    train("steps=5", "resume=true")
    assert contents(tmp_path) == before
    train("resume=true")
    assert_ends_as(tmp_path / "run", reference)


def test_run_that_died_after_its_last_save_or_in_a_line_of_metrics_is_completed(reference, tmp_path):
    train()
    (tmp_path / "run/summary.json").unlink()
    with (tmp_path / "run/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 9, "lo')
    train("host=catalyst")
    assert_ends_as(tmp_path / "run", reference)
    assert json.loads((tmp_path / "run/summary.json").read_text())["loss"] == pytest.approx(reference[0][8])


def test_run_that_failed_before_its_first_step_may_be_repaired_in_place(refusal, reference, tmp_path):
    assert "Error" in refusal(
        "train", TASK, "devices=1", "output=run", "loss._target_=torch.nn.NLLLoss", status=1
    )
    train()
    assert_ends_as(tmp_path / "run", reference)


def test_run_of_the_first_release_goes_on_and_names_a_checkpoint_that_it_passes_over(reference, tmp_path):
    train()
    settings = (tmp_path / "run/config.yaml").read_text()
    (tmp_path / "run/config.yaml").write_text(settings.replace("loss_weight: samples\n", ""))
    (tmp_path / "run/summary.json").unlink()
    (tmp_path / "run/checkpoints/step-000008/shardwise.jsonl").unlink()
    with pytest.warns(
        UserWarning, match="step-000008 is unfinished or damaged, so the run goes on after step 6"
    ):
        train()
    assert_ends_as(tmp_path / "run", reference)


def test_training_needs_neither_fcntl_nor_resource(monkeypatch, reference, tmp_path):
    for name in ("fcntl", "resource"):
        monkeypatch.setitem(sys.modules, name, None)
    train()
    assert_ends_as(tmp_path / "run", reference)


def test_saved_config_repeats_the_run(reference, tmp_path):
    train()
    assert main(["train", "run/config.yaml", "output=again", "workers=1"]) == 0
    assert_ends_as(tmp_path / "again", reference)


def test_two_runs_cannot_share_an_output(ranks, tmp_path):
    output, recipe = Output(tmp_path / "run"), read_recipe([TASK])

    def refused():
        with pytest.raises(ConfigError) as caught, output.claim(recipe):
            pass
        return str(caught.value)

    with output.claim(recipe):
        assert "Another run is writing" in ranks(2).run(refused)[0]


@pytest.mark.scripts
def test_a_reader_that_leaves_early_gets_no_error_message():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe:
        command = [sys.executable, "-m", "shardwise", "config", "gpt"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (141, "")
