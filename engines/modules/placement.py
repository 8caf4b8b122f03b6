"""Puts rank 0's weights on every rank's device, and creates those of a model built on the meta device."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.shards import is_dtensor, local


def place(model: nn.Module, world: World) -> None:
    """The whole model, on every rank."""
    for _ in materialise(model, world):
        pass
    start_from_rank_zero(tensors_of(model), world)
    model.to(world.device)  # moves nothing now, but lets an RNN flatten its weights


def tensors_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def start_from_rank_zero(tensors: Iterable[Tensor], world: World) -> None:
    tensors = [tensor for tensor in tensors if tensor.layout == torch.strided and not is_dtensor(tensor)]
    for tensor in tensors:
        # A launcher that pickles with torch.multiprocessing leaves all ranks with one storage.
        shared = tensor.device.type == "cpu" and tensor.is_shared() and world.size > 1
        tensor.data = tensor.data.to(world.device, copy=shared)
    world.collectives().broadcast_(sorted(tensors, key=lambda tensor: str(tensor.dtype)))


def materialise(model: nn.Module, world: World) -> Iterator[nn.Module]:
    """Yield every module, children first, once its meta tensors are allocated and initialised.

    The caller may shard or drop a module that it was given, so that no rank ever holds the whole model.
    Initialisers run in the order of construction, on rank 0's random numbers, so the weights depend on
    neither the engine nor the number of ranks.
    """
    modules = list(_children_first(model))
    new = {
        module: names
        for module in modules
        if (names := [name for name, tensor in own_tensors(module) if tensor.is_meta])
    }
    if not new:
        yield from modules
        return
    # Transformers models initialise from the top, with a method that takes one module at a time.
    initialise: Callable[[nn.Module], object] | None = getattr(model, "_init_weights", None)
    has_new_below = {module for module in modules if any(inner in new for inner in module.modules())}
    with _rank_zero_randomness(world):
        for module in modules:
            with torch.no_grad():
                for _, tensor in own_tensors(module):
                    if tensor.is_meta:
                        _allocate(tensor, world.device)
                # A module that mixes loaded and meta children must not draw the loaded ones again.
                if module in new or (module in has_new_below and _all_new(module, new)):
                    for method in ("reset_parameters", "_reset_parameters"):
                        if callable(reset := getattr(module, method, None)):
                            reset()
                            break
                    if initialise is not None:
                        initialise(module)
            yield module
    _require_initialised(model, new, world)


def _all_new(module: nn.Module, new: dict[nn.Module, list[str]]) -> bool:
    return all(inner in new or not list(inner.parameters(recurse=False)) for inner in module.modules())


def _children_first(model: nn.Module) -> Iterable[nn.Module]:
    below = itertools.chain.from_iterable(map(_children_first, model.children()))
    return dict.fromkeys([*below, model])


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _allocate(tensor: Tensor, device: torch.device) -> None:
    """In place, so that ties and optimizers keep pointing at it. NaN marks what no initialiser reaches."""
    real = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device=device)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)


@contextlib.contextmanager
def _rank_zero_randomness(world: World) -> Iterator[None]:
    cuda = [world.device] if world.device.type == "cuda" else []
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, cuda)]
    states = world.lockstep.broadcast("prepare", states)
    with torch.random.fork_rng(cuda, enabled=world.rank != 0):
        torch.set_rng_state(states[0])
        for device in cuda:
            torch.cuda.set_rng_state(states[1], device)
        yield


def _require_initialised(model: nn.Module, new: dict[nn.Module, list[str]], world: World) -> None:
    missed = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name in new.get(module, ())
        if not (values := local(getattr(module, name))).is_meta and values.isnan().any()
    ]
    for names in world.lockstep.gather("prepare", missed):
        if names:
            raise ShardwiseError(
                f"'{names[0]}' was built on the meta device and nothing initialises it. Give its module a "
                "reset_parameters() method that does, or build it on a real device."
            )
