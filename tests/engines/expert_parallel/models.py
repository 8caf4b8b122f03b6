"""Small mixtures of experts, written as people write them. No size divides by the ranks."""

import torch
from torch import nn

WIDTH = 6


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 7), nn.Linear(7, WIDTH)

    def forward(self, x):
        return self.down(torch.tanh(self.up(x)))


class FusedExperts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.num_experts = count
        self.up = nn.Parameter(torch.empty(count, 7, WIDTH))
        self.bias = nn.Parameter(torch.empty(count, 7))
        self.down = nn.Parameter(torch.empty(count, WIDTH, 7))
        self.reset_parameters()

    def reset_parameters(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.4)

    def forward(self, hidden_states, top_k_index, top_k_weights):
        output = torch.zeros_like(hidden_states)
        for number in range(self.num_experts):
            tokens, places = torch.where(top_k_index == number)
            if len(tokens):
                inner = torch.tanh(hidden_states[tokens] @ self.up[number].T + self.bias[number])
                result = inner @ self.down[number].T * top_k_weights[tokens, places, None]
                output.index_add_(0, tokens, result.to(output.dtype))
        return output


class Mixture(nn.Module):
    """`loop` says how the experts are stored and called. Only the first `reachable` ever get tokens."""

    def __init__(self, loop, count=5, reachable=None):
        super().__init__()
        self.loop, self.reachable = loop, reachable or count
        self.router = nn.Linear(WIDTH, count, bias=False)
        self.experts = (
            FusedExperts(count) if loop == "fused" else nn.ModuleList(Expert() for _ in range(count))
        )
        self.shared_expert = Expert()

    def forward(self, x):
        chances = self.router(x).float().softmax(-1)
        weights, index = chances[:, : self.reachable].topk(min(2, self.reachable))
        return x + self.shared_expert(x) + getattr(self, self.loop)(x, index, weights).to(x.dtype), chances

    def fused(self, x, index, weights):
        return self.experts(x, index, weights)

    def skipping(self, x, index, weights):
        output = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, places = torch.where(index == number)
            if len(tokens):
                output.index_add_(0, tokens, (expert(x[tokens]) * weights[tokens, places, None]).to(x.dtype))
        return output

    def by_place(self, x, index, weights):
        """Calls an expert once for each of a token's choices, also with no tokens."""
        output = torch.zeros_like(x)
        for place in range(index.shape[1]):
            for number, expert in enumerate(self.experts):
                chosen = index[:, place] == number
                output[chosen] += expert(x[chosen]) * weights[chosen, place, None]
        return output

    def by_token(self, x, index, weights):
        rows = zip(x, index.tolist(), weights, strict=True)
        return torch.stack(
            [sum(self.experts[e](row) * w[at] for at, e in enumerate(chosen)) for row, chosen, w in rows]
        )

    def dense(self, x, index, weights):
        every = torch.stack([expert(x) for expert in self.experts], 1)
        return (every.gather(1, index[..., None].expand(-1, -1, WIDTH)) * weights[..., None]).sum(1)


class Net(nn.Module):
    """Takes and gives the harness's batches, and on request a balancing loss."""

    def __init__(self, loop, **settings):
        super().__init__()
        self.stem = nn.Linear(7, WIDTH)
        self.layers = nn.ModuleList(Mixture(loop, **settings) for _ in range(2))
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, x, balance=False):
        x, loss = self.stem(x), 0
        for layer in self.layers:
            x, chances = layer(x)
            if balance:
                share = nn.functional.one_hot(chances.argmax(-1), chances.shape[1]).float().mean(0)
                loss = loss + (share * chances.mean(0)).sum()
        return (self.head(x), loss) if balance else self.head(x)
