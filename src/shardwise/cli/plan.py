"""Predict each engine's memory and traffic, and say which fits. Needs no GPU and allocates no model.

In place of a config, name a Hugging Face folder or its config.json. It needs no weights.
The plan is for GPUs unless the config has engine.device=cpu.
"""

import argparse
import dataclasses
import functools
import inspect
import itertools
import json
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from shardwise.cli.batches import count_microbatches, require_a_sample_for_each
from shardwise.cli.config import add_config_arguments, sources_and_overrides
from shardwise.cli.objective import Objective
from shardwise.cli.recipe import Recipe, read_recipe
from shardwise.cli.remedies import Change, Job, find_remedies
from shardwise.cli.samples import Stream
from shardwise.configs import engine_block
from shardwise.configs.reader import read_json
from shardwise.configs.schema import plain
from shardwise.configs.sources import bundled
from shardwise.configs.spelling import fold
from shardwise.engines import compat, registry
from shardwise.engines.errors import ConfigError, ShardwiseError
from shardwise.engines.modules.batches import count_samples, map_leaves
from shardwise.engines.options import option_types
from shardwise.engines.planning import Plan, plan
from shardwise.engines.planning.planner import HEADROOM, LAYOUTS, PLANNED_ENGINES
from shardwise.engines.planning.sizes import format_bytes

EXAMPLE = """
    shardwise plan gpt model.blocks=32 model.width=4096 --world-size 8 --memory 24GB
    shardwise plan models/llama --sequence-length 2048 --microbatch-size 2 --world-size 8 --memory 80GB
    shardwise plan --params 7.5e9 --world-size 64 --layout mixed-adam --json
"""

#: Under a `collate` that pads, the longest of these many samples stands for all.
_SAMPLES_LOOKED_AT = 64
_USUAL_LENGTH = 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add("--world-size", type=int, metavar="N", help="the number of ranks; by default the config's devices")
    add("--memory", metavar="SIZE", help="one rank's memory, such as 24GB or 80GiB")
    add(
        "--headroom",
        default=HEADROOM,
        metavar="SIZE",
        help="what to leave free, such as 2GB; %(default)s by default",
    )
    add(
        "--microbatch-size",
        type=int,
        metavar="N",
        help="samples on a rank at a time; 1 for a folder by default",
    )
    add(
        "--sequence-length",
        "--seq-len",
        type=int,
        metavar="N",
        help="tokens in a sample of a Hugging Face model; for a folder as many as it allows, up to 2048, by default",
    )
    add("--params", type=float, metavar="COUNT", help="plan from a number of parameters, without a config")
    add(
        "--layout",
        choices=LAYOUTS,
        default=LAYOUTS[0],
        help="what the engines hold, or the ZeRO paper's count",
    )
    add("--no-activations", action="store_true", help="do not read the data or trace the model")
    add(
        "--json",
        action="store_true",
        help="print the fields of Plan.as_dict as JSON, and under `remedies` the changes after which an engine is best",
    )


