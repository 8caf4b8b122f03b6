"""Every private name of Lightning that the adapter uses, because no public seam does the same.

Each has a test, and the package allows only the versions of Lightning on which those have run.
"""

import dataclasses
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from shardwise.plugins.common.overrides import Overrides


@dataclasses.dataclass(frozen=True)
class Seam:
    """An attribute, by its path from an object of the kind `root`."""

    root: str
    path: str
    #: Releases before 2.6 may lack it, and then do not do what the adapter would have to undo.
    is_recent: bool = False

    def of(self, root: Any) -> Any:
        return getattr(*self._owner(root), *[None] * self.is_recent)

    def put(self, root: Any, value: Any) -> None:
        setattr(*self._owner(root), value)

    def set(self, overrides: Overrides, root: Any, value: Any) -> None:
        overrides.set(*self._owner(root), value)

    def around(self, overrides: Overrides, root: Any, wrapper: Callable[..., Any]) -> None:
        if not self.is_recent or self.of(root) is not None:
            overrides.around(*self._owner(root), wrapper)

    def _owner(self, root: Any) -> tuple[Any, str]:
        path, _, name = self.path.rpartition(".")
        return operator.attrgetter(path)(root) if path else root, name


_EPOCH = "fit_loop.epoch_loop"

# The points in a run that all ranks pass, and at which Lightning calls no hook of the strategy.
FIT = Seam("trainer", "fit_loop.run")
EPOCH_START = Seam("trainer", f"{_EPOCH}.on_run_start")
AUTOMATIC_STEP = Seam("trainer", f"{_EPOCH}.automatic_optimization.run")
MANUAL_STEP = Seam("trainer", f"{_EPOCH}.manual_optimization.run")
BATCH_END = Seam("trainer", "_logger_connector.on_batch_end")
BATCHES_DONE = Seam("trainer", "_logger_connector.epoch_end_reached")
EPOCH_END = Seam("trainer", "_logger_connector.on_epoch_end")

# What Lightning decides on each rank alone.
VALIDATION_IS_DUE = Seam("trainer", f"{_EPOCH}._should_check_val_fx")
VALIDATION_PERIOD = Seam("trainer", "_val_check_time_interval", is_recent=True)
PLATEAU_METRIC = Seam("trainer", f"{_EPOCH}._get_monitor_value")
SELECT_CHECKPOINT = Seam("trainer", "_checkpoint_connector._select_ckpt_path")
RESTORE_CHECKPOINT = Seam("trainer", "_checkpoint_connector._restore_modules_and_callbacks")
CHECKPOINT_METRICS = Seam("checkpoint", "_monitor_candidates")
LAST_CHECKPOINTS = Seam("checkpoint", "_find_last_checkpoints")
STOPPING_CHECK = Seam("stopping", "_run_early_stopping_check")
LOGGER_VERSION = Seam("logger", "_version")

# Signals, whose handlers communicate from wherever they interrupt.
SIGTERM_BROADCAST = Seam("trainer", f"{_EPOCH}._broadcast_sigterm_tensor", is_recent=True)
SIGNAL_HANDLERS = Seam("trainer", "_signal_connector.register_signal_handlers")
SIGTERM_RECEIVED = Seam("trainer", "_signal_connector.received_sigterm")
REQUEUE_HANDLER = Seam("trainer", "_signal_connector._slurm_sigusr_handler_fn")
AFTER_BATCH = Seam("trainer", f"{_EPOCH}.on_advance_end")

# Data.
ADDS_SAMPLER = Seam("trainer", "_accelerator_connector.use_distributed_sampler")
TRAINING_LOADERS = Seam("trainer", "fit_loop._combined_loader")
LOAD_POSITIONS = Seam("trainer", "fit_loop._load_combined_loader_states")
SAVED_POSITIONS = Seam("trainer", "fit_loop._combined_loader_states_to_load")
BATCH_PROGRESS = Seam("trainer", f"{_EPOCH}.batch_progress")
PREDICT_STEP = Seam("trainer", "predict_loop._predict_step")
RETURNS_PREDICTIONS = Seam("trainer", "predict_loop._return_predictions")
FETCHER = Seam("loop", "_data_fetcher")
LOADERS = Seam("loop", "_combined_loader")
WRAPPED_SAMPLER = Seam("sampler", "dataset._sampler")

