"""Trains a task under each engine on CPU ranks, beside one plain process."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import Engine, create_engine, registry
from shardwise.engines.errors import ConfigError, PeerError, ShardwiseError
from shardwise.engines.launch import launch
from shardwise.engines.modules.batches import count_samples
from shardwise.engines.options import option_types
from shardwise.engines.parallelism import LossFunction, assemble, stored_gradient
from shardwise.engines.ranks import randomness
from shardwise.testing.causes import Split, likely_causes
from shardwise.testing.outcome import Outcome, describe
from shardwise.testing.reference import Reference
from shardwise.testing.task import TOLERANCES, Batch, Task, default_optimizer, share

DATA_PARALLEL = ("ddp", "oss", "sharded_ddp", "fsdp")


def assert_parity(
    model: nn.Module | Callable[[], nn.Module],
    batches: Iterable[Any],
    loss_fn: LossFunction,
    optimizer: Callable[[nn.Module], Optimizer] = default_optimizer,
    *,
    engines: str | Sequence[str] = DATA_PARALLEL,
    world_size: int = 2,
    clip_norm: float | None = None,
    training: bool = True,
    tolerance: float | None = None,
    weight: Callable[[Batch], float | Tensor] | None = None,
    **options: Any,
) -> None:
    """Train a model under each engine on CPU ranks, and compare every step with one plain process.

    Every rank builds the whole model, and rank 0 a second one, so check a large model with fewer layers. LBFGS cannot
    be checked.

    Args:
        model: It is copied, or called if it is a function.
        batches: For each step, the `(inputs, targets)` of all ranks together.
        loss_fn: Takes the model's output and the targets.
        optimizer: Makes the optimizer from the model.
        engines: The names of those to check.
        world_size: The number of ranks.
        clip_norm: The norm to which each step clips.
        training: False runs the model in `eval()` mode, without dropout.
        tolerance: Bounds the relative error of each gradient and update. By default it follows the precision.
        weight: Counts what a batch's loss is a mean over, if not samples, as in `Engine.accumulate`.
        **options: Each goes to the engines that take it.

    Raises:
        AssertionError: An engine differs or refuses. The message is the report of `shardwise check`.
    """
    __tracebackhide__ = True
    task = Task(model, list(batches), loss_fn, optimizer, clip_norm, training, weight=weight)
    outcomes = compare(task, engines, world_size, options, tolerance)
    if any(outcome.mismatch or outcome.refusal for outcome in outcomes):
        raise AssertionError(f"Not the result of one plain process.\n\n{describe(outcomes)}")


def compare(
    task: Task,
    engines: str | Sequence[str],
    world_size: int,
    options: Mapping[str, Any],
    tolerance: float | None,
) -> list[Outcome]:
    """Starts the ranks, unless this process is one."""
    made = _engines([engines] if isinstance(engines, str) else engines, options)
    if tolerance is not None and not 0 < tolerance < 1:
        raise ConfigError(f"'tolerance' is a relative error between 0 and 1, not {tolerance!r}.")
    if not callable(task.model) or not callable(task.loss_fn) or not callable(task.optimizer):
        raise ConfigError(
            "A check takes a model or a function that makes one, loss_fn(output, targets), and a function that "
            "makes the optimizer, such as `lambda model: torch.optim.AdamW(model.parameters())`."
        )
    precision = made[0].options.precision
    task = dataclasses.replace(
        task,
        batches=_checked(task.batches, world_size),
        precision=precision,
        master_weights=made[0].options.master_weights,
        tolerance=tolerance or TOLERANCES[precision],
    )
    return launch(_on_rank, world_size, task, made)


def _engines(names: Sequence[str], options: Mapping[str, Any]) -> list[Engine]:
    known = {name: option_types(registry.options_class(name)) for name in map(registry.canonical_name, names)}
    if not known:
        raise ConfigError("There is no engine to check. Name at least one.")
    for key in options:
        if not any(key in keys for keys in known.values()):
            registry.check_option_name(next(iter(known)), key)
    fixed = {"device": "cpu", "on_drift": "warn"}  # a check goes on, to say where the ranks first parted
    return [
        create_engine(name, **({key: options[key] for key in options if key in keys} | fixed))
        for name, keys in known.items()
    ]


def _checked(batches: Sequence[Any], ranks: int) -> list[Batch]:
    if not batches:
        raise ConfigError("There is no batch, so a check would prove nothing. Give at least one.")
    checked = []
    for batch in batches:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise ConfigError(
                f"Each batch must be a pair (inputs, targets), not a {type(batch).__name__}. "
                "A single batch goes in a list too: [(x, y)]."
            )
        if isinstance(ranks, int) and (rows := count_samples(batch[0])) < ranks:
            raise ConfigError(
                f"A batch of {rows} leaves some of the {ranks} ranks without a sample. Enlarge it."
            )
        inputs, targets = (dict(part) if isinstance(part, Mapping) else part for part in batch)
        checked.append(share((inputs, targets), 0, 1))
    return checked


def _on_rank(task: Task, engines: list[Engine]) -> list[Outcome]:
    # This engine only holds the process group, which each of the others would destroy on closing.
    with (
        create_engine("ddp", device="cpu") as holder,
        randomness.replaying(randomness.capture()),
        torch.enable_grad(),
    ):
        diagnoses: dict[object, list[str]] = {}
        outcomes = []
        for engine in engines:
            with engine:
                outcomes.append(outcome := _train(task, engine))
                if (mismatch := outcome.mismatch) is not None:
                    key = mismatch.step, mismatch.kind, mismatch.name, bool(mismatch.factor), _split(engine)
                    mismatch.causes = diagnoses[key] = diagnoses.get(key) or likely_causes(
                        task, mismatch, key[-1]
                    )
                holder.barrier(label="checking the next engine")
        return holder.broadcast(outcomes, label="ending the check")


def _split(engine: Engine) -> Split:
    parallelism = engine.parallelism
    stages = engine.world_size // engine.data_world_size
    chunks = (getattr(engine.options, "chunks", None) or 2 * stages) if parallelism.splits_forward else 1
    options = engine.options
    sync_bn = options.batch_statistics == "whole" if options.sync_bn is None else options.sync_bn
    return Split(engine.data_world_size * chunks, sync_bn and chunks == 1, parallelism.whole_gradients)


def _train(task: Task, engine: Engine) -> Outcome:
    """Only rank 0's outcome has figures."""
    model, optimizer = task.build()
    try:
        engine.prepare(model, optimizer)
        return _compare(task, engine, model, optimizer)
    except ShardwiseError as error:
        if isinstance(error, PeerError) and "ShardwiseError" not in str(error):
            raise
        return Outcome(engine.name, refusal=str(error))


