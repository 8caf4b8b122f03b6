"""Sharded parameters that user code can still treat as whole ones."""

import copy
import dataclasses
import functools
import operator
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.hooks import RemovableHandle

from shardwise.engines import compat
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.compat.subclasses import give_memory
from shardwise.engines.data_parallel.gatherer import Gatherer, Unit
from shardwise.engines.data_parallel.rows import RowShard
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules import quantized
from shardwise.engines.modules.replaced import current
from shardwise.engines.parallelism import Parallelism, assemble
from shardwise.engines.sharding.checksums import checksum
from shardwise.engines.sharding.gradient import ShardedGradient
from shardwise.engines.sharding.mirrors import Mirror
from shardwise.engines.sharding.on_demand import (
    Gathered,
    ShardedWeight,
    call_on_whole,
    expire_views,
    guard_assignments,
    make_view,
    whole_copy,
)
from shardwise.engines.sharding.proxy import Effect, Operation
from shardwise.engines.sharding.shards import copy_changes


@dataclasses.dataclass(eq=False)
class Access:
    """Reads and writes one parameter as a whole, outside its unit's forward.

    `padded` is the parameter's shard, or an earlier one that an alias still holds.
    """

    shard: RowShard
    unit: Unit
    gatherer: Gatherer
    parallelism: Parallelism
    #: While a meta model is initialised, which must draw the numbers that it would without master weights.
    is_initialising: bool = True
    is_released: bool = False
    #: A master as it was before the edits since its last update, so that undoing them in 16 bits restores it.
    unedited: Tensor | None = None
    #: For each tensor that in one process would share the shard's memory, whether it still would.
    _sharers: list[Callable[[], bool]] = dataclasses.field(default_factory=list)
    #: Until the step, keeps the node of `view_as` alive: torch 2.9 reads it after it has dropped the view.
    node_holder: Tensor | None = None

    def gathered(self, padded: Tensor, *, differentiable: bool) -> Gathered:
        if self.is_released and padded is self.shard.padded:  # for a view that was taken before
            values = current(self.shard.parameter).data
            return Gathered(values.clone(), values.copy_, is_fleeting=True)
        read = functools.partial(
            self.read, padded, self.shard.original_dtype if self.is_initialising else None
        )
        whole = _DifferentiableGather.apply(self.shard.whole, self.shard, read) if differentiable else read()
        return Gathered(whole, functools.partial(self.write, padded), self.agree_on_edit)

    def read(self, padded: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        shard, activity = self.shard, f"reading '{self.shard.name}'"
        if shard.split is not None:
            return assemble(self.parallelism, shard.parameter, shard.unpadded(padded), activity, dtype)
        if padded is shard.padded and dtype is None and not self.is_released:
            return self.gatherer.read(self.unit, shard)
        self.parallelism.world.lockstep.barrier(activity)
        return shard.gather(padded, dtype or shard.parameter.dtype)

    @torch.no_grad()
    def write(self, padded: Tensor, whole: Tensor, *, exactly: bool = False) -> None:
        """Needs no other rank. Unless `exactly`, a master keeps its value where its rounding is written."""
        shard = self.shard
        whole = shard.own_slice(whole.detach())
        values, rows = shard.unpadded(padded), whole[shard.rows]
        if exactly or whole.dtype != shard.parameter.dtype:
            values.copy_(rows)
            self.unedited = None
        elif self.unedited is not None and padded is shard.padded:
            copy_changes(values.copy_(shard.unpadded(self.unedited)), rows)
        else:
            copy_changes(values, rows)
        if padded is shard.padded and self.unit.is_fetched:
            self.unit.finish_gather()
            shard.memory.copy_(whole)

    def gather_again(self) -> None:
        """After the parameter got another shard."""
        if self.unit.is_fetched:
            self.write(self.shard.padded, self.read(self.shard.padded))

    def agree_on_edit(self, whole: Tensor | None) -> None:
        """Call it first. Each rank keeps its own rows, so different values would leave a patchwork."""
        shard, name, lockstep = self.shard, self.shard.name, self.parallelism.world.lockstep
        if self.unedited is None and shard.padded.dtype != shard.parameter.dtype:
            self.unedited = shard.copy_of_shard(shard.padded)
        if lockstep.size == 1 or lockstep.same(
            f"writing to '{name}'", whole is None or checksum(whole).item()
        ):
            return
        text = (
            f"The ranks wrote different values to '{name}', of which each holds a shard. Write the same on all: "
            "seed them alike, or pass the values through engine.broadcast."
        )
        if self.parallelism.options.on_drift == "raise":
            raise ShardwiseError(f"{text} If the ranks differ on purpose, set on_drift='warn'.")
        warnings.warn(text, stacklevel=1)

    def holds(self, padded: Tensor) -> Callable[[], bool]:
        """Tells whether that is still the parameter's shard, without keeping it alive."""
        reference = weakref.ref(padded)
        return lambda: reference() is self.shard.padded and not self.is_released

    def note_sharing(self, padded: Tensor, other_holds: Callable[[], bool]) -> None:
        """Another tensor got a copy of `padded` through `data`. That is right if either lets go before a step."""
        holds = self.holds(padded)
        self._sharers = [*filter(operator.call, self._sharers), lambda: holds() and other_holds()]

    def refuse_shared_update(self) -> None:
        self.node_holder = None
        if self._sharers and self.shard.gradient is not None:
            if any(map(operator.call, self._sharers)):
                raise ShardwiseError(
                    f"An assignment to `data` asked that '{self.shard.name}' share its memory with another tensor, "
                    "which a shard cannot, so this step would change only one of them. To copy, assign "
                    "`data.clone()`. To tie, assign the parameter itself before prepare."
                )
            self._sharers = []


class ShardedParameter(ShardedWeight, DTensor):
    """Outside its unit's forward, as in `model.generate()` or a penalty, each use gathers it on demand."""

    __slots__ = ()
    __hash__ = object.__hash__  # Tensor's runs Python, and a step looks each parameter up many times
    _access: Access
    _layout: Any
    #: An alias's shard. The parameter's own is in its `RowShard`.
    _aliased: Tensor | None

    @classmethod
    def make(cls, access: Access, layout: Any, aliased: Tensor | None = None) -> "ShardedParameter":
        shard = access.shard
        made = internals.spread(shard.values if aliased is None else shard.unpadded(aliased), layout)
        if aliased is None:
            guard_assignments()
            made.requires_grad = shard.trainable
            internals.mark_as_parameter(made)
        made.__class__ = cls
        made._access, made._layout, made._aliased = access, layout, aliased
        return made

    @property
    def grad(self) -> Tensor | None:
        if self._access.is_released and (successor := current(self)) is not self:
            return successor.grad
        return self._access.shard.gradient if self._aliased is None else None

    @grad.setter
    def grad(self, gradient: Any) -> None:
        shard = self._access.shard
        if self._access.is_released and (successor := current(self)) is not self:
            successor.grad = gradient
        elif self._aliased is None and gradient is None:
            shard.drop_gradient()
        elif self._aliased is None:
            shard.gradient = self._assignable(gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __deepcopy__(self, memo: Any) -> Tensor:
        whole = memo[id(self)] = super().__deepcopy__(memo)
        if quantized.is_quantized(whole):  # whose marks hold its scales and its layer
            vars(quantized.as_codes(whole)).update(copy.deepcopy(vars(whole), memo))
        return whole

    def label(self) -> str:
        return f"'{self._access.shard.name}'"

    def graph_leaf(self) -> Tensor:
        """What stands for it in autograd's graph."""
        return self._access.shard.whole

    def alias(self) -> Tensor:
        return self.make(self._access, self._layout, self._padded)

    def gathered(self) -> Gathered:
        return self._access.gathered(self._padded, differentiable=self._aliased is None)

    def before_it_becomes_data(self) -> None:
        if self._aliased is None or self.device != self._access.shard.memory.device:
            return super().before_it_becomes_data()
        whole = self._access.read(self._aliased)
        give_memory(self, whole)
        memory = StorageWeakRef(whole.untyped_storage())
        return self._access.note_sharing(self._aliased, lambda: not memory.expired())

    def to_local(self, **_: Any) -> Tensor:
        return compat.local_tensor(self).detach()

    def set_(self, source: Any = None, *layout: Any) -> Tensor:
        """torch does not pass this method to `__torch_function__`."""
        if layout or not isinstance(source, Tensor):
            raise ShardwiseError(
                f"{self.label()} is sharded, and cannot be put on another storage. Use copy_."
            )
        self.data = source
        return self

    def full_tensor(self, **_: Any) -> Tensor:
        return self.clone()

    @property
    def _padded(self) -> Tensor:
        return self._access.shard.padded if self._aliased is None else self._aliased

    def _assignable(self, gradient: Tensor) -> Tensor:
        if isinstance(gradient, ShardedGradient) and gradient.pieces.belongs_to(self):
            return gradient
        if gradient.shape != self.shape:
            raise ShardwiseError(
                f"{self.label()} has the shape {tuple(self.shape)}, and cannot take a gradient of "
                f"the shape {tuple(gradient.shape)}."
            )
        return (
            gradient if type(gradient) is Tensor and not gradient.requires_grad else gradient.detach().clone()
        )

    def _hold(self, padded: Tensor) -> None:
        shard = self._access.shard
        if self._aliased is None:
            shard.hold(padded)
        else:
            self._aliased = padded
        internals.set_local(self, shard.values if self._aliased is None else shard.unpadded(padded))

    def assign(self, values: Tensor) -> None:
        access, shard = self._access, self._access.shard
        is_alias = isinstance(values, ShardedParameter) and values._access is access
        if is_alias and values._padded is self._padded:  # type: ignore[attr-defined]
            return
        if is_alias:
            access.agree_on_edit(None)
            self._hold(values._padded)  # type: ignore[attr-defined]
            if self._aliased is None:
                access.gather_again()
            return
        whole = values.detach() if type(values) is Tensor else whole_copy(values)
        access.agree_on_edit(whole)
        self._hold(padded := shard.copy_of_shard(self._padded))
        access.write(padded, whole)
        if type(values) is Tensor and not values.is_sparse:
            if self._aliased is None:
                origin = f"A tensor was assigned to the `data` of '{shard.name}'"
                Mirror(values, lambda: access.read(shard.padded), origin, access.holds(padded))
        elif isinstance(values, ShardedParameter):
            values._access.note_sharing(values._padded, access.holds(padded))
            access.note_sharing(padded, values._access.holds(values._padded))

    def _set_trainable(self, trainable: bool) -> None:
        shard = self._access.shard
        if self._aliased is not None:
            if trainable:
                raise ShardwiseError(
                    f"An alias of the sharded '{shard.name}' cannot require a gradient of its own. Make the new "
                    "parameter from a `clone()`, or reparametrize the model before prepare."
                )
            return
        shard.trainable = shard.whole.requires_grad = self.requires_grad = trainable

    def stand_in(self, effect: Effect) -> Tensor:
        """The whole tensor where there is one: in the unit's forward, and after `release`."""
        access, shard = self._access, self._access.shard
        if access.is_released:
            is_live_alias = effect >= Effect.LOCATES and self._aliased is shard.padded
            return current(shard.parameter).data if is_live_alias else current(self)
        is_whole = access.unit.running and shard.split is None and self._padded is shard.padded
        if effect < Effect.READS or not is_whole:
            return self
        return shard.whole if self._aliased is None else shard.whole.data

    def shortcut(self, operation: Operation) -> Any:
        access, name, (_, *args) = self._access, operation.name, operation.args
        if access.is_released:
            return NotImplemented
        if name in ("requires_grad=", "requires_grad_"):
            self._set_trainable(args[0] if args else operation.kwargs.get("requires_grad", True))
            return self if name == "requires_grad_" else None
        if name == "register_post_accumulate_grad_hook" and self.requires_grad:
            handle = RemovableHandle(access.shard.accumulation_hooks)
            access.shard.accumulation_hooks[handle.id], access.parallelism.hooks.are_any = args[0], True
            return handle
        if name == "register_hook":
            handle = operation.run()
            access.shard.follow_hooks()
            return handle
        if (
            name == "view_as" and args and args[0] is self
        ):  # by which torch finds a leaf's node, for multi-grad hooks
            whole = self.gathered().whole
            access.node_holder = whole.flatten()[:0].clone()
            make_view(whole, self.gathered, whole.detach())
            return whole
        if name == "copy_" and args and type(args[0]) is Tensor and args[0].shape == self.shape:
            expire_views()
            access.agree_on_edit(args[0])
            access.write(self._padded, args[0])  # load_state_dict needs no gather
            return self
        return super().shortcut(operation)

    def _edit_shards(self, operation: Operation) -> bool:
        """Update each element from those of tensors that are cut alike, as an average does, if that is the call."""
        access, tensors = self._access, operation.tensors
        if not all(map(self._is_cut_like, tensors)):
            return False
        if torch.is_grad_enabled() and any(one.requires_grad for one in tensors):
            return False
        options = access.parallelism.options
        if access.unit.is_fetched or options.find_unused_parameters or options.on_drift != "raise":
            return False
        numbers = [
            one
            for one in compat.tree_leaves((operation.args, operation.kwargs))
            if not isinstance(one, Tensor)
        ]
        access.parallelism.world.lockstep.note(
            f"writing to {self.label()}",
            repr(numbers).encode(),
            lambda *_: f"The ranks wrote different values to {self.label()}. Write the same on all.",
        )
        expire_views()
        operation.map(lambda one: one.to_local().data if isinstance(one, ShardedParameter) else one).run()
        return True

    def _is_cut_like(self, other: Tensor) -> bool:
        if type(other) is not ShardedParameter or other._access.is_released:
            return False
        own, shard = self._access.shard, other._access.shard
        is_plain = shard.split is None and other._padded.dtype == other.dtype  # and no master
        cuts = [(one.ranks, one.shape, one.padded.device) for one in (own, shard)]
        return is_plain and cuts[0] == cuts[1]

    @classmethod
    def compute(cls, operation: Operation) -> Any:
        if operation.function is torch.autograd.grad:
            raise ShardwiseError(
                "Sharded parameters are not in the graph, so torch.autograd.grad cannot differentiate by them. "
                "Use engine.backward(loss, inputs=...) and read their `grad`, or use engine 'sharded_ddp'."
            )
        inputs = operation.kwargs.get("inputs") or ()
        if operation.function is torch.autograd.backward and any(isinstance(one, cls) for one in inputs):
            leaves = [one.graph_leaf() if isinstance(one, cls) else one for one in inputs]
            return torch.autograd.backward(*operation.args, **operation.kwargs | {"inputs": leaves})
        if operation.writes_each_element and not operation.is_over_lists:
            target = operation.tensors[0]
            if isinstance(target, cls) and target._edit_shards(operation):
                return operation.args[0]
        return call_on_whole(operation)


def before_loading(
    accesses: Mapping[Tensor, Access],
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    how: Any,
    *_: object,
) -> None:
    """Refuses what `load_state_dict` would, which turns an error in a copy into its own and goes on."""
    for name, parameter in compat.own_parameters(module).items():
        access, values = accesses.get(parameter), state.get(prefix + name)
        if access is None or values is None:
            continue
        if how.get("assign_to_params_buffers"):
            raise ShardwiseError(
                f"assign=True would put a whole tensor in place of the sharded '{access.shard.name}', and no "
                "optimizer would train it. Leave that argument out."
            )
        is_whole = type(values) in (Tensor, nn.Parameter) and values.shape == parameter.shape
        access.agree_on_edit(values if is_whole else None)
        if is_whole and access.shard.padded.dtype != parameter.dtype:  # no bit of the old master stays
            access.write(access.shard.padded, values, exactly=True)


class _DifferentiableGather(torch.autograd.Function):
    """Sends the gradient of a gathered copy the way that its unit's own gradients go."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, shard: RowShard, read: Callable[[], Tensor]) -> Tensor:
        ctx.shard = shard
        return read()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.shard.as_own(gradient), None, None
