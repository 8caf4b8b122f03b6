"""Fine-tunes distilgpt2, whose embedding and head are tied, whole or through LoRA, and samples between steps.

python examples/finetune_gpt2.py [ENGINE] [--lora]
"""

import sys
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise

CHECKPOINT = "distilbert/distilgpt2"


def build(lora):
    # Without dropout, a run can be compared with one process's weight for weight.
    model = AutoModelForCausalLM.from_pretrained(
        CHECKPOINT, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
    ).train()
    if lora:
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, torch.optim.SGD(trainable, lr=0.1 if lora else 0.01, momentum=0.9)


def train(engine, lora=False, steps=4, batch_size=1):
    """Returns the model and the text that it wrote after each step."""
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    tokens = tokenizer(topics["class"][:2500], return_tensors="pt").input_ids[0]
    loader = engine.prepare_loader(DataLoader(tokens.unfold(0, 16, 16), batch_size=batch_size))
    prompt = tokenizer("A class definition", return_tensors="pt").to(engine.device)
    model, optimizer = engine.prepare(*build(lora))
    samples = []
    for _, batch in zip(range(steps), loader, strict=False):
        with engine.autocast():
            loss = model(input_ids=batch, labels=batch).loss
        engine.backward(loss)
        engine.clip_grad_norm(optimizer, 1.0)
        engine.step(optimizer)
        engine.zero_grad(optimizer)
        # All ranks generate together, since under fsdp each holds a part of the weights.
        written = model.generate(
            **prompt, max_new_tokens=2, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        samples.append(tokenizer.decode(written[0]))
    return model, samples


if __name__ == "__main__":
    name = next((argument for argument in sys.argv[1:] if argument != "--lora"), "fsdp")
    lora = "--lora" in sys.argv
    print(*shardwise.launch(lambda: train(shardwise.create_engine(name), lora)[1], 2), sep="\n")
