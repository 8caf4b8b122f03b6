"""The estimate of `pipeline`: one microbatch is traced through all stages, and replayed in each rank's order."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.engines.errors import ConfigError
from shardwise.engines.pipeline import microbatches, schedules
from shardwise.engines.pipeline.execution import Execution
from shardwise.engines.pipeline.options import PipelineOptions
from shardwise.engines.pipeline.partition import Partition
from shardwise.engines.pipeline.schedules import Action
from shardwise.engines.planning.bucketed import Buckets
from shardwise.engines.planning.estimate import Estimate, Ledger
from shardwise.engines.planning.setting import Setting, dense_bytes
from shardwise.engines.planning.timeline import Batch, Event, Tracer


@dataclasses.dataclass
class _Pass:
    """A stage's forward or backward on one microbatch."""

    events: list[Event]
    sent: int


class _Channels:
    """Holds what it is sent for as long as the real one does, and hands the receiver tensors of its own."""

    def __init__(self, size: int) -> None:
        self.size, self.sent = size, 0
        self._in_flight: dict[Hashable, tuple[Any, Sequence[Tensor]]] = {}

    def send(self, peer: int, kind: str, key: Hashable, note: Any, tensors: Sequence[Tensor]) -> None:
        self._in_flight[kind, key] = note, [tensor.detach() for tensor in tensors]
        self.sent += dense_bytes(tensors) if self.size > 1 else 0

    def receive(self, peer: int, kind: str, key: Hashable) -> tuple[Any, list[Tensor]]:
        note, tensors = self._in_flight[kind, key]
        return note, list(map(torch.empty_like, tensors))

    def forget(self, kind: str, key: Hashable) -> None:
        del self._in_flight[kind, key]


def estimate_pipelined(setting: Setting, options: PipelineOptions) -> Estimate:
    """A pipeline takes the batches of all its ranks as one."""
    if setting.batch is None:
        raise ConfigError("A pipeline sends activations, so its plan needs a batch.")
    given = options.given_parts
    ranks = options.stages or (setting.world_size if given is None else given // options.rounds)
    if setting.world_size % ranks:
        raise ConfigError(f"{setting.world_size} ranks do not divide into pipelines of {ranks} stages.")
    tracer = Tracer(setting.model, options, dtypes=setting.narrowed, splits_forward=True)
    partition = Partition(tracer.model, options, ranks * options.rounds)
    rows = setting.batch.rows * ranks
    chunks = max(1, min(options.chunks or 2 * ranks, rows))
    passes = _trace(tracer, partition, setting.batch, -(-rows // chunks), ranks, options)
    setting.guessed |= tracer.guessed
    holders = {
        tracer.originals[fake]: {stage % ranks for stage in stages}
        for fake, stages in partition.users.items()
    }
    estimates = []
    for rank in range(ranks):
        ledger = setting.ledger()
        ledger.add("activations", setting.batch.nbytes * ranks * min(chunks, 2))  # the batch, and its pieces
        held = {tensor: len(those) for tensor, those in holders.items() if rank in those}
        order = schedules.order(options.schedule, rank, ranks, options.rounds, chunks)
        kinds = {"B": _backward_kinds(options)}
        own = [passes[one, stage] for kind, stage, _ in order for one in kinds.get(kind, [kind])]
        estimates.append(_replay(setting, ledger, held, own, setting.world_size // ranks))
    fullest = max(estimates, key=lambda estimate: estimate.peak_bytes)
    return dataclasses.replace(fullest, sent_bytes=max(estimate.sent_bytes for estimate in estimates))


def _backward_kinds(options: PipelineOptions) -> list[Any]:
    return ["I", "W"] if options.schedule == "zero_bubble" else ["B"]


def _trace(
    tracer: Tracer, partition: Partition, batch: Batch, rows: int, ranks: int, options: PipelineOptions
) -> dict[tuple[str, int], _Pass]:
    (microbatch,) = microbatches.split(*tracer.fake(batch, rows), batch.loss_fn, 1)
    stages = partition.stages(len(microbatch.args), tuple(microbatch.kwargs))
    actions = [Action("F", stage, 0) for stage in range(len(stages))]
    actions += [
        Action(kind, stage, 0) for stage in reversed(range(len(stages))) for kind in _backward_kinds(options)
    ]
    passes: dict[tuple[str, int], _Pass] = {}

    def run() -> None:
        channels: Any = _Channels(ranks)
        execution = Execution(
            stages, [microbatch], channels, torch.device("cpu"), tracer.autocast, batch.loss_fn, lambda loss: loss,
            recomputes=lambda _: options.checkpoint != "never",
        )  # fmt: skip
        for action in actions:
            start, channels.sent = len(tracer.events), 0
            execution.run([action])
            passes[action.kind, action.stage] = _Pass(tracer.events[start:], channels.sent)

    tracer.record(run)
    return passes


def _replay(
    setting: Setting, ledger: Ledger, held: dict[Tensor, int], passes: list[_Pass], replicas: int
) -> Estimate:
    """`held` has this rank's tensors, each with the number of ranks in the pipeline that hold it."""
    parameters = [parameter for parameter in setting.model.parameters() if parameter in held]
    buckets = Buckets(parameters, setting, ledger, ranks=replicas, overlap=False) if replicas > 1 else None
    ledger.add("parameters", setting.weight_bytes(held.keys() - (parameters if buckets else ())))
    ledger.add("optimizer", 0 if buckets else setting.master_bytes({p: p.numel() for p in parameters}))
    gradients = (event for one in passes for event in one.events if event.kind == "gradient" and event.nbytes)
    owned = {event.subject: event.subject.numel() for event in gradients}
    ledger.add("optimizer", setting.costs.state(owned, on_shards=False))
    ledger.add("buffers", setting.master_bytes(owned))  # the fp32 sums over its microbatches
    arrived: set[Tensor] = set()
    for one in passes:
        ledger.sent += one.sent * setting.microbatches
        for kind, nbytes, parameter in one.events:
            if kind == "activations" or kind == "buffers":
                ledger.add(kind, nbytes)
            elif nbytes and parameter not in arrived:  # later microbatches add to it in place
                arrived.add(parameter)
                # A tied gradient is summed, and with replicas the new weight is broadcast too.
                ledger.send((3 if buckets else 2) * nbytes, held[parameter])
                if buckets:
                    buckets.on_gradient(parameter, nbytes)
                else:
                    ledger.add("gradients", nbytes)
    if buckets:
        buckets.finish()
    ledger.briefly(setting.costs.temporaries(owned, on_shards=False))
    return ledger.estimate()
