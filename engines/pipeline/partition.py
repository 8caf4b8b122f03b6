"""Decides where a model is cut, and works out what each stage runs, holds, receives and sends."""

import dataclasses
import itertools
import operator
from collections.abc import Hashable, Sequence

from torch import Tensor, fx, nn

from shardwise.engines import compat
from shardwise.engines.compat import hooks
from shardwise.engines.errors import ConfigError, ShardwiseError, suggest
from shardwise.engines.modules.blocks import repeated_blocks
from shardwise.engines.pipeline.options import PipelineOptions
from shardwise.engines.pipeline.tracing import (
    CONSTANTS,
    name_of,
    required_arguments,
    target_of,
    tensors_used,
    trace,
)

_KEPT_TRACES = 8


@dataclasses.dataclass
class Stage:
    nodes: list[fx.Node]
    #: By earlier stage, the values that it computes for this one. A skip connection comes straight here.
    receives: dict[int, list[fx.Node]]
    #: By later stage, the values that it needs from this one.
    sends: dict[int, list[fx.Node]]


class Partition:
    def __init__(self, model: nn.Module, options: PipelineOptions, count: int) -> None:
        self._model = model
        self._opened = _opened(model, options)
        self._stages: dict[object, list[Stage]] = {}
        calls = _calls(nodes := trace(model, self._opened, required_arguments(model), ()))
        starts = _choose_starts(model, calls, options, count)
        #: For each later stage, the module whose call begins it, and how many calls of it come before.
        self._cuts = [
            (calls[at].target, sum(c.target == calls[at].target for c in calls[:at])) for at in starts
        ]
        #: The stages that use each parameter and buffer. One that none uses rests on the last.
        self.users: dict[Tensor, list[int]] = {}
        for index, stage in enumerate(self._cut(nodes)):
            for tensor in {tensor for node in stage.nodes for tensor in tensors_used(node)}:
                self.users.setdefault(tensor, []).append(index)
        self.users = {t: self.users.get(t, [count - 1]) for t in (*model.parameters(), *model.buffers())}
        for name, module in model.named_modules():
            if isinstance(module, compat.BatchNorm) and any(len(self.users[b]) > 1 for b in module.buffers()):
                raise ShardwiseError(
                    f"'{name}' runs in two stages, whose running statistics cannot be kept as one. "
                    "Split elsewhere, or give each use its own BatchNorm."
                )

    def stages(self, positional: int, keywords: tuple[str, ...]) -> list[Stage]:
        """For a call with these arguments. Traced again when a setting that forward may read has changed."""
        key = positional, keywords, tuple(map(_settings, self._opened))
        if key not in self._stages:
            self._stages = dict(list(self._stages.items())[-_KEPT_TRACES:])
            self._stages[key] = self._cut(trace(self._model, self._opened, positional, keywords))
        return self._stages[key]

    def _cut(self, nodes: Sequence[fx.Node]) -> list[Stage]:
        calls = _calls(nodes)
        starts = {
            call for name, n in self._cuts for call in [c for c in calls if c.target == name][n : n + 1]
        }
        if len(starts) < len(self._cuts):
            raise ShardwiseError(
                "With these arguments, forward skips a module at which a stage begins. Split elsewhere."
            )
        stages = [Stage([], {}, {})]
        home: dict[fx.Node, int] = {}
        for node in nodes:
            if node in starts:
                stages.append(Stage([], {}, {}))
            if is_everywhere(node):
                continue
            index = home[node] = len(stages) - 1
            stages[index].nodes.append(node)
            for source in node.all_input_nodes:
                if home.get(source, index) != index:
                    values = stages[index].receives.setdefault(home[source], [])
                    stages[home[source]].sends[index] = values
                    values += [source] * (source not in values)
        return stages


