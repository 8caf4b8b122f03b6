"""One call of a torch function, and the dimension of its result in which the samples end up."""

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.engines.batch.labels import BINS, PAIRS, PARTIAL, SAMPLE, UNKNOWN, Label
from shardwise.engines.sharding import dimensions
from shardwise.engines.sharding.dimensions import DIM_POSITIONS, JOINS, RESHAPES, dims_of, names
from shardwise.engines.sharding.proxy import Operation

ADDITIONS = names("add radd sub rsub subtract")
MULTIPLICATIONS = names("mul rmul multiply")
DIVISIONS = names("div truediv true_divide divide")
SCALINGS = MULTIPLICATIONS | DIVISIONS
#: What programs do to a count so as not to divide by zero.
GUARDS = names("clamp clamp_min clip maximum")
ARITHMETIC = ADDITIONS | SCALINGS | GUARDS | names("rdiv rtruediv pow rpow minimum clamp_max lerp where")
COMPARISONS = names("eq ne lt le gt ge")
ELEMENTWISE = ARITHMETIC | COMPARISONS | names("and or logical_and logical_or masked_fill")


class Watched(Operation):
    """`labels` has those of its tensors that have one, by `id`. `rows` is the size of this rank's batch."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], rows: int) -> None:
        super().__init__(function, args, kwargs)
        self.rows = rows
        self.labels: dict[int, Label] = {}

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return super().tensors

    def axis(self, value: Any) -> int | None:
        """None for a value that has no samples."""
        label = self.labels.get(id(value))
        return None if label is None or label.axis == PARTIAL else label.axis

    @property
    def source(self) -> tuple[Tensor, int]:
        """The first tensor whose samples have the best known place, and that place."""
        found = [(one, axis) for one in self.tensors if (axis := self.axis(one)) is not None]
        return max(found, key=lambda pair: (pair[1] == PAIRS, pair[1] >= 0, pair[1] == UNKNOWN))

    @property
    def has_rows(self) -> bool:
        return any(self.axis(one) is not None and one.ndim for one in self.tensors)


def follow(operation: Watched, result: Tensor) -> int:
    """The axis of a result of an operation that has samples among its arguments."""
    axis = operation.source[1]
    if (rule := _FOR_ANY_AXIS.get(operation.stem)) or axis >= 0:
        axis = (rule or _RULES.get(operation.stem, _broadcast))(operation, result)
    return UNKNOWN if axis >= result.ndim else axis


def interleaves(operation: Watched, result: Tensor, axis: int) -> bool:
    """Whether the result's axis runs through the samples several times."""
    tensor, own = operation.source
    if axis < 0 or own < 0 or result.shape[axis] == operation.rows:
        return False
    if operation.stem in RESHAPES and math.prod(result.shape[:axis]) < math.prod(tensor.shape[:own]):
        return True
    repeats = operation.stem in ("cat", "concat", "concatenate", "repeat", "tile")
    return operation.labels[id(tensor)].is_interleaved or (repeats and result.shape[axis] > tensor.shape[own])


def _broadcast(operation: Watched, result: Tensor) -> int:
    """An elementwise operation aligns its tensors at their ends. Most others keep the leading dimensions."""
    shape, places = result.shape, set()
    for tensor in operation.tensors:
        if (axis := operation.axis(tensor)) is None or axis < 0:
            continue
        sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
        if tensor.ndim > len(shape) or any(size not in (1, other) for size, other in sizes):
            return _kept(operation, result)
        place = axis + len(shape) - tensor.ndim
        if tensor.shape[axis] == shape[place]:
            places.add(place)
    if len(wide := [place for place in places if shape[place] > 1]) > 1:
        return PAIRS if operation.stem in ELEMENTWISE else _kept(operation, result)
    return (wide or sorted(places) or [_kept(operation, result)])[0]


def _kept(operation: Watched, result: Tensor) -> int:
    tensor, axis = operation.source
    return axis if axis < result.ndim and tensor.shape[axis] == result.shape[axis] else UNKNOWN


def _same(operation: Watched, result: Tensor) -> int:
    return operation.source[1]


def _reshaped(operation: Watched, result: Tensor) -> int:
    if (axis := operation.axis(tensor := operation.args[0])) is None or axis < 0 or not tensor.numel():
        return _kept(operation, result) if axis is not None and axis >= 0 else UNKNOWN
    before, size = math.prod(tensor.shape[:axis]), tensor.shape[axis]
    stops = [math.prod(result.shape[:dim]) for dim in range(result.ndim + 1)]
    if size == 1:  # it has stayed, or has joined a neighbour, of which only the first dimension has just one
        dim = stops.index(before) if before in stops[:-1] else UNKNOWN
        has_stayed = dim >= 0 and result.shape[dim] == 1
        return dim if has_stayed or (dim == 0 and operation.stem != "squeeze") else UNKNOWN
    spanned = [dim for dim in range(result.ndim) if stops[dim] < before * size and stops[dim + 1] > before]
    if operation.labels[id(tensor)].is_interleaved:
        fitting = [dim for dim in reversed(spanned) if result.shape[dim] == operation.rows]
        spanned = fitting or (spanned if operation.rows > 1 else [])
    return spanned[0] if spanned else UNKNOWN


