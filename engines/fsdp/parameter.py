"""Sharded parameters that user code can still treat as whole ones."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.hooks import RemovableHandle

from shardwise.engines import compat
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.compat.assignment import give_memory
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.fsdp.access import Access
from shardwise.engines.modules.replaced import current
from shardwise.engines.sharding.gradient import ShardedGradient
from shardwise.engines.sharding.on_demand import (
    Gathered,
    GatheredOnDemand,
    call_on_whole,
    converts_nothing,
    dispatch_on_whole,
    expire_views,
    function_name,
    reads_only_metadata,
)


class ShardedParameter(DTensor, GatheredOnDemand):
    """Outside its unit's forward, as in `model.generate()` or a penalty, each use gathers it on demand.

    `data` and `detach()` give an alias of this class, which shares the shard until `data` is assigned.
    """

    __slots__ = ()
    _access: Access
    _layout: Any
    #: An alias's shard. The parameter's own is its member's.
    _aliased: Tensor | None

    @classmethod
    def make(cls, access: Access, layout: Any, aliased: Tensor | None = None) -> "ShardedParameter":
        member = access.member
        made = internals.spread(member.values if aliased is None else member.unpadded(aliased), layout)
        if aliased is None:
            made.requires_grad = member.trainable
            internals.mark_as_parameter(made)
        made.__class__ = cls
        made._access, made._layout, made._aliased = access, layout, aliased
        return made

    @property
    def grad(self) -> Tensor | None:
        if self._access.is_released and (successor := current(self)) is not self:
            return successor.grad
        return self._access.member.gradient if self._aliased is None else None

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        member = self._access.member
        if self._access.is_released and (successor := current(self)) is not self:
            successor.grad = gradient
        elif self._aliased is None:
            member.gradient = None if gradient is None else self._assignable(gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def __tensor_flatten__(self) -> Any:
        """Hidden, or `Module.to` would swap this object's contents for those of an alias."""
        raise AttributeError("__tensor_flatten__")

    def gathered(self) -> Gathered:
        return self._access.gathered(self._padded, differentiable=self._aliased is None)

    def before_it_becomes_data(self) -> None:
        if self._aliased is None or self.device != self._access.member.memory.device:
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
                f"'{self._access.member.name}' is sharded, and cannot be put on another storage. Use copy_."
            )
        self.data = source
        return self

    def full_tensor(self, **_: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ShardwiseError(
            "This rank holds only a shard of the model, so saving or copying it would lose the rest. "
            "Use engine.save(...) or engine.full_state_dict(model), on all ranks."
        )

    def __deepcopy__(self, memo: Any) -> Tensor:
        if self._aliased is not None:
            return self.clone()
        copy = nn.Parameter(self.detach().clone(), self.requires_grad)
        vars(copy).update(marks_of(self))
        return copy

    @property
    def _padded(self) -> Tensor:
        return self._access.member.padded if self._aliased is None else self._aliased

    def _assignable(self, gradient: Tensor) -> Tensor:
        if isinstance(gradient, ShardedGradient) and gradient.pieces.belongs_to(self):
            return gradient
        if gradient.shape != self.shape:
            raise ShardwiseError(
                f"'{self._access.member.name}' has the shape {tuple(self.shape)}, and cannot take a gradient of "
                f"the shape {tuple(gradient.shape)}."
            )
        return (
            gradient if type(gradient) is Tensor and not gradient.requires_grad else gradient.detach().clone()
        )

    def _hold(self, padded: Tensor) -> None:
        member = self._access.member
        if self._aliased is None:
            member.hold(padded)
        else:
            self._aliased = padded
        internals.set_local(self, member.values if self._aliased is None else member.unpadded(padded))

    def _assign(self, values: Tensor) -> None:
        """`self.data = values`, after which the aliases that were taken before keep the old values."""
        access, member = self._access, self._access.member
        is_alias = isinstance(values, ShardedParameter) and values._access is access
        if is_alias and values._padded is self._padded:  # type: ignore[attr-defined]
            return
        if values.shape != self.shape or values.dtype != self.dtype or values.is_meta:
            raise ShardwiseError(
                f"'{member.name}' was {tuple(self.shape)} {self.dtype} at prepare and cannot become "
                f"{tuple(values.shape)} {values.dtype} on {values.device}, which would not fit its shard. Resize, "
                "cast and move the model before prepare, or after engine.release(model)."
            )
        if is_alias:
            access.agree_on_edit(None)
            self._hold(values._padded)  # type: ignore[attr-defined]
            if self._aliased is None:
                access.gather_again()
            return
        whole = (
            values.detach()
            if type(values) is Tensor
            else call_on_whole(Tensor.clone, (values,), None).detach()
        )
        access.agree_on_edit(whole)
        self._hold(padded := member.copy_of_shard(self._padded))
        access.write(padded, whole)
        if isinstance(values, ShardedParameter):
            values._access.note_sharing(values._padded, access.holds(padded))
            access.note_sharing(padded, values._access.holds(values._padded))

    def _set_trainable(self, trainable: bool) -> None:
        member = self._access.member
        if self._aliased is not None:
            if trainable:
                raise ShardwiseError(
                    f"An alias of the sharded '{member.name}' cannot require a gradient of its own. Make the new "
                    "parameter from a `clone()`, or reparametrize the model before prepare."
                )
            return
        member.trainable = member.whole.requires_grad = self.requires_grad = trainable

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, first, kwargs = function_name(func), args[0] if args else None, kwargs or {}
        if isinstance(first, cls) and not first._access.is_released:
            with compat.without_subclass_overrides():
                if (result := first._without_gathering(func, name, args, kwargs)) is not NotImplemented:
                    return result
        if func is torch.autograd.grad:
            raise ShardwiseError(
                "Sharded parameters are not in the graph, so torch.autograd.grad cannot differentiate by them. "
                "Use engine.backward(loss, inputs=...) and read their `grad`, or use engine 'sharded_ddp'."
            )
        if func is torch.autograd.backward and any(
            isinstance(one, cls) for one in kwargs.get("inputs") or ()
        ):
            inputs = [one._graph_leaf() if isinstance(one, cls) else one for one in kwargs["inputs"]]
            return func(*args, **kwargs | {"inputs": inputs})
        leaves, structure = compat.tree_flatten((args, kwargs))
        stand_ins = [leaf._stand_in() if isinstance(leaf, cls) else leaf for leaf in leaves]
        if any(new is not old for new, old in zip(stand_ins, leaves, strict=True)):
            args, kwargs = compat.tree_unflatten(stand_ins, structure)
            return func(*args, **kwargs)
        if reads_only_metadata(func):
            with compat.without_subclass_overrides():
                return func(*args, **kwargs)
        return call_on_whole(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # as autograd does to what it saves
            return cls.make(args[0]._access, args[0]._layout, args[0]._padded)
        return dispatch_on_whole(func, args, kwargs)

    def _without_gathering(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a call with this tensor as its first argument, or `NotImplemented`."""
        access = self._access
        if name in ("requires_grad=", "requires_grad_"):
            self._set_trainable(args[1] if len(args) > 1 else kwargs.get("requires_grad", True))
            return self if name == "requires_grad_" else None
        if name == "_has_compatible_shallow_copy_type":  # `Module.to` asks before it assigns `data`
            return True
        if name == "register_post_accumulate_grad_hook" and self.requires_grad:
            handle = RemovableHandle(access.member.accumulation_hooks)
            access.member.accumulation_hooks[handle.id] = args[1]
            access.follow_hooks()
            return handle
        if reads_only_metadata(func):
            result = func(*args, **kwargs)
            if name == "register_hook":
                access.follow_hooks()
            return result
        if name in ("detach", "data"):
            return self.make(access, self._layout, self._padded)
        if converts_nothing(func, args, kwargs):
            return self
        if self._stand_in() is not self:
            return NotImplemented
        if name == "data=":
            expire_views()
            return self._assign(args[1])
        if name == "copy_" and type(args[1]) is Tensor and args[1].shape == self.shape:
            expire_views()
            access.agree_on_edit(args[1])
            access.write(self._padded, args[1])  # load_state_dict needs no gather
            return self
        return NotImplemented

    def _graph_leaf(self) -> Tensor:
        return current(self) if self._access.is_released else self._access.member.whole

    def _stand_in(self) -> Tensor:
        """The whole tensor where there is one: in the unit's forward, and after `release`."""
        access, member = self._access, self._access.member
        if access.is_released:
            return current(self)
        if not access.unit.running or member.split is not None or self._padded is not member.padded:
            return self
        return member.whole if self._aliased is None else member.whole.data


def marks_of(parameter: Tensor) -> dict[str, Any]:
    """Attributes such as a user's `no_weight_decay`."""
    return {name: value for name, value in vars(parameter).items() if not name.startswith("_")}
