"""A run's folder, on a disk or in an object store: whether a run may use it, and its files. Only rank 0 writes."""

import contextlib
import errno
import itertools
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import yaml

from shardwise.cli import settings
from shardwise.cli.recipe import Recipe
from shardwise.configs import secrets
from shardwise.engines.checkpoint import is_checkpoint, locate
from shardwise.engines.errors import ConfigError, ShardwiseError

_HEADER = "# The settings of a run of `shardwise train`.\n"
#: All that a run leaves which was killed before its settings were written.
_LEFTOVERS = re.compile(r"\.lock|\.config\.yaml\..*")
_METRICS = "metrics.jsonl"


class Output:
    def __init__(self, path: str | Path) -> None:
        self._folder = locate(path)
        #: A Path on a disk, and a URL in a store.
        self.path: Any = self._folder.given
        self.best = (self._folder / "checkpoints" / "best").given
        self.model = (self._folder / "model").given
        self.config = self._folder / "config.yaml"
        self._summary = self._folder / "summary.json"
        #: Where the files that grow are written. A store cannot append, so `flush` copies them there.
        self._logs: Any = self.path
        self._events: Any = None

    @classmethod
    def numbered(cls, name: str) -> "Output":
        """A new folder, runs/NAME-1 or the next that is free."""
        with _writing(Path("runs")):
            Path("runs").mkdir(exist_ok=True)
            for number in itertools.count(1):
                with contextlib.suppress(FileExistsError):
                    Path("runs", f"{name}-{number}").mkdir()
                    break
        return cls(Path("runs", f"{name}-{number}"))

    def check(self, recipe: Recipe) -> None:
        """Refuse a folder unless it is new, empty, or holds a run that `recipe` continues."""
        with _writing(self.path):
            if not self._folder.is_file() and all(map(_LEFTOVERS.fullmatch, self._folder.names())):
                return
            earlier = self._earlier_settings()
        if earlier is None:
            raise ConfigError(f"{self.path} exists already and is not empty. Choose another output.")
        if not self.last_saved_step():
            if self.is_finished():
                raise ConfigError(
                    f"{self.path} holds a finished run with no checkpoint. Choose another output."
                )
            if not self.rows():  # it failed before its first step, and these settings may be the repair
                return
        if objection := settings.objection(earlier, recipe):
            raise ConfigError(f"{self.path} exists already and holds a run with {objection}")
        # torchrun and SLURM also restart a job that was killed between its last write and its exit.
        counts = "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"
        if self.is_finished() and not (
            recipe.resume or any(os.environ.get(one, "0") != "0" for one in counts)
        ):
            raise ConfigError(
                f"{self.path} exists already and holds a finished run. "
                "Choose another output, or add resume=true and more steps to train on."
            )

    @contextlib.contextmanager
    def claim(self, recipe: Recipe) -> Iterator[None]:
        """Hold a folder on a disk against other runs. The lock ends with this process, however that dies."""
        self.check(recipe)
        with contextlib.ExitStack() as stack:
            with _writing(self.path):
                self._folder.create_folder()
                if isinstance(self.path, Path):
                    self._lock(stack.enter_context((self.path / ".lock").open("a")))
                else:
                    self._logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                self.check(recipe)
                if not self.config.is_file():
                    self.config.write((_HEADER + settings.as_yaml(recipe)).encode())
            stack.callback(lambda: self._events and self._events.close())
            yield

    def checkpoint(self, step: int) -> Path | str:
        return (self._folder / "checkpoints" / f"step-{step:06}").given

    def last_saved_step(self) -> int:
        """0 if there is no whole checkpoint."""
        return next((step for step in self._begun_steps() if is_checkpoint(self.checkpoint(step))), 0)

    def step_to_resume(self) -> int:
        step = self.last_saved_step()
        for later in self._begun_steps()[:1]:
            if later > step:
                start = f"goes on after step {step}" if step else "starts again"
                warnings.warn(
                    f"{self.checkpoint(later)} is unfinished or damaged, so the run {start}.", stacklevel=1
                )
        return step

    def is_finished(self) -> bool:
        return self._summary.is_file()

    def begin(self, recipe: Recipe, step: int) -> None:
        """Training goes on after `step`. What a dead attempt logged beyond it will be logged again."""
        if step == recipe.steps and self.is_finished():
            return
        with _writing(self.path):
            self._folder.remove([self._summary.name])
            self.config.write((_HEADER + settings.as_yaml(recipe)).encode())
            kept = "".join(f"{json.dumps(row)}\n" for row in self.rows() if row["step"] <= step)
            locate(self._logs / _METRICS).write(kept.encode())
            if recipe.tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                self._events = SummaryWriter(self._logs, purge_step=step + 1, flush_secs=10)

    def log(self, row: dict[str, Any]) -> None:
        with _writing(self.path), (self._logs / _METRICS).open("a") as file:
            file.write(f"{json.dumps(row)}\n")
        for key, value in row.items() if self._events else ():
            if key != "step" and value is not None:
                self._events.add_scalar(key, value, row["step"])

    def flush(self) -> None:
        """Before each checkpoint, so that the metrics reach at least as far."""
        if self._events:
            self._events.flush()
        if self._logs != self.path:
            self._upload(self._logs, self.path)

    def rows(self) -> list[dict[str, Any]]:
        rows, metrics = [], self._folder / _METRICS
        for line in metrics.read().splitlines() if metrics.is_file() else ():
            with contextlib.suppress(ValueError):  # a line that a kill cut short
                rows.append(json.loads(line))
        return rows

    @contextlib.contextmanager
    def exporting(self, *, is_writer: bool) -> Iterator[Path]:
        """A folder on the writer's disk, whose files become `model`."""
        if isinstance(self.model, Path) or not is_writer:
            yield Path(self.model)
            return
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch, "model")
            self._upload(Path(scratch, "model"), self.model)

    def write_trace(self, rank: int, content: bytes) -> None:
        with _writing(self.path):
            (self._folder / "traces").create_folder()
            (self._folder / "traces" / f"rank-{rank}.json.gz").write(content)

    def finish(self, summary: dict[str, Any]) -> None:
        with _writing(self.path):
            if not self.is_finished():
                texts = {key: secrets.hide(value) for key, value in summary.items() if isinstance(value, str)}
                self._summary.write(f"{json.dumps(summary | texts, indent=2)}\n".encode())

    def _earlier_settings(self) -> dict[str, Any] | None:
        text = self.config.read().decode(errors="replace") if self.config.is_file() else ""
        earlier = None
        with contextlib.suppress(yaml.YAMLError):
            earlier = yaml.safe_load(text) if text.startswith(_HEADER) else None
        return earlier if isinstance(earlier, dict) else None

    def _begun_steps(self) -> list[int]:
        """From the last."""
        names = (re.fullmatch(r"step-(\d{6,})", name) for name in (self._folder / "checkpoints").folders())
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def _lock(self, file: IO[str]) -> None:
        try:
            import fcntl
        except ImportError:  # Windows
            return
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other error is a file system without locks
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise ConfigError(f"Another run is writing to {self.path}. Choose another output.") from None

    def _upload(self, folder: Path, url: str) -> None:
        with _writing(url):
            files = filter(Path.is_file, folder.rglob("*"))
            for path in sorted(files, key=lambda path: path.name.endswith("config.json")):
                with (locate(url) / path.relative_to(folder).as_posix()).writing() as draft:
                    shutil.copyfile(path, draft)


@contextlib.contextmanager
def _writing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardwiseError(
            f"Cannot write to {path}: {error.strerror or error}. Choose another output."
        ) from None
