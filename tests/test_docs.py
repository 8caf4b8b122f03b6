"""The docs' code runs, their links lead somewhere, and the table of features is true."""

import contextlib
import re

import pytest
import torch
import yaml
from torch import nn

import shardwise
from benchmarks import publish
from tests import manual
from tests.engines.conformance.harness import Block, assert_close, error_on_rank, mse, on_rank, reference, sgd
from tests.manual import PAGES, ROOT

#: Each kind of block that a test below runs or checks, by its language and title.
KINDS = {(language, "") for language in ("python", "sh", "yaml")} | {("text", "output")}
KINDS |= {(language, "fragment") for language in ("py", "sh", "yaml")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_block_runs_or_is_marked(page):
    for _, language, title, code in manual.FENCE.findall(PAGES[page]):
        assert (language, title) in KINDS, code
        assert (language, title) != ("yaml", "") or re.search("^engine:", code, re.M), code
        assert language in ("python", "py") or not re.search(r"^ *(import \w+$|from \S+ import )", code, re.M)


@pytest.mark.scripts
@pytest.mark.timeout(400)
@pytest.mark.parametrize("code", manual.blocks(PAGES, "python"))
def test_a_script_runs(code, tmp_path):
    manual.run_script(code, tmp_path)


@pytest.mark.scripts
@pytest.mark.timeout(400)
@pytest.mark.parametrize("code", manual.blocks(PAGES, "sh", fragments=False))
def test_a_command_runs(code, tmp_path):
    manual.run_commands(code, tmp_path)


@pytest.mark.parametrize("code", manual.blocks(PAGES, "py"))
def test_a_fragment_is_python_and_uses_names_that_exist(code):
    manual.check_fragment(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_names_and_commands_exist(page):
    manual.check_prose(PAGES[page])


@pytest.mark.parametrize("code", manual.blocks(PAGES, "yaml", holding="^engine:"))
def test_an_engine_block_is_valid(code):
    assert isinstance(shardwise.from_config(yaml.safe_load(code)), shardwise.Engine)


def test_every_link_leads_to_a_file_and_the_readme_to_every_page():
    links = {page: re.findall(r"\]\((?!https?:)([^)#]+)", text) for page, text in PAGES.items()}
    assert [
        (page.name, link) for page in PAGES for link in links[page] if not (page.parent / link).exists()
    ] == []
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(links[ROOT / "README.md"])


def test_every_path_that_a_page_names_exists():
    folders = "benchmarks|configs|docs|engines|examples|plugins|src|tests"
    paths = {path for text in PAGES.values() for path in re.findall(rf"`((?:{folders})/[\w./-]*)`", text)}
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_benchmarks_table_shows_the_benchmarks_output():
    page = PAGES[publish.PAGE]
    assert publish.filled(page, publish.figures()) == page, "run: python -m benchmarks.publish"
    assert (
        publish.filled(page, {"step time": {"fsdp/network": 9.876}}).count("| `fsdp`, network | 9.88 |") == 1
    )


def build(normalised=False):
    return nn.Sequential(
        nn.Linear(7, 12), Block(12), Block(12), nn.Linear(12, 5), *[nn.BatchNorm1d(5)] * normalised
    )


def using(feature, folder):
    """A run that needs `feature`, and gives the plain result if it works."""

    def script(run):
        engine, is_ours = run.engine, not run.is_reference
        with torch.device("meta" if feature == "meta-device models" and is_ours else "cpu"):
            model = build(normalised=feature == "`sync_bn`")
        optimizers = {
            "Adafactor, Muon, LAMB": torch.optim.Adafactor,
            "LBFGS": lambda ps: torch.optim.LBFGS(ps, 0.1, 1),
        }
        model, optimizer = run.prepared(model, optimizers.get(feature, sgd))
        average = engine.average_weights(model) if feature == "`average_weights`" and is_ours else None

        def closure():
            batches = [run.batch(0)]
            for x, y in engine.accumulate(batches) if feature == "`accumulate`" and is_ours else batches:
                with engine.no_sync() if feature == "`no_sync`" else contextlib.nullcontext():
                    if feature == "`backward`":
                        engine.backward(loss := mse(model(x), y))
                    else:
                        loss = engine.forward_backward(model, x, y, mse)
            if feature == "clipping by norm and value":
                engine.clip_grad_value(optimizer, 0.1)
                engine.clip_grad_norm(optimizer, 0.1)
            return loss

        assert engine.step(optimizer, closure)
        if feature == "checkpoints" and is_ours:
            engine.save(folder, model=model)
            model, _ = run.prepared(build())
            engine.load(folder, model=model)
        if average is not None:
            average.update()
            engine.step(optimizer)
            average.copy_to_model()
        return run.weights(model)

    return script


OPTIONS = {
    "bf16": {"precision": "bf16"},
    "fp16 with a loss scale": {"precision": "fp16", "scaler": {"init_scale": 64}},
    "`activation_checkpointing`": {"activation_checkpointing": True},
    "`compile`": {"compile": "eager"},
    "`sync_bn`": {"sync_bn": True},
    "`cpu_offload`": {"cpu_offload": True},
    "`tensor_parallel`": {"tensor_parallel": {"size": 2, "plan": {"0": "colwise_gather"}}},
}
ENGINES = ["single", "ddp", "oss", "sharded_ddp", "fsdp", "pipeline"]
FEATURES = [
    *OPTIONS,
    "`forward_backward`",
    "`backward`",
    "`no_sync`",
    "`accumulate`",
    "clipping by norm and value",
]
FEATURES += ["`average_weights`", "meta-device models", "checkpoints", "Adafactor, Muon, LAMB", "LBFGS"]


@pytest.mark.parametrize("feature", FEATURES)
def test_the_table_of_features_is_true(ranks, feature, tmp_path):
    section = PAGES[ROOT / "docs/engines.md"].split("## What works where")[1].split("\n## ")[0]
    ((_, rows),) = publish.tables(section)
    exceptions = {re.sub(r"\[(.*)\].*", r"\1", row[0]): re.findall(r"`(\w+)`", row[1]) for row in rows}
    assert exceptions.keys() <= set(FEATURES)
    for name in ENGINES:
        script = using(feature, tmp_path / name)
        options = OPTIONS.get(feature, {}) | ({"chunks": 1} if name == "pipeline" else {})
        call = (lambda function, *args: [function(*args)]) if name == "single" else ranks(2).run
        if name not in exceptions.get(feature, ENGINES):
            kind = shardwise.ConfigError if feature in OPTIONS else shardwise.ShardwiseError
            assert all(call(error_on_rank, script, name, options, kind))
            continue
        replicas = 1 if name in ("single", "pipeline") or feature == "`tensor_parallel`" else 2
        tolerance = 5e-3 if "precision" in options else 2e-6
        assert_close(call(on_rank, script, name, options)[0], reference(script, replicas), tolerance)
