"""The tensors of a model folder, by key, each read only when it is asked for."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.engines.checkpoint.plain_files import can_be_mapped, read_file
from shardwise.engines.errors import CheckpointError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
#: In the order in which `from_pretrained` looks for them, and then diffusers'.
MODEL_FILES = (
    SINGLE,
    INDEX,
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    f"diffusion_pytorch_{SINGLE}",
    f"diffusion_pytorch_{INDEX}",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# The pages of a mapped file count as this process's memory until it is unmapped.
_MOST_MAPPED_BYTES = 16 * 2**20


def find(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def find_weights(folder: Path, config: Mapping[str, Any]) -> Path | None:
    """The model's file or index, which its config may name."""
    if (name := config.get("transformers_weights")) is None:
        return find(folder, MODEL_FILES)
    is_inside = isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts
    if not is_inside or not (folder / name).is_file():
        raise CheckpointError(
            f"config.json has transformers_weights={name!r}, which is no file in the folder."
        )
    return folder / name


def read_json(path: Path) -> dict[str, Any]:
    try:
        held = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path.name} is not valid JSON: {error}.") from None
    if not isinstance(held, dict):
        raise CheckpointError(f"{path.name} holds a {type(held).__name__}, not a JSON object.")
    return held


class WeightFiles:
    """`path` is one file of weights, or the index of several."""

    def __init__(self, path: Path) -> None:
        #: A tensor on the meta device for each key, with its shape and dtype.
        self.outlines: dict[str, Tensor] = {}
        self.files: dict[str, Path] = {}
        self._open: tuple[Path, Mapping[str, Tensor]] | None = None
        self._mapped_bytes = 0
        for file in _listed(path) if path.suffix == ".json" else [path]:
            for key, value in read_file(file).items():
                if isinstance(value, Tensor):
                    self.outlines[key], self.files[key] = torch.empty_like(value, device="meta"), file

    def read(self, key: str) -> Tensor:
        """Backed by the file, so that only the pages that are used are read."""
        file = self.files[key]
        is_full = self._mapped_bytes > _MOST_MAPPED_BYTES and can_be_mapped(file)
        if self._open is None or self._open[0] != file or is_full:
            self._open = None
            self._open, self._mapped_bytes = (file, read_file(file)), 0
        self._mapped_bytes += self.outlines[key].nbytes
        return self._open[1][key]


def _listed(index: Path) -> list[Path]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise CheckpointError(f"{index.name} has no 'weight_map' from keys to file names.")
    files = [index.parent / name for name in sorted(set(names.values()))]
    if missing := [file.name for file in files if not file.is_file()]:
        raise CheckpointError(
            f"{index.name} lists {missing[0]}, which is not there. Download or copy it again."
        )
    return files
