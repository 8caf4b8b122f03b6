"""What cannot be loaded or saved is refused on every rank, by name, with the live state untouched."""

import argparse
import json
import os
import pickle
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shardwise.engines.checkpoint import export, locate
from shardwise.engines.checkpoint.datafile import DataFile
from shardwise.engines.checkpoint.tensors import tiles
from shardwise.engines.errors import CheckpointError, ConfigError, ShardwiseError
from tests.engines.checkpoint import fixture
from tests.engines.checkpoint.training import (
    Model,
    Training,
    adam,
    assert_equal,
    engine_named,
    refusal,
    rewrite_manifest,
    train_and_save,
)
from tests.engines.conformance.harness import sgd


@pytest.fixture(scope="module")
def original(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    ranks(2).run(train_and_save, "sharded_ddp", path)
    return path


@pytest.fixture
def checkpoint(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


@pytest.fixture
def engine():
    with engine_named("single") as engine:
        yield engine


def refused_load(engine, path, training=None, **changes):
    training = training or Training(engine, seed=1).train(1)
    before, randomness = training.state(), torch.get_rng_state()
    message = refusal(engine.load, path, **training.objects | changes)
    if engine.rank == 0:
        assert_equal(training.state(), before)
    else:
        training.state()
    assert torch.equal(torch.get_rng_state(), randomness)
    return message


def test_any_flipped_bit_is_refused_naming_the_file(engine, checkpoint):
    training = Training(engine, seed=1).train(1)

    @settings(max_examples=40)
    @given(
        st.sampled_from(sorted(checkpoint.iterdir())),
        st.integers(-200, 200) | st.integers(),
        st.integers(0, 7),
    )
    def check(file, position, bit):
        content = file.read_bytes()
        damaged = bytearray(content)
        damaged[position % len(content)] ^= 1 << bit
        file.write_bytes(damaged)
        try:
            assert str(file) in refused_load(engine, checkpoint, training)
        finally:
            file.write_bytes(content)

    check()


@pytest.mark.parametrize(
    ("damage", "finding"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "bytes and was written with"),
        (lambda file: file.write_bytes(file.read_bytes()[::-1]), "does not match its checksum"),
        (lambda file: file.unlink(), "is missing"),
    ],
    ids=["truncated", "altered", "missing"],
)
def test_a_shard_that_one_rank_finds_damaged_is_refused_on_all(ranks, checkpoint, damage, finding):
    def script():
        with engine_named("sharded_ddp") as engine:
            return refused_load(engine, checkpoint)

    (file,) = checkpoint.glob("*-rank1.bin")
    damage(file)
    for message in ranks(3).run(script):
        assert str(file) in message
        assert finding in message


def test_a_lost_manifest_a_newer_format_and_a_path_outside_the_folder_are_refused(engine, checkpoint):
    rewrite_manifest(checkpoint, lambda _, body: body["files"][0].update(name="../elsewhere.bin"))
    assert "../elsewhere.bin is no name of a data file" in refused_load(engine, checkpoint)
    rewrite_manifest(checkpoint, lambda header, _: header.update(format=4))
    assert "is of format 4, and this release reads up to format 3" in refused_load(engine, checkpoint)
    (checkpoint / "shardwise.jsonl").unlink()
    assert "shardwise.jsonl is missing" in refused_load(engine, checkpoint)
    assert "It does not exist" in refused_load(engine, checkpoint / "nothing")


def overlap(tensor):
    second = tensor["boxes"][1]
    second[2] = [at - 1 if at else 0 for at in second[2]]


def share_bytes(tensor):
    first, second = tensor["boxes"]
    second[:2] = first[:2]


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (overlap, "the boxes of model/weight overlap"),
        (lambda tensor: tensor["boxes"][1].__setitem__(2, [4, 0]), "do not cover it exactly"),
        (lambda tensor: tensor["boxes"][1].__setitem__(2, [-2, 0]), "do not cover it exactly"),
        (lambda tensor: tensor["boxes"][1].__setitem__(3, [6]), "do not cover it exactly"),
        (lambda tensor: tensor["boxes"][1].__setitem__(1, -4), "do not cover it exactly"),
        (lambda tensor: tensor["boxes"][1].__setitem__(1, 10**6), "overlaps its end"),
        (share_bytes, "overlaps model/weight"),
        (lambda tensor: tensor.update(dtype="float64"), "a box of model/weight overlaps"),
    ],
    ids=["overlap", "outside", "negative", "flat", "before", "after", "shared", "wider"],
)
@pytest.mark.parametrize("path", fixture.PATHS, ids=lambda path: path.name)
def test_boxes_of_the_right_total_size_that_do_not_tile_are_refused(engine, tmp_path, path, change, finding):
    checkpoint = shutil.copytree(path, tmp_path / "checkpoint")

    def rewrite(_, body):
        tensor = body["tensors"]["model/weight"]
        if "files" not in tensor:
            return change(tensor)
        contents = [(checkpoint / file["name"]).read_bytes()[: file["bytes"]] for file in body["files"]]
        indexes = [
            json.loads(raw[file["index_at"] :]) for raw, file in zip(contents, body["files"], strict=True)
        ]
        tensor["boxes"] = [
            [number, *box] for number, one in enumerate(indexes) for box in one["model/weight"]
        ]
        change(tensor)
        boxes = tensor.pop("boxes")
        for number, file in enumerate(body["files"]):
            indexes[number]["model/weight"] = [box[1:] for box in boxes if box[0] == number]
            content = contents[number][: file["index_at"]] + json.dumps(indexes[number]).encode()
            (checkpoint / file["name"]).unlink()
            written = DataFile(
                locate(checkpoint), file["name"], len(content), piece_bytes=file["piece_bytes"]
            )
            file.update(bytes=len(content), sha256=written.write([memoryview(content)]))

    rewrite_manifest(checkpoint, rewrite)
    model = fixture.build(engine, seed=1)["model"]
    assert finding in refusal(engine.load, checkpoint, model=model)
    assert finding in refusal(export, checkpoint, tmp_path / "out.pt")
    assert model.weight.min() == 100


