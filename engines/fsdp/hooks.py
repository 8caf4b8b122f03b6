"""The hooks that `fsdp` puts on the user's modules."""

from collections.abc import Callable
from typing import Any

import torch


class ModuleHook:
    """Calls `function(subject, ...)`, outside any compiled graph.

    A copy of the model is whole, and gets a hook that does nothing.
    """

    def __init__(self, function: Callable[..., Any] | None = None, subject: object = None) -> None:
        self._function = None if function is None else torch.compiler.disable(function)
        self._subject = subject

    def __call__(self, *args: Any) -> Any:
        return None if self._function is None else self._function(self._subject, *args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ModuleHook, ()
