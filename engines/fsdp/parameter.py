"""Sharded parameters that user code can still treat as whole ones."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.hooks import RemovableHandle

from shardwise.engines import compat
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.compat.subclasses import give_memory
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.fsdp.access import Access
from shardwise.engines.modules.replaced import current
from shardwise.engines.sharding.gradient import ShardedGradient
from shardwise.engines.sharding.on_demand import (
    Gathered,
    ShardedWeight,
    call_on_whole,
    expire_views,
    guard_assignments,
    whole_copy,
)
from shardwise.engines.sharding.proxy import Effect, Operation


class ShardedParameter(ShardedWeight, DTensor):
    """Outside its unit's forward, as in `model.generate()` or a penalty, each use gathers it on demand."""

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
            guard_assignments()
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

    def label(self) -> str:
        return f"'{self._access.member.name}'"

    def alias(self) -> Tensor:
        return self.make(self._access, self._layout, self._padded)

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
                f"{self.label()} is sharded, and cannot be put on another storage. Use copy_."
            )
        self.data = source
        return self

    def full_tensor(self, **_: Any) -> Tensor:
        return self.clone()

    @property
    def _padded(self) -> Tensor:
        return self._access.member.padded if self._aliased is None else self._aliased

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
        member = self._access.member
        if self._aliased is None:
            member.hold(padded)
        else:
            self._aliased = padded
        internals.set_local(self, member.values if self._aliased is None else member.unpadded(padded))

    def assign(self, values: Tensor) -> None:
        access, member = self._access, self._access.member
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

    def stand_in(self, effect: Effect) -> Tensor:
        """The whole tensor where there is one: in the unit's forward, and after `release`."""
        access, member = self._access, self._access.member
        if access.is_released:
            return current(self)
        is_whole = access.unit.running and member.split is None and self._padded is member.padded
        if effect < Effect.READS or not is_whole:
            return self
        return member.whole if self._aliased is None else member.whole.data

    def shortcut(self, operation: Operation) -> Any:
        access, name, (_, *args) = self._access, operation.name, operation.args
        if access.is_released:
            return NotImplemented
        if name in ("requires_grad=", "requires_grad_"):
            self._set_trainable(args[0] if args else operation.kwargs.get("requires_grad", True))
            return self if name == "requires_grad_" else None
        if name == "register_post_accumulate_grad_hook" and self.requires_grad:
            handle = RemovableHandle(access.member.accumulation_hooks)
            access.member.accumulation_hooks[handle.id] = args[0]
            access.follow_hooks()
            return handle
        if name == "register_hook":
            handle = operation.run()
            access.follow_hooks()
            return handle
        if name == "copy_" and args and type(args[0]) is Tensor and args[0].shape == self.shape:
            expire_views()
            access.agree_on_edit(args[0])
            access.write(self._padded, args[0])  # load_state_dict needs no gather
            return self
        return super().shortcut(operation)

    @classmethod
    def compute(cls, operation: Operation) -> Any:
        if operation.function is torch.autograd.grad:
            raise ShardwiseError(
                "Sharded parameters are not in the graph, so torch.autograd.grad cannot differentiate by them. "
                "Use engine.backward(loss, inputs=...) and read their `grad`, or use engine 'sharded_ddp'."
            )
        inputs = operation.kwargs.get("inputs") or ()
        if operation.function is torch.autograd.backward and any(isinstance(one, cls) for one in inputs):
            leaves = [one._access.member.whole if isinstance(one, cls) else one for one in inputs]
            return torch.autograd.backward(*operation.args, **operation.kwargs | {"inputs": leaves})
        return call_on_whole(operation)
