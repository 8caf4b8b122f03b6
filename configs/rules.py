"""What every translation of another tool's settings is made of."""

import difflib
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from shardwise.configs.spelling import canonical_value, fold
from shardwise.engines.errors import ConfigError, suggest

Block = dict[str, Any]
#: From a setting's value and its key, which is for messages, to our options.
Rule = Callable[[Any, str], Block]
ABSENT: Any = object()

#: What to do about settings that belong to the training loop, whichever tool they come from.
CLIPPING = "Clip with clip_norm in `shardwise train`, with engine.clip_grad_norm, or in your trainer."
BATCHES = "Set batch_size and microbatch_size in `shardwise train`, or the same in your loader or trainer."
NO_EFFECT = "Only the other tool's implementation has this, and the weights do not depend on it."


def lookup(values: Any, path: str) -> Any:
    """The value at a dotted path in any letter case, or ABSENT."""
    for part in path.split("."):
        keys = [key for key in values if fold(key) == fold(part)] if isinstance(values, Mapping) else []
        if not keys:
            return ABSENT
        values = values[keys[-1]]  # an override in another case than the file's comes last
    return values


def flag(value: Any, key: str) -> bool:
    found = canonical_value(value, bool | None)
    if not isinstance(found, bool | None):
        raise ConfigError(f"'{key}' takes true or false, not {value!r}.")
    return bool(found)


def number(value: Any, key: str) -> float:
    found = canonical_value(value, float)
    if isinstance(found, bool) or not isinstance(found, int | float):
        raise ConfigError(f"'{key}' takes a number, not {value!r}.")
    return found


def mapping(value: Any, key: str) -> Block:
    if value is not None and not isinstance(value, Mapping):
        raise ConfigError(f"'{key}' takes a mapping, not {value!r}.")
    return {fold(name): entry for name, entry in (value or {}).items()}


def choice(value: Any, key: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    for one in choices:
        if fold(one) == fold(value):
            return one
    raise ConfigError(f"'{key}' cannot be {value!r}. {suggest(value, choices)}")


def when(state: bool, **block: Any) -> Rule:
    return lambda value, key: dict(block) if flag(value, key) is state else {}


def renamed(option: str) -> Rule:
    return lambda value, key: {} if value is None else {option: value}


def fixed_scale(scale: Any) -> Block:
    """A loss scale that never grows. It still backs off after an overflow."""
    return {"init_scale": scale, "growth_interval": 2**31 - 1}


def apex(value: Any, key: str) -> Block:
    """The arguments of `apex.amp.initialize`."""
    arguments = mapping(value, key)
    level = choice(arguments.get("opt_level", "O1"), f"{key}.opt_level", ["O0", "O1", "O2", "O3"])
    if level == "O0" or not flag(arguments.get("enabled", True), f"{key}.enabled"):
        return {"precision": "fp32"}
    # Attributed to this line, so that Python shows it once however often the file is read.
    warnings.warn(f"Apex {level} is replaced by native fp16 autocast with loss scaling.", stacklevel=1)
    scale = arguments.get("loss_scale")
    return {"precision": "fp16"} | (
        {} if fold(scale) in ("none", "dynamic") else {"scaler": fixed_scale(scale)}
    )


class Untranslated:
    """The keys of one file that an engine block cannot express, by what to do about them."""

    def __init__(self, folder: Path = Path()) -> None:
        #: Where the file lies.
        self.folder = folder
        self._keys: dict[str, list[str]] = {}

    def add(self, key: str, advice: str) -> None:
        self._keys.setdefault(advice, []).append(key)

    def warn(self, label: str) -> None:
        if lines := [f"  {', '.join(keys)}: {advice}" for advice, keys in self._keys.items()]:
            warnings.warn("\n".join([f"{label}: not carried over as written:", *lines]), stacklevel=1)


class Section:
    """A mapping of another tool's file. Each key is taken out as it is translated, so none can be missed."""

    def __init__(self, values: Any, path: str, untranslated: Untranslated) -> None:
        self._left, self._path, self.untranslated = mapping(values, path), path, untranslated
        self._asked: list[str] = []
        if len(self._left) < len(values or ()):
            spellings = list(map(fold, values))
            twice = next(key for key in spellings if spellings.count(key) > 1)
            raise ConfigError(f"duplicate key '{self.name(twice)}', in two spellings. Keep one.")

    def name(self, key: str) -> str:
        return f"{self._path}.{key}" if self._path else key

    @property
    def keys_left(self) -> list[str]:
        return list(self._left)

    def is_auto(self, key: str) -> bool:
        """Hugging Face's Trainer and accelerate fill such a value in from their own arguments."""
        return fold(self._left.get(key)) == "auto"

    def take(self, key: str, read: Callable[[Any, str], Any] | None = None, default: Any = None) -> Any:
        """The key's value, checked by `read`. `default` if it is missing, null or "auto"."""
        self._asked.append(key)
        value = self._left.pop(key, None)
        if value is None or fold(value) == "auto":
            return default
        return value if read is None else read(value, self.name(key))

    def section(self, key: str) -> "Section":
        return Section(self.take(key), self.name(key), self.untranslated)

    def note(self, key: str, advice: str) -> None:
        self.untranslated.add(self.name(key), advice)

    def finish(self, advice: Mapping[str, str | None], neutral: Mapping[str, Any] = {}) -> None:
        """Name each key that is left, unless its `advice` is None or its value asks for nothing."""
        for key, value in self._left.items():
            if advice.get(key, "") is None or _asks_nothing(value, neutral.get(key, False)):
                continue
            near = difflib.get_close_matches(key, [*self._asked, *advice], n=1, cutoff=0.8)
            unknown = f"Did you mean '{near[0]}'?" if near else "shardwise has nothing like it. Remove it."
            self.note(key, advice.get(key) or unknown)


def _asks_nothing(value: Any, neutral: Any) -> bool:
    if isinstance(value, Mapping):
        return not value or canonical_value(lookup(value, "enabled"), bool) is False
    return fold(value) in ("none", "auto", "") or canonical_value(value, type(neutral)) == neutral
