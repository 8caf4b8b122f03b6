"""The small messages between ranks, over local sockets and over gloo."""

import math
import operator
import re

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import shardwise
from shardwise.engines.collectives.links import GlooLinks, SocketLinks
from shardwise.engines.collectives.messages import rounds_of

TRANSPORTS = ["auto", "network"]


def test_all_ranks_use_gloo_if_one_asks_for_it(ranks):
    def script():
        with shardwise.create_engine("ddp", transport=TRANSPORTS[dist.get_rank()]) as engine:
            lockstep = engine.parallelism.world.lockstep
            return type(lockstep.channel.links), lockstep.numbers("comparing", engine.rank)

    assert ranks(2).run(script) == [(GlooLinks, [(0,), (1,)])] * 2


@given(size=st.integers(1, 70))
def test_every_rank_hears_of_all_ranks_in_order_within_log_n_rounds(size):
    plans = [rounds_of(rank, size) for rank in range(size)]
    assert max(map(len, plans)) == math.ceil(math.log2(size))
    known, mail = [[rank] for rank in range(size)], {}
    while any(plans):
        for rank, plan in enumerate(plans):
            mail |= {(rank, target): known[rank] for turn in plan[:1] for target in turn.targets}
        waiting = sum(map(len, plans))
        for rank, plan in enumerate(plans):
            if plan and (other := mail.get((plan[0].source, rank))):
                known[rank] = other + known[rank] if plan.pop(0).in_upper_half else known[rank] + other
        assert sum(map(len, plans)) < waiting
    assert known == [list(range(size))] * size


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_each_kind_of_message_gives_its_result(ranks, transport):
    def script():
        with shardwise.create_engine("ddp", transport=transport) as engine, torch.device("meta"):
            lockstep, rank = engine.parallelism.world.lockstep, engine.rank
            assert isinstance(lockstep.channel.links, SocketLinks) == (transport == "auto")
            large = bytes([rank]) * 1_000_000
            assert lockstep.reduce("a", str(rank), operator.add) == "012"
            assert (lockstep.same("a", "x"), lockstep.same("a", rank == 2)) == (True, False)
            assert list(lockstep.any("a", [rank == 2, False, True])) == [True, False, True]
            assert lockstep.sum("a", rank, 0.5) == (3, 1.5)
            assert lockstep.broadcast("a", large, source=2) == b"\2" * 1_000_000
            assert [(one[0], len(one)) for one in lockstep.gather("a", large)] == [
                (r, 10**6) for r in range(3)
            ]
            assert lockstep.gather_to("a", rank, root=1) == ([0, 1, 2] if rank == 1 else None)
            assert lockstep.scatter("a", ["x", large, "z"], root=2)[0] == ("x", 2, "z")[rank]

            before, result = lockstep.calls, lockstep.carry("count", rank, operator.add)
            assert lockstep.poll("a", rank, max) == 2
            lockstep.barrier("a")
            assert (result(), lockstep.calls) == (3, before + 2)
            assert (lockstep.carry("count", rank, max)(), lockstep.calls) == (2, before + 3)

    ranks(3).run(script)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_all_ranks_are_told_which_two_differ_and_may_go_on(ranks, transport):
    def script():
        with shardwise.create_engine("ddp", transport=transport) as engine:
            with pytest.raises(shardwise.ShardwiseError) as caught:
                engine.barrier(label="saving" if engine.rank == 2 else "stepping")
            return caught.type, str(caught.value), engine.mean(float(engine.rank))

    for kind, text, mean in ranks(3).run(script):
        assert (kind, mean) == (shardwise.ShardwiseError, 1)
        assert "rank 0 is in 'stepping' and rank 2 is in 'saving'" in text


def test_the_next_message_names_the_first_note_at_which_ranks_parted(ranks):
    def script():
        with shardwise.create_engine("ddp") as engine:
            lockstep = engine.parallelism.world.lockstep
            lockstep.log.remedies["unit"] = "Wrap them."
            for name in ("a", "b" if engine.rank == 1 else "c", str(engine.rank)):
                lockstep.note(f"unit {name}")
            with pytest.raises(shardwise.ShardwiseError) as caught:
                lockstep.barrier("step")
            return str(caught.value), lockstep.calls

    for text, calls in ranks(3).run(script):
        assert re.search("rank 0 is in 'unit c' and rank 1 is in 'unit b'.*Wrap them", text)
        assert calls == 1


@pytest.mark.parametrize(
    ("transport", "difference", "words"),
    [
        ("auto", "note", "'unit 0' and rank 1 is in 'unit 1'"),
        ("network", "size", "'an all-gather of 2 float32 values' and rank 1 is in 'an all-gather of 4 "),
        ("network", "message", "'an all-gather of 2 float32 values' and rank 1 is in 'saving'"),
    ],
)
def test_ranks_that_are_stuck_in_different_collectives_are_told_so(ranks, transport, difference, words):
    def script():
        with shardwise.create_engine("ddp", transport=transport, timeout=100) as engine:
            collectives, rank = engine.parallelism.replicas, engine.rank
            length = 1 + rank * (difference == "size")
            if difference == "note":
                engine.parallelism.world.lockstep.note(f"unit {rank}")
            with pytest.raises(shardwise.ShardwiseError) as caught:  # noqa: PT012
                if difference == "message" and rank == 1:
                    engine.barrier(label="saving")
                collectives.start_all_gather(torch.zeros(2 * length), [length] * 2)()
            return caught.type, str(caught.value)

    for kind, text in ranks(2).run(script):
        assert kind is shardwise.ShardwiseError
        assert f"rank 0 is in {words}" in text
