"""Splits single layers over neighbouring ranks, as DTensors."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.data.fingerprints import fingerprint
from shardwise.engines.modules.blocks import repeated_blocks
from shardwise.engines.modules.overrides import ForwardOverride, overrides_of
from shardwise.engines.modules.replaced import replace
from shardwise.engines.options import Checked, Options, option
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.ranks import randomness
from shardwise.engines.ranks.grid import Grid
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.shards import is_dtensor
from shardwise.engines.tensor_parallel.copies import follow_first_gradients
from shardwise.engines.tensor_parallel.plan import Style, choose_layers, split_dims, what_stays_whole

__all__ = ["ComposableOptions", "Style", "TensorParallel", "TensorParallelOptions"]


@dataclasses.dataclass(kw_only=True)
class TensorParallelOptions(Checked):
    size: int = option(1, "The ranks that share each planned layer.", above=0)
    plan: dict[str, Style] = dataclasses.field(
        default_factory=dict,
        metadata={"description": "For module names, with * for any one part of a name, how to split them."},
    )


@dataclasses.dataclass(kw_only=True)
class ComposableOptions(Options):
    """The options of the engines that compose with tensor parallelism."""

    tensor_parallel: TensorParallelOptions | None = option(None, "Split the planned layers over ranks.")


class TensorParallel:
    """A column-wise layer returns a `SplitActivation`, and a row-wise one a plain tensor.

    So whatever happens between them, such as cutting a fused projection into heads, keeps the meaning that it
    has on the whole tensor, where local slices would silently change it.
    """

    def __init__(self, options: TensorParallelOptions, grid: Grid, world: World) -> None:
        self._options, self._grid, self._world = options, grid, world
        self._mesh: Any = None
        self._is_first = grid.index("tensor") == 0
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def connect(self, make_mesh: Callable[[], Any]) -> None:
        """All ranks must call, also one whose stage has no layer to split."""
        from shardwise.engines.compat.dtensor import forget_groups, keep_random_state_local, never_traced
        from shardwise.engines.tensor_parallel.split_activation import SplitActivation
        from shardwise.engines.tensor_parallel.split_parameter import SplitParameter

        if self._mesh is None:
            self._mesh = make_mesh()
            self._lockstep = self._world.lockstep_of(self._grid.groups("tensor"))
            self._group = self._world.collectives(self._grid.groups("tensor"))
            keep_random_state_local(self._mesh)
            never_traced(SplitActivation)
            never_traced(SplitParameter)
            weakref.finalize(self, forget_groups, self._mesh).atexit = False

    def choose(self, model: nn.Module) -> dict[nn.Module, Style]:
        """The layers of the plan. Refuses a plan that does not fit, and warns if much stays whole."""
        layers = choose_layers(model, self._options.plan, self._options.size)
        if model not in self._seen and self._world.rank == 0:
            self._seen.add(model)
            text, is_much = what_stays_whole(model, layers, is_own_plan=not self._options.plan)
            if is_much:
                warnings.warn(text, stacklevel=1)
        return layers

    def split(self, layer: nn.Module, style: Style) -> None:
        """The layer must hold the same weights on all ranks of the group."""
        from torch.distributed.tensor import Replicate, Shard

        from shardwise.engines.tensor_parallel.split_parameter import SplitParameter

        table, dims = compat.own_parameters(layer), split_dims(layer, style)
        for name in ("weight", "bias"):
            if (whole := table.get(name)) is not None:
                placement = Shard(dims[name]) if name in dims else Replicate()
                table[name] = SplitParameter.of(whole, self._mesh, placement, self._lockstep)
                replace(whole, table[name])
        _SplitForward(layer, style)

    def guard_entries(self, model: nn.Module, before_forward: Callable[[Any], None]) -> None:
        """Call `before_forward` with the arguments of each outermost forward that leads to split layers.

        That need not be the model's own: `generate` and a framework's training step call the modules inside.
        """
        in_blocks = {inner for block in repeated_blocks(model) for inner in block.modules()} - {model}
        entry = _OutermostForward(before_forward)
        for module in model.modules():
            if module is model or (module not in in_blocks and any(map(_is_split, module.modules()))):
                module.register_forward_pre_hook(entry.enter, with_kwargs=True, prepend=True)
                module.register_forward_hook(entry.leave, always_call=True)
        self.share_randomness()

    @staticmethod
    def splits(tensor: Any) -> bool:
        """Whether it belongs to a split layer."""
        return is_dtensor(tensor) and tensor.device_mesh.mesh_dim_names[-1].startswith("tensor")

    def is_primary(self, tensor: Tensor) -> bool:
        """Whether this rank of the tensor group counts its copy or shard."""
        return self._is_first or not _is_copied(tensor)

    def equalise_gradients(self, parameters: Sequence[Tensor], parallelism: Parallelism) -> None:
        """Each rank of the group computes the gradients of what is not split, and a GPU's kernels may not repeat."""
        follow_first_gradients(list(filter(_is_copied, parameters)), self._group, parallelism)

    def share_randomness(self) -> None:
        """Layers that are not split run on every rank of the group, and must drop the same units."""
        lockstep, device = self._lockstep, self._world.device
        state = randomness.capture(device)
        if not lockstep.same("forward", fingerprint(state)):
            randomness.restore(lockstep.broadcast("forward", state), device)


class _SplitForward(ForwardOverride):
    """The layer's own forward, on an input that is laid out for its weight."""

    def __init__(self, layer: nn.Module, style: Style) -> None:
        super().__init__(layer)
        self._style = style

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from shardwise.engines.tensor_parallel.split_activation import run_layer

        return run_layer(self.module, self._style, self.__wrapped__, args, kwargs)


class _OutermostForward:
    def __init__(self, before_forward: Callable[[Any], None] | None = None) -> None:
        self._before_forward = before_forward
        self._outermost: nn.Module | None = None

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._before_forward is not None and self._outermost is None and not compat.in_backward():
            self._outermost = module
            self._before_forward((args, kwargs))

    def leave(self, module: nn.Module, *_: object) -> None:
        if module is self._outermost:
            self._outermost = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is whole, and needs no other rank."""
        return _OutermostForward, ()


def _is_copied(tensor: Any) -> bool:
    """Whether all ranks of a tensor group hold the same of it."""
    return not TensorParallel.splits(tensor) or tensor.placements[-1].is_replicate()


def _is_split(module: nn.Module) -> bool:
    return any(isinstance(one, _SplitForward) for one in overrides_of(module))
