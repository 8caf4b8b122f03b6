"""A running average of a model's weights, sharded as its optimizer state is."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.errors import ConfigError
from shardwise.engines.modules.quantized import is_quantized
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.sharding.shards import Shard
from shardwise.engines.training.state import Part, gather_named, model_parts


class WeightAverage:
    """As `torch.optim.swa_utils.AveragedModel`: the first `update` copies, and buffers are the model's."""

    def __init__(self, model: nn.Module, decay: float | None, parallelism: Parallelism) -> None:
        if decay is not None and not 0 <= decay <= 1:
            raise ConfigError(
                f"decay must lie between 0 and 1, or be None for an equal average, not {decay!r}."
            )
        self.decay = decay
        #: The number of updates so far.
        self.count = 0
        self.model, self._parallelism = compat.uncompiled(model), parallelism
        parallelism.masters.absorb(model.parameters())
        floats = (p for p in model.parameters() if p.is_floating_point() or p.is_complex())
        self._parameters = [p for p in floats if not is_quantized(p)]
        # At least fp32, where a decay of 0.999 still changes something.
        self._averages = {
            parameter: _copy(shard.values.to(torch.promote_types(parameter.dtype, torch.float32)))
            for parameter, shard in self._shards()
        }
        self._split_anew()

    @torch.no_grad()
    def update(self) -> None:
        """Take in the model's present weights. Needs no other rank."""
        self._parallelism.masters.absorb(self._parameters)
        weight = 1 / (self.count + 1) if self.decay is None or not self.count else 1 - self.decay
        if shards := self._shards():
            averages = [self._averages[parameter] for parameter, _ in shards]
            weights = [shard.values.to(self._averages[parameter].dtype) for parameter, shard in shards]
            compat.foreach_lerp_(averages, weights, weight)
            self._split_anew()
        self.count += 1

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """All ranks must call. Inside the block the model computes with the averaged weights."""
        self._parallelism.masters.absorb(self._parameters)
        trained = {parameter: _copy(shard.values) for parameter, shard in self._shards()}
        self._write(self._averages)
        try:
            yield
        finally:
            self._write(trained)

    def copy_to_model(self) -> None:
        """All ranks must call. Replaces the model's weights with the average, for good."""
        self._write(self._averages)

    def full_state_dict(self) -> dict[str, Any]:
        """All ranks must call.

        Returns:
            The model's `state_dict` with averaged weights on rank 0, and `{}` elsewhere.
        """
        parts = model_parts(self.model, self._parallelism)
        parts.update(self.parts(tied=True))
        return gather_named(parts, self._parallelism, "full_state_dict of a weight average")

    def resume_at(self, count: int) -> None:
        """After an average of `count` updates was written into `parts`."""
        self._split_anew()
        self.count = count

    def parts(self, *, tied: bool = False) -> dict[str, Part]:
        """This rank's averages by parameter name: the first name of a tied one, or all of them."""
        made = {}
        for parameter in self._parameters:
            part = made[parameter] = Part.of(
                parameter, self._parallelism.shard(parameter), self._averages.get(parameter)
            )
            part.dtype = torch.promote_types(parameter.dtype, torch.float32)
        named = self.model.named_parameters(remove_duplicate=not tied)
        return {compat.plain_key(name): made[parameter] for name, parameter in named if parameter in made}

    def _split_anew(self) -> None:
        """XLA forgets how a tensor is spread when it is written to."""
        if self._parallelism.device.type == "xla":
            self._parallelism.publish(list(self._averages.values()))

    def _shards(self) -> list[tuple[Tensor, Shard]]:
        return [(p, shard) for p in self._parameters if (shard := self._parallelism.shard(p)) is not None]

    @torch.no_grad()
    def _write(self, values: Mapping[Any, Tensor]) -> None:
        self._parallelism.world.lockstep.barrier("applying a weight average")
        for parameter, shard in self._shards():
            shard.values.copy_(_copy(values[parameter]))
        self._parallelism.publish(self._parameters)


def _copy(values: Tensor) -> Tensor:
    """On XLA a clone shares its source's buffer, which an update of one may take away from the other."""
    return values * 1 if values.device.type == "xla" else values.clone()
