"""Data, losses and layers that reduce over the batch in other ways than by a plain mean."""

import numpy
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.engines.conformance.harness import Block

CLASSES = torch.tensor([0.5, 2.0, 1.0, 3.0, 0.1])


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 7, generator=generator), torch.randn(count, 5, generator=generator)


def own_batches(run, steps=3, sizes=(5, 2, 3)):
    """Tensors that no loader gave, of another length on each rank."""
    for step in range(steps):
        parts = [samples(sizes[rank], 10 * step + rank) for rank in run.ranks]
        yield tuple(map(torch.cat, zip(*parts, strict=True)))


def loaded_batches(run, size=3):
    """Two full batches, then one of two samples, which leaves some ranks a filler and others one row."""
    data = TensorDataset(*samples(2 * size * run.size + 2))
    if run.is_reference:
        return DataLoader(data, size * run.size)
    return run.engine.prepare_loader(DataLoader(data, size))


def network(*middle):
    return nn.Sequential(nn.Linear(7, 13), Block(), *middle, Block(), nn.Linear(13, 5))


def state_of(run, model):
    return {key: value.double() for key, value in run.weights(model).items()}


def train(run, model, batches, loss, *, plain=False):
    model, optimizer = run.prepared(model)
    for x, y in batches:
        (torch.Tensor.backward if plain else run.engine.backward)(loss(model(x), y))
        run.step(optimizer)
    return state_of(run, model)


def padded(y):
    """Classes, of which about half are ignored, so that some ranks have none."""
    return y.argmax(1).where(y[:, 0] > 0, -100)


def masked(out, y):
    mask = y > 0.5
    return ((out - y).square() * mask).sum() / mask.sum().clamp(min=1)


def counted_in_python(out, y):
    mask = y > 0.5
    return ((out - y).square() * mask).sum() / max(mask.sum().item(), 1)


def counted_first(out, y):
    count = (y > 0.5).sum()
    return ((out - y).square() * (y > 0.5)).sum() / (count + 1e-8)


def only_if_any(out, y):
    loss = F.mse_loss(out, y)
    if (mask := y[:, 0] > 0.3).any():
        loss = loss + out[mask].square().mean()
    return loss


def in_place(out, y):
    loss = torch.zeros(())
    loss += F.l1_loss(out, y, reduction="sum")
    loss /= y.numel()
    return loss


def dice(out, y):
    p, t = out.sigmoid(), (y > 0).float()
    return 1 - (2 * (p * t).sum() + 1) / (p.sum() + t.sum() + 1)


def advantages(out, y):
    advantage = y[:, 0] - out[:, 0].detach()
    advantage = (advantage - advantage.mean()) / (advantage.std() + 0.1)
    return -(out.log_softmax(1)[:, 1] * advantage).mean() + F.mse_loss(out[:, 0], y[:, 0])


def decorrelated(out, y):
    centred = out - out.mean(0)
    return F.mse_loss(out, y) + 0.1 * (centred.T @ centred / len(out)).square().sum()


#: Those that microbatches can add up.
LINEAR = {
    "mean": F.mse_loss,
    "sum": lambda out, y: 0.05 * F.mse_loss(out, y, reduction="sum"),
    "sum over rows": lambda out, y: (out - y).square().sum() / y.shape[0],
    "rows over their number": lambda out, y: ((out - y).square() / len(y)).sum(),
    "times the inverse": lambda out, y: (out - y).square().sum() * (1 / len(y)),
    "half of a sum over rows": lambda out, y: 0.5 * (out - y).square().sum() / len(y),
    "a multiple of the rows": lambda out, y: (out - y).square().sum() / (7 * len(y)),
    "a NumPy count": lambda out, y: (out - y).square().sum() / numpy.prod(y.shape),
    "a tensor of the count": lambda out, y: (out - y).square().sum() / torch.tensor(len(y)),
    "by dimension": lambda out, y: (out - y).square().mean(0).sum(),
    "transposed": lambda out, y: (out - y).T.square().sum(1).mean() * 0.05,
    "batchmean": lambda out, y: F.kl_div(out.log_softmax(1), y.softmax(1), reduction="batchmean"),
    "ignore_index": lambda out, y: F.cross_entropy(out, padded(y)),
    "class weights": lambda out, y: F.cross_entropy(out, y.argmax(1), CLASSES, label_smoothing=0.1),
    "a loss module": lambda out, y: nn.NLLLoss(CLASSES)(out.log_softmax(1), padded(y)),
    "soft targets": lambda out, y: F.cross_entropy(out, y.softmax(1)),
    "mask": masked,
    "mask counted in python": counted_in_python,
    "mask counted first": counted_first,
    "mask as weights": lambda out, y: ((out - y).square() * y.abs() / y.abs().sum()).sum(),
    "selection": lambda out, y: (out - y)[y > 0.5].square().mean(),
    "in place": in_place,
    "sample by sample": lambda out, y: sum(F.mse_loss(a, b) for a, b in zip(out, y, strict=True)) / len(y),
    "ctc": lambda out, y: F.ctc_loss(
        out.log_softmax(1).expand(3, -1, -1), y[:, 1:].argmax(1, True) + 1, [3] * len(y), [1] * len(y)
    ),
}
OTHERS = {
    "two counts": lambda out, y: F.cross_entropy(out, padded(y)).nan_to_num() + F.mse_loss(out, y),
    "only if any": only_if_any,
    "root": lambda out, y: F.mse_loss(out, y).sqrt(),
    "dice": dice,
    "balancing": lambda out, y: (F.one_hot(y.argmax(1), 5).float().mean(0) * out.softmax(1).mean(0)).sum(),
    "advantages": advantages,
    "variance": lambda out, y: F.mse_loss(out, y) + (1 - out.var(0, unbiased=False)).square().mean(),
    "extremes": lambda out, y: (out - y).abs().max() + out.amin(0).sum() + out.min(0).values.mean(),
    "norm": lambda out, y: (out - y).norm() + 0.1 * out.logsumexp(0).sum(),
    "scaled by the largest": lambda out, y: F.mse_loss(out / out.abs().max(), y),
    "a statistic read as a number": lambda out, y: F.mse_loss(out, y - y.mean().item() + 0 * out),
    "covariance": decorrelated,
    "products of features": lambda out, y: 0.01 * torch.einsum("bi,bj->ij", out, y).square().mean(),
}


