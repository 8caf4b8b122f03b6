"""Lets an unchanged optimizer step on this rank's shards."""

import contextlib
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.shards import Shard, is_dtensor
from shardwise.engines.training.low_bit import own_settings

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop, optim.ASGD),
)
#: Those that a trial has shown to be.
found_elementwise: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def stored_state(optimizer: Optimizer) -> dict[Any, Any]:
    """What this rank stores. Between steps, `optimizer.state` may stand for the whole."""
    return getattr(optimizer.state, "stored", optimizer.state)


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether an element's update depends on no other element, so that a tensor may be cut anywhere.

    A class of the user's may say so, or deny it, with its attribute `elementwise`.
    """
    is_declared = getattr(optimizer, "elementwise", False) is True
    return is_declared or optimizer in found_elementwise or _steps_like(optimizer, *_ELEMENTWISE)


def require_elementwise(optimizer: Optimizer, splitter: str) -> None:
    if not is_elementwise(optimizer):
        raise ShardwiseError(
            f"{type(optimizer).__name__} may need whole tensors, which {splitter} does not keep. Use engine "
            "'sharded_ddp', or, if it updates each element by itself, set `elementwise = True` on its class."
        )


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether it evaluates the loss by itself, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return isinstance(optimizer, optim.LBFGS) or (closure is not None and closure.default is closure.empty)


def is_torchs_own(optimizer: Optimizer) -> bool:
    """Whether its step is known: it calls the closure once, first, and skips what has no gradient."""
    module = getattr(inspect.unwrap(type(optimizer).step), "__module__", "")
    return module.startswith("torch.optim.") and not needs_closure(optimizer)


class ShardView:
    """Shows the optimizer this rank's shards in place of the parameters, for one step.

    At all other times `param_groups` and the keys of `state` are the model's own parameters, which is what
    schedulers, hooks, closures, `zero_grad` and the hosts expect.
    """

    #: Whether the optimizer steps several times, on some of this rank's tensors each time.
    is_partial = False

    def __init__(
        self,
        optimizer: Optimizer,
        shard_of: Callable[[Tensor], Shard | None],
        gradient_of: Callable[[Tensor], Tensor | None],
        shards: Mapping[int, Shard | None] | None = None,
    ) -> None:
        """`shards` saves asking `shard_of` for those that lie in their parameters, by the parameter's id."""
        self._shards_by_id = shards or {}
        self._optimizer, self._shard_of, self._gradient_of = optimizer, shard_of, gradient_of
        self._undo = contextlib.ExitStack()

    @staticmethod
    def of(optimizer: Optimizer) -> "ShardView | None":
        """The view that the optimizer has now."""
        return _views.get(id(optimizer))

    def __enter__(self) -> None:
        optimizer, known = self._optimizer, is_torchs_own(self._optimizer)
        may_be_offloaded = torch.cuda.is_initialized()  # asking a sharded parameter for its device is slow
        with contextlib.ExitStack() as undo:
            if not known:
                undo.enter_context(own_settings(optimizer))
            shards, self._shards_by_id = self._shards_by_id, {}
            others: dict[Tensor, Tensor] = {}
            earlier: list[tuple[Tensor, Tensor | None]] = []
            undo.callback(_set_gradients, earlier)
            for group in optimizer.param_groups:
                # In place, because the optimizer may hold on to the list while it calls the closure.
                shown, parameters = group["params"], list(group["params"])
                undo.callback(shown.__setitem__, slice(None), parameters)
                shown.clear()
                for parameter in parameters:
                    is_inside = (key := id(parameter)) in shards
                    shard = shards[key] if is_inside else self._shard_of(parameter)
                    if shard is None or ((gradient := self._gradient_of(parameter)) is None and known):
                        continue
                    if may_be_offloaded and shard.values.is_cpu and not parameter.is_cpu:
                        _move_to_host(optimizer.state.get(parameter, {}))
                        _show_on_host([vars(optimizer), group], undo)
                    held = parameter.grad if (is_whole := shard.whole) else None
                    is_itself = is_whole and is_inside
                    shown.append(
                        one := parameter if is_itself else _stand_in(parameter, shard, undo, known=known)
                    )
                    earlier.append((one, held if one is parameter else None))
                    one.grad = gradient
                    if one is not parameter:
                        others[parameter] = one
            if others:
                tables = [optimizer.state] if known else _tables(optimizer)
                _rekey(tables, others)
                undo.callback(_rekey, tables, {one: parameter for parameter, one in others.items()})
            if not known:
                undo.enter_context(self._zeroing_the_parameters())
            undo.enter_context(_fused(optimizer))
            _views[id(optimizer)] = self
            undo.callback(_views.pop, id(optimizer))
            self._undo = undo.pop_all()

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self.__exit__()
        yield
        self.__enter__()

    def _zero(self, zero_grad: Callable[[], None]) -> None:
        with self.suspended():
            zero_grad()

    @contextlib.contextmanager
    def _zeroing_the_parameters(self) -> Iterator[None]:
        """An optimizer that zeroes the gradients in its step means all of them, not this rank's."""
        attributes = vars(self._optimizer)
        replaced, own = attributes.get("zero_grad"), self._optimizer.zero_grad

        attributes["zero_grad"] = lambda *args, **kwargs: self._zero(lambda: own(*args, **kwargs))
        try:
            yield
        finally:
            del attributes["zero_grad"]
            attributes.update({"zero_grad": replaced} if replaced else {})


