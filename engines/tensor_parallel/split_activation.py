"""The output of a column-wise layer, which model code can use as if it were whole."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn import functional

from shardwise.engines import compat
from shardwise.engines.collectives.watchdog import is_about_a_peer
from shardwise.engines.compat.dtensor import never_traced
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.in_place import writes_in_place
from shardwise.engines.sharding.on_demand import function_name, reads_only_metadata
from shardwise.engines.tensor_parallel.plan import Style

#: Functions with one of these in their name draw random numbers, which DTensor would draw alike for each part.
_RANDOM = re.compile(
    "dropout|rand|bernoulli|normal_|^normal$|uniform|multinomial|poisson|rrelu|gumbel|exponential|cauchy|geometric"
)
_VIEWS = frozenset(
    """__getitem__ narrow select chunk split tensor_split unbind view view_as reshape flatten unflatten
    diagonal""".split()  # noqa: SIM905
)


class SplitTensor(DTensor):
    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """As a stock DTensor for the moment, because torch 2.9 cannot take views of a subclass."""
        ours: list[Any] = [
            (leaf, type(leaf)) for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, SplitTensor)
        ]
        for tensor, _ in ours:
            tensor.__class__ = DTensor
        try:
            return func(*args, **(kwargs or {}))
        finally:
            for tensor, kind in ours:
                tensor.__class__ = kind


@never_traced
class SplitActivation(SplitTensor):
    """A DTensor that also mixes with plain tensors, such as masks, which every rank of the group has alike.

    A result stays split for as long as DTensor can keep it so, and is a plain tensor from then on.
    """

    __slots__ = ()

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        with compat.without_subclass_overrides():
            name, kwargs = function_name(func), kwargs or {}
            if reads_only_metadata(func):
                return func(*args, **kwargs)
            split = [leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, DTensor)]
            for tensor in split:
                _require_unchanged_views(tensor)
            result = _call(func, name, args, kwargs, split[0].device_mesh)
            if name in _VIEWS and isinstance(args[0], cls):
                copies = [one for one in compat.tree_leaves(result) if not isinstance(one, DTensor)]
                versions = [(one, compat.version(one)) for one in copies if not one.is_inference()]
                vars(args[0]).setdefault("_gathered_views", []).extend(versions)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def settled(value: Any) -> Any:
    if not isinstance(value, DTensor) or (
        isinstance(value, SplitTensor) and not isinstance(value, SplitActivation)
    ):
        return value
    if not value.placements[0].is_shard():
        return joined(value)
    value.__class__ = SplitActivation
    return value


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
        with compat.without_subclass_overrides():
            _require_unchanged_views(value)
            placement = Shard(value.ndim - 1) if by_feature else Replicate()
            spread = _lifted(value, weight.device_mesh).redistribute(placements=[placement])
        spread.__class__ = SplitActivation
        return spread

    output = forward(*map(place, args), **{key: place(value) for key, value in kwargs.items()})
    return joined(output) if style != "colwise" and isinstance(output, DTensor) else output


def _call(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], mesh: Any) -> Any:
    if func is functional.scaled_dot_product_attention:
        drops = args[4] if len(args) > 4 else kwargs.get("dropout_p")
        return (
            _attend(args, kwargs)
            if _split_by_head(*args[:3]) and not drops
            else _on_whole(func, args, kwargs)
        )
    if func is functional.dropout:
        return _drop(*args, **kwargs)
    if func in (torch.cat, torch.concat, torch.concatenate) and args:
        # torch lets an empty vector join anything, which is how a key-value cache starts.
        args = ([part for part in args[0] if part.shape != (0,)], *args[1:])
    writes = writes_in_place(name)
    if name == "__setitem__" or _RANDOM.search(name) or (writes and not isinstance(args[0], DTensor)):
        return _on_whole(func, args, kwargs)
    try:
        lifted_args, lifted_kwargs = compat.tree_map(lambda value: _lifted(value, mesh), (args, kwargs))
        return compat.tree_map(settled, func(*lifted_args, **lifted_kwargs))
    except (RuntimeError, IndexError, AssertionError, ValueError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError) or is_about_a_peer(error):
            raise
    # DTensor has no rule for it, or none for this split. A fault of the caller's shows here as it would in torch.
    return _on_whole(func, args, kwargs)


def _lifted(value: Any, mesh: Any) -> Any:
    is_plain = isinstance(value, Tensor) and not isinstance(value, DTensor)
    return DTensor.from_local(value, mesh, [Replicate()], run_check=False) if is_plain else value


def _on_whole(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    whole_args, whole_kwargs = compat.tree_map(
        lambda one: joined(one) if isinstance(one, DTensor) else one, (args, kwargs)
    )
    target = args[0] if args else None
    if not isinstance(target, DTensor) or not (writes_in_place(function_name(func)) or kwargs.get("inplace")):
        return func(*whole_args, **whole_kwargs)
    whole = whole_args[0].clone()
    result = func(whole, *whole_args[1:], **whole_kwargs)
    target.copy_(_lifted(whole, target.device_mesh).redistribute(placements=target.placements))
    return None if result is None else target


def _drop(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Each rank draws the mask that one process would, and keeps its part."""
    if not (p and training):
        return input
    mask = functional.dropout(torch.ones(input.shape, dtype=input.dtype, device=input.device), p)
    mask = _lifted(mask, input.device_mesh).redistribute(placements=input.placements)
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


def _attend(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Heads are independent, and DTensor has no rule for attention on the CPU."""
    mesh = args[0].device_mesh

    def own_heads(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value if isinstance(value, DTensor) else DTensor.from_local(value, mesh, [Replicate()])
        if value.ndim < 3 or value.shape[-3] == 1:  # a mask for all heads, whose gradient is a sum over them
            return value.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        return value.redistribute(placements=[Shard(value.ndim - 3)]).to_local()

    args, kwargs = compat.tree_map(own_heads, (args, kwargs))
    output = functional.scaled_dot_product_attention(*args, **kwargs)
    return settled(DTensor.from_local(output.contiguous(), mesh, [Shard(1)]))
