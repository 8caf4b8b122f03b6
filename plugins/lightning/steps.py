"""Tells the engine which batch a step runs, and keeps the ranks in step where one has none."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from shardwise.engines.hosting import count_samples, tensors_in
from shardwise.plugins.common.agreement import any_rank
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.lightning import internals
from shardwise.plugins.lightning.batches import uncounted
from shardwise.plugins.lightning.decisions import Decisions
from shardwise.plugins.lightning.loaders import SharedLoader, SharedLoaders


class EvenSteps(SharedLoaders):
    """The steps of the Trainer's strategy."""

    _rows = 0
    #: None outside a run, and for a lone rank.
    _decisions: Decisions | None = None

    def _start_run(self, overrides: Overrides) -> None:
        super()._start_run(overrides)
        overrides.set(self, "_raw_batch", None)
        if self.world_size > 1:
            trainer = self._trainer
            for seam in (internals.AUTOMATIC_STEP, internals.MANUAL_STEP):
                seam.around(overrides, trainer, self._on_own_batch)
            internals.PREDICT_STEP.around(overrides, trainer, self._predict_unless_filler)
            decisions = Decisions(
                self.engine, trainer, self._host, overrides, lambda: self.engine.batch_weight
            )
            overrides.set(self, "_decisions", decisions)

    def note_batch(self, batch: Any) -> None:
        if self._overrides is not None:
            self._raw_batch = batch

    @contextlib.contextmanager
    def _using_batch(self) -> Iterator[None]:
        """Lightning may fetch ahead of a batch, and copy it. A step that draws its own gets none from Lightning."""
        batch, self._raw_batch = self._raw_batch, None
        with (
            Overrides() as overrides,
            self.engine.use_batch(batch) if tensors_in(batch) else contextlib.nullcontext(),
        ):
            overrides.set(self, "_rows", count_samples(batch))
            yield

    def _on_own_batch(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._using_batch():
            return step(*args, **kwargs)

    def _predict_unless_filler(
        self, step: Callable[..., None], batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        """A filler runs, for the other ranks' sake, but reaches neither the predictions nor a writer."""
        with self.engine.use_batch(batch):
            is_filler = not self.engine.batch_weight
        with Overrides() as overrides:
            if is_filler:
                overrides.set(self._trainer, "callbacks", [])
                internals.RETURNS_PREDICTIONS.set(overrides, self._trainer, False)
            step(batch, *args, **kwargs)

    def _meet_decisions(self) -> None:
        if self._decisions is not None:
            self._decisions.meet()

    def on_train_start(self) -> None:
        super().on_train_start()
        self._meet_decisions()

    def on_predict_start(self) -> None:
        loop = self._trainer.predict_loop
        are_even = all(isinstance(one, SharedLoader) for one in internals.LOADERS.of(loop).flattened)
        counts = self.engine.all_gather_object(tuple(loop.max_batches), label="starting to predict")
        is_uneven = not are_even and (len(set(counts)) > 1 or math.inf in counts[0])
        self._may_run_out = self._shards_weights and self.world_size > 1 and is_uneven

    def on_validation_end(self) -> None:
        self._meet_decisions()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        # A manual step runs backward and the optimizer, neither of which can happen inside a forward.
        with self._counted():
            if not self._trainer.lightning_module.automatic_optimization:
                return super().training_step(*args, **kwargs)
            return self._as_forward(super().training_step, *args, **kwargs)

    def _as_forward(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the step inside the module's forward hooks, which gather the weights outside its blocks."""
        if not self._shards_weights:
            return step(*args, **kwargs)
        module = self._trainer.lightning_module
        own = {"forward": vars(module)["forward"]} if "forward" in vars(module) else {}

        def forward(*args: Any, **kwargs: Any) -> Any:
            restore()
            return step(*args, **kwargs)

        def restore() -> None:
            vars(module).pop("forward", None)
            vars(module).update(own)

        vars(module)["forward"] = forward
        try:
            return module(*args, **kwargs)
        finally:
            restore()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._using_batch():
            output = self._as_forward(super().predict_step, *args, **kwargs)
        is_done = internals.FETCHER.of(self._trainer.predict_loop).done
        # A rank that has run out repeats its last step for as long as the others need its shards.
        while self._may_run_out and any_rank(self.engine, not is_done, label="predicting")[0] and is_done:
            with uncounted(self._trainer.lightning_module, {}):
                self._as_forward(super().predict_step, *args, **kwargs)
        return output

    def _evaluate(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._using_batch():
            with self._counted():
                output = self._as_forward(step, *args, **kwargs)
            self._meet_decisions()
        return output

    def _counted(self) -> contextlib.AbstractContextManager[None]:
        if self.engine.batch_weight:
            return contextlib.nullcontext()
        return uncounted(self._trainer.lightning_module, internals.ACTIVE_RESULTS.of(self._trainer))
