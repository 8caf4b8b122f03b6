"""Labels the results of each operation, and puts on the tape what follows from a reduction over rows."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines.batch import algebra, axes, reductions
from shardwise.engines.batch.algebra import DIVISIONS, MULTIPLICATIONS
from shardwise.engines.batch.axes import ARITHMETIC, COMPARISONS, Operation, tensors_among
from shardwise.engines.batch.completion import PER_RANK
from shardwise.engines.batch.labels import BINS, PAIRS, PARTIAL, SAMPLE, UNKNOWN, Label, Site
from shardwise.engines.batch.reductions import Reducing
from shardwise.engines.batch.state import State
from shardwise.engines.batch.tape import Call, Input, Node, substitute

#: Only the shape of their tensor matters.
_FACTORIES = frozenset(
    f"{kind}_like" for kind in ["zeros", "ones", "empty", "full", "rand", "randn", "randint"]
)
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "bmm", "baddbmm")
_PRODUCTS = ("T", "t", "transpose", "einsum", "matmul", "mm", "cdist")
_SELECTIONS = ("masked_select", "nonzero", "where")
#: A tape that is older is dropped, or a running total of losses would keep them all.
_KEPT_FOR_STEPS = 8


class Recorder:
    """Its methods run one operation each, and return its result."""

    def __init__(self, state: State) -> None:
        self._state = state

    def look_up(self, operation: Operation) -> None:
        for tensor in operation.tensors:
            if (label := self._state.labels.get(tensor)) is not None:
                operation.labels[id(tensor)] = self.current(tensor, label)

    def assume_rows(self, operation: Operation) -> None:
        """Targets that no loader gave, in the code of a loss, where a mistake about them does no harm or is loud."""
        state = self._state
        if not state.is_in_step or state.scope is not None or state.current.epoch is not None:
            return
        is_product = operation.name in _PRODUCTS
        if is_product or reductions.is_the_same_for_copies(operation):
            for one in operation.tensors:
                is_free = id(one) not in operation.labels and type(one) is Tensor and not one.requires_grad
                if (
                    is_free
                    and one.ndim > is_product
                    and len(one) == state.rows
                    and not state.is_model_state(one)
                ):
                    operation.labels[id(one)] = label = Label(state.assumed, 0)
                    state.labels.set(one, label)

    def current(self, tensor: Tensor, label: Label) -> Label:
        """A label as it stands at a use of its tensor."""
        if label.origin is not None and label.origin.has_ended:
            label.origin.keep_open()  # it left its module by another way than as a result
        if (node := label.node) is None:
            return label
        if (
            tensor.requires_grad and not node.requires_grad
        ):  # an autograd Function has made it, in its own way
            fault = f"An autograd Function uses a statistic of the batch ({node.site}). {PER_RANK}"
            return label._replace(
                axis=UNKNOWN, node=None, fault=fault if _took_a_statistic(node) else label.fault
            )
        if node.whole is not None and node.step < self._state.step:
            return label._replace(node=node.whole)
        if node.step < self._state.step - _KEPT_FOR_STEPS:
            fault = (
                f"A value that each rank computed from its own batch, many steps ago, is trained on ({node.site}). "
                "Keep it in a buffer, or pass it through engine.mean."
            )
            return label._replace(node=None, fault=fault)
        return label

    def run(self, operation: Operation) -> Any:
        if operation.name in _FACTORIES or operation.name.startswith("new"):
            return self._made_like(operation)
        self._drop_what_is_local(operation)
        if not operation.labels:
            return operation.run()
        has_rows = any(operation.axis(one) is not None and one.ndim for one in operation.tensors)
        if has_rows and reductions.reduces_rows(operation):
            return self._reduce(operation)
        if any(label.node is not None for label in operation.labels.values()):
            return self.record(operation, {})
        return self._label(operation, operation.run())

    def record(self, operation: Operation, numbers: dict[int, Node]) -> Any:
        """`numbers` has, by position, the nodes that some Python numbers stand for."""
        has_rows = any(operation.axis(one) is not None and one.ndim for one in operation.tensors)
        nodes, site = self._take_in(operation), Site.here()
        args, kwargs = substitute((operation.args, operation.kwargs), Tensor, lambda one: nodes[id(one)])
        args = [numbers.get(position, one) for position, one in enumerate(args)]
        result = self._run_on_aliases(operation, nodes)

        if operation.name in DIVISIONS and _is_a_hidden_sum(*args[:2]):
            args[0] = self._reducing(operation, site).total(args[0])
            args[0].own.share = None

        def node_for(index: int | None, tensor: Tensor) -> Node:
            call = Call(operation.function, args, kwargs, site=site, output=index, writes=operation.writes)
            call.has_rows = has_rows
            call.terms = algebra.terms_of(operation, args, call.sources, has_rows=has_rows)
            if not (operation.name in DIVISIONS and call.terms and call.terms[0] is args[1]):
                call.doubt = next((source.doubt for source in call.sources if source.doubt), None)
            is_scaled = operation.name in (*MULTIPLICATIONS, *DIVISIONS) and len(args) == 2 and not has_rows
            return self._scaled(operation, call, site) if is_scaled and call.terms else call

        return self._label(operation, result, node_for, has_rows=has_rows)

    def _scaled(self, operation: Operation, call: Call, site: Site) -> Node:
        """`call`, or the mean that it is if it divides a sum by a count that the tape does not know."""
        scaled, factor = call.args if getattr(call.args[0], "depth", 0) else reversed(call.args)
        is_sum, reducing = algebra.is_a_sum(scaled), self._reducing(operation, site)
        if isinstance(factor, Real):
            factor = float(factor)
            own = algebra.candidates_of(scaled) if is_sum else frozenset()
            found = (
                self._state.numbers.count(operation.name, factor, own, site, operation.rows)
                if is_sum
                else None
            )
            if isinstance(found, str) and factor + 1 == operation.rows and factor not in site.code.co_consts:
                # As in a covariance.
                less_one = Call(lambda count: count - 1, [reducing.count(operation.rows)])
                return Call(algebra.over, (scaled, less_one), site=site)
            if not isinstance(found, tuple):
                call.scale, call.doubt = factor, call.doubt or found
                return call
            is_shape = any(found[0] == one for one in own)
            count = reducing.count(found[0], is_dense=is_shape, counts=reducing.counts or not found[1])
        elif (
            not isinstance(factor, Input)
            or factor.requires_grad
            or factor.is_completed
            or factor.value.numel() > 1
        ):
            return call
        elif is_sum and operation.name in DIVISIONS and not self._state.is_model_state(operation.args[1]):
            # If the program has reduced it, it is the same on all ranks, and the loss stays as it is.
            is_own = self._state.own_counts.get(id(operation.args[1])) is not None
            count = reducing.count(factor, shape=factor.value.shape, counts=reducing.counts or not is_own)
        else:
            call.probe = reducing.total(
                factor, counts=True, fold=(lambda all: all.amax(0) != all.amin(0), 0.0)
            )
            call.sources, call.depth = [*call.sources, call.probe], max(call.depth, 1)
            call.probe.number, call.number = call.number, call.probe.number
            return call
        return Call(algebra.over, (scaled, count), site=site, terms=(count, *filter(None, scaled.terms)))

    def _reduce(self, operation: Operation) -> Any:
        if reductions.is_control(operation):
            return operation.run()
        if not self._state.completes:
            return self._label(operation, operation.run())
        site = Site.here()
        if reductions.is_loss(operation):
            self.label_alike(operation)
        is_deferred = any(label.node is not None for label in operation.labels.values())
        nodes = self._take_in(operation) if is_deferred or reductions.needs_its_input(operation) else {}
        args, kwargs = substitute((operation.args, operation.kwargs), Tensor, lambda one: nodes.get(id(one)))
        result = self._run_on_aliases(operation, nodes)
        is_single, reducing = isinstance(result, Tensor), self._reducing(operation, site)
        label, held = self._merged(operation), []
        for index, tensor in enumerate(tensors_among([result])):
            inputs: list[Input] = []

            def own(index: int = index, tensor: Tensor = tensor, inputs: list[Input] = inputs) -> Node:
                if not is_deferred:
                    inputs.append(Input(tensor))
                    return inputs[0]
                call = Call(operation.function, args, kwargs, site=site, output=None if is_single else index)
                call.has_rows, call.dtype = True, tensor.dtype
                varying = [source for source in call.sources if source.terms != ()]
                call.terms = varying[0].terms if operation.name == "sum" and len(varying) == 1 else None
                return call

            node = None
            if type(tensor) is Tensor:
                node = reductions.whole_of(
                    operation, index, tensor, own, self._node_finder(operation, nodes), reducing
                )
            held.append(inputs[0].take_alias() if inputs else tensor)
            fault = label.fault
            if node is None and type(tensor) is Tensor:
                fault = fault or (
                    f"{operation.name} over the batch ({site}) would see one rank's samples only. Apply it to "
                    f"engine.all_gather of its input. {PER_RANK}"
                )
            self._hold(held[-1], label._replace(axis=UNKNOWN if node is None else PARTIAL, fault=fault), node)
        if self._state.scope is not None:
            self._state.scope.note_reduction()
        return held[0] if is_single else type(result)(held)

    def _node_finder(self, operation: Operation, nodes: dict[int, Node]) -> Callable[[Tensor], Node]:
        by_memory = {
            (one.data_ptr(), one.shape): nodes[id(one)] for one in operation.tensors if id(one) in nodes
        }
        return lambda tensor: by_memory.get((tensor.data_ptr(), tensor.shape)) or Input(tensor)

    def as_a_sum(self, operation: Operation, tensor: Tensor, own: Node | None = None) -> Tensor:
        """Label as partial a tensor into which this rank's samples were added. Returns the one to go on with."""
        label, mine = self._merged(operation), own or Input(tensor)
        node = self._reducing(operation, Site.here()).total(mine, tensor.shape)
        node.is_nested = bool(mine.depth)
        node.own_counts = frozenset([operation.rows, *operation.tensors[-1].shape[:1]])
        tensor = mine.take_alias() if isinstance(mine, Input) else tensor
        self._hold(tensor, label._replace(axis=PARTIAL), node)
        self._state.keep_scopes_open()
        return tensor

    def _reducing(self, operation: Operation, site: Site) -> Reducing:
        share = self._merged(operation).share if operation.labels else self._state.current
        return Reducing(site, self._state.step, not share.is_filler, self._state.missed_in)

    def _take_in(self, operation: Operation) -> dict[int, Node]:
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

    def _run_on_aliases(self, operation: Operation, nodes: dict[int, Node]) -> Any:
        aliases = {
            id(one): node.take_alias()
            for one in operation.tensors
            if isinstance(node := nodes.get(id(one)), Input)
            and node.alias is not node.value
            and not node.is_completed
        }
        args, kwargs = substitute(
            (operation.args, operation.kwargs), Tensor, lambda one: aliases.get(id(one), one)
        )
        return operation.function(*args, **kwargs)

    def _drop_what_is_local(self, operation: Operation) -> None:
        """Counts and flags that index or size something are each rank's own, as are a router's offsets."""
        name, tensors = operation.name, operation.tensors
        has_rows = any(operation.axis(one) is not None and one.ndim for one in tensors)
        gives_floats = name in DIVISIONS or any(one.is_floating_point() for one in tensors)
        for tensor in tensors:
            if (label := operation.labels.get(id(tensor))) is None or label.axis != PARTIAL:
                continue
            if not tensor.is_floating_point():
                computes = name in ARITHMETIC or name in COMPARISONS or name in ("max", "stack", "copy")
                is_own = tensor is tensors[0] and (
                    name in algebra.CASTS or name in ("sum", "getitem", "sqrt", "log")
                )
                if not (is_own or (computes and (gives_floats or not has_rows))):
                    del operation.labels[id(tensor)]
            elif (
                name in _LAYERS
                and tensor is tensors[0]
                and tensor.ndim > 1
                and (len(tensor) > 1 or operation.rows == 1)
            ):
                # What was reduced was time, or tokens into an expert's slots.
                operation.labels[id(tensor)] = label._replace(
                    axis=UNKNOWN if name != "linear" else 0, node=None
                )

    def _made_like(self, operation: Operation) -> Any:
        result, label = (
            operation.run(),
            operation.labels.get(id(operation.args[0])) if operation.args else None,
        )
        if label is not None and label.axis != PARTIAL and isinstance(result, Tensor):
            like, axis = operation.args[0], label.axis
            if result.shape == like.shape or (
                0 <= axis < result.ndim and result.shape[axis] == like.shape[axis]
            ):
                self._state.labels.set(result, Label(label.share, axis, self._state.scope))
        return result

    def _merged(self, operation: Operation) -> Label:
        labels, state = list(operation.labels.values()), self._state
        share = state.effective(max((label.share for label in labels), key=lambda one: one.number))
        fault = next((label.fault for label in labels if label.fault), None)
        for other in (label.share for label in labels if label.axis >= 0):
            if (
                other.is_filler != share.is_filler
                and other.epoch not in (None, share.epoch)
                and state.is_live(other)
            ):
                fault = fault or (
                    f"Batches of two loaders are mixed ({Site.here()}), and one of them has no samples left for this "
                    "rank. Add up one loss for each batch, or give the loaders drop_last=True."
                )
        return Label(share, UNKNOWN, state.scope, None, fault, any(label.is_selection for label in labels))

    def _label(
        self,
        operation: Operation,
        result: Any,
        node_for: Callable[[int | None, Tensor], Node] | None = None,
        *,
        has_rows: bool = True,
    ) -> Any:
        merged = self._merged(operation) if operation.labels else Label(self._state.current, UNKNOWN)
        has_rows = has_rows and any(operation.axis(one) is not None for one in operation.tensors)
        is_written = operation.writes and isinstance(operation.args[0], Tensor)
        outputs = [operation.args[0]] if is_written else tensors_among([result])
        for index, tensor in enumerate(outputs):
            if isinstance(tensor, nn.Parameter):
                continue
            label = merged._replace(axis=PARTIAL)
            node = node_for and node_for(None if is_written or result is tensor else index, tensor)
            if has_rows:
                label = self._with_rows(operation, tensor, merged, is_written=is_written)
                if label.axis == PARTIAL and self._state.completes and result is tensor and not is_written:
                    return self.as_a_sum(operation, tensor, node)
                label = label._replace(axis=UNKNOWN) if label.axis == PARTIAL else label
                label = label if tensor.ndim else label._replace(scale=_scale(operation, label))
            self._hold(tensor, label, node)
        return result

    def _with_rows(self, operation: Operation, tensor: Tensor, label: Label, *, is_written: bool) -> Label:
        name, own = operation.name, operation.axis(tensor) if is_written else None
        if name == "setitem":
            is_sample = own is None and operation.source[1] == SAMPLE
            return label._replace(
                axis=own if own is not None else 0 if is_sample else _written_axis(operation)
            )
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
        selects = (name in _SELECTIONS and tensor.ndim < 3 and len(operation.args) < 3) or any(
            one.dtype == torch.bool for one in indices
        )
        if name in axes.ELEMENTWISE:
            self.label_alike(operation)
        return label._replace(
            axis=axis,
            is_selection=label.is_selection or selects,
            is_interleaved=axes.interleaves(operation, tensor, axis),
            divisor=self._divisor(operation),
        )

    def label_alike(self, operation: Operation) -> None:
        """A tensor with an entry for each sample is rows too, as are targets that no loader gave."""
        source, axis = operation.source
        if axis < 0 or source.shape[axis] < 2:
            return
        for tensor in operation.tensors:
            if id(tensor) not in operation.labels and type(tensor) is Tensor and not tensor.requires_grad:
                place = axis + tensor.ndim - source.ndim
                if (
                    place >= 0
                    and tensor.shape[place] == source.shape[axis]
                    and not self._state.is_model_state(tensor)
                ):
                    self._state.labels.set(tensor, Label(self._state.assumed, place))

    def _divisor(self, operation: Operation) -> float | None:
        name, (tensor, axis) = operation.name, operation.source
        if name in DIVISIONS and isinstance(number := operation.argument(1, "other"), Real):
            own = reductions.own_counts(tensor, axis, operation.rows)
            if count := self._state.numbers.count_before_a_sum(float(number), own, Site.here()):
                return count
        if name in (*MULTIPLICATIONS, "neg", "sum", "mean", *algebra.CASTS, *DIVISIONS):
            return next((label.divisor for label in operation.labels.values() if label.divisor), None)
        return None

    def _hold(self, tensor: Tensor, label: Label, node: Node | None) -> None:
        if node is not None:
            node.dtype, node.requires_grad = tensor.dtype, tensor.requires_grad
        self._state.labels.set(tensor, label._replace(node=node))


def _is_a_hidden_sum(value: Any, divisor: Any = None) -> bool:
    """A kernel's result is, if it is divided by its host's count."""
    is_count = isinstance(divisor, Node) and divisor.is_completed and not divisor.depth
    return is_count and isinstance(value, Input) and value.share is not None and bool(value.requires_grad)


def _scale(operation: Operation, label: Label) -> float:
    scale = math.prod(one.scale for one in operation.labels.values())
    if operation.name not in (*MULTIPLICATIONS, *DIVISIONS) or label.divisor is not None:
        return scale
    others = [one for one in operation.args if id(one) not in operation.labels]
    return math.prod([scale, *(one if isinstance(one, int | float) else math.nan for one in others)])


def _written_axis(operation: Operation) -> int:
    """Of a tensor without samples into which rows were written."""
    target, (source, axis) = operation.args[0], operation.source
    return axis if 0 <= axis < target.ndim and target.shape[axis] == source.shape[axis] else UNKNOWN


def _took_a_statistic(node: Node) -> bool:
    """Before the Function began, and so while gradients were recorded."""
    return any(isinstance(one, Call) and one.records and one.depth for one in node.history())
