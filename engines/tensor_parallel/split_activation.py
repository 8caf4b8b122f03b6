"""The output of a column-wise layer, which model code can use as if it were whole."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from shardwise.engines import compat
from shardwise.engines.sharding.on_demand import function_name, reads_only_metadata


class SplitActivation(DTensor):
    """A DTensor that also mixes with plain tensors, such as masks, which every rank of the group has alike.

    A result stays split for as long as DTensor can keep it so, and is a plain tensor from then on.
    """

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        with compat.without_subclass_overrides():
            kwargs = kwargs or {}
            if reads_only_metadata(func):
                return func(*args, **kwargs)
            if func is torch.nn.functional.scaled_dot_product_attention and _split_by_head(*args[:3]):
                return _attend(args, kwargs)
            name = function_name(func)
            writes = name.startswith(("__i", "__setitem")) or (name.endswith("_") and not name.endswith("__"))
            if writes and not isinstance(args[0], DTensor):
                return _on_whole(func, args, kwargs)
            mesh = next(
                leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, DTensor)
            ).device_mesh

            def lift(value: Any) -> Any:
                is_plain = isinstance(value, Tensor) and not isinstance(value, DTensor)
                return DTensor.from_local(value, mesh, [Replicate()], run_check=False) if is_plain else value

            try:
                lifted_args, lifted_kwargs = compat.tree_map(lift, (args, kwargs))
                return compat.tree_map(settled, func(*lifted_args, **lifted_kwargs))
            except (NotImplementedError, RuntimeError):  # DTensor has no rule for it, or none for this split
                if writes:
                    raise
                return _on_whole(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """As a stock DTensor for the moment, because torch 2.9 cannot take views of a subclass."""
        ours: list[Any] = [leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        for tensor in ours:
            tensor.__class__ = DTensor
        try:
            return func(*args, **(kwargs or {}))
        finally:
            for tensor in ours:
                tensor.__class__ = cls


def settled(value: Any) -> Any:
    if not isinstance(value, DTensor):
        return value
    if not value.placements[0].is_shard():
        return value.full_tensor()
    value.__class__ = SplitActivation
    return value


def as_dtensor(value: Any) -> Any:
    """For torch's own tensor-parallel layers."""
    if not isinstance(value, SplitActivation):
        return value
    with compat.without_subclass_overrides():
        return value.view_as(value)


def _on_whole(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = compat.tree_map(
        lambda one: one.full_tensor() if isinstance(one, DTensor) else one, (args, kwargs)
    )
    return func(*args, **kwargs)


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
    output = torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)
    return settled(DTensor.from_local(output.contiguous(), mesh, [Shard(1)]))
