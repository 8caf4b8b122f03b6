"""Trainer's checkpoints resume under any engine and number of ranks, and a kill during a save loses none."""

import functools
import itertools
import json
import os
import pathlib
import shutil
import signal

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardwise import CheckpointError
from tests.engines.pretrained.models import (
    VOCABULARY,
    assert_same_state,
    auto_class,
    build,
    engine_of,
    transformers,
)
from tests.plugins.transformers.tuning import Stream, assert_same, collate, make, outcome, rows, tune

ShardwiseTrainerMixin = pytest.importorskip("shardwise.plugins.transformers.trainer").ShardwiseTrainerMixin

EACH_STEP = {"save_strategy": "steps", "save_steps": 1}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("first", "second", "data"),
    [
        (("fsdp", 2), ("sharded_ddp", 3), rows(31)),
        (("oss", 3), ("fsdp", 2), Stream()),
        ((None, 1), ("fsdp", 3), rows(31)),  # a stock Trainer's checkpoint
    ],
    ids=["samples", "stream", "stock"],
)
def test_a_run_resumes_within_and_after_an_epoch_on_other_ranks(ranks, tmp_path, first, second, data):
    run = functools.partial(tune, folder=tmp_path, train_dataset=data, args=EACH_STEP | {"max_steps": 5})
    expected = ranks(first[1]).run(run, first[0])[0] if first[0] else run(None)
    for step in (4, 3, 2):
        resumed = ranks(second[1]).run(run, second[0], resume=str(tmp_path / f"checkpoint-{step}"))
        assert_same(resumed[0], expected)
    assert_same_state(
        auto_class("llama").from_pretrained(tmp_path / "checkpoint-5").state_dict(), resumed[0][0]
    )


@settings(max_examples=4)
@example(samples=16, accumulation=1, drop_last=True, is_stream=True, step=2)
@given(
    samples=st.integers(6, 26),
    accumulation=st.integers(1, 3),
    drop_last=st.booleans(),
    is_stream=st.booleans(),
    step=st.integers(1, 4),
)
def test_any_epoch_shape_resumes_to_the_stock_trainers_weights(
    ranks, tmp_path_factory, samples, accumulation, drop_last, is_stream, step
):
    folder = tmp_path_factory.mktemp("run")
    args = {"max_steps": 5, "gradient_accumulation_steps": accumulation, "dataloader_drop_last": drop_last}
    run = functools.partial(
        tune, folder=folder, train_dataset=Stream(samples) if is_stream else rows(samples)
    )
    ranks(3).run(run, "ddp", args=args | EACH_STEP | {"save_steps": step})
    resumed = ranks(2).run(run, "sharded_ddp", args=args, resume=folder / f"checkpoint-{step}")[0]
    assert_same(resumed, run(None, args=args))


