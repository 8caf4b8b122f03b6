"""Knows which batch is running, when the program must be watched, and what each loss counts for."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.batch import batchnorm
from shardwise.engines.batch.completion import PER_RANK, Replicas, complete, keys_of
from shardwise.engines.batch.labels import PARTIAL, UNKNOWN, Epoch, Label, Share
from shardwise.engines.batch.losses import DECIDE_TOGETHER, Form, Loss
from shardwise.engines.batch.microbatches import Accumulation, Number, is_one, scaled
from shardwise.engines.batch.noise import Noise
from shardwise.engines.batch.scopes import Case, Hooks, Scope, entry_points
from shardwise.engines.batch.state import State
from shardwise.engines.batch.tape import Input
from shardwise.engines.batch.watcher import Watcher
from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.modules.batches import count_samples, tensors_in
from shardwise.engines.modules.gradient_hooks import nodes_of
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.ranks.devices import in_one_order

_WEIGHING = "weighing a loss for backward"
_COMPLETE_TOGETHER = (
    f"All ranks must take the same statistics of their batches, in the same shapes. {PER_RANK}"
)
_METRIC = "a scheduler's metric"
#: For so many updates, a loop is also watched between a backward and the next forward.
_WATCHED_THROUGHOUT = 3


class Gradients(Protocol):
    """This rank's parts of the gradients of all prepared parameters."""

    def reduce(self, activity: str) -> None: ...
    def exist(self) -> bool: ...
    def copy(self) -> dict[Tensor, Tensor]: ...
    def rescale(self, factor: Number, since: dict[Tensor, Tensor]) -> None: ...
    def follow_others(self) -> Any: ...
    def observed(self) -> contextlib.AbstractContextManager[None]: ...
    def are_of(self, leaf: Tensor) -> bool: ...


class _Graph:
    """Lives as long as the graph of one forward."""


