"""Where each parameter's weight, gradient and optimizer state lie. Pure: it reads shapes and allocates nothing.

The data-parallel ranks form two axes. Along `shard` they hold one copy of whatever is sharded, and along
`replicate` they hold the same. A `Scheme` says which of the three are sharded, and `lay_out` turns that into a
`Layout` for each parameter and the `FlatBuffer`s in which they travel. The reducer, the gatherer and the planner
all read these records. Experts are split over a third axis, `expert`, which takes its ranks from those two.
"""

import dataclasses
import itertools
import math
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines.data_parallel.options import (
    FullyShardedOptions,
    OffloadOptions,
    expert_size,
    split_layers,
    tensor_size,
)
from shardwise.engines.data_parallel.wrapping import plan_units
from shardwise.engines.errors import ConfigError
from shardwise.engines.expert_parallel.plan import ExpertLayer, choose_experts
from shardwise.engines.modules.masters import master_dtype, narrowed
from shardwise.engines.modules.quantized import is_quantized
from shardwise.engines.options import Options
from shardwise.engines.precision import DTYPES
from shardwise.engines.sharding.shards import is_dtensor, local
from shardwise.engines.tensor_parallel.plan import split_dims
from shardwise.engines.training.update import is_elementwise, parameters_of

Axes = tuple[Literal["shard", "tensor", "expert"], ...]

# Kernels take their vectorised paths only on aligned addresses.
_ALIGNMENT_BYTES = 64
_SMALLEST_BUCKET = 2**20
#: From this size on, packing a gradient costs a CPU more than a collective of its own.
_UNPACKED_BYTES = 2**20
#: The same for a unit's parameter, which is also copied out.
ALONE_FROM_BYTES = 512 * 2**10
#: On a GPU a fused copy is always quicker, but for an embedding its buffer would take gigabytes.
_ALONE_ON_GPU_FROM_BYTES = 256 * 2**20


class Preset(NamedTuple):
    """The axes over which each of the three is split."""

    weight: Axes = ()
    gradient: Axes = ()
    state: Axes = ()


PRESETS = {
    "single": Preset(),
    "ddp": Preset(),
    "oss": Preset(state=("shard",)),
    "sharded_ddp": Preset(gradient=("shard",), state=("shard",)),
    "fsdp": Preset(weight=("shard",), gradient=("shard",), state=("shard",)),
}


