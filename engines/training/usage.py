"""What one rank uses: it tells the clock where a loop's forward and backward begin, and counts bytes."""

import collections
import contextlib
import functools
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.batch.scopes import entry_points
from shardwise.engines.collectives.clock import BETWEEN, PAUSES, RECENT_STEPS, Clock
from shardwise.engines.compat import hooks
from shardwise.engines.compat.profiler import unobserved
from shardwise.engines.modules import quantized
from shardwise.engines.modules.batches import tensors_in
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.sharding.gradient import held_by
from shardwise.engines.sharding.shards import is_composite, local
from shardwise.engines.training.prepared import Prepared
from shardwise.engines.training.update import parameters_of, stored_state

#: What `torch.jit.script` calls first. It would try to compile the hooks.
_BEFORE_SCRIPTING = "__prepare_scriptable__"


class Usage:
    def __init__(self, parallelism: Parallelism, prepared: Prepared) -> None:
        self._parallelism, self._prepared = parallelism, prepared
        #: By optimizer, since gradients are gone by the time that anybody asks.
        self._gradients: dict[Optimizer, collections.Counter[str]] = {}
        self._steps: collections.Counter[Optimizer] = collections.Counter()
        self._beside_models: int | None = None

    @contextlib.contextmanager
    def preparing(self, model: nn.Module) -> Iterator[None]:
        """Around `prepare`."""
        if self._beside_models is None and isinstance(model, nn.Module):
            held = _by_device(one for one in model.parameters() if not nn.parameter.is_lazy(one))
            self._beside_models = _process_bytes("VmRSS") - held["cpu"]
        earlier = {module for one in self._prepared.models for module in one.modules()}
        yield
        clock = self._parallelism.world.clock
        for _, module in () if self._parallelism.splits_forward else entry_points(model, ""):
            if module not in earlier and _BEFORE_SCRIPTING not in vars(module):
                _Hooks(module, clock)
        clock.start()

    def release(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(own := getattr(vars(module).get(_BEFORE_SCRIPTING), "__self__", None), _Hooks):
                own.remove()

    def count_gradients(self, optimizer: Optimizer) -> None:
        """Once they are reduced. It takes microseconds for each, and their size seldom changes."""
        if not self._steps[optimizer] % RECENT_STEPS:
            used = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
            counts = dict(_by_device(piece for parameter in used for piece in held_by(parameter)))
            if (
                self._parallelism.no_sync_is_free
            ):  # each is whole on the device, even if it shows only a shard
                counts.update(_by_device(used))
            self._gradients[optimizer] = collections.Counter(counts)
        self._steps[optimizer] += 1

    def bytes(self) -> dict[str, int]:
        """On the device, but for `offloaded`."""
        prepared, device = self._prepared, self._parallelism.device
        buffers = [buffer for model in prepared.models for buffer in model.buffers()]
        buffers += [quantized.scales(layer) for model in prepared.models for layer in quantized.layers(model)]
        state = compat.tree_leaves(
            [list(stored_state(optimizer).values()) for optimizer in prepared.bindings]
        )
        state += [master.values for master in self._parallelism.masters.narrowed.values()]
        gradients = [self._gradients[one] for one in prepared.bindings if one in self._gradients]
        kinds = {
            "weights": _by_device([*prepared.parameters, *buffers]),
            "gradients": sum(gradients, collections.Counter[str]()),
            "optimizer": _by_device(one for one in state if isinstance(one, Tensor) and one.ndim),
        }
        held = {kind: counts[device.type] for kind, counts in kinds.items()}
        peak = peak_bytes(device) - (0 if device.type == "cuda" else self._beside_models or 0)
        offloaded = sum(counts["cpu"] for counts in kinds.values()) if device.type != "cpu" else 0
        # A process may have used memory again that it had freed before.
        return held | {"peak": max(peak, sum(held.values())), "offloaded": offloaded}


class _Hooks:
    """Those of a prepared model, for loops that call it and `loss.backward()` themselves."""

    def __init__(self, module: nn.Module, clock: Clock) -> None:
        self._module: Any = weakref.ref(module)  # or a dropped copy of it would wait for the collector
        self._clock = clock
        self._handles = [
            module.register_forward_pre_hook(self._before, prepend=True),
            module.register_forward_hook(self._after),
        ]
        hooks.settle_order(module)
        vars(module)[_BEFORE_SCRIPTING] = self._scriptable

    def remove(self) -> None:
        del vars(self._module())[_BEFORE_SCRIPTING]
        for handle in self._handles:
            handle.remove()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": self._module(), "_clock": None}  # a copy is not prepared

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _module=weakref.ref(state["_module"]))

    def _scriptable(self) -> nn.Module:
        self.remove()
        return getattr(self._module(), _BEFORE_SCRIPTING, self._module)()

    def _before(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._clock is not None and not compat.in_backward():
            self._clock.begin_forward()

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._clock is not None and torch.is_grad_enabled():
            with unobserved():
                for node in {one.grad_fn for one in tensors_in(output)}:
                    if node is not None:
                        node.register_prehook(functools.partial(_enter_backward, self._clock))


def _enter_backward(clock: Clock, _: object) -> None:
    if clock.switch("backward"):  # which nothing else has seen. It ends after the reducer's callback.
        compat.after_backward(lambda: compat.after_backward(functools.partial(_leave_backward, clock)))


def _leave_backward(clock: Clock) -> None:
    clock.switch(BETWEEN)


def peak_bytes(device: torch.device) -> int:
    """Of tensors on a GPU, or else of the whole process."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else _process_bytes("VmHWM")


def _process_bytes(field: str) -> int:
    """Outside Linux every field is the peak, or 0 where the system does not say."""
    with contextlib.suppress(OSError):  # Linux counts the parent's peak into ru_maxrss
        if found := re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 2**10
    try:
        import resource
    except ImportError:  # Windows
        return 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 2**10)


def _by_device(tensors: Iterable[Tensor]) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for part in (part for tensor in tensors for part in stored_in(tensor)):
        counts[part.device.type] += part.numel() * part.element_size()
    return counts


def stored_in(tensor: Any) -> list[Tensor]:
    """The plain tensors that hold this rank's part of it."""
    if is_composite(tensor):
        return [part for name in tensor.__tensor_flatten__()[0] for part in stored_in(getattr(tensor, name))]
    return [tensor._values(), tensor._indices()] if tensor.is_sparse else [local(tensor)]


def leave_step_out_of_report(parallelism: Parallelism) -> None:
    """The running one, which does something that others do not."""
    parallelism.world.clock.note(PAUSES)
