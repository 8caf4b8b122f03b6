"""YAML as people save it, to plain containers. Nothing that a file names is imported or called."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import charset_normalizer
import yaml

from shardwise.configs.limits import MAX_BYTES, MAX_DEPTH, check_events
from shardwise.configs.spelling import fold
from shardwise.engines.errors import ConfigError

# libyaml is ten times faster, and takes a tab after a colon or at the end of a line as the spec says.
if TYPE_CHECKING or not yaml.__with_libyaml__:  # noqa: SIM108 (mypy needs a statement)
    _SafeLoader = yaml.SafeLoader
else:
    _SafeLoader = yaml.CSafeLoader

#: Offered more, charset-normalizer takes Windows-1252 for one of its neighbours.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]

_TAG = "tag:yaml.org,2002:"
_INT = re.compile(r"[-+]?(0|[1-9][0-9_]*|0x[0-9a-fA-F]+)$")
_FLOAT = re.compile(
    r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9][0-9_]*[eE][-+]?[0-9]+"
    r"|\.(inf|Inf|INF))$|\.(nan|NaN|NAN)$"
)
_STRING_OR_COMMENT = re.compile(
    r"""("(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?)|(?<![^\s,{])(?://.*|/\*(?s:.*?)(?:\*/|\Z))"""
)
_SURROGATE_PAIR = re.compile(r"(?<!\\)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)


class _Loader(_SafeLoader):
    """YAML 1.1 reads 1e7 as a string, 0600 as 384, 1:30 as 90 and 2024-01-01 as a date. This does not."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [pair for pair in pairs if pair[0].removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, pairs in _SafeLoader.yaml_implicit_resolvers.items()
    }


_Loader.add_implicit_resolver(_TAG + "int", _INT, list("-+0123456789"))
_Loader.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))


@dataclasses.dataclass(eq=False)
class Document:
    """One source of settings, and where in it each key stands."""

    label: str
    values: dict[Any, Any]
    #: Line numbers by key path, in folded spelling.
    lines: dict[tuple[str, ...], int] = dataclasses.field(default_factory=dict)

    def place(self, path: tuple[str, ...]) -> str:
        """The file, with the line of `path` or of the nearest key above it."""
        for length in range(len(path), 0, -1):
            if line := self.lines.get(tuple(map(fold, path[:length]))):
                return f"{self.label}, line {line}"
        return self.label


def decode(data: bytes) -> charset_normalizer.CharsetMatch | None:
    """The library ranks readings by how much they look like prose, which a config or a list of names does not.

    So none is dropped for that. UTF-8, which other bytes do not form by chance, goes first, then one with lines.
    """
    readings = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf)
    return max(readings, key=_plausibility, default=None)


def _plausibility(reading: charset_normalizer.CharsetMatch) -> tuple[bool, bool]:
    return (False, False) if "\0" in str(reading) else (reading.encoding == "utf_8", "\n" in str(reading))


def read_json(path: Path) -> dict[str, Any]:
    """A model's config.json, whose lists of labels may be far longer than a config of ours."""
    try:
        values = json.loads(_read_text(path, str(path), 16 * MAX_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path}: expected a JSON object, not {str(values)[:40]!r}.")
    return values


def read_file(path: Path, label: str) -> Document:
    lines: dict[tuple[str, ...], int] = {}
    values = parse(_read_text(path, label, MAX_BYTES), label, lines)
    if values is None:
        raise ConfigError(f"{label}: the file is empty. The shortest config is 'engine: sharded_ddp'.")
    if isinstance(values, str) and not values.isascii() and ":" not in values:  # most bytes are valid UTF-16
        raise ConfigError(f"{label}: holds no 'key: value' line, so it is not YAML text.")
    if not isinstance(values, dict):
        found = "a list" if isinstance(values, list) else f"the text {str(values)[:40]!r}"
        raise ConfigError(f"{label}: expected 'key: value' lines, with a space after the colon, not {found}.")
    return Document(label, values, lines)


def parse(text: str, label: str, lines: dict[tuple[str, ...], int] | None = None) -> Any:
    """The value of the one document in `text`. Fills `lines` with the line of each key."""
    try:
        check_events(yaml.parse(text, _Loader), label)
        nodes = [node for node in yaml.compose_all(text, _Loader) if node.tag != _TAG + "null"]
        if len(nodes) > 1:
            raise ConfigError(
                f"{label}, line {nodes[1].start_mark.line + 1}: a second document begins. "
                "Remove the '---' above it, or make it a file of its own."
            )
        if not nodes:
            return None
        found = dict(_key_lines(nodes[0], (), label))
        if lines is not None:
            lines.update(found)
        return _Loader("").construct_document(nodes[0])
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_message(error, text, label)) from None
    except ConfigError:
        raise
    except yaml.YAMLError:
        raise ConfigError(f"{label}: holds control characters, so it is not YAML text.") from None
    except (ValueError, KeyError, AttributeError) as error:  # PyYAML's constructors on `!!int x` and the like
        raise ConfigError(f"{label}: a value does not fit its tag: {error}.") from None


def _read_text(path: Path, label: str, limit: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"{label}: cannot be read: {error.strerror}.") from None
    if len(data) > limit:
        raise ConfigError(f"{label}: larger than {limit >> 20} MiB. Is it really a config file?")
    if (match := decode(data)) is None:
        raise ConfigError(
            f"{label}: not YAML text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as UTF-8."
        )
    # Files joined with cat keep their byte order marks, and DOS editors end with Ctrl-Z.
    text = re.sub(r"\r+\n|\r", "\n", str(match).replace("\ufeff", "")).rstrip("\x1a")
    if re.match(r'\s*(//|/\*|\{\s*["/])', text):  # DeepSpeed allows comments in its JSON
        text = _STRING_OR_COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    if text.lstrip().startswith("{"):  # JSON escapes an emoji as two halves, which YAML refuses
        text = _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)
    return re.sub(r"(?m)^( *[\w.-]+:)\u00a0", r"\1 ", text)  # pasted from a web page


