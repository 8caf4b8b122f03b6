"""`ShardwiseTrainer` ends on the weights of a stock Trainer on one process with the combined batch."""

import functools

import pytest
import torch
from torch.nn import functional

import shardwise
from shardwise import ConfigError
from shardwise.plugins.transformers import ShardwiseTrainer, ShardwiseTrainerMixin
from tests.engines.pretrained.models import build, engine_of, saved, transformers
from tests.plugins.transformers.tuning import (
    Stream,
    assert_same,
    assert_tunes_as_one_process,
    collate,
    make,
    outcome,
    tune,
)


@pytest.mark.parametrize(
    ("architecture", "engine", "size"),
    [
        ("llama", "fsdp", 3),
        ("llama", "auto", 2),
        ("gpt2", "ddp", 3),
        ("gpt_neox", "oss", 2),
        ("mixtral", "fsdp", 2),
        ("mixtral", "sharded_ddp", 3),
        ("bert", "sharded_ddp", 3),  # takes num_items_in_batch and ignores it
        ("t5", "fsdp", 3),
    ],
)
def test_weights_and_logs_are_those_of_one_process(ranks, tmp_path, architecture, engine, size):
    assert_tunes_as_one_process(ranks(size), engine, tmp_path, architecture)


def test_one_rank_draws_the_stock_trainers_dropout(tmp_path):
    model = functools.partial(build, "gpt2", resid_pdrop=0.3)
    assert_same(tune("single", tmp_path, model), tune(None, tmp_path, model))


@pytest.mark.parametrize(
    "args",
    [
        {"gradient_checkpointing": True, "max_grad_norm": 0, "lr_scheduler_type": "cosine"},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"label_smoothing_factor": 0.1, "dataloader_drop_last": True, "data_seed": 3},
        {"train_sampling_strategy": "group_by_length", "average_tokens_across_devices": False},
    ],
    ids=lambda args: list(args)[-1],
)
def test_arguments_mean_what_they_do_on_one_process(ranks, tmp_path, args):
    assert_tunes_as_one_process(ranks(2), "fsdp", tmp_path, args=args)


def test_the_default_optimizer_and_one_that_is_passed_in(ranks, tmp_path):
    adam = {"optimizer_cls_and_kwargs": None, "args": {"learning_rate": 1e-3, "adam_epsilon": 1e-4}}
    assert_tunes_as_one_process(ranks(3), "fsdp", tmp_path, **adam)

    def job(engine):
        model = build("llama")
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        pair = optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return tune(engine, tmp_path, lambda: model, optimizers=pair, optimizer_cls_and_kwargs=None)

    assert_same(ranks(2).run(job, "fsdp")[0], job(None))


def test_a_stream_is_dealt_out_and_read_again(ranks, tmp_path):
    assert_tunes_as_one_process(
        ranks(3), "sharded_ddp", tmp_path, train_dataset=Stream(), args={"max_steps": 5}
    )


def test_a_fillers_tokens_are_not_counted_and_its_rank_still_is(ranks, tmp_path):
    def job(engine):
        trainer = make(
            engine, tmp_path, args={"include_num_input_tokens_seen": "non_padding", "max_steps": 2}
        )
        gathered = []

        class Gather(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                gathered.append(len(trainer.accelerator.gather(torch.ones(1))))

        trainer.add_callback(Gather)
        trainer.train()
        return trainer.state.num_input_tokens_seen, gathered

    assert ranks(3).run(job, "ddp") == [(job(None)[0], [3, 3])] * 3


def test_split_batches_takes_the_combined_size(ranks, tmp_path):
    args = {"per_device_train_batch_size": 6, "accelerator_config": {"split_batches": True}}
    assert_tunes_as_one_process(ranks(3), "ddp", tmp_path, args=args)


class MeanOverSamples(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(input_ids=inputs["input_ids"]).logits
        return logits[:, 0].square().mean()


class OursOverSamples(ShardwiseTrainerMixin, MeanOverSamples):
    def loss_weight(self, inputs):
        return None


def with_class_weights(outputs, labels, num_items_in_batch):
    weights = torch.linspace(0.1, 3, outputs.logits.shape[-1])
    return functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), weights) / 2


def own_step(self, model, inputs, num_items_in_batch=None):
    loss = model(**inputs, num_items_in_batch=num_items_in_batch).loss
    self.accelerator.backward(loss)
    return loss.detach()


def test_a_subclass_with_its_own_loss_or_step(ranks, tmp_path):
    assert_tunes_as_one_process(ranks(3), "fsdp", tmp_path, kinds=(MeanOverSamples, OursOverSamples))
    assert_tunes_as_one_process(ranks(3), "ddp", tmp_path, compute_loss_func=with_class_weights)

    def job(engine):
        bases = transformers.Trainer, ShardwiseTrainer
        return tune(
            engine, tmp_path, kinds=[type("Own", (base,), {"training_step": own_step}) for base in bases]
        )

    assert_same(ranks(3).run(job, "sharded_ddp")[0], job(None))


