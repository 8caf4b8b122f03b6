"""The tensor that holds a slice of the sequence and stands for the whole, and its slow, right way."""

import math
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.batch.labels import Site
from shardwise.engines.compat.frames import is_autograd_asking, running_checkpoints
from shardwise.engines.context_parallel import functions
from shardwise.engines.context_parallel.cuts import Cut
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.dimensions import SIZES
from shardwise.engines.sharding.proxy import Operation, Proxy, tensors_among

#: Gathering a tensor of this size is worth a warning.
_LARGE_BYTES = 32 * 2**20
_warned: dict[Any, Any] = {}

#: By the storage of a slice: for each view that was taken of its gathered copy, the copy, a tensor that shares its
#: version counter, that version, and the line.
_views: weakref.WeakKeyDictionary[Any, list[tuple[weakref.ref[Tensor], Tensor, int, Site]]]
_views = weakref.WeakKeyDictionary()


class Sliced(Proxy):
    """Autograd and the memory know only this rank's positions. Python sees the whole shape."""

    cut: Cut
    #: Computes an operation from the slices, or returns `NotImplemented`.
    rule: ClassVar[Callable[[Operation], Any]]

    def shortcut(self, operation: Operation) -> Any:
        name = operation.name
        if name in SIZES and not is_autograd_asking():
            shape = self.cut.resized(self.shape, self.cut.whole_size)
            if name in ("numel", "nelement"):
                return math.prod(shape)
            dim = 0 if name == "__len__" else [*operation.args[1:], *operation.kwargs.values(), None][0]
            return shape if dim is None else shape[dim]
        if name == "__repr__":
            chunks = " and ".join(f"{one.start}:{one.stop}" for one in self.cut.chunks())
            return f"Sliced(positions {chunks} of {self.cut.length} in dim {self.cut.dim}, {own(self)})"
        if name == "data_ptr" and self.is_cuda and (call := functions.running()) is not None:
            raise functions.refusal(call.name, "hands a slice of a sequence to a kernel")
        return NotImplemented

    @classmethod
    def compute(cls, operation: Operation) -> Any:
        slices = [one for one in operation.tensors if isinstance(one, Sliced)]
        if compat.saved_tensor_hook():
            _recompute_on_slices()
        call = functions.running()
        if call is not None and call.is_whole:
            return _in_whole_call(call, operation)
        # Autograd gives a function's backward, and a reentrant checkpoint, the gradients of this rank's positions.
        if compat.in_backward() and (operation.name == "backward" or (call is not None and not call.args)):
            with torch.enable_grad():  # so that they keep their places in the graph
                operation = operation.map(own)
            return operation.run()
        if operation.name == "data=":
            raise _not_whole("Assigning a sliced sequence's data")
        if operation.function is torch.autograd.grad:
            if any(isinstance(one, Sliced) for one in tensors_among(operation.argument(1, "inputs"))):
                raise _not_whole("A gradient with respect to a sliced sequence")
            return on_whole_tensors(operation)
        if _views:
            _refuse_stale_views(slices, operation)
        try:
            result = cls.rule(operation) if all(all(one.cut.counts) for one in slices) else NotImplemented
            return on_whole_tensors(operation) if result is NotImplemented else result
        except functions.MixingError:
            if call is None or not call.make_whole(_gather):
                raise
        return _in_whole_call(call, operation)

    def as_saved(self) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """What a checkpoint keeps, and the way back. The first run gets this very tensor, with its batch's label."""
        cut, first = self.cut, [self]

        def restore(plain: Tensor) -> Tensor:
            return first.pop() if first else sliced(plain.as_subclass(Tensor), cut)

        return own(self), restore

    def __reduce_ex__(self, protocol: Any) -> Any:
        return whole(self.detach()).__reduce_ex__(protocol)


class _OnSlices:
    """Gives a recomputation its sliced arguments again, which a hook on saved tensors returns as plain ones."""

    def __init__(self, function: Callable[..., Any], arguments: Iterable[Any]) -> None:
        self._function = function
        self._cuts = [one.cut if isinstance(one, Sliced) else None for one in arguments]

    def __call__(self, *given: Any) -> Any:
        cuts = [None] * (len(given) - len(self._cuts)) + self._cuts
        return self._function(*map(self._restore, given, cuts))

    @staticmethod
    def _restore(value: Any, cut: Cut | None) -> Any:
        if cut is None or isinstance(value, Sliced):
            return value
        is_own = value.shape[cut.dim] == cut.own_size  # `save_on_cpu` keeps the whole
        return sliced(value.as_subclass(Tensor) if is_own else cut.take(value), cut)


def _recompute_on_slices() -> None:
    for holder, name, arguments in running_checkpoints():
        if isinstance(function := getattr(holder, name), _OnSlices):
            return  # and so are those around it
        setattr(holder, name, _OnSlices(function, arguments))


def own(value: Any) -> Any:
    """The plain tensor of this rank's positions, for a `Sliced`."""
    if not isinstance(value, Sliced):
        return value
    with compat.without_subclass_overrides():
        return value.as_subclass(Tensor)


