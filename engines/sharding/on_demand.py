"""Runs any torch function on sharded tensors as if they were whole.

User code reads and edits weights and gradients in ways that no engine can list: a penalty over
`model.parameters()`, `torch.nn.utils.clip_grad_norm_`, `weight.grad[0] = 0`. Such a call gathers its sharded
arguments, runs on the whole tensors, and writes them back whether or not it is known to change them. It is slow
and it is right, and all ranks must make it together.
"""

import itertools
from collections.abc import Callable
from typing import Any, cast

import numpy
import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.compat.assignment import before_data_is_assigned
from shardwise.engines.errors import ShardwiseError

#: Functions that describe a tensor without reading its values, besides plain attributes.
_METADATA = frozenset(
    """__hash__ __len__ __dir__ __reduce_ex__ __deepcopy__ size dim ndimension numel nelement element_size stride
    storage_offset storage untyped_storage data_ptr get_device is_floating_point is_complex is_contiguous
    is_inference is_pinned is_shared is_conj is_neg is_signed requires_grad_ retain_grad detach_ register_hook
    register_post_accumulate_grad_hook _has_compatible_shallow_copy_type _is_view""".split()  # noqa: SIM905
)
_COMPUTED_ATTRIBUTES = frozenset(["T", "mT", "H", "mH", "real", "imag", "data"])
_CONVERSIONS = frozenset(["to", "cpu", "cuda", "float", "double", "half", "bfloat16", "contiguous"])


class _Clock:
    """Advances, on all ranks alike, whenever the values behind some sharded tensor may have changed."""

    now = 0


def expire_views() -> None:
    """Make every view that was taken of a sharded tensor gather again before its next use."""
    _Clock.now += 1


