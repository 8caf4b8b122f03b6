"""The fp32 values behind 16-bit weights and gradients, each laid out like the shard that this rank updates.

The model's weight is always its master, rounded. Where the two disagree, the user has edited the weight, and that
element of the master follows. This needs no version counter, so it also sees edits through `.data`. The same holds for
a whole gradient. A weight or a gradient that is itself sharded needs no copy: its shard is simply kept in fp32.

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
from torch.nn.utils import parameters_to_vector
from torch.utils.hooks import RemovableHandle

from shardwise.engines import compat
from shardwise.engines.modules import offload
from shardwise.engines.modules.gradient_hooks import OwnHook
from shardwise.engines.modules.quantized import is_quantized
from shardwise.engines.modules.replaced import current
from shardwise.engines.options import Options
from shardwise.engines.precision import DTYPES, widened
from shardwise.engines.sharding.gradient import ShardedGradient, rescale_each
from shardwise.engines.sharding.proxy import Effect, Operation, Proxy
from shardwise.engines.sharding.shards import Shard, is_dtensor, local


def flat_elements(total: int, *, on_gpu: bool) -> int:
    """The most of `total` masters' elements that share a flat tensor, so that a step takes a few operations for all.

    A CPU is quickest on what fits its cache. A GPU pays for each operation, and for a passing copy of one flat tensor.
    """
    return max(2**24, total // 4) if on_gpu else 2**16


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
        self.gradients = MasterGradients(alone=alone)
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
    capacity = flat_elements(sum(shard.values.numel() for _, shard in new), on_gpu=is_on_gpu)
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


class MasterGradients:
    """Keeps whole gradients in fp32 for as long as sums and factors would otherwise round them.

    A step with one backward and no clipping keeps nothing here until the optimizer runs. A rank that is not `alone`
    must never step on its own sum, even where that rounds to the ranks' mean.
    """

    def __init__(self, *, alone: bool) -> None:
        self.alone = alone
        self._hooks: dict[Tensor, list[RemovableHandle]] = {}
        #: What autograd is about to round.
        self._arriving: dict[Tensor, Tensor] = {}
        #: This rank's own sum over microbatches.
        self._sums: dict[Tensor, Any] = {}
        self._reduced: dict[Tensor, Tensor] = {}
        #: Gradients that are the same on all ranks, unless the parameter is in `_sums`.
        self._common: dict[Tensor, Tensor] = {}
        #: The version of each fp16 gradient when it was unscaled, since which it may show small values as zero.
        self._unscaled: dict[Tensor, int] = {}
        self._shown: dict[Tensor, weakref.ref[Tensor]] = {}
        #: Those that `widen` has prepared for their next `reduced`.
        self._widened: set[Tensor] = set()

    def __bool__(self) -> bool:
        """Ask this first on paths that run for each gradient: hashing a tensor runs Python."""
        return bool(self._hooks)

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._hooks

    def watch(self, parameter: Tensor) -> None:
        self._hooks[parameter] = [self._hook(parameter), OwnHook(self.commit).register(parameter)]

    def unwatch(self, parameter: Tensor) -> None:
        self.forget([parameter])
        for handle in self._hooks.pop(parameter, ()):
            handle.remove()

    def forget(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters if self._hooks else ():
            for table in (self._arriving, self._sums, self._reduced, self._common, self._unscaled):
                table.pop(parameter, None)
            self._widened.discard(parameter)
            self._show_plainly(parameter)

    @torch.no_grad()
    def widen(self, parameters: Iterable[Tensor]) -> None:
        """Do the work of `reduced` for many small gradients at once. Call that for each of them next."""
        table = self._sums if self.alone else self._reduced
        groups: dict[Any, dict[Tensor, Tensor]] = collections.defaultdict(dict)
        filled: collections.Counter[bool] = collections.Counter()
        watched = list(filter(self.__contains__, parameters if self._hooks else ()))
        with compat.without_subclass_overrides():
            is_on_gpu = any(one.is_cuda for one in watched[:1])
            capacity = flat_elements(sum(map(Tensor.numel, watched)), on_gpu=is_on_gpu)
        for parameter in watched:
            if (gradient := parameter.grad) is None or type(gradient) not in (Tensor, _Unscaled):
                continue
            if not gradient.is_sparse and gradient.is_contiguous() and gradient.numel() < capacity:
                self._follow_zeroing(parameter, gradient)
                is_known = table.get(parameter) is not None
                filled[is_known] += gradient.numel()
                groups[is_known, filled[is_known] // capacity][parameter] = gradient
        for (is_known, _), group in groups.items():
            known = parameters_to_vector(table[one].contiguous() for one in group) if is_known else None
            wide = widened(parameters_to_vector(group.values()), known)
            pieces = wide.split([gradient.numel() for gradient in group.values()])
            table.update({one: piece.view(one.shape) for one, piece in zip(group, pieces, strict=True)})
            self._widened.update(group)

    def reduced(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        """A reduced gradient in fp32. After editing the result, copy it to `gradient`."""
        if gradient.is_sparse:
            return gradient.float()
        table = self._sums if self.alone else self._reduced
        if parameter in self._widened:
            self._widened.remove(parameter)
        else:
            self._follow_zeroing(parameter, gradient)
            table[parameter] = widened(gradient, table.get(parameter))
        return table[parameter]

    def arrived(self, parameter: Tensor, total: Tensor, gradient: Tensor) -> None:
        """A reduction has given the fp32 `total`, which is rounded into `gradient`."""
        (self._sums if self.alone else self._reduced)[parameter] = total
        gradient.copy_(total)

    def rescale(self, parameter: Tensor, factor: float, *, is_reduced: bool) -> None:
        """Put the loss scale on its gradient, or take it off."""
        self._show_plainly(parameter)
        self._multiply(parameter, factor, is_reduced=is_reduced)
        if factor < 1 and (gradient := parameter.grad) is not None:
            self._unscaled[parameter] = compat.version(gradient)
            if type(gradient) is Tensor:
                self._shown[parameter] = weakref.ref(gradient)
                gradient.__class__ = _Unscaled
                vars(gradient)["scale"] = functools.partial(
                    _multiply_shown, weakref.ref(self), weakref.ref(parameter), is_reduced
                )

    def _show_plainly(self, parameter: Tensor) -> None:
        if (shown := self._shown.pop(parameter, None)) and type(gradient := shown()) is _Unscaled:
            gradient.__class__ = Tensor  # type: ignore[assignment]
            del vars(gradient)["scale"]

    def _multiply(self, parameter: Tensor, factor: float | Tensor, *, is_reduced: bool) -> None:
        assert parameter.grad is not None
        gradient = local(parameter.grad)
        if is_reduced or self.alone:
            total = self.reduced(parameter, gradient)
            if not self.alone:
                self._sums.pop(parameter, None)
        else:
            self._follow_zeroing(parameter, gradient)
            self._split_off_common(parameter, parameter.grad)
            total = self._sums[parameter] = widened(gradient, self._sums.get(parameter))
            if parameter in self._reduced:
                self._reduced[parameter].mul_(factor)
        gradient.copy_(total.mul_(factor))

    def mark_common(self, parameter: Tensor, gradient: Tensor) -> None:
        """`gradient` is reduced, so a later reduction need only send what is added to it."""
        self._common[parameter] = gradient

    def take(self, parameter: Tensor, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Before a reduction: the part of a gradient that all ranks have in common, and all of it, if known."""
        self._show_plainly(parameter)
        self._split_off_common(parameter, gradient)
        common, known = self._reduced.pop(parameter, None), self._sums.pop(parameter, None)
        total = None if known is None or gradient is None else widened(local(gradient), known)
        return None if self._common.pop(parameter, None) is None else common, total

    def commit(self, parameter: Tensor) -> None:
        """After autograd has added a gradient: replace its rounded sum by the rounding of the exact one."""
        if not self._hooks or parameter not in self._hooks:
            return
        total, hooks = self._arriving.pop(parameter, None), self._hooks[parameter]
        if compat.last_gradient_hook(parameter) != hooks[0].id:  # a later hook may have changed the gradient
            hooks[0].remove()
            hooks[0] = self._hook(parameter)
        elif total is not None and parameter.grad is not None:
            self._sums[parameter] = total
            with torch.no_grad():
                local(parameter.grad).copy_(total)

    def _hook(self, parameter: Tensor) -> RemovableHandle:
        hook = functools.partial(_before_accumulation, weakref.ref(self), weakref.ref(parameter))
        with compat.trainable(parameter):
            return parameter.register_hook(hook)

    @torch.no_grad()
    def _add(self, parameter: Tensor, new: Any) -> None:
        """Changes nothing that the user sees, since `torch.autograd.grad` calls this hook too."""
        before: Any = parameter.grad
        self._arriving.pop(parameter, None)
        if before is None:
            self.forget([parameter])
            return
        self._split_off_common(parameter, before)
        known = self._sums.setdefault(parameter, None)
        if before.is_sparse or before.requires_grad or new is None or new.requires_grad:
            return
        if is_dtensor(before) and before.placements != new.placements:
            return
        total = widened(local(before), known)
        self._arriving[parameter] = total.add_(local(new)) if known is None else total + local(new)

    def _follow_zeroing(self, parameter: Tensor, gradient: Tensor) -> None:
        version = self._unscaled.pop(parameter, None) if self._unscaled else None
        if version is not None and parameter.grad is not None and version != compat.version(parameter.grad):
            for known in (self._sums.get(parameter), self._reduced.get(parameter)):
                if known is not None:
                    known.mul_(gradient.any())

    def _split_off_common(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is None or self._common.get(parameter) is not gradient:
            self._common.pop(parameter, None)
        elif parameter not in self._sums:
            common = self._sums[parameter] = widened(local(gradient), self._reduced.get(parameter))
            self._reduced[parameter] = common.nan_to_num(0.0, 0.0, 0.0)


class _Unscaled(Proxy):
    """An fp16 gradient without the loss scale, which shows its small values coarsely or as zero.

    A factor therefore goes to the fp32 values behind it. All else is done to the plain tensor.
    """

    #: Given this tensor and a factor. Returns False if it is its parameter's gradient no longer.
    scale: Callable[[Tensor, Any], bool]

    def shortcut(self, operation: Operation) -> Any:
        if operation.effect is Effect.ALIASES:
            alias = operation.run()
            alias.__class__, alias.scale = _Unscaled, self.scale
            return alias
        if operation.rescales and len(operation.args) > 1:
            factor = (
                operation.args[1]
                if "mul" in operation.name
                else 1 / torch.as_tensor(operation.args[1]).double()
            )
            if self.scale(self, factor):
                return self
        return operation.run() if all(type(one) in _PLAIN for one in operation.tensors) else NotImplemented

    @classmethod
    def compute(cls, operation: Operation) -> Any:
        if (scaled := rescale_each(operation)) is not None:
            return scaled
        with compat.without_subclass_overrides():
            plain = operation.map(lambda one: one.as_subclass(Tensor) if type(one) is cls else one)
        result = plain.run()
        return operation.args[0] if operation.args and result is plain.args[0] else result


_PLAIN = (Tensor, nn.Parameter, _Unscaled)


def _multiply_shown(
    reference: weakref.ref[MasterGradients],
    leaf: weakref.ref[Tensor],
    is_reduced: bool,
    shown: Tensor,
    factor: Any,
) -> bool:
    exact, parameter = reference(), leaf()
    if exact is None or parameter is None or parameter not in exact._shown:
        return False
    if parameter.grad is None or not parameter.grad.is_set_to(shown):
        return False
    exact._multiply(parameter, factor, is_reduced=is_reduced)
    exact._unscaled[parameter] = compat.version(parameter.grad)
    return True


def _before_accumulation(
    reference: weakref.ref[MasterGradients], parameter: weakref.ref[Tensor], gradient: Tensor
) -> None:
    if (exact := reference()) is not None and (leaf := parameter()) is not None:
        exact._add(leaf, gradient)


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
