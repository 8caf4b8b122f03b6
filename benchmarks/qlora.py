"""Bytes per parameter on a rank in one QLoRA job, under shardwise and under torch's FSDP2.

python -m benchmarks.qlora [--ranks 4] [--layers 16]
"""

import argparse
import gc
import os
import pathlib
import tempfile
from unittest import mock

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import shardwise
from benchmarks.measure import _memory, start_rank
from shardwise.plugins.transformers import quantize

CONTENDERS, TOKENS, STEPS = ("fsdp", "FSDP2"), 16, 2
LOADER = transformers.AutoModelForCausalLM


def write_model(folder, layers, width):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=layers, use_cache=False, **sizes)
    model = LOADER.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.num_parameters()


def four_bits(**more):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        **more,
    )


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()


def build(label, folder, device):
    """FSDP2 shards only floats, so its codes are stored as such, and each rank quantizes the model before."""
    if label == "FSDP2":
        settings = four_bits(bnb_4bit_quant_storage=torch.bfloat16)
        model = with_lora(
            base := LOADER.from_pretrained(folder, quantization_config=settings, device_map=device)
        )
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*base.model.layers, model):
            fully_shard(module, mesh=mesh)
    else:
        engine = shardwise.create_engine(label, transport="network")
        with torch.device("meta"):
            base = LOADER.from_config(transformers.AutoConfig.from_pretrained(folder))
            model = with_lora(quantize(base, four_bits()))
        engine.load(folder, model=engine.prepare(model))
    with torch.no_grad():  # the same adapters for all, whatever each has drawn
        for name, parameter in model.named_parameters():
            if "lora_A" in name:
                parameter.fill_(0.01)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-4)
    if label != "FSDP2":
        engine.prepare(model, optimizer)
    ids = torch.randint(256, (1, TOKENS), generator=torch.Generator().manual_seed(dist.get_rank())).to(device)

    def step():
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward() if label == "FSDP2" else engine.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def tensor_bytes():
    """Of all tensors that Python holds. A DTensor has no memory of its own, and nor has what stands for one."""
    gc.collect()
    tensors = (one for one in gc.get_objects() if issubclass(type(one), torch.Tensor))
    with torch._C.DisableTorchFunctionSubclass():
        storages = [one.untyped_storage() for one in tensors if not (isinstance(one, DTensor) or one.is_meta)]
    return sum({one.data_ptr(): one.nbytes() for one in storages}.values())


def restart_peak(device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        pathlib.Path("/proc/self/clear_refs").write_text("5")


def footprint(label, folder):
    """The most bytes on any rank: in tensors between steps, at the peak of loading, and at that of a step."""
    device = start_rank()
    transformers.logging.disable_progress_bar()
    build(label, f"{folder}/tiny", device)()  # code is loaded on first use, and is no part of a model's cost
    held, before = tensor_bytes(), _memory(device, "VmRSS")
    restart_peak(device)
    step = build(label, f"{folder}/model", device)
    loading = _memory(device, "VmHWM") - before
    gc.collect()
    restart_peak(device)
    losses = [step() for _ in range(STEPS)]
    stepping = _memory(device, "VmHWM") - before
    most = torch.tensor([tensor_bytes() - held, loading, stepping], device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return most.tolist(), losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for option, default in (("ranks", 4), ("layers", 16)):
        parser.add_argument(f"--{option}", type=int, default=default)
    options = parser.parse_args()
    # Otherwise glibc keeps freed blocks, and the peak would be its own and not the contender's.
    with tempfile.TemporaryDirectory() as root, mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):
        write_model(f"{root}/tiny", 2, 64)
        count = write_model(f"{root}/model", options.layers, 768)
        print(f"{count:,} parameters on {options.ranks} ranks, in bytes per parameter\n")
        print(
            "| | tensors between steps | peak while loading | peak in a step | losses |\n|---|---|---|---|---|"
        )
        for name in CONTENDERS:
            figures, seen = shardwise.launch(footprint, options.ranks, name, root)
            cells = [
                *(f"{nbytes / count:.2f}" for nbytes in figures),
                ", ".join(f"{one:.3f}" for one in seen),
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
