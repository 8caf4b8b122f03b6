"""Lightning's own precision plugin keeps converting tensors. The engine scales, clips and steps."""

import contextlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import Engine
from shardwise.engines.errors import ConfigError
from shardwise.engines.hosting import ScalerOptions
from shardwise.plugins.lightning.hosts import Host, with_mixin
from shardwise.plugins.lightning.internals import requested_precision

if TYPE_CHECKING:
    from lightning.pytorch.plugins import Precision as _Precision
else:
    _Precision = object

#: The engine's `precision` for each of Lightning's. A true precision converts the weights, with no autocast.
_ENGINE_PRECISIONS = {"16-mixed": "fp16", "bf16-mixed": "bf16"} | dict.fromkeys(
    ("32-true", "64-true", "bf16-true", "16-true"), "fp32"
)
#: With `master_weights` it is the engine that converts them.
_WITH_MASTERS = {"bf16-true": "bf16", "16-true": "fp16"}
#: With `master_weights` it is the engine that converts them.
_WITH_MASTERS = {"bf16-true": "bf16", "16-true": "fp16"}
_MIXED = {"fp16": "16-mixed", "bf16": "bf16-mixed"}


class MixedPrecisionRequest:
    """Marks a plugin that only carries `precision` and `scaler`, and so fits any Lightning package."""


class EnginePrecision(_Precision):
    """Mixed into a copy of the host's plugin. The class keeps its name, under which checkpoints hold the scale."""

    _strategy: Any

    @property
    def _engine(self) -> Engine:
        return self._strategy.engine

    @property
    def _keeps_masters(self) -> bool:
        return self._engine.options.master_weights

    def convert_module(self, module: nn.Module) -> nn.Module:
        """A model's exact values become the masters, so it must reach the engine as it is."""
        return module if self._keeps_masters else super().convert_module(module)

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._keeps_masters else super().tensor_init_context()

    def forward_context(self) -> AbstractContextManager[Any]:
        if self.precision in _MIXED.values():
            self.device = self._strategy.root_device.type
        elif self._keeps_masters:
            return self._with_autocast(super().forward_context())
        return super().forward_context()

    @contextlib.contextmanager
    def _with_autocast(self, own: AbstractContextManager[Any]) -> Iterator[None]:
        """Buffers, and the weights of BatchNorm, stay in fp32 beside the 16-bit weights."""
        with own, self._engine.autocast():
            yield

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        self._engine.unscale(optimizer)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() if self._engine.scaler is None else self._engine.scaler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._engine.scaler is None:
            super().load_state_dict(state_dict)
        else:
            self._engine.scaler.load_state_dict(state_dict)


class TrainerPrecision(EnginePrecision):
    def convert_input(self, data: Any) -> Any:
        """The first that a strategy sees of a batch, and the last before it is copied."""
        self._strategy.note_batch(data)
        return super().convert_input(data)

    def backward(self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        def run(loss: Tensor, **kwargs: Any) -> None:
            super(TrainerPrecision, self).backward(loss, model, optimizer, *args, **kwargs)

        self._engine.backward(tensor, run=run, **kwargs)

    def _after_closure(self, model: Any, optimizer: Any) -> None:
        # The hooks that follow expect reduced, unscaled gradients.
        self._engine.unscale(optimizer)
        super()._after_closure(model, optimizer)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self._engine.clip_grad_norm(unwrapped(optimizer), clip_val)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self._engine.clip_grad_value(unwrapped(optimizer), clip_val)

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        super().unscale_gradients(unwrapped(optimizer))


class FabricPrecision(EnginePrecision):
    def backward(self, tensor: Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        self._engine.backward(tensor, run=lambda loss, **kwargs: loss.backward(*args, **kwargs), **kwargs)

    def forward_context(self) -> AbstractContextManager[Any]:
        return self._engine.autocast() if self.precision in _MIXED.values() else super().forward_context()


def unwrapped(optimizer: Any) -> Optimizer:
    """The optimizer inside what `LightningModule.optimizers()` returns."""
    is_wrapper = any(base.__name__ == "LightningOptimizer" for base in type(optimizer).__mro__)
    return optimizer.optimizer if is_wrapper else optimizer


def adapted_plugin(
    plugin: Any, mixin: type[EnginePrecision], strategy: Any, host: Host, given: Mapping[str, Any]
) -> tuple[EnginePrecision, dict[str, Any]]:
    """The plugin to use in place of `plugin`, and the engine options that go with it."""
    plugins = host.module("plugins")
    asked = requested_precision()
    if asked is None and type(plugin) is not plugins.Precision:  # given in plugins=
        asked = plugin.precision
    if plugin.precision not in _ENGINE_PRECISIONS or asked not in (None, *_ENGINE_PRECISIONS):
        raise ConfigError(
            f"precision='{asked}' is not supported. Choose from: {', '.join(_ENGINE_PRECISIONS)}."
        )
    if asked not in (None, plugin.precision) and (asked, plugin.precision) != ("16-mixed", "bf16-mixed"):
        raise ConfigError(
            f"precision='{asked}' contradicts the strategy's {plugin.precision} plugin. Remove one."
        )
    narrowing = _WITH_MASTERS if strategy.engine.options.master_weights else {}
    precision = given.get("precision", (_ENGINE_PRECISIONS | narrowing)[plugin.precision])
    is_narrowed = narrowing.get(plugin.precision) == precision
    if "precision" in given and not is_narrowed and asked not in (None, _MIXED.get(precision, "32-true")):
        raise ConfigError(
            f"Lightning was given precision='{asked}' and the strategy precision='{precision}'. "
            "Remove one, or make them agree."
        )
    options: dict[str, Any] = {"precision": precision}
    if (scaler := _scaler_options(getattr(plugin, "scaler", None))) is not None:
        if "scaler" in given:
            raise ConfigError(
                "Both the precision plugin and the strategy configure the loss scaler. Remove one."
            )
        options["scaler"] = scaler
    wanted = plugin.precision if is_narrowed else _MIXED.get(precision, plugin.precision)
    is_usable = plugin.precision == wanted and not isinstance(plugin, MixedPrecisionRequest)
    plugin = with_mixin(plugin if is_usable else plugins.MixedPrecision(wanted, "cpu"), mixin)
    plugin._strategy, plugin.scaler = strategy, None
    return plugin, options


def _scaler_options(scaler: torch.amp.GradScaler | None) -> ScalerOptions | None:
    """The settings of a GradScaler, if the user chose any."""
    state = {} if scaler is None else scaler.state_dict()
    if not state:
        return None
    settings = {key: state[key] for key in ("growth_factor", "backoff_factor", "growth_interval")}
    options = ScalerOptions(init_scale=state["scale"], **settings)
    return None if options == ScalerOptions() else options
