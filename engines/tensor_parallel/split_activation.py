"""The output of a column-wise layer, which model code can use as if it were whole."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from shardwise.engines import compat
from shardwise.engines.collectives.watchdog import is_about_a_peer
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.proxy import Operation, Proxy
from shardwise.engines.tensor_parallel.plan import Style

#: Functions with one of these in their name draw random numbers, which DTensor would draw alike for each part.
_RANDOM = re.compile(
    "dropout|rand|bernoulli|normal_|^normal$|uniform|multinomial|poisson|rrelu|gumbel|exponential|cauchy|geometric"
)
_VIEWS = frozenset(
    """__getitem__ narrow select chunk split tensor_split unbind view view_as reshape flatten unflatten
    diagonal""".split()  # noqa: SIM905
)

DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class SplitTensor(Proxy, DTensor):
    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """As a stock DTensor for the moment, because torch 2.9 cannot take views of a subclass."""
        leaves = compat.tree_leaves((args, kwargs))
        ours: list[Any] = [(leaf, type(leaf)) for leaf in leaves if isinstance(leaf, SplitTensor)]
        for tensor, _ in ours:
            tensor.__class__ = DTensor
        try:
            return func(*args, **(kwargs or {}))
        finally:
            for tensor, kind in ours:
                tensor.__class__ = kind


class SplitActivation(SplitTensor):
    """A DTensor that also mixes with plain tensors, such as masks, which every rank of the group has alike.

    A result stays split for as long as DTensor can keep it so, and is a plain tensor from then on.
    """

    __slots__ = ()

    @classmethod
    def compute(cls, operation: Operation) -> Any:
        with compat.without_subclass_overrides():
            split = [tensor for tensor in operation.tensors if isinstance(tensor, DTensor)]
            for tensor in split:
                _require_unchanged_views(tensor)
            if operation.function in DIFFERENTIATING:
                return _differentiate(operation)
            result = _call(operation, split[0].device_mesh)
            if operation.name in _VIEWS and isinstance(operation.args[0], cls):
                copies = [one for one in compat.tree_leaves(result) if not isinstance(one, DTensor)]
                versions = [(one, compat.version(one)) for one in copies if not one.is_inference()]
                vars(operation.args[0]).setdefault("_gathered_views", []).extend(versions)
            return result

    def as_plain(self) -> Tensor:
        return joined(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().detach().clone().__reduce_ex__(protocol)


def settled(value: Any) -> Any:
    is_a_parameter = isinstance(value, SplitTensor) and not isinstance(value, SplitActivation)
    if is_a_parameter or not isinstance(value, DTensor):
        return value
    if not value.placements[0].is_shard():
        return joined(value)
    value.__class__ = SplitActivation
    return value


def _as_one_operation(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Shown to torch function modes. The one that follows the batch would lose it inside DTensor's own functions."""

    @functools.wraps(function)
    def shown(*args: Any) -> Tensor:
        has_mode = has_torch_function((None,))
        return handle_torch_function(shown, (), *args) if has_mode else function(*args)

    return shown


@_as_one_operation
def joined(value: Any) -> Tensor:
    """A plain tensor that may be changed in place, as autograd does not allow for `full_tensor()`."""
    whole = value.full_tensor()
    return whole.clone() if whole.requires_grad else whole


