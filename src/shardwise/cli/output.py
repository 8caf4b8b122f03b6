"""A run's folder: whether a run may use it, and the files in it. Only rank 0 writes here."""

import contextlib
import dataclasses
import errno
import fcntl
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from shardwise.cli.recipe import Recipe
from shardwise.engines.checkpoint import latest
from shardwise.engines.errors import ConfigError, ShardwiseError

#: Keys that decide how a run is carried out, not what it learns.
_FREE_KEYS = ("engine", "host", "devices", "output", "resume", "workers", "log_every", "checkpoint", "sample")
#: Keys whose values live on in a checkpoint, which would silently win over new ones.
_FIXED_KEYS = ("model", "optimizer", "scheduler")
_HEADER = "# The settings of a run of `shardwise train`.\n"


class Output:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.metrics = self.path / "metrics.jsonl"
        self._config = self.path / "config.yaml"
        self._summary = self.path / "summary.json"
        self._lock = self.path / ".lock"

    @classmethod
    def numbered(cls, name: str) -> "Output":
        """A new folder, runs/NAME-1 or the next that is free."""
        with _writing(Path("runs")):
            for number in itertools.count(1):
                with contextlib.suppress(FileExistsError):
                    Path("runs", f"{name}-{number}").mkdir(parents=True)
                    break
        return cls(Path("runs", f"{name}-{number}"))

    def check(self, recipe: Recipe) -> None:
        """Refuse a folder unless it is new, empty, or holds a run that `recipe` continues."""
        with _writing(self.path):
            if not self.path.exists() or {*self.path.iterdir()} <= {self._lock, _draft(self._config)}:
                return
            text = self._config.read_text("utf-8", "replace") if self._config.is_file() else ""
        earlier = None
        with contextlib.suppress(yaml.YAMLError):
            earlier = yaml.safe_load(text) if text.startswith(_HEADER) else None
        if not isinstance(earlier, dict):
            raise ConfigError(f"{self.path} exists already and is not empty. Choose another output.")
        if not self.last_saved_step():
            if self._summary.exists():
                raise ConfigError(
                    f"{self.path} holds a finished run with no checkpoint. Choose another output."
                )
            if not self.rows():  # it failed before its first step, and these settings may be the repair
                return
        now = yaml.safe_load(_as_yaml(recipe))
        differences = {key: _differences(earlier.get(key), now[key], key) for key in now}
        fixed = [one for key in _FIXED_KEYS for one in differences[key]]
        changed = fixed or [one for key in now if key not in _FREE_KEYS for one in differences[key]]
        if fixed or (changed and not recipe.resume):
            remedy = "" if fixed else ", or add resume=true to go on with the new value"
            raise ConfigError(
                f"{self.path} exists already and holds a run with {changed[0]}. Choose another output{remedy}."
            )
        # torchrun also restarts a job that was killed between its last write and its exit.
        restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if self._summary.exists() and not (recipe.resume or restarted):
            raise ConfigError(
                f"{self.path} exists already and holds a finished run. "
                "Choose another output, or add resume=true and more steps to train on."
            )

    @contextlib.contextmanager
    def claim(self, recipe: Recipe) -> Iterator[None]:
        """Hold the folder against other runs. The lock ends with this process, however that dies."""
        self.check(recipe)
        with _writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._lock.open("a")
        with lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # any other error is a file system without locks
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise ConfigError(
                        f"Another run is writing to {self.path}. Choose another output."
                    ) from None
            self.check(recipe)
            if not self._config.exists():
                _replace(self._config, _HEADER + _as_yaml(recipe))
            yield

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06}"

    def last_saved_step(self) -> int:
        """0 if there is no whole checkpoint."""
        folders = (self.path / "checkpoints").glob("step-*")
        whole = (folder.name.removeprefix("step-") for folder in folders if latest(folder) == folder)
        return max((int(number) for number in whole if number.isdecimal()), default=0)

    def begin(self, recipe: Recipe, step: int) -> None:
        """Training goes on after `step`. What a dead attempt logged beyond it will be logged again."""
        if step == recipe.steps and self._summary.exists():
            return
        self._summary.unlink(missing_ok=True)
        _replace(self._config, _HEADER + _as_yaml(recipe))
        _replace(self.metrics, "".join(f"{json.dumps(row)}\n" for row in self.rows() if row["step"] <= step))

    def log(self, row: dict[str, Any]) -> None:
        with _writing(self.metrics), self.metrics.open("a") as file:
            file.write(f"{json.dumps(row)}\n")

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else ():
            with contextlib.suppress(ValueError):  # a line that a kill cut short
                rows.append(json.loads(line))
        return rows

    def finish(self, summary: dict[str, Any]) -> None:
        if not self._summary.exists():
            _replace(self._summary, f"{json.dumps(summary, indent=2)}\n")


def _as_yaml(recipe: Recipe) -> str:
    values = dataclasses.asdict(dataclasses.replace(recipe, resume=False, output=None))
    return yaml.safe_dump(json.loads(json.dumps(values, default=str)), sort_keys=False, allow_unicode=True)


def _differences(earlier: Any, now: Any, key: str) -> list[str]:
    if not (isinstance(earlier, dict) and isinstance(now, dict)):
        return [] if earlier == now else [f"{key}={earlier}, not {now}"]
    names = earlier | now
    return [d for n in names for d in _differences(earlier.get(n), now.get(n), f"{key}.{n}")]


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.new")


def _replace(path: Path, text: str) -> None:
    with _writing(path):
        with _draft(path).open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        _draft(path).replace(path)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardwiseError(f"Cannot write to {path}: {error.strerror}. Choose another output.") from None
