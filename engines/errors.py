"""The errors that shardwise raises on purpose. Each says what was found, why it fails and what to do."""

import difflib
from collections.abc import Iterable


class ShardwiseError(RuntimeError):
    """Something that cannot give the result of one plain process."""


class ConfigError(ShardwiseError, ValueError):
    """An unknown name, an unknown option or a value that an option does not take."""


class CheckpointError(ShardwiseError):
    """A checkpoint that cannot be written, or cannot be loaded into these objects."""


class PeerError(ShardwiseError):
    """Another rank died or stalled. This rank is not the cause."""


def summarise(error: BaseException) -> str:
    """Its class and its first line, to quote in another message."""
    return f"{type(error).__name__}: {error}".splitlines()[0]


def suggest(found: object, choices: Iterable[str]) -> str:
    """The sentences that follow an unknown name: the nearest choice, if one is near, and all of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(found).lower(), choices, n=1, cutoff=0.5)
    hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{hint}Choose from: {', '.join(choices)}."
