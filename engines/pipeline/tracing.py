"""Turns a model's forward into a graph of calls to its own layers, without needing an example batch."""

import contextlib
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx, nn

from shardwise.engines import compat
from shardwise.engines.compat import hooks
from shardwise.engines.errors import ShardwiseError

#: What a trace takes for fixed.
CONSTANTS = (bool, int, float, str, type(None))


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

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """An opened module's hooks become nodes, so that they run for every batch and on real values."""
        if m not in self._opened:
            return super().call_module(m, forward, args, kwargs)
        if hooks.has_pre_hooks(m):
            args, kwargs = self._through(m, lambda both: hooks.run_pre_hooks(m, *both), (args, kwargs))
        output = super().call_module(m, m.forward, args, kwargs)
        if not hooks.has_forward_hooks(m):
            return output
        return self._through(
            m,
            lambda out, given, keywords: hooks.run_forward_hooks(m, given, keywords, out),
            output,
            args,
            kwargs,
        )

    def _through(self, module: nn.Module, run: Callable[..., Any], value: Any, *others: Any) -> Any:
        """`value` as `run` will return it, with its structure and constants, on which forward may branch."""
        leaves, structure = compat.tree_flatten(value)
        constants = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, CONSTANTS)}

        def run_hooks(leaves: list[Any], *others: Any) -> list[Any]:
            result = run(compat.tree_unflatten(list(leaves), structure), *others)
            with contextlib.suppress(ValueError):
                results = structure.flatten_up_to(result)
                if all(
                    results[at] is constant or results[at] == constant for at, constant in constants.items()
                ):
                    return results
            raise ShardwiseError(
                f"A hook of the {type(module).__name__} that the pipeline cuts through changes more than tensors, "
                "which the stages were laid out without. Put the hook on a layer inside it."
            )

        results: Any = self.create_proxy("call_function", run_hooks, (leaves, *others), {})
        return compat.tree_unflatten(
            [constants[at] if at in constants else results[at] for at in range(len(leaves))], structure
        )


class _ModelCall(nn.Module):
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
    for name, module in model.named_modules():
        if module in opened and hooks.has_backward_hooks(module):
            raise ShardwiseError(
                f"{repr(name) if name else 'The model'} has a backward hook, and no stage runs all of that module. "
                "Put the hook on a layer inside it."
            )
    entry = _ModelCall(model, positional, keywords)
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
            if not path and getattr(target_of(node), "grad_fn", None) is not None:
                raise ShardwiseError(
                    f"The forward of {type(model).__name__} computes with `parameters()` between its layers, which "
                    f"splitting would freeze. Name each parameter, or do that inside a layer. {advice}"
                )
    return nodes


def _follow(entry: _ModelCall, opened: Collection[nn.Module]) -> fx.Graph:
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


def _survives(entry: _ModelCall, opened: Collection[nn.Module], answers: list[bool]) -> bool:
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
