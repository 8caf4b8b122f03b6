"""Tensors that have a shape and no memory, and a count of the memory that they would have.

The planner's private torch names are here. `tests/engines/planning/test_fakes.py` fails when they change.
"""

import copy
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from shardwise.engines import compat
from shardwise.engines.compat.subclasses import DispatchMode

_GROUPED_MM = torch.ops.aten._grouped_mm.default


class Fakes:
    """Inside `mode`, every new tensor is fake. All are on the CPU, because autograd needs a device that exists."""

    def __init__(self) -> None:
        self.mode: AbstractContextManager[Any] = FakeTensorMode(allow_non_fake_inputs=True)

    def like(self, tensor: Tensor, *, dtype: torch.dtype | None = None, rows: int | None = None) -> Tensor:
        shape = tensor.shape if rows is None else (rows, *tensor.shape[1:])
        with self.mode:
            fake = torch.empty(shape, dtype=dtype or tensor.dtype, device="cpu")
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(fake, tensor.requires_grad)
        return fake

    def copy(
        self, model: nn.Module, dtypes: Mapping[Tensor, torch.dtype], rows: Mapping[Tensor, int]
    ) -> nn.Module:
        """A model of the same structure, with `dtypes` and `rows` in place of some parameters' own."""
        tensors = {
            leaf: None
            for module in model.modules()
            for leaf in compat.tree_leaves(list(vars(module).values()))
            if isinstance(leaf, Tensor)
        }
        return copy.deepcopy(
            model, {id(one): self.like(one, dtype=dtypes.get(one), rows=rows.get(one)) for one in tensors}
        )


#: Told of a new tensor. Returns what to call when its memory is freed.
Allocated = Callable[[Tensor], Callable[[], object]]


class Allocations(DispatchMode):
    """Reports the memory that operations return. A question about a fake tensor's value is given `answer`."""

    def __init__(self, allocated: Allocated, *, answer: bool = False) -> None:
        super().__init__()
        self._allocated, self._answer = allocated, answer
        self._live: dict[int, weakref.finalize[..., Any]] = {}
        self.guessed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = (_grouped_mm if func is _GROUPED_MM else func)(*args, **(kwargs or {}))
        except DataDependentOutputException:
            self.guessed = True
            is_number = func is torch.ops.aten._local_scalar_dense.default and args[0].dtype != torch.bool
            return (1.0 if args[0].is_floating_point() else 1) if is_number else self._answer
        if outputs := _by_storage(result):
            inputs = _by_storage((args, kwargs))
            for key, tensor in outputs.items():
                if key not in inputs and not (key in self._live and self._live[key].alive):
                    self._live[key] = weakref.finalize(tensor.untyped_storage(), self._allocated(tensor))
        return result

    def hand_over(self, tensor: Tensor) -> None:
        """Report this tensor as freed now, because someone else counts it from here on."""
        for key in _by_storage(tensor):
            if key in self._live:
                self._live.pop(key)()

    def __exit__(self, *exception: Any) -> None:
        for finalizer in self._live.values():
            finalizer.detach()
        super().__exit__(*exception)


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, *others: Any, **named: Any) -> Tensor:
    """That of a mixture of experts. torch's fake one takes only bf16, where the real one takes any dtype."""
    groups = () if a.ndim != b.ndim else (len(a if offs is None else offs),)
    return a.new_empty(*groups, a.shape[-2], b.shape[-1])


def _by_storage(value: Any) -> dict[int, Tensor]:
    """Code that works out a shape on the meta device allocates nothing."""
    tensors = [leaf for leaf in compat.tree_leaves(value) if isinstance(leaf, Tensor) and not leaf.is_meta]
    return {id(tensor.untyped_storage()): tensor for tensor in tensors if tensor.layout == torch.strided}
