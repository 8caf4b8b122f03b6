"""The order of a pipeline's transfers, recorded on real ranks, has no cycle under NCCL's rules.

1. A rank's CPU goes through its calls in order, and blocks only to receive a header.
2. A transfer runs on its communicator's one stream, after what the rank had queued for its compute stream.
3. A send and its receive run together, once each is first on its stream.
4. Waiting for a transfer holds up the compute stream.
"""

import collections
import graphlib

import pytest
from torch import nn

from shardwise import PeerError
from shardwise.engines.pipeline.channels import Channels
from tests.engines.conformance.harness import Block, Cluster, assert_close, mse, on_rank, reference
from tests.engines.pipeline.models import stack, train
from tests.strict_nccl import strict_nccl
from tests.value_reads import ValueReads

RANKS = 4


class Dense(nn.Module):
    """Every block sees the outputs of all blocks before it, the nearest last."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(7, 13), nn.Linear(13, 5)
        self.blocks = nn.ModuleList(Block() for _ in range(8))

    def forward(self, x):
        outputs = [self.stem(x)]
        for block in self.blocks:
            outputs.append(block(outputs[-1]) + sum(outputs) / 8)
        return self.head(outputs[-1])


def record(run, model):
    """Trains with a group for each lane, as on NCCL, and returns this rank's calls in order."""
    calls, works = [], {}

    class Recorded(Channels):
        def _start(self, lane, tensor, *, in_lane):
            work = super()._start(lane, tensor, in_lane=in_lane)
            works[work] = len(calls) if in_lane else None
            calls.append(
                ("transfer", lane, self.lanes[lane].group_name) if in_lane else ("header", lane, None)
            )
            return work

        def _wait(self, work, tensor):
            super()._wait(work, tensor)
            if works[work] is not None:
                calls.append(("wait", works[work], None))

    parallelism = run.engine.parallelism
    channels = parallelism._channels = Recorded(parallelism.world, [list(range(RANKS))], 60)
    channels.uses_lanes = True
    return train(run, model, steps=1), calls, set(channels.lanes)


def has_cycle(calls_by_rank, stream_of):
    graph = graphlib.TopologicalSorter()
    for rank, calls in enumerate(calls_by_rank):
        counts, last, transfers = collections.Counter(), {}, {}
        for at, (kind, subject, group) in enumerate(calls):
            call = "call", rank, at
            graph.add(call, ("call", rank, at - 1))
            if kind == "wait":
                graph.add(("compute", rank, at), call, transfers[subject], *last.get("compute", ()))
                last["compute"] = [("compute", rank, at)]
                continue
            counts[kind, subject] += 1
            both_ends = transfers[at] = kind, subject, counts[kind, subject]
            if kind == "transfer":
                stream = stream_of(subject, group)
                graph.add(both_ends, call, *last.get(stream, ()), *last.get("compute", ()))
                last[stream] = [both_ends]
            elif rank == subject.source:
                graph.add(both_ends, call)
            else:
                graph.add(call, both_ends)
    try:
        graph.prepare()
    except graphlib.CycleError:
        return True
    return False


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero_bubble"])
def test_skip_connections_cannot_deadlock(ranks, schedule):
    results = Cluster(ranks(RANKS), "pipeline", {}).run(lambda run: record(run, Dense()), schedule=schedule)
    assert_close(results[0][0], reference(lambda run: train(run, Dense(), steps=1), 1), 1e-5)
    calls = [calls for _, calls, _ in results]
    assert not has_cycle(calls, lambda lane, group: group)
    if schedule == "1f1b":  # the model sees the fault: one communicator for all peers in one direction
        assert has_cycle(calls, lambda lane, group: (lane.kind, lane.source < lane.target))


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_ties_skips_and_a_failure_survive_a_strict_stand_in_for_nccl(ranks, schedule):
    def script(run):
        model = Dense()
        model.blocks[7].up.weight = model.blocks[0].up.weight
        if not run.is_reference:
            other, _ = run.prepared(Dense())
            other.blocks[4].register_forward_hook(lambda *_: 1 / 0)
            with pytest.raises((ZeroDivisionError, PeerError), match="division by zero"):
                run.engine.forward_backward(other, *run.batch(0), mse)
            assert run.engine.parallelism._channels.lanes
        return train(run, model, steps=1, clip=0.5)

    def strictly():
        with strict_nccl():
            return on_rank(script, "pipeline", {"schedule": schedule})

    for result in ranks(3).run(strictly):
        assert_close(result, reference(script, 1), 1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("pipeline", {"stages": 2, "checkpoint": "always"}),
        ("ddp", {"tensor_parallel": {"size": 2, "plan": {"0": "colwise", "2": "rowwise"}}}),
    ],
)
def test_an_ordinary_step_reads_no_value_from_the_device(ranks, name, options):
    def script(run):
        model, optimizer = run.prepared(nn.Sequential(nn.Linear(7, 8), nn.Dropout(), nn.Linear(8, 5)))
        x, y = run.batch(0)[0], run.batch(0)[1].argmax(1)
        for _ in range(5):  # the first batches are compared between the stages
            with ValueReads(x, y) as reads:
                for batch in run.engine.accumulate([(x, y)], weight=lambda batch: (batch[1] >= 0).sum()):
                    run.engine.forward_backward(model, *batch, nn.functional.cross_entropy)
                run.engine.clip_grad_norm(optimizer, 1.0)
                run.step(optimizer)
        return reads.ours

    assert Cluster(ranks(RANKS), name, {}).run(script, **options) == [[]] * RANKS


def test_only_pairs_that_talk_get_a_communicator(ranks):
    for *_, lanes in Cluster(ranks(RANKS), "pipeline", {}).run(lambda run: record(run, stack())):
        neighbours = {(rank, rank + 1) for rank in range(RANKS - 1)}
        assert sorted((source, target) for source, target, _ in lanes) == sorted(
            neighbours | {pair[::-1] for pair in neighbours}
        )
