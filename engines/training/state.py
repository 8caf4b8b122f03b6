"""The state of models and optimizers by name, as parts of whole tensors, and gathering those parts."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.quantized import is_quantized
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.sharding.shards import Box, Shard, as_bytes, is_composite, one_box
from shardwise.engines.training.shard_state import unmarked
from shardwise.engines.training.update import parameters_of, stored_state

Key = TypeVar("Key", bound=Hashable)

# Lockstep messages travel in the same group, under tag 0.
_TAG = 1


class PartOutline(NamedTuple):
    """A `Part` without its values. Each of its primary boxes is its offsets and its sizes."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    boxes: list[tuple[tuple[int, ...], tuple[int, ...]]]


@dataclasses.dataclass
class Part:
    """What this rank holds of one whole tensor. The boxes are live views: writing to them loads."""

    shape: torch.Size
    dtype: torch.dtype
    boxes: list[Box]
    #: The primary boxes of all ranks tile the tensor exactly once.
    primary: bool

    @classmethod
    def of(cls, tensor: Tensor, shard: Shard | None, values: Tensor | None = None) -> "Part":
        """The part of `tensor` in `shard`, or of something laid out like it whose local values are given."""
        if shard is None:
            return cls(tensor.shape, tensor.dtype if values is None else values.dtype, [], False)
        values = shard.values if values is None else values
        return cls(tensor.shape, values.dtype, shard.boxes(values), shard.primary)

    def outline(self) -> PartOutline:
        boxes = [(tuple(box.offsets), tuple(box.values.shape)) for box in self.boxes if self.primary]
        return PartOutline(self.dtype, tuple(self.shape), boxes)


def tiles(shape: Sequence[int], boxes: Iterable[tuple[Sequence[int], Sequence[int]]]) -> bool:
    """Whether boxes, each given by its offsets and sizes, hold every element exactly once.

    A box is the signed sum of the orthants that start at its corners, and two such sums are equal only if all
    their terms are. So this takes time in proportion to the boxes, and not to their pairs.
    """
    corners: collections.Counter[tuple[int, ...]] = collections.Counter()
    for offsets, sizes in boxes:
        if not len(offsets) == len(sizes) == len(shape):
            return False
        sides = list(zip(offsets, sizes, shape, strict=True))
        if not all(0 <= at <= at + size <= length for at, size, length in sides):
            return False
        ends = [[end for end in [(at, 1), (at + size, -1)] if end[0] < length] for at, size, length in sides]
        for corner in itertools.product(*ends):
            corners[tuple(at for at, _ in corner)] += math.prod(sign for _, sign in corner)
    expected = {(0,) * len(shape): 1} if all(shape) else {}
    return {corner: count for corner, count in corners.items() if count} == expected


def model_parts(model: nn.Module, parallelism: Parallelism) -> dict[str, Any]:
    """The state_dict with plain keys and a `Part` for each dense tensor. Tied keys share one `Part`."""
    parallelism.masters.absorb(model.parameters())
    state = compat.uncompiled(model).state_dict(keep_vars=True)
    parts: dict[int, Part] = {}
    named: dict[str, Any] = collections.OrderedDict()
    for key, value in state.items():
        if isinstance(value, Tensor) and value.layout == torch.strided:
            if id(value) not in parts:
                part = parts[id(value)] = Part.of(value, parallelism.shard(value))
                part.dtype = parallelism.masters.dtype(value)
            value = parts[id(value)]
        named[compat.plain_key(key)] = value
    vars(named).update(vars(state))  # the modules' versions, which loading reads
    return named


def optimizer_parts(optimizer: Optimizer, parallelism: Parallelism) -> dict[tuple[int, str], Any]:
    """The state that this rank holds, by the parameter's position in the optimizer and the state's name.

    Tensors are `Part`s. Other values are listed only by the rank that speaks for the parameter.
    """
    parts: dict[tuple[int, str], Any] = {}
    for index, parameter in enumerate(parameters_of(optimizer)):
        entry, shard = stored_state(optimizer).get(parameter), parallelism.state_shard(parameter)
        if not entry or shard is None:
            continue
        for name, value in entry.items():
            if isinstance(part := state_part(parameter, shard, value), Part) or shard.leads:
                parts[index, name] = part
    return parts


