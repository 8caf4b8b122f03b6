"""What rank 0 shows: a progress bar on a terminal or plain lines in a log, then the summary."""

import datetime
import sys
from typing import Any

from rich.console import Console
from rich.panel import Panel
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from shardwise.configs import secrets


class Display:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            console=self._console,
            refresh_per_second=4,
            disable=not self._console.is_interactive,
        )
        self._task = self._progress.add_task("", total=steps)

    def say(self, message: str) -> None:
        self._console.print(_printable(message), soft_wrap=True)

    def start(self, step: int) -> None:
        self._progress.reset(self._task, completed=step)
        self._progress.start()
        self._console.show_cursor()  # a killed rank could not give it back

    def advance(self, step: int, row: dict[str, Any] | None, seconds_left: float) -> None:
        self._progress.update(self._task, completed=step)
        if row is not None:
            norm = [] if row["grad_norm"] is None else [f"grad norm {row['grad_norm']:.3g}"]
            # The bar has a column for the time left.
            left = [f"{datetime.timedelta(seconds=round(seconds_left))} left"] * self._progress.disable
            text = "  ".join([f"loss {_loss(row['loss'])}", *norm, *left, *_speeds(row)])
            self._progress.update(self._task, description=text)
            if self._progress.disable:
                self.say(f"step {step}/{self._steps}  {text}")
            if "validation_loss" in row:
                self.say(f"validation loss {_loss(row['validation_loss'])} after step {step}")

    def stop(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def summarize(self, summary: dict[str, Any], folder: str) -> None:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold")
        table.add_column(overflow="fold")
        table.add_row("loss", f"{_loss(summary['first_loss'])} -> {_loss(summary['loss'])}")
        if summary.get("best_step"):
            best = f"best {_loss(summary['best_validation_loss'])} at step {summary['best_step']}"
            table.add_row("validation", f"{_loss(summary['validation_loss'])}, {best}")
        if summary["samples_per_second"]:
            table.add_row("throughput", ", ".join(_speeds(summary)))
        if all(summary["peak_memory_mib"]):
            peaks = (f"rank {rank}: {mib:,.0f} MiB" for rank, mib in enumerate(summary["peak_memory_mib"]))
            table.add_row("peak memory", ", ".join(peaks))
        table.add_row("output", _printable(folder))
        if "model" in summary:
            table.add_row("model", _printable(summary["model"]))
        self._console.print(table)
        if summary["sample"] is not None:
            self._console.print(
                Panel(Text(_printable(summary["sample"])), title="sample", title_align="left")
            )


def _loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def _speeds(row: dict[str, Any]) -> list[str]:
    rates = {unit: row[f"{unit}_per_second"] for unit in ("tokens", "samples")}
    return [f"{rate:,.{0 if rate >= 10 else 2}f} {unit}/s" for unit, rate in rates.items() if rate]


def _printable(text: str) -> str:
    """A young model emits any byte, terminal escapes included, and not every console takes Unicode."""
    text = secrets.hide(text, numbers=False)  # before it is wrapped over lines
    text = "".join(letter if letter.isprintable() or letter in "\n\t" else "?" for letter in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)
