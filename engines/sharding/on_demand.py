"""Runs any torch function on sharded tensors as if they were whole.

User code reads and edits weights and gradients in ways that no engine can list: a penalty over
`model.parameters()`, `torch.nn.utils.clip_grad_norm_`, `weight.grad[0] = 0`. Such a call gathers its sharded
arguments, runs on the whole tensors and writes any change back. It is slow and it is right, and all ranks
must make it together.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat

#: Functions that describe a tensor without reading its values, besides plain attributes.
_METADATA = frozenset(
    """__hash__ __len__ __dir__ __reduce_ex__ __deepcopy__ size dim ndimension numel nelement element_size stride
    storage_offset storage untyped_storage data_ptr get_device is_floating_point is_complex is_contiguous
    is_inference is_pinned is_shared is_conj is_neg is_signed requires_grad_ detach_ register_hook
    register_post_accumulate_grad_hook _has_compatible_shallow_copy_type _is_view""".split()  # noqa: SIM905
)
_COMPUTED_ATTRIBUTES = frozenset(["T", "mT", "H", "mH", "real", "imag", "data"])


def function_name(function: Any) -> str:
    """A torch function's name, or the attribute's name for a getter."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


def reads_only_metadata(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return function.__self__.__name__ not in _COMPUTED_ATTRIBUTES
    return name in _METADATA or name in ("__set__", "__delete__")


class Gathered:
    """A whole copy of a sharded tensor, and the way back."""

    def __init__(self, whole: Tensor, write_back: Callable[[Tensor], None]) -> None:
        self.whole, self._write_back = whole, write_back
        self._version = compat.version(whole)

    def flush(self) -> None:
        if compat.version(self.whole) != self._version:
            self._version = compat.version(self.whole)
            with torch.no_grad():
                self._write_back(self.whole)


class GatheredOnDemand:
    """Mixed into the tensor subclasses that `call_on_whole` gathers."""

    __slots__ = ()

    def gathered(self) -> Gathered:
        raise NotImplementedError


def call_on_whole(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    if function_name(function) == "data":  # as `detach`, whose changes can be seen
        function = Tensor.detach
    sources: list[Gathered] = []
    wholes: dict[int, Tensor] = {}
    originals: dict[int, Any] = {}

    def unwrap(value: Any) -> Any:
        if isinstance(value, _LiveView):
            sources.append(value.source)
        elif isinstance(value, GatheredOnDemand):
            if id(value) not in wholes:
                with compat.outside_inference_mode():
                    sources.append(value.gathered())
                wholes[id(value)] = sources[-1].whole
                originals[id(sources[-1].whole)] = value
            return wholes[id(value)]
        return value

    def wrap(value: Any) -> Any:
        if id(value) in originals and function_name(function).endswith("_"):
            return originals[id(value)]
        if type(value) is Tensor and value.layout == torch.strided and value.numel():
            for source in sources:
                if value.untyped_storage().data_ptr() == source.whole.untyped_storage().data_ptr():
                    value = value.as_subclass(_LiveView)
                    value.source = source
                    break
        return value

    with compat.without_subclass_overrides():
        args, kwargs = compat.tree_map(unwrap, (args, kwargs or {}))
        result = function(*args, **kwargs)
        for source in sources:
            source.flush()
        return compat.tree_map(wrap, result) if isinstance(result, Tensor | tuple | list) else result


class _LiveView(Tensor):
    """A view of a gathered tensor, so that `weight[0].zero_()` reaches the shards too."""

    source: Gathered

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if reads_only_metadata(func):
            with compat.without_subclass_overrides():
                return func(*args, **(kwargs or {}))
        return call_on_whole(func, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with compat.without_subclass_overrides():
            return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()
