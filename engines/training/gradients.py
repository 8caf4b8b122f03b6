"""The loss scale, overflow agreement and clipping, written once over the gradients that this rank owns."""

import collections
import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.compat.passes import observing_passes
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.gradient_hooks import leaves_of
from shardwise.engines.parallelism import Parallelism, stored_gradient
from shardwise.engines.precision import LossScaler
from shardwise.engines.sharding.gradient import ShardedGradient, held_by
from shardwise.engines.sharding.on_demand import expire_views
from shardwise.engines.training.other_leaves import OtherLeaves
from shardwise.engines.training.prepared import Prepared


class OwnedGradients:
    """All ranks call each method together, also one that owns nothing, after the reduction has finished."""

    def __init__(self, parallelism: Parallelism, scaler: LossScaler | None, prepared: Prepared) -> None:
        self._parallelism, self._scaler, self._prepared = parallelism, scaler, prepared
        #: The loss scale of the last backward.
        self.scale = 1.0
        self._is_scaled = self._are_unreduced = False
        self._following: weakref.WeakSet[OtherLeaves] = weakref.WeakSet()

    @contextlib.contextmanager
    def scaled(self, *, is_backward: bool) -> Iterator[None]:
        """Around a backward or a reduction, where small gradients would underflow. Users see only true ones."""
        if self._scaler is None or self._is_scaled or not (is_backward or self._are_unreduced):
            with self.observed():
                yield
            return
        parallelism, others = self._parallelism, self.follow_others()
        self.scale = self._scaler.scale if is_backward else self.scale
        self._multiply(self._prepared.parameters, self.scale)
        self._is_scaled = True
        try:
            with self.observed():
                yield
        finally:
            is_final = parallelism.masters.gradients.alone or (
                parallelism.sync and parallelism.reduces_in_backward
            )
            self._is_scaled, self._are_unreduced = False, is_backward and not is_final
            self._following.discard(others)
            others.rescale(1 / self.scale)
            self._multiply(self._prepared.parameters, 1 / self.scale)

    def follow_others(self) -> OtherLeaves:
        """Those that are reached inside `observed`, for as long as the result is kept."""
        self._following.add(others := OtherLeaves(self._prepared.parameters))
        return others

    def observed(self) -> contextlib.AbstractContextManager[None]:
        may_follow = self._following or self._parallelism.splits_forward  # whose chunks begin inside
        return observing_passes(self._before_pass) if may_follow else contextlib.nullcontext()

    @property
    def running_scale(self) -> float:
        """That on the gradients of the backward which is running."""
        return self.scale if self._is_scaled else 1.0

    def note_adopted(self) -> None:
        """Parameters have joined, whose gradients are each rank's own."""
        if self._scaler is not None and not self._is_scaled:
            self._are_unreduced = not self._parallelism.masters.gradients.alone

    def overflowed(self, parameters: Sequence[Tensor]) -> bool:
        """Whether fp16 has left inf or NaN on any rank. This waits for the device."""
        if self._scaler is None:
            return False
        owned = self._owned(parameters).values()
        largest = (torch.stack(compat.foreach_norm(alike, math.inf)) for alike in _alike(owned))
        here = not all(one.isfinite().all() for one in largest)
        return self._parallelism.world.lockstep.any("the overflow check", [here])[0]

    def clip_norm(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
        if not norm_type > 0 or not max_norm >= 0:
            raise ShardwiseError(
                f"clip_grad_norm needs max_norm >= 0 and norm_type > 0, not {max_norm!r} and {norm_type!r}."
            )
        with compat.without_subclass_overrides():
            is_wide = any(parameter.dtype in (torch.float64, torch.complex128) for parameter in parameters)
        with self._editing(parameters) as owned:
            norm = self._norm(owned, norm_type, torch.float64 if is_wide else torch.float32)
            factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # as torch.nn.utils.clip_grad_norm_ does
            for gradients in _alike(owned.values()):
                compat.foreach_mul_(gradients, factor.to(gradients[0].device))
        return norm

    def clip_value(self, parameters: Sequence[Tensor], limit: float) -> None:
        if not limit >= 0:
            raise ShardwiseError(f"clip_grad_value needs a limit >= 0, not {limit!r}.")
        if not self.overflowed(parameters):  # clamping would hide the inf from `step`
            with self._editing(parameters) as owned:
                for gradient in owned.values():
                    gradient.clamp_(-limit, limit)

    def reduce(self, activity: str) -> None:
        with self.scaled(is_backward=False):
            self._parallelism.finish_reduction(activity)

    def exist(self) -> bool:
        """Reduced or not. Of an unreduced sharded one, no rank owns a part yet."""
        gradient = self._parallelism.gradient
        return any(
            type(one.grad) is ShardedGradient or gradient(one) is not None
            for one in self._prepared.parameters
        )

    def are_of(self, leaf: Tensor) -> bool:
        return leaf in self._prepared.parameters

    def copy(self) -> dict[Tensor, Tensor]:
        with self._editing(self._prepared.parameters) as owned:
            return {parameter: gradient.clone() for parameter, gradient in owned.items()}

    @torch.no_grad()
    def rescale(self, factor: float | Tensor, since: Mapping[Tensor, Tensor]) -> None:
        """Multiply what was added to the gradients since they were copied."""
        with self._editing(self._prepared.parameters) as owned:
            for gradients in _alike(owned.values()):
                compat.foreach_mul_(
                    gradients, factor.to(gradients[0].device) if isinstance(factor, Tensor) else factor
                )
            for parameter in owned.keys() & since.keys():
                owned[parameter].add_(since[parameter].mul_(1 - factor))

    def _before_pass(self, roots: Sequence[Any], inputs: Sequence[Any]) -> None:
        if self._following:
            leaves = [one for one in inputs or leaves_of(*roots) if getattr(one, "is_leaf", False)]
            for others in self._following:
                others.note(leaves)

    def _norm(self, owned: Mapping[Tensor, Tensor], norm_type: float, dtype: torch.dtype) -> Tensor:
        parallelism = self._parallelism
        counted = [one for p, one in owned.items() if (shard := parallelism.shard(p)) and shard.primary]
        norms = [torch.zeros(1, dtype=dtype, device=parallelism.device)]
        for gradients in _alike(counted):
            narrow = gradients[0].dtype in (torch.float16, torch.bfloat16)
            each = compat.foreach_norm(gradients, norm_type, dtype=torch.float32 if narrow else None)
            norms.append(torch.stack(each).to(parallelism.device, dtype))
        # Each rank fills its own entry, so one sum serves every norm type and keeps a NaN.
        world = parallelism.world
        by_rank = torch.zeros(world.size, dtype=dtype, device=parallelism.device)
        by_rank[world.rank] = torch.linalg.vector_norm(torch.cat(norms), norm_type)
        world.collectives().sum_(by_rank)
        return torch.linalg.vector_norm(by_rank, norm_type)

    def _owned(self, parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        """This rank's parts of the reduced gradients. Those of masters are in fp32, where no factor rounds them."""
        owned = {}
        self._parallelism.masters.gradients.widen(parameters := list(parameters))
        for parameter in parameters:
            gradient = self._parallelism.gradient(parameter)
            if gradient is not None and gradient.is_sparse:  # only where nothing was reduced
                parameter.grad = gradient.coalesce()
                gradient = parameter.grad.values()
            elif gradient is not None:
                gradient = stored_gradient(self._parallelism, parameter)
            if gradient is not None and gradient.numel():
                owned[parameter] = gradient
        return owned

    @contextlib.contextmanager
    def _editing(self, parameters: Iterable[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
        owned, exact = self._owned(parameters), self._parallelism.masters.gradients
        yield owned
        copies = [p for p in owned if p in exact and not p.grad.is_sparse] if exact else []  # type: ignore[union-attr]
        if copies:
            compat.foreach_copy_([held_by(p)[0] for p in copies], [owned[p] for p in copies])

    def _multiply(self, parameters: Iterable[Tensor], factor: float) -> None:
        """Their gradients, reduced or not."""
        masters = self._parallelism.masters
        held: dict[int, Tensor] = {}
        with compat.without_subclass_overrides():
            trained = [(p, p.grad) for p in parameters if not p.is_meta and p.grad is not None]
        for parameter, gradient in trained:
            if type(gradient) is ShardedGradient:
                if parameter in masters.narrowed:
                    gradient.pieces.widen()
            elif gradient.requires_grad or gradient.is_sparse:
                with torch.enable_grad():
                    parameter.grad = gradient * factor
                continue
            elif parameter in masters.gradients:
                masters.gradients.rescale(parameter, factor, is_reduced=not self._are_unreduced)
                continue
            held |= {id(piece): piece for piece in held_by(parameter)}
        for gradients in _alike(held.values()):
            compat.foreach_mul_(gradients, factor)
        expire_views()


def _alike(gradients: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    """In lists that one foreach kernel can take."""
    groups = collections.defaultdict(list)
    for gradient in gradients:
        groups[gradient.device, gradient.dtype].append(gradient)
    return groups.values()
