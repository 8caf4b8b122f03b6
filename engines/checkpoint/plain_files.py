"""Shows a safetensors file, or one of `torch.save`, as the contents of a checkpoint."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.checkpoint.manifest import MANIFEST, OWN_FILE, Contents, Entry
from shardwise.engines.checkpoint.storage import Location
from shardwise.engines.checkpoint.tensors import StoredTensor
from shardwise.engines.checkpoint.tree import Tree, encode
from shardwise.engines.errors import CheckpointError
from shardwise.engines.training.shard_state import SHARD_KEY


def open_plain_file(path: Location, local: Path, kinds: Mapping[str, str]) -> Contents:
    """`kinds` says what is wanted under each keyword. The file is one state_dict, or has them by keyword."""
    if path.name == MANIFEST or OWN_FILE.fullmatch(path.name):
        raise CheckpointError(f"It is one file of a checkpoint. Pass the folder, {path.parent}.")
    held = _read(local)
    contents = Contents(path, {}, {})

    def store(tensor: Tensor) -> str:
        name = f"{tensor.data_ptr()} {tensor.dtype} {tensor.shape} {tensor.stride()}"  # equal if tied
        contents.tensors[name] = StoredTensor(tensor.shape, tensor.dtype, mapped=tensor)
        return name

    def tree(value: Any) -> Tree:
        return encode(value, path.name, store)

    if not all(
        name in held and (kind != "module" or isinstance(held[name], Mapping)) for name, kind in kinds.items()
    ):
        if len(kinds) != 1:
            raise CheckpointError(
                f"It does not have all of {', '.join(kinds)} by name. A file with one state_dict loads into "
                "one object: engine.load(path, model=model)."
            )
        inner = held.get("state_dict")  # where Lightning and many others keep the weights
        held = dict.fromkeys(kinds, inner if isinstance(inner, Mapping) else held)
    for name, kind in kinds.items():
        if kind in ("module", "average"):
            state = {compat.plain_key(str(key)): tree(value) for key, value in held[name].items()}
            contents.objects[name] = {"kind": kind, "state": state, "count": 1}
        elif kind == "optimizer":
            contents.objects[name] = _optimizer(name, held[name], tree)
        else:
            contents.objects[name] = {"kind": kind, "ranks": [tree(held[name])]}
    return contents


def _optimizer(name: str, plain: Any, tree: Any) -> Entry:
    if not isinstance(plain, Mapping) or not {"state", "param_groups"} <= plain.keys() or SHARD_KEY in plain:
        raise CheckpointError(f"It holds no whole state_dict of an optimizer for '{name}'.")
    keys = [key for group in plain["param_groups"] for key in group["params"]]
    parameters, state, rest = [], {}, dict(plain["state"])
    for index, key in enumerate(keys):
        values = rest.pop(key, {})
        # The file does not say what shape a parameter had, but these have it in all of torch's optimizers.
        moments = [values.get(moment) for moment in ("exp_avg", "momentum_buffer", "square_avg", "sum")]
        shape = next((list(moment.shape) for moment in moments if isinstance(moment, Tensor)), None)
        parameters.append({"name": f"#{index}", "shape": shape, "dtype": None})
        state[f"#{index}"] = {key: tree(value) for key, value in values.items()}
    described = {"kind": "optimizer", "classes": [], "parameters": parameters, "state": state}
    return described | {"rest": tree({**plain, "state": rest})}


def _read(path: Path) -> Mapping[Any, Any]:
    import safetensors.torch

    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        held = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise CheckpointError(
                f"It is a pickle that calls {named[1]}, and loading runs no code. Save the state_dict alone."
            ) from None
        raise CheckpointError("It is damaged, or is neither safetensors nor a file of torch.save.") from None
    if not isinstance(held, Mapping):
        raise CheckpointError(f"It holds a {type(held).__name__}, not a state_dict.")
    return held
