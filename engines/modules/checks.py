"""What `prepare` refuses before it changes anything."""

import itertools
from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.collectives.lockstep import Lockstep, digest
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.shards import is_dtensor


def refuse_unusable_model(model: nn.Module) -> None:
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise ShardwiseError(
            f"The model is wrapped in {type(model).__name__}, which would reduce its gradients a second time. "
            "Pass the plain model, `model.module`."
        )
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ShardwiseError(
                f"'{name}' is lazy and has no shape yet. Run one forward pass before prepare."
            )
        if is_dtensor(tensor):
            raise ShardwiseError(f"'{name}' is sharded already. Pass the plain model to one engine only.")


def refuse_overlapping_parameters(model: nn.Module, engine: str) -> None:
    """Two parameters on the same memory would silently part when each is given a shard."""
    spans = sorted(
        (str(p.device), p.data_ptr(), p.data_ptr() + p.nbytes, name)
        for name, p in model.named_parameters()
        if not p.is_meta and p.numel() and p.stride() == torch.empty_like(p, device="meta").stride()
    )
    for (device, _, stop, first), (next_device, start, _, second) in itertools.pairwise(spans):
        if device == next_device and start < stop:
            raise ShardwiseError(
                f"'{first}' and '{second}' are two parameters on the same memory, which '{engine}' cannot keep. "
                "Tie them by assigning the parameter itself (b.weight = a.weight), or use engine 'ddp'."
            )


def describe_model(model: nn.Module) -> list[str]:
    lines = []
    for kind, tensors in (("parameter", model.named_parameters()), ("buffer", model.named_buffers())):
        for name, tensor in tensors:
            line = f"{kind} '{compat.plain_key(name)}' {tuple(tensor.shape)} {tensor.dtype}"
            line += " frozen" * (kind == "parameter" and not tensor.requires_grad)
            line += " meta" * tensor.is_meta
            if not tensor.is_sparse and not tensor.is_contiguous():
                line += f" strides {tensor.stride()}"
            lines.append(line)
    return lines


def describe_optimizer(optimizer: Optimizer, names: dict[nn.Parameter, str]) -> list[str]:
    lines = [f"optimizer {type(optimizer).__name__}"]
    for index, group in enumerate(optimizer.param_groups):
        settings = {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
        lines += [f"{key}={value!r} in parameter group {index}" for key, value in settings.items()]
        lines += [f"'{names.get(p, tuple(p.shape))}' in parameter group {index}" for p in group["params"]]
    return lines


def require_same_on_all_ranks(lines: Sequence[str], lockstep: Lockstep) -> None:
    if lockstep.same("prepare", digest("\n".join(lines).encode())):
        return
    first, *others = lockstep.gather("prepare", lines)
    for rank, other in enumerate(others, start=1):
        for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing more"):
            if ours != theirs:
                raise ShardwiseError(
                    f"The ranks differ at prepare: rank 0 has {ours}, and rank {rank} has {theirs}. "
                    "Build the same engine, model and optimizer on every rank."
                )
