"""Each contender is built on every rank and returns a function that takes one step and gives its loss."""

import contextlib
import functools
import importlib.util
import logging
import pathlib
import sys
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel

import shardwise
from benchmarks.workloads import ADAMW

CHUNKS = 4
#: In elements. DeepSpeed's defaults exceed the whole model.
DEEPSPEED_BUCKET = 2_000_000

# `make bench` installs the peers apart, because accelerate and Lightning import DeepSpeed wherever they find it.
sys.path.append(str(pathlib.Path(sys.prefix, "peers")))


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
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if workload.master_weights else None)
    for module in [*model[1:-1], model]:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    return _loop(workload, device, model, torch.optim.AdamW(model.parameters(), **ADAMW))


def deepspeed(stage, workload, device):
    """Its bf16 always means master weights."""
    logging.getLogger("DeepSpeed").disabled = True
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
        import deepspeed

    warnings.filterwarnings("ignore", ".*_tensor` is deprecated", FutureWarning)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles that, for inference
    sizes = ["reduce_bucket_size", "allgather_bucket_size"]
    sizes += ["stage3_prefetch_bucket_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "bf16": {"enabled": workload.master_weights},
        "zero_optimization": {"stage": stage, **dict.fromkeys([*sizes, "sub_group_size"], DEEPSPEED_BUCKET)},
    }
    model = workload.model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    with contextlib.redirect_stdout(None):
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    x, y = workload.batch(dist.get_rank(), device)

    def step():
        loss = workload.loss(engine(x), y)
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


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
    options |= {"master_weights": True} if workload.master_weights else {}
    options |= {"overlap_all_gather": True} if variant == "overlap" else {}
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

    def from_update_to_backward():
        """A step that ended with the update would leave its all-gather to run after the clock has stopped."""
        if any(parameter.grad is not None for parameter in model.parameters()):
            engine.step(optimizer)
            engine.zero_grad(optimizer)
        return engine.forward_backward(model, x, y, workload.loss)

    return from_update_to_backward if variant == "overlap" else step


PEERS = {
    "limit": limit,
    "torch DDP": torch_ddp,
    "torch ZeRO": torch_zero,
    "fairscale": fairscale,
    "FSDP2": fsdp2,
    "DeepSpeed stage 2": functools.partial(deepspeed, 2),
    "DeepSpeed stage 3": functools.partial(deepspeed, 3),
    "torch pipelining": torch_pipelining,
}


def is_installed(label):
    package = label.split()[0].lower()
    return package not in ("fairscale", "deepspeed") or importlib.util.find_spec(package) is not None


def build(label, workload, device):
    """A label is a peer's, or one of our engines: alone, or over the network as `engine/network`.

    `engine/overlap` adds `overlap_all_gather` to that, and `engine/no-overlap` reduces only after backward.
    """
    if label in PEERS:
        return PEERS[label](workload, device)
    name, _, variant = label.partition("/")
    return ours(name, variant, workload, device)
