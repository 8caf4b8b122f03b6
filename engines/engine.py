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
from shardwise.engines.collectives.clock import BETWEEN, PAUSES
from shardwise.engines.data.accumulation import accumulate
from shardwise.engines.data.evaluation import gather_samples
from shardwise.engines.data.loader import PreparedLoader
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.gradient_hooks import graph_leaf
from shardwise.engines.modules.replaced import current
from shardwise.engines.options import Options
from shardwise.engines.parallelism import LossFunction, Parallelism, guarded_backward
from shardwise.engines.planning.report import Report, make_report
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
from shardwise.engines.training.usage import Usage

Model = TypeVar("Model", bound=nn.Module)
AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)
T = TypeVar("T")
Number = TypeVar("Number", Tensor, float)


def create_engine(name: str, **options: Any) -> "Engine":
    """Make an engine. It touches no device and no other rank until it is first used.

    Args:
        name: `single`, `ddp`, `oss`, `sharded_ddp`, `fsdp`, `pipeline`, `xla_fsdp`, `auto`, or a third party's.
        **options: That engine's options.

    Returns:
        The engine, which as a context manager closes itself.

    Raises:
        ConfigError: The name or an option is unknown, or a value is not allowed.
    """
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
        self.hooks = ParameterHooks(self.parallelism, self.prepared, self.gradients, self.batches.replicas)
        self.batches.before_backward += [self.hooks.follow, self.agreement.note_leaves]
        self.batches.after_weighing = self.hooks.settle
        self.prepared.before_adopting = self.agreement.verify_newcomers
        self.prepared.after_adopting = self.gradients.note_adopted
        self.usage = Usage(self.parallelism, self.prepared)
        self.stepper: Stepper = Stepper(
            self.parallelism,
            engine._precision,
            self.prepared,
            self.gradients,
            self.agreement,
            self.batches,
            self.usage,
        )


