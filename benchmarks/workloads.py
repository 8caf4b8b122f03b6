"""The models that are measured."""

import dataclasses

import torch
from torch import nn

from shardwise.demo import gpt, next_byte_loss


class Gated(nn.Module):
    """Twenty small tensors."""

    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(10)))

    def forward(self, x):
        return x + 0.1 * torch.tanh(self.layers(x))


def small_tensors():
    return nn.Sequential(nn.Embedding(256, 32), *(Gated(32) for _ in range(100)), nn.Linear(32, 256))


MODELS = {
    "gpt": lambda: gpt(blocks=12, width=512, heads=8),
    "gpt-10x": lambda: gpt(blocks=30, width=1024, heads=16),
    "small-tensors": small_tensors,
    "tiny": lambda: gpt(blocks=2, width=32, heads=2),
}


@dataclasses.dataclass(frozen=True)
class Workload:
    model_name: str = "gpt"
    #: Of one rank's batch, in rows of at most 64.
    tokens: int = 64
    precision: str = "fp32"
    #: The weights have that precision too, and the optimizer steps a copy in fp32.
    master_weights: bool = False

    loss = staticmethod(next_byte_loss)

    def model(self):
        torch.manual_seed(0)
        return MODELS[self.model_name]()

    def parameter_count(self):
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in MODELS[self.model_name]().parameters())

    def batch(self, rank, device):
        length = min(self.tokens, 64)
        text = torch.randint(
            256, (self.tokens // length, length + 1), generator=torch.Generator().manual_seed(rank)
        )
        return text[:, :-1].to(device), text[:, 1:].to(device)

    def autocast(self, device):
        return torch.autocast(device.type, torch.bfloat16, enabled=self.precision == "bf16")


ADAMW = {"lr": 1e-4, "fused": True}
