"""An optimizer whose update of one tensor depends on the others is found out, and no other is suspected."""

import copy
import random
import threading

import numpy
import pytest
import torch
from torch import nn

import shardwise
from shardwise.engines.data.fingerprints import fingerprint
from shardwise.engines.ranks import randomness
from shardwise.engines.training.probe import needs_all_tensors, treats_elements_alike
from tests.engines.conformance.harness import Cluster, Net
from tests.engines.conformance.operations import Momentum
from tests.engines.conformance.test_habits import Lookahead
from tests.engines.training.optimizers import Extragradient, Lamb, Polyak


class Scaled(torch.optim.Optimizer):
    """Momentum, on gradients that are multiplied by `factor(parameter, all parameters)`."""

    def __init__(self, parameters, factor, lr=0.1):
        super().__init__(parameters, {"lr": lr})
        self.factor, self.steps = factor, 0
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["mean"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        self.steps += 1
        for parameter in group["params"]:
            mean = self.state[parameter]["mean"]
            mean.lerp_(parameter.grad * self.factor(parameter, group["params"]), 0.1)
            parameter.sub_(mean, alpha=group["lr"])


def clip(_, parameters):
    return (50 / torch.stack([one.grad.norm() for one in parameters]).norm()).clamp(max=1)


def by_depth(parameter, parameters):
    return 0.9 ** [one is parameter for one in parameters].index(True)


class Sharpness(torch.optim.Optimizer):
    """Climbs along the gradient by a fixed distance, and has another optimizer step with the gradient there."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.inner = torch.optim.SGD(self.param_groups, 0.1)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        norm = torch.stack([one.grad.norm() for one in parameters]).norm()
        climbs = [0.05 * one.grad / norm for one in parameters]
        torch._foreach_add_(parameters, climbs)
        torch.enable_grad()(closure)()
        torch._foreach_sub_(parameters, climbs)
        self.inner.step()


def locked(parameters):
    optimizer = Scaled(parameters, clip)
    optimizer.lock = threading.Lock()
    return optimizer


ACROSS = {
    "clip": lambda parameters: Scaled(parameters, clip),
    "warm-up": lambda parameters: Scaled(parameters, clip, lr=0),
    "depth": lambda parameters: Scaled(parameters, by_depth),
    "noisy clip": lambda parameters: Scaled(parameters, lambda *both: clip(*both) * torch.rand(())),
    "sharpness": Sharpness,
    "with a lock": locked,
    "wrapped": lambda parameters: Lookahead(Scaled(parameters, clip)),
}
APART = {
    "lamb": Lamb,
    "extragradient": Extragradient,
    "polyak": Polyak,
    "lookahead": lambda parameters: Lookahead(torch.optim.Adam(parameters)),
    "torch's noise": lambda parameters: Scaled(parameters, lambda one, _: torch.rand_like(one)),
    "other noise": lambda parameters: Scaled(parameters, lambda *_: random.random() + numpy.random.rand()),
    "one tensor": lambda parameters: Scaled([next(parameters)], clip),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", [*ACROSS, *APART])
def test_the_answer(name, device):
    optimizer = (ACROSS | APART)[name](Net().to(device).parameters())
    assert needs_all_tensors(optimizer) is (name in ACROSS)


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            for parameter in (one for one in group["params"] if one.grad is not None):
                state = self.state[parameter]
                if len(state) == 0:
                    state.update(mean=torch.zeros_like(parameter), step=torch.tensor(0))
                state["step"] += 1
                update = self.shaped(state["mean"] * 0.9 + 0.1 * parameter.grad, state["step"].item())
                parameter.data -= min(group["lr"], 1) * update
                torch._foreach_lerp_([state["mean"]], [parameter.grad], 0.01)
        return loss

    def shaped(self, update, step):
        return torch.tanh(update / 0.1)


def lion_with(shaped):
    return type("Variant", (Lion,), {"shaped": shaped})


def normalised(update):
    return update / update.norm()


MASK = torch.ones(4, dtype=torch.float64)
UNALIKE = {
    "norm": lion_with(lambda _, update, step: normalised(update)),
    "late norm": lion_with(lambda _, update, step: normalised(update) if step > 100 else update),
    "late product": lion_with(lambda _, update, step: update @ update if step > 100 else update),
    "shape": lion_with(lambda _, update, step: update * len(update)),
    "mask": lion_with(lambda _, update, step: update * MASK),
    "noise": lion_with(lambda _, update, step: update + torch.randn_like(update)),
    "lamb": Lamb,
    "adafactor": torch.optim.Adafactor,
}


@pytest.mark.parametrize("name", ["lion", *UNALIKE])
def test_only_pointwise_code_counts_as_elementwise(name):
    assert treats_elements_alike(UNALIKE.get(name, Lion)(Net().parameters())) is (name == "lion")


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_an_elementwise_one_has_its_state_cut_evenly(ranks, name):
    def script(run):
        model, optimizer = run.prepared(nn.Sequential(nn.Linear(7, 400), nn.Linear(400, 5)), Lion)
        for seed in range(3):
            optimizer.step(lambda seed=seed: optimizer.zero_grad() or run.backward(model, seed))
        held = sum(entry["mean"].numel() for entry in optimizer.state.values())
        assert abs(held / sum(one.numel() for one in model.parameters()) - len(run.ranks) / 3) < 0.06
        return run.weights(model)

    Cluster(ranks(3), name, {"bucket_mb": 1}).assert_parity(script)


def test_what_no_trial_could_foresee_is_refused_when_it_comes_and_can_be_declared(ranks):
    def script(run, **declared):
        kind = lion_with(lambda _, update, step: update - update[0] if step > 6 else update)
        return run.train(*run.prepared(optimizer=type("Late", (kind,), declared)), range(8))

    cluster = Cluster(ranks(2), "sharded_ddp", {})
    assert all("`elementwise = False`" in text for text in cluster.errors(script))
    cluster.assert_parity(lambda run: script(run, elementwise=False))


def test_the_engines_message_about_a_closure_is_not_taken_for_the_optimizers_work(ranks):
    def script(run):
        model, optimizer = run.prepared(optimizer=Momentum)
        for seed in range(2):
            optimizer.zero_grad()
            optimizer.step(lambda seed=seed: run.backward(model, seed))
        return run.weights(model)

    Cluster(ranks(3), "sharded_ddp", {"transport": "network"}).assert_parity(script)


def test_it_leaves_the_optimizer_its_hooks_and_the_random_state_alone():
    model, calls = nn.Linear(9, 9), []
    optimizer = ACROSS["noisy clip"](model.parameters())
    torch.optim.lr_scheduler.LinearLR(optimizer)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict())), fingerprint(randomness.capture())
    assert needs_all_tensors(optimizer)
    torch.testing.assert_close((model.state_dict(), optimizer.state_dict()), before[0], atol=0, rtol=0)
    assert (fingerprint(randomness.capture()), optimizer.steps, calls) == (before[1], 0, [])
    assert model.weight.grad is None


def test_one_that_completes_its_own_sums_is_taken_and_sends_nothing(ranks):
    def completed(*both):
        torch.distributed.all_reduce(factor := clip(*both))
        return factor

    def on_one_rank():
        return torch.distributed.get_rank() == 0 and needs_all_tensors(Scaled(Net().parameters(), completed))

    assert ranks(2).run(on_one_rank) == [False, False]


@pytest.mark.parametrize("name", ["oss", "sharded_ddp", "fsdp"])
def test_a_sharding_engine_refuses_it_and_auto_takes_ddp(ranks, name):
    def script(run):
        return run.train(*run.prepared(optimizer=ACROSS["clip"]))

    texts = Cluster(ranks(2), name, {}).errors(script, shardwise.ShardwiseError)
    assert all("Use engine 'ddp'" in text for text in texts)
    Cluster(ranks(2), "auto", {"memory": "1GB", "activation_memory": "1GB"}).assert_parity(script)
