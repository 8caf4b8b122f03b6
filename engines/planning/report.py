"""`engine.report()`: where the recent steps' time and memory went, on every rank, and what to change first."""

import copy
import dataclasses
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.collectives.clock import PHASES
from shardwise.engines.data_parallel.layout import PRESETS
from shardwise.engines.errors import summarise
from shardwise.engines.modules.quantized import is_quantized
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.planning.estimates import Estimate, aligned
from shardwise.engines.planning.planner import plan
from shardwise.engines.planning.sizes import format_bytes
from shardwise.engines.training.prepared import Prepared
from shardwise.engines.training.usage import Usage

#: The share of a step from which something is worth a change.
_NOTABLE = 0.15
_PLANNED = {
    "weights": "parameter_bytes",
    "gradients": "gradient_bytes",
    "optimizer": "optimizer_bytes",
    "peak": "peak_bytes",
}


class RankReport(NamedTuple):
    """One rank's `seconds` and `bytes`, as a `Report` describes them."""

    seconds: dict[str, float]
    bytes: dict[str, int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """Where the recent steps' time and memory went. It prints as a table, which is the same on all ranks.

    Attributes:
        engine: The engine's name, or the one that `auto` chose.
        steps: How many steps the times are the mean of. It is 0 before the first, and the times are then too.
        rank: The rank that `seconds` and `bytes` describe, which is the caller's.
        ranks: Every rank's `seconds` and `bytes`.
        planned: What `shardwise.plan` expects without activations. None under `pipeline` and after `release`.
        why_unplanned: What went wrong, if `planned` is None under a data-parallel engine with a prepared model.
        advice: The one change that is most likely to make the step faster.
    """

    engine: str
    steps: int
    rank: int
    ranks: list[RankReport]
    planned: Estimate | None
    why_unplanned: str | None
    advice: str

    @property
    def seconds(self) -> dict[str, float]:
        """Of a mean `step` on this rank, and of its parts: `data`, `forward`, `backward`, `update` and `waiting`."""
        return self.ranks[self.rank].seconds

    @property
    def bytes(self) -> dict[str, int]:
        """This rank's `weights`, `gradients`, `optimizer` state with master weights, and `peak`, on its device.

        `offloaded` is what a GPU's rank keeps of the first three in the host's memory.
        """
        return self.ranks[self.rank].bytes

    @property
    def slowest_rank(self) -> int:
        """The rank that works longest in a step, and so waits least for the others."""
        return _slowest(self.ranks)

    def as_dict(self) -> dict[str, Any]:
        """The figures of the table, for a log.

        Returns:
            `slowest_rank`, the ranks' mean of each `seconds/NAME`, and the most of each `bytes/NAME` on any rank.
        """
        seconds, most = _mean([one.seconds for one in self.ranks]), self._most_bytes()
        return {
            "slowest_rank": self.slowest_rank,
            **{f"seconds/{name}": value for name, value in seconds.items()},
            **{f"bytes/{name}": value for name, value in most.items()},
        }

    def __str__(self) -> str:
        count, mean = len(self.ranks), _mean([one.seconds for one in self.ranks])
        columns = [
            ["time", *mean],
            ["mean", *map(_duration, mean.values())],
            ["share", *(f"{value / (mean['step'] or 1):.0%}" for value in mean.values())],
            [f"slowest: rank {self.slowest_rank}", *map(_duration, self.ranks[self.slowest_rank].seconds.values())],
        ]  # fmt: skip
        most = {name: value for name, value in self._most_bytes().items() if value or name in _PLANNED}
        memory = [["memory", *most], ["most on a rank", *map(format_bytes, most.values())]]
        if self.planned is not None:
            sizes = {name: format_bytes(getattr(self.planned, field)) for name, field in _PLANNED.items()}
            memory.append(["plan, without activations", *(sizes.get(name, "") for name in most)])
        title = f"{self.engine} on {count} rank{'s' * (count > 1)}, over {self.steps} step{'s' * (self.steps != 1)}"
        times = aligned(columns[: 3 + (count > 1)]) if self.steps else []
        unplanned = [f"The plan is left out. {self.why_unplanned}"] if self.why_unplanned else []
        parts = [title], times, aligned(memory) + unplanned, [self.advice]
        return "\n\n".join("\n".join(part) for part in parts if part)

    def _most_bytes(self) -> dict[str, int]:
        return {name: max(one.bytes[name] for one in self.ranks) for name in self.bytes}


def make_report(parallelism: Parallelism, prepared: Prepared, usage: Usage, *, with_plan: bool) -> Report:
    """All ranks must call."""
    world = parallelism.world
    steps = world.clock.recent_steps()
    # The others wait for a rank that evaluates or saves alone.
    kinds = world.lockstep.reduce("report", {step.number: step.kind for step in steps}, _higher)
    usual = min((kinds[step.number] for step in steps), default=0)
    phases = [step.seconds for step in steps if kinds[step.number] == usual]
    seconds = _mean(phases or [dict.fromkeys(PHASES, 0.0)])
    own = RankReport({"step": sum(seconds.values()), **seconds}, usage.bytes())
    planned = _planned(parallelism, prepared) if with_plan and world.rank == 0 else (None, None)
    ranks, counts, plans = zip(*world.lockstep.gather("report", (own, len(phases), planned)), strict=True)
    return Report(
        engine=parallelism.name,
        steps=min(counts),
        rank=world.rank,
        ranks=list(ranks),
        planned=plans[0][0],
        why_unplanned=plans[0][1],
        advice=_advice(list(ranks), parallelism) if min(counts) else "No step has been taken yet.",
    )


def _advice(ranks: list[RankReport], parallelism: Parallelism) -> str:
    """For the largest loss of time that has a remedy."""
    options, name, mean = parallelism.options, parallelism.name, _mean([one.seconds for one in ranks])
    losses: list[tuple[float, str]] = []
    traffic = min(one.seconds["waiting"] for one in ranks)
    if len(ranks) > 1:
        slowest = _slowest(ranks)
        others = [one.seconds for rank, one in enumerate(ranks) if rank != slowest]
        longer = {
            phase: ranks[slowest].seconds[phase] - statistics.median(one[phase] for one in others)
            for phase in PHASES[:-1]
        }
        phase = max(longer, key=longer.__getitem__)
        remedy = (
            "Give the ranks batches of like size, and check that its device is neither shared nor throttled."
        )
        if phase == "data":
            remedy = "Look at its loader and its disk, and at what only that rank logs."
        elif parallelism.splits_forward:
            remedy = "Move layers from its stage to another, with balance."
        excess = (
            f"Rank {slowest} takes {_duration(longer[phase])} longer in {phase} than the others, which wait."
        )
        losses.append((sum(longer.values()), f"{excess} {remedy}"))
        remedy = "Give each step more samples, or a faster link."
        if parallelism.splits_forward:
            remedy = "Raise chunks, so that the stages idle less."
        elif name == "fsdp":
            remedy = "If the weights fit on a rank, use engine 'sharded_ddp', which sends a third less."
        elif not (options.master_weights or options.reduce_dtype):
            remedy = "Set reduce_dtype='bf16', so that the gradients travel in half the bytes."
        losses.append((traffic, f"Every rank waits {_duration(traffic)} for communication. {remedy}"))
    data = statistics.median_low(one.seconds["data"] for one in ranks)
    remedy = "Give the loader more workers, and log less often."
    losses.append((data, f"{_duration(data)} pass between one batch and the next. {remedy}"))
    remedy = "Give each step more samples, or the optimizer fused=True."
    if name == "ddp" and parallelism.data_size > 1:
        remedy = "Use engine 'oss', under which each rank updates only its share."
    losses.append((mean["update"], f"The update takes {_duration(mean['update'])}. {remedy}"))
    seconds, advice = max(losses)
    if seconds >= _NOTABLE * mean["step"]:
        return advice
    remedies = {
        "Set precision='bf16'.": options.precision == "fp32" and parallelism.device.type == "cuda",
        "If memory allows, turn activation_checkpointing off.": options.activation_checkpointing,
        "Try compile=True.": not options.compile,
        "Look at its operations in torch.profiler.": True,
    }
    return f"The model's own arithmetic takes most of the step. {next(filter(remedies.get, remedies))}"


def _planned(parallelism: Parallelism, prepared: Prepared) -> tuple[Estimate | None, str | None]:
    """For copies of the models and optimizers as they were before `prepare`. Or else why there is no plan."""
    name = parallelism.name
    if name not in PRESETS or not prepared.models:
        return None, None
    narrowed, model = parallelism.masters.narrowed, nn.ModuleList(prepared.models)
    options: dict[str, Any] = vars(parallelism.options) | {"device": parallelism.device.type}
    options["chunked_loss"] = False  # which changes only activations, and has taken the output layer already
    try:
        plain = {
            one: _on_meta(one, narrowed[one].arrived_as if one in narrowed else one.dtype)
            for one in (*prepared.parameters, *model.buffers())
        }
        optimizers = [_optimizer_with(one, plain) for one in prepared.bindings]
        options |= {"model": _model_with(model, plain), "optimizer": optimizers}
        planned = plan(world_size=parallelism.world.size, engines=[name], **options)
    except Exception as error:  # the other ranks wait, and the rest of the report holds
        return None, summarise(error)
    return planned.estimates.get(name), planned.refusals.get(name)


def _on_meta(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    twin = torch.empty(tensor.shape, dtype=dtype, device="meta")
    twin = nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
    vars(twin).update(vars(tensor) if is_quantized(tensor) else {})
    return twin


def _model_with(module: nn.Module, tensors: Mapping[Tensor, Tensor]) -> nn.Module:
    """A copy that holds other tensors, and shares all else."""
    if isinstance(module, torch.jit.ScriptModule):  # whose tables lie in C++
        return module
    twin = object.__new__(type(module))
    vars(twin).update(
        {key: copy.copy(one) if isinstance(one, dict) else one for key, one in vars(module).items()}
    )
    for table in (compat.own_parameters(twin), compat.own_buffers(twin)):
        table.update({name: tensors.get(one, one) for name, one in table.items()})
    for name, child in module.named_children():
        twin.add_module(name, _model_with(child, tensors))
    return twin


def _optimizer_with(optimizer: Optimizer, tensors: Mapping[Tensor, Tensor]) -> Optimizer:
    """It has no state, and is bound to no engine."""
    twin = object.__new__(type(optimizer))
    groups = [
        group | {"params": [tensors.get(one, one) for one in group["params"]]}
        for group in optimizer.param_groups
    ]
    vars(twin).update(vars(optimizer), param_groups=groups, state={})
    vars(twin).pop("step", None)
    return twin


def _slowest(ranks: list[RankReport]) -> int:
    return max(range(len(ranks)), key=lambda at: ranks[at].seconds["step"] - ranks[at].seconds["waiting"])


def _higher(first: dict[int, int], second: dict[int, int]) -> dict[int, int]:
    return {number: max(first.get(number, 0), second.get(number, 0)) for number in first | second}


def _mean(rows: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"
