"""Predictions against what real ranks allocate and send. SHARDWISE_MEASURE_ALL=1 adds more runs of distilgpt2."""

import dataclasses
import gc
import os
import sys

import pytest
import torch
from torch import nn

import shardwise
from shardwise import demo
from tests.engines.planning.measuring import DEMO, DISTILGPT2, WIDE, language_model, measure

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's TCP counters")

DATA_PARALLEL = ["ddp", "oss", "sharded_ddp", "fsdp"]
#: Each run touches gigabytes, so all eight run only on request.
DISTILGPT2_RUNS = [(2, "sharded_ddp"), (4, "fsdp")]
if os.environ.get("SHARDWISE_MEASURE_ALL"):
    DISTILGPT2_RUNS = [(size, name) for size in (2, 4) for name in DATA_PARALLEL]


def compare(ranks, task, size, names, **options):
    """By engine, the predicted over the measured figure of the fullest rank: for memory, and for traffic."""
    planned = task.plan(size, **options)
    memory, traffic = {}, {}
    for name in names:
        peaks, sent = zip(*ranks(size).run(measure, task, name, options, seconds=170), strict=True)
        memory[name], traffic[name] = (
            planned[name].peak_bytes / max(peaks),
            planned[name].sent_bytes / max(*sent, 1),
        )
    return memory, traffic


def assert_within_a_tenth(ratios):
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.1)


@pytest.mark.parametrize("size", [2, 4])
def test_the_demo_peaks_as_predicted(ranks, size):
    assert_within_a_tenth(compare(ranks, DEMO, size, [*DATA_PARALLEL, "pipeline"])[0])


@pytest.mark.scripts
@pytest.mark.parametrize(("size", "name"), DISTILGPT2_RUNS)
def test_distilgpt2_peaks_as_predicted(ranks, size, name):
    assert_within_a_tenth(compare(ranks, DISTILGPT2, size, [name])[0])


def test_ranks_send_what_is_predicted_and_hold_the_buffers_for_it(ranks):
    memory, traffic = compare(ranks, WIDE, 4, DATA_PARALLEL, transport="network")
    assert_within_a_tenth(memory)
    assert traffic == pytest.approx(dict.fromkeys(traffic, 1), abs=0.02)


def test_a_pipeline_sends_what_is_predicted(ranks):
    assert_within_a_tenth(compare(ranks, DEMO, 2, ["pipeline"], schedule="gpipe")[1])


@pytest.mark.parametrize(
    ("task", "size", "name", "options"),
    [
        (DEMO, 2, "sharded_ddp", {"activation_checkpointing": True}),
        (DEMO, 2, "fsdp", {"activation_checkpointing": True, "forward_prefetch": True}),
        (WIDE, 2, "oss", {"precision": "bf16", "reduce_dtype": "bf16", "bucket_mb": 0.3}),
        (WIDE, 2, "fsdp", {"precision": "bf16", "param_dtype": "bf16"}),
        (WIDE, 2, "fsdp", {"sharding": "grad_op", "wrap": ["Linear"]}),
        (WIDE, 4, "fsdp", {"sharding": "hybrid", "shard_size": 2}),
        (DEMO, 2, "pipeline", {"schedule": "interleaved", "checkpoint": "always"}),
        (DEMO, 2, "pipeline", {"schedule": "zero_bubble"}),
        (WIDE, 4, "pipeline", {"stages": 2}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value if isinstance(value, str) else "",
)
def test_options_change_the_peak_as_predicted(ranks, task, size, name, options):
    assert_within_a_tenth(compare(ranks, task, size, [name], **options)[0])


def test_master_weights_cost_as_predicted(ranks):
    narrow = {"precision": "bf16", "master_weights": True}
    assert_within_a_tenth(compare(ranks, WIDE, 2, [*DATA_PARALLEL, "pipeline"], **narrow)[0])


@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16", "master_weights": True}], ids=["fp32", "masters"]
)
def test_microbatches_cost_as_predicted(ranks, options):
    task = dataclasses.replace(WIDE, microbatches=3)
    assert_within_a_tenth(compare(ranks, task, 2, DATA_PARALLEL, **options)[0])


def half_frozen():
    model = WIDE.model()
    model[:3].requires_grad_(False)
    return model


def test_frozen_layers_cost_as_predicted(ranks):
    task = dataclasses.replace(WIDE, model=half_frozen)
    assert_within_a_tenth(compare(ranks, task, 2, ["sharded_ddp", "fsdp"])[0])


def test_an_optimizer_that_needs_whole_tensors_costs_as_predicted(ranks):
    task = dataclasses.replace(WIDE, optimizer=torch.optim.Adafactor)
    assert_within_a_tenth(compare(ranks, task, 2, ["sharded_ddp", "fsdp"])[0])


def test_one_process_with_convolutions_peaks_as_predicted(ranks):
    def model():
        layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)) for _ in range(8)]
        return nn.Sequential(*(nn.Sequential(*layer) for layer in layers))

    def batch(rows):
        return torch.randn(rows, 8, 16, 16), torch.randn(rows, 8, 16, 16)

    task = dataclasses.replace(DEMO, model=model, batch=batch, loss_fn=nn.functional.mse_loss)
    assert_within_a_tenth(compare(ranks, task, 1, ["single"])[0])


