"""The models and optimizers that one engine holds, and the order in which they are taken in and let go.

`release` undoes all that `prepare` changes. No module, optimizer or scheduler changes its class.

- Parameters move to the device with rank 0's values, and lose their `grad`. Except under `single` they get a hook after
  accumulation and an attribute that keeps the reducer alive. The user's such hooks wait for the reduction, and under
  fp16 until the gradient is unscaled. Their `data` lies in a bucket under `oss` and `sharded_ddp`, and is narrowed by
  `master_weights`, with two hooks that sum whole gradients in fp32. `overlap_all_gather` gives them a class that waits
  for the new weights. `fsdp`, `tensor_parallel` and `pipeline` replace them, and old references pass every use on.
- Modules get an instance's `forward` for recomputation, `compile`, `pipeline` and BatchNorm. They get forward hooks as
  units, as split layers, for watching the batch, for norms under `master_weights` on a CPU, and to refuse a weight that
  only a folder can fill. Sharded or narrowed ones get a `load_state_dict` hook. A sharded Hugging Face model gets an
  instance's `save_pretrained`, and the mark `_is_fsdp_managed_module`, which `generate` reads.
- The model has two forward hooks and an attribute `__prepare_scriptable__`, for `engine.report`.
- Under `context_parallel`, the model, its transformers submodels and its experts get an instance's `forward`.
- The thread has a torch function mode from a draw or a forward until its backward. `close` removes it too.
- An optimizer gets an instance's `step` and `add_param_group` and three `state_dict` hooks, and its state is cut to
  this rank's part. A scheduler gets an instance's `step`, `state_dict` and `__getstate__`.
"""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.batch import Batches
from shardwise.engines.errors import ConfigError, ShardwiseError
from shardwise.engines.modules import quantized
from shardwise.engines.modules.aliases import carrying_aliases
from shardwise.engines.modules.checks import (
    describe_model,
    describe_optimizer,
    refuse_overlapping_parameters,
    refuse_unusable_model,
    require_same_on_all_ranks,
)
from shardwise.engines.modules.departed import Members
from shardwise.engines.modules.gradient_hooks import graph_leaf
from shardwise.engines.modules.overrides import remove_overrides
from shardwise.engines.modules.replaced import current
from shardwise.engines.parallelism import Parallelism, assemble
from shardwise.engines.training.binding import Binding, shard_name
from shardwise.engines.training.probe import refuse_optimizer
from shardwise.engines.training.shard_state import loaded_shard, only_a_shard
from shardwise.engines.training.transforms import apply_transforms, check_transforms

_holders: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Parallelism]] = weakref.WeakKeyDictionary()


