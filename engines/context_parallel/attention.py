"""Attention of this rank's queries to the whole sequence's keys and values.

They are gathered for forward and again for backward, so a rank keeps only its own. Unlike an exchange of heads
(DeepSpeed-Ulysses), this holds for any number of heads, sends least where queries are grouped, and divides a
mask's rows among the ranks. Unlike a ring, it needs no kernel that returns its softmax's denominators.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from shardwise.engines.compat import saved_tensor_hooks
from shardwise.engines.context_parallel.cuts import Cut
from shardwise.engines.context_parallel.sliced import Sliced, own, piece, sliced, whole
from shardwise.engines.sharding.proxy import Operation

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def attend(operation: Operation) -> Any:
    options = dict(zip(_ARGUMENTS, operation.args, strict=False)) | operation.kwargs
    query, key, value = (_as_autocast_would(options.pop(name)) for name in _ARGUMENTS[:3])
    mask, is_causal = options.pop("attn_mask", None), options.pop("is_causal", False)
    if not isinstance(query, Sliced) or query.cut.dim != query.ndim - 2 or query.cut.is_merged:
        return NotImplemented
    cut = query.cut
    if mask is not None and (is_causal or type(mask) not in (Tensor, Sliced, torch.nn.Parameter)):
        return NotImplemented
    if is_causal and key.shape[-2] < cut.length:
        return NotImplemented
    if mask is not None:
        mask = piece(mask, cut.at(mask.ndim - 2)) if mask.ndim > 1 else whole(mask)
    noise = cut.group.own_noise() if options.get("dropout_p") else contextlib.nullcontext()
    with _gathered(key, value) as (key, value), noise:
        if is_causal:
            result = _causal(own(query), key, value, cut, options)
        else:
            result = scaled_dot_product_attention(own(query), key, value, mask, **options)
    return sliced(result, cut.at(result.ndim - 2))


def _as_autocast_would(tensor: Tensor) -> Tensor:
    """Before it travels, and so that the kernel saves what was gathered and not a copy."""
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if is_cast else tensor


def _causal(query: Tensor, key: Tensor, value: Tensor, cut: Cut, options: dict[str, Any]) -> Tensor:
    """Each chunk's queries are the last positions of the keys that they see. No mask is written out."""
    results, chunks = [], cut.chunks()
    for chunk, queries in zip(chunks, query.split(list(map(len, chunks)), -2), strict=True):
        seen = key[..., : chunk.stop, :], value[..., : chunk.stop, :]
        if chunk and query.is_cuda:
            from torch.nn.attention.bias import causal_lower_right  # which imports the compiler

            bias = causal_lower_right(1, 1)  # with the true lengths it would allocate their product
            bias.seq_len_q, bias.seq_len_kv = len(chunk), chunk.stop
            results.append(scaled_dot_product_attention(queries, *seen, bias, **options))
        elif chunk:
            # With the queries reversed, whether one sees a key depends on the sum of their indices.
            line = query.new_zeros(len(chunk) + chunk.stop - 1)
            line[chunk.stop :] = -torch.inf
            mask = line.as_strided((len(chunk), chunk.stop), (1, 1))
            results.append(scaled_dot_product_attention(queries.flip(-2), *seen, mask, **options).flip(-2))
    return torch.cat(results, -2)


@contextlib.contextmanager
def _gathered(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """The whole tensors. Where autograd saves one of them inside, it keeps this rank's slice instead."""
    wholes = list(map(whole, tensors))
    if not torch.is_grad_enabled():
        yield wholes
        return
    pack, unpack = saved_tensor_hooks() or (Tensor.detach, lambda tensor: tensor)
    # Autograd keeps the hooks with what they have packed, so these must not refer to a tensor afterwards.
    slices = {
        one.untyped_storage(): _Kept(tensor, pack, unpack)
        for one, tensor in zip(wholes, tensors, strict=True)
        if isinstance(tensor, Sliced)
    }

    def keep(tensor: Tensor) -> Callable[[], Tensor]:
        kept = slices.get(tensor.untyped_storage())
        return functools.partial(unpack, pack(tensor)) if kept is None else kept.view(tensor)

    try:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda restore: restore()):
            yield wholes
    finally:
        slices.clear()


class _Kept:
    """A slice, saved through the program's own hooks, which is gathered once for all views of it in a backward."""

    def __init__(self, tensor: Sliced, pack: Callable[..., Any], unpack: Callable[..., Tensor]) -> None:
        self._cut, self._pack, self._unpack = tensor.cut, pack, unpack
        self._slice: Any = own(tensor).detach()
        self._whole: Tensor | None = None
        self._views = self._restored = 0

    def view(self, tensor: Tensor) -> Callable[[], Tensor]:
        if not self._views:
            self._slice = self._pack(self._slice)
        self._views += 1
        return functools.partial(self._restore, tensor.shape, tensor.stride(), tensor.storage_offset())

    def _restore(self, *geometry: Any) -> Tensor:
        if (gathered := self._whole) is None:
            gathered = self._cut.gather(self._unpack(self._slice).detach())
        self._restored += 1
        self._whole = gathered if self._restored % self._views else None
        return gathered.as_strided(*geometry)
