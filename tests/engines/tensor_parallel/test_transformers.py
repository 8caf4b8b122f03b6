"""A stock Llama is split by its own plan, with and without LoRA, and trains and generates as one process does."""

import warnings

import pytest
import torch
from torch import nn

from shardwise import ConfigError
from shardwise.engines.sharding.shards import local
from shardwise.engines.tensor_parallel.plan import choose_layers
from tests.engines.conformance.harness import Cluster, refused

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 22, "pad_token_id": 0, "eos_token_id": None}


def llama(kind="llama", **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | {"initializer_range": 0.3} | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora(model, **settings):
    peft = pytest.importorskip("peft")
    settings = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def train_and_generate(run, model, **how):
    model, optimizer = run.prepared(model)
    torch.manual_seed(1 if run.engine.rank == 0 else 2)
    for seed in range(2):
        tokens = run.rows(seed, 6, 21).argmax(-1) + 1
        run.engine.backward(model(input_ids=tokens, labels=tokens).loss)
        run.engine.clip_grad_norm(optimizer, 1.0)
        run.step(optimizer)
    prompts = torch.tensor([[0, 3, 4], [5, 6, 7]], device=run.engine.device)
    torch.manual_seed(1 if run.engine.rank == 0 else 2)
    texts = model.eval().generate(input_ids=prompts, attention_mask=prompts > 0, max_new_tokens=4, **how)
    with torch.inference_mode():
        logits = model(input_ids=prompts[1:]).logits
    if not run.is_reference:
        assert local(next(p for n, p in model.named_parameters() if "up_proj" in n)).shape[0] <= 10
    return run.weights(model), texts, logits


CASES = {
    "stock": (llama, {}),
    "tied, eager": (lambda: llama(tie_word_embeddings=True, attn_implementation="eager"), {"num_beams": 2}),
    "one key head": (
        lambda: llama(num_key_value_heads=1, attention_bias=True),
        {"cache_implementation": "static"},
    ),
    "dropout": (lambda: with_lora(llama(attention_dropout=0.2), lora_dropout=0.2), {"do_sample": True}),
    "DoRA": (lambda: with_lora(llama(), use_dora=True, modules_to_save=["lm_head"]), {}),
    "qwen3": (lambda: llama("qwen3", head_dim=4), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_that_share_the_layers_match_one_process(ranks, case):
    make, how = CASES[case]
    if case in ("dropout", "DoRA"):
        pytest.importorskip("peft")
    Cluster(ranks(2), "ddp", {}).assert_parity(
        lambda run: train_and_generate(run, make(), **how), 2e-5, replicas=1, tensor_parallel={"size": 2}
    )


def test_lora_under_fsdp_with_a_plan_of_the_users_and_recomputation(ranks):
    pytest.importorskip("peft")
    plan = {"[qkv]_proj": "colwise", "o_proj": "rowwise", "up_proj": "colwise", "down_proj": "rowwise"}
    Cluster(ranks(4), "fsdp", {}).assert_parity(
        lambda run: train_and_generate(run, with_lora(llama())),
        2e-5,
        replicas=2,
        tensor_parallel={"size": 2, "plan": plan},
        activation_checkpointing=True,
    )


def test_dora_under_fsdp_with_the_models_own_plan(ranks):
    pytest.importorskip("peft")
    Cluster(ranks(4), "fsdp", {}).assert_parity(
        lambda run: train_and_generate(run, with_lora(llama(), use_dora=True)),
        2e-5,
        replicas=2,
        tensor_parallel={"size": 2},
    )


def styles(model):
    chosen = choose_layers(model, {}, 2)
    return {name.split(".")[-1]: chosen[module] for name, module in model.named_modules() if module in chosen}


def test_the_models_own_plan_is_mapped_and_leaves_whole_what_cannot_be_split():
    found = styles(nn.ModuleDict({"inside": llama()}))
    assert [found[name] for name in ("embed_tokens", "lm_head", "q_proj")] == [
        "rowwise",
        "colwise_gather",
        "colwise",
    ]
    assert found.keys() - styles(llama(tie_word_embeddings=True)).keys() == {"embed_tokens", "lm_head"}
    with pytest.warns(UserWarning, match="does not divide the 23 features"):
        assert "lm_head" not in styles(llama(vocab_size=23))


def test_a_style_that_is_lacking_and_a_model_without_a_plan_are_named():
    (model := llama())._tp_plan["model.norm"] = "sequence_parallel"
    with refused(ConfigError, r"lacks: 'sequence_parallel' \(for 'model.norm'\)"):
        styles(model)
    with refused(ConfigError, "needs a plan.*Linear has none"):
        styles(nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            lambda: llama("mixtral"),
            "the experts among them. The largest are 'model.layers.*.mlp.experts.gate_up_proj'",
        ),
        (
            lambda: llama(tie_word_embeddings=True, vocab_size=2000),
            "whole. The largest are 'model.embed_tokens.weight'",
        ),
        (llama, None),
    ],
)
def test_prepare_says_when_much_stays_whole(ranks, make, words):
    def script(run):
        with warnings.catch_warnings(record=True, action="always") as caught:
            run.engine.prepare(make())
        return [str(one.message) for one in caught if "tensor_parallel" in str(one.message)]

    first, second = Cluster(ranks(2), "ddp", {}).run(script, tensor_parallel={"size": 2})
    assert [words in one for one in first] == [True] * bool(words)
    assert not second
