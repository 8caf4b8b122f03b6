"""Where a sequence is cut: as it enters a transformers model, or by `engine.split_sequence`."""

import contextlib
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.context_parallel import rules
from shardwise.engines.context_parallel.cuts import Cut, Group
from shardwise.engines.context_parallel.sliced import Sliced, piece, sliced, whole
from shardwise.engines.data.fingerprints import fingerprint
from shardwise.engines.errors import ConfigError, ShardwiseError
from shardwise.engines.expert_parallel.plan import find_experts
from shardwise.engines.modules.activation_checkpoint import checkpoint_plainly
from shardwise.engines.modules.batches import map_leaves, tensors_in
from shardwise.engines.modules.blocks import has_forward
from shardwise.engines.modules.overrides import SharedForward, overrides_of
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.ranks import randomness
from shardwise.engines.ranks.grid import Grid

Sliced.rule = rules.apply

#: What transformers calls the arguments that have the positions in their second dimension.
_SEQUENCES = frozenset(["input_ids", "inputs_embeds"])
_CUTTING = "cutting a sequence"
_REMEDY = "All ranks of a context group must run each forward, also to evaluate."
_CHECKPOINT = "_gradient_checkpointing_func"
#: Reading a batch makes the host wait for a GPU, and a loader that is wrong is wrong from the start.
_BATCHES_READ_ON_A_GPU = 3
#: Without gradients, a result up to this size is returned whole, so that one rank alone can use it.
_WHOLE_RESULT_BYTES = 256 * 2**20


class ContextParallel:
    def __init__(self, grid: Grid, parallelism: Parallelism) -> None:
        self._partition, self._ranks = grid.groups("context"), grid.group("context")
        self._parallelism, self._spreads_experts = parallelism, grid.expert_size > 1
        #: How many batches have been compared, and how many entries are running.
        self.batches = self.depth = 0

    @staticmethod
    def check(model: nn.Module) -> None:
        """Refuse code that would take a slice for the whole sequence."""
        for name, module in model.named_modules():
            if compat.is_compiled(module):
                raise ConfigError(
                    f"context_parallel follows the sequence through Python, and '{name or type(module).__name__}' "
                    "is compiled or scripted. Pass the plain module."
                )
            kind = module.config._attn_implementation if _is_a(module, "PreTrainedModel") else None
            if kind not in (None, "sdpa", "eager"):
                raise ConfigError(
                    f"context_parallel cannot divide the kernel of attn_implementation={kind!r}. Load the model "
                    "with attn_implementation='sdpa'."
                )

    def attach(self, model: nn.Module) -> None:
        """All ranks must call."""
        self._agree(None)
        pretrained = [module for module in model.modules() if _is_a(module, "PreTrainedModel")]
        takers = {one for one in pretrained if _SEQUENCES & inspect.signature(one.forward).parameters.keys()}
        for module in dict.fromkeys([model] * has_forward(model) + pretrained):
            if not any(isinstance(one, _ModelEntry) for one in overrides_of(module)):
                _ModelEntry(module, self, cuts=not takers.intersection(module.modules()) - {module})
        for layer in find_experts(model):
            if layer.fused is not None and (self._spreads_experts or _is_of_transformers(type(layer.fused))):
                _FusedExperts(layer.module, self)
            elif self._spreads_experts:
                _ListedExperts(layer.module, self)

    def split(self, tensor: Tensor, dim: int, batch: Any = None) -> Tensor:
        """All ranks of the group must call. A sequence with fewer than two positions for each stays whole."""
        if isinstance(tensor, Sliced):
            return tensor
        if not compat.in_backward():
            with self._parallelism.unwatched():
                self._agree(tensor if batch is None else batch)
        group, length, tensor = self._group, tensor.shape[dim], tensor.to(self._group.device)
        if torch.is_grad_enabled() and not compat.in_backward():
            self._parallelism.hooks.take_over()  # a plain backward is watched only on several data ranks
        if length < 2 * group.size:
            return tensor
        cut = Cut.even(group, length, dim % tensor.ndim)
        return self.converted(tensor, lambda one: sliced(cut.copy_own(group.with_mean_gradient(one)), cut))

    def joined(self, values: Any, most_bytes: float = math.inf) -> Any:
        """With whole tensors in place of the sliced ones. All ranks of the group must call."""
        return self.converted(
            values, lambda one: whole(one) if one.numel() * one.itemsize <= most_bytes else one
        )

    def converted(self, values: Any, convert: Callable[[Tensor], Tensor]) -> Any:
        """Each new tensor has the samples of the one that it was made from."""

        def visit(value: Any) -> Any:
            return self._parallelism.label_like(convert(value), value) if isinstance(value, Tensor) else value

        with self._parallelism.unwatched():
            return map_leaves(visit, values)

    @functools.cached_property
    def _group(self) -> Group:
        ranks = self._parallelism.world.collectives(self._partition, lane="context")
        return Group(ranks, self._parallelism.before_own_collective)

    def _agree(self, batch: Any) -> None:
        """What is computed whole must be alike in the group: the batch, and so the random numbers too."""
        group, lockstep = self._group, self._parallelism.world.lockstep_of(self._partition)
        group.constants.clear()
        tensors = [one for one in tensors_in(batch) if not isinstance(one, Sliced)]
        is_read = group.device.type == "cpu" or self.batches < _BATCHES_READ_ON_A_GPU
        self.batches += batch is not None
        # A GPU's kernels may not repeat, so numbers that they have computed may differ a little.
        read = [one for one in tensors if is_read and not (one.is_floating_point() and one.grad_fn)]
        state = randomness.capture(group.device)
        marks = [tuple(one.shape) for one in tensors], fingerprint(read), fingerprint(state)
        lockstep.log.remedies[_CUTTING] = _REMEDY
        told = lockstep.gather(_CUTTING, marks)
        if other := next((at for at, one in enumerate(told) if one[:2] != told[0][:2]), None):
            raise ShardwiseError(
                f"Ranks {self._ranks[0]} and {self._ranks[other]} compute slices of one sequence but were given "
                "different batches. Use engine.prepare_loader, or shard by engine.data_rank, and seed "
                "augmentations by it too."
            )
        if any(one != told[0] for one in told):
            randomness.restore(lockstep.broadcast(_CUTTING, state), group.device)


