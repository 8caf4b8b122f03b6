"""What the strategies of Trainer and Fabric share: settling the engine's options, and joining the ranks."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.engines import Engine, create_engine
from shardwise.engines.errors import ConfigError, PeerError, ShardwiseError
from shardwise.plugins.lightning.failures import await_children_at_exit
from shardwise.plugins.lightning.hosts import Host
from shardwise.plugins.lightning.precision import EnginePrecision, adapted_plugin

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Strategy
else:
    _Strategy = object


class Adapter(_Strategy):
    """Stands between `ShardwiseStrategy` and the host's `DDPStrategy`, whose launchers and collectives it keeps."""

    engine: Engine
    checkpoint_format: str
    keep_sharded: bool
    _given_options: dict[str, Any]
    _host: Host

    def _join(self, host: Host, **launch: Any) -> None:
        self._host = host
        #: The engine's, once this process is a rank. A parent that spawns ranks must not start an engine.
        self._device: torch.device | None = None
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

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return tensor.unsqueeze(0) if self.world_size == 1 else super().all_gather(tensor, group, sync_grads)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        if self._device is None:
            return super().distributed_sampler_kwargs
        return {
            "num_replicas": self.engine.data_world_size,
            "rank": self.engine.data_rank,
            "seed": self._seed,
        }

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
        if offered.type == "cuda":  # with a gloo group the engine stays off the GPU unasked
            self.engine.options.device = str(offered)
        super().setup_environment()
        if dist.get_world_size() != self.world_size:
            raise ShardwiseError(
                f"The process group has {dist.get_world_size()} ranks, but devices times num_nodes is "
                f"{self.world_size}. Make them equal."
            )
        await_children_at_exit(self.launcher, self.engine.options.timeout)
        # Ranks that were seeded apart would each shuffle their own way, and so overlap and miss samples.
        self._seed = self.broadcast(int(os.environ.get("PL_GLOBAL_SEED", 0)))
        self._device = self.engine.device


class TrainerBase(Adapter):
    """What the parts of the Trainer's strategy all read."""

    #: The module that the engine holds.
    _prepared: nn.Module | None = None
    #: An error that every rank raises at one point, after which they can still act together.
    _shared_error: BaseException | None = None

    @contextlib.contextmanager
    def _refusing_together(self) -> Iterator[None]:
        try:
            yield
        except ShardwiseError as error:
            self._shared_error = None if isinstance(error, PeerError) else error
            raise

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer


def exact_in_a_mean(tensor: Any, reduce_op: Any) -> Any:
    """Lightning rounds the mean of integers down, also for the sample count by which it divides a metric."""
    is_mean = isinstance(reduce_op, str) and reduce_op.lower() in ("mean", "avg")
    is_integer = isinstance(tensor, Tensor) and not (tensor.is_floating_point() or tensor.is_complex())
    return tensor.float() if is_mean and is_integer else tensor
