"""`auto`: at the first `prepare`, picks the preset with the least traffic that fits."""

import contextlib
import dataclasses
import logging
import math
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from shardwise.engines import registry
from shardwise.engines.data_parallel.options import SplitOptions, expert_size
from shardwise.engines.data_parallel.parallelism import DataParallel
from shardwise.engines.errors import ConfigError, ShardwiseError
from shardwise.engines.options import Options, option, option_types
from shardwise.engines.planning import Plan, plan
from shardwise.engines.planning.planner import expert_sizes
from shardwise.engines.planning.sizes import format_bytes, parse_bytes
from shardwise.engines.ranks.world import World
from shardwise.engines.training.update import parameters_of

_log = logging.getLogger("shardwise")


@dataclasses.dataclass(kw_only=True)
class AutoOptions(SplitOptions):
    memory: int | str | None = option(
        None, "What a rank may use, such as 24GB. Its share of the device if null."
    )
    activation_memory: int | str | None = option(
        None, "The part of memory to leave for activations. A quarter if null."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("memory", "activation_memory"):
            if (value := getattr(self, name)) is not None:
                parse_bytes(name, value)
        if self.memory is not None and not parse_bytes("memory", self.memory):
            raise ConfigError("Option 'memory' must be above 0.")


class Auto(DataParallel):
    """All presets give each rank its own batches, so a loader that was prepared earlier stays right."""

    options_class = AutoOptions

    def __init__(self, name: str, options: AutoOptions, world: World) -> None:
        super().__init__(name, options, world)
        self._early_optimizers: list[Optimizer] = []
        self._choice: tuple[str, Options] | None = None

    @override
    def bind(self, optimizer: Optimizer) -> None:
        if isinstance(self.options, AutoOptions):
            self._early_optimizers.append(optimizer)
        super().bind(optimizer)

    @override
    def check(self, model: nn.Module, earlier: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        """The plan leaves out every preset that would refuse, so nothing fails once the choice is made."""
        if isinstance(options := self.options, AutoOptions):
            own, known = set(model.parameters()), dict.fromkeys([*self._early_optimizers, *optimizers])
            shared = {key: getattr(options, key) for key in option_types(SplitOptions)}
            name, shared = self._choose(
                model, [one for one in known if not own.isdisjoint(parameters_of(one))], options, shared
            )
            taken = option_types(registry.options_class(name))
            self._choice = name, registry.build_options(name, {k: v for k, v in shared.items() if k in taken})
        super().check(model, earlier, optimizers)

    @override
    def wrap(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        if self._choice is not None:
            (self.name, options), self._choice = self._choice, None
            self.grid = dataclasses.replace(self.grid, expert_size=expert_size(options))
            self.use_preset(self.name, options)
        super().wrap(model, optimizers)

    def _choose(
        self, model: nn.Module, optimizers: list[Optimizer], options: AutoOptions, shared: dict[str, Any]
    ) -> tuple[str, dict[str, Any]]:
        """A preset and its options, from figures that all ranks share, so all choose alike or refuse together."""
        world = self.world
        memory = _device_share(world) if options.memory is None else parse_bytes("memory", options.memory)
        reserve = memory // 4
        if options.activation_memory is not None:
            reserve = parse_bytes("activation_memory", options.activation_memory)

        def ask(options: dict[str, Any]) -> Plan:
            asked: dict[str, Any] = options | {"optimizer": optimizers, "device": world.device.type}
            planned = plan(model, world_size=world.size, **asked)
            planned.memory_bytes = memory - reserve
            return world.lockstep.broadcast("choosing an engine", planned)

        planned, spread = ask(shared), ""
        # Experts travel only where weights would have to. How many tokens would travel instead is not known here.
        if (
            planned.best in (None, "fsdp")
            and not options.expert_parallel
            and (sizes := expert_sizes(model, world.size))
        ):
            with_experts = shared | {"expert_parallel": {"size": sizes[-1]}}
            if (other := ask(with_experts)).best or _least(other) < _least(planned):
                planned, shared, spread = other, with_experts, f" with expert_parallel.size={sizes[-1]}"
        if not planned.estimates:
            raise ShardwiseError(f"No engine can train this model: {_needs(planned)}.")
        smallest = min(planned.estimates, key=lambda name: planned[name].peak_bytes)
        if planned[smallest].peak_bytes > memory:
            raise ShardwiseError(
                f"No engine fits into {format_bytes(memory)} a rank, even without activations: "
                f"{_needs(planned)}. Use more ranks, or engine 'fsdp' with cpu_offload=True."
            )
        name = planned.best or smallest
        why = (
            "sends least of those that fit into"
            if planned.best
            else "needs least memory. Activations may not fit, as none stays within"
        )
        if world.rank == 0:
            # A warning, because that is the lowest level which shows where logging is not set up.
            _log.warning(
                f"shardwise: 'auto' chose '{name}'{spread}, which {why} {format_bytes(max(memory - reserve, 0))} "
                f"({format_bytes(memory)} a rank, less {format_bytes(reserve)} for activations): {_needs(planned)}."
            )
        return name, shared


def _least(planned: Plan) -> float:
    return min((estimate.peak_bytes for estimate in planned.estimates.values()), default=math.inf)


def _needs(planned: Plan) -> str:
    return "; ".join(
        [
            f"{name} needs {format_bytes(one.peak_bytes)} and sends {format_bytes(one.sent_bytes)} a step"
            for name, one in planned.estimates.items()
        ]
        + [
            f"not {name}, as {reason.partition('. ')[0].rstrip('.')}"
            for name, reason in planned.refusals.items()
        ]
    )


def _device_share(world: World) -> int:
    """The least that any rank has. What is free at the moment would give another choice after a restart."""
    if world.device.type == "cuda":
        properties = torch.cuda.get_device_properties(world.device)
        device, memory = str(properties.uuid), properties.total_memory
    else:
        device, memory = "cpu", _host_memory()
    ranks = world.lockstep.gather("choosing an engine", ((socket.gethostname(), device), memory))
    places = [place for place, _ in ranks]
    return min(amount // places.count(place) for place, amount in set(ranks))


def _host_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # a container's
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
