"""Labels the results of each operation, and puts on the tape what follows from a reduction over rows."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines.batch import algebra, axes, reductions
from shardwise.engines.batch.axes import ARITHMETIC, COMPARISONS, DIVISIONS, SCALINGS, Watched
from shardwise.engines.batch.completion import PER_RANK
from shardwise.engines.batch.labels import BINS, PAIRS, PARTIAL, SAMPLE, UNKNOWN, Label, Site, first_fault
from shardwise.engines.batch.reductions import Reducing
from shardwise.engines.batch.state import State
from shardwise.engines.batch.tape import Call, Input, Node, substitute
from shardwise.engines.sharding.dimensions import names
from shardwise.engines.sharding.proxy import tensors_among

#: Only the shape of their tensor matters.
_FACTORIES = names("zeros_like ones_like empty_like full_like rand_like randn_like randint_like")
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "bmm", "baddbmm")
_PRODUCTS = ("T", "t", "transpose", "einsum", "matmul", "mm", "cdist")
_SELECTIONS = ("masked_select", "nonzero", "where")
_KEEP_A_DIVISOR = SCALINGS | algebra.CASTS | names("neg sum mean")
#: What a partial whole number may go through and stay partial: among other arguments, and as the first.
_WITH_COUNTS = ARITHMETIC | COMPARISONS | names("max stack copy")
_OF_COUNTS = algebra.CASTS | names("sum getitem sqrt log")
#: A tape that is older is dropped, or a running total of losses would keep them all.
_KEPT_FOR_STEPS = 8


class Recorder:
    """Its methods run one operation each, and return its result."""

    def __init__(self, state: State) -> None:
        self._state = state

    def look_up(self, operation: Watched) -> None:
        for tensor in operation.tensors:
            if (label := self._state.labels.find(tensor)) is not None:
                operation.labels[id(tensor)] = self.current(tensor, label)

    def assume_rows(self, operation: Watched) -> None:
        """Targets that no loader gave, in the code of a loss, where a mistake about them does no harm or is loud."""
        state = self._state
        if not state.is_in_step or state.scope is not None or state.current.epoch is not None:
            return
        is_product = operation.stem in _PRODUCTS
        if is_product or reductions.is_the_same_for_copies(operation):
            for one in operation.tensors:
                if one.ndim > is_product and self._may_be_rows(operation, one, 0, state.rows):
                    operation.labels[id(one)] = label = Label(state.assumed, 0)
                    state.labels.set(one, label)

    def _may_be_rows(self, operation: Watched, tensor: Tensor, dim: int, rows: int) -> bool:
        """Whether it may be data that no loader gave, with so many rows along `dim`."""
        is_data = id(tensor) not in operation.labels and type(tensor) is Tensor and not tensor.requires_grad
        return is_data and tensor.shape[dim] == rows and not self._state.is_model_state(tensor)

    def current(self, tensor: Tensor, label: Label) -> Label:
        """A label as it stands at a use of its tensor."""
        label.note_use()
        if (node := label.node) is None:
            return label
        if tensor.requires_grad and not node.requires_grad:
            # An autograd Function has made it, in its own way.
            text = f"An autograd Function uses a statistic of the batch ({node.site}). {PER_RANK}"
            fault = text if _took_a_statistic(node) else label.fault
            return label._replace(axis=UNKNOWN, node=None, fault=fault)
        if node.whole is not None and node.step < self._state.step:
            return label._replace(node=node.whole)
        if node.step < self._state.step - _KEPT_FOR_STEPS:
            fault = (
                f"A value that each rank computed from its own batch, many steps ago, is trained on ({node.site}). "
                "Keep it in a buffer, or pass it through engine.mean."
            )
            return label._replace(node=None, fault=fault)
        return label

    def run(self, operation: Watched) -> Any:
        if operation.stem in _FACTORIES or operation.stem.startswith("new"):
            return self._made_like(operation)
        self._drop_what_is_local(operation)
        if not operation.labels:
            return operation.run()
        if operation.has_rows and reductions.reduces_rows(operation):
            return self._reduce(operation)
        if any(label.node is not None for label in operation.labels.values()):
            return self.record(operation, {})
        return self._label(operation, operation.run())

    def record(self, operation: Watched, numbers: dict[int, Node]) -> Any:
        """`numbers` has, by position, the nodes that some Python numbers stand for."""
        has_rows = operation.has_rows
        nodes, site = self._take_in(operation), Site.here()
        args, kwargs = substitute((operation.args, operation.kwargs), Tensor, lambda one: nodes[id(one)])
        args = [numbers.get(position, one) for position, one in enumerate(args)]
        result = self._run_on_aliases(operation, nodes)

        if operation.stem in DIVISIONS and _is_a_hidden_sum(*args[:2]):
            args[0] = self._reducing(operation, site).total(args[0])
            args[0].own.share = None

        def node_for(index: int | None, tensor: Tensor) -> Node:
            call = Call(operation.function, args, kwargs, site=site, output=index, writes=operation.writes)
            call.has_rows = has_rows
            call.terms = algebra.terms_of(operation.stem, args, call.sources, has_rows=has_rows)
            if not (operation.stem in DIVISIONS and call.terms and call.terms[0] is args[1]):
                call.doubt = next((source.doubt for source in call.sources if source.doubt), None)
            is_scaled = operation.stem in SCALINGS and len(args) == 2 and not has_rows
            return self._scaled(operation, call, site) if is_scaled and call.terms else call

        return self._label(operation, result, node_for, has_rows=has_rows)

    def _scaled(self, operation: Watched, call: Call, site: Site) -> Node:
        """`call`, or the mean that it is if it divides a sum by a count that the tape does not know."""
        scaled, factor = call.args if getattr(call.args[0], "depth", 0) else reversed(call.args)
        is_sum, reducing = algebra.is_a_sum(scaled), self._reducing(operation, site)
        if isinstance(factor, Real):
            factor, numbers = float(factor), self._state.numbers
            own = algebra.candidates_of(scaled) if is_sum else frozenset()
            found = numbers.count(operation.stem, factor, own, site, operation.rows) if is_sum else None
            if isinstance(found, str) and factor + 1 == operation.rows and factor not in site.code.co_consts:
                # As in a covariance.
                less_one = Call(lambda count: count - 1, [reducing.count(operation.rows)])
                return Call(algebra.over, (scaled, less_one), site=site)
            if not isinstance(found, tuple):
                call.scale, call.doubt = factor, call.doubt or found
                return call
            is_shape = any(found[0] == one for one in own)
            count = reducing.count(found[0], is_dense=is_shape, counts=reducing.counts or not found[1])
        elif not _is_a_constant(factor):
            return call
        elif is_sum and operation.stem in DIVISIONS and not self._state.is_model_state(operation.args[1]):
            # If the program has reduced it, it is the same on all ranks, and the loss stays as it is.
            is_own = self._state.own_counts.get(id(operation.args[1])) is not None
            count = reducing.count(factor, shape=factor.value.shape, counts=reducing.counts or not is_own)
        else:
            call.probe = reducing.total(factor, counts=True, fold=(_differ, 0.0))
            call.sources, call.depth = [*call.sources, call.probe], max(call.depth, 1)
            call.probe.number, call.number = call.number, call.probe.number
            return call
        return Call(algebra.over, (scaled, count), site=site, terms=(count, *filter(None, scaled.terms)))

    def _reduce(self, operation: Watched) -> Any:
        if reductions.is_control(operation):
            return operation.run()
        if not self._state.completes:
            return self._label(operation, operation.run())
        site = Site.here()
        self.make_plain(operation)
        if reductions.is_loss(operation):
            self.label_alike(operation)
        is_deferred = any(label.node is not None for label in operation.labels.values())
        needs_input = reductions.needs_its_input(operation)
        nodes = self._take_in(operation) if is_deferred or needs_input else {}
        args, kwargs = substitute((operation.args, operation.kwargs), Tensor, lambda one: nodes.get(id(one)))
        result = self._run_on_aliases(operation, nodes)
        is_single, reducing = isinstance(result, Tensor), self._reducing(operation, site)
        label, node_of, held = self._merged(operation), _node_finder(operation, nodes), []

        def own_node(index: int, tensor: Tensor) -> Node:
            if not is_deferred:
                return Input(tensor)
            call = Call(operation.function, args, kwargs, site=site, output=None if is_single else index)
            call.has_rows, call.dtype = True, tensor.dtype
            varying = [source for source in call.sources if source.terms != ()]
            call.terms = varying[0].terms if operation.stem == "sum" and len(varying) == 1 else None
            return call

        for index, tensor in enumerate(tensors_among(result)):
            node, fault = None, label.fault
            if type(tensor) is Tensor:
                own = own_node(index, tensor)
                node = reductions.whole_of(operation, index, tensor, own, node_of, reducing)
                if node is None:
                    fault = fault or (
                        f"{operation.stem} over the batch ({site}) would see one rank's samples only. Apply it to "
                        f"engine.all_gather of its input. {PER_RANK}"
                    )
                elif isinstance(own, Input) and not needs_input:
                    tensor = own.take_alias()
            held.append(tensor)
            self._hold(tensor, label._replace(axis=UNKNOWN if node is None else PARTIAL, fault=fault), node)
        if self._state.scope is not None:
            self._state.scope.note_reduction()
        return held[0] if is_single else type(result)(held)

    def make_plain(self, operation: Watched) -> None:
        """Join the activations that tensor parallelism has split, since only a plain tensor can be completed."""
        plain = {id(one): joined for one in operation.tensors if (joined := _plain(one)) is not one}
        if plain:
            arguments = substitute(
                (operation.args, operation.kwargs), Tensor, lambda one: plain.get(id(one), one)
            )
            operation.args, operation.kwargs = arguments
            operation.labels = {
                id(plain[key]) if key in plain else key: one for key, one in operation.labels.items()
            }
            del operation.tensors

    def as_a_sum(self, operation: Watched, tensor: Tensor, own: Node | None = None) -> Tensor:
        """Label as partial a tensor into which this rank's samples were added. Returns the one to go on with."""
        label, mine = self._merged(operation), own or Input(tensor)
        node = self._reducing(operation, Site.here()).total(mine, tensor.shape)
        node.is_nested = bool(mine.depth)
        node.own_counts = frozenset([operation.rows, *operation.tensors[-1].shape[:1]])
        tensor = mine.take_alias() if isinstance(mine, Input) else tensor
        self._hold(tensor, label._replace(axis=PARTIAL), node)
        self._state.keep_scopes_open()
        return tensor

    def _reducing(self, operation: Watched, site: Site) -> Reducing:
        share = self._merged(operation).share if operation.labels else self._state.current
        return self._state.reducing(share, site)

    def _take_in(self, operation: Watched) -> dict[int, Node]:
        nodes: dict[int, Node] = {}
        for tensor in operation.tensors:
            if id(tensor) not in nodes:
                label = operation.labels.get(id(tensor))
                is_written = operation.writes and tensor is operation.args[0]
                share = self._state.current if label is None else self._state.effective(label.share)
                node = None if label is None else label.node
                nodes[id(tensor)] = node or Input(
                    tensor, None if tensor.ndim else share, is_written=is_written
                )
        return nodes

    def _run_on_aliases(self, operation: Watched, nodes: dict[int, Node]) -> Any:
        aliases = {
            id(one): node.take_alias()
            for one in operation.tensors
            if isinstance(node := nodes.get(id(one)), Input)
            and node.alias is not node.value
            and not node.is_completed
        }
        arguments = operation.args, operation.kwargs
        args, kwargs = substitute(arguments, Tensor, lambda one: aliases.get(id(one), one))
        return operation.function(*args, **kwargs)

    def _drop_what_is_local(self, operation: Watched) -> None:
        """Counts and flags that index or size something are each rank's own, as are a router's offsets."""
        name, tensors, has_rows = operation.stem, operation.tensors, operation.has_rows
        gives_floats = name in DIVISIONS or any(one.is_floating_point() for one in tensors)
        for tensor in tensors:
            if (label := operation.labels.get(id(tensor))) is None or label.axis != PARTIAL:
                continue
            is_first = tensor is tensors[0]
            if not tensor.is_floating_point():
                computes = name in _WITH_COUNTS and (gives_floats or not has_rows)
                if not (computes or (is_first and name in _OF_COUNTS)):
                    del operation.labels[id(tensor)]
            elif (
                name in _LAYERS and is_first and tensor.ndim > 1 and (len(tensor) > 1 or operation.rows == 1)
            ):
                # What was reduced was time, or tokens into an expert's slots.
                axis = 0 if name == "linear" else UNKNOWN
                operation.labels[id(tensor)] = label._replace(axis=axis, node=None)

    def _made_like(self, operation: Watched) -> Any:
        result = operation.run()
        label = operation.labels.get(id(operation.args[0])) if operation.args else None
        if label is not None and label.axis != PARTIAL and isinstance(result, Tensor):
            like, axis = operation.args[0], label.axis
            if result.shape == like.shape or _is_as_long(result, like, axis):
                self._state.labels.set(result, Label(label.share, axis, self._state.scope))
        return result

    def _merged(self, operation: Watched) -> Label:
        labels, state = list(operation.labels.values()), self._state
        share = state.effective(max((label.share for label in labels), key=lambda one: one.number))
        fault = first_fault(labels)
        for other in (label.share for label in labels if label.axis >= 0):
            is_of_another_loader = other.epoch not in (None, share.epoch) and other in state.drawn
            if other.is_filler != share.is_filler and is_of_another_loader:
                fault = fault or (
                    f"Batches of two loaders are mixed ({Site.here()}), and one of them has no samples left for this "
                    "rank. Add up one loss for each batch, or give the loaders drop_last=True."
                )
        return Label(share, UNKNOWN, state.scope, None, fault, any(label.is_selection for label in labels))

    def _label(
        self,
        operation: Watched,
        result: Any,
        node_for: Callable[[int | None, Tensor], Node] | None = None,
        *,
        has_rows: bool = True,
    ) -> Any:
        merged = self._merged(operation) if operation.labels else Label(self._state.current, UNKNOWN)
        has_rows = has_rows and any(operation.axis(one) is not None for one in operation.tensors)
        is_written = operation.writes and isinstance(operation.args[0], Tensor)
        outputs = [operation.args[0]] if is_written else tensors_among(result)
        for index, tensor in enumerate(outputs):
            if isinstance(tensor, nn.Parameter):
                continue
            label = merged._replace(axis=PARTIAL)
            node = node_for and node_for(None if is_written or result is tensor else index, tensor)
            if has_rows:
                label = self._with_rows(operation, tensor, merged, is_written=is_written)
                if label.axis == PARTIAL and self._state.completes and result is tensor and not is_written:
                    return self.as_a_sum(operation, _plain(tensor), node)
                label = label._replace(axis=UNKNOWN) if label.axis == PARTIAL else label
                label = label if tensor.ndim else label._replace(scale=_scale(operation, label))
            self._hold(tensor, label, node)
        return result

    def _with_rows(self, operation: Watched, tensor: Tensor, label: Label, *, is_written: bool) -> Label:
        name, own = operation.stem, operation.axis(tensor) if is_written else None
        if name == "setitem":
            return label._replace(axis=_written_axis(operation) if own is None else own)
        axis = own if own is not None and own != BINS else axes.follow(operation, tensor)
        if axis == PAIRS and self._state.completes:
            fault = (
                f"Each sample meets all others ({Site.here()}), and a rank has only its own. Pass both sides "
                f"through engine.all_gather first, or under a pipeline set chunks=1. {PER_RANK}"
            )
            return label._replace(axis=axis, fault=label.fault or (fault if self._state.is_divided else None))
        if operation.source[1] == PAIRS and axis >= 0:  # the diagonal pairs each sample with itself
            return label._replace(axis=axis, fault=None)
        indices = operation.tensors[1:] if name == "getitem" else ()
        selects = name in _SELECTIONS and tensor.ndim < 3 and len(operation.args) < 3
        selects |= any(one.dtype == torch.bool for one in indices)
        if name in axes.ELEMENTWISE:
            self.label_alike(operation)
        return label._replace(
            axis=axis,
            is_selection=label.is_selection or selects,
            is_interleaved=axes.interleaves(operation, tensor, axis),
            divisor=self._divisor(operation),
        )

    def label_alike(self, operation: Watched) -> None:
        """A tensor with an entry for each sample is rows too, as are targets that no loader gave."""
        source, axis = operation.source
        if axis < 0 or source.shape[axis] < 2:
            return
        for tensor in operation.tensors:
            place = axis + tensor.ndim - source.ndim
            if place >= 0 and self._may_be_rows(operation, tensor, place, source.shape[axis]):
                self._state.labels.set(tensor, Label(self._state.assumed, place))

    def _divisor(self, operation: Watched) -> float | None:
        name, (tensor, axis) = operation.stem, operation.source
        if name in DIVISIONS and isinstance(number := operation.argument(1, "other"), Real):
            own = reductions.own_counts(tensor, axis, operation.rows)
            if count := self._state.numbers.count_before_a_sum(float(number), own, Site.here()):
                return count
        if name in _KEEP_A_DIVISOR:
            return next((label.divisor for label in operation.labels.values() if label.divisor), None)
        return None

    def _hold(self, tensor: Tensor, label: Label, node: Node | None) -> None:
        if node is not None:
            node.dtype, node.requires_grad = tensor.dtype, tensor.requires_grad
        self._state.labels.set(tensor, label._replace(node=node))


