"""The one seam for bulk traffic, and the choice of the fastest transport behind it."""

import torch
import torch.distributed as dist

from shardwise.engines.collectives.base import Collectives, Finish, Waiting, is_nccl
from shardwise.engines.collectives.native import GlooOnGpuCollectives, NativeCollectives
from shardwise.engines.collectives.point_to_point import PointToPointCollectives
from shardwise.engines.collectives.shared_memory import SharedMemoryCollectives, share_segments

__all__ = ["Collectives", "Finish", "connect"]


def connect(
    group: dist.ProcessGroup | None,
    device: torch.device,
    waiting: Waiting,
    *,
    shared_memory: bool,
    timeout: float,
) -> Collectives:
    """The collectives of `group`. All of its ranks must call."""
    # NCCL before 2.29.7 drops the end of a mean over one rank.
    if group is None or group.size() == 1:
        return Collectives(group, device, waiting)
    if is_nccl(device, group):
        return NativeCollectives(group, device, waiting)
    if device.type != "cpu":
        return GlooOnGpuCollectives(group, device, waiting)
    if shared_memory:
        with waiting("connecting the ranks"):
            segments = share_segments(group, SharedMemoryCollectives.segment_bytes(group.size()), timeout)
        if segments is not None:
            return SharedMemoryCollectives(group, device, waiting, segments)
    return PointToPointCollectives(group, device, waiting, timeout)
