"""A GPT over bytes, written as plain PyTorch: nothing here knows of an engine."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise.engines.errors import ConfigError

BYTE_VALUES = 256


class Embedding(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTE_VALUES, width)
        self.positions = nn.Embedding(context, width)

    def forward(self, tokens: Tensor) -> Tensor:  # (batch, length) -> (batch, length, width)
        return self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        # A bias on the keys has a gradient of pure rounding noise, which Adam would turn into full steps.
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.projection = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        # Each (batch, heads, length, width / heads)
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Head(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.logits = nn.Linear(width, BYTE_VALUES)

    def forward(self, x: Tensor) -> Tensor:  # (batch, length, width) -> (batch, length, 256)
        return self.logits(self.norm(x))


def gpt(blocks: int = 4, width: int = 128, heads: int = 4, context: int = 64) -> nn.Sequential:
    """The embedding, the blocks and the head in a row, which is what `pipeline` can split."""
    for name, value in {"blocks": blocks, "width": width, "heads": heads, "context": context}.items():
        if type(value) is not int or value < 1:
            raise ConfigError(f"'{name}' takes a whole number of at least 1, not {value!r}.")
    if width % heads:
        raise ConfigError(f"A width of {width} does not split into {heads} heads. Use a multiple of {heads}.")
    return nn.Sequential(
        Embedding(width, context), *(Block(width, heads) for _ in range(blocks)), Head(width)
    )


def next_byte_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy, in nats per byte."""
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


@torch.no_grad()
def sample(
    model: nn.Module, context: int = 64, prompt: str = "The ", length: int = 200, temperature: float = 0.7
) -> str:
    """`prompt` and `length` more bytes. Temperature 0 always takes the likeliest byte."""
    text = list(str(prompt or "\n").encode())
    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(0)
    for _ in range(length):
        logits = model(torch.tensor([text[-context:]], device=device))[0, -1].float().cpu()
        if temperature > 0:
            text.append(int(torch.multinomial((logits / temperature).softmax(0), 1, generator=generator)))
        else:
            text.append(int(logits.argmax()))
    return bytes(text).decode(errors="replace")
