"""One process traces the step of one plain model, and XLA's compiler spreads it over all devices.

So there is no collective to call here. The engine only says how tensors are laid out: weights, gradients and
optimizer state along their longest dimension, and batches and each unit's output by sample.
"""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.data_parallel.options import WrapOptions
from shardwise.engines.data_parallel.wrapping import choose_units
from shardwise.engines.errors import ConfigError, ShardwiseError
from shardwise.engines.modules.blocks import has_forward, require_classes
from shardwise.engines.modules.checks import refuse_overlapping_parameters
from shardwise.engines.modules.placement import materialise, tensors_of
from shardwise.engines.modules.replaced import Places, swap_in
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.ranks.world import World
from shardwise.engines.training.transforms import recomputed_modules
from shardwise.engines.training.update import needs_closure, parameters_of

_INSTALL = 'pip install "shardwise[xla]" "torch==2.9.*"'
_WINDOW = 12
# Two optimizers compile in their first two steps each, and an epoch's end in a few more.
_TOO_MANY = 8
_MEANINGLESS = {
    "compile": "XLA compiles every step anyway",
    "chunked_loss": "XLA's compiler decides which tensors exist",
    "bucket_mb": "XLA's compiler groups the collectives",
    "reduce_dtype": "XLA's compiler places the reductions",
    "device": "the variable PJRT_DEVICE chooses the devices",
}


@dataclasses.dataclass(kw_only=True)
class XlaOptions(WrapOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision == "fp16":
            raise ConfigError(
                "Option 'precision' cannot be 'fp16' under 'xla_fsdp': TPUs have no fp16, and the overflow "
                "check would cut every step's graph in two. Use precision='bf16'."
            )
        for field in dataclasses.fields(self):
            if field.name in _MEANINGLESS and getattr(self, field.name) != field.default:
                raise ConfigError(
                    f"Option '{field.name}' has no meaning under 'xla_fsdp', where "
                    f"{_MEANINGLESS[field.name]}. Remove it."
                )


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
        self._watch = _RecompileWatch(runtime.compilations())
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
            self._modules.RecomputedInGraph(module)
        # On the CPU, so the weights are those of every other engine.
        for _ in materialise(model, self.world):
            pass
        _move(model, lambda tensor: tensor.to(self.device))
        self.publish(list(model.parameters()))
        for module in model.modules():
            if isinstance(module, compat.BatchNorm):
                self._modules.UnbiasedVariance(module)
        for module in dict.fromkeys([*choose_units(model, self.options), *filter(has_forward, [model])]):
            self._modules.AnnotatedUnit(module, self.mesh)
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
                swap_in(parameter, parameter.detach().to(self.device))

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
                if (
                    isinstance(value, Tensor)
                    and value.device == self.device
                    and value.shape == parameter.shape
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
    places = Places(model)
    for tensor in tensors_of(model):
        places.substitute(tensor, move(tensor.detach()))


class _RecompileWatch:
    """Notices that the traced graph never settles, which makes training many times slower and raises nothing."""

    def __init__(self, compilations: int) -> None:
        self._compilations = compilations
        self._recent: collections.deque[bool] = collections.deque(maxlen=_WINDOW)
        self._warned = False

    def after_step(self, compilations: int) -> None:
        """`compilations` is the number so far."""
        self._recent.append(compilations > self._compilations)
        self._compilations = compilations
        if sum(self._recent) >= _TOO_MANY and not self._warned:
            self._warned = True
            warnings.warn(
                f"XLA compiled a new graph in {sum(self._recent)} of the last {len(self._recent)} steps, which "
                "takes far longer than running them. Likely causes: batches whose size or length changes (pad "
                "them to a few fixed shapes), shapes that depend on values (boolean masks, nonzero, unique), "
                "control flow or an index that depends on the step, and hooks that are added in every step. "
                "PT_XLA_DEBUG_LEVEL=2 prints where each graph was cut.",
                stacklevel=2,
            )