class Tempered(torch.nn.Module):
    """No model of transformers. Its weights are tied, and `fsdp` leaves its 0-dim parameter whole."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = torch.nn.Embedding(VOCABULARY, 8), torch.nn.Linear(8, VOCABULARY)
        self.head.weight, self.scale = self.embedding.weight, torch.nn.Parameter(torch.tensor(0.1))

    def forward(self, input_ids, labels):
        logits = self.head(self.embedding(input_ids)) * self.scale
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def test_any_module_that_was_prepared_early_resumes_under_another_engine(ranks, tmp_path):
    def batch(samples):
        return {key: value for key, value in collate(samples).items() if key != "attention_mask"}

    def job(name, resume=None):
        engine = engine_of(name)
        return tune(
            engine,
            tmp_path,
            lambda: engine.prepare(Tempered()),
            args=EACH_STEP,
            data_collator=batch,
            resume=resume,
        )

    expected = ranks(2).run(job, "fsdp")[0]
    assert_same(ranks(3).run(job, "ddp", tmp_path / "checkpoint-1")[0], expected)


def noisy(samples):
    batch = collate(samples)
    return batch | {"labels": batch["labels"].where(torch.rand(batch["labels"].shape) < 0.8, -100)}


def test_dropout_a_random_collator_and_adam_resume_bit_for_bit(ranks, tmp_path):
    run = functools.partial(
        tune,
        "fsdp",
        tmp_path,
        functools.partial(build, "gpt2", resid_pdrop=0.2),
        args=EACH_STEP | {"learning_rate": 0.01, "train_sampling_strategy": "group_by_length"},
        data_collator=noisy,
        optimizer_cls_and_kwargs=None,
    )
    expected = ranks(2).run(run)[0]
    for step in (3, 2):
        assert_same(ranks(2).run(run, resume=tmp_path / f"checkpoint-{step}")[0], expected, 0)


def test_another_combined_batch_goes_on_at_the_same_sample(tmp_path):
    def seen_with(size, resume=None):
        seen = []
        args = EACH_STEP | {"per_device_train_batch_size": size, "num_train_epochs": 1}
        data = [
            row | {"input_ids": [number + 3, *row["input_ids"][1:]]} for number, row in enumerate(rows(19))
        ]

        def noting(samples):
            seen.extend(sample["input_ids"][0] for sample in samples)
            return collate(samples)

        tune("single", tmp_path, args=args, train_dataset=data, data_collator=noting, resume=resume)
        return seen

    order = seen_with(3)
    with pytest.warns(UserWarning, match="took 6 samples a step and now takes 4"):
        assert seen_with(2, tmp_path / "checkpoint-2") == order[12:]


def test_an_adapter_resumes_from_a_checkpoint_without_the_base_weights(ranks, tmp_path):
    peft = pytest.importorskip("peft")

    def model():
        return peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, target_modules=["q_proj"]))

    run = functools.partial(tune, folder=tmp_path, model=model, args=EACH_STEP)
    expected = ranks(2).run(run, "fsdp")[0]
    assert_same(ranks(3).run(run, "ddp", resume=tmp_path / "checkpoint-1")[0], expected)
    assert not any(b"embed_tokens" in file.read_bytes() for file in (tmp_path / "checkpoint-1").iterdir())
    loaded = peft.PeftModel.from_pretrained(build("llama"), tmp_path / "checkpoint-4")
    assert_same_state(loaded.state_dict(), expected[0], 2e-6)


@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_outlives_the_limit_and_is_loaded_at_the_end(ranks, tmp_path, only_model):
    def job(engine):
        scores = iter([1, 5, 2, 3])
        args = EACH_STEP | {
            "eval_strategy": "steps",
            "load_best_model_at_end": True,
            "metric_for_best_model": "score",
            "save_total_limit": 2,
            "save_only_model": only_model,
        }
        folder = tmp_path / str(engine)
        trainer = make(
            engine, folder, args=args, eval_dataset=rows(5), compute_metrics=lambda _: {"score": next(scores)}
        )
        trainer.train()
        assert trainer.state.best_model_checkpoint == str(folder / "checkpoint-2")
        trainer.save_model(str(folder / "out"))
        return outcome(trainer)

    expected = job(None)
    assert_same(ranks(2).run(job, "fsdp")[0], expected)
    assert names(tmp_path / "fsdp") == ["checkpoint-2", "checkpoint-4", "out"]
    assert names(tmp_path / "fsdp/out") == names(tmp_path / "None/out")
    assert_same_state(
        auto_class("llama").from_pretrained(tmp_path / "fsdp/out").state_dict(), expected[0], 2e-6
    )
    state = json.loads((tmp_path / "fsdp/checkpoint-2/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(tmp_path / "fsdp/checkpoint-2")


def test_the_order_is_that_of_saving_by_neither_number_nor_clock(tmp_path):
    tune("single", tmp_path, args=EACH_STEP | {"save_steps": 4})
    tune("single", tmp_path, args=EACH_STEP | {"max_steps": 1})
    os.utime(tmp_path / "checkpoint-1", (0, 0))
    trainer = make("single", tmp_path, args={"max_steps": 2})
    assert trainer.train(resume_from_checkpoint=True).global_step == 2


@pytest.mark.parametrize("first", ["single", None], ids=["ours", "stock"])
def test_the_limit_removes_only_the_runs_own_line(tmp_path, first):
    def steps(engine, resume, every, until, limit=1):
        args = {"save_strategy": "steps", "save_steps": every, "max_steps": until, "save_total_limit": limit}
        if resume not in (None, True):  # as people edit it, since Trainer takes save_steps from there
            file = resume / "trainer_state.json"
            file.write_text(json.dumps(json.loads(file.read_text()) | {"save_steps": every}))
        tune(engine, tmp_path, args=args, resume=resume)
        return sorted(int(name.removeprefix("checkpoint-")) for name in names(tmp_path))

    assert steps(first, None, 3, 6, None) == [3, 6]
    assert steps("single", True, 3, 9, 3) == [3, 6, 9]
    assert steps("single", True, 3, 12, 3) == [6, 9, 12]
    assert steps("single", tmp_path / "checkpoint-6", 1, 8) == [6, 8, 9, 12]
    assert steps("single", None, 1, 2) == [2, 6, 8, 9, 12]


def test_a_run_that_resumed_within_a_stock_trainers_epoch_resumes_again_in_the_next(tmp_path):
    run = functools.partial(tune, folder=tmp_path, train_dataset=rows(31), args=EACH_STEP | {"max_steps": 6})
    expected = run(None)
    run("single", resume=tmp_path / "checkpoint-1")
    assert_same(run("single", resume=tmp_path / "checkpoint-5"), expected)


def test_a_signal_to_one_rank_saves_one_step_on_all_and_ends_the_run(ranks, tmp_path):
    class Preempt(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 1 and args.process_index == 1:
                signal.raise_signal(signal.SIGTERM)

    def job():
        handler = signal.getsignal(signal.SIGTERM)
        trainer = make("fsdp", tmp_path, args={"enable_jit_checkpoint": True}, callbacks=[Preempt])
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with trainer.engine, pytest.raises(SystemExit) as raised:
            trainer.train()
        signal.signal(signal.SIGTERM, handler)
        return raised.value.code

    assert ranks(2).run(job) == [128 + signal.SIGTERM] * 2
    assert names(tmp_path) == ["checkpoint-2"]
    assert_same(tune("single", tmp_path, resume=True), tune(None, tmp_path / "stock"))


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = build("llama")

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": self.inner(input_ids, attention_mask, labels=labels).loss}


class OwnSave(transformers.Trainer):
    """As sentence-transformers' is: it reads the weights from the model."""

    def _save(self, output_dir=None, state_dict=None):
        self.model.inner.save_pretrained(f"{output_dir}/inner")


