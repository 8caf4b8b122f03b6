"""Replaces a module's forward without a wrapper module, so that its keys and its class stay as they are."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from torch import nn

Context = TypeVar("Context")


class ForwardOverride:
    """Stands in the instance's `forward`. An object, not a closure, so that it follows a deep copy."""

    compiles = False

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced: Callable[..., Any] | None = vars(module).get("forward")
        vars(module)["forward"] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward that was there before. `inspect.signature` follows this name."""
        return self.replaced or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class SharedForward(ForwardOverride, Generic[Context]):
    """One that needs other ranks, which `context` reaches. A copy of the model is whole, and runs without it."""

    def __init__(self, module: nn.Module, context: Context) -> None:
        super().__init__(module)
        self.context: Context | None = context

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.context is None:
            return self.__wrapped__(*args, **kwargs)
        return self.run(self.context, args, kwargs)

    def run(self, context: Context, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "replaced": self.replaced, "context": None}


def overrides_of(module: nn.Module) -> Iterator[ForwardOverride]:
    override = vars(module).get("forward")
    while isinstance(override, ForwardOverride):
        yield override
        override = override.replaced


def remove_overrides(model: nn.Module) -> None:
    for module in model.modules():
        while isinstance(override := vars(module).get("forward"), ForwardOverride):
            del vars(module)["forward"]
            if override.replaced is not None:
                vars(module)["forward"] = override.replaced
