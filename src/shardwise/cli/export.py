"""Write a checkpoint as one file that plain PyTorch loads, or as a folder for from_pretrained.

Needs no process group. For a folder it builds the run's model, and so runs the code that its config names.
"""

import argparse
from pathlib import Path
from typing import Any

from shardwise.cli import pretrained
from shardwise.cli.output import Output
from shardwise.cli.recipe import read_recipe
from shardwise.engines import create_engine
from shardwise.engines.checkpoint import Location, export, latest, locate
from shardwise.engines.errors import ConfigError
from shardwise.engines.precision import DTYPES

EXAMPLE = """
    shardwise export runs/gpt-1 model.safetensors
    shardwise export s3://bucket/run/checkpoints/step-000200 state.pt
    shardwise export runs/finetune-1/checkpoints/best tuned --merge
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="a checkpoint, a folder of them, or the output of train; a path or a URL")
    add(
        "out",
        help=".safetensors for the weights, .pt for every saved object, or a folder for from_pretrained",
    )
    add("--only", metavar="NAME", help="write just the object saved as NAME, such as model")
    add("--dtype", choices=DTYPES, help="convert the weights")
    add("--merge", action="store_true", help="for a folder: add LoRA's adapters into the model's weights")
    add("--force", action="store_true", help="replace OUT if it exists")


def run(arguments: argparse.Namespace) -> None:
    out = locate(arguments.out)
    if (out.is_file() or out.names()) and not arguments.force:
        raise ConfigError(f"{out} exists already. Choose another name, or add --force.")
    source = _checkpoint_in(locate(arguments.checkpoint))
    dtype = arguments.dtype and DTYPES[arguments.dtype]
    if arguments.out.endswith("/") or out.is_folder() or not Path(out.name).suffix:
        _export_folder(source, out.given, dtype, merge=arguments.merge)
        names = ["model"]
    elif arguments.merge:
        raise ConfigError(
            f"--merge writes a folder for from_pretrained, not {out}. End the name with a slash."
        )
    else:
        names = export(source.given, out.given, only=arguments.only, dtype=dtype)
    print(f"Wrote {', '.join(names)} from {source} to {out}.")


def _checkpoint_in(given: Location) -> Location:
    """A run's last step, which need not be what it saved last: that may be its best."""
    for output in [Output(given.given), *[Output(given.parent.given)] * (given.name == "checkpoints")]:
        if output.config.is_file() and (step := output.step_to_resume()):
            return locate(output.checkpoint(step))
    return locate(latest(given.given) or latest((given / "checkpoints").given) or given)


def _export_folder(source: Location, out: Path | str, dtype: Any, *, merge: bool) -> None:
    config = Output(source.absolute().parent.parent.given).config
    if not isinstance(out, Path) or not config.is_file():
        raise ConfigError(
            f"{out} names a folder, which is written to a disk from a checkpoint in the output of `shardwise "
            "train`. Otherwise name a .safetensors or .pt file."
        )
    with config.reading() as path:
        recipe = read_recipe([str(path)], model_only=True)
    if merge and recipe.lora is None:
        raise ConfigError("--merge adds LoRA's adapters into the weights, and this run has none. Remove it.")
    model: Any = recipe.build_model(outline=True)
    pretrained.require_exportable(model)
    with create_engine("single", device="cpu") as engine:
        engine.load(source.given, model=engine.prepare(model), restore_rng=False)
        if merge:
            model = pretrained.merged(engine, model, recipe.lora or {})
        pretrained.export(engine, model, out, recipe.pretrained, dtype)
