"""The planner's two private torch names do what it needs."""

import torch
from torch import nn

from shardwise.engines.planning.fakes import Allocations, Fakes


def test_a_petabyte_is_reported_once_and_freed_with_its_last_view():
    log = []

    def allocated(tensor):
        log.append(tensor.nbytes)
        return lambda: log.append("freed")

    with Fakes().mode, Allocations(allocated):
        view = torch.ones(2**24, 2**24).mul_(2).t()
        assert log == [2**50]
        del view
        assert log == [2**50, "freed"]


def test_a_question_about_a_value_gets_the_given_answer():
    for answer in (False, True):
        with Fakes().mode, Allocations(lambda _: lambda: None, answer=answer) as allocations:
            assert bool(torch.randn(3).isnan().any()) is answer
        assert allocations.guessed


def test_a_copy_keeps_ties_and_frozen_parameters():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    copy = Fakes().copy(model, {model[1].bias: torch.bfloat16}, {})
    assert copy[0].weight is copy[1].weight is not model[0].weight
    assert (copy[0].bias.requires_grad, copy[1].bias.dtype) == (False, torch.bfloat16)