@given(st.lists(st.integers(0, 3), max_size=3), st.data())
def test_boxes_tile_exactly_when_they_hold_each_element_once(shape, data):
    def boxes_of(offsets, sizes):
        if not (dims := [dim for dim, size in enumerate(sizes) if size > 1]) or data.draw(st.booleans()):
            return [(offsets, sizes)]
        dim = data.draw(st.sampled_from(dims))
        cut = data.draw(st.integers(1, sizes[dim] - 1))
        halves = [(list(offsets), list(sizes)) for _ in range(2)]
        halves[0][1][dim], halves[1][0][dim], halves[1][1][dim] = cut, offsets[dim] + cut, sizes[dim] - cut
        return [box for half in halves for box in boxes_of(*half)]

    boxes = boxes_of([0] * len(shape), shape)
    assert tiles(shape, boxes)
    for offsets, sizes in data.draw(st.lists(st.sampled_from(boxes), max_size=2)):
        offsets[:] = [
            data.draw(st.integers(0, length - size)) for length, size in zip(shape, sizes, strict=True)
        ]
    counts = torch.zeros(shape)
    for offsets, sizes in boxes:
        counts[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))] += 1
    assert tiles(shape, boxes) == bool((counts == 1).all())


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_never_runs_wherever_it_is_put(engine, checkpoint, tmp_path):
    trap = MakesFolder(tmp_path / "ran")
    (checkpoint / ".metadata").write_bytes(pickle.dumps(trap))
    assert engine.load(checkpoint, **Training(engine).objects) == {"progress": {"step": 2}}
    for file in [*checkpoint.glob("*.bin"), checkpoint / "shardwise.jsonl"]:
        file.write_bytes(pickle.dumps(trap))
        assert "damaged" in refused_load(engine, checkpoint)
    (checkpoint / "shardwise.jsonl").unlink()
    assert "torch.distributed.checkpoint" in refused_load(engine, checkpoint)
    torch.save({"weight": trap}, tmp_path / "weights.pt")
    assert "mkdir, and loading runs no code" in refusal(engine.load, tmp_path / "weights.pt", model=Model())
    assert not trap.path.exists()


def changed(change):
    def build():
        model = Model()
        change(model)
        return model

    return build


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model": lambda: Model(width=11)}, "stem.weight is (13, 7) there and (11, 7) here"),
        ({"model": changed(lambda m: m.blocks.pop(1))}, "Only there: blocks.2.norm.weight"),
        ({"model": changed(lambda m: m.add_module("extra", nn.Linear(1, 1)))}, "Missing there: extra.weight"),
        (
            {"model": changed(lambda m: setattr(m.blocks[1].norm, "weight", m.blocks[2].norm.weight))},
            "Tied here and different there: blocks.1.norm.weight and blocks.2.norm.weight",
        ),
        ({"optimizer": sgd}, "for AdamW, not SGD"),
        ({"optimizer": torch.optim.AdamW}, "its groups have [8, 17] of them there and [25] here"),
        (
            {"optimizer": lambda parameters: adam([*parameters[:-1], nn.Parameter(torch.ones(4))])},
            "is (5,) there and (4,) here",
        ),
    ],
    ids=["shape", "fewer", "more", "tie", "class", "groups", "loose"],
)
def test_a_checkpoint_of_another_model_or_optimizer_is_refused(engine, original, settings, named):
    assert named in refused_load(engine, original, Training(engine, seed=1, **settings))


