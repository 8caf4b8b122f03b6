"""`Engine`: the calls of a training loop, over any parallelism and any precision."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar, cast, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import pretrained, registry
from shardwise.engines.batch import Batches, Scale
from shardwise.engines.checkpoint import BackgroundSave, Checkpoints
from shardwise.engines.data.accumulation import accumulate
from shardwise.engines.data.evaluation import gather_samples
from shardwise.engines.data.loader import PreparedLoader
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.replaced import current
from shardwise.engines.options import Options
from shardwise.engines.parallelism import LossFunction, Parallelism, guarded_backward
from shardwise.engines.precision import LossScaler, Precision
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.on_demand import expire_views
from shardwise.engines.training import communication, state
from shardwise.engines.training.agreement import Agreement
from shardwise.engines.training.averaging import WeightAverage
from shardwise.engines.training.gradients import OwnedGradients
from shardwise.engines.training.hooks import ParameterHooks
from shardwise.engines.training.prepared import Prepared
from shardwise.engines.training.scheduler import follow_steps
from shardwise.engines.training.shard_state import let_torch_load_marks
from shardwise.engines.training.step import Stepper

Model = TypeVar("Model", bound=nn.Module)
AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)
T = TypeVar("T")
Number = TypeVar("Number", Tensor, float)


def create_engine(name: str, **options: Any) -> "Engine":
    """The engine called `name`. It touches no device and no other rank until it is first used."""
    return Engine(registry.canonical_name(name), registry.build_options(name, options))


class _Session:
    """All of an engine that belongs to one process, and so is left out when it is pickled."""

    def __init__(self, engine: "Engine") -> None:
        let_torch_load_marks()  # the engine may have come from another process
        self.world = World(engine.options)
        self.parallelism = registry.parallelism_class(engine.name)(engine.name, engine.options, self.world)
        self.checkpoints: Checkpoints | None = None
        self.batches: Batches = Batches(self.parallelism, lambda: self.gradients)
        self.prepared: Prepared = Prepared(
            self.parallelism,
            lambda *args, **kwargs: self.stepper.step(*args, **kwargs)[1],
            self.batches,
        )
        self.gradients: OwnedGradients = OwnedGradients(self.parallelism, engine.scaler, self.prepared)
        self.parallelism.loss_scaled = self.gradients.scaled
        self.agreement = Agreement(self.parallelism, self.prepared)
        self.hooks = ParameterHooks(
            self.parallelism, self.prepared, self.gradients, self.batches.state.replicas
        )
        self.batches.before_backward += [self.hooks.follow, self.agreement.note_leaves]
        self.prepared.before_adopting = self.agreement.verify_newcomers
        self.prepared.after_adopting = self.gradients.unscale_adopted
        self.stepper: Stepper = Stepper(
            self.parallelism,
            engine._precision,
            self.prepared,
            self.gradients,
            self.agreement,
            self.batches,
        )


class Engine:
    """Make one with `create_engine` or `from_config`.

    All ranks must call its methods together and in one order, unless a method says otherwise.
    """

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self._precision = Precision(options)
        self._started: _Session | None = None
        let_torch_load_marks()

    @property
    def device(self) -> torch.device:
        return self.parallelism.device

    @property
    def rank(self) -> int:
        return self._session.world.rank

    @property
    def world_size(self) -> int:
        return self._session.world.size

    @property
    def data_rank(self) -> int:
        """Which share of the data is this rank's. Ranks that split one model have the same."""
        return self.parallelism.data_rank

    @property
    def data_world_size(self) -> int:
        return self.parallelism.data_size

    @property
    def scaler(self) -> LossScaler | None:
        """The fp16 loss scale, with `state_dict` and `load_state_dict`. None under other precisions."""
        return self._precision.scaler

    @property
    def loss_scale(self) -> float:
        return 1.0 if self.scaler is None else self.scaler.scale

    @property
    def batch_weight(self) -> float:
        """The current batch's samples over the ranks' mean: 1 for an even share, 0 for a filler."""
        share = self._session.batches.current
        share.told_weight = float(share.factor)
        return share.told_weight

    @property
    def combined_loss(self) -> Tensor | None:
        """The combined batch's value of the last loss, if weighing it has computed that. Needs no other rank."""
        return self._session.batches.last_loss

    @property
    def parallelism(self) -> Parallelism:
        return self._session.parallelism

    @overload
    def prepare(self, model: Model) -> Model: ...
    @overload
    def prepare(self, model: Model, optimizer: AnyOptimizer) -> tuple[Model, AnyOptimizer]: ...
    @overload
    def prepare(self, model: Model, optimizer: Optimizer, *others: Optimizer) -> tuple[Any, ...]: ...
    def prepare(self, model: nn.Module, optimizer: Optimizer | None = None, *others: Optimizer) -> Any:
        """Spread the model from rank 0's weights and bind its optimizers, all in place, and return them.

        Call it again for a second model, or for a later optimizer of the same one.
        """
        optimizers = [one for one in (optimizer, *others) if one is not None]
        for one in optimizers:
            if isinstance(one, Optimizer):  # anything else is refused below
                self._session.stepper.prescription.check(one)
        self._session.prepared.add(model, optimizers)
        pretrained.guard_own_save(model, self)
        return (model, *optimizers) if optimizers else model

    def prepare_loader(
        self, loader: Iterable[Any], *, shard: bool | None = None, to_device: bool = True
    ) -> PreparedLoader:
        """Give each rank its share of the batches, on its device. The loader's batch size is one rank's.

        With `shard=False` each rank's loader is its own share already. By default the ranks compare theirs.
        A host that moves each batch itself passes `to_device=False`.
        """
        return PreparedLoader(loader, shard, self.parallelism, self._session.batches, to_device)

    def prepare_scheduler(self, scheduler: T) -> T:
        """Make the scheduler's `step` do nothing after an optimizer step that was skipped.

        A `ReduceLROnPlateau` judges the combined batch's value of its metric, so all ranks must step it.
        """
        follow_steps(scheduler, self._session.prepared.bind, self._session.batches.whole_number)
        return scheduler

    def release(self, model: nn.Module, device: torch.device | str | None = None) -> None:
        """Undo `prepare`: every rank gets the whole model and optimizer state, on `device` or its own."""
        self._session.prepared.remove(model, self.device if device is None else torch.device(device))
        pretrained.remove_guard(model)

    def autocast(self) -> AbstractContextManager[Any]:
        """Surrounds forward and the loss."""
        return self._precision.autocast(self.device)

    def no_sync(self) -> AbstractContextManager[None]:
        """Inside, gradients add up whole on each rank. The next backward outside, or `step`, reduces them."""
        return self.parallelism.no_sync()

    def accumulate(
        self, microbatches: Iterable[T], weight: Callable[[T], float | Tensor] | None = None
    ) -> Iterator[T]:
        """Yield the microbatches of one step. Backpropagate each one's loss, undivided.

        The gradients become those of that loss over all ranks' microbatches together. `weight` says what a mean
        counts in a microbatch, for a loss that cannot be seen into. Reduction waits for the last microbatch only
        where that costs no memory.
        """
        return accumulate(microbatches, weight, self._session.batches, self.parallelism)

    def use_batch(
        self,
        batch: Any,
        *,
        weight: float | Tensor | None = None,
        is_exact: bool = False,
        count: tuple[Tensor, Tensor] | None = None,
    ) -> AbstractContextManager[None]:
        """Inside, losses and results belong to `batch`, as a prepared loader gave it. None is an even share.

        A host that deals out data itself passes `weight`, as `batch_weight` would be. It weighs a loss that cannot
        be seen into or, if it `is_exact`, any mean. `count` is a divisor that it gives the loss, and the one that
        one process would have.
        """
        changes: dict[str, Any] = {} if weight is None else {"weight": weight, "is_declared": is_exact}
        if weight is not None and not isinstance(weight, Tensor):
            changes |= {"weight": float(weight), "is_filler": not weight}
        if count is not None:
            self._session.batches.declare_count(*count)
        return self._session.batches.using(batch, **changes)

    def per_rank(self) -> AbstractContextManager[None]:
        """Inside, a reduction over the batch is this rank's own. A loss from inside counts as a mean."""
        return self._session.batches.unwatched()

    def backward(self, loss: Tensor, *, run: Callable[..., object] = Tensor.backward, **kwargs: Any) -> None:
        """As `loss.backward(**kwargs)`. A host with a backward hook of its own passes it as `run`."""
        if self.parallelism.splits_forward:
            raise ShardwiseError(
                f"Under '{self.name}' no rank has the whole graph, so there is no loss to call backward on. "
                "Use engine.forward_backward(model, inputs, targets, loss_fn)."
            )
        if (inputs := kwargs.get("inputs")) is not None:
            tensors = map(current, [inputs] if isinstance(inputs, Tensor) else inputs)
            kwargs["inputs"] = [one.graph_leaf() if hasattr(one, "graph_leaf") else one for one in tensors]
        batches = self._session.batches
        with batches.watcher.switched(False):
            loss = self._scale()(loss)
            with self._precision.exact(self.device), guarded_backward(self.parallelism):
                run(loss, **kwargs)
        if not (kwargs.get("retain_graph") or kwargs.get("create_graph")):
            batches.rest()

    def forward_backward(self, model: nn.Module, inputs: Any, targets: Any, loss_fn: LossFunction) -> Tensor:
        """Add the gradients of `loss_fn(model(inputs), targets)`, and return that loss, detached.

        A tuple of inputs is spread over the model's arguments, and a dict over its keywords. Under
        `torch.no_grad()` it only evaluates.
        """
        batches = self._session.batches
        if self.parallelism.splits_forward:  # most of whose stages see no loss
            self._session.hooks.follow()
        scale = self._scale() if torch.is_grad_enabled() else Scale(batches, 1.0)
        with batches.running((inputs, targets), watch=not self.parallelism.splits_forward):
            return self.parallelism.forward_backward(
                model, inputs, targets, loss_fn, autocast=self.autocast, scale=scale
            )

    def unscale(self, optimizer: Optimizer) -> None:
        """Finish a reduction that `no_sync` has put off. Gradients never show the fp16 loss scale."""
        self._session.stepper.reduced(optimizer, "unscale")

    def clip_grad_norm(
        self, optimizer: Optimizer | Sequence[Optimizer], max_norm: float, norm_type: float = 2.0
    ) -> Tensor:
        """Clip the gradients of one optimizer or several, and return their one norm from before."""
        parameters = self._session.stepper.reduced(optimizer, "clip_grad_norm")
        self._session.stepper.prescription.note_clipping(parameters, float(max_norm))
        return self._session.gradients.clip_norm(parameters, float(max_norm), float(norm_type))

    def clip_grad_value(self, optimizer: Optimizer, clip_value: float) -> None:
        """Clamp each element of the optimizer's reduced gradients."""
        self._session.gradients.clip_value(
            self._session.stepper.reduced(optimizer, "clip_grad_value"), float(clip_value)
        )

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> bool:
        """Update the weights. Returns False on every rank, and changes none, if fp16 overflowed on any."""
        return self._session.stepper.step(optimizer, *([] if closure is None else [closure]))[0]

    def zero_grad(self, optimizer: Optimizer, set_to_none: bool = True) -> None:
        """The same as the optimizer's or the model's own. Needs no other rank."""
        optimizer.zero_grad(set_to_none=set_to_none)

    def gather_samples(self, values: T) -> T:
        """All ranks' per-sample tensors for one batch, joined in order, with each sample once."""
        with self._session.batches.watcher.switched(False):
            return gather_samples(values, self._session.batches, self.parallelism)

    def all_gather(self, rows: Tensor) -> Tensor:
        """The data ranks' tensors joined along dim 0, without fillers. Gradients flow back to their ranks.

        All ranks must then backpropagate through the result, or none.
        """
        batches = self._session.batches
        rows, share = batches.whole(rows), batches.for_results(rows)
        with batches.watcher.switched(False):
            return communication.all_gather(rows, share.is_filler, self.parallelism)

    def all_gather_object(self, value: T, *, label: str = "all_gather_object") -> list[T]:
        """Every rank's picklable `value`, in order of `rank`."""
        return communication.all_gather_object(value, label, self.parallelism)

    def barrier(self, *, label: str = "barrier") -> None:
        """Wait for all ranks. Ranks that meet under different labels get an error that quotes both."""
        self._session.world.lockstep.barrier(label)

    def broadcast(self, value: T, source: int = 0, *, label: str = "broadcast") -> T:
        """Rank `source`'s tensor or picklable object. What the other ranks pass is ignored."""
        return communication.broadcast(value, source, label, self.parallelism)

    def mean(self, value: Number, *, label: str = "mean") -> Number:
        """The mean of a tensor or number over the data ranks, detached."""
        batches = self._session.batches
        with batches.watcher.switched(False):
            mean = communication.mean(value, label, self.parallelism)
        if not isinstance(mean, Tensor):
            batches.state.numbers.note(mean, None)
        return cast(Number, mean)

    def check_agreement(self, *, label: str = "check_agreement") -> None:
        """Raise on all ranks if their weights or optimizer state differ, as `save` does. Waits for the device."""
        if isinstance(
            error := sys.exception(), KeyboardInterrupt
        ):  # which has found each rank at another place
            self._session.world.report_failure(error, "its loop")
        self.barrier(label=label)
        self._session.agreement.verify()

    def average_weights(self, model: nn.Module, decay: float | None = 0.999) -> WeightAverage:
        """An exponential average of a prepared model's weights, or an equal one if `decay` is None."""
        if not all(parameter in self._session.prepared.parameters for parameter in model.parameters()):
            raise ShardwiseError("The average is sharded as the model is, so prepare the model first.")
        return WeightAverage(model, decay, self.parallelism)

    def full_state_dict(self, model: nn.Module, dtype: torch.dtype | None = None) -> dict[str, Any]:
        """All ranks must call. Rank 0 gets the plain model's state_dict, as CPU copies, and the others `{}`.

        Weights that have masters come in fp32, unless `dtype` names another for all weights.
        """
        self.check_agreement(label="full_state_dict")
        return state.full_state_dict(model, self.parallelism, dtype)

    def full_optimizer_state_dict(self, optimizer: Optimizer) -> dict[str, Any]:
        """All ranks must call. Rank 0 gets the plain optimizer's state_dict, and the others `{}`."""
        self._session.prepared.bind(optimizer).refresh()
        self.check_agreement(label="full_optimizer_state_dict")
        return state.full_optimizer_state_dict(optimizer, self.parallelism, everywhere=False)

    def save(
        self,
        path: str | os.PathLike[str],
        /,
        *,
        background: bool = False,
        keep_last: int | None = None,
        **objects: Any,
    ) -> BackgroundSave | None:
        """All ranks must call. Write the named objects, the loss scale and the random state to a folder.

        With `background`, it returns once the state is copied. `keep_last` removes all but that many of the
        checkpoints beside `path` whose names differ from it only in their numbers.
        """
        self.check_agreement(label="engine.save")
        return self._checkpoints.save(path, objects, background=background, keep_last=keep_last)

    def load(
        self,
        path: str | os.PathLike[str],
        /,
        *,
        strict: bool = True,
        missing_ok: bool = False,
        restore_rng: bool = True,
        **objects: Any,
    ) -> dict[str, Any] | None:
        """All ranks must call. Restore the named objects in place, and return the saved plain values by name.

        `path` is a checkpoint of any engine and world size, a folder of them, of which the latest is taken, a
        plain file of weights, or a folder of Hugging Face's or PEFT's `save_pretrained`. If there is none,
        `missing_ok` returns None. Without `strict`, a model's keys need only overlap.
        """
        self.parallelism.masters.absorb()
        if pretrained.is_model_folder(path, objects, missing_ok, self.parallelism):
            self._checkpoints.wait()
            pretrained.load(path, objects, self.parallelism, strict=strict)
            return {}
        return self._checkpoints.load(
            path, objects, strict=strict, missing_ok=missing_ok, restore_rng=restore_rng
        )

    def close(self) -> None:
        """Finish any save, and destroy the groups that this engine made. Its models can no longer train."""
        self._close(failed=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        error = exception[1] if exception else None
        is_clean = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
        self._close(failed=error is not None and not is_clean)

    def __repr__(self) -> str:
        return f"Engine({self.name!r}, precision={self.options.precision!r})"

    def __getstate__(self) -> dict[str, Any]:
        if self._started is not None and self._started.prepared.models:
            raise ShardwiseError(
                "An engine that has prepared a model cannot be pickled. Use engine.save(...)."
            )
        return vars(self) | {"_started": None}

    @property
    def _session(self) -> _Session:
        session = self._started
        if session is None or (not session.prepared.models and session.world.is_outdated()):
            session = self._started = _Session(self)
        return session

    @property
    def _checkpoints(self) -> Checkpoints:
        session = self._session
        if session.checkpoints is None:
            session.checkpoints = Checkpoints(session.parallelism, session.prepared, self.scaler)
        return session.checkpoints

    def _close(self, *, failed: bool) -> None:
        session, self._started = self._started, None
        if session is not None:
            session.batches.close()
            try:
                if session.checkpoints is not None:
                    session.checkpoints.wait()
            finally:
                session.world.close(failed=failed)

    def _scale(self) -> Scale:
        session = self._session
        if not session.prepared.models:
            raise ShardwiseError(
                "No model is prepared, so no gradient would be shared. Call engine.prepare first."
            )
        expire_views()
        return Scale(session.batches, self.loss_scale * self.parallelism.loss_factor)
