"""Under fsdp, an optimizer that needs whole tensors keeps each one's state on an owner, apart from the shards."""

import functools

import pytest
import torch

from tests.engines.checkpoint.training import Model, Training, assert_equal, engine_named, plain
from tests.engines.conformance.harness import assert_close


class Preconditioned(torch.optim.Optimizer):
    """As Shampoo: a square matrix for each parameter, beside a momentum and a plain number."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            with torch.enable_grad():
                closure()
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                state, rows = self.state[parameter], parameter.grad.reshape(parameter.shape[:1].numel(), -1)
                state["count"] = state.get("count", 0) + 1
                state["left"] = state.get("left", torch.eye(len(rows))) + rows @ rows.T
                update = torch.linalg.solve(state["left"], rows).reshape(parameter.shape)
                state["momentum"] = 0.9 * state.get("momentum", 0) + update
                parameter -= group["lr"] / state["count"] * state["momentum"]


def muon(parameters):
    return torch.optim.Muon([parameter for parameter in parameters if parameter.ndim == 2], lr=0.02)


def contiguous():
    return Model().to(memory_format=torch.contiguous_format)


def carry_on(name, path, optimizer, steps, **options):
    with engine_named(name, **options) as engine:
        training = Training(engine, int(path.exists()), optimizer, contiguous)
        objects = training.objects | {"temperature": training.temperature}  # which Muon does not hold
        engine.load(path, missing_ok=True, **objects)
        training.train(steps)
        engine.save(path, **objects)
        return training.state()


@pytest.mark.parametrize(
    "optimizer", [functools.partial(torch.optim.Adafactor, lr=0.02), Preconditioned], ids=["Adafactor", "own"]
)
def test_state_on_owners_resumes_under_any_engine_and_number_of_ranks(ranks, tmp_path, optimizer):
    for size, name in [(2, "fsdp"), (3, "fsdp"), (2, "sharded_ddp"), (1, "single"), (3, "fsdp")]:
        resumed = ranks(size).run(carry_on, name, tmp_path / "run", optimizer, 1)[0]
    assert_close(resumed, plain(5, optimizer=optimizer, model=contiguous).state(), 1e-5)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch's Muon")
@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16", "master_weights": True}], ids=["fp32", "masters"]
)
def test_muon_goes_on_bit_for_bit_after_a_detour_through_another_engine(ranks, tmp_path, options):
    for size, name, steps in [(2, "fsdp", 2), (3, "oss", 0), (2, "fsdp", 2)]:
        resumed = ranks(size).run(carry_on, name, tmp_path / "a", muon, steps, **options)[0]
    assert_equal(resumed, ranks(2).run(carry_on, "fsdp", tmp_path / "b", muon, 4, **options)[0])
