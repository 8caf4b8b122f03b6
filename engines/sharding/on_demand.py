"""Runs any torch function on sharded tensors as if they were whole.

User code reads and edits weights and gradients in ways that no engine can list: a penalty over
`model.parameters()`, `torch.nn.utils.clip_grad_norm_`, `weight.grad[0] = 0`. Such a call gathers its sharded
arguments, runs on the whole tensors, and writes them back whether or not it is known to change them. It is slow
and it is right, and all ranks must make it together.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.compat.subclasses import before_data_is_assigned
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.mirrors import Mirror
from shardwise.engines.sharding.proxy import Effect, Operation, Proxy


class _Clock:
    """Advances, on all ranks alike, whenever the values behind some sharded tensor may have changed."""

    now = 0


def expire_views() -> None:
    """Make every view that was taken of a sharded tensor gather again before its next use."""
    _Clock.now += 1


class Gathered:
    """A whole copy of a sharded tensor, and the way back.

    `write_back` follows every call, because kernels and collectives write without a trace. `before_edit` comes
    first if the call is known to have written. A copy `is_fleeting` if nothing would tell of a change to its source.
    """

    def __init__(
        self,
        whole: Tensor,
        write_back: Callable[[Tensor], object],
        before_edit: Callable[[Tensor], None] | None = None,
        *,
        is_fleeting: bool = False,
    ) -> None:
        self.is_fleeting = is_fleeting
        self.whole, self._write_back, self._before_edit = whole, write_back, before_edit
        self._version, self._shape = compat.version(whole), whole.shape

    @property
    def was_written(self) -> bool:
        return compat.version(self.whole) != self._version

    @torch.no_grad()
    def flush(self, *, edited: bool = False) -> None:
        if self.whole.shape != self._shape:
            raise ShardwiseError(
                f"A sharded tensor of shape {tuple(self._shape)} cannot become {tuple(self.whole.shape)} in place. "
                "Reshape it before prepare, or after engine.release(model)."
            )
        if edited or self.was_written:
            self._version = compat.version(self.whole)
            expire_views()
            if self._before_edit is not None:
                self._before_edit(self.whole)
        self._write_back(self.whole)

    def refill(self, fresh: "Gathered") -> None:
        """Take the values of a later gather, in the memory that views refer to."""
        self.whole.data.copy_(fresh.whole.data)
        self._write_back, self._before_edit = fresh._write_back, fresh._before_edit
        self.is_fleeting = fresh.is_fleeting


class GatheredOnDemand(Proxy):
    """A tensor that no rank holds whole. Call `guard_assignments` before the first is made."""

    __slots__ = ()

    def gathered(self) -> Gathered:
        raise NotImplementedError

    def alias(self) -> Tensor:
        """What `data` and `detach()` give: a tensor of this class on the same shard."""
        raise NotImplementedError

    def assign(self, values: Tensor) -> None:
        """`self.data = values`, after which the aliases that were taken before keep the old values."""
        raise NotImplementedError

    def label(self) -> str:
        return "A sharded tensor"

    def shortcut(self, operation: Operation) -> Any:
        if operation.name == "_has_compatible_shallow_copy_type":  # `Module.to` asks before it assigns `data`
            return True
        if operation.effect is Effect.ALIASES:
            return self.alias()
        if operation.effect is not Effect.ASSIGNS:
            return self if operation.converts_nothing else NotImplemented
        values = operation.args[1]
        if (values.shape, values.dtype, values.is_meta) != (self.shape, self.dtype, False):
            raise ShardwiseError(
                f"{self.label()} was {tuple(self.shape)} {self.dtype} at prepare and cannot become "
                f"{tuple(values.shape)} {values.dtype} on {values.device}, which would not fit its shard. Resize, "
                "cast and move the model before prepare, or after engine.release(model)."
            )
        expire_views()
        return None if values is self else self.assign(values)

    @classmethod
    def compute(cls, operation: Operation) -> Any:
        return call_on_whole(operation)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For an operator that no Python function announced, as most of torch.distributed's are."""
        operation = Operation(func, args, kwargs)
        if operation.effect is Effect.ALIASES:  # as autograd does to what it saves
            return args[0].alias()
        if not operation.is_collective and (func.is_view or operation.effect is Effect.WRITES):
            raise ShardwiseError(
                f"{func} was called on a sharded tensor from outside Python, and no rank holds that tensor whole. "
                "Pass it a `clone()`, taken on all ranks, or use engine 'ddp'."
            )
        return call_on_whole(operation)

    @property
    def __tensor_flatten__(self) -> Any:
        """Hidden, or `Module.to` would swap a DTensor's contents for those of an alias."""
        raise AttributeError("__tensor_flatten__")

    def before_it_becomes_data(self) -> None:
        """Of a plain tensor, which would get a shape and no memory, and crash the next kernel."""
        raise ShardwiseError(
            "A whole tensor cannot share the memory of a sharded one, as `whole.data = sharded` asks. "
            "Assign `sharded.data.clone()`, or use `whole.data.copy_(sharded)`."
        )


class ShardedWeight(GatheredOnDemand):
    """A parameter, or an alias of one. It can be copied, by all ranks, but one rank cannot save it."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ShardwiseError(
            "This rank holds only a shard of the model, so saving it would lose the rest. "
            "Use engine.save(...) or engine.full_state_dict(model), on all ranks."
        )

    def __deepcopy__(self, memo: Any) -> Tensor:
        whole = self.detach().clone()
        if isinstance(self, nn.Parameter):
            whole = nn.Parameter(whole, self.requires_grad)
            vars(whole).update(marks_of(self))
        return whole


def marks_of(parameter: Tensor) -> dict[str, Any]:
    """Attributes such as a user's `no_weight_decay`."""
    return {name: value for name, value in vars(parameter).items() if not name.startswith("_")}


