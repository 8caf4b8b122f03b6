"""`engine.load` of a model folder gives what `from_pretrained` does, or changes nothing."""

import json
import shutil
import subprocess
import sys
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn

from shardwise import CheckpointError, ShardwiseError
from shardwise.plugins.transformers import save_pretrained
from tests.engines.pretrained.models import (
    ARCHITECTURES,
    assert_same_state,
    auto_class,
    build,
    engine_of,
    outputs,
    saved,
    trained,
    transformers,
)


def load_on_meta(name, architecture, folder, **options):
    with engine_of(name, **options) as engine:
        model = engine.prepare(build(architecture, seed=engine.rank, device="meta"))
        assert engine.load(folder, model=model) == {}
        return engine.full_state_dict(model), outputs(model)


def assert_loads(results, architecture, folder):
    expected = auto_class(architecture).from_pretrained(folder, dtype=torch.float32)
    assert_same_state(results[0][0], expected.state_dict())
    for _, logits in results:
        torch.testing.assert_close(logits, outputs(expected), rtol=0, atol=1e-6)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_model_on_the_meta_device_equals_from_pretrained(ranks, tmp_path, architecture):
    saved(architecture, tmp_path, max_shard_size="8KB")
    assert_loads(ranks(3).run(load_on_meta, "fsdp", architecture, tmp_path), architecture, tmp_path)


@pytest.mark.parametrize("name", ["ddp", "oss", "sharded_ddp"])
def test_every_engine_loads_a_folder_of_another_dtype(ranks, tmp_path, name):
    saved("mixtral", tmp_path).bfloat16().save_pretrained(tmp_path)
    assert_loads(ranks(2).run(load_on_meta, name, "mixtral", tmp_path), "mixtral", tmp_path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "fsdp",
            {
                "tensor_parallel": {
                    "size": 2,
                    "plan": {"dense_h_to_4h": "colwise", "dense_4h_to_h": "rowwise"},
                }
            },
        ),
        ("sharded_ddp", {"precision": "bf16", "master_weights": True}),
        ("fsdp", {"precision": "bf16", "master_weights": True}),
    ],
    ids=["tensor parallel", "masters", "fsdp masters"],
)
def test_a_folder_goes_in_and_out_exactly_under_other_layouts(ranks, tmp_path, name, options):
    expected = trained(build("gpt_neox", 5, intermediate_size=24))
    expected.save_pretrained(tmp_path / "in")

    def job():
        with engine_of(name, **options) as engine:
            model = engine.prepare(build("gpt_neox", device="meta", intermediate_size=24))
            engine.load(tmp_path / "in", model=model)
            save_pretrained(engine, model, tmp_path / "out")

    ranks(2).run(job)
    assert_same_state(
        auto_class("gpt_neox").from_pretrained(tmp_path / "out").state_dict(), expected.state_dict()
    )


def test_a_pipeline_of_plain_layers_goes_out_and_in(ranks, tmp_path):
    def layers(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3))

    def job():
        with engine_of("pipeline") as engine:
            save_pretrained(engine, engine.prepare(layers(0)), tmp_path)
            model = engine.prepare(layers(1))
            engine.load(tmp_path, model=model)
            return engine.full_state_dict(model)

    assert_same_state(ranks(2).run(job)[0], layers(0).state_dict())


@pytest.mark.parametrize("form", ["one", "before torch 1.6", "index"])
def test_bin_files_load(tmp_path, form):
    model = saved("llama", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    state = model.state_dict()  # with both keys of the tied weight
    if form == "index":
        places = {key: f"pytorch_model-{position % 2}.bin" for position, key in enumerate(state)}
        for file in set(places.values()):
            torch.save({key: state[key] for key in state if places[key] == file}, tmp_path / file)
        (tmp_path / "pytorch_model.bin.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": places})
        )
    else:
        torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=form == "one")
    assert_loads([load_on_meta("single", "llama", tmp_path)], "llama", tmp_path)


def test_old_names_and_a_missing_prefix_load_as_in_from_pretrained(tmp_path):
    state = saved("bert", tmp_path).state_dict()
    old = {k.replace("Norm.weight", "Norm.gamma").removeprefix("bert."): v.clone() for k, v in state.items()}
    old["embeddings.position_ids"] = torch.arange(32)[None]
    safetensors.torch.save_file(old, tmp_path / "model.safetensors")
    assert_loads([load_on_meta("single", "bert", tmp_path)], "bert", tmp_path)


def test_the_generation_config_comes_along(tmp_path):
    model = build("llama")
    model.generation_config.eos_token_id = [2, 9]
    model.save_pretrained(tmp_path)
    fresh = build("llama")
    engine_of("single").load(tmp_path, model=fresh)
    assert fresh.generation_config.eos_token_id == [2, 9]


def test_a_model_inside_another_module_gets_its_buffers(tmp_path):
    expected = saved("bert", tmp_path)
    engine, inner = engine_of("single"), build("bert", device="meta")
    engine.prepare(nn.ModuleDict({"inner": inner}))
    engine.load(tmp_path, model=inner)
    assert outputs(inner).equal(outputs(expected))


