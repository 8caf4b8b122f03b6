"""The question that every engine's estimate answers."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines.collectives.native import NativeCollectives
from shardwise.engines.collectives.shared_memory import SharedMemoryCollectives
from shardwise.engines.modules.masters import stay_wide
from shardwise.engines.options import Options
from shardwise.engines.planning.estimate import Ledger
from shardwise.engines.planning.optimizers import OptimizerCosts
from shardwise.engines.planning.timeline import Batch, Event, Tracer, outline
from shardwise.engines.precision import DTYPES


@dataclasses.dataclass
class Setting:
    model: nn.Module
    optimizers: Sequence[Optimizer]
    world_size: int
    #: Those that all engines share.
    options: Options
    #: One rank's.
    batch: Batch | None = None
    #: How many such batches a rank takes in one step.
    microbatches: int = 1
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
    def narrowed(self) -> dict[Tensor, torch.dtype]:
        """The parameters that `master_weights` casts to 16 bits."""
        if not self.options.master_weights:
            return {}
        wide = stay_wide(self.model)
        cast = (p for p in self.model.parameters() if p.dtype in DTYPES.values() and p not in wide)
        return dict.fromkeys(cast, DTYPES[self.options.precision])

    def dtype(self, tensor: Tensor) -> torch.dtype:
        """That in which the model computes with it."""
        return self.narrowed.get(tensor, tensor.dtype)

    def weight_bytes(self, tensors: Iterable[Tensor]) -> int:
        return sum(tensor.numel() * self.dtype(tensor).itemsize for tensor in tensors)

    def has_master(self, parameter: Tensor) -> bool:
        """A frozen weight needs one only to keep the bits that narrowing drops."""
        return parameter in self.narrowed and (
            parameter.requires_grad or parameter.dtype != self.dtype(parameter)
        )

    def master_bytes(self, owned: Mapping[Tensor, int]) -> int:
        """Of the fp32 copies of this many elements of each parameter, or of their gradients."""
        return 4 * sum(elements for parameter, elements in owned.items() if self.has_master(parameter))

    def ledger(self) -> Ledger:
        return Ledger(accumulates=self.microbatches > 1)

    @functools.cached_property
    def costs(self) -> OptimizerCosts:
        masters = set(filter(self.has_master, self.narrowed))
        return OptimizerCosts(self.optimizers, masters, on_gpu=self.on_gpu)

    @functools.cached_property
    def timeline(self) -> list[Event]:
        return self.timeline_with({})

    def timeline_with(self, dtypes: dict[Tensor, torch.dtype]) -> list[Event]:
        """With other dtypes for some parameters."""
        if self.batch is None:
            return outline(self.model, set(self.units), self.narrowed)
        tracer = Tracer(self.model, self.options, set(self.units), self.narrowed | dtypes)
        events = tracer.step(self.batch)
        self.guessed |= tracer.guessed
        return events


def dense_bytes(tensors: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