def mark_as_gathered_copy(parameter: Tensor) -> None:
    vars(parameter)["_is_gathered_copy"] = True


def is_gathered_copy(parameter: Tensor) -> bool:
    """Whether it is what a unit's forward sees of a sharded parameter."""
    return "_is_gathered_copy" in vars(parameter)


def guard_assignments() -> None:
    before_data_is_assigned(_before_assignment)


def _before_assignment(target: Tensor, source: Tensor) -> None:
    if isinstance(source, GatheredOnDemand) and not isinstance(target, GatheredOnDemand):
        source.before_it_becomes_data()


class _Source:
    """A whole copy of a sharded tensor, and the way to a newer one."""

    def __init__(self, gather: Callable[[], Gathered], copy: Gathered | None = None) -> None:
        self._gather, self.as_of = gather, _Clock.now if copy is None else None
        with compat.outside_inference_mode():
            self.copy = copy or gather()

    def catch_up(self) -> None:
        if self.as_of != _Clock.now or self.copy.is_fleeting:
            with torch.no_grad(), compat.outside_inference_mode():
                self.copy.refill(self._gather())
            self.as_of = _Clock.now

    def mirror(self, origin: str) -> Mirror:
        gather = self._gather
        return Mirror(self.copy.whole, lambda: gather().whole, origin)


def make_view(tensor: Any, gather: Callable[[], Gathered], whole: Tensor) -> None:
    """Make a plain view of `whole` one of a sharded tensor, which is gathered into `whole` before each use."""
    tensor.__class__, tensor.source = _LiveView, _Source(gather, Gathered(whole, lambda _: None))


def whole_copy(tensor: Tensor) -> Tensor:
    return call_on_whole(Operation(Tensor.clone, (tensor,))).detach()


def call_on_whole(operation: Operation) -> Any:
    name = operation.name
    if name == "data":  # as `detach`, whose changes can be seen
        operation = Operation(Tensor.detach, operation.args)
    if operation.is_collective and ("send" in name or "recv" in name):
        raise ShardwiseError(
            f"No rank holds this tensor whole, so it cannot go through torch.distributed's {name}. "
            "Take a `clone()` of it on all ranks, and use that."
        )
    if operation.is_over_lists:  # which would otherwise be gathered all at once
        return operation.run_one_by_one()
    sources: dict[int, _Source] = {}

    def unwrap(value: Any) -> Any:
        if isinstance(value, _LiveView):
            sources[id(value)] = value.source
            value.source.catch_up()
        elif isinstance(value, GatheredOnDemand):
            if id(value) not in sources:
                sources[id(value)] = _Source(value.gathered)
            return sources[id(value)].copy.whole
        return value

    def wrap(value: Any) -> Any:
        if isinstance(value, numpy.ndarray) and name in ("numpy", "__array__") and not value.flags.owndata:
            value.flags.writeable = False  # nothing would tell of a write
            for source in sources.values():
                source.mirror("A sharded tensor was shown to NumPy")
            return value.view(_ReadOnlyArray)
        if type(value) is not Tensor or value.layout != torch.strided or not value.numel():
            return value
        for key, source in sources.items():
            if value is source.copy.whole and name.endswith("_"):
                return next(one for one in operation.tensors if id(one) == key)
            if value.untyped_storage().data_ptr() == source.copy.whole.untyped_storage().data_ptr():
                view = value.as_subclass(_LiveView)
                view.source = source
                return view
        return value

    with compat.without_subclass_overrides():
        result = operation.map(unwrap).run()
        for work in compat.tree_leaves(result) if operation.is_collective else ():
            if isinstance(work, dist.Work | torch.ScriptObject):
                cast(dist.Work, work).wait()
        _write_back(sources, set(map(id, operation.written)))
        for source in sources.values() if name == "__dlpack__" else ():
            source.mirror("A sharded tensor was exported through DLPack").kept = source.copy.whole
        is_plain = isinstance(result, Tensor | tuple | list | numpy.ndarray)
        return compat.tree_map(wrap, result) if is_plain else result


def _write_back(sources: dict[int, _Source], targets: set[int]) -> None:
    edited = [source for key, source in sources.items() if key in targets or source.copy.was_written]
    # The edited ones go last, since another copy of the same tensor would undo the edit.
    for source in dict.fromkeys(sources.values()):
        if source not in edited:
            source.copy.flush()
    for source in dict.fromkeys(edited):
        source.copy.flush(edited=True)
        source.as_of = _Clock.now


class _LiveView(Proxy):
    """A view of a gathered tensor, so that `weight[0].zero_()` reaches the shards too, now or steps later."""

    source: _Source

    @classmethod
    def compute(cls, operation: Operation) -> Any:
        return call_on_whole(operation)


class _ReadOnlyError(ShardwiseError, ValueError):
    """NumPy's own error is a ValueError too."""


class _ReadOnlyArray(numpy.ndarray[Any, Any]):
    """Says why an assignment fails. What is computed or pickled from it is a plain array."""

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self.flags.writeable:
            raise _ReadOnlyError(
                "This array is a gathered copy of a sharded tensor, so it is read-only. Edit the tensor itself."
            )
        super().__setitem__(key, value)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return numpy.asarray(array)[()] if array.ndim == 0 else numpy.asarray(array)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return numpy.asarray(self).__reduce_ex__(protocol)
