"""Ties the user's own optimizer to an engine, in place, so that every reference to it keeps working."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.replaced import current
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.training.state import full_optimizer_state_dict, local_state
from shardwise.engines.training.update import needs_closure, parameters_of

#: The key under which `optimizer.state_dict()` says whose shard it is.
SHARD_KEY = "shardwise_shard"

_PATCHED = ("step", "add_param_group")


def refuse_unusable_optimizer(optimizer: Optimizer, parallelism: Parallelism, *, scaled: bool) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise ShardwiseError(
            f"prepare takes a model and its optimizers, not a {name}. "
            "Use prepare_loader for a loader, and prepare_scheduler for a scheduler."
        )
    if name == "ZeroRedundancyOptimizer":
        raise ShardwiseError(f"{name} shards by itself. Pass the plain optimizer, and use engine 'oss'.")
    if needs_closure(optimizer) and not parallelism.whole_gradients:
        raise ShardwiseError(
            f"{name} needs whole gradients, which '{parallelism.name}' does not keep. Use engine 'ddp'."
        )
    if needs_closure(optimizer) and scaled:
        raise ShardwiseError(f"{name} cannot skip a step in which fp16 overflowed. Use precision='bf16'.")


class Binding:
    """`step` replaces the optimizer's own, and `adopt` is told of parameters that join it."""

    def __init__(
        self,
        optimizer: Optimizer,
        parallelism: Parallelism,
        step: Callable[..., Any],
        adopt: Callable[[list[Any]], None],
    ) -> None:
        self.optimizer, self._parallelism, self._adopt = optimizer, parallelism, adopt
        #: Whether the last step was skipped for an overflow.
        self.skipped = False
        self.own_step: Callable[..., Any] = optimizer.step
        #: The parameters as of the last `refresh`.
        self.parameters: list[Any] = []
        self._replaced = {name: vars(optimizer).get(name) for name in _PATCHED}
        own_add = optimizer.add_param_group

        def add_param_group(_: Optimizer, group: dict[str, Any]) -> None:
            own_add(group)
            try:
                self.refresh()
            except ShardwiseError:
                optimizer.param_groups.pop()
                raise

        self._patch("step", lambda _, *args, **kwargs: step(*args, **kwargs))
        self._patch("add_param_group", add_param_group)
        self.on_undo = contextlib.ExitStack()
        self.on_undo.enter_context(optimizer.register_state_dict_post_hook(self._mark_as_shard))
        self.on_undo.enter_context(optimizer.register_load_state_dict_pre_hook(self._keep_own_shard))

    def refresh(self) -> list[Any]:
        """Catch up with the optimizer's groups, however they were changed, and return its parameters."""
        parameters = parameters_of(self.optimizer)
        if len(parameters) != len(self.parameters) or not all(map(operator.is_, parameters, self.parameters)):
            self.follow_replacements()
            parameters = parameters_of(self.optimizer)
            self._parallelism.bind(self.optimizer)
            self._adopt(parameters)
            self.parameters = parameters
        return self.parameters

    def follow_replacements(self) -> None:
        state = self.optimizer.state
        for group in self.optimizer.param_groups:
            for position, old in enumerate(group["params"]):
                if (new := current(old)) is not old:
                    group["params"][position] = new
                    if old in state:
                        state[new] = state.pop(old)

    def shard_state(self, parameters: set[Tensor]) -> None:
        """Cut whole state that predates sharding: Adagrad's, or that of an optimizer that has stepped."""
        state = self.optimizer.state
        for parameter in parameters & state.keys():
            entry, shard = state.pop(parameter), self._parallelism.state_shard(parameter)
            if shard is not None:
                state[parameter] = local_state(parameter, shard, entry)

    def whole_state(self) -> dict[str, Any]:
        return full_optimizer_state_dict(self.optimizer, self._parallelism, everywhere=True)

    def undo(self) -> None:
        for name, method in self._replaced.items():
            del vars(self.optimizer)[name]
            if method is not None:
                vars(self.optimizer)[name] = method
        self.on_undo.close()

    def _patch(self, name: str, function: Callable[..., Any]) -> None:
        """A bound method with the old one's attributes, which is what torch's schedulers look for."""
        functools.update_wrapper(function, getattr(self.optimizer, name))
        vars(function)["__wrapped__"] = getattr(type(self.optimizer), name)
        vars(self.optimizer)[name] = types.MethodType(function, self.optimizer)

    @property
    def _shard_name(self) -> str | None:
        parallelism, world = self._parallelism, self._parallelism.world
        return (
            None if parallelism.whole_gradients else f"{parallelism.name} rank {world.rank} of {world.size}"
        )

    def _mark_as_shard(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        if self._shard_name is not None:
            saved[SHARD_KEY] = self._shard_name

    def _keep_own_shard(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        parameters = self.refresh()
        if SHARD_KEY in saved:
            if saved[SHARD_KEY] != self._shard_name:
                raise ShardwiseError(
                    f"This optimizer state is only the shard of {saved[SHARD_KEY]}, and cannot stand for another. "
                    "Save with engine.save(...) or engine.full_optimizer_state_dict(optimizer)."
                )
            return saved
        state = dict(saved["state"])
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        for key, parameter in zip(keys, parameters, strict=False):  # torch reports a mismatch
            if key in state:
                entry, shard = state.pop(key), self._parallelism.state_shard(parameter)
                if shard is not None:
                    state[key] = local_state(parameter, shard, entry)
        return saved | {"state": state}
