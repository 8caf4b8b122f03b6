"""Trains a small Llama on long runs of bytes. Two ranks get the same batches, and each computes half of every sequence.

python examples/long_sequences.py [ENGINE]
"""

import itertools
import sys
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise


def make_engine(name):
    return shardwise.create_engine(name, context_parallel={"size": 2}, activation_checkpointing=True)


def train(engine, steps=20, length=1024):
    """Returns the model and each step's loss, which is the whole sequence's on both ranks."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
    model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9))
    text = torch.tensor(list("".join(topics.values()).encode())).unfold(0, length, length)
    losses = []
    for ids in itertools.islice(engine.prepare_loader(DataLoader(text, batch_size=1)), steps):
        loss = model(input_ids=ids, labels=ids).loss
        engine.backward(loss)
        engine.clip_grad_norm(optimizer, 1.0)
        engine.step(optimizer)
        engine.zero_grad(optimizer)
        losses.append(loss.item())
    return model, losses


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "fsdp"
    losses = shardwise.launch(lambda: train(make_engine(name))[1], 2)
    print(f"Loss: {losses[0]:.2f} at first, {losses[-1]:.2f} at last")
