"""One save: rank 0 lays out what the ranks hold, each writes its file, and rank 0 makes the checkpoint current.

What a rank says goes to rank 0 alone, so the sum of these messages grows as the number of ranks does.
"""

import contextlib
import dataclasses
import itertools
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines.checkpoint import folder
from shardwise.engines.checkpoint.agreement import on_every_rank, reason
from shardwise.engines.checkpoint.datafile import DataFile
from shardwise.engines.checkpoint.history import Run
from shardwise.engines.checkpoint.manifest import Entry, Stamp, compact, describe_file
from shardwise.engines.checkpoint.models import describe_average, describe_module
from shardwise.engines.checkpoint.optimizers import describe_optimizer, parameter_names
from shardwise.engines.checkpoint.storage import DiskPath, Location, UnconfirmedError
from shardwise.engines.checkpoint.tensors import Contribution, Outline, bytes_of, cpu_copy, tiles
from shardwise.engines.checkpoint.tree import dtype_named
from shardwise.engines.checkpoint.values import describe_randomness, describe_value
from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.errors import CheckpointError
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.precision import LossScaler
from shardwise.engines.training.averaging import WeightAverage
from shardwise.engines.training.prepared import Prepared

ACTIVITY = "engine.save"
# Step counts and the like, which all ranks read, lie together at the start of a file.
_SMALL_BYTES = 256


@dataclasses.dataclass
class Save:
    """All that is left once the state has been described. `finish` may run in another thread."""

    path: Location
    stamp: Stamp
    rank: int
    #: This rank's, and what it writes there.
    file: DataFile
    tensors: list[Tensor]
    index: bytes
    #: The manifest without its files. Empty but on rank 0.
    body: dict[str, Any]
    keep_last: int | None

    def detach_from_training(self) -> None:
        self.tensors = [cpu_copy(tensor) for tensor in self.tensors]

    def finish(self, lockstep: Lockstep) -> None:
        reports = lockstep.gather_to(f"{ACTIVITY}: writing", self._write())
        verdict = None if reports is None else self._commit(reports)
        if (verdict := lockstep.broadcast(f"{ACTIVITY}: committing", verdict)) is None:
            return
        message, is_listed = verdict
        if not is_listed:
            with contextlib.suppress(OSError):  # the next save here removes what stays
                self.path.remove([*self.file.parts(), f"{self.stamp.token}-manifest.tmp"])
            lockstep.barrier(f"{ACTIVITY}: cleaning up")
        raise CheckpointError(message)

    def _write(self) -> dict[str, Any] | str:
        """The file's entry in the manifest, or why there is none."""
        try:
            if self.rank and isinstance(self.path, DiskPath):  # NFS may remember that the folder was missing
                self.path.create_folder()
            boxes = (raw for tensor in self.tensors for raw in bytes_of(tensor))
            self.file.sha256 = self.file.write(itertools.chain(boxes, [memoryview(self.index)]))
        except Exception as error:
            return reason(error)
        finally:
            self.tensors = []
        return describe_file(self.file)

    def _commit(self, reports: Sequence[Any]) -> tuple[str, bool] | None:
        """What went wrong, if anything, and whether the manifest may list the new files all the same."""
        on_disk = isinstance(self.path, DiskPath)
        remedy = "Free some space, or choose another path." if on_disk else "Check the store, and save again."
        for rank, report in enumerate(reports):
            if isinstance(report, str):
                return f"{_refusal(self.path)} Rank {rank} could not write its file: {report} {remedy}", False
        try:
            is_stale = folder.commit(self.path, self.body | {"files": reports})
        except UnconfirmedError as error:
            return (
                f"The {'disk' if on_disk else 'store'} did not confirm the save of {self.path}, which holds "
                f"the earlier checkpoint or the new one: {reason(error)} Save again."
            ), True
        except Exception as error:
            return f"{_refusal(self.path)} {reason(error)}", False
        try:
            self._tidy(is_stale)
        except Exception as error:  # such as its warning, where those are errors. The others are waiting.
            return f"Saved {self.path}, and then failed: {reason(error)}", True
        return None

    def _tidy(self, is_stale: Callable[[str], bool]) -> None:
        try:
            folder.discard(self.path, is_stale)
            if self.keep_last is not None:
                folder.prune(self.path, self.keep_last, self.stamp)
        except OSError as error:
            warnings.warn(
                f"Saved {self.path}, but could not remove what it replaces. {reason(error)}", stacklevel=1
            )


