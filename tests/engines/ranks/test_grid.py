import pytest

from shardwise.engines.errors import ConfigError
from shardwise.engines.ranks.grid import Grid


def test_replicas_are_divided_by_context_and_by_experts_independently():
    grid = Grid(8, 5, context_size=2, expert_size=4)
    assert grid.groups("replica") == [list(range(8))]
    assert grid.groups("context") == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert grid.groups("data") == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert grid.groups("expert") == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert grid.groups("expert_copy") == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert [grid.index(axis) for axis in ("replica", "data", "context", "expert")] == [5, 2, 1, 1]


def test_neighbours_share_a_layer_and_stages_lie_furthest_apart():
    grid = Grid(8, 3, stages=2, tensor_size=2)
    assert [grid.group(axis) for axis in ("tensor", "data", "stage")] == [[2, 3], [1, 3], [3, 7]]
    assert grid.groups("replica") == grid.groups("data")


@pytest.mark.parametrize("axis", ["context", "expert"])
def test_a_size_that_does_not_divide_the_ranks_is_refused(axis):
    with pytest.raises(ConfigError, match=rf"{axis}_parallel.size=4\), and there are 6"):
        Grid(6, 0, **{f"{axis}_size": 4})
