"""Finds where backward will enter a unit."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.compat import fsdp as internals

_DEEPEST = 6


def tensors_in(value: Any, depth: int = _DEEPEST) -> Iterator[Tensor]:
    """Also those in objects that pytree does not know, such as dataclasses and distributions."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module | type):
        if isinstance(value, Mapping):
            inner: Any = value.values()
        elif isinstance(value, list | tuple):
            inner = value
        else:
            inner = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
            inner += getattr(value, "__dict__", {}).values()
        for one in inner:
            yield from tensors_in(one, depth - 1)


def entry_nodes(tensors: list[Tensor], first: int) -> dict[int, Any]:
    """By number, the autograd nodes of these outputs that were made from node `first` on.

    A view's base counts too, because an in-place change of the view takes the view's own node out of the graph.
    """
    nodes = {}
    for tensor in tensors:
        for one in (tensor, compat.view_base(tensor)):
            node = None if one is None else one.grad_fn
            if node is not None and (number := internals.node_number(node)) >= first:
                nodes[number] = node
    return nodes


def with_inner_nodes(nodes: dict[int, Any], first: int, last: int) -> dict[int, Any]:
    """Also all from node `first` to `last` that these lead to."""
    found, unvisited = dict(nodes), list(nodes.values())
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if (
                node is not None
                and first <= (number := internals.node_number(node)) <= last
                and number not in found
            ):
                found[number] = node
                unvisited.append(node)
    return found