def _compare(task: Task, engine: Engine, model: nn.Module, optimizer: Optimizer) -> Outcome:
    outcome = Outcome(engine.name)
    plain = Reference(task, outcome) if engine.rank == 0 else None
    for step, batch in enumerate([None, *task.batches]):
        # Apart, as in training. On rank 0 the reference draws after the engine, and so draws other numbers.
        torch.manual_seed(step * engine.world_size + engine.data_rank)
        while batch is not None and not _step(task, engine, model, optimizer, batch, plain):
            pass
        weights = engine.full_state_dict(model)
        if plain is not None:
            plain.compare_weights(weights)
    return outcome


def _step(
    task: Task, engine: Engine, model: nn.Module, optimizer: Optimizer, batch: Batch, plain: Reference | None
) -> bool:
    """False if fp16 overflowed, and the batch must be taken again at the lower scale."""
    engine.zero_grad(optimizer)
    model.zero_grad()
    for inputs, targets in engine.accumulate(
        [share(batch, engine.data_rank, engine.data_world_size)], task.weight
    ):
        engine.forward_backward(model, inputs, targets, task.loss_fn)
    gradients = _whole_gradients(engine, model, optimizer)
    overflowed = engine.scaler is not None and not all(one.isfinite().all() for one in gradients.values())
    if plain is not None:
        plain.backward(batch, engine.loss_scale)
        plain.skip() if overflowed else plain.compare_gradients(gradients, "gradient")
    if task.clip_norm is not None and not overflowed:
        engine.clip_grad_norm(optimizer, task.clip_norm)
        gradients = _whole_gradients(engine, model, optimizer)
        if plain is not None:
            plain.clip(task.clip_norm)
            plain.compare_gradients(gradients, "clipped gradient")
    stepped = engine.step(optimizer)
    if plain is not None and not overflowed:
        plain.step()
    return stepped or not overflowed


def _whole_gradients(engine: Engine, model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    engine.unscale(optimizer)
    parallelism = engine.parallelism
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            own = stored_gradient(parallelism, parameter)
            gradients[name] = assemble(
                parallelism,
                parameter,
                own if own is None else own.to_dense(),
                "checking a gradient",
                parallelism.masters.dtype(parameter),
            )
    return gradients
