"""Cuts a batch into microbatches, and gives the order in which one rank runs its stages on them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.batches import count_samples, map_leaves, tensors_in
from shardwise.engines.parallelism import as_arguments
from shardwise.engines.pipeline.options import Schedule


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
    whole = Microbatch(*as_arguments(inputs), targets)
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


class StageAction(NamedTuple):
    #: F is forward and B backward. I and W are the halves of B: for the inputs, then for the weights.
    kind: Literal["F", "B", "I", "W"]
    stage: int
    microbatch: int


@functools.cache
def order(schedule: Schedule, rank: int, ranks: int, rounds: int, microbatches: int) -> list[StageAction]:
    """Stage s lives on rank `s % ranks`."""
    if schedule in ("interleaved", "zero_bubble"):
        # torch's orders need whole rounds of microbatches. Leaving some out afterwards keeps them valid.
        padded = -(-microbatches // ranks) * ranks
        actions = compat.pipeline_order(schedule == "zero_bubble", rank, ranks, rounds, padded)
        return [StageAction(*action) for action in actions if action[2] < microbatches]
    ahead = microbatches if schedule == "gpipe" else min(ranks - 1 - rank, microbatches)
    actions = []
    for index in range(microbatches + ahead):
        actions += [StageAction("F", rank, index)] * (index < microbatches)
        actions += [StageAction("B", rank, index - ahead)] * (index >= ahead)
    return actions


def forward_order(rank: int, ranks: int, rounds: int, microbatches: int) -> list[StageAction]:
    return [
        StageAction("F", stage, index)
        for stage in range(rank, ranks * rounds, ranks)
        for index in range(microbatches)
    ]
