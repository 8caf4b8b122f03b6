"""One small fine-tuning, run by a stock Trainer on one process or by ours on several ranks."""

import pytest
import torch

from tests.engines.pretrained.models import VOCABULARY, build, transformers

pytest.importorskip("accelerate")
transformers.logging.disable_progress_bar()

from shardwise.plugins.transformers import ShardwiseTrainer  # noqa: E402

COMBINED_BATCH = 6


def rows(count, seed=0):
    """Of unequal lengths. Some have no target at all."""
    generator = torch.Generator().manual_seed(seed)
    made = []
    for number in range(count):
        tokens = torch.randint(3, VOCABULARY, (3 + number * 5 % 7,), generator=generator).tolist()
        made.append({"input_ids": tokens, "labels": [-100] * len(tokens) if number % 7 == 3 else tokens})
    return made


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count=19):
        self.count = count

    def __iter__(self):
        return iter(rows(self.count))


def collate(samples):
    def padded(key, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(one[key]) for one in samples], True, value)

    tokens = padded("input_ids", 0)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": padded("labels", -100)}


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    settings = {
        "use_cpu": True,
        "per_device_train_batch_size": COMBINED_BATCH // ranks,
        "per_device_eval_batch_size": COMBINED_BATCH // ranks,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.1,
        "weight_decay": 0.01,
        "warmup_steps": 1,
        "max_grad_norm": 1.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
        "ddp_timeout": 60,
    }
    return kind(output_dir=str(folder), **settings | changes)


def sgd(learning_rate=0.1):
    return torch.optim.SGD, {"lr": learning_rate, "momentum": 0.9}


def make(engine, folder, model="llama", kinds=(transformers.Trainer, ShardwiseTrainer), args=None, **parts):
    """With no engine, the stock one. 19 samples end an epoch on a batch of one, so some ranks have none."""
    parts = {"train_dataset": rows(19), "data_collator": collate} | parts
    optimizer = parts.pop("optimizer_cls_and_kwargs", sgd())
    if engine is not None:
        parts["engine"] = engine
    if "model_init" not in parts:
        parts["model"] = build(model) if isinstance(model, str) else model()
    trainer = kinds[engine is not None](args=arguments(folder, **args or {}), **parts)
    trainer.optimizer_cls_and_kwargs = optimizer
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def outcome(trainer):
    """The weights, and the logged losses and norms. It closes the engine."""
    logs = [[line["loss"], line["grad_norm"]] for line in trainer.state.log_history if "loss" in line]
    if not hasattr(trainer, "engine"):
        return trainer.model.state_dict(), logs
    with trainer.engine as engine:
        return engine.full_state_dict(trainer.model), logs


def tune(engine, folder, *args, resume=None, **kwargs):
    trainer = make(engine, folder, *args, **kwargs)
    trainer.train(resume_from_checkpoint=resume)
    return outcome(trainer)


def assert_same(actual, expected, tolerance=2e-6):
    torch.testing.assert_close(dict(actual[0]), dict(expected[0]), rtol=0, atol=tolerance)
    torch.testing.assert_close(actual[1], expected[1], rtol=10 * tolerance, atol=0)


def assert_tunes_as_one_process(pool, engine, folder, *args, tolerance=2e-6, **kwargs):
    expected = tune(None, folder / "stock", *args, **kwargs)
    assert_same(pool.run(tune, engine, folder / "ours", *args, **kwargs)[0], expected, tolerance)
