"""Write a checkpoint as one file that plain PyTorch loads. Needs no process group."""

import argparse
from pathlib import Path

from shardwise.engines.checkpoint import export, latest
from shardwise.engines.errors import ConfigError

EXAMPLE = """
    shardwise export runs/gpt-1 model.safetensors
    shardwise export runs/gpt-1/checkpoints/step-000200 state.pt
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", type=Path, help="a checkpoint, a folder of them, or the output of train"
    )
    parser.add_argument("out", type=Path, help=".safetensors for the weights, or .pt for every saved object")
    parser.add_argument("--only", metavar="NAME", help="write just the object saved as NAME, such as model")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")


def run(arguments: argparse.Namespace) -> None:
    source, out = arguments.checkpoint, arguments.out.expanduser()
    if out.exists() and not arguments.force:
        raise ConfigError(f"{out} exists already. Choose another name, or add --force.")
    source = latest(source) or latest(source / "checkpoints") or source
    names = export(source, out, only=arguments.only)
    print(f"Wrote {', '.join(names)} from {source} to {out}.")
