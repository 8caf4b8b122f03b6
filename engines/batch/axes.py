"""One call of a torch function, and the dimension of its result in which the samples end up."""

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.engines.batch.labels import BINS, PAIRS, PARTIAL, SAMPLE, UNKNOWN, Label
from shardwise.engines.sharding import proxy

_LETTERS = string.ascii_letters


class Operation(proxy.Operation):
    """`labels` has those of its tensors that have one, by `id`. `rows` is the size of this rank's batch."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], rows: int) -> None:
        super().__init__(function, args, kwargs)
        self.rows = rows
        #: Without underscores, so that `add`, `add_` and `__add__` are one.
        self.name = self.name.strip("_")
        self.labels: dict[int, Label] = {}

    @property
    def writes(self) -> bool:
        return self.effect is proxy.Effect.WRITES

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return tensors_among((*self.args, *self.kwargs.values()))

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        for name in names:
            if name in self.kwargs:
                return self.kwargs[name]
        return self.args[position] if position < len(self.args) else default

    def axis(self, value: Any) -> int | None:
        """None for a value that has no samples."""
        label = self.labels.get(id(value))
        return None if label is None or label.axis == PARTIAL else label.axis

    @property
    def source(self) -> tuple[Tensor, int]:
        """The first tensor whose samples have the best known place, and that place."""
        found = [(one, axis) for one in self.tensors if (axis := self.axis(one)) is not None]
        return max(found, key=lambda pair: (pair[1] == PAIRS, pair[1] >= 0, pair[1] == UNKNOWN))

    def dims(self, tensor: Tensor, position: int = 1) -> list[int]:
        """Those that a reduction runs over."""
        dims = self.argument(position, "dim", "axis")
        if dims is None or isinstance(dims, bool) or not tensor.ndim or dims in ((), []):
            return list(range(tensor.ndim))
        return [dim % tensor.ndim for dim in ([dims] if isinstance(dims, int) else dims)]


def tensors_among(values: Sequence[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], float):
            found += tensors_among(value)
    return found


def follow(operation: Operation, result: Tensor) -> int:
    """The axis of a result of an operation that has samples among its arguments."""
    axis = operation.source[1]
    if (rule := _FOR_ANY_AXIS.get(operation.name)) or axis >= 0:
        axis = (rule or _RULES.get(operation.name, _broadcast))(operation, result)
    return UNKNOWN if axis >= result.ndim else axis


def interleaves(operation: Operation, result: Tensor, axis: int) -> bool:
    """Whether the result's axis runs through the samples several times."""
    tensor, own = operation.source
    if axis < 0 or own < 0 or result.shape[axis] == operation.rows:
        return False
    if _RULES.get(operation.name) is _reshaped and math.prod(result.shape[:axis]) < math.prod(
        tensor.shape[:own]
    ):
        return True
    is_repeated = operation.name in ("cat", "concat", "concatenate", "repeat", "tile")
    return operation.labels[id(tensor)].is_interleaved or (
        is_repeated and result.shape[axis] > tensor.shape[own]
    )


def _broadcast(operation: Operation, result: Tensor) -> int:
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
        return PAIRS if operation.name in ELEMENTWISE else _kept(operation, result)
    return (wide or sorted(places) or [_kept(operation, result)])[0]


def _kept(operation: Operation, result: Tensor) -> int:
    tensor, axis = operation.source
    return axis if axis < result.ndim and tensor.shape[axis] == result.shape[axis] else UNKNOWN


def _same(operation: Operation, result: Tensor) -> int:
    return operation.source[1]


def _reshaped(operation: Operation, result: Tensor) -> int:
    if (axis := operation.axis(tensor := operation.args[0])) is None or axis < 0 or not tensor.numel():
        return _kept(operation, result) if axis is not None and axis >= 0 else UNKNOWN
    before, size = math.prod(tensor.shape[:axis]), tensor.shape[axis]
    stops = [math.prod(result.shape[:dim]) for dim in range(result.ndim + 1)]
    if size == 1:  # it has stayed, or has joined a neighbour, of which only the first dimension has just one
        dim = stops.index(before) if before in stops[:-1] else UNKNOWN
        has_stayed = dim >= 0 and result.shape[dim] == 1
        return dim if has_stayed or (dim == 0 and operation.name != "squeeze") else UNKNOWN
    spanned = [dim for dim in range(result.ndim) if stops[dim] < before * size and stops[dim + 1] > before]
    if operation.labels[id(tensor)].is_interleaved:
        fitting = [dim for dim in reversed(spanned) if result.shape[dim] == operation.rows]
        spanned = fitting or (spanned if operation.rows > 1 else [])
    return spanned[0] if spanned else UNKNOWN