def function_name(function: Any) -> str:
    """A torch function's or operator's name, the attribute's for a getter, and `data=` for a setter."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return function.__self__.__name__ + "=" * (name == "__set__")
    return name.partition(".")[0]


def reads_only_metadata(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return function.__self__.__name__ not in _COMPUTED_ATTRIBUTES
    return name in _METADATA or name == "__delete__"


def converts_nothing(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> bool:
    """Whether it is a call such as `to` that would return its first argument. Call it without overrides."""
    if function_name(function) not in _CONVERSIONS or not args:
        return False
    probe = torch.empty((0,) * args[0].ndim, dtype=args[0].dtype, device=args[0].device)
    kwargs = {key: value for key, value in (kwargs or {}).items() if key != "memory_format"}
    return function(probe, *args[1:], **kwargs) is probe


class Gathered:
    """A whole copy of a sharded tensor, and the way back.

    `write_back` follows every call, because kernels and collectives write without a trace. `before_edit` comes
    first if the call is known to have written.
    """

    def __init__(
        self,
        whole: Tensor,
        write_back: Callable[[Tensor], None],
        before_edit: Callable[[Tensor], None] | None = None,
    ) -> None:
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


class GatheredOnDemand:
    """Mixed into the tensor subclasses that `call_on_whole` gathers."""

    __slots__ = ()

    def gathered(self) -> Gathered:
        raise NotImplementedError

    def before_it_becomes_data(self) -> None:
        """Of a plain tensor, which would get a shape and no memory, and crash the next kernel."""
        raise ShardwiseError(
            "A whole tensor cannot share the memory of a sharded one, as `whole.data = sharded` asks. "
            "Assign `sharded.data.clone()`, or use `whole.data.copy_(sharded)`."
        )


def _before_assignment(target: Tensor, source: Tensor) -> None:
    if isinstance(source, GatheredOnDemand) and not isinstance(target, GatheredOnDemand):
        source.before_it_becomes_data()


before_data_is_assigned(_before_assignment)


class _Source:
    """A sharded tensor and its whole copy."""

    def __init__(self, sharded: GatheredOnDemand) -> None:
        self.sharded = sharded
        with compat.outside_inference_mode():
            self.copy = sharded.gathered()
        self.as_of = _Clock.now

    def catch_up(self) -> None:
        if self.as_of != _Clock.now:
            with torch.no_grad(), compat.outside_inference_mode():
                self.copy.refill(self.sharded.gathered())
            self.as_of = _Clock.now


def call_on_whole(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    name, kwargs = function_name(function), kwargs or {}
    if name == "data":  # as `detach`, whose changes can be seen
        function = Tensor.detach
    is_collective = _is_collective(function)
    if is_collective and ("send" in name or "recv" in name):
        raise ShardwiseError(
            f"No rank holds this tensor whole, so it cannot go through torch.distributed's {name}. "
            "Take a `clone()` of it on all ranks, and use that."
        )
    if name.startswith(("_foreach_", "_amp_foreach_")) and (calls := _one_by_one(args, kwargs)):
        results = [call_on_whole(function, one, kwargs) for one in calls]
        return None if results[0] is None else list(itertools.chain.from_iterable(results))
    in_place = is_collective or (name.endswith("_") and not name.endswith("__"))
    sources: dict[int, _Source] = {}

    def unwrap(value: Any) -> Any:
        if isinstance(value, _LiveView):
            sources[id(value)] = value.source
            value.source.catch_up()
        elif isinstance(value, GatheredOnDemand):
            if id(value) not in sources:
                sources[id(value)] = _Source(value)
            return sources[id(value)].copy.whole
        return value

    def wrap(value: Any) -> Any:
        if isinstance(value, numpy.ndarray) and name in ("numpy", "__array__") and not value.flags.owndata:
            value.flags.writeable = False  # nothing would tell of a write
        if type(value) is not Tensor or value.layout != torch.strided or not value.numel():
            return value
        for source in sources.values():
            if value is source.copy.whole and name.endswith("_"):
                return source.sharded
            if value.untyped_storage().data_ptr() == source.copy.whole.untyped_storage().data_ptr():
                view = value.as_subclass(_LiveView)
                view.source = source
                return view
        return value

    with compat.without_subclass_overrides():
        targets = {id(leaf) for leaf in compat.tree_leaves(args[:1])} if in_place else set()
        args, kwargs = compat.tree_map(unwrap, (args, kwargs))
        result = function(*args, **kwargs)
        for work in compat.tree_leaves(result) if is_collective else ():
            if isinstance(work, dist.Work | torch.ScriptObject):
                cast(dist.Work, work).wait()
        _write_back(sources, targets)
        is_plain = isinstance(result, Tensor | tuple | list | numpy.ndarray)
        return compat.tree_map(wrap, result) if is_plain else result


def dispatch_on_whole(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    """For an operator that no Python function announced, as most of torch.distributed's are."""
    if not _is_collective(operator) and (operator.is_view or function_name(operator).endswith("_")):
        raise ShardwiseError(
            f"{operator} was called on a sharded tensor from outside Python, and no rank holds that tensor whole. "
            "Pass it a `clone()`, taken on all ranks, or use engine 'ddp'."
        )
    return call_on_whole(operator, args, kwargs)


def _write_back(sources: dict[int, _Source], targets: set[int]) -> None:
    edited = [source for key, source in sources.items() if key in targets or source.copy.was_written]
    # The edited ones go last, since another copy of the same tensor would undo the edit.
    for source in dict.fromkeys(sources.values()):
        if source not in edited:
            source.copy.flush()
    for source in dict.fromkeys(edited):
        source.copy.flush(edited=True)
        source.as_of = _Clock.now


def _is_collective(function: Any) -> bool:
    module = getattr(function, "__module__", None)
    return module == "torch.distributed.distributed_c10d" or getattr(function, "namespace", None) == "c10d"


def _one_by_one(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[Any, ...]]:
    """The arguments of a call for each tensor of a foreach call, which would otherwise gather all at once."""
    count = len(args[0]) if args else 0
    has_vector = any(isinstance(value, Tensor) and value.numel() > 1 for value in args)
    if count < 2 or has_vector or not all(isinstance(value, int | float | None) for value in kwargs.values()):
        return []
    return [
        tuple(value[at : at + 1] if isinstance(value, list | tuple) else value for value in args)
        for at in range(count)
    ]


class _LiveView(Tensor):
    """A view of a gathered tensor, so that `weight[0].zero_()` reaches the shards too, now or steps later."""

    source: _Source

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if reads_only_metadata(func):
            with compat.without_subclass_overrides():
                return func(*args, **(kwargs or {}))
        return call_on_whole(func, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()
