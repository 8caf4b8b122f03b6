"""Puts rank 0's weights on every rank's device, and creates those of a model built on the meta device."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines.collectives.base import even_sizes, segments
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules import adapters, heap, quantized
from shardwise.engines.modules.masters import Masters, narrowed
from shardwise.engines.modules.replaced import swap_in
from shardwise.engines.options import Options
from shardwise.engines.precision import DTYPES
from shardwise.engines.ranks import randomness
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.observer import Observer
from shardwise.engines.sharding.proxy import Operation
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


def materialise(
    model: nn.Module, world: World, around: contextlib.AbstractContextManager[Any] | None = None
) -> Iterator[nn.Module]:
    """Yield every module, children first, once its meta tensors are allocated and initialised.

    The caller may shard or drop a module that it was given, so that no rank ever holds the whole model.
    Initialisers run in the order of construction, on rank 0's random numbers, so the weights depend on
    neither the engine nor the number of ranks. `around` is entered for each module's.
    """
    _rebuild_buffers(model)
    modules = list(_children_first(model))
    new = {
        module: names
        for module in modules
        if (names := [name for name, tensor in own_tensors(module) if tensor.is_meta])
        and not quantized.is_layer(module)
    }
    placed = (quantized.place(module, world) for module in modules)
    if not new:
        yield from placed
        return
    initialisers, adapter_configs = _initialisers(model), _adapter_configs(model)
    has_new_below = {module for module in modules if any(inner in new for inner in module.modules())}
    with _rank_zero_randomness(world):
        for module in placed:
            with torch.no_grad(), around or contextlib.nullcontext():
                for _, tensor in own_tensors(module):
                    if tensor.is_meta:
                        _allocate(tensor, world.device)
                if adapters.wrapped(module) is not None:
                    if module in has_new_below:
                        is_new = functools.partial(_is_new, module, new)
                        adapters.initialise_adapter(module, adapter_configs, is_new)
                # A module that mixes loaded and meta children must not draw the loaded ones again.
                elif module in new or (module in has_new_below and _all_new(module, new)):
                    for method in ("reset_parameters", "_reset_parameters"):
                        if callable(reset := getattr(module, method, None)):
                            reset()
                            break
                    if module in initialisers:
                        # It goes by its children's names and classes, and would draw a lora_B again.
                        with adapters.hidden(module) if adapter_configs else contextlib.nullcontext():
                            initialisers[module](module)
            yield module
            if world.device.type == "cpu" and module in has_new_below and module not in new:
                heap.return_freed_memory()
    _require_initialised(model, new, world)


def _rebuild_buffers(model: nn.Module) -> None:
    """transformers 4 computes buffers, such as rotary frequencies and position ids, only in constructors."""
    owners: Iterable[Any] = filter(adapters.is_transformers_model, model.modules())
    for owner in owners:
        empty = {name for name, buffer in owner.named_buffers() if buffer.is_meta}
        if empty and sys.modules["transformers"].__version__.startswith("4."):
            register: Any = nn.modules.module.register_module_parameter_registration_hook  # typed wrongly
            without_weights = register(
                lambda module, name, one: one if one.is_meta else nn.Parameter(one.to("meta"), False)
            )
            with without_weights, torch.device("cpu"), torch.random.fork_rng([]):
                built = dict(type(owner)(owner.config).named_buffers())
            for name in empty & built.keys():
                path, _, own = name.rpartition(".")
                setattr(owner.get_submodule(path), own, built[name])


def _initialisers(model: nn.Module) -> dict[nn.Module, Callable[[nn.Module], object]]:
    """A transformers model initialises the modules in it, one at a time, up to the next such model."""
    found: dict[nn.Module, Any] = {}
    for owner in model.modules():
        if (owner is model or adapters.is_transformers_model(owner)) and hasattr(owner, "_init_weights"):
            found |= dict.fromkeys(owner.modules(), owner._init_weights)
    return found


def _adapter_configs(model: nn.Module) -> dict[str, Any]:
    return {
        name: one for inner in model.modules() for name, one in vars(inner).get("peft_config", {}).items()
    }


def _is_new(module: nn.Module, new: dict[nn.Module, list[str]], tensor: Tensor) -> bool:
    return any(getattr(inner, name) is tensor for inner in module.modules() for name in new.get(inner, ()))


def _all_new(module: nn.Module, new: dict[nn.Module, list[str]]) -> bool:
    return all(inner in new or not list(inner.parameters(recurse=False)) for inner in module.modules())


def _children_first(model: nn.Module) -> Iterable[nn.Module]:
    below = itertools.chain.from_iterable(map(_children_first, model.children()))
    return dict.fromkeys([*below, model])


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _allocate(tensor: Tensor, device: torch.device) -> None:
    """NaN marks what no initialiser reaches."""
    swap_in(tensor, torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device=device))
    vars(tensor).pop("_is_hf_initialized", None)  # transformers' initialisers would pass over it


def _rank_zero_randomness(world: World) -> contextlib.AbstractContextManager[None]:
    """Rank 0's generators move on, as one process's would. The other ranks' return to where they were."""
    state = world.lockstep.broadcast("prepare", randomness.capture(world.device, only_torch=True))
    return contextlib.nullcontext() if world.rank == 0 else randomness.replaying(state, world.device)


