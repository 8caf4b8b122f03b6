"""The format, and the plain files that go in and come out."""

import collections
import hashlib
import json
import math
import os
import pathlib
import subprocess
import sys

import numpy
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shardwise.engines.checkpoint import datafile, export, tensors
from shardwise.engines.checkpoint.storage import locate
from shardwise.engines.errors import CheckpointError, ConfigError
from shardwise.engines.sharding.shards import flat_boxes
from tests.engines.checkpoint import fixture
from tests.engines.checkpoint.training import (
    Model,
    Training,
    assert_equal,
    engine_named,
    plain,
    refusal,
    train_and_save,
)
from tests.engines.conformance.harness import assert_close


@pytest.fixture(scope="module")
def checkpoint(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint")
    ranks(2).run(train_and_save, "sharded_ddp", path)
    return path


@pytest.fixture
def engine():
    with engine_named("single") as engine:
        yield engine


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.layout, actual.shape) == (
            expected.dtype,
            expected.layout,
            expected.shape,
        )
        assert actual.to_dense().tolist() == expected.to_dense().tolist()
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, set | frozenset):
        assert actual == expected
    else:
        assert repr(actual) == repr(expected)


@pytest.mark.parametrize("path", fixture.PATHS, ids=lambda path: path.name)
def test_the_committed_checkpoint_of_each_format_opens(engine, path):
    objects = fixture.build(engine, seed=1)
    values = engine.load(path, **objects)
    assert_same(values["values"], fixture.VALUES)
    weight = torch.arange(15.0).view(5, 3)
    assert_equal(objects["model"].weight.detach(), weight - 0.5)
    assert_equal(objects["optimizer"].state[objects["model"].weight]["momentum_buffer"], torch.ones(5, 3))
    assert objects["optimizer"].param_groups[0]["lr"] == objects["scheduler"].get_last_lr()[0] == 0.25
    assert_equal(objects["average"].full_state_dict()["weight"], weight - 0.5)
    assert [batch.tolist() for batch in objects["loader"]] == [[2], [3]]
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(7).get_state())
    with engine_named("single", precision="fp16") as scaled:
        scaled.load(path)
        assert scaled.loss_scale == 8


def test_the_documented_format_is_enough_to_read_a_tensor(checkpoint):
    header, body = (checkpoint / "shardwise.jsonl").read_bytes().splitlines(keepends=True)
    assert json.loads(header) == {"format": 3, "sha256": hashlib.sha256(body).hexdigest()}
    body = json.loads(body)
    for file in body["files"]:
        content = (checkpoint / file["name"]).read_bytes()
        boxes, checksums = content[: file["bytes"]], content[file["bytes"] :]
        pieces = [boxes[at : at + file["piece_bytes"]] for at in range(0, len(boxes), file["piece_bytes"])]
        assert checksums == b"".join(hashlib.sha256(piece).digest() for piece in pieces)
        assert hashlib.sha256(checksums).hexdigest() == file["sha256"]
    for key, expected in plain(2).model.state_dict().items():
        tensor = body["tensors"][name := body["objects"]["model"]["state"][key]["tensor"]]
        whole = numpy.empty(tensor["shape"], tensor["dtype"])
        for file in body["files"][slice(*tensor["files"])]:
            path = checkpoint / file["name"]
            for position, offsets, sizes in json.loads(
                path.read_bytes()[file["index_at"] : file["bytes"]]
            ).get(name, []):
                values = numpy.fromfile(path, tensor["dtype"], math.prod(sizes), offset=position)
                whole[tuple(map(slice, offsets, numpy.add(offsets, sizes)))] = values.reshape(sizes)
        assert_close(torch.from_numpy(whole), expected)


DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.complex128]
TENSORS = st.builds(
    lambda shape, dtype: torch.arange(math.prod(shape)).view(shape).to(dtype).transpose(0, -1),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(DTYPES),
)
KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
VALUES = st.recursive(
    KEYS | st.floats() | st.complex_numbers() | TENSORS | st.sets(KEYS),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS | st.tuples(KEYS), inner),
    max_leaves=8,
)


def test_values_come_back_equal_and_of_their_type(engine, tmp_path):
    @settings(max_examples=25)
    @given(VALUES)
    def check(value):
        engine.save(tmp_path, value=value)
        assert_same(engine.load(tmp_path)["value"], value)

    check()


