"""Training through `forward_backward`, the only way where ranks run different layers.

`SupervisedRunner` says what the layers, the inputs and the loss function are, so its training batches are
rerouted. Outside training, calling the model works under every engine, and nothing is changed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from catalyst.callbacks.criterion import CriterionCallback
from catalyst.core.callback import (
    IBackwardCallback,
    ICheckpointCallback,
    IOptimizerCallback,
    ISchedulerCallback,
)
from catalyst.core.misc import get_original_callback
from catalyst.runners.supervised import ISupervisedRunner
from torch import Tensor, nn

from shardwise.engines import Engine, compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.hosting import to_device
from shardwise.plugins.catalyst.metrics import in_fp32, needs_combined_batch
from shardwise.plugins.catalyst.optimizer import ShardwiseOptimizerCallback
from shardwise.plugins.common.overrides import Overrides

_BLIND_TO_OUTPUTS = (
    CriterionCallback,
    IBackwardCallback,
    IOptimizerCallback,
    ISchedulerCallback,
    ICheckpointCallback,
)


def refusal(core: Engine, cause: str) -> ShardwiseError:
    return ShardwiseError(
        f"Engine '{core.name}' runs forward, the loss and backward as one schedule, but {cause}. It needs the "
        "layers and one loss function: use SupervisedRunner with model= and criterion=, or in handle_batch call "
        "self.engine.forward_backward(self.model, inputs, targets, loss_fn)."
    )


class ForwardBackward:
    """Runs `forward_backward` for the current batch, and knows which losses need no backward after it."""

    def __init__(self, runner: Any, core: Engine) -> None:
        self._runner, self._core = runner, core
        self._loss: Tensor | None = None
        self._criterion_callback: Any = None
        self._criterion_arguments: tuple[Any, Any] = (None, None)

    def __call__(
        self, model: nn.Module, inputs: Any, targets: Any, loss_fn: Any, outputs: list[Any] | None = None
    ) -> Tensor:
        factor = 1 / self._batches_in_step()
        self._loss = self._core.forward_backward(model, inputs, targets, _Loss(loss_fn, factor, outputs))
        return self._loss

    def start_batch(self) -> None:
        self._loss, self._criterion_arguments = None, (None, None)

    def has_backpropagated(self, loss: Tensor) -> bool:
        if self._loss is None or self._criterion_callback is None:
            return loss is self._loss
        return loss is self._runner.batch_metrics.get(self._criterion_callback.metric.metric_name)

    def take_over_supervised_runner(self, overrides: Overrides) -> None:
        runner, core = self._runner, self._core
        is_stock = type(runner).handle_batch is ISupervisedRunner.handle_batch
        if (
            not is_stock
            or runner.optimizer is None
            or not any(key.startswith("train") for key in runner.loaders)
        ):
            return
        criteria = [callback for callback in self._callbacks() if isinstance(callback, CriterionCallback)]
        if len(criteria) != 1:
            raise refusal(core, f"the runner has {len(criteria) or 'no'} criteria")
        if criteria[0].input_key != runner._output_key or not isinstance(runner._output_key, str):
            raise refusal(core, "the criterion's input is not the model's whole output")
        if type(runner).forward is not ISupervisedRunner.forward:
            raise refusal(core, "the runner has a forward of its own")
        self._criterion_callback = criteria[0]
        overrides.around(runner, "forward", self._forward)
        overrides.around(criteria[0].metric, "metric_fn", self._criterion)

    def _forward(self, forward: Callable[..., Any], batch: Any, **kwargs: Any) -> Any:
        runner, callback = self._runner, self._criterion_callback
        if not runner.is_train_loader or not torch.is_grad_enabled():
            return forward(batch, **kwargs)
        if needs_combined_batch(callback.criterion):
            raise refusal(self._core, f"{type(callback.criterion).__name__} cannot be cut into microbatches")
        key = runner._input_key
        inputs = (batch[key],) if isinstance(key, str) else {name: batch[name] for name in key or batch}
        targets = in_fp32(batch[callback.target_key])
        # Keeping the outputs costs the last stage a whole batch of them, and sending them costs time.
        is_read = not all(map(_is_blind_to_outputs, self._callbacks()))
        outputs: list[Any] = []
        self(runner.model, inputs, targets, callback.criterion, outputs if is_read else None)
        output = self._on_every_stage(outputs) if is_read else None
        self._criterion_arguments = output, targets
        return {runner._output_key: output, callback.target_key: targets}

    def _criterion(self, compute: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if self._loss is None:
            return compute(*arguments)
        leaves = map(compat.tree_leaves, (arguments, self._criterion_arguments))
        if any(now is not then for now, then in zip(*leaves, strict=False)):
            raise refusal(self._core, "a callback changes the criterion's inputs after forward")
        return self._loss

    def _on_every_stage(self, outputs: list[Any]) -> Any:
        core = self._core
        joined = None
        if outputs:  # the last stage
            columns = zip(*map(compat.tree_leaves, outputs), strict=True)
            joined = compat.tree_unflatten(list(map(torch.cat, columns)), compat.tree_flatten(outputs[0])[1])
        own = core.data_rank, joined
        shares = core.all_gather_object(
            to_device(own, torch.device("cpu")), label="sharing the model's output"
        )
        whole = next(one for rank, one in shares if rank == core.data_rank and one is not None)
        return to_device(whole, core.device)

    def _callbacks(self) -> list[Any]:
        return list(map(get_original_callback, self._runner.callbacks.values()))

    def _batches_in_step(self) -> int:
        ours = [one for one in self._callbacks() if isinstance(one, ShardwiseOptimizerCallback)]
        counts = {callback.batches_in_step(self._runner) for callback in ours} or {1}
        if len(counts) > 1:
            raise ShardwiseError(
                "forward_backward cannot tell which optimizer a loss is for. "
                "Give every ShardwiseOptimizerCallback the same accumulation_steps."
            )
        return counts.pop()


class _Loss:
    """A loss function whose gradient is scaled, and whose value is not."""

    def __init__(self, loss_fn: Any, factor: float, outputs: list[Any] | None) -> None:
        self._loss_fn, self._factor, self._outputs = loss_fn, factor, outputs

    def __call__(self, output: Any, targets: Any) -> Tensor:
        output = in_fp32(output)
        if self._outputs is not None:
            self._outputs.append(compat.tree_map(Tensor.detach, output))
        loss = self._loss_fn(output, targets)
        if getattr(loss, "requires_grad", False) and self._factor != 1:
            loss.register_hook(functools.partial(torch.mul, other=self._factor))
        return loss


def _is_blind_to_outputs(callback: Any) -> bool:
    return isinstance(callback, _BLIND_TO_OUTPUTS) or type(callback).__module__ == "catalyst.callbacks.misc"
