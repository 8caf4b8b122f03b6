"""Train a config's model for a few steps on CPU ranks and in one plain process, and compare.

Shows the largest difference in any weight, and in any gradient relative to its norm. On a mismatch it names
the first step and parameter and the likely cause, and exits with status 1.
"""

import argparse
import dataclasses

from shardwise.cli.batches import batch_loader
from shardwise.cli.config import add_config_arguments, sources_and_overrides
from shardwise.cli.objective import Objective
from shardwise.cli.recipe import Recipe, read_recipe
from shardwise.engines import registry
from shardwise.engines.errors import ConfigError
from shardwise.engines.options import option_types
from shardwise.engines.parallelism import call
from shardwise.testing.outcome import describe
from shardwise.testing.parity import DATA_PARALLEL, compare
from shardwise.testing.task import Task

EXAMPLE = """
    shardwise check gpt devices=2
    shardwise check train.yaml devices=3 --engines fsdp,pipeline --eval
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add("--engines", metavar="A,B", help=f"by default {', '.join(DATA_PARALLEL)} and the config's own")
    add("--steps", type=int, default=3, metavar="N", help="optimizer steps; 3 by default")
    add("--eval", action="store_true", help="run the model in eval mode, which switches dropout off")
    add(
        "--tolerance",
        type=float,
        metavar="X",
        help="the relative error allowed; 1e-3 in fp32, 1e-2 in fp16, 5e-2 in bf16",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps < 1:
        raise ConfigError(f"--steps takes a whole number of at least 1, not {arguments.steps}.")
    recipe = dataclasses.replace(read_recipe(*sources_and_overrides(arguments)), steps=arguments.steps)
    ranks = 2 if recipe.devices == "auto" else recipe.devices
    own = recipe.engine["name"]
    if arguments.engines is not None:
        names = required = [registry.canonical_name(name) for name in arguments.engines.split(",")]
    else:
        required = [] if own == "single" and ranks > 1 else [own]
        names = list(dict.fromkeys([*DATA_PARALLEL, *required]))
    taken = {key for name in names for key in option_types(registry.options_class(name))}
    options = {key: value for key, value in recipe.engine.items() if key in taken - {"scheduler"}}

    task = _task(recipe, training=not arguments.eval)
    outcomes = compare(task, names, ranks, options, arguments.tolerance)
    print(
        f"The largest differences from one plain process: steps={recipe.steps} batch_size={recipe.batch_size} "
        f"devices={ranks}, {options['precision']} on the CPU.\n\n{describe(outcomes)}"
    )
    # An engine that nobody asked for may refuse the model.
    return int(any(one.mismatch or (one.refusal and one.engine in required) for one in outcomes))


def _task(recipe: Recipe, *, training: bool) -> Task:
    model = recipe.build_model().eval()
    objective = Objective(recipe, model)
    batches = list(batch_loader(dataclasses.replace(recipe, workers=0), recipe.build_data()))
    objective.find_shift(batches[0], lambda inputs, targets, loss: loss(call(model, inputs), targets))
    pairs = [(one.inputs, one.targets) for one in (objective.microbatch(batch, 1) for batch in batches)]
    weight = objective.count if recipe.loss_weight == "tokens" else None
    return Task(
        recipe.build_model,
        pairs,
        objective.loss,
        recipe.build_optimizer,
        recipe.clip_norm,
        training,
        weight=weight,
    )
