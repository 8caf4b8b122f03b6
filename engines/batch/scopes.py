"""Decides which modules are watched while they run, since watching every operation is slow.

A call of a module is *open* or *closed*. Inside a closed one nothing is watched, and its results get the labels that
they had when it last ran open. A module runs open until a step has shown that nothing in it reduces over the batch,
and again whenever its arguments, its modes or its plain attributes are new, or its graph has another size.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.batch.labels import PARTIAL, UNKNOWN, Label, Labels, Site, first_fault
from shardwise.engines.batch.reductions import Reducing, targets_weight
from shardwise.engines.batch.tape import Input, Node, Reduction
from shardwise.engines.compat.fsdp import next_node_number
from shardwise.engines.compat.hooks import settle_order
from shardwise.engines.modules.activation_checkpoint import Recomputed
from shardwise.engines.modules.batches import map_leaves, tensors_in
from shardwise.engines.modules.overrides import overrides_of

if TYPE_CHECKING:
    from shardwise.engines.batch.batches import Batches

_PLAIN = (bool, int, float, str)
_REMEMBERED_CASES = 32


@dataclasses.dataclass(eq=False)
class Case:
    """What is known of a module's calls with one kind of arguments and attributes."""

    #: Of each tensor among its results. None for one without samples.
    axes: list[int | None] = dataclasses.field(default_factory=list)
    is_interleaved: bool = False
    #: The sizes of the graphs that it has made.
    graphs: set[int] = dataclasses.field(default_factory=set)
    is_closed: bool = False
    stays_open: bool = False
    #: Of compiled code whose one reduction is a mean: the position of that result, and what it counts.
    mean: tuple[int, Literal["elements", "targets"]] | None = None
    #: Whether it made a new graph while it was closed.
    has_changed: bool = False


class Scope:
    """One call of a module, or one pipeline stage's forward."""

    def __init__(
        self, parent: "Scope | None", case: Case | None = None, hooks: "Hooks | None" = None
    ) -> None:
        self.parent, self.case, self.hooks = parent, case, hooks
        self.missed_in: str | None = parent.missed_in if parent is not None else None
        has_missed = self.missed_in is not None and hooks is not None
        self.is_open = case is None or not case.is_closed or has_missed
        self.has_ended = False
        #: How many reductions over rows it has run, or infinity once it has done more than that.
        self.reductions = 0.0
        #: The elements of its first argument, and the counts that compiled code has made.
        self.elements, self.counts = 0, list[Tensor]()
        #: What its arguments' labels have in common.
        self.label: Label | None = None
        self.undo = contextlib.ExitStack()
        self.first_node = next_node_number()
        self._saver = compat.saved_tensor_hook()

    def keep_open(self) -> None:
        self.note_reduction(math.inf)

    def note_reduction(self, count: float = 1) -> None:
        scope: Scope | None = self
        while scope is not None:
            scope.reductions += count
            if scope.case is not None:
                scope.case.stays_open, scope.case.is_closed = True, False
            scope = scope.parent

    @property
    def would_run_again_as_now(self) -> bool:
        """Not so inside a checkpoint of a plain function, whose second run nothing watches."""
        if self.hooks is None or compat.saved_tensor_hook() is self._saver:
            return True
        return any(isinstance(one, Recomputed) for one in overrides_of(self.hooks.module))


