"""What rank 0 shows: a progress bar on a terminal or plain lines in a log, then the summary."""

import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.panel import Panel
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text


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

    def advance(self, step: int, row: dict[str, Any] | None) -> None:
        self._progress.update(self._task, completed=step)
        if row is not None:
            text = f"loss {_loss(row['loss'])}  {row['samples_per_second']:,.0f} samples/s"
            self._progress.update(self._task, description=text)
            if self._progress.disable:
                self.say(f"step {step}/{self._steps}  {text}")

    def stop(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def summarize(self, summary: dict[str, Any], folder: Path) -> None:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold")
        table.add_column(overflow="fold")
        table.add_row("loss", f"{_loss(summary['first_loss'])} -> {_loss(summary['loss'])}")
        if summary["samples_per_second"]:
            table.add_row("throughput", f"{summary['samples_per_second']:,.0f} samples/s")
        peaks = (f"rank {rank}: {mib:,.0f} MiB" for rank, mib in enumerate(summary["peak_memory_mib"]))
        table.add_row("peak memory", ", ".join(peaks))
        table.add_row("output", _printable(str(folder)))
        self._console.print(table)
        if summary["sample"] is not None:
            self._console.print(
                Panel(Text(_printable(summary["sample"])), title="sample", title_align="left")
            )


def _loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def _printable(text: str) -> str:
    """A young model emits any byte, terminal escapes included, and not every console takes Unicode."""
    text = "".join(letter if letter.isprintable() or letter in "\n\t" else "?" for letter in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)
