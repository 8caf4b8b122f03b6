"""NCCL's branch, over the strict stand-in, which is shown to catch what it is there for."""

import contextlib
import itertools
import threading
import time

import pytest
import torch
import torch.distributed as dist

import shardwise
from shardwise.engines.collectives.native import GlooOnGpuCollectives
from shardwise.engines.ranks import groups
from tests import strict_nccl as stand_in
from tests.ranks import NCCL_RANKS, RankPool
from tests.strict_nccl import InFlightError, strict_nccl


@contextlib.contextmanager
def on_nccl(name="ddp", **options):
    with strict_nccl(), shardwise.create_engine(name, **options) as engine:
        yield engine


def test_the_stand_in_catches_a_buffer_that_is_read_written_or_freed_in_flight(ranks):
    def script():
        with on_nccl() as engine:
            collectives = engine.parallelism.replicas
            assert type(collectives).__name__ == "NativeCollectives"
            flat = torch.full((4,), float(engine.rank))
            finish = collectives.start_all_reduce(flat)
            engine.barrier()
            assert flat.isnan().all()
            finish()
            assert flat.tolist() == [0.5] * 4
            for fault, words in (
                (flat.zero_, "written to"),
                (lambda: flat.untyped_storage().resize_(0), "freed"),
            ):
                finish = collectives.start_reduce_scatter(torch.empty(2), flat, [2, 2])
                fault()
                with pytest.raises(InFlightError, match=words):
                    finish()

    ranks(2).run(script)


def test_the_stand_in_ends_an_uneven_all_to_all_only_if_each_pair_of_ranks_agrees(ranks):
    def script():
        with on_nccl() as engine:
            group, rank = engine.parallelism.world.collectives(lane="uneven").group, engine.rank
            own, arrived = torch.full((2 * rank + 2,), float(rank)), torch.empty(3)
            dist.all_to_all_single(arrived, own, [1, 2], [rank + 1] * 2, group=group)
            work = dist.all_to_all_single(torch.empty(3), own, [2, 1], [rank + 1] * 2, group, async_op=True)
            with pytest.raises(TimeoutError):
                work._results.result(timeout=0.5)
            dist.barrier()
            group.abort()
            return arrived.tolist()

    assert ranks(2).run(script) == [[0.0, 1.0, 1.0]] * 2


def test_nothing_is_sent_in_a_group_of_one_whose_mean_nccl_would_cut_short(ranks):
    def script():
        with on_nccl() as engine:
            alone = engine.parallelism.world.collectives([[0], [1]])
            flat, output = torch.ones(3), torch.zeros(3)
            alone.start_all_reduce(flat)()
            alone.start_reduce_scatter(output, flat, [3])()
            alone.start_all_gather(flat, [3])()
            alone.sum_(flat)
            alone.broadcast_([flat])
            assert (output.tolist(), alone.group.operations) == ([1.0] * 3, [])
            dist.all_reduce(flat, dist.ReduceOp.AVG, alone.group)
            assert flat[-1].isnan()

    ranks(2).run(script)


def test_ranks_may_finish_16_bit_all_reduces_at_different_moments(ranks):
    def script():
        with on_nccl() as engine:
            collectives, finishes = engine.parallelism.replicas, []
            flats = [torch.full((length,), float(engine.rank), dtype=torch.bfloat16) for length in (8, 2, 9)]
            for flat in flats:
                finishes.append(collectives.start_all_reduce(flat))
                if engine.rank == 0:
                    finishes[-1]()
            for finish in finishes[:: 1 if engine.rank == 1 else -1]:
                finish()
            return torch.cat(flats).tolist()

    assert ranks(3).run(script) == [[1.0] * 19] * 3


@pytest.mark.parametrize("ending", ["all close", "one raises", "one closes"])
def test_groups_are_destroyed_only_if_all_ranks_close_in_good_order(ranks, ending):
    def script():
        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
            patch.setattr(groups, "_CLOSING_SECONDS", 1 if ending == "one closes" else 100)
            engine = stack.enter_context(on_nccl())
            world = engine.parallelism.world
            made = [world.collectives().group, world.collectives(lane="second").group]
            if ending != "all close":
                if engine.rank == 0:
                    with contextlib.suppress(KeyError), stack:
                        if ending == "one raises":
                            raise KeyError
                dist.barrier()  # which rank 0 would never reach, if it waited for rank 1 to close
        return [group.ending for group in made]

    assert ranks(2).run(script, seconds=90) == [["destroyed" if ending == "all close" else "aborted"] * 2] * 2