class Prepared:
    """`step` is what a bound optimizer's `step` calls."""

    def __init__(self, parallelism: Parallelism, step: Callable[..., Any], batches: Batches) -> None:
        self._parallelism, self._step, self._batches = parallelism, step, batches
        self.models: list[nn.Module] = []
        self.bindings: dict[Optimizer, Binding] = {}
        #: Every parameter that is kept equal across ranks, and whether a model holds it.
        self.parameters: dict[Tensor, bool] = {}
        #: Grows whenever `parameters` changes.
        self.generation = 0
        self._has_warned = False
        self._members: dict[nn.Module, Members] = {}
        #: Called with parameters that have joined a bound optimizer, before they get rank 0's values.
        self.before_adopting: Callable[[Sequence[Tensor]], None] = lambda _: None
        self.after_adopting: Callable[[], None] = lambda: None

    def add(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        if not isinstance(model, nn.Module):
            raise ShardwiseError(f"prepare takes an nn.Module first, not a {type(model).__name__}.")
        given, model = model, compat.uncompiled(model)
        is_new = not any(model is module for prepared in self.models for module in prepared.modules())
        self._check(model, optimizers, is_new)
        if is_new:
            with carrying_aliases(model):
                self._wrap(model, optimizers)
        if is_new or given is not model:
            self._batches.watch(given)
        for optimizer in optimizers:
            self.bind(optimizer)

    def bind(self, optimizer: Optimizer) -> Binding:
        if optimizer not in self.bindings:
            self._check_optimizer(optimizer)
            if loaded_shard(optimizer) is not None:
                self._refuse_foreign_shard(optimizer)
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

    def describe(self, parameter: Tensor) -> str:
        """How an error names it."""
        named = (entry for model in self.models for entry in model.named_parameters())
        shown = id(parameter), id(graph_leaf(parameter))  # the second, while its unit runs
        names = (f"'{compat.plain_key(name)}'" for name, one in named if id(one) in shown)
        return next(names, f"a parameter of shape {tuple(parameter.shape)}")

    def remove(self, model: nn.Module, device: torch.device) -> None:
        """Let go of the prepared models in `model`, and of their optimizers."""
        modules = set(model.modules())
        for prepared in [one for one in self.models if one in modules]:
            with self._members.pop(prepared).reunited(one for one in self.models if one is not prepared):
                self._unwrap(prepared, device)
        self._batches.release(model)

    def _unwrap(self, model: nn.Module, device: torch.device) -> None:
        self._batches.release(model)
        parameters = set[Tensor](model.parameters())
        bindings = [b for b in self.bindings.values() if not parameters.isdisjoint(b.refresh())]
        states = [binding.whole_state() for binding in bindings]
        for parameter in parameters:
            parameter.grad = None
            self.parameters.pop(parameter, None)
            self._parallelism.hooks.unwatch(parameter)
        self.generation += 1
        originals = self._take_masters(model, device)
        self._parallelism.unwrap(model, device)
        for parameter, values in originals.items():
            current(parameter).data = values
        quantized.give_back(model, device)
        remove_overrides(model)
        self.models.remove(model)
        del _holders[model]
        for binding, state in zip(bindings, states, strict=True):
            binding.undo()
            binding.follow_replacements()
            del self.bindings[binding.optimizer]
            binding.optimizer.load_state_dict(state)

    def _take_masters(self, model: nn.Module, device: torch.device) -> dict[Tensor, Tensor]:
        """The whole masters of the weights that `prepare` narrowed, in the dtypes in which those arrived."""
        parallelism = self._parallelism
        parallelism.masters.absorb(model.parameters())
        originals: dict[Tensor, Tensor] = {}
        for parameter in filter(parallelism.masters.narrowed.__contains__, model.parameters()):
            if (dtype := parallelism.masters.narrowed[parameter].arrived_as) != parameter.dtype:
                shard = parallelism.shard(parameter)
                whole = assemble(parallelism, parameter, shard.values if shard else None, "release", dtype)
                layout = torch.empty_strided(parameter.shape, parameter.stride(), device="meta")
                # Like that, so that channels_last stays.
                originals[parameter] = torch.empty_like(layout, dtype=dtype, device=device).copy_(whole)
        parallelism.masters.remove(model)
        return originals

    def _check(self, model: nn.Module, optimizers: Sequence[Optimizer], is_new: bool) -> None:
        parallelism = self._parallelism
        for optimizer in optimizers:
            self._check_optimizer(optimizer)
        if is_new:
            self._refuse_second_holder(model)
            refuse_unusable_model(model)
            if parallelism.world.size > 1:
                quantized.refuse_other_kinds(model)
        settings = dataclasses.asdict(dataclasses.replace(parallelism.options, device="auto"))
        lines = [f"engine '{parallelism.name}'"]
        lines += [f"{key}={getattr(value, '__name__', value)!r}" for key, value in settings.items()]
        lines += describe_model(model) if is_new else []
        names = {parameter: name for name, parameter in model.named_parameters()}
        lines += [line for optimizer in optimizers for line in describe_optimizer(optimizer, names)]
        require_same_on_all_ranks(lines, parallelism.world.lockstep)
        for optimizer in optimizers:
            self._refuse_foreign_shard(optimizer)
        if not is_new:
            return
        check_transforms(model, self.models, parallelism.options)
        if parallelism.options.master_weights:
            refuse_overlapping_parameters(model, "master_weights")
            if not _keeps_masters(parallelism):
                raise ConfigError(
                    f"Engine '{parallelism.name}' keeps no master weights. Remove master_weights."
                )
        parallelism.check(model, self.models, optimizers)

    def _check_optimizer(self, optimizer: Optimizer) -> None:
        parallelism = self._parallelism
        refuse_optimizer(
            optimizer,
            parallelism.name,
            parallelism.options,
            parallelism.world.size,
            whole_gradients=parallelism.whole_gradients,
        )

    def _refuse_foreign_shard(self, optimizer: Optimizer) -> None:
        """An optimizer may have loaded this very rank's state, and no other."""
        shard = loaded_shard(optimizer)
        foreign = None if shard == shard_name(self._parallelism) else shard
        foreign = self._parallelism.world.lockstep.reduce("prepare", foreign, lambda a, b: a or b)
        if foreign is not None:
            raise only_a_shard(foreign)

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
        self._parallelism.masters.remove(model)  # adopted, if an optimizer came before its model
        self._batches.add(model)
        quantized.take_over(model, self._parallelism.device)
        apply_transforms(model, self._parallelism)
        self._parallelism.wrap(model, [*self.bindings, *optimizers])
        self._hold_hooks(list(model.parameters()))
        self._parallelism.masters.cut(model)
        self.generation += 1
        self.models.append(model)
        self._members[model] = Members(model)
        _holders[model] = weakref.ref(self._parallelism)
        self.parameters |= dict.fromkeys(model.parameters(), True)
        for binding in self.bindings.values():  # an optimizer that spans this model and an earlier one
            binding.follow_replacements()
            binding.refresh()
            binding.shard_state(set(model.parameters()))
        self._warn_of_narrow_weights(model)

    def _hold_hooks(self, parameters: Sequence[Tensor]) -> None:
        """The user's must not see the loss scale. A reducer holds them anyway."""
        parallelism = self._parallelism
        if parallelism.options.precision == "fp16" and not parallelism.reduces_in_backward:
            for parameter in parameters:
                if parameter.is_floating_point() and not parameter.is_meta:
                    parallelism.hooks.watch(parameter)

    def _warn_of_narrow_weights(self, model: nn.Module) -> None:
        parallelism = self._parallelism
        if self._has_warned or parallelism.options.master_weights or not _keeps_masters(parallelism):
            return
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and parameter.dtype in (torch.bfloat16, torch.float16):
                self._has_warned = True
                short = "bf16" if parameter.dtype == torch.bfloat16 else "fp16"
                warnings.warn(
                    f"'{name}' is trained in {short}, which loses every update below its resolution. "
                    f"Set master_weights=True and precision='{short}' to keep them in fp32.",
                    stacklevel=5,
                )
                return

    def _adopt(self, parameters: list[Any]) -> None:
        # One on the meta device belongs to a model that is still to be prepared.
        if loose := [p for p in map(current, parameters) if p not in self.parameters and not p.is_meta]:
            self.before_adopting(loose)
            self._parallelism.adopt(loose)
            self._hold_hooks(loose)
            self._parallelism.masters.adopt(loose)
            self.generation += 1
            self.parameters |= dict.fromkeys(loose, False)
            self.after_adopting()


def _keeps_masters(parallelism: Parallelism) -> bool:
    """`shard` must give the masters, and `publish` round them."""
    return type(parallelism).shard is Parallelism.shard and type(parallelism).publish is Parallelism.publish
