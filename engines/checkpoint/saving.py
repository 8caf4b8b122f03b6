"""One save: rank 0 lays out what the ranks hold, each writes its file, and rank 0 makes the checkpoint current.

What a rank says goes to rank 0 alone, so the sum of these messages grows as the number of ranks does.
"""

import contextlib
import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines.checkpoint import folder
from shardwise.engines.checkpoint.agreement import on_every_rank, reason
from shardwise.engines.checkpoint.contribution import Contribution, lay_out
from shardwise.engines.checkpoint.datafile import DataFile
from shardwise.engines.checkpoint.history import Run
from shardwise.engines.checkpoint.manifest import (
    Entry,
    Stamp,
    data_file_name,
    describe_file,
    files_of,
    serialise,
)
from shardwise.engines.checkpoint.models import describe_average, describe_module
from shardwise.engines.checkpoint.optimizers import describe_optimizer, parameter_names
from shardwise.engines.checkpoint.storage import DiskPath, Location
from shardwise.engines.checkpoint.tensors import bytes_of, cpu_copy
from shardwise.engines.checkpoint.values import describe_randomness, describe_value
from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.errors import CheckpointError
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.precision import LossScaler
from shardwise.engines.training.averaging import WeightAverage
from shardwise.engines.training.prepared import Prepared

ACTIVITY = "engine.save"


class _Assignment(NamedTuple):
    """What rank 0 tells each rank."""

    stamp: Stamp
    total_bytes: int
    own_bytes: int
    duties: list[tuple[str, int]]


@dataclasses.dataclass
class Save:
    """All that is left once the state has been described. `finish` may run in another thread."""

    path: Location
    stamp: Stamp
    rank: int
    #: This rank's, and what it writes there.
    file: DataFile
    tensors: list[Tensor]
    #: The manifest without its files. Empty but on rank 0.
    body: dict[str, Any]
    run: Run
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
                self.path.remove(self.file.parts())
            lockstep.barrier(f"{ACTIVITY}: cleaning up")
        raise CheckpointError(message)

    def _write(self) -> dict[str, Any] | str:
        """The file's entry in the manifest, or why there is none."""
        try:
            if self.rank and isinstance(self.path, DiskPath):  # NFS may remember that the folder was missing
                self.path.create_folder()
            self.file.sha256 = self.file.write(raw for tensor in self.tensors for raw in bytes_of(tensor))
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
        with contextlib.ExitStack() as lock:
            try:
                lock.enter_context(folder.locked(self.path))
                body = self.body | {"files": reports}
                folder.commit(self.path, self.stamp, files_of(self.path, body), serialise(body))
            except folder.UnconfirmedError as error:
                return (
                    f"The {'disk' if on_disk else 'store'} did not confirm the save of {self.path}, which holds "
                    f"the earlier checkpoint or the new one: {error} Save again."
                ), True
            except Exception as error:
                return f"{_refusal(self.path)} {reason(error)}", False
            try:
                folder.tidy(self.path, self.stamp, self.run, self.keep_last)
            except Exception as error:  # such as its warning, where those are errors. The others are waiting.
                return f"Saved {self.path}, and then failed: {reason(error)}", True
        return None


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

    def assign() -> list[_Assignment] | None:
        if everyones is None:
            return None
        layout = lay_out([outlines for _, outlines in everyones])
        body.update(saved_at_ns=time.time_ns(), engine=parallelism.name, world_size=world.size)
        body.update(resumed=run.resumed, tensors=layout.tensors)
        for section, entries in own.items():
            body[section] = {name: _merge([one[section][name] for one, _ in everyones]) for name in entries}
        path.create_folder()
        stamp, total = run.stamp(path), sum(layout.sizes)
        return [_Assignment(stamp, total, *own) for own in zip(layout.sizes, layout.duties, strict=True)]

    assignments = on_every_rank(world.lockstep, ACTIVITY, refusal, assign)
    stamp, total, size, duties = world.lockstep.scatter(ACTIVITY, assignments)
    file = DataFile.new(path, data_file_name(stamp.token, world.rank), size, total)
    tensors = [contribution.parts[name].boxes[number].values for name, number in duties]
    return Save(path, stamp, world.rank, file, tensors, body, run, keep_last)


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