def test_a_weight_that_only_a_folder_can_fill_is_refused_until_it_has(ranks, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(
        text_config=sizes | {"vocab_size": 9}, vision_config=sizes | {"image_size": 32}
    )
    inputs = {"input_ids": torch.arange(6).view(2, 3), "pixel_values": torch.randn(1, 3, 32, 32)}
    expected = transformers.CLIPModel(config)
    expected.save_pretrained(tmp_path)

    def job():
        with engine_of("fsdp") as engine:
            with torch.device("meta"):
                model = transformers.CLIPModel(config)
            engine.prepare(model)
            with pytest.raises(
                ShardwiseError, match=r"'logit_scale' was built on the meta device.*engine\.load"
            ):
                model(**inputs)
            engine.load(tmp_path, model=model)
            return model(**inputs).logits_per_image.detach()

    torch.testing.assert_close(ranks(2).run(job)[0], expected(**inputs).logits_per_image)


def test_a_new_head_needs_strict_false_which_names_both_sides(ranks, tmp_path):
    expected = saved("gpt_neox", tmp_path).state_dict()

    def job(name):
        with engine_of(name) as engine:
            model = engine.prepare(build("gpt_neox", engine.rank, "SequenceClassification", "meta"))
            with pytest.raises(CheckpointError, match=r"unfilled: score.weight.*strict=False"):
                engine.load(tmp_path, model=model)
            with warnings.catch_warnings(record=True, action="always") as caught:
                engine.load(tmp_path, model=model, strict=False)
            assert all(one.filename == sys._getframe().f_code.co_filename for one in caught)
            return engine.full_state_dict(model), [str(one.message) for one in caught]

    (state, [message]), (_, silent) = ranks(2).run(job, "fsdp")
    assert "Left unfilled: score.weight. Left unused: embed_out.weight." in message
    assert silent == []
    assert state["gpt_neox.embed_in.weight"].equal(expected["gpt_neox.embed_in.weight"])
    assert_same_state(state, job("single")[0])


def _edit(change):
    def edit(folder):
        state = {k: v.clone() for k, v in safetensors.torch.load_file(folder / "model.safetensors").items()}
        change(state)
        safetensors.torch.save_file(state, folder / "model.safetensors")

    return edit


def _write(name, text):
    return lambda folder: (folder / name).write_text(text)


def _index(text):
    return lambda folder: (
        (folder / "model.safetensors").replace(folder / "model.safetensors.index.json").write_text(text)
    )


_EXPERT = "model.layers.1.block_sparse_moe.experts.10"
FAULTS = {
    "damaged or cut short": _write("model.safetensors", "x"),
    "git lfs pull": _write("model.safetensors", "version https://git-lfs.github.com/spec/v1\n"),
    "Download the weights": lambda folder: (folder / "model.safetensors").unlink(),
    "lists gone.safetensors": _index('{"weight_map": {"a": "gone.safetensors"}}'),
    "not valid JSON": _index('{"weight_map": {'),
    "quantized": _write("config.json", '{"quantization_config": {"quant_method": "fp8"}}'),
    r"norm.weight is \(3,\) there": _edit(lambda state: state.update({"model.norm.weight": torch.ones(3)})),
    "torch.int8 there": _edit(lambda state: state.update({"model.norm.weight": torch.ones(16).char()})),
    r"down_proj is \(10, ": _edit(lambda state: state.pop(f"{_EXPERT}.w2.weight")),
    "do not make up": _edit(lambda state: state.pop(f"{_EXPERT}.w1.weight")),
    "None of its keys": _edit(lambda state: [state.clear(), state.update(other=torch.ones(1))]),
}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    saved("mixtral", folder)
    return folder


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_folder_is_refused_and_changes_nothing(mixtral, tmp_path, message):
    FAULTS[message](shutil.copytree(mixtral, tmp_path / "copy"))
    model = build("mixtral")
    with pytest.raises(CheckpointError, match=f"nothing was changed.*{message}"):
        engine_of("single").load(tmp_path / "copy", model=model, strict=False)
    assert_same_state(model.state_dict(), build("mixtral").state_dict())


def test_weights_that_are_tied_here_and_differ_there_are_refused(tmp_path):
    build("llama", tie_word_embeddings=False).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="tie_word_embeddings=False"):
        engine_of("single").load(tmp_path, model=build("llama"))


def test_calls_that_a_folder_cannot_serve_are_refused(mixtral):
    engine, model = engine_of("single"), build("mixtral")
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(CheckpointError, match="Prepare the model first"):
        engine.load(mixtral, model=build("mixtral", device="meta"))
    with pytest.raises(CheckpointError, match="'optimizer' is no model"):
        engine.load(mixtral, model=model, optimizer=optimizer)
    assert engine.load(mixtral, model=model, optimizer=optimizer, missing_ok=True) is None


def test_ranks_that_name_different_folders_are_refused(ranks, mixtral, tmp_path):
    def job():
        with engine_of("ddp") as engine, pytest.raises(CheckpointError, match="same path"):
            engine.load([mixtral, tmp_path][engine.rank], model=build("mixtral"))

    ranks(2).run(job)


def test_checkpoints_beside_exported_weights_come_first_unless_they_are_trainers(tmp_path):
    saved("llama", tmp_path)
    engine, model = engine_of("single"), build("llama")
    engine.save(tmp_path / "step-1", model=model, step=1)
    assert engine.load(tmp_path, model=model) == {"step": 1}
    (tmp_path / "step-1/trainer_state.json").touch()
    assert engine.load(tmp_path, model=model) == {}


@pytest.mark.scripts
@pytest.mark.cold
def test_a_plain_module_needs_no_transformers(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(1, 2)}, tmp_path / "model.safetensors")
    program = (
        "import sys, torch, shardwise; model = torch.nn.Linear(2, 1, bias=False)\n"
        "shardwise.create_engine('single', device='cpu').load(sys.argv[1], model=model)\n"
        "print(model.weight.sum().item(), {'transformers', 'peft'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "2.0 set()\n"
