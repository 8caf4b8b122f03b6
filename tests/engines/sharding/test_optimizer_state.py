"""Between steps, `optimizer.state[parameter]` is that parameter's whole state."""

import copy

import pytest
import torch

from tests.engines.conformance.harness import sgd

SHARDING = ["oss", "sharded_ddp", "fsdp"]


class Averaging(torch.optim.Optimizer):
    """Not known to be elementwise, so one rank has all of a parameter's state."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["count"] = state.get("count", 0) + 1
            state.setdefault("rows", torch.zeros_like(parameter[..., :1])).add_(parameter.grad[..., :1])
            parameter.sub_(parameter.grad + state["rows"] / state["count"], alpha=0.1)
            state.setdefault("momentum_buffer", parameter.clone()).lerp_(parameter, 0.3)


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01, eps=0.1)


@pytest.mark.parametrize("name", SHARDING)
@pytest.mark.parametrize("kind", [sgd, adam, Averaging])
def test_a_lookup_reads_the_whole_state(cluster, kind):
    def script(run):
        model, optimizer = run.prepared(optimizer=kind)
        assert not any(one in optimizer.state or optimizer.state.get(one) for one in model.parameters())
        run.train(model, optimizer, [0, 1])
        assert all(one in optimizer.state for one in model.parameters())
        return [copy.deepcopy(optimizer.state[one]) for one in model.parameters()]

    cluster.assert_parity(script)


@pytest.mark.parametrize("name", SHARDING)
@pytest.mark.parametrize("kind", [sgd, adam, Averaging])
def test_edits_reach_the_next_step_and_the_weights(cluster, kind):
    key = "exp_avg" if kind is adam else "momentum_buffer"

    def script(run):
        model, optimizer = run.prepared(optimizer=kind)
        run.train(model, optimizer, [0, 1])
        state, kept = optimizer.state, optimizer.state[model.stem.weight][key]
        state[model.head.weight][key][:, 3] = 0
        state[model.head.bias][key][1] = 0.5
        state[model.stem.bias][key] = torch.full_like(model.stem.bias, 0.1)
        entry = state.pop(model.blocks[0].up.weight)
        entry[key] = entry[key] * 2
        state[model.blocks[0].up.weight] = entry
        state[model.blocks[1].up.weight] = dict(state[model.blocks[1].up.weight])
        del state[model.blocks[2].up.weight]
        for name in {"step", "count"} & state[model.head.weight].keys():
            state[model.head.weight][name] += 3
        for parameter in state:  # those of which this rank has a part
            state[parameter][key].clamp_(-0.6, 0.6)
        run.train(model, optimizer, [2])
        for parameter in model.parameters():
            parameter.data.lerp_(state[parameter][key], 0.5)
        return run.train(model, optimizer, [3]), kept.clone()

    cluster.assert_parity(script)


@pytest.mark.parametrize("name", SHARDING)
def test_iterating_gives_what_this_rank_stores(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.train(model, optimizer, [0])
        stored = sum(entry["momentum_buffer"].numel() for entry in optimizer.state.values())
        total = sum(one.numel() for one in model.parameters())
        run.engine.release(model)
        return stored, total, isinstance(optimizer.state, dict)

    stored, totals, are_plain = zip(*cluster.run(script), strict=True)
    assert sum(stored) == totals[0] > max(stored)
    assert all(are_plain)


@pytest.mark.parametrize("name", SHARDING)
def test_different_values_on_each_rank_are_refused(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.train(model, optimizer, [0])
        optimizer.state[model.head.weight]["momentum_buffer"][0] = run.engine.rank

    assert all("different values to optimizer state" in text for text in cluster.errors(script))
