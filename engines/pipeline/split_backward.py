"""Backward in two halves, for the zero-bubble schedule: what the stage before waits for, and the rest."""

import collections
import graphlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from shardwise.engines.modules.gradient_hooks import nodes_of


def backward_for_inputs(
    outputs: list[Tensor], gradients: list[Tensor], inputs: list[Tensor]
) -> Callable[[], None]:
    """Give `inputs` their gradients, and return the function that gives every other leaf its own.

    A fork is a node between the inputs and the outputs with a branch that leads to weights only, such as a
    matrix product. The first half keeps the gradient that reaches each fork, and the second sends it down
    that branch.
    """
    roots = [get_gradient_edge(output).node for output in outputs]
    graph = {
        node: [child for child, _ in node.next_functions if child is not None]
        for output in outputs
        for node in nodes_of(output)
    }
    on_path = {get_gradient_edge(leaf).node for leaf in inputs}
    weights: dict[Node, set[Tensor]] = {}
    for node in graphlib.TopologicalSorter(graph).static_order():
        children = graph[node]
        if node in on_path or any(child in on_path for child in children):
            on_path.add(node)
        own = [node.variable] if hasattr(node, "variable") and node not in on_path else []
        weights[node] = set(own).union(*(weights[child] for child in children if child not in on_path))
    forks = [node for node in graph if node in on_path and weights[node]]
    uses = collections.Counter(weight for fork in forks for weight in weights[fork])
    # A weight under two forks would also be reached through the path between them, and counted twice.
    if any(root not in on_path for root in roots) or max(uses.values(), default=0) > 1:
        torch.autograd.backward(outputs, gradients)
        return lambda: None

    arrived: dict[Node, Any] = {}
    hooks = [fork.register_prehook(lambda found, fork=fork: arrived.update({fork: found})) for fork in forks]
    torch.autograd.backward(outputs, gradients, inputs=inputs, retain_graph=True)
    for hook in hooks:
        hook.remove()

    def backward_for_weights() -> None:
        while arrived:
            fork, found = arrived.popitem()
            edges: Any = [
                GradientEdge(fork, slot) for slot, gradient in enumerate(found) if gradient is not None
            ]
            if edges:
                present = [gradient for gradient in found if gradient is not None]
                torch.autograd.backward(edges, present, inputs=list(weights[fork]), retain_graph=True)
        outputs.clear()  # which kept the graph alive until now

    return backward_for_weights
