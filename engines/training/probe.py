"""Which optimizers an engine takes, and what each needs to see: elements, whole tensors or all tensors.

That is found by stepping a tiny copy. It needs no ranks, so that a plan refuses what `prepare` refuses. A difference
between two trials proves a dependence, but equal results prove nothing about large tensors or late steps.

So an optimizer is shown any run of a tensor only if its trial uses only pointwise operations, and its code names no
others, which it might use later. Neither is a proof, so every real step is watched too.
"""

import contextlib
import dis
import functools
import inspect
import io
import pickle
import random
import types
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.compat.subclasses import DispatchMode
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.options import Options
from shardwise.engines.ranks import randomness
from shardwise.engines.sharding.observer import Observer
from shardwise.engines.sharding.on_demand import marks_of
from shardwise.engines.sharding.proxy import Operation, Proxy, is_pointwise
from shardwise.engines.training.low_bit import is_low_bit
from shardwise.engines.training.update import (
    ShardView,
    found_elementwise,
    is_torchs_own,
    needs_closure,
    parameters_of,
    rekey,
)

#: Beside the operators that torch tags as pointwise. None of them tells a shape.
_ALIKE = frozenset(
    """grad data detach copy zero fill zeros_like ones_like full_like empty_like to type type_as float double half
    bfloat16 contiguous dtype device layout requires_grad is_leaf is_sparse is_cuda is_cpu is_complex is_floating_point
    retains_grad grad_fn hash rsub rdiv rpow truediv rtruediv invert""".split()  # noqa: SIM905
)
#: In code, these make or read single numbers.
_OF_NUMBERS = frozenset(["item", "tensor", "as_tensor", "zeros", "ones", "values"])
#: The most elements along each dimension of a tensor in the copy.
_SIDE = 4
#: Of the gradients in each step, so that some step sets off a clip and some does not.
_SCALES = (1.0, 100.0, 1.0, 0.01, 1.0)

Others = Literal["shown", "changed", "hidden"]


def refuse_optimizer(
    optimizer: Optimizer, engine: str, options: Options, ranks: int, *, whole_gradients: bool
) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise ShardwiseError(
            f"prepare takes a model and its optimizers, not a {name}. "
            "Use prepare_loader for a loader, and prepare_scheduler for a scheduler."
        )
    if name == "ZeroRedundancyOptimizer":
        raise ShardwiseError(f"{name} shards by itself. Pass the plain optimizer, and use engine 'oss'.")
    if not compat.takes_hooks(optimizer) and (options.master_weights or not whole_gradients):
        raise ShardwiseError(
            f"{name} does not call Optimizer.__init__, so '{engine}' cannot follow its state. "
            "Prepare the optimizer inside it, and wrap that afterwards."
        )
    if needs_closure(optimizer) and not whole_gradients:
        raise ShardwiseError(
            f"{name} needs whole gradients, which '{engine}' does not keep. Use engine 'ddp'."
        )
    if needs_closure(optimizer) and options.precision == "fp16":
        raise ShardwiseError(f"{name} cannot skip a step in which fp16 overflowed. Use precision='bf16'.")
    # One rank alone is shown all tensors at once, unless it must gather them a few at a time.
    if not whole_gradients and (ranks > 1 or engine == "fsdp") and needs_all_tensors(optimizer):
        raise ShardwiseError(
            f"{name} updates each tensor by what it finds in the others, and under '{engine}' it would see only "
            "some. Use engine 'ddp'. If it clips by the global norm, switch that off and use engine.clip_grad_norm."
        )
    if not (whole_gradients or hasattr(optimizer, "elementwise")) and treats_elements_alike(optimizer):
        found_elementwise.add(optimizer)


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
    if is_torchs_own(optimizer) or is_low_bit(optimizer) or not _names_only_pointwise(optimizer):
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
        stack.enter_context(_Confinement(optimizer))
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
        if _needs_whole_tensors(operation) or any(t.ndim and id(t) not in known for t in operation.tensors):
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


class _Confinement(DispatchMode):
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


@functools.cache
def _treats_alike(name: str) -> bool:
    name = name.removeprefix("_foreach_").rstrip("=")
    is_augmented = name.startswith("__") and name[2] in "ir" and is_pointwise(name[3:-2])
    return is_augmented or name.strip("_") in _ALIKE or is_pointwise(name.strip("_"))


def _needs_whole_tensors(operation: Operation) -> bool:
    """Whether a run of a tensor would not stand it."""
    return not _treats_alike(operation.name) and any(one.ndim for one in operation.tensors)


def watching_step(optimizer: Optimizer) -> Observer:
    def refuse(operation: Operation) -> None:
        # There is no view while the program's closure runs.
        if not _needs_whole_tensors(operation) or ShardView.of(optimizer) is None:
            return
        raise ShardwiseError(
            f"{type(optimizer).__name__} updated each element by itself at prepare, so it was given parts of tensors, "
            f"and now it calls `{operation.name}`. Set `elementwise = False` on its class."
        )

    return Observer(refuse)


def _names_only_pointwise(optimizer: Optimizer) -> bool:
    """Of its own methods, of the optimizers in it, and of the functions that those name. torch's are left out."""
    seen: set[types.CodeType] = set()
    return all(
        _is_pointwise_code(function.__code__, function.__globals__, seen)
        for function in _functions(optimizer)
    )


def _functions(optimizer: Optimizer) -> Iterator[Any]:
    members = [
        getattr(member, "__func__", member)
        for kind in type(optimizer).__mro__
        for name, member in vars(kind).items()
        if not name.startswith("__")
    ]
    yield from filter(_is_foreign, map(_unwrapped, [*members, *vars(optimizer).values()]))
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and inner is not optimizer:
            yield from _functions(inner)


def _unwrapped(value: Any) -> Any:
    return inspect.unwrap(value) if inspect.isfunction(value) else value


def _is_foreign(value: object) -> bool:
    return inspect.isfunction(value) and not (value.__module__ or "").startswith(
        ("torch.", "shardwise.engines.")
    )


def _is_pointwise_code(code: types.CodeType, scope: dict[str, Any], seen: set[types.CodeType]) -> bool:
    if code in seen:
        return True
    seen.add(code)
    for step in dis.get_instructions(code):
        name = step.argval
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            is_operation = (
                hasattr(Tensor, name) or name == "linalg" or inspect.isbuiltin(vars(torch).get(name))
            )
            if is_operation and name not in _OF_NUMBERS and not _treats_alike(name):
                return False
        elif step.opname == "LOAD_GLOBAL" and _is_foreign(function := _unwrapped(scope.get(name))):
            if not _is_pointwise_code(function.__code__, function.__globals__, seen):
                return False
        elif step.argrepr in ("@", "@=") or (
            inspect.iscode(name) and not _is_pointwise_code(name, scope, seen)
        ):
            return False
    return True
