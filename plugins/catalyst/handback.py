"""What spawned ranks give back, so that the caller's objects end as if they had trained in its process."""

import dataclasses
import inspect
import secrets
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardwise.engines import Engine, compat
from shardwise.engines.checkpoint import locate
from shardwise.plugins.catalyst.components import KINDS, members, stateful, whole_state
from shardwise.plugins.catalyst.experiment import Experiment
from shardwise.plugins.common.state import live_states

_RESULTS = (
    *("batch_metrics", "loader_metrics", "epoch_metrics", "experiment_metrics"),
    *("epoch_step", "batch_step", "sample_step", "need_early_stop", "loader_key"),
)


def reachable_from(runner: Any) -> list[Any]:
    """Its attributes, and the variables that its `get_` methods refer to."""
    reachable = list(vars(runner).values())
    for kind in (*KINDS, "callbacks", "loaders"):
        if inspect.ismethod(getter := getattr(runner, f"get_{kind}")):
            names = inspect.getclosurevars(getter)
            reachable += [*names.nonlocals.values(), *names.globals.values()]
    return reachable


def callers_objects(runner: Any) -> list[Any]:
    """The components that exist before the ranks do. Sent along with the runner, they keep their identity."""
    reachable = reachable_from(runner)
    found = [one for value in reachable for one in members(value) if not isinstance(one, type)]
    return [
        one
        for one in found
        if isinstance(one, nn.Module | Optimizer)
        or (hasattr(one, "optimizer") and hasattr(one, "state_dict"))
    ]


def outline(component: Any) -> Any:
    """What must not have changed for the caller's object to take a rank's state."""
    if isinstance(component, nn.Module):
        return {key: getattr(value, "shape", None) for key, value in component.state_dict().items()}
    if isinstance(component, Optimizer):
        return [len(group["params"]) for group in component.param_groups]
    return None


@dataclasses.dataclass
class Handback:
    results: dict[str, Any]
    #: The state of each of the caller's objects, by its position among them.
    states: dict[int, dict[str, Any]]
    #: For each kind of component, that position, or a dict of positions.
    positions: dict[str, Any]
    #: The model itself, where the caller has none that fits.
    model: Any
    outgrown: list[str]
    #: What to tell the caller, if the state was too large to bring back.
    notice: str | None = None
    #: The exception with which Optuna ended the run.
    pruned: BaseException | None = None

    @classmethod
    def collect(
        cls, runner: Any, core: Engine, experiment: Experiment, known: list[Any], outlines: list[Any]
    ) -> "Handback":
        """All ranks must call. Rank 0's is the one to keep."""
        results = {name: _on_cpu(getattr(runner, name)) for name in _RESULTS}
        # Rank 0's copy, its pickle on both sides of the pipe, and the caller's.
        if (lack := experiment.lack_of_memory(copies=4)) is not None:
            return cls(results, {}, {}, None, [], f"{lack} {_saved_instead(runner, core)}")
        index = {id(one): position for position, one in enumerate(known)}
        states: dict[int, dict[str, Any]] = {}
        positions, outgrown = {}, []
        for kind in KINDS:
            component = getattr(runner, kind)
            places = {index[id(one)]: one for one in members(component) if id(one) in index}
            whole = {place: whole_state(core, one) for place, one in places.items()}
            fits = core.rank != 0 or all(_fits(whole[place], outlines[place]) for place in places)
            if not core.broadcast(fits, label="returning to the caller"):
                outgrown.append(kind)
                continue
            states |= whole
            if component is not None and all(id(one) in index for one in members(component)):
                is_dict = isinstance(component, Mapping)
                positions[kind] = (
                    {key: index[id(one)] for key, one in component.items()}
                    if is_dict
                    else index[id(component)]
                )
        if "model" not in positions:
            if (lack := experiment.lack_of_memory()) is not None:
                return cls(results, {}, {}, None, [], f"{lack} {_saved_instead(runner, core)}")
            experiment.release()
        return cls(results, states, positions, None if "model" in positions else runner.model, outgrown)

    def apply(self, runner: Any, known: list[Any]) -> None:
        vars(runner).update(self.results)
        if self.notice is not None:
            warnings.warn(self.notice, stacklevel=1)
            return
        runner.model = self.model
        for position, state in self.states.items():
            if isinstance(one := known[position], nn.Module):
                is_meta = any(parameter.is_meta for parameter in one.parameters())
                compat.uncompiled(one).load_state_dict(state, strict=False, assign=is_meta)
            else:
                one.load_state_dict(state)
        for kind, place in self.positions.items():
            is_dict = isinstance(place, Mapping)
            setattr(runner, kind, {key: known[at] for key, at in place.items()} if is_dict else known[place])
        for kind in self.outgrown:
            where = " The trained one is runner.model." if kind == "model" else ""
            warnings.warn(
                f"The {kind} gained or lost parameters on the ranks, so yours is left as it was.{where}",
                stacklevel=1,
            )


def _saved_instead(runner: Any, core: Engine) -> str:
    folder = locate(getattr(runner, "_logdir", None) or ".").absolute()
    path = core.broadcast(
        str(folder / f"epoch{runner.epoch_step}-{secrets.token_hex(4)}"), label="saving the result"
    )
    with live_states(members(runner.model)):
        core.save(path, **dict(stateful(runner)))
    return f"Your model is left as it was, and the trained one is saved in {path}"


def _fits(state: dict[str, Any], before: Any) -> bool:
    if isinstance(before, dict):
        shapes = {key: getattr(value, "shape", None) for key, value in state.items()}
        return shapes == {compat.plain_key(key): shape for key, shape in before.items()}
    return before is None or before == [len(group["params"]) for group in state["param_groups"]]


def _on_cpu(values: Any) -> Any:
    return compat.tree_map(lambda one: one.detach().cpu() if hasattr(one, "detach") else one, values)
