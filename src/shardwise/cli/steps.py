"""One rank's microbatches, the weight of each, and the loss over a step or the validation set."""

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from shardwise.cli import batches
from shardwise.cli.objective import Microbatch, Objective, WeightedLoss
from shardwise.cli.recipe import Loss, Recipe, seed_everything
from shardwise.cli.samples import Stream, collate_plainly
from shardwise.configs.spelling import fold
from shardwise.engines import Engine
from shardwise.engines.errors import ConfigError


class Steps:
    """A host takes `microbatches` times a pair from `draw`, backpropagates `loss` on it, and calls `record`.

    A host would weigh a batch against the other ranks' batches of that moment. These are weighed against the
    whole step, through `loss`, so the host's own loader only counts: see `counter`.
    """

    def __init__(self, recipe: Recipe, model: nn.Module, engine: Engine) -> None:
        self._recipe, self._model = recipe, model
        self._share = engine.data_rank, engine.data_world_size
        batches.require_a_sample_for_each(recipe, engine.data_world_size)
        self.data, self._validation_data = recipe.build_data(), recipe.build_validation_data()
        self._objective = Objective(recipe, model, engine.device)
        if recipe.collate is None:  # a refusal now leaves no folder behind
            first = self.data.first if isinstance(self.data, Stream) else self.data[0]
            self._objective.microbatch(collate_plainly([first]), 1)
        self.loss = WeightedLoss(self._objective.loss)
        #: In each step, on every rank.
        self.microbatches = batches.count_microbatches(recipe, recipe.batch_size, engine.data_world_size)
        self._modes = {module: module.training for module in model.modules()}
        self._waiting: collections.deque[Microbatch] = collections.deque()
        self._mean_count, self._losses, self._tokens = 0.0, list[Tensor](), 0
        # The engine weighs equal shares by itself, and the config's word stands.
        is_cut = self.microbatches > 1 or recipe.batch_size % engine.data_world_size
        self._must_ask = is_cut and "loss_weight" not in map(fold, recipe.written)
        self._require_one_stream(engine)

    def counter(self, count: int) -> DataLoader[Any]:
        """`count` batches on every rank, which hold only their numbers."""
        dataset: Any = range(count)
        numbers = _Numbers(dataset, self._share[1], self._share[0], shuffle=False)
        return DataLoader(dataset, sampler=numbers, collate_fn=lambda batch: [torch.tensor(batch)])

    def begin(self, engine: Engine, prepared: nn.Module, steps_done: int) -> None:
        """`prepared` is the model, or the module around it that the host gave to the engine."""
        self._engine, self._prepared, self._step = engine, prepared, steps_done
        self._parts = iter(
            batches.microbatch_loader(self._recipe, self.data, *self._share, steps_done=steps_done)
        )
        self._first = next(self._parts)

        def evaluate(*step: Any) -> Tensor:
            return engine.mean(self._forward(*step).nan_to_num(0.0).abs())

        with self._evaluating():
            if getattr(self.data, "packing", None) is True:
                is_exact = engine.options.precision == "fp32" and "dtype" not in (self._recipe.model or {})
                self._objective.require_documents_apart(evaluate, 1e-6 if is_exact else 2e-3)
            self._objective.find_shift(self._first[0][0], evaluate)

    @property
    def is_complete(self) -> bool:
        """Whether the last `draw` was the step's last."""
        return not self._waiting

    def draw(self, times: float = 1.0) -> tuple[Any, Any]:
        """The next inputs and targets. `times` undoes a host's division by the number of microbatches."""
        if not self._waiting:
            self._start_step()
        microbatch = self._waiting.popleft()
        self.loss.factor = times * microbatch.count / self._mean_count if microbatch.count else 0.0
        return self._engine.parallelism.place_batch((microbatch.inputs, microbatch.targets))

    def record(self, loss: Tensor) -> None:
        """The weighted loss of the last `draw`."""
        self._losses += [loss.detach()] * bool(self.loss.factor)  # a mean over nothing is NaN

    def forward_backward(self) -> None:
        """A whole step's gradients, for a host that does not accumulate."""
        engine = self._engine
        for _ in range(self.microbatches):
            inputs, targets = self.draw()
            defer = not self.is_complete and engine.parallelism.no_sync_is_free
            with engine.no_sync() if defer else contextlib.nullcontext():
                self.record(engine.forward_backward(self._prepared, inputs, targets, self.loss))

    def mean_loss(self) -> float | None:
        """Of the last step, over all ranks. None if it had nothing to predict."""
        return self._engine.mean(_total(self._losses)) if self._mean_count else None

    def take_tokens(self) -> float:
        """Those of all ranks since the last call."""
        tokens, self._tokens = self._tokens, 0
        return self._engine.mean(float(tokens)) * self._share[1]

    def validate(self) -> float:
        """The mean loss over the whole set, with each sample or token once."""
        assert self._validation_data is not None
        losses, total = [], 0.0
        with self._evaluating():
            for part in batches.validation_loader(self._recipe, self._validation_data, *self._share):
                for microbatch in (self._objective.microbatch(*one) for one in part):
                    loss = self._forward(microbatch.inputs, microbatch.targets, self._objective.loss)
                    losses += [loss.float() * microbatch.count] * bool(microbatch.count)
                    total += microbatch.count
        summed, total = self._engine.mean(_total(losses)), self._engine.mean(total)
        return summed / total if total else math.nan

    def _start_step(self) -> None:
        part, self._first = self._first or next(self._parts), []
        if self._must_ask and any(self._objective.is_miscounted(batch) for batch, _ in part):
            raise ConfigError(
                "The targets hold padding, so the parts of a batch weigh otherwise in a mean over tokens than in "
                "one over samples. Say which the loss is, with loss_weight=tokens or loss_weight=samples."
            )
        self._waiting.extend(self._objective.microbatch(*one) for one in part)
        self._losses.clear()
        self._tokens += sum(one.tokens for one in self._waiting)
        self._mean_count = self._recipe.batch_size / self._share[1]
        if self._recipe.loss_weight == "tokens":
            self._mean_count = self._engine.mean(float(sum(one.count for one in self._waiting)))
        self._restore_modes()  # which Catalyst sets all alike
        # Dropout then depends neither on what a host draws in between, nor on where the run was resumed.
        seed_everything(self._recipe.seed, 3, self._step, self._share[0])
        self._step += 1

    def _forward(self, inputs: Any, targets: Any, loss: Loss) -> Tensor:
        inputs, targets = self._engine.parallelism.place_batch((inputs, targets))
        return self._engine.forward_backward(self._prepared, inputs, targets, loss)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._model.eval()
        with torch.no_grad():
            yield
        self._restore_modes()

    def _restore_modes(self) -> None:
        for module in self._model.modules():  # the engine may have replaced some
            if module.training != (mode := self._modes.get(module, True)):
                module.train(mode)

    def _require_one_stream(self, engine: Engine) -> None:
        for key, data in {"data": self.data, "validation.data": self._validation_data}.items():
            if isinstance(data, Stream) and len(set(engine.all_gather_object(data.checksum))) > 1:
                raise ConfigError(
                    f"{key}: the stream begins with another sample on each rank. Every rank takes its own part "
                    "of one stream, so do not split it by rank, and give its shuffling a seed."
                )


def _total(values: list[Tensor]) -> float:
    """With one read from the device."""
    return math.fsum(torch.stack([value.reshape(()).float() for value in values]).tolist()) if values else 0.0


class _Numbers(DistributedSampler[int]):
    """By this base class, engines and hosts know not to share the loader out."""

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))
