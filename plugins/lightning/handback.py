"""What spawned ranks give back beside the weights, so that the parent's Trainer can save the finished run."""

import dataclasses
import warnings
from typing import Any

from torch import nn

from shardwise.plugins.lightning import internals
from shardwise.plugins.lightning.hosts import Host


@dataclasses.dataclass
class Handback:
    #: Those of a checkpoint for which the parent has no objects. None if nothing was trained.
    entries: dict[str, Any] | None = None
    #: Only where Lightning's own return would lose them: the parent's module lacks them, or has no storage.
    weights: Any = None
    #: What each `LearningRateFinder` found.
    rates: list[Any] = dataclasses.field(default_factory=list)
    notice: str | None = None

    @staticmethod
    def outline(module: nn.Module) -> list[str]:
        """The parameters that can take a value."""
        return [name for name, parameter in module.named_parameters() if not parameter.is_meta]

    @classmethod
    def of_fit(cls, trainer: Any, parents_outline: list[str]) -> "Handback":
        module, plugin = trainer.lightning_module, trainer.precision_plugin
        entries = {
            "loops": {name: getattr(trainer, name).state_dict() for name in _LOOPS},
            "callbacks": {one.state_key: state for one in trainer.callbacks if (state := one.state_dict())},
            "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
            "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        }
        for part in (plugin, trainer.datamodule):
            if part is not None and (state := part.state_dict()):
                entries[type(part).__qualname__] = state
        return cls(entries, None if cls.outline(module) == parents_outline else module.state_dict())

    def apply(self, trainer: Any, host: Host) -> None:
        module, stock = trainer.lightning_module, host.module("callbacks")
        if self.weights is not None:
            module.configure_model()
            module.load_state_dict(self.weights, strict=False, assign=True)
        if self.entries is not None:
            trainer.fit_loop.load_state_dict(self.entries["loops"]["fit_loop"])
            for callback in trainer.callbacks:
                state = self.entries["callbacks"].get(callback.state_key)
                if state and isinstance(callback, stock.ModelCheckpoint):
                    callback.dirpath = state["dirpath"]
                    callback.load_state_dict(state)
        for finder, found in zip(finders(trainer, host), self.rates, strict=False):
            finder.optimal_lr = found
            if found is not None and internals.FINDER_SETS_RATE.of(finder) and (rate := found.suggestion()):
                name = host.private(internals.RATE_ATTRIBUTE)(module, internals.FINDER_RATE_NAME.of(finder))
                host.module("utilities.parsing").lightning_setattr(module, name, rate)
        if self.notice is not None:
            warnings.warn(self.notice, stacklevel=1)


_LOOPS = ("fit_loop", "validate_loop", "test_loop", "predict_loop")


def finders(trainer: Any, host: Host) -> list[Any]:
    return [one for one in trainer.callbacks if isinstance(one, host.module("callbacks").LearningRateFinder)]