def _unsqueezed(operation: Watched, result: Tensor) -> int:
    axis = operation.source[1]
    return axis + (operation.argument(1, "dim") % result.ndim <= axis)


def _reordered(operation: Watched, result: Tensor) -> int:
    tensor, axis = operation.source
    return dimensions.reordered(operation, tensor.ndim, axis)


def _reduced(operation: Watched, result: Tensor) -> int:
    """Over other dimensions than the samples'."""
    tensor, axis = operation.source
    if len(operation.tensors) > 1 and operation.stem in ("max", "min"):
        return _broadcast(operation, result)
    if result.ndim == tensor.ndim:
        return axis
    dims = dims_of(operation, tensor.ndim, DIM_POSITIONS[operation.stem])
    return UNKNOWN if axis in dims else axis - sum(dim < axis for dim in dims)


def _without_dim(operation: Watched, result: Tensor) -> int:
    tensor, axis = operation.source
    dim = operation.argument(1, "dim", default=0) % tensor.ndim
    return _one_of(tensor.shape[axis]) if dim == axis else axis - (dim < axis)


def _one_of(rows: int) -> int:
    return SAMPLE if rows > 1 else UNKNOWN


def _sliced(operation: Watched, result: Tensor) -> int:
    tensor, axis = operation.source
    return SAMPLE if result.shape[axis] == 1 < tensor.shape[axis] else axis


def _joined(operation: Watched, result: Tensor) -> int:
    axis, dim = operation.source[1], operation.argument(1, "dim", "axis", default=0) % max(result.ndim, 1)
    if axis == SAMPLE:
        return dim
    return axis + (operation.stem == "stack" and 0 <= dim <= axis)


def _indexed(operation: Watched, result: Tensor) -> int:
    tensor, index = operation.args
    if (own := operation.axis(tensor)) is not None and own < 0:
        return own
    entries = list(index) if isinstance(index, tuple) else [index]
    covers = list(map(_dims_covered, entries))
    # What becomes of each dimension that stays: its number, or None for the place of those that tensors index.
    layout: list[int | None] = []
    dim, picks_samples, offsets = 0, False, []
    for entry, count in zip([*entries, ...], [*covers, 0], strict=True):
        if entry is ...:
            count = min(tensor.ndim - sum(covers), tensor.ndim - dim)
            layout += range(dim, dim + count)
        elif entry is None or isinstance(entry, slice):
            layout.append(-1 if entry is None else dim)
        elif isinstance(entry, list | range) or getattr(entry, "ndim", False):
            layout.append(None)
            picks_samples |= own is not None and dim <= own < dim + count
            if (axis := operation.axis(entry)) is not None and axis >= 0:
                offsets.append(1 if entry.dtype == torch.bool else entry.ndim - axis)
        elif dim == own:
            return _one_of(tensor.shape[dim])
        dim += count
    stay = [one for one in layout if one is not None]
    places = [at for at, one in enumerate(layout) if one is None]
    start = places[0] if places and places[-1] - places[0] < len(places) else 0
    width = result.ndim - len(stay)
    if own is not None and not picks_samples and own in stay:
        place = stay.index(own) + width * (stay.index(own) >= start)
        return SAMPLE if result.shape[place] == 1 < tensor.shape[own] else place
    if offsets:
        return start + width - offsets[0]
    return start if picks_samples else operation.source[1] if operation.source[1] < 0 else UNKNOWN


def _dims_covered(entry: Any) -> int:
    """By one entry of an index."""
    if entry is None or entry is ...:
        return 0
    return entry.ndim if isinstance(entry, Tensor) and entry.dtype == torch.bool else 1


def _selected(operation: Watched, result: Tensor) -> int:
    tensor, dim = operation.args[0], operation.argument(1, "dim")
    return own if (own := operation.axis(tensor)) is not None else dim % max(tensor.ndim, 1)


def _scattered(operation: Watched, result: Tensor) -> int:
    target, dim = operation.args[0], 0 if operation.stem == "index_put" else operation.argument(1, "dim")
    if (own := operation.axis(target)) is not None:
        return own
    axis = operation.source[1]
    return axis if axis >= 0 and axis != dim % max(target.ndim, 1) else BINS


