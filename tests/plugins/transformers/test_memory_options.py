"""Under Trainer, `chunked_loss` and `cpu_offload` leave the weights and the logs those of a stock one."""

import functools
import warnings
from unittest import mock

import pytest
import torch

from tests.engines.pretrained.models import VOCABULARY, build, transformers
from tests.plugins.transformers.tuning import (
    assert_same,
    assert_tunes_as_one_process,
    make,
    outcome,
    rows,
    tune,
)

_SIZES = {"hidden_size": 8, "intermediate_size": 11, "num_hidden_layers": 2, "num_attention_heads": 2}
#: What each does to its logits.
FAMILIES = {
    "gemma2": {"final_logit_softcapping": 0.5, "head_dim": 4},
    "cohere": {"logit_scale": 3.0},
    "granite": {"logits_scaling": 0.25},
    "phi": {"partial_rotary_factor": 0.5},  # a bias
}


def small(family):
    """So narrow that a rank's few tokens are worth chunks."""
    if family not in FAMILIES:
        return build(family, **{"hidden_size": 8} if family != "t5" else {"d_model": 8})
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, num_key_value_heads=2, **_SIZES, **tokens, **FAMILIES[family]
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(
        small("llama"), peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["lm_head"])
    )


def tune_in_chunks(engine, folder, model):
    warnings.filterwarnings("error", "chunked_loss")
    trainer, kinds = make(engine, folder, model, eval_dataset=rows(6, 1), args={"num_train_epochs": 1}), set()
    trainer.model.register_forward_hook(lambda *call: kinds.add(type(call[2].logits).__name__))
    trainer.train()
    assert engine is None or "Logits" in kinds
    return trainer.evaluate()["eval_loss"], outcome(trainer)


@pytest.mark.parametrize(
    ("family", "engine"),
    [
        ("gemma2", "fsdp"),
        ("cohere", "sharded_ddp"),
        ("granite", "ddp"),
        ("phi", "oss"),
        ("t5", "fsdp"),
        ("lora", "fsdp"),
    ],
)
def test_a_chunked_loss_follows_what_the_model_does_to_its_logits(ranks, tmp_path, family, engine):
    model = with_lora if family == "lora" else functools.partial(small, family)
    loss, expected = tune_in_chunks(None, tmp_path, model)
    actual = ranks(2).run(tune_in_chunks, {"name": engine, "chunked_loss": True}, tmp_path, model)[0]
    assert actual[0] == pytest.approx(loss, rel=1e-5)
    assert_same(actual[1], expected, 5e-6)


def test_each_rank_of_a_context_group_chunks_its_own_positions(ranks, tmp_path):
    def job(engine):
        from shardwise.engines.context_parallel.sliced import own
        from shardwise.engines.modules import logits

        warnings.filterwarnings("error", "chunked_loss")
        args = {"per_device_train_batch_size": 6, "max_steps": 1, "gradient_accumulation_steps": 2}
        with mock.patch.object(logits, "_values", wraps=logits._values) as chunks:
            result = tune(engine, tmp_path, functools.partial(small, "gemma2"), args=args)
        return result, {len(own(call.args[0])) / len(call.args[0]) for call in chunks.call_args_list}

    engine = {"name": "fsdp", "chunked_loss": True, "context_parallel": {"size": 2}}
    actual, shares = ranks(2).run(job, engine)[0]
    assert_same(actual, job(None)[0])
    assert 0.3 < min(shares) <= max(shares) < 0.7


def test_beside_tensor_parallelism_the_result_is_the_same(ranks, tmp_path):
    args = {"per_device_train_batch_size": 6, "max_steps": 2}
    engine = {"name": "ddp", "chunked_loss": True, "tensor_parallel": {"size": 2}}
    model = functools.partial(build, "llama", num_key_value_heads=2, intermediate_size=24)
    assert_tunes_as_one_process(ranks(2), engine, tmp_path, model, args=args)


def test_metrics_and_label_smoothing_still_get_the_logits(ranks, tmp_path):
    def job(engine):
        trainer = make(
            engine,
            tmp_path,
            args={"label_smoothing_factor": 0.1, "max_steps": 1},
            compute_metrics=lambda seen: {"largest": float(seen.predictions.max())},
        )
        with warnings.catch_warnings(action="ignore"):
            trainer.train()
        return trainer.evaluate(rows(6, 1))["eval_largest"], outcome(trainer)

    (largest, expected), actual = job(None), ranks(2).run(job, {"name": "fsdp", "chunked_loss": True})[0]
    assert actual[0] == pytest.approx(largest, rel=1e-5)
    assert_same(actual[1], expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_an_offloaded_run_resumes(ranks, tmp_path, name):
    engine, args = {"name": name, "cpu_offload": True, "chunked_loss": True}, {"use_cpu": False}
    saving = args | {"save_strategy": "steps", "save_steps": 2}
    expected = tune(None, tmp_path / "stock")
    assert_same(ranks(2, "nccl").run(tune, engine, tmp_path, args=saving)[0], expected, 2e-5)
    resumed = ranks(2, "nccl").run(tune, engine, tmp_path, args=args, resume=str(tmp_path / "checkpoint-2"))
    assert_same(resumed[0], expected, 2e-5)
