"""The operations that are known to treat each position by itself, and where their results have the positions.

A rule returns `NotImplemented` for a call that it does not cover, whose tensors are then gathered. So a missing
rule costs memory and never the result.
"""

import contextlib
import dataclasses
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.batch.reductions import targets_weight
from shardwise.engines.context_parallel.attention import attend
from shardwise.engines.context_parallel.cuts import Cut
from shardwise.engines.context_parallel.sliced import Sliced, on_slices, own, piece, sliced, summed, whole
from shardwise.engines.sharding import dimensions
from shardwise.engines.sharding.dimensions import DIM_POSITIONS, names
from shardwise.engines.sharding.proxy import Operation, is_pointwise

Rule = Callable[[Operation], Any]

_RANDOM = names("dropout alpha_dropout rrelu rand_like randn_like randint_like bernoulli normal uniform")
#: Beside those that torch tags as pointwise.
_POINTWISE = _RANDOM | names(
    """radd rmul rdiv rtruediv truediv floordiv rpow mod and or xor invert iand ior multiply divide subtract negative
    absolute float double half bfloat16 long int bool type contiguous clone detach data copy fill zero zeros_like
    ones_like full_like empty_like masked_fill gelu silu mish softplus elu selu celu relu6 leaky_relu hardtanh
    hardsigmoid hardswish log_sigmoid softsign complex polar real imag conj"""
)
#: Where each takes the dimensions that it works along, and its default. None stands for all.
_ALONG: dict[str, tuple[int, int | None]] = {
    **{name: (position, None) for name, position in DIM_POSITIONS.items()},
    **dict.fromkeys(names("softmax log_softmax cumsum cumprod logcumsumexp select narrow"), (1, None)),
    **dict.fromkeys(names("sort argsort glu"), (1, -1)),
    **dict.fromkeys(dimensions.SPLITS, (2, 0)),
    **dict.fromkeys(names("kthvalue topk"), (2, -1)),
    **{"unbind": (1, 0), "normalize": (2, 1), "repeat_interleave": (2, None)},
}


def apply(operation: Operation) -> Any:
    if str(operation.function) == "bitsandbytes.gemm_4bit.default":  # QLoRA's linear layer
        return _over_last(operation)
    module = getattr(operation.function, "__module__", None) or "torch"
    if module.partition(".")[0] != "torch" or module.startswith(("torch._ops", "torch.distributed")):
        return NotImplemented
    if operation.kwargs.get("out") is not None:
        return NotImplemented
    if (rule := _RULES.get(name := operation.stem)) is None:
        return _pointwise(operation) if name in _POINTWISE or is_pointwise(name) else NotImplemented
    return NotImplemented if operation.writes and rule is not _assigned else rule(operation)


def _first(operation: Operation) -> Any:
    """The first argument, if it is sliced."""
    tensor = operation.args[0] if operation.args else None
    return tensor if isinstance(tensor, Sliced) else None


def _largest(tensors: Sequence[Tensor]) -> Any:
    slices = [one for one in tensors if isinstance(one, Sliced)]
    return max(slices, key=lambda one: (one.numel(), one.itemsize))


def _results(result: Any, cut: Cut, dim: Callable[[Tensor], int]) -> Any:
    return compat.tree_map_only(Tensor, lambda one: sliced(one, cut.at(dim(one))), result)


def _pointwise(operation: Operation) -> Any:
    """Tensors are aligned at their ends."""
    lead = _first(operation) if operation.writes else _largest(operation.tensors)
    if lead is None or (operation.stem == "where" and len(operation.args) + len(operation.kwargs) == 1):
        return NotImplemented
    cut, back = lead.cut, lead.ndim - lead.cut.dim
    dims = [one.ndim - back if one.ndim >= back else None for one in operation.tensors]
    options = operation.kwargs
    draws = operation.stem in _RANDOM and options.get("training", True) and options.get("p", 1)
    if draws and options.get("generator") is not None:
        return NotImplemented
    with cut.group.own_noise() if draws else contextlib.nullcontext():
        result = on_slices(operation, cut, dims)
    return lead if operation.writes else _results(result, cut, lambda one: one.ndim - back)


def _converted(operation: Operation) -> Any:
    """Other tensors only lend their dtype and device."""
    result, tensor = operation.map(own).run(), _first(operation)
    if tensor is None or operation.stem.startswith("new_"):
        return result
    return sliced(result, tensor.cut) if result.device == tensor.device else NotImplemented


