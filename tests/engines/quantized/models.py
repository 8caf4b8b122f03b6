"""A tiny quantized model with LoRA, and a few steps of it, in one plain process or under an engine."""

import contextlib

import pytest
import torch

from shardwise.engines.modules.quantized import forbid_repacking
from shardwise.plugins.transformers import quantize
from tests.engines.pretrained.models import VOCABULARY, auto_class, build, trained, transformers

pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")
transformers.logging.disable_progress_bar()

_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
KINDS = {
    "nf4": _NF4,
    "double": _NF4 | {"bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "stored as floats": _NF4 | {"bnb_4bit_quant_storage": torch.float32},
    "bf16": _NF4 | {"bnb_4bit_compute_dtype": torch.bfloat16},
    "int8": {"load_in_8bit": True},
}
#: Rows of whole blocks, which three ranks do not divide.
SIZES = {"llama": {"hidden_size": 64, "intermediate_size": 128}, "gpt2": {"n_embd": 64}}


def write(folder, architecture="llama", **sizes):
    trained(build(architecture, seed=5, **SIZES[architecture] | sizes)).save_pretrained(folder)
    return folder


def base(folder, kind, *, meta=False):
    settings = transformers.BitsAndBytesConfig(**KINDS[kind])
    if not meta:
        return auto_class("llama").from_pretrained(
            folder, quantization_config=settings, device_map="cpu", dtype=torch.float32
        )
    with torch.device("meta"):
        return quantize(
            auto_class("llama").from_config(transformers.AutoConfig.from_pretrained(folder)), settings
        )


def exact(model):
    """For a reference, whose layers an evaluation on some CPUs would repack for a bf16 kernel."""
    forbid_repacking(model)
    return model


def adapted(model, **settings):
    torch.manual_seed(0)
    settings = {
        "r": 2,
        "lora_alpha": 1,
        "target_modules": "all-linear",
        "init_lora_weights": False,
    } | settings
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings)).train()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def tokens(step, engine=None):
    ids = torch.randint(3, VOCABULARY, (6, 7), generator=torch.Generator().manual_seed(step))
    return ids if engine is None else ids.chunk(engine.data_world_size)[engine.data_rank]


def train(model, optimizer, engine=None, steps=range(2), precision=None):
    for step in steps:
        plain = torch.autocast("cpu", precision) if precision else contextlib.nullcontext()
        with plain if engine is None else engine.autocast():
            loss = model(input_ids=tokens(step, engine), labels=tokens(step, engine)).loss
        loss.backward() if engine is None else engine.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return model


def logits(model):
    with torch.no_grad():
        return model(input_ids=tokens(9)).logits


def assert_same(actual, expected, tolerance=2e-6):
    """Codes and scales to the bit."""
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if "base_layer" in key and "bias" not in key:
            assert actual[key].flatten().view(torch.uint8).equal(value.flatten().view(torch.uint8)), key
        else:
            torch.testing.assert_close(
                actual[key],
                value,
                rtol=0,
                atol=tolerance,
                check_dtype=False,
                msg=lambda text, key=key: f"{key}: {text}",
            )