def sliced(tensor: Any, cut: Cut) -> Any:
    """Turns a new plain tensor into a `Sliced`. If a hook may have saved it, that keeps the plain one."""
    if compat.saved_tensor_hook():
        tensor = tensor.as_subclass(Tensor) if tensor.requires_grad else tensor.detach()
    assert tensor.shape[cut.dim] == cut.own_size, (tensor.shape, cut)
    tensor.__class__, tensor.cut = Sliced, cut
    return tensor


def whole(value: Any) -> Any:
    """All ranks of the group must call, for a `Sliced`."""
    if isinstance(value, Sliced):
        _refuse_mixing_inside_function()
    return _gather(value)


def summed(tensor: Sliced, dims: list[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
    """Over dimensions among which are the positions. All ranks of the group must call."""
    _refuse_mixing_inside_function()
    return tensor.cut.group.sum(own(tensor).sum(dims, keepdim, dtype=dtype))


def piece(tensor: Tensor, cut: Cut) -> Tensor:
    """This rank's positions of any tensor. One that is broadcast along them stays as it is."""
    if isinstance(tensor, Sliced) and tensor.cut == cut:
        return own(tensor)
    if (size := tensor.shape[cut.dim]) not in (1, cut.whole_size):
        raise ShardwiseError(
            f"A tensor of shape {tuple(tensor.shape)} meets a sequence of {cut.whole_size} positions in dimension "
            f"{cut.dim} ({Site.here()}). Under context_parallel all tensors show their whole shape. If code that "
            "torch cannot see into, such as an extension, has made this one of a slice, use torch's operations."
        )
    return whole(tensor) if size == 1 else cut.take(whole(tensor))


def on_slices(operation: Operation, cut: Cut, dims: Iterable[int | None]) -> Any:
    """The plain result. `dims` says where each of the operation's tensors has the positions, if it has them."""
    places = iter(dims)

    def local(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return whole(value) if (dim := next(places, None)) is None else piece(value, cut.at(dim))

    return operation.map(local).run()


def on_whole_tensors(operation: Operation) -> Any:
    slices = {id(one): one for one in operation.tensors if isinstance(one, Sliced)}
    copies = {key: whole(one) for key, one in slices.items()}
    written = set(map(id, operation.written))
    counters = {key: _version_counter(one) for key, one in copies.items()}
    result = operation.map(lambda value: copies.get(id(value), value)).run()
    dense = [one for one in tensors_among(result) if type(one) is Tensor and not one.is_sparse]
    for key, copy in copies.items():
        tensor, (counter, version) = slices[key], counters[key]
        if copy.nbytes >= _LARGE_BYTES and copy.requires_grad:
            site = Site.here()
            warnings.warn_explicit(
                f"'{operation.stem}' is not known to treat each position by itself, so context_parallel gathers "
                "the whole sequence for it on every rank. The result is right, and saves no memory here.",
                UserWarning,
                site.code.co_filename,
                site.line,
                registry=_warned,
            )
        if key in written or compat.version(counter) != version:
            own(tensor).copy_(tensor.cut.take(copy))
            result = tensor if result is copy else result
        elif any(one.untyped_storage() is copy.untyped_storage() for one in dense):
            view = weakref.ref(copy), counter, version, Site.here()
            _views.setdefault(tensor.untyped_storage(), []).append(view)
    return result


def _version_counter(tensor: Tensor) -> tuple[Tensor, int]:
    """Tells of writes to the tensor without keeping its memory."""
    with torch.inference_mode(False):
        counter = tensor.detach()
        counter.data = tensor.new_empty(0)
    return counter, compat.version(counter)


def _refuse_stale_views(slices: list[Sliced], operation: Operation) -> None:
    for tensor in slices:
        for copy, counter, version, site in _views.get(tensor.untyped_storage(), ()):
            is_written = operation.writes and tensor is operation.args[0] and copy() is not None
            if is_written or compat.version(counter) != version:
                raise ShardwiseError(
                    f"A view across the positions of a sequence ({site}) is a copy under context_parallel, and "
                    "either it or its source is changed in place. Clone the view, or assign to an index."
                )


def _not_whole(what: str) -> ShardwiseError:
    """For what names a tensor's place in the graph or in memory, which a gathered copy does not have."""
    return ShardwiseError(
        f"{what} ({Site.here()}) would cover one rank's positions under context_parallel. Use the tensor "
        "that was given to the model or to split_sequence, which is whole."
    )


def _gather(value: Any) -> Any:
    return value.cut.gather(own(value)) if isinstance(value, Sliced) else value


def _in_whole_call(call: functions.FunctionCall, operation: Operation) -> Any:
    if any(isinstance(one, Sliced) for one in operation.written):
        raise functions.refusal(call.name, "mixes the positions of a sequence and changes it in place")
    return operation.map(lambda value: call.gathered(value, _gather)).run()


def _refuse_mixing_inside_function() -> None:
    """Its backward would mix the gradients of this rank's positions alone."""
    if (call := functions.running()) is not None and call.is_differentiated:
        raise functions.refusal(call.name, "mixes the positions of a sequence")