class _ModelEntry(SharedForward[ContextParallel]):
    """On the prepared model and each transformers model in it. The innermost of those `cuts`."""

    def __init__(self, module: nn.Module, context: ContextParallel, *, cuts: bool) -> None:
        names = list(inspect.signature(module.forward).parameters)
        super().__init__(module, context)
        self._cuts = cuts
        self._keys = [key for at, name in enumerate(names) if name in _SEQUENCES for key in (name, at)]

    def _sequences(self, given: dict[Any, Any]) -> list[Any]:
        """The keys of the arguments to cut. A wrong choice would cost memory, and not the result."""
        tensors = {key: one for key, one in given.items() if isinstance(one, Tensor) and one.ndim > 1}
        # `generate` passes a cache, and then runs whole on each rank, with that rank's own prompts.
        is_generating = not torch.is_grad_enabled() and any(_is_a(one, "Cache") for one in given.values())
        if not self._cuts or is_generating:
            return []
        if self._keys or any(isinstance(one, Sliced) for one in tensors_in(given)):
            return [key for key in self._keys if key in tensors]
        return [key for key, one in tensors.items() if one.ndim == 2 and one.dtype == torch.int64][:1]

    def run(self, context: ContextParallel, args: Any, kwargs: Any) -> Any:
        given, trains = dict(enumerate(args)) | kwargs, torch.is_grad_enabled()
        for key in self._sequences(given):
            given[key] = context.split(given[key], 1, (args, kwargs))
        context.depth += 1
        try:
            with _checkpointing_plainly(self.module) if trains and self._cuts else contextlib.nullcontext():
                output = self.__wrapped__(*[given.pop(at) for at in range(len(args))], **given)
        finally:
            context.depth -= 1
        if context.depth or compat.in_backward():
            return output
        if trains and not context.batches:
            warnings.warn(
                "context_parallel has found no sequence to cut, so each rank of a group computes all of it. Pass "
                "the model's inputs through engine.split_sequence.",
                stacklevel=1,
            )
        return output if trains else context.joined(output, _WHOLE_RESULT_BYTES)


class _ListedExperts(SharedForward[ContextParallel]):
    """Their block's own loop may compare tokens, as for a capacity, and expert parallelism needs plain tensors."""

    def run(self, context: ContextParallel, args: Any, kwargs: Any) -> Any:
        args, kwargs = context.joined((args, kwargs))
        return self.__wrapped__(*args, **kwargs)


class _FusedExperts(_ListedExperts):
    """They take each token with its choice of experts and their weights, so they can be given the slices."""

    def run(self, context: ContextParallel, args: Any, kwargs: Any) -> Any:
        tokens, *others = tensors_in((args, kwargs))
        cut = tokens.cut if isinstance(tokens, Sliced) else None
        if cut is None or cut.dim or not all(cut.counts) or any(len(one) != len(tokens) for one in others):
            return super().run(context, args, kwargs)
        args, kwargs = context.converted((args, kwargs), lambda one: piece(one, cut))
        return context.converted(self.__wrapped__(*args, **kwargs), lambda one: sliced(one.view_as(one), cut))


@contextlib.contextmanager
def _checkpointing_plainly(model: nn.Module) -> Iterator[None]:
    """For `gradient_checkpointing_enable`, which may be called at any time."""
    with contextlib.ExitStack() as undo:
        for table in map(vars, model.modules()):
            if (checkpoint := table.get(_CHECKPOINT)) is not None:
                undo.callback(table.__setitem__, _CHECKPOINT, checkpoint)
                table[_CHECKPOINT] = functools.partial(checkpoint_plainly, checkpoint)
        yield


def _is_a(value: Any, name: str) -> bool:
    """Of a class of transformers, which need not be installed."""
    return any(one.__name__ == name and _is_of_transformers(one) for one in type(value).__mro__)


def _is_of_transformers(kind: type) -> bool:
    return kind.__module__.startswith("transformers.")
