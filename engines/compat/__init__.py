"""This package has every private torch name that shardwise uses, and every difference between versions.

`tests/engines/compat/` has a test for each, which fails when torch changes it.
"""

import operator
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils.hooks import RemovableHandle

BatchNorm = _BatchNorm

tree_leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
tree_map: Callable[..., Any] = _pytree.tree_map
tree_map_only: Callable[..., Any] = _pytree.tree_map_only
tree_flatten: Callable[[Any], tuple[list[Any], Any]] = _pytree.tree_flatten
tree_unflatten: Callable[[Any, Any], Any] = _pytree.tree_unflatten

#: The references to a tensor from C++, of which its Python object is one.
use_count: Callable[[Tensor], int] = torch._C.TensorBase._use_count  # type: ignore[attr-defined]

foreach_copy_ = torch._foreach_copy_
foreach_add_ = torch._foreach_add_
foreach_mul_ = torch._foreach_mul_
foreach_lerp_ = torch._foreach_lerp_
foreach_norm = torch._foreach_norm

#: Names the running backward, of which a reentrant checkpoint starts another. -1 outside one.
backward_id: Callable[[], int] = torch._C._current_graph_task_id
#: In a backward, whether it goes to all leaves, as `torch.autograd.grad` does not.
reaches_all_leaves: Callable[[], bool] = torch.autograd._is_checkpoint_valid


def after_backward(callback: Callable[[], None], on_failure: Callable[[], None] | None = None) -> None:
    """From inside a gradient hook, have autograd call `callback` when the running backward ends.

    If that backward raises first, autograd drops its callbacks, and `on_failure` runs at that moment: on a CPU
    before the error reaches the caller, and on a GPU maybe a little later and in autograd's thread.
    """

    def finish() -> None:
        dropped.detach()
        callback()

    dropped = weakref.finalize(finish, on_failure or (lambda: None))
    dropped.atexit = False
    torch.autograd.Variable._execution_engine.queue_callback(finish)


def function_of(node: Any) -> type | None:
    """The autograd `Function` that has made a node of the graph, if one has."""
    return getattr(node, "_forward_cls", None)


def in_backward() -> bool:
    return backward_id() != -1


def in_function() -> bool:
    """Inside the `forward` of an autograd `Function`, such as a reentrant checkpoint's, which makes no graph yet."""
    return not (
        torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def in_transform() -> bool:
    """Inside `vmap`, `torch.func.grad` and the like."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def function_modes() -> list[Any]:
    """This thread's stack of `TorchFunctionMode`s, from the bottom."""
    return torch.overrides._get_current_function_mode_stack()


def set_function_modes(modes: list[Any]) -> None:
    """torch insists on having the mode of a default device at the bottom."""
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in sorted(modes, key=lambda one: not isinstance(one, DeviceContext)):
        torch._C._push_on_torch_function_stack(mode)


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The functions that pack and unpack what autograd saves now, which a further pair would replace."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def saved_tensor_hook() -> object:
    """The function that packs what autograd saves, as inside a checkpoint, or None."""
    hooks = saved_tensor_hooks()
    return hooks and hooks[0]


def version(tensor: Tensor) -> int:
    """A counter that every in-place change of `tensor`, or of a view of it, advances."""
    return tensor._version


def versions(tensors: list[Tensor]) -> list[int]:
    """`version` of each. One made under `inference_mode` has no counter, and gives 0."""
    with without_subclass_overrides():
        try:
            return list(map(operator.attrgetter("_version"), tensors))
        except RuntimeError:
            return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors use it."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def watch_for_writes(tensor: Tensor) -> None:
    """Make its storage copy-on-write. With no other owner, the first write ends that, and copies nothing."""
    torch._lazy_clone(tensor)


def stop_watching(tensor: Tensor) -> bool:
    """Whether it was watched, and nothing has asked for a writable pointer to its storage since.

    Call it before `resize_`, which leaves a watched storage broken.
    """
    unwritten = torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
    if unwritten:
        tensor.untyped_storage().data_ptr()
    return unwritten


@contextmanager
def trainable(leaf: Tensor) -> Iterator[None]:
    """Only a trainable tensor takes a hook, which then outlasts freezing."""
    before, leaf.requires_grad = leaf.requires_grad, leaf.is_floating_point() or leaf.is_complex()
    try:
        yield
    finally:
        leaf.requires_grad = before


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def without_subclass_overrides() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside a `torch.compile(module)` wrapper."""
    return model.get_submodule("_orig_mod") if "_orig_mod" in model._modules else model


def runs_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether its class has the `forward` of `kind`. That of a scripted module raises when it is read."""
    return not isinstance(module, torch.jit.ScriptModule) and type(module).forward is kind.forward


def is_compiled(module: nn.Module) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return is_scripted or module._compiled_call_impl is not None or uncompiled(module) is not module


def plain_key(key: str) -> str:
    """A state_dict key as it would be without `torch.compile` wrappers."""
    return key.replace("_orig_mod.", "")


def mark_as_stepped(optimizer: Any) -> None:
    """What a scheduler looks at before it warns that it was stepped first."""
    optimizer._opt_called = True


def step_hooks(optimizer: Any) -> tuple[list[Any], list[Any]]:
    """The hooks that torch runs before and after the optimizer's step, in its order."""
    before, own_before, own_after, after = _step_hook_tables(optimizer)
    return [*before.values(), *own_before.values()], [*own_after.values(), *after.values()]


@contextmanager
def without_step_hooks(optimizer: Any) -> Iterator[None]:
    held = [(table, table.copy()) for table in _step_hook_tables(optimizer) if table]
    for table, _ in held:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in held:
            table.update(hooks)


def _step_hook_tables(optimizer: Any) -> list[dict[int, Any]]:
    return [
        _global_optimizer_pre_hooks,
        getattr(optimizer, "_optimizer_step_pre_hooks", {}),
        getattr(optimizer, "_optimizer_step_post_hooks", {}),
        _global_optimizer_post_hooks,
    ]


def last_gradient_hook(leaf: Tensor) -> int | None:
    """The handle's id of the last hook that `register_hook` added."""
    return next(reversed(leaf._backward_hooks or {}), None)


def accumulation_hooks(leaf: Tensor) -> Any:
    """The dict to which `register_post_accumulate_grad_hook` adds, or None."""
    return leaf._post_accumulate_grad_hooks


def set_accumulation_hooks(leaf: Tensor, table: Any) -> None:
    leaf._post_accumulate_grad_hooks = table


def takes_hooks(optimizer: Any) -> bool:
    """Not so for a wrapper that skips `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_state_dict_post_hooks")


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

    with torch.device("cpu"):  # it makes tensors on the default device, and reads them
        _, offsets = compute_local_shape_and_global_offset(
            dtensor.shape, dtensor.device_mesh, dtensor.placements
        )
    return tuple(offsets)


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
