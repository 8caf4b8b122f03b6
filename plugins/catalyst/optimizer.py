"""Backward, accumulation, clipping and the step, as one callback."""

import contextlib
from typing import Any

import torch
from catalyst.callbacks.optimizer import OptimizerCallback
from catalyst.core.callback import IBackwardCallback

from shardwise.engines import Engine
from shardwise.engines.errors import ConfigError


class ShardwiseOptimizerCallback(OptimizerCallback, IBackwardCallback):
    """Stands in for both `BackwardCallback` and `OptimizerCallback`, neither of which can clip.

    Args:
        metric_key: The loss, in `batch_metrics`.
        optimizer_key: Which optimizer, if the runner has a dict of them.
        accumulation_steps: A step uses the mean of so many batches' losses, where Catalyst's callback takes their sum.
            An epoch ends with a step.
        max_norm: Clips the global, unscaled gradient norm, and logs it as `gradient/norm`.
        norm_type: The order of that norm.
        clip_value: Clamps each element of the gradients.

    Raises:
        ConfigError: A count or a bound is not above 0.
    """

    def __init__(
        self,
        metric_key: str = "loss",
        optimizer_key: str | None = None,
        accumulation_steps: int = 1,
        *,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        clip_value: float | None = None,
    ) -> None:
        if not isinstance(accumulation_steps, int) or accumulation_steps < 1:
            raise ConfigError(f"accumulation_steps takes a whole number above 0, not {accumulation_steps!r}.")
        for name, bound in {"max_norm": max_norm, "clip_value": clip_value}.items():
            if bound is not None and not float(bound) > 0:
                raise ConfigError(f"{name} must be above 0, not {bound!r}. Leave it out not to clip.")
        # Catalyst's initialisers do not cooperate: through them, IBackwardCallback's would get an order.
        plain = OptimizerCallback(metric_key, optimizer_key, accumulation_steps)
        self.__dict__.update(vars(plain))
        self.max_norm, self.norm_type, self.clip_value = max_norm, norm_type, clip_value

    def batches_in_step(self, runner: Any) -> int:
        """How many batches the step has that the current batch belongs to."""
        first = (runner.loader_batch_step - 1) // self.accumulation_steps * self.accumulation_steps
        return min(self.accumulation_steps, runner.loader_batch_len - first)

    def on_batch_end(self, runner: Any) -> None:
        if runner.is_train_loader:
            core = core_of(runner, self)
            position = runner.loader_batch_step
            is_last = position % self.accumulation_steps == 0 or position == runner.loader_batch_len
            defer = not is_last and core.parallelism.no_sync_is_free
            with core.no_sync() if defer else contextlib.nullcontext():
                # Not divided: the engine knows by identity a loss that forward_backward has dealt with.
                loss = runner.batch_metrics[self.metric_key]
                runner.engine.backward(loss, gradient=torch.full_like(loss, 1 / self.batches_in_step(runner)))
            if is_last:
                self._step(runner, core)
        runner.batch_metrics.update(self._get_lr_momentum_stats())

    def _step(self, runner: Any, core: Engine) -> None:
        if self.clip_value is not None:
            core.clip_grad_value(self.optimizer, self.clip_value)
        if self.max_norm is not None:
            norm = core.clip_grad_norm(self.optimizer, self.max_norm, self.norm_type)
            runner.batch_metrics[f"{self._prefix_gradient}/norm"] = norm
        core.step(self.optimizer)
        core.zero_grad(self.optimizer)


def core_of(runner: Any, callback: object) -> Engine:
    core = getattr(runner.engine, "core", None)
    if not isinstance(core, Engine):
        raise ConfigError(
            f"{type(callback).__name__} works through a ShardwiseEngine, not a "
            f"{type(runner.engine).__name__}. Pass engine=ShardwiseEngine(...)."
        )
    return core
