"""However tensors are cut, every element has exactly one place."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from shardwise.engines.buckets.layout import Item, lay_out
from shardwise.engines.ranks.grid import Grid
from shardwise.engines.sharding.shards import flat_boxes

ITEMS = st.lists(st.builds(Item, st.integers(1, 300), st.sampled_from([2, 4]), st.booleans(), st.booleans()))


@given(items=ITEMS, bucket_bytes=st.integers(1, 2000), ranks=st.integers(1, 5))
def test_buckets_hold_each_tensor_once_and_cut_only_those_that_allow_it(items, bucket_bytes, ranks):
    loads = [0] * ranks
    layouts = lay_out(items, bucket_bytes, loads)
    assert sorted(index for layout in layouts for index in layout.starts) == list(range(len(items)))
    for layout in layouts:
        spans = sorted(
            (start, start + items[index].numel, items[index]) for index, start in layout.starts.items()
        )
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(spans))
        assert spans[-1][1] <= sum(layout.sizes)
        assert len({(item.kind, item.element_size, item.splittable) for _, _, item in spans}) == 1
        if spans[0][2].splittable:
            assert layout.sizes == layout.sizes[:1] * ranks
        else:
            assert not any(
                start < cut < stop for cut in itertools.accumulate(layout.sizes) for start, stop, _ in spans
            )
    largest = max((item.numel * item.element_size for item in items if not item.splittable), default=0)
    assert max(loads) - min(loads) <= largest


def test_large_gradients_that_may_be_cut_can_travel_alone():
    items = [
        Item(2**19, 4, True),
        Item(64, 4, True),
        Item(2**19, 4, False),
        Item(64, 4, True),
        Item(8, 4, False),
    ]
    for avoid, groups in [(False, [[0, 1, 3], [2, 4]]), (True, [[0], [1, 3], [2, 4]])]:
        assert [sorted(one.starts) for one in lay_out(items, 2**25, [0, 0], avoid_packing=avoid)] == groups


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
