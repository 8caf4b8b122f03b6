"""The autocast dtype and the fp16 loss scale."""

import contextlib
import dataclasses
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.options import Options, ScalerOptions

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Below this, a gradient of 1 would be zero in fp16.
_SMALLEST_SCALE = 2.0**-24


def widened(narrow: Tensor, wide: Tensor | None) -> Tensor:
    """`narrow` in fp32: `wide`, after its elements that do not round to `narrow`'s are replaced by those."""
    if wide is None:
        return narrow.to(torch.float32, copy=True)
    return torch.where(wide.to(narrow.dtype) == narrow, wide, narrow, out=wide)


class LossScaler:
    """The scale alone. Every rank holds an equal one, because all are told of the same overflows."""

    def __init__(self, options: ScalerOptions) -> None:
        self.options = options
        self.scale = options.init_scale
        self._clean_steps = 0

    def record_overflow(self, at_scale: float) -> None:
        """Back off from `at_scale`, so that two optimizers that meet one overflow back off once."""
        self._clean_steps = 0
        self.scale = min(self.scale, at_scale * self.options.backoff_factor)
        if self.scale < _SMALLEST_SCALE:
            raise ShardwiseError(
                "Gradients overflow at every loss scale, so no step is being taken: the forward pass itself "
                "gives inf or NaN. Check the data and the learning rate, or use precision='bf16'."
            )

    def record_clean_step(self) -> None:
        self._clean_steps += 1
        if self._clean_steps >= self.options.growth_interval:
            self._clean_steps = 0
            if (grown := self.scale * self.options.growth_factor) <= torch.finfo(torch.float32).max:
                self.scale = grown

    def state_dict(self) -> dict[str, Any]:
        """With the keys of `torch.amp.GradScaler`, so that each loads the other's."""
        settings = dataclasses.asdict(self.options)
        del settings["init_scale"]
        return {"scale": self.scale, **settings, "_growth_tracker": self._clean_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:  # a disabled GradScaler saves nothing
            settings = {key: state[key] for key in ("growth_factor", "backoff_factor", "growth_interval")}
            self.options = dataclasses.replace(self.options, **settings)
            self.scale, self._clean_steps = float(state["scale"]), int(state["_growth_tracker"])


class Precision:
    def __init__(self, options: Options) -> None:
        self.dtype = DTYPES[options.precision]
        self.scaler = LossScaler(options.scaler) if self.dtype == torch.float16 else None

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        # The cache would serve a weight's old cast after a step inside the block, as hosts take them.
        return torch.autocast(device.type, self.dtype, cache_enabled=False)

    def exact(self, device: torch.device) -> AbstractContextManager[Any]:
        """Hosts call backward and step inside autocast, which would narrow their matrix products too."""
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(device.type, enabled=False)