def test_a_chunked_loss_peaks_as_predicted(ranks):
    task = language_model("llama", 256, vocab_size=4096)
    assert task.plan(2, chunked_loss=True)["fsdp"].peak_bytes < 0.7 * task.plan(2)["fsdp"].peak_bytes
    assert_within_a_tenth(compare(ranks, task, 2, ["sharded_ddp", "fsdp"], chunked_loss=True)[0])


@pytest.mark.parametrize(("kind", "name"), [("nf4", "fsdp"), ("int8", "ddp")])
@pytest.mark.scripts
def test_a_quantized_base_peaks_as_predicted(ranks, kind, name):
    pytest.importorskip("bitsandbytes")
    task = language_model(
        "llama", 32, quantize=kind, hidden_size=128, intermediate_size=256, num_hidden_layers=8
    )
    assert_within_a_tenth(compare(ranks, task, 2, [name])[0])


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
@pytest.mark.scripts
def test_an_optimizer_of_8_bits_peaks_as_predicted(ranks, name):
    optimizer = pytest.importorskip("bitsandbytes").optim.AdamW8bit
    task = language_model("llama", 4, hidden_size=128, intermediate_size=128, num_hidden_layers=8)
    task = dataclasses.replace(task, optimizer=optimizer)
    assert "could not be tried" not in str(task.plan(2))
    assert_within_a_tenth(compare(ranks, task, 2, [name])[0])


@pytest.mark.parametrize(
    ("size", "name", "options"),
    [(2, "ddp", {}), pytest.param(4, "fsdp", {"activation_checkpointing": True}, marks=pytest.mark.scripts)],
)
def test_a_slice_of_the_sequence_peaks_and_sends_as_predicted(ranks, size, name, options):
    options = options | {"context_parallel": {"size": size}, "transport": "network"}
    for ratios in compare(ranks, language_model("llama", 1024), size, [name], **options):
        assert_within_a_tenth(ratios)


@pytest.mark.parametrize(("size", "name"), [(2, "ddp"), pytest.param(4, "fsdp", marks=pytest.mark.scripts)])
def test_a_share_of_the_experts_peaks_and_sends_as_predicted(ranks, size, name):
    task = language_model("mixtral", 128, intermediate_size=256, num_local_experts=8)
    for ratios in compare(ranks, task, size, [name], expert_parallel={"size": 2}, transport="network"):
        assert_within_a_tenth(ratios)


@pytest.mark.scripts
def test_split_layers_hold_what_is_predicted(ranks):
    task = language_model("llama", 4, hidden_size=128, intermediate_size=512)
    assert_within_a_tenth(compare(ranks, task, 2, ["ddp"], tensor_parallel={"size": 2})[0])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", ["oss", "sharded_ddp", "fsdp"])
def test_offload_leaves_on_the_gpu_and_puts_on_the_host_what_is_predicted(ranks, name):
    options = {
        "device": "cuda",
        "cpu_offload": True,
        "precision": "bf16",
        "master_weights": True,
        "bucket_mb": 0.1,
    }
    task = dataclasses.replace(WIDE, model=lambda: demo.gpt(12, 128, 4, 8))

    def on_rank():
        gc.collect()
        before = torch.cuda.memory_allocated()
        with shardwise.create_engine(name, **options) as engine:
            model = task.model()
            model, optimizer = engine.prepare(model, task.optimizer(model.parameters()))
            for _ in range(3):
                torch.cuda.reset_peak_memory_stats()
                engine.forward_backward(model, *(one.cuda() for one in task.batch(task.rows)), task.loss_fn)
                engine.step(optimizer)
                engine.zero_grad(optimizer)
            held = engine.report().bytes
            return held["peak"] - before, held["offloaded"]

    # One rank, since the stand-in for NCCL keeps copies of what is in flight.
    planned, (peak, offloaded) = task.plan(1, **options)[name], ranks(1, "nccl").run(on_rank)[0]
    assert_within_a_tenth({"peak": planned.peak_bytes / peak, "host": planned.offloaded_bytes / offloaded})