def test_groups_are_aborted_at_once_and_closing_does_not_wait_for_an_abort_that_hangs(ranks):
    def script():
        with pytest.MonkeyPatch.context() as patch, on_nccl() as engine:
            patch.setattr(groups, "_CLOSING_SECONDS", 1)
            world, closed, started = engine.parallelism.world, threading.Event(), set()
            made = [world.collectives(lane=lane).group for lane in "ab"]
            for group in made:
                patch.setattr(group, "abort", lambda group=group: (started.add(group), closed.wait()))
            dist.barrier()
            patch.setattr(groups, "forget_aborted", lambda group: None)
            with contextlib.suppress(KeyError), contextlib.closing(world):
                raise KeyError
            count = len(started)
            closed.set()
        for group in made:
            group.abort()
            dist.destroy_process_group(group)
        return count

    assert ranks(2).run(script, seconds=90) == [2, 2]


def test_a_rank_that_has_failed_alone_aborts_the_default_group_of_its_framework(tmp_path):
    def script():
        rank = dist.get_rank()
        dist.destroy_process_group()
        dist.init_process_group(stand_in.BACKEND, f"file://{tmp_path}/store", rank=rank, world_size=2)
        default, world = dist.group.WORLD, shardwise.create_engine("ddp").parallelism.world
        world.collectives()
        if rank == 0:
            groups._CLOSING_SECONDS = 1
            world.close(failed=True)
            (tmp_path / "ending").write_text(f"{default.ending} {dist.is_initialized()}")
        while not (tmp_path / "ending").exists():
            time.sleep(0.02)

    RankPool(2).run_to_the_end(script)
    assert (tmp_path / "ending").read_text() == "aborted False"


def test_an_engine_closes_where_python_starts_no_more_threads(ranks):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    def script():
        with pytest.MonkeyPatch.context() as patch, on_nccl() as engine:
            group = engine.parallelism.replicas.group
            patch.setattr(group, "barrier", lambda: dist.barrier(async_op=True))  # its stream is a thread
            patch.setattr(threading.Thread, "start", refuse)
        return group.ending

    assert ranks(2).run(script) == ["destroyed"] * 2


def test_the_error_of_nccl_is_kept(ranks):
    own = dist.DistBackendError(
        "NCCL error: unhandled cuda error. Cuda failure 2 'out of memory' in connection"
    )
    remote = dist.DistBackendError("ncclRemoteError: A call failed. NET/IB : Got completion with error 12")

    def script():
        with shardwise.create_engine("ddp") as engine:
            engine.barrier()
            if engine.rank == 0:
                with (
                    pytest.raises(dist.DistBackendError) as caught,
                    engine.parallelism.world.waiting("a sum"),
                ):
                    raise own
                assert caught.value is own
                with pytest.raises(shardwise.PeerError) as caught, engine.parallelism.world.waiting("a sum"):
                    raise remote
                assert caught.value.__cause__ is remote
                assert "NET/IB : Got completion with error 12" in str(caught.value)
            dist.barrier()

    ranks(2).run(script)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_means_of_gpu_tensors_are_rounded_once(ranks, backend):
    """Under gloo, two ranks share one GPU."""
    size, device = (NCCL_RANKS, "cuda") if backend == "nccl" else (2, "cuda:0")
    ranks(size, backend).run(check_means, device)


def test_what_runs_on_gpus_under_gloo_gives_the_same_means(ranks):
    ranks(3).run(check_means, "cpu", GlooOnGpuCollectives)


def check_means(device, transport=None):
    with shardwise.create_engine("ddp", device=device) as engine:
        collectives, rank, size = engine.parallelism.replicas, engine.rank, engine.world_size
        if transport is not None:
            collectives = transport(collectives.group, engine.device, engine.parallelism.world.waiting)
        for dtype, sizes in itertools.product(
            [torch.float32, torch.bfloat16], [[1031] * size, [*range(7, 7 + size)]]
        ):
            draws = torch.randint(-99, 99, (size, sum(sizes)), generator=torch.Generator().manual_seed(0))
            everyones = draws.to(engine.device, dtype)
            mean, reduced, gathered = everyones.double().mean(0).to(dtype), *everyones[[rank] * 2]
            output = mean.new_empty(sizes[rank])
            for finish in [
                collectives.start_all_reduce(reduced),
                collectives.start_reduce_scatter(output, everyones[rank].clone(), sizes),
                collectives.start_all_gather(gathered, sizes),
            ]:
                finish()
            tolerance = {"rtol": 0, "atol": 1e-4 * (dtype == torch.float32)}
            torch.testing.assert_close((reduced, output), (mean, mean.split(sizes)[rank]), **tolerance)
            assert torch.equal(gathered, torch.cat([one.split(sizes)[r] for r, one in enumerate(everyones)]))
