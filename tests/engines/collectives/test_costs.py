"""What a step costs beside its bulk traffic: small messages, and reads of values that stall a GPU."""

import math

import pytest
import torch
from torch import nn

import shardwise
from tests.engines.conformance.harness import ENGINES, Block, Net, sgd
from tests.ranks import RankPool
from tests.strict_nccl import strict_nccl
from tests.value_reads import ValueReads


def step(engine, model, optimizer, batch):
    with engine.autocast():
        loss = model(batch).float().square().mean()
    engine.backward(loss)
    engine.clip_grad_norm(optimizer, 1.0)
    engine.step(optimizer)
    optimizer.zero_grad()
    return engine.mean(loss)


def messages_of_a_step(name, blocks):
    """The lockstep's calls, and this rank's sends and their bytes, in a step after the first few."""
    with shardwise.create_engine(name) as engine:
        model = nn.Sequential(*(Block() for _ in range(blocks)))
        model, optimizer = engine.prepare(model, sgd(model.parameters()))
        lockstep, totals = engine.parallelism.world.lockstep, []
        for _ in range(5):
            step(engine, model, optimizer, torch.ones(2, 13))
            totals.append((lockstep.calls, lockstep.channel.messages_sent, lockstep.channel.bytes_sent))
        return tuple(after - before for before, after in zip(*totals[-2:], strict=True))


def test_a_ranks_messages_grow_as_log_n_and_not_with_the_model(ranks):
    def script():
        return {
            name: [messages_of_a_step(name, blocks) for blocks in (2, 6)] for name in ("sharded_ddp", "fsdp")
        }

    counts = {2: ranks(2).run(script)}
    for size in (4, 8):
        pool = RankPool(size)
        try:
            counts[size] = pool.run(script, seconds=300)
        finally:
            pool.stop()
    for size, everyones in counts.items():
        for name, ((calls, _, bytes_at_2), _) in counts[2][0].items():
            assert calls <= 12
            for small, large in (own[name] for own in everyones):
                assert small[:2] == large[:2] == (calls, calls * math.log2(size)), (name, size)
                assert small[2] <= 1.1 * bytes_at_2 * math.log2(size), (name, size)


@pytest.mark.parametrize(
    "fault",
    [
        lambda parameter: parameter.grad.norm().item(),
        lambda parameter: bool(parameter.grad.isfinite().all()),
        lambda parameter: torch.zeros(1).add_(parameter.grad.sum()).tolist(),
        lambda parameter: parameter.grad[parameter.grad > 0],
        lambda parameter: parameter.data.cpu(),
    ],
)
def test_a_planted_read_is_counted_also_inside_backward(fault):
    layer = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters())  # which reads its step counts on the CPU
    with ValueReads() as reads:
        layer(torch.ones(2)).sum().backward()
        optimizer.step()
        assert reads.all == []
        layer.weight.register_post_accumulate_grad_hook(lambda parameter: [fault(parameter)].clear())
        layer(torch.ones(2)).sum().backward()
    assert ([read.file for read in reads.all], reads.ours) == ([__file__], [])


def reads_of_a_step(name, **options):
    """After the first steps, in which the ranks compare their weights."""
    with strict_nccl(), shardwise.create_engine(name, **options) as engine:
        model, batch, steps = Net(), torch.ones(2, 7), []
        model, optimizer = engine.prepare(model, sgd(model.parameters()))
        for _ in range(7):
            with ValueReads(batch) as reads:
                step(engine, model, optimizer, batch)
            steps.append(reads.ours)
        return steps[-1] + steps[-2]


@pytest.mark.parametrize("name", ENGINES)
def test_an_ordinary_step_reads_no_value_from_the_device(ranks, name):
    assert ranks(2).run(reads_of_a_step, name, precision="bf16") == [[], []]


def test_the_overflow_check_of_fp16_is_counted_as_the_engines_read(ranks):
    assert all(ranks(2).run(reads_of_a_step, "ddp", precision="fp16"))
