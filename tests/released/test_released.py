"""A program written against a release keeps working. Each `.jsonl` file here is one release's surface."""

import json
from pathlib import Path

import pytest

from tests.released.surface import surface

RELEASES = sorted(Path(__file__).parent.glob("*.jsonl"))
SECTIONS = ["exports", "objects", "options", "aliases", "choices", "flags", "keys"]


@pytest.fixture(scope="module")
def today():
    return surface()


def accepts_the_same_calls(old, new):
    """Arguments keep their names, places and defaults. New ones are optional, and follow or are keywords."""
    places = [[name for name, kind, _ in one if kind.startswith("POSITIONAL")] for one in (old, new)]
    now = {name: (kind, default) for name, kind, default in new}
    kept = all(
        name in now and now[name][0] == kind and default in (None, now[name][1])
        for name, kind, default in old
    )
    added = [now[name] for name in now.keys() - {name for name, _, _ in old}]
    optional = all(default is not None or kind.startswith("VAR") for kind, default in added)
    return kept and optional and places[1][: len(places[0])] == places[0]


def still_holds(old, new):
    if isinstance(old, list):
        return isinstance(new, list) and accepts_the_same_calls(old, new)
    return old in (None, "required", new)


@pytest.mark.parametrize("section", SECTIONS)
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_what_was_released_is_still_offered(today, release, section):
    rows = [row[1:] for row in map(json.loads, release.read_text().splitlines()) if row[0] == section]
    broken = {
        f"{holder}: {name}": (old, now.get(name, "gone"))
        for holder, name, old in rows
        if name not in (now := today[section].get(holder, {})) or not still_holds(old, now[name])
    }
    assert rows
    assert not broken


@pytest.mark.parametrize(
    "new",
    [
        [["b", "POSITIONAL_OR_KEYWORD", "1"]],
        [["a", "POSITIONAL_OR_KEYWORD", "2"]],
        [["a", "KEYWORD_ONLY", "1"]],
        [["a", "POSITIONAL_OR_KEYWORD", "1"], ["b", "KEYWORD_ONLY", None]],
        [["b", "POSITIONAL_OR_KEYWORD", "1"], ["a", "POSITIONAL_OR_KEYWORD", "1"]],
    ],
    ids=["renamed", "default", "kind", "required", "moved"],
)
def test_a_changed_signature_is_noticed(new):
    assert not accepts_the_same_calls([["a", "POSITIONAL_OR_KEYWORD", "1"]], new)
