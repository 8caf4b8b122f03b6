"""Predict each engine's memory and traffic, and say which fits. Needs no GPU and allocates no model.

The plan is for GPUs unless the config has engine.device=cpu.
"""

import argparse
import json
import sys
from typing import Any

import torch
from omegaconf import OmegaConf
from torch.utils.data import default_collate

from shardwise.cli.config import add_config_arguments, sources_and_overrides
from shardwise.cli.recipe import Recipe, read_recipe
from shardwise.configs.schema import plain
from shardwise.engines import compat, registry
from shardwise.engines.errors import ConfigError
from shardwise.engines.options import option_types
from shardwise.engines.planning import Plan, plan
from shardwise.engines.planning.planner import LAYOUTS, PLANNED_ENGINES
from shardwise.engines.planning.sizes import format_bytes

EXAMPLE = """
    shardwise plan gpt model.blocks=32 model.width=4096 --world-size 8 --memory 24GB
    shardwise plan --params 7.5e9 --world-size 64 --layout mixed-adam --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add("--world-size", type=int, metavar="N", help="the number of ranks; by default the config's devices")
    add("--memory", metavar="SIZE", help="one rank's memory, such as 24GB or 80GiB")
    add("--params", type=float, metavar="COUNT", help="plan from a number of parameters, without a config")
    add(
        "--layout",
        choices=LAYOUTS,
        default=LAYOUTS[0],
        help="what the engines hold, or the ZeRO paper's count",
    )
    add("--no-activations", action="store_true", help="do not read the data or trace the model")
    add("--json", action="store_true", help="print the figures as JSON, keyed by engine")


def run(arguments: argparse.Namespace) -> None:
    question = {"memory": arguments.memory, "layout": arguments.layout}
    options: dict[str, Any] = {}
    if arguments.params is not None:
        if arguments.config:
            raise ConfigError("--params stands in for a config. Give only one of them.")
        if arguments.world_size is None:
            raise ConfigError("--params needs the number of ranks, as in --world-size 8.")
        planned = plan(params=arguments.params, world_size=arguments.world_size, **question)
    else:
        recipe = read_recipe(*sources_and_overrides(arguments))
        ranks = recipe.world_size if arguments.world_size is None else arguments.world_size
        if arguments.memory is None and recipe.engine["name"] == "auto":
            question["memory"] = recipe.engine["memory"]
        if not arguments.no_activations and arguments.layout == "engines":
            question |= {"batch": _batch(recipe, ranks), "loss_fn": recipe.build_loss()}
        model = _model(recipe)
        options = _changed_options(recipe)
        planned = plan(model, recipe.build_optimizer(model), world_size=ranks, **question, **options)
    if arguments.json:
        print(json.dumps(planned.as_dict(), indent=2))
        return
    print(planned.render(ascii_only="utf" not in (sys.stdout.encoding or "").lower()))
    if planned.memory_bytes is not None:
        print(f"\n{_advice(planned, planned.memory_bytes, options)}")


def _model(recipe: Recipe) -> torch.nn.Module:
    try:
        with torch.device("meta"):
            return recipe.build_model()
    except ConfigError:  # it may load pretrained weights, or read a tensor's value
        model = recipe.build_model()
    print("The model cannot be built on the meta device, so it was allocated.", file=sys.stderr)
    return model


def _batch(recipe: Recipe, ranks: int) -> Any:
    """The shapes of the largest share of a batch."""
    if recipe.batch_size < ranks:
        raise ConfigError(
            f"batch_size={recipe.batch_size} is the batch of all {ranks} ranks together, and leaves some "
            f"without a sample. Add batch_size={ranks} or more."
        )
    rows = -(-recipe.batch_size // max(ranks, 1))
    return compat.tree_map(
        lambda leaf: leaf.expand(rows, *leaf.shape[1:]) if isinstance(leaf, torch.Tensor) else leaf,
        default_collate([recipe.build_data()[0]]),
    )


def _changed_options(recipe: Recipe) -> dict[str, Any]:
    """Those that the config sets and a planned engine takes."""
    defaults = {
        key: value for name in PLANNED_ENGINES for key, value in plain(registry.options_class(name)()).items()
    }
    return {key: value for key, value in recipe.engine.items() if defaults.get(key, value) != value}


def _advice(planned: Plan, memory: int, options: dict[str, Any]) -> str:
    if planned.best is not None:
        taken = option_types(registry.options_class(planned.best))
        block = {"name": planned.best} | {key: value for key, value in options.items() if key in taken}
        return f"{planned.best} sends least of those that fit:\n\n{OmegaConf.to_yaml({'engine': block})}".rstrip()
    name, smallest = min(planned.estimates.items(), key=lambda item: item[1].peak_bytes)
    remedies = ["more ranks"]
    if smallest.activation_bytes > smallest.state_bytes:
        remedies += ["a smaller batch_size"]
        remedies += ["engine.activation_checkpointing=true"] * ("activation_checkpointing" not in options)
        remedies += ["engine.precision=bf16"] * ("precision" not in options)
    elif "cpu_offload" not in options:
        remedies += ["fsdp with engine.cpu_offload=true"]
    return (
        f"Nothing fits into {format_bytes(memory)}: {name} comes nearest, with "
        f"{format_bytes(smallest.peak_bytes)}. Try {', or '.join(remedies)}."
    )