class Centred(nn.Module):
    def forward(self, x):
        return (x - x.mean(0)) / (x.var(0, unbiased=False) + 1).sqrt()


class CentredInPlace(nn.Linear):
    def __init__(self):
        super().__init__(13, 13)

    def forward(self, x):
        x = x.tanh() * 2
        x -= x.mean(0, keepdim=True)
        return super().forward(x)


class Running(nn.Module):
    """As observations are normalised in reinforcement learning."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(13))
        self.register_buffer("count", torch.tensor(1.0))
        self.register_buffer("seen", torch.tensor(0))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        with torch.no_grad():
            rows = x.shape[0]
            total = self.count + rows
            self.mean = self.mean + (x.mean(0) - self.mean) * rows / total
            self.count = total
            self.seen += len(x)
            self.calls += 1
        return x - self.mean


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(4, 13))
        self.register_buffer("usage", torch.ones(4))
        self.register_buffer("hits", torch.zeros(4))

    def forward(self, x):
        chosen = torch.cdist(x.detach(), self.codes).argmin(1)
        nearest, hot = self.codes[chosen], F.one_hot(chosen, 4).float()
        self.usage.mul_(0.9).add_(torch.bincount(chosen, minlength=4), alpha=0.1)
        self.hits.index_add_(0, chosen, torch.ones_like(x[:, 0]))
        self.codes.data.copy_(0.9 * self.codes + 0.1 * (hot.T @ x.detach()) / self.usage[:, None])
        return x + 0.5 * (nearest - x).detach()


class Range(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("low", torch.zeros(()))
        self.register_buffer("high", torch.zeros(()))

    def forward(self, x):
        low, high = torch.aminmax(x.detach())
        self.low.copy_(torch.min(self.low, low))
        self.high.lerp_(high, 0.5)
        return x / (self.high - self.low)


class OwnBatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


class Context(nn.Linear):
    def __init__(self):
        super().__init__(13, 13)

    def forward(self, x):
        return x + super().forward(x.mean(0))


class Regrouped(nn.Module):
    """Takes no statistic, though its other sizes may equal the batch's."""

    def forward(self, x):
        slots = x.repeat_interleave(3, 0).tanh().view(-1, 3, 13).sum(1)
        steps = torch.stack([x, x.sin(), x.cos()]).flatten(0, 1).square().view(3, -1, 13).mean(0)
        return slots + steps + torch.cat([x, -x.cos()]).relu().view(2, -1, 13).sum(0)


class Instances(nn.InstanceNorm1d):
    def __init__(self):
        super().__init__(1, track_running_stats=True)

    def forward(self, x):
        return super().forward(x[:, None])[:, 0]


LAYERS = {
    "InstanceNorm": Instances,
    "regrouped": Regrouped,
    "BatchNorm": lambda: nn.BatchNorm1d(13, eps=0.1),
    "a cumulative BatchNorm": lambda: nn.BatchNorm1d(13, eps=0.1, momentum=None, affine=False),
    "a subclass of BatchNorm": lambda: OwnBatchNorm(13, eps=0.1),
    "centred": Centred,
    "centred in place": CentredInPlace,
    "running": Running,
    "codebook": Codebook,
    "range": Range,
    "context": Context,
}
