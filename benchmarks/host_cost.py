"""Counts what one step costs the host: operations, collectives and Python calls. It measures no time.

python -m benchmarks.host_cost [--json] [--blocks N] [CONTENDER ...]

The model is Llama-3-8B at 1/128 of its width, in bf16 with fp32 masters, on two CPU ranks. A step is forward, backward,
clipping and fused AdamW. Our engines decide as on GPUs, with their byte thresholds shrunk as the weights are.
"""

import argparse
import collections
import contextlib
import json
import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional

import shardwise
from benchmarks.run import table, target_table
from shardwise.engines.collectives.native import NativeCollectives
from shardwise.engines.data_parallel import layout
from shardwise.engines.data_parallel.sharded_buckets import SegmentBucket
from shardwise.engines.modules import master_gradients
from shardwise.engines.ranks import world

SCALE = 128
WIDTH, HIDDEN, VOCABULARY, HEAD = 4096 // SCALE, 14336 // SCALE, 128256 // SCALE, 1024 // SCALE
BUCKET_MB = 25 / SCALE**2
CONTENDERS = ["plain", "torch-ddp", "torch-fsdp2", "ddp", "oss", "sharded_ddp", "fsdp", "fsdp-unused"]
THRESHOLDS = ["_SMALLEST_BUCKET", "_ALONE_ON_GPU_FROM_BYTES"]
COUNTS = ["ops", "update_ops", "collectives", "control_rounds", "python_calls"]
#: Our count over FSDP2's, at most.
TARGETS = {"ops": 1.15, "collectives": 1.15, "python_calls": 0.5}
#: What launches no kernel, beside the operators that return a view.
BOOKKEEPING = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_", "detach_"),
    *("_unsafe_view", "result_type", "is_set_to", "is_pinned", "_has_compatible_shallow_copy_type"),
    *("item", "is_nonzero", "_local_scalar_dense", "record_stream"),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, width, bias=False) for width in (WIDTH, HEAD, HEAD))
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        normed = self.attention_norm(x)
        heads = [layer(normed).unflatten(2, (-1, HEAD)).transpose(1, 2) for layer in self.qkv]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def llama(blocks):
    torch.manual_seed(0)
    embedding, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
    return nn.Sequential(embedding, *(Block() for _ in range(blocks)), nn.RMSNorm(WIDTH), head)


def loss_of(model, tokens):
    return functional.cross_entropy(model(tokens)[0].float(), tokens[0])


@contextlib.contextmanager
def torchs(name, model, tokens):
    """Gives forward with backward, the update, and a function that tells the control rounds so far."""
    if name == "torch-fsdp2":
        for unit in [*model[1:-2], model]:
            fully_shard(unit, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    elif name == "torch-ddp":  # which has no masters, and so keeps fp32 weights
        model = nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=BUCKET_MB, gradient_as_bucket_view=True
        )
    else:
        model.to(torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def gradients():
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, tokens)
        loss.backward()

    def update():
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    yield gradients, update, lambda: 0


