"""Paths, names, mappings, lists and overrides all lead to the same engine."""

import copy

import pytest
from omegaconf import OmegaConf
from torch import nn

from shardwise.configs import engine_block, from_config, load_config
from shardwise.engines.errors import ConfigError
from shardwise.engines.registry import engine_names


def test_every_kind_of_source_builds_the_engine(saved):
    values = {"engine": {"name": "zero3", "precision": "bf16"}}
    path = saved("engine: {name: zero3, precision: bf16}")
    merged = ["ddp_bf16", {"engine": "fsdp"}]
    for source in (path, str(path), "fsdp_bf16", values, values["engine"], OmegaConf.create(values), merged):
        engine = from_config(source)
        assert (engine.name, engine.options.precision) == ("fsdp", "bf16")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_each_engine_has_a_preset_per_precision(precision):
    for name in set(engine_names()) - ({"xla_fsdp"} if precision == "fp16" else set()):
        block = engine_block(f"{name}_{precision}")
        assert (block["name"], block["precision"]) == (name, precision)


def test_a_block_reads_back_as_itself():
    block = engine_block("fsdp_fp16", ["engine.wrap=[Block]"])
    assert engine_block({"engine": block}) == block


def test_later_files_win_key_by_key_whatever_their_spelling(saved):
    first = saved("Engine: {Name: ddp, Precision: 16, Scaler: {Init-Scale: 8, growth_interval: 5}}", "a.yaml")
    second = saved("engine: {scaler: {init_scale: 4}}", "b.yaml")
    block = engine_block([first, second], ["engine=oss"])
    assert (block["name"], block["precision"]) == ("oss", "fp16")
    assert (block["scaler"]["init_scale"], block["scaler"]["growth_interval"]) == (4, 5)


def test_an_override_adds_to_the_short_form(saved):
    config = load_config(saved("engine: fsdp\noutput: runs/${engine}"), ["+ENGINE.precision=bf16"])
    assert config.engine == {"name": "fsdp", "precision": "bf16"}
    assert config.output == "runs/fsdp"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("-1e-3", -0.001),
        ("null", None),
        ("[1, 2]", [1, 2]),
        ("'3'", "3"),
        ("-", "-"),
        (r"C:\My Books\a=b.txt", r"C:\My Books\a=b.txt"),
        ("Act 1: scene #2", "Act 1: scene #2"),
        ("${engine.name}", "ddp"),
    ],
)
def test_an_override_keeps_text_as_text(text, value):
    assert load_config("ddp_fp32", [f"Data.Path={text}"]).Data.Path == value


def test_interpolations_see_overrides_and_the_environment(saved, monkeypatch):
    monkeypatch.setenv("SCALE", "128")
    path = saved(
        "bits: 32\nengine: {name: ddp, precision: '${bits}', scaler: {init_scale: '${oc.env:SCALE}'}}"
    )
    block = engine_block(path, ["bits=16"])
    assert (block["precision"], block["scaler"]["init_scale"]) == ("fp16", 128)


def test_the_whole_block_may_be_an_interpolation(saved):
    path = saved("size: small\nsizes: {small: ddp, large: {Name: fsdp}}\nengine: ${sizes.${size}}")
    assert engine_block(path)["name"] == "ddp"
    block = engine_block(path, ["size=large", "engine.cpu_offload=yes"])
    assert (block["name"], block["cpu_offload"]) == ("fsdp", True)


def test_a_hydra_config_is_read_and_left_as_it_was():
    config = OmegaConf.create({"bits": 16, "run": "???", "engine": {"name": "oss", "precision": "${bits}"}})
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config, True)
    before = copy.deepcopy(config)
    assert engine_block(config.engine)["precision"] == "fp16"
    assert engine_block(config, ["engine.timeout=5"])["timeout"] == 5
    assert config == before


def test_a_dict_may_hold_classes_and_is_left_as_it_was():
    values = {"engine": {"name": "fsdp", "wrap": [nn.Linear]}}
    assert engine_block(values)["wrap"] == [nn.Linear]
    assert values == {"engine": {"name": "fsdp", "wrap": [nn.Linear]}}


def test_a_folder_does_not_hide_a_bundled_name(tmp_path, monkeypatch):
    (tmp_path / "oss_bf16").mkdir()
    monkeypatch.chdir(tmp_path)
    assert engine_block("oss_bf16")["name"] == "oss"


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("fsdp_bf61", [], "Did you mean 'fsdp_bf16'"),
        ("missing/train.yaml", [], "missing/train.yaml: no such file"),
        (".", [], "cannot be read"),
        (None, [], "A config is a path"),
        ("ddp_fp32", ["engine.name"], "expected key=value"),
        ("ddp_fp32", ["engine.name=fsdq"], "override 'engine.name=fsdq'.*Did you mean 'fsdp'"),
        ("ddp_fp32", ["engine.wrap=[a"], r"override 'engine.wrap=\[a'.*not valid YAML"),
        (["ddp_fp32", {"a": [1]}, {"a": {"b": 1}}], [], "merge"),
    ],
)
def test_a_bad_source_or_override_is_named(source, overrides, message):
    with pytest.raises(ConfigError, match=message):
        engine_block(source, overrides)
