"""What an optimizer keeps and what its step allocates, found by stepping another one of its class."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.planning.estimate import Ledger
from shardwise.engines.planning.fakes import Allocations, Fakes
from shardwise.engines.ranks import randomness
from shardwise.engines.sharding.shards import Shard
from shardwise.engines.training.update import is_elementwise, needs_closure, stepping_on_shards

_PROBE_ELEMENTS = 2**12


class _Cost(NamedTuple):
    """In bytes for each element of a parameter."""

    state: float
    temporaries: float
    #: The temporaries of all parameters of a group exist together.
    at_once: bool = False


class OptimizerCosts:
    def __init__(self, optimizers: Sequence[Optimizer], masters: Collection[Tensor], *, on_gpu: bool) -> None:
        self.optimizers, self._masters, self._on_gpu = optimizers, masters, on_gpu
        #: The classes that could not be stepped, and were counted as Adam.
        self.unknown: set[str] = set()
        self._costs: dict[object, _Cost] = {}

    def state(self, owned: Mapping[Tensor, int], *, on_shards: bool) -> int:
        """The bytes kept for this many elements of each parameter."""
        return round(sum(cost.state * n for group in self._groups(owned, on_shards) for cost, n in group))

    def temporaries(self, owned: Mapping[Tensor, int], *, on_shards: bool) -> int:
        most = 0.0
        for group in filter(None, self._groups(owned, on_shards)):
            sizes = [cost.temporaries * elements for cost, elements in group]
            most = max(most, sum(sizes) if group[0][0].at_once else max(sizes))
        return round(most)

    def _groups(self, owned: Mapping[Tensor, int], on_shards: bool) -> list[list[tuple[_Cost, int]]]:
        return [
            [(self._cost(optimizer, group, p, on_shards), owned[p]) for p in group["params"] if p in owned]
            for optimizer in self.optimizers
            for group in optimizer.param_groups
        ]

    def _cost(self, optimizer: Optimizer, group: dict[str, Any], like: Tensor, on_shards: bool) -> _Cost:
        if like in self._masters:  # which the optimizer is always shown in place of the parameter
            like, on_shards = torch.empty(like.shape, dtype=torch.float32, device="meta"), True
        size = like.element_size()
        if needs_closure(optimizer):  # LBFGS: a step and a change of gradient for each entry of its history
            return _Cost((2 * group.get("history_size", 0) + 2) * size, 4 * size, at_once=True)
        key = id(group), like.dtype, on_shards, None if is_elementwise(optimizer) else like.shape
        if key not in self._costs:
            try:
                self._costs[key] = self._probe(optimizer, group, like, on_shards)
            except Exception:  # the optimizer's own code, which may need anything
                self.unknown.add(type(optimizer).__name__)
                self._costs[key] = _Cost(2 * size, 2 * size)
        return self._costs[key]

    def _probe(self, optimizer: Optimizer, group: dict[str, Any], like: Tensor, on_shards: bool) -> _Cost:
        """An elementwise optimizer shows all on a small real tensor. Any other needs the shape."""
        small = is_elementwise(optimizer)
        shape = (_PROBE_ELEMENTS,) if small else like.shape
        ledger = Ledger()

        def allocated(tensor: Tensor) -> Callable[[], object]:
            ledger.add("buffers", nbytes := tensor.untyped_storage().nbytes())
            return functools.partial(ledger.add, "buffers", -nbytes)

        with (
            randomness.replaying(randomness.capture(only_torch=True)),
            torch.device("cpu"),
            contextlib.nullcontext() if small else Fakes().mode,
        ):
            parameter = nn.Parameter(torch.ones(shape, dtype=like.dtype))
            parameter.grad = torch.ones_like(parameter)
            accepted = inspect.signature(type(optimizer)).parameters
            settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
            defaults = {key: value for key, value in optimizer.defaults.items() if key in accepted}
            twin = type(optimizer)([settings | {"params": [parameter]}], **defaults)
            sharded = stepping_on_shards(twin, lambda p: Shard(p.detach(), True), lambda p: p.grad)
            with sharded if on_shards else contextlib.nullcontext():
                own = twin.param_groups[0]
                if self._on_gpu and own.get("foreach", False) is None and not own.get("fused"):
                    own["foreach"] = True  # torch's default there
                with Allocations(lambda _: lambda: None):
                    twin.step()
                with Allocations(allocated):
                    twin.step()
            leaves = compat.tree_leaves(list(twin.state.values()))
        state = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim)
        elements = max(parameter.numel(), 1)
        return _Cost(state / elements, ledger.estimate().peak_bytes / elements, bool(own.get("foreach")))
