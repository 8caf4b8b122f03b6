"""Where a sequence is cut: as it enters a transformers model, or by `engine.split_sequence`."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from shardwise.engines import compat
from shardwise.engines.context_parallel import rules
from shardwise.engines.context_parallel.cuts import Cut, Group
from shardwise.engines.context_parallel.sliced import Sliced, sliced
from shardwise.engines.data.fingerprints import fingerprint
from shardwise.engines.errors import ConfigError, ShardwiseError
from shardwise.engines.modules.batches import map_leaves, tensors_in
from shardwise.engines.modules.blocks import has_forward
from shardwise.engines.modules.overrides import ForwardOverride, overrides_of
from shardwise.engines.ranks import randomness
from shardwise.engines.ranks.grid import Grid
from shardwise.engines.ranks.world import World

Sliced.rule = rules.apply

#: What transformers calls the arguments that have the positions in their second dimension.
_SEQUENCES = ("input_ids", "inputs_embeds")
#: Reading a batch makes the host wait for a GPU, and a loader that is wrong is wrong from the start.
_BATCHES_READ_ON_A_GPU = 3
#: Without gradients, a result up to this size is returned whole, so that one rank alone can use it.
_WHOLE_RESULT_BYTES = 256 * 2**20


class ContextParallel:
    """`meet` is called before each collective."""

    def __init__(self, grid: Grid, world: World, meet: Callable[[], None]) -> None:
        self._partition, self._ranks = grid.groups("context"), grid.group("context")
        self._world, self._meet = world, meet
        #: How many batches have been compared, and how many entries are running.
        self.batches = self.depth = 0

    def check(self, model: nn.Module) -> None:
        """Refuse code that would take a slice for the whole sequence."""
        for name, module in model.named_modules():
            if compat.is_compiled(module):
                raise ConfigError(
                    f"context_parallel follows the sequence through Python, and '{name or type(module).__name__}' "
                    "is compiled or scripted. Pass the plain module."
                )
            kind = module.config._attn_implementation if _is_a(module, "PreTrainedModel") else None  # type: ignore[union-attr]
            if kind not in (None, "sdpa", "eager"):
                raise ConfigError(
                    f"context_parallel cannot divide the kernel of attn_implementation={kind!r}. Load the model "
                    "with attn_implementation='sdpa'."
                )

    def attach(self, model: nn.Module) -> None:
        """All ranks must call."""
        self._agree(None)
        pretrained = [module for module in model.modules() if _is_a(module, "PreTrainedModel")]
        takers = {
            one for one in pretrained if set(_SEQUENCES) & set(inspect.signature(one.forward).parameters)
        }
        for module in dict.fromkeys([model] * has_forward(model) + pretrained):
            if not any(isinstance(one, _Entry) for one in overrides_of(module)):
                _Entry(module, self, cuts=takers.intersection(module.modules()) == {module})

    def split(self, tensor: Tensor, dim: int, batch: Any = None) -> Tensor:
        """All ranks of the group must call. A sequence with fewer than two positions for each stays whole."""
        if isinstance(tensor, Sliced):
            return tensor
        if not compat.in_backward():
            self._agree(tensor if batch is None else batch)
        if tensor.shape[dim] < 2 * self._group.size:
            return tensor
        return _cut_sequence(tensor, Cut.even(self._group, tensor.shape[dim], dim % tensor.ndim))

    @functools.cached_property
    def _group(self) -> Group:
        return Group(self._world.collectives(self._partition, lane="context"), self._meet)

    def _agree(self, batch: Any) -> None:
        """What is computed whole must be alike in the group: the batch, and so the random numbers too."""
        group, lockstep = self._group, self._world.lockstep_of(self._partition)
        group.constants.clear()
        tensors = [one for one in tensors_in(batch) if not isinstance(one, Sliced)]
        is_read = group.device.type == "cpu" or self.batches < _BATCHES_READ_ON_A_GPU
        self.batches += batch is not None
        # A GPU's kernels may not repeat, so numbers that they have computed may differ a little.
        read = [one for one in tensors if is_read and not (one.is_floating_point() and one.grad_fn)]
        state = randomness.capture(group.device)
        marks = [tuple(one.shape) for one in tensors], fingerprint(read), fingerprint(state)
        told = lockstep.gather("cutting a sequence", marks)
        if other := next((at for at, one in enumerate(told) if one[:2] != told[0][:2]), None):
            raise ShardwiseError(
                f"Ranks {self._ranks[0]} and {self._ranks[other]} compute slices of one sequence but were given "
                "different batches. Use engine.prepare_loader, or shard by engine.data_rank, and seed "
                "augmentations by it too."
            )
        if any(one != told[0] for one in told):
            randomness.restore(lockstep.broadcast("cutting a sequence", state), group.device)


def _cut_sequence(tensor: Tensor, cut: Cut) -> Tensor:
    """One operation for whatever watches the batch, so that its label follows."""
    if has_torch_function_unary(tensor):
        return handle_torch_function(_cut_sequence, (tensor,), tensor, cut)
    return sliced(cut.take(cut.group.with_mean_gradient(tensor.to(cut.group.device))), cut)


def _join_sequence(value: Any) -> Any:
    """As `_cut_sequence`. It has no rule, so its argument arrives gathered."""
    if isinstance(value, Sliced) and value.numel() * value.itemsize <= _WHOLE_RESULT_BYTES:
        return handle_torch_function(_join_sequence, (value,), value)
    return value


class _Entry(ForwardOverride):
    """On the prepared model and each transformers model in it. The innermost of those `cuts`."""

    def __init__(self, module: nn.Module, context: ContextParallel, *, cuts: bool) -> None:
        names = list(inspect.signature(module.forward).parameters) if cuts else []
        super().__init__(module)
        self._context: ContextParallel | None = context
        self._places = {name: names.index(name) for name in _SEQUENCES if name in names}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (context := self._context) is None:
            return self.__wrapped__(*args, **kwargs)
        given, trains = dict(enumerate(args)) | kwargs, torch.is_grad_enabled()
        # `generate` passes a cache, and then runs whole on each rank, with that rank's own prompts.
        if self._places and (trains or not any(_is_a(one, "Cache") for one in given.values())):
            for key in (key for place in self._places.items() for key in place):
                if isinstance(tensor := given.get(key), Tensor) and tensor.ndim > 1:
                    given[key] = context.split(tensor, 1, (args, kwargs))
        context.depth += 1
        try:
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
        return output if trains else map_leaves(_join_sequence, output)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_context": None}  # a copy of the model is not prepared


def _is_a(value: Any, name: str) -> bool:
    """Of a class of transformers, which need not be installed."""
    return any(
        one.__name__ == name and one.__module__.startswith("transformers.") for one in type(value).__mro__
    )
