"""Tiny random models of several architectures, and what is needed to compare two of them."""

import pytest
import torch

import shardwise

transformers = pytest.importorskip("transformers")

VOCABULARY = 37
_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 16, "intermediate_size": 23, "num_hidden_layers": 2, "num_attention_heads": 2}
_GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 23, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

#: The auto class, and the config's settings.
ARCHITECTURES = {
    "llama": ("CausalLM", _SIZES | {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "gpt2": ("CausalLM", _GPT2 | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    "gpt_neox": ("CausalLM", _SIZES),
    "mixtral": (
        "CausalLM",
        _SIZES | {"intermediate_size": 24, "num_key_value_heads": 1, "num_local_experts": 11},
    ),
    "bert": ("MaskedLM", _SIZES | _NO_DROPOUT | {"max_position_embeddings": 32}),
    "t5": ("Seq2SeqLM", _T5 | {"dropout_rate": 0.0}),
}


def auto_class(architecture, head=None):
    return getattr(transformers, f"AutoModelFor{head or ARCHITECTURES[architecture][0]}")


def build(architecture, seed=0, head=None, device="cpu", **settings):
    config = transformers.AutoConfig.for_model(
        architecture, **_COMMON | ARCHITECTURES[architecture][1] | settings
    )
    torch.manual_seed(seed)
    with torch.device(device):
        return auto_class(architecture, head).from_config(config)


def trained(model):
    """No weight is left at a value that an initialiser would give."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return model


def saved(architecture, folder, **options):
    model = trained(build(architecture, seed=5))
    model.save_pretrained(folder, **options)
    return model


def outputs(model):
    tokens = torch.arange(3, 15).view(2, 6)
    extra = {"decoder_input_ids": tokens[:, :3]} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=tokens, **extra).logits


def engine_of(name, **options):
    return shardwise.create_engine(name, device="cpu", timeout=60, **options)


def assert_same_state(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)
