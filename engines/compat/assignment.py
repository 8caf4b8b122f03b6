"""Sees `plain.data = special`, which torch shows to no method of either tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

_registrations: list[torch.library.Library] = []


def before_data_is_assigned(check: Callable[[Tensor, Tensor], None]) -> None:
    """Call `check(target, source)` if either defines `__torch_dispatch__`. Other tensors never get here."""
    asked = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: Tensor, source: Tensor) -> bool:
        check(target, source)
        return asked.decompose(target, source)

    _registrations.append(torch.library.Library("aten", "IMPL"))
    _registrations[-1].impl("_has_compatible_shallow_copy_type", kernel, "PythonTLSSnapshot")


def give_memory(wrapper: Tensor, values: Tensor) -> None:
    """Make `values` what `plain.data = wrapper` takes from a subclass that has no memory of its own."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
        Tensor.set_(wrapper, values)  # type: ignore[call-overload]
