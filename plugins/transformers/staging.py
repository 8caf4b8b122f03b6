"""The part of the mixin that gives Trainer, which knows only paths, a local folder in place of a URL."""

import contextlib
import functools
import operator
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.engines import Engine
from shardwise.engines.checkpoint import Location, is_url, locate
from shardwise.engines.errors import CheckpointError, ConfigError
from shardwise.plugins.common.agreement import on_every_rank
from shardwise.plugins.common.overrides import Overrides

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object


class StandIn:
    """Each rank has its own, which lasts as long as the trainer, because loggers keep files open there."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._temporary = tempfile.TemporaryDirectory(prefix="shardwise-", ignore_cleanup_errors=True)
        self.folder = Path(self._temporary.name, locate(url).name)  # a model card takes the name
        self.folder.mkdir()
        self._uploaded: dict[Path, tuple[int, int]] = {}

    def location_of(self, path: str | Path) -> Location:
        """What a path in the folder stands for. Any other is itself."""
        if not Path(path).is_relative_to(self.folder):
            return locate(path)
        return functools.reduce(operator.truediv, Path(path).relative_to(self.folder).parts, locate(self.url))

    def check_writable(self, rank: int) -> None:
        (run := locate(self.url)).create_folder()
        (run / f".writable-{rank}").write(b"")
        run.remove([f".writable-{rank}"])

    def upload(self) -> None:
        """The files that have changed since the last call."""
        for file in sorted(filter(Path.is_file, self.folder.rglob("*"))):
            status = file.stat()
            if self._uploaded.get(file) != (version := (status.st_size, status.st_mtime_ns)):
                target = self.location_of(file)
                target.parent.create_folder()
                target.take(file)
                self._uploaded[file] = version
        # Trainer would take these for checkpoints.
        for path in filter(os.path.isdir, self.folder.glob("checkpoint-*")):
            shutil.rmtree(path)


class Staging(_Trainer):
    engine: Engine
    args: Any
    #: The user's values of the arguments for which Trainer now sees others.
    _given: dict[str, Any] = {}  # noqa: RUF012  # replaced, and never changed
    _stand_in: StandIn | None = None

    def save_metrics(self, *args: Any, **kwargs: Any) -> None:
        self._write_and_upload(super().save_metrics, *args, **kwargs)

    def save_state(self) -> None:
        self._write_and_upload(super().save_state)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        self._write_and_upload(super().create_model_card, *args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_in_store("push_to_hub")
        return super().push_to_hub(*args, **kwargs)

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_in_store("hyperparameter_search")
        return super().hyperparameter_search(*args, **kwargs)

    @contextlib.contextmanager
    def _passing(self, **changes: Any) -> Iterator[None]:
        """Inside it, Trainer sees these values of its arguments."""
        with Overrides() as overrides:
            overrides.set(self, "_given", {name: getattr(self.args, name) for name in changes} | self._given)
            for name, value in changes.items():
                overrides.set(self.args, name, value)
            yield

    def _given_value(self, name: str) -> Any:
        return self._given.get(name, getattr(self.args, name))

    def _staged(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, Trainer and its callbacks see a local folder in place of a URL."""
        url = self.args.output_dir
        # This refuses a missing driver, and a URL that has been through pathlib.
        if isinstance(path := locate(url).given, Path):
            self.args.output_dir = os.fspath(path) if is_url(url) else url  # file://
            return contextlib.nullcontext()
        if self.args.push_to_hub:
            self._refuse_in_store("push_to_hub")
        if self._stand_in is None or self._stand_in.url != url:
            self._stand_in = StandIn(url)
        return self._passing(output_dir=os.fspath(self._stand_in.folder))

    def _location_of(self, path: str) -> Location:
        return locate(path) if self._stand_in is None else self._stand_in.location_of(path)

    def _in_store(self, work: Callable[[StandIn], None]) -> None:
        """All ranks must call. Each does `work` if `output_dir` is a URL."""
        if (stand_in := self._stand_in) is None or stand_in.url != self._given_value("output_dir"):
            return

        def explained() -> None:
            try:
                work(stand_in)
            except OSError as error:
                raise CheckpointError(
                    f"Cannot write to {stand_in.url}: {error}. Check the bucket, and each rank's access to it."
                ) from None

        on_every_rank(self.engine, explained, label="Trainer's uploads", kind=CheckpointError)

    def _write_and_upload(self, write: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Rank 0 may call it alone. During `train` the upload is left to the next that all ranks make."""
        url = self.args.output_dir
        with self._staged():
            write(*args, **kwargs)
        if self._stand_in is not None and self._stand_in.url == url:
            self._stand_in.upload()

    def _refuse_in_store(self, feature: str) -> None:
        if not isinstance(locate(self._given_value("output_dir")).given, Path):
            raise ConfigError(
                f"{feature} needs a folder as output_dir, not a URL. Do without it, or pass a folder that all "
                "ranks share and call trainer.save_model(url) at the end."
            )
