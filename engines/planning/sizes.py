"""Amounts of memory as people write them."""

import math
import re

from shardwise.engines.errors import ConfigError

_UNITS = {
    "B": 1,
    **{f"{prefix}B": 1000**power for power, prefix in enumerate("kMGT", 1)},
    **{f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGT", 1)},
}


def parse_bytes(name: str, value: float | str) -> int:
    """`24GB`, `80 GiB`, `24g` or a number of bytes."""
    number, unit = re.fullmatch(r"(?s)(.*?)\s*([a-z]*)", str(value).strip().lower()).groups()  # type: ignore[union-attr]
    factors = {one.lower().removesuffix("b"): factor for one, factor in _UNITS.items()}
    try:
        amount = float(number) * factors[unit.removesuffix("b")]
    except (KeyError, ValueError):
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise ConfigError(f"'{name}' takes an amount of memory such as 24GB or 80GiB, not {value!r}.")
    if not unit and 0 < amount < 1000:
        raise ConfigError(f"'{name}' is {value}, which would mean bytes. Give a unit, as in {value}GB.")
    return round(amount)


def parse_headroom(value: float | str, memory: int | None) -> int:
    """A size, or a percentage of `memory`."""
    if percent := re.fullmatch(r"\s*(\d{1,2}(\.\d*)?)\s*%\s*", str(value)):
        return round((memory or 0) * float(percent[1]) / 100)
    if "%" in str(value) or (isinstance(value, float) and 0 < value < 1):
        raise ConfigError(f"'headroom' takes a size such as 2GB, or a percentage such as 10%, not {value!r}.")
    nbytes = parse_bytes("headroom", value)
    if memory is not None and nbytes >= max(memory, 1):
        raise ConfigError(f"A headroom of {value} leaves nothing of {format_bytes(memory)}. Lower it.")
    return nbytes


def format_bytes(amount: float) -> str:
    """In decimal units, to three digits."""
    for unit in ("B", "kB", "MB", "GB"):
        if (scaled := amount / _UNITS[unit]) < 999.5:
            return f"{scaled:.3g} {unit}"
    scaled = amount / _UNITS["TB"]
    return f"{scaled:.3g} TB" if scaled < 999.5 else f"{scaled:,.0f} TB"
