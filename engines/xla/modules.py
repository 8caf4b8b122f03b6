"""What units, BatchNorm and recomputed blocks add to the traced graph. Nothing here outlives one pass."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.modules.activation_checkpoint import recompute_on
from shardwise.engines.modules.overrides import ForwardOverride
from shardwise.engines.xla import runtime


class AnnotatedUnit(ForwardOverride):
    """Says that the output is split by sample, so the compiler gathers the weights and not the batch.

    A barrier in backward then makes it reduce this unit's gradients before it starts on the next.
    """

    def __init__(self, module: nn.Module, mesh: runtime.Mesh) -> None:
        super().__init__(module)
        self._mesh = mesh

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Not on a leaf, which may live on: its hooks would pile up, and give each step another graph.
        first = next((one for one in _tensors((args, kwargs)) if one.grad_fn is not None), None)
        if first is not None and torch.is_grad_enabled():
            self._close_backward_at(first)
        output = self.__wrapped__(*args, **kwargs)
        for tensor in _tensors(output):
            if not runtime.sharding_of(tensor):
                self._mesh.split(tensor, self._mesh.batch_dim(tensor))
        return output

    def _close_backward_at(self, tensor: Tensor) -> None:
        def close(gradient: Tensor) -> None:
            handle.remove()
            gradients = [p.grad for p in self.module.parameters() if p.grad is not None]
            for one in gradients:
                self._mesh.split(one, self._mesh.weight_dim(one))
            runtime.barrier([gradient, *gradients])

        handle = tensor.register_hook(close)


class UnbiasedVariance(ForwardOverride):
    """torch_xla 2.9 moves BatchNorm's running variance towards the biased estimate, and torch does not."""

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        norm: Any = self.module
        if not (norm.training and norm.track_running_stats):
            return self.__wrapped__(input, *args, **kwargs)
        before = norm.running_var * 1
        output = self.__wrapped__(input, *args, **kwargs)
        variance = input.detach().to(before.dtype).var([0, *range(2, input.ndim)])
        weight = norm.momentum if norm.momentum is not None else 1 / norm.num_batches_tracked
        norm.running_var = before + weight * (variance - before)  # autograd has saved the old tensor
        return output


@dataclasses.dataclass
class _Hidden:
    """torch's checkpoint looks for `torch.xla`, which does not exist, if it sees an XLA tensor."""

    value: Any


class RecomputedInGraph(ForwardOverride):
    """Without a barrier, the compiler would merge the second forward with the first and keep everything."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self.module.training and torch.is_grad_enabled()):
            return self.__wrapped__(*args, **kwargs)
        randomness = runtime.random_state()
        autocast = torch.get_autocast_dtype("xla"), torch.is_autocast_enabled("xla")
        arrived: list[Tensor] = []
        passes = 0

        def forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal passes
            passes += 1
            args, kwargs = tuple(map(_show, args)), {key: _show(value) for key, value in kwargs.items()}
            with contextlib.ExitStack() as again:
                if passes > 1:
                    # With the output's gradient, so that it cannot run before backward needs it.
                    runtime.barrier([*_tensors((args, kwargs)), *arrived])
                    arrived.clear()
                    again.enter_context(runtime.replaying(randomness))
                    again.enter_context(torch.autocast("xla", *autocast, cache_enabled=False))
                return self.__wrapped__(*args, **kwargs)

        output = recompute_on(
            None, self.module, forward, *map(_hide, args), **{k: _hide(v) for k, v in kwargs.items()}
        )
        for tensor in _tensors(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(arrived.append)
        return output


def _hide(value: Any) -> Any:
    return _Hidden(value) if _tensors(value) else value


def _show(value: Any) -> Any:
    return value.value if isinstance(value, _Hidden) else value


def _tensors(values: Any) -> list[Tensor]:
    return [one for one in compat.tree_leaves(values) if isinstance(one, Tensor) and one.device.type == "xla"]