def _along(operation: Operation) -> Any:
    """Along other dimensions than the positions'."""
    name, tensor = operation.stem, _first(operation)
    if name in ("max", "min") and len(operation.tensors) == 2:
        return _pointwise(operation)
    if tensor is None or len(operation.tensors) > 1 or "quantile" in name:
        return NotImplemented
    cut, dims = tensor.cut, dimensions.dims_of(operation, tensor.ndim, *_ALONG[name])
    if cut.dim in dims:
        return _summed(operation, tensor, dims) if name in ("sum", "mean") else NotImplemented
    shift = sum(dim < cut.dim for dim in dims)
    return _results(operation.map(own).run(), cut, lambda one: cut.dim - shift * (one.ndim < tensor.ndim))


def _summed(operation: Operation, tensor: Sliced, dims: list[int]) -> Any:
    dtype = operation.kwargs.get("dtype") or tensor.dtype
    if not dtype.is_floating_point:
        return NotImplemented
    keeps = bool(operation.argument(2, "keepdim", "keepdims"))
    total = summed(tensor, dims, keeps, torch.promote_types(dtype, torch.float32))
    if operation.stem == "mean":
        total = total / math.prod(tensor.shape[dim] for dim in dims)
    is_widened = operation.stem == "sum" and tensor.is_cuda and torch.is_autocast_enabled("cuda")
    return total if is_widened and "dtype" not in operation.kwargs else total.to(dtype)


