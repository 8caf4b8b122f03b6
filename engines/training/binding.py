"""Ties the user's own optimizer to an engine, in place, so that every reference to it keeps working."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.replaced import current
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.training.low_bit import is_bitsandbytes
from shardwise.engines.training.shard_state import SHARD_KEY, loaded_shard, mark, only_a_shard, unmarked
from shardwise.engines.training.state import full_optimizer_state_dict, local_state
from shardwise.engines.training.state_edits import StateEdits, make_plain, make_watchable
from shardwise.engines.training.update import mark_touched_rows, parameters_of, rekey, stored_state
from shardwise.engines.training.whole_state import WholeState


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
        #: How often it has loaded a state_dict.
        self.loads = 0
        self._loading: dict[Tensor, dict[str, Any]] = {}
        self.own_step: Callable[..., Any] = optimizer.step
        #: The parameters as of the last `refresh`.
        self.parameters: list[Any] = []
        self._whole_state: WholeState | None = None
        self.state_edits = StateEdits()
        make_watchable(optimizer)
        self._replaced: dict[str, Any] = {}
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
        if is_bitsandbytes(optimizer):
            self._patch("load_state_dict", self._loading_with_hooks(optimizer.load_state_dict))
        self.on_undo = contextlib.ExitStack()
        if not compat.takes_hooks(optimizer):  # accepted only where its state is whole
            return
        self.on_undo.enter_context(optimizer.register_state_dict_post_hook(self._mark_as_shard))
        self.on_undo.enter_context(optimizer.register_load_state_dict_pre_hook(self._keep_own_shard))
        self.on_undo.enter_context(
            optimizer.register_load_state_dict_post_hook(self._undo_narrowing, prepend=True)
        )

    def refresh(self) -> list[Any]:
        """Catch up with the optimizer's groups, however they were changed, and return its parameters."""
        parameters = parameters_of(self.optimizer)
        if len(parameters) != len(self.parameters) or not all(map(operator.is_, parameters, self.parameters)):
            self.follow_replacements()
            parameters = parameters_of(self.optimizer)
            self._parallelism.bind(self.optimizer)
            self._adopt(parameters)
            if isinstance(self.optimizer, torch.optim.SparseAdam):
                for parameter in set(parameters).difference(self.parameters):
                    with compat.trainable(parameter):
                        self.on_undo.enter_context(parameter.register_hook(mark_touched_rows))
            self.parameters = parameters
            self._show_whole_state()
        return self.parameters

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Around the optimizer's own step."""
        self.state_edits.before_step(self.optimizer)
        return contextlib.nullcontext() if self._whole_state is None else self._whole_state.hidden()

    def follow_replacements(self) -> None:
        successors: dict[Tensor, Tensor] = {
            old: new for old in parameters_of(self.optimizer) if (new := current(old)) is not old
        }
        if successors:
            rekey(self.optimizer, successors)
            for group in self.optimizer.param_groups:
                group["params"][:] = map(current, group["params"])

    def shard_state(self, parameters: set[Tensor]) -> None:
        """Cut whole state that predates sharding: Adagrad's, or that of an optimizer that has stepped."""
        state = stored_state(self.optimizer)
        if loaded_shard(self.optimizer) is not None:  # this rank's own, as `prepare` has checked
            self.optimizer.param_groups[0] = unmarked(vars(self.optimizer))["param_groups"][0]
        for parameter in parameters & state.keys():
            entry, shard = state.pop(parameter), self._parallelism.state_shard(parameter)
            if shard is not None:
                state[parameter] = local_state(parameter, shard, entry)
        self._show_whole_state()

    def whole_state(self) -> dict[str, Any]:
        return full_optimizer_state_dict(self.optimizer, self._parallelism, everywhere=True)

    def undo(self) -> None:
        for name, method in self._replaced.items():
            del vars(self.optimizer)[name]
            if method is not None:
                vars(self.optimizer)[name] = method
        self.on_undo.close()
        if self._whole_state is not None:
            self._whole_state.hide()
        self._whole_state = None
        make_plain(self.optimizer)

    def _show_whole_state(self) -> None:
        """Each stage of a pipeline has all the state of the parameters that it can reach."""
        parallelism = self._parallelism
        is_cut = parallelism.reduces_in_backward and not (
            parallelism.whole_gradients or parallelism.splits_forward
        )
        if is_cut and "state" in vars(self.optimizer):
            self._whole_state = WholeState(self.optimizer, parallelism)

    def _patch(self, name: str, function: Callable[..., Any]) -> None:
        """A bound method with the old one's attributes, which is what torch's schedulers look for."""
        self._replaced[name] = vars(self.optimizer).get(name)
        functools.update_wrapper(function, getattr(self.optimizer, name))
        vars(function)["__wrapped__"] = getattr(type(self.optimizer), name)
        vars(self.optimizer)[name] = types.MethodType(function, self.optimizer)

    def _loading_with_hooks(self, own_load: Callable[..., None]) -> Callable[..., None]:
        """For an optimizer whose `load_state_dict` runs none, and casts nothing."""

        def load_state_dict(
            optimizer: Optimizer, state_dict: dict[str, Any], move_to_device: bool = True
        ) -> None:
            own_load(self._keep_own_shard(optimizer, state_dict), move_to_device=False)
            for parameter, entry in stored_state(optimizer).items() if move_to_device else ():
                if (shard := self._parallelism.state_shard(parameter)) is not None:  # maybe on the host
                    entry |= {k: v.to(shard.values.device) for k, v in entry.items() if isinstance(v, Tensor)}
            self._loading = {}
            self._undo_narrowing(optimizer)

        return load_state_dict

    def _mark_as_shard(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        if (name := shard_name(self._parallelism)) is not None:
            saved[SHARD_KEY] = name
            if self._parallelism.world.size > 1:
                mark(saved, name)

    def _keep_own_shard(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        parameters, parallelism = self.refresh(), self._parallelism
        whose = saved.get(SHARD_KEY) or saved["param_groups"][0].get(SHARD_KEY)
        if whose not in (None, shard_name(parallelism)):
            raise only_a_shard(whose)
        parallelism.masters.absorb(parameters)
        self._loading, state = {}, dict(saved["state"])
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        for key, parameter in zip(keys, parameters, strict=False):  # torch reports a mismatch
            if key in state and whose is None:
                entry, shard = state.pop(key), parallelism.state_shard(parameter)
                if shard is not None:
                    state[key] = local_state(parameter, shard, entry)
            shard = parallelism.state_shard(parameter) if key in state else None
            is_offloaded = shard is not None and shard.values.is_cpu and not parameter.is_cpu
            if is_offloaded and not is_bitsandbytes(optimizer):  # which renames what it loads
                self._loading[parameter] = compat.tree_map(_on_host, state[key])
                state[key] = compat.tree_map(_without_values, state[key])
            elif key in state and parallelism.masters.dtype(parameter) != parameter.dtype:
                self._loading[parameter] = state[key]
        return unmarked(saved) | {"state": state}

    def _undo_narrowing(self, optimizer: Optimizer) -> None:
        """torch gives loaded state the parameter's dtype and device, and a master's belongs with the master."""

        def exact(cast: Any, saved: Any) -> Any:
            if isinstance(cast, Tensor) and cast.shape != saved.shape:  # it was kept from the device
                return saved
            is_narrowed = isinstance(cast, Tensor) and cast.dtype in (torch.bfloat16, torch.float16)
            return saved.to(cast.device, torch.float32) if is_narrowed else cast

        self.loads += 1
        make_watchable(optimizer)
        while self._loading:
            parameter, saved = self._loading.popitem()
            entry = stored_state(optimizer)[parameter]
            entry.update({name: compat.tree_map(exact, entry[name], value) for name, value in saved.items()})
        self.state_edits.after_load(optimizer)
        if self._whole_state is not None:
            self._whole_state.show()


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value


def _without_values(value: Any) -> Any:
    """torch would copy offloaded state to the device, which has no room for it."""
    return value.new_empty(0) if type(value) is Tensor and value.ndim else value


def shard_name(parallelism: Parallelism) -> str | None:
    """Whose part of the optimizer state this rank holds, unless it holds all."""
    world = parallelism.world
    return None if parallelism.whole_gradients else f"{parallelism.name} rank {world.rank} of {world.size}"
