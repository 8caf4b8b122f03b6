"""Splits single layers over neighbouring ranks, with `torch.distributed.tensor.parallel`."""

import dataclasses
import fnmatch
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.collectives.lockstep import digest
from shardwise.engines.errors import ConfigError, ShardwiseError, suggest
from shardwise.engines.modules.replaced import replace
from shardwise.engines.options import Checked, Options, option
from shardwise.engines.ranks.grid import Grid
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.shards import dtensor_shard, is_dtensor, local

Style = Literal["colwise", "rowwise", "colwise_gather"]


@dataclasses.dataclass(kw_only=True)
class TensorParallelOptions(Checked):
    size: int = option(1, "The ranks that share each planned layer.", above=0)
    plan: dict[str, Style] = dataclasses.field(
        default_factory=dict,
        metadata={"description": "For module names, with * for any one part of a name, how to split them."},
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size > 1 and not self.plan:
            raise ConfigError(
                "tensor_parallel needs a plan, such as {'*.up': 'colwise', '*.down': 'rowwise'}."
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

    def connect(self, make_mesh: Callable[[], Any]) -> None:
        """All ranks must call, also one whose stage has no layer to split."""
        if self._mesh is None:
            self._mesh = make_mesh()
            self._lockstep = self._world.lockstep_of(self._grid.groups("tensor"))

    def choose(self, model: nn.Module) -> dict[nn.Module, Style]:
        """The layers of the plan. Refuses a plan that does not fit."""
        modules = {compat.plain_key(name): module for name, module in model.named_modules()}
        chosen: dict[nn.Module, Style] = {}
        for pattern, style in self._options.plan.items():
            names = [name for name in modules if _matches(pattern, name)]
            if not names:
                layers = [
                    name for name, module in modules.items() if isinstance(module, nn.Linear | nn.Embedding)
                ]
                raise ConfigError(
                    f"tensor_parallel.plan: no module matches '{pattern}'. {suggest(pattern, layers[:12])}"
                )
            for name in names:
                self._check_layer(model, name, modules[name], style)
                chosen[modules[name]] = style
        return chosen

    def split(self, layer: nn.Module, style: Style) -> None:
        """The layer must hold the same weights on all ranks of the group."""
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        from shardwise.engines.tensor_parallel.split_activation import as_dtensor, settled

        styles = {
            "colwise": ColwiseParallel(use_local_output=False),
            "colwise_gather": ColwiseParallel(output_layouts=Replicate()),
            "rowwise": RowwiseParallel(input_layouts=Replicate()),
        }
        before = dict(layer.named_parameters())
        parallelize_module(layer, self._mesh, styles[style], src_data_rank=None)
        for name, parameter in layer.named_parameters():
            parameter.requires_grad_(before[name].requires_grad)
            replace(before[name], parameter)
        layer.register_forward_pre_hook(lambda _, args: tuple(map(as_dtensor, args)), prepend=True)
        layer.register_forward_hook(lambda _, args, output: settled(output))
        layer.register_load_state_dict_pre_hook(_accept_whole_tensors)

    def is_primary(self, tensor: Tensor) -> bool:
        """Whether this rank of the tensor group counts its copy or shard."""
        spread: Any = tensor
        is_split = is_dtensor(tensor) and spread.device_mesh.mesh_dim_names[-1].startswith("tensor")
        return (is_split and not spread.placements[-1].is_replicate()) or self._is_first

    def share_randomness(self) -> None:
        """Layers that are not split run on every rank of the group, and must drop the same units."""
        lockstep, device = self._lockstep, self._world.device
        states = [
            torch.get_rng_state(),
            *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else []),
        ]
        mark = digest(b"".join(state.numpy().tobytes() for state in states))
        if len(set(lockstep.exchange("forward", mark))) > 1:
            states = lockstep.broadcast("forward", states)
            torch.set_rng_state(states[0])
            for state in states[1:]:
                torch.cuda.set_rng_state(state, device)

    def _check_layer(self, model: nn.Module, name: str, layer: nn.Module, style: Style) -> None:
        if not isinstance(layer, nn.Linear | nn.Embedding):
            raise ConfigError(
                f"tensor_parallel.plan: '{name}' is a {type(layer).__name__}, and only Linear and Embedding layers "
                "can be split. Name the layers inside it."
            )
        if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention):
            raise ConfigError(f"tensor_parallel.plan: MultiheadAttention never calls '{name}'. Leave it out.")
        length = layer.weight.shape[(style == "rowwise") == isinstance(layer, nn.Linear)]
        if length % self._options.size:
            raise ConfigError(
                f"tensor_parallel.size={self._options.size} does not divide the {length} features of '{name}'. "
                "Choose a size that does, or leave the layer out."
            )
        users = [
            path
            for path, module in model.named_modules()
            if any(p is layer.weight for p in module.parameters(False))
        ]
        if len(users) > 1:
            raise ShardwiseError(
                f"'{users[0]}' and '{users[1]}' share a weight, which splitting would untie. "
                "Leave both out of tensor_parallel.plan."
            )


def _matches(pattern: str, name: str) -> bool:
    """Part by part, from the end, so that `mlp.up` finds that layer in every block."""
    wanted, parts = pattern.split("."), name.split(".")
    return len(wanted) <= len(parts) and all(map(fnmatch.fnmatchcase, parts[-len(wanted) :], wanted))


def _accept_whole_tensors(layer: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, parameter in layer.named_parameters():
        whole = state.get(prefix + name)
        is_plain_dtensor = (
            type(parameter).__name__ == "DTensor"
        )  # those of fsdp take whole tensors themselves
        if is_plain_dtensor and type(whole) is Tensor and whole.shape == parameter.shape:
            shard = dtensor_shard(parameter, primary=False)
            state[prefix + name] = compat.dtensor_like(
                shard.take(whole) if shard else local(parameter), parameter
            )