def _product(operation: Watched, result: Tensor) -> int:
    left, right = operation.tensors[-2:] if operation.stem != "rmatmul" else operation.tensors[::-1]
    if operation.stem == "outer":
        return _contract(operation, [left, right], ["i", "j"], "ij")
    (first, second), output = dimensions.matmul_subscripts(left.ndim, right.ndim)
    second = second.replace("kj", "jk") if operation.stem == "cdist" else second
    return _contract(operation, [left, right], [first, second], output)


def _linear(operation: Watched, result: Tensor) -> int:
    input, weight = operation.tensors[:2]
    stack = string.ascii_uppercase[: input.ndim - 1]
    return _contract(operation, [input, weight], [stack + "k", "jk"[-weight.ndim :]], stack + "j")


def _einsum(operation: Watched, result: Tensor) -> int:
    if not isinstance(operation.args[0], str):
        return UNKNOWN
    return _contract(operation, operation.tensors, *dimensions.einsum_subscripts(operation))


def _compared(operation: Watched, result: Tensor) -> int:
    pair = operation.tensors[:2]
    letters = string.ascii_letters[: max(one.ndim for one in pair)]
    output = letters.replace(letters[operation.argument(2, "dim", default=1)], "")
    return _contract(operation, pair, [letters[-one.ndim :] for one in pair], output)


def _contract(operation: Watched, factors: Sequence[Tensor], terms: Sequence[str], output: str) -> int:
    sizes = {
        letters[axis]: tensor.shape[axis]
        for tensor, letters in zip(factors, terms, strict=True)
        if (axis := operation.axis(tensor)) is not None and 0 <= axis < len(letters)
    }
    staying = sorted((letter for letter in sizes if letter in output), key=lambda letter: -sizes[letter])
    if len(staying) > 1 and sizes[staying[1]] > 1:
        return PAIRS
    if staying:
        return output.index(staying[0])
    # With a matrix that is not known to be the batch's, it may as well be a permutation as a sum.
    is_a_sum = all((axis := operation.axis(tensor)) is not None and axis >= 0 for tensor in factors)
    return PARTIAL if is_a_sum else UNKNOWN


def _diagonal(operation: Watched, result: Tensor) -> int:
    axis = operation.source[1]
    return 0 if axis == PAIRS and result.ndim == 1 else axis if axis < 0 else _kept(operation, result)


def _recurrent(operation: Watched, result: Tensor) -> int:
    """These know where their batch is, whatever was assumed of their input."""
    input, second = operation.args[:2]
    is_packed = isinstance(second, Tensor) and second.dtype == torch.int64
    if operation.source[1] == SAMPLE:
        return SAMPLE
    if is_packed:
        return 0 if result.ndim == input.ndim else 1
    return 0 if operation.args[-1] and result.shape[:2] == input.shape[:2] else 1


def _attended(operation: Watched, result: Tensor) -> int:
    query, axis = operation.args[0], operation.source[1]
    return axis if query.ndim < 3 or axis == SAMPLE else 1 if result.shape == query.shape else 0


Rule = Callable[[Watched, Tensor], int]

_RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, _reshaped),
    **dict.fromkeys(dimensions.REORDERS, _reordered),
    **dict.fromkeys(dimensions.PRODUCTS | names("rmatmul mv dot vdot outer addmv cdist"), _product),
    **dict.fromkeys(dimensions.SPLITS | {"narrow"}, _sliced),
    **dict.fromkeys(names("select unbind"), _without_dim),
    **dict.fromkeys(names("repeat_interleave embedding one_hot gather take_along_dim pad"), _same),
    **dict.fromkeys(names("scaled_dot_product_attention conv1d conv2d conv3d"), _kept),
    **dict.fromkeys(names("masked_select nonzero embedding_bag pack_padded_sequence"), lambda *_: 0),
    **dict.fromkeys(DIM_POSITIONS, _reduced),
    "repeat": lambda operation, result: operation.source[1] + result.ndim - operation.source[0].ndim,
    "cosine_similarity": _compared,
    "pdist": lambda *_: PAIRS,
    "unsqueeze": _unsqueezed,
    "index_select": _selected,
    "linear": _linear,
    "einsum": _einsum,
}
_FOR_ANY_AXIS: dict[str, Rule] = {
    **dict.fromkeys(JOINS, _joined),
    **dict.fromkeys(names("index_add scatter_add index_put"), _scattered),
    **dict.fromkeys(names("lstm gru rnn_tanh rnn_relu"), _recurrent),
    **dict.fromkeys(names("diag diagonal"), _diagonal),
    "pad_packed_sequence": lambda operation, result: int(result.ndim > 1 and not operation.args[2]),
    "getitem": _indexed,
    **dict.fromkeys(names("bincount histc"), lambda *_: BINS),
    "multi_head_attention_forward": _attended,
}
