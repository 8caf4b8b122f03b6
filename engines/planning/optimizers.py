"""What an optimizer keeps and what its step allocates, found by stepping another one of its class."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.data_parallel.layout import Layout, Scheme
from shardwise.engines.planning.fakes import Allocations, Fakes
from shardwise.engines.ranks import randomness
from shardwise.engines.sharding.shards import Shard
from shardwise.engines.training.low_bit import is_low_bit
from shardwise.engines.training.update import ShardView, is_elementwise, needs_closure
from shardwise.engines.training.usage import stored_in

_PROBE_ELEMENTS = 2**12
#: So many that the tables of 8-bit state weigh nothing beside them.
_QUANTIZED_ELEMENTS = 2**18


class _Cost(NamedTuple):
    """In bytes for each element of a parameter."""

    state: float
    temporaries: float
    #: The temporaries of all parameters of a group exist together.
    at_once: bool = False


class OptimizerCosts:
    def __init__(self, optimizers: Sequence[Optimizer], *, on_gpu: bool) -> None:
        self.optimizers, self._on_gpu = optimizers, on_gpu
        #: The classes that could not be stepped, and were counted as Adam.
        self.unknown: set[str] = set()
        self._costs: dict[object, _Cost] = {}

    def of(
        self, updated: Mapping[Tensor, int], layouts: Mapping[Tensor, Layout], scheme: Scheme
    ) -> tuple[int, int]:
        """The bytes of state and of temporaries, for this many elements of each parameter."""
        state = most = 0.0
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                temporaries = 0.0
                for parameter in filter(updated.__contains__, group["params"]):
                    cost = self._cost(optimizer, group, layouts[parameter], bool(scheme.preset.state))
                    state += cost.state * updated[parameter]
                    temporaries = temporaries * cost.at_once + cost.temporaries * updated[parameter]
                    most = max(most, temporaries)
        return round(state), round(most)

    def _cost(self, optimizer: Optimizer, group: dict[str, Any], layout: Layout, on_shards: bool) -> _Cost:
        dtype, size = layout.state.dtype, layout.state.dtype.itemsize
        if needs_closure(optimizer):  # LBFGS: a step and a change of gradient for each entry of its history
            return _Cost((2 * group.get("history_size", 0) + 2) * size, 4 * size, at_once=True)
        # An elementwise optimizer shows all on a small real tensor. Quantized state needs values too.
        shape, is_fake = layout.shape, not (is_elementwise(optimizer) or is_low_bit(optimizer))
        if is_elementwise(optimizer):
            shape = torch.Size([_PROBE_ELEMENTS])
        elif not is_fake and shape.numel() > _QUANTIZED_ELEMENTS:
            shape = torch.Size([_QUANTIZED_ELEMENTS])
        on_shards |= layout.has_master
        if (key := (id(group), dtype, shape, on_shards)) not in self._costs:
            try:
                self._costs[key] = self._probe(optimizer, group, dtype, shape, on_shards, is_fake)
            except Exception:  # the optimizer's own code, which may need anything
                self.unknown.add(type(optimizer).__name__)
                self._costs[key] = _Cost(2 * size, 2 * size)
        return self._costs[key]

    def _probe(
        self,
        optimizer: Optimizer,
        group: dict[str, Any],
        dtype: torch.dtype,
        shape: torch.Size,
        on_shards: bool,
        is_fake: bool,
    ) -> _Cost:
        changes = [0]

        def allocated(tensor: Tensor) -> Callable[[], object]:
            changes.append(tensor.untyped_storage().nbytes())
            return functools.partial(changes.append, -changes[-1])

        with (
            randomness.replaying(randomness.capture(only_torch=True)),
            torch.device("cpu"),
            torch.compiler.set_stance("force_eager") if is_low_bit(optimizer) else contextlib.nullcontext(),
            Fakes().mode if is_fake else contextlib.nullcontext(),
        ):
            parameter = nn.Parameter(torch.ones(shape, dtype=dtype))
            parameter.grad = torch.ones_like(parameter)
            accepted = inspect.signature(type(optimizer)).parameters
            settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
            defaults = {key: value for key, value in optimizer.defaults.items() if key in accepted}
            twin = type(optimizer)([settings | {"params": [parameter]}], **defaults)
            sharded = ShardView(twin, lambda p: Shard(p.detach(), True), lambda p: p.grad)
            with sharded if on_shards else contextlib.nullcontext():
                own = twin.param_groups[0]
                if self._on_gpu and own.get("foreach", False) is None and not own.get("fused"):
                    own["foreach"] = True  # torch's default there
                with Allocations(lambda _: lambda: None):
                    twin.step()
                with Allocations(allocated):
                    twin.step()
            leaves = compat.tree_leaves(list(twin.state.values()))
        state = sum(
            part.nbytes
            for leaf in leaves
            if isinstance(leaf, Tensor) and leaf.ndim
            for part in stored_in(leaf)
        )
        elements = max(parameter.numel(), 1)
        return _Cost(
            state / elements, max(itertools.accumulate(changes)) / elements, bool(own.get("foreach"))
        )
