"""Both CPU transports, on segments that are uneven, empty, or longer than the staging buffers."""

import contextlib
import os
import pathlib
import resource
import signal
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwise
from benchmarks.traffic import bytes_sent
from tests.ranks import RankPool
from tests.strict_nccl import strict_nccl

TRANSPORTS = {"auto": "SharedMemoryCollectives", "network": "PointToPointCollectives"}
WITH_NCCL = TRANSPORTS | {"nccl": "NativeCollectives"}


@contextlib.contextmanager
def engine_on(transport, name="ddp", **options):
    if transport != "nccl":
        options["transport"] = transport
    with strict_nccl() if transport == "nccl" else contextlib.nullcontext():  # noqa: SIM117
        with shardwise.create_engine(name, **options) as engine:
            yield engine


def values(rank, count, dtype):
    return torch.randint(-40, 40, (count,), generator=torch.Generator().manual_seed(rank)).to(dtype) * 3


@pytest.mark.parametrize("transport", WITH_NCCL)
@settings(max_examples=8)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 17, 400_001]), min_size=3, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.complex64]),
)
def test_each_collective_gives_the_exact_result(ranks, transport, sizes, dtype):
    def script():
        with engine_on(transport) as engine:
            collectives, rank = engine.parallelism.replicas, engine.rank
            assert type(collectives).__name__ == WITH_NCCL[transport]
            everyones = [values(one, sum(sizes), dtype) for one in range(3)]
            mean = sum(one / 3 for one in everyones)
            output, elsewhere = torch.empty(sizes[rank], dtype=dtype), torch.empty_like(mean)
            reduced, gathered, source = (everyones[rank].clone() for _ in range(3))
            strided = everyones[rank].repeat(2)[::2]
            finishes = [
                collectives.start_reduce_scatter(output, everyones[rank].clone(), sizes),
                collectives.start_all_gather(gathered, sizes),
                collectives.start_all_reduce(reduced),
                collectives.start_all_reduce(elsewhere, source),
            ]
            source.zero_()
            for finish in finishes * 2:
                finish()
            collectives.broadcast_([strided], source=1)
            torch.testing.assert_close(output, mean.split(sizes)[rank])
            torch.testing.assert_close(reduced, mean, atol=0.1 if dtype == torch.float16 else 1e-4, rtol=0)
            assert torch.equal(elsewhere, reduced)
            assert torch.equal(gathered, torch.cat([one.split(sizes)[r] for r, one in enumerate(everyones)]))
            return torch.equal(strided, everyones[1].repeat(2)[::2])

    assert ranks(3).run(script) == [True] * 3


