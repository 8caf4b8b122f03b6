"""The record of what a program computed from reductions over its rows."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.batch.labels import Share, Site, clock

#: What each term of a value is divided by, if the value is linear in sums over rows. None stands for a plain sum.
Terms = tuple["Node | None", ...]
Values = dict["Node", Any]

_COPIED_UP_TO = 2**14


class Node:
    terms: Terms | None = ()
    has_rows = False
    #: Whether the rows of one of its sums depend on another, so that it is not linear whatever its terms.
    is_nested = False
    #: The question that a number raises by which a sum was scaled, until a count answers it.
    doubt: str | None = None
    #: Whether it differs from what the program holds even if all ranks' batches are alike in size.
    is_completed = False

    def __init__(self, site: Site | None, sources: Sequence["Node"], step: int) -> None:
        self.site, self.sources, self.number = site, sources, next(clock)
        #: The number of backward passes before its oldest reduction.
        self.step: int = min([step, *(source.step for source in sources)])
        #: How many reductions wait for each other on the way to it.
        self.depth: int = max((source.depth for source in sources), default=0)
        self.is_nested = any(source.is_nested for source in sources)
        #: Of the tensor that the program holds, if it holds one.
        self.dtype = torch.float32
        self.requires_grad: bool | None = None
        #: Its value for the whole batch, once that has been computed, if it has no gradient.
        self.whole: Input | None = None

    @property
    def is_linear(self) -> bool:
        return self.terms is not None and not self.is_nested

    def history(self) -> list["Node"]:
        """Itself and all that it was computed from, in order."""
        found, waiting = {self}, [self]
        while waiting:
            new = set(waiting.pop().sources) - found
            found |= new
            waiting += new
        return sorted(found, key=lambda node: node.number)


class Input(Node):
    """A tensor that enters the tape. The program goes on with `alias`, so that its gradient can be replaced."""

    def __init__(self, tensor: Tensor, share: Share | None = None, *, is_written: bool = False) -> None:
        super().__init__(None, (), 2**62)
        self.share, self.dtype, self.requires_grad = share, tensor.dtype, tensor.requires_grad
        self.value = self.alias = tensor
        self.edge: Any = None
        #: Given the gradient that has arrived, it returns the one that goes on.
        self.replace: list[Callable[[Tensor], Tensor | None]] = []
        if is_written or (tensor.numel() <= _COPIED_UP_TO and not tensor.requires_grad):
            self.value = tensor.clone()
        if tensor.requires_grad and torch.is_grad_enabled():
            if not is_written:
                self.alias = tensor.clone() if tensor.numel() <= _COPIED_UP_TO else tensor.view_as(tensor)
            elif compat.view_base(tensor) is None:  # a view's node is made anew after each write
                tensor.mul_(1)
            self.edge = self.alias.grad_fn if not is_written or compat.view_base(tensor) is None else None
        self.version = compat.versions([self.value])[0]

    def take_alias(self) -> Tensor:
        alias, self.alias = self.alias, self.value
        return alias

    def redirect(self, replace: Callable[[Tensor], Tensor | None] | None) -> None:
        if replace is not None and not self.replace:
            slot = self.replace  # and not `self`, which would close a cycle through the graph
            self.edge.register_prehook(lambda given: given if given[0] is None else (slot[0](given[0]),))
        if replace is not None or self.replace:
            self.replace[:] = [replace or (lambda gradient: gradient)]


class Call(Node):
    """Its arguments hold nodes in place of tensors."""

    def __init__(
        self,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        site: Site | None = None,
        terms: Terms | None = None,
        output: int | None = None,
        writes: bool = False,
    ) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs or {}
        sources: list[Node] = []
        substitute((args, self.kwargs), Node, sources.append)
        super().__init__(site, sources, 2**62)
        self.terms, self.output, self.writes = terms, output, writes
        self.is_completed = any(source.is_completed for source in sources)
        self.records = torch.is_grad_enabled()
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        self.autocast = [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]
        #: The Python number by which it scales a partial value.
        self.scale: float | None = None
        #: Tells whether the ranks differ in a tensor by which it does so.
        self.probe: Reduction | None = None

    def run(self, values: Values) -> Any:
        def value_of(node: Node) -> Any:
            value = values[node]
            return value.to(node.dtype) if self._keeps_dtypes and isinstance(value, Tensor) else value

        args, kwargs = substitute((self.args, self.kwargs), Node, value_of)
        with self._as_recorded():
            if self.writes:
                target, *others = args
                wide = [one.dtype for one in others if isinstance(one, Tensor) and one.is_floating_point()]
                target = target.to(torch.promote_types(target.dtype, (wide or [target.dtype])[0]), copy=True)
                self.func(target, *others, **kwargs)
                return target
            result = self.func(*args, **kwargs)
        return result if self.output is None else result[self.output]

    @property
    def _keeps_dtypes(self) -> bool:
        """Sums and their ratios stay in fp32, where those of a larger batch do not overflow."""
        return self.has_rows or self.terms is None

    @contextlib.contextmanager
    def _as_recorded(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.records), contextlib.ExitStack() as stack:
            for kind, dtype in self.autocast if self._keeps_dtypes else ():
                stack.enter_context(torch.autocast(kind, dtype))
            yield


class Reduction(Node):
    """The sum of `own` over the ranks or, with `fold`, that function of their values, stacked."""

    def __init__(
        self,
        own: "Node | float",
        site: Site,
        step: int,
        *,
        shape: Sequence[int] = (),
        counts: bool = True,
        fold: tuple[Callable[[Tensor], Tensor], float] | None = None,
    ) -> None:
        super().__init__(site, [own] if isinstance(own, Node) else [], step)
        self.own, self.shape, self.counts, self.fold = own, tuple(shape), counts, fold
        self.depth += 1
        self.terms = None if fold else (None,)
        self.is_nested |= self.depth > 1 and isinstance(own, Node) and own.terms is None
        #: Whether it counts all samples, so that a rank whose loss lacks it has put its own to other use.
        self.is_dense = False
        #: The numbers by which the program may divide it to mean this rank's samples.
        self.own_counts: frozenset[int] = frozenset()
        #: The module in which an earlier step may have computed it unseen.
        self.missed_in: str | None = None


def in_graph(value: float, tensor: Tensor) -> Tensor:
    """`value` for each element, even for a NaN. Backward still reaches `tensor`, since that may be a collective."""
    return torch.where(torch.zeros_like(tensor, dtype=torch.bool), tensor, value)


def substitute(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """`value` with `function` applied to each instance of `kind` in it."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([substitute(one, kind, function) for one in value])
    if type(value) is dict:
        return {key: substitute(one, kind, function) for key, one in value.items()}
    return value