def begin_save(
    path: Location,
    objects: Mapping[str, Any],
    scaler: LossScaler | None,
    prepared: Prepared,
    parallelism: Parallelism,
    run: Run,
    keep_last: int | None,
) -> Save:
    """All ranks must call. Nothing is written yet, and the tensors are views of the live state."""
    world, contribution, names = parallelism.world, Contribution(), parameter_names(objects)
    refusal = _refusal(path)
    path = path.absolute()  # the program may change its directory while a background save runs

    def describe(name: str, value: Any) -> Entry:
        if isinstance(value, nn.Module):
            return describe_module(name, value, parallelism, contribution)
        if isinstance(value, Optimizer):
            return describe_optimizer(name, value, names, prepared, parallelism, contribution)
        if isinstance(value, WeightAverage):
            return describe_average(name, value, objects, contribution)
        return describe_value(name, value, contribution)

    def describe_all() -> dict[str, dict[str, Entry]]:
        entries = describe_randomness(parallelism.device, contribution)
        if scaler is not None:
            entries["scaler"] = describe_value("scaler", scaler, contribution)
        return {"run": entries, "objects": {name: describe(name, value) for name, value in objects.items()}}

    own = on_every_rank(world.lockstep, ACTIVITY, refusal, describe_all)
    everyones = world.lockstep.gather_to(ACTIVITY, (own, contribution.outlines()))
    body: dict[str, Any] = {}

    def assign() -> list[tuple[Stamp, int, list[tuple[str, int]]]] | None:
        if everyones is None:
            return None
        tensors, duties, total = _lay_out([outlines for _, outlines in everyones])
        body.update(saved_at_ns=time.time_ns(), engine=parallelism.name, world_size=world.size)
        body.update(run.descent, tensors=tensors)
        for section, entries in own.items():
            body[section] = {name: _merge([one[section][name] for one, _ in everyones]) for name in entries}
        path.create_folder()
        stamp = run.stamp(path)
        return [(stamp, total, one) for one in duties]

    assignments = on_every_rank(world.lockstep, ACTIVITY, refusal, assign)
    stamp, total, duties = world.lockstep.scatter(ACTIVITY, assignments)
    boxes = [(name, contribution.parts[name].boxes[number]) for name, number in duties]
    boxes.sort(key=lambda named: named[1].values.nbytes > _SMALL_BYTES)
    listed: dict[str, list[Any]] = {}
    position = 0
    for name, box in boxes:
        listed.setdefault(name, []).append([position, box.offsets, box.values.shape])
        position += box.values.numel() * contribution.parts[name].dtype.itemsize
    index = compact(listed)
    file = DataFile.new(path, f"{stamp.token}-rank{world.rank}.bin", position + len(index), total)
    file.index_at = position
    return Save(path, stamp, world.rank, file, [box.values for _, box in boxes], index, body, keep_last)


def _lay_out(
    outlines: Sequence[dict[str, Outline]],
) -> tuple[dict[str, Any], list[list[tuple[str, int]]], int]:
    """The manifest's tensors, each rank's boxes by tensor id and number, and all their bytes.

    A box that several ranks hold is written by the first.
    """
    tensors: dict[str, dict[str, Any]] = {}
    writers: dict[str, dict[Any, int]] = {}
    duties: list[list[tuple[str, int]]] = [[] for _ in outlines]
    for rank, held in enumerate(outlines):
        for name, (dtype, shape, boxes) in held.items():
            tensor, taken = (
                tensors.setdefault(name, {"dtype": dtype, "shape": shape}),
                writers.setdefault(name, {}),
            )
            if (tensor["dtype"], tensor["shape"]) != (dtype, shape):
                raise CheckpointError(
                    f"{name} is {shape} {dtype} on rank {rank}, and {tensor['shape']} {tensor['dtype']} on "
                    "another. Register a buffer that differs between ranks with persistent=False."
                )
            duties[rank] += [
                (name, number) for number, box in enumerate(boxes) if taken.setdefault(box, rank) == rank
            ]
    for name, tensor in tensors.items():
        if not tiles(tensor["shape"], taken := writers[name]):
            count, needed = sum(math.prod(sizes) for _, sizes in taken), math.prod(tensor["shape"])
            raise CheckpointError(
                f"The ranks together hold {count:,} elements of {name}, and not each of its {needed:,} once. "
                "All ranks must pass the same objects, prepared by this engine."
            )
        tensor["files"] = [min(taken.values(), default=0), max(taken.values(), default=-1) + 1]
    total = sum(math.prod(one["shape"]) * dtype_named(one["dtype"]).itemsize for one in tensors.values())
    return tensors, duties, total


def _merge(entries: Sequence[Entry]) -> Entry:
    """One object's entry, from all ranks' views of it. The lowest rank that lists a key decides."""
    first = entries[0]
    if "ranks" in first:
        trees = [entry["ranks"][0] for entry in entries]
        return first | {"ranks": trees[:1] if all(tree == trees[0] for tree in trees) else trees}
    for entry in entries[1:]:
        for key, tree in entry["state"].items():
            ours = first["state"].setdefault(key, tree)
            if first["kind"] == "optimizer":
                ours |= {name: value for name, value in tree.items() if name not in ours}
    return first


def _refusal(path: Location) -> str:
    return f"Cannot save {path}, and any earlier checkpoint there is unchanged."
