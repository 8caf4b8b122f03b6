"""Trainer with a URL as its `output_dir`, on ranks that share no folder."""

import contextlib
import json
import pathlib
import tempfile

import pytest
import torch

from shardwise import CheckpointError, ConfigError
from tests.engines.pretrained.models import assert_same_state, auto_class, build, engine_of, transformers
from tests.plugins.transformers.tuning import assert_same, make, outcome, rows, tune
from tests.s3 import s3  # noqa: F401

EACH_STEP = {"save_strategy": "steps", "save_steps": 1}


@pytest.fixture
def store(s3, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    yield s3
    assert not (tmp_path / "s3:").exists()


def names(store, url):
    return sorted(path.rpartition("/")[2] for path in store.fs.ls(url))


def downloaded(store, url, folder):
    store.fs.get(f"{url}/", f"{folder}/", recursive=True)
    return auto_class("llama").from_pretrained(folder).state_dict()


class Notes(transformers.TrainerCallback):
    """Writes into each checkpoint, and stops at step 3."""

    def on_save(self, args, state, control, **kwargs):
        if state.is_world_process_zero:
            folder = pathlib.Path(args.output_dir, f"checkpoint-{state.global_step}")
            folder.mkdir(exist_ok=True)
            (folder / "notes.txt").touch()
        control.should_training_stop |= state.global_step == 3


def test_a_run_resumes_on_other_ranks_and_ends_with_its_best_model(ranks, store, tmp_path):
    url, connect = f"{store.url}/run", store.connect
    args = EACH_STEP | {"eval_strategy": "steps", "load_best_model_at_end": True, "save_total_limit": 1}
    args |= {"metric_for_best_model": "score"}

    def job(engine, folder, resume=None, **parts):
        def score(_):
            return {"score": [1, 5, 2, 3][trainer.state.global_step - 1]}

        connect()
        with tempfile.TemporaryDirectory() as own, contextlib.chdir(own):
            limit = {"save_total_limit": 1 if resume else 2}
            trainer = make(
                engine, folder, args=args | limit, eval_dataset=rows(5), compute_metrics=score, **parts
            )
            trainer.train(resume_from_checkpoint=resume)
            if not parts:
                trainer.save_model()
                trainer.save_state()
            assert trainer.args.output_dir == str(folder)
            assert trainer.state.best_model_checkpoint == f"{folder}/checkpoint-2"
            assert not any(pathlib.Path(own).iterdir())
            return outcome(trainer)

    expected = job(None, tmp_path / "stock")
    ranks(2).run(job, "fsdp", url, callbacks=[Notes])
    assert names(store, url) == ["checkpoint-2", "checkpoint-3"]
    assert "notes.txt" in names(store, f"{url}/checkpoint-3")
    assert_same(ranks(3).run(job, "sharded_ddp", url, True)[0], expected)
    assert [name for name in names(store, url) if "checkpoint" in name] == ["checkpoint-2"]
    assert_same_state(downloaded(store, url, tmp_path / "got"), expected[0], 2e-6)
    assert json.loads((tmp_path / "got/trainer_state.json").read_text())["global_step"] == 4
    assert torch.load(tmp_path / "got/checkpoint-2/training_args.bin", weights_only=False).output_dir == url
    best = auto_class("llama").from_pretrained(tmp_path / "got/checkpoint-2")
    assert_same_state(best.state_dict(), expected[0], 2e-6)


def test_a_save_that_is_cut_off_before_its_manifest_changes_nothing(store, tmp_path):
    url, args = f"{store.url}/run/", EACH_STEP | {"max_steps": 2, "save_total_limit": 1}
    expected = tune("single", tmp_path / "whole", args=args)

    class Stop(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            control.should_training_stop = True

    def cut_off(**options):
        def save(*args, **kwargs):
            raise KeyboardInterrupt

        trainer = make("single", url, **options)
        trainer.engine.save = save
        with trainer.engine, pytest.raises(KeyboardInterrupt):
            trainer.train()

    tune("single", url, args=args, callbacks=[Stop])
    cut_off(args=args | {"per_device_train_batch_size": 2})  # another run's checkpoint-1
    store.fs.get(f"{url}checkpoint-1/", f"{tmp_path}/copy/", recursive=True)
    assert_same(tune("single", tmp_path / "other", args=args, resume=tmp_path / "copy"), expected, 0)
    cut_off(args=args | {"save_steps": 2})
    with pytest.raises(CheckpointError, match=r"checkpoint-2.*unfinished"):
        tune("single", url, resume=f"{url}checkpoint-2")
    with pytest.warns(UserWarning, match="checkpoint-2 .*unfinished or damaged"):
        assert_same(tune("single", url, args=args, resume=True), expected, 0)
    assert names(store, url) == ["checkpoint-2"]


def test_an_adapter_saved_without_its_state_resumes_into_a_folder(store, tmp_path):
    peft = pytest.importorskip("peft")

    def model():
        return peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, target_modules=["q_proj"]))

    args, results = EACH_STEP | {"save_steps": 2, "max_steps": 3, "save_only_model": True}, []
    for run in (f"{store.url}/run", tmp_path / "run"):
        tune("single", run, model, args=args)
        results.append(tune("single", tmp_path / "on", model, args=args, resume=f"{run}/checkpoint-2"))
    assert_same(*results, 0)


def test_a_model_replaces_the_one_in_the_store(store, tmp_path):
    from shardwise.plugins.transformers import save_pretrained

    with engine_of("single") as engine:
        model = engine.prepare(build("llama"))
        half = sum(parameter.nbytes for parameter in model.parameters()) * 2 // 3
        for number, size in enumerate(("2GB", half, half, "2GB")):
            torch.nn.init.normal_(model.lm_head.weight)
            for folder in (store.url, tmp_path / "local"):
                save_pretrained(engine, model, folder, max_shard_size=size)
            assert names(store, store.url) == sorted(path.name for path in (tmp_path / "local").iterdir())
            assert_same_state(downloaded(store, store.url, tmp_path / str(number)), model.state_dict())


def test_what_cannot_work_is_refused_before_the_first_step(store):
    url = f"{store.url}/run"
    with pytest.raises(ConfigError, match="push_to_hub needs a folder"):
        make("single", url, args={"push_to_hub": True})
    with pytest.raises(ConfigError, match="lost a slash"):
        make("single", pathlib.Path(url))
    trainer = make("single", url)
    with trainer.engine:
        with pytest.raises(ConfigError, match="hyperparameter_search needs a folder"):
            trainer.hyperparameter_search()
        with pytest.raises(ValueError, match=f"No valid checkpoint.*{url}"):
            trainer.train(resume_from_checkpoint=True)
        trainer.args.output_dir = f"{store.url}-mistyped/run"
        with pytest.raises(CheckpointError, match=r"Cannot write to .*mistyped"):
            trainer.train()
    assert trainer.state.global_step == 0
