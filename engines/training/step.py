"""One `optimizer.step(...)`, with torch's contract: hooks, closure and arguments, as one process would see them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from shardwise.engines import compat
from shardwise.engines.batch import Batches
from shardwise.engines.compat.profiler import unobserved
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.parallelism import Parallelism, stored_gradient
from shardwise.engines.precision import Precision
from shardwise.engines.sharding import mirrors
from shardwise.engines.sharding.on_demand import expire_views
from shardwise.engines.sharding.proxy import Operation
from shardwise.engines.training import communication
from shardwise.engines.training.agreement import Agreement
from shardwise.engines.training.binding import Binding
from shardwise.engines.training.gradients import OwnedGradients
from shardwise.engines.training.prepared import Prepared
from shardwise.engines.training.prescription import Prescription
from shardwise.engines.training.probe import watching_step
from shardwise.engines.training.shard_state import refuse_plain_step
from shardwise.engines.training.update import ShardView, found_elementwise, is_torchs_own, needs_closure
from shardwise.engines.training.usage import Usage


class Stepper:
    """All ranks must call each method together."""

    def __init__(
        self,
        parallelism: Parallelism,
        precision: Precision,
        prepared: Prepared,
        gradients: OwnedGradients,
        agreement: Agreement,
        batches: Batches,
        usage: Usage,
    ) -> None:
        self._parallelism, self._precision, self._prepared = parallelism, precision, prepared
        self._gradients, self._agreement, self._batches = gradients, agreement, batches
        self._usage, self._clock = usage, parallelism.world.clock
        parallelism.world.on_close.append(mirrors.forget)
        self.prescription = Prescription(parallelism.options, gradients)

    def reduced(self, optimizers: Optimizer | Sequence[Optimizer], activity: str) -> list[Tensor]:
        """The optimizers' parameters, once their gradients are the ranks' mean."""
        optimizers = optimizers if isinstance(optimizers, Sequence) else [optimizers]
        parameters = [p for one in optimizers for p in self._prepared.bind(one).refresh()]
        expire_views()
        self._batches.finish()
        self._gradients.reduce(activity)
        return parameters if len(optimizers) == 1 else list(dict.fromkeys(parameters))

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> tuple[bool, Any]:
        """Returns whether it stepped, and what the optimizer returned."""
        self._batches.watcher.switch(False)
        try:
            return self._step(optimizer, *args, **kwargs)
        finally:
            self._batches.stepped()
            self._clock.end_step()

    def _step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> tuple[bool, Any]:
        binding = self._prepared.bind(optimizer)
        compat.mark_as_stepped(optimizer)
        before, after = compat.step_hooks(optimizer)
        # A hook costs a message, and only some ranks may have this one.
        before = [hook for hook in before if hook is not refuse_plain_step]
        call, loss = _StepArguments(optimizer, args, kwargs), None
        # As under torch's GradScaler, hooks follow an fp16 backward, and see no step that is skipped.
        if self._precision.scaler is not None and call.closure_comes_first:
            loss = call.take_closure()()
        if before:
            if call.closure is not None:
                self.reduced(optimizer, "step")
            elif self._overflowed(binding):
                return False, loss
            call.run_hooks(before)
        given = (optimizer, *call.args), dict(call.kwargs)
        if call.closure_comes_first:
            loss = call.take_closure()()
        try:
            with self._clock.span("update"):
                result = self._update(binding, call)
        except _Skipped as skipped:
            return False, loss if skipped.loss is None else skipped.loss
        except KeyboardInterrupt as error:
            # Some ranks may have stepped and others not. One plain process is left to torch's own ways.
            parallelism = self._parallelism
            if parallelism.world.size > 1 or parallelism.masters or not parallelism.whole_gradients:
                parallelism.world.abort(error, "a step")
            raise
        if self._precision.scaler is not None:
            self._precision.scaler.record_clean_step()
        for hook in after:
            hook(optimizer, *given)
        return True, result if loss is None else loss

    def _overflowed(self, binding: Binding) -> bool:
        parameters = self.reduced(binding.optimizer, "step")
        self._usage.count_gradients(binding.optimizer)
        binding.skipped = self._gradients.overflowed(parameters)
        if binding.skipped:
            assert self._precision.scaler is not None
            self._parallelism.masters.gradients.forget(parameters)
            self._precision.scaler.record_overflow(self._gradients.scale)
        elif not self.prescription.allows_update(binding.optimizer, parameters):
            binding.skipped = True
            self._parallelism.masters.gradients.forget(parameters)
        return binding.skipped

    def _update(self, binding: Binding, call: "_StepArguments") -> Any:
        parallelism, optimizer = self._parallelism, binding.optimizer
        check = self._agreement.announce(binding)
        check_mirrors = mirrors.announce(parallelism.world.lockstep.carry)
        if call.closure is not None:
            self.reduced(optimizer, "step")
        elif self._overflowed(binding):
            raise _Skipped(None)
        parallelism.masters.absorb(binding.parameters)
        check()
        mirrored = check_mirrors()
        closure = None if call.closure is None else _Closure(self, binding, call.take_closure())
        results = []

        def own_step() -> None:
            is_on_trust = optimizer in found_elementwise and not parallelism.whole_gradients
            with (
                watching_step(optimizer) if is_on_trust else contextlib.nullcontext(),
                closure.watching() if closure else contextlib.nullcontext(),
            ):
                results.append(call.with_closure(closure).run(binding.own_step))

        def step() -> None:
            if not parallelism.masters or ShardView.of(optimizer) is not None:
                return own_step()
            parallelism.masters.gradients.widen(binding.parameters)
            with ShardView(optimizer, parallelism.shard, functools.partial(stored_gradient, parallelism)):
                own_step()
            return parallelism.masters.publish(binding.parameters)

        try:
            with (
                self._precision.exact(parallelism.device),
                compat.without_step_hooks(optimizer),
                binding.stepping(),
            ):
                parallelism.update(optimizer, step)
        finally:
            parallelism.masters.gradients.forget(binding.parameters)
        for mirror in mirrored:
            mirror.refresh()
        self.prescription.stepped(optimizer)
        self._agreement.stepped(binding)
        result = results[-1] if results else None
        return closure.own_loss(result) if closure else result


class _Skipped(Exception):
    """Leaves the optimizer's step after an overflow."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class _StepArguments:
    """The arguments of `step`, among which the closure may stand by position or by name."""

    def __init__(self, optimizer: Optimizer, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._optimizer, self.args, self.kwargs = optimizer, list(args), dict(kwargs)
        self._place: int | str | None = None

    @property
    def closure(self) -> Callable[[], Any] | None:
        place = self._find_closure()
        return None if place is None else self.kwargs[place] if isinstance(place, str) else self.args[place]

    @property
    def closure_comes_first(self) -> bool:
        """Whether calling it before the step is all that the optimizer would do with it."""
        return self.closure is not None and (is_torchs_own(self._optimizer) or not self._parameters())

    def take_closure(self) -> Callable[[], Any]:
        closure, self._place = self.closure, self._find_closure()
        assert closure is not None
        self._put(None)
        if not self._parameters():  # a `step(self)`, to which hosts pass a closure all the same
            self.args, self.kwargs = [], {}
        return torch.enable_grad()(lambda: closure())

    def with_closure(self, closure: Callable[[], Any] | None) -> "_StepArguments":
        if closure is not None:
            self._put(closure)
        return self

    def run(self, step: Callable[..., Any]) -> Any:
        return step(*self.args, **self.kwargs)

    def run_hooks(self, hooks: Sequence[Callable[..., Any]]) -> None:
        for hook in hooks:
            if (changed := hook(self._optimizer, (self._optimizer, *self.args), self.kwargs)) is not None:
                (_, *self.args), self.kwargs = changed

    def _put(self, closure: Callable[[], Any] | None) -> None:
        arguments: Any = self.kwargs if isinstance(self._place, str) else self.args
        arguments[self._place] = closure

    def _parameters(self) -> list[str]:
        return list(inspect.signature(type(self._optimizer).step).parameters)[1:]

    def _find_closure(self) -> int | str | None:
        if callable(self.kwargs.get("closure")):
            return "closure"
        if not any(map(callable, self.args)):
            return None
        names = self._parameters()
        position = names.index("closure") if "closure" in names else 0
        return position if position < len(self.args) and callable(self.args[position]) else None


class _Closure(TorchFunctionMode):
    """What the optimizer is given. While the user's closure runs, the model is as it is between steps.

    As a mode, it notices whether the optimizer computes anything before its first call. If not, the weights need
    not travel, and a step that overflows can still be skipped.
    """

    def __init__(self, stepper: Stepper, binding: Binding, closure: Callable[[], Any]) -> None:
        super().__init__()
        self._stepper, self._binding, self._closure = stepper, binding, closure
        self._in_autocast = torch.is_autocast_enabled(stepper._parallelism.device.type)
        self._watch = contextlib.ExitStack()
        self._has_computed = False
        self._passes = 0
        self._losses: list[tuple[Any, Any]] = []

    def watching(self) -> contextlib.ExitStack:
        """Around the optimizer's own step, which runs once for each round where tensors take turns."""
        self._has_computed, self._passes = False, self._passes + 1
        self._watch.enter_context(self)
        return self._watch

    def own_loss(self, result: Any) -> Any:
        """The closure's result in place of the ranks' mean of it. A line search returns the one that it saw."""
        pairs = [] if needs_closure(self._binding.optimizer) else self._losses
        return next((own for shared, own in pairs if shared is result), result)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operation = Operation(func, args, kwargs)
        self._has_computed |= operation.uses_values
        return operation.run()

    def __call__(self) -> Any:
        self._watch.close()
        stepper, binding, parallelism = self._stepper, self._binding, self._stepper._parallelism
        view = ShardView.of(binding.optimizer)
        with unobserved():  # or a watch on the optimizer would take the message for its work
            (is_late,) = parallelism.world.lockstep.any("a step's closure", [self._has_computed])
        self._has_computed = True
        if is_late and view is not None and view.is_partial:
            raise ShardwiseError(
                f"{type(binding.optimizer).__name__} calls its closure after it has begun to update, but under "
                f"'{parallelism.name}' it is given only a few tensors at a time. Use engine 'sharded_ddp'."
            )
        if self._passes > 1 and self._losses:
            return self._losses[0][0]
        with contextlib.nullcontext() if view is None else view.suspended():
            if is_late and view is not None:
                parallelism.publish(binding.parameters)
            autocast = stepper._precision.autocast(parallelism.device)
            with autocast if self._in_autocast else contextlib.nullcontext():
                loss = self._closure()
            check = None if is_late else stepper._agreement.announce(binding)
            if stepper._overflowed(binding):
                if is_late:
                    raise ShardwiseError(
                        f"fp16 overflowed after {type(binding.optimizer).__name__} had begun to update, so the "
                        "step cannot be skipped. Use precision='bf16'."
                    )
                raise _Skipped(loss)
            parallelism.masters.absorb(binding.parameters)
            if check is not None:
                check()
            self._losses.append((self._shared(loss), loss))
        return self._losses[-1][0]

    def _shared(self, loss: Any) -> Any:
        """An optimizer that went by each rank's own loss would take each to other weights."""
        parallelism = self._stepper._parallelism
        is_number = isinstance(loss, float) or (isinstance(loss, Tensor) and loss.is_floating_point())
        if (
            parallelism.data_size == 1
            or parallelism.world.lockstep.any("a step's closure", [not is_number])[0]
        ):
            return loss
        mean = communication.mean(self._stepper._batches.as_weighed(loss), "a step's closure", parallelism)
        return mean if isinstance(loss, Tensor) else float(mean)
