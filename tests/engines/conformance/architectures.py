"""Small models for the state machine. Each is a stem, two blocks and a head, and maps 7 features to 5."""

import torch
from torch import nn

from tests.engines.expert_parallel.models import WIDTH, Mixture


class Block(nn.Module):
    """A residual block with a buffer. A subclass mixes the features before `linear` gets them."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("gain", torch.tensor(0.5))

    def mix(self, x):
        return x

    def forward(self, x):
        return x + self.gain * torch.tanh(self.linear(self.mix(x)))


class Attention(Block):
    """torch's layer uses the weights of `out_proj` without calling it."""

    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(8), nn.MultiheadAttention(4, 2, batch_first=True)

    def mix(self, x):
        tokens = self.norm(x).view(-1, 2, 4)
        return x + self.attention(tokens, tokens, tokens, need_weights=False)[0].flatten(1)


class Convolution(Block):
    """Its kernel has three dimensions and fewer rows than three ranks, and its scale has none."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(2, 2, 3, padding=1), nn.GroupNorm(1, 2)
        self.scale = nn.Parameter(torch.tensor(0.7))

    def mix(self, x):
        return self.scale * self.norm(self.convolution(x.view(-1, 2, 4))).flatten(1)


class Recurrence(Block):
    """torch's layer keeps a list of its weights, and `linear` runs twice."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 4, batch_first=True)

    def mix(self, x):
        return self.gru(self.linear(x).view(-1, 2, 4))[0].flatten(1)


class Normalised(Block):
    """It takes statistics over the batch, through torch's layer and by hand."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8, eps=0.5)

    def mix(self, x):
        return self.norm(x) + 0.5 * x.mean(0)


class Mixed(Block):
    """Each row goes to two of three fused experts."""

    def __init__(self):
        super().__init__()
        self.mixture = Mixture("fused", count=3)

    def mix(self, x):
        return torch.cat([self.mixture(x[:, :WIDTH])[0], x[:, WIDTH:]], 1)


class Frames(nn.Linear):
    """Takes the features for a sequence, which `context_parallel` may have cut."""

    def __init__(self):
        super().__init__(1, 8)
        self.positions = nn.Parameter(torch.linspace(-1, 1, 56).sin().view(7, 8))

    def forward(self, x):
        frames = (super().forward(x[..., None]) + self.positions)[:, None]
        return nn.functional.scaled_dot_product_attention(frames, frames, frames, is_causal=True)[:, 0].mean(
            1
        )


class Tokens(nn.Embedding):
    def __init__(self):
        super().__init__(5, 8)

    def reset_parameters(self):
        nn.init.normal_(self.weight, std=0.4)

    def forward(self, x):
        return super().forward((x + 2.5).long().clamp(0, 4)).mean(1)


class Routed(nn.Linear):
    """About half of a rank's batches have no row for `rare`, and none has one for `never`."""

    def __init__(self):
        super().__init__(7, 8)
        self.rare, self.never = nn.Linear(7, 8), nn.Linear(7, 8)

    def forward(self, x):
        output, chosen = super().forward(x), x[:, :1] > 1
        return output + chosen * self.rare(x) if chosen.any() else output


def stack(block=Block, stem=lambda: nn.Linear(7, 8)):
    return nn.Sequential(stem(), block(), block(), nn.Linear(8, 5))


def tied_blocks():
    model = stack()
    model[2].linear.weight = model[1].linear.weight
    return model


def language():
    model = stack(Attention, Tokens)
    model[3].weight = model[0].weight
    return model


ARCHITECTURES = {
    "mlp": stack,
    "tied": tied_blocks,
    "language": language,
    "convolutional": lambda: stack(Convolution),
    "recurrent": lambda: stack(Recurrence),
    "normalised": lambda: stack(Normalised),
    "routed": lambda: stack(stem=Routed),
    "mixture": lambda: stack(Mixed),
    "sequence": lambda: stack(stem=Frames),
}


def editable(architecture):
    """The names of its parameters, but for the head's bias, so that something always trains."""
    with torch.device("meta"):
        parameters = ARCHITECTURES[architecture]().named_parameters(remove_duplicate=False)
    return [name for name, parameter in parameters if name != "3.bias" and parameter.ndim]
