"""Hooks that run once autograd has added to a parameter's gradient: ours at once, and the user's when it is whole.

In one process such a hook sees the gradient of the whole batch. Here that exists only once it is reduced and unscaled.
"""

import collections
import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

from shardwise.engines import compat

Hook = Callable[[Tensor], object]


class OwnHook:
    """One of the engine's, which is never held. It calls a bound `method` with `arguments` and the parameter.

    That lasts as long as the method's object lives: Python does not collect a cycle through a hook.
    """

    # Between two kernels the interpreter has left the cache, so any Python takes microseconds. This slot runs none.
    __slots__ = ("__call__", "_method")

    def __init__(self, method: Any, *arguments: object) -> None:
        self._method = weakly(method, *arguments)
        self.resume()

    def register(self, parameter: Tensor) -> RemovableHandle:
        with compat.without_subclass_overrides(), compat.trainable(parameter):
            return Tensor.register_post_accumulate_grad_hook(parameter, self)

    def pause(self) -> None:
        self.__call__: Hook = collections.deque[Tensor](maxlen=0).append

    def count(self, calls: int, then: Callable[[], None]) -> None:
        """Of its next `calls`, the last calls `then`, which must resume it, and the others do nothing."""
        countdown = itertools.chain(itertools.repeat(None, calls - 1), map(operator.call, [then]))
        self.__call__ = functools.partial(next, countdown)

    def resume(self) -> None:
        self.__call__ = self._method


class HeldHooks:
    """The user's hooks, present and future, of the parameters that it watches."""

    def __init__(self) -> None:
        #: The hooks that wait for `run`, by their parameter.
        self.due: dict[Tensor, Iterable[Hook]] = {}
        self.is_holding = self.are_any = False
        #: Before a backward: whether the program still holds a gradient that it assigned, and what to do if any does.
        self.take_assigned: Callable[[], object] = lambda: False
        self.mirror_assigned: Callable[[bool], object] = lambda together: None
        #: Takes over the user's new hooks, for a backward that nothing else will announce.
        self.take_over: Callable[[], object] = lambda: None
        #: Called in the user's thread, when a plain backward that the engine watches raises.
        self.on_failed_backward: Callable[[], object] = lambda: None

    def watch(self, parameter: Tensor, *, always: bool = False) -> None:
        """Hold its hooks inside `held`. With `always` they never run, unless `add` is told of it."""
        table = compat.accumulation_hooks(parameter)
        if not isinstance(table, _Table):
            table = _Table(table)
            with compat.trainable(parameter):
                compat.set_accumulation_hooks(parameter, table)
        table.holder, table.always = weakref.ref(self), always
        self.are_any |= bool(table.users())

    def unwatch(self, parameter: Tensor) -> None:
        if isinstance(table := compat.accumulation_hooks(parameter), _Table):
            table.holder = _Table.holder

    def add(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters if self.are_any else ():
            if isinstance(table := compat.accumulation_hooks(parameter), _Table):
                self.due[parameter] = table.users()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Around a backward, after which they run."""
        self.due, self.is_holding = {}, True
        try:
            yield
        finally:
            self.is_holding = False
        self.run()

    def run(self) -> None:
        due, self.due = self.due, {}
        for parameter, hooks in due.items():
            with torch.no_grad():
                for hook in list(hooks):
                    hook(parameter)


class _Table(collections.OrderedDict[int, Any]):
    """Takes the place of torch's dict of hooks, which stays alive for the handles that refer to it."""

    holder: Any = type(None)
    always = False

    def __init__(self, earlier: dict[int, Hook] | None) -> None:
        super().__init__()
        if earlier:
            self[-1] = lambda parameter: [hook(parameter) for hook in list(earlier.values())]

    def __setitem__(self, key: int, hook: Hook) -> None:
        if not isinstance(hook, OwnHook):
            hook = functools.partial(_unless_held, weakref.ref(self), hook)
            if (holder := self.holder()) is not None:
                holder.are_any = True
        super().__setitem__(key, hook)

    def users(self) -> list[Hook]:
        return [hook.args[1] for hook in self.values() if not isinstance(hook, OwnHook)]


def _unless_held(reference: Callable[[], Any], hook: Hook, parameter: Tensor) -> None:
    table = reference()
    if (holder := table.holder()) is None or not (table.always or holder.is_holding):
        hook(parameter)
    elif not table.always:
        holder.add([parameter])


def weakly(method: Any, *arguments: object) -> Callable[..., Any]:
    """Calls a bound method for as long as its object lives, and is quicker than a `WeakMethod`."""
    return functools.partial(_call_weakly, weakref.ref(method.__self__), method.__func__, *arguments)


def _call_weakly(reference: Callable[[], Any], function: Callable[..., object], *arguments: object) -> Any:
    return None if (owner := reference()) is None else function(owner, *arguments)


def trainable_flags(parameters: Iterable[Tensor]) -> bytes:
    with compat.without_subclass_overrides():
        return bytes(map(operator.attrgetter("requires_grad"), parameters))


def nodes_of(*roots: Tensor | GradientEdge) -> Iterator[Any]:
    """Those of their graph, outside reentrant checkpoints."""
    seen, waiting = set(), [root.node if isinstance(root, GradientEdge) else root.grad_fn for root in roots]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            yield node
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]


def leaves_of(*roots: Tensor | GradientEdge) -> Iterator[Tensor]:
    """The tensors to whose `grad` those nodes would add."""
    return (leaf for node in nodes_of(*roots) if (leaf := getattr(node, "variable", None)) is not None)


def is_the_engines(hook: object) -> bool:
    """Such hooks work on this rank's part of a gradient."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("shardwise.engines.")


def graph_leaf(parameter: Any) -> Tensor:
    """What stands for it in autograd's graph, which under `fsdp` is its gathered copy."""
    return parameter.graph_leaf() if hasattr(parameter, "graph_leaf") else parameter
