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
from shardwise.engines.training.probe import needs_all_tensors
from tests.engines.conformance.harness import Cluster, Net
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
    "cannot be copied": locked,
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", [*ACROSS, *APART])
def test_the_answer(name, device):
    optimizer = (ACROSS | APART)[name](Net().to(device).parameters())
    assert needs_all_tensors(optimizer) is (name in ACROSS)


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
