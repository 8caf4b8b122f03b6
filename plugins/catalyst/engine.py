"""`ShardwiseEngine`: the calls that Catalyst's runners and callbacks make, answered by a shardwise engine."""

import contextlib
import dataclasses
import datetime
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from accelerate.state import DistributedType  # type: ignore[import-untyped, unused-ignore]
from catalyst.core.misc import get_original_callback
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.configs import engine_block
from shardwise.configs.sources import Overrides as ConfigOverrides
from shardwise.configs.sources import Source
from shardwise.configs.spelling import canonical_options
from shardwise.engines import Engine, compat, create_engine
from shardwise.engines.errors import ConfigError, ShardwiseError
from shardwise.engines.hosting import LossFunction, local_rank, options_class, scheduled_task
from shardwise.engines.launch import launch, running_as_rank
from shardwise.plugins.catalyst import stock
from shardwise.plugins.catalyst.components import members
from shardwise.plugins.catalyst.experiment import Experiment
from shardwise.plugins.catalyst.handback import Handback, callers_objects, outline, reachable_from
from shardwise.plugins.catalyst.pipeline import refusal
from shardwise.plugins.catalyst.prediction import predicted_batches
from shardwise.plugins.catalyst.trials import is_pruning, serving_trials
from shardwise.plugins.common.files import write_whole
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.common.state import made_whole