@dataclasses.dataclass(frozen=True)
class Scheme:
    """A preset on some ranks. `shard` and `replicate` are the sizes of the two axes."""

    preset: Preset
    options: Options
    shard: int
    replicate: int
    on_gpu: bool
    #: For a model that `tensor_parallel` has yet to split, the shape of a rank's slice of each such parameter.
    slices: Mapping[Tensor, torch.Size] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, name: str, options: Options, ranks: int, *, on_gpu: bool, node: int = 0) -> "Scheme":
        """For `ranks` data-parallel ranks, of which `node` are neighbours on one machine, if that is known."""
        preset, shard = PRESETS[name], ranks
        sharding = options.sharding if isinstance(options, FullyShardedOptions) else None
        if isinstance(options, FullyShardedOptions) and sharding == "hybrid":
            shard = options.shard_size or node
            if not shard:
                raise ConfigError(
                    f"A plan for hybrid sharding needs a shard_size that divides the {ranks} ranks. "
                    "Set it to the ranks of one node."
                )
            if ranks % shard:
                raise ConfigError(
                    f"shard_size={shard} does not divide the {ranks} data-parallel ranks. Choose one that does."
                )
        if not preset.state or sharding == "none" or shard == 1 < ranks:
            preset, shard = Preset(), 1
        return cls(preset, options, shard, ranks // shard, on_gpu)

    @property
    def whole_gradients(self) -> bool:
        """Whether each rank holds every gradient whole."""
        return not self.preset.state and tensor_size(self.options) == expert_size(self.options) == 1

    def replicated(self) -> "Scheme":
        """For the parameters that stay whole on the same ranks."""
        return dataclasses.replace(self, preset=Preset(), shard=1, replicate=self.shard * self.replicate)

    def of_experts(self) -> "Scheme":
        """For the ranks that hold the same experts."""
        size = expert_size(self.options)
        shard = self.shard // math.gcd(self.shard, size)
        return dataclasses.replace(self, shard=shard, replicate=self.shard * self.replicate // size // shard)


class Placement(NamedTuple):
    axes: Axes
    dtype: torch.dtype
    #: The host's memory, or that of the device which computes.
    device: Literal["compute", "host"] = "compute"


@dataclasses.dataclass(frozen=True)
class Layout:
    """One parameter. Under tensor parallelism, its shape and "whole" mean this rank's slice.

    Along `expert` they mean the flat run of this rank's experts, which is empty for another rank's.
    """

    shape: torch.Size
    #: As it rests between uses. A sharded weight is its own master.
    weight: Placement
    #: As it rests after one backward. Sums over several, and what the optimizer sees, have `sum_dtype`.
    gradient: Placement
    #: Of the values that the optimizer updates, and of what it keeps for them.
    state: Placement
    #: What the parameter shows the user, what forward computes with, and what its gradient travels in.
    dtype: torch.dtype
    compute_dtype: torch.dtype
    wire_dtype: torch.dtype
    #: What its gradients add up in, which is the state's once it trains.
    sum_dtype: torch.dtype
    #: The rank along `shard` that has all of its state, where the optimizer needs whole tensors.
    owner: int | None = None

    @property
    def has_master(self) -> bool:
        """Whether the optimizer updates a copy of the weight."""
        return self.state.dtype != self.weight.dtype

    @property
    def is_reduced_in_place(self) -> bool:
        """Whether its gradient travels in the memory in which it rests."""
        return not self.gradient.axes and self.wire_dtype == self.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class FlatBuffer:
    """Parameters of like layout that travel in one collective, and how the ranks along `shard` divide them.

    `whole`: not at all. `segments`: they follow each other, and each rank has one run of the buffer. `rows`: each
    rank has some rows of every parameter, padded until the ranks divide them, and those follow each other.
    """

    cut: Literal["whole", "segments", "rows"]
    layouts: dict[Tensor, Layout]
    #: Each parameter's first element: in the buffer, or under `rows` in a rank's part of it.
    starts: dict[Tensor, int]
    #: The elements of each rank's part. Their sum is the length of the buffer.
    sizes: tuple[int, ...]
    #: The module around whose forward and backward its weights are gathered.
    unit: nn.Module | None = None

    @property
    def layout(self) -> Layout:
        """The first parameter's. The others' axes and the dtypes that they travel in are the same."""
        return next(iter(self.layouts.values()))

    @property
    def numel(self) -> int:
        return sum(self.sizes)

    def segment(self, rank: int) -> slice:
        return slice(sum(self.sizes[:rank]), sum(self.sizes[: rank + 1]))

    def held(self, parameter: Tensor, rank: int) -> int:
        """How many of its elements are in that rank's part, with the padding of rows."""
        shape = self.layouts[parameter].shape
        if self.cut != "segments":
            return padded_length(shape, len(self.sizes)) if self.cut == "rows" else shape.numel()
        start = self.starts[parameter] - self.segment(rank).start
        return max(min(start + shape.numel(), self.sizes[rank]) - max(start, 0), 0)

    def updated(self, parameter: Tensor, rank: int) -> int:
        """For how many of its elements that rank has optimizer state."""
        layout = self.layouts[parameter]
        return (
            self.held(parameter, rank)
            if layout.owner is None
            else layout.shape.numel() * (layout.owner == rank)
        )


def lay_out(model: nn.Module, optimizers: Sequence[Optimizer], scheme: Scheme) -> list[FlatBuffer]:
    """A plain model's buffers: those of its units in order of definition, then its buckets in backward's order.

    Before them come those of rank 0's experts. A parameter that can have no gradient is in none.
    """
    options, cast = scheme.options, narrowed(model, scheme.options)
    scheme = dataclasses.replace(scheme, slices=_slices(model, options))
    layers, loads = choose_experts(model, expert_size(options)), [0] * scheme.shard
    buffers = [buffer for layer in layers for buffer in lay_out_experts(layer, scheme)]
    parameters = [p for p in model.parameters() if not any(p in layer.parameters for layer in layers)]
    if not scheme.preset.weight:
        return buffers + lay_out_buckets(
            parameters, scheme, cast, set(parameters) - splittable(optimizers), loads
        )
    assert isinstance(options, FullyShardedOptions)
    plans = plan_units(model, options)
    units = {module: plans[module].parameters for module in model.modules() if module in plans}
    sharded = {parameter for unit in units.values() for parameter in unit}
    owners: dict[Tensor, int] = {}
    for optimizer in itertools.filterfalse(is_elementwise, optimizers):
        owners |= assign_owners(
            [p for p in parameters_of(optimizer) if p in sharded and p not in owners], loads
        )
    buffers += [one for module, unit in units.items() for one in lay_out_unit(module, unit, scheme, owners)]
    return buffers + lay_out_buckets([p for p in parameters if p not in sharded], scheme.replicated(), cast)


def lay_out_buckets(
    parameters: Sequence[Tensor],
    scheme: Scheme,
    cast: Container[Tensor],
    whole: Container[Tensor] = (),
    loads: list[int] | None = None,
) -> list[FlatBuffer]:
    """For parameters with whole weights, given in order of use. `master_weights` casts those in `cast`.

    No segment ends inside one that is in `whole`. `loads` is as for `assign_owners`.
    """
    parameters = [p for p in reversed(parameters) if (p.is_floating_point() or p.is_complex()) and p.numel()]
    owners = assign_owners([p for p in parameters if p in whole], loads or [0]) if scheme.preset.state else {}
    layouts = {p: _layout(p, scheme, p in cast, owners.get(p)) for p in parameters}
    buffers = []
    for group in _fill_buckets(layouts, scheme):
        group.sort(key=lambda parameter: owners.get(parameter, 0))
        dtype = layouts[group[0]].dtype
        lengths = [aligned(layouts[parameter].shape.numel(), dtype) for parameter in group]
        sizes = [0 if group[0] in owners else aligned(-(-sum(lengths) // scheme.shard), dtype)] * scheme.shard
        for parameter, length in zip(group, lengths, strict=True) if group[0] in owners else ():
            sizes[owners[parameter]] += length
        buffers.append(
            _buffer("segments" if scheme.preset.state else "whole", group, layouts, lengths, sizes)
        )
    return buffers


def lay_out_unit(
    module: nn.Module, parameters: Sequence[Tensor], scheme: Scheme, owners: dict[Tensor, int] | None = None
) -> list[FlatBuffer]:
    layouts = {
        p: _layout(p, scheme, scheme.options.master_weights, (owners or {}).get(p)) for p in parameters
    }
    return _unit_buffers(module, layouts, scheme)


def lay_out_experts(layer: ExpertLayer, scheme: Scheme, rank: int = 0) -> list[FlatBuffer]:
    """For that rank along `expert`. Under every preset, the weights and gradients rest where the state does."""
    copies, own, others = scheme.of_experts(), dict[Tensor, Layout](), dict[Tensor, Layout]()
    for parameter in layer.parameters:
        layout = _layout(parameter, scheme, scheme.options.master_weights, None)
        state = layout.state._replace(axes=("expert", "shard") if copies.shard > 1 else ("expert",))
        numel = len(layer.elements(parameter, rank, expert_size(scheme.options)))
        wire = layout.wire_dtype if copies.shard * copies.replicate > 1 else layout.sum_dtype
        (own if numel else others)[parameter] = dataclasses.replace(
            layout, shape=torch.Size([numel]), weight=state, gradient=state, state=state, wire_dtype=wire
        )
    return _unit_buffers(layer.module, own, copies) + _unit_buffers(layer.module, others, copies)


def _unit_buffers(module: nn.Module, layouts: dict[Tensor, Layout], scheme: Scheme) -> list[FlatBuffer]:
    """A large parameter travels alone, straight into its own memory. The small ones share a buffer."""
    lengths = {parameter: padded_length(layout.shape, scheme.shard) for parameter, layout in layouts.items()}
    groups: dict[Hashable, list[Tensor]] = {}
    for at, (parameter, layout) in enumerate(layouts.items()):
        nbytes = lengths[parameter] * scheme.shard * layout.compute_dtype.itemsize
        is_large = nbytes >= (_ALONE_ON_GPU_FROM_BYTES if scheme.on_gpu else ALONE_FROM_BYTES)
        kind = layout.compute_dtype, is_quantized(parameter)
        groups.setdefault(at if is_large else kind, []).append(parameter)
    buffers = []
    for group in groups.values():
        each = [lengths[parameter] for parameter in group]
        buffers.append(_buffer("rows", group, layouts, each, [sum(each)] * scheme.shard, module))
    return buffers


def splittable(optimizers: Iterable[Optimizer]) -> set[Tensor]:
    """What only elementwise optimizers hold. Whole tensors suit every optimizer, also one that comes later."""
    held: dict[bool, set[Tensor]] = {True: set(), False: set()}
    for optimizer in optimizers:
        held[is_elementwise(optimizer)].update(parameters_of(optimizer))
    return held[True] - held[False]


def assign_owners(parameters: Sequence[Tensor], loads: list[int]) -> dict[Tensor, int]:
    """Largest first, each to the rank that owns least. `loads` has each rank's elements, and is updated."""
    owners = {}
    for parameter in sorted(parameters, key=lambda parameter: -parameter.numel()):
        owners[parameter] = loads.index(min(loads))
        loads[owners[parameter]] += parameter.numel()
    return owners


def round_capacity(sizes: Sequence[int], ranks: int) -> int:
    """The most elements of sharded weights that an owner holds whole at a time: one tensor, or 1/16 of its share."""
    return max(*sizes, sum(sizes) // (ranks * 16), 0)


def largest_bucket(scheme: Scheme) -> int:
    """In bytes. A sharded bucket costs two collectives and more kernels in the update, each a launch on a GPU."""
    return 2**30 if scheme.on_gpu and scheme.preset.state else 25 * 2**20


def padded_length(shape: torch.Size, ranks: int) -> int:
    """The elements of each rank's rows."""
    return -(-shape[0] // ranks) * math.prod(shape[1:])


def aligned(numel: int, dtype: torch.dtype) -> int:
    multiple = max(1, _ALIGNMENT_BYTES // dtype.itemsize)
    return -(-numel // multiple) * multiple


def _slices(model: nn.Module, options: Options) -> dict[Tensor, torch.Size]:
    found: dict[Tensor, torch.Size] = {}
    for layer, style in split_layers(model, options).items():
        for name, dim in split_dims(layer, style).items():
            if (whole := getattr(layer, name, None)) is not None:
                found[whole] = (
                    torch.empty_like(whole, device="meta").chunk(tensor_size(options), dim)[0].shape
                )
    return found


def _layout(parameter: Tensor, scheme: Scheme, is_cast: bool, owner: int | None) -> Layout:
    options, preset = scheme.options, scheme.preset
    is_cast &= parameter.dtype in DTYPES.values() and not is_quantized(parameter)
    dtype = compute = wire = DTYPES[options.precision] if is_cast else parameter.dtype
    state = master_dtype(parameter.dtype, dtype, trainable=parameter.requires_grad) if is_cast else dtype
    rests, offloads = dtype, isinstance(options, OffloadOptions) and options.cpu_offload
    if preset.weight and isinstance(options, FullyShardedOptions):
        rests = state
        if options.param_dtype and not is_quantized(parameter):
            compute = DTYPES[options.param_dtype]
            wire = compute if options.master_weights else torch.float32
    if options.reduce_dtype and dtype.is_floating_point:
        wire = DTYPES[options.reduce_dtype]
    split: Axes = ("tensor",) if is_dtensor(parameter) else ()
    weight, gradient, kept = (
        Placement(axes + split, one, "host" if offloads and "shard" in axes else "compute")
        for axes, one in zip(preset, (rests, rests, state), strict=True)
    )
    return Layout(
        scheme.slices.get(parameter, local(parameter).shape),
        weight,
        gradient,
        kept,
        dtype,
        compute,
        wire,
        torch.float32 if is_cast else dtype,
        owner,
    )


def _fill_buckets(layouts: dict[Tensor, Layout], scheme: Scheme) -> list[list[Tensor]]:
    """In the order in which they fill."""
    options = scheme.options
    total = sum(layout.shape.numel() * layout.dtype.itemsize for layout in layouts.values())
    # Small enough that the buffers in flight stay a few percent of the model, large enough to fill a link.
    capacity = (
        options.bucket_mb * 2**20
        if options.bucket_mb
        else min(max(total // 20, _SMALLEST_BUCKET), largest_bucket(scheme))
    )
    # Only the CPU transports scatter a lone gradient from where it lies.
    unpacks = scheme.preset.state and not (scheme.on_gpu or options.bucket_mb or options.reduce_dtype)
    groups: list[list[Tensor]] = []
    filling: dict[Hashable, tuple[list[Tensor], int]] = {}
    for parameter, layout in layouts.items():
        size = aligned(layout.shape.numel(), layout.dtype) * layout.dtype.itemsize
        room = min(capacity, 2 * _UNPACKED_BYTES) if unpacks and layout.owner is None else capacity
        if size >= room / 2:
            groups.append([parameter])
            continue
        key = layout.dtype, parameter.requires_grad, layout.owner is None
        group, held = filling.get(key, ([], 0))
        if held + size > room:
            group, held = [], 0
        if not group:
            groups.append(group)
        group.append(parameter)
        filling[key] = group, held + size
    places = {parameter: at for at, parameter in enumerate(layouts)}
    return sorted(groups, key=lambda group: places[group[-1]])


def _buffer(
    cut: Literal["whole", "segments", "rows"],
    group: Sequence[Tensor],
    layouts: dict[Tensor, Layout],
    lengths: Sequence[int],
    sizes: Sequence[int],
    unit: nn.Module | None = None,
) -> FlatBuffer:
    starts = dict(zip(group, itertools.accumulate(lengths, initial=0), strict=False))
    return FlatBuffer(cut, {parameter: layouts[parameter] for parameter in group}, starts, tuple(sizes), unit)
