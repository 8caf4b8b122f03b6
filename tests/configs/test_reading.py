"""Files as people save them give the clean file's result, or a message with the file, the key and a remedy."""

import contextlib
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.configs import engine_block, load_config
from shardwise.configs.limits import MAX_BYTES
from shardwise.engines.errors import ConfigError

CLEAN = """\
# größer
engine:
  name: sharded_ddp
  precision: fp16
  sync_bn: true
  scaler:
    init_scale: 10000000.0
    growth_interval: 600
"""

VARIANTS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le without a mark": CLEAN.encode("utf-16-le"),
    "utf-16-be without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "cp1252": CLEAN.encode("cp1252"),
    "upper case": CLEAN.upper(),
    "title case": CLEAN.title(),
    "hyphens": CLEAN.replace("_", "-"),
    "document markers": f"---\n{CLEAN}---\n",
    "tabs between and after": CLEAN.replace(": ", ":\t").replace("true", "true\t"),
    "no-break space after a key": CLEAN.replace(": ", ":\u00a0"),
    "json with an escaped emoji": json.dumps({"note": "\U0001f680", **yaml.safe_load(CLEAN)}, indent="\t"),
    "alias": CLEAN.replace("sharded_ddp", "ZeRO2"),
    "16": CLEAN.replace("fp16", "16"),
    "16-mixed": CLEAN.replace("fp16", "16-mixed"),
    "float16": CLEAN.replace("fp16", "torch.float16"),
    "1e7": CLEAN.replace("10000000.0", "1e7"),
    "quoted 1e7": CLEAN.replace("10000000.0", "'1E+7'"),
    "underscores": CLEAN.replace("10000000.0", "10_000_000"),
    "whole number as 6e2": CLEAN.replace("600", "6e2"),
    "leading zero is not octal": CLEAN.replace("600", "0600"),
    "yes": CLEAN.replace("true", "yes"),
    "quoted True": CLEAN.replace("true", '"True"'),
    "1 for true": CLEAN.replace("true", "1"),
    "json": '{"engine": {"name": "sharded_ddp", "precision": 16, "sync_bn": true,'
    ' "scaler": {"init_scale": 1e7, "growth_interval": 600}}}',
    "dotted keys": "engine: zero2\nengine.precision: fp16\nengine.sync_bn: on\n"
    "engine.scaler.init_scale: 1e7\nengine.scaler.growth_interval: 600",
    "anchors": "base: &base {name: ddp, precision: fp16, sync_bn: true}\n"
    "engine: {<<: *base, name: sharded_ddp, scaler: {init_scale: 1e7, growth_interval: 600}}",
}


def test_the_clean_file_reads_as_written(saved):
    block = engine_block(saved(CLEAN))
    assert (block["name"], block["precision"], block["sync_bn"]) == ("sharded_ddp", "fp16", True)
    assert (block["scaler"]["init_scale"], block["scaler"]["growth_interval"]) == (1e7, 600)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_clean_files_block(saved, variant):
    assert engine_block(saved(VARIANTS[variant])) == engine_block(saved(CLEAN, "clean.yaml"))


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("wrap: DecoderBlock", "wrap", ["DecoderBlock"]),
        ("wrap: Attention, MLP", "wrap", ["Attention", "MLP"]),
        ("wrap: None", "wrap", None),
        ("sharding: None", "sharding", "none"),
        ("sharding: GRAD-OP", "sharding", "grad_op"),
        ("activation_checkpointing: 'no'", "activation_checkpointing", False),
        ("compile: 'False'", "compile", False),
        ("compile: Inductor", "compile", "inductor"),
        ("device: CPU", "device", "cpu"),
        ("min_num_params: 1e7", "min_num_params", 10_000_000),
        ("precision: bf16-mixed", "precision", "bf16"),
        ("precision: 32", "precision", "fp32"),
    ],
)
def test_a_value_is_read_by_its_options_type(saved, line, key, value):
    found = engine_block(saved(f"engine:\n  name: zero3\n  {line}\n  scaler:\n"))[key]
    assert (found, type(found)) == (value, type(value))


