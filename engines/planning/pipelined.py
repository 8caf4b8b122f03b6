"""The estimate of `pipeline`: one microbatch is traced through all stages, and replayed in each rank's order."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.engines.data_parallel.layout import Scheme, lay_out_buckets
from shardwise.engines.modules.masters import narrowed
from shardwise.engines.pipeline import schedules
from shardwise.engines.pipeline.channels import Address
from shardwise.engines.pipeline.execution import Execution
from shardwise.engines.pipeline.options import PipelineOptions
from shardwise.engines.pipeline.partition import Partition
from shardwise.engines.pipeline.schedules import StageAction
from shardwise.engines.planning.estimates import Estimate
from shardwise.engines.planning.step import StepReplay
from shardwise.engines.planning.timeline import Batch, Event, FakeRun, Workload
from shardwise.engines.precision import DTYPES


@dataclasses.dataclass
class _TracedAction:
    """A stage's forward or backward on one microbatch."""

    events: list[Event]
    sent: int


class _FakeChannels:
    """Holds what it is sent for as long as the real one does, and hands the receiver tensors of its own."""

    def __init__(self, size: int) -> None:
        self.size, self.sent = size, 0
        self._in_flight: dict[Address, tuple[Any, Sequence[Tensor]]] = {}

    def send(self, address: Address, note: Any, tensors: Sequence[Tensor]) -> None:
        self._in_flight[address] = note, [tensor.detach() for tensor in tensors]
        self.sent += sum(tensor.nbytes for tensor in tensors) if self.size > 1 else 0

    def receive(self, address: Address) -> tuple[Any, list[Tensor]]:
        note, tensors = self._in_flight[address]
        return note, list(map(torch.empty_like, tensors))

    def forget(self, address: Address) -> None:
        del self._in_flight[address]


def estimate_pipelined(workload: Workload, scheme: Scheme, options: PipelineOptions) -> Estimate:
    """A pipeline takes the batches of all its ranks as one. `scheme` is that of a stage's replicas."""
    batch, ranks = workload.batch, options.count_stages(workload.world_size)
    assert batch is not None
    cast = narrowed(workload.model, options)
    fake = FakeRun(workload, options, dict.fromkeys(cast, DTYPES[options.precision]), splits_forward=True)
    partition = Partition(fake.model, options, ranks * options.rounds)
    rows = batch.rows * ranks
    chunks = max(1, min(options.count_chunks(ranks), rows))
    passes = _trace(fake, partition, batch, -(-rows // chunks), ranks, options)
    holders = {
        fake.originals[tensor]: {stage % ranks for stage in stages}
        for tensor, stages in partition.users.items()
    }
    estimates = []
    for rank in range(ranks):
        held = {tensor: len(those) for tensor, those in holders.items() if rank in those}
        parameters = [parameter for parameter in workload.model.parameters() if parameter in held]
        buckets = lay_out_buckets(parameters, scheme, cast)
        step = StepReplay(workload, scheme, buckets, held, reduces=scheme.replicate > 1, is_stage=True)
        step.add("activation", batch.nbytes * ranks * min(chunks, 2))  # the batch, and its pieces
        order = schedules.order(options.schedule, rank, ranks, options.rounds, chunks)
        kinds = {"B": _backward_kinds(options)}
        own = [passes[one, stage] for kind, stage, _ in order for one in kinds.get(kind, [kind])]
        step.replay(timeline := [event for one in own for event in one.events])
        step.sent += sum(one.sent for one in own) * workload.microbatches
        # A tied gradient is summed, and with replicas it is broadcast too.
        for event in {event for event in timeline if event.kind == "gradient"}:
            step.send((3 if scheme.replicate > 1 else 2) * event.nbytes, held[event.subject])
        estimates.append(step.estimate())
    fullest = max(estimates, key=lambda estimate: estimate.peak_bytes)
    return dataclasses.replace(fullest, sent_bytes=max(estimate.sent_bytes for estimate in estimates))


def _backward_kinds(options: PipelineOptions) -> list[Any]:
    return ["I", "W"] if options.schedule == "zero_bubble" else ["B"]


def _trace(
    fake: FakeRun, partition: Partition, batch: Batch, rows: int, ranks: int, options: PipelineOptions
) -> dict[tuple[str, int], _TracedAction]:
    (microbatch,) = schedules.split(*fake.inputs(batch, rows), 1)
    stages = partition.stages(len(microbatch.args), tuple(microbatch.kwargs))
    actions = [StageAction("F", stage, 0) for stage in range(len(stages))]
    actions += [
        StageAction(kind, stage, 0)
        for stage in reversed(range(len(stages)))
        for kind in _backward_kinds(options)
    ]
    passes: dict[tuple[str, int], _TracedAction] = {}

    def run() -> None:
        channels: Any = _FakeChannels(ranks)
        execution = Execution(
            stages, [microbatch], channels, torch.device("cpu"), fake.autocast, batch.loss_fn, None,
            recomputes=lambda _: options.checkpoint != "never",
        )  # fmt: skip
        for action in actions:
            start, channels.sent = len(fake.events), 0
            execution.run([action])
            passes[action.kind, action.stage] = _TracedAction(fake.events[start:], channels.sent)

    fake.record(run)
    return passes
