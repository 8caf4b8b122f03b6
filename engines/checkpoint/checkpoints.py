"""`engine.save` and `engine.load`: their arguments, and the order between them and a background save."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from shardwise.engines.checkpoint import loading, saving
from shardwise.engines.checkpoint.agreement import AllOrNone, require_same_call
from shardwise.engines.checkpoint.background import BackgroundSave
from shardwise.engines.checkpoint.history import Run
from shardwise.engines.checkpoint.requests import Connection
from shardwise.engines.checkpoint.storage import Location, locate
from shardwise.engines.checkpoint.values import LiveState, kind_of
from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.errors import ConfigError
from shardwise.engines.modules.replaced import current
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.precision import LossScaler
from shardwise.engines.training.prepared import Prepared
from shardwise.engines.training.update import parameters_of

_OPTIONS = {"background": "save", "keep_last": "save"} | dict.fromkeys(
    ("strict", "missing_ok", "restore_rng"), "load"
)


class Checkpoints:
    """The checkpoints of one engine in one process."""

    def __init__(self, parallelism: Parallelism, prepared: Prepared, scaler: LossScaler | None) -> None:
        self._parallelism, self._prepared, self._scaler = parallelism, prepared, scaler
        self._pending: BackgroundSave | None = None
        self._run = Run()
        Connection.timeout = parallelism.options.timeout

    def save(
        self,
        path: str | os.PathLike[str],
        objects: Mapping[str, Any],
        *,
        background: bool,
        keep_last: int | None,
    ) -> BackgroundSave | None:
        if keep_last is not None and (type(keep_last) is not int or keep_last < 1):
            raise ConfigError(f"keep_last takes a whole number from 1 up, or None, not {keep_last!r}.")
        if not objects:
            raise ConfigError("Say what to save, by keyword: engine.save(path, model=model, ...).")
        location, live = self._enter(saving.ACTIVITY, path, objects, background=background)
        save, lockstep = (
            saving.begin_save(location, live, self._run, keep_last),
            self._parallelism.world.lockstep,
        )
        if not background:
            save.finish(lockstep)
            return None
        refusal = f"Cannot copy the state for {location}. Save with background=False."
        AllOrNone(lockstep, saving.ACTIVITY, refusal).on_every_rank(save.detach_from_training)
        self._pending = BackgroundSave(
            functools.partial(save.finish, self._background_lockstep), path=str(location)
        )
        return self._pending

    def load(
        self, path: str | os.PathLike[str], objects: Mapping[str, Any], **options: bool
    ) -> dict[str, Any] | None:
        location, live = self._enter(loading.ACTIVITY, path, objects, **options)
        return loading.load(location, live, self._run, **options)

    def wait(self) -> None:
        """Wait for a background save, and raise if it failed."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.wait()

    def _enter(
        self, activity: str, path: str | os.PathLike[str], objects: Mapping[str, Any], **options: bool
    ) -> tuple[Location, LiveState]:
        """Check that all ranks make the same call, after the last background save has ended."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ConfigError(f"{activity} takes a path first, not {path!r:.60}.")
        location = locate(path, self._parallelism.options.timeout)
        for name in objects.keys() & _OPTIONS.keys():
            raise ConfigError(f"'{name}' is an option of engine.{_OPTIONS[name]}, not of {activity}.")
        for name, value in options.items():
            if not isinstance(value, bool):
                raise ConfigError(
                    f"'{name}' is an option of {activity} and takes True or False, not {value!r:.60}."
                )
        objects = {name: current(value) for name, value in objects.items()}
        kinds = [f"{name}=<{kind_of(value)}>" for name, value in sorted(objects.items())]
        arguments = [repr(os.fspath(path)), *kinds, *(f"{name}={on}" for name, on in options.items())]
        require_same_call(self._parallelism.world.lockstep, activity, arguments)
        self.wait()
        for _, value in sorted(objects.items()):
            if isinstance(value, Optimizer) and self._is_prepared(value):
                self._prepared.bind(value).refresh()
        self._parallelism.masters.absorb()
        return location, LiveState(objects, self._parallelism, self._prepared, self._scaler)

    def _is_prepared(self, optimizer: Optimizer) -> bool:
        return any(current(parameter) in self._prepared.parameters for parameter in parameters_of(optimizer))

    @functools.cached_property
    def _background_lockstep(self) -> Lockstep:
        return self._parallelism.world.separate_lockstep()
