"""The private parts of autograd and DTensor that `fsdp` stands on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

Hooks = dict[int, Callable[..., Any]]

#: The number that this thread's next autograd node will get. Backward runs the highest ready node first.
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
#: Names the running backward, of which a reentrant checkpoint starts another. -1 outside one.
backward_id: Callable[[], int] = torch._C._current_graph_task_id


def node_number(node: Any) -> int:
    return node._sequence_nr()


def gradient_hooks(tensor: Any) -> Hooks | None:
    """The live table of `register_hook`, which the hooks' handles refer to."""
    return tensor._backward_hooks


def accumulation_hooks(tensor: Any) -> Hooks | None:
    """The live table of `register_post_accumulate_grad_hook`."""
    return tensor._post_accumulate_grad_hooks


def share_hooks(source: Any, target: Any) -> None:
    """Give `target` the tables of `source`, so that the handles go on working."""
    trainable = target.requires_grad
    target.requires_grad = True
    if source._backward_hooks is not None:
        target._backward_hooks = source._backward_hooks
    if source._post_accumulate_grad_hooks is not None:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks
    target.requires_grad = trainable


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
    dtensor = make(values.new_empty(0, dtype=how.tensor_meta.dtype), how, requires_grad=False)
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
