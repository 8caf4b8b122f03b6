"""What is known of a tensor: whose batch it comes from, and where its samples lie."""

import dataclasses
import itertools
import sys
import types
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from shardwise.engines import compat

if TYPE_CHECKING:
    from shardwise.engines.batch.microbatches import Microbatch
    from shardwise.engines.batch.scopes import Scope
    from shardwise.engines.batch.tape import Node

# An axis is a dimension, or one of these.
#: The samples lie somewhere in it.
UNKNOWN = -1
#: It belongs to one sample.
SAMPLE = -2
#: It has an entry for each pair of samples.
PAIRS = -3
#: Samples were added into bins. Those may be each sample's own, as graphs are, or the batch's, as codes are.
BINS = -4
#: It has no samples: it is a reduction over them, or was computed from such.
PARTIAL = -5

clock = itertools.count()


@dataclasses.dataclass(eq=False)
class Epoch:
    """One iteration over a prepared loader."""

    has_ended: bool = False
    #: The loader's state after the last batch that was trained on, if the next had been drawn by then.
    position: dict[str, Any] | None = None
    has_trained: bool = False


@dataclasses.dataclass(eq=False)
class Share:
    """One rank's batch, out of one combined batch."""

    #: Its samples over the ranks' mean. It weighs a loss that cannot be seen into.
    weight: float | Tensor = 1.0
    #: A filler is a repeated batch that only keeps its rank in step.
    is_filler: bool = False
    #: The samples that it holds, a filler's too. 0 if nobody has counted them.
    rows: int = 0
    #: The length of its first tensor.
    first_dimension: int = 0
    epoch: Epoch | None = None
    #: Its number in the epoch, and how many updates had been made when it was drawn.
    index: int | None = None
    updates: int = 0
    #: Its place in a step of several microbatches.
    part: "Microbatch | None" = None
    #: Whether `weight` is the program's own word on what the loss is a mean over.
    is_declared: bool = False
    number: int = dataclasses.field(default_factory=clock.__next__)
    is_used: bool = False
    is_gathered: bool = False
    #: Whether it was drawn without gradients, or has only run without them.
    is_for_evaluation: bool = False
    #: What `engine.batch_weight` told the program.
    told_weight: float = 1.0
    #: The loader's state after this batch, if the next was drawn before this one was used.
    position: dict[str, Any] | None = None

    @property
    def factor(self) -> float | Tensor:
        """On a mean over its samples, so that the ranks' mean of all microbatches is the combined batch's."""
        return self.weight if self.part is None else self.weight * self.part.fraction

    @property
    def is_a_microbatch(self) -> bool:
        return self.part is not None and self.part.accumulation.size > 1

    @property
    def is_average(self) -> bool:
        """Whether it is known, without the device, to weigh as much as the ranks' mean."""
        return isinstance(self.weight, float) and self.weight == 1

    def note_training(self) -> None:
        self.is_used = True
        if self.epoch is not None:
            self.epoch.has_trained, self.epoch.position = True, self.position


class Site(NamedTuple):
    """An instruction of the program."""

    code: types.CodeType
    line: int
    offset: int
    module: str

    @classmethod
    def here(cls) -> "Site":
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OURS):
            frame = frame.f_back
        return cls(frame.f_code, frame.f_lineno, frame.f_lasti, frame.f_globals.get("__name__", ""))

    @property
    def key(self) -> tuple[str, int]:
        """The same on nodes that keep the code in different places."""
        return self.code.co_filename.rpartition("/")[2], self.line

    def __str__(self) -> str:
        return f"{self.code.co_filename}, line {self.line}"


_OURS = ("torch.", "shardwise.engines.", "contextlib")


class Label(NamedTuple):
    share: Share
    axis: int
    #: The module call in which it was made.
    origin: "Scope | None" = None
    #: How it was computed, if a partial value went into it.
    node: "Node | None" = None
    #: Why training on it cannot give one process's result.
    fault: str | None = None
    #: Whether its samples were chosen by their values, so that a rank may have none.
    is_selection: bool = False
    #: Whether its axis runs through the samples several times, as after time and batch were flattened.
    is_interleaved: bool = False
    #: The count of samples that it has just been divided by, so that its sum is a mean.
    divisor: float | None = None
    #: Of one number that could not be seen into: what the program has scaled it by. NaN for a tensor.
    scale: float = 1.0

    @property
    def awaits_statistics(self) -> bool:
        """Whether it is of rows that a partial value went into."""
        return self.node is not None and self.axis != PARTIAL

    def note_use(self) -> None:
        if self.origin is not None and self.origin.has_ended:
            self.origin.keep_open()  # the tensor left its module by another way than as a result


def first_fault(labels: Iterable[Label]) -> str | None:
    return next((label.fault for label in labels if label.fault), None)


def _is_the_engines(node: Any) -> bool:
    """A collective's, whose result is no longer this rank's rows."""
    return (function := compat.function_of(node)) is not None and function.__module__.startswith("shardwise.")


class Labels:
    """By tensor, for as long as that lives. Not in its attributes, which would be pickled with it."""

    def __init__(self) -> None:
        self._table: dict[int, tuple[Label, weakref.KeyedRef]] = {}
        #: In the metadata of autograd's nodes.
        self._key = object()
        table = self._table
        self._forget = lambda reference: table.pop(reference.key, None)

    def get(self, tensor: Tensor) -> Label | None:
        entry = self._table.get(id(tensor))
        return None if entry is None else entry[0]

    def find(self, tensor: Tensor) -> Label | None:
        """Also for what a kernel, `vmap` or scripted code has made of rows, which only the graph shows.

        Such a tensor is rows if it has their sizes up to their axis.
        """
        if (entry := self._table.get(id(tensor))) is not None:
            return entry[0]
        if tensor.grad_fn is None or tensor.is_nested or not tensor.ndim:
            return None
        seen, waiting, has_rows = set(), list[Any]([tensor.grad_fn]), False
        for node in waiting:
            if node is None or node in seen or _is_the_engines(node):
                continue
            seen.add(node)
            if self._key not in node.metadata:
                waiting += [source for source, _ in node.next_functions]
            elif (rows := node.metadata[self._key]) is not None:
                (label, sizes), has_rows = rows, True
                if tensor.shape[: len(sizes)] == sizes:
                    self.set(tensor, label)
                    return label
        if not has_rows:  # so that no later search goes further
            self.set(tensor, None)
        return None

    def set(self, tensor: Tensor, label: Label | None) -> None:
        if (node := tensor.grad_fn) is not None:
            rows = None
            if label is not None and label.axis >= 0 and label.node is None and not tensor.is_nested:
                rows = label._replace(origin=None, divisor=None), tensor.shape[: label.axis + 1]
            node.metadata[self._key] = rows  # type: ignore[index]
        if label is None:
            self._table.pop(id(tensor), None)
        else:
            self._table[id(tensor)] = label, weakref.KeyedRef(tensor, self._forget, id(tensor))
