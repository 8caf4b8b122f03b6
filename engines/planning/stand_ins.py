"""Makes a fake model run as a prepared one does on rank 0, with no other rank and no kernel of bitsandbytes."""

import contextlib
import math
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.data_parallel.options import context_size, expert_size
from shardwise.engines.expert_parallel.fused import FusedForward, add_up
from shardwise.engines.expert_parallel.plan import ExpertLayer, choose_experts
from shardwise.engines.modules import quantized
from shardwise.engines.modules.activation_checkpoint import Recomputed
from shardwise.engines.modules.batches import tensors_in
from shardwise.engines.modules.logits import defer_logits
from shardwise.engines.modules.overrides import ForwardOverride, remove_overrides
from shardwise.engines.options import Options
from shardwise.engines.training.transforms import recomputed_modules

#: Told of the bytes that this rank sends.
Send = Callable[[float], object]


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


@contextlib.contextmanager
def attending(inputs: Any, options: Options, send: Send) -> Iterator[None]:
    """Around a step on `first_slice` of the inputs."""
    masks, finder = sys.modules.get("transformers.masking_utils"), "find_packed_sequence_indices"
    with contextlib.ExitStack() as patches:
        # Where transformers cannot read the positions that it has made itself, it writes out a square mask.
        if hasattr(masks, finder) and not (isinstance(inputs, Mapping) and "position_ids" in inputs):
            patches.enter_context(mock.patch.object(masks, finder, return_value=None))
        if (size := context_size(options)) > 1:

            def attend(
                query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **__: Any
            ) -> Any:
                dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
                return _SlicedAttention.apply(
                    *(one.to(dtype) for one in (query, key, value)), attn_mask, size, send
                )

            patches.enter_context(mock.patch.object(nn.functional, "scaled_dot_product_attention", attend))
        yield


def first_slice(batch: Any, options: Options) -> Any:
    """One rank's positions, which are along the second dimension."""
    tensors = [one for one in tensors_in(batch) if one.ndim > 1]
    if context_size(options) == 1 or not tensors:
        return batch
    length = tensors[0].shape[1]
    own = {
        id(one): one[:, : -(-length // context_size(options))] for one in tensors if one.shape[1] == length
    }
    return compat.tree_map(lambda leaf: own.get(id(leaf), leaf), batch)


class _SlicedAttention(torch.autograd.Function):
    """The whole sequence's keys and values are gathered for forward, and again for backward."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, size: int, send: Send
    ) -> Tensor:
        ctx.size, ctx.send = size, send
        send((key.nbytes + value.nbytes) * (size - 1))
        mask = None if mask is None else query.new_empty(size, *mask.shape)
        _whole = key.new_empty(size, 2 * key.numel() + value.numel())  # with the buffer that one arrives in
        result = query.new_empty(*query.shape[:-1], value.shape[-1])
        ctx.save_for_backward(query, key, value, mask, result)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *_others = ctx.saved_tensors
        ctx.send(2 * (key.nbytes + value.nbytes) * (ctx.size - 1))
        # With their gradients: those of one chunk of queries, padded, and summed.
        _whole = key.new_empty(4 * ctx.size, key.numel() + value.numel())
        return *map(torch.empty_like, (query, key, value)), None, None, None


class _EvenlyRouted(FusedForward):
    """All experts are equally popular, so a rank gets as many tokens as it sends."""

    def __init__(self, layer: ExpertLayer, size: int, send: Send) -> None:
        ranks = types.SimpleNamespace(rank=0, size=size, device="cpu")
        self._fixed: Any = types.SimpleNamespace(layer=layer, exchange=types.SimpleNamespace(ranks=ranks))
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
        self._dtype = getattr(layer, "compute_dtype", None)
        self._has_8_bits = layer.weight.dtype == torch.int8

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
