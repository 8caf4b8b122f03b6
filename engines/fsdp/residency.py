"""Decides which units stay gathered."""

from collections.abc import Iterable

from shardwise.engines.fsdp.collectives import UnitCollectives
from shardwise.engines.fsdp.unit import Unit


class Residency:
    """A unit stays while it is used, kept for its backward, expected soon, or pinned."""

    def __init__(self, collectives: UnitCollectives) -> None:
        self._collectives = collectives
        self._expected: list[Unit] = []
        self._pinned: set[Unit] = set()
        #: Whether the backward that the pins were for has come.
        self.pins_are_spent = False

    def enter(self, unit: Unit) -> None:
        if not unit.is_fetched:  # what was expected instead has been skipped
            self.expect_nothing()
        self._collectives.fetch(unit)
        self._expected = [other for other in self._expected if other is not unit]
        unit.enter()

    def prefetch(self, unit: Unit) -> None:
        if not unit.is_fetched:
            self._collectives.fetch(unit)
            self.expect(unit)

    def expect(self, unit: Unit) -> None:
        self._expected.append(unit)

    def expect_nothing(self) -> None:
        while self._expected:
            self.release(self._expected.pop())

    def pin(self, unit: Unit) -> None:
        """For autograd nodes that no hook precedes, such as those of a second derivative."""
        self._pinned.add(unit)
        self.pins_are_spent = False

    def drop_spent_pins(self) -> None:
        while self.pins_are_spent and self._pinned:
            self.release(self._pinned.pop())

    def release(self, unit: Unit) -> None:
        if unit.is_fetched and not (unit.is_used or unit.is_kept or unit in self._pinned):
            unit.free()

    def free(self, units: Iterable[Unit]) -> None:
        """Whatever holds them, since a change to their shards has left them stale."""
        self._collectives.recover()
        for unit in units:
            self._pinned.discard(unit)
            if unit.is_fetched:
                unit.free()

    def abandon(self) -> None:
        """After an error, which may have left a gather without its values."""
        self._expected = []
        units = self._collectives.units.values()
        self._collectives.abandon(
            [u for u in units if u.is_fetched and not u.is_used and u not in self._pinned]
        )
