"""Train the model that a config describes, under any engine and host.

An interrupted run goes on from its latest checkpoint when it is started again with the same output.
"""

import argparse
import importlib
import importlib.util
import os
from pathlib import Path

from shardwise.cli import pretrained
from shardwise.cli.config import add_config_arguments, sources_and_overrides
from shardwise.cli.output import Output
from shardwise.cli.recipe import Recipe, read_recipe
from shardwise.cli.run import Run
from shardwise.configs import secrets
from shardwise.engines import create_engine
from shardwise.engines.data.worker_memory import naming_full_shm
from shardwise.engines.errors import ConfigError
from shardwise.engines.launch import as_under_torchrun, launch, running_as_rank
from shardwise.engines.ranks.preemption import end_with_torchrun

EXAMPLE = """
    shardwise train gpt
    shardwise train gpt host=lightning engine.name=fsdp devices=2 data.path=book.txt output=runs/book
    shardwise train finetune data.path=chats.jsonl
    torchrun --nproc-per-node 8 --max-restarts 3 -m shardwise train train.yaml output=runs/big
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    sources, overrides = sources_and_overrides(arguments)
    recipe = read_recipe(sources, overrides)
    _refuse_early(recipe)
    if recipe.pretrained is not None:  # before any rank waits for another
        pretrained.folder_of(recipe.pretrained)
    name = Path(sources[0]).stem
    alone = recipe.world_size == 1 and recipe.host != "lightning"  # which wants a process group even then
    if alone or running_as_rank():
        with as_under_torchrun():
            _train(recipe, name)
        return
    if recipe.output:  # rank 0 decides, but starting it takes seconds
        Output(recipe.output).check(recipe)
    launch(_train_on_rank, recipe.world_size, recipe, name, secrets.known.copy())


def _refuse_early(recipe: Recipe) -> None:
    if recipe.host != "plain" and importlib.util.find_spec(recipe.host) is None:
        # Later versions of pip reject Catalyst's metadata.
        first = "pip install 'pip<24.1' && " if recipe.host == "catalyst" else ""
        install = f"{first}pip install 'shardwise[{recipe.host}]'"
        raise ConfigError(f"host={recipe.host} is not installed. Run: {install}")
    if recipe.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise ConfigError("tensorboard is not installed. Run: pip install 'shardwise[tensorboard]'")
    if recipe.resume and not recipe.output:
        raise ConfigError("resume=true needs the output of the run to go on with, such as output=runs/gpt-1.")
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" and not recipe.output:
        raise ConfigError(
            "A restarted job finds its checkpoints by its output. Give one, such as output=runs/a."
        )
    if recipe.engine["name"] == "single" and recipe.world_size > 1:
        raise ConfigError(
            f"Engine 'single' runs in one process, not {recipe.devices}. Use devices=1, or 'ddp'."
        )


def _train_on_rank(recipe: Recipe, name: str, known: dict[str, str]) -> None:
    with secrets.hiding(known):
        _train(recipe, name)


def _train(recipe: Recipe, name: str) -> None:
    end_with_torchrun()
    with create_engine(**recipe.engine) as engine:
        if recipe.devices not in ("auto", engine.world_size):
            raise ConfigError(
                f"devices={recipe.devices}, but {engine.world_size} ranks were started. Use devices=auto."
            )
        training = Run(recipe, engine)
        with training.inside(engine, name), naming_full_shm():
            # The other hosts cannot run for no steps, which is all that is left after the last checkpoint.
            host = recipe.host if training.step < recipe.steps else "plain"
            importlib.import_module(f"shardwise.cli.hosts.{host}").train(training, engine)
            training.end()
    training.preemption.exit_if_agreed()
