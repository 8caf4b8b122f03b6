"""What real ranks allocate and send in a step, read from torch's allocator and the kernel's TCP counters."""

import contextlib
import dataclasses
import gc
import os
import socket
import stat
import struct
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.autograd import profiler

import shardwise
from shardwise import demo
from shardwise.engines.sharding.shards import local


@dataclasses.dataclass
class Task:
    model: Callable
    #: From a number of rows to (inputs, targets).
    batch: Callable
    loss_fn: Callable
    rows: int
    optimizer: Callable = torch.optim.AdamW
    microbatches: int = 1
    #: Gives a prepared model on the meta device its weights.
    fill: Callable | None = None

    def plan(self, size, **options):
        with torch.device("meta"):
            model = self.model()
        step = {"batch": self.batch(self.rows), "loss_fn": self.loss_fn, "microbatches": self.microbatches}
        return shardwise.plan(
            model, self.optimizer(model.parameters()), world_size=size, **step, **{"device": "cpu"} | options
        )


def tokens(length):
    return lambda rows: (torch.randint(256, (rows, length)), torch.randint(256, (rows, length)))


def distilgpt2():
    """The architecture of distilbert/distilgpt2. Memory does not depend on the values of its weights."""
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config(n_layer=6))
    if torch.get_default_device().type != "meta":
        for parameter in model.parameters():
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(torch.full(parameter.shape, 0.01)))
    return model


def language_model(architecture, length, quantize=None, **sizes):
    """A small one of transformers, on one sequence for each rank. A quantized one gets adapters."""
    from tests.engines.pretrained.models import build

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 256} | sizes
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}

    def model():
        device = torch.get_default_device()
        if quantize is None:
            return build(architecture, device=device, **sizes)
        import peft

        base = shardwise.engines.pretrained.quantize(build(architecture, device="meta", **sizes), quantize)
        return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))

    def batch(rows):
        ids = torch.randint(3, 256, (rows, length), generator=torch.Generator().manual_seed(0))
        return {"input_ids": ids, "labels": ids}, None

    def fill(engine, prepared):
        with tempfile.TemporaryDirectory() as folder:
            folder = engine.broadcast(folder)
            if engine.rank == 0:
                build(architecture, **sizes).save_pretrained(folder)
            engine.barrier()
            engine.load(folder, model=prepared)
            engine.barrier()

    return Task(model, batch, lambda output, _: output.loss, rows=1, fill=quantize and fill)


DEMO = Task(lambda: demo.gpt(3, 96, 4, 64), tokens(64), demo.next_byte_loss, rows=6)
#: Its state outweighs its activations, so that a wrong layout shows.
WIDE = Task(lambda: demo.gpt(4, 128, 4, 8), tokens(8), demo.next_byte_loss, rows=2)
DISTILGPT2 = Task(distilgpt2, tokens(16), lambda out, y: demo.next_byte_loss(out.logits, y), rows=1)


def measure(task, name, options):
    """On a rank: the most bytes of tensors at any moment of the second step, and the bytes sent in it."""
    try:
        return _measure(task, name, options)
    finally:
        gc.collect()  # so that the next run's profiler does not see this one's tensors go


def _measure(task, name, options):
    with (
        profiler.profile(profile_memory=True, use_kineto=True) as profile,
        shardwise.create_engine(name, device="cpu", **options) as engine,
    ):
        model = task.model()
        model, optimizer = engine.prepare(model, task.optimizer(model.parameters()))
        if task.fill:
            task.fill(engine, model)
            gc.collect()
        weights = {(one := local(p).untyped_storage()).data_ptr(): one.nbytes() for p in model.parameters()}
        with profiler.record_function("prepared"):
            pass
        batch = task.batch(
            task.rows * (engine.world_size // engine.data_world_size if name == "pipeline" else 1)
        )
        torch.distributed.broadcast_object_list(batch := list(batch))
        for step in range(2):
            dist.barrier()
            sent = _sent_bytes()
            with profiler.record_function(f"step {step}"):
                for microbatch in engine.accumulate([batch] * task.microbatches):
                    engine.forward_backward(model, *microbatch, task.loss_fn)
                engine.step(optimizer)
                engine.zero_grad(optimizer)
            dist.barrier()
            sent = _sent_bytes() - sent
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    (last,) = (event for event in events if event.name() == "step 1")
    held = peak = 0
    for event in events:
        # Over the network, gloo's threads free the buffers of prepare's broadcast, unseen by the profiler.
        if event.name() == "prepared" and options.get("transport") == "network":
            held = sum(weights.values())
        elif event.name() == "[memory]":
            held += event.nbytes()
            if last.start_ns() <= event.start_ns() <= last.end_ns():
                peak = max(peak, held)
    return peak, sent


def _sent_bytes():
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as one:
                    info = one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                # Not the acknowledged bytes, which lag by up to a bucket.
                (queued,), (sent, again) = (
                    struct.unpack_from("I", info, 144),
                    struct.unpack_from("QQ", info, 200),
                )
                total += queued + sent - again
    return total