class Batches:
    def __init__(self, parallelism: Parallelism, gradients: Callable[[], Gradients]) -> None:
        self._parallelism, self._gradients = parallelism, gradients
        #: All that average their gradients. Those of the state have a batch each, and may be fewer.
        self.replicas = self._among(parallelism.replica_groups())
        replicas = self._among(parallelism.replica_groups(with_other_batches=True))
        self.state = State(parallelism.options, replicas)
        self.noise = Noise(parallelism.data_rank, parallelism.device, is_shared=replicas.size > 1)
        self.watcher = Watcher(self.state, self.noise, self._plain_backward)
        parallelism.unwatched, parallelism.label_like = self.unwatched, self.label_like
        #: Called with each loss.
        self.before_backward: list[Callable[[Tensor], None]] = []
        self.after_weighing: Callable[[], None] = lambda: None
        #: The cases that have run open in this step.
        self.opened: set[Case] = set()
        self._models: list[nn.Module] = []
        #: By `id`, since a torchmetric's hash follows its state.
        self._hooks: dict[int, Hooks] = {}
        self._has_hooks = replicas.size > 1
        self._is_time_first = False
        #: While any of these lives, the program is watched.
        self._graphs: weakref.WeakSet[_Graph] = weakref.WeakSet()
        #: Under which a node's metadata holds one. Another engine in the process must not take it for its own.
        self._graph_key = object()
        self._without_tensors: dict[int, Share] = {}
        self._accumulations: list[Accumulation] = []
        #: Stands for a forward inside a reentrant checkpoint, until the next backward or step.
        self._hidden_graph: _Graph | None = None
        #: The combined batch's value of the last loss, if that was computed, and the factor on this rank's.
        self._last_loss: tuple[Tensor | None, Number] = None, 1.0

    def _among(self, groups: list[list[int]]) -> Replicas:
        parallelism, world = self._parallelism, self._parallelism.world
        ranks = next(one for one in groups if world.rank in one)
        return Replicas(
            len(ranks),
            ranks.index(world.rank),
            parallelism.device,
            functools.partial(world.collectives, groups, lane="batch"),
            parallelism.before_own_collective,
            lambda activity: self._lockstep(activity, _COMPLETE_TOGETHER).barrier(activity),
        )

    @property
    def current(self) -> Share:
        return self.state.current

    @property
    def gradients(self) -> Gradients:
        return self._gradients()

    def add(self, model: nn.Module) -> None:
        """Before the model is spread. All ranks must call."""
        state, modules = self.state, list(model.modules())
        if self.replicas.size > 1:
            self.replicas.connect()
        if state.replicas.size > 1:
            state.replicas.connect()
            if self._parallelism.splits_forward:
                self._parallelism.world.lockstep_of(self._parallelism.replica_groups())
            wanted = compat.BatchNorm if state.synchronises_batchnorm else nn.SyncBatchNorm
            for module in modules:
                if isinstance(module, wanted) and batchnorm.is_stock(module):
                    batchnorm.Synchronised(module, lambda: (state.replicas, not state.current.is_filler))
        self._is_time_first |= any(getattr(module, "batch_first", None) is False for module in modules)
        state.modules_with_buffers += [module for module in modules if compat.own_buffers(module)]

    def watch(self, model: nn.Module) -> None:
        """Once it is spread, so that its hooks lie outside those of sharding."""
        self._models += [model] * (model not in self._models)
        if self._has_hooks and not self._parallelism.splits_forward:
            for name, module in entry_points(model, ""):
                self.hooks_of(module, name or type(module).__name__, is_root=True).install()

    def hooks_of(self, module: nn.Module, name: str, *, is_root: bool = False) -> Hooks:
        if id(module) not in self._hooks:
            self._hooks[id(module)] = Hooks(self, module, name, is_root=is_root)
        return self._hooks[id(module)]

    def release(self, model: nn.Module) -> None:
        gone = set(model.modules())
        gone |= {one for one in self._models if compat.uncompiled(one) in gone}
        for key in set(map(id, gone)) & self._hooks.keys():
            self._hooks.pop(key).remove()
        self._models = [one for one in self._models if one not in gone]
        self.state.modules_with_buffers = [one for one in self.state.modules_with_buffers if one not in gone]
        self.watcher.switch(False)

    def drawn(self, share: Share, batch: Any) -> None:
        state = self.state
        share.is_for_evaluation, share.updates = not torch.is_grad_enabled(), state.updates
        state.drawn = [*(one for one in state.drawn if one.epoch is not share.epoch), share]
        state.focus, state.rows, share.first_dimension = None, share.rows, count_samples(batch)
        state.numbers.size_read_at = None
        state.begin()
        self.attach(share, batch)

    def ended(self, epoch: Epoch) -> None:
        state, epoch.has_ended = self.state, True
        state.drawn = [one for one in state.drawn if one.epoch is not epoch]
        if state.focus is not None and state.focus.epoch is epoch:
            state.focus = None

    def attach(self, share: Share, batch: Any) -> None:
        """From now on the batch's tensors stand for `share`."""
        with self.watcher.switched(False):
            for tensor in (tensors := tensors_in(batch)):
                self.state.labels.set(tensor, Label(share, self.axis_of(tensor, share.rows)))
        if not tensors:
            self._without_tensors = dict(list(self._without_tensors.items())[-63:]) | {id(batch): share}
        if share.is_filler:
            self.state.fillers.add(share)
        if not share.is_for_evaluation:
            self.state.unused.add(share)
        self.wake()

    def axis_of(self, tensor: Tensor, rows: int) -> int:
        """Where a tensor of a batch has its samples. A model with layers that take time first leaves a doubt."""
        shape = () if tensor.is_nested else tensor.shape
        is_a_table = len(shape) == 2 and tensor.is_floating_point()  # such as the features of a graph's nodes
        axis = shape.index(rows) if rows in shape[: 1 if is_a_table else 2] else UNKNOWN
        return UNKNOWN if axis == 0 and self._is_time_first and len(shape) > 1 else axis

    def share_of(self, batch: Any) -> Share | None:
        """That of a loader's batch, or of what was computed from one."""
        with self.watcher.switched(False):
            labels = [label for one in tensors_in(batch) if (label := self.state.labels.get(one)) is not None]
        shares = [label.share for label in labels if label.share is not self.state.assumed]
        return max(shares, key=lambda one: one.number, default=self._without_tensors.get(id(batch)))

    def for_results(self, values: Any) -> Share:
        """The share to which per-sample `values` belong."""
        share, state = self.share_of(values), self.state
        if share is None and state.focus and state.focus.is_gathered and state.focus not in state.drawn:
            state.focus = None
        share = self.current if share is None else state.effective(share)
        share.is_gathered = True
        state.use(share)
        return share

    def take(self, batch: Any) -> Share:
        """The share of which `batch` is all or a part, for a caller that is about to train on it."""
        share, state = self.share_of(batch), self.state
        if share is None and state.held is None:
            share, _ = state.drawn_for(count_samples(batch))
        share = state.effective(share or state.plain)
        state.use(share)
        share.note_training()
        return share

    def using(self, batch: Any, **changes: Any) -> contextlib.AbstractContextManager[None]:
        """Inside, all belongs to the share of `batch`, with these fields changed."""
        share = (None if batch is None else self.share_of(batch)) or self.state.plain
        self.state.use(share)
        if not changes and len({self.share_of(one) for one in tensors_in(batch)} - {None}) > 1:
            return contextlib.nullcontext()  # of several loaders, whose labels tell them apart
        return self.holding(dataclasses.replace(share, **changes) if changes else share, batch)

    @contextlib.contextmanager
    def holding(self, share: Share, batch: Any) -> Iterator[None]:
        with self.state.holding(share):
            if batch is not None:
                self.take_for_rows(batch, is_a_use=False)
                if self.state.must_complete and torch.is_grad_enabled():
                    self.watcher.switch(self.state.scope is None or self.state.scope.is_open)
            yield

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        with self.state.inside(Scope(self.state.scope, Case(is_closed=True))), self.watcher.switched(False):
            yield

    def label_like(self, result: Tensor, source: Tensor) -> Tensor:
        """For what was computed from `source` unwatched, row by row."""
        self.state.labels.set(result, self.state.labels.get(source))
        return result

    @contextlib.contextmanager
    def running(self, batch: Any, *, watch: bool) -> Iterator[None]:
        """Around a forward, its loss and its backward."""
        self.take_for_rows(batch)
        is_needed = self.state.must_complete and torch.is_grad_enabled()
        try:
            with self.watcher.switched(watch and (is_needed or bool(self.state.fillers))):
                yield
        finally:
            self.rest()

    def take_for_rows(self, inputs: Any, *, is_root: bool = True, is_a_use: bool = True) -> None:
        """What enters a prepared model is rows, as far as its first dimension is the batch's."""
        state = self.state
        with self.watcher.switched(False):
            tensors = [one for one in tensors_in(inputs) if one.ndim and not one.is_nested]
            share, fault = self.share_of(tensors), None
            if share is None and tensors and state.held is None:
                share, fault = state.drawn_for(len(tensors[0]))
            known = (one.shape[at.axis] for one in tensors if (at := state.labels.get(one)) and at.axis >= 0)
            rows = next(known, len(tensors[0]) if tensors else 0)
            for tensor in tensors:
                is_likely = is_root or not self._graphs or tensor.is_floating_point()
                if state.labels.get(tensor) is None and len(tensor) == rows and is_likely:
                    label = Label(state.assumed, self.axis_of(tensor, rows), fault=fault)
                    state.labels.set(tensor, None if isinstance(tensor, nn.Parameter) else label)
        if not compat.in_backward():
            share = state.effective(share or state.plain)
            state.rows = share.rows or (rows if is_root or not self._graphs else state.rows)
            if state.has_decided and is_root and is_a_use and torch.is_grad_enabled():
                state.skipped, state.has_decided = state.skipped + 1, False
            state.begin()
            if is_root:
                state.numbers.keep_only_counts()
            if share is not state.held:
                state.focus = share
            if is_a_use:
                has_not_trained = share.is_for_evaluation or not share.is_used
                share.is_for_evaluation = has_not_trained and not torch.is_grad_enabled()
                state.use(share)

    def await_backward(self, outputs: Sequence[Tensor]) -> None:
        graph, graphs = _Graph(), self._graphs
        nodes = {one.grad_fn for one in outputs if one.grad_fn is not None}
        for node in nodes if self.state.is_divided else ():
            node.metadata[self._graph_key] = graph  # type: ignore[index]
            node.register_prehook(lambda _: graphs.discard(graph))
            graphs.add(graph)
        if self.state.is_divided and compat.in_function():
            graphs.add(graph)
            self._hidden_graph = graph

    def wake(self) -> None:
        if self._is_busy and self.state.scope is None and not compat.in_backward():
            self.watcher.switch(True)

    def rest(self) -> None:
        """After a backward or a step."""
        if not self._graphs:
            self.close_cases()
        has_work_between = self.state.updates < _WATCHED_THROUGHOUT or self.state.works_outside
        if self.state.scope is None:
            self.watcher.switch(self._is_busy or (has_work_between and self.state.must_complete))

    def stepped(self) -> None:
        self.state.updates, self._hidden_graph = self.state.updates + 1, None
        self.close_cases()
        self.rest()

    def close(self) -> None:
        self.watcher.switch(False)

    def close_cases(self) -> None:
        while self.opened:
            case = self.opened.pop()
            case.is_closed = not case.stays_open

    @property
    def _is_busy(self) -> bool:
        state = self.state
        is_split = state.is_divided or any(one.is_a_microbatch for one in state.unused)
        return is_split and bool(state.fillers or (state.completes and (state.unused or self._graphs)))

    def weigh(self, loss: Tensor, *, is_plain_backward: bool = False) -> Number:
        """The factor on a loss, whose gradient may also have been redirected. All ranks must call."""
        state = self.state
        with self.watcher.switched(False):
            for prepare in self.before_backward:
                prepare(loss)
            label = self.label_of(loss)
            share = self.current if label is None else state.effective(label.share)
            share.note_training()
            self.begin(share)
            weighed = Loss(
                loss, label, share, state.replicas, rows=state.rows, is_plain_backward=is_plain_backward
            )
            place = state.skipped, share.index if label is not None or share is state.held else None
            state.skipped, state.has_decided = 0, False
            factor = weighed.weigh(self.agree(weighed.form._replace(place=place)))
            self.watcher.complete_buffers()
        self.after_weighing()
        self._last_loss = weighed.whole, factor
        state.works_outside |= weighed.oldest < (state.began or 0)
        state.step, state.began, self._hidden_graph = state.step + 1, None, None
        state.numbers.forget()
        return factor

    def label_of(self, tensor: Tensor) -> Label | None:
        label = self.state.labels.get(tensor)
        return None if label is None else self.watcher.recorder.current(tensor, label)

    def agree(self, form: Form) -> Form:
        if self.state.replicas.size == 1 or not self.state.completes:
            return form
        return self._lockstep(_WEIGHING, DECIDE_TOGETHER).reduce(_WEIGHING, form, Form.merge)

    def _lockstep(self, activity: str, remedy: str) -> Lockstep:
        """That of the ranks which run this rank's layers."""
        world, is_a_stage = self._parallelism.world, self._parallelism.splits_forward
        lockstep = world.lockstep_of(self._parallelism.replica_groups()) if is_a_stage else world.lockstep
        lockstep.log.remedies[activity.partition(" (")[0]] = remedy
        return lockstep

    def declare_count(self, shown: Tensor, total: Tensor) -> None:
        """A host gives the program `shown`, where one process would be given `total`."""
        node = Input(total)
        node.is_completed = True
        if self.state.completes:
            self.state.labels.set(shown, Label(self.state.assumed, PARTIAL, node=node))

    @property
    def last_loss(self) -> Tensor | None:
        return self._last_loss[0]

    def as_weighed(self, loss: Any) -> Any:
        """A closure's loss, such that its mean over the ranks is the combined batch's."""
        whole, factor = self._last_loss
        return loss * factor if whole is None else whole.to(getattr(loss, "dtype", torch.float64))

    def spoil(self, tensor: Tensor, fault: str) -> None:
        """A loss that is computed from `tensor` is refused."""
        if self.state.completes and self.state.replicas.size > 1:
            self.state.labels.set(tensor, Label(self.current, UNKNOWN, fault=fault))

    def whole(self, tensor: Any) -> Any:
        """Rows with the whole batch's statistics, where any went into them. All ranks must call."""
        label = self.state.labels.get(tensor) if isinstance(tensor, Tensor) else None
        with self.watcher.switched(False):
            return tensor if label is None or label.axis == PARTIAL else self.watcher.whole(tensor)

    def whole_number(self, value: Tensor | float) -> float:
        """The combined batch's, if it is known how the value was reduced, or else the ranks' mean. All must call."""
        lockstep, state = self._parallelism.world.lockstep, self.state
        label = self.label_of(value) if isinstance(value, Tensor) else None
        node = state.numbers.read.get(value) if isinstance(value, float) else label and label.node
        keys = None if node is None else sorted(keys_of(node.history()).values())
        with self.watcher.switched(False):
            if lockstep.same(_METRIC, keys) and node is not None:
                return float(complete(node, state.plain, state.replicas).detach())
            own = float(value.detach() if isinstance(value, Tensor) else value)
            return own if lockstep.same(_METRIC, own) else lockstep.sum(_METRIC, own)[0] / lockstep.size

    def accumulation(self, size: int) -> Accumulation:
        if size > 1 and not self._has_hooks:
            self._has_hooks = True
            for model in self._models:
                self.watch(model)
        return Accumulation(size)

    def begin(self, share: Share) -> None:
        """Before a microbatch's backward. The first one notes the gradients that are not to be scaled with it."""
        if share.part is None or (accumulation := share.part.accumulation) in self._accumulations:
            return
        accumulation.step = min(accumulation.step, self.state.updates)
        if accumulation.size > 1 and self.state.completes and not share.is_declared:
            self._accumulations.append(accumulation)
            accumulation.others = self.gradients.follow_others()
            if self._parallelism.world.lockstep.any("the first microbatch", [self.gradients.exist()])[0]:
                self.gradients.reduce("the first microbatch")
                accumulation.earlier = self.gradients.copy()

    def finish(self) -> None:
        """Make the gradients of the microbatches so far those of the loss over all. All ranks must call."""
        while self._accumulations:
            accumulation = self._accumulations.pop()
            with self.watcher.switched(False):
                factor = accumulation.tell(accumulation.finish)
                earlier, accumulation.earlier = accumulation.earlier, {}
                others, accumulation.others = accumulation.others, None
                if not is_one(factor):
                    others.rescale(factor)
                    self.gradients.reduce("the last microbatch")
                    self.gradients.rescale(factor, earlier)

    def _plain_backward(self, loss: Tensor, run: Callable[[Tensor], Any]) -> Any:
        if compat.in_backward() or not self._is_of_a_model(loss):
            return run(loss)
        loss = scaled(loss, self.weigh(loss, is_plain_backward=True))
        world = self._parallelism.world
        try:
            with (
                world.clock.span("backward"),
                in_one_order(world.device, world.size),
                self.gradients.observed(),
            ):
                return run(loss)
        except BaseException:
            self._parallelism.hooks.on_failed_backward()
            raise

    def _is_of_a_model(self, loss: Tensor) -> bool:
        """One rank may train something of its own beside the prepared models."""
        for node in nodes_of(loss):
            if self._hidden_graph is not None and compat.function_of(node) is not None:
                return True
            leaf = getattr(node, "variable", None)
            if self._graph_key in node.metadata or (leaf is not None and self.gradients.are_of(leaf)):
                return True
        return False
