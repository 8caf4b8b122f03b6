"""Each contender is built on every rank and returns a function that takes one step and gives its loss."""

import contextlib
import functools
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel

import shardwise
from benchmarks.workloads import ADAMW

CHUNKS = 4


def _loop(workload, device, model, optimizer):
    x, y = workload.batch(dist.get_rank(), device)

    def step():
        with workload.autocast(device):
            loss = workload.loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def limit(workload, device):
    """No communication, and 1/N of the update. It trains another model, so its loss is not compared."""
    model = workload.model().to(device)
    parameters = sorted(model.parameters(), key=torch.numel)
    optimizer = torch.optim.AdamW(parameters[dist.get_rank() :: dist.get_world_size()], **ADAMW)
    optimizer.zero_grad = model.zero_grad
    return _loop(workload, device, model, optimizer)


def torch_ddp(workload, device):
    model = DistributedDataParallel(workload.model().to(device), gradient_as_bucket_view=True)
    return _loop(workload, device, model, torch.optim.AdamW(model.parameters(), **ADAMW))


def torch_zero(workload, device):
    model = DistributedDataParallel(workload.model().to(device), gradient_as_bucket_view=True)
    return _loop(
        workload, device, model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **ADAMW)
    )


def fairscale(workload, device):
    with warnings.catch_warnings(action="ignore"):
        from fairscale.nn import ShardedDataParallel
        from fairscale.optim import OSS

    model = workload.model().to(device)
    optimizer = OSS(list(model.parameters()), torch.optim.AdamW, **ADAMW)
    # With its default buffers it gives wrong weights on this torch.
    model = ShardedDataParallel(model, optimizer, reduce_buffer_size=0)
    optimizer.zero_grad = functools.partial(model.zero_grad, set_to_none=True)
    return _loop(workload, device, model, optimizer)


def fsdp2(workload, device):
    model, mesh = workload.model(), init_device_mesh(device.type, (dist.get_world_size(),))
    for module in [*model[1:-1], model]:
        fully_shard(module, mesh=mesh)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    return _loop(workload, device, model, torch.optim.AdamW(model.parameters(), **ADAMW))


def torch_pipelining(workload, device):
    """Split by hand into equal numbers of blocks."""
    rank, size = dist.get_rank(), dist.get_world_size()
    layers = workload.model()
    cuts = [0, *(1 + (len(layers) - 2) * stage // size for stage in range(1, size)), len(layers)]
    model = layers[cuts[rank] : cuts[rank + 1]].to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    schedule = Schedule1F1B(PipelineStage(model, rank, size, device), CHUNKS, workload.loss)
    x, y = workload.batch(0, device)

    def step():
        losses = []
        schedule.step(*[x] * (rank == 0), target=y, losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        # Only the last stage knows it, and losses are compared as means over the ranks.
        return size * torch.stack(losses).mean().detach() if losses else torch.zeros((), device=device)

    return step


def ours(name, variant, workload, device):
    options = {"chunks": CHUNKS} if name == "pipeline" else {}
    transport = "network" if variant else "auto"
    engine = shardwise.create_engine(name, transport=transport, precision=workload.precision, **options)
    model = workload.model()
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters(), **ADAMW))
    x, y = workload.batch(engine.data_rank, device)

    def step():
        with engine.no_sync() if variant == "no-overlap" else contextlib.nullcontext():
            loss = engine.forward_backward(model, x, y, workload.loss)
        engine.step(optimizer)
        engine.zero_grad(optimizer)
        return loss

    return step


PEERS = {
    "limit": limit,
    "torch DDP": torch_ddp,
    "torch ZeRO": torch_zero,
    "fairscale": fairscale,
    "FSDP2": fsdp2,
    "torch pipelining": torch_pipelining,
}


def build(label, workload, device):
    """A label is a peer's, or one of our engines: alone, as `engine/network`, or as `engine/no-overlap`."""
    if label in PEERS:
        return PEERS[label](workload, device)
    name, _, variant = label.partition("/")
    return ours(name, variant, workload, device)
