"""One parameter of a unit: this rank's rows of it, its gradient, and the whole tensor that forward sees."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.collectives import Collectives
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.compat.hooks import gradient_hooks
from shardwise.engines.data_parallel.options import FullyShardedOptions
from shardwise.engines.precision import DTYPES
from shardwise.engines.sharding.gradient import GradientPieces, ShardedGradient
from shardwise.engines.sharding.on_demand import Gathered
from shardwise.engines.sharding.shards import Box, Shard, is_dtensor, local
from shardwise.engines.tensor_parallel.split_activation import SplitActivation


class Member:
    """Rows are padded until the ranks divide them. Under tensor parallelism, "whole" is this rank's slice."""

    #: What the modules show outside the unit's forward.
    parameter: Tensor
    #: What they show inside it, and what autograd knows. It has memory only while the unit is gathered.
    whole: nn.Parameter
    gather_gradient: Callable[[GradientPieces], Gathered]

    def __init__(
        self, name: str, original: Tensor, ranks: Collectives, options: FullyShardedOptions, *, primary: bool
    ) -> None:
        """Takes this rank's rows of `original`."""
        self.name, self.original_dtype, self._primary = name, original.dtype, primary
        shown = options.shown_dtype(original.dtype)
        #: That of forward.
        self.dtype = dtype = DTYPES[options.param_dtype] if options.param_dtype else shown
        is_master = options.master_weights and shown.itemsize == 2
        self._trained_dtype = torch.float32 if is_master else original.dtype
        self.shape, self.trainable = local(original).shape, original.requires_grad
        rows = -(-self.shape[0] // ranks.size)
        #: The elements that each rank holds, with padding.
        self.length = rows * math.prod(self.shape[1:])
        self.padding = self.length * ranks.size - self.shape.numel()
        first = min(ranks.rank * rows, self.shape[0])
        self.rows = slice(first, min(first + rows, self.shape[0]))
        self._own_shape = (self.rows.stop - first, *self.shape[1:])
        self._strides = torch.empty(self.shape, device="meta").stride()
        #: How tensor parallelism has split it, if it has.
        self.split: Any = None
        self._corner = (0,) * original.ndim
        if is_dtensor(original):
            inner: Any = original
            self.split = internals.layout(inner.device_mesh, inner.placements, inner, dtype)
            self._corner = compat.local_offsets(inner)
        #: The `grad` of `parameter`.
        self.gradient: Tensor | None = None
        #: Those of `register_post_accumulate_grad_hook`, which wait for the reduction.
        self.accumulation_hooks = internals.accumulation_hooks(original)
        self._runs_hooks = False
        # A frozen weight needs a master only to keep the bits that narrowing would drop.
        stored = original.dtype if original.dtype == shown and not self.trainable else self._trained_dtype
        home = torch.device("cpu") if options.cpu_offload else ranks.device
        pinned = options.cpu_offload and ranks.device.type == "cuda"
        self.hold(torch.zeros(self.length, dtype=stored, device=home, pin_memory=pinned))
        self.values.copy_(local(original).detach()[self.rows])

    def hold(self, padded: Tensor) -> None:
        """Make this flat tensor the shard."""
        # Through `data`: the check that ranks agree takes a new version of `values` for an edit by the user.
        self.padded, self.values = padded, self.unpadded(padded).data
        offsets = (self._corner[0] + self.rows.start, *self._corner[1:])
        boxes = functools.partial(_box_at, offsets)
        self.shard = Shard(self.values, self._primary, boxes) if self.values.numel() else None

    def copy_of_shard(self, padded: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        with compat.outside_inference_mode():
            return torch.empty_like(padded, dtype=dtype, pin_memory=padded.is_pinned()).copy_(padded)

    def follow_thaw(self) -> None:
        """Make a master of a 16-bit shard that is no longer frozen."""
        if self.trainable and self.padded.dtype != self._trained_dtype:
            self.hold(self.copy_of_shard(self.padded, self._trained_dtype))
            internals.set_local(self.parameter, self.values)

    def unpadded(self, flat: Tensor, start: int = 0) -> Tensor:
        """This rank's rows, which lie in `flat` from `start` on."""
        return flat.as_strided(self._own_shape, self._strides, flat.storage_offset() + start)

    def own_slice(self, full: Tensor) -> Tensor:
        """The part of the full parameter, or of its gradient, that tensor parallelism leaves to this rank."""
        if full.shape == self.shape:
            return full
        return full[tuple(slice(at, at + size) for at, size in zip(self._corner, self.shape, strict=True))]

    def make_whole(self, memory: Tensor) -> None:
        self.memory = memory[: self.shape.numel()].view(self.shape)
        # Through `data`, so that autograd does not take a gather for a change of the weights.
        self.whole = nn.Parameter(self.as_seen(self.memory.data), self.trainable)
        if self.split is not None:  # a forward may mix it with plain tensors, as DoRA's does
            self.whole.__class__ = SplitActivation  # type: ignore[assignment]

    def as_seen(self, values: Tensor) -> Tensor:
        return values if self.split is None else internals.spread(values, self.split)

    def run_gradient_hooks(self) -> None:
        """From now on, pass the gradient of `whole` through the hooks of `parameter`."""
        if not self._runs_hooks:
            self._runs_hooks = True
            self.whole.requires_grad_(True).register_hook(functools.partial(_run_hooks, weakref.ref(self)))
            self.whole.requires_grad_(self.trainable)

    def as_own(self, gradient: Tensor) -> Tensor:
        """A gradient of the full parameter, as one of `whole`."""
        return self.as_seen(self.own_slice(gradient.to_dense()).to(self.dtype).contiguous())

    def take_stray_gradient(self) -> None:
        """Move what autograd has put in the `grad` that `parameter` hides."""
        slot: Any = Tensor.grad
        with compat.without_subclass_overrides():
            gradient = slot.__get__(self.parameter)
            slot.__set__(self.parameter, None)
        if gradient is not None:
            gradient = self.as_own(gradient.to(self.memory.device))
            self.whole.grad = gradient if self.whole.grad is None else self.whole.grad + gradient

    def pieces(self) -> GradientPieces:
        """What the gradient consists of, after making a `ShardedGradient` of a missing or assigned one."""
        gradient = self.gradient
        if type(gradient) is not ShardedGradient:
            self.follow_thaw()
            assigned = None if gradient is None else self.own_slice(gradient.to_dense()).to(self.padded.dtype)
            with compat.without_subclass_overrides():
                gradient = ShardedGradient(
                    self.parameter, GradientPieces(self.gather_gradient, None, assigned)
                )
            self.gradient = gradient
        return gradient.pieces

    @property
    def has_deferred(self) -> bool:
        """Whether `no_sync` or the user has left it a gradient that is not reduced."""
        return self.gradient is not None and self.pieces().unreduced is not None

    def defer(self) -> None:
        """Move the gradient that backward left to `parameter`, where `zero_grad` finds it."""
        if (gradient := self._take_fresh()) is not None:
            pieces = self.pieces()
            if pieces.unreduced is None:
                pieces.unreduced = gradient.to(self.padded.dtype)
            else:
                pieces.unreduced += gradient.to(pieces.unreduced.device)

    def take_unreduced(self) -> Tensor | None:
        fresh = self._take_fresh()
        if not self.has_deferred:
            return fresh
        pieces = self.pieces()
        assert pieces.unreduced is not None
        deferred, pieces.unreduced = pieces.unreduced.to(self.memory.device), None
        return deferred if fresh is None else deferred.add_(fresh)

    def add_reduced(self, values: Tensor) -> None:
        pieces = self.pieces()
        if pieces.reduced is None:
            pieces.reduced = values
        else:
            pieces.reduced += values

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


def _run_hooks(reference: weakref.ref[Member], gradient: Any) -> Tensor | None:
    """Hooks get the shape and dtype of the parameter that they were registered on."""
    member = reference()
    if member is None or gradient is None or not (hooks := gradient_hooks(member.parameter)):
        return None
    seen = (gradient if member.split is None else gradient.full_tensor()).to(member.parameter.dtype)
    for hook in list(hooks.values()):
        seen = seen if (result := hook(seen)) is None else result
    return member.as_own(seen)
