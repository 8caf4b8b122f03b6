"""One save: the ranks agree on a layout, each writes its file, and rank 0 makes the checkpoint current."""

import dataclasses
import secrets
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines.checkpoint import datafile, folder
from shardwise.engines.checkpoint.agreement import on_every_rank, reason
from shardwise.engines.checkpoint.contribution import Contribution, Layout, lay_out
from shardwise.engines.checkpoint.manifest import Entry, data_file_name
from shardwise.engines.checkpoint.models import describe_average, describe_module
from shardwise.engines.checkpoint.optimizers import describe_optimizer, parameter_names
from shardwise.engines.checkpoint.values import describe_randomness, describe_value
from shardwise.engines.collectives.lockstep import PAYLOAD_BYTES, Lockstep
from shardwise.engines.errors import CheckpointError
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.precision import LossScaler
from shardwise.engines.training.averaging import WeightAverage
from shardwise.engines.training.prepared import Prepared

ACTIVITY = "engine.save"
_REMEDY = "Free some space, or choose another path."
_WRITTEN, _FAILED, _UNSYNCED = b"w", b"f", b"u"


@dataclasses.dataclass
class Save:
    """All that is left once the state has been described. `finish` may run in another thread."""

    path: Path
    token: str
    rank: int
    layout: Layout
    body: dict[str, Any]
    #: What this rank writes.
    tensors: list[Tensor]
    keep_last: int | None

    def detach_from_training(self) -> None:
        self.tensors = [datafile.host_copy(tensor) for tensor in self.tensors]

    def finish(self, lockstep: Lockstep) -> None:
        """Uses only `exchange`, which still works if the program has destroyed its process groups meanwhile."""
        try:
            report = _WRITTEN + datafile.write(
                self.path / data_file_name(self.token, self.rank), self.tensors
            )
        except Exception as error:
            report = _FAILED + _brief(error)
        self.tensors = []
        reports = lockstep.exchange(f"{ACTIVITY}: writing", report[:PAYLOAD_BYTES])
        for rank, report in enumerate(reports):
            if report.startswith(_FAILED):
                self._abandon(lockstep, f"Rank {rank} could not write its file: {_text(report)} {_REMEDY}")
        verdict, failure = self._commit([report[1:33] for report in reports]) if self.rank == 0 else (b"", "")
        verdict = lockstep.exchange(f"{ACTIVITY}: committing", verdict[:PAYLOAD_BYTES])[0]
        if verdict.startswith(_FAILED):
            self._abandon(lockstep, failure or f"Rank 0 could not finish: {_text(verdict)}")
        if verdict.startswith(_UNSYNCED):
            raise CheckpointError(f"Saved {self.path}, but the disk did not confirm it: {_text(verdict)}")

    def _commit(self, checksums: Sequence[bytes]) -> tuple[bytes, str]:
        files = [
            {"name": data_file_name(self.token, rank), "bytes": size, "sha256": checksum.hex()}
            for rank, (size, checksum) in enumerate(zip(self.layout.sizes, checksums, strict=True))
        ]
        outcome = _FAILED
        try:
            with folder.locked(self.path):
                folder.commit(
                    self.path, self.token, self.body | {"files": files, "tensors": self.layout.tensors}
                )
                outcome = _UNSYNCED
                folder.sync(self.path)  # before the files of the old manifest go
                folder.tidy(self.path, self.token, self.keep_last)
        except Exception as error:
            return outcome + _brief(error), reason(error)
        return _WRITTEN, ""

    def _abandon(self, lockstep: Lockstep, why: str) -> None:
        folder.discard(self.path, self.token)
        lockstep.exchange(f"{ACTIVITY}: cleaning up")
        raise CheckpointError(f"{_refusal(self.path)} {why}")


def begin_save(
    path: Path,
    objects: Mapping[str, Any],
    scaler: LossScaler | None,
    prepared: Prepared,
    parallelism: Parallelism,
    keep_last: int | None,
) -> Save:
    """All ranks must call. Nothing is written yet, and the tensors are views of the live state."""
    world, contribution, names = parallelism.world, Contribution(), parameter_names(objects)

    def describe(name: str, value: Any) -> Entry:
        if isinstance(value, nn.Module):
            return describe_module(name, value, parallelism, contribution)
        if isinstance(value, Optimizer):
            return describe_optimizer(name, value, names, prepared, parallelism, contribution)
        if isinstance(value, WeightAverage):
            return describe_average(name, value, contribution)
        return describe_value(name, value, contribution)

    def describe_all() -> dict[str, dict[str, Entry]]:
        run = describe_randomness(parallelism.device, contribution)
        if scaler is not None:
            run["scaler"] = describe_value("scaler", scaler, contribution)
        return {"run": run, "objects": {name: describe(name, value) for name, value in objects.items()}}

    own = on_every_rank(world.lockstep, ACTIVITY, _refusal(path), describe_all)
    tokens, described, outlines = zip(
        *world.lockstep.gather(ACTIVITY, (secrets.token_hex(8), own, contribution.outlines())), strict=True
    )

    def lay_out_and_create() -> Layout:
        layout = lay_out(outlines)
        folder.create(path)
        return layout

    layout = on_every_rank(world.lockstep, ACTIVITY, _refusal(path), lay_out_and_create)
    body: dict[str, Any] = {
        "saved_at_ns": time.time_ns(),
        "engine": parallelism.name,
        "world_size": world.size,
    }
    for section, entries in own.items():
        body[section] = {name: _merge([one[section][name] for one in described]) for name in entries}
    tensors = [contribution.parts[name].boxes[number].values for name, number in layout.duties[world.rank]]
    # The program may change its directory while a background save runs.
    return Save(path.absolute(), tokens[0], world.rank, layout, body, tensors, keep_last)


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


def _refusal(path: Path) -> str:
    return f"Cannot save {path}, and any earlier checkpoint there is unchanged."


def _brief(error: Exception) -> bytes:
    return (error.strerror if isinstance(error, OSError) and error.strerror else str(error)).encode()


def _text(report: bytes) -> str:
    return report[1:].rstrip(b"\0").decode(errors="replace").rstrip(".") + "."
