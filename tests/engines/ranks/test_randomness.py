import random

import numpy
import torch

from shardwise.engines.ranks import randomness


def draw():
    return torch.rand(1).item(), random.random(), numpy.random.rand()


def test_a_replay_repeats_all_three_generators_and_leaves_them_where_they_were():
    state = randomness.capture()
    first, second = draw(), draw()
    randomness.restore(state)
    assert draw() == first
    with randomness.replaying(state):
        assert draw() == first
    assert draw() == second


def test_the_generator_of_another_kind_of_device_is_left_out():
    state = randomness.capture(only_torch=True)
    first = torch.rand(1)
    randomness.restore(state | {"cuda": torch.zeros(16, dtype=torch.uint8)})
    assert torch.rand(1) == first
