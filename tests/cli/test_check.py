"""`shardwise check`."""

import contextlib
import io

import pytest

from shardwise.cli import main
from shardwise.engines import registry
from tests.cli.reference import TASK
from tests.test_testing import Sums


def check(*words, planted=None):
    """On a rank: the exit status and the output."""
    if planted is not None:
        registry.register_parallelism("planted", planted)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            return main(["check", *words, "--traceback"]), output.getvalue()
    finally:
        registry._entries().pop("planted", None)


def results(output):
    return dict(line.split()[:2] for line in output.split("\n\n")[1].splitlines()[1:])


@pytest.mark.scripts
def test_the_demo_passes_on_ranks_that_the_command_starts(capsys):
    assert main(["check", "gpt", "devices=2"]) == 0
    assert results(capsys.readouterr().out) == dict.fromkeys(["ddp", "oss", "sharded_ddp", "fsdp"], "ok")


def test_a_planted_engine_fails_the_command_although_clipping_hides_its_fault(ranks):
    (status, output), _ = ranks(2).run(
        check, TASK, "--engines", "ddp,planted", "clip_norm=0.01", planted=Sums
    )
    assert (status, results(output)) == (1, {"ddp": "ok", "planted": "MISMATCH"})
    assert "at step 1, the gradient of '0.weight' is 2 times the plain one" in output


def test_dropout_fails_until_the_suggested_flag_is_added(ranks):
    words = TASK, "model.dropout=0.3", "engine.name=pipeline", "--steps", "1"
    (status, output), _ = ranks(2).run(check, *words)
    assert (status, list(results(output).values())) == (1, ["MISMATCH"] * 5)
    assert "Likely cause: dropout." in output
    assert "--eval" in output
    assert ranks(2).run(check, *words, "--eval")[0][0] == 0


@pytest.mark.parametrize(("engine", "expected"), [("oss", 0), ("fsdp", 1)])
def test_a_refusal_fails_only_for_an_engine_that_was_asked_for(ranks, tmp_path, engine, expected):
    with open(TASK) as file:
        lines = [line for line in file if not line.startswith("optimizer")]
    (tmp_path / "a.yaml").write_text(
        "".join(lines) + "optimizer: {_target_: torch.optim.Adafactor, lr: '${rate}'}"
    )
    (status, output), _ = ranks(2).run(
        check, str(tmp_path / "a.yaml"), f"engine.name={engine}", "--steps", "1"
    )
    assert (status, results(output)["fsdp"], results(output)["oss"]) == (expected, "refused", "ok")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "No config given"),
        ("gpt --engines fspd", "Did you mean 'fsdp'"),
        ("gpt --steps 0", "at least 1"),
        ("gpt devices=3 batch_size=2", "without a sample"),
    ],
)
def test_bad_input_is_one_line_and_status_two(capsys, words, message):
    assert main(["check", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_help_has_an_example(capsys):
    with pytest.raises(SystemExit):
        main(["check", "--help"])
    assert "example:\n  shardwise check gpt devices=2" in capsys.readouterr().out
