"""A PEFT model takes base weights, starts as the base model, and saves and loads PEFT's own folders."""

import pytest
import torch

from shardwise import CheckpointError, ShardwiseError
from shardwise.plugins.transformers import save_pretrained
from tests.engines.pretrained.models import assert_same_state, build, engine_of, outputs, saved, trained
from tests.engines.pretrained.test_saving import tensors_in

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|save_embedding_layers|tie_word_embeddings)")

#: The architecture, and the settings of its adapter.
ADAPTERS = {
    "lora": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "lora_only"}),
    "dora": ("llama", {"target_modules": "all-linear", "use_dora": True}),
    "embedding": ("gpt_neox", {"target_modules": ["embed_in", "dense"]}),
    "copied head": ("gpt_neox", {"target_modules": ["dense"], "modules_to_save": ["lm_head"]}),
    "tokens": ("gpt_neox", {"target_modules": ["dense"], "trainable_token_indices": [3, 4]}),
    "experts": ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
}


def adapted(kind, device="cpu", base=None, **changes):
    architecture, settings = ADAPTERS[kind]
    base = build(architecture, device=device) if base is None else base
    return peft.get_peft_model(base, peft.LoraConfig(r=2, **settings | changes))


def tuned(model):
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1 * parameter.requires_grad)
    return model


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_starts_as_the_base_model_and_goes_through_pefts_folders(ranks, tmp_path, kind):
    base = saved(ADAPTERS[kind][0], tmp_path / "base")
    at_first = outputs(base)
    expected = tuned(adapted(kind, base=base))
    expected.save_pretrained(tmp_path / "theirs")

    def job():
        with engine_of("fsdp") as engine:
            model = engine.prepare(adapted(kind, "meta"))
            engine.load(tmp_path / "base", model=model)
            logits = outputs(model)
            engine.load(tmp_path / "theirs", model=model)
            save_pretrained(engine, model, tmp_path / "ours")
            return logits, outputs(model)

    for before, after in ranks(2).run(job):
        assert_close(before, at_first)
        assert_close(after, outputs(expected))
    assert_same_state(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs"))
    again = peft.PeftModel.from_pretrained(trained(build(ADAPTERS[kind][0], seed=5)), tmp_path / "ours")
    assert_close(outputs(again), outputs(expected))


def test_lora_on_the_meta_device_is_drawn_as_peft_draws_it_under_any_engine(ranks):
    def job(name):
        with engine_of(name) as engine:
            return engine.full_state_dict(engine.prepare(adapted("lora", "meta")))

    state = job("single")
    assert_same_state(ranks(3).run(job, "fsdp")[0], state)
    first = torch.cat([value.flatten() for key, value in state.items() if "attn.c_attn.lora_A" in key])
    assert 0.2 < first.abs().max() <= 16**-0.5
    assert not any(value.any() for key, value in state.items() if "lora_B" in key)


def test_base_weights_reach_adapted_layers_by_any_handle(tmp_path):
    expected = outputs(saved("gpt2", tmp_path))
    injected = build("gpt2")
    injected.add_adapter(peft.LoraConfig(target_modules=["c_attn"]))
    for model in (adapted("lora").get_base_model(), adapted("lora").base_model, injected):
        engine_of("single").load(tmp_path, model=model)
        assert_close(outputs(model), expected)


def test_base_weights_leave_a_loaded_adapter_alone(tmp_path):
    expected = tuned(adapted("copied head", base=saved("gpt_neox", tmp_path / "base")))
    expected.save_pretrained(tmp_path / "adapter")
    engine, model = engine_of("single"), adapted("copied head")
    engine.load(tmp_path / "adapter", model=model)
    engine.load(tmp_path / "base", model=model)
    assert_close(outputs(model), outputs(expected))


def _named():
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(target_modules=["q_proj"]), "first")
    model.add_adapter("second", peft.LoraConfig(target_modules=["v_proj"]))
    return model


def _injected():
    model = build("llama")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    return model


def _prompt():
    return peft.get_peft_model(
        build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )


@pytest.mark.parametrize("make", [_named, _injected, _prompt])
def test_other_kinds_of_adapters_save_and_load(ranks, tmp_path, make):
    def job():
        with engine_of("fsdp") as engine:
            save_pretrained(engine, engine.prepare(tuned(make())), tmp_path)
            model = engine.prepare(make())
            engine.load(tmp_path, model=model)
            return engine.full_state_dict(model)

    assert_same_state(ranks(2).run(job)[0], tuned(make()).state_dict())


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    adapted("lora").save_pretrained(tmp_path)
    engine = engine_of("single")
    with pytest.raises(CheckpointError, match="lora_alpha=8, and the model's has 16"):
        engine.load(tmp_path, model=adapted("lora", lora_alpha=16))
    with pytest.raises(CheckpointError, match=r"Left unfilled: .*c_fc\.lora_A"):
        engine.load(tmp_path, model=adapted("lora", target_modules=["c_attn", "c_proj", "c_fc"]))
    with pytest.raises(CheckpointError, match="the model has none"):
        engine.load(tmp_path, model=build("gpt2"))


def test_an_adapter_with_other_initial_values_is_refused_on_the_meta_device():
    with pytest.raises(ShardwiseError, match="init_lora_weights='orthogonal' was built on the meta device"):
        engine_of("single").prepare(adapted("dora", "meta", use_dora=False, init_lora_weights="orthogonal"))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("LoHaConfig", {"r": 2, "alpha": 3}),
        ("AdaLoraConfig", {"init_r": 4, "target_r": 2, "total_step": 9}),
        ("VBLoRAConfig", {"r": 2, "num_vectors": 4, "vector_length": 8, "save_only_topk_weights": True}),
        ("LoraConfig", {"r": 2, "use_dora": True, "trainable_token_indices": [1, 2]}),
    ],
)
def test_a_method_that_reads_weights_while_saving_writes_what_one_process_does(
    ranks, tmp_path, method, settings
):
    def model():
        return trained(
            peft.get_peft_model(build("llama"), getattr(peft, method)(target_modules=["q_proj"], **settings))
        )

    def job():
        with engine_of("fsdp") as engine:
            save_pretrained(engine, engine.prepare(model()), tmp_path / "ours")

    ranks(2).run(job)
    model().save_pretrained(tmp_path / "stock")
    assert_same_state(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "stock"))


def test_an_adapter_with_another_alpha_is_refused_whatever_its_method_calls_it(tmp_path):
    def model(alpha):
        return peft.get_peft_model(
            build("llama"), peft.LoHaConfig(r=2, alpha=alpha, target_modules=["q_proj"])
        )

    model(4).save_pretrained(tmp_path)
    with engine_of("single") as engine:
        engine.load(tmp_path, model=model(4))
        with pytest.raises(CheckpointError, match="alpha=4, and the model's has 8"):
            engine.load(tmp_path, model=model(8))
