"""The user's training step, and the plain PyTorch that every engine is held against."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.errors import ConfigError
from shardwise.engines.modules import quantized
from shardwise.engines.modules.batches import count_samples
from shardwise.engines.parallelism import LossFunction, call
from shardwise.engines.precision import DTYPES
from shardwise.engines.training.update import needs_closure

#: (inputs, targets)
Batch = tuple[Any, Any]

#: The relative error of a gradient that rounding explains, with room for a ReLU that falls the other way.
TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 5e-2}
# A gradient this far below the model's typical one may be all rounding, as that of a bias on attention keys is.
_NEGLIGIBLE = 1e-2


def default_optimizer(model: nn.Module) -> Optimizer:
    """Momentum and decay show a wrong scale or a spurious zero gradient, which Adam would hide."""
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.01)


@dataclasses.dataclass
class Task:
    model: nn.Module | Callable[[], nn.Module]
    #: Each is the batch of all ranks together.
    batches: Sequence[Batch]
    loss_fn: LossFunction
    optimizer: Callable[[nn.Module], Optimizer] = default_optimizer
    clip_norm: float | None = None
    training: bool = True
    precision: str = "fp32"
    tolerance: float = TOLERANCES["fp32"]
    master_weights: bool = False
    #: What the loss of a batch is a mean over, if not its samples.
    weight: Callable[[Batch], float | Tensor] | None = None

    def count(self, batch: Batch) -> float:
        return float(count_samples(batch[0]) if self.weight is None else self.weight(batch))

    def build(self) -> tuple[nn.Module, Optimizer]:
        """A new model, always with the same weights, and its optimizer."""
        torch.manual_seed(0)
        model = copy.deepcopy(self.model) if isinstance(self.model, nn.Module) else self.model()
        if not isinstance(model, nn.Module):
            raise ConfigError(f"The model's function returned a {type(model).__name__}, not an nn.Module.")
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ConfigError(
                "One plain process cannot train a model on the meta device. Build it on the CPU."
            )
        model = compat.uncompiled(model).cpu()
        quantized.forbid_repacking(model)
        model.zero_grad()
        if not self.training:
            model.eval()
        elif not model.training:  # as `from_pretrained` leaves it. Parts that the user set apart stay so.
            model.train()
        optimizer = self.optimizer(model)
        if not isinstance(optimizer, Optimizer):
            raise ConfigError(f"The optimizer's function returned a {type(optimizer).__name__}.")
        if needs_closure(optimizer):
            raise ConfigError(
                f"{type(optimizer).__name__} evaluates the loss by itself, which a check does not follow. "
                "Check with another optimizer."
            )
        return model, optimizer

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = DTYPES[self.precision]
        return torch.autocast("cpu", dtype, enabled=True) if self.precision != "fp32" else torch.enable_grad()

    def backward(self, model: nn.Module, batch: Batch, factor: float = 1.0) -> float:
        """Add the gradients of `factor` times the loss, and return the loss."""
        with self.autocast():
            loss = self.loss_fn(call(model, batch[0]), batch[1])
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ConfigError("loss_fn must return one number, the mean loss of the batch that it is given.")
        (loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor).backward()
        return loss.item()


def share(batch: Batch, rank: int, ranks: int) -> Batch:
    """A copy of one rank's rows. A tensor with another first dimension is the same for all."""
    rows = count_samples(batch[0])
    part = slice(rows * rank // ranks, rows * (rank + 1) // ranks)

    def cut(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return (leaf[part] if leaf.shape[:1] == (rows,) else leaf).detach().to("cpu", copy=True)

    return compat.tree_map(cut, batch)


def gradients_of(model: nn.Module) -> dict[str, Tensor]:
    """Dense, with zeros for a trainable parameter that has none."""
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.to(torch.promote_types(tensor.dtype, torch.float32))))


def relative_errors(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """For each gradient, the norm of its error over its own. NaN counts as infinite."""
    norms = {name: norm(tensor) for name, tensor in expected.items()}
    elements = sum(tensor.numel() for tensor in expected.values())
    typical = (sum(one**2 for one in norms.values()) / max(elements, 1)) ** 0.5
    errors = {}
    for name, tensor in expected.items():
        error = norm(actual[name] - tensor) / max(
            norms[name], _NEGLIGIBLE * typical * tensor.numel() ** 0.5, 1e-30
        )
        errors[name] = error if error == error else torch.inf
    return errors
