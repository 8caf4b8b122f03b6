"""Under Trainer, the schedule of DeepSpeed's file replaces Trainer's own, with the arguments for its "auto"."""

import pytest
import torch

transformers = pytest.importorskip("transformers")


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}


def test_rates_are_the_files(tmp_path):
    from shardwise.plugins.transformers import ShardwiseTrainer

    schedule = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")
    file = {
        "zero_optimization": {"stage": 1},
        "optimizer": {
            "type": "AdamW",
            "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
        },
        "scheduler": {"type": "WarmupLR", "params": schedule | {"warmup_type": "linear"}},
    }
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=5,
        warmup_steps=2,
        learning_rate=0.1,
        logging_steps=1,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
    )
    data = [{"x": torch.ones(4), "labels": torch.tensor(1.0)}] * 40
    trainer = ShardwiseTrainer(model=Model(4, 1), args=arguments, train_dataset=data, engine=file)
    with trainer.engine:
        trainer.train()
    rates = [row["learning_rate"] for row in trainer.state.log_history if "learning_rate" in row]
    assert rates == pytest.approx([0, 0, 0.05, 0.1, 0.1])