def test_generators_lists_and_tensors_load_in_place(engine, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        generators = {"torch": torch.Generator().manual_seed(seed), "numpy": numpy.random.default_rng(seed)}
        return generators | {
            "losses": [seed] * seed,
            "queue": torch.rand(2),
            "alpha": nn.Parameter(torch.rand(1)),
        }

    saved, loaded = build(1), build(2)
    engine.save(tmp_path, **saved)
    engine.load(tmp_path, **loaded)
    assert loaded.pop("numpy").random() == saved.pop("numpy").random()
    assert_equal(loaded.pop("torch").get_state(), saved.pop("torch").get_state())
    assert_equal(loaded, saved)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_any_cut_of_a_tensor_reads_from_any_other(tmp_path_factory, shape, data):
    whole = torch.arange(math.prod(shape), dtype=torch.float32).view(shape)

    def cut():
        order = data.draw(st.permutations(range(len(shape))))
        strides = torch.empty_permuted(shape, order).stride()
        stops = sorted(data.draw(st.lists(st.integers(0, whole.numel()), max_size=3)))
        spans = zip([0, *stops], [*stops, whole.numel()], strict=True)
        return [box for a, b in spans for box in flat_boxes(torch.zeros(b - a), shape, strides, a)]

    written, wanted = cut(), cut()
    file = datafile.DataFile(locate(tmp_path_factory.mktemp("cut")), "data.bin", whole.nbytes, piece_bytes=24)
    boxes, position = [], 0
    stored = tensors.StoredTensor(whole.shape, whole.dtype, lambda: [boxes])
    for box in written:
        box.values.copy_(box.within(whole))
        boxes.append(tensors.StoredBox(file, position, list(box.offsets), list(box.values.shape)))
        position += box.values.nbytes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "_SLAB_BYTES", data.draw(st.integers(1, 64)))
        file.sha256 = file.write(raw for box in written for raw in tensors.bytes_of(box.values))
        file.verify()
        tensors.fill([(stored, box) for box in wanted])
        for box in wanted:
            assert torch.equal(box.values, box.within(whole))


def test_an_exported_run_goes_on_in_plain_pytorch(checkpoint, tmp_path):
    assert export(checkpoint, tmp_path / "all.pt") == [
        "model",
        "optimizer",
        "scheduler",
        "average",
        "progress",
    ]
    held, training = torch.load(tmp_path / "all.pt", weights_only=True), plain(0, seed=1)
    for name in ("model", "optimizer", "scheduler"):
        getattr(training, name).load_state_dict(held[name])
    training.average.module.load_state_dict(held["average"])
    training.average.n_averaged += 2
    (training.temperature.data,) = held["optimizer"]["parameters"].values()
    training.progress = held["progress"]
    assert_close(training.train(2).state(), plain(4).state())
    assert b"shardwise" not in (tmp_path / "all.pt").read_bytes()


def test_exported_weights_load_strictly_into_the_plain_model(checkpoint, tmp_path):
    expected = plain(2).state()
    for name, only, read in [
        ("model.safetensors", None, safetensors.torch.load_file),
        ("average.safetensors", "average", safetensors.torch.load_file),
        ("model.pt", "model", torch.load),
    ]:
        export(checkpoint, tmp_path / "new" / name, only=only)
        model = Model()
        model.load_state_dict(read(tmp_path / "new" / name))
        assert_close(model.state_dict(), expected[only or "model"])
    assert len({path.stat().st_mode for path in (tmp_path / "new").iterdir()}) == 1


def test_an_exported_average_has_the_buffers_of_its_own_model_and_dtype_casts_only_weights(engine, tmp_path):
    teacher, student = Model(), engine.prepare(Model())
    engine.save(tmp_path, teacher=teacher, student=student, average=engine.average_weights(student))
    for only in ("student", "average"):
        export(tmp_path, tmp_path / "out.safetensors", only=only, dtype=torch.bfloat16)
        expected = {key: value.bfloat16() for key, value in student.state_dict().items()}
        assert_equal(
            safetensors.torch.load_file(tmp_path / "out.safetensors"), expected | {"shift": student.shift}
        )
    assert "floating-point dtype" in refusal(export, tmp_path, "out.pt", dtype="bf16", raises=ConfigError)