class Hooks:
    """Those of one module. A `root` is a prepared model, and keeps them, as do its children."""

    def __init__(self, batches: "Batches", module: nn.Module, name: str, *, is_root: bool) -> None:
        self._batches: Batches | None = batches
        self.module, self.name, self.is_root = module, name, is_root
        self._cases: dict[Any, Case] = {}
        self._children: dict[int, Hooks] = {}
        self._handles: list[Any] = []
        #: The plain attributes of the modules in it, as tables and keys.
        self._attributes: tuple[list[dict[str, Any]], list[str]] | None = None
        #: For each call that is running, its scope, or None if it needs none.
        self._calls: list[Scope | None] = []
        #: Programs call the parts of a model too, as Lightning's steps do, or a slice of a Sequential.
        self._keeps_children = is_root and not compat.runs_as(module, nn.Module)

    def install(self) -> None:
        if not self._handles:
            self._handles = [
                self.module.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True),
                self.module.register_forward_hook(self._after, prepend=True, always_call=True),
            ]
            settle_order(self.module)
        if self._keeps_children:
            self._install_children()

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        for child in self._children.values():
            if child._handles:
                child.remove()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model is not prepared, so its hooks do nothing."""
        return {"_batches": None}

    def _install_children(self) -> None:
        assert self._batches is not None
        for name, child in callable_children(self.module, self.name):
            self._children[id(child)] = self._batches.hooks_of(child, name)
            self._children[id(child)].install()

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (batches := self._batches) is None:
            return None
        state = batches.state
        if self._calls and self.is_root and not compat.in_backward():  # a KeyboardInterrupt runs no hook
            self.unwind()
        if ((parent := state.scope) is not None and not parent.is_open) or compat.in_transform():
            return self._calls.append(None)
        self._calls.append(None)
        was_on = batches.watcher.switch(False)
        try:
            args, kwargs, scope = self._enter(batches, parent, args, kwargs)
        except BaseException:
            batches.watcher.switch(was_on)
            raise
        scope.undo.callback(batches.watcher.switch, was_on)
        self._calls[-1] = state.scope = scope
        mean = scope.case.mean if scope.case else None
        batches.watcher.switch(scope.is_open or (mean is not None and mean[1] == "targets"))
        return args, kwargs

    def unwind(self) -> None:
        assert self._batches is not None
        while self._calls:
            scope, inner = self._calls.pop(), self._batches.state.scope
            while scope is not None and inner is not None and not scope.has_ended:
                inner.has_ended, self._batches.state.scope = True, inner.parent
                inner.undo.close()
                if inner.hooks is not None:
                    inner.hooks._calls.clear()
                inner = inner.parent

    def _enter(
        self, batches: "Batches", parent: Scope | None, args: Any, kwargs: Any
    ) -> tuple[Any, Any, Scope]:
        state, tensors = batches.state, tensors_in((args, kwargs))
        if parent is None:
            batches.take_for_rows(tensors, is_root=self.is_root or compat.in_backward())
        labels = [label for one in tensors if (label := state.labels.find(one)) is not None]
        labels.sort(key=lambda label: label.axis == PARTIAL)
        if any(label.awaits_statistics for label in labels):
            args, kwargs = map_leaves(_completing(batches), (args, kwargs))
        newest = max((one.share for one in labels), key=lambda one: one.number, default=state.assumed)
        share = state.effective(newest)
        is_divided = state.replicas.size > 1 or share.is_a_microbatch
        is_watched = state.completes and is_divided and (self.module.training or torch.is_grad_enabled())
        batch = bool(labels), share.is_a_microbatch
        case = self._case(args, kwargs, batch) if is_watched else Case(is_closed=True)
        scope = Scope(parent, case, self)
        scope.label = Label(share, labels[0].axis, parent, fault=first_fault(labels)) if labels else None
        for label in labels:
            label.note_use()
            if label.node is not None and label.axis == PARTIAL and label.node.depth and is_watched:
                scope.keep_open()
                scope.is_open = True
        if parent is None:
            scope.undo.enter_context(batches.noise.apart())
        if scope.is_open:
            scope.missed_in = scope.missed_in or (self.name if case.has_changed else None)
            scope.undo.callback(setattr, state.numbers, "size_read_at", state.numbers.size_read_at)
            batches.opened.add(case)
            if compat.uncompiled(self.module) is not self.module:
                scope.undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._install_children()
        elif case.mean is not None:
            scope.elements = tensors[0].numel()
            scope.counts = scope.undo.enter_context(batches.watcher.counting_targets())
        if not scope.is_open and is_watched:
            # A child that is kept is not entered while its parent is closed, and so cannot do this itself.
            for hooks in self._children.values() if self._keeps_children else [self]:
                for child in () if hooks._keeps_children else hooks._children.values():
                    if child._handles and not child.is_root:
                        child.remove()
        return args, kwargs, scope

    def _case(self, args: Any, kwargs: Any, batch: object) -> Case:
        if self._attributes is None:
            pairs = [
                (vars(module), key)
                for module in self.module.modules()
                for key, value in (vars(module).items() if _is_custom(module) else [("training", True)])
                if type(value) in _PLAIN
            ]
            self._attributes = [table for table, _ in pairs], [key for _, key in pairs]
        values = itertools.chain(args, kwargs.values())
        key = (
            torch.is_grad_enabled(),
            batch,
            tuple(kwargs),
            tuple(one if type(one) in _PLAIN else getattr(one, "ndim", type(one)) for one in values),
            tuple(map(dict.get, *self._attributes)),
        )
        try:
            case = self._cases.get(key)
        except TypeError:  # an attribute is no longer plain
            self._attributes = None
            return Case()
        if case is None:
            if len(self._cases) >= _REMEMBERED_CASES:
                del self._cases[next(iter(self._cases))]
            case = self._cases[key] = Case()
        return case

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling() or (batches := self._batches) is None or not self._calls:
            return None
        if (scope := self._calls.pop()) is None:
            return None
        batches.watcher.switch(False)
        try:
            return self._leave(batches, scope, output)
        finally:
            scope.has_ended, batches.state.scope = True, scope.parent
            scope.undo.close()
            if scope.parent is None:
                batches.wake()

    def _leave(self, batches: "Batches", scope: Scope, output: Any) -> Any:
        labels, case = batches.state.labels, scope.case
        assert case is not None
        tensors, graph = tensors_in(output), next_node_number() - scope.first_node
        if scope.is_open:
            if any(label.awaits_statistics for label in map(labels.get, tensors) if label is not None):
                tensors = tensors_in(output := map_leaves(_completing(batches), output))
            self._learn(batches, scope, case, tensors)
        else:
            is_new = bool(case.graphs) and graph not in case.graphs
            if is_new and output is not None and not is_compiled(self.module):
                case.is_closed, case.has_changed = False, True
            if scope.label is not None:
                _label_as_before(labels, case, scope.label, tensors)
                if case.mean is not None:
                    output = _with_mean(batches, scope, output, tensors[case.mean[0]])
        case.graphs.add(graph)
        if scope.parent is None and not compat.in_backward():
            batches.await_backward(tensors)
        return output

    def _learn(self, batches: "Batches", scope: Scope, case: Case, results: list[Tensor]) -> None:
        """From an open call, what closed ones will need."""
        labels = batches.state.labels
        found = list(map(labels.find, results))
        if scope.parent is None:
            batches.watcher.complete_buffers()
        for tensor, label in zip(results, found, strict=True):
            if label is not None:
                if label.fault and not (scope.label and scope.label.fault):
                    scope.keep_open()
                label.note_use()
                labels.set(tensor, label._replace(origin=scope.parent))
        case.axes, case.has_changed = [None if label is None else label.axis for label in found], False
        case.is_interleaved = any(label is not None and label.is_interleaved for label in found)
        if scope.reductions == 1 and is_compiled(self.module):
            _close_around_a_mean(case, found)


def _label_as_before(labels: Labels, case: Case, given: Label, results: list[Tensor]) -> None:
    """The results of a closed call, whose arguments had the label `given`."""
    is_known = len(case.axes) == len(results)
    axes = case.axes if is_known else [UNKNOWN if case.axes else given.axis] * len(results)
    for tensor, axis in zip(results, axes, strict=True):
        if axis is not None:
            axis = axis if axis != PARTIAL and axis < tensor.ndim else UNKNOWN
            labels.set(tensor, given._replace(axis=axis, is_interleaved=case.is_interleaved))


def is_compiled(module: nn.Module) -> bool:
    return compat.uncompiled(module) is not module or any(one.compiles for one in overrides_of(module))


def _close_around_a_mean(case: Case, found: list[Label | None]) -> None:
    """Compiled code runs uncompiled while it is open, which the usual loss inside a model is not worth."""
    nodes = [(at, label.node) for at, label in enumerate(found) if label and label.node]
    if len(nodes) != 1 or not (node := nodes[0][1]).is_linear or node.doubt or len(node.terms or ()) != 1:
        return
    count: Any = node.terms and node.terms[0]
    if count is None and node.is_completed:  # over a count from its host, whose weight then fits
        case.stays_open = False
    elif isinstance(count, Reduction) and count.is_dense:
        is_by_targets = getattr(count.own, "func", None) is targets_weight
        if is_by_targets or not isinstance(count.own, Node):
            case.stays_open, case.mean = False, (nodes[0][0], "targets" if is_by_targets else "elements")


def _with_mean(batches: "Batches", scope: Scope, output: Any, loss: Tensor) -> Any:
    assert scope.label is not None
    state, own = batches.state, Input(loss)
    reducing = Reducing(Site.here(), state.step, not scope.label.share.is_filler, None)
    count = reducing.count(Input(scope.counts[-1]) if scope.counts else scope.elements)
    node = reducing.mean(own, loss.shape, count)
    node.dtype, node.requires_grad, alias = loss.dtype, loss.requires_grad, own.take_alias()
    state.labels.set(alias, scope.label._replace(axis=PARTIAL, node=node))
    return map_leaves(lambda leaf: alias if leaf is loss else leaf, output)


def callable_children(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Through containers, which nothing calls. A scripted module takes no hooks."""
    for name, child in module.named_children():
        yield from entry_points(child, f"{prefix}.{name}".lstrip("."))


def entry_points(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, torch.jit.ScriptModule):
        return
    if compat.runs_as(module, nn.Module) and compat.uncompiled(module) is module:
        yield from callable_children(module, name)
    else:
        yield name, module


def _is_custom(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.nn.")


def _completing(batches: "Batches") -> Callable[[Any], Any]:
    """For rows that a statistic went into."""
    done: dict[int, Any] = {}

    def complete(leaf: Any) -> Any:
        if id(leaf) not in done:
            done[id(leaf)] = batches.whole(leaf)
        return done[id(leaf)]

    return complete