def state_part(parameter: Tensor, shard: Shard, value: Any) -> Any:
    """One value of the state that this rank holds: a `Part` for a dense tensor, and else the value itself."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or is_composite(value):
        return value
    if not shard.whole and value.shape == shard.values.shape:
        return Part.of(parameter, shard, value)
    return Part(value.shape, value.dtype, one_box(value), shard.leads)


def on_cpu(value: Any) -> Any:
    """With a copy of each tensor in it."""
    return compat.tree_map(lambda one: one.to("cpu", copy=True) if isinstance(one, Tensor) else one, value)


def local_state(parameter: Tensor, shard: Shard, entry: Mapping[str, Any]) -> dict[str, Any]:
    """This rank's share of one parameter's whole optimizer state."""
    state = dict(entry)
    for name, value in entry.items():
        if is_per_element(value, parameter):
            state[name] = shard.take(value)
            if shard.values.dtype != parameter.dtype and value.is_floating_point():  # of a master
                state[name] = state[name].to(shard.values.dtype)
        elif isinstance(value, Tensor) and name != "step":  # which torch keeps on the CPU
            state[name] = value.to(shard.values.device)
    return state


def is_per_element(value: Any, parameter: Tensor) -> bool:
    """Whether a whole state tensor is sharded along with its parameter. A 0-dim parameter never is."""
    dense = isinstance(value, Tensor) and value.layout == torch.strided and not is_composite(value)
    return dense and value.ndim > 0 and value.shape == parameter.shape


def full_state_dict(model: nn.Module, parallelism: Parallelism, dtype: torch.dtype | None) -> dict[str, Any]:
    parts = model_parts(model, parallelism)
    named = model.named_parameters(remove_duplicate=False)
    weights = {compat.plain_key(name) for name, parameter in named if not is_quantized(parameter)}
    for key, part in parts.items() if dtype is not None else ():
        if key in weights and part.dtype.is_floating_point:
            part.dtype = dtype
    return gather_named(parts, parallelism, "full_state_dict")


def gather_named(parts: dict[str, Any], parallelism: Parallelism, activity: str) -> dict[str, Any]:
    """`model_parts` made whole on rank 0, in place. Empty on the other ranks."""
    first_keys = {id(part): key for key, part in reversed(parts.items()) if isinstance(part, Part)}
    whole = gather({key: parts[key] for key in first_keys.values()}, parallelism, activity)
    if parallelism.world.rank != 0:
        return {}
    parts.update({key: whole[first_keys[id(part)]] for key, part in parts.items() if isinstance(part, Part)})
    return parts


def full_optimizer_state_dict(
    optimizer: Optimizer, parallelism: Parallelism, *, everywhere: bool
) -> dict[str, Any]:
    activity = "full_optimizer_state_dict"
    whole = gather(optimizer_parts(optimizer, parallelism), parallelism, activity)
    if everywhere:
        whole = parallelism.world.lockstep.broadcast(activity, whole)
    elif parallelism.world.rank != 0:
        return {}
    state: dict[Any, Any] = {
        key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)
    }
    for (index, name), value in sorted(whole.items(), key=lambda item: item[0][0]):
        state.setdefault(index, {})[name] = value
    return {"state": state, "param_groups": unmarked(optimizer.state_dict())["param_groups"]}


def gather(parts: Mapping[Key, Any], parallelism: Parallelism, activity: str) -> dict[Key, Any]:
    """New CPU tensors for the `Part`s that any rank lists, and their other values, on rank 0.

    One box is in transit at a time, so no other rank needs more memory than its own parts.
    """
    world = parallelism.world
    outlines = {
        key: part.outline() if isinstance(part, Part) else on_cpu(part)
        for key, part in parts.items()
        if world.rank == 0 or not isinstance(part, Part) or part.primary
    }
    everyones = world.lockstep.gather_to(activity, outlines)
    if gap := world.lockstep.broadcast(activity, _first_gap(everyones or [])):
        raise ShardwiseError(
            f"{activity} cannot make {gap} whole: the ranks together do not hold each of its elements once. "
            "All ranks must pass the same objects, and change their tensors and state alike."
        )
    whole: dict[Key, Any] = {}
    with world.waiting(activity):
        for rank, listed in [(world.rank, outlines)] if everyones is None else enumerate(everyones):
            for key, outline in listed.items():
                if not isinstance(outline, PartOutline):
                    whole.setdefault(key, outline)
                    continue
                if world.rank == 0 and key not in whole:
                    whole[key] = torch.empty(outline.shape, dtype=outline.dtype, device="cpu")
                for position, (offsets, shape) in enumerate(outline.boxes):
                    if rank == world.rank:
                        values = parts[key].boxes[position].values.to(outline.dtype)
                    else:
                        values = torch.empty(shape, dtype=outline.dtype, device="cpu")
                    if rank != 0 and values.numel():
                        _move_to_rank_zero(values, rank, world.lockstep.group)
                    if world.rank == 0:
                        Box(offsets, values).within(whole[key]).copy_(values.detach())
    return whole if world.rank == 0 else {}


def _first_gap(everyones: Sequence[Mapping[Any, Any]]) -> str | None:
    """The key of a tensor for which the ranks' boxes would leave some elements uninitialised."""
    outlines = collections.defaultdict(list)
    for key, outline in itertools.chain.from_iterable(listed.items() for listed in everyones):
        if isinstance(outline, PartOutline):
            outlines[key].append(outline)
    for key, held in outlines.items():
        if not tiles(held[0].shape, {box for outline in held for box in outline.boxes}):
            return repr(key)
    return None


def _move_to_rank_zero(values: Tensor, source: int, group: dist.ProcessGroup | None) -> None:
    raw = as_bytes(values.cpu())
    if dist.get_rank() == source:
        dist.send(raw, 0, group=group, tag=_TAG)
    else:
        dist.recv(raw, source, group=group, tag=_TAG)
