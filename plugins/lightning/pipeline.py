"""Training with an engine whose ranks run different layers, so that none can run `training_step`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from shardwise.engines import Engine
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.hosting import LossFunction
from shardwise.plugins.lightning import internals

_HOOK = """\
    def configure_pipeline(self):
        return self.layers, self.loss_fn

where `layers` is the submodule to split and `loss_fn(layers(input), target)` is the mean loss of a batch."""


@dataclasses.dataclass
class SplitStep:
    """Stands in for `training_step`, `zero_grad` and `backward`."""

    layers: nn.Module
    loss_fn: LossFunction

    @classmethod
    def of(cls, module: Any, engine: Engine) -> "SplitStep":
        why = f"Under '{engine.name}' each rank runs only some layers, so training_step cannot run."
        if not hasattr(module, "configure_pipeline"):
            raise ShardwiseError(f"{why} Give {type(module).__name__} the method\n\n{_HOOK}")
        if not module.automatic_optimization:
            raise ShardwiseError(f"{why} Remove automatic_optimization=False, or use another engine.")
        match module.configure_pipeline():
            case (nn.Module() as layers, loss_fn) if (
                callable(loss_fn) and layers in list(module.modules())[1:]
            ):
                return cls(layers, loss_fn)
        raise ShardwiseError(f"configure_pipeline must return a submodule and a function, as in\n\n{_HOOK}")

    def run(self, module: Any, engine: Engine, batch: Any) -> Tensor:
        if not isinstance(batch, Sequence) or len(batch) != 2:
            raise ShardwiseError(
                f"Under '{engine.name}' a batch must be a pair (input, target), not {type(batch).__name__}. "
                "Rearrange it in on_after_batch_transfer."
            )
        trainer = module.trainer
        index, accumulated = trainer.fit_loop.batch_idx, trainer.accumulate_grad_batches
        # Lightning would zero the gradients after the step's forward, which here has made them already.
        if index % accumulated == 0:
            internals.BEFORE_ZERO_GRAD.of(trainer)(trainer.optimizers[0])
            internals.ZERO_GRAD.of(trainer)(index, trainer.optimizers[0])
        parallelism = engine.parallelism
        factor = parallelism.loss_factor
        parallelism.loss_factor /= accumulated
        try:
            loss = engine.forward_backward(self.layers, batch[0], batch[1], self.loss_fn)
        finally:
            parallelism.loss_factor = factor
        module.log("train_loss", loss, prog_bar=True)
        return loss
