"""Decides where a model is cut, and works out what each stage runs, holds, receives and sends.

For that, forward is traced into a graph of calls to the model's own layers, which needs no example batch.
"""

import bisect
import contextlib
import dataclasses
import inspect
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from shardwise.engines import compat
from shardwise.engines.compat import hooks
from shardwise.engines.errors import ConfigError, ShardwiseError, suggest, summarise
from shardwise.engines.modules.blocks import repeated_blocks
from shardwise.engines.pipeline.options import PipelineOptions

_KEPT_TRACES = 8
#: What a trace takes for fixed.
_CONSTANTS = (bool, int, float, str, type(None))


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
        calls = _calls(nodes := _trace(model, self._opened, _required_arguments(model), ()))
        starts = _choose_starts(model, calls, options, count)
        #: For each later stage, the module whose call begins it, and how many calls of it come before.
        self._cuts = [
            (calls[at].target, sum(c.target == calls[at].target for c in calls[:at])) for at in starts
        ]
        #: The stages that use each parameter and buffer. One that none uses rests on the last.
        self.users: dict[Tensor, list[int]] = {}
        for index, stage in enumerate(self._cut(nodes)):
            for tensor in {tensor for node in stage.nodes for tensor in _tensors_used(node)}:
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
            self._stages[key] = self._cut(_trace(self._model, self._opened, positional, keywords))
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

    limits = range(max(sizes), sum(sizes) + 1)
    return greedy(limits[bisect.bisect_left(limits, True, key=lambda limit: len(greedy(limit)) < count)])


def _settings(module: nn.Module) -> Hashable:
    """Its layers, mode, hooks and plain attributes, and those of an attribute such as a config."""
    owners = [module, *(value for value in vars(module).values() if not isinstance(value, Tensor))]
    values = (item for owner in owners for item in getattr(owner, "__dict__", {}).items())
    layers = tuple(name for name, _ in module.named_modules(remove_duplicate=False))
    return layers, hooks.hook_ids(module), tuple(item for item in values if isinstance(item[1], _CONSTANTS))


def _calls(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if node.op == "call_module"]


def _is_sequential(model: nn.Module) -> bool:
    return compat.runs_as(model, nn.Sequential)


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


class _NewConditionError(Exception):
    """Forward asks whether something holds that depends on the batch."""


def _require(condition: Any, expected: bool) -> None:
    if bool(condition) != expected:
        raise ShardwiseError("This batch fails a check that the model's forward makes between its layers.")


class _Tracer(fx.Tracer):
    """Looks only into the `opened` modules. All others run as they are, with any control flow."""

    proxy_buffer_attributes = True

    def __init__(self, opened: Collection[nn.Module], answers: list[bool]) -> None:
        super().__init__()
        self._opened, self._answers = opened, iter(answers)

    def to_bool(self, obj: fx.Proxy) -> bool:
        if (answer := next(self._answers, None)) is None:
            raise _NewConditionError
        self.create_proxy("call_function", _require, (obj, answer), {})
        return answer

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m not in self._opened

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """An opened module's hooks become nodes, so that they run for every batch and on real values."""
        if m not in self._opened:
            return super().call_module(m, forward, args, kwargs)
        if hooks.has_pre_hooks(m):
            args, kwargs = self._through(m, lambda both: hooks.run_pre_hooks(m, *both), (args, kwargs))
        output = super().call_module(m, m.forward, args, kwargs)
        if not hooks.has_forward_hooks(m):
            return output
        return self._through(
            m,
            lambda out, given, keywords: hooks.run_forward_hooks(m, given, keywords, out),
            output,
            args,
            kwargs,
        )

    def _through(self, module: nn.Module, run: Callable[..., Any], value: Any, *others: Any) -> Any:
        """`value` as `run` will return it, with its structure and constants, on which forward may branch."""
        leaves, structure = compat.tree_flatten(value)
        constants = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, _CONSTANTS)}

        def run_hooks(leaves: list[Any], *others: Any) -> list[Any]:
            result = run(compat.tree_unflatten(list(leaves), structure), *others)
            with contextlib.suppress(ValueError):
                results = structure.flatten_up_to(result)
                if all(
                    results[at] is constant or results[at] == constant for at, constant in constants.items()
                ):
                    return results
            raise ShardwiseError(
                f"A hook of the {type(module).__name__} that the pipeline cuts through changes more than tensors, "
                "which the stages were laid out without. Put the hook on a layer inside it."
            )

        results: Any = self.create_proxy("call_function", run_hooks, (leaves, *others), {})
        return compat.tree_unflatten(
            [constants[at] if at in constants else results[at] for at in range(len(leaves))], structure
        )


