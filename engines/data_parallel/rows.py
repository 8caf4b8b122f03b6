"""One parameter of a unit: this rank's rows of it, its gradient, and the whole tensor that forward sees."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.collectives import Collectives
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.compat.hooks import gradient_hooks
from shardwise.engines.data_parallel.layout import Layout, padded_length
from shardwise.engines.data_parallel.sharded_buckets import ShardedSlot
from shardwise.engines.modules.quantized import is_quantized
from shardwise.engines.sharding.gradient import ShardedGradient
from shardwise.engines.sharding.on_demand import mark_as_gathered_copy
from shardwise.engines.sharding.shards import Box, Shard, is_dtensor, local
from shardwise.engines.tensor_parallel.split_activation import SplitActivation


class RowShard(ShardedSlot):
    """Rows are padded until the ranks divide them. Under tensor parallelism, "whole" is this rank's slice.

    `parameter` is what the modules show outside the unit's forward.
    """

    #: What they show inside it, and what autograd knows. It has memory only while the unit is gathered.
    whole: nn.Parameter

    def __init__(
        self, name: str, original: Tensor, layout: Layout, ranks: Collectives, *, primary: bool
    ) -> None:
        """Takes this rank's rows of `original`, which is contiguous."""
        super().__init__(original, layout)
        self.name, self.ranks, self._primary = name, ranks, primary
        self.original_dtype, self.trainable = original.dtype, original.requires_grad
        #: The elements that each rank holds, with padding.
        self.length = padded_length(self.shape, ranks.size)
        self.padding = self.length * ranks.size - self.shape.numel()
        rows = -(-self.shape[0] // ranks.size)
        first = min(ranks.rank * rows, self.shape[0])
        self.rows = slice(first, min(first + rows, self.shape[0]))
        self._own_shape = (self.rows.stop - first, *self.shape[1:])
        #: How tensor parallelism has split it, if it has.
        self.split: Any = None
        self._corner = (0,) * original.ndim
        if is_dtensor(original):
            inner: Any = original
            self.split = internals.layout(inner.device_mesh, inner.placements, inner, layout.compute_dtype)
            self._corner = compat.local_offsets(inner)
        #: The `grad` of `parameter`.
        self.gradient: Tensor | None = None
        #: Those of `register_post_accumulate_grad_hook`, which wait for the reduction.
        self.accumulation_hooks = internals.accumulation_hooks(original)
        self._runs_hooks = False
        #: PEFT knows quantized codes by their class, so `whole` has it.
        self._kind: Any = type(original) if is_quantized(original) else nn.Parameter
        if is_quantized(original):
            original.__class__ = nn.Parameter  # which is emptied once it is replaced
        is_offloaded = layout.weight.device == "host"
        home, pinned = "cpu" if is_offloaded else ranks.device, is_offloaded and ranks.device.type == "cuda"
        self.hold(torch.zeros(self.length, dtype=layout.weight.dtype, device=home, pin_memory=pinned))
        self.values.copy_(local(original).detach()[self.rows])

    def hold(self, padded: Tensor) -> None:
        """Make this flat tensor the shard."""
        # Through `data`: the check that ranks agree takes a new version of `values` for an edit by the user.
        self.padded, self.values = padded, self.unpadded(padded).data
        offsets = (self._corner[0] + self.rows.start, *self._corner[1:])
        boxes = functools.partial(_box_at, offsets)
        self.own = Shard(self.values, self._primary, boxes) if self.values.numel() else None

    def copy_of_shard(self, padded: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        with compat.outside_inference_mode():
            return torch.empty_like(padded, dtype=dtype, pin_memory=padded.is_pinned()).copy_(padded)

    def follow_thaw(self) -> None:
        """Make a master of a 16-bit shard, if it is no longer frozen."""
        if self.trainable or self.gradient is not None:
            self.hold(self.copy_of_shard(self.padded, self.layout.sum_dtype))
            internals.set_local(self.parameter, self.values)

    def unpadded(self, flat: Tensor, start: int = 0) -> Tensor:
        """This rank's rows, which lie in `flat` from `start` on."""
        return flat.as_strided(self._own_shape, self.strides, flat.storage_offset() + start)

    @override
    def own_slice(self, full: Tensor) -> Tensor:
        """The part of the full parameter, or of its gradient, that tensor parallelism leaves to this rank."""
        if full.shape == self.shape:
            return full
        return full[tuple(slice(at, at + size) for at, size in zip(self._corner, self.shape, strict=True))]

    def make_whole(self, memory: Tensor) -> None:
        self.memory = memory[: self.shape.numel()].view(self.shape)
        # Through `data`, so that autograd does not take a gather for a change of the weights.
        self.whole = nn.Parameter(self.as_seen(self.memory.data), self.trainable)
        mark_as_gathered_copy(self.whole)
        # A forward may mix a split one with plain tensors, as DoRA's does.
        self.whole.__class__ = self._kind if self.split is None else SplitActivation  # type: ignore[assignment]

    def as_seen(self, values: Tensor) -> Tensor:
        return values if self.split is None else internals.spread(values, self.split)

    def follow_hooks(self) -> None:
        """Once `parameter` has a hook, pass the gradient of `whole` through its hooks."""
        if not self._runs_hooks and gradient_hooks(self.parameter):
            self._runs_hooks = True
            with compat.trainable(self.whole):
                self.whole.register_hook(functools.partial(_run_hooks, weakref.ref(self)))

    def as_own(self, gradient: Tensor) -> Tensor:
        """A gradient of the full parameter, as one of `whole`."""
        return self.as_seen(self.own_slice(gradient.to_dense()).to(self.layout.compute_dtype).contiguous())

    def take_stray_gradient(self) -> None:
        """Move what autograd has put in the `grad` that `parameter` hides."""
        slot: Any = Tensor.grad
        with compat.without_subclass_overrides():
            gradient = slot.__get__(self.parameter)
            slot.__set__(self.parameter, None)
        if gradient is not None:
            gradient = self.as_own(gradient.to(self.memory.device))
            self.whole.grad = gradient if self.whole.grad is None else self.whole.grad + gradient

    def gather(self, padded: Tensor, dtype: torch.dtype) -> Tensor:
        """A new whole tensor, from each rank's `padded`. All of them must call."""
        rows = torch.empty(self.ranks.size, self.length, dtype=dtype, device=self.ranks.device)
        rows[self.ranks.rank].copy_(padded)
        self.ranks.start_all_gather(rows.view(-1), [self.length] * self.ranks.size)()
        whole = rows.view(-1)[: self.shape.numel()].view(self.shape)
        return whole.clone() if self.padding else whole.data

    def drop_gradient(self) -> None:
        if type(self.gradient) is ShardedGradient and not self.gradient.is_alias:
            self.attached, self.gradient = self.gradient, None
            self.attached = self.attached if self.recycle() else None
        self.gradient = None

    @property
    def has_deferred(self) -> bool:
        """Whether `no_sync` or the user has left it a gradient that is not reduced."""
        return self.gradient is not None and self.pieces().unreduced is not None

    def defer(self) -> None:
        """Move the gradient that backward left to `parameter`, where `zero_grad` finds it."""
        if (gradient := self._take_fresh()) is not None:
            pieces = self.pieces()
            if pieces.unreduced is None:
                pieces.unreduced = gradient.to(self.layout.sum_dtype)
            else:
                pieces.unreduced += gradient.to(pieces.unreduced.device)

    def take_unreduced(self) -> Tensor | None:
        fresh = self._take_fresh()
        if self.gradient is None or (deferred := (pieces := self.pieces()).unreduced) is None:
            return fresh
        deferred, pieces.unreduced = deferred.to(self.memory.device), None
        return deferred if fresh is None else deferred.add_(fresh)

    def _take_fresh(self) -> Tensor | None:
        gradient: Any = self.whole.grad
        if gradient is None:
            return None
        self.whole.grad = None
        if self.split is not None:
            gradient = gradient.redistribute(placements=self.split.placements).to_local()
        if gradient.requires_grad or gradient.is_sparse:
            gradient = gradient.detach().to_dense()
        return gradient


def _box_at(offsets: tuple[int, ...], values: Tensor) -> list[Box]:
    return [Box(offsets, values)]


def _run_hooks(reference: weakref.ref[RowShard], gradient: Any) -> Tensor | None:
    """Hooks get the shape and dtype of the parameter that they were registered on."""
    shard = reference()
    if shard is None or gradient is None or not (hooks := gradient_hooks(shard.parameter)):
        return None
    seen = (gradient if shard.split is None else gradient.full_tensor()).to(shard.parameter.dtype)
    for hook in list(hooks.values()):
        seen = seen if (result := hook(seen)) is None else result
    return seen.to(gradient.dtype) if gradient.is_sparse else shard.as_own(seen)
