"""Microbatches, padding, streams and validation give one plain process's curve under every host."""

import json
from pathlib import Path

import pytest
import torch

from shardwise.cli import main
from shardwise.cli.output import Output
from shardwise.engines.checkpoint import export
from shardwise.engines.errors import ConfigError
from tests.cli import language
from tests.cli.language import JOB, train_plainly
from tests.cli.reference import TASK, assert_ends_as
from tests.cli.test_train import HOSTS, train
from tests.value_reads import ValueReads

STREAMS = [f"{key}._target_=tests.cli.language.stream" for key in ("data", "validation.data")]
PAIRS = [
    "model._target_=tests.cli.language.layers",
    "collate._target_=tests.cli.language.pairs",
    "loss._target_=tests.cli.language.next_word_loss",
]


@pytest.fixture(scope="module")
def curve():
    return train_plainly()


def assert_follows(folder, curve):
    for row, expected in zip(Output(folder).rows(), curve, strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_one_rank_follows_the_curve_and_tells_tensorboard(curve, tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert main(["train", JOB, "devices=1", "tensorboard=true", f"output={tmp_path}"]) == 0
    assert_follows(tmp_path, curve)
    events = accumulator.EventAccumulator(str(tmp_path)).Reload()
    for key in curve[0]:
        assert [one.value for one in events.Scalars(key)] == pytest.approx(
            [row[key] for row in curve], abs=1e-5
        )
    assert all(row["tokens_per_second"] > row["samples_per_second"] for row in Output(tmp_path).rows())


@pytest.mark.parametrize(
    ("host", "engine", "size"),
    [
        ("plain", "ddp", 1),
        ("plain", "fsdp", 3),
        ("lightning", "fsdp", 1),
        ("lightning", "oss", 3),
        ("catalyst", "sharded_ddp", 1),
    ],
)
def test_three_ranks_with_microbatches_follow_the_curve(ranks, curve, tmp_path, host, engine, size):
    sizes = f"microbatch_size={size}", f"model.most_rows={size}"
    ranks(3).run(train, JOB, f"host={host}", f"engine={engine}", *sizes, f"output={tmp_path}")
    assert_follows(tmp_path, curve)


@pytest.mark.parametrize("host", HOSTS)
def test_a_pipeline_follows_the_curve(ranks, curve, tmp_path, host):
    ranks(2).run(
        train, JOB, *PAIRS, f"host={host}", "engine=pipeline", "microbatch_size=4", f"output={tmp_path}"
    )
    assert_follows(tmp_path, curve)


def test_microbatches_are_weighed_by_their_samples_by_default(ranks, reference, tmp_path):
    ranks(3).run(train, TASK, "host=lightning", "microbatch_size=2", f"output={tmp_path / 'run'}")
    assert_ends_as(tmp_path / "run", reference)


def test_a_loss_that_passes_the_models_own_on_is_weighed_by_shifted_tokens_too(curve, tmp_path):
    blocks = "collate._target_=tests.cli.language.labelled_twice", "loss._target_=tests.cli.language.loss_of"
    assert main(["train", JOB, *blocks, "devices=1", "microbatch_size=1", f"output={tmp_path}"]) == 0
    assert_follows(tmp_path, curve)


def test_padding_in_microbatches_needs_a_word_on_what_the_loss_is_a_mean_over(tmp_path, capsys):
    (job := tmp_path / "job.yaml").write_text(Path(JOB).read_text().replace("loss_weight: tokens\n", ""))
    arguments = ["train", str(job), "devices=1", "steps=1", "validation=null"]
    assert main([*arguments, "microbatch_size=5", f"output={tmp_path / 'a'}"]) == 2
    assert "loss_weight=tokens or" in capsys.readouterr().err
    assert main([*arguments, f"output={tmp_path / 'a'}"]) == 0


def test_a_stream_is_repeated_and_resumed_on_other_ranks(ranks, tmp_path):
    ranks(3).run(train, JOB, *STREAMS, "steps=2", "microbatch_size=2", "host=catalyst", f"output={tmp_path}")
    assert main(["train", JOB, *STREAMS, "devices=1", "workers=2", "resume=true", f"output={tmp_path}"]) == 0
    assert_follows(tmp_path, train_plainly(*STREAMS))


def test_a_stream_that_differs_between_ranks_is_refused(ranks, tmp_path):
    def refused():
        with pytest.raises(ConfigError, match="do not split it by rank"):
            train(JOB, "data._target_=tests.cli.language.stream_of_this_rank", f"output={tmp_path}")

    ranks(2).run(refused)


def test_the_best_checkpoint_outlives_later_and_resumed_steps(curve, tmp_path):
    losses = [row["validation_loss"] for row in curve]
    best = losses.index(min(losses)) + 1
    assert best < 4
    common = [JOB, "devices=1", "checkpoint={every: 1, keep: 1}", f"output={tmp_path / 'run'}"]
    assert main(["train", *common, "steps=4"]) == 0
    assert main(["train", *common, "resume=true"]) == 0
    assert sorted(path.name for path in tmp_path.glob("run/checkpoints/*")) == ["best", "step-000005"]
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["best_step"], summary["best_validation_loss"]) == (
        best,
        pytest.approx(min(losses), abs=1e-5),
    )
    export(tmp_path / "run/checkpoints/best", tmp_path / "best.pt", only="model")
    model = language.Model()
    model.load_state_dict(torch.load(tmp_path / "best.pt"))
    assert model(**language.pad(language.sentences(11, 1)))["loss"].item() == pytest.approx(
        min(losses), abs=1e-5
    )


def test_a_plateau_is_judged_by_the_validation_loss(tmp_path):
    plateau = "scheduler={_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, patience: 0, threshold: 0.9}"
    assert main(["train", JOB, "devices=1", "steps=3", plateau, f"output={tmp_path}"]) == 0
    assert [row["lr"] for row in Output(tmp_path).rows()] == pytest.approx([0.9, 0.9, 0.09])


@pytest.mark.parametrize(
    ("override", "message"),
    [("collate=null", "Add a `collate` that pads them"), ("collate._target_=len", "not a int")],
)
def test_batches_that_cannot_be_made_are_named(capsys, tmp_path, override, message):
    assert main(["train", JOB, "devices=1", override, f"output={tmp_path}"]) == 2
    assert message in capsys.readouterr().err


def test_a_step_that_is_not_logged_reads_no_value_of_the_model(ranks, tmp_path):
    def reads(steps):
        with ValueReads() as seen:
            quiet = "validation=null", "log_every=99", "clip_norm=1", "microbatch_size=3"
            train(JOB, f"steps={steps}", *quiet, f"output={tmp_path / str(steps)}")
        return [read for read in seen.ours if Path(read.file).parent.name == "cli"]

    assert ranks(2).run(reads, 5) == ranks(2).run(reads, 7) != [[], []]


def test_check_weighs_tokens_as_train_does(ranks):
    def check():
        return main(["check", JOB, *PAIRS, "--engines", "sharded_ddp", "--steps", "1"])

    assert ranks(2).run(check) == [0, 0]
