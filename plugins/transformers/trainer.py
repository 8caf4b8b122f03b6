"""transformers' `Trainer` and its subclasses, with the engine doing the distributed part."""

import contextlib
import functools
from typing import Any

import torch
import transformers.trainer
from accelerate.utils import GradientAccumulationPlugin
from packaging.version import Version
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

from shardwise.engines import Engine
from shardwise.engines.errors import ConfigError
from shardwise.engines.ranks.preemption import Preemption
from shardwise.plugins.common.agreement import any_rank
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.transformers.accelerator import ShardwiseAccelerator
from shardwise.plugins.transformers.checkpoints import Checkpointing
from shardwise.plugins.transformers.settings import EngineSource, engine_for_trainer, prescribed_scheduler
from shardwise.plugins.transformers.staging import StandIn
from shardwise.plugins.transformers.weighting import Weighting

if not (4, 57) <= Version(transformers.__version__).release < (6,):
    raise ImportError(
        f"ShardwiseTrainer works with transformers from 4.57 to 5.x, and this is {transformers.__version__}. "
        "Run: pip install 'transformers>=4.57,<6'"
    )

_HOLDER = "_shardwise_holder"
_DECISIONS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class ShardwiseTrainerMixin(Checkpointing, Weighting):
    """Put it before a subclass of `Trainer`: `class Tuner(ShardwiseTrainerMixin, trl.SFTTrainer): ...`.

    All ranks must make the trainer, and call `train`, `evaluate`, `predict` and `save_model`. If a callback asks to
    stop, save, evaluate or log on one rank at the end of a step, all ranks do. Evaluation counts each sample once, also
    in `Seq2SeqTrainer`'s loss, where the stock one counts a short last batch in full. Of `TrainingArguments`:

    - `bf16` and `fp16` are the engine's `precision`, which must not be another. fp16 works on a CPU too.
      `bf16_full_eval` and `fp16_full_eval` evaluate under autocast, and leave the weights as they are.
    - `use_cpu`, `torch_compile`, `ddp_find_unused_parameters`, `ddp_bucket_cap_mb` and `ddp_timeout` are defaults for
      the engine's options. An `Engine` that you made keeps its own.
    - `average_tokens_across_devices` always holds. `dispatch_batches` and `even_batches` have no effect, because the
      engine's loader gives each sample once.
    - `output_dir` is one folder that all ranks share, or a URL. On a disk, `checkpoint-N` appears whole or not at all.
      After a kill while it is saved over, a run resumes from the old or the new one, but without `trainer_state.json`
      its files for `from_pretrained` may be of both.
    - `resume_from_checkpoint=True` goes by the order of saving, and passes over a damaged checkpoint with a warning.
      With another combined batch the run goes on at the same sample and warns, because the schedule counts steps.
    - `save_total_limit` removes only the run's own checkpoints, as `keep_last` does.
    - With `enable_jit_checkpoint`, a signal to any rank saves that step, and `train` exits with 128 plus the signal.

    A subclass with its own `_save` writes the folder on rank 0, which gets the whole weights. With its own
    `save_model`, every rank does.

    With a URL, `args.output_dir` is during `train` a temporary folder of each rank, which holds no checkpoint. Its
    files are uploaded after each checkpoint and at the end, as are those of `save_metrics`, `save_state` and
    `create_model_card`. `load_best_model_at_end` and `save_only_model` read the engine's files, so a checkpoint there
    always holds the weights twice. An upload of a stock Trainer's checkpoint, or of a local one with
    `save_only_model`, must be downloaded to resume from it.

    Args:
        *args: The trainer's own.
        engine: A name, a dict, a config file's path or an `Engine`, which is then `self.engine`.
        **kwargs: The trainer's own.

    Raises:
        ConfigError: For `deepspeed`, `fsdp` or `parallelism_config`, with the equivalent `engine=`; for
            `save_on_each_node`; and for the engines `pipeline` and `xla_fsdp`.
    """

    _preemption: Preemption | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(ShardwiseTrainerMixin)]:
            raise ConfigError(
                f"Trainer's methods would hide the mixin's. Put it first: class {cls.__name__}"
                "(ShardwiseTrainerMixin, ...)."
            )

    def __init__(self, *args: Any, engine: EngineSource = "sharded_ddp", **kwargs: Any) -> None:
        self._engine_source = engine
        with contextlib.ExitStack() as self._being_made:
            super().__init__(*args, **kwargs)
        self._weigh_steps()

    def create_accelerator_and_postprocess(self) -> None:
        self.engine = engine_for_trainer(self._engine_source, self.args)
        if not hasattr(self, "state"):  # Trainer is being made, and is about to create output_dir
            self._being_made.enter_context(self._staged())
            # Trainer's own callback would save on each rank's own signal.
            if getattr(self.args, "enable_jit_checkpoint", False):
                self._being_made.enter_context(self._passing(enable_jit_checkpoint=False))
        super().create_accelerator_and_postprocess()
        stock = self.accelerator
        self.accelerator = _TrainersAccelerator(
            self,
            dataloader_config=stock.dataloader_config,
            gradient_accumulation_plugin=GradientAccumulationPlugin(**stock.gradient_state.plugin_kwargs),
        )
        self._gather_each_sample_once()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._saved = self._preemption = None
        _take_over(self.model, self.engine)  # before the optimizer is made
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._staged())
            self._in_store(lambda stand_in: stand_in.check_writable(self.engine.rank))
            # Trainer would end by removing all but the best, whoever's they are.
            if self.args.save_total_limit == 1:
                stack.enter_context(self._passing(save_total_limit=None))
            if getattr(self.args, "enable_jit_checkpoint", False):
                self._preemption = stack.enter_context(Preemption())
            folder = stack.enter_context(self._resuming(resume_from_checkpoint))
            output = super().train(folder, *args, **kwargs)
            self._in_store(StandIn.upload)
            if self._preemption is not None:
                self._preemption.exit_if_agreed()
                self._preemption.dismiss()
            self._keep_only_the_best()
        return output

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.prepare_model(self.model)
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
        return super().compute_ref_log_probs(self.accelerator.prepare_model(model), *args, **kwargs)  # type: ignore[misc]

    def _gather_each_sample_once(self) -> None:
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The engine does, a part at a time: the whole may not fit."""

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """Clipping is the accelerator's, whatever the gradients are made of."""
        return False

    def get_total_train_batch_size(self, args: Any) -> int:
        ranks = 1 if self.accelerator.split_batches else self.engine.data_world_size
        return self._train_batch_size * args.gradient_accumulation_steps * ranks

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        """A callback may decide on one rank alone, by its clock or a signal. All ranks then follow."""
        has_work, saved = self._share_decisions(), self._saved
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        if has_work:
            self._share_decisions()
        preemption, is_last = self._preemption, self.control.should_training_stop
        if preemption is not None and not is_last and preemption.agree(self.engine):
            if self._saved is saved:
                self._save_checkpoint(model, trial)
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            self.control.should_training_stop = True
        if self._saved is not saved:
            self._in_store(StandIn.upload)  # what callbacks have added to the checkpoint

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
        _take_over(model, self.engine)
        prepared = super().prepare_model(model, device_placement, evaluation_mode)
        vars(model)[_HOLDER] = _Holder(self.engine)
        return prepared

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        """Samples are grouped by length for the combined batch, as one process would group them."""
        sampler = data_loader.sampler if isinstance(data_loader, DataLoader) else None
        if isinstance(sampler, LengthGroupedSampler) and not self.split_batches:
            sampler.batch_size *= self.engine.data_world_size
        return super().prepare_data_loader(data_loader, *args, **kwargs)


class _Holder:
    """Keeps a trainer's engine for as long as its model lives. A copy of the model gets None."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __reduce__(self) -> tuple[Any, ...]:
        return {}.get, (None,)


def _take_over(model: nn.Module | None, engine: Engine) -> None:
    """Release what an earlier trainer's engine holds of the model."""
    for module in list(model.modules()) if model is not None else ():
        if (holder := vars(module).get(_HOLDER)) is not None and holder.engine is not engine:
            vars(module).pop(_HOLDER).engine.release(module, "cpu")
