"""Where Catalyst 22.4's own callbacks are broken: repaired for one run, or refused with the remedy."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

from catalyst.callbacks.backward import BackwardCallback
from catalyst.callbacks.checkpoint import CheckpointCallback
from catalyst.callbacks.metrics.auc import AUCCallback
from catalyst.callbacks.metrics.cmc_score import CMCScoreCallback, ReidCMCScoreCallback
from catalyst.callbacks.optimizer import OptimizerCallback
from catalyst.callbacks.scheduler import SchedulerCallback
from catalyst.core.callback import ISchedulerCallback
from catalyst.core.misc import callback_isinstance, get_original_callback, sort_callbacks_by_order
from catalyst.runners import SupervisedRunner
from torch.optim.lr_scheduler import LRScheduler

from shardwise.engines import Engine
from shardwise.engines.checkpoint import is_url
from shardwise.engines.errors import ConfigError
from shardwise.plugins.catalyst.checkpoint import ShardwiseCheckpointCallback, save_for_stock
from shardwise.plugins.catalyst.optimizer import ShardwiseOptimizerCallback
from shardwise.plugins.catalyst.trials import prune_together
from shardwise.plugins.common.overrides import Overrides

# These assert that fp16 or several ranks are not in use, one through a name that accelerate has dropped.
_NEEDLESS_CHECKS = [
    callback.on_experiment_start for callback in (AUCCallback, CMCScoreCallback, ReidCMCScoreCallback)
]


def given_callbacks(runner: Any) -> list[Any]:
    """Those passed to `train`, which can be checked before any rank starts."""
    return list(sort_callbacks_by_order(getattr(runner, "_callbacks", None)).values())


def check(callbacks: Iterable[Any]) -> None:
    callbacks = list(map(get_original_callback, callbacks))
    own_losses = {one.metric_key for one in callbacks if isinstance(one, ShardwiseOptimizerCallback)}
    for callback in callbacks:
        for broken, fault in ((BackwardCallback, "raises"), (OptimizerCallback, "never clips")):
            if type(callback).on_batch_end is broken.on_batch_end and callback.grad_clip_fn is not None:
                raise ConfigError(
                    f"Catalyst's {broken.__name__}(grad_clip_fn=...) {fault}. Use shardwise.plugins.catalyst."
                    f"ShardwiseOptimizerCallback({callback.metric_key!r}, max_norm=...) in its place."
                )
        if isinstance(callback, BackwardCallback) and callback.metric_key in own_losses:
            raise ConfigError(
                f"ShardwiseOptimizerCallback backpropagates '{callback.metric_key}' itself. "
                "Remove the BackwardCallback."
            )
        if isinstance(callback, CheckpointCallback) and is_url(callback.logdir):
            raise ConfigError(
                f"Catalyst's CheckpointCallback takes {callback.logdir} for a local folder. Use shardwise.plugins."
                "catalyst.ShardwiseCheckpointCallback, and give train() a local logdir or none."
            )
        if isinstance(callback, CheckpointCallback) and callback._resume_runner is not None:
            warnings.warn(
                "Catalyst's CheckpointCallback resumes without the fp16 loss scale, early stopping or the "
                "best score. shardwise.plugins.catalyst.ShardwiseCheckpointCallback restores them too.",
                stacklevel=1,
            )


def completed(runner: Any, callbacks: Any) -> dict[Any, Any]:
    """The runner's callbacks, checked, and with those that Catalyst means to add."""
    callbacks = sort_callbacks_by_order(callbacks)
    given = given_callbacks(runner)
    check(callback for callback in callbacks.values() if callback not in given)

    def has(kind: type) -> bool:
        return any(callback_isinstance(callback, kind) for callback in callbacks.values())

    if getattr(runner, "_resume", None) is not None and not has(ShardwiseCheckpointCallback):
        raise ConfigError(
            "Catalyst ignores train(resume=...) and starts afresh. Add shardwise.plugins.catalyst."
            "ShardwiseCheckpointCallback, or CheckpointCallback(resume_model=...) for the weights alone."
        )
    # SupervisedRunner tests for _LRScheduler, from which torch 2's schedulers no longer derive.
    is_stepped_for_user = isinstance(runner, SupervisedRunner) and isinstance(runner.scheduler, LRScheduler)
    if is_stepped_for_user and not has(ISchedulerCallback):
        keys = {"loader_key": runner._valid_loader, "metric_key": runner._valid_metric}
        callbacks["_scheduler"] = SchedulerCallback(**(keys if all(keys.values()) else {}))
    return callbacks


def repair(callback: Any, core: Engine, overrides: Overrides) -> None:
    if type(callback).on_experiment_start in _NEEDLESS_CHECKS:
        overrides.set(callback, "on_experiment_start", lambda runner: None)
    if any(base.__name__ == "OptunaPruningCallback" for base in type(callback).__mro__):
        overrides.around(callback, "on_epoch_end", functools.partial(prune_together, core))
    if getattr(type(callback), "_save", None) is CheckpointCallback._save:
        overrides.set(callback, "_save", functools.partial(save_for_stock, callback, core))
        # Its order ties with the scheduler's, so it may save before the epoch's tick.
        overrides.set(callback, "order", int(callback.order) + 1)