def _key_lines(node: yaml.Node, path: tuple[str, ...], label: str) -> Iterator[tuple[tuple[str, ...], int]]:
    """Each key's path and line. Refuses the keys that PyYAML would drop or misplace in silence."""
    if isinstance(node, yaml.SequenceNode):
        for index, entry in enumerate(node.value):
            yield from _key_lines(entry, (*path, str(index)), label)
    if not isinstance(node, yaml.MappingNode):
        return
    seen: dict[str, int] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"{label}, line {line}: a key must be a name, not a list or a mapping.")
        if key.tag in (_TAG + "bool", _TAG + "null"):  # `on` and `no` are names here
            key.tag = _TAG + "str"
        if not key.style and key.value[:1].isspace():
            raise ConfigError(f"{label}, line {line}: indented with no-break spaces. Use plain spaces.")
        if key.value in seen and key.tag != _TAG + "merge":
            raise ConfigError(
                f"{label}, line {line}: duplicate key '{'.'.join((*path, key.value))}', "
                f"first given on line {seen[key.value]}. Keep one."
            )
        seen[key.value] = line
        yield tuple(map(fold, (*path, key.value))), line
        yield from _key_lines(value, (*path, key.value), label)


def _syntax_message(error: yaml.MarkedYAMLError, text: str, label: str) -> str:
    rows = text.split("\n")
    number = min(error.problem_mark.line if error.problem_mark else 0, len(rows) - 1)
    row = rows[number]
    place = f"{label}, line {number + 1}"
    if re.match(r" *\t", row) and re.search("tab|cannot start any token", str(error.problem)):
        return f"{place}: {row.strip()[:60]!r} is indented with a tab. YAML takes only spaces there."
    if "nesting depth" in str(error.problem):  # libyaml looks ahead, and meets its own limit first
        return f"{place}: nested more than {MAX_DEPTH} levels deep."
    if "could not determine a constructor" in str(error.problem):
        return f"{place}: tags are not read, so that a file can run no code: {row.strip()[:60]!r}."
    return f"{place}: not valid YAML near {row.strip()[:60]!r}: {error.problem}."
