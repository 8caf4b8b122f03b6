"""All calls into torch_xla, its one private name included."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.distributed.spmd as spmd
import torch_xla.runtime as xr
from torch import Tensor

_AXIS = "fsdp"


class Mesh:
    """All of this process's devices, in one row."""

    def __init__(self) -> None:
        if not xr.is_spmd():
            xr.use_spmd()
        self.device: torch.device = torch_xla.device()
        self.size: int = xr.global_runtime_device_count()
        self.nodes: int = xr.process_count()
        self._mesh = spmd.get_1d_mesh(_AXIS)

    def split(self, tensor: Tensor, dim: int | None) -> None:
        """Have the devices share `tensor` along `dim`, unless its layout is settled already."""
        if dim is not None and self.size > 1 and sharding_of(tensor) in ("", "{replicated}"):
            self.split_anew(tensor, dim)

    def split_anew(self, tensor: Tensor, dim: int | None) -> None:
        """After a copy from the CPU, a tensor still claims its old layout, and is whole on each device."""
        if dim is not None and self.size > 1:
            if sharding_of(tensor):
                spmd.clear_sharding(tensor)
            spmd.mark_sharding(
                tensor, self._mesh, tuple(_AXIS if d == dim else None for d in range(tensor.ndim))
            )

    def split_weights_anew(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.device == self.device:
                self.split_anew(tensor, self.weight_dim(tensor))

    def weight_dim(self, tensor: Tensor) -> int | None:
        """The longest dimension, which wastes the least on padding."""
        longest = max(tensor.shape, default=0)
        return tensor.shape.index(longest) if longest >= self.size and tensor.numel() else None

    def batch_dim(self, tensor: Tensor) -> int | None:
        return 0 if tensor.ndim and tensor.shape[0] >= self.size and tensor.numel() else None


def sharding_of(tensor: Tensor) -> str:
    """Empty while nothing is said about the tensor's layout."""
    return torch_xla._XLAC._get_xla_sharding_spec(tensor)


def run_traced() -> None:
    """Start running all that was traced so far, as one graph."""
    torch_xla.sync()


def barrier(tensors: Sequence[Tensor]) -> None:
    """The compiler computes all of `tensors` before it uses any, and merges no work across this point."""
    if on_xla := [tensor for tensor in tensors if tensor.device.type == "xla"]:
        xm.optimization_barrier_(on_xla)


def compilations() -> int:
    counted = metrics.metric_data("CompileTime")
    return 0 if counted is None else counted[0]


def random_state() -> int:
    return xm.get_rng_state()


@contextlib.contextmanager
def replaying(state: int) -> Iterator[None]:
    """Draw the random numbers that followed `state`, and then go on from where the generator was."""
    with xm.fork_rng():
        xm.set_rng_state(state)
        yield
