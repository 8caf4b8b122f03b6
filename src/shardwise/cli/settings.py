"""What a run records of its config, and how a later attempt's differs from that.

config.yaml has an expression for each value from the environment, so a token may change between attempts. Such
a value may also be a learning rate, though. Numbers that training takes are no secrets, and go into each checkpoint.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sized
from typing import Any

import yaml

from shardwise.cli.recipe import Recipe, referred_to
from shardwise.cli.samples import Data, Stream, checksum
from shardwise.configs import secrets

#: Keys that decide how a run is carried out, not what it learns.
_FREE_KEYS = (
    *("engine", "host", "devices", "output", "resume", "workers", "microbatch_size"),
    *("log_every", "tensorboard", "checkpoint", "validation", "sample", "export", "profile"),
)
#: Keys whose values live on in a checkpoint, which would silently win over new ones.
_FIXED_KEYS = ("model", "pretrained", "lora", "quantize", "optimizer", "scheduler")


def stored(recipe: Recipe) -> dict[str, Any]:
    """The settings, and the variables that their expressions refer to."""
    values = secrets.overlaid(_values(recipe), recipe.written) | {"resume": False, "output": None}
    for _ in recipe.written:
        needed = referred_to([value for _, value in _leaves(values) if isinstance(value, secrets.Expression)])
        values |= {key: value for key, value in recipe.written.items() if key in needed - values.keys()}
    return values


def as_yaml(recipe: Recipe) -> str:
    return yaml.safe_dump(_escaped(stored(recipe)), sort_keys=False, allow_unicode=True)


def objection(earlier: dict[str, Any], recipe: Recipe) -> str | None:
    """Why `recipe` does not continue the run whose config.yaml has `earlier`, and what to do."""
    now, real = stored(recipe), _values(recipe)
    # A key that an earlier release did not write had its default.
    earlier = now | {one.name: one.default for one in dataclasses.fields(Recipe)} | earlier
    changes = {key: _differences(earlier[key], now[key], real.get(key), key) for key in now}
    return _objection({key: found[0] for key, found in changes.items() if found}, recipe)


def witnesses(recipe: Recipe, data: Data) -> dict[str, Any]:
    """For a checkpoint: what it may tell of the values from the environment, by their keys."""
    real = dict(_leaves(_values(recipe)))
    found: dict[str, Any] = {}
    for key in (key for key, value in _leaves(stored(recipe)) if isinstance(value, secrets.Expression)):
        block = key.partition(".")[0]
        if block == "data":
            first = data.first if isinstance(data, Stream) else data[0]
            found["data"] = [len(data) if isinstance(data, Sized) else None, checksum(first, text=False)]
        elif block not in _FREE_KEYS:
            inside = {name: value for name, value in real.items() if f"{name}.".startswith(f"{key}.")}
            found |= {
                name: value
                for name, value in inside.items()
                if isinstance(value, int | float) or name == "loss_weight"
            }
    return found


def objection_of_witnesses(earlier: dict[str, Any], now: dict[str, Any], recipe: Recipe) -> str | None:
    changed = [key for key in now if earlier.get(key, now[key]) != now[key]]
    return _objection(
        {key.partition(".")[0]: f"another {key} than the environment gives now" for key in changed}, recipe
    )


@contextlib.contextmanager
def without_secrets(optimizer: Any, scheduler: Any) -> Iterator[None]:
    """Their state holds their arguments. Inside, a checkpoint neither gets those nor brings old ones back."""
    holders = [*optimizer.param_groups, *([] if scheduler is None else [vars(scheduler)])]
    taken = [
        {
            key: holder.pop(key)
            for key, value in list(holder.items())
            if isinstance(value, str) and secrets.hide(value) != value
        }
        for holder in holders
    ]
    try:
        yield
    finally:  # a load replaces the groups
        for holder, values in zip(
            [*optimizer.param_groups, *holders[len(optimizer.param_groups) :]], taken, strict=True
        ):
            holder.update(values)


def _objection(changes: dict[str, str], recipe: Recipe) -> str | None:
    if fixed := [changes[key] for key in _FIXED_KEYS if key in changes]:
        return f"{fixed[0]}. Choose another output."
    if not recipe.resume and (others := [change for key, change in changes.items() if key not in _FREE_KEYS]):
        return f"{others[0]}. Choose another output, or add resume=true to go on with the new value."
    return None


def _values(recipe: Recipe) -> dict[str, Any]:
    values = dataclasses.asdict(recipe)
    del values["written"]
    return json.loads(json.dumps(values, default=str))


def _escaped(value: Any) -> Any:
    """All else is resolved, so what looks like an interpolation there is text."""
    if isinstance(value, dict):
        return {key: _escaped(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    if isinstance(value, secrets.Expression):
        return str(value)
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield key, value
        return
    for name, entry in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(entry, f"{key}.{name}" if key else str(name))


def _differences(earlier: Any, now: Any, real: Any, key: str) -> list[str]:
    if isinstance(earlier, dict) and isinstance(now, dict):
        real = real if isinstance(real, dict) else {}
        return [
            one
            for n in earlier | now
            for one in _differences(earlier.get(n), now.get(n), real.get(n), f"{key}.{n}")
        ]
    if earlier == _escaped(now):
        return []
    if not any(isinstance(value, secrets.Expression) for _, value in _leaves(now)):
        return [f"{key}={earlier}, not {now}"]
    # The earlier attempt may have recorded the value itself.
    return [] if str(earlier) == str(_escaped(real)) else [f"another {key} than {now}"]