def _unsqueezed(operation: Operation, result: Tensor) -> int:
    axis = operation.source[1]
    return axis + (operation.argument(1, "dim") % result.ndim <= axis)


def _reordered(operation: Operation, result: Tensor) -> int:
    """The same operation on a tensor whose sizes tell its dimensions apart."""
    tensor, axis = operation.source
    probe = torch.empty([2 if dim == axis else 1 for dim in range(tensor.ndim)], device="meta")
    return operation.function(probe, *operation.args[1:], **operation.kwargs).shape.index(2)


def _reduced(operation: Operation, result: Tensor) -> int:
    """Over other dimensions than the samples'."""
    tensor, axis = operation.source
    if len(operation.tensors) > 1 and operation.name in ("max", "min"):
        return _broadcast(operation, result)
    if result.ndim == tensor.ndim:
        return axis
    dims = operation.dims(tensor, DIM_POSITIONS[operation.name])
    return UNKNOWN if axis in dims else axis - sum(dim < axis for dim in dims)


def _without_dim(operation: Operation, result: Tensor) -> int:
    tensor, axis = operation.source
    dim = operation.argument(1, "dim", default=0) % tensor.ndim
    return _one_of(tensor.shape[axis]) if dim == axis else axis - (dim < axis)


def _one_of(rows: int) -> int:
    return SAMPLE if rows > 1 else UNKNOWN


def _sliced(operation: Operation, result: Tensor) -> int:
    tensor, axis = operation.source
    return SAMPLE if result.shape[axis] == 1 < tensor.shape[axis] else axis


def _joined(operation: Operation, result: Tensor) -> int:
    axis, dim = operation.source[1], operation.argument(1, "dim", "axis", default=0) % max(result.ndim, 1)
    if axis == SAMPLE:
        return dim
    return axis + (operation.name == "stack" and 0 <= dim <= axis)


def _indexed(operation: Operation, result: Tensor) -> int:
    tensor, index = operation.args
    if (own := operation.axis(tensor)) is not None and own < 0:
        return own
    entries = list(index) if isinstance(index, tuple) else [index]
    covers = [
        0
        if one is None or one is ...
        else one.ndim
        if isinstance(one, Tensor) and one.dtype == torch.bool
        else 1
        for one in entries
    ]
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


def _selected(operation: Operation, result: Tensor) -> int:
    tensor, dim = operation.args[0], operation.argument(1, "dim")
    return own if (own := operation.axis(tensor)) is not None else dim % max(tensor.ndim, 1)


def _scattered(operation: Operation, result: Tensor) -> int:
    target, dim = operation.args[0], 0 if operation.name == "index_put" else operation.argument(1, "dim")
    if (own := operation.axis(target)) is not None:
        return own
    axis = operation.source[1]
    return axis if axis >= 0 and axis != dim % max(target.ndim, 1) else BINS


def _product(operation: Operation, result: Tensor) -> int:
    left, right = operation.tensors[-2:] if operation.name != "rmatmul" else operation.tensors[::-1]
    if operation.name == "outer":
        return _contract(operation, [(left, "i"), (right, "j")], "ij")
    stack = _LETTERS[26 : 26 + max(left.ndim, right.ndim, 2) - 2]
    first = (stack + "ik")[-left.ndim :]
    second = (stack + ("jk" if operation.name == "cdist" else "kj"))[-right.ndim :] if right.ndim > 1 else "k"
    output = stack + "i" * (left.ndim > 1) + "j" * (right.ndim > 1)
    return _contract(operation, [(left, first), (right, second)], output)


def _linear(operation: Operation, result: Tensor) -> int:
    input, weight = operation.tensors[:2]
    stack = _LETTERS[26 : 25 + input.ndim]
    return _contract(operation, [(input, stack + "k"), (weight, "jk"[-weight.ndim :])], stack + "j")


def _einsum(operation: Operation, result: Tensor) -> int:
    if not isinstance(equation := operation.args[0], str):
        return UNKNOWN
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." * ("..." in inputs) + "".join(sorted(c for c in _LETTERS if inputs.count(c) == 1))

    def spelled(term: str, tensor: Tensor) -> str:
        return term.replace("...", "0123456789"[10 - (tensor.ndim - len(term) + 3) :])

    terms = zip(operation.tensors, inputs.split(","), strict=True)
    return _contract(operation, [(one, spelled(term, one)) for one, term in terms], spelled(output, result))


def _compared(operation: Operation, result: Tensor) -> int:
    first, second = operation.tensors[:2]
    letters = _LETTERS[: max(first.ndim, second.ndim)]
    output = letters.replace(letters[operation.argument(2, "dim", default=1)], "")
    return _contract(operation, [(one, letters[-one.ndim :]) for one in (first, second)], output)


