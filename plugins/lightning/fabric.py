"""The engine behind `Fabric.setup`, `backward`, `clip_gradients`, `save` and `load`."""

import contextlib
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines.errors import CheckpointError, ConfigError, ShardwiseError
from shardwise.plugins.common.state import live_states, made_whole, whole_state_dict
from shardwise.plugins.lightning import internals
from shardwise.plugins.lightning.adapter import Adapter
from shardwise.plugins.lightning.folders import is_folder, save_file
from shardwise.plugins.lightning.hosts import Host
from shardwise.plugins.lightning.loaders import prepared_loader, sampler_of
from shardwise.plugins.lightning.precision import FabricPrecision

if TYPE_CHECKING:
    _Adapter = Any  # Adapter is checked against the Trainer's strategy, whose methods differ
else:
    _Adapter = Adapter


class FabricAdapter(_Adapter):
    def _join(self, host: Host, **launch: Any) -> None:
        super()._join(host, **launch)
        self._backward_sync_control = self
        self._modules: list[nn.Module] = []

    @property
    def precision(self) -> Any:
        return super().precision

    @precision.setter
    def precision(self, plugin: Any) -> None:
        self._precision = self._adapt_precision(plugin, FabricPrecision)

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        """Never empty: all ranks start from rank 0's weights, and nothing later would initialise those."""
        return super().module_init_context(empty_init=False)

    def module_to_device(self, module: nn.Module) -> None:
        if not any(parameter.is_meta for parameter in module.parameters()):  # the engine creates those
            module.to(self.parallel_devices[self.local_rank])

    def process_dataloader(self, dataloader: Any) -> Any:
        """Fabric has given it a sampler that pads. The engine takes the order of that, or of the one inside."""
        if self._is_alone or not internals.fabric_deals_out():
            return dataloader
        if type(sampler := sampler_of(dataloader)).__name__ == "DistributedSamplerWrapper":
            with_sampler = self._host.private(internals.FABRIC_WITH_SAMPLER)
            dataloader = with_sampler(dataloader, internals.WRAPPED_SAMPLER.of(sampler))
        prepared = prepared_loader(self.engine, dataloader)
        # Fabric's own wrapper looks only there.
        vars(prepared).update({name: value for name, value in vars(dataloader).items() if name[0] != "_"})
        return prepared

    def setup_module(self, module: nn.Module) -> nn.Module:
        return self.setup_module_and_optimizers(module, [])[0]

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if not self._modules:
            raise ShardwiseError(
                "An optimizer follows its model's shards. Call fabric.setup_module(model) first."
            )
        self.engine.prepare(self._modules[-1], optimizer)
        return optimizer

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], *schedulers: Any
    ) -> Any:
        """Older releases pass no scheduler, and take none back."""
        self.engine.prepare(module, *optimizers)
        self._modules.append(module)
        for scheduler in filter(None, schedulers) if self.engine.scaler is not None else ():
            self.engine.prepare_scheduler(scheduler)
        return module, optimizers, *schedulers

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return self.engine.no_sync() if enabled else contextlib.nullcontext()

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        norm = self.engine.clip_grad_norm(optimizer, max_norm, norm_type)
        # Under fp16 an overflow is routine, and the step is skipped.
        if error_if_nonfinite and self.engine.scaler is None and not norm.isfinite():
            raise ShardwiseError(
                f"The gradients' norm is {norm.item()}, so they cannot be clipped. "
                "Pass error_if_nonfinite=False to step anyway."
            )
        return norm

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        self.engine.clip_grad_value(optimizer, clip_val)

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        # A lone rank's device may be one that gloo cannot read.
        if self._is_alone or not isinstance(tensor, Tensor):
            return tensor
        return super().all_reduce(self._ready_to_reduce(tensor, group, reduce_op), group, reduce_op)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        if self.checkpoint_format == "full":
            whole = self._convert_stateful_objects_in_state(state, filter=filter or {})
            for module in self._modules:  # such as a state_dict that the loop has taken itself
                whole = made_whole(self.engine, module, whole)
            save_file(self.engine, self._host, self.checkpoint_io, whole, path, storage_options)
        elif filter:
            raise ConfigError(
                "A sharded checkpoint holds whole objects. Remove filter, or use checkpoint_format='full'."
            )
        else:
            with live_states(self._modules):
                self.engine.save(path, **state)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: Any = None
    ) -> dict[str, Any]:
        if not is_folder(path):
            return super().load_checkpoint(path, state, strict, weights_only)
        if isinstance(state, nn.Module | Optimizer):
            state = {"model" if isinstance(state, nn.Module) else "optimizer": state}
        objects = {name: value for name, value in (state or {}).items() if hasattr(value, "load_state_dict")}
        with live_states(self._modules):
            values = self.engine.load(path, strict=strict, restore_rng=False, **objects) or {}
        for name in (state or {}).keys() - objects.keys():
            if name in values:
                state[name] = values.pop(name)
            elif strict:
                raise CheckpointError(
                    f"{path} holds no plain value named '{name}'. Remove it, or pass strict=False."
                )
        return values

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return whole_state_dict(self.engine, module)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self.engine.full_optimizer_state_dict(optimizer)
