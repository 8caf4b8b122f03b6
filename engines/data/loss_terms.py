"""Finds the forward calls from which a loss was computed, and weighs its terms where those differ."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from shardwise.engines.data.shares import Share
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.batches import tensors_in

_CALL, _WEIGHED = "shardwise.call", "shardwise.weighed"
#: Autograd's nodes whose result is a weighted sum of their inputs. The second kind is, if one input varies.
_SUMS = ("Add", "Sub", "Rsub", "Neg", "Stack", "Sum", "Mean", "ToCopy", "Clone")
_PRODUCTS = ("Mul", "Div")


@dataclasses.dataclass(eq=False)
class Call:
    """One forward of a prepared model."""

    number: int
    model_id: int
    #: Of the batches that its arguments are known to come from.
    shares: list[Share]
    #: Of its first tensor.
    shape: tuple[int, ...]
    #: The share that it is taken to run, if that needs a weight which nobody has asked for yet.
    unweighted: Share | None = None

    def note_gradient(self, _: object) -> None:
        if self.unweighted is not None:
            self.unweighted.has_gradient = True


class Observer:
    """Tells `begin` of each forward of a module, and marks the output's graph with the call that it returns."""

    def __init__(
        self, module: nn.Module | None = None, begin: Callable[[nn.Module, Any], Call] | None = None
    ) -> None:
        self._begin = begin
        self._call: Call | None = None
        self._handles = (
            []
            if module is None
            else [
                module.register_forward_pre_hook(self.before, with_kwargs=True, prepend=True),
                module.register_forward_hook(self.after),
            ]
        )

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and self._begin is not None:
            self._call = self._begin(module, (args, kwargs))

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._call is not None:
            call, self._call = self._call, None
            for tensor in tensors_in(output) if torch.is_grad_enabled() else ():
                if tensor.grad_fn is not None:
                    _notes(tensor.grad_fn)[_CALL] = call
                    if call.unweighted is not None:
                        tensor.grad_fn.register_prehook(call.note_gradient)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not prepared, so its hooks do nothing."""
        return Observer, ()


def entry_points(model: nn.Module) -> list[nn.Module]:
    """The model, or the models in a container of them."""
    if isinstance(model, torch.jit.ScriptModule):  # takes no hooks
        return []
    if type(model).forward is not nn.Module.forward:
        return [model]
    return [inner for child in model.children() for inner in entry_points(child)]


def calls_behind(root: Node | None) -> list[Call]:
    """The last calls on each path to `root`, in the order in which they ran."""
    calls, seen, waiting = set(), set(), [root]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        if _CALL in _notes(node):
            calls.add(_notes(node)[_CALL])
        else:
            waiting += [source for source, _ in node.next_functions]
    return sorted(calls, key=lambda call: call.number)


def weigh_terms(node: Node | None, shares: Mapping[Call, Share]) -> float:
    """The factor on the gradient that enters `node`. A sum over unlike batches gets one for each term instead."""
    found = {shares[call].weights: float(shares[call].weight) for call in calls_behind(node)}
    if node is None or len(found) < 2:
        return next(iter(found.values()), 1.0)
    sources, kind = [source for source, _ in node.next_functions], node.name().partition("Backward")[0]
    varying = [at for at, source in enumerate(sources) if source is not None]
    if kind not in _SUMS and not (kind in _PRODUCTS and varying == [0]) and (kind, varying) != ("Mul", [1]):
        raise mixed_batches()
    if not _notes(node).get(_WEIGHED):  # by an earlier backward that retained the graph
        node.register_hook(functools.partial(_multiply, [weigh_terms(source, shares) for source in sources]))
        _notes(node)[_WEIGHED] = True
    return 1.0


def mixed_batches() -> ShardwiseError:
    return ShardwiseError(
        "This loss mixes batches that are shared unequally between the ranks, each in its own way, so no "
        "weight gives one process's gradient. Add up one mean for each batch, or give the loaders drop_last=True."
    )


def _multiply(factors: list[float], gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Any, ...]:
    return tuple(
        None if gradient is None else gradient * factor
        for gradient, factor in zip(gradients, factors, strict=True)
    )


def _notes(node: Any) -> dict[str, Any]:
    return node.metadata
