"""`shardwise check`."""

import contextlib
import io

import pytest
import torch

from shardwise.cli import main
from shardwise.engines import registry
from tests.cli import task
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


def overlapping():
    model = task.net()
    model[2][0].weight = torch.nn.Parameter(model[1][0].weight.data)
    return model


@pytest.mark.parametrize(("engine", "expected"), [("ddp", 0), ("fsdp", 1)])
def test_a_refusal_fails_only_for_an_engine_that_was_asked_for(ranks, engine, expected):
    words = TASK, f"model._target_={__name__}.overlapping", f"engine.name={engine}", "--steps", "1"
    (status, output), _ = ranks(2).run(check, *words)
    assert (status, results(output)["fsdp"], results(output)["ddp"]) == (expected, "refused", "ok")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_master_weights_are_held_against_a_plain_loop_with_an_fp32_copy(ranks, precision):
    small = "gpt", "model.width=16", "model.blocks=2", "model.context=8", "batch_size=4", "--steps", "2"
    (status, output), _ = ranks(2).run(
        check, *small, f"engine.precision={precision}", "engine.master_weights=true"
    )
    assert status == 0, output
    weights = [float(line.split()[2]) for line in output.split("\n\n")[1].splitlines()[1:]]
    assert max(weights) < 1e-6, "the reference rounds its updates"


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
