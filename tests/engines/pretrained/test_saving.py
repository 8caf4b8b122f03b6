"""`save_pretrained` writes the library's own folder, and a failure at any point leaves the old one."""

import copy
import itertools
import json
import pathlib
import weakref

import pytest
import safetensors.torch
import torch

from shardwise import CheckpointError, ConfigError, ShardwiseError
from shardwise.plugins.transformers import save_pretrained
from tests.engines.pretrained.models import (
    ARCHITECTURES,
    assert_same_state,
    auto_class,
    build,
    engine_of,
    saved,
    trained,
)


def tensors_in(folder):
    return {
        k: v for file in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(file).items()
    }


def reloaded(folder, architecture="llama"):
    return auto_class(architecture).from_pretrained(folder)


@pytest.mark.parametrize(
    ("architecture", "name"), list(zip(ARCHITECTURES, itertools.cycle(["sharded_ddp", "fsdp"])))
)
def test_the_files_hold_what_the_library_would_write(ranks, tmp_path, architecture, name):
    expected = saved(architecture, tmp_path / "theirs")

    def job():
        with engine_of(name) as engine:
            model = engine.prepare(trained(build(architecture, seed=5)))
            save_pretrained(engine, model, tmp_path / "ours", max_shard_size="8KB")
            return (tmp_path / "ours" / "config.json").is_file()

    assert all(ranks(3).run(job))
    assert len(list((tmp_path / "ours").glob("*.safetensors"))) > 1
    assert_same_state(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs"))
    assert (tmp_path / "ours/config.json").read_text() == (tmp_path / "theirs/config.json").read_text()
    assert_same_state(reloaded(tmp_path / "ours", architecture).state_dict(), expected.state_dict())


def test_dtype_narrows_the_files_and_the_config_and_not_the_model(tmp_path):
    model = build("llama")
    save_pretrained(engine_of("single"), model, tmp_path, dtype=torch.bfloat16)
    assert_same_state(reloaded(tmp_path).state_dict(), copy.deepcopy(model).bfloat16().state_dict())
    assert model.dtype == torch.float32


def test_one_file_is_in_memory_at_a_time(tmp_path, monkeypatch):
    write, earlier = safetensors.torch.save_file, []

    def watched(tensors, *args, **kwargs):
        assert not any(reference() is not None for reference in earlier)
        assert sum(tensor.nbytes for tensor in tensors.values()) <= 4000
        earlier.extend(map(weakref.ref, tensors.values()))
        write(tensors, *args, **kwargs)

    monkeypatch.setattr(safetensors.torch, "save_file", watched)
    save_pretrained(engine_of("single"), build("llama"), tmp_path, max_shard_size=4000)
    assert len(earlier) == len(tensors_in(tmp_path)) == 20


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("before", "after"), [("10KB", "10KB"), ("1GB", "10KB"), ("10KB", "1GB"), (None, "10KB")]
)
def test_a_kill_at_any_rename_leaves_the_old_model_or_the_new(tmp_path, monkeypatch, before, after):
    engine, old, new = engine_of("single"), build("llama", 1), build("llama", 2)
    for fatal in itertools.count():
        folder, calls = tmp_path / str(fatal), itertools.count()
        if before is not None:
            save_pretrained(engine, old, folder, max_shard_size=before)
            (folder / "notes.txt").write_text("mine")

        def dying(method, fatal=fatal, calls=calls):
            def call(*args, **kwargs):
                if next(calls) >= fatal:
                    raise Killed
                return method(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for method in ("replace", "rename", "unlink"):
                patch.setattr(pathlib.Path, method, dying(getattr(pathlib.Path, method)))
            try:
                save_pretrained(engine, new, folder, max_shard_size=after)
                break
            except Killed:
                pass
        if before is None:
            assert not folder.exists()
        else:
            state = reloaded(folder).state_dict()
            assert any(all(state[k].equal(v) for k, v in one.state_dict().items()) for one in (old, new))
    assert fatal > 0
    assert_same_state(reloaded(folder).state_dict(), new.state_dict())
    assert sum(file.stat().st_size for file in folder.rglob("*")) < 1.5 * 4 * new.num_parameters()
    assert before is None or (folder / "notes.txt").read_text() == "mine"


def test_a_failure_on_rank_zero_reaches_all_ranks_and_leaves_the_old_folder(ranks, tmp_path):
    old = saved("llama", tmp_path)
    names = set(tmp_path.iterdir())

    def fail(_):
        raise OSError(28, "No space left on device")

    def job():
        with engine_of("fsdp") as engine, pytest.raises(CheckpointError, match="No space left"):
            save_pretrained(engine, engine.prepare(build("llama")), tmp_path, also=fail)

    ranks(2).run(job)
    assert set(tmp_path.iterdir()) == names
    assert_same_state(reloaded(tmp_path).state_dict(), old.state_dict())


def test_ranks_whose_weights_differ_save_nothing(ranks, tmp_path):
    def job():
        with engine_of("ddp") as engine:
            model = engine.prepare(build("llama"))
            model.model.norm.weight.data[0] += engine.rank
            with pytest.raises(ShardwiseError, match=r"model\.norm\.weight"):
                save_pretrained(engine, model, tmp_path / "out")

    ranks(2).run(job)
    assert not any(tmp_path.iterdir())


def test_bad_arguments_are_refused(tmp_path):
    engine, model = engine_of("single"), build("llama")
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="is a file"):
        save_pretrained(engine, model, tmp_path / "file")
    with pytest.raises(CheckpointError, match="meta device"):
        save_pretrained(engine, build("llama", device="meta"), tmp_path)
    with pytest.raises(ConfigError, match="max_shard_size"):
        save_pretrained(engine, model, tmp_path, max_shard_size="big")
    with pytest.raises(ConfigError, match="URL of a folder"):
        save_pretrained(engine, model, "")
    with pytest.raises(ConfigError, match="the engine, the model and a folder"):
        save_pretrained(model, engine, tmp_path)


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_the_models_own_save_works_or_names_ours(ranks, tmp_path, name):
    def job():
        with engine_of(name) as engine:
            model = engine.prepare(build("llama"))
            if name == "fsdp":
                with pytest.raises(ShardwiseError, match=r"save_pretrained\(engine, model, folder\)"):
                    model.save_pretrained(tmp_path)
                engine.release(model)
                assert "save_pretrained" not in vars(model)
            if engine.rank == 0:
                model.save_pretrained(tmp_path)

    ranks(2).run(job)
    assert_same_state(reloaded(tmp_path).state_dict(), build("llama").state_dict())


