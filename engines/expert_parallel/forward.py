"""What the two kinds of experts share: their place among a module's forwards, and their way to the weights."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shardwise.engines.expert_parallel.exchange import Exchange
from shardwise.engines.expert_parallel.plan import ExpertLayer
from shardwise.engines.modules.overrides import ForwardOverride, overrides_of


class Spread(Protocol):
    """A layer whose weights have been divided."""

    layer: ExpertLayer
    exchange: Exchange

    @property
    def is_entered(self) -> bool:
        """Whether this rank's experts can compute."""

    @property
    def leaves(self) -> Sequence[Tensor]:
        """For each of the layer's parameters, the part that this rank computes with. It may be empty."""

    def showing(self, own: bool) -> AbstractContextManager[None]:
        """Inside, the modules hold those parts, or else parameters that gather on demand."""


class ExpertForward(ForwardOverride):
    """An `innermost` one lies inside recomputation, and so runs again with it."""

    def __init__(self, module: nn.Module, spread: Spread, *, innermost: bool) -> None:
        outer = list(overrides_of(module)) if innermost else []
        super().__init__(module)
        if outer:
            vars(module)["forward"], self.replaced, outer[-1].replaced = outer[0], outer[-1].replaced, self
        self._spread: Spread | None = spread

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._spread is None or not self._spread.is_entered:
            return self.__wrapped__(*args, **kwargs)
        return self.run(self._spread, args, kwargs)

    def run(self, spread: Spread, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model is whole, and needs no other rank."""
        return {"module": self.module, "replaced": self.replaced, "_spread": None}