def is_everywhere(node: fx.Node) -> bool:
    """The batch and the model's attributes, which a stage reads for itself."""
    is_argument = node.target is operator.getitem and getattr(node.args[0], "op", "") == "placeholder"
    return is_argument or node.op in ("placeholder", "get_attr")


def even_starts(sizes: Sequence[int], count: int) -> list[int]:
    """Where stages 2 to `count` start, so that the largest sum of `sizes` is least and none is empty."""

    def greedy(limit: int) -> list[int]:
        starts: list[int] = []
        held = 0
        for index, size in enumerate(sizes):
            one_each_is_left = len(sizes) - index <= count - 1 - len(starts)
            if index and (held + size > limit or one_each_is_left):
                starts.append(index)
                held = 0
            held += size
        return starts

    low, high = max(sizes), sum(sizes)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(greedy(middle)) < count else (middle + 1, high)
    return greedy(low)


def _settings(module: nn.Module) -> Hashable:
    """Its layers, mode, hooks and plain attributes, and those of an attribute such as a config."""
    owners = [module, *(value for value in vars(module).values() if not isinstance(value, Tensor))]
    values = (item for owner in owners for item in getattr(owner, "__dict__", {}).items())
    layers = tuple(name for name, _ in module.named_modules(remove_duplicate=False))
    return layers, hooks.hook_ids(module), tuple(item for item in values if isinstance(item[1], CONSTANTS))


def _calls(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if node.op == "call_module"]


def _is_sequential(model: nn.Module) -> bool:
    return type(model).forward is nn.Sequential.forward


def _opened(model: nn.Module, options: PipelineOptions) -> list[nn.Module]:
    """The modules that a cut may pass through: those that enclose a place to cut."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if options.split_points is not None:
        for name in options.split_points:
            if not name or name not in modules:
                near = [one for one in modules if one and one.count(".") <= name.count(".")]
                raise ConfigError(
                    f"split_points: the model has no module '{name}'. {suggest(name, near[:30])}"
                )
        places = options.split_points
    elif options.balance is not None:
        places = []
    else:
        blocks = set(repeated_blocks(model))
        children = {name for name in modules if name and "." not in name}
        places = [name for name, module in modules.items() if module in blocks]
        if _is_sequential(model):  # only through plain stacks, which can always be followed
            places = [
                name
                for name in places
                if name not in children and _is_sequential(modules[name.split(".")[0]])
            ]
    paths = {".".join(name.split(".")[:depth]) for name in places for depth in range(name.count(".") + 1)}
    return [module for name, module in modules.items() if name in paths or module is model]


def _choose_starts(model: nn.Module, calls: list[fx.Node], options: PipelineOptions, count: int) -> list[int]:
    if options.balance is not None:
        if not _is_sequential(model):
            raise ConfigError(
                f"balance counts the layers of an nn.Sequential, and {type(model).__name__} is not one. "
                "Use split_points, or neither to split by size."
            )
        if sum(options.balance) != len(calls):
            raise ConfigError(
                f"balance={options.balance} adds up to {sum(options.balance)} layers, and the model has "
                f"{len(calls)}. Make them equal, or remove balance to split by size."
            )
        return list(itertools.accumulate(options.balance[:-1]))
    if options.split_points is not None:
        starts: list[int] = []
        for name in options.split_points:
            inside, after = set(model.get_submodule(name).modules()), max(starts, default=0)
            starts += [at for at, call in enumerate(calls) if at > after and target_of(call) in inside][:1]
        if len(starts) < len(options.split_points):
            raise ConfigError(
                f"split_points={options.split_points} must be called in this order, and after the first layer. "
                f"forward calls: {', '.join(map(name_of, calls))}."
            )
        return starts
    if len(calls) < count:
        raise ConfigError(
            f"The model has {len(calls)} layers to split between, too few for {count} stages. "
            "Name inner modules in split_points, or lower stages."
        )
    return even_starts([sum(p.numel() for p in target_of(call).parameters()) for call in calls], count)
