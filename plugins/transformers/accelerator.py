"""accelerate's `Accelerator`, with the engine doing the distributed part."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import convert_to_fp32, recursively_apply
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from shardwise.engines import Engine
from shardwise.engines.checkpoint import locate
from shardwise.engines.errors import ConfigError
from shardwise.engines.hosting import ForwardOverride
from shardwise.plugins.transformers.loader import AcceleratedLoader, Share
from shardwise.plugins.transformers.saving import save_pretrained
from shardwise.plugins.transformers.settings import EngineSource, announce_ranks, engine_for_accelerator


class ShardwiseAccelerator(Accelerator):
    """accelerate's `Accelerator` on an engine. All ranks must make it, and call its methods together.

    - A prepared loader repeats no sample at an epoch's end.
    - `gather` and `gather_for_metrics` take tensors of any length, and leave out a rank whose data has run out.
    - `no_sync` does nothing where it would cost whole gradients.
    - `save_state` and `load_state` use the engine's checkpoints, under any engine and number of ranks, and take a URL.
    - Under `fsdp` or with master weights, all ranks call `get_state_dict`, and only rank 0 gets the weights.

    Args:
        engine: A name, a dict, a config file's path or an `Engine`, which is then `self.engine`.
        **kwargs: accelerate's own.

    Raises:
        ConfigError: An argument contradicts the engine.
    """

    def __init__(self, engine: EngineSource = "sharded_ddp", **kwargs: Any) -> None:
        self.engine = engine_for_accelerator(engine, kwargs)
        announce_ranks(self.engine)
        # Its state is one for the whole process, and would refuse another precision than the first.
        super().__init__(**kwargs | {"mixed_precision": None, "dynamo_backend": None, "dynamo_plugin": None})
        self.native_amp, self.scaler = self.mixed_precision != "no", self.engine.scaler
        #: In place of the share of the last batch drawn.
        self._held: Share | None = None
        self._last_loss: Tensor | None = None

    @property
    def mixed_precision(self) -> str:
        return self.engine.options.precision.replace("fp32", "no")

    def prepare(self, *objects: Any, device_placement: Any = None) -> Any:
        """Models first, each with its optimizers, so that `auto` knows them when it chooses."""
        optimizers = [_plain(one) for one in (*self._optimizers, *objects) if isinstance(one, Optimizer)]
        for model in (one for one in objects if isinstance(one, nn.Module)):
            own = set(model.parameters())
            self.engine.prepare(model, *(one for one in optimizers if not own.isdisjoint(_parameters(one))))
        prepared = list(objects)
        preparers: dict[type, Callable[[Any], Any]] = {
            nn.Module: self.prepare_model,
            Optimizer: self.prepare_optimizer,
            DataLoader: self.prepare_data_loader,
            LRScheduler: self.prepare_scheduler,
        }
        for kind, prepare in preparers.items():
            prepared = [prepare(one) if isinstance(one, kind) else one for one in prepared]
        return tuple(prepared) if len(prepared) > 1 else prepared[0]

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if self.verify_device_map(model):
            raise ConfigError(
                "The model is spread by a device_map, and the engine places its tensors itself. Load it without."
            )
        if (
            getattr(model, "is_quantized", False)
            and getattr(model, "quantization_method", None) != "bitsandbytes"
        ):
            raise ConfigError(
                "The model is quantized, and not by bitsandbytes, whose layers alone the engine can place. Load "
                "the original, with a BitsAndBytesConfig or with no quantization_config."
            )
        self.engine.prepare(model)
        if self.native_amp and not isinstance(vars(model).get("forward"), _Autocast):
            _Autocast(model, lambda: self.engine.autocast())
        if model not in self._models:
            self._models.append(model)
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Optimizer:
        plain = _plain(optimizer)
        if self._models:
            self.engine.prepare(self._models[0], plain)
        for known in self._optimizers:
            if known.optimizer is plain:
                return known
        is_ours = isinstance(optimizer, _EngineOptimizer) and optimizer.engine is self.engine
        self._optimizers.append(optimizer if is_ours else _EngineOptimizer(plain, self.engine))
        return self._optimizers[-1]

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> AcceleratedLoader:
        if not isinstance(data_loader, AcceleratedLoader):
            data_loader = AcceleratedLoader(data_loader, self.engine, self.dataloader_config)
            if self.dataloader_config.use_stateful_dataloader:
                self._dataloaders.append(data_loader)
        return data_loader

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if isinstance(dataloader, AcceleratedLoader):
            return dataloader.without_first(num_batches)
        return super().skip_first_batches(dataloader, num_batches)

    def autocast(self, autocast_handler: Any = None) -> AbstractContextManager[Any]:
        handler = autocast_handler or self.autocast_handler
        if handler is not None and not handler.enabled:
            return torch.autocast(self.device.type, enabled=False)
        return self.engine.autocast()

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        """Only where it costs no memory. The gradients are the same either way."""
        return self.engine.no_sync() if self.engine.parallelism.no_sync_is_free else contextlib.nullcontext()

    def join_uneven_inputs(self, joinables: Any, even_batches: Any = None) -> AbstractContextManager[None]:
        """A prepared loader gives all ranks equally many batches."""
        return contextlib.nullcontext()

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self.engine.backward(loss / self.gradient_accumulation_steps, **kwargs)
        self._last_loss = loss.detach()

    def combined(self, loss: Tensor) -> Tensor | None:
        """The combined batch's value of `loss`, if it is the one that was last backpropagated, and that is known."""
        whole, last = self.engine.combined_loss, self._last_loss
        is_known = whole is not None and last is not None and last.data_ptr() == loss.data_ptr()
        return (whole * self.gradient_accumulation_steps).to(loss) if whole is not None and is_known else None

    def unscale_gradients(self, optimizer: Any = None) -> None:
        chosen = self._optimizers if optimizer is None else optimizer
        for one in chosen if isinstance(chosen, list | tuple) else [chosen]:
            self.engine.unscale(_plain(one))

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if optimizers := self._optimizers_of(parameters):
            return self.engine.clip_grad_norm(optimizers, max_norm, norm_type)
        self.unscale_gradients()
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        for optimizer in (optimizers := self._optimizers_of(parameters)):
            self.engine.clip_grad_value(optimizer, clip_value)
        if not optimizers:
            self.unscale_gradients()
            nn.utils.clip_grad_value_(parameters, clip_value)

    def gather(self, tensor: Any) -> Any:
        """The ranks' tensors, of any lengths, joined. A rank whose batch is a filler adds nothing."""
        stop = None if self.share.weight else 0
        return recursively_apply(lambda one: self._join(one, stop), tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        share = self.share

        def join(tensor: Tensor) -> Tensor:
            is_repeated = tensor.shape == (share.full,)  # as in loss.repeat(batch_size)
            return self._join(tensor, (share.samples if is_repeated else None) if share.weight else 0)

        if _only_tensors(input_data) and not use_gather_object:
            return recursively_apply(join, input_data)
        if isinstance(input_data, Tensor) and input_data.shape == (share.full,):
            input_data = input_data[: share.samples]
        own = (self.engine.data_rank, input_data if share.weight else [])
        by_rank = dict(self.engine.all_gather_object(own, label="gather_for_metrics"))
        if len(by_rank) == 1:
            return input_data
        return [item for rank in sorted(by_rank) for item in by_rank[rank]]

    def wait_for_everyone(self) -> None:
        self.engine.barrier(label="wait_for_everyone")

    def unwrap_model(
        self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
    ) -> nn.Module:
        if not keep_fp32_wrapper and isinstance(override := vars(model).get("forward"), _Autocast):
            del vars(model)["forward"]
            vars(model).update({"forward": override.replaced} if override.replaced else {})
        return super().unwrap_model(model, keep_fp32_wrapper, keep_torch_compile)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """If the weights or their masters are sharded, all ranks must call, and only rank 0 gets them."""
        if self.engine.options.master_weights or any(isinstance(p, DTensor) for p in model.parameters()):
            return self.engine.full_state_dict(model)
        return super().get_state_dict(model, unwrap)

    def save_model(
        self,
        model: nn.Module,
        save_directory: str | os.PathLike[str],
        max_shard_size: int | str = "2GB",
        safe_serialization: bool = True,
    ) -> None:
        if safe_serialization:
            save_pretrained(self.engine, model, save_directory, max_shard_size=max_shard_size)
        else:
            super().save_model(model, save_directory, max_shard_size, safe_serialization)

    def save_state(self, output_dir: str | os.PathLike[str] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Writes the engine's checkpoint, which any engine and number of ranks can load."""
        project, keep_last = self.project_configuration, None
        if project.automatic_checkpoint_naming:
            output_dir = f"{self.project_dir}/checkpoints/checkpoint_{self.save_iteration}"
            keep_last = project.total_limit
        if output_dir is None:
            raise ConfigError("save_state needs a folder, or a project with automatic_checkpoint_naming.")
        if hooks := list(self._save_model_state_pre_hook.values()):
            weights = [self.get_state_dict(model) for model in self._models]
            locate(output_dir).create_folder()
            for hook in hooks:
                hook(self._models, weights, output_dir)
        counters = {"step": self.step, "saves": project.iteration + 1}
        self.engine.save(output_dir, keep_last=keep_last, **self._stateful(), **counters)
        project.iteration += 1
        return output_dir

    def load_state(self, input_dir: str | os.PathLike[str] | None = None, *args: Any, **kwargs: Any) -> None:
        project = self.project_configuration
        if input_dir is None and not project.automatic_checkpoint_naming:
            raise ConfigError("load_state needs a folder, or a project with automatic_checkpoint_naming.")
        path = f"{self.project_dir}/checkpoints" if input_dir is None else input_dir
        for hook in self._load_model_state_pre_hook.values():
            hook(list(self._models), path)
        counters = self.engine.load(path, **self._stateful()) or {}
        self.step, project.iteration = counters["step"], max(project.iteration, counters["saves"])

    def end_training(self) -> None:
        self.engine.close()
        super().end_training()

    @property
    def share(self) -> Share:
        """Of the batch that is being worked on."""
        if self._held is not None:
            return self._held
        loader = self.gradient_state.active_dataloader
        return loader.share if isinstance(loader, AcceleratedLoader) else Share()

    def take_share(self) -> Share:
        """That of the batch just drawn, which from now on applies only inside `working_on`."""
        share, loader = self.share, self.gradient_state.active_dataloader
        if isinstance(loader, AcceleratedLoader):
            loader.share = Share()
        return share

    @contextlib.contextmanager
    def working_on(self, share: Share) -> Iterator[None]:
        """For a caller that draws batches ahead."""
        outer, self._held = self._held, share
        try:
            yield
        finally:
            self._held = outer

    def _join(self, tensor: Tensor, stop: int | None) -> Tensor:
        if self.engine.data_world_size == 1 and stop is None:
            return tensor
        with self.engine.use_batch(None):
            return self.engine.all_gather(torch.atleast_1d(tensor.detach())[:stop])

    def _optimizers_of(self, parameters: Iterable[Tensor]) -> list[Optimizer]:
        """Those that train exactly these parameters, which the engine clips without gathering them."""
        wanted = {parameter for parameter in parameters if parameter.requires_grad}
        trained = {
            one: {p for p in _parameters(one) if p.requires_grad} for one in map(_plain, self._optimizers)
        }
        chosen = [optimizer for optimizer, own in trained.items() if own <= wanted]
        return chosen if wanted == set().union(*(trained[one] for one in chosen)) else []

    def _stateful(self) -> dict[str, Any]:
        kinds = {
            "model": self._models,
            "optimizer": list(map(_plain, self._optimizers)),
            "scheduler": self._schedulers,
            "loader": self._dataloaders,
            "custom": self._custom_objects,
        }
        return {
            f"{kind}_{number}" if number else kind: one
            for kind, objects in kinds.items()
            for number, one in enumerate(objects)
        }


class _EngineOptimizer(AcceleratedOptimizer):
    """Like accelerate's, it steps and zeroes only on the last of the batches that are accumulated."""

    def __init__(self, optimizer: Optimizer, engine: Engine) -> None:
        super().__init__(optimizer, device_placement=False)
        self.engine, self._skipped = engine, False

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self._skipped = not self.engine.step(self.optimizer, closure)

    @property
    def step_was_skipped(self) -> bool:
        return self._skipped


class _Autocast(ForwardOverride):
    """As accelerate runs a model in mixed precision: under autocast, with outputs in fp32."""

    def __init__(self, module: nn.Module, autocast: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__(module)
        self._autocast = autocast

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._autocast():
            outputs = self.__wrapped__(*args, **kwargs)
        return convert_to_fp32(outputs)


def _plain(optimizer: Optimizer) -> Optimizer:
    return _plain(optimizer.optimizer) if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _only_tensors(value: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, value, error_on_other_type=True)
    except TypeError:
        return False
    return True
