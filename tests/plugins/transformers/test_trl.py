"""TRL's trainers, through the mixin, end where they do on one process."""

import pytest

from shardwise.plugins.transformers import ShardwiseTrainerMixin
from tests.engines.pretrained.models import VOCABULARY, build, transformers
from tests.plugins.transformers.tuning import arguments, assert_same, outcome, rows, sgd

trl, peft, datasets, tokenizers = map(pytest.importorskip, ("trl", "peft", "datasets", "tokenizers"))
datasets.disable_progress_bars()


class Tuner(ShardwiseTrainerMixin, trl.SFTTrainer):
    pass


class Aligner(ShardwiseTrainerMixin, trl.DPOTrainer):
    pass


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n:02}": n for n in range(VOCABULARY)}, "w01")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w00", eos_token="w02")


def texts(seed):
    return ["".join(f" w{token:02}" for token in row["input_ids"]) for row in rows(19, seed)]


def run(kind, engine, args, data, resume=None, **parts):
    parts |= {} if engine is None else {"engine": engine}
    trainer = kind(
        model=build("llama"),
        args=args,
        train_dataset=data,
        eval_dataset=data.select(range(7)),
        processing_class=tokenizer(),
        **parts,
    )
    trainer.optimizer_cls_and_kwargs = sgd()
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.evaluate()["eval_loss"], outcome(trainer)


def assert_same_run(actual, expected):
    assert_same(actual[1], expected[1], 5e-6)
    assert actual[0] == pytest.approx(expected[0], rel=1e-5)


@pytest.mark.parametrize(("engine", "lora"), [("fsdp", False), ("sharded_ddp", True)])
def test_sft(ranks, tmp_path, engine, lora):
    def job(engine, resume=None):
        args = arguments(
            tmp_path / str(engine), trl.SFTConfig, bf16=False, save_strategy="steps", save_steps=3
        )
        data = datasets.Dataset.from_dict({"prompt": texts(0), "completion": texts(1)[::-1]})
        adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]) if lora else None
        return run(Tuner if engine else trl.SFTTrainer, engine, args, data, resume, peft_config=adapter)

    expected = job(None)
    assert_same_run(ranks(3).run(job, engine)[0], expected)
    assert_same_run(ranks(3).run(job, engine, tmp_path / engine / "checkpoint-3")[0], expected)


def test_sft_with_its_defaults_on_a_model_that_is_loaded_into_shards(ranks, tmp_path):
    build("llama").save_pretrained(tmp_path / "base")

    def job(engine):
        parts = {
            "args": arguments(tmp_path, trl.SFTConfig, max_steps=2),  # bf16 and recomputation
            "train_dataset": datasets.Dataset.from_dict({"text": texts(0)}),
            "processing_class": tokenizer(),
            "optimizer_cls_and_kwargs": sgd(),
        }
        if engine is None:
            trainer = trl.SFTTrainer(build("llama"), **parts)
        else:
            trainer = Tuner(build("llama", device="meta"), **parts, engine=engine)
            trainer.engine.load(tmp_path / "base", model=trainer.engine.prepare(trainer.model))
        trainer.train()
        return outcome(trainer)

    assert_same(ranks(2).run(job, "fsdp")[0], job(None), 2e-3)


@pytest.mark.parametrize(
    ("engine", "reference"),
    [("fsdp", "model"), ("sharded_ddp", "model"), ("fsdp", "adapter off"), ("fsdp", "ahead")],
)
def test_dpo(ranks, tmp_path, engine, reference):
    pairs = {"prompt": texts(0), "chosen": texts(1)[::-1], "rejected": texts(2)}
    for name in (engine, "None"):  # TRL keeps what it computes ahead beside the data
        datasets.Dataset.from_dict(pairs).save_to_disk(tmp_path / name)

    def job(engine):
        args = arguments(tmp_path, trl.DPOConfig, bf16=False, precompute_ref_log_probs=reference == "ahead")
        parts = {
            "ref_model": build("llama", seed=1) if reference == "model" else None,
            "peft_config": peft.LoraConfig(target_modules=["v_proj"]) if reference == "adapter off" else None,
        }
        data = datasets.load_from_disk(tmp_path / str(engine))
        return run(Aligner if engine else trl.DPOTrainer, engine, args, data, **parts)

    assert_same_run(ranks(3).run(job, engine)[0], job(None))
