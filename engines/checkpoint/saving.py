"""One save: rank 0 lays out what the ranks hold, each writes its file, and rank 0 makes the checkpoint current.

What a rank says goes to rank 0 alone, so the sum of these messages grows as the number of ranks does.
"""

import contextlib
import dataclasses
import itertools
import math
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardwise.engines.checkpoint import folder
from shardwise.engines.checkpoint.agreement import AllOrNone, reason
from shardwise.engines.checkpoint.datafile import DataFile
from shardwise.engines.checkpoint.history import Run
from shardwise.engines.checkpoint.manifest import SavedObject, Stamp, compact, describe_file
from shardwise.engines.checkpoint.models import describe_average, describe_module
from shardwise.engines.checkpoint.optimizers import describe_optimizer
from shardwise.engines.checkpoint.storage import DiskPath, Location, UnconfirmedError
from shardwise.engines.checkpoint.tensors import Contribution, bytes_of, cpu_copy
from shardwise.engines.checkpoint.tree import dtype_name
from shardwise.engines.checkpoint.values import LiveState, describe_randomness, describe_value, kind_of
from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.errors import CheckpointError
from shardwise.engines.training.state import PartOutline, tiles

ACTIVITY = "engine.save"
# Step counts and the like, which all ranks read, lie together at the start of a file.
_SMALL_BYTES = 256
_DESCRIBERS: dict[str, Any] = {
    "module": describe_module,
    "optimizer": describe_optimizer,
    "average": describe_average,
}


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


def begin_save(path: Location, live: LiveState, run: Run, keep_last: int | None) -> Save:
    """All ranks must call. Nothing is written yet, and the tensors are views of the live state."""
    world, contribution = live.parallelism.world, Contribution()
    ranks = AllOrNone(world.lockstep, ACTIVITY, _refusal(path))
    path = path.absolute()  # the program may change its directory while a background save runs
    own = ranks.on_every_rank(_describe, live, contribution)
    outlines = {name: part.outline() for name, part in contribution.parts.items()}
    everyones = world.lockstep.gather_to(ACTIVITY, (own, outlines))
    body: dict[str, Any] = {}

    def assign() -> list[tuple[Stamp, int, list[tuple[str, int]]]] | None:
        if everyones is None:
            return None
        tensors, duties, total = _lay_out([outlines for _, outlines in everyones])
        body.update(saved_at_ns=time.time_ns(), engine=live.parallelism.name, world_size=world.size)
        body.update(run.descent, tensors=tensors)
        for section, entries in own.items():
            body[section] = {name: _merge([one[section][name] for one, _ in everyones]) for name in entries}
        path.create_folder()
        stamp = run.stamp(path)
        return [(stamp, total, one) for one in duties]

    stamp, total, duties = world.lockstep.scatter(ACTIVITY, ranks.on_every_rank(assign))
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


def _describe(live: LiveState, contribution: Contribution) -> dict[str, dict[str, SavedObject]]:
    """This rank's view of the manifest's `run` and `objects`."""
    run, objects = describe_randomness(live.parallelism.device, contribution), {}
    if live.scaler is not None:
        run["scaler"] = describe_value("scaler", live.scaler, live, contribution)
    for name, value in live.objects.items():
        objects[name] = _DESCRIBERS.get(kind_of(value), describe_value)(name, value, live, contribution)
    return {"run": run, "objects": objects}


def _lay_out(
    outlines: Sequence[dict[str, PartOutline]],
) -> tuple[dict[str, Any], list[list[tuple[str, int]]], int]:
    """The manifest's tensors, each rank's boxes by tensor id and number, and all their bytes.

    A box that several ranks hold is written by the first.
    """
    firsts: dict[str, PartOutline] = {}
    writers: dict[str, dict[Any, int]] = {}
    duties: list[list[tuple[str, int]]] = [[] for _ in outlines]
    for rank, held in enumerate(outlines):
        for name, outline in held.items():
            first, taken = firsts.setdefault(name, outline), writers.setdefault(name, {})
            if (first.dtype, first.shape) != (outline.dtype, outline.shape):
                raise CheckpointError(
                    f"{name} is {outline.shape} {dtype_name(outline.dtype)} on rank {rank}, and {first.shape} "
                    f"{dtype_name(first.dtype)} on another. Register a buffer that differs between ranks with "
                    "persistent=False."
                )
            for number, box in enumerate(outline.boxes):
                if taken.setdefault(box, rank) == rank:
                    duties[rank].append((name, number))
    tensors = {}
    for name, (dtype, shape, _) in firsts.items():
        if not tiles(shape, taken := writers[name]):
            count, needed = sum(math.prod(sizes) for _, sizes in taken), math.prod(shape)
            raise CheckpointError(
                f"The ranks together hold {count:,} elements of {name}, and not each of its {needed:,} once. "
                "All ranks must pass the same objects, prepared by this engine."
            )
        files = [min(taken.values(), default=0), max(taken.values(), default=-1) + 1]
        tensors[name] = {"dtype": dtype_name(dtype), "shape": shape, "files": files}
    return tensors, duties, sum(math.prod(one.shape) * one.dtype.itemsize for one in firsts.values())


def _merge(entries: Sequence[SavedObject]) -> SavedObject:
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
