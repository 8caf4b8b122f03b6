"""A plan: the engines' estimates, the choice among them, and how it is shown."""

import dataclasses
from typing import Any

from shardwise.engines.planning.sizes import format_bytes

# Padding alone must not decide between engines.
_SAME_TRAFFIC = 1.05
_BAR_WIDTH = 34
_COLUMNS = {
    "params": "parameter_bytes",
    "grads": "gradient_bytes",
    "optimizer": "optimizer_bytes",
    "activations": "activation_bytes",
    "buffers": "buffer_bytes",
    "peak": "peak_bytes",
    "on the host": "offloaded_bytes",
    "sent/step": "sent_bytes",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """The tensors on the device of the rank that needs most, in any step after the first.

    Each kind is given at its own largest, so together they may exceed `peak_bytes`.

    Attributes:
        parameter_bytes: The weights, with the model's registered buffers, such as BatchNorm's statistics.
        gradient_bytes: The reduced gradients.
        optimizer_bytes: Its state, with the master weights.
        activation_bytes: The batch, what forward keeps, and the gradients of that.
        buffer_bytes: Gradients and gathered weights in transit, and the optimizer's temporaries.
        peak_bytes: The most at any moment of a step.
        sent_bytes: The most that a rank sends in a step, over all its microbatches.
        offloaded_bytes: What `cpu_offload` moves to the host's memory, for each rank. It is no part of the others.
    """

    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    buffer_bytes: int
    peak_bytes: int
    sent_bytes: int
    offloaded_bytes: int = 0

    @property
    def state_bytes(self) -> int:
        """Parameters, gradients and optimizer state: what the ZeRO paper calls the model states."""
        return self.parameter_bytes + self.gradient_bytes + self.optimizer_bytes


@dataclasses.dataclass(kw_only=True)
class Plan:
    """`plan["fsdp"]` is that engine's `Estimate`, and `print(plan)` shows them all.

    Attributes:
        estimates: By engine, from the one that shards least.
        refusals: The engines that `prepare` would refuse, each with its message.
        memory_bytes: One rank's budget.
        notes: What was planned, then what had to be assumed.
        headroom_bytes: The part of the budget that should stay free, for what is no tensor.
    """

    estimates: dict[str, Estimate]
    refusals: dict[str, str]
    memory_bytes: int | None
    notes: list[str]
    headroom_bytes: int = 0

    def __getitem__(self, engine: str) -> Estimate:
        return self.estimates[engine]

    def fits(self, engine: str) -> bool | None:
        """Judge an engine's peak by the budget.

        Args:
            engine: Its name.

        Returns:
            Whether it is within the budget, or None if there is none.
        """
        return None if self.memory_bytes is None else self[engine].peak_bytes <= self.memory_bytes

    def is_tight(self, engine: str) -> bool | None:
        """Judge an engine's peak by the headroom.

        Args:
            engine: Its name.

        Returns:
            Whether it fits, but leaves less than the headroom free. None without a budget.
        """
        if self.memory_bytes is None:
            return None
        return 0 <= self.memory_bytes - self[engine].peak_bytes < self.headroom_bytes

    @property
    def best(self) -> str | None:
        """Of the engines that leave the headroom, the one that sends least, then the one that shards least.

        If every fit is tight, it is the smallest. `pipeline` needs a training loop of its own kind, so it is
        chosen only if nothing else fits.
        """
        fitting = [name for name in self.estimates if self.fits(name)]
        fitting = [name for name in fitting if name != "pipeline"] or fitting
        if not (roomy := [name for name in fitting if not self.is_tight(name)]):
            return min(fitting, key=lambda name: self[name].peak_bytes, default=None)
        least = min(self[name].sent_bytes for name in roomy)
        return next(name for name in roomy if self[name].sent_bytes <= least * _SAME_TRAFFIC)

    def as_dict(self) -> dict[str, dict[str, Any]]:
        """What `shardwise plan --json` prints.

        Returns:
            By engine, the fields of its `Estimate`, `state_bytes`, and whether it `fits`, is `tight` and is `best`.
        """
        return {
            name: {
                "state_bytes": estimate.state_bytes,
                **dataclasses.asdict(estimate),
                "fits": self.fits(name),
                "tight": self.is_tight(name),
                "best": name == self.best,
            }
            for name, estimate in self.estimates.items()
        }

    def __str__(self) -> str:
        return self.render()

    def render(self, *, ascii_only: bool = False) -> str:
        """Show the estimates as a table and as bars, with the notes.

        Args:
            ascii_only: For a terminal that has no block characters.

        Returns:
            What `print` shows.
        """
        refusals = [f"Not {name}: {reason}" for name, reason in self.refusals.items()]
        free = format_bytes(self.headroom_bytes)
        headroom = f"A headroom of {free} should stay free, for the CUDA context, NCCL and fragmentation."
        parts = [
            self.notes[:1],
            self._table() if self.estimates else [],
            self._bars(list("#-|" if ascii_only else "█░│")) if self.estimates else [],
            [headroom] * bool(self.headroom_bytes) + self.notes[1:] + refusals,
        ]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _table(self) -> list[str]:
        columns = [["engine", *self.estimates]]
        for heading, field in _COLUMNS.items():
            amounts = [getattr(estimate, field) for estimate in self.estimates.values()]
            columns += [[heading, *map(format_bytes, amounts)]] * any(amounts)
        return aligned(columns)

    def _bars(self, marks: list[str]) -> list[str]:
        state, rest, limit = marks
        width, budget = _BAR_WIDTH, self.memory_bytes
        scale = width / max(1, budget or 0, *(estimate.peak_bytes for estimate in self.estimates.values()))
        indent = max(map(len, self.estimates))
        lines = []
        for name, estimate in self.estimates.items():
            length = max(1, round(estimate.peak_bytes * scale))
            bar = (state * round(estimate.state_bytes * scale) + rest * length)[:length].ljust(width)
            if budget is not None:
                bar = bar[: round(budget * scale)] + limit + bar[round(budget * scale) :]
            verdict = {None: "", True: "fits", False: "too large"}[self.fits(name)]
            verdict += ", but tight" * bool(self.is_tight(name))
            sizes = f"{format_bytes(estimate.state_bytes):>7} of {format_bytes(estimate.peak_bytes):>7}"
            lines.append(f"{name:{indent}}  {bar} {sizes}  {verdict}".rstrip())
        legend = f"{state} params, grads and optimizer  {rest} the rest of the peak"
        return [*lines, f"{'':{indent}}  {legend}" + (f"  {limit} {format_bytes(budget)}" if budget else "")]


def aligned(columns: list[list[str]]) -> list[str]:
    """The lines of a table, whose first column holds names and the others numbers."""
    padded = [
        [(cell.rjust if index else cell.ljust)(max(map(len, column))) for cell in column]
        for index, column in enumerate(columns)
    ]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
