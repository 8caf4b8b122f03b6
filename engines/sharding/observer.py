"""Shows each torch function to a caller that changes none of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardwise.engines.sharding.proxy import Operation


class Observer(TorchFunctionMode):
    """Calls `before` with each operation outside compiled code, and `after` with it and its result."""

    def __init__(
        self, before: Callable[[Operation], None], after: Callable[[Operation, Any], None] | None = None
    ) -> None:
        super().__init__()
        self._before, self._after = before, after

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        operation = Operation(func, args, kwargs)
        self._before(operation)
        result = operation.run()
        if self._after is not None:
            self._after(operation, result)
        return result
