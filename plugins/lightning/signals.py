"""A signal to any rank ends a run between two optimizer steps, with a checkpoint.

Lightning's own handlers communicate from wherever they interrupt, so none of them is installed.
"""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from shardwise.engines.checkpoint import locate
from shardwise.engines.ranks.preemption import Preempted, Preemption, handling
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.lightning import internals
from shardwise.plugins.lightning.hosts import Host

#: Among the bits of `Signals.events`. Each other bit stands for the signal of that number.
_REQUEUE = 1


class Signals(Preemption):
    """Those of one run on one rank. Lightning stops where it would for SIGTERM."""

    def __init__(self, trainer: Any, host: Host) -> None:
        super().__init__()
        self._trainer, self._host = trainer, host
        self._is_warned = self._must_requeue = False
        #: Gradients that are still adding up are in no checkpoint.
        self._is_accumulating = False

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        trainer, stop = self._trainer, self._host.module("utilities.exceptions").SIGTERMException
        with Overrides() as overrides:
            overrides.set(trainer.strategy, "signals", self)
            internals.SIGTERM_RECEIVED.put(trainer, False)
            internals.SIGNAL_HANDLERS.around(overrides, trainer, lambda _: self._listen(overrides))
            internals.AFTER_BATCH.around(overrides, trainer, self._after_batch)
            internals.SIGTERM_BROADCAST.around(overrides, trainer, lambda _: None)
            try:
                yield
            except stop:
                if not self.agreed:
                    raise
                self._save()
                raise type("Preempted", (Preempted, stop), {})(self.agreed) from None

    def events(self) -> int:
        """What this rank has to tell the others."""
        is_warned, self._is_warned = self._is_warned, False
        return (1 << self.noted if self.noted else 0) | _REQUEUE * is_warned

    def hear(self, events: int) -> None:
        """Takes the OR of all ranks' `events`."""
        self._must_requeue |= bool(events & _REQUEUE)
        is_stopping = self.follow((events >> 1).bit_length()) and not self._is_accumulating
        internals.SIGTERM_RECEIVED.put(self._trainer, bool(is_stopping))

    def _listen(self, overrides: Overrides) -> None:
        cluster = self._trainer.strategy.cluster_environment
        if getattr(cluster, "auto_requeue", False):
            overrides.enter_context(handling(self._note_warning, [cluster.requeue_signal]))
        overrides.enter_context(self)

    def _note(self, number: int, frame: object) -> None:
        super()._note(number, frame)
        if self._trainer.world_size == 1:
            self.hear(self.events())

    def _note_warning(self, number: int, frame: object) -> None:
        self._is_warned = True

    def _after_batch(self, proceed: Callable[..., None], *args: Any) -> None:
        trainer = self._trainer
        is_within_a_step = (trainer.fit_loop.batch_idx + 1) % trainer.accumulate_grad_batches
        self._is_accumulating = bool(is_within_a_step) and not trainer.is_last_batch
        self.hear(self.events() if trainer.world_size == 1 else 0)
        if self._must_requeue and not self._is_accumulating:  # Lightning saves, and calls scontrol
            self._must_requeue = False
            internals.REQUEUE_HANDLER.of(trainer)(trainer.strategy.cluster_environment.requeue_signal, None)
        proceed(*args)

    def _save(self) -> None:
        """Under a name that `ckpt_path="last"` finds, unless a callback is about to save for the exception."""
        trainer, stock = self._trainer, self._host.module("callbacks")
        saving = trainer.checkpoint_callback
        if trainer.state.fn != "fit" or not trainer.global_step or not getattr(saving, "dirpath", None):
            return
        for callback in trainer.callbacks:
            if isinstance(callback, stock.OnExceptionCheckpoint):
                return
        name = f"{saving.CHECKPOINT_NAME_LAST}-{trainer.global_step}{saving.FILE_EXTENSION}"
        trainer.save_checkpoint(path := str(locate(saving.dirpath) / name))
        if trainer.is_global_zero:
            print(f"Stopped by {signal.Signals(self.agreed).name}. Resume from {path}", file=sys.stderr)
