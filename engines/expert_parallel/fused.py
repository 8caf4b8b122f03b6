"""Runs fused experts: each token goes once to every rank that has an expert for it, and their sums come back."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.expert_parallel.exchange import ExpertForward, Spread, transposed
from shardwise.engines.expert_parallel.plan import adapters_around

_PROBED_TOKENS = 8


class FusedForward(ExpertForward):
    """The module's own forward computes, on this rank's experts alone and with one expert for each row."""

    def __init__(self, spread: Spread) -> None:
        super().__init__(spread.layer.module, spread, innermost=True)
        layer, ranks = spread.layer, spread.exchange.ranks
        assert layer.fused is not None
        self._signature = inspect.signature(type(layer.fused).forward)
        self._own = layer.held(ranks.rank, ranks.size)
        self._ends = torch.tensor([layer.held(rank, ranks.size).stop for rank in range(ranks.size)])
        self._ends = self._ends.to(ranks.device)
        # transformers' own have this mark, and its kernels hold them to the contract.
        self._is_trusted = hasattr(layer.fused, "has_gate")

    def run(self, spread: Spread, args: Any, kwargs: Any) -> Any:
        parallelism = spread.exchange.parallelism
        hidden, index, weights, forward = self._arguments(args, kwargs)
        with parallelism.unwatched():
            output = self._route(spread, hidden, index, weights, forward)
        return parallelism.label_like(output, hidden)

    def _arguments(self, args: Any, kwargs: Any) -> tuple[Tensor, Tensor, Tensor, Any]:
        """The tokens, their experts and their weights, and a forward that takes them in this order."""
        _, hidden, index, weights = self._signature.bind(None, *args, **kwargs).arguments.values()
        if index.is_floating_point() and not weights.is_floating_point():
            return hidden, weights, index, lambda x, i, w: self.__wrapped__(x, w, i)
        return hidden, index, weights, self.__wrapped__

    def _route(self, spread: Spread, hidden: Tensor, index: Tensor, weights: Tensor, forward: Any) -> Tensor:
        exchange, name = spread.exchange, spread.layer.name
        rank, size = exchange.ranks.rank, exchange.ranks.size
        fits = hidden.ndim == index.ndim == 2 and len(hidden) == len(index) and index.shape == weights.shape
        if not fits or index.is_floating_point() or index.dtype == torch.bool:
            shapes = [tuple(one.shape) for one in (hidden, index, weights)]
            raise ShardwiseError(
                f"expert_parallel takes '{name}' for fused experts, whose arguments have the shapes (tokens, "
                f"features), (tokens, k) and (tokens, k), but it got {shapes}. Flatten the tokens, or "
                "remove the option."
            )
        # An index outside the experts, which marks a token that the router has dropped, goes to no rank.
        owners = torch.bucketize(index.contiguous(), self._ends, right=True).masked_fill_(index < 0, size)
        choices = owners.new_zeros(len(index), size + 1).scatter_add_(1, owners, torch.ones_like(owners))
        choices = choices[:, :size].T  # (ranks, tokens)
        rows, pairs = torch.stack([choices.count_nonzero(1), choices.sum(1)]).tolist()
        tokens = choices.nonzero()[:, 1]
        outgoing = [one.index_select(0, tokens) for one in (hidden, index.int(), weights)]
        form = torch.is_grad_enabled(), [(one.shape[1], one.dtype, one.requires_grad) for one in outgoing]
        told = exchange.tell(name, "counting tokens", (rows, pairs, form))
        if any(other != form for *_, other in told):
            raise ShardwiseError(
                f"The ranks call '{name}' with different dtypes, widths or needs for gradients, so its tokens cannot "
                "travel. Run the model in the same mode on all ranks."
            )
        counts = [one for one, *_ in exchange.of_group(told)]
        *arrived, _ = exchange.send(name, counts, outgoing)
        with exchange.awaited(), spread.showing(True), self._with_own_experts(spread):
            if not self._is_trusted and index.shape[1] > 1:
                self._require_a_sum(spread, forward, hidden, weights)
            sums = self._compute(forward, sum(one[rank] for _, one, _ in exchange.of_group(told)), *arrived)
        returned, _ = exchange.send(name, transposed(counts), [sums])
        return add_up(returned, tokens, len(hidden))

    def _compute(self, forward: Any, pairs: int, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        own, count = self._own, len(hidden)
        if not pairs:  # a token whose result is dropped, so that the weights get the zeros of one process
            hidden, weights = (torch.cat([one, one.new_ones(1, one.shape[1])]) for one in (hidden, weights))
            return forward(hidden, index.new_zeros(1, 1, dtype=torch.int64), weights[:, :1])[:0]
        # `nonzero` would wait for the device.
        is_foreign = (index < own.start) | (index >= own.stop)
        places = is_foreign.view(-1).byte().argsort(stable=True)[:pairs]
        index, weights = (one.reshape(-1, 1).index_select(0, places) for one in (index, weights))
        if pairs == count:
            return forward(hidden, index.long() - own.start, weights)
        rows = places // is_foreign.shape[1]
        return add_up(forward(hidden.index_select(0, rows), index.long() - own.start, weights), rows, count)

    @contextlib.contextmanager
    def _with_own_experts(self, spread: Spread) -> Iterator[None]:
        """The module counts only this rank's experts, and LoRA, which stays whole, gives only their updates."""
        layer, own = spread.layer, slice(self._own.start, self._own.stop)
        counts = [key for key, one in vars(layer.fused).items() if type(one) is int and one == layer.count]
        with contextlib.ExitStack() as undo:
            for key in counts:
                if key.lower().endswith("experts"):
                    undo.callback(setattr, layer.fused, key, layer.count)
                    setattr(layer.fused, key, len(self._own))
            for adapter in adapters_around(layer.module):
                for method in {"get_delta_factors", "get_delta_weight"}.intersection(dir(type(adapter))):
                    undo.callback(vars(adapter).pop, method)
                    vars(adapter)[method] = functools.partial(_rows_of, getattr(adapter, method), own)
            yield

    @torch.no_grad()
    def _require_a_sum(self, spread: Spread, forward: Any, hidden: Tensor, weights: Tensor) -> None:
        """A module that normalises over a token's experts, or knows their number, cannot take them one by one."""
        hidden, weights = _trial_rows(hidden), _trial_rows(weights)
        index, weights = (weights * 100).long() % len(self._own), weights.abs()
        text = (
            f"'{spread.layer.name}' does not return the sum of its experts' weighted results for any number of "
            "them, so its experts cannot run on different ranks. Normalise outside that module and take k from the "
            "shape of the indices, or remove expert_parallel."
        )
        try:
            with _evaluating(spread.layer.module):
                total = forward(hidden, index, weights)
                columns = zip(index.T.contiguous(), weights.T.contiguous(), strict=True)
                terms = [forward(hidden, one[:, None], weight[:, None]) for one, weight in columns]
                wide = torch.stack(terms).float()
        except (IndexError, RuntimeError) as error:
            raise ShardwiseError(text) from error
        torch.clear_autocast_cache()  # of casts that have no gradient
        is_narrow = total.itemsize < 4 or torch.is_autocast_enabled(total.device.type)
        if (total - wide.sum(0)).norm() > (0.05 if is_narrow else 0.005) * wide.norm():
            raise ShardwiseError(text)
        self._is_trusted = True


def add_up(terms: Tensor, rows: Tensor, count: int) -> Tensor:
    wide = terms.to(torch.promote_types(terms.dtype, torch.float32))
    return wide.new_zeros(count, *terms.shape[1:]).index_add_(0, rows, wide).to(terms.dtype)


def _trial_rows(like: Tensor) -> Tensor:
    numbers = torch.arange(_PROBED_TOKENS * like.shape[1], device=like.device)
    return numbers.cos().view(_PROBED_TOKENS, -1).to(like)


def _rows_of(method: Callable[..., Any], own: slice, *args: Any, **kwargs: Any) -> Any:
    return compat.tree_map_only(Tensor, lambda one: one[own], method(*args, **kwargs))


@contextlib.contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for inner in module.modules():
            undo.callback(setattr, inner, "training", inner.training)
            inner.training = False
        yield