@dataclasses.dataclass
class _Question:
    ranks: int
    #: The engine options that were changed.
    options: dict[str, Any]
    #: The other arguments of `plan` that no remedy changes.
    fixed: dict[str, Any]
    #: The inputs and targets of some samples, if activations count.
    batch: tuple[Any, Any] | None = None
    recipe: Recipe | None = None
    #: Whether more ranks make the batch larger, and not each one's share smaller.
    batch_grows: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)
    #: Gives the same question with more overrides of its config.
    overridden: Callable[[tuple[str, ...]], "_Question"] | None = None

    def microbatches(self, change: Change) -> tuple[int, int]:
        """How many a rank takes in a step, and their size."""
        assert self.recipe is not None
        options = self.options if self.batch_grows else self.options | dict(change.options)
        ranks = _data_ranks(self.ranks if self.batch_grows else change.ranks or self.ranks, options)
        recipe = dataclasses.replace(self.recipe, microbatch_size=change.rows or self.recipe.microbatch_size)
        count = count_microbatches(recipe, recipe.batch_size, ranks)
        return count, -(-recipe.batch_size // (ranks * count))

    def ask(self, change: Change, engines: list[str] | None = None, *, activations: bool = True) -> Plan:
        if change.overrides and self.overridden is not None:
            # Quantized layers are built for the precision.
            precision = [word for word in change.words.split() if word.startswith("engine.precision=")]
            other = self.overridden((*change.overrides, *precision))
            return other.ask(dataclasses.replace(change, overrides=()), engines, activations=activations)
        step: dict[str, Any] = {} if activations else {"loss_fn": None}
        if self.recipe is not None and activations:
            step["microbatches"], rows = self.microbatches(change)
            step["batch"] = self.batch and _with_rows(self.batch, rows)
        options = self.options | dict(change.options)
        return plan(world_size=change.ranks or self.ranks, engines=engines, **self.fixed | step, **options)


def _data_ranks(ranks: int, options: dict[str, Any]) -> int:
    """Those that get different samples."""
    sizes = [(options.get(key) or {}).get("size", 1) for key in ("context_parallel", "tensor_parallel")]
    return max(ranks // math.prod(sizes), 1)


def run(arguments: argparse.Namespace) -> None:
    for flag in ("world_size", "microbatch_size", "sequence_length"):
        if (value := getattr(arguments, flag)) is not None and value < 1:
            raise ConfigError(f"--{flag.replace('_', '-')} takes a whole number of at least 1, not {value}.")
    question = _from_count(arguments) if arguments.params is not None else _from_config(arguments)
    planned = question.ask(Change(""))
    planned.notes += question.notes
    if not planned.estimates:
        raise ShardwiseError(
            f"No engine can train this. {' '.join(dict.fromkeys(planned.refusals.values()))}"
        )
    if not arguments.json:  # first, since each remedy takes a trace of its own
        print(planned.render(ascii_only="utf" not in (sys.stdout.encoding or "").lower()), flush=True)
    remedies = _remedies(question, planned) if arguments.layout == "engines" else []
    if arguments.json:
        figures = planned.as_dict()
        for words, other in remedies:
            found = {"change": words, **other.as_dict()[str(other.best)]}
            figures.get(str(other.best), {}).setdefault("remedies", []).append(found)
        print(json.dumps(figures, indent=2))
    elif planned.memory_bytes is not None:
        print(f"\n{_advice(planned, planned.memory_bytes, question.options, remedies)}")


def _limits(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"memory": arguments.memory, "headroom": arguments.headroom, "layout": arguments.layout}


def _from_count(arguments: argparse.Namespace) -> _Question:
    if not all(word.lower().startswith("engine.") and "=" in word for word in arguments.config):
        raise ConfigError("--params stands in for a config. Give only one of them.")
    if arguments.world_size is None:
        raise ConfigError("--params needs the number of ranks, as in --world-size 8.")
    if arguments.sequence_length or arguments.microbatch_size:
        raise ConfigError(
            "A count of parameters says nothing of activations. Name a folder or a config instead."
        )
    options = _changed_options(engine_block({"engine": "fsdp"}, arguments.config))
    return _Question(arguments.world_size, options, _limits(arguments) | {"params": arguments.params})


def _from_config(arguments: argparse.Namespace, more: tuple[str, ...] = ()) -> _Question:
    sources, overrides = sources_and_overrides(arguments)
    overrides = [*overrides, *more]
    is_folder = _is_model(sources[0])
    # Its data is never built.
    unused = {"engine": "fsdp", "data": {"_target_": "list"}, "optimizer": {"_target_": "torch.optim.AdamW"}}
    first = unused | {"pretrained": sources[0], "microbatch_size": 1} if is_folder else sources[0]
    recipe = read_recipe([first, *sources[1:]], overrides)
    ranks = arguments.world_size or recipe.world_size
    recipe.microbatch_size = arguments.microbatch_size or recipe.microbatch_size
    grows = is_folder and not any(word.lower().startswith("batch") for word in overrides)
    if grows:
        recipe.batch_size = (recipe.microbatch_size or 1) * _data_ranks(ranks, recipe.engine)
    if arguments.sequence_length and recipe.pretrained is None:
        raise ConfigError("--sequence-length is for a Hugging Face folder, or a config with `pretrained`.")
    counts_activations = not arguments.no_activations and arguments.layout == "engines"
    if counts_activations:
        require_a_sample_for_each(recipe, _data_ranks(ranks, recipe.engine))
    model = _model(recipe)
    fixed = _limits(arguments) | {"model": model, "optimizer": recipe.build_optimizer(model)}
    if arguments.memory is None and recipe.engine["name"] == "auto":
        fixed["memory"] = recipe.engine["memory"]
    question = _Question(ranks, _changed_options(recipe.engine), fixed, recipe=recipe, batch_grows=grows)
    question.overridden = functools.cache(functools.partial(_from_config, arguments))
    if recipe.pretrained is not None and "dtype" not in (recipe.model or {}):
        question.notes.append(
            "The weights arrive in fp32, as in `shardwise train`. model.dtype=bf16 changes that."
        )
    if counts_activations and (is_folder or arguments.sequence_length):
        question.batch, fixed["loss_fn"] = _tokens(model, arguments.sequence_length, question.notes)
    elif counts_activations:
        question.batch, fixed["loss_fn"] = _samples(recipe, model)
    return question


def _is_model(source: str) -> bool:
    path = Path(source).expanduser()
    if os.path.isdir(path):
        return (path / "config.json").is_file() or fold(source) not in bundled()
    try:
        return path.suffix.lower() == ".json" and "model_type" in read_json(path)
    except ConfigError:  # the reader of configs says what is wrong, and where
        return False


def _model(recipe: Recipe) -> torch.nn.Module:
    try:
        with torch.device("meta"):
            return recipe.build_model(outline=True)
    except ConfigError:  # it may load pretrained weights, or read a tensor's value
        model = recipe.build_model(outline=True)
    print("The model cannot be built on the meta device, so it was allocated.", file=sys.stderr)
    return model


def _samples(recipe: Recipe, model: torch.nn.Module) -> tuple[tuple[Any, Any], Callable[..., Any]]:
    data, objective = recipe.build_data(), Objective(recipe, model)
    samples = data.read(0) if isinstance(data, Stream) else map(data.__getitem__, range(len(data)))
    batch = recipe.build_collate()(
        list(itertools.islice(samples, _SAMPLES_LOOKED_AT if recipe.collate else 1))
    )
    microbatch = objective.microbatch(batch, 1)
    return (microbatch.inputs, microbatch.targets), objective.loss


def _tokens(model: Any, length: int | None, notes: list[str]) -> tuple[tuple[Any, Any], Callable[..., Any]]:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if inner.main_input_name != "input_ids":
        raise ConfigError(
            f"{type(inner).__name__} takes {inner.main_input_name}, not tokens. Add --no-activations, or plan a "
            "config with `pretrained` and your data."
        )
    longest = getattr(inner.config.get_text_config(), "max_position_embeddings", None)
    length = length or min(longest or _USUAL_LENGTH, _USUAL_LENGTH)
    beyond = f", more than the {longest:,} that the model is made for" if longest and length > longest else ""
    notes.append(f"Each sequence has {length:,} tokens{beyond}.")
    tokens = torch.zeros(1, 1, dtype=torch.int64).expand(1, length)
    predicts = (
        inner.get_output_embeddings() is not None and "labels" in inspect.signature(inner.forward).parameters
    )
    inputs = {"input_ids": tokens} | ({"labels": tokens} if predicts else {})
    return (inputs, tokens), lambda output, _: compat.tree_leaves(output)[0].float().mean()


def _with_rows(batch: tuple[Any, Any], rows: int) -> Any:
    given = count_samples(batch[0])

    def repeated(leaf: Any) -> Any:
        has_rows = isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (given,)
        return leaf[:1].expand(rows, *leaf.shape[1:]) if has_rows else leaf

    return map_leaves(repeated, batch)


def _changed_options(block: dict[str, Any]) -> dict[str, Any]:
    """Those that the config sets and a planned engine takes."""
    defaults = {
        key: value for name in PLANNED_ENGINES for key, value in plain(registry.options_class(name)()).items()
    }
    del defaults["optimizer"]  # which `plan` takes as the object itself
    return {key: value for key, value in block.items() if defaults.get(key, value) != value}


def _remedies(question: _Question, planned: Plan) -> list[tuple[str, Plan]]:
    if planned.memory_bytes is None or (planned.best is not None and not planned.is_tight(planned.best)):
        return []
    ask = functools.partial(question.ask, engines=[name for name in PLANNED_ENGINES if name != "pipeline"])
    rows = None if question.batch is None else question.microbatches(Change(""))[1]
    fixed_batch = (
        None if question.batch_grows or rows is None or not question.recipe else question.recipe.batch_size
    )
    job = Job(question.options, question.ranks, rows, question.recipe, question.fixed.get("model"))
    found = find_remedies(ask, job, tight_will_do=planned.best is None)
    return [(_with_batch_size(words, fixed_batch), other) for words, other in found]


def _with_batch_size(words: str, batch_size: int | None) -> str:
    """Each rank needs a sample."""
    ranks = int(words.partition("--world-size ")[2] or 0)
    return words if batch_size is None or ranks <= batch_size else f"{words} batch_size={ranks}"


def _on_the_host(nbytes: int) -> str:
    return f", and {format_bytes(nbytes)} a rank on the host" if nbytes else ""


def _advice(planned: Plan, memory: int, options: dict[str, Any], remedies: list[tuple[str, Plan]]) -> str:
    rows = [
        f"  {words}: {other.best} needs {format_bytes(other[str(other.best)].peak_bytes)}"
        + ", which is tight" * bool(other.is_tight(str(other.best)))
        + _on_the_host(other[str(other.best)].offloaded_bytes)
        for words, other in remedies
    ]
    if planned.best is None:
        name, smallest = min(planned.estimates.items(), key=lambda item: item[1].peak_bytes)
        needs = format_bytes(smallest.peak_bytes)
        nearest = f"Nothing fits into {format_bytes(memory)}: {name} comes nearest, with {needs}."
        return "\n".join(
            [f"{nearest} " + ("Each of these fits:" if rows else "No planned change helps."), *rows]
        )
    taken = option_types(registry.options_class(planned.best))
    block = {"name": planned.best} | {key: value for key, value in options.items() if key in taken}
    lines = [f"{planned.best} sends least of those that leave the headroom:"]
    if planned.is_tight(planned.best):
        free = format_bytes(memory - planned[planned.best].peak_bytes)
        tight = f"{planned.best} fits, but leaves only {free} free, and may run out of memory."
        lines = (
            [f"{tight} Each of these leaves the headroom:", *rows, "", "Without them:"] if rows else [tight]
        )
    return "\n".join([*lines, "", OmegaConf.to_yaml({"engine": block})]).rstrip()
