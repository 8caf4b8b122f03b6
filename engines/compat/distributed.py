"""The private and renamed parts of torch.distributed."""

import datetime

import torch.distributed as dist

# torch 2.13 renamed these and warns about the old names.
all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def set_group_timeout(group: dist.ProcessGroup, timeout: datetime.timedelta) -> None:
    dist.distributed_c10d._set_pg_timeout(timeout, group)
