"""What a save says between the ranks, and what it needs of the system."""

import contextlib
import sys

import pytest
import torch
from torch import nn

from shardwise.engines.checkpoint import export, locate
from shardwise.engines.checkpoint.manifest import Contents
from shardwise.engines.checkpoint.models import part_of
from shardwise.engines.checkpoint.tensors import plan_fill
from tests.engines.checkpoint import fixture
from tests.engines.checkpoint.training import Training, assert_equal, engine_named, read_filled, save_filled
from tests.ranks import RankPool


def test_the_metadata_of_a_save_summed_over_the_ranks_is_linear_in_them(ranks, tmp_path):
    def script():
        with engine_named("fsdp", transport="network") as engine:
            torch.manual_seed(engine.rank)
            model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(32)))
            model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
            engine.forward_backward(model, torch.ones(1, 16), None, lambda out, _: out.sum())
            engine.step(optimizer)
            lockstep = engine.parallelism.world.lockstep
            before = lockstep.bytes_sent
            engine.save(tmp_path, model=model, optimizer=optimizer, step=1)
            return lockstep.bytes_sent - before

    many = RankPool(8)
    try:
        sent = {pool.size: sum(pool.run(script)) for pool in (ranks(2), ranks(4), many)}
    finally:
        many.stop()
    for size in (4, 8):  # rank 0 sends nothing to itself
        assert sent[size] / (size - 1) == pytest.approx(sent[2], rel=0.25)


def test_what_a_rank_reads_of_the_metadata_does_not_grow_with_ranks_times_tensors(ranks, tmp_path):
    def script(layers):
        with engine_named("fsdp") as engine:
            torch.manual_seed(0)
            model = engine.prepare(nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))))
            engine.save(tmp_path, model=model)
            manifest = (tmp_path / "shardwise.jsonl").read_bytes()
            with contextlib.closing(
                Contents.of(locate(tmp_path), manifest, engine.rank, engine.world_size)
            ) as contents:
                for key, tensor in model.named_parameters():
                    boxes = part_of(tensor, engine.parallelism).boxes
                    plan_fill([(contents.tensors[f"model/{key}"], box) for box in boxes])
                return len(manifest) + sum(
                    contents.files[n].size - contents.files[n].index_at for n in contents._indexes
                )

    growth = [max(ranks(size).run(script, 40)) - max(ranks(size).run(script, 4)) for size in (2, 4)]
    assert growth[1] == pytest.approx(growth[0], rel=0.05)


@pytest.mark.parametrize("folder", ["{}", "memory:/{}"])
def test_saving_loading_and_exporting_do_not_depend_on_the_default_device(tmp_path, folder):
    folder = folder.format(tmp_path)
    with engine_named("single") as engine:
        saved, loaded = Training(engine).train(2), Training(engine, seed=1)
        plain = Training(engine, seed=2).model
        with torch.device("meta"):
            engine.save(f"{folder}/a", background=True, values=fixture.VALUES, **saved.objects)
            values = engine.load(f"{folder}/a", **loaded.objects)["values"]
            for name in ("a.safetensors", "a.pt"):
                export(f"{folder}/a", f"{folder}/{name}", only="model")
                engine.load(f"{folder}/{name}", model=plain)
        assert_equal(loaded.state(), saved.state())
        assert_equal(plain.state_dict(), saved.model.state_dict())
        assert_equal(values["torch"][:2], fixture.VALUES["torch"][:2])


def test_a_system_without_fcntl_saves_and_loads(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fcntl", None)
    save_filled(tmp_path, 1)
    save_filled(tmp_path, 2)
    assert read_filled(tmp_path) == 2
