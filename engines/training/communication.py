"""The values that a loop or a host passes between ranks, each under a label that all ranks must share."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.engines.collectives import Collectives
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.parallelism import Parallelism


def broadcast(value: Any, source: int, label: str, parallelism: Parallelism) -> Any:
    world = parallelism.world
    if not 0 <= source < world.size:
        raise ShardwiseError(f"broadcast's source must be a rank from 0 to {world.size - 1}, not {source!r}.")
    if world.size == 1:
        return value
    packed = _pack(value) if world.rank == source else None
    packed = world.lockstep.broadcast(f"{label} from rank {source}", packed, source)
    return (
        value if world.rank == source and isinstance(packed, bytes) else _unpack(packed, label, parallelism)
    )


def all_gather_object(value: Any, label: str, parallelism: Parallelism) -> list[Any]:
    if parallelism.world.size == 1:
        return [value]
    return [
        _unpack(one, label, parallelism) for one in parallelism.world.lockstep.gather(label, _pack(value))
    ]


def reduce_values(value: Any, merge: Callable[[Any, Any], Any], label: str, parallelism: Parallelism) -> Any:
    """All ranks' picklable values as one. `merge(of_lower_ranks, of_higher_ranks)` is associative."""
    return parallelism.world.lockstep.reduce(label, value, merge)


def mean(value: Tensor | float, label: str, parallelism: Parallelism) -> Tensor | float:
    """A tensor stays on the device, and nothing waits for its value."""
    lockstep = parallelism.world.lockstep
    if not isinstance(value, Tensor):
        # Ranks that split one model have the same value, and each data rank has equally many of them.
        return lockstep.sum(label, value)[0] / parallelism.world.size
    dtype = value.dtype if value.is_floating_point() or value.is_complex() else torch.get_default_dtype()
    wide = torch.promote_types(dtype, torch.float32)
    lockstep.barrier(f"{label} of {wide} {tuple(value.shape)}")
    total = value.detach().to(parallelism.device, wide, copy=True).contiguous()
    if parallelism.data_size > 1:
        parallelism.world.collectives(parallelism.replica_groups(with_other_batches=True)).sum_(total)
    return (total / parallelism.data_size).to(value.device, dtype)


def all_gather(rows: Tensor, is_filler: bool, parallelism: Parallelism) -> Tensor:
    if not isinstance(rows, Tensor) or not rows.ndim:
        raise ShardwiseError(
            "all_gather joins tensors along their first dimension. Use mean for a loss, and "
            "all_gather_object for other values."
        )
    if parallelism.data_size == 1:
        return rows
    world, rows = parallelism.world, rows[: 0 if is_filler else None]
    label = f"all_gather of {rows.dtype} rows of shape {tuple(rows.shape[1:])}"
    told = world.lockstep.numbers(label, parallelism.data_rank, len(rows), rows.requires_grad)
    lengths = [int(length) for _, length in sorted({row[0]: row[1] for row in told}.items())]
    if any(row[2] for row in told) and not rows.requires_grad:  # its loss still has gradients for the others
        rows = rows.detach().requires_grad_()
    # A lane of its own, because in backward its collectives fall between those of the buckets.
    replicas = world.collectives(parallelism.replica_groups(with_other_batches=True), lane="all_gather")
    return _AllGather.apply(
        rows.to(parallelism.device), lengths, replicas, parallelism.before_own_collective
    ).to(rows.device)


class _AllGather(torch.autograd.Function):
    """A rank's rows reach every rank's loss, so their gradient is the sum over the ranks."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, lengths: Sequence[int], replicas: Collectives, meet: Callable[[], None]
    ) -> Tensor:
        start = sum(lengths[: replicas.rank])
        ctx.own, ctx.replicas, ctx.meet = slice(start, start + len(rows)), replicas, meet
        joined = rows.new_empty(sum(lengths), *rows.shape[1:])
        joined[ctx.own] = rows
        if joined.numel():
            row_bytes = joined[0].nbytes
            flat = joined.view(-1).view(torch.uint8)
            replicas.start_all_gather(flat, [length * row_bytes for length in lengths])()
        return joined

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        total = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True).contiguous()
        ctx.meet()
        ctx.replicas.sum_(total)
        return total[ctx.own].to(gradient.dtype), None, None, None


def _pack(value: Any) -> bytes | str:
    """The reason in place of a value that does not pickle, so that all ranks raise."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
    except Exception as error:  # an object's own __reduce__ may raise anything
        return f"a {type(value).__name__} that cannot be pickled ({error})"
    return stream.getvalue()


def _unpack(packed: Any, label: str, parallelism: Parallelism) -> Any:
    if isinstance(packed, str):
        raise ShardwiseError(f"{label} was given {packed}. Pass tensors or plain values.")

    class Places(dict[str, str]):
        """Another rank's GPU is not ours to use. torch takes no function for this beside a tensor subclass."""

        def get(self, location: Any, _: Any = None) -> Any:
            return location if str(location) == "cpu" else str(parallelism.device)

    return torch.load(io.BytesIO(packed), map_location=Places(), weights_only=False)
