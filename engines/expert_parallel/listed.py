"""Runs experts that are modules in a list, under whatever loop their block has.

That loop may skip experts, repeat them and take them in any order, differently on each rank. So they take turns:

1. Each rank tells the others which expert it is calling, or that its block has returned.
2. The callers of the first such expert send their tokens to its rank, which runs it on all of them at once.
3. The results go back, and those callers go on. The other ranks ask again.

All ranks take part in every turn, if only with no rows, and so must their backward. A chain of links through the
turns, tied to the block's output, sees to that.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.expert_parallel.exchange import ExpertForward, Spread, transposed
from shardwise.engines.modules.batches import map_leaves, tensors_in
from shardwise.engines.ranks import randomness


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Stands for a tensor in a message."""

    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Rows":
        return cls(tensor.shape[1:], tensor.dtype, tensor.requires_grad and torch.is_grad_enabled())


class _Request(NamedTuple):
    """Ranks whose calls are equal share a turn."""

    expert: int
    arguments: Any
    records: bool
    autocast: tuple[torch.dtype, bool]


class BlockForward(ExpertForward):
    def __init__(self, spread: Spread) -> None:
        super().__init__(spread.layer.module, spread, innermost=True)
        self.turns: _Turns | None = None
        self.experts = [_ListedForward(one, spread, self, at) for at, one in enumerate(spread.layer.listed)]

    def run(self, spread: Spread, args: Any, kwargs: Any) -> Any:
        unwatched = spread.exchange.parallelism.unwatched
        with spread.showing(False):
            with unwatched():
                turns = _Turns(spread, self.experts, tensors_in((args, kwargs)))
            outer, self.turns = self.turns, turns
            try:
                output = self.__wrapped__(*args, **kwargs)
            finally:
                self.turns = outer
            with unwatched():
                return turns.finish(output)


class _ListedForward(ExpertForward):
    def __init__(self, module: nn.Module, spread: Spread, block: BlockForward, number: int) -> None:
        super().__init__(module, spread, innermost=False)
        self._block, self._number, self.is_probed = block, number, False

    @torch.no_grad()
    def require_independent_rows(self, spread: Spread, arguments: Any) -> None:
        """A rank's tokens meet only those of its group, so a result must not change with the row beside it."""

        def beside(changed: slice, value: Tensor) -> Tensor:
            value = value[[0, 0]]
            value[changed] = value[changed] * 0.5 + 0.25 if value.is_floating_point() else value[changed]
            return value

        device, results = spread.exchange.ranks.device, []
        for changed in (slice(0), slice(1, 2), slice(1)):
            args, kwargs = compat.tree_map_only(Tensor, functools.partial(beside, changed), arguments)
            with randomness.replaying(randomness.capture(device), device):
                results.append(tensors_in(self.__wrapped__(*args, **kwargs)))
        for same, first, second in zip(*results, strict=True):
            if not torch.allclose(same, torch.cat([first[:1], second[1:]]), 1e-4, 1e-6, equal_nan=True):
                raise ShardwiseError(
                    f"An expert of '{spread.layer.name}' mixes its tokens, of which it would see only some. Take "
                    "such statistics in its block, or remove expert_parallel."
                )
        self.is_probed = True

    def run(self, spread: Spread, args: Any, kwargs: Any) -> Any:
        if (turns := self._block.turns) is None:
            if compat.in_backward():
                raise ShardwiseError(
                    f"Backward calls one expert of '{spread.layer.name}' again, for which the other ranks are not "
                    "there. Checkpoint the whole block, or name the expert's class in activation_checkpointing."
                )
            return self.__wrapped__(*args, **kwargs)
        with spread.exchange.parallelism.unwatched():
            return turns.call(self._number, (args, kwargs))


