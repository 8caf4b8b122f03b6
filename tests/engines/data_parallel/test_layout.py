"""However tensors are cut, every element has exactly one place."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from shardwise.engines.data_parallel.layout import Scheme, lay_out, lay_out_buckets
from shardwise.engines.ranks.grid import Grid
from shardwise.engines.registry import build_options
from shardwise.engines.sharding.shards import flat_boxes

KINDS = st.tuples(
    st.integers(1, 300), st.sampled_from([torch.half, torch.float]), st.booleans(), st.booleans()
)


def scheme(name, ranks, on_gpu=False, **options):
    return Scheme.of(name, build_options(name, options), ranks, on_gpu=on_gpu)


def parameter(numel, dtype=torch.float, trainable=True):
    return nn.Parameter(torch.empty(numel, dtype=dtype, device="meta"), trainable)


def blocks():
    with torch.device("meta"):
        return nn.Sequential(*(nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 5)) for _ in range(2)))


@given(kinds=st.lists(KINDS), bucket_bytes=st.integers(1, 2000), ranks=st.integers(1, 5))
def test_buckets_hold_each_tensor_once_and_cut_only_those_that_allow_it(kinds, bucket_bytes, ranks):
    parameters, loads = [parameter(*kind[:3]) for kind in kinds], [0] * ranks
    whole = {one for one, kind in zip(parameters, kinds, strict=True) if kind[3]}
    buffers = lay_out_buckets(
        parameters, scheme("oss", ranks, bucket_mb=bucket_bytes / 2**20), (), whole, loads
    )
    assert sorted(id(one) for buffer in buffers for one in buffer.starts) == sorted(map(id, parameters))
    for buffer in buffers:
        spans = sorted((start, start + one.numel()) for one, start in buffer.starts.items())
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(spans))
        assert spans[-1][1] <= buffer.numel
        assert len({(one.dtype, one.requires_grad, one in whole) for one in buffer.starts}) == 1
        for one, layout in buffer.layouts.items():
            held = [buffer.held(one, rank) for rank in range(ranks)]
            assert sum(held) == one.numel()
            assert held[layout.owner] == one.numel() if one in whole else len(set(buffer.sizes)) == 1
    assert max(loads) - min(loads) <= max((one.numel() for one in whole), default=0)


@pytest.mark.parametrize(("on_gpu", "groups"), [(True, [[0, 1, 3], [2, 4]]), (False, [[0], [1, 3], [2, 4]])])
def test_on_a_cpu_large_gradients_that_may_be_cut_travel_alone(on_gpu, groups):
    small = [parameter(numel) for numel in (2**19, 64, 2**19, 64, 8)]
    numbers = {one: at for at, one in enumerate(small)}
    buffers = lay_out_buckets(
        [parameter(2**28), *small[::-1]], scheme("oss", 2, on_gpu), (), {small[2], small[4]}
    )
    assert [sorted(map(numbers.get, buffer.starts)) for buffer in buffers[:-1]] == groups


@pytest.mark.parametrize(
    ("name", "options", "sharded"),
    [
        ("ddp", {}, [False, False, False]),
        ("oss", {}, [False, False, True]),
        ("sharded_ddp", {}, [False, True, True]),
        ("fsdp", {}, [True, True, True]),
        ("fsdp", {"sharding": "none"}, [False, False, False]),
        ("fsdp", {"sharding": "hybrid", "shard_size": 1}, [False, False, False]),
    ],
)
def test_the_presets_differ_in_three_fields(name, options, sharded):
    model = blocks()
    buffers = lay_out(model, [torch.optim.Adam(model.parameters())], scheme(name, 3, **options))
    layouts = {one: layout for buffer in buffers for one, layout in buffer.layouts.items()}
    assert layouts.keys() == set(model.parameters())
    for layout in layouts.values():
        assert ["shard" in one.axes for one in (layout.weight, layout.gradient, layout.state)] == sharded


@pytest.mark.parametrize(("name", "rests"), [("sharded_ddp", torch.bfloat16), ("fsdp", torch.float)])
def test_only_a_weight_that_trains_or_would_lose_bits_is_kept_in_fp32(name, rests):
    model = blocks()
    model[0][0].requires_grad_(False)
    model[0][1].bfloat16().requires_grad_(False)
    buffers = lay_out(model, [], scheme(name, 2, precision="bf16", master_weights=True))
    layouts = {one: layout for buffer in buffers for one, layout in buffer.layouts.items()}
    lossy, exact, trained = (layouts[layer.weight] for layer in (model[0][0], model[0][1], model[1][0]))
    assert lossy.state.dtype == trained.state.dtype == torch.float
    assert exact.state.dtype == exact.weight.dtype == trained.dtype == trained.wire_dtype == torch.bfloat16
    assert trained.weight.dtype == rests


def test_offload_is_a_device_and_an_owner_has_all_the_state():
    model = blocks()
    optimizer = torch.optim.Adafactor(model.parameters())
    for buffer in lay_out(model, [optimizer], scheme("fsdp", 3, cpu_offload=True)):
        for one, layout in buffer.layouts.items():
            assert layout.weight.device == layout.gradient.device == layout.state.device == "host"
            assert sorted(buffer.updated(one, rank) for rank in range(3)) == [0, 0, one.numel()]


@given(shape=st.lists(st.integers(1, 4), min_size=1, max_size=4), data=st.data())
def test_the_boxes_of_flat_shards_tile_a_tensor_of_any_memory_order(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    memory = torch.arange(1.0, torch.Size(shape).numel() + 1)
    tensor = memory.view(shape).permute(order)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(memory)), max_size=3)))
    rebuilt = torch.zeros(tensor.shape)
    for start, stop in itertools.pairwise([0, *cuts, len(memory)]):
        for box in flat_boxes(memory[start:stop], tensor.shape, tensor.stride(), start):
            box.within(rebuilt).add_(box.values)
    assert torch.equal(rebuilt, tensor)


def test_neighbouring_ranks_share_layers_and_distant_ones_a_pipeline():
    grid = Grid(world_size=8, rank=5, stages=2, tensor_size=2)
    assert [grid.group(axis) for axis in ("tensor", "data", "stage")] == [[4, 5], [5, 7], [1, 5]]
