"""What it costs to make the ranks' batches one batch: python -m benchmarks.one_batch"""

import argparse
import contextlib
import functools
import itertools
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import shardwise
from benchmarks import measure
from benchmarks.run import table
from benchmarks.workloads import Workload

WARM_UP_STEPS = 5


class _SyncBatchNorm(torch.autograd.Function):
    """The collectives and sums of torch's `SyncBatchNorm`, whose kernels refuse a CPU."""

    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        own = torch.stack(torch.batch_norm_update_stats(x, None, None, 0.0))
        everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(everyone, own)
        means, variances = torch.stack(everyone).unbind(1)
        mean = means.mean(0)
        variance = (variances + (means - mean).square()).mean(0)
        ctx.save_for_backward(x, weight, mean, (variance + eps).rsqrt())
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx, gradient):
        x, *per_channel = ctx.saved_tensors
        weight, mean, inverse = (one.view(1, -1, 1, 1) for one in per_channel)
        centred = x - mean
        own = torch.stack([one.sum((0, 2, 3), keepdim=True) for one in (gradient, gradient * centred)])
        total = own / (x.numel() // x.shape[1] * dist.get_world_size())
        dist.all_reduce(total)
        centred.mul_(-total[1] * inverse.square()).add_(gradient).sub_(total[0]).mul_(inverse * weight)
        return centred, (own[1] * inverse).view(-1), own[0].view(-1), None


class SyncBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        return _SyncBatchNorm.apply(x, self.weight, self.bias, self.eps)


class Residual(nn.Module):
    def __init__(self, inputs, width, norm):
        super().__init__()
        stride = 1 if inputs == width else 2
        first, second = (
            nn.Conv2d(inputs, width, 3, stride, 1, bias=False),
            nn.Conv2d(width, width, 3, 1, 1, bias=False),
        )
        self.body = nn.Sequential(first, norm(width), nn.ReLU(), second, norm(width))
        self.skip = (
            nn.Sequential(nn.Conv2d(inputs, width, 1, 2, bias=False), norm(width))
            if stride > 1
            else nn.Identity()
        )

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


def resnet18(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [Residual(*pair, norm) for pair in itertools.pairwise(widths)]
    stem = [nn.Conv2d(3, 64, 3, 1, 1, bias=False), norm(64), nn.ReLU()]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def _stepping(model, x, y, loss_fn, options=None):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    engine = None if options is None else shardwise.create_engine("ddp", **options)
    model = DistributedDataParallel(model) if engine is None else engine.prepare(model, optimizer)[0]

    def step():
        loss = loss_fn(model(x), y)
        loss.backward() if engine is None else engine.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step.engine = engine
    return step


def _resnet_times(rounds):
    device = measure.start_rank()
    generator = torch.Generator().manual_seed(dist.get_rank())
    x, y = torch.randn(8, 3, 32, 32, generator=generator), torch.randint(10, (8,), generator=generator)
    build = functools.partial(_stepping, x=x.to(device), y=y.to(device), loss_fn=F.cross_entropy)
    synchronised = nn.SyncBatchNorm if device.type == "cuda" else SyncBatchNorm
    steps = {
        "torch DDP with SyncBatchNorm": build(resnet18(synchronised).to(device)),
        "torch DDP, each rank's own statistics": build(resnet18().to(device)),
        "ddp": build(resnet18(), options={}),
        "ddp/network": build(resnet18(), options={"transport": "network"}),
    }
    seconds = {label: [] for label in steps}
    for _ in range(WARM_UP_STEPS + rounds):
        for label, step in steps.items():
            dist.barrier()
            started = measure.now(device)
            step()
            seconds[label].append(measure.now(device) - started)
    return {label: times[WARM_UP_STEPS:] for label, times in seconds.items()}


def _overheads(rounds):
    """By loss, a step's seconds, and those of its forward's watching, its loss and the weighing of that.

    They are far below the noise between two steps, so the same calls are timed on a model that computes nothing.
    """
    device, workload = measure.start_rank(), Workload()
    x, y = workload.batch(dist.get_rank(), device)
    losses = {"plain mean": lambda out, y: out.square().mean(), "token mean": workload.loss}
    rows = []
    for name, loss_fn in losses.items():
        medians = []
        for model, options, count in (
            (workload.model(), {}, rounds),
            (_Idle(workload.model()), {}, 20 * rounds),
            (_Idle(workload.model()), {"batch_statistics": "per_rank"}, 20 * rounds),
        ):
            step, times = _stepping(model, x, y, loss_fn, options | {"transport": "network"}), []
            with contextlib.closing(step.engine):
                for _ in range(WARM_UP_STEPS + count):
                    started = time.perf_counter()
                    step()
                    times.append(measure.now(device) - started)
            medians.append(statistics.median(times[WARM_UP_STEPS:]))
        whole, watched, unwatched = medians
        rows.append(
            [name, round(1000 * whole), 1000 * (watched - unwatched), 100 * (watched - unwatched) / whole]
        )
    return rows


class _Idle(nn.Sequential):
    """Has the modules of `model`, whose attributes are compared in each step, and none of its work."""

    def __init__(self, model):
        for module in model.modules():
            module._parameters.clear()
        super().__init__(nn.Embedding(256, 256), model)

    def forward(self, x):
        return self[0](x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    table(["loss", "ms a step", "ms added", "%"], shardwise.launch(_overheads, 2, rounds))
    times = shardwise.launch(_resnet_times, 2, rounds)
    baseline = next(iter(times))
    rows = [
        [one, round(1000 * statistics.median(times[one])), measure.ratio(times, one, baseline)]
        for one in times
    ]
    table(["ResNet-18", "ms", "step time / the first"], rows)


if __name__ == "__main__":
    main()