def _plain(tensor: Any) -> Tensor:
    return tensor.as_plain() if hasattr(type(tensor), "as_plain") else tensor


def _node_finder(operation: Watched, nodes: dict[int, Node]) -> Callable[[Tensor], Node]:
    by_memory = {(one.data_ptr(), one.shape): nodes[id(one)] for one in operation.tensors if id(one) in nodes}
    return lambda tensor: by_memory.get((tensor.data_ptr(), tensor.shape)) or Input(tensor)


def _differ(stacked: Tensor) -> Tensor:
    return stacked.amax(0) != stacked.amin(0)


def _is_a_constant(node: Any) -> bool:
    """One number, which the tape has neither computed nor completed."""
    return isinstance(node, Input) and not (node.requires_grad or node.is_completed or node.value.numel() > 1)


def _is_a_hidden_sum(value: Any, divisor: Any = None) -> bool:
    """A kernel's result is, if it is divided by its host's count."""
    is_count = isinstance(divisor, Node) and divisor.is_completed and not divisor.depth
    return is_count and isinstance(value, Input) and value.share is not None and bool(value.requires_grad)


def _scale(operation: Watched, label: Label) -> float:
    scale = math.prod(one.scale for one in operation.labels.values())
    if operation.stem not in SCALINGS or label.divisor is not None:
        return scale
    others = [one for one in operation.args if id(one) not in operation.labels]
    return math.prod([scale, *(one if isinstance(one, int | float) else math.nan for one in others)])


def _written_axis(operation: Watched) -> int:
    """Of a tensor without samples into which rows were written."""
    target, (source, axis) = operation.args[0], operation.source
    return 0 if axis == SAMPLE else axis if _is_as_long(target, source, axis) else UNKNOWN


def _is_as_long(tensor: Tensor, rows: Tensor, axis: int) -> bool:
    return 0 <= axis < tensor.ndim and tensor.shape[axis] == rows.shape[axis]


def _took_a_statistic(node: Node) -> bool:
    """Before the Function began, and so while gradients were recorded."""
    return any(isinstance(one, Call) and one.records and one.depth for one in node.history())
