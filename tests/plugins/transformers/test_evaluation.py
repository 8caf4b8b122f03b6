"""Evaluation counts each sample once, and gives what a stock Trainer does on one process."""

import numpy
import pytest
import torch

from shardwise.plugins.transformers import ShardwiseTrainerMixin
from tests.engines.pretrained.models import build, transformers
from tests.plugins.transformers.tuning import Stream, make, rows


def hits(prediction):
    counted = prediction.label_ids != -100
    right = prediction.predictions.argmax(-1) == prediction.label_ids
    return {"samples": len(counted), "targets": counted.sum(), "hits": (right & counted).sum()}


def judged(metrics):
    return {key: value for key, value in metrics.items() if not key.endswith(("time", "second"))}


@pytest.mark.parametrize(
    ("architecture", "engine", "data"),
    [("llama", "fsdp", rows(13)), ("bert", "sharded_ddp", rows(10)), ("gpt2", "ddp", Stream())],
)
def test_evaluate_and_predict_before_any_training(ranks, tmp_path, architecture, engine, data):
    def job(engine):
        trainer = make(engine, tmp_path, architecture, eval_dataset=data, compute_metrics=hits)
        metrics, predicted = trainer.evaluate(), trainer.predict(data)
        return judged(metrics), predicted.predictions[predicted.label_ids != -100]

    expected, logits = job(None)
    assert expected["eval_samples"] == len(list(data))
    for metrics, own in ranks(3).run(job, engine):
        assert metrics == pytest.approx(expected, rel=1e-6)
        numpy.testing.assert_allclose(own, logits, atol=1e-6)


def test_metrics_by_the_batch_learn_of_the_last_one(ranks, tmp_path):
    def job(engine):
        seen = []

        def count(prediction, compute_result):
            seen.append((len(prediction.label_ids), compute_result))
            return {}

        args = {"batch_eval_metrics": True}
        make(engine, tmp_path, eval_dataset=rows(13), compute_metrics=count, args=args).evaluate()
        return seen

    assert ranks(2).run(job, "fsdp") == [[(6, False), (6, False), (1, True)]] * 2


def test_full_eval_in_bf16_leaves_the_weights_alone(ranks, tmp_path):
    def job(engine, narrow):
        trainer = make(engine, tmp_path, eval_dataset=rows(7), args={"bf16_full_eval": narrow})
        return trainer.evaluate()["eval_loss"], trainer.model.dtype

    (loss, dtype), (exact, _) = ranks(2).run(job, "fsdp", True)[0], job(None, False)
    assert 1e-6 < abs(loss - exact) < 1e-2
    assert dtype == torch.float32


class Translator(ShardwiseTrainerMixin, transformers.Seq2SeqTrainer):
    pass


def eager_to_stop():
    """Its sequences end at different steps, so that some ranks finish before the others."""
    model = build("t5", seed=3, initializer_factor=5.0)
    model.generation_config.update(eos_token_id=list(range(2, 12)), no_repeat_ngram_size=1)
    return model


@pytest.mark.parametrize("beams", [1, 2])
def test_seq2seq_generates_under_fsdp_between_steps(ranks, tmp_path, beams):
    def job(engine):
        args = {
            "kind": transformers.Seq2SeqTrainingArguments,
            "predict_with_generate": True,
            "generation_max_length": 8,
            "generation_num_beams": beams,
            "eval_strategy": "steps",
            "eval_steps": 1,
            "max_steps": 2,
            "learning_rate": 1e-4,
        }
        trainer = make(
            engine,
            tmp_path,
            eager_to_stop,
            (transformers.Seq2SeqTrainer, Translator),
            args,
            eval_dataset=rows(7),
            compute_metrics=lambda prediction: {"samples": len(prediction.predictions)},
        )
        trainer.train()
        written = torch.from_numpy(trainer.predict(rows(7)).predictions)
        # What follows a sequence's end is padding, whose amount depends on its batch.
        ended = ((written >= 2) & (written < 12)).cumsum(1) > 0
        samples = [line["eval_samples"] for line in trainer.state.log_history if "eval_samples" in line]
        return [row[~mask].tolist() for row, mask in zip(written, ended, strict=True)], samples

    expected = job(None)
    assert len(set(map(len, expected[0]))) > 1
    assert expected[1] == [7, 7]
    assert ranks(3).run(job, "fsdp") == [expected] * 3
