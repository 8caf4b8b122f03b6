"""Sees a program's torch operations, and completes the statistics that are written into a model."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.engines import compat
from shardwise.engines.batch import batchnorm, completion
from shardwise.engines.batch.axes import ARITHMETIC, DIVISIONS, Watched
from shardwise.engines.batch.completion import PER_RANK
from shardwise.engines.batch.labels import BINS, PARTIAL, Label, Site
from shardwise.engines.batch.noise import RANDOM, Noise
from shardwise.engines.batch.recorder import Recorder
from shardwise.engines.batch.reductions import targets_weight
from shardwise.engines.batch.state import State
from shardwise.engines.batch.tape import Input, Node, substitute
from shardwise.engines.compat.frames import is_called_by_clipping
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.gradient_hooks import graph_leaf
from shardwise.engines.sharding.dimensions import SIZES, names
from shardwise.engines.sharding.proxy import Effect, tensors_among

_CLIPS = names("linalg_vector_norm clamp_ _foreach_clamp_min_")
_READS = names("item __int__ __float__ tolist")
#: They use a tensor's values, and give no tensor that could be followed.
_EXITS = names("numpy __array__ __bool__ __index__ __repr__ __format__ __deepcopy__ __reduce_ex__")
#: They use no values, but change a tensor's place in the graph.
_REGRAFTS = names("requires_grad_ detach_")

#: Runs a plain `loss.backward()`, given the loss and the function that does it.
Backward = Callable[[Tensor, Callable[[Tensor], Any]], Any]


class _Mode(TorchFunctionMode):
    """Does not keep its engine alive, since it may stay on torch's stack after that has gone."""

    def __init__(self, watcher: "Watcher") -> None:
        super().__init__()
        self.watcher = weakref.ref(watcher)
        #: In compiled code, of which nothing else is seen: what each loss over classes divides by.
        self.counts: list[Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.counts is not None:
            if func is nn.functional.cross_entropy or func is nn.functional.nll_loss:
                self.counts.append(_count_targets(*args, **(kwargs or {})))
            return func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or (watcher := self.watcher()) is None:
            return func(*args, **(kwargs or {}))
        return watcher.handle(func, args, kwargs or {})


def _count_targets(
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    *_: Any,
    **__: Any,
) -> Tensor:
    return targets_weight(target, weight, ignore_index)


def is_watching() -> bool:
    """Whether operations are being watched, which those of compiled code cannot be."""
    modes = compat.function_modes()
    return any(isinstance(one, _Mode) and one.watcher() and one.counts is None for one in modes)


class Watcher:
    def __init__(self, state: State, noise: Noise, backward: Backward) -> None:
        self._state, self._noise, self._backward = state, noise, backward
        self.recorder, self._mode = Recorder(state), _Mode(self)
        #: The lines that add the batch's size to a buffer, and the last such scope, size and node.
        self._counters: set[Site] = set()
        self._counted: tuple[Any, ...] = ()
        #: Whether `autograd.grad` has given this rank's own gradients of parameters.
        self._has_own_gradients = False
        self._special: dict[str, Callable[[Watched], Any]] = {
            **dict.fromkeys(RANDOM, self._draw),
            **dict.fromkeys(["all_reduce", "broadcast", "reduce"], self._leave_to_the_program),
            **dict.fromkeys(["data", "detach"], self._alias),
            **dict.fromkeys(["add", "radd"], self._add),
            **dict.fromkeys(["tensor", "as_tensor"], self._make_count),
            "instance_norm": self._instance_norm,
            "backward": self._run_backward,
            "grad": self._differentiate,
            "data=": self._assign,
            "batch_norm": self._batch_norm,
            "over_all_ranks": self._batch_norm,
            "embedding": self._embed,
            "fused_moving_avg_obs_fake_quant": self._observe,
        }

    def switch(self, on: bool) -> bool:
        """Returns whether it was on."""
        modes = compat.function_modes()
        if (was_on := self._mode in modes) != on:
            # Below the program's own modes, each of which pops the top one when it ends.
            others = [one for one in modes if not isinstance(one, _Mode) or one.watcher() not in (self, None)]
            compat.set_function_modes([self._mode] * on + others)
        return was_on

    @contextlib.contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        was_on = self.switch(on)
        try:
            yield
        finally:
            self.switch(was_on)

    @contextlib.contextmanager
    def counting_targets(self) -> Iterator[list[Tensor]]:
        self._mode.counts = []
        try:
            yield self._mode.counts
        finally:
            self._mode.counts = None

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if compat.in_transform():  # which may have taken the samples' dimension away
            return func(*args, **kwargs)
        operation = Watched(func, args, kwargs, self._state.rows)
        if (name := operation.name) in SIZES:
            return self._note_size(operation.run(), args[0])
        if name in _READS or name == "__bool__":
            self._note_decision(args[0])
        if name in _READS:
            return self._note_number(operation.run(), args[0])
        if name in _EXITS or (operation.effect <= Effect.LOCATES and name not in _REGRAFTS):
            return operation.run()
        if name in _CLIPS and self._has_own_gradients and is_called_by_clipping(2):
            self._require_common(tensors_among(args[0]))
        self.recorder.look_up(operation)
        self.recorder.assume_rows(operation)
        special = self._special.get(operation.stem)
        result = NotImplemented if special is None else special(operation)
        return self._follow(operation, {}) if result is NotImplemented else result

    def whole(self, tensor: Tensor) -> Tensor:
        """What one process would hold in place of `tensor`. If that is another, all replicas must call."""
        if (label := self._state.labels.get(tensor)) is None:
            return tensor
        label = self.recorder.current(tensor, label)
        if label.node is None:
            return tensor
        whole = completion.complete(label.node, self._state.effective(label.share), self._state.replicas)
        self._state.labels.set(whole, None if label.axis == PARTIAL else label._replace(node=None))
        self._state.keep_scopes_open()
        self._state.works_outside |= self._state.scope is None
        return whole

    def complete_buffers(self) -> None:
        """Those that the program has assigned anew. All replicas must call."""
        labels = self._state.labels
        for module in self._state.modules_with_buffers:
            for buffer in compat.own_buffers(module).values():
                label = None if buffer is None else labels.get(buffer)
                if label is not None and any(buffer is one for one in compat.saved_buffers(module)):
                    labels.set(buffer, self._writable(buffer, label))
                    buffer.data.copy_(self.whole(buffer).detach())
                    labels.set(buffer, None)

    def _note_decision(self, tensor: Tensor) -> None:
        """The program reads a value from the device anyway, so this costs no wait."""
        node = label.node if (label := self._state.labels.get(tensor)) is not None else None
        if node is not None and self._state.is_in_step and self._state.scope is None:
            losses = [one.value for one in node.history() if isinstance(one, Input) and one.requires_grad]
            self._state.has_decided |= not all(one.isfinite().all() for one in losses if one.numel() == 1)

    def _note_size(self, size: Any, tensor: Tensor) -> Any:
        label, numbers = self._state.labels.get(tensor), self._state.numbers
        if label is not None and label.axis != PARTIAL:
            numbers.size_read_at = site = Site.here()
            if isinstance(size, int) or label.axis >= 0:
                numbers.sizes[site] += size if isinstance(size, int) else size[label.axis]
        return size

    def _note_number(self, number: Any, tensor: Tensor) -> Any:
        label = self._state.labels.get(tensor)
        if isinstance(number, int | float) and (label is None or label.node is not None):
            self._state.numbers.note(number, label and label.node)
        return number

    def _follow(self, operation: Watched, numbers: dict[int, Node]) -> Any:
        if not (operation.labels or numbers):
            return operation.run()
        state, name = self._state, operation.stem
        if not state.completes:
            return self.recorder.run(operation)
        is_partial = any(label.axis == PARTIAL for label in operation.labels.values())
        for position, value in enumerate(operation.args if name in ARITHMETIC else ()):
            if type(value) is float and not value.is_integer() and (node := state.numbers.read.get(value)):
                numbers[position] = node
            elif is_partial and type(value) is int and self._counted[:2] == (state.scope, value):
                numbers[position] = self._counted[2]
        if self._are_the_batchs_bins(operation):
            self._take_bins_for_sums(operation)
        target = operation.args[0] if operation.writes else None
        if id(target) not in operation.labels and state.is_model_state(target):
            return self._write(operation, numbers)
        return self.recorder.record(operation, numbers) if numbers else self.recorder.run(operation)

    def _are_the_batchs_bins(self, operation: Watched) -> bool:
        """They are if they meet a buffer, another statistic or the number of samples, and no rows."""
        state, kinds = self._state, {label.axis for label in operation.labels.values()}
        if BINS not in kinds or kinds - {BINS, PARTIAL} or operation.stem not in (*ARITHMETIC, "copy", "dot"):
            return False
        divisor = operation.argument(1, "other") if operation.stem in DIVISIONS else None
        is_count = isinstance(divisor, int | float) and divisor in (state.rows, *state.numbers.sizes.values())
        return is_count or PARTIAL in kinds or any(map(state.is_model_state, operation.tensors))

    def _take_bins_for_sums(self, operation: Watched) -> None:
        sums = {
            id(one): self.recorder.as_a_sum(operation, one.clone(), operation.labels[id(one)].node)
            for one in operation.tensors
            if operation.axis(one) == BINS and not one.requires_grad
        }
        operation.args = substitute(operation.args, Tensor, lambda one: sums.get(id(one), one))
        del operation.tensors
        operation.labels = {}
        self.recorder.look_up(operation)

    def _write(self, operation: Watched, numbers: dict[int, Node]) -> Any:
        """Into a weight or a buffer, which must stay the same on all ranks."""
        state, (target, *others) = self._state, operation.args
        state.keep_scopes_open()
        if not state.is_divided:
            return operation.run()
        if operation.stem in ("index_add", "scatter_add"):
            zeros = torch.zeros_like(target)
            added = operation.function(zeros, *self._whole_of(others), **operation.kwargs)
            return target.add_(self.whole(self.recorder.as_a_sum(operation, added)))
        for tensor in operation.tensors:
            if (label := operation.labels.get(id(tensor))) is not None:
                self._writable(tensor, label)
        args = [self._whole_of(one) for one in operation.args]
        for position, node in numbers.items():
            args[position] = completion.complete(node, state.current, state.replicas).to(target.device)
        return operation.function(*args, **self._whole_of(operation.kwargs))

    def _whole_of(self, value: Any) -> Any:
        return substitute(value, Tensor, self.whole)

    def _writable(self, tensor: Tensor, label: Label) -> Label:
        if label.axis == BINS:
            operation = Watched(None, (tensor,), {}, self._state.rows)
            self.recorder.look_up(operation)
            total = self.recorder.as_a_sum(operation, tensor.detach(), label.node)
            return self._state.labels.get(total) or label
        if self._state.must_complete and (label.fault or label.axis != PARTIAL):
            raise ShardwiseError(
                label.fault
                or f"A rank's own samples are written into a weight or a buffer ({Site.here()}), which must be the "
                "same on all ranks. Pass them through engine.all_gather first, or register a buffer that each "
                f"rank keeps for itself with persistent=False. {PER_RANK}"
            )
        return label

    def _assign(self, operation: Watched) -> Any:
        if id(value := operation.args[1]) not in operation.labels:
            return operation.run()
        if self._state.completes and self._state.is_model_state(operation.args[0]):
            self._state.labels.set(value, self._writable(value, operation.labels[id(value)]))
            return operation.function(operation.args[0], self.whole(value))
        self._state.labels.set(operation.args[0], operation.labels[id(value)])
        return operation.run()

    def _alias(self, operation: Watched) -> Any:
        if operation.labels or not self._state.is_model_state(operation.args[0]):
            return NotImplemented
        alias = operation.run()
        self._state.aliases[id(alias)] = alias
        return alias

    def _add(self, operation: Watched) -> Any:
        """A buffer that counts samples."""
        state, number = self._state, operation.argument(1, "other")
        if type(number) not in (int, float) or len(operation.args) < 2 or not state.completes:
            return NotImplemented
        read = state.numbers.read.get(number) if number > 1 else None
        if (number != state.rows and read is None) or not state.is_model_state(operation.args[0]):
            return NotImplemented
        site = Site.here()
        is_from_a_size = number != 1 and state.numbers.size_read_at is not None
        if read is None and site not in self._counters and not is_from_a_size:
            return NotImplemented
        self._counters.add(site)
        node = read or state.reducing(state.current, site).count(number)
        if read is None:
            node.dtype = torch.int64
            self._counted = state.scope, number, node
        state.keep_scopes_open()
        return self._follow(operation, {1: node})

    def _draw(self, operation: Watched) -> Any:
        if not self._noise.is_shared or operation.kwargs.get("generator") is not None:
            return NotImplemented
        state = self._state
        is_for_rows = self._noise.is_for_rows(operation, state)
        if is_for_rows is None:
            return NotImplemented
        if not is_for_rows:
            state.keep_scopes_open()
        if compat.in_backward():  # where the forward has decided
            with self._noise.together(state.scope):
                result = self._follow(operation, {})
        elif not is_for_rows:
            with self._noise.together(state.scope):
                return operation.run()
        else:
            state.works_outside |= state.scope is None
            with self._noise.apart():
                result = self._follow(operation, {})
        if is_for_rows and state.labels.get(result) is None:
            state.labels.set(result, Label(state.current, 0, state.scope))
        return result

    def _leave_to_the_program(self, operation: Watched) -> Any:
        """It has sent the value through a collective of its own."""
        for tensor in operation.tensors:
            self._state.labels.set(tensor, None)
            self._state.own_counts.pop(id(tensor), None)
        return operation.run()

    def _run_backward(self, operation: Watched) -> None:
        losses = tensors_among(operation.args[0])
        if isinstance(inputs := operation.kwargs.get("inputs"), Tensor | list | tuple):
            # torch 2.9 does not tell a sharded parameter that it is one of them.
            leaves = [inputs] if isinstance(inputs, Tensor) else inputs
            operation.kwargs["inputs"] = list(map(graph_leaf, leaves))
        if len(losses) > 1 and not operation.kwargs.get("grad_tensors"):
            total = losses[0]
            for loss in losses[1:]:
                total = self.handle(torch.add, (total, loss), {})
            losses = [total]
        elif len(losses) != 1:
            return operation.run()
        self._weighed(operation, losses[0])

    def _weighed(self, operation: Watched, loss: Tensor) -> Any:
        function, others = operation.function, operation.args[1:]
        return self._backward(loss, lambda weighed: function(weighed, *others, **operation.kwargs))

    def _differentiate(self, operation: Watched) -> Any:
        """`autograd.grad`. For weights it is a backward, and otherwise a gradient has its input's samples."""
        losses, inputs = (tensors_among(one) for one in operation.args[:2])
        if any(isinstance(one, nn.Parameter) for one in inputs):
            self._has_own_gradients = True
            if len(losses) == 1 and losses[0].numel() == 1 and not operation.kwargs.get("create_graph"):
                return self._weighed(operation, losses[0])
        gradients, labels = operation.run(), self._state.labels
        for tensor, gradient in zip(inputs, gradients, strict=False):
            if gradient is not None and (label := labels.get(tensor)) is not None and label.axis != PARTIAL:
                labels.set(gradient, Label(label.share, label.axis, self._state.scope))
        return gradients

    def _require_common(self, gradients: list[Tensor]) -> None:
        replicas = self._state.replicas
        own = torch.stack([one.detach().norm().to(replicas.device, torch.float32) for one in gradients])
        norms = replicas.sum_(replicas.in_own_row(own))
        if not torch.allclose(norms, norms[0], equal_nan=True):
            raise ShardwiseError(
                "torch's clipping was given gradients that the program has assigned, which are still each rank's "
                "own. Use engine.clip_grad_norm or clip_grad_value, or call engine.unscale(optimizer) first."
            )

    def _is_statistic(self, operation: Watched, what: str) -> bool:
        """Whether an operation that keeps statistics of its first tensor must share them."""
        label = operation.labels.get(id(operation.args[0]))
        if label is None or label.axis == PARTIAL or not self._state.completes:
            return False
        if self._state.effective(label.share).is_a_microbatch:
            raise ShardwiseError(completion.across_microbatches(f"{what} ({Site.here()})"))
        return self._state.replicas.size > 1

    def _batch_norm(self, operation: Watched) -> Any:
        """That of torch's own modules arrives synchronised, so that their parents need no watching."""
        state, is_stock = self._state, operation.stem == "over_all_ranks"
        if not is_stock and not (operation.kwargs.get("training") and state.synchronises_batchnorm):
            return NotImplemented
        label = operation.labels.get(id(operation.args[0]))
        if label is None or label.axis == 1 or not self._is_statistic(operation, "BatchNorm"):
            return NotImplemented  # with the samples as channels, it is an instance norm
        input = self.whole(operation.args[0])
        if is_stock:
            result = operation.function(input, *operation.args[1:])
        else:
            state.keep_scopes_open()
            options = map(operation.kwargs.get, ("weight", "bias", "momentum", "eps"))
            counts = not state.effective(label.share).is_filler
            others: Any = *operation.args[1:3], *options, state.replicas, counts
            result = batchnorm.over_all_ranks(input, *others)
        state.labels.set(result, label._replace(origin=state.scope, node=None, divisor=None))
        return result

    def _instance_norm(self, operation: Watched) -> Any:
        """Its running statistics are means over the samples."""
        running: Any = [operation.kwargs.get(name) for name in ("running_mean", "running_var")]
        is_updated = running[0] is not None and operation.kwargs.get("use_input_stats")
        if not is_updated or not self._is_statistic(operation, "InstanceNorm's running statistics"):
            return NotImplemented
        state, result = self._state, self.recorder.run(operation)
        own = torch.stack([torch.ones_like(running[0]), *running]).double()
        count, *totals = state.replicas.sum_(own * len(operation.args[0]) * (not state.current.is_filler))
        for buffer, total in zip(running, totals, strict=True):
            buffer.data.copy_(total / count)
        state.keep_scopes_open()
        return result

    def _make_count(self, operation: Watched) -> Any:
        """As in `torch.tensor(len(x))`."""
        state, value = self._state, operation.argument(0, "data")
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not isinstance(value, int | float) or value not in state.numbers.sizes.values():
            return NotImplemented
        count = operation.run()
        state.own_counts[id(count)] = count
        return count

    def _embed(self, operation: Watched) -> Any:
        """`max_norm` rescales the rows that any rank looks up."""
        options = operation.kwargs
        if options.get("max_norm") is not None and self._is_statistic(operation, "Embedding(max_norm=...)"):
            state, (indices, weight) = self._state, operation.args[:2]
            used = torch.zeros(len(weight), device=state.replicas.device)
            used[indices.reshape(-1)] = float(not state.current.is_filler)
            rows = state.replicas.sum_(used).nonzero().view(-1)
            nn.functional.embedding(rows, weight, **{key: options[key] for key in ("max_norm", "norm_type")})
            operation.kwargs = options | {"max_norm": None}
            state.keep_scopes_open()
        return NotImplemented

    def _observe(self, operation: Watched) -> Any:
        """A fused observer is shown the whole batch's extremes, and then quantizes without observing."""
        if self._is_statistic(operation, "A quantization observer"):
            input, observes, *others = operation.args
            with torch.no_grad():
                extremes = torch.stack(self._whole_of(list(self.handle(torch.aminmax, (input,), {}))))
            operation.function(extremes, observes, *others, **operation.kwargs)
            operation.args = (input, torch.zeros_like(observes), *others)
        return NotImplemented