@pytest.mark.scripts
def test_export_runs_with_no_process_group_even_under_torchruns_variables(checkpoint, tmp_path):
    code = "import sys; from shardwise.engines.checkpoint import export; export(*sys.argv[1:])"
    variables = os.environ | {"RANK": "0", "WORLD_SIZE": "2"}
    subprocess.run([sys.executable, "-c", code, checkpoint, tmp_path / "a.pt"], env=variables, check=True)
    assert "model" in torch.load(tmp_path / "a.pt")


def test_a_refused_export_leaves_the_output_alone(checkpoint, tmp_path):
    (out := tmp_path / "out.safetensors").write_text("mine")
    for arguments, only, named in [
        ((checkpoint, tmp_path / "out.json"), None, "must end in .safetensors or .pt"),
        ((tmp_path, out), None, "No checkpoint is there"),
        ((checkpoint, out), "optimizer", "holds only weights"),
        ((checkpoint, out), "modle", "Did you mean 'model'"),
        ((checkpoint, out / "below.pt"), None, "is a file"),
    ]:
        with pytest.raises(CheckpointError, match=named):
            export(*arguments, only=only)
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(out, "mine")]


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_plain_files_load_into_a_sharded_model(ranks, tmp_path, name):
    def script():
        with engine_named(name) as engine:
            loaded = []
            for file in ("weights.safetensors", "weights.pt", "lightning.ckpt"):
                model = engine.prepare(Model())
                engine.load(tmp_path / file, model=model)
                loaded.append(engine.full_state_dict(model))
            training = Training(engine, seed=1)
            objects = {key: value for key, value in training.objects.items() if key != "average"}
            engine.load(tmp_path / "run.pt", temperature=training.temperature, **objects)
            return loaded, training.train(2).state()["model"]

    source = plain(2, model=lambda: Model().to(memory_format=torch.contiguous_format))
    weights = source.model.state_dict()
    safetensors.torch.save_model(source.model, tmp_path / "weights.safetensors")  # drops a tied key
    torch.save(weights, tmp_path / "weights.pt")
    torch.save({"epoch": 1, "state_dict": weights}, tmp_path / "lightning.ckpt")
    run = {key: getattr(source, key).state_dict() for key in ("model", "optimizer", "scheduler")}
    torch.save(run | {"progress": source.progress, "temperature": source.temperature}, tmp_path / "run.pt")
    loaded, continued = ranks(2).run(script)[0]
    assert_equal(loaded, [weights] * 3)
    assert_close(continued, plain(4).model.state_dict())


def test_strict_false_loads_the_keys_that_both_have_and_casts_them(engine, tmp_path):
    pretrained = nn.Sequential(collections.OrderedDict(trunk=nn.Linear(2, 3), old=nn.Linear(3, 1))).bfloat16()
    model = nn.Sequential(collections.OrderedDict(trunk=nn.Linear(2, 3), new=nn.Linear(3, 4)))
    torch.save(pretrained.state_dict(), path := tmp_path / "pretrained.pt")
    expected = pretrained.trunk.weight.float(), model.new.weight.clone()
    assert "or pass strict=False" in refusal(engine.load, path, model=model)
    assert "Only there: trunk.weight" in refusal(engine.load, path, model=nn.Linear(2, 3), strict=False)
    left = "Left unfilled in 'model': new.weight, new.bias. Left unused: old.weight, old.bias."
    with pytest.warns(UserWarning, match=left) as warned:
        engine.load(path, model=model, strict=False)
    assert warned[0].filename == __file__
    assert_equal((model.trunk.weight, model.new.weight), expected)


def test_a_file_that_holds_no_weights_is_refused(engine, checkpoint, tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(9)}, cut := tmp_path / "cut.safetensors")
    cut.write_bytes(cut.read_bytes()[:-1])
    torch.save([1], tmp_path / "list.pt")
    (tmp_path / "empty.pt").touch()
    for path, named in [
        (cut, "damaged"),
        (tmp_path / "empty.pt", "damaged"),
        (pathlib.Path(__file__), "neither safetensors nor"),
        (tmp_path / "list.pt", "holds a list"),
        (checkpoint / "shardwise.jsonl", "Pass the folder"),
    ]:
        assert named in refusal(engine.load, path, model=Model())
