"""The fp32 values behind 16-bit weights, each laid out like the shard that this rank updates.

The model's weight is always its master, rounded. Where the two disagree, the user has edited the weight, and that
element of the master follows. This needs no version counter, so it also sees edits through `.data`. A weight that is
itself sharded needs no copy: its shard is simply kept in fp32.

Under `cpu_offload` every whole weight that trains has a master, whatever its dtype, and that lies on the host.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.modules import master_gradients, offload
from shardwise.engines.modules.quantized import is_quantized
from shardwise.engines.modules.replaced import current
from shardwise.engines.options import Options
from shardwise.engines.precision import DTYPES, widened
from shardwise.engines.sharding.gradient import ShardedGradient
from shardwise.engines.sharding.shards import Shard, local


def narrowed(model: nn.Module, options: Options) -> set[Tensor]:
    """The parameters that `master_weights` casts to 16 bits."""
    if not options.master_weights:
        return set()
    wide = stay_wide(model)
    floats = (one for one in model.parameters() if one.dtype in DTYPES.values() and not is_quantized(one))
    return {one for one in floats if one not in wide}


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


@dataclasses.dataclass
class _Master:
    arrived_as: torch.dtype
    #: Gives the whole weight as it arrived, from `narrow` until `cut`. None if narrowing lost nothing.
    whole: Callable[[], Tensor] | None
    #: False for a frozen weight that lost nothing, which needs no master until it thaws.
    kept: bool = False
    dtype: torch.dtype = torch.float32
    on_host: bool = False
    #: This rank's part of that, during `cut`.
    exact: Tensor | None = None
    values: Any = None
    #: The tensor that `values` shares with other masters, if it does.
    flat: Tensor | None = None
    #: The version of `values` when the weight last matched them.
    version: int = 0


class Masters:
    """`weights_of` gives the 16-bit elements of a parameter that this rank updates."""

    def __init__(
        self, options: Options, weights_of: Callable[[Tensor], Shard | None], *, alone: bool
    ) -> None:
        self._options, self._dtype, self._weights_of = options, DTYPES[options.precision], weights_of
        self._all: dict[Tensor, _Master] = {}
        #: Those of them that `master_weights` has cast to 16 bits.
        self.narrowed: dict[Tensor, _Master] = {}
        self.with_sharded_gradients: set[Tensor] = set()
        self.gradients = master_gradients.MasterGradients(alone=alone)
        self._hooks: dict[nn.Module, contextlib.ExitStack] = {}

    def __bool__(self) -> bool:
        return bool(self._all)

    def __contains__(self, parameter: Tensor) -> bool:
        """Whether some rank holds a master of it."""
        return parameter in self._all and self._all[parameter].kept

    def dtype(self, tensor: Tensor) -> torch.dtype:
        """That of `shard(tensor).values`, also on a rank that has none."""
        self._weights_of(tensor)  # a sharded weight that has thawed is widened
        return self._all[tensor].dtype if tensor in self else local(tensor).dtype

    def narrow(self, model: nn.Module, parameters: Iterable[Tensor] | None = None) -> None:
        """Cast `parameters`, or all of the model's, to 16 bits. Does nothing without `master_weights`.

        Call it when they hold rank 0's values and are still whole. `prepare` calls `cut` once they are spread.
        """
        cast = narrowed(model, self._options) - self.narrowed.keys()
        for parameter in filter(cast.__contains__, model.parameters() if parameters is None else parameters):
            self.add(
                parameter, parameter.dtype, None if parameter.dtype == self._dtype else parameter.data.detach
            )
            parameter.data = parameter.data.to(self._dtype)

    def add(self, parameter: Tensor, arrived_as: torch.dtype, whole: Callable[[], Tensor] | None) -> None:
        """One that is cast to 16 bits. All ranks will call `whole` together, for its exact values."""
        self._all[parameter] = self.narrowed[parameter] = _Master(arrived_as, whole, kept=whole is not None)

    def offload(self, parameters: Iterable[Tensor]) -> None:
        """Have their masters on the host. Call it after `narrow`."""
        for parameter in parameters:
            plain = _Master(parameter.dtype, None, dtype=parameter.dtype)
            self._all.setdefault(parameter, plain).on_host = True

    @torch.no_grad()
    def cut(self, model: nn.Module) -> None:
        """Keep only this rank's part of the exact values."""
        if not (self._all or self._options.master_weights):
            return
        self._all, self.narrowed = (
            {current(parameter): master for parameter, master in table.items()}
            for table in (self._all, self.narrowed)
        )
        for parameter in self._known(model.parameters()):
            master, shard = self._all[parameter], self._weights_of(parameter)
            whole, master.whole = None if master.whole is None else master.whole(), None
            if whole is not None and shard is not None:
                master.exact = shard.take(whole).to("cpu" if master.on_host else whole.device)
        whole = None
        self.absorb(model.parameters())
        for parameter in self._known(model.parameters()):
            if parameter not in self.with_sharded_gradients:
                self.gradients.watch(parameter)
        hooks = self._hooks[model] = contextlib.ExitStack()
        for module in model.modules():
            if self._known(module.parameters(recurse=False)):
                hooks.enter_context(module.register_load_state_dict_pre_hook(_Loader(self)))
            is_norm = isinstance(module, nn.LayerNorm | nn.GroupNorm) and module.weight is not None
            if is_norm and self._options.master_weights:
                hooks.enter_context(module.register_forward_pre_hook(_input_as_weight))

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        """Give masters, from their first step on, to 16-bit parameters that belong to no prepared model."""
        for parameter in parameters if self._options.master_weights else ():
            if parameter.dtype == self._dtype and parameter not in self.narrowed:
                self.add(parameter, parameter.dtype, None)
                self.gradients.watch(parameter)

    def over(self, parameter: Tensor, weights: Shard | None) -> Shard | None:
        """The shard `weights` with the master in place of its values, if there is one."""
        master = self._all.get(parameter)
        if weights is None or master is None or master.values is None:
            return weights
        return Shard(master.values, weights.primary, weights.boxes)

    def gradient(self, parameter: Tensor, reduced: Tensor) -> Tensor:
        """This rank's part of a reduced gradient, in the dtype of the master."""
        if type(shown := parameter.grad) is ShardedGradient:
            shown.pieces.reduced = reduced = reduced.float() if parameter in self.narrowed else reduced
        return self.gradients.reduced(parameter, reduced) if parameter in self.gradients else reduced

    @torch.no_grad()
    def absorb(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Bring edits of the weights to their masters, and give a master to each weight that has thawed."""
        new, on_host = [], list[tuple[_Master, Tensor]]()
        by_flat: dict[Any, list[tuple[_Master, Tensor]]] = collections.defaultdict(list)
        for parameter in self._known(parameters):
            master = self._all[parameter]
            master.kept |= parameter.requires_grad
            if not master.kept or (shard := self._weights_of(parameter)) is None:
                continue
            if master.values is None:
                new.append((master, shard))
            # With another version it is ahead of its weight, until `publish`.
            elif compat.version(master.values) == master.version:
                (on_host if master.on_host else by_flat[master.flat]).append((master, shard.values))
        with torch.inference_mode(False), torch.no_grad():
            for _, alike in itertools.groupby(new, lambda pair: (pair[0].dtype, pair[0].on_host)):
                _allocate(list(alike))
            _exchange(on_host, _follow_edits)
            for master, weights in by_flat.pop(None, ()):
                widened(weights, master.values)
                master.version = compat.version(master.values)
            for flat, pairs in by_flat.items():
                narrow, places = flat.to(self._dtype), [master.values for master, _ in pairs]
                places = [narrow.as_strided(one.shape, one.stride(), one.storage_offset()) for one in places]
                _copy(places, [weights for _, weights in pairs], pairs)
                widened(narrow, flat)

    @torch.no_grad()
    def publish(self, parameters: Iterable[Tensor]) -> None:
        """Round the masters into this rank's weights."""
        found = [(self._all[one], self._weights_of(one)) for one in self._known(parameters)]
        pairs = [(master, shard.values) for master, shard in found if shard and master.values is not None]
        _exchange([pair for pair in pairs if pair[0].on_host], _upload)
        pairs = [pair for pair in pairs if not pair[0].on_host]
        _copy([weights for _, weights in pairs], [master.values for master, _ in pairs], pairs)

    def remove(self, model: nn.Module) -> None:
        if model in self._hooks:
            self._hooks.pop(model).close()
        self.with_sharded_gradients.difference_update(model.parameters())
        for parameter in self._known(model.parameters()):
            del self._all[parameter]
            self.narrowed.pop(parameter, None)
            self.gradients.unwatch(parameter)

    @torch.no_grad()
    def load(self, parameter: Tensor, whole: Tensor) -> None:
        """Set the master from values that are about to be rounded into the weight."""
        master = self._all.get(parameter)
        if master is not None and master.values is not None and (shard := self._weights_of(parameter)):
            master.version = compat.version(shard.fill(master.values, whole))

    def _known(self, parameters: Iterable[Tensor] | None) -> list[Tensor]:
        if parameters is None or not self._all:
            return list(self._all)
        return [parameter for parameter in parameters if parameter in self._all]


def _allocate(new: list[tuple[_Master, Shard]]) -> None:
    """For masters of one dtype and home."""
    how: dict[str, Any] = {"dtype": new[0][0].dtype}
    how |= {"device": "cpu", "pin_memory": True} if new[0][0].on_host else {}
    is_on_gpu = new[0][1].values.is_cuda and not new[0][0].on_host
    capacity = master_gradients.flat_elements(sum(shard.values.numel() for _, shard in new), on_gpu=is_on_gpu)
    while new:
        lengths = (-(-shard.values.numel() // 16) * 16 for _, shard in new)  # aligned to 64 bytes
        starts = list(itertools.takewhile(capacity.__ge__, itertools.accumulate(lengths, initial=0)))
        flat = new[0][1].values.new_empty(starts[-1], **how).zero_() if len(starts) > 2 else None
        group, new = new[: max(len(starts) - 1, 1)], new[max(len(starts) - 1, 1) :]
        for (master, shard), start in zip(group, starts, strict=False):
            if flat is None:
                values = torch.empty_like(shard.values, **how)
            else:  # through `data`, so that it has a version counter of its own
                like = torch.empty_like(shard.values, device="meta")
                values = flat.as_strided(like.shape, like.stride(), start).data
            values.copy_(shard.values if master.exact is None else master.exact)
            master.values, master.flat, master.exact = values, flat, None
            master.version = compat.version(values)


def _copy(targets: list[Tensor], sources: list[Tensor], matched: Collection[tuple[_Master, Tensor]]) -> None:
    if targets:
        compat.foreach_copy_(targets, sources)
    for master, _ in matched:
        master.version = compat.version(master.values)


def _exchange(pairs: list[tuple[_Master, Tensor]], move: Callable[[Tensor, Tensor], None]) -> None:
    """Between masters on the host and their weights. The host waits once, for all of them."""
    for master, weights in pairs:
        for on_host, on_device in offload.pieces(master.values, weights):
            move(on_host, on_device)
    if pairs:
        offload.wait_for(pairs[0][1].device)
    _copy([], [], pairs)


def _upload(master: Tensor, weights: Tensor) -> None:
    weights.copy_(master, non_blocking=True)


def _follow_edits(master: Tensor, weights: Tensor) -> None:
    """On the device: comparing on the host would take about as long as the update."""
    if master.dtype != weights.dtype:
        weights = widened(weights, master.to(weights.device, non_blocking=True))
    master.copy_(weights, non_blocking=True)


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
