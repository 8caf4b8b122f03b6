"""Surrounds a run on each rank. The launcher is all that Lightning calls before it picks the checkpoint."""

import contextlib
import functools
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import torch
from torch.multiprocessing import ProcessExitedException

from shardwise.engines.ranks.preemption import SIGNALS, Preempted, handling
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.lightning import internals
from shardwise.plugins.lightning.handback import Handback
from shardwise.plugins.lightning.hosts import host_of
from shardwise.plugins.lightning.signals import Signals


class Launcher:
    """Mixed into the Trainer's own launcher."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any, **kwargs: Any) -> Any:
        launch = super().launch  # type: ignore[misc]
        if not trainer.strategy.spawns_ranks:
            return launch(functools.partial(_run, trainer, function), *args, trainer=trainer, **kwargs)
        # In a file, because Lightning reads its queue only after the ranks have ended, and a pipe holds little.
        with tempfile.TemporaryDirectory(prefix="shardwise-") as folder:
            path, outline = os.path.join(folder, "handback.pt"), Handback.outline(trainer.lightning_module)
            run = functools.partial(_run_spawned, trainer, function, path, outline)
            with self._passing_on_signals():
                results = launch(run, *args, trainer=trainer, **kwargs)
            handback: Handback = torch.load(path, map_location="cpu", weights_only=False)
        if handback.rates:  # a search for a learning rate trains nothing, so a fit may follow
            internals.HAS_FITTED.put(self, handback.entries is not None)
        trainer.strategy.take_back(trainer, handback)
        return results

    @contextlib.contextmanager
    def _passing_on_signals(self: Any) -> Iterator[None]:
        """As SIGTERM, because a terminal has sent its Ctrl-C to the ranks too, which would count two."""
        received: list[int] = []

        def pass_on(number: int, frame: object) -> None:
            if number == signal.SIGINT and number in received:
                self.kill(signal.SIGKILL)
                raise KeyboardInterrupt
            received.append(number)
            self.kill(signal.SIGTERM)

        try:
            with handling(pass_on):
                yield
        except ProcessExitedException as ended:
            if (number := abs(ended.exit_code) % 128) not in SIGNALS or not (
                received or ended.exit_code > 128
            ):
                raise
            raise Preempted(received[0] if received else number) from None


def _run(trainer: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Puts off choosing the checkpoint until the ranks have connected, and can choose one together."""

    def put_off(select: Callable[..., Any], stage: Any, asked: Any, **flags: bool) -> Callable[[], Any]:
        own = functools.partial(select, stage, asked, **flags)
        return functools.partial(trainer.strategy.chosen_checkpoint, own, asked)

    def restore(restore: Callable[..., None], choose: Callable[[], Any], *args: Any) -> None:
        restore(choose(), *args)

    with Overrides() as overrides:
        internals.SELECT_CHECKPOINT.around(overrides, trainer, put_off)
        internals.RESTORE_CHECKPOINT.around(overrides, trainer, restore)
        try:
            with Signals(trainer, host_of(trainer.accelerator)).attached():
                return function(*args, **kwargs)
        except BaseException as error:
            strategy = trainer.strategy
            if isinstance(error, Preempted):  # Lightning would kill this rank for the others' exit status
                getattr(strategy.launcher, "procs", []).clear()
            if not strategy.spawns_ranks and not isinstance(error, strategy.tuner_exit):
                strategy.on_exception(error)
            raise


def _run_spawned(
    trainer: Any, function: Callable[..., Any], path: str, outline: Any, *args: Any, **kwargs: Any
) -> Any:
    strategy, results, is_search = trainer.strategy, None, False
    try:
        results = _run(trainer, function, *args, **kwargs)
    except strategy.tuner_exit:  # which Lightning catches only in the parent
        internals.TEARDOWN.of(trainer)()
        trainer.state.status, trainer.state.stage, is_search = type(trainer.state.status).FINISHED, None, True
    handback = strategy.hand_back(outline, is_search)
    if strategy.local_rank == 0:
        torch.save(handback, path, pickle_module=cloudpickle)
    return results
