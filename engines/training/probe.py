"""Finds out what an optimizer needs to see, by stepping a tiny copy of it: elements, whole tensors or all tensors.

A difference between two trials proves a dependence. Equal results prove nothing about large tensors or late steps, so
an optimizer gets whole tensors unless `elementwise.py` also finds only pointwise operations in it.
"""

import contextlib
import inspect
import io
import pickle
import random
import types
import warnings
from typing import Any, Literal

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.compat.subclasses import DispatchMode
from shardwise.engines.ranks import randomness
from shardwise.engines.sharding.observer import Observer
from shardwise.engines.sharding.on_demand import marks_of
from shardwise.engines.sharding.proxy import Operation, Proxy
from shardwise.engines.training.elementwise import names_only_pointwise, needs_whole_tensors
from shardwise.engines.training.low_bit import is_low_bit
from shardwise.engines.training.update import is_torchs_own, parameters_of, rekey

#: The most elements along each dimension of a tensor in the copy.
_SIDE = 4
#: Of the gradients in each step, so that some step sets off a clip and some does not.
_SCALES = (1.0, 100.0, 1.0, 0.01, 1.0)

Others = Literal["shown", "changed", "hidden"]


def needs_all_tensors(optimizer: Optimizer) -> bool:
    """False if it cannot be tried. Leaves the optimizer and all random state as they were."""
    if is_torchs_own(optimizer) or is_low_bit(optimizer):
        return False
    try:
        together = _last_update(optimizer, "shown", seed=0)
        # Noise is drawn for one tensor after the other, so it stays the same only if all are there.
        is_noisy = not torch.equal(together, _last_update(optimizer, "shown", seed=1))
        apart = _last_update(optimizer, "changed" if is_noisy else "hidden", seed=0)
        if torch.allclose(apart, together, rtol=1e-7, atol=1e-13, equal_nan=True):
            return False
        return not is_noisy or torch.equal(together, _last_update(optimizer, "shown", seed=0))
    except Exception:  # the optimizer's own code, which may need anything
        return False


def treats_elements_alike(optimizer: Optimizer) -> bool:
    """False if it cannot be tried. Leaves the optimizer and all random state as they were."""
    if is_torchs_own(optimizer) or is_low_bit(optimizer) or not names_only_pointwise(optimizer):
        return False
    try:
        plain = _last_update(optimizer, "shown", seed=0, is_watched=True).flatten()
        # For a kernel that cannot be watched.
        nudged = _last_update(optimizer, "shown", seed=0, nudge=1.0).flatten()
        return torch.equal(plain[1:], nudged[1:])
    except Exception:
        return False


