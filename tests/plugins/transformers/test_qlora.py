"""Trainer on a quantized base, and with 8-bit optimizers, beside the stock one in one process."""

import functools

import pytest
import torch
from safetensors.torch import load_file

from shardwise import ConfigError
from tests.engines.pretrained.models import build
from tests.engines.quantized.models import SIZES, adapted, assert_same, base, logits, peft, write
from tests.engines.quantized.test_optimizers import libraries
from tests.plugins.transformers.tuning import make, rows, tune


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [("fsdp", "ddp", "double"), ("oss", "fsdp", "int8"), ("sharded_ddp", "auto", "fp4")],
)
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated")
def test_qlora_resumes_on_other_ranks_and_saves_an_adapter(ranks, tmp_path, first, second, kind):
    def model(folder=write(tmp_path / "base")):  # noqa: B008
        return adapted(peft.prepare_model_for_kbit_training(base(folder, kind)))

    args = {"num_train_epochs": 1, "save_strategy": "steps", "save_steps": 1, "gradient_checkpointing": True}
    expected = make(None, tmp_path / "stock", model, args=args)
    expected.train()
    job = functools.partial(tune, folder=tmp_path / "ours", model=model, args=args)
    assert_same(ranks(3).run(job, first)[0][0], expected.model.state_dict())
    resumed = ranks(2).run(job, second, resume=tmp_path / "ours/checkpoint-1")[0][0]
    assert_same(resumed, expected.model.state_dict())
    ours, theirs = (
        load_file(tmp_path / run / "checkpoint-2/adapter_model.safetensors") for run in ("ours", "stock")
    )
    assert_same(ours, theirs)
    again = peft.PeftModel.from_pretrained(base(tmp_path / "base", kind), tmp_path / "ours/checkpoint-2")
    torch.testing.assert_close(logits(again.train()), logits(expected.model.train()), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("name", "optim"), [("fsdp", "adamw_bnb_8bit"), ("oss", "adamw_torch_8bit")])
def test_8_bit_optimizers_keep_what_trainer_sets_apart(ranks, tmp_path, name, optim):
    def job(engine, resume=None):
        args = {
            "optim": optim,
            "learning_rate": 0.003,
            "adam_epsilon": 1e-3,
            "max_steps": 3,
            "warmup_steps": 0,
        }
        args |= {"save_strategy": "steps", "save_steps": 2}
        model = functools.partial(build, "llama", vocab_size=128, **SIZES["llama"])
        with libraries():
            trainer = make(
                engine,
                tmp_path / str(engine),
                model,
                args=args,
                optimizer_cls_and_kwargs=None,
                train_dataset=rows(36),
            )
            trainer.train(resume_from_checkpoint=resume)
        if engine is None:
            return trainer.model.state_dict(), trainer.optimizer.optimizer.state_dict()
        with trainer.engine:
            whole = trainer.engine.full_optimizer_state_dict(trainer.optimizer.optimizer)
            return trainer.engine.full_state_dict(trainer.model), whole

    def kinds(whole):
        entries = (one.get("__bnb_optimizer_quant_state__", one) for _, one in sorted(whole["state"].items()))
        return [(type(first := one.get("state1", one.get("exp_avg"))), first.dtype) for one in entries]

    expected = job(None)
    ranks(3).run(job, name)
    weights, state = ranks(2).run(job, name, tmp_path / name / "checkpoint-2")[0]
    assert kinds(state) == kinds(expected[1])
    assert_same(weights, expected[0], 1e-4)  # a last bit of a gradient may choose the next code


def test_other_methods_of_quantizing_are_refused(tmp_path):
    trainer = make("single", tmp_path)
    trainer.model.is_quantized, trainer.model.quantization_method = True, "gptq"
    with trainer.engine, pytest.raises(ConfigError, match="not by bitsandbytes"):
        trainer.train()