def test_other_keys_keep_their_case_and_their_values(saved):
    path = saved("Engine: FSDP\nModel: {Hidden-Size: 1e3, on: Text, day: 2024-01-31, id: 007, at: 1:30}")
    model = {"Hidden-Size": 1000.0, "on": "Text", "day": "2024-01-31", "id": "007", "at": "1:30"}
    assert load_config(path) == {"Model": model, "engine": {"name": "FSDP"}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("engine: fsdb", ["line 1", "engine.name", "Did you mean 'fsdp'"]),
        ("engine:\n  name: ddp\n  precison: bf16", ["line 3", "engine.precison", "Did you mean 'precision'"]),
        ("engine:\n  name: ddp\n  precision: bf61", ["line 3", "engine.precision", "Did you mean 'bf16'"]),
        ("engine:\n  name: ddp\n  precision: bf16-true", ["engine.precision", "fp32, bf16, fp16"]),
        ("engine:\n  name: ddp\n  scaler:\n    init_scal: 2", ["line 4", "Did you mean 'init_scale'"]),
        ("engine:\n  name: ddp\n  scaler:\n    init_scale: 1,024", ["engine.scaler.init_scale", "a number"]),
        ("engine:\n  name: ddp\n  timeout: -1", ["line 3", "engine.timeout", "above 0"]),
        ("engine:\n  name: ddp\n  sync_bn: maybe", ["engine.sync_bn", "true or false"]),
        ("engine:\n  name: ddp\n  shard_size: 2", ["engine.shard_size", "belongs to engine 'fsdp'"]),
        ("engine:\n  nmae: ddp", ["'nmae' meant to be 'name'"]),
        ("engine:\n  precision: bf16", ["engine.name is missing", "sharded_ddp"]),
        ("engine:\nname: ddp", ["engine.name is missing"]),
        ("engin: ddp\noptimizer: {name: sgd}", ["'engin' meant to be 'engine'"]),
        ("steps: 3", ["no 'engine' key"]),
        ("engine: [ddp]", ["a name or a mapping"]),
        ("engine:\n\tname: ddp", ["line 2", "name: ddp", "tab"]),
        ("engine:\n  name: ddp\n\tprecision: bf16", ["line 3", "precision", "tab"]),
        ("engine:\n  name: ddp\n\u00a0\u00a0precision: bf16", ["line 3", "no-break spaces"]),
        ("engine:\n  name: ddp\n  name: oss", ["line 3", "duplicate key 'engine.name'", "line 2"]),
        ("engine:\n  name: ddp\n  sync-bn: no\n  SYNC_BN: yes", ["line 4", "duplicate key 'engine.sync_bn'"]),
        ("engine: ddp\nEngine: oss", ["line 2", "duplicate key"]),
        ("engine: ddp\nengine.name: oss", ["duplicate key 'engine.name'"]),
        ("engine: ddp\n---\nengine: oss", ["line 3", "second document"]),
        ("engine:ddp", ["space after the colon"]),
        ("engine: {name: ddp", ["not valid YAML"]),
        ("# nothing\n", ["empty"]),
        ("engine: ${strategy}", ["strategy"]),
        ("engine:\n  name: ???", ["engine.name is '???'"]),
        ("a: ${b}\nb: ${a}\nengine: ${a}", ["nterpolation"]),
        ("engine:\n  name: ${", ["engine.name"]),
        (b"\x80\x02}q\x00(X\x01", ["not YAML text"]),
    ],
)
def test_a_mistake_gets_file_key_and_remedy(saved, text, expected):
    with pytest.raises(ConfigError) as caught:
        engine_block(saved(text))
    for part in ["train.yaml", *expected]:
        assert part in str(caught.value)


def _bomb(first, entry):
    return "\n".join([f"a0: {first}", *(f"a{n + 1}: {entry(n)}" for n in range(12)), "engine: ${a12}"])


OVERSIZED = {
    "aliases": (_bomb("&a0 [x]", lambda n: f"&a{n + 1} [{f'*a{n}, ' * 9}]"), "too large"),
    "merge keys": (_bomb("&a0 {x: 1}", lambda n: f"&a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}"), "too large"),
    "interpolations": (_bomb("x", lambda n: f"${{a{n}}}" * 9), "too large"),
    "relative interpolations": (_bomb("x", lambda n: f"${{.a{n}}}" * 9), "too large"),
    "own alias": ("engine: &a {scaler: *a}", "contains itself"),
    "nesting": ("engine: " + "[" * 100_000 + "]" * 100_000, "levels deep"),
    "bytes": ("engine: ddp\n" + "#" * MAX_BYTES, "larger than 1 MiB"),
}


@pytest.mark.parametrize("kind", OVERSIZED)
def test_a_file_past_the_limits_is_refused_before_it_is_expanded(saved, kind):
    text, message = OVERSIZED[kind]
    with pytest.raises(ConfigError, match=message):
        engine_block(saved(text))


@pytest.mark.parametrize(
    "text",
    [
        "engine: !!python/object/apply:os.mkdir ['{marker}']",
        "engine: {{_target_: os.mkdir, path: '{marker}'}}",
        "engine: {{name: fsdp, wrap: {{_target_: os.mkdir, path: '{marker}'}}}}",
        "engine: {{_target_: planted.Engine}}",
        "engine: planted:Engine",
    ],
)
def test_reading_never_imports_or_calls_what_a_file_names(saved, tmp_path, monkeypatch, text):
    marker = tmp_path / "ran"
    saved(f"import os; os.mkdir({str(marker)!r})", "planted.py")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError):
        engine_block(saved(text.format(marker=marker)))
    assert not marker.exists()


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 12), st.text(":-?[]{}&*!$#'\n\t .1e<=")))
)
def test_any_edit_gives_a_block_or_our_own_error(tmp_path_factory, edits):
    text = CLEAN
    for start, length, inserted in edits[:3]:
        text = text[:start] + inserted[:4] + text[start + length :]
    path = tmp_path_factory.getbasetemp() / "edited.yaml"
    path.write_text(text, encoding="utf-8")
    with contextlib.suppress(ConfigError):
        assert engine_block(path)["name"] == "sharded_ddp"


@settings(max_examples=60)
@given(
    st.text("aSäöëçñßéÅØ€ -_", min_size=1, max_size=20).map("x{}x".format),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"]),
)
def test_text_that_is_no_prose_keeps_its_letters(saved, name, encoding):
    assert load_config(saved(f"engine: ddp\nname: {name}\n".encode(encoding))).name == name
