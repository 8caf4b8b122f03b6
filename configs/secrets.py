"""A value from `${oc.env:...}` may be a secret, so what is stored and printed is that expression instead.

Files get the expression where the config has it. Messages, which other people's code writes too, are searched for
the values. No digest of one is kept, since a short secret could be found from it by trying.
"""

import contextlib
import functools
import os
import re
import sys
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardwise.configs.spelling import canonical_value

_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*[\\'\"]*([^\s\\'\",{}$]+)")
#: Shorter values occur in any message by chance.
_SHORTEST = 4
#: From this length on, a value is also found inside a longer word, or cut short.
_LONG = 8

#: The expression for each value that this process has met.
known: dict[str, str] = {}


class Expression(str):
    """An interpolation as it was written, which stands for a value that depends on the environment."""


def remember(values: Any) -> None:
    """Note each variable that unresolved `values` name, before any of them can reach a message."""
    for name in _VARIABLE.findall(str(values)):
        if value := os.environ.get(name):
            known[value] = f"${{oc.env:{name}}}"


def as_written(config: Any, resolved: Mapping[Any, Any]) -> dict[Any, Any]:
    """The `resolved` keys of a DictConfig, with an `Expression` for each value that the environment decides."""
    unresolved = OmegaConf.to_container(config)
    blind = OmegaConf.create(_without_environment(unresolved), flags={"allow_objects": True})

    def written(own: Any, blind: Any, values: Any) -> Any:
        raw: Any = OmegaConf.to_container(own)
        entries = {}
        for key, value in values.items() if isinstance(values, Mapping) else enumerate(values):
            try:
                child = blind[key]
            except OmegaConfBaseException:
                entries[key] = Expression(raw[key])
                _remember_derived(value, raw[key])
            else:
                entries[key] = written(own[key], child, value) if OmegaConf.is_config(child) else value
        return entries if isinstance(values, Mapping) else list(entries.values())

    return written(config, blind, resolved)


def overlaid(values: Any, written: Any) -> Any:
    """`values`, which may have been respelled since, with the expressions that `written` has."""
    if isinstance(values, dict) and isinstance(written, dict):
        folded = {str(key).lower().replace("-", "_"): entry for key, entry in written.items()} | written
        return {key: overlaid(value, folded.get(key)) for key, value in values.items()}
    if isinstance(values, list) and isinstance(written, list) and len(values) == len(written):
        return list(map(overlaid, values, written))
    return written if isinstance(written, Expression) else values


def hide(text: str, *, numbers: bool = True) -> str:
    """`text` with expressions for the known values. Without `numbers`, short ones stay, as in a step's count."""
    for value, expression in sorted(known.items(), key=lambda pair: -len(pair[0])):
        if numbers or len(value) >= _LONG or isinstance(canonical_value(value, float), str):
            for pattern in _patterns(value):
                parts = text.split(expression)  # whose name may be like the value
                text = expression.join(pattern.sub(expression.replace("\\", r"\\"), part) for part in parts)
    return text


@contextlib.contextmanager
def hiding(inherited: Mapping[str, str] = {}) -> Iterator[None]:
    """Inside, whatever Python writes to stdout and stderr is searched: prints, warnings and logs."""
    before = dict(known)
    known.clear()
    known.update(inherited)
    with contextlib.ExitStack() as stack:
        for stream, numbers in ((sys.stdout, False), (sys.stderr, True)):
            # On the stream itself, which logging's handlers hold already.
            if hasattr(stream, "__dict__") and "write" not in vars(stream):
                vars(stream)["write"] = functools.partial(_write, stream.write, numbers)
                stack.callback(vars(stream).pop, "write")
        stack.callback(known.update, before)
        stack.callback(known.clear)
        yield


def _write(write: Any, numbers: bool, text: str) -> int:
    write(hide(text, numbers=numbers) if isinstance(text, str) else text)
    return len(text)


@functools.cache
def _patterns(value: str) -> list[re.Pattern[str]]:
    """As it is, escaped, in a URL, in our canonical spelling, line by line, and cut short."""
    lines = [line for line in value.splitlines() if len(line) >= _LONG]
    forms = {
        value.strip(),
        repr(value)[1:-1],
        urllib.parse.quote(value, ""),
        urllib.parse.quote_plus(value),
        *lines,
    }
    patterns = []
    for form in sorted(forms, key=len, reverse=True):
        letters = [r"[-_\s]" if re.match(r"[-_\s]", letter) else re.escape(letter) for letter in form]
        if len(form) >= _LONG:
            starts = ("".join(letters[:length]) for length in range(min(len(form) - 1, 100), _LONG - 1, -1))
            patterns.append("|".join(["".join(letters), *(rf"{start}(?![\w/-])" for start in starts)]))
        elif len(form) >= _SHORTEST:
            patterns.append(rf"(?<![^\W_]){''.join(letters)}(?![^\W_])")
    return [re.compile(pattern, re.IGNORECASE) for pattern in patterns]


def _remember_derived(value: Any, expression: str) -> None:
    """Such as an entry of a decoded mapping, or the value of a variable whose name is an interpolation."""
    if isinstance(value, Mapping | list):
        for entry in value.values() if isinstance(value, Mapping) else value:
            _remember_derived(entry, expression)
    elif (
        isinstance(value, str)
        and value not in expression
        and not any(one in value for one in known if len(one) >= _SHORTEST)
    ):
        known[value] = expression


def _without_environment(value: Any) -> Any:
    """In this copy, resolving fails for all that depends on the environment, however indirectly."""
    if isinstance(value, dict):
        return {key: _without_environment(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_without_environment, value))
    return re.sub(r"(\$\{\s*)oc\.env\b", r"\1no.such.resolver", value) if isinstance(value, str) else value
