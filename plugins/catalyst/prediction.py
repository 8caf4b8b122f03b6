"""`predict_loader`, which Catalyst runs in the calling process without telling the engine of the runner."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from shardwise.engines import Engine
from shardwise.engines.hosting import has_forward, to_device
from shardwise.plugins.catalyst.metrics import in_fp32
from shardwise.plugins.common.overrides import Overrides


def predicted_batches(core: Engine, loader: Iterable[Any], models: list[nn.Module]) -> Iterator[Any]:
    """Every batch, on the device. Until the last is drawn, the models run under autocast and return fp32."""

    def forward(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with core.autocast():
            return in_fp32(plain(*args, **kwargs))

    with Overrides() as overrides:
        for module in _callable_parts(models) if core.options.precision != "fp32" else ():
            overrides.around(module, "forward", forward)
        for batch in loader:
            yield to_device(batch, core.device)


def _callable_parts(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for module in modules:
        yield from [module] if has_forward(module) else _callable_parts(module.children())
