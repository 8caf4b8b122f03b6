"""Trains a small BERT on masked bytes, with fp16, accumulation by masked tokens, and clipping.

python examples/bert_masked_lm.py [ENGINE]
"""

import itertools
import sys
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForMaskedLM

import shardwise

MASK = 256


def make_engine(name):
    by_size = {"min_num_params": 4000} if name == "fsdp" else {}
    return shardwise.create_engine(name, precision="fp16", scaler={"init_scale": 1024}, **by_size)


def masked_text():
    text = torch.tensor(list("".join(topics.values()).encode()[:40_000])).unfold(0, 16, 16)
    hidden = torch.rand(text.shape, generator=torch.Generator().manual_seed(0)) < 0.15
    return TensorDataset(text.masked_fill(hidden, MASK), text.masked_fill(~hidden, -100))


def train(engine, steps=30, batch_size=4):
    """Returns the model and this rank's last loss of each step."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = BertForMaskedLM(
        BertConfig(vocab_size=MASK + 1, **sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    )
    model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9))
    batches = iter(engine.prepare_loader(DataLoader(masked_text(), batch_size=batch_size)))
    losses = []
    for _ in range(steps):
        microbatches = itertools.islice(batches, 2)
        for inputs, labels in engine.accumulate(microbatches, weight=lambda batch: (batch[1] != -100).sum()):
            with engine.autocast():
                loss = model(input_ids=inputs, labels=labels).loss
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
