"""`prepare` and `release` do work in proportion to the model."""

import cProfile
import pstats

import torch
from torch import nn

import shardwise


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        self.register_buffer("gain", torch.ones(2))

    def forward(self, x):
        return x + self.gain * self.layers(x)


def calls_for(blocks):
    """Of Python's and torch's functions, in `prepare` and in `release`."""
    model = nn.Sequential(*(Block() for _ in range(blocks)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with shardwise.create_engine("pipeline") as engine:
        profiles = cProfile.Profile(), cProfile.Profile()
        profiles[0].runcall(engine.prepare, model, optimizer)
        profiles[1].runcall(engine.release, model)
    return [pstats.Stats(profile).total_calls for profile in profiles]


def test_ten_times_the_model_takes_ten_times_the_calls(ranks):
    for _, small, large in ranks(2).run(lambda: [calls_for(blocks) for blocks in (2, 10, 100)]):
        assert max(many / few for many, few in zip(large, small, strict=True)) < 12
