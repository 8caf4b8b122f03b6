"""Option names and values as people type them, to the spelling that the option classes take.

- Keys and choices may have any letter case, and `-` for `_`. Class names and module patterns keep their case.
- `fp16` is also `16`, `16-mixed`, `float16` and `half`. `bf16` is also `bf16-mixed` and `bfloat16`. `fp32` is also
  `32`, `32-true` and `float32`.
- A number may be `1e7` or `10_000_000`, quoted or not. `0600` is 600.
- True and false are also `yes`, `no`, `on`, `off`, `1` and `0`, quoted or not.
- A list may be one entry alone, or entries with commas: `wrap: Attention, MLP`.

What is not recognised passes through unchanged, and the option class refuses it with the valid choices.
"""

import dataclasses
import re
import types
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from shardwise.engines.options import alternatives, option_types

DTYPE_SPELLINGS = {
    "fp32": ("32", "32-true", "float32", "torch.float32"),
    "bf16": ("bf16-mixed", "bfloat16", "torch.bfloat16"),
    "fp16": ("16", "16-mixed", "fp16-mixed", "float16", "half", "torch.float16"),
}
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "n", "off", "0"), False)
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?")
#: Free strings whose valid values are all lower case. Class names and patterns keep their case.
_CASELESS = ("device", "compile")


def fold(word: object) -> str:
    """One spelling for any letter case, and for `-` or a space in place of `_`."""
    return re.sub(r"[-\s]", "_", str(word).strip().lower())


def option_class_in(annotation: Any) -> type | None:
    """The nested option class that an annotation allows, if any."""
    classes = (one for one in alternatives(annotation) if isinstance(one, type))
    return next(filter(dataclasses.is_dataclass, classes), None)


def canonical_options(values: Mapping[str, Any], options_class: type) -> dict[str, Any]:
    """`values`, whose keys are folded already, with each value spelled as its annotation wants."""
    annotations = option_types(options_class)
    canonical = {}
    for key, value in values.items():
        annotation = annotations.get(key, Any)
        if value is None and option_class_in(annotation) is annotation:
            continue  # a heading whose lines are all commented out
        caseless = key in _CASELESS and isinstance(value, str)
        canonical[key] = canonical_value(value.strip().lower() if caseless else value, annotation)
    return canonical


def canonical_value(value: Any, annotation: Any) -> Any:
    members = alternatives(annotation)
    by_origin = {get_origin(member): get_args(member) for member in members}
    if isinstance(value, Mapping):
        if nested := option_class_in(annotation):
            return canonical_options({fold(key): entry for key, entry in value.items()}, nested)
        if dict in by_origin:
            return {key: canonical_value(entry, by_origin[dict][1]) for key, entry in value.items()}
    if isinstance(value, list | tuple) and list in by_origin:
        return [canonical_value(entry, by_origin[list][0]) for entry in value]
    if not isinstance(value, str | int | float):
        return value

    word = fold(value)
    for choice in (one for member in members if get_origin(member) is Literal for one in get_args(member)):
        if word in map(fold, (choice, *DTYPE_SPELLINGS.get(choice, ()))):
            return choice
    if isinstance(value, bool):
        return value
    if (int in members or float in members) and _NUMBER.fullmatch(text := str(value).strip().lower()):
        return value if not isinstance(value, str) else int(text) if text.isdigit() else float(text)
    if bool in members and word in _BOOLEANS:
        return _BOOLEANS[word]
    if types.NoneType in members and word in ("none", "null"):
        return None
    if list in by_origin and str not in members and word not in ("none", "null", ""):
        entries = [entry.strip() for entry in value.split(",")] if isinstance(value, str) else [value]
        return canonical_value(entries, annotation)
    return value
