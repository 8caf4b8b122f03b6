"""The second forward of a recomputed module is the first one again."""

import copy

import torch
from torch import nn

from shardwise.engines.modules.activation_checkpoint import Recomputed, recompute_on
from shardwise.engines.ranks import randomness


def test_recomputation_replays_the_generator_of_a_device_that_no_input_shows(monkeypatch):
    asked, device = [], torch.device("cuda", 1)
    generator = torch.Generator()
    original = randomness._generator

    def with_a_device(name, wanted):
        asked.append(wanted)
        return (generator.get_state, generator.set_state) if name == "cuda" else original(name, wanted)

    monkeypatch.setattr(randomness, "_generator", with_a_device)
    weight = torch.ones(8, requires_grad=True)
    output = recompute_on(device, nn.Identity(), lambda: weight * torch.rand(8, generator=generator))
    output.sum().backward()
    assert torch.equal(weight.grad, output)
    assert set(asked) == {device}


def test_recomputation_uses_the_parameters_and_the_mode_of_the_first_forward():
    def gradients(model):
        torch.manual_seed(0)
        scaled = {name: 0.5 * parameter for name, parameter in model.named_parameters()}
        loss = torch.func.functional_call(model, scaled, torch.ones(3, 4)).square().sum()
        model.eval()
        loss.backward()
        assert not model[1].training
        return [parameter.grad for parameter in model.parameters()]

    plain = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Tanh(), nn.Linear(6, 2))
    recomputed = Recomputed(copy.deepcopy(plain)).module
    torch.testing.assert_close(gradients(recomputed), gradients(plain))