class OwnFiles(torch.nn.Linear):
    """As diffusers' models do, it writes a config and weights under a name of its own."""

    def save_pretrained(self, folder):
        pathlib.Path(folder, "config.json").write_text("{}")
        safetensors.torch.save_file(self.state_dict(), f"{folder}/diffusion_pytorch_model.safetensors")


def test_a_model_with_its_own_save_writes_whole_weights_that_load_again(ranks, tmp_path):
    def job():
        with engine_of("fsdp") as engine:
            first, second = engine.prepare(OwnFiles(5, 3)), engine.prepare(OwnFiles(5, 3))
            save_pretrained(engine, first, tmp_path)
            engine.load(tmp_path, model=second)
            return engine.full_state_dict(first), engine.full_state_dict(second)

    first, second = ranks(2).run(job)[0]
    assert_same_state(second, first)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "config.json",
        "diffusion_pytorch_model.safetensors",
    ]


def test_the_file_that_the_config_names_is_the_one_that_loads(tmp_path):
    expected = saved("llama", tmp_path).state_dict()
    (tmp_path / "model.safetensors").rename(tmp_path / "other.safetensors")
    build("llama").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    with engine_of("single") as engine:
        (tmp_path / "config.json").write_text(
            json.dumps(config | {"transformers_weights": "../other.safetensors"})
        )
        with pytest.raises(CheckpointError, match="no file in the folder"):
            engine.load(tmp_path, model=build("llama"))
        (tmp_path / "config.json").write_text(
            json.dumps(config | {"transformers_weights": "other.safetensors"})
        )
        engine.load(tmp_path, model=(model := build("llama")))
    assert_same_state(model.state_dict(), expected)