@pytest.mark.parametrize("transport", WITH_NCCL)
@pytest.mark.parametrize("size", [2, 3])
def test_a_mean_of_16_bit_values_takes_the_least_traffic_and_on_a_cpu_is_rounded_once(ranks, transport, size):
    count = 300_000 * size

    def script():
        with engine_on(transport) as engine:
            collectives, rank, sizes = engine.parallelism.replicas, engine.rank, [count // size] * size

            def sent():
                return (
                    sum(one[1] for one in collectives.group.operations)
                    if transport == "nccl"
                    else bytes_sent()
                )

            for dtype in (torch.bfloat16, torch.float16):
                draws = torch.randn(size, count, generator=torch.Generator().manual_seed(0))
                draws[:, 0], draws[:, 1] = 60_000, 2**-24  # whose sum overflows fp16, and whose half it lacks
                everyones = draws.to(dtype)
                exact = everyones.double().mean(0)
                flat, wide = everyones[rank].clone(), torch.empty(sizes[rank])
                before = sent()
                collectives.start_reduce_scatter(wide, everyones[rank].clone(), sizes)()
                engine.barrier()
                between = sent()
                collectives.start_all_reduce(flat)()
                engine.barrier()
                if transport == "nccl":  # whose own reductions round at each hop
                    bound = size * torch.finfo(dtype).eps * everyones.double().abs().mean(0) + 2**-23
                    assert ((flat - exact).abs() <= bound).all()
                    assert ((wide - exact.split(sizes)[rank]).abs() <= bound.split(sizes)[rank]).all()
                    assert "an all-to-all" not in [name for name, _ in collectives.group.operations]
                else:
                    assert torch.equal(flat, exact.to(dtype))
                    torch.testing.assert_close(wide, exact.split(sizes)[rank].float(), rtol=2e-7, atol=1e-7)
                if transport != "auto":
                    least = flat.nbytes * (size - 1) / size
                    assert (between - before, sent() - between) == pytest.approx((least, 2 * least), rel=0.1)

    ranks(size).run(script)


@pytest.mark.parametrize("start", ["start_all_gather", "start_all_reduce"])
def test_gloo_moves_the_data_while_no_rank_waits_for_it(ranks, start):
    def script():
        with engine_on("network") as engine:
            flat = torch.full((4_000_000,), 2.0 * engine.rank)  # more than the sockets' buffers take
            arguments = [[2_000_000] * 2] * (start == "start_all_gather")
            finish = getattr(engine.parallelism.replicas, start)(flat, *arguments)
            while flat.sum() != 4_000_000 or flat[0] + flat[-1] != 2:
                time.sleep(0.01)
            finish()

    ranks(2).run(script, seconds=60)


@pytest.mark.parametrize("transport", WITH_NCCL)
def test_the_default_device_and_inference_mode_change_nothing(ranks, transport):
    def script():
        results = []
        with torch.device("meta"), engine_on(transport) as engine:
            for inference in (True, False):
                with torch.inference_mode(inference):
                    collectives = engine.parallelism.replicas
                    flats = [torch.full((2,), 2.0 * engine.rank, device="cpu").bfloat16() for _ in range(5)]
                    collectives.start_all_reduce(flats[0])()
                    collectives.start_reduce_scatter(flats[1], flats[1].repeat(2), [2, 2])()
                    collectives.start_all_gather(flats[2], [1, 1])()
                    collectives.broadcast_(flats[3:], source=1)
                    results.append(torch.cat(flats).tolist())
        return results

    assert ranks(2).run(script) == [[[1, 1, 1, 1, 0, 2, 2, 2, 2, 2]] * 2] * 2


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_rank_that_is_ahead_goes_on_and_gets_the_result_later(ranks, transport):
    def script():
        with shardwise.create_engine("ddp", transport=transport, timeout=20) as engine:
            collectives, rank = engine.parallelism.replicas, engine.rank
            outputs = torch.zeros(2, 1)
            if rank == 1:
                torch.distributed.barrier()
            first = collectives.start_reduce_scatter(outputs[0], torch.tensor([1.0, 2.0]) + rank, [1, 1])
            if rank == 0:
                torch.distributed.barrier()
            second = collectives.start_reduce_scatter(outputs[1], torch.tensor([5.0, 7.0]) + rank, [1, 1])
            second()
            first()
            return outputs.flatten().tolist()

    assert ranks(2).run(script) == [[1.5, 5.5], [2.5, 7.5]]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("place", ["apart", "own segment", "wider"])
def test_gloo_starts_all_reductions_of_a_unit_before_another_rank_has_come(ranks, size, place):
    def script():
        with engine_on("network", timeout=20) as engine:
            collectives, rank, lengths = engine.parallelism.replicas, engine.rank, [7, 300_000, 1, 64, 7]
            flats = [values(rank, length * size, torch.float16) for length in lengths]
            owns = [flat.view(size, -1)[rank] for flat in flats]
            dtype = torch.float32 if place == "wider" else torch.float16
            outputs = [own if place == "own segment" else torch.empty_like(own, dtype=dtype) for own in owns]
            if rank:
                torch.distributed.barrier()
            finishes = [
                collectives.start_reduce_scatter(output, flat, [len(output)] * size)
                for output, flat in zip(outputs, flats, strict=True)
            ]
            if not rank:
                torch.distributed.barrier()
            for finish, output in zip(finishes[::-1], outputs[::-1], strict=True):
                finish()
                terms = torch.stack([values(one, len(output) * size, torch.float32) for one in range(size)])
                assert torch.equal(output, terms.mean(0).view(size, -1)[rank].to(dtype))

    ranks(size).run(script)


@pytest.mark.parametrize("name", ["oss", "sharded_ddp"])
def test_buckets_keep_two_reductions_in_transit_however_many_they_are(ranks, name):
    def script():
        with engine_on("network", name, bucket_mb=0.004) as engine:
            model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(8)))
            model, _ = engine.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
            collectives, in_transit = engine.parallelism.replicas, []
            start = collectives.start_reduce_scatter

            def counting(*arguments):
                finish = start(*arguments)
                in_transit.append(len(collectives._unfinished))
                return finish

            collectives.start_reduce_scatter = counting
            engine.backward(model(torch.ones(32)).sum())
            return len(in_transit) >= 8, max(in_transit)

    assert ranks(2).run(script) == [(True, 2)] * 2


