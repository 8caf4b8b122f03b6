"""Unscaling, overflow agreement and clipping, written once over the gradients that this rank owns."""

import collections
import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.precision import LossScaler
from shardwise.engines.training.prepared import Prepared
from shardwise.engines.training.scale_guard import ScaleGuard


class OwnedGradients:
    """All ranks call each method together, also one that owns nothing, after the reduction has finished."""

    def __init__(self, parallelism: Parallelism, scaler: LossScaler | None, prepared: Prepared) -> None:
        self._parallelism, self._scaler, self._prepared = parallelism, scaler, prepared
        #: The loss scale of the last backward, which every gradient carries unless it is in `_unscaled`.
        self.scale = 1.0
        self._unscaled: set[Tensor] = set()
        self._guard = None if scaler is None else ScaleGuard(self._scaled, self._carries_scale)
        self._generation = -1
        self._may_be_unreduced = False

    def engines_turn(self) -> AbstractContextManager[None]:
        """Around whatever the engine does to gradients, so that under fp16 the user's edits stand out."""
        if self._guard is None:
            return contextlib.nullcontext()
        if self._generation != self._prepared.generation:
            self._generation = self._prepared.generation
            self._guard.watch(self._prepared.parameters)
        return self._guard.engines_turn()

    def around_reduction(self) -> AbstractContextManager[None]:
        """`engines_turn` for code that reads one gradient after another, of which only the first can reduce any."""
        may_reduce, self._may_be_unreduced = self._may_be_unreduced, False
        return self.engines_turn() if may_reduce else contextlib.nullcontext()

    def release(self, parameters: Sequence[Tensor]) -> None:
        self._unscaled.difference_update(parameters)
        if self._guard is not None:
            self._guard.unwatch(parameters)

    def bring_to_scale(self) -> None:
        """Before a backward: give the gradients that it will add to the scale that it will use.

        With two optimizers, or a backward after a clip, some were unscaled or predate a change of scale.
        """
        self._may_be_unreduced = True
        if self._scaler is None or (self._scaler.scale == self.scale and not self._unscaled):
            return
        for parameter in self._prepared.parameters:
            carried = 1.0 if parameter in self._unscaled else self.scale
            if carried != self._scaler.scale and not parameter.is_meta and parameter.grad is not None:
                self._rescale(parameter, self._scaler.scale / carried)
        self.scale = self._scaler.scale
        self._unscaled.clear()

    def unscale(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Divide by the scale, once. Returns flags that are set if this rank saw inf or NaN."""
        if self._scaler is None:
            return []
        scaled = [parameter for parameter in parameters if parameter not in self._unscaled]
        others = [parameter for parameter in parameters if parameter in self._unscaled]
        self._unscaled.update(scaled)
        flags = []
        for subset, factor in ((scaled, 1 / self.scale), (others, 1.0)):
            with self._editing(subset) as owned:
                for gradients in _alike(map(_real, owned.values())):
                    flag, inverse = (gradients[0].new_full((), v, dtype=torch.float32) for v in (0.0, factor))
                    if gradients[0].dtype == torch.bfloat16:  # which the CUDA kernel does not take
                        compat.foreach_mul_(gradients, factor)
                        flag += ~torch.stack(compat.foreach_norm(gradients, math.inf)).isfinite().all()
                    else:
                        compat.unscale_and_flag_(gradients, flag, inverse)
                    flags.append(flag)
        return flags

    def overflowed(self, parameters: Sequence[Tensor]) -> bool:
        """Unscale, and agree on whether any rank saw inf or NaN. This waits for the device."""
        if self._guard is None:
            return False
        here = any(flag.item() for flag in self.unscale(parameters))
        finding = self._guard.take_finding()
        edit = None if finding is None else finding[1].format(self._prepared.describe(finding[0]))
        anywhere, edit = self._parallelism.reduce("the overflow check", (here, edit), _either)
        if edit is not None:
            raise ShardwiseError(
                f"Under fp16, gradients carry the loss scale until they are unscaled. {edit}"
            )
        return anywhere

    def clip_norm(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
        if not norm_type > 0 or not max_norm >= 0:
            raise ShardwiseError(
                f"clip_grad_norm needs max_norm >= 0 and norm_type > 0, not {max_norm!r} and {norm_type!r}."
            )
        self.unscale(parameters)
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

    @contextlib.contextmanager
    def _editing(self, parameters: Iterable[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
        """This rank's parts of the reduced gradients. Those of masters are in fp32, where no factor rounds them."""
        wide = self._parallelism.masters.gradients
        owned, narrow = {}, {}
        for parameter in parameters:
            gradient = self._parallelism.gradient(parameter)
            if gradient is not None and gradient.is_sparse:  # only where nothing was reduced
                parameter.grad = gradient.coalesce()
                gradient = parameter.grad.values()
            elif gradient is not None and parameter in wide:
                narrow[parameter], gradient = gradient, wide.reduced(parameter, gradient)
            if gradient is not None and gradient.numel():
                owned[parameter] = gradient
        yield owned
        for parameter in narrow.keys() & owned.keys():
            narrow[parameter].copy_(owned[parameter])

    def _rescale(self, parameter: Any, factor: float) -> None:
        if parameter in self._unscaled and parameter in self._parallelism.masters.gradients:
            with self._editing([parameter]) as owned:  # unscaled, its fp16 values may have underflowed
                for gradient in owned.values():
                    gradient.mul_(factor)
        else:
            parameter.grad.mul_(factor)

    def _carries_scale(self, parameter: Tensor) -> bool:
        return self.scale != 1 and parameter not in self._unscaled

    def _scaled(self) -> dict[Tensor, Tensor | None]:
        return {
            p: self._parallelism.gradient(p) for p in filter(self._carries_scale, self._prepared.parameters)
        }


def _either(first: tuple[bool, str | None], second: tuple[bool, str | None]) -> tuple[bool, str | None]:
    return first[0] or second[0], first[1] or second[1]


def _real(gradient: Tensor) -> Tensor:
    return torch.view_as_real(gradient) if gradient.is_complex() else gradient


def _alike(gradients: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    """In lists that one foreach kernel can take."""
    groups = collections.defaultdict(list)
    for gradient in gradients:
        groups[gradient.device, gradient.dtype].append(gradient)
    return groups.values()
