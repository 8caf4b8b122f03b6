"""The device that a rank trains on."""

import contextlib
import warnings
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.ranks import nodes


def choose_device(wanted: str) -> torch.device:
    adopted_cpu_group = dist.is_initialized() and "nccl" not in dist.get_backend_config()
    if wanted == "auto" and not torch.cuda.is_available():
        _warn_of_unused_accelerator()
    if wanted == "cpu" or (wanted == "auto" and (adopted_cpu_group or not torch.cuda.is_available())):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ShardwiseError(f"device='{wanted}' needs CUDA, which torch does not find. Use device='auto'.")
    if ":" in wanted:
        return torch.device(wanted)
    count = torch.cuda.device_count()
    if count == 1:  # as a scheduler may show it
        return torch.device("cuda", 0)
    if chosen := torch.cuda.current_device():  # by the host or the script
        nodes.announce()  # a higher rank that chose GPU 0 looks as if it had not chosen, and will ask
        return torch.device("cuda", chosen)
    if (local_rank := nodes.local_rank()) >= count:
        raise ShardwiseError(
            f"This node runs more ranks than its {count} GPUs, and NCCL needs one for each. "
            "Start fewer ranks, or use device='cpu'."
        )
    return torch.device("cuda", local_rank)


def in_one_order(device: torch.device, ranks: int) -> AbstractContextManager[object]:
    """Around a backward, which then runs in the calling thread, as it does on a CPU.

    A GPU's nodes otherwise run on a thread of their own. They would race with the graph's nodes on the CPU, so that
    ranks start their collectives in different orders, and with the program once an error has reached it.
    """
    is_shared = device.type == "cuda" and ranks > 1
    return torch.autograd.set_multithreading_enabled(False) if is_shared else contextlib.nullcontext()


def _warn_of_unused_accelerator() -> None:
    for name, backend in (("MPS", torch.backends.mps), ("XPU", torch.xpu)):
        if backend.is_available():
            warnings.warn(
                f"This machine has an {name} device, which shardwise does not support, so it trains on the CPU. "
                "Set device='cpu' to silence this.",
                stacklevel=1,
            )
