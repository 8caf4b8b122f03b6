"""Files of safetensors and `torch.save`: showing one as a checkpoint, and exporting a checkpoint as one."""

import collections
import contextlib
import os
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.checkpoint.agreement import reason
from shardwise.engines.checkpoint.history import ATTEMPTS, find
from shardwise.engines.checkpoint.manifest import MANIFEST, OWN_FILE, Contents, SavedObject
from shardwise.engines.checkpoint.optimizers import plain_optimizer_state
from shardwise.engines.checkpoint.storage import Location, locate
from shardwise.engines.checkpoint.tensors import StoredTensor
from shardwise.engines.checkpoint.tree import Tree, encode, tensor_id
from shardwise.engines.errors import CheckpointError, ConfigError, suggest
from shardwise.engines.training.shard_state import SHARD_KEY


def open_plain_file(path: Location, local: Path, kinds: Mapping[str, str]) -> Contents:
    """`kinds` says what is wanted under each keyword. The file is one state_dict, or has them by keyword."""
    if path.name == MANIFEST or OWN_FILE.fullmatch(path.name):
        raise CheckpointError(f"It is one file of a checkpoint. Pass the folder, {path.parent}.")
    held = read_file(local)
    contents = Contents(path, {}, {})

    def store(tensor: Tensor) -> str:
        name = f"{tensor.data_ptr()} {tensor.dtype} {tensor.shape} {tensor.stride()}"  # equal if tied
        contents.tensors[name] = StoredTensor(tensor.shape, tensor.dtype, mapped=tensor)
        return name

    def tree(value: Any) -> Tree:
        return encode(value, path.name, store)

    is_by_name = kinds.keys() <= held.keys()
    if not (is_by_name and all(isinstance(held[name], Mapping) for name in kinds if kinds[name] == "module")):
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


def _optimizer(name: str, plain: Any, tree: Any) -> SavedObject:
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


def can_be_mapped(path: Path) -> bool:
    """All but what `torch.save` wrote before version 1.6."""
    return _is_safetensors(path) or zipfile.is_zipfile(path)


def read_file(path: Path) -> Mapping[Any, Any]:
    """Its tensors are backed by the file where that can be, so that only the pages that are used are read."""
    import safetensors.torch

    is_mapped = can_be_mapped(path)
    try:
        if _is_safetensors(path):
            return safetensors.torch.load_file(path)
        held = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
    except Exception as error:  # both readers raise many kinds for a bad file
        if _beginning(path).startswith(b"version https://git-lfs"):
            fault = "is only a Git LFS pointer. Run `git lfs pull` there."
        elif isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            fault = f"is a pickle that calls {named[1]}, and loading runs no code. Save the state_dict alone."
        else:
            fault = (
                "is damaged or cut short, or is neither safetensors nor a file of torch.save. Copy it again."
            )
        raise CheckpointError(f"{path.name} {fault}") from None
    if not isinstance(held, Mapping):
        raise CheckpointError(f"{path.name} holds a {type(held).__name__}, not a state_dict.")
    return held


def write_safetensors(state: Mapping[str, Any], path: Path) -> None:
    """A tied weight is copied: safetensors refuses shared memory, and a strict `load_state_dict` wants every key."""
    import safetensors.torch

    seen, untied = set(), {}
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.is_sparse:
            raise CheckpointError(
                f"'{key}' is no dense tensor, which safetensors needs. Export to a .pt file."
            )
        untied[key] = value.clone() if value.data_ptr() in seen else value
        seen.add(value.data_ptr())
    safetensors.torch.save_file(untied, path, metadata={"format": "pt"})


def _is_safetensors(path: Path) -> bool:
    return _beginning(path)[8:9] == b"{"


def _beginning(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(24)


def export(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    only: str | None = None,
    dtype: torch.dtype | None = None,
) -> list[str]:
    """Write a checkpoint as one file that loads without shardwise. Needs no engine, and memory for what it writes.

    Args:
        checkpoint: The path or URL of a checkpoint, or of a folder of them, of which the latest is taken.
        out: A `.safetensors` file gets one model's weights, with a tied weight under each of its keys. A `.pt` file
            gets each object's `state_dict` by keyword. Parameters that only an optimizer holds are under
            `"parameters"` in its own, by position.
        only: The keyword of the one object to write, such as a weight average, as a bare `state_dict`.
        dtype: Casts the weights, but not buffers or optimizer state. They were saved in fp32 under `master_weights`.

    Returns:
        The keywords of what `out` holds.

    Raises:
        CheckpointError: The checkpoint cannot be read, or `out` has another suffix or cannot be written.
        ConfigError: `dtype` is no floating-point dtype.
    """
    require_floating_point(dtype)
    source, target = locate(checkpoint), locate(out)
    suffix = os.path.splitext(target.name)[1]
    try:
        if suffix not in (".safetensors", ".pt", ".pth", ".bin"):
            raise CheckpointError("The name must end in .safetensors or .pt, which chooses the format.")
        states = _read_latest(source, only, dtype, weights=suffix == ".safetensors")
        target.parent.create_folder()
        with target.writing() as draft:
            _write(next(iter(states.values())) if only or suffix == ".safetensors" else states, draft, suffix)
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"Cannot export {source} to {target}. {reason(error)}") from None
    return list(states)


