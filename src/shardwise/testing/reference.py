"""One plain process, which takes each step beside an engine and notes where they part."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.masters import stay_wide
from shardwise.engines.precision import DTYPES
from shardwise.testing.outcome import Mismatch, Outcome
from shardwise.testing.task import Batch, Task, gradients_of, norm, relative_errors, share


class Reference:
    """Gradients that agree within rounding are taken over from the engine.

    Adam divides a gradient by its size, and would turn rounding in one that is near zero into a full step. With
    equal gradients, any difference in the weights is a difference in the update.
    """

    def __init__(self, task: Task, outcome: Outcome) -> None:
        self._task, self._outcome, self._step = task, outcome, 0
        self._model, self._optimizer = task.build()
        wide = stay_wide(self._model)
        #: They are the fp32 masters, except during forward and backward.
        self._masters = [p for p in self._model.parameters() if p.dtype in DTYPES.values() and p not in wide]
        self._masters *= task.master_weights
        for parameter in self._masters:
            parameter.data = parameter.data.float()
        self._before = self._state()

    def backward(self, batch: Batch, loss_scale: float) -> None:
        self._step += 1
        self._before = self._state()
        self._model.zero_grad()
        with self._in_16_bits():
            loss = self._task.backward(self._model, share(batch, 0, 1), loss_scale)
        if not torch.isfinite(torch.tensor(loss)):
            raise ShardwiseError(
                f"The loss is {loss} at step {self._step} in one plain process, so there is nothing to compare. "
                "Lower the learning rate, or check the data."
            )
        for parameter in self._model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad / loss_scale

    def skip(self) -> None:
        """The engine's fp16 gradients overflowed, and it will take this batch again."""
        self._step -= 1

    def clip(self, max_norm: float) -> None:
        held = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        torch.nn.utils.clip_grad_norm_(held, max_norm)

    def compare_gradients(
        self, theirs: Mapping[str, Tensor], kind: Literal["gradient", "clipped gradient"]
    ) -> None:
        outcome, ours = self._outcome, gradients_of(self._model)
        errors = relative_errors(theirs, ours)
        outcome.gradient_difference = max([outcome.gradient_difference, *errors.values()])
        if outcome.mismatch is not None:
            return
        for name, error in errors.items():
            if error > self._task.tolerance:
                factor = self._common_factor(theirs, ours)
                detail = (
                    f"is off by {error:.2%}" if factor is None else f"is {factor:.3g} times the plain one"
                )
                outcome.mismatch = Mismatch(self._step, kind, name, detail, factor)
                return
        for name, parameter in self._model.named_parameters():
            if parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad.copy_(theirs[name])

    def step(self) -> None:
        self._optimizer.step()

    def compare_weights(self, theirs: Mapping[str, Any]) -> None:
        outcome = self._outcome
        parameters = {
            compat.plain_key(name) for name, _ in self._model.named_parameters(remove_duplicate=False)
        }
        for name, ours in self._state().items():
            wide, other = torch.promote_types(ours.dtype, torch.float32), theirs[name].to_dense()
            error = torch.where(other == ours, 0, other.to(wide) - ours.to(wide))  # a mask may hold -inf
            largest = float(error.abs().max().nan_to_num(torch.inf, torch.inf))
            outcome.weight_difference = max(outcome.weight_difference, largest)
            allowed = 0.0
            if (ours.is_floating_point() or ours.is_complex()) and self._before[name].shape == ours.shape:
                rounding = 4 * torch.finfo(ours.dtype).eps * norm(ours.nan_to_num(0, 0, 0))
                allowed = (
                    self._task.tolerance * norm((ours - self._before[name]).nan_to_num(0, 0, 0)) + rounding
                )
            if outcome.mismatch is None and not norm(error) <= allowed:
                kind: Literal["weight", "buffer"] = "weight" if name in parameters else "buffer"
                outcome.mismatch = Mismatch(self._step, kind, name, f"is off by up to {largest:.1e}")

    @contextlib.contextmanager
    def _in_16_bits(self) -> Iterator[None]:
        dtype, exact = DTYPES[self._task.precision], [parameter.data for parameter in self._masters]
        for parameter in self._masters:
            parameter.data = parameter.data.to(dtype)
        with contextlib.ExitStack() as hooks:
            for module in self._model.modules() if self._masters else ():
                if isinstance(module, nn.LayerNorm | nn.GroupNorm) and module.weight is not None:
                    # The CPU's kernels refuse an input that is wider than the weight.
                    hooks.enter_context(module.register_forward_pre_hook(lambda _, args: args[0].to(dtype)))
            yield
        for parameter, values in zip(self._masters, exact, strict=True):
            gradient, parameter.grad, parameter.data = parameter.grad, None, values
            parameter.grad = None if gradient is None else gradient.float()

    def _state(self) -> dict[str, Tensor]:
        return {
            compat.plain_key(name): value.to_dense().clone()
            for name, value in self._model.state_dict().items()
            if isinstance(value, Tensor) and value.numel()
        }

    def _common_factor(self, theirs: Mapping[str, Tensor], ours: Mapping[str, Tensor]) -> float | None:
        sizes = [sum(norm(one) ** 2 for one in gradients.values()) ** 0.5 for gradients in (theirs, ours)]
        factor = sizes[0] / sizes[1] if sizes[1] else 0.0
        scaled = {name: gradient * factor for name, gradient in ours.items()}
        return factor if max(relative_errors(theirs, scaled).values()) <= self._task.tolerance else None