def _over_last(operation: Operation) -> Any:
    """Works on the last dimensions of its first tensor, or adds one. Its other tensors are weights."""
    name, tensor = operation.stem, _first(operation)
    if tensor is None or operation.kwargs.get("max_norm") or operation.kwargs.get("scale_grad_by_freq"):
        return NotImplemented
    touched = int(name in ("linear", "gemm_4bit", "view_as_complex"))
    if name in ("layer_norm", "rms_norm"):
        shape = operation.argument(1, "normalized_shape")
        touched = 1 if isinstance(shape, int) else len(shape)
    elif name == "pad":
        widths = operation.argument(1, "pad")
        touched = max(((at // 2) + 1 for at, width in enumerate(widths) if width), default=0)
    elif name == "one_hot" and operation.argument(1, "num_classes", default=-1) < 0:
        return NotImplemented
    elif name == "embedding" and operation.function is not torch.nn.functional.embedding:
        return NotImplemented  # torch.embedding takes the weight first
    if tensor.cut.dim >= tensor.ndim - touched:
        return NotImplemented
    return sliced(on_slices(operation, tensor.cut, [tensor.cut.dim]), tensor.cut)


def _shape_of(operation: Operation, tensor: Tensor) -> torch.Size:
    """That of the whole result."""
    if operation.stem.endswith("_as"):
        return operation.argument(1, "other").shape
    return dimensions.shape_after(operation, tensor.shape)


def _reshaped(operation: Operation) -> Any:
    if (tensor := _first(operation)) is None:
        return _like(operation)
    if any(isinstance(one, torch.dtype) for one in (*operation.args, *operation.kwargs.values())):
        return NotImplemented
    cut, shape = tensor.cut, _shape_of(operation, tensor)
    before = math.prod(tensor.shape[: cut.dim]) * cut.outer
    for dim in range(len(shape)) if tensor.numel() else ():
        outer, rest = divmod(before, math.prod(shape[:dim]))
        if outer and not rest and not shape[dim] % (outer * cut.length):
            cut = Cut(cut.group, cut.bounds, dim, outer, shape[dim] // (outer * cut.length))
            return sliced(own(tensor).reshape(cut.resized(shape, cut.own_size)), cut)
    return NotImplemented


def _expanded(operation: Operation) -> Any:
    if (tensor := _first(operation)) is None:
        return _like(operation)
    shape = _shape_of(operation, tensor)
    cut = tensor.cut.at(tensor.cut.dim + len(shape) - tensor.ndim)
    if shape[cut.dim] != cut.whole_size:
        return NotImplemented
    return sliced(own(tensor).expand(cut.resized(shape, cut.own_size)), cut)


def _like(operation: Operation) -> Any:
    """A whole tensor takes the shape of a sliced one."""
    if not operation.stem.endswith("_as"):
        return NotImplemented
    return getattr(operation.args[0], operation.stem[:-3])(operation.argument(1, "other").shape)


def _reordered(operation: Operation) -> Any:
    if (tensor := _first(operation)) is None:
        return NotImplemented
    dim = dimensions.reordered(operation, tensor.ndim, tensor.cut.dim)
    return sliced(operation.map(own).run(), tensor.cut.at(dim))


def _joined(operation: Operation) -> Any:
    """A key-value cache starts from a tensor without positions."""
    lead, stacks = _largest(operation.tensors), operation.stem == "stack"
    cut, dim = lead.cut, operation.argument(1, "dim", "axis", default=0) % (lead.ndim + stacks)
    dims = [cut.dim if one.ndim == lead.ndim and one.shape[cut.dim] else None for one in operation.tensors]
    if not stacks and dim == cut.dim and len(dims) - dims.count(None) > 1:
        return NotImplemented
    return sliced(on_slices(operation, cut, dims), cut.at(cut.dim + (stacks and dim <= cut.dim)))


def _repeated(operation: Operation) -> Any:
    if (tensor := _first(operation)) is None:
        return NotImplemented
    shape, cut = _shape_of(operation, tensor), tensor.cut
    dim = cut.dim + len(shape) - tensor.ndim
    if not shape[dim]:
        return NotImplemented
    cut = dataclasses.replace(cut, dim=dim, outer=cut.outer * shape[dim] // cut.whole_size)
    return sliced(operation.map(own).run(), cut)


def _allocated(operation: Operation) -> Any:
    """Memory for as many positions in the same place, which the model is about to fill."""
    if (tensor := _first(operation)) is None or operation.kwargs:
        return operation.map(own).run()
    shape, cut = _shape_of(operation, tensor), tensor.cut
    if len(shape) != tensor.ndim or shape[cut.dim] != cut.whole_size:
        return operation.map(own).run()
    return sliced(own(tensor).new_empty(cut.resized(shape, cut.own_size)), cut)


def _assigned(operation: Operation) -> Any:
    tensor, index, value = operation.args
    is_a_view = all(one is ... or type(one) is slice for one in (index if type(index) is tuple else [index]))
    if not (isinstance(tensor, Sliced) and is_a_view and getattr(value, "ndim", 0) <= tensor.ndim):
        return NotImplemented
    if (view := _indexed(Operation(Tensor.__getitem__, (tensor, index)))) is NotImplemented:
        return NotImplemented
    view.copy_(value) if isinstance(value, Tensor) else view.fill_(value)
    return None


def _indexed(operation: Operation) -> Any:
    tensor, index = operation.args
    if not isinstance(tensor, Sliced):
        is_lookup = isinstance(index, Sliced) and index.dtype in (torch.int32, torch.int64)
        return sliced(tensor[own(index)], index.cut) if is_lookup else NotImplemented
    entries, cut = list(index) if type(index) is tuple else [index], tensor.cut
    if not all(one is None or one is ... or type(one) in (int, slice) for one in entries):
        return NotImplemented
    rest = [slice(None)] * (tensor.ndim - sum(type(one) in (int, slice) for one in entries))
    at = entries.index(...) if ... in entries else len(entries)
    entries[at : at + 1] = rest
    at = [at for at, one in enumerate(entries) if one is not None][cut.dim]
    is_one, positions = type(entries[at]) is int, range(cut.whole_size)[entries[at]]
    positions = range(positions, positions + 1) if is_one else positions
    if positions == range(cut.whole_size):
        entries[at] = slice(None)
    elif positions and positions.step == 1 and not cut.is_merged:
        cut, entries[at] = cut.narrowed(positions.start, positions.stop)
    else:
        return NotImplemented
    cut = cut.at(sum(type(one) is not int for one in entries[:at]))
    result = sliced(own(tensor)[tuple(entries)], cut)
    return result.squeeze(cut.dim) if is_one else result


def _picked(operation: Operation) -> Any:
    """`gather` and `scatter`, where all tensors have all the positions."""
    lead, tensors = _largest(operation.tensors), operation.tensors
    position = 2 if operation.stem == "take_along_dim" else 1
    cut, dim = lead.cut, operation.argument(position, "dim")
    if dim is None or dim % lead.ndim == cut.dim:
        return NotImplemented
    if any(one.ndim != lead.ndim or one.shape[cut.dim] != cut.whole_size for one in tensors):
        return NotImplemented
    return sliced(on_slices(operation, cut, [cut.dim] * len(tensors)), cut)


def _contracted(operation: Operation, terms: Sequence[str], output: str) -> Any:
    """As `einsum` names dimensions. A tensor whose positions are others than the result's is gathered."""
    for tensor, term in zip(operation.tensors, terms, strict=True):
        if isinstance(tensor, Sliced) and (letter := term[tensor.cut.dim]) in output:
            if any(one.count(letter) > 1 for one in terms):
                break
            dims = [one.index(letter) if letter in one else None for one in terms]
            return sliced(on_slices(operation, tensor.cut, dims), tensor.cut.at(output.index(letter)))
    return NotImplemented


def _product(operation: Operation) -> Any:
    *added, left, right = (one.ndim for one in operation.tensors)
    if min(left, right) < 2 or len(operation.args) < len(operation.tensors):
        return NotImplemented
    factors, output = dimensions.matmul_subscripts(left, right)
    return _contracted(operation, [*(output[len(output) - ndim :] for ndim in added), *factors], output)


def _einsum(operation: Operation) -> Any:
    if not isinstance(operation.args[0], str):
        return NotImplemented
    return _contracted(operation, *dimensions.einsum_subscripts(operation))


def _loss(operation: Operation) -> Any:
    """Each rank computes the losses of its positions."""
    options, name = operation.kwargs, operation.stem
    if len(operation.args) != 2 or "reduction" not in options or _first(operation) is None:
        return NotImplemented
    if options.get("size_average") is not None or options.get("reduce") is not None:
        return NotImplemented
    (input, target), reduction, weight = operation.args, options["reduction"], options.get("weight")
    each = Operation(operation.function, operation.args, options | {"reduction": "none"})
    if name not in ("cross_entropy", "nll_loss"):
        if weight is not None or input.shape != target.shape:
            return NotImplemented
        losses = _pointwise(each)
    elif input.ndim < 2 or input.cut.dim == 1:
        return NotImplemented
    else:
        cut = input.cut.at(max(input.cut.dim - 1, 0))
        if target.shape[cut.dim + (target.ndim == input.ndim and cut.dim > 0)] != cut.whole_size:
            return NotImplemented
        targets = piece(target, input.cut if target.ndim == input.ndim else cut)
        own_losses = operation.function(own(input), targets, **each.kwargs | {"weight": whole(weight)})
        losses = sliced(own_losses, cut)
    if reduction not in ("sum", "mean", "batchmean"):
        return losses if reduction == "none" else NotImplemented
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if reduction == "mean" and target.ndim < input.ndim:
        total = total / targets_weight(whole(target), whole(weight), options["ignore_index"])
    elif reduction != "sum":
        total = total / (losses.numel() if reduction == "mean" else len(input))
    return total.to(losses.dtype)


def _opened(operation: Operation) -> Any:
    """Runs the body of a function that torch writes in Python, past its question whether a subclass handles it."""
    function = operation.function
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    body = types.FunctionType(function.__code__, scope, None, function.__defaults__)
    return body(*operation.args, **operation.kwargs)


_ON_LAST = names("linear embedding layer_norm rms_norm one_hot pad view_as_real view_as_complex")
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_ALONG, _along),
    **dict.fromkeys(_ON_LAST, _over_last),
    **dict.fromkeys(dimensions.RESHAPES | {"unsqueeze"}, _reshaped),
    **dict.fromkeys(dimensions.REORDERS, _reordered),
    **dict.fromkeys(dimensions.JOINS, _joined),
    **dict.fromkeys(dimensions.PRODUCTS, _product),
    **dict.fromkeys(names("to type_as cuda new_zeros new_ones new_full"), _converted),
    **dict.fromkeys(names("expand expand_as broadcast_to"), _expanded),
    **dict.fromkeys(names("gather take_along_dim scatter scatter_add"), _picked),
    **dict.fromkeys(names("cross_entropy nll_loss kl_div mse_loss l1_loss smooth_l1_loss huber_loss"), _loss),
    **dict.fromkeys(names("binary_cross_entropy binary_cross_entropy_with_logits"), _loss),
    "getitem": _indexed,
    "setitem": _assigned,
    "repeat": _repeated,
    "new_empty": _allocated,
    "einsum": _einsum,
    "multi_head_attention_forward": _opened,
    "scaled_dot_product_attention": attend,
}
