"""Makes a fake model run as a prepared one does on rank 0, with no other rank and no kernel of bitsandbytes."""

import contextlib
import math
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.collectives.base import ALL_REDUCE, SUM, Collectives, Finish, finished
from shardwise.engines.context_parallel import ContextParallel
from shardwise.engines.context_parallel.cuts import Group
from shardwise.engines.data_parallel.options import SplitOptions, expert_size
from shardwise.engines.expert_parallel.fused import FusedForward, add_up
from shardwise.engines.expert_parallel.plan import ExpertLayer, choose_experts
from shardwise.engines.modules import quantized
from shardwise.engines.modules.activation_checkpoint import Recomputed
from shardwise.engines.modules.logits import defer_logits
from shardwise.engines.modules.overrides import ForwardOverride, remove_overrides
from shardwise.engines.options import Options
from shardwise.engines.ranks.grid import Grid
from shardwise.engines.training.transforms import recomputed_modules

#: Told of the bytes that this rank sends.
Send = Callable[[float], object]


def context_size(options: Options) -> int:
    wanted = options.context_parallel if isinstance(options, SplitOptions) else None
    return wanted.size if wanted else 1


def own_rows(model: nn.Module, options: Options) -> dict[Tensor, int]:
    """Of each weight that stacks a layer's experts, how many rows are this rank's."""
    return {
        parameter: len(layer.held(0, expert_size(options)))
        for layer in choose_experts(model, expert_size(options))
        if layer.fused is layer.module
        for parameter in layer.parameters
    }


def stand_in(
    fake: nn.Module, model: nn.Module, options: Options, send: Send, *, splits_forward: bool
) -> None:
    """`fake` is a copy of `model`, with `own_rows`."""
    twins = dict(zip(model.modules(), fake.modules(), strict=True))
    for layer in quantized.layers(model):
        remove_overrides(twins[layer])
        _Dequantizing(twins[layer], layer)
    for experts in choose_experts(model, expert_size(options)):
        if experts.fused is experts.module:
            twin = twins[experts.module]
            _EvenlyRouted(ExpertLayer(experts.name, twin, experts.count, twin), expert_size(options), send)
    defer_logits(fake, options)
    for module in recomputed_modules(fake, options, splits_forward=splits_forward):
        Recomputed(module)
    if context_size(options) > 1:
        context = _FirstSlice(context_size(options), expert_size(options), send)
        context.check(fake)
        context.attach(fake)


@contextlib.contextmanager
def unpacked() -> Iterator[None]:
    """Where transformers cannot read positions, it takes them for packed documents, and writes out a square mask."""
    masks = sys.modules.get("transformers.masking_utils")
    finder = "find_packed_sequence_indices"
    with (
        mock.patch.object(masks, finder, return_value=None)
        if hasattr(masks, finder)
        else contextlib.nullcontext()
    ):
        yield


class _Counted(Collectives):
    """A group whose collectives move nothing."""

    def __init__(self, size: int, send: Send) -> None:
        super().__init__(None, torch.device("cpu"), lambda _: contextlib.nullcontext())
        self.size, self._send = size, send

    def _start(self, kind: str, flat: Tensor, sizes: Sequence[int], start: Any, source: int = 0) -> Finish:
        self._send(flat.nbytes * (1 - 1 / self.size) * (2 if kind in (SUM, ALL_REDUCE) else 1))
        return finished


class _FirstSlice(ContextParallel):
    def __init__(self, size: int, expert_size: int, send: Send) -> None:
        alone: Any = types.SimpleNamespace(unwatched=contextlib.nullcontext, label_like=lambda new, _: new)
        super().__init__(Grid(size * expert_size, 0, context_size=size, expert_size=expert_size), alone)
        self._group = Group(_Counted(size, send), lambda: None)

    def _agree(self, batch: Any) -> None:
        self.batches += batch is not None


class _EvenlyRouted(FusedForward):
    """All experts are equally popular, so a rank gets as many tokens as it sends."""

    def __init__(self, layer: ExpertLayer, size: int, send: Send) -> None:
        self._fixed: Any = types.SimpleNamespace(
            layer=layer, exchange=types.SimpleNamespace(ranks=_Counted(size, send))
        )
        super().__init__(self._fixed)
        self._size, self._send = size, send

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _, hidden, *choice = self._signature.bind(None, *args, **kwargs).arguments.values()
        is_swapped, count, each = choice[0].is_floating_point(), self._fixed.layer.count, choice[0].shape[1]
        forward = (lambda x, i, w: self.__wrapped__(x, w, i)) if is_swapped else self.__wrapped__
        passed_over = math.comb(count - len(self._own), each) / math.comb(count, each)
        pairs = round(len(hidden) * self._size * len(self._own) * each / count)
        tokens = torch.zeros(
            min(round(len(hidden) * self._size * (1 - passed_over)), pairs), dtype=torch.int64
        )
        outgoing = [one.index_select(0, tokens) for one in (hidden, *choice[:: -1 if is_swapped else 1])]
        with self._with_own_experts(self._fixed):
            sums = self._compute(forward, pairs, *map(self._travelled, outgoing))
        return add_up(self._travelled(sums), tokens, len(hidden))

    def _travelled(self, rows: Tensor) -> Tensor:
        sent, arrived = rows.nbytes * (1 - 1 / self._size), rows.clone()
        self._send(sent)
        if arrived.requires_grad:
            arrived.register_hook(lambda gradient: (self._send(sent), gradient.clone())[1])
        return arrived


class _Dequantizing(ForwardOverride):
    """bitsandbytes writes the weight out for a moment, in forward and again in backward."""

    def __init__(self, fake: nn.Module, layer: Any) -> None:
        super().__init__(fake)
        self._dtype, self._has_8_bits = (
            getattr(layer, "compute_dtype", None),
            layer.weight.dtype == torch.int8,
        )

    def __call__(self, x: Tensor) -> Tensor:
        layer: Any = self.module
        result = _Product.apply(x.to(self._dtype or x.dtype), layer.out_features, self._has_8_bits)
        bias = compat.own_parameters(layer).get("bias")
        return (result if bias is None else result.add_(bias)).to(x.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, features: int, keeps_input: bool) -> Tensor:
        ctx.shape = features, x.shape[-1]
        ctx.kept = x if keeps_input else None  # for as long as the graph lives, in spite of recomputation
        return nn.functional.linear(x, x.new_empty(ctx.shape))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ gradient.new_empty(ctx.shape), None, None