class _ModelCall(nn.Module):
    """Calls the model with the arguments that a batch gives, so that its other defaults stay constants."""

    def __init__(self, model: nn.Module, positional: int, keywords: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self._positional, self._keywords = model, positional, keywords

    def forward(self, args: Any, kwargs: Any) -> Any:
        args = [args[at] for at in range(self._positional)]
        return type(self.model).forward(self.model, *args, **{key: kwargs[key] for key in self._keywords})


def _required_arguments(model: nn.Module) -> int:
    _, *parameters = inspect.signature(type(model).forward).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return max(1, sum(p.default is p.empty for p in positional))


def _trace(
    model: nn.Module, opened: Collection[nn.Module], positional: int, keywords: tuple[str, ...]
) -> list[fx.Node]:
    """The graph's nodes in order."""
    for name, module in model.named_modules():
        if module in opened and hooks.has_backward_hooks(module):
            raise ShardwiseError(
                f"{repr(name) if name else 'The model'} has a backward hook, and no stage runs all of that module. "
                "Put the hook on a layer inside it."
            )
    entry = _ModelCall(model, positional, keywords)
    advice = (
        "Rewrite the model as an nn.Sequential of its layers, which may be of any kind, or use engine 'fsdp'."
    )
    before = torch.get_rng_state()
    try:
        graph = _follow(entry, opened)
    except Exception as error:  # the model's own code, meeting a symbol where it expects a value
        raise ShardwiseError(
            f"The forward of {type(model).__name__} cannot be followed without data, so it cannot be split "
            f"({summarise(error)}). {advice}"
        ) from error
    if not torch.equal(before, torch.get_rng_state()):
        torch.set_rng_state(before)
        raise ShardwiseError(
            f"The forward of {type(model).__name__} draws random numbers of a fixed shape between its layers, "
            f"which splitting would freeze. Draw them inside a layer. {advice}"
        )
    nodes = list(graph.nodes)
    for node in nodes:
        if node.op in ("call_module", "get_attr"):
            *path, name = str(node.target).split(".")
            node.meta["owner"] = entry.get_submodule(".".join(path)), name
            if not path and getattr(target_of(node), "grad_fn", None) is not None:
                raise ShardwiseError(
                    f"The forward of {type(model).__name__} computes with `parameters()` between its layers, which "
                    f"splitting would freeze. Name each parameter, or do that inside a layer. {advice}"
                )
    return nodes


def _follow(entry: _ModelCall, opened: Collection[nn.Module]) -> fx.Graph:
    """A condition is followed only if it is a check: one of its answers makes forward raise."""
    answers: list[bool] = []
    while True:
        try:
            return _Tracer(opened, answers).trace(entry)
        except _NewConditionError:
            survivors = [answer for answer in (True, False) if _survives(entry, opened, [*answers, answer])]
        if len(survivors) == 2:
            raise fx.proxy.TraceError("it branches on the batch")
        answers.append(survivors != [False])


def _survives(entry: _ModelCall, opened: Collection[nn.Module], answers: list[bool]) -> bool:
    try:
        _Tracer(opened, answers).trace(entry)
    except Exception as error:
        return isinstance(error, _NewConditionError)
    return True


def target_of(node: fx.Node) -> Any:
    """The module that a node calls or the tensor that it reads, as the model holds it now."""
    return getattr(*node.meta["owner"])


def name_of(node: fx.Node) -> str:
    return str(node.target).removeprefix("model.")


def _tensors_used(node: fx.Node) -> list[Tensor]:
    """The parameters and buffers that must be on the rank which runs `node`."""
    used = []
    for source in (node, *(one for one in node.all_input_nodes if one.op == "get_attr")):
        if source.op == "call_module" or source is not node:
            target = target_of(source)
            used += [*target.parameters(), *target.buffers()] if isinstance(target, nn.Module) else [target]
    return [tensor for tensor in used if isinstance(tensor, Tensor)]