@contextlib.contextmanager
def deciding_as_on_gpus():
    """NCCL's collectives, which gloo carries here, and none of the shortcuts that only a CPU has."""
    scheme, largest, flat = layout.Scheme.of, layout.largest_bucket, master_gradients.flat_elements
    with (
        mock.patch.object(world, "connect", lambda *arguments, **_: NativeCollectives(*arguments)),
        mock.patch.object(
            layout.Scheme, "of", lambda *given, **named: scheme(*given, **named | {"on_gpu": True})
        ),
        mock.patch.object(layout, "largest_bucket", lambda scheme: largest(scheme) // SCALE**2),
        mock.patch.multiple(layout, **{name: getattr(layout, name) // SCALE**2 for name in THRESHOLDS}),
        mock.patch.object(
            master_gradients,
            "flat_elements",
            lambda total, on_gpu: flat(total * SCALE**2, on_gpu=True) // SCALE**2,
        ),
        mock.patch.object(SegmentBucket, "_as_flat", lambda *_: None),  # noqa: PT008  a mock's calls would count
    ):
        yield


@contextlib.contextmanager
def ours(name, model, tokens):
    name, _, variant = name.partition("-")
    options = {"precision": "bf16", "master_weights": True, "device": "cpu"}
    if name == "fsdp":
        options |= {"wrap": ["Block"], "forward_prefetch": True, "find_unused_parameters": bool(variant)}
    with deciding_as_on_gpus(), shardwise.create_engine(name, **options) as engine:
        model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))

        def gradients():
            with engine.autocast():
                loss = loss_of(model, tokens)
            engine.backward(loss)

        def update():
            engine.clip_grad_norm(optimizer, 1.0)
            engine.step(optimizer)
            engine.zero_grad(optimizer)

        yield gradients, update, lambda: engine.parallelism.world.lockstep.calls


def launches(event):
    """Whether this operator, or one that it calls, computes or copies."""
    namespace, _, name = event.name.partition("::")
    if namespace == "aten" and name not in BOOKKEEPING:
        packet = getattr(torch.ops.aten, name)
        if not any(getattr(packet, overload).is_view for overload in packet.overloads()):
            return True
    return any(map(launches, event.cpu_children))


def outermost(events):
    """The names of the collectives, and of the operators that launch. A `_foreach` or fused one counts once."""
    for event in events:
        if event.name.startswith("c10d::") or (event.name.startswith("aten::") and launches(event)):
            yield event.name
        else:
            yield from outermost(event.cpu_children)


def operations(function):
    if dist.get_rank():  # reading a profile is slow, and the ranks do the same
        function()
        return collections.Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        function()
    roots = [event for event in profiler.events() if event.cpu_parent is None]
    ours = roots[0].thread  # and not gloo's
    return collections.Counter(outermost(event for event in roots if event.thread == ours))


def python_calls(function):
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    function()
    sys.setprofile(None)
    return events.count("call")


def count(name, blocks):
    contender = torchs if name == "plain" or name.startswith("torch") else ours
    with contender(name, llama(blocks), torch.arange(8)[None]) as (gradients, update, rounds):
        for _ in range(4):  # in which the engines still check everything
            gradients()
            update()
        before = rounds()
        calls = python_calls(gradients) + python_calls(update)
        control_rounds = rounds() - before
        in_passes, in_update = operations(gradients), operations(update)

    def total(counter, namespace):
        return sum(number for key, number in counter.items() if key.startswith(namespace))

    both = in_passes + in_update
    counts = total(both, "aten"), total(in_update, "aten"), total(both, "c10d"), control_rounds, calls
    return dict(zip(COUNTS, counts, strict=True)), {"passes": in_passes, "update": in_update}


def count_all(names, blocks):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    return {name: count(name, blocks) for name in names}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("contenders", nargs="*", metavar="CONTENDER", help=", ".join(CONTENDERS))
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--json", action="store_true", help="print the counts as one object")
    parser.add_argument("--operators", action="store_true", help="also list the most frequent operators")
    arguments = parser.parse_args()
    if unknown := set(arguments.contenders) - set(CONTENDERS):
        parser.error(f"Unknown contender {unknown.pop()!r}. Choose from: {', '.join(CONTENDERS)}.")
    found = shardwise.launch(count_all, 2, arguments.contenders or CONTENDERS, arguments.blocks)
    counts = {name: result[0] for name, result in found.items()}
    if arguments.json:
        print(json.dumps(counts))
        return
    table(["contender", *COUNTS], [[name, *row.values()] for name, row in counts.items()])
    if peer := counts.get("torch-fsdp2"):
        limits = {key: factor * peer[key] for key, factor in TARGETS.items()} | {
            "update_ops": peer["update_ops"] + 90
        }
        target_table(
            [
                (f"{name}: {key}", counts[name][key], int(limit))
                for name in ("sharded_ddp", "fsdp")
                for key, limit in limits.items()
                if name in counts
            ]
        )
    for name, (_, parts) in found.items() if arguments.operators else ():
        for part, operators in parts.items():
            print(f"{name}, {part}:", ", ".join(f"{n} {key}" for key, n in operators.most_common(12)))


if __name__ == "__main__":
    main()
