"""Moves a batch of any structure to a device."""

from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat


def to_device(batch: Any, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(device, non_blocking=device.type == "cuda")
        # Such as a tokenizer's output, which torch cannot look into.
        return value.to(device) if device.type != "cpu" and callable(getattr(value, "to", None)) else value

    return compat.tree_map(move, batch)