def _require_initialised(model: nn.Module, new: dict[nn.Module, list[str]], world: World) -> None:
    """transformers leaves some weights for a folder to fill, such as CLIP's scale. They have until their use."""
    missed = [
        (path, name)
        for path, module in model.named_modules()
        for name in new.get(module, ())
        if _is_unfilled(getattr(module, name))
    ]
    missed = world.lockstep.reduce("prepare", missed, lambda ours, theirs: list(dict.fromkeys(ours + theirs)))
    pretrained = {
        inner for one in filter(adapters.is_transformers_model, model.modules()) for inner in one.modules()
    }
    for path, name in missed:
        module, key = model.get_submodule(path), f"{path}.{name}".lstrip(".")
        if module not in pretrained or not isinstance(getattr(module, name), nn.Parameter):
            raise ShardwiseError(
                f"'{key}' was built on the meta device and nothing initialises it. Give its module a "
                "reset_parameters() method that does, or build it on a real device."
            )
        _AwaitsLoad(module, name, key)


def _is_unfilled(tensor: Tensor) -> bool:
    return not (values := local(tensor)).is_meta and bool(values.isnan().any())


class _AwaitsLoad:
    """A hook that refuses a module's forward while one of its parameters has no values, and then goes."""

    def __init__(self, module: nn.Module, name: str, key: str) -> None:
        self._name, self._key = name, key
        self._handle = module.register_forward_pre_hook(self, prepend=True)

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        if _is_unfilled(getattr(module, self._name)):
            raise ShardwiseError(
                f"'{self._key}' was built on the meta device, and its model does not initialise it. Fill it "
                "with engine.load(folder, model=model), or build the model on a real device."
            )
        self._handle.remove()


def place_narrowed(model: nn.Module, world: World, options: Options, masters: Masters) -> None:
    """As `place` and `masters.narrow`, one module at a time, so that no device ever holds all weights in fp32.

    Which rank will have which master is not known yet. So each keeps an even part of every weight's exact values, and
    `Masters.cut` gathers them again, one weight at a time.
    """
    narrow, exact = DTYPES[options.precision], dict[Tensor, _Scattered]()
    home = torch.device("cpu") if getattr(options, "cpu_offload", False) else world.device
    cast = {one for one in narrowed(model, options) if one.dtype != narrow and one not in masters.narrowed}
    for module in materialise(model, world, Observer(functools.partial(_widen, exact))):
        for parameter in [one for one in module.parameters() if one in cast and one not in exact]:
            start_from_rank_zero([parameter], world)
            exact[parameter] = _Scattered(parameter.data, world, home)
            parameter.data = parameter.data.to(narrow)
    start_from_rank_zero([one for one in tensors_of(model) if one not in exact], world)
    for one, scattered in exact.items():
        masters.add(one, scattered.dtype, scattered.gather)
    model.to(world.device)


class _Scattered:
    """A tensor of which each rank keeps a part."""

    def __init__(self, whole: Tensor, world: World, home: torch.device) -> None:
        self.dtype, self._shape, self._ranks = whole.dtype, whole.shape, world.collectives()
        self._sizes = even_sizes(whole.numel(), self._ranks.size)
        self._own = segments(whole.reshape(-1), self._sizes)[self._ranks.rank].to(home, copy=True)

    def gather(self) -> Tensor:
        """All ranks must call."""
        flat = torch.empty(sum(self._sizes), dtype=self.dtype, device=self._ranks.device)
        segments(flat, self._sizes)[self._ranks.rank].copy_(self._own)
        if flat.numel():
            self._ranks.start_all_gather(flat, self._sizes)()
        return flat.view(self._shape)


def _widen(exact: dict[Tensor, _Scattered], operation: Operation) -> None:
    """An initialiser may come back to the weights of its module's children, and must find them as they were."""
    for tensor in operation.tensors:
        if (scattered := exact.pop(tensor, None)) is not None:
            tensor.data = torch.empty_like(tensor, dtype=scattered.dtype).copy_(scattered.gather())
