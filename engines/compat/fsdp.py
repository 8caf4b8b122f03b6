"""The private state of FSDP2."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn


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
