"""Counts the reads of values that would make a GPU's host wait, on a machine without a GPU.

    with ValueReads(batch) as reads:
        step()
    assert reads.ours == []

On a GPU, the device would hold the tensors that are passed, those that require grad, and all that is computed
from these. Other tensors, such as an optimizer's step counts, are taken to be the CPU's.
"""

import contextlib
import dataclasses
import os
import sys
import weakref

import pytest
import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardwise

_TORCH, _OURS = (os.path.dirname(module.__file__) + os.sep for module in (torch, shardwise))
#: Operators whose result on the CPU, or whose result's shape, depends on values.
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
#: These do not reach the dispatcher for a tensor that is on the CPU already.
_READING_METHODS = ("tolist", "numpy", "cpu")


@dataclasses.dataclass(frozen=True)
class Read:
    operation: str
    #: The innermost line outside torch, or inside one of its optimizers.
    file: str
    line: int


class ValueReads(TorchDispatchMode):
    def __init__(self, *on_device):
        super().__init__()
        self.all = []
        self._on_device = weakref.WeakSet()
        self._patches = contextlib.ExitStack()
        self._mark(on_device)

    @property
    def ours(self):
        """Those that shardwise makes, and not the loop, its framework or its optimizer."""
        return [read for read in self.all if read.file.startswith(_OURS)]

    def __enter__(self):
        patch = self._patches.enter_context(pytest.MonkeyPatch.context())
        for name in _READING_METHODS:
            patch.setattr(torch.Tensor, name, self._counting(name))
        return super().__enter__()

    def __exit__(self, *exception):
        self._patches.close()
        return super().__exit__(*exception)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if FakeTensor in types:  # by which DTensor works out shapes
            return function(*args, **kwargs or {})
        if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # the subclass calls back with its plain tensors
        result = function(*args, **kwargs or {})
        if any(map(self._is_on_device, tree_leaves((args, kwargs)))):
            self._mark((result, args[0] if function._schema.is_mutable else None))
            if _reads_values(function, args, kwargs or {}):
                self._count(str(function))
        return result

    def _counting(self, name):
        method = getattr(torch.Tensor, name)

        def counted(tensor, *args, **kwargs):
            if self._is_on_device(tensor):
                self._count(name)
            return method(tensor, *args, **kwargs)

        return counted

    def _count(self, operation):
        frame = sys._getframe()
        while frame.f_back and (_is_plumbing(frame.f_code.co_filename) or _passes_on(frame.f_code)):
            frame = frame.f_back
        self.all.append(Read(operation, frame.f_code.co_filename, frame.f_lineno))

    def _is_on_device(self, value):
        return isinstance(value, torch.Tensor) and (value.requires_grad or _storage(value) in self._on_device)

    def _mark(self, values):
        tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
        self._on_device.update(storage for storage in map(_storage, tensors) if storage is not None)


def _passes_on(code):
    """The watcher runs the program's own read, and looks at the loss while the host waits anyway."""
    callers = ("_Mode.__torch_function__", "Watcher.handle", "Watcher._note_decision", "Operation.run")
    return code.co_filename.endswith(("watcher.py", "proxy.py")) and code.co_qualname.startswith(callers)


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def _is_plumbing(file):
    return file == __file__ or (file.startswith(_TORCH) and not file.startswith(f"{_TORCH}optim{os.sep}"))


def _reads_values(function, args, kwargs):
    if function is torch.ops.aten.index.Tensor:  # only a mask makes the shape depend on values
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(_READING_TAGS & set(function.tags)) and kwargs.get("output_size") is None
