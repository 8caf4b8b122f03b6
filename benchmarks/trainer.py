"""A step of `ShardwiseTrainer` with `sharded_ddp`, beside one of the stock Trainer under torch's DDP.

python -m benchmarks.trainer [--ranks 2] [--rounds 7] [--layers 12]
"""

import argparse
import itertools
import os
import statistics
import tempfile

import torch
import transformers

import shardwise
from benchmarks.measure import WARM_UP_STEPS, now, ratio, start_rank
from shardwise.plugins.transformers import ShardwiseTrainer

STEPS, TOKENS = WARM_UP_STEPS + 5, 64
STOCK = "Trainer, DDP"
CONTENDERS = {
    STOCK: None,
    "ShardwiseTrainer, sharded_ddp": {"name": "sharded_ddp"},
    "ShardwiseTrainer, sharded_ddp, network": {"name": "sharded_ddp", "transport": "network"},
}


class Clock(transformers.TrainerCallback):
    def __init__(self, device):
        self.device, self.marks = device, []

    def on_step_end(self, *_, **__):
        self.marks.append(now(self.device))


def step_times(rounds, layers):
    """By label, each round's median seconds from one step to the next. A round is one short run of each."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    device, times = start_rank(), {label: [] for label in CONTENDERS}
    for _, (label, engine) in itertools.product(range(rounds), CONTENDERS.items()):
        marks = _run(engine, layers, device)[WARM_UP_STEPS - 1 :]
        times[label].append(statistics.median(after - before for before, after in itertools.pairwise(marks)))
    return times


def _run(engine, layers, device):
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=layers,
        num_attention_heads=8,
    )
    torch.manual_seed(0)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (1000, TOKENS))]
    clock = Clock(device)
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            use_cpu=device.type == "cpu",
            per_device_train_batch_size=1,
            max_steps=STEPS,
            save_strategy="no",
            disable_tqdm=True,
            ddp_find_unused_parameters=False,  # DDP's faster way
        )
        parts = {"model": transformers.LlamaForCausalLM(config), "args": args, "train_dataset": rows}
        trainer = (
            transformers.Trainer(**parts) if engine is None else ShardwiseTrainer(**parts, engine=engine)
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(clock)
        trainer.train()
    if engine is None:
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    else:
        trainer.engine.close()
    return clock.marks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for option, default in (("ranks", 2), ("rounds", 7), ("layers", 12)):
        parser.add_argument(f"--{option}", type=int, default=default)
    options = parser.parse_args()
    measured = shardwise.launch(step_times, options.ranks, options.rounds, options.layers)
    print("| | ms a step | over the stock Trainer's |\n|---|---|---|")
    for name, seconds in measured.items():
        print(f"| {name} | {1000 * statistics.median(seconds):.0f} | {ratio(measured, name, STOCK):.2f} |")
