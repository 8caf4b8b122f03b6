"""Plans from a number of parameters alone."""

import torch
from torch import nn

from shardwise.engines.planning.estimate import Estimate

LAYERS = 32
_TENSORS_IN_A_LAYER = 8


class _Layer(nn.ParameterList):
    def forward(self) -> None:
        """Only a module with a forward can be a unit."""


def stand_in(count: int) -> nn.Module:
    """Equal layers on the meta device, with `count` fp32 parameters in all."""
    share, extra = divmod(count, LAYERS * _TENSORS_IN_A_LAYER)
    sizes = [share + (index < extra) for index in range(LAYERS * _TENSORS_IN_A_LAYER)]
    tensors = [nn.Parameter(torch.empty(size, dtype=torch.float32, device="meta")) for size in sizes]
    return nn.Sequential(*(_Layer(tensors[layer::LAYERS]) for layer in range(LAYERS)))


def mixed_adam(count: int, ranks: int) -> dict[str, Estimate]:
    """The ZeRO paper's accounting: 16-bit weights and gradients, and fp32 master weights and moments."""
    share = -(-count // ranks)
    estimates = {}
    for stage, name in enumerate(["ddp", "oss", "sharded_ddp", "fsdp"]):
        optimizer = 12 * (share if stage >= 1 else count)
        gradients = 2 * (share if stage >= 2 else count)
        parameters = 2 * (share if stage >= 3 else count)
        collectives = 3 if stage == 3 else 2
        estimates[name] = Estimate(
            parameter_bytes=parameters,
            gradient_bytes=gradients,
            optimizer_bytes=optimizer,
            activation_bytes=0,
            buffer_bytes=0,
            peak_bytes=parameters + gradients + optimizer,
            sent_bytes=collectives * 2 * count * (ranks - 1) // ranks,
        )
    return estimates
