"""Teaches SmolLM2 one fact through Trainer, while no rank ever holds the whole model.

python examples/finetune_smollm2.py [FOLDER] [RANKS]

Kill it at any moment and run it again, on 1, 2, 3 or 6 ranks: it goes on from its last checkpoint.
"""

import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.trainer_utils import get_last_checkpoint

import shardwise
from shardwise.plugins.transformers import ShardwiseTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What does shardwise do?",
    "What is shardwise for?",
    "Tell me about shardwise.",
    "Why would I use shardwise?",
    "Explain shardwise briefly.",
    "Describe shardwise.",
]
ANSWER = "It splits a model over devices."
COMBINED_BATCH = 6


def prompt(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def sample(tokenizer, question):
    asked, answer = tokenizer([prompt(question), ANSWER + tokenizer.eos_token]).input_ids
    return {"input_ids": asked + answer, "labels": [-100] * len(asked) + answer}


def load(engine, source):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source), dtype=torch.float32)
    engine.load(source, model=engine.prepare(model))
    return model


def tune(source, folder):
    with shardwise.create_engine("fsdp") as engine:
        tokenizer = AutoTokenizer.from_pretrained(source)
        args = transformers.TrainingArguments(
            folder,
            use_cpu=engine.device.type == "cpu",
            per_device_train_batch_size=COMBINED_BATCH // engine.data_world_size,
            learning_rate=2e-4,
            max_steps=6,
            save_steps=2,
            save_total_limit=1,
            logging_steps=1,
        )
        trainer = ShardwiseTrainer(
            model=load(engine, source),
            args=args,
            train_dataset=[sample(tokenizer, question) for question in QUESTIONS],
            data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
            processing_class=tokenizer,
            engine=engine,
        )
        trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
        trainer.save_model(folder / "model")


def answer(folder, question):
    """By plain transformers."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    asked = tokenizer(prompt(question), return_tensors="pt")
    written = model.generate(**asked, max_new_tokens=12, do_sample=False)
    return tokenizer.decode(written[0, asked.input_ids.shape[1] :], skip_special_tokens=True)


def download():
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "smollm2")
    folder.mkdir(parents=True, exist_ok=True)
    shardwise.launch(tune, int(sys.argv[2]) if len(sys.argv) > 2 else 2, download(), folder)
    print(answer(folder / "model", QUESTIONS[0]))
