"""The private parts of autograd and DTensor that `fsdp` stands on."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from shardwise.engines.compat import trainable

Hooks = dict[int, Callable[..., Any]]

#: The number that this thread's next autograd node will get. Backward runs the highest ready node first.
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
#: Inside, a running `torch.func` transform sees nothing.
outside_transforms: Callable[[], Any] = torch._C._DisableFuncTorch


def node_number(node: Any) -> int:
    return node._sequence_nr()


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def accumulation_hooks(tensor: Any) -> Hooks:
    """The live table of `register_post_accumulate_grad_hook`, which its hooks' handles refer to."""
    return tensor._post_accumulate_grad_hooks or collections.OrderedDict()


def give_hooks(tensor: Any, gradient_hooks: Hooks | None, accumulation_hooks: Hooks) -> None:
    """Make these a leaf's tables, so that their handles go on working."""
    with trainable(tensor):
        if gradient_hooks is not None:
            tensor._backward_hooks = gradient_hooks
        if accumulation_hooks:
            tensor._post_accumulate_grad_hooks = accumulation_hooks


def rows_of(inner: Any) -> list[Placement]:
    """The placements of a tensor whose rows are sharded after it was split as the DTensor `inner` is."""
    (placement,) = inner.placements
    rows = _StridedShard(0, split_factor=inner.device_mesh.size()) if placement.is_shard(0) else Shard(0)
    return [rows, placement]


def layout(mesh: Any, placements: Sequence[Placement], like: Tensor, dtype: torch.dtype) -> Any:
    """How a contiguous tensor of the shape of `like` is spread."""
    return DTensorSpec(mesh, tuple(placements), TensorMeta(like.shape, like.stride(), dtype))


def spread(values: Tensor, how: Any) -> Any:
    """A DTensor around `values`, with the dtype of the `layout`, which theirs may be finer than."""
    make: Any = DTensor
    # Offloaded, it shows the device that it is used on, to which programs move their inputs.
    device = how.mesh.device_type if values.is_cpu else values.device
    dtensor = make(values.new_empty(0, dtype=how.tensor_meta.dtype, device=device), how, requires_grad=False)
    set_local(dtensor, values)
    return dtensor


def set_local(dtensor: Any, values: Tensor) -> None:
    dtensor._local_tensor = values


def mark_as_parameter(tensor: Any) -> None:
    """What `isinstance(tensor, nn.Parameter)` looks for on a tensor subclass."""
    tensor._is_param = True


class _Sharded:
    """True, and false in a copy of the model, which is whole."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return bool, ()


# transformers reads the first to keep all ranks in `generate` until the last is done. Dynamo wants both or none.
_MARKS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params")


def mark_as_sharded(module: nn.Module) -> None:
    vars(module).update(dict.fromkeys(_MARKS, _Sharded()))


def unmark(module: nn.Module) -> None:
    for name in _MARKS:
        vars(module).pop(name, None)
