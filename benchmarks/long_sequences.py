"""Peak memory against sequence length under context parallelism: python -m benchmarks.long_sequences

Each figure is from processes of its own: as many as the group's size, which train on one sequence.
"""

import argparse
import gc
import os
import pathlib
from unittest import mock

import torch
import transformers

import shardwise
from benchmarks import measure
from benchmarks.run import table

LLAMA = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}


def peaks(size, lengths, recomputes):
    """For each length, the MiB by which a step raises the memory of the rank that needs most."""
    device = measure.start_rank()
    engine = shardwise.create_engine(
        "fsdp", context_parallel={"size": size}, activation_checkpointing=recomputes
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, use_cache=False))
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
    found = []
    for length in [64, *lengths]:  # the first step loads code and makes the optimizer's state
        ids = torch.randint(LLAMA["vocab_size"], (1, length), device=device)
        gc.collect()
        before = measure._memory(device, "VmRSS")
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        else:
            pathlib.Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
        engine.backward(model(ids, labels=ids).loss)
        engine.step(optimizer)
        engine.zero_grad(optimizer)
        found.append(max(engine.all_gather_object(measure._memory(device, "VmHWM") - before)) / 2**20)
    return found[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096, 8192])
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--activation-checkpointing", action="store_true")
    arguments = parser.parse_args()
    # Otherwise glibc keeps freed blocks, and the peak would be its own.
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):
        columns = [
            shardwise.launch(peaks, size, size, arguments.lengths, arguments.activation_checkpointing)
            for size in arguments.sizes
        ]
    rows = [
        [length, *(f"{peak:.0f} ({peak / row[0]:.2f})" for peak in row)]
        for length, *row in zip(arguments.lengths, *columns, strict=True)
    ]
    table(["tokens", *(f"size {size}: MiB (share)" for size in arguments.sizes)], rows)


if __name__ == "__main__":
    main()