class Engine:
    """The calls of a training loop. Make one with `create_engine` or `from_config`.

    All ranks must call its methods together and in one order, unless a method says otherwise. Any method that needs the
    other ranks raises `PeerError` if one of them has failed, left or stalled, and `ShardwiseError` if they are in
    different calls.
    """

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self._precision = Precision(options)
        self._started: _Session | None = None
        self._last_report: Report | None = None
        let_torch_load_marks()

    @property
    def device(self) -> torch.device:
        """Where the model computes."""
        return self.parallelism.device

    @property
    def rank(self) -> int:
        """This process's number among all, from 0."""
        return self._session.world.rank

    @property
    def world_size(self) -> int:
        """How many processes there are."""
        return self._session.world.size

    @property
    def data_rank(self) -> int:
        """Which share of the data is this rank's. Ranks that split a model or a sequence have the same."""
        return self.parallelism.data_rank

    @property
    def data_world_size(self) -> int:
        """Into how many shares the data is divided."""
        return self.parallelism.data_size

    @property
    def scaler(self) -> LossScaler | None:
        """The fp16 loss scale, with `state_dict` and `load_state_dict`. None under other precisions."""
        return self._precision.scaler

    @property
    def loss_scale(self) -> float:
        """The current fp16 loss scale, or 1 under other precisions."""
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
        """What spreads the model over the ranks, for code that extends the engine."""
        return self._session.parallelism

    @overload
    def prepare(self, model: Model) -> Model: ...
    @overload
    def prepare(self, model: Model, optimizer: AnyOptimizer) -> tuple[Model, AnyOptimizer]: ...
    @overload
    def prepare(self, model: Model, optimizer: Optimizer, *others: Optimizer) -> tuple[Any, ...]: ...
    def prepare(self, model: nn.Module, optimizer: Optimizer | None = None, *others: Optimizer) -> Any:
        """Move a model to `device`, give it rank 0's weights, shard it, and bind its optimizers.

        All of that happens in place: there is no wrapper, and the keys of the `state_dict` stay. Call it again for a
        second model, or for a later optimizer of the same one.

        Args:
            model: The plain model. It may be on the meta device.
            optimizer: An optimizer of its parameters.
            *others: Further ones.

        Returns:
            The model, or if there are optimizers, a tuple of it and them.

        Raises:
            ShardwiseError: The ranks' models or options differ, or this engine cannot train the model or the
                optimizer correctly. The message names the remedy.
        """
        optimizers = [one for one in (optimizer, *others) if one is not None]
        for one in optimizers:
            if isinstance(one, Optimizer):  # anything else is refused below
                self._session.stepper.prescription.check(one)
        with self._session.usage.preparing(model):
            self._session.prepared.add(model, optimizers)
        self._last_report = None
        pretrained.guard_own_save(model, self)
        return (model, *optimizers) if optimizers else model

    def prepare_loader(
        self, loader: Iterable[Any], *, shard: bool | None = None, to_device: bool = True
    ) -> PreparedLoader:
        """Give each rank its share of the batches, on its device.

        Args:
            loader: A `DataLoader` or any iterable of batches. Its batch size is one rank's.
            shard: False if each rank's loader is its own share already. By default the ranks compare theirs.
            to_device: False for a host that moves each batch itself.

        Returns:
            A loader that gives all ranks equally many batches. `save` can keep its position.

        Raises:
            ShardwiseError: `loader` is not iterable.
        """
        return PreparedLoader(loader, shard, self.parallelism, self._session.batches, to_device)

    def prepare_scheduler(self, scheduler: T) -> T:
        """Make a scheduler's `step` do nothing after an optimizer step that was skipped.

        A `ReduceLROnPlateau` judges the combined batch's value of its metric, so all ranks must step it.

        Args:
            scheduler: A scheduler of a prepared optimizer.

        Returns:
            The same scheduler.
        """
        follow_steps(scheduler, self._session.prepared.bind, self._session.batches.whole_number)
        return scheduler

    def release(self, model: nn.Module, device: torch.device | str | None = None) -> None:
        """Undo `prepare`. Every rank gets the whole model and the whole optimizer state.

        Args:
            model: A prepared model, or a module that contains some.
            device: Where they go. By default they stay on this rank's.
        """
        session, prepared = self._session, self._session.prepared
        if prepared.bindings and set(model.modules()).issuperset(prepared.models):
            self._last_report = make_report(self.parallelism, prepared, session.usage, with_plan=False)
        prepared.remove(model, self.device if device is None else torch.device(device))
        session.usage.release(model)
        pretrained.remove_guard(model)

    def split_sequence(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """Keep only this rank's positions of a sequence, for a model that is not one of transformers.

        All ranks of a `context_parallel` group must call, with the same tensor.

        Args:
            tensor: A model's input, whole.
            dim: The dimension of its positions.

        Returns:
            A tensor on the engine's device that holds a slice and stands for the whole. It shows the whole shape,
            as does all that is computed from it, so the model and the loss stay as they are for one process.
            Without `context_parallel`, `tensor` itself.

        Raises:
            ShardwiseError: The ranks of a group pass different tensors.
        """
        return self.parallelism.split_sequence(tensor, dim)

    def autocast(self) -> AbstractContextManager[Any]:
        """Compute in the engine's `precision`. Needs no other rank.

        Returns:
            A context manager, which surrounds forward and the loss.
        """
        return self._precision.autocast(self.device)

    def no_sync(self) -> AbstractContextManager[None]:
        """Put off the reduction of gradients until the next backward outside, or `step`.

        Returns:
            A context manager, inside which gradients add up whole on each rank.
        """
        return self.parallelism.no_sync()

    def accumulate(
        self, microbatches: Iterable[T], weight: Callable[[T], float | Tensor] | None = None
    ) -> Iterator[T]:
        """Go through the microbatches of one step. Backpropagate each one's loss, undivided.

        The gradients become those of that loss over all ranks' microbatches together. Reduction waits for the last
        microbatch only where that costs no memory.

        Args:
            microbatches: This rank's.
            weight: What a mean counts in a microbatch, such as its tokens, for a loss that cannot be seen into.

        Returns:
            An iterator over the microbatches.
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
        """Say to which batch losses and results belong, where the engine cannot tell.

        Args:
            batch: As a prepared loader gave it. None stands for an even share of data of your own.
            weight: What `batch_weight` would be, from a host that deals out data itself. It weighs a loss that
                cannot be seen into.
            is_exact: Whether `weight` weighs any mean.
            count: A divisor that the host gives the loss, and the one that one process would have.

        Returns:
            A context manager, which surrounds the work on that batch.
        """
        changes: dict[str, Any] = {} if weight is None else {"weight": weight, "is_declared": is_exact}
        if weight is not None and not isinstance(weight, Tensor):
            changes |= {"weight": float(weight), "is_filler": not weight}
        if count is not None:
            self._session.batches.declare_count(*count)
        self._session.world.clock.begin_forward()  # hosts may call only parts of the model
        return self._session.batches.using(batch, **changes)

    def per_rank(self) -> AbstractContextManager[None]:
        """Let reductions over the batch be this rank's own. Needs no other rank.

        Returns:
            A context manager. A loss from inside it counts as a mean.
        """
        return self._session.batches.unwatched()

    def backward(self, loss: Tensor, *, run: Callable[..., object] = Tensor.backward, **kwargs: Any) -> None:
        """Scale and weigh the loss, backpropagate it, and reduce the gradients.

        Args:
            loss: This rank's loss.
            run: What to call in place of `Tensor.backward`, for a host with a hook of its own.
            **kwargs: The arguments of `Tensor.backward`.

        Raises:
            ShardwiseError: No model is prepared, the engine is `pipeline`, or the loss cannot be made that of the
                combined batch.
            PeerError: Backward has failed on another rank. All may go on after `zero_grad`.
        """
        if self.parallelism.splits_forward:
            raise ShardwiseError(
                f"Under '{self.name}' no rank has the whole graph, so there is no loss to call backward on. "
                "Use engine.forward_backward(model, inputs, targets, loss_fn)."
            )
        if (inputs := kwargs.get("inputs")) is not None:
            tensors = map(current, [inputs] if isinstance(inputs, Tensor) else inputs)
            kwargs["inputs"] = list(map(graph_leaf, tensors))
        batches = self._session.batches
        with batches.watcher.switched(False):
            loss = self._scale()(loss)
            with self._precision.exact(self.device), guarded_backward(self.parallelism):
                run(loss, **kwargs)
        if not (kwargs.get("retain_graph") or kwargs.get("create_graph")):
            batches.rest()

    def forward_backward(self, model: nn.Module, inputs: Any, targets: Any, loss_fn: LossFunction) -> Tensor:
        """Run forward under `autocast`, and then `backward`. It is the only way to train under `pipeline`.

        Under `torch.no_grad()` it only evaluates.

        Args:
            model: A prepared model.
            inputs: Its argument. A tuple is spread over its arguments, and a dict over its keywords.
            targets: The second argument of `loss_fn`.
            loss_fn: Computes the loss, as `loss_fn(model(inputs), targets)`.

        Returns:
            That loss, detached.

        Raises:
            ShardwiseError: No model is prepared, or the loss cannot be made that of the combined batch.
        """
        batches, clock = self._session.batches, self._session.world.clock
        clock.begin_forward()
        if self.parallelism.splits_forward:  # most of whose stages see no loss
            self._session.hooks.follow()
        scale = self._scale() if torch.is_grad_enabled() else Scale(batches, 1.0)
        with batches.running((inputs, targets), watch=not self.parallelism.splits_forward):
            loss = self.parallelism.forward_backward(
                model, inputs, targets, loss_fn, autocast=self.autocast, scale=scale
            )
        clock.switch(BETWEEN)
        return loss

    def unscale(self, optimizer: Optimizer) -> None:
        """Finish a reduction that `no_sync` has put off, for code that reads or edits gradients.

        Gradients never show the fp16 loss scale.

        Args:
            optimizer: The one whose gradients are needed.
        """
        self._session.stepper.reduced(optimizer, "unscale")

    def clip_grad_norm(
        self, optimizer: Optimizer | Sequence[Optimizer], max_norm: float, norm_type: float = 2.0
    ) -> Tensor:
        """Scale the reduced gradients down to a norm.

        Args:
            optimizer: The one whose gradients are clipped, or several, for one norm over all.
            max_norm: The largest norm that is left as it is.
            norm_type: The order of the norm, which may be `math.inf`.

        Returns:
            The norm before clipping, which is the same on all ranks.
        """
        session = self._session
        with session.world.clock.span("update", "clipping"):
            parameters = session.stepper.reduced(optimizer, "clip_grad_norm")
            session.stepper.prescription.note_clipping(parameters, float(max_norm))
            return session.gradients.clip_norm(parameters, float(max_norm), float(norm_type))

    def clip_grad_value(self, optimizer: Optimizer, clip_value: float) -> None:
        """Clamp each element of the reduced gradients.

        Args:
            optimizer: The one whose gradients are clipped.
            clip_value: The largest magnitude.
        """
        self._session.gradients.clip_value(
            self._session.stepper.reduced(optimizer, "clip_grad_value"), float(clip_value)
        )

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> bool:
        """Update the weights. `optimizer.step()` does the same work.

        Args:
            optimizer: An optimizer of prepared parameters.
            closure: As for `optimizer.step`.

        Returns:
            False on every rank if the step was skipped, as when fp16 overflowed on any. No weight has then changed.

        Raises:
            ShardwiseError: The ranks' weights or optimizers have drifted apart, or a backward has failed since the
                gradients were last zeroed.
        """
        return self._session.stepper.step(optimizer, *([] if closure is None else [closure]))[0]

    def zero_grad(self, optimizer: Optimizer, set_to_none: bool = True) -> None:
        """Clear the gradients, as the optimizer's or the model's own method does. Needs no other rank.

        Args:
            optimizer: The one whose gradients are cleared.
            set_to_none: Whether they are freed, or else filled with zeros.
        """
        optimizer.zero_grad(set_to_none=set_to_none)

    def gather_samples(self, values: T) -> T:
        """Join all ranks' per-sample results for one batch.

        Args:
            values: A tensor with a row for each of this rank's samples, or a structure of such.

        Returns:
            The same structure, detached, with each sample once and in order.
        """
        with self._session.batches.watcher.switched(False):
            return gather_samples(values, self._session.batches, self.parallelism)

    def all_gather(self, rows: Tensor) -> Tensor:
        """Join the data ranks' tensors along their first dimension, without fillers.

        Gradients flow back to their ranks, so a contrastive loss over the result has one process's gradient. All
        ranks must then backpropagate through the result, or none.

        Args:
            rows: This rank's. Their number may differ between ranks.

        Returns:
            All ranks' rows, in order of `data_rank`.

        Raises:
            ShardwiseError: `rows` is not a tensor with a dimension.
        """
        batches = self._session.batches
        rows, share = batches.whole(rows), batches.for_results(rows)
        with batches.watcher.switched(False):
            return communication.all_gather(rows, share.is_filler, self.parallelism)

    def all_gather_object(self, value: T, *, label: str = "all_gather_object") -> list[T]:
        """Give every rank the values of all.

        Args:
            value: Anything that can be pickled.
            label: What this rank is doing. Ranks that meet under different labels get an error that quotes both.

        Returns:
            The values, in order of `rank`.

        Raises:
            ShardwiseError: A rank's value cannot be pickled.
        """
        return communication.all_gather_object(value, label, self.parallelism)

    def barrier(self, *, label: str = "barrier") -> None:
        """Wait for all ranks.

        Args:
            label: What this rank is doing. Ranks that meet under different labels get an error that quotes both.
        """
        self._session.world.lockstep.barrier(label)

    def broadcast(self, value: T, source: int = 0, *, label: str = "broadcast") -> T:
        """Give every rank the value of one.

        Args:
            value: A tensor, or anything that can be pickled. What the other ranks pass is ignored.
            source: The rank whose value counts.
            label: As for `barrier`.

        Returns:
            That value.

        Raises:
            ShardwiseError: There is no such rank, or its value cannot be pickled.
        """
        return communication.broadcast(value, source, label, self.parallelism)

    def mean(self, value: Number, *, label: str = "mean") -> Number:
        """Average a value over the data ranks, which all count alike.

        Args:
            value: A tensor or a number.
            label: As for `barrier`.

        Returns:
            The mean, detached.
        """
        batches = self._session.batches
        with batches.watcher.switched(False):
            mean = communication.mean(value, label, self.parallelism)
        if not isinstance(mean, Tensor):
            batches.state.numbers.note(mean, None)
        return cast(Number, mean)

    def check_agreement(self, *, label: str = "check_agreement") -> None:
        """Compare the ranks' weights and optimizer state, as `save` does, for code that saves in its own way.

        It waits for the device.

        Args:
            label: As for `barrier`.

        Raises:
            ShardwiseError: They differ. All ranks raise it.
        """
        error = sys.exception()
        if isinstance(error, KeyboardInterrupt):  # which has found each rank at another place
            self._session.world.report_failure(error, "its loop")
        self._session.world.clock.note(PAUSES)
        self.barrier(label=label)
        self._session.agreement.verify()

    def report(self) -> Report:
        """Say where the time and the memory of the last 20 steps went, and which rank the others wait for.

        After the last model's `release`, as when Lightning's `fit` has returned, it gives the report of that moment.

        Returns:
            The report, which prints as a table.
        """
        if self._last_report is not None:
            return self._last_report
        return make_report(self.parallelism, self._session.prepared, self._session.usage, with_plan=True)

    def average_weights(self, model: nn.Module, decay: float | None = 0.999) -> WeightAverage:
        """Start an average of a model's weights, which is sharded as the optimizer state is.

        Args:
            model: A prepared model.
            decay: That of an exponential average. With None, all updates count equally.

        Returns:
            The average, with `update()`, `applied()`, `copy_to_model()` and `full_state_dict()`.

        Raises:
            ShardwiseError: The model is not prepared.
        """
        if not all(parameter in self._session.prepared.parameters for parameter in model.parameters()):
            raise ShardwiseError("The average is sharded as the model is, so prepare the model first.")
        return WeightAverage(model, decay, self.parallelism)

    def full_state_dict(self, model: nn.Module, dtype: torch.dtype | None = None) -> dict[str, Any]:
        """Collect the plain model's `state_dict` on rank 0. All ranks must call.

        The model's ordinary `load_state_dict` takes it back, on every rank.

        Args:
            model: A prepared model.
            dtype: That of all weights. By default, those that have masters come in fp32.

        Returns:
            Copies on the CPU on rank 0, and `{}` on the others.

        Raises:
            ShardwiseError: The ranks have drifted apart.
        """
        self.check_agreement(label="full_state_dict")
        return state.full_state_dict(model, self.parallelism, dtype)

    def full_optimizer_state_dict(self, optimizer: Optimizer) -> dict[str, Any]:
        """Collect the plain optimizer's `state_dict` on rank 0. All ranks must call.

        The optimizer's ordinary `load_state_dict` takes it back, on every rank.

        Args:
            optimizer: A prepared optimizer.

        Returns:
            Copies on the CPU on rank 0, and `{}` on the others.

        Raises:
            ShardwiseError: The ranks have drifted apart.
        """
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
        """Write a checkpoint, which any engine and number of ranks can load. All ranks must call, with the same names.

        The fp16 loss scale and each rank's random state (torch, its device, Python and NumPy) are always saved.
        Gradients are not, so save after a step. An object may be:

        - A module, which may be prepared, contain a prepared one, or neither. It is saved with the plain model's
          keys and shapes, and with the fp32 masters under `master_weights`.
        - An optimizer, with its groups, its state by parameter name, and any parameter that no model holds.
        - A prepared loader, with its position and the epoch's order, or an average from `average_weights`.
        - Anything else with a `state_dict()`, or a random generator of torch, NumPy or Python.
        - A plain value, such as `step=12`.

        Nothing is pickled. State may consist of tensors, NumPy arrays, None, booleans, numbers, strings, bytes,
        paths, dtypes, devices, ranges, lists, tuples, sets, deques and mappings. A mapping other than `OrderedDict`
        or `Counter` comes back as a `dict`. An optimizer's state may also hold plain objects and tensor subclasses
        from the package of its own class. They are saved by their attributes, and loading them imports nothing and
        calls no constructor of a plain object.

        Args:
            path: The checkpoint's folder, or its URL in an object store.
            background: Return once this rank's part is copied to the CPU, and write in a thread. The next `save`,
                `load` or `close` waits for it, and so does the end of the program. A failure warns at once, and is
                raised by whichever waits first. At the end of the program it is printed, and the exit status is
                120, or 1 in a child of `multiprocessing`. `shardwise.launch` raises it.
            keep_last: Once this one is durable, remove all but so many of this run's checkpoints beside `path`
                whose names differ from it only in their numbers.
            **objects: What to save, by name.

        Returns:
            With `background`, an object with `wait()` and `done()`.

        Raises:
            CheckpointError: An object holds a value of another type, whose place the message names, or a rank
                could not write. All ranks raise it.
            ShardwiseError: The ranks have drifted apart.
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
        """Restore any of the saved objects in place, before or after `prepare`. All ranks must call.

        Pass a model together with its optimizer, so that the state is matched by parameter name, and not by position
        and shape. Dicts and lists are replaced in place. `path` may be:

        - A checkpoint of any engine and number of ranks.
        - A folder of checkpoints, of which the one that was saved last is taken.
        - A safetensors file, or a `state_dict` from `torch.save`, for the one model that you pass. A Lightning
          `.ckpt` works if `weights_only=True` can read it.
        - A file from `torch.save` that has a `state_dict` under each name.
        - A folder from Hugging Face's or PEFT's `save_pretrained`.

        Args:
            path: One of those, on a disk or in an object store.
            strict: If False, load the keys that the model and the file both have, as for a pretrained trunk under
                a new head. Their shapes must still agree. A warning lists what was left unfilled and unused.
            missing_ok: Return None if there is no checkpoint. A damaged one, or a store that is down, is still an
                error.
            restore_rng: If False, leave the random generators alone, as for fine-tuning or evaluation.
            **objects: What to restore, by the names under which it was saved.

        Returns:
            The saved plain values by name.

        Raises:
            CheckpointError: A file is missing, truncated, damaged or of a newer format. A tensor's pieces overlap
                or leave a gap. The keys, shapes, ties, groups or classes are not the saved ones. A pickle would
                call a function, which never runs, or the folder is one of `torch.distributed.checkpoint`. All
                ranks raise it, with the culprit's name, before any state changes. If an object raises in its own
                `load_state_dict`, those before it are rolled back.
        """
        self._session.world.clock.note(PAUSES)
        self.parallelism.masters.absorb()
        if pretrained.is_model_folder(path, objects, missing_ok, self.parallelism):
            self._checkpoints.wait()
            pretrained.load(path, objects, self.parallelism, strict=strict)
            return {}
        return self._checkpoints.load(
            path, objects, strict=strict, missing_ok=missing_ok, restore_rng=restore_rng
        )

    def close(self) -> None:
        """Finish any save, and destroy the process groups that this engine made. Its models can no longer train.

        Raises:
            CheckpointError: A save in the background has failed.
        """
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