class OwnSaveModel(transformers.Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            self.model.inner.save_pretrained(f"{output_dir}/inner")


@pytest.mark.parametrize("kind", [OwnSave, OwnSaveModel])
def test_a_librarys_own_way_to_save_gets_whole_weights_and_the_run_resumes(ranks, tmp_path, kind):
    def job(resume=None):
        kinds = None, type("Tuner", (ShardwiseTrainerMixin, kind), {})
        return tune("fsdp", tmp_path, Wrapper, kinds, EACH_STEP | {"save_steps": 2}, resume=resume)

    expected = ranks(2).run(job)[0]
    assert_same(ranks(2).run(job, tmp_path / "checkpoint-2")[0], expected)
    saved = auto_class("llama").from_pretrained(tmp_path / "checkpoint-4/inner").state_dict()
    assert_same_state({f"inner.{key}": value for key, value in saved.items()}, expected[0])


def test_files_of_the_users_own_stay_and_stale_weights_do_not(tmp_path):
    for name in (
        "checkpoint-1/notes.txt",
        "checkpoint-2/model.safetensors.index.json",
        "checkpoint-9/notes.txt",
    ):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    tune("single", tmp_path, args=EACH_STEP | {"max_steps": 2, "save_total_limit": 3})
    assert sorted(path.parent.name for path in tmp_path.glob("*/notes.txt")) == [
        "checkpoint-1",
        "checkpoint-9",
    ]
    assert not any(tmp_path.glob("*/*.index.json"))


def test_a_damaged_checkpoint_is_named(tmp_path):
    expected = tune("single", tmp_path, args=EACH_STEP)
    (tmp_path / "checkpoint-4/shardwise.jsonl").unlink()
    (tmp_path / "checkpoint-9").mkdir()
    with pytest.warns(UserWarning, match="checkpoint-4, checkpoint-9 .*unfinished or damaged"):
        assert_same(tune("single", tmp_path, resume=True), expected, 0)
    for number in (4, 9):
        with pytest.raises(CheckpointError, match=f"checkpoint-{number}.*unfinished"):
            tune("single", tmp_path, resume=tmp_path / f"checkpoint-{number}")
    with pytest.raises(ValueError, match="No valid checkpoint"):
        tune("single", tmp_path / "empty", resume=True)


@pytest.mark.parametrize("step", [1, 2], ids=["the same step again", "the next step"])
def test_a_kill_at_any_rename_leaves_a_checkpoint_to_resume_from(tmp_path, monkeypatch, step):
    """Each state of the folder is copied as a kill would leave it: with no `finally` having run."""
    args = EACH_STEP | {"max_steps": 2, "save_total_limit": 1}
    expected, run, states = tune("single", tmp_path / "whole", args=args), tmp_path / "run", []
    count = itertools.count()

    def copying(method):
        def call(*args, **kwargs):
            states.append(shutil.copytree(run, tmp_path / str(next(count))))
            return method(*args, **kwargs)

        return call

    class SaveAndStop(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == step
            if state.global_step == 1:
                for method in ("replace", "rename"):
                    monkeypatch.setattr(os, method, copying(getattr(os, method)))
                if step == 1:
                    trainer._save_checkpoint(trainer.model, None)

    trainer = make("single", run, args=args, callbacks=[SaveAndStop])
    trainer.train()
    monkeypatch.undo()
    assert len(states) >= 4
    for state in states:
        if last := transformers.trainer_utils.get_last_checkpoint(state):
            assert pathlib.Path(last, "shardwise.jsonl").is_file()
        trainer = make("single", state, args=args)
        trainer.train(resume_from_checkpoint=True)
        assert_same(outcome(trainer), expected, 0)
        assert "checkpoint-2" in names(state)
        if trainer._saved is not None:  # which removes what the kill has left
            assert all(name.startswith("checkpoint-") for name in names(state))
