"""What torch's functions do to dimensions, for those who follow one: a batch's samples, or a sequence's positions.

A function goes by its `Operation.stem`, save in `SIZES`.
"""

import string
from collections.abc import Sequence

import torch

from shardwise.engines.sharding.proxy import Operation


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SIZES = names("shape size __len__ numel nelement")
RESHAPES = names("view reshape view_as reshape_as flatten unflatten ravel squeeze")
REORDERS = names("permute transpose swapaxes swapdims movedim moveaxis t T mT mH")
JOINS = names("cat concat concatenate stack")
SPLITS = names("chunk split split_with_sizes tensor_split")
PRODUCTS = names("matmul mm bmm addmm baddbmm")
#: Where each reduction takes its `dim`.
DIM_POSITIONS = {
    **dict.fromkeys(names("sum nansum mean nanmean count_nonzero prod logsumexp any all"), 1),
    **dict.fromkeys(names("max min amax amin aminmax argmax argmin"), 1),
    **dict.fromkeys(names("var std var_mean std_mean median nanmedian mode"), 1),
    **dict.fromkeys(names("norm linalg_norm linalg_vector_norm quantile nanquantile kthvalue"), 2),
}

#: As `einsum` names dimensions: those of each factor, and those of the product.
Subscripts = tuple[list[str], str]


def dims_of(operation: Operation, ndim: int, position: int = 1, default: int | None = None) -> list[int]:
    """Those along which it works on a tensor of `ndim` dimensions. `position` is that of its `dim`."""
    dims = operation.argument(position, "dim", "axis", default=default)
    if not isinstance(dims, Sequence):
        dims = () if dims is None or isinstance(dims, bool) else [dims]
    return [dim % ndim for dim in dims] if dims and ndim else list(range(ndim))


def shape_after(operation: Operation, shape: Sequence[int]) -> torch.Size:
    """That of its result, if its first argument had this shape."""
    probe = torch.empty(shape, device="meta")
    return operation.function(probe, *operation.args[1:], **operation.kwargs).shape


def reordered(operation: Operation, ndim: int, dim: int) -> int:
    """Where one of `REORDERS` puts `dim`, as it shows on a tensor whose sizes tell that one apart."""
    return shape_after(operation, [2 if one == dim else 1 for one in range(ndim)]).index(2)


def matmul_subscripts(left: int, right: int) -> Subscripts:
    """For factors with so many dimensions."""
    stack = string.ascii_uppercase[: max(left, right, 2) - 2]
    factors = [(stack + "ik")[-left:], (stack + "kj")[-right:] if right > 1 else "k"]
    return factors, stack + "i" * (left > 1) + "j" * (right > 1)


def einsum_subscripts(operation: Operation) -> Subscripts:
    """For a call with an equation. Digits stand for the dimensions of an ellipsis."""
    inputs, arrow, output = operation.args[0].replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(one for one in string.ascii_letters if inputs.count(one) == 1))
    factors = [
        term.replace("...", string.digits[10 - (one.ndim - len(term) + 3) :])
        for one, term in zip(operation.tensors, inputs.split(","), strict=True)
    ]
    ellipsis = "".join(digit for digit in string.digits if any(digit in term for term in factors))
    return factors, output.replace("...", ellipsis)
