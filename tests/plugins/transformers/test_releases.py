"""Train, save and resume, in a few cases that hold for every release of transformers in the range. CI runs them on
the oldest too."""

import functools

import pytest
import torch

from tests.engines.pretrained.models import assert_same_state, auto_class, build, engine_of, outputs, saved
from tests.plugins.transformers.tuning import assert_same, rows, tune


@pytest.mark.parametrize(
    ("first", "second"), [("fsdp", "sharded_ddp"), (None, "fsdp")], ids=["ours", "stock"]
)
def test_a_run_trains_saves_and_resumes_to_the_stock_trainers_weights(ranks, tmp_path, first, second):
    args = {"save_strategy": "steps", "save_steps": 1, "max_steps": 5}
    # Of one length, because releases differ in how they count the targets of a batch.
    data = [row for row in rows(217) if len(row["input_ids"]) == 8]
    run = functools.partial(tune, train_dataset=data, args=args)
    expected = run(None, tmp_path / "None")
    if first is not None:
        assert_same(ranks(2).run(run, first, tmp_path / first)[0], expected)
    for step in (2, 3):
        resume = tmp_path / str(first) / f"checkpoint-{step}"
        assert_same(ranks(2).run(run, second, tmp_path / "on", resume=resume)[0], expected)
    assert_same_state(
        auto_class("llama").from_pretrained(tmp_path / "on/checkpoint-5").state_dict(), expected[0], 2e-6
    )


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "t5", "bert", "mixtral"])
def test_a_folder_loads_into_shards_and_is_saved_as_from_pretrained_reads_it(ranks, tmp_path, architecture):
    from shardwise.plugins.transformers import save_pretrained

    def job():
        with engine_of("fsdp") as engine:
            model = engine.prepare(build(architecture, device="meta"))
            engine.load(tmp_path / "in", model=model)
            save_pretrained(engine, model, tmp_path / "out")
            return outputs(model)

    expected = (original := saved(architecture, tmp_path / "in")).state_dict()
    torch.testing.assert_close(ranks(2).run(job)[0], outputs(original))
    assert_same_state(auto_class(architecture).from_pretrained(tmp_path / "out").state_dict(), expected)
    sizes = [(tmp_path / side / "model.safetensors").stat().st_size for side in ("in", "out")]
    assert sizes[1] == pytest.approx(sizes[0], abs=64)
