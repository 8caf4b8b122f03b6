"""Turns a model's forward into a graph of calls to its own layers, without needing an example batch."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx, nn

from shardwise.engines.errors import ShardwiseError


class _NewConditionError(Exception):
    """Forward asks whether something holds that depends on the batch."""


def _require(condition: Any, expected: bool) -> None:
    if bool(condition) != expected:
        raise ShardwiseError("This batch fails a check that the model's forward makes between its layers.")


class _Tracer(fx.Tracer):
    """Looks only into the `opened` modules. All others run as they are, with any control flow."""

    proxy_buffer_attributes = True

    def __init__(self, opened: Collection[nn.Module], answers: list[bool]) -> None:
        super().__init__()
        self._opened, self._answers = opened, iter(answers)

    def to_bool(self, obj: fx.Proxy) -> bool:
        if (answer := next(self._answers, None)) is None:
            raise _NewConditionError
        self.create_proxy("call_function", _require, (obj, answer), {})
        return answer

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m not in self._opened


class _Entry(nn.Module):
    """Calls the model with the arguments that a batch gives, so that its other defaults stay constants."""

    def __init__(self, model: nn.Module, positional: int, keywords: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self._positional, self._keywords = model, positional, keywords

    def forward(self, args: Any, kwargs: Any) -> Any:
        forward = type(self.model).forward
        return forward(
            self.model,
            *(args[at] for at in range(self._positional)),
            **{k: kwargs[k] for k in self._keywords},
        )


def required_arguments(model: nn.Module) -> int:
    _, *parameters = inspect.signature(type(model).forward).parameters.values()
    return max(
        1,
        sum(
            p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
            for p in parameters
        ),
    )


def trace(
    model: nn.Module, opened: Collection[nn.Module], positional: int, keywords: tuple[str, ...]
) -> list[fx.Node]:
    """The graph's nodes in order."""
    entry = _Entry(model, positional, keywords)
    advice = (
        "Rewrite the model as an nn.Sequential of its layers, which may be of any kind, or use engine 'fsdp'."
    )
    before = torch.get_rng_state()
    try:
        graph = _follow(entry, opened)
    except Exception as error:  # the model's own code, meeting a symbol where it expects a value
        raise ShardwiseError(
            f"The forward of {type(model).__name__} cannot be followed without data, so it cannot be split "
            f"({type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}). {advice}"
        ) from error
    if not torch.equal(before, torch.get_rng_state()):
        torch.set_rng_state(before)
        raise ShardwiseError(
            f"The forward of {type(model).__name__} draws random numbers of a fixed shape between its layers, "
            f"which splitting would freeze. Draw them inside a layer. {advice}"
        )
    nodes = list(graph.nodes)
    for node in nodes:
        if node.op in ("call_module", "get_attr"):
            *path, name = str(node.target).split(".")
            node.meta["owner"] = entry.get_submodule(".".join(path)), name
    return nodes


def _follow(entry: _Entry, opened: Collection[nn.Module]) -> fx.Graph:
    """A condition is followed only if it is a check: one of its answers makes forward raise."""
    answers: list[bool] = []
    while True:
        try:
            return _Tracer(opened, answers).trace(entry)
        except _NewConditionError:
            survivors = [answer for answer in (True, False) if _survives(entry, opened, [*answers, answer])]
        if len(survivors) == 2:
            raise fx.proxy.TraceError("it branches on the batch")
        answers.append(survivors != [False])


def _survives(entry: _Entry, opened: Collection[nn.Module], answers: list[bool]) -> bool:
    try:
        _Tracer(opened, answers).trace(entry)
    except Exception as error:
        return isinstance(error, _NewConditionError)
    return True


def target_of(node: fx.Node) -> Any:
    """The module that a node calls or the tensor that it reads, as the model holds it now."""
    return getattr(*node.meta["owner"])


def name_of(node: fx.Node) -> str:
    return str(node.target).removeprefix("model.")


def tensors_used(node: fx.Node) -> list[Tensor]:
    """The parameters and buffers that must be on the rank which runs `node`."""
    used = []
    for source in (node, *(one for one in node.all_input_nodes if one.op == "get_attr")):
        if source.op == "call_module" or source is not node:
            target = target_of(source)
            used += [*target.parameters(), *target.buffers()] if isinstance(target, nn.Module) else [target]
    return [tensor for tensor in used if isinstance(tensor, Tensor)]