# A pipeline's step, whose forward has run backward already.
SKIPS_BACKWARD = Seam("trainer", f"{_EPOCH}.automatic_optimization._skip_backward")
BEFORE_ZERO_GRAD = Seam("trainer", f"{_EPOCH}.automatic_optimization._on_before_zero_grad")
ZERO_GRAD = Seam("trainer", f"{_EPOCH}.automatic_optimization._optimizer_zero_grad")

# What `self.log` keeps.
ACTIVE_RESULTS = Seam("trainer", "_results")
ALL_RESULTS = tuple(
    Seam("trainer", f"{loop}._results")
    for loop in (_EPOCH, f"{_EPOCH}.val_loop", "validate_loop", "test_loop")
)
STEP_VALUE = Seam("entry", "_forward_cache")
EPOCH_VALUE = Seam("entry", "_computed")

# Ranks that end with the run.
HAS_FITTED = Seam("launcher", "_already_fit")
FINDER_SETS_RATE = Seam("finder", "_update_attr")
FINDER_RATE_NAME = Seam("finder", "_attr_name")
TEARDOWN = Seam("trainer", "_teardown")

# By the module in which each lies.
NEW_ENTRY = Seam("trainer.connectors.logger_connector.result", "_ResultMetric")
TUNER_EXIT = Seam("utilities.exceptions", "_TunerExitException")
RATE_RECORDER = Seam("tuner.lr_finder", "_LRCallback")
RATE_ATTRIBUTE = Seam("tuner.lr_finder", "_determine_lr_attr_name")
TRAINER_IS_INTERACTIVE = Seam("trainer.connectors.accelerator_connector", "_IS_INTERACTIVE")
FABRIC_WITH_SAMPLER = Seam("utilities.data", "_update_dataloader")
FABRIC_IS_INTERACTIVE = Seam("connector", "_IS_INTERACTIVE")


def complete_restored_batch(trainer: Any) -> bool:
    """2.4 numbers anew the batch after which it saved, though a loader with a state goes on with the next.

    Returns whether that was the epoch's last, so that the count of batches must start over, as in later releases.
    """
    progress, loop = BATCH_PROGRESS.of(trainer), trainer.fit_loop
    if hasattr(progress, "increment_by") or progress.current.processed == progress.current.completed:
        return False
    if not (loop.restarting and SAVED_POSITIONS.of(trainer)):
        return False
    progress.increment_completed()
    if progress.is_last_batch:
        loop.epoch_progress.increment_processed()
        loop.epoch_progress.increment_completed()
    return bool(progress.is_last_batch)


def is_called_by_the_loop() -> bool:
    """Whether the function that asks was called by the CombinedLoader through which Lightning's loops iterate."""
    return sys._getframe(2).f_globals.get("__name__", "").endswith("utilities.combined_loader")


def fabric_deals_out() -> bool:
    """The `use_distributed_sampler` of the running `setup_dataloaders`, which Fabric does not pass on."""
    return bool(sys._getframe(2).f_locals.get("use_distributed_sampler"))


def logged_entries(trainer: Any) -> Iterator[tuple[str, Any]]:
    """What the running loop has logged since its last reset, for the loader that it is at."""
    results = None if trainer.state.fn is None or trainer.predicting else ACTIVE_RESULTS.of(trainer)
    return iter(()) if results is None else results.valid_items()


def requested_precision() -> str | None:
    """The `precision=` given to the Trainer or Fabric that is being built, if any.

    Lightning hands a strategy only the plugin that it made of this argument. By then an explicit 32 looks
    like no choice at all, and 16-mixed on a CPU looks like bf16-mixed, so conflicts could not be told.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname in ("_AcceleratorConnector.__init__", "_Connector.__init__"):
            given = frame.f_locals["precision"]
            aliases = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
            return None if given is None else aliases.get(str(given), given)
        frame = frame.f_back
    return None
