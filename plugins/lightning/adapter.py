"""What the strategies of Trainer and Fabric share: the engine's options, joining the ranks, and every wait."""

import contextlib
import datetime
import inspect
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.engines import Engine, create_engine
from shardwise.engines.errors import ConfigError, PeerError, ShardwiseError
from shardwise.plugins.common.agreement import any_rank
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.lightning.children import await_children_at_exit
from shardwise.plugins.lightning.hosts import Host
from shardwise.plugins.lightning.precision import EnginePrecision, adapted_plugin

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Strategy
else:
    _Strategy = object

T = TypeVar("T")


class Adapter(_Strategy):
    """Stands between `ShardwiseStrategy` and the host's `DDPStrategy`, whose launchers it keeps.

    Each of the host's collectives is, or follows, a labelled message of the engine's. Ranks that part ways
    therefore get an error, where the host's own would hang or mix unrelated values.
    """

    engine: Engine
    checkpoint_format: str
    keep_sharded: bool
    _given_options: dict[str, Any]
    _host: Host
    #: Those of the running batch, where that is known, and 0 between steps.
    _rows: int | None = None

    def _join(self, host: Host, **launch: Any) -> None:
        self._host = host
        #: The engine's, once this process is a rank. A parent that spawns ranks must not start an engine.
        self._device: torch.device | None = None
        #: Whether a run or a model keeps the engine's connections open.
        self._is_open = False
        #: Whether the last run ended in an error that only some ranks had.
        self._is_abandoned = False
        if launch["start_method"] == "auto":
            launch["start_method"] = "fork" if host.is_interactive else "popen"
        kept: dict[str, Any] = {
            name: getattr(self, name, None) for name in ("parallel_devices", "cluster_environment")
        }
        # Connecting waits for the slowest rank's imports, which a short timeout is not meant to bound.
        timeout = datetime.timedelta(seconds=max(self.engine.options.timeout, 300))
        super().__init__(timeout=timeout, **kept, **launch)

    def _choose(self, **options: Any) -> None:
        """Give the engine options that follow from the host's own arguments."""
        values = vars(self.engine.options)
        if any(values[key] != value for key, value in options.items()):
            self.engine = create_engine(self.engine.name, **(values | options))

    def _adapt_precision(self, plugin: Any, mixin: type[EnginePrecision]) -> Any:
        if plugin is None or isinstance(plugin, EnginePrecision):
            return plugin
        adapted, options = adapted_plugin(plugin, mixin, self, self._host, self._given_options)
        self._choose(**options)
        return adapted

    @property
    def root_device(self) -> torch.device:
        return self._device or super().root_device

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return super().distributed_sampler_kwargs if self._device is None else dict(self._sharing)

    def setup_environment(self) -> None:
        self._device = None
        offered, wanted = self.root_device, self._given_options.get("device", "auto")
        if wanted not in ("auto", offered.type, str(offered)):
            raise ConfigError(
                f"The strategy has device='{wanted}', but Lightning gave this rank {offered}. "
                "Remove the option, and choose with accelerator= and devices=."
            )
        if offered.type not in ("cpu", "cuda"):
            raise ConfigError(f"Engines do not run on '{offered.type}'. Pass accelerator='cpu' or 'cuda'.")
        engine = self.engine
        if offered.type == "cuda":  # with a gloo group the engine stays off the GPU unasked
            engine.options.device = str(offered)
        super().setup_environment()
        if dist.get_world_size() != self.world_size:
            raise ShardwiseError(
                f"The process group has {dist.get_world_size()} ranks, but devices times num_nodes is "
                f"{self.world_size}. Make them equal."
            )
        await_children_at_exit(self.launcher, engine.options.timeout)
        self._is_open, self._is_abandoned = True, False
        # Ranks that were seeded apart would each shuffle their own way, and so overlap and miss samples.
        seed = engine.broadcast(int(os.environ.get("PL_GLOBAL_SEED", 0)), label="starting a run")
        self._sharing = {"num_replicas": engine.data_world_size, "rank": engine.data_rank, "seed": seed}
        self._device = engine.device

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Engine]:
        """An engine for all ranks to use together, also between runs. A parent's is a lone one."""
        if self._is_abandoned:
            raise PeerError("The last run failed on some ranks only, so the others can no longer be reached.")
        if self._device is None or not dist.is_initialized():
            with create_engine("single", device="cpu") as lone:
                yield lone
        elif self._is_open:
            yield self.engine
        else:
            with self.engine, Overrides() as overrides:
                overrides.set(self, "_is_open", True)
                yield self.engine

    @property
    def _is_alone(self) -> bool:
        return self._device is None or self.world_size == 1

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        """Releases before 2.6 lack the last argument, `weights_only`."""
        load = super().load_checkpoint
        return load(*args[: len(inspect.signature(load).parameters)], **kwargs)

    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        self._meet(f"strategy.barrier({name or ''})" if name in _OWN_BARRIERS else "strategy.barrier")

    def broadcast(self, obj: T, src: int = 0) -> T:
        if self._is_alone:
            return obj
        with self._connected() as engine:
            return engine.broadcast(obj, src, label="strategy.broadcast (also called by trainer.log_dir)")

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._is_alone:
            return bool(decision)
        with self._connected() as engine:
            some_do, some_do_not = any_rank(
                engine, decision, not decision, label="taking a decision together"
            )
        return not some_do_not if all else some_do

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self.world_size == 1:
            return tensor.unsqueeze(0)
        label = f"strategy.all_gather of {tensor.dtype} rows of shape {tuple(tensor.shape[1:])}"
        if self._is_alone or group not in (None, dist.group.WORLD) or not tensor.ndim:
            self._meet(label, group)
            return super().all_gather(tensor, group, sync_grads)
        with self._connected() as engine:
            rows = 0 if not engine.batch_weight and self._rows in (None, len(tensor)) else len(tensor)
            if len(set(engine.all_gather_object(rows, label=label))) == 1:
                return super().all_gather(tensor, group, sync_grads)
            # Unequal parts cannot be stacked, so they come as the one part that one device would have.
            with contextlib.nullcontext() if engine.batch_weight or not rows else engine.use_batch(None):
                return engine.all_gather(tensor if sync_grads else tensor.detach()).unsqueeze(0)

    def _ready_to_reduce(self, tensor: Tensor, group: Any, reduce_op: Any) -> Tensor:
        """Lightning rounds the mean of integers down, so those become floats."""
        is_mean = isinstance(reduce_op, str) and reduce_op.lower() in ("mean", "avg")
        if is_mean and not (tensor.is_floating_point() or tensor.is_complex()):
            tensor = tensor.float()
        self._meet(f"strategy.reduce of {tensor.numel()} {tensor.dtype}", group)
        return tensor

    def _meet(self, label: str, group: Any = None) -> None:
        """Not for a group of the user's, which need not have all ranks."""
        if not self._is_alone and group in (None, dist.group.WORLD):
            with self._connected() as engine:
                engine.barrier(label=label)


#: Only Lightning's own names tell barriers apart. A user's ranks may meet under different ones.
_OWN_BARRIERS = frozenset(["pre_setup", "post_setup", "run-stage", "Trainer.save_checkpoint"])


class TrainerBase(Adapter):
    """What the parts of the Trainer's strategy all read."""

    #: The module that the engine holds.
    _prepared: nn.Module | None = None
    #: Whether this rank lacks weights, so that its forward needs the other ranks to run theirs.
    _shards_weights = False
    #: What this run has changed on Lightning's objects. None between runs.
    _overrides: Overrides | None = None

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    def _start_run(self, overrides: Overrides) -> None:
        """All ranks call it, once they have connected. `overrides` is closed when the run ends."""
