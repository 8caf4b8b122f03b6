"""The private parts of torch that tensor subclasses stand on."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode = TorchDispatchMode

#: `torch.compiler.disable`, which imports the compiler only when the function is first called.
never_compiled: Callable[..., Any] = torch._disable_dynamo


def storageless(subclass: Any, like: Tensor) -> Any:
    """An instance with no memory. It has the strides of `like`, or autograd would warn as it adds to it."""
    return Tensor._make_wrapper_subclass(
        subclass, like.shape, strides=like.stride(), dtype=like.dtype, device=like.device, storage_size=0
    )


@functools.cache
def before_data_is_assigned(check: Callable[[Tensor, Tensor], None]) -> torch.library.Library:
    """From now on call `check(target, source)` at `target.data = source`, which torch shows to no method of `source`.

    It is called if either defines `__torch_dispatch__`. Other tensors never get here.
    """
    asked = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: Tensor, source: Tensor) -> bool:
        check(target, source)
        return asked.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_has_compatible_shallow_copy_type", kernel, "PythonTLSSnapshot")
    return library


def has_memory(tensor: Tensor) -> bool:
    """Whether it lies on a storage, at strides. Not so for sparse, nested, lazy and batched tensors."""
    return torch._C._has_storage(tensor) and (tensor.is_cpu or tensor.is_cuda) and not tensor.is_nested


def give_memory(wrapper: Tensor, values: Tensor) -> None:
    """Make `values` what `plain.data = wrapper` takes from a subclass that has no memory of its own."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
        Tensor.set_(wrapper, values)  # type: ignore[call-overload]