def require_floating_point(dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"dtype takes a floating-point dtype, such as torch.bfloat16, not {dtype!r}.")


def peek(checkpoint: Location) -> dict[str, Any]:
    """By keyword, rank 0's plain value, or None for any other object. It reads no weights."""
    with contextlib.closing(Contents.of(checkpoint, (checkpoint / MANIFEST).read())) as contents:
        entries = contents.objects.items()
        return {
            name: contents.read(one["ranks"][0]) if one["kind"] == "value" else None for name, one in entries
        }


def _read_latest(
    source: Location, only: str | None, dtype: torch.dtype | None, *, weights: bool
) -> dict[str, Any]:
    attempts = ATTEMPTS
    while True:
        found = find(source)
        for doubt in found.doubts:
            warnings.warn(doubt, stacklevel=3)
        if found.manifest is None:
            raise CheckpointError(f"No checkpoint is there: a checkpoint is a folder that holds {MANIFEST}.")
        try:
            with contextlib.closing(Contents.of(found.within(source), found.manifest)) as contents:
                if only is not None and only not in contents.objects:
                    raise CheckpointError(
                        f"It holds nothing named '{only}'. {suggest(only, contents.objects)}"
                    )
                names = [_weights_name(contents, only)] if weights else [only] if only else contents.objects
                contents.verify()
                return {name: _plain(contents.objects[name], contents, dtype) for name in names}
        except CheckpointError:
            attempts -= 1
            if not attempts or not found.was_replaced(source):
                raise


def _weights_name(contents: Contents, only: str | None) -> str:
    kinds = {name: entry["kind"] for name, entry in contents.objects.items()}
    models = [name for name, kind in kinds.items() if kind == "module"]
    if only is None and len(models) != 1 and "model" not in models:
        raise CheckpointError(
            f"safetensors takes one model, and it holds {models or 'none'}. Name one with `only`."
        )
    only = only or ("model" if "model" in models else models[0])
    if kinds[only] not in ("module", "average"):
        raise CheckpointError(
            f"'{only}' is no model, and safetensors holds only weights. Export to a .pt file."
        )
    return only


def _plain(entry: SavedObject, contents: Contents, dtype: torch.dtype | None) -> Any:
    if entry["kind"] == "optimizer":
        plain = plain_optimizer_state(entry, contents)
        loose = {index: one["value"] for index, one in enumerate(entry["parameters"]) if "value" in one}
        extra = {"parameters": {index: contents.read(tree) for index, tree in loose.items()}} if loose else {}
        return _without_numpy(plain | extra)
    if "ranks" in entry:
        return _without_numpy(contents.read(entry["ranks"][0]))
    model = _model_of(entry, contents) if entry["kind"] == "average" else entry  # which has the buffers
    trees, buffers = model.get("state", {}) | entry["state"], set(model.get("buffers", ()))
    read: dict[str, Any] = {}
    for key, tree in trees.items():
        if (name := tensor_id(tree) or key) not in read:
            value = contents.read(tree)
            is_weight = isinstance(value, Tensor) and value.is_floating_point() and key not in buffers
            read[name] = value.to(dtype) if dtype is not None and is_weight else value
    return collections.OrderedDict((key, read[tensor_id(tree) or key]) for key, tree in trees.items())


def _model_of(average: SavedObject, contents: Contents) -> SavedObject:
    if average.get("model") is not None:
        return contents.objects[average["model"]]
    # It is part of a saved model, or format 1 does not say.
    models = [entry for entry in contents.objects.values() if entry["kind"] == "module"]
    fitting = [model for model in models if average["state"].keys() <= model["state"].keys()]
    return min(fitting, key=lambda model: len(model["state"]), default={})


def _without_numpy(state: Any) -> Any:
    """`torch.load` refuses NumPy's types by default."""

    def convert(value: Any) -> Any:
        return value.tolist() if isinstance(value, numpy.ndarray | numpy.generic) else value

    return compat.tree_map(convert, state)


def _write(state: Any, path: Path, suffix: str) -> None:
    import safetensors

    with path.open("xb") as file:
        mode = os.fstat(file.fileno()).st_mode
    try:
        if suffix == ".safetensors":
            write_safetensors(state, path)
        else:
            torch.save(state, path)
    except CheckpointError:
        raise
    except (RuntimeError, KeyError, safetensors.SafetensorError) as error:  # how both report a full disk
        raise CheckpointError(f"Writing failed: {error}") from None
    path.chmod(mode)  # safetensors leaves a file that only its owner can read