def _last_update(
    optimizer: Optimizer, others: Others, *, seed: int, nudge: float = 0.0, is_watched: bool = False
) -> Tensor:
    """How a few steps change the last trainable tensor of a copy. `nudge` moves its first element's gradient."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(randomness.replaying(randomness.capture()))
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        numpy.random.seed(seed)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        twin = _Copier(generator := torch.Generator().manual_seed(0)).copy(optimizer)
        # The ends of each group stand for all of it.
        groups = [[one for one in group["params"] if one.requires_grad] for group in twin.param_groups]
        kept = list(dict.fromkeys(one for group in groups for one in (*group[:2], *group[-2:])))
        last, start = kept[-1], kept[-1].detach().clone()
        shown = {last} if others == "hidden" else set(kept)
        for group in twin.param_groups:
            group["params"][:] = [one for one in group["params"] if one in shown]
            if group.get("lr") == 0:  # before a warm-up
                group["lr"] = 0.1
        stack.enter_context(compat.without_step_hooks(twin))
        stack.enter_context(_Watch(optimizer))
        for scale in _SCALES:
            targets = {one: 3 + torch.rand(one.shape, generator=generator, dtype=one.dtype) for one in kept}
            factors = {one: scale if one is last or others != "changed" else 7 / scale for one in shown}
            targets[last].view(-1)[0] += nudge
            with _only_pointwise(twin, targets) if is_watched else contextlib.nullcontext():
                _step(twin, targets, factors)
    return last.detach() - start


def _only_pointwise(twin: Any, targets: dict[Tensor, Tensor]) -> Observer:
    """Raises at any other operation, and at a tensor that comes from no parameter or state, such as a mask."""
    inner = [one for one in (twin, *vars(twin).values()) if isinstance(one, Optimizer)]
    roots = [*targets.items(), *(entry for one in inner for entry in one.state.values())]
    known = {id(one): one for one in compat.tree_leaves(roots)}

    def check(operation: Operation) -> None:
        if needs_whole_tensors(operation) or any(t.ndim and id(t) not in known for t in operation.tensors):
            raise RuntimeError(operation.name)

    def follow(_: Operation, result: Any) -> None:
        known.update({id(one): one for one in compat.tree_leaves(result)})

    return Observer(check, follow)


def _step(twin: Any, targets: dict[Tensor, Tensor], factors: dict[Tensor, float]) -> None:
    def closure() -> Tensor:
        for parameter, factor in factors.items():
            parameter.grad = factor * (parameter.detach() - targets[parameter])
        return torch.tensor(1.0)

    closure()
    takes_closure = "closure" in inspect.signature(type(twin).step).parameters
    twin.step(**{"closure": closure} if takes_closure else {})


class _Watch(DispatchMode):
    """Stops a copy that reaches the real parameters, or other ranks: it then completes its sums by itself."""

    def __init__(self, original: Optimizer) -> None:
        super().__init__()
        self._real = set(map(id, parameters_of(original)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = Operation(func, args, kwargs)
        if operation.is_collective or not self._real.isdisjoint(map(id, operation.tensors)):
            raise RuntimeError(f"{func} reaches beyond the copy")
        return operation.run()


class _Copier(pickle.Pickler):
    """A deep copy, in which every tensor is tiny and in fp64. `copy.deepcopy` has no hook for that."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__(file := io.BytesIO())
        self._file, self._generator = file, generator
        self._kept: dict[int, tuple[Any, Any]] = {}

    def copy(self, optimizer: Optimizer) -> Any:
        self.dump(optimizer)
        loader: Any = pickle.Unpickler(io.BytesIO(self._file.getvalue()))
        loader.persistent_load = lambda key: self._kept[key][1]
        twin = loader.load()
        rekey(twin, {one: self._kept[id(one)][1] for one in parameters_of(optimizer)})  # tables by `id`
        return twin

    def persistent_id(self, obj: Any) -> int | None:
        if not (isinstance(obj, Tensor | type | types.FunctionType) or _cannot_be_copied(obj)):
            return None
        if id(obj) not in self._kept:
            self._kept[id(obj)] = obj, self._tiny(obj) if isinstance(obj, Tensor) else obj
        return id(obj)

    def reducer_override(self, obj: Any) -> Any:
        """An optimizer would leave out its own attributes. Hooks and patched methods belong to the original."""
        if not isinstance(obj, Optimizer):
            return NotImplemented
        attributes = {
            name: type(value)() if name.endswith("_hooks") else value
            for name, value in vars(obj).items()
            if not inspect.isfunction(getattr(type(obj), name, None))
        }
        return _blank, (type(obj),), attributes, None, None, _fill

    def _tiny(self, tensor: Tensor) -> Tensor:
        shape = [min(size, _SIDE) for size in tensor.shape]
        if not (isinstance(tensor, nn.Parameter | Proxy) or tensor.is_meta):
            corner = tensor.detach()[tuple(map(slice, shape))]
            return corner.to("cpu", torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)
        tiny = nn.Parameter(
            torch.rand(shape, generator=self._generator, dtype=torch.float64), tensor.requires_grad
        )
        vars(tiny).update({name: mark for name, mark in marks_of(tensor).items() if name != "successor"})
        return tiny


def _cannot_be_copied(value: Any) -> bool:
    """Such as a lock, a file or a process group, which the copy then shares."""
    if isinstance(value, Optimizer | int | float | str | bytes | None):
        return False
    try:
        value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except Exception:
        return True
    return False


def _blank(kind: type) -> object:
    return object.__new__(kind)


def _fill(optimizer: Optimizer, attributes: dict[str, Any]) -> None:
    vars(optimizer).update(attributes)
