"""Every private torch name that shardwise uses, and every difference between torch versions.

`tests/engines/compat/` has a test for each, which fails when torch changes it.
"""

import datetime
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree
from torch.utils.hooks import RemovableHandle

BatchNorm = _BatchNorm

tree_leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
tree_map: Callable[..., Any] = _pytree.tree_map
tree_flatten: Callable[[Any], tuple[list[Any], Any]] = _pytree.tree_flatten
tree_unflatten: Callable[[Any, Any], Any] = _pytree.tree_unflatten

# torch 2.13 renamed these and warns about the old names.
all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_lerp_ = torch._foreach_lerp_
foreach_norm = torch._foreach_norm
unscale_and_flag_ = torch._amp_foreach_non_finite_check_and_unscale_


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def set_group_timeout(group: dist.ProcessGroup, timeout: datetime.timedelta) -> None:
    dist.distributed_c10d._set_pg_timeout(timeout, group)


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


class FsdpInternals:
    """The parts of one `fully_shard` unit that have no public handle."""

    def __init__(self, module: Any) -> None:
        self._state = module._get_fsdp_state()
        self._group = self._state._fsdp_param_group
        self._members = self._group.fsdp_params if self._group is not None else []

    @property
    def sharded(self) -> list[nn.Parameter]:
        return [member.sharded_param for member in self._members]

    @property
    def gathered(self) -> list[nn.Parameter | None]:
        """The whole parameters that forward uses, None before the first gather."""
        return [getattr(member, "_unsharded_param", None) for member in self._members]

    @property
    def is_gathered(self) -> bool:
        return self._group is not None and self._group.is_unsharded

    @property
    def has_plain_shards(self) -> bool:
        """Whether it has parameters, and none is of a tensor subclass that may bring its own all-gather."""
        return {type(member._sharded_local_tensor) for member in self._members} == {Tensor}

    def padded_shards(self) -> list[Tensor]:
        """What this rank adds to a gather: flat, and in the dtype of forward."""
        return [member.all_gather_inputs[0] for member in self._members]

    def allocate_gathered(self, index: int, shard: Tensor, ranks: int) -> Tensor:
        """A parameter's memory, with a row for each rank's shard. Autograd does not see changes to it."""
        member = self._members[index]
        member.init_all_gather_outputs([shard.numel()], [shard.dtype], ranks, shard.device)
        member.alloc_all_gather_outputs()
        return member.all_gather_outputs[0].data.view(ranks, -1)

    def mark_gathered(self) -> None:
        """After the memory from `allocate_gathered` is filled."""
        for member in self._members:
            member.init_unsharded_param()
        self._group._to_unsharded()

    def register_on_modules(self, *, gathered: bool) -> None:
        """Choose which form of its parameters a gathered unit's modules show."""
        for member in self._members:
            if gathered:
                member.to_unsharded()
            else:
                member._setattr_on_modules(member.sharded_param)

    def intercept(self, method: str, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
        """Run `wrapper(original)` in place of one of `INTERCEPTED`."""
        if self._group is not None:
            original = getattr(self._group, method)
            setattr(self._group, method, lambda *args, **kwargs: wrapper(lambda: original(*args, **kwargs)))

    INTERCEPTED = ("unshard", "wait_for_unshard", "post_backward", "_backward_prefetch", "finalize_backward")

    def initialise_as_root(self, parameters: Sequence[Tensor]) -> None:
        """Do now what FSDP2 leaves to the first forward, so that any submodule may be called first.

        It reads dtypes from trainable parameters only, and a unit that thaws later would have none.
        """
        frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        self._state._lazy_init()
        for parameter in frozen:
            parameter.requires_grad_(False)

    def finish_backward(self) -> None:
        """On the root: reduce and free every unit that has not done so, and wait for the reductions."""
        context = self._state._state_ctx
        if hasattr(context, "manual_backward_finalization_active"):  # torch 2.16 sets it when backward starts
            context.manual_backward_finalization_active = False
        self._state._root_post_backward_final_callback()

    def return_to_idle(self) -> None:
        """Forget a forward that an exception cut short."""
        self._state._training_state = type(self._state._training_state).IDLE
        if self._state._state_ctx.iter_forward_root is self._state:
            self._state._state_ctx.iter_forward_root = None
        if self._group is not None:
            self._group._training_state = self._state._training_state

    def drop_prefetched(self) -> None:
        """Forget a gather that was started for a forward that never came."""
        if self._group is not None and self._group._all_gather_result is not None:
            self._group.wait_for_unshard()

    @staticmethod
    def undo(module: nn.Module) -> None:
        """Remove the class, state and marks that `fully_shard` put on `module`. Its hooks stay."""
        from torch.distributed._composable_state import _module_state_mapping
        from torch.distributed.fsdp import FSDPModule

        if isinstance(module, FSDPModule):
            module.__class__ = type(module).__bases__[1]
            _module_state_mapping.pop(module, None)
        for name in [name for name in vars(module) if name.startswith(_FSDP_MARKS)]:
            del vars(module)[name]


_FSDP_MARKS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params", "__composable_api_")
