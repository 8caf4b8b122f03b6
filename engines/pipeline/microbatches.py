"""Cuts a batch into microbatches."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.batches import count_samples, map_leaves, tensors_in


@dataclasses.dataclass
class Microbatch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: Any = None
    rows: int = 0


def split(
    inputs: Any, targets: Any, chunks: int, hooks: Callable[..., Any] | None = None
) -> list[Microbatch]:
    """Along the first dimension, as evenly as it goes. A tensor with another first dimension is shared.

    `hooks` first gets the whole batch's arguments and keywords, and returns them.
    """
    if isinstance(inputs, Mapping):
        whole = Microbatch((), dict(inputs), targets)
    else:
        whole = Microbatch(tuple(inputs) if type(inputs) in (tuple, list) else (inputs,), {}, targets)
    if hooks is not None:
        whole.args, whole.kwargs = hooks(whole.args, whole.kwargs)
    rows = whole.rows = count_samples((whole.args, whole.kwargs))
    chunks = max(1, min(chunks, rows))
    if chunks == 1:
        return [whole]
    if tensors_in(targets) and count_samples(targets) != rows:
        raise ShardwiseError(
            f"The inputs have {rows} rows and the targets {count_samples(targets)}, so they cannot be cut into "
            "microbatches together. Put the batch dimension first in both, and flatten inside the loss function."
        )
    microbatches = []
    for index in range(chunks):
        part = slice(-(-rows * index // chunks), -(-rows * (index + 1) // chunks))
        cut = functools.partial(_cut, rows=rows, part=part)
        args, kwargs, own = map_leaves(cut, (whole.args, whole.kwargs, targets))
        microbatches.append(Microbatch(args, kwargs, own, part.stop - part.start))
    return microbatches


def _cut(value: Any, rows: int, part: slice) -> Any:
    if isinstance(value, PackedSequence) and count_samples(value) == rows:
        padded, lengths = pad_packed_sequence(value)
        is_sorted = value.sorted_indices is None
        return pack_padded_sequence(padded[:, part], lengths[part], enforce_sorted=is_sorted)
    # A copy, or an in-place change to one microbatch would invalidate the others' graphs.
    return value[part].clone() if isinstance(value, Tensor) and value.shape[:1] == (rows,) else value
