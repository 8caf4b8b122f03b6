"""What one step of the plain model allocates and frees, and when it reaches each unit and each gradient."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError, summarise
from shardwise.engines.modules.batches import count_samples, tensors_in
from shardwise.engines.options import Options
from shardwise.engines.parallelism import LossFunction, call
from shardwise.engines.planning.fakes import Allocations, Fakes
from shardwise.engines.planning.optimizers import OptimizerCosts
from shardwise.engines.planning.stand_ins import attending, first_slice, own_rows, stand_in
from shardwise.engines.precision import Precision


class Event(NamedTuple):
    #: The first two change what is held by `nbytes`. The next three are a unit's, then comes a parameter's.
    kind: Literal["activation", "buffer", "forward", "forward_end", "backward", "gradient", "sent"]
    nbytes: int = 0
    subject: Any = None


@dataclasses.dataclass
class Batch:
    inputs: Any
    targets: Any
    loss_fn: LossFunction

    def __post_init__(self) -> None:
        if isinstance(self.inputs, Mapping):  # a tokenizer's output, which torch cannot look into
            self.inputs = dict(self.inputs)

    @property
    def rows(self) -> int:
        return count_samples(self.inputs)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in set(tensors_in((self.inputs, self.targets))))


@dataclasses.dataclass
class Workload:
    """What a plan is about, with what has been found out that all engines' estimates can use."""

    model: nn.Module
    #: Those that all data-parallel engines take.
    options: Options
    world_size: int
    #: One rank's, and how many of them make a step.
    batch: Batch | None
    microbatches: int
    costs: OptimizerCosts
    #: The modules at which forward and backward are marked.
    units: Collection[nn.Module]
    #: Whether a trace had to make up a tensor's value.
    guessed: bool = False
    _timelines: dict[object, list[Event]] = dataclasses.field(default_factory=dict)

    def timeline(self, dtypes: Mapping[Tensor, torch.dtype]) -> list[Event]:
        """Of one forward and backward, in which some parameters have other `dtypes` than their own."""
        if self.batch is None:
            return _outline(self.model, self.units, dtypes)
        key = tuple(dtypes.get(parameter, parameter.dtype) for parameter in self.model.parameters())
        if key not in self._timelines:
            self._timelines[key] = FakeRun(self, self.options, dtypes, self.units).step(self.batch)
        return self._timelines[key]