def test_a_model_that_was_loaded_into_shards_trains_with_lora(ranks, tmp_path):
    peft = pytest.importorskip("peft")

    def adapted(base):
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))

    expected = adapted(saved("llama", tmp_path / "base"))
    expected.save_pretrained(tmp_path / "adapter")

    def job():
        engine = shardwise.create_engine("fsdp", device="cpu", timeout=60)
        model = engine.prepare(adapted(build("llama", device="meta")))
        engine.load(tmp_path / "base", model=model)
        engine.load(tmp_path / "adapter", model=model)
        return tune(engine, tmp_path, lambda: model, args={"gradient_checkpointing": True})

    assert_same(ranks(2).run(job)[0], tune(None, tmp_path, lambda: expected))


def test_a_second_train_goes_on_and_model_init_starts_anew(ranks, tmp_path):
    def job(engine, **parts):
        trainer = make(engine, tmp_path, args={"max_steps": 2}, **parts)
        trainer.train()
        trainer.train()
        return outcome(trainer)

    for parts in ({}, {"model_init": lambda: build("llama")}):
        assert_same(ranks(2).run(job, "fsdp", **parts)[0], job(None, **parts))


def test_a_callback_that_stops_one_rank_stops_all(ranks, tmp_path):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop |= (
                state.global_step == 3 and args.process_index == args.world_size - 1
            )

    assert_tunes_as_one_process(ranks(2), "sharded_ddp", tmp_path, callbacks=[Stop])


def test_the_engine_is_a_name_a_dict_a_file_or_an_engine(tmp_path):
    (tmp_path / "engine.yaml").write_text("engine:\n  name: oss\n  timeout: 7\n")
    made = shardwise.create_engine("oss", precision="bf16", timeout=7, device="cpu")
    for source in (
        {"name": "oss", "timeout": 7},
        tmp_path / "engine.yaml",
        str(tmp_path / "engine.yaml"),
        made,
    ):
        engine = make(source, tmp_path, args={"bf16": True}).engine
        assert (engine.name, engine.options.precision, engine.options.timeout) == ("oss", "bf16", 7)
    assert make("fsdp_bf16", tmp_path).accelerator.mixed_precision == "bf16"
    assert make(
        "ddp", tmp_path, args={"ddp_find_unused_parameters": True}
    ).engine.options.find_unused_parameters


@pytest.mark.parametrize(
    ("engine", "args", "message"),
    [
        ("pipeline", {}, "no rank runs the whole forward"),
        ("fsdpp", {}, "Did you mean 'fsdp'"),
        (3, {}, "takes a name, a dict"),
        ("ddp_fp16", {"bf16": True}, "ask for bf16, and the engine has precision='fp16'"),
        ("ddp", {"fsdp": True}, "fsdp= is set as well.* engine='fsdp'"),
        (
            "ddp",
            {"fsdp": "shard_grad_op offload"},
            "'name': 'fsdp', 'cpu_offload': True, 'sharding': 'grad_op'",
        ),
        ("ddp", {"save_on_each_node": True}, "all ranks share"),
    ],
)
def test_what_cannot_work_is_refused_at_once(tmp_path, engine, args, message):
    with pytest.raises(ConfigError, match=message):
        make(engine, tmp_path, args=args)


def test_deepspeed_is_refused_with_its_equivalent(tmp_path):
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    args.deepspeed = {"zero_optimization": {"stage": 1}}  # as an argument, it needs the package
    with pytest.raises(ConfigError, match=r"deepspeed= is set as well.* engine='oss'"):
        ShardwiseTrainer(build("llama"), args, collate, engine="fsdp")


def test_the_mixin_must_come_first():
    with pytest.raises(ConfigError, match="Put it first"):
        type("Backwards", (transformers.Seq2SeqTrainer, ShardwiseTrainerMixin), {})


@pytest.mark.parametrize(("first", "second"), [("fsdp", "fsdp"), ("sharded_ddp", "fsdp")])
def test_a_second_trainer_takes_the_model_over(ranks, tmp_path, first, second):
    def job(first, second):
        model = build("llama")
        make(first, tmp_path, lambda: model).train()
        return tune(second, tmp_path, lambda: model)

    assert_same(ranks(2).run(job, first, second)[0], job(None, None))


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_a_prepared_model_gets_new_tokens(ranks, tmp_path, name):
    def job(name):
        engine, model = name and engine_of(name), build("llama")
        if engine:
            engine.prepare(model)
        torch.manual_seed(1)
        model.resize_token_embeddings(41, mean_resizing=False)
        return tune(engine, tmp_path, lambda: model)

    assert_same(ranks(2).run(job, name)[0], job(None))
