"""One process traces the step of one plain model, and XLA's compiler spreads it over all devices.

So there is no collective to call here. The engine only says how tensors are laid out: weights, gradients and
optimizer state along their longest dimension, and batches and each unit's output by sample.
"""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.data_parallel.wrapping import choose_units
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.blocks import has_forward, require_classes
from shardwise.engines.modules.checks import refuse_overlapping_parameters
from shardwise.engines.modules.placement import materialise
from shardwise.engines.modules.replaced import replace
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.ranks.world import World
from shardwise.engines.training.transforms import recomputed_modules
from shardwise.engines.training.update import needs_closure, parameters_of
from shardwise.engines.xla.options import XlaOptions
from shardwise.engines.xla.recompiles import RecompileWatch

_INSTALL = 'pip install "shardwise[xla]" "torch==2.9.*"'


class XlaFullySharded(Parallelism):
    """`shard` gives whole tensors, because that is what they are to this process."""

    options_class = XlaOptions
    options: XlaOptions

    def __init__(self, name: str, options: XlaOptions, world: World) -> None:
        super().__init__(name, options, world)
        if world.size > 1:
            raise ShardwiseError(
                f"Under '{name}' one process drives all devices, and these are {world.size} ranks. "
                "Start one process, with devices=1 or world_size=1."
            )
        _require_torch_xla(name)
        from shardwise.engines.xla import modules, runtime

        self._modules, self._runtime = modules, runtime
        self.mesh = runtime.Mesh()
        if self.mesh.nodes > 1:
            raise ShardwiseError(
                f"'{name}' drives the devices of one node, and this slice has {self.mesh.nodes}. Use one node."
            )
        self._watch = RecompileWatch(runtime.compilations())
        #: Each with the hook that splits what its `load_state_dict` has brought in whole.
        self._optimizers: dict[Optimizer, RemovableHandle] = {}
        self._models: dict[nn.Module, RemovableHandle] = {}
        self._accumulating = False

    @property
    @override
    def device(self) -> torch.device:
        return self.mesh.device

    @override
    def check(self, model: nn.Module, earlier: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        if isinstance(self.options.wrap, list):
            require_classes([model, *earlier], self.options.wrap, "wrap")
        refuse_overlapping_parameters(model, self.name)
        for optimizer in optimizers:
            self._refuse_line_search(optimizer)
        for path, module in model.named_modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                raise ShardwiseError(
                    f"'{path}' has sparse gradients, which XLA lacks. Build it with sparse=False."
                )

    @override
    def wrap(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        for module in recomputed_modules(model, self.options, splits_forward=False):
            self._modules.Recomputed(module)
        # On the CPU, so the weights are those of every other engine.
        for _ in materialise(model, self.world):
            pass
        _move(model, lambda tensor: tensor.to(self.device))
        self.publish(list(model.parameters()))
        for module in model.modules():
            if isinstance(module, compat.BatchNorm):
                self._modules.UnbiasedVariance(module)
        for module in dict.fromkeys([*choose_units(model, self.options), *filter(has_forward, [model])]):
            self._modules.Unit(module, self.mesh)
        self._models[model] = model.register_load_state_dict_post_hook(_SplitAfterLoading(self.mesh))

    @override
    def unwrap(self, model: nn.Module, device: torch.device) -> None:
        self._models.pop(model).remove()
        parameters = set(model.parameters())
        for optimizer in [one for one in self._optimizers if not parameters.isdisjoint(parameters_of(one))]:
            self._optimizers.pop(optimizer).remove()
        _move(model, lambda tensor: tensor.cpu().to(device))

    @override
    def bind(self, optimizer: Optimizer) -> None:
        self._refuse_line_search(optimizer)
        if optimizer not in self._optimizers:
            hook = functools.partial(self._split_state, split=self.mesh.split_anew)
            self._optimizers[optimizer] = optimizer.register_load_state_dict_post_hook(hook)

    @override
    def adopt(self, parameters: Sequence[nn.Parameter]) -> None:
        for parameter in parameters:
            if parameter.device != self.device:
                # The user's code holds this very object, and `.data =` cannot change a tensor's backend.
                moved = nn.Parameter(parameter.detach().to(self.device), parameter.requires_grad)
                vars(moved).update(vars(parameter))
                torch.utils.swap_tensors(parameter, moved)

    @override
    def place_batch(self, batch: Any) -> Any:
        # An evaluation has no step, and its graph would grow with every batch.
        self._runtime.run_traced()
        batch = super().place_batch(batch)
        for tensor in compat.tree_leaves(dict(batch) if hasattr(batch, "keys") else batch):
            if isinstance(tensor, Tensor):
                self.mesh.split(tensor, self.mesh.batch_dim(tensor))
        return batch

    @override
    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        yield
        for model in self._models:
            for parameter in model.parameters():
                if parameter.grad is not None:
                    self.mesh.split(parameter.grad, self.mesh.weight_dim(parameter))
        # A lone backward shares its graph with the step. Microbatches in one graph would not save memory.
        if self._accumulating or not self.sync:
            self._runtime.run_traced()
        self._accumulating = True

    @override
    def update(self, optimizer: Optimizer, step: Callable[[], object]) -> None:
        self._split_state(optimizer, self.mesh.split)
        step()
        self._split_state(optimizer, self.mesh.split)
        self._runtime.run_traced()
        self._accumulating = False
        self._watch.after_step(self._runtime.compilations())

    @override
    def publish(self, parameters: Sequence[Tensor]) -> None:
        self.mesh.split_weights_anew(parameters)

    def _split_state(self, optimizer: Optimizer, split: Callable[[Tensor, int | None], None]) -> None:
        for parameter, state in optimizer.state.items():
            for value in state.values() if isinstance(parameter, Tensor) else ():
                if isinstance(value, Tensor) and (value.device, value.shape) == (
                    self.device,
                    parameter.shape,
                ):
                    split(value, self.mesh.weight_dim(value))

    def _refuse_line_search(self, optimizer: Optimizer) -> None:
        if needs_closure(optimizer):
            raise ShardwiseError(
                f"{type(optimizer).__name__} decides on the host what to compute next, so XLA would compile "
                "for ever. Use another optimizer, or engine 'ddp'."
            )


class _SplitAfterLoading:
    """An object that holds only the mesh, so that the model can still be copied."""

    def __init__(self, mesh: Any) -> None:
        self._mesh = mesh

    def __call__(self, model: nn.Module, _: object) -> None:
        self._mesh.split_weights_anew(model.parameters())


def _require_torch_xla(name: str) -> None:
    if importlib.util.find_spec("torch_xla") is None:
        raise ShardwiseError(f"Engine '{name}' needs torch_xla, which is not installed. Run: {_INSTALL}")
    try:
        importlib.import_module("torch_xla")
    except ImportError as error:
        raise ShardwiseError(
            f"torch_xla does not load beside torch {torch.__version__}: {error}. Both must be of one release. "
            f"Run: {_INSTALL}"
        ) from None


def _move(model: nn.Module, move: Callable[[Tensor], Tensor]) -> None:
    """`Module.to` would untie weights and leave optimizers with the old ones, as it changes the backend."""
    moved: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, old in [*compat.own_parameters(module).items(), *compat.own_buffers(module).items()]:
            if old is not None and old not in moved:
                new = move(old.detach())
                moved[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            if old is not None:
                setattr(module, name, moved[old])
    for old, new in moved.items():
        if isinstance(old, nn.Parameter):
            replace(old, new)
