"""A whole state_dict is made of what the ranks supply, and never of uninitialised memory."""

import warnings

import pytest
import torch
from torch import nn

from shardwise import ShardwiseError
from tests.engines.checkpoint.training import assert_equal, engine_named, refusal


def stepped(engine):
    model = nn.Linear(8, 8, bias=False)
    model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    engine.forward_backward(model, torch.ones(1, 8), None, lambda out, _: out.sum())
    engine.step(optimizer)
    return model, optimizer


@pytest.mark.parametrize("lacking", [0, 1])
def test_state_of_which_a_rank_lacks_its_share_is_refused_on_all(ranks, lacking):
    def script():
        with engine_named("fsdp") as engine:
            model, optimizer = stepped(engine)
            if engine.rank == lacking:
                optimizer.state.clear()
            message = refusal(engine.full_optimizer_state_dict, optimizer, raises=ShardwiseError)
            return message, engine.full_state_dict(model)

    (message, weights), (other, _) = ranks(2).run(script)
    assert message == other
    assert "cannot make (0, 'momentum_buffer') whole" in message
    assert weights["weight"].shape == (8, 8)


def test_what_only_a_replica_holds_is_left_out(ranks):
    def script():
        with engine_named("ddp", on_drift="warn") as engine, warnings.catch_warnings(action="ignore"):
            model, optimizer = stepped(engine)
            if engine.rank == 1:
                optimizer.state[model.weight]["scratch"] = torch.ones(3)
            return engine.full_optimizer_state_dict(optimizer).get("state")

    assert_equal(ranks(2).run(script)[0], {0: {"momentum_buffer": torch.full((8, 8), 2.0)}})