_views: dict[int, ShardView] = {}


def _stand_in(parameter: Tensor, shard: Shard, undo: contextlib.ExitStack, *, known: bool) -> Tensor:
    """The parameter itself where that is possible, since an optimizer may know it by identity."""
    values = shard.values
    if shard.whole and (type(parameter) is nn.Parameter or not is_dtensor(parameter)):
        if (values.dtype, values.device) == (parameter.dtype, parameter.device):
            return parameter
        if not known:
            undo.callback(setattr, parameter, "data", parameter.data)
            undo.callback(setattr, parameter, "grad", None)
            parameter.grad, parameter.data = None, values
            undo.callback(_keep_in, values, parameter)
            return parameter
    if not known:
        vars(values).update({key: value for key, value in vars(parameter).items() if key[0] != "_"})
        undo.callback(vars(values).clear)
        undo.callback(_keep_in, values.data, values)
        undo.callback(values.requires_grad_, False)
        values.requires_grad_(parameter.requires_grad)
    return values


def _move_to_host(state: dict[str, Any]) -> None:
    """Hosts and optimizers move loaded state to the parameter's device, which is not that of an offloaded shard."""
    state.update(
        {name: one.cpu() for name, one in state.items() if isinstance(one, Tensor) and not one.is_cpu}
    )


def _show_on_host(tables: list[dict[str, Any]], undo: contextlib.ExitStack) -> None:
    """torch's fused steps copy these to their tensors' device without waiting, and a CPU would read them too soon."""
    for table, name in itertools.product(tables, ("lr", "grad_scale", "found_inf")):
        if isinstance(value := table.get(name), Tensor) and not value.is_cpu:
            undo.callback(table.__setitem__, name, value)
            table[name] = value.cpu()


def _keep_in(memory: Tensor, stand_in: Tensor) -> None:
    """An optimizer that assigns `parameter.data` has moved only the stand-in."""
    if stand_in.data_ptr() != memory.data_ptr():
        stand_in.data = memory.copy_(stand_in.data)


def _set_gradients(pairs: list[tuple[Tensor, Tensor | None]]) -> None:
    for tensor, gradient in pairs:
        tensor.grad = gradient


def _tables(optimizer: Optimizer) -> list[Any]:
    """The dicts and sets in which an optimizer, or one that it wraps, may keep something by parameter."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    values = [value for one in (optimizer, *inner) for value in (stored_state(one), *vars(one).values())]
    return list({id(value): value for value in values if isinstance(value, dict | set)}.values())


def rekey(optimizer: Optimizer, new_keys: dict[Tensor, Tensor]) -> None:
    """File all that the optimizer keeps under some parameters under others."""
    _rekey(_tables(optimizer), new_keys)


def _rekey(tables: list[Any], new_keys: dict[Tensor, Tensor]) -> None:
    by_id = {id(old): new for old, new in new_keys.items()}
    for table in tables:
        for key in list(table):
            if (new := by_id.get(key if type(key) is int else id(key))) is None:
                continue
            new_key = id(new) if type(key) is int else new
            if isinstance(table, set):
                table.remove(key)
                table.add(new_key)
            else:
                table[new_key] = table.pop(key)


def mark_touched_rows(gradient: Tensor) -> Tensor | None:
    """A hook that puts a negligible number for each zero of a sparse gradient, by which its row is found again."""
    if not gradient.is_sparse:
        return None
    gradient = gradient.coalesce()
    gradient.values().masked_fill_(gradient.values() == 0, 1e-30)
    return gradient


@contextlib.contextmanager
def sparse_gradients_for(optimizer: Optimizer) -> Iterator[None]:
    """Gradients are reduced dense, and SparseAdam takes only the rows that a batch touched."""
    parameters = parameters_of(optimizer) if isinstance(optimizer, optim.SparseAdam) else []
    dense = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    for parameter, gradient in dense.items():
        parameter.grad = gradient.to_sparse(1)
    try:
        yield
    finally:
        for parameter, gradient in dense.items():
            parameter.grad = gradient


@contextlib.contextmanager
def _fused(optimizer: Optimizer) -> Iterator[None]:
    """Use Adam's fused kernel where the user chose none, without changing the groups that get saved."""
    groups = list(filter(_can_fuse, optimizer.param_groups)) if _steps_like(optimizer, optim.Adam) else []
    for group in groups:
        group["fused"] = True
        for parameter in group["params"]:
            if parameter.is_cuda and "step" in (entry := optimizer.state.get(parameter, {})):
                entry["step"] = entry["step"].to(
                    parameter.device, torch.float32
                )  # loading leaves it on the CPU
    try:
        yield
    finally:
        for group in groups:
            group["fused"] = None


def _can_fuse(group: dict[str, Any]) -> bool:
    return (
        group["fused"] is None
        and group["foreach"] is None
        and not (group["capturable"] or group["differentiable"])
        and not any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
        and all(parameter.dtype in (torch.float32, torch.float64) for parameter in group["params"])
    )


def _steps_like(optimizer: Optimizer, *classes: type[Optimizer]) -> bool:
    """A subclass counts unless it overrides `step`. torch wraps each class's method for its profiler."""
    step = inspect.unwrap(type(optimizer).step)
    return any(isinstance(optimizer, known) and step is inspect.unwrap(known.step) for known in classes)
