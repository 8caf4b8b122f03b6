"""transformers' `Trainer` and its subclasses, with the engine doing the distributed part."""

import functools
from typing import Any

import torch
import transformers.trainer
from accelerate.utils import GradientAccumulationPlugin
from torch import nn
from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

from shardwise.engines.errors import ConfigError
from shardwise.plugins.common.agreement import any_rank
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.transformers.accelerator import ShardwiseAccelerator
from shardwise.plugins.transformers.settings import EngineSource, engine_for_trainer, prescribed_scheduler
from shardwise.plugins.transformers.store_checkpoints import StoreCheckpointing
from shardwise.plugins.transformers.weighting import Weighting

_DECISIONS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class ShardwiseTrainerMixin(StoreCheckpointing, Weighting):
    """Put it before a subclass of `Trainer`: `class Tuner(ShardwiseTrainerMixin, trl.SFTTrainer): ...`.

    `engine` is a name, a dict, a YAML file's path or an `Engine`, which is then `self.engine`. All ranks must
    make the trainer, and call `train`, `evaluate`, `predict` and `save_model`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(ShardwiseTrainerMixin)]:
            raise ConfigError(
                f"Trainer's methods would hide the mixin's. Put it first: class {cls.__name__}"
                "(ShardwiseTrainerMixin, ...)."
            )

    def __init__(self, *args: Any, engine: EngineSource = "sharded_ddp", **kwargs: Any) -> None:
        self._engine_source = engine
        try:
            super().__init__(*args, **kwargs)
        finally:
            self._end_staging()
        self._weigh_steps()

    def create_accelerator_and_postprocess(self) -> None:
        self._check_output_dir()
        self.engine = engine_for_trainer(self._engine_source, self.args)
        if not hasattr(self, "state"):  # Trainer is being made, and is about to create output_dir
            self._begin_staging()
        super().create_accelerator_and_postprocess()
        stock = self.accelerator
        self.accelerator = _TrainersAccelerator(
            self,
            dataloader_config=stock.dataloader_config,
            gradient_accumulation_plugin=GradientAccumulationPlugin(**stock.gradient_state.plugin_kwargs),
        )
        self._gather_each_sample_once()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.prepare(self.model)
        self._gather_each_sample_once()  # Seq2SeqTrainer would count a short last batch's loss in full
        with Overrides() as overrides:
            for name, dtype in (("fp16_full_eval", torch.float16), ("bf16_full_eval", torch.bfloat16)):
                if getattr(self.args, name) and not self.is_in_train:  # Trainer would cast the weights
                    overrides.set(self.args, name, False)
                    overrides.enter_context(torch.autocast(self.engine.device.type, dtype))
            return super().evaluation_loop(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer would split the groups by what is sharded, and no other engine could load their state."""
        with Overrides() as overrides:
            overrides.set(transformers.trainer, "has_mixed_dtensor", lambda _: False)
            return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None:
            own = prescribed_scheduler(
                self.engine, self.args, optimizer or self.optimizer, num_training_steps
            )
            self.lr_scheduler, self._created_lr_scheduler = own, True
        return super().create_scheduler(num_training_steps, optimizer)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        if self.model is not None and self.model in self.accelerator._models:  # of the last trial
            self.engine.release(self.model, "cpu")
        return super().call_model_init(trial)

    def compute_ref_log_probs(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """TRL's DPO may run the model before `train` has prepared it."""
        return super().compute_ref_log_probs(self.accelerator.prepare(model), *args, **kwargs)  # type: ignore[misc]

    def _gather_each_sample_once(self) -> None:
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The engine does, a part at a time: the whole may not fit."""

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """Clipping is the accelerator's, whatever the gradients are made of."""
        return False

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_combined_batch(super()._get_train_sampler(*args, **kwargs))

    def _get_eval_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_combined_batch(super()._get_eval_sampler(*args, **kwargs))

    def _for_combined_batch(self, sampler: Any) -> Any:
        if isinstance(sampler, LengthGroupedSampler) and not self.accelerator.split_batches:
            sampler.batch_size *= self.engine.data_world_size
        return sampler

    def get_total_train_batch_size(self, args: Any) -> int:
        ranks = 1 if self.accelerator.split_batches else self.engine.data_world_size
        return self._train_batch_size * args.gradient_accumulation_steps * ranks

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """A callback may decide on one rank alone, by its clock or a signal. All ranks then follow."""
        has_work = self._share_decisions()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._upload_after_save()
        if has_work:
            self._share_decisions()

    def _share_decisions(self) -> bool:
        own = [getattr(self.control, name) for name in _DECISIONS]
        shared = any_rank(self.engine, *own, label="Trainer's decisions")
        vars(self.control).update(zip(_DECISIONS, shared, strict=True))
        return any(shared)


class ShardwiseTrainer(ShardwiseTrainerMixin, Trainer):
    """`Trainer`, with one more argument: `engine`, a name, a dict, a YAML file's path or an `Engine`."""


class _TrainersAccelerator(ShardwiseAccelerator):
    def __init__(self, trainer: Any, **kwargs: Any) -> None:
        super().__init__(trainer.engine, **kwargs)
        self._trainer = trainer

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """A reference or a teacher is frozen, so that it gets no gradient buffers and no master weights."""
        if evaluation_mode and set(self._trainer.model.parameters()).isdisjoint(model.parameters()):
            model.requires_grad_(False)
        return super().prepare_model(model, device_placement, evaluation_mode)
