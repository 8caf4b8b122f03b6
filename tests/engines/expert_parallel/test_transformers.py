"""Stock mixtures train, generate and export with their experts spread as they do in one process."""

import pytest
import torch

from shardwise.engines import pretrained
from tests.engines.conformance.harness import Cluster, assert_close, reference
from tests.engines.expert_parallel.test_parity import spread

transformers = pytest.importorskip("transformers", "5")

SIZES = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {
    "num_key_value_heads": 2,
    "vocab_size": 22,
    "pad_token_id": 0,
    "eos_token_id": None,
    "bos_token_id": 1,
}
SIZES |= {"num_experts_per_tok": 2, "initializer_range": 0.3, "router_aux_loss_coef": 0.5}
ARCHITECTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {"num_experts": 6, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 12},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "sliding_window": 4, "num_experts_per_tok": 3},
}


def mixture(kind="mixtral", **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | ARCHITECTURES[kind] | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora(model):
    peft = pytest.importorskip("peft")
    fused = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=fused, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def train(run, model, *, padded=True):
    model, optimizer = run.prepared(model)
    for seed in range(2):
        tokens = run.rows(seed, 6, 21).argmax(-1) + 1
        mask = (torch.arange(6, device=tokens.device) < 3 + tokens[:, :1] % 4) | (not padded)
        inputs = {"attention_mask": mask.long()} if padded else {}
        labels = tokens.masked_fill(~mask, -100)
        run.engine.backward(model(input_ids=tokens, labels=labels, output_router_logits=True, **inputs).loss)
        run.engine.clip_grad_norm(optimizer, 1.0)
        run.step(optimizer)
    return model


def generate(run, model):
    """Each rank writes another number of tokens."""
    texts = {}
    for rank in run.ranks:
        prompt = torch.tensor([[3, 4 + rank]], device=run.engine.device)
        texts[rank] = model.eval().generate(input_ids=prompt, max_new_tokens=2 + rank, do_sample=False)
    if run.is_reference:
        return texts
    return {rank: run.engine.broadcast(texts.get(rank), rank) for rank in range(run.size)}


@pytest.mark.parametrize(
    ("kind", "engine", "world", "size"),
    [
        ("mixtral", "fsdp", 2, 2),
        ("mixtral", "sharded_ddp", 4, 4),
        ("qwen2_moe", "ddp", 2, 2),
        ("qwen2_moe", "fsdp", 4, 4),
        ("gpt_oss", "oss", 2, 2),
        ("gpt_oss", "fsdp", 4, 2),
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_three_architectures_train_and_generate_as_one_process(ranks, kind, engine, world, size, device):
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")

    def script(run):
        model = train(run, mixture(kind), padded=world == 2)
        return run.weights(model), generate(run, model)

    Cluster(ranks(world), engine, {"device": device}).assert_parity(
        script, 2e-5, expert_parallel={"size": size}
    )


@pytest.mark.parametrize(
    ("kind", "how", "engine", "size", "recomputes"),
    [
        ("mixtral", "grouped_mm", "fsdp", 2, True),
        ("gpt_oss", "eager", "ddp", 4, False),
        ("qwen2_moe", "batched_mm", "oss", 2, True),
    ],
)
def test_lora_on_fused_experts(ranks, kind, how, engine, size, recomputes):
    pytest.importorskip("peft")
    spread(ranks, engine, 4, size).assert_parity(
        lambda run: run.weights(train(run, with_lora(mixture(kind, experts_implementation=how)))),
        2e-5,
        activation_checkpointing=recomputes,
    )


@pytest.mark.parametrize(("engine", "world"), [("fsdp", 2), ("ddp", 4)])
def test_sequences_are_split_over_the_same_ranks(ranks, engine, world):
    spread(ranks, engine, world, 2).assert_parity(
        lambda run: run.weights(train(run, mixture(), padded=world == 4)),
        2e-5,
        replicas=world // 2,
        context_parallel={"size": 2},
    )


def test_a_folder_fills_the_experts_and_transformers_loads_the_one_that_they_fill(ranks, tmp_path):
    torch.manual_seed(0)
    mixture().save_pretrained(tmp_path / "before")

    def script(run):
        with torch.device("meta"):
            model = mixture()
        run.engine.load(tmp_path / "before", model=run.engine.prepare(model))
        pretrained.save(train(run, model), tmp_path / "after", run.engine.parallelism)

    spread(ranks, "sharded_ddp", 4, 2).run(script)
    expected = reference(lambda run: run.weights(train(run, mixture())), 4)
    assert_close(
        transformers.MixtralForCausalLM.from_pretrained(tmp_path / "after").state_dict(), expected, 2e-5
    )
