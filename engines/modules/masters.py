"""The fp32 master copies of 16-bit weights, each laid out like the shard that this rank updates.

The model's weight is always its master, rounded. Where the two disagree, the user has edited the weight, and
that element of the master follows. This needs no version counter, so it also sees edits through `.data`.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.modules.replaced import current
from shardwise.engines.modules.wide_gradients import WideGradients
from shardwise.engines.options import Options
from shardwise.engines.precision import DTYPES, widened
from shardwise.engines.sharding.shards import Shard


@dataclasses.dataclass
class _Master:
    arrived_as: torch.dtype
    #: The whole weight as it arrived, from `narrow` until `cut`. None if narrowing lost nothing.
    exact: Tensor | None
    #: False for a frozen weight that lost nothing, which needs no master until it thaws.
    kept: bool = False
    values: Tensor | None = None
    #: The version of `values` when the weight last matched them.
    version: int = 0

    def matched(self) -> None:
        self.version = 0 if self.values is None else compat.version(self.values)


class Masters:
    """`weights_of` gives the 16-bit elements of a parameter that this rank updates."""

    def __init__(
        self, options: Options, weights_of: Callable[[Tensor], Shard | None], *, alone: bool
    ) -> None:
        self._dtype = DTYPES[options.precision] if options.master_weights else None
        self._weights_of = weights_of
        self._masters: dict[Tensor, _Master] = {}
        self._hooks: dict[nn.Module, contextlib.ExitStack] = {}
        self.gradients = WideGradients(alone=alone)

    def __bool__(self) -> bool:
        return bool(self._masters)

    def __contains__(self, parameter: Tensor) -> bool:
        """Whether some rank holds a master of it."""
        return parameter in self._masters and self._masters[parameter].kept

    def narrow(self, model: nn.Module, parameters: Iterable[Tensor] | None = None) -> None:
        """Cast `parameters`, or all of the model's, to 16 bits. Does nothing without `master_weights`.

        Call it when they hold rank 0's values and are still whole. `prepare` calls `cut` once they are spread.
        """
        if self._dtype is None:
            return
        wide = stay_wide(model)
        for parameter in model.parameters() if parameters is None else parameters:
            if (
                parameter.dtype in DTYPES.values()
                and parameter not in wide
                and parameter not in self._masters
            ):
                exact = None if parameter.dtype == self._dtype else parameter.data
                self._masters[parameter] = _Master(parameter.dtype, exact, kept=exact is not None)
                parameter.data = parameter.data.to(self._dtype)

    @torch.no_grad()
    def cut(self, model: nn.Module) -> None:
        """Keep only this rank's part of the exact values."""
        if self._dtype is None:
            return
        self._masters = {current(parameter): master for parameter, master in self._masters.items()}
        for parameter in filter(self._masters.__contains__, model.parameters()):
            master = self._masters[parameter]
            exact, master.exact = master.exact, None
            if exact is not None and (shard := self._weights_of(parameter)) is not None:
                master.values = shard.fill(torch.empty_like(shard.values, dtype=torch.float32), exact)
                master.matched()
            self.gradients.watch(parameter)
        hooks = self._hooks[model] = contextlib.ExitStack()
        for module in model.modules():
            if any(parameter in self._masters for parameter in module.parameters(recurse=False)):
                hooks.enter_context(module.register_load_state_dict_pre_hook(_Loader(self)))
            if isinstance(module, nn.LayerNorm | nn.GroupNorm) and module.weight is not None:
                hooks.enter_context(module.register_forward_pre_hook(_input_as_weight))
        self.absorb(model.parameters())

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        """Give masters, from their first step on, to 16-bit parameters that belong to no prepared model."""
        for parameter in parameters:
            if parameter.dtype == self._dtype and parameter not in self._masters:
                self._masters[parameter] = _Master(parameter.dtype, None)
                self.gradients.watch(parameter)

    def over(self, parameter: Tensor, weights: Shard | None) -> Shard | None:
        """The shard `weights` with the master in place of its values, if there is one."""
        master = self._masters.get(parameter)
        if weights is None or master is None or master.values is None:
            return weights
        return dataclasses.replace(weights, values=master.values)

    @torch.no_grad()
    def absorb(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Bring edits of the weights to their masters, and give a master to each weight that has thawed."""
        for parameter in self._known(parameters):
            master = self._masters[parameter]
            master.kept |= parameter.requires_grad
            if not master.kept or (shard := self._weights_of(parameter)) is None:
                continue
            # A master that was written to is ahead of its weight until `publish`.
            if master.values is None or compat.version(master.values) == master.version:
                with torch.inference_mode(False):
                    master.values = widened(shard.values, master.values)
                master.matched()

    @torch.no_grad()
    def publish(self, parameters: Iterable[Tensor]) -> None:
        """Round the masters into this rank's weights."""
        for parameter in self._known(parameters):
            master = self._masters[parameter]
            if master.values is not None and (shard := self._weights_of(parameter)) is not None:
                shard.values.copy_(master.values)
                master.matched()

    def arrived_as(self, parameter: Tensor) -> torch.dtype:
        return self._masters[parameter].arrived_as if parameter in self._masters else parameter.dtype

    def remove(self, model: nn.Module) -> None:
        if model in self._hooks:
            self._hooks.pop(model).close()
        for parameter in self._known(model.parameters()):
            del self._masters[parameter]
            self.gradients.unwatch(parameter)

    @torch.no_grad()
    def load(self, parameter: Tensor, whole: Tensor) -> None:
        """Set the master from values that are about to be rounded into the weight."""
        master = self._masters.get(parameter)
        if master is not None and master.values is not None and (shard := self._weights_of(parameter)):
            shard.fill(master.values, whole)
            master.matched()

    def _known(self, parameters: Iterable[Tensor] | None) -> list[Tensor]:
        if parameters is None or not self._masters:
            return list(self._masters)
        return [parameter for parameter in parameters if parameter in self._masters]


def narrowed(model: nn.Module, options: Options) -> set[Tensor]:
    """The parameters that `master_weights` casts to 16 bits."""
    if not options.master_weights:
        return set()
    wide = stay_wide(model)
    return {one for one in model.parameters() if one.dtype in DTYPES.values() and one not in wide}


def master_dtype(arrived_as: torch.dtype, narrow: torch.dtype, *, trainable: bool) -> torch.dtype:
    """A frozen weight needs a master only to keep the bits that its cast to `narrow` drops."""
    return torch.float32 if trainable or arrived_as != narrow else narrow


def stay_wide(model: nn.Module) -> set[Tensor]:
    """The parameters of BatchNorm and its kin, whose kernels need them in the dtype of their statistics."""
    return {
        parameter
        for module in model.modules()
        if isinstance(statistics := compat.own_buffers(module).get("running_mean"), Tensor)
        and statistics.dtype == torch.float32
        for parameter in module.parameters(recurse=False)
    }


class _Loader:
    """Lets `load_state_dict` reach the masters with all of its precision."""

    def __init__(self, masters: Masters) -> None:
        self._masters = weakref.ref(masters)

    def __call__(self, module: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
        masters = self._masters()
        for name, parameter in module.named_parameters(recurse=False):
            whole = state.get(prefix + name)
            is_plain = (
                isinstance(whole, Tensor) and type(whole) in (Tensor, nn.Parameter) and not whole.is_meta
            )
            if masters and is_plain and whole is not None and whole.shape == parameter.shape:
                masters.load(parameter, whole)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (_ignore,)  # a copy of the model has no masters


def _ignore(*_: object) -> None:
    """The hook of a copied model."""


def _input_as_weight(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """On a GPU autocast widens these norms' weights. On a CPU they refuse an input that is wider."""
    if args and isinstance(args[0], Tensor) and args[0].is_cpu and module.weight.dtype.itemsize == 2:
        return (args[0].to(module.weight.dtype), *args[1:])
    return None
