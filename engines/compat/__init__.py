"""This package has every private torch name that shardwise uses, and every difference between versions.

`tests/engines/compat/` has a test for each, which fails when torch changes it.
"""

import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree
from torch.utils.hooks import RemovableHandle

BatchNorm = _BatchNorm

tree_leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
tree_map: Callable[..., Any] = _pytree.tree_map
tree_flatten: Callable[[Any], tuple[list[Any], Any]] = _pytree.tree_flatten
tree_unflatten: Callable[[Any, Any], Any] = _pytree.tree_unflatten

foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_lerp_ = torch._foreach_lerp_
foreach_norm = torch._foreach_norm
unscale_and_flag_ = torch._amp_foreach_non_finite_check_and_unscale_


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a gradient hook, have autograd call `callback` when the running backward ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def version(tensor: Tensor) -> int:
    """A counter that every in-place change of `tensor`, or of a view of it, advances."""
    return tensor._version


def gradient_dtype(leaf: Tensor) -> torch.dtype:
    """What `leaf.grad` may be assigned in. FSDP2 of torch 2.16 sets it to the dtype of the reduction."""
    return getattr(leaf, "grad_dtype", None) or leaf.dtype


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def without_subclass_overrides() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def storageless(subclass: Any, like: Tensor) -> Any:
    """An instance of a tensor subclass with the shape, dtype and device of `like`, and no memory."""
    return Tensor._make_wrapper_subclass(
        subclass, like.shape, strides=[0] * like.ndim, dtype=like.dtype, device=like.device
    )


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside a `torch.compile(module)` wrapper."""
    inner = model._modules.get("_orig_mod")
    return model if inner is None else inner


def plain_key(key: str) -> str:
    """A state_dict key as it would be without `torch.compile` wrappers."""
    return key.replace("_orig_mod.", "")


def mark_as_stepped(optimizer: Any) -> None:
    """What a scheduler looks at before it warns that it was stepped first."""
    optimizer._opt_called = True


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's direct parameters, which bypasses `__setattr__`."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def saved_buffers(module: nn.Module) -> list[Tensor]:
    """The direct buffers that are in the module's state_dict, if dense and present on this rank."""
    buffers = [b for name, b in module._buffers.items() if name not in module._non_persistent_buffers_set]
    return [b for b in buffers if b is not None and not b.is_meta and b.layout == torch.strided]


def next_hook_id() -> int:
    """Hooks are numbered in order of registration, over all modules."""
    return RemovableHandle.next_id


def remove_hooks(module: nn.Module, ids: range) -> None:
    """Remove hooks whose handles torch did not hand out."""
    for name, table in vars(module).items():
        if "_hooks" in name and isinstance(table, dict):
            for key in [key for key in table if key in ids]:
                del table[key]


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Make ordinary tensors even under `inference_mode`, leaving gradient recording as it is."""
    recording = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(recording):
        yield


def local_tensor(dtensor: Any) -> Tensor:
    """A DTensor's own storage. `to_local()` makes a new view, at ten times the cost."""
    return dtensor._local_tensor


def local_offsets(dtensor: Any) -> tuple[int, ...]:
    """Where a DTensor's local tensor starts in the whole tensor."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(
        compute_local_shape_and_global_offset(dtensor.shape, dtensor.device_mesh, dtensor.placements)[1]
    )


def dtensor_like(local: Tensor, like: Any) -> Tensor:
    """`local` as a DTensor that is spread like `like`."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import _from_local_no_grad

    return _from_local_no_grad(local, like._spec)


def pipeline_order(zero_bubble: bool, rank: int, ranks: int, rounds: int, microbatches: int) -> list[Any]:
    """One rank's (kind, stage, microbatch) actions in torch's interleaved schedules."""
    from torch.distributed import pipelining

    # The schedules read only these attributes of their stages until they are run.
    stages: Any = [
        types.SimpleNamespace(
            stage_index=index,
            num_stages=ranks * rounds,
            group_size=ranks,
            group_rank=rank,
            submod=nn.Identity(),
        )
        for index in range(rank, ranks * rounds, ranks)
    ]
    schedule = pipelining.ScheduleInterleavedZeroBubble if zero_bubble else pipelining.ScheduleInterleaved1F1B
    actions = filter(None, schedule(stages, microbatches).pipeline_order[rank])
    kinds = {"FORWARD": "F", "FULL_BACKWARD": "B", "BACKWARD_INPUT": "I", "BACKWARD_WEIGHT": "W"}
    return [
        (kinds[action.computation_type.name], action.stage_index, action.microbatch_index)
        for action in actions
    ]