class _Turns:
    """Those of one forward of a block."""

    def __init__(self, spread: Spread, experts: Sequence[_ListedForward], inputs: list[Tensor]) -> None:
        self._spread, self._experts, self._name = spread, experts, spread.layer.name
        self._exchange, self._device = spread.exchange, spread.exchange.ranks.device
        #: What may get a gradient through the block.
        self._sources = [*inputs, *spread.leaves]
        self._link = _Tie.apply(0, torch.empty(0, device=self._device), *self._sources)[0]
        self._sources += [one for one in spread.layer.module.parameters() if type(one) is nn.Parameter]
        self._edges = [(one.grad_fn or id(one), one.output_nr) for one in self._sources]
        self._first_node, self._has_called = internals.next_node_number(), False

    def call(self, expert: int, arguments: Any) -> Any:
        given = [one for one in compat.tree_leaves(arguments) if isinstance(one, Tensor)]
        is_one_token = bool(given) and given[0].ndim == 1 and given[0].is_floating_point()
        arguments = _at(arguments, None) if is_one_token else arguments
        rows = 1 if is_one_token else len(given[0]) if given and given[0].ndim else -1
        form, tensors = self._outline(arguments, rows, "takes")
        kind = self._device.type
        autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        wanted = _Request(expert, form, torch.is_grad_enabled(), autocast)
        self._has_called = True
        while True:
            served, result = self._turn(wanted, tensors)
            if served == wanted:
                result = _at(result, 0) if is_one_token else result
                for one in tensors_in(result):
                    self._exchange.parallelism.label_like(one, given[0])
                return result

    def finish(self, output: Any) -> Any:
        """Serve the other ranks until their blocks have returned too."""
        while self._turn(None, [])[0] is not None:
            pass
        # The ranks must reduce the same gradients, so each gives zeros to what only others have used.
        reached = self._reached([*tensors_in(output), self._link])
        anywhere = set().union(*self._exchange.tell(self._name, "returning", reached))
        if not self._has_called:  # its router is then reached only through what no loss may use
            reached = self._reached([self._link])
        missing = [self._sources[at] for at in sorted(anywhere - reached)]
        tied = [one for one in dict.fromkeys(tensors_in(output)) if one.ndim and one.is_floating_point()]
        if not (torch.is_grad_enabled() and self._link.requires_grad):
            return output
        if not tied:
            raise ShardwiseError(
                f"'{self._name}' calls experts and returns no tensor of their results, so backward would not reach "
                "them on all ranks. Return the mixture's output from its forward, or remove expert_parallel."
            )
        aliases = _Tie.apply(len(tied), *tied, self._link, *missing)
        label_like = self._exchange.parallelism.label_like
        new = {id(one): label_like(alias, one) for one, alias in zip(tied, aliases, strict=True)}
        return map_leaves(lambda leaf: new.get(id(leaf), leaf), output)

    def _turn(self, wanted: _Request | None, tensors: list[Tensor]) -> tuple[_Request | None, Any]:
        exchange, name, ranks = self._exchange, self._name, self._exchange.ranks
        told = exchange.tell(name, "calling an expert", (wanted, len(tensors[0]) if tensors else 0))
        call = min((one for one, _ in told if one is not None), key=lambda one: one.expert, default=None)
        if call is None:
            return None, None
        owner = next(at for at in range(ranks.size) if call.expert in self._spread.layer.held(at, ranks.size))
        callers = [(one == call, rows) for one, rows in exchange.of_group(told)]
        counts = [[rows * (calls and to == owner) for to in range(ranks.size)] for calls, rows in callers]
        with torch.set_grad_enabled(call.records):
            args, kwargs = self._send(counts, call.arguments, tensors if wanted == call else None)
            form, results = None, None
            if ranks.rank == owner and any(calls for calls, _ in callers):
                autocast = torch.autocast(self._device.type, *call.autocast)
                with exchange.awaited(), self._spread.showing(True), autocast:
                    expert, rows = self._experts[call.expert], sum(one[owner] for one in counts)
                    form, results = self._outline(expert.__wrapped__(*args, **kwargs), rows, "returns")
                    if rows and not expert.is_probed:
                        expert.require_independent_rows(self._spread, (args, kwargs))
            form = next(one for one in exchange.tell(name, "answering", form) if one is not None)
            return call, self._send(transposed(counts), form, results)

    def _send(self, counts: Any, form: Any, tensors: list[Tensor] | None) -> Any:
        """What arrives, in that form. Without `tensors` this rank sends no rows."""
        tensors = tensors or [
            torch.empty(0, *one.shape, dtype=one.dtype, device=self._device, requires_grad=one.requires_grad)
            for one in compat.tree_leaves(form)
            if isinstance(one, _Rows)
        ]
        *arrived, link = self._exchange.send(self._name, counts, tensors, self._link)
        self._link = link if link.requires_grad else self._link
        return compat.tree_map_only(_Rows, lambda _: arrived.pop(0), form)

    def _outline(self, value: Any, rows: int, verb: str) -> tuple[Any, list[Tensor]]:
        leaves = compat.tree_leaves(value)
        tensors = [one for one in leaves if isinstance(one, Tensor)]
        is_plain = all(isinstance(one, Tensor | int | float | str | None) for one in leaves)
        if not (is_plain and tensors and all(one.shape[:1] == (rows,) for one in tensors)):
            raise ShardwiseError(
                f"An expert of '{self._name}' {verb} something else than tensors with a row for each token, which "
                "is all that can travel to another rank. Compute the rest in its block, or remove expert_parallel."
            )
        return compat.tree_map_only(Tensor, _Rows.of, value), tensors

    def _reached(self, outputs: list[Tensor]) -> set[int]:
        """The places of the sources to which this rank's graph leads from `outputs`."""
        edges = {(one.grad_fn or id(one), one.output_nr) for one in outputs if one.requires_grad}
        waiting: list[Any] = [node for node, _ in edges if not isinstance(node, int)]
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            is_inside = internals.node_number(node) >= self._first_node
            if not is_inside and not node.name().startswith("ToCopy"):  # autocast keeps its casts of weights
                continue
            for source, number in node.next_functions:
                if (leaf := getattr(source, "variable", None)) is not None:
                    edges.add((id(leaf), 0))
                elif source is not None and is_inside:
                    edges.add((source, number))
                    waiting += [source] * (source not in seen)
                    seen.add(source)
        return {at for at, edge in enumerate(self._edges) if edge in edges}


class _Tie(torch.autograd.Function):
    """Passes on the first `count` tensors, whose backward then gives zeros to the others.

    With none it starts a chain, and gives them nothing: it only keeps the chain on the way to them.
    """

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.count, ctx.others = count, [(one.shape, one.dtype, one.device) for one in tensors[count:]]
        ctx.set_materialize_grads(False)
        # A recomputation stops at the last tensor that is saved, and must first serve the other ranks.
        ctx.save_for_backward(tensors[count].detach())
        return tuple(one.detach() for one in tensors[: count or 1])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # which recomputes now, on all ranks alike
        others = [
            torch.zeros(shape, dtype=dtype, device=device) if ctx.count else None
            for shape, dtype, device in ctx.others
        ]
        return None, *gradients[: ctx.count], *others


def _at(value: Any, index: int | None) -> Any:
    return compat.tree_map_only(Tensor, lambda one: one[index], value)
