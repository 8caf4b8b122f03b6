"""Trains a small Mixtral whose experts are spread over two ranks, and exports it for transformers.

python examples/mixture_of_experts.py [ENGINE] [FOLDER]
"""

import sys

import torch
from torch.utils.data import DataLoader
from transformers import MixtralConfig, MixtralForCausalLM

import shardwise
from shardwise.plugins.transformers import save_pretrained

TEXT = b"Each rank keeps its own experts, and the tokens travel to them. "
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_local_experts": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 256}


def train(engine, epochs=25, batch_size=16):
    torch.manual_seed(0)
    model = MixtralForCausalLM(MixtralConfig(**SIZES))
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    windows = torch.tensor(list(TEXT * 2)).unfold(0, 32, 1)[: len(TEXT)]
    loader = engine.prepare_loader(DataLoader(windows, batch_size=batch_size, shuffle=True))

    for _ in range(epochs):
        for tokens in loader:
            # With the router's logits, the loss includes the balancing loss of the whole batch.
            engine.backward(model(tokens, labels=tokens, output_router_logits=True).loss)
            engine.clip_grad_norm(optimizer, 1.0)
            engine.step(optimizer)
            engine.zero_grad(optimizer)

    written = model.eval().generate(windows[:1, :9].to(engine.device), max_new_tokens=22, do_sample=False)
    return model, bytes(written[0].tolist()).decode(errors="replace")


def main(name="fsdp", folder=None):
    engine = shardwise.create_engine(name, expert_parallel={"size": 2})
    model, text = train(engine)
    if folder is not None:
        save_pretrained(engine, model, folder)
    return text


if __name__ == "__main__":
    print(shardwise.launch(main, 2, *sys.argv[1:]))