class ShardwiseEngine:
    """Runs a Catalyst runner under a shardwise engine, which is `self.core`.

    Under torchrun, srun or mpirun it joins the ranks that exist, unless a task gives `num_node_workers`. After `train`,
    every rank then has whole weights on its CPU, also if all have raised. Ranks that it started hand back the model,
    criterion, optimizer, scheduler, metrics and counters, and one that `get_model` built arrives as `runner.model`.

    Numbers in `loader_metrics` are averaged over the ranks that have that name, weighted by samples, before they are
    logged. Those in `epoch_metrics` are averaged before a checkpoint, scheduler or early stop reads them.
    `need_early_stop` on one rank stops all. `batch_step` and `sample_step` are those of one process. In fp32 and bf16
    this adds no read from the device. Under `pipeline`, outputs that a callback reads go through the CPU.

    Some faults of Catalyst 22.4 are repaired for the one run, without patching its classes. `SupervisedRunner` gets a
    `SchedulerCallback` for its `scheduler=`, `model.best.pth` holds the best epoch and not the last, AUC takes fp16,
    and CMC takes several ranks. The trial of an `OptunaPruningCallback` stays in the calling process, and a pruned one
    ends all ranks and raises `TrialPruned`.

    Args:
        name: The engine.
        world_size: The ranks of all nodes, by default one for each GPU, or 1. One rank runs in the calling process.
        address: Where nodes meet, by default `MASTER_ADDR`.
        port: By default `MASTER_PORT`. One node takes a free one.
        workers_dist_rank: The rank of this node's first process.
        num_node_workers: The ranks on this node.
        process_group_kwargs: For `torch.distributed.init_process_group`. `timeout` may be in seconds.
        **options: The engine's options.

    Raises:
        ConfigError: A name, an option or a value is unknown.
    """

    def __init__(
        self,
        name: str = "sharded_ddp",
        *,
        world_size: int | None = None,
        address: str | None = None,
        port: int | str | None = None,
        workers_dist_rank: int = 0,
        num_node_workers: int | None = None,
        process_group_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        #: The shardwise engine, for all that Catalyst has no call for.
        self.core = create_engine(name, **canonical_options(options, options_class(name)))
        if port is not None and not str(port).isdigit():
            raise ConfigError(f"'port' takes a number from 0 to 65535, not {port!r}.")
        self._world_size, self._num_node_workers = world_size, num_node_workers
        self._address, self._port, self._first_rank = address, port, workers_dist_rank
        self._process_group_kwargs = dict(process_group_kwargs or {})
        self._experiment: Experiment | None = None
        self._predicting: list[nn.Module] = []

    @staticmethod
    def from_config(source: Source, overrides: ConfigOverrides = None, **ranks: Any) -> "ShardwiseEngine":
        """Read the name and the options from a config's `engine` block.

        Args:
            source: As for `shardwise.from_config`.
            overrides: Likewise.
            **ranks: `world_size`, and the other arguments that say where ranks run.

        Returns:
            The engine for a runner.

        Raises:
            ConfigError: The config is not valid.
        """
        return ShardwiseEngine(**engine_block(source, overrides), **ranks)

    @property
    def device(self) -> torch.device:
        return self._here.device

    @property
    def process_index(self) -> int:
        return self._here.rank

    @property
    def local_process_index(self) -> int:
        return local_rank() if self.is_ddp else 0

    @property
    def num_processes(self) -> int:
        return self._here.world_size

    @property
    def is_main_process(self) -> bool:
        return self.process_index == 0

    @property
    def is_local_main_process(self) -> bool:
        return self.local_process_index == 0

    @property
    def is_ddp(self) -> bool:
        return self.num_processes > 1

    @property
    def distributed_type(self) -> DistributedType:
        if not self.is_ddp:
            return DistributedType.NO
        return DistributedType.MULTI_GPU if self.device.type == "cuda" else DistributedType.MULTI_CPU

    @property
    def use_fp16(self) -> bool:
        return self.core.scaler is not None

    def spawn(self, fn: Callable[..., None]) -> None:
        """Run the experiment on every rank. `fn` is a method of the runner."""
        runner = fn.__self__  # type: ignore[attr-defined]
        stock.check(stock.given_callbacks(runner))
        gpus = (
            0
            if self.core.name == "single" or self.core.options.device == "cpu"
            else torch.cuda.device_count()
        )
        size = self._world_size if self._world_size is not None else self._num_node_workers
        # A task of srun that names its workers starts them, as one for each node does in Catalyst.
        starts_workers = self._num_node_workers is not None and scheduled_task() is not None
        if running_as_rank() and (dist.is_initialized() or not starts_workers):
            launch(self._run_here, size, fn)
            return
        size = max(gpus, 1) if size is None else size
        if size == 1 and not starts_workers:
            with self.core:  # it may have made a group of one, which would pass for torchrun's later
                self._run_here(fn)
            return
        # What an earlier run left behind may hold open files and graphs, which cannot be sent.
        vars(runner).update(loggers={}, callbacks={}, loaders=None, loader=None, batch=None, batch_metrics={})
        known = callers_objects(runner)
        with serving_trials(
            [*reachable_from(runner), *map(get_original_callback, stock.given_callbacks(runner))]
        ):
            handback = launch(self._run_spawned, size, fn, known, **self._meeting_point(size, gpus))
        if handback is not None:  # the node of rank 0
            handback.apply(runner, known)
            if handback.pruned is not None:
                raise handback.pruned

    def setup(self, local_rank: int = -1, world_size: int = 1) -> None:
        """`spawn` has set the ranks up already."""

    def cleanup(self) -> None:
        """`spawn` cleans up, after the last event."""

    def prepare(self, *objects: Any) -> Any:
        """Return each model, optimizer or loader ready for use. All ranks must call."""
        prepared = tuple(map(self._prepare, objects))
        return prepared[0] if len(prepared) == 1 else prepared

    def unwrap_model(self, model: nn.Module) -> nn.Module:
        """Engines wrap nothing, so this only takes off `torch.compile`."""
        return compat.uncompiled(model)

    def autocast(self) -> AbstractContextManager[Any]:
        """`handle_batch` runs inside this already."""
        return self.core.autocast()

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """As `loss.backward(**kwargs)`. It does nothing for the loss that `forward_backward` returned."""
        if self._running().forward_backward.has_backpropagated(loss):
            return
        if self.core.parallelism.splits_forward:
            raise refusal(self.core, "backward was called on a loss computed apart from it")
        self.core.backward(loss, **kwargs)

    def forward_backward(self, model: nn.Module, inputs: Any, targets: Any, loss_fn: LossFunction) -> Tensor:
        """Add the gradients of `loss_fn(model(inputs), targets)`, under any engine. All ranks must call.

        Args:
            model: The runner's.
            inputs: As for `Engine.forward_backward`.
            targets: The second argument of `loss_fn`.
            loss_fn: Such as the runner's criterion.

        Returns:
            The loss, which a callback does not backpropagate again.
        """
        return self._running().forward_backward(model, inputs, targets, loss_fn)

    def unscale_gradients(self, optimizer: Optimizer | None = None) -> None:
        """Of one optimizer, or of all the runner's. All ranks must call."""
        for one in members(optimizer or self._running().runner.optimizer):
            self.core.unscale(one)

    def mean_reduce_ddp_metrics(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Each number's mean over the ranks, weighted by their samples of this loader. All must call."""
        combined = self._running().metrics
        return combined.mean(metrics, combined.own_loader_size)

    def wait_for_everyone(self) -> None:
        self.core.barrier(label="wait_for_everyone")

    @contextlib.contextmanager
    def local_main_process_first(self) -> Iterator[None]:
        """Each node's first rank runs the block, for example to download data, and then the others do."""
        if not self.is_local_main_process:
            self.wait_for_everyone()
        yield
        if self.is_local_main_process:
            self.wait_for_everyone()

    def save(self, content: Any, path: str | os.PathLike[str]) -> None:
        """All ranks must call. Rank 0 writes `content` with `torch.save`, with sharded tensors made whole."""
        models = self._experiment.models if self._experiment is not None else []
        write_whole(self.core, made_whole(self.core, nn.ModuleList(models), content), path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.core.name!r}, precision={self.core.options.precision!r})"

    @property
    def _here(self) -> Engine:
        return self.core if self._experiment is not None or running_as_rank() else self._callers_engine

    @functools.cached_property
    def _callers_engine(self) -> Engine:
        """For the process that spawns the ranks and predicts.

        The real one may need several ranks to set up, or make a group of one that would pass for torchrun's.
        """
        with contextlib.suppress(ConfigError), self.core:
            if self.core.device.type not in ("cpu", "cuda"):
                return self.core
        return create_engine("single", precision=self.core.options.precision, device=self.core.options.device)

    def _prepare(self, value: Any) -> Any:
        experiment = self._experiment
        is_model = isinstance(value, nn.Module | Mapping)
        if experiment is None:
            if is_model:
                self._predicting = [model.to(self.device) for model in members(value)]
                return value
            if isinstance(value, Optimizer):
                self._running()
            models, self._predicting = self._predicting, []
            return predicted_batches(self._here, value, models)
        if not experiment.is_prepared:
            return value
        if is_model:
            experiment.models += map(self.core.prepare, members(value))
        elif isinstance(value, Optimizer):
            self.core.prepare(experiment.models[0], value)
        else:
            return self.core.prepare_loader(value)
        return value

    def _running(self) -> Experiment:
        if self._experiment is None:
            raise ShardwiseError(
                "ShardwiseEngine trains only while a runner runs it. "
                "For a loop of your own, use shardwise.create_engine."
            )
        return self._experiment

    @contextlib.contextmanager
    def _attached(self, runner: Any) -> Iterator[Experiment]:
        with Overrides() as overrides:
            if self._process_group_kwargs and "RANK" in os.environ and not dist.is_initialized():
                self._make_process_group()
            experiment = Experiment(runner, self.core, overrides)
            overrides.set(self, "_experiment", experiment)
            yield experiment

    def _run_here(self, fn: Any) -> None:
        with self._attached(fn.__self__) as experiment:
            try:
                fn(self.local_process_index, self.num_processes)
            except BaseException as error:
                experiment.fail(error)
                raise
        experiment.finish()

    def _run_spawned(self, fn: Any, known: list[Any]) -> Handback:
        outlines, pruned = list(map(outline, known)), None
        with self._attached(fn.__self__) as experiment:
            try:
                fn(self.local_process_index, self.num_processes)
            except Exception as error:
                if not is_pruning(error):
                    raise
                pruned = error
                fn.__self__.close_log()
        handback = Handback.collect(fn.__self__, self.core, experiment, known, outlines)
        return dataclasses.replace(handback, pruned=pruned)

    def _meeting_point(self, size: int, gpus: int) -> dict[str, Any]:
        here = self._num_node_workers
        if here is None and isinstance(size, int) and 0 < gpus < size:
            here = gpus
        # As in Catalyst, nodes may be told where to meet through torch's variables.
        variables = os.environ if here not in (None, size) else {}
        return {
            "address": self._address or variables.get("MASTER_ADDR", "127.0.0.1"),
            "port": int(self._port or variables.get("MASTER_PORT", 0)),
            "first_rank": self._first_rank,
            "local_world_size": here,
        }

    def _make_process_group(self) -> None:
        on_gpus = torch.cuda.is_available() and self.core.options.device != "cpu"
        arguments = {"backend": "nccl" if on_gpus else "gloo", **self._process_group_kwargs}
        if "nccl" in arguments["backend"] and not on_gpus:
            raise ConfigError("process_group_kwargs asks for NCCL, which needs GPUs. Leave the backend out.")
        if isinstance(arguments.get("timeout"), int | float):  # YAML has no timedelta
            arguments["timeout"] = datetime.timedelta(seconds=arguments["timeout"])
        place: dict[str, Any] = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        dist.init_process_group(**(place | arguments))