def test_an_optimizer_of_other_layers_with_equal_shapes_is_refused(engine, tmp_path):
    model = Model()
    engine.save(tmp_path, model=model, optimizer=sgd(model.blocks[1].parameters()))
    message = refusal(engine.load, tmp_path, model=model, optimizer=sgd(model.blocks[2].parameters()))
    assert "model/blocks.1.norm.weight there is model/blocks.2.norm.weight here" in message


def test_wrong_keywords_and_kinds_are_refused(engine, original):
    training = Training(engine, seed=1).train(1)
    other = torch.optim.lr_scheduler.StepLR(sgd(Model().parameters()), 1)
    for changes, named in [
        ({"optimiser": training.optimizer}, "Did you mean 'optimizer'?"),
        ({"model": training.optimizer}, "'model' is a model there and an optimizer here"),
        ({"scheduler": other}, "for MultiStepLR, not StepLR"),
        ({"progress": 0}, "read it from the result"),
        ({"progress": []}, "'progress' does not take its saved state"),
        ({"background": True, "raises": ConfigError}, "an option of engine.save"),
    ]:
        assert named in refused_load(engine, original, training, **changes)
    with torch.device("meta"):
        unmade = Model()
    assert "meta device" in refused_load(engine, original, training, model=unmade)


def test_an_object_that_rejects_its_state_on_one_rank_rolls_all_others_back(ranks, original):
    class Picky:
        def __init__(self, rank):
            self.rank = rank

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            if state and self.rank == 1:
                raise KeyError("epoch")

    def script():
        with engine_named("oss") as engine:
            return refused_load(engine, original, progress=Picky(engine.rank))

    for message in ranks(2).run(script):
        assert "'progress' does not take its saved state: KeyError('epoch'). (Found by rank 1.)" in message


def test_state_that_needs_a_pickle_is_refused_before_anything_is_written(engine, tmp_path):
    for objects, named in [
        ({"run": {"arguments": [argparse.Namespace()]}}, r"run\['arguments'\]\[0\] is a Namespace"),
        ({"models": [Model()]}, "Pass it under a keyword of its own"),
        ({"model": nn.Linear(1, 1, device="meta")}, "model/weight is on the meta device"),
        ({"model": nn.LazyLinear(1)}, "lazy module"),
    ]:
        with pytest.raises(CheckpointError, match=named):
            engine.save(tmp_path / "new", **objects)
    assert not (tmp_path / "new").exists()


def test_bad_arguments_are_refused(engine, tmp_path):
    for path, keywords, named in [
        (tmp_path, {}, "Say what to save"),
        (tmp_path, {"step": 1, "keep_last": 0}, "keep_last takes a whole number"),
        (tmp_path, {"step": 1, "background": Model()}, "takes True or False"),
        (Model(), {"step": 1}, "takes a path first"),
    ]:
        assert named in refusal(engine.save, path, raises=ConfigError, **keywords)
    (tmp_path / "notes").write_text("mine")
    assert "is a file" in refusal(engine.save, tmp_path / "notes", step=1)
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_sharded_state_dict_is_not_taken_for_a_whole_one(ranks, tmp_path):
    def script():
        with engine_named("fsdp") as engine:
            return refusal(engine.save, tmp_path, model=Training(engine).model.state_dict())

    assert all("Pass the model or the optimizer itself" in message for message in ranks(2).run(script))


@pytest.mark.parametrize("name", ["ddp", "sharded_ddp", "fsdp"])
def test_a_save_on_rank_zero_alone_is_an_error_on_all_ranks(ranks, tmp_path, name):
    def script():
        with engine_named(name, timeout=600) as engine:
            training = Training(engine).train(1)
            if engine.rank == 0:
                return refusal(engine.save, tmp_path, raises=ShardwiseError, **training.objects)
            return refusal(training.train, 1, raises=ShardwiseError)

    for message in ranks(2).run(script):
        assert "rank 0 is in 'engine.save'" in message
        assert "All ranks must call" in message
    assert not list(tmp_path.iterdir())


def test_ranks_that_name_different_paths_or_see_different_folders_are_refused(ranks, tmp_path):
    def script():
        start = os.getcwd()
        with engine_named("ddp") as engine:
            own = tmp_path / f"node{engine.rank}"
            own.mkdir()
            os.chdir(own)
            try:
                return refusal(engine.save, own, step=1), refusal(engine.save, "checkpoint", step=1)
            finally:
                os.chdir(start)

    for paths, folders in ranks(2).run(script):
        assert "All ranks must pass the same path" in paths
        assert "file system" in folders
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