class FakeRun:
    """Runs a fake copy of a model. Events name the modules and parameters of the original."""

    def __init__(
        self,
        workload: Workload,
        options: Options,
        dtypes: Mapping[Tensor, torch.dtype],
        units: Collection[nn.Module] = (),
        *,
        splits_forward: bool = False,
    ) -> None:
        self.events: list[Event] = []
        self._workload, self._options, self._fakes = workload, options, Fakes()
        model = workload.model
        with self._explaining():
            self.model = self._fakes.copy(model, dtypes, own_rows(model, options)).train()
        tensors = zip(*((*one.parameters(), *one.buffers()) for one in (self.model, model)), strict=True)
        self.originals: dict[Tensor, Tensor] = dict(tensors)
        self._shapes = {tuple(sorted(p.shape)) for p in self.model.parameters() if p.requires_grad}
        for fake in self.model.parameters():
            if fake.requires_grad:
                fake.register_post_accumulate_grad_hook(self._on_gradient)
        for fake_module, module in zip(self.model.modules(), model.modules(), strict=True):
            if module in units:
                fake_module.register_forward_pre_hook(functools.partial(self._before_forward, module))
                fake_module.register_forward_hook(functools.partial(self._after_forward, module))
        stand_in(self.model, model, options, self._on_send, splits_forward=splits_forward)

    def inputs(self, batch: Batch, rows: int | None = None) -> tuple[Any, Any]:
        """The inputs and targets, with another number of rows if given."""

        def convert(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return self._fakes.like(leaf, rows=rows if leaf.shape[:1] == (batch.rows,) else None)

        return compat.tree_map(convert, (batch.inputs, batch.targets))

    def autocast(self) -> AbstractContextManager[Any]:
        return Precision(self._options).autocast(torch.device("cpu"))

    def step(self, batch: Batch) -> list[Event]:
        """The timeline of one forward and backward."""
        inputs, targets = first_slice(self.inputs(batch), self._options)

        def run() -> None:
            self.events.append(Event("activation", batch.nbytes))
            with self.autocast():
                loss = batch.loss_fn(call(self.model, inputs), targets)
            loss.backward()

        with attending(inputs, self._options, self._on_send):
            self.record(run)
        return self.events

    def record(self, run: Callable[[], object]) -> None:
        """Fill `events`. A check on values, such as `if nan.any(): raise`, passes with one of two answers."""
        with self._explaining():
            try:
                self._record(run, answer=False)
            except Exception:
                if not self._allocations.guessed:
                    raise
                self._record(run, answer=True)
        self._workload.guessed |= self._allocations.guessed

    def _record(self, run: Callable[[], object], *, answer: bool) -> None:
        self.events = []
        self._allocations = Allocations(self._on_allocation, answer=answer)
        with torch.enable_grad(), self._fakes.mode, self._allocations:
            run()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ShardwiseError:
            raise
        except Exception as error:  # the model's own code
            raise ShardwiseError(
                f"A step of {type(self._workload.model).__name__} failed on tensors without values "
                f"({summarise(error)}). Check that the batch suits the model and the loss. If shapes depend on the "
                "data, plan without activations: leave out `batch`, or add --no-activations."
            ) from error

    def _on_allocation(self, tensor: Tensor) -> Callable[[], object]:
        is_gradient = compat.in_backward() and tuple(sorted(tensor.shape)) in self._shapes
        event = Event("buffer" if is_gradient else "activation", tensor.untyped_storage().nbytes())
        self.events.append(event)
        return functools.partial(self.events.append, Event(event.kind, -event.nbytes))

    def _on_send(self, nbytes: float) -> None:
        self.events.append(Event("sent", round(nbytes)))

    def _on_gradient(self, fake: Tensor) -> None:
        assert fake.grad is not None
        self._allocations.hand_over(fake.grad)
        self.events.append(Event("gradient", fake.numel() * fake.element_size(), self.originals[fake]))
        fake.grad = None

    def _before_forward(self, unit: nn.Module, *_: Any) -> None:
        if not compat.in_backward():
            self.events.append(Event("forward", subject=unit))

    def _after_forward(self, unit: nn.Module, _: Any, args: Any, output: Any) -> None:
        if compat.in_backward():
            return
        self.events.append(Event("forward_end", subject=unit))
        pending = [Event("backward", subject=unit)]

        def once(_: object) -> None:
            self.events += pending
            pending.clear()

        for tensor in compat.tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(once)


def _outline(
    model: nn.Module, units: Collection[nn.Module], dtypes: Mapping[Tensor, torch.dtype]
) -> list[Event]:
    """The timeline without a batch: no activations, and modules run in the order of their definition."""
    forward: list[Event] = []
    backward: list[Event] = []
    seen: set[Tensor] = set()

    def visit(module: nn.Module) -> None:
        forward.extend([Event("forward", subject=module)] * (module in units))
        for parameter in module.parameters(recurse=False):
            if parameter.requires_grad and parameter not in seen:
                seen.add(parameter)
                nbytes = parameter.numel() * dtypes.get(parameter, parameter.dtype).itemsize
                backward.append(Event("gradient", nbytes, parameter))
        for child in module.children():
            visit(child)
        forward.extend([Event("forward_end", subject=module)] * (module in units))
        backward.extend([Event("backward", subject=module)] * (module in units and bool(seen)))

    visit(model)
    return forward + backward[::-1]
