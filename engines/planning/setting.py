"""The question that every engine's estimate answers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines.collectives.native import NativeCollectives
from shardwise.engines.collectives.shared_memory import SharedMemoryCollectives
from shardwise.engines.options import Options
from shardwise.engines.planning.optimizers import OptimizerCosts
from shardwise.engines.planning.timeline import Batch, Event, Tracer, outline


@dataclasses.dataclass
class Setting:
    model: nn.Module
    optimizers: Sequence[Optimizer]
    world_size: int
    #: Those that all engines share.
    options: Options
    #: One rank's.
    batch: Batch | None = None
    #: The modules at which the timeline marks forward and backward.
    units: Sequence[nn.Module] = ()
    #: Whether a trace had to make up a tensor's value.
    guessed: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.options.device != "cpu"

    @property
    def over_sockets(self) -> bool:
        """CPU ranks that share no memory receive into buffers of their own."""
        return not self.on_gpu and self.options.transport == "network"

    @property
    def buffers_in_flight(self) -> int:
        transport = NativeCollectives if self.on_gpu or self.over_sockets else SharedMemoryCollectives
        return transport.buffers_in_flight

    @functools.cached_property
    def costs(self) -> OptimizerCosts:
        return OptimizerCosts(self.optimizers, on_gpu=self.on_gpu)

    @functools.cached_property
    def timeline(self) -> list[Event]:
        return self.timeline_with({})

    def timeline_with(self, dtypes: dict[Tensor, torch.dtype]) -> list[Event]:
        """With other dtypes for some parameters."""
        if self.batch is None:
            return outline(self.model, set(self.units))
        tracer = Tracer(self.model, self.options, set(self.units), dtypes)
        events = tracer.step(self.batch)
        self.guessed |= tracer.guessed
        return events


def dense_bytes(tensors: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
