"""The small messages between ranks, over local sockets and over gloo."""

import pytest
import torch.distributed as dist

import shardwise

TRANSPORTS = ["auto", "network"]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_announcements_are_checked_in_order_with_every_ranks_payload(ranks, transport):
    def script():
        with shardwise.create_engine("ddp", transport=transport) as engine:
            lockstep, seen = engine.parallelism.world.lockstep, []
            for turn in range(9):
                lockstep.announce(f"turn {turn}", bytes([turn, engine.rank]), seen.append)
            numbers = lockstep.numbers("the end", engine.rank)
            return bool(lockstep._sockets), [[tuple(one[:2]) for one in row] for row in seen], numbers

    turns = [[(turn, rank) for rank in range(3)] for turn in range(9)]
    assert ranks(3).run(script) == [(transport == "auto", turns, [(0,), (1,), (2,)])] * 3


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_messages_that_an_error_left_unread_do_not_pass_for_later_ones(ranks, transport):
    def script():
        with shardwise.create_engine("ddp", transport=transport) as engine:
            lockstep = engine.parallelism.world.lockstep
            lockstep.announce(f"rank {engine.rank}'s own", b"", print)
            lockstep.announce("dropped", b"", print)
            with pytest.raises(shardwise.ShardwiseError, match="parted ways"):
                lockstep.exchange("dropped too")
            return lockstep.numbers("afterwards", engine.rank)

    assert ranks(2).run(script) == [[(0,), (1,)]] * 2


def test_a_rank_may_end_before_the_others_have_announced(ranks):
    def script():
        with shardwise.create_engine("ddp") as engine:
            lockstep, seen = engine.parallelism.world.lockstep, []
            if engine.rank == 1:
                dist.barrier()
            lockstep.announce("last", bytes([engine.rank]), seen.extend)
            if engine.rank == 1:
                lockstep.settle()
                return [payload[0] for payload in seen]
        return dist.barrier()

    assert ranks(2).run(script)[1] == [0, 1]


def test_all_ranks_use_gloo_if_one_asks_for_it(ranks):
    def script():
        with shardwise.create_engine("ddp", transport=TRANSPORTS[dist.get_rank()]) as engine:
            lockstep = engine.parallelism.world.lockstep
            return lockstep._sockets, lockstep.numbers("comparing", engine.rank)

    assert ranks(2).run(script) == [({}, [(0,), (1,)])] * 2
