"""Unscaling, overflow agreement and clipping, written once over the gradients that this rank owns."""

import collections
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.precision import LossScaler


class OwnedGradients:
    """All ranks call each method together, also one that owns nothing, after the reduction has finished."""

    def __init__(self, parallelism: Parallelism, scaler: LossScaler | None) -> None:
        self._parallelism, self._scaler = parallelism, scaler
        #: The loss scale of the last backward, which every gradient carries unless it is in `_unscaled`.
        self.scale = 1.0
        self._unscaled: set[Tensor] = set()

    def bring_to_scale(self, parameters: Iterable[Tensor]) -> None:
        """Before a backward: give the gradients that it will add to the scale that it will use.

        With two optimizers, or a backward after a clip, some were unscaled or predate a change of scale.
        """
        if self._scaler is None or (self._scaler.scale == self.scale and not self._unscaled):
            return
        for parameter in parameters:
            carried = 1.0 if parameter in self._unscaled else self.scale
            if carried != self._scaler.scale and parameter.grad is not None:
                parameter.grad.mul_(self._scaler.scale / carried)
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
            for gradients in _alike(map(_real, self._owned(subset))):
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
        if self._scaler is None:
            return False
        here = any(flag.item() for flag in self.unscale(parameters))
        return self._parallelism.world.lockstep.any("the overflow check", [here])[0]

    def clip_norm(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
        if not norm_type > 0 or not max_norm >= 0:
            raise ShardwiseError(
                f"clip_grad_norm needs max_norm >= 0 and norm_type > 0, not {max_norm!r} and {norm_type!r}."
            )
        self.unscale(parameters)
        norm = self._norm(parameters, norm_type)
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # as torch.nn.utils.clip_grad_norm_ does
        for gradients in _alike(self._owned(parameters)):
            compat.foreach_mul_(gradients, factor.to(gradients[0].device))
        return norm

    def clip_value(self, parameters: Sequence[Tensor], limit: float) -> None:
        if not limit >= 0:
            raise ShardwiseError(f"clip_grad_value needs a limit >= 0, not {limit!r}.")
        if not self.overflowed(parameters):  # clamping would hide the inf from `step`
            for gradient in self._owned(parameters):
                gradient.clamp_(-limit, limit)

    def _norm(self, parameters: Sequence[Tensor], norm_type: float) -> Tensor:
        parallelism = self._parallelism
        counted = [p for p in parameters if (shard := parallelism.shard(p)) is not None and shard.primary]
        wide = any(parameter.dtype in (torch.float64, torch.complex128) for parameter in parameters)
        dtype = torch.float64 if wide else torch.float32
        norms = [torch.zeros(1, dtype=dtype, device=parallelism.device)]
        for gradients in _alike(self._owned(counted)):
            narrow = gradients[0].dtype in (torch.float16, torch.bfloat16)
            each = compat.foreach_norm(gradients, norm_type, dtype=torch.float32 if narrow else None)
            norms.append(torch.stack(each).to(parallelism.device, dtype))
        # Each rank fills its own entry, so one sum serves every norm type and keeps a NaN.
        world = parallelism.world
        by_rank = torch.zeros(world.size, dtype=dtype, device=parallelism.device)
        by_rank[world.rank] = torch.linalg.vector_norm(torch.cat(norms), norm_type)
        world.collectives().sum_(by_rank)
        return torch.linalg.vector_norm(by_rank, norm_type)

    def _owned(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        owned = []
        for parameter in parameters:
            gradient = self._parallelism.gradient(parameter)
            if gradient is not None and gradient.is_sparse:  # only where nothing was reduced
                parameter.grad = gradient.coalesce()
                gradient = parameter.grad.values()
            if gradient is not None and gradient.numel():
                owned.append(gradient)
        return owned


def _real(gradient: Tensor) -> Tensor:
    return torch.view_as_real(gradient) if gradient.is_complex() else gradient


def _alike(gradients: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    """In lists that one foreach kernel can take."""
    groups = collections.defaultdict(list)
    for gradient in gradients:
        groups[gradient.device, gradient.dtype].append(gradient)
    return groups.values()
