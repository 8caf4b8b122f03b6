"""No value from the environment is stored or printed, and one that changes the training is still noticed."""

import logging
import sys
import urllib.parse
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from shardwise.cli import main
from shardwise.configs import engine_block, secrets
from shardwise.engines.errors import ConfigError
from tests.cli import task
from tests.cli.reference import TASK, assert_ends_as
from tests.cli.test_train import train

SECRET = "Zq9-hunter/2+Xy"
TOKEN = "${oc.env:TOKEN}"
HERE = "tests.cli.test_secrets"


def points(token, count: int = 23, fails=False):
    print("using", token)
    warnings.warn(f"{token!r} is about to expire", stacklevel=1)
    logging.StreamHandler().emit(logging.makeLogRecord({"msg": urllib.parse.quote_plus(str(token))}))
    if fails:
        raise OSError(f"401 for {token}")
    return task.Points(count)


class Reporting(torch.optim.lr_scheduler.StepLR):
    def __init__(self, optimizer, step_size, gamma, token: str):
        self.token = token
        super().__init__(optimizer, step_size, gamma)


def echo(model, name):
    return name


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("NAME", "TOKEN")
    monkeypatch.setenv("PAIR", f"{{key: '{SECRET}'}}")


def run(*overrides):
    return main(["train", TASK, "devices=1", "output=run", f"data._target_={HERE}.points", *overrides])


def leaks(folder, printed=""):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]
    return files + [line for line in printed.splitlines() if "hunter" in line.lower()]


@pytest.mark.parametrize(
    "overrides",
    [
        [f"data.token={TOKEN}"],
        [f"data.token=https://me:{TOKEN}@host/${{steps}}"],
        [f"key={TOKEN}", "data.token=Bearer ${key}"],
        [f"key={TOKEN}", "data.token=${oc.select:key}"],
        ["data.token=${oc.env:${oc.env:NAME}}"],
        ["data.token=${oc.decode:${oc.env:PAIR}}"],
        [f"data.token=['{TOKEN}']"],
    ],
    ids=str,
)
def test_secret_reaches_no_file_or_output_and_the_saved_config_repeats_the_run(overrides, reference, capsys):
    users = [f"scheduler._target_={HERE}.Reporting", f"scheduler.token={TOKEN}", "validation.data=${data}"]
    assert run(*overrides, *users, f"sample._target_={HERE}.echo", f"sample.name={TOKEN}") == 0
    assert main(["train", "run/config.yaml", "output=again"]) == 0
    printed = "".join(capsys.readouterr())
    assert "using " in printed
    assert not leaks(".", printed)
    assert_ends_as(Path("again"), reference)


@pytest.mark.parametrize("flags", [[], ["--traceback"]], ids=str)
@pytest.mark.parametrize(
    "key", ["data.token", "engine", "engine.precision", "steps", "model._target_", "pretrained"]
)
def test_error_has_the_expression(key, flags, capsys):
    assert (
        run("data.token=none", "data.fails=true", f"{key}={'./' * (key == 'pretrained')}{TOKEN}", *flags) == 2
    )
    printed = "".join(capsys.readouterr())
    assert TOKEN in printed
    assert not leaks(".", printed)


def test_library_and_config_command_give_the_expression(monkeypatch, capsys):
    for source in ({"engine": TOKEN}, OmegaConf.create({"key": TOKEN, "engine": {"name": "${key}"}}).engine):
        with pytest.raises(ConfigError, match=r"oc\.env:TOKEN") as caught:
            engine_block(source)
        assert "hunter" not in str(caught.value)
    monkeypatch.setenv("TOKEN", "zero3")
    monkeypatch.setenv("WAIT", "77")
    assert main(["config", TASK, f"engine={TOKEN}", "engine.timeout=${oc.env:WAIT}"]) == 0
    assert {f"name: {TOKEN}", "timeout: ${oc.env:WAIT}"} <= set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("host", ["lightning", "catalyst"])
def test_token_may_rotate_between_attempts(ranks, reference, tmp_path, host):
    def attempt(token, fault):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TOKEN", token)
            users = [
                f"data._target_={HERE}.points",
                f"scheduler._target_={HERE}.Reporting",
                "validation.data=${data}",
            ]
            tokens = [f"data.token={TOKEN}", f"scheduler.token={TOKEN}"]
            train(TASK, f"host={host}", f"output={tmp_path / 'run'}", *users, *tokens, fault=fault)

    ranks(2).run(attempt, SECRET, "SIGTERM:4")
    ranks(2).run(attempt, "another-hunter", "")
    assert_ends_as(tmp_path / "run", reference)
    assert not leaks(tmp_path)


@pytest.mark.parametrize(
    ("key", "first", "second"),
    [
        ("optimizer.lr", "1e-1", "0.2"),
        ("rate", "0.1", "0.2"),
        ("scheduler.gamma", "0.7", "0.5"),
        ("model.dropout", "0", "0.1"),
        ("batch_size", "7", "6"),
        ("data.count", "23", "22"),
    ],
)
def test_number_from_the_environment_is_noticed_on_resume(reference, monkeypatch, capsys, key, first, second):
    overrides = ["data.token=${rate}", f"{key}=${{oc.env:NUMBER}}"]
    for number, fault, status in [(first, "SIGTERM:2", 143), (second, "", 2), (first, "", 0)]:
        monkeypatch.setenv("NUMBER", number)
        monkeypatch.setenv("FAULT", fault)
        assert run(*overrides) == status
    assert "than the environment gives now" in capsys.readouterr().err
    assert_ends_as(Path("run"), reference)


def test_run_that_recorded_the_value_goes_on_and_is_cleaned(monkeypatch, capsys):
    monkeypatch.setenv("FAULT", "SIGTERM:2")
    assert run(f"data.token={SECRET}") == 143
    capsys.readouterr()
    monkeypatch.setenv("FAULT", "")
    monkeypatch.setenv("OTHER", "rotated")
    assert run("data.token=${oc.env:OTHER}") == 2
    assert run(f"data.token={TOKEN}") == 0
    assert not leaks(".", "".join(capsys.readouterr()))


@given(
    st.text(st.characters(codec="utf-8", exclude_categories=["C", "Z"]), min_size=8, max_size=80),
    st.integers(8, 80),
)
def test_value_is_found_however_a_message_quotes_it(value, length):
    with secrets.hiding({value: TOKEN}):
        for form in (value, repr(value)[1:-1], urllib.parse.quote(value, ""), value[:length]):
            assert value[:8] not in secrets.hide(f"\0{form}\0").replace(TOKEN, "")