def _contract(operation: Operation, terms: Sequence[tuple[Tensor, str]], output: str) -> int:
    sizes = {
        letters[axis]: tensor.shape[axis]
        for tensor, letters in terms
        if (axis := operation.axis(tensor)) is not None and 0 <= axis < len(letters)
    }
    staying = sorted((letter for letter in sizes if letter in output), key=lambda letter: -sizes[letter])
    if len(staying) > 1 and sizes[staying[1]] > 1:
        return PAIRS
    if staying:
        return output.index(staying[0])
    # With a matrix that is not known to be the batch's, it may as well be a permutation as a sum.
    is_a_sum = all((axis := operation.axis(tensor)) is not None and axis >= 0 for tensor, _ in terms)
    return PARTIAL if is_a_sum else UNKNOWN


def _diagonal(operation: Operation, result: Tensor) -> int:
    axis = operation.source[1]
    return 0 if axis == PAIRS and result.ndim == 1 else axis if axis < 0 else _kept(operation, result)


def _recurrent(operation: Operation, result: Tensor) -> int:
    """These know where their batch is, whatever was assumed of their input."""
    input, second = operation.args[:2]
    is_packed = isinstance(second, Tensor) and second.dtype == torch.int64
    if operation.source[1] == SAMPLE:
        return SAMPLE
    if is_packed:
        return 0 if result.ndim == input.ndim else 1
    return 0 if operation.args[-1] and result.shape[:2] == input.shape[:2] else 1


def _attended(operation: Operation, result: Tensor) -> int:
    query, axis = operation.args[0], operation.source[1]
    return axis if query.ndim < 3 or axis == SAMPLE else 1 if result.shape == query.shape else 0


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _each(
    rule: Callable[[Operation, Tensor], int], text: str
) -> dict[str, Callable[[Operation, Tensor], int]]:
    return dict.fromkeys(names(text), rule)


#: Where each reduction takes its `dim`.
DIM_POSITIONS = {
    **dict.fromkeys(
        ["sum", "nansum", "mean", "nanmean", "count_nonzero", "prod", "logsumexp", "any", "all"], 1
    ),
    **dict.fromkeys(["max", "min", "amax", "amin", "aminmax", "argmax", "argmin"], 1),
    **dict.fromkeys(["var", "std", "var_mean", "std_mean", "median", "nanmedian", "mode"], 1),
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm", "quantile", "nanquantile", "kthvalue"], 2),
}
COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
ARITHMETIC = frozenset(
    [
        "add",
        "radd",
        "sub",
        "rsub",
        "mul",
        "rmul",
        "div",
        "rdiv",
        "truediv",
        "rtruediv",
        "true_divide",
        "divide",
        "multiply",
        "subtract",
        "pow",
        "rpow",
        "maximum",
        "minimum",
        "clamp",
        "clamp_min",
        "clamp_max",
        "clip",
        "lerp",
        "where",
    ]
)
ELEMENTWISE = ARITHMETIC | COMPARISONS | {"and", "or", "logical_and", "logical_or", "masked_fill"}

_RULES = {
    **_each(_reshaped, "view reshape view_as reshape_as flatten unflatten ravel squeeze"),
    **_each(_reordered, "permute transpose swapaxes swapdims movedim moveaxis t T mT mH"),
    **_each(_product, "matmul rmatmul mm bmm mv dot vdot outer addmm baddbmm addmv cdist"),
    **_each(_sliced, "narrow split chunk tensor_split split_with_sizes"),
    **_each(_without_dim, "select unbind"),
    **_each(_same, "repeat_interleave embedding one_hot gather take_along_dim pad"),
    **_each(_kept, "scaled_dot_product_attention conv1d conv2d conv3d"),
    **_each(lambda *_: 0, "masked_select nonzero embedding_bag pack_padded_sequence"),
    **dict.fromkeys(DIM_POSITIONS, _reduced),
    "repeat": lambda operation, result: operation.source[1] + result.ndim - operation.source[0].ndim,
    "cosine_similarity": _compared,
    "pdist": lambda *_: PAIRS,
    "unsqueeze": _unsqueezed,
    "index_select": _selected,
    "linear": _linear,
    "einsum": _einsum,
}
_FOR_ANY_AXIS = {
    **_each(_joined, "cat concat concatenate stack"),
    **_each(_scattered, "index_add scatter_add index_put"),
    **_each(_recurrent, "lstm gru rnn_tanh rnn_relu"),
    **_each(_diagonal, "diag diagonal"),
    "pad_packed_sequence": lambda operation, result: int(result.ndim > 1 and not operation.args[2]),
    "getitem": _indexed,
    **_each(lambda *_: BINS, "bincount histc"),
    "multi_head_attention_forward": _attended,
}
