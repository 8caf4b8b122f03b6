"""Lets an unchanged optimizer step on this rank's shards."""

import collections
import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.shards import Shard

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop, optim.ASGD),
)


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether an element's update depends on no other element, so that a tensor may be cut anywhere.

    A class of the user's says so with `elementwise = True`.
    """
    return getattr(optimizer, "elementwise", False) is True or _steps_like(optimizer, *_ELEMENTWISE)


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


@contextlib.contextmanager
def stepping_on_shards(
    optimizer: Optimizer,
    shard_of: Callable[[Tensor], Shard | None],
    gradient_of: Callable[[Tensor], Tensor | None],
) -> Iterator[None]:
    """Show the optimizer this rank's shards in place of the parameters, for one step.

    At all other times `param_groups` and the keys of `state` are the model's own parameters, which is what
    schedulers, `zero_grad` and the hosts expect.
    """
    state, originals = optimizer.state, [group["params"] for group in optimizer.param_groups]
    optimizer.state = collections.defaultdict(dict)
    swaps: list[tuple[Tensor, Tensor, Tensor | None]] = []
    try:
        for group, parameters in zip(optimizer.param_groups, originals, strict=True):
            group["params"] = []
            for parameter in parameters:
                if (gradient := gradient_of(parameter)) is None or (shard := shard_of(parameter)) is None:
                    continue
                # An optimizer that needs whole tensors may also know its parameters by identity.
                stand_in = parameter if shard.whole else shard.values
                swaps.append((parameter, stand_in, stand_in.grad))
                stand_in.grad = gradient
                group["params"].append(stand_in)
                if (entry := state.get(parameter)) is not None:
                    optimizer.state[stand_in] = entry
        optimizer.state.update({key: value for key, value in state.items() if not isinstance(key, Tensor)})
        with _fused(optimizer):
            yield
    finally:
        stepped, optimizer.state = optimizer.state, state
        for parameter, stand_in, gradient in swaps:
            stand_in.grad = gradient
            if entry := stepped.pop(stand_in, None):
                state[parameter] = entry
        state.update({key: value for key, value in stepped.items() if not isinstance(key, Tensor)})
        for group, parameters in zip(optimizer.param_groups, originals, strict=True):
            group["params"] = parameters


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
