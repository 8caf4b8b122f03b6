"""A rank that fails between collectives: the others hear of it, and all can go on."""

import contextlib
import time

import pytest
import torch
import torch.distributed as dist

import shardwise
from shardwise.engines.collectives import recovery
from tests.engines.collectives.test_collectives import engine_on


def traffic(world, fails_at):
    """Every kind of collective, in two lanes, with an error before the one of that number."""
    first, second = world.collectives(), world.collectives(lane="second")
    sizes = [300_000, 0, 5]
    pending = []
    steps = [
        lambda: world.lockstep.note("starting"),
        lambda: pending.append(first.start_all_reduce(torch.ones(7, dtype=torch.bfloat16))),
        lambda: pending.append(
            first.start_reduce_scatter(torch.ones(sizes[world.rank]), torch.ones(300_005), sizes)
        ),
        lambda: second.sum_(torch.ones(2, 3)),
        lambda: world.lockstep.note("a unit"),
        lambda: first.start_all_gather(torch.ones(300_005), sizes)(),
        lambda: second.broadcast_([torch.ones(3)], source=1),
        lambda: pending.append(first.start_all_reduce(torch.ones(9))),
        lambda: [finish() for finish in pending],
    ]
    for number, step in enumerate(steps):
        if number == fails_at:
            raise torch.OutOfMemoryError(f"no memory at {number}")
        step()


def outcome(world, fails_at):
    """The error, and then the result of a collective."""
    error = None
    try:
        with world.failing_together():
            traffic(world, fails_at)
    except (torch.OutOfMemoryError, shardwise.PeerError) as caught:
        error = f"{type(caught).__name__}: {caught}"
    mean = torch.full((4,), float(world.rank))
    world.collectives().start_all_reduce(mean)()
    return error, mean.tolist(), world.lockstep.sum("afterwards", 1)


@pytest.mark.parametrize("transport", ["auto", "network", "nccl"])
def test_each_rank_gets_its_own_error_or_the_first_one_and_goes_on(ranks, transport):
    cases = [(3, 3, 3), (None, 0, None), (8, 1, 6), (None, None, None), (None, 8, 2)]

    def script():
        with engine_on(transport, timeout=100) as engine:
            return [outcome(engine.parallelism.world, case[engine.rank]) for case in cases]

    for rank, outcomes in enumerate(ranks(3).run(script, seconds=90)):
        for case, (error, *afterwards) in zip(cases, outcomes, strict=True):
            assert afterwards == [[1.0] * 4, (3,)]
            if case[rank] is not None:
                assert error == f"OutOfMemoryError: no memory at {case[rank]}"
            elif case[1] is not None:
                assert (
                    error
                    == f"PeerError: Rank 1 failed in backward: OutOfMemoryError: no memory at {case[1]}."
                )
            else:
                assert error is None


def test_the_others_hear_of_it_while_the_failed_rank_does_something_else(ranks, tmp_path):
    def script():
        with shardwise.create_engine("ddp", timeout=100) as engine:
            world = engine.parallelism.world
            world.collectives(), world.collectives(lane="second")
            if engine.rank == 0:
                world.report_failure(ValueError("bad batch"))
                (tmp_path / "reported").touch()
            else:
                while not (tmp_path / "reported").exists():
                    time.sleep(0.02)
                with pytest.raises(shardwise.PeerError, match="Rank 0 failed in backward: ValueError: bad"):  # noqa: PT012
                    traffic(world, None)
                    engine.barrier()
            dist.barrier()
            return outcome(world, None)

    assert ranks(3).run(script, seconds=90) == [(None, [1.0] * 4, (3,))] * 3


def test_a_rank_that_is_stuck_in_a_group_of_its_own_is_freed(ranks):
    def script():
        with pytest.MonkeyPatch.context() as patch, shardwise.create_engine("ddp", timeout=100) as engine:
            patch.setattr(recovery, "_FOREIGN_SECONDS", 0.5)
            world = engine.parallelism.world
            group = world.new_group()
            dist.barrier()
            with pytest.raises((ValueError, shardwise.PeerError)) as first, world.failing_together():  # noqa: PT012
                if engine.rank == 0:
                    raise ValueError("bad batch")
                dist.all_reduce(torch.ones(1), group=group)
            with pytest.raises(shardwise.PeerError, match=r"bad batch\. The ranks cannot get back in step"):
                engine.barrier()
            return first.type

    assert ranks(2).run(script, seconds=90) == [ValueError, shardwise.PeerError]


def test_ranks_that_part_in_a_smaller_groups_messages_are_told_so(ranks):
    def script():
        with shardwise.create_engine("ddp", timeout=100) as engine:
            world = engine.parallelism.world
            pair = world.lockstep_of([[0, 1], [2]])
            with contextlib.suppress(ValueError, shardwise.PeerError), world.failing_together():
                if engine.rank == 0:
                    raise ValueError("bad batch")
                pair.barrier("a layer")
            with pytest.raises(shardwise.PeerError, match=r"bad batch.*cannot get back in step"):
                engine.barrier()

    ranks(3).run(script, seconds=90)


def test_ranks_that_have_sent_different_amounts_in_a_group_of_their_own_do_not_go_on(ranks):
    """On NCCL, neither would be stuck."""

    def script():
        with shardwise.create_engine("ddp", timeout=100) as engine:
            world = engine.parallelism.world
            group = world.new_group()
            if engine.rank == 0:
                dist.all_reduce(torch.ones(1), group=group, async_op=True)
            world.report_failure(ValueError("bad batch"))
            with pytest.raises(shardwise.PeerError, match="cannot get back in step"):
                engine.barrier()

    ranks(2).run(script, seconds=90)


def test_the_error_with_which_a_rank_has_left_is_quoted(ranks):
    def script():
        with contextlib.suppress(KeyError), shardwise.create_engine("ddp", timeout=100) as engine:
            engine.barrier()
            if engine.rank == 1:
                raise KeyError("label")
            with pytest.raises(
                shardwise.PeerError, match=r"Rank 1 left early.*Rank 1 raised KeyError: 'label'"
            ):
                engine.barrier()

    ranks(2).run(script, seconds=90)
