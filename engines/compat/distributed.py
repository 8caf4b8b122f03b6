"""The private and renamed parts of torch.distributed."""

import datetime

import torch
import torch.distributed as dist

# torch 2.13 renamed these and warns about the old names.
all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def set_group_timeout(group: dist.ProcessGroup, timeout: datetime.timedelta) -> None:
    dist.distributed_c10d._set_pg_timeout(timeout, group)


def collectives_started(group: dist.ProcessGroup) -> int:
    return group._get_sequence_number_for_group()  # type: ignore[attr-defined]


def forget_aborted(group: dist.ProcessGroup) -> None:
    """What `destroy_process_group` does, without waiting for other ranks. The default group takes all along."""
    dist.distributed_c10d._abort_process_group(group)


def chosen_default_device() -> torch.device | None:
    """What `torch.set_default_device` was given. torch's getter would turn `cuda` into this process's GPU."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if context is None else context.device