@pytest.mark.parametrize("transport", WITH_NCCL)
def test_closing_completes_what_is_under_way_unless_an_error_ended_it(ranks, transport):
    def script():
        with engine_on(transport) as engine:
            flat = torch.full((4_000_000,), float(engine.rank))
            engine.parallelism.replicas.start_all_gather(flat, [2_000_000] * 2)
        with contextlib.suppress(KeyError), engine_on(transport) as engine:
            finish = engine.parallelism.replicas.start_all_gather(torch.zeros(2), [1, 1])
            torch.distributed.barrier()
            raise KeyError
        with pytest.raises(shardwise.ShardwiseError, match="closed"):
            finish()
        return flat.sum().item()

    assert ranks(2).run(script) == [2_000_000] * 2


def test_weights_stay_private_and_shared_memory_is_small_and_nameless(ranks):
    def script():
        before = set(os.listdir("/dev/shm"))
        with shardwise.create_engine("sharded_ddp") as engine:
            model = engine.prepare(torch.nn.Linear(2000, 2000))
            mapped = [line.split() for line in pathlib.Path("/proc/self/maps").read_text().splitlines()]
            spans = [
                [int(end, 16) for end in line[0].split("-")] for line in mapped if "/memfd:shardwise" in line
            ]
            assert not any(start <= model.weight.data_ptr() < stop for start, stop in spans)
            assert not any("shardwise" in name for name in set(os.listdir("/dev/shm")) - before)
            return sum(one.nbytes for one in engine.parallelism.replicas._shared.memory)

    assert all(0 < size <= 8 * 2**20 for size in ranks(2).run(script))


def test_all_ranks_fall_back_to_gloo_if_one_gets_no_shared_memory(ranks):
    def script():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        with shardwise.create_engine("ddp") as engine:
            if engine.rank == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
            try:
                collectives = engine.parallelism.replicas
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            flat = torch.full((3,), float(engine.rank))
            collectives.start_all_reduce(flat)()
            return type(collectives).__name__, flat.tolist()

    assert ranks(2).run(script) == [("PointToPointCollectives", [0.5] * 3)] * 2


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_rank_that_dies_inside_a_collective_is_named(transport, tmp_path):
    def script():
        engine = shardwise.create_engine("ddp", transport=transport)
        collectives = engine.parallelism.replicas
        if engine.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(shardwise.PeerError) as caught:
            collectives.start_all_gather(torch.zeros(2), [1, 1])()
        (tmp_path / "error").write_text(str(caught.value))

    pool = RankPool(2)
    pool.run_to_the_end(script)
    assert "Rank 1 left early" in (tmp_path / "error").read_text()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_rank_that_stalls_is_named_after_the_timeout(transport, tmp_path):
    def script():
        engine = shardwise.create_engine("ddp", transport=transport, timeout=3)
        collectives = engine.parallelism.replicas
        while engine.rank == 1 and len(os.listdir(tmp_path)) < 2:
            time.sleep(0.05)
        if engine.rank != 1:
            with pytest.raises(shardwise.PeerError) as caught:
                collectives.start_all_gather(torch.zeros(3), [1, 1, 1])()
            (tmp_path / str(engine.rank)).write_text(str(caught.value))

    RankPool(3).run_to_the_end(script)
    assert ["Rank 1 stalled" in path.read_text() for path in tmp_path.iterdir()] == [True, True]


@pytest.mark.parametrize("transport", WITH_NCCL)
@settings(max_examples=5)
@given(flat=st.lists(st.sampled_from([0, 1, 17, 1_500_001]), min_size=9, max_size=9))
def test_an_all_to_all_brings_each_rank_its_bytes(ranks, transport, flat):
    sizes = [flat[:3], flat[3:6], flat[6:]]

    def script():
        with engine_on(transport) as engine:
            everyones = [values(one, sum(sizes[one]), torch.int8).byte() for one in range(3)]
            expected = torch.cat([everyones[one].split(sizes[one])[engine.rank] for one in range(3)])
            engine.parallelism.replicas.all_to_all(
                output := torch.zeros_like(expected), everyones[engine.rank], sizes
            )
            assert torch.equal(output, expected)

    ranks(3).run(script)