@torch.compiler.disable
def run_layer(layer: Any, style: Style, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A split layer's own `forward`, on an input that is split or whole as its weight needs it."""
    weight = layer.weight
    if not isinstance(weight, DTensor) or weight.device_mesh.ndim > 1:  # a copy, or outside its unit of fsdp
        return forward(*args, **kwargs)
    by_feature = style == "rowwise" and isinstance(layer, nn.Linear)

    def place(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return _placed(value, weight.device_mesh, Shard(value.ndim - 1) if by_feature else Replicate())

    output = forward(*map(place, args), **{key: place(value) for key, value in kwargs.items()})
    return joined(output) if style != "colwise" and isinstance(output, DTensor) else output


@_as_one_operation
def _placed(value: Tensor, mesh: Any, placement: Any) -> Tensor:
    with compat.without_subclass_overrides():
        _require_unchanged_views(value)
        placed = spread(value, mesh, [placement])
    placed.__class__ = SplitActivation
    return placed


def _call(operation: Operation, mesh: Any) -> Any:
    func, name, args, kwargs = operation.function, operation.name, operation.args, operation.kwargs
    if func is functional.scaled_dot_product_attention:
        drops = operation.argument(4, "dropout_p")
        return _attend(operation) if _split_by_head(*args[:3]) and not drops else _on_whole(operation)
    if func is functional.dropout:
        return _drop(*args, **kwargs)
    if func in (torch.cat, torch.concat, torch.concatenate) and args:
        # torch lets an empty vector join anything, which is how a key-value cache starts.
        operation = Operation(func, ([part for part in args[0] if part.shape != (0,)], *args[1:]), kwargs)
    writes_to_plain = any(not isinstance(tensor, DTensor) for tensor in operation.written)
    if name == "__setitem__" or _RANDOM.search(name) or writes_to_plain:
        return _on_whole(operation)
    try:
        return compat.tree_map(settled, operation.map(lambda value: _lifted(value, mesh)).run())
    except (RuntimeError, IndexError, AssertionError, ValueError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError) or is_about_a_peer(error):
            raise
    # DTensor has no rule for it, or none for this split. A fault of the caller's shows here as it would in torch.
    return _on_whole(operation)


def _differentiate(operation: Operation) -> Any:
    """Autograd knows its `inputs` by identity, so those stay as they are. So do gradients for an edge of the graph."""
    inputs = (
        operation.args[1] if operation.function is torch.autograd.grad else operation.kwargs.get("inputs")
    )
    starts_inside = isinstance(roots := operation.args[0], tuple) and GradientEdge in map(type, roots)
    known = set(map(id, operation.tensors if starts_inside else compat.tree_leaves(inputs)))
    with torch.enable_grad():
        whole = operation.map(
            lambda one: joined(one) if isinstance(one, DTensor) and id(one) not in known else one
        )
    return compat.tree_map_only(DTensor, DTensor.full_tensor, whole.run())


def _lifted(value: Any, mesh: Any) -> Any:
    is_plain = isinstance(value, Tensor) and not isinstance(value, DTensor)
    return DTensor.from_local(value, mesh, [Replicate()], run_check=False) if is_plain else value


def spread(value: Tensor, mesh: Any, placements: Any) -> Any:
    """A plain tensor must be the same on all ranks of the group, and costs no traffic."""
    return _lifted(value, mesh).redistribute(placements=placements)


def _on_whole(operation: Operation) -> Any:
    gathered = operation.map(lambda one: joined(one) if isinstance(one, DTensor) else one)
    target = operation.args[0] if operation.args else None
    if not isinstance(target, DTensor) or not operation.writes:
        return gathered.run()
    whole = gathered.args[0].clone()
    result = operation.function(whole, *gathered.args[1:], **gathered.kwargs)
    target.copy_(spread(whole, target.device_mesh, target.placements))
    return None if result is None else target


def _drop(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Each rank draws the mask that one process would, and keeps its part."""
    if not (p and training):
        return input
    mask = functional.dropout(torch.ones(input.shape, dtype=input.dtype, device=input.device), p)
    mask = spread(mask, input.device_mesh, input.placements)
    return settled(input.mul_(mask) if inplace else input * mask)


def _require_unchanged_views(tensor: Tensor) -> None:
    if any(compat.version(copy) != version for copy, version in vars(tensor).get("_gathered_views", ())):
        raise ShardwiseError(
            "A slice across the features of a colwise layer's output was changed in place, and that slice is a copy. "
            "Assign it, as in `x[..., :n] = new`, or give the layer the style 'colwise_gather'."
        )


def _split_by_head(*tensors: Any) -> bool:
    return len(tensors) == 3 and all(
        isinstance(one, DTensor)
        and one.ndim == 4
        and one.placements == (Shard(1),)
        and one.shape[1] % one.device_mesh.size() == 0
        for one in tensors
    )


def _attend(operation: Operation) -> Any:
    """Heads are independent, and DTensor has no rule for attention on the CPU."""
    mesh = operation.args[0].device_mesh

    def own_heads(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = _lifted(value, mesh)
        if value.ndim < 3 or value.shape[-3] == 1:  # a mask for all heads, whose gradient is a sum over them
            return value.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        return value.redistribute(placements=[Shard(value.ndim - 3)]).to_local()

    output = operation.map(own_heads).run()
    return settled(DTensor.from_local(output.contiguous(), mesh, [Shard(1)]))
