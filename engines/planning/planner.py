"""`plan`: checks the question, and asks each engine's estimate."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.engines import compat, registry
from shardwise.engines.data_parallel.layout import PRESETS, Scheme
from shardwise.engines.data_parallel.options import (
    context_size,
    expert_size,
    grid_of,
    split_layers,
    tensor_size,
)
from shardwise.engines.data_parallel.parallelism import refuse_model
from shardwise.engines.data_parallel.wrapping import plan_units
from shardwise.engines.errors import ConfigError, ShardwiseError, suggest
from shardwise.engines.expert_parallel.plan import choose_experts, require_experts
from shardwise.engines.modules import adapters, quantized
from shardwise.engines.modules.blocks import count_parameters, require_classes
from shardwise.engines.modules.checks import refuse_overlapping_parameters, refuse_unusable_model
from shardwise.engines.modules.masters import narrowed
from shardwise.engines.options import option_types
from shardwise.engines.parallelism import LossFunction
from shardwise.engines.planning.estimates import Estimate, Plan
from shardwise.engines.planning.optimizers import OptimizerCosts
from shardwise.engines.planning.pipelined import estimate_pipelined
from shardwise.engines.planning.sizes import parse_bytes, parse_headroom
from shardwise.engines.planning.step import estimate_preset
from shardwise.engines.planning.timeline import Batch, Workload
from shardwise.engines.precision import DTYPES
from shardwise.engines.tensor_parallel.plan import what_stays_whole
from shardwise.engines.training.probe import refuse_optimizer
from shardwise.engines.training.transforms import check_transforms
from shardwise.engines.training.update import parameters_of

LAYOUTS = ("engines", "mixed-adam")
#: For what is no tensor: the CUDA context, NCCL's buffers, kernels' workspaces and fragmentation.
HEADROOM = "10%"
PLANNED_ENGINES = (*PRESETS, "pipeline")
#: Of the model that stands for a number of parameters.
_LAYERS, _TENSORS = 32, 256


def plan(
    model: nn.Module | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    world_size: int,
    batch: tuple[Any, Any] | None = None,
    loss_fn: LossFunction | None = None,
    microbatches: int = 1,
    memory: int | str | None = None,
    headroom: int | str = HEADROOM,
    engines: Sequence[str] | None = None,
    params: float | None = None,
    layout: Literal["engines", "mixed-adam"] = "engines",
    **options: Any,
) -> Plan:
    """What a rank holds and sends in a step under each engine. Needs no ranks, and changes none of its arguments.

    Args:
        model: It may be on the meta device, and quantized.
        optimizer: One of the model's, or several. AdamW by default.
        world_size: The number of ranks.
        batch: One rank's `(inputs, targets)`. Without it, activations are left out.
        loss_fn: Computes the loss, as `loss_fn(model(inputs), targets)`.
        microbatches: How many such batches make a step.
        memory: One rank's budget, such as `"24GB"`.
        headroom: How much of `memory` should stay free, as a size or a percentage.
        engines: The only ones to plan.
        params: A number of parameters in place of the model, which is then taken for 32 equal layers in fp32.
        layout: `"mixed-adam"` counts as the ZeRO paper does: 16-bit weights and gradients, fp32 master weights and
            moments, and nothing else.
        **options: Each goes to the engines that take it. The plan is for GPUs unless `device="cpu"`.

    Returns:
        Each engine's estimate, and the best of them.

    Raises:
        ConfigError: An argument or an option is not allowed.
        ShardwiseError: A step of the model fails on tensors without values.
    """
    world_size = _whole_number("world_size", world_size)
    budget = None if memory is None else parse_bytes("memory", memory)
    limits: dict[str, Any] = {"memory_bytes": budget, "headroom_bytes": parse_headroom(headroom, budget)}
    wanted = _wanted(engines)
    if layout not in LAYOUTS:
        raise ConfigError(f"Unknown layout {layout!r}. {suggest(layout, LAYOUTS)}")
    if (model is None) == (params is None):
        raise ConfigError("plan takes either a model or its number of parameters, as in params=7e9.")
    if (batch is None) != (loss_fn is None):
        raise ConfigError("'batch' and 'loss_fn' describe a step together. Give both, or neither.")
    by_engine = _options_by_engine(options)
    notes = []
    if model is None:
        if batch is not None or optimizer is not None:
            raise ConfigError("A batch or an optimizer needs its model. Give that in place of 'params'.")
        model = _equal_layers(_whole_number("params", params))
        notes.append(f"The model is taken to be {_LAYERS} equal layers in fp32.")
    model = _usable(model)
    count = count_parameters(model)
    count += sum(quantized.dense_shape(one).numel() - one.weight.numel() for one in quantized.layers(model))
    subject = f"{count:,} parameters on {world_size} {'rank' if world_size == 1 else 'ranks'}"
    if layout == "mixed-adam":
        notes = [
            f"{subject}, in the ZeRO paper's layout.",
            "16-bit weights and gradients, fp32 master weights and moments, and nothing else.",
        ]
        estimates = {
            name: _mixed_adam(name, count, world_size)
            for name in PRESETS
            if name in wanted and name != "single"
        }
        return Plan(estimates=estimates, refusals={}, notes=notes, **limits)

    shared, optimizers = by_engine["ddp"], _optimizers(model, optimizer)
    grid = grid_of(shared, world_size)
    # What suits no engine is a mistake in the question, and not a refusal.
    if isinstance(classes := by_engine["fsdp"].wrap, list):
        require_classes([model], classes, "wrap")
    check_transforms(model, [], dataclasses.replace(shared, compile=False))
    if grid.expert_size > 1:
        require_experts([model])
    if grid.tensor_size > 1:
        is_own_plan = not shared.tensor_parallel.plan
        text, _ = what_stays_whole(model, split_layers(model, shared), is_own_plan=is_own_plan)
        notes.append(f"{text} Activations are counted whole, and not as traffic.")
    experts = choose_experts(model, grid.expert_size)
    workload = Workload(
        model,
        shared,
        world_size,
        _batch(batch, loss_fn),
        _whole_number("microbatches", microbatches),
        OptimizerCosts(optimizers, on_gpu=shared.device != "cpu"),
        units={*plan_units(model, by_engine["fsdp"]), *(layer.module for layer in experts)},
    )
    workload.timeline(dict.fromkeys(narrowed(model, shared), DTYPES[shared.precision]))
    is_split = max(grid.tensor_size, grid.context_size, grid.expert_size) > 1
    applies = {"single": world_size == 1, "pipeline": world_size > 1 and batch is not None and not is_split}
    estimates, refusals = {}, {}
    for name, own in by_engine.items():
        if name in wanted and applies.get(name, tensor_size(own) == grid.tensor_size):
            try:
                estimates[name] = _estimate(name, own, workload)
            except ShardwiseError as error:
                refusals[name] = str(error)
    notes = [_title(subject, workload), *notes, *_assumptions(workload, by_engine["fsdp"].cpu_offload)]
    return Plan(estimates=estimates, refusals=refusals, notes=notes, **limits)


def expert_sizes(model: nn.Module, ranks: int) -> list[int]:
    """Those above 1 that `expert_parallel` takes for this model on so many ranks, in rising order."""
    try:
        fewest = min((layer.count for layer in choose_experts(model, 2)), default=0)
    except ConfigError:
        return []
    return [size for size in range(2, min(fewest, ranks) + 1) if not ranks % size]


def _wanted(engines: Sequence[str] | None) -> list[str]:
    names = [engines] if isinstance(engines, str) else PLANNED_ENGINES if engines is None else engines
    for name in (wanted := list(map(registry.canonical_name, names))):
        if name not in PLANNED_ENGINES:
            raise ConfigError(f"A plan does not cover '{name}'. {suggest(name, PLANNED_ENGINES)}")
    return wanted


def _estimate(name: str, options: Any, workload: Workload) -> Estimate:
    """Refuses what `prepare` would, by the same functions."""
    model, optimizers, ranks = workload.model, workload.costs.optimizers, workload.world_size
    is_pipeline = name == "pipeline"
    grid = grid_of(options, ranks, stages=options.count_stages(ranks) if is_pipeline else 1)
    preset = "ddp" if is_pipeline else name
    scheme = Scheme.of(preset, options, grid.size("replica"), on_gpu=options.device != "cpu")
    whole_gradients = scheme.whole_gradients and not is_pipeline
    for optimizer in optimizers:
        refuse_optimizer(optimizer, name, options, ranks, whole_gradients=whole_gradients)
    if options.master_weights:
        refuse_overlapping_parameters(model, "master_weights")
    refuse_model(model, [], optimizers, name, scheme, splits_forward=is_pipeline)
    if is_pipeline:
        return estimate_pipelined(workload, scheme, options)
    return estimate_preset(workload, scheme, reduces=name != "single")


class _BareUnit(nn.ParameterList):
    def forward(self) -> None:
        """Only a module with a forward can be a unit."""


def _equal_layers(count: int) -> nn.Module:
    """On the meta device, with `count` fp32 parameters in all."""
    sizes = [count // _TENSORS + (index < count % _TENSORS) for index in range(_TENSORS)]
    tensors = [nn.Parameter(torch.empty(size, dtype=torch.float32, device="meta")) for size in sizes]
    return nn.Sequential(*(_BareUnit(tensors[layer::_LAYERS]) for layer in range(_LAYERS)))


def _mixed_adam(name: str, count: int, ranks: int) -> Estimate:
    """The ZeRO paper's accounting: 16-bit weights and gradients, and fp32 master weights and moments."""
    weights, gradients, states = (-(-count // ranks) if axes else count for axes in PRESETS[name])
    collectives = 3 if PRESETS[name].weight else 2
    return Estimate(
        parameter_bytes=2 * weights,
        gradient_bytes=2 * gradients,
        optimizer_bytes=12 * states,
        activation_bytes=0,
        buffer_bytes=0,
        peak_bytes=2 * weights + 2 * gradients + 12 * states,
        sent_bytes=collectives * 2 * count * (ranks - 1) // ranks,
    )


def _options_by_engine(given: Mapping[str, Any]) -> dict[str, Any]:
    known = {name: option_types(registry.options_class(name)) for name in PLANNED_ENGINES}
    for key in given:
        if not any(key in keys for keys in known.values()):
            choices = dict.fromkeys(one for keys in known.values() for one in keys)
            raise ConfigError(f"Unknown option '{key}' for a plan. {suggest(key, choices)}")
    return {
        name: registry.build_options(name, {key: value for key, value in given.items() if key in keys})
        for name, keys in known.items()
    }


def _usable(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"plan takes an nn.Module, not a {type(model).__name__}. For a count, use params=, and for a config, "
            "the command `shardwise plan CONFIG`."
        )
    refuse_unusable_model(model)
    return compat.uncompiled(model)


def _optimizers(model: nn.Module, given: Any) -> list[Optimizer]:
    optimizers = list(given) if isinstance(given, Sequence) else [] if given is None else [given]
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise ConfigError(
                f"'optimizer' takes an optimizer of the model, not a {type(optimizer).__name__}."
            )
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if optimizers and set(model.parameters()).isdisjoint(p for one in optimizers for p in parameters_of(one)):
        raise ConfigError("The optimizer holds none of this model's parameters. Build it from them.")
    return optimizers or ([torch.optim.AdamW(trainable)] if trainable else [])


def _batch(batch: Any, loss_fn: LossFunction | None) -> Batch | None:
    if loss_fn is None:
        return None
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise ConfigError(f"'batch' takes a pair (inputs, targets), not a {type(batch).__name__}.")
    return Batch(batch[0], batch[1], loss_fn)


def _whole_number(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < 1e18 or value % 1:
        raise ConfigError(f"'{name}' takes a whole number of at least 1, not {value!r}.")
    return math.floor(value)


def _title(subject: str, workload: Workload) -> str:
    options, batch = workload.options, workload.batch
    facts = ["CPU" if options.device == "cpu" else "GPUs", options.precision]
    facts += ["master weights"] * options.master_weights
    facts += dict.fromkeys(type(optimizer).__name__ for optimizer in workload.costs.optimizers)
    batches = "a batch" if workload.microbatches == 1 else f"{workload.microbatches} microbatches"
    whose = "a rank" if context_size(options) == 1 else f"for each {context_size(options)} ranks"
    facts += [f"{batches} of {batch.rows} {whose}"] if batch else []
    return f"{subject} ({', '.join(facts)})."


def _assumptions(workload: Workload, offloaded: bool) -> list[str]:
    options, batch = workload.options, workload.batch
    is_cut = any(map(adapters.is_transformers_model, workload.model.modules()))
    offloaded &= options.device != "cpu"
    notes = {
        "Activations are not counted.": batch is None,
        "The model branches on values, and one branch was followed.": workload.guessed,
        "Activations are those of the model before it is compiled.": options.compile and batch,
        "With cpu_offload, each rank needs its share of the host's memory beside its peak.": offloaded,
        "The inputs are taken to go through engine.split_sequence.": context_size(options) > 1 and not is_cut,
        "All experts are taken to get equally many tokens.": expert_size(options) > 1 and batch,
    }
    unknown = [
        f"{name} could not be tried, and is counted as Adam." for name in sorted(workload.costs.unknown)
    ]
    return [note for note, applies in notes.items() if applies] + unknown
