"""The models and optimizers that one engine holds, and the order in which they are taken in and let go."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.checks import (
    describe_model,
    describe_optimizer,
    refuse_unusable_model,
    require_same_on_all_ranks,
)
from shardwise.engines.modules.overrides import remove_overrides
from shardwise.engines.modules.replaced import current
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.training.binding import Binding, refuse_unusable_optimizer
from shardwise.engines.training.transforms import apply_transforms, check_transforms

_holders: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Parallelism]] = weakref.WeakKeyDictionary()


class Prepared:
    """`step` is what a bound optimizer's `step` calls, and `counted` says that the batch is no filler."""

    def __init__(
        self, parallelism: Parallelism, step: Callable[..., Any], counted: Callable[[], bool]
    ) -> None:
        self._parallelism, self._step, self._counted = parallelism, step, counted
        self.models: list[nn.Module] = []
        self.bindings: dict[Optimizer, Binding] = {}
        #: Every parameter that is kept equal across ranks, and whether a model holds it.
        self.parameters: dict[Tensor, bool] = {}

    def add(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        if not isinstance(model, nn.Module):
            raise ShardwiseError(f"prepare takes an nn.Module first, not a {type(model).__name__}.")
        model = compat.uncompiled(model)
        is_new = not any(model is module for prepared in self.models for module in prepared.modules())
        self._check(model, optimizers, is_new)
        if is_new:
            self._wrap(model, optimizers)
        for optimizer in optimizers:
            self.bind(optimizer)

    def bind(self, optimizer: Optimizer) -> Binding:
        if optimizer not in self.bindings:
            self._check_optimizer(optimizer)
            binding = Binding(
                optimizer,
                self._parallelism,
                lambda *args, **kwargs: self._step(optimizer, *args, **kwargs),
                self._adopt,
            )
            try:
                binding.shard_state(set(binding.refresh()))
            except ShardwiseError:
                binding.undo()
                raise
            self.bindings[optimizer] = binding
        return self.bindings[optimizer]

    def remove(self, model: nn.Module, device: torch.device) -> None:
        """Let go of the prepared models in `model`, and of their optimizers."""
        modules = set(model.modules())
        for prepared in [one for one in self.models if one in modules]:
            parameters = set(prepared.parameters())
            bindings = [b for b in self.bindings.values() if not parameters.isdisjoint(b.refresh())]
            states = [binding.whole_state() for binding in bindings]
            for parameter in parameters:
                parameter.grad = None
                del self.parameters[parameter]
            self._parallelism.unwrap(prepared, device)
            remove_overrides(prepared)
            self.models.remove(prepared)
            del _holders[prepared]
            for binding, state in zip(bindings, states, strict=True):
                binding.undo()
                binding.follow_replacements()
                del self.bindings[binding.optimizer]
                binding.optimizer.load_state_dict(state)

    def _check(self, model: nn.Module, optimizers: Sequence[Optimizer], is_new: bool) -> None:
        parallelism = self._parallelism
        for optimizer in optimizers:
            self._check_optimizer(optimizer)
        if is_new:
            self._refuse_second_holder(model)
            refuse_unusable_model(model)
        settings = dataclasses.asdict(dataclasses.replace(parallelism.options, device="auto"))
        lines = [f"engine '{parallelism.name}'"]
        lines += [f"{key}={getattr(value, '__name__', value)!r}" for key, value in settings.items()]
        lines += describe_model(model) if is_new else []
        names = {parameter: name for name, parameter in model.named_parameters()}
        lines += [line for optimizer in optimizers for line in describe_optimizer(optimizer, names)]
        require_same_on_all_ranks(lines, parallelism.world.lockstep)
        if is_new:
            check_transforms(model, self.models, parallelism.options)
            parallelism.check(model, self.models, optimizers)

    def _check_optimizer(self, optimizer: Optimizer) -> None:
        refuse_unusable_optimizer(
            optimizer, self._parallelism, scaled=self._parallelism.options.precision == "fp16"
        )

    def _refuse_second_holder(self, model: nn.Module) -> None:
        for module in model.modules():
            if (holder := _holders.get(module)) is not None and holder() not in (None, self._parallelism):
                raise ShardwiseError(
                    "Another engine has prepared this model. Call that engine's release(model) first."
                )
        for name, parameter in model.named_parameters():
            if self.parameters.get(parameter):
                raise ShardwiseError(
                    f"'{name}' also belongs to a model that is prepared already, and can be spread only once. "
                    "Prepare models that share parameters together: prepare(nn.ModuleList([first, second]), ...)."
                )

    def _wrap(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        for parameter in model.parameters():
            parameter.grad = None  # of a trial run, and not the same on all ranks
            self.parameters.pop(parameter, None)
        apply_transforms(model, self._parallelism, self._counted)
        self._parallelism.wrap(model, [*self.bindings, *optimizers])
        self.models.append(model)
        _holders[model] = weakref.ref(self._parallelism)
        self.parameters |= dict.fromkeys(model.parameters(), True)
        for binding in self.bindings.values():  # an optimizer that spans this model and an earlier one
            binding.follow_replacements()
            binding.refresh()
            binding.shard_state(set(model.parameters()))

    def _adopt(self, parameters: list[Any]) -> None:
        # One on the meta device belongs to a model that is still to be prepared.
        if loose := [p for p in map(current, parameters) if p not in self.parameters and not p.is_meta]:
            self._parallelism.adopt(loose)
            self.parameters |= dict.fromkeys(loose, False)
