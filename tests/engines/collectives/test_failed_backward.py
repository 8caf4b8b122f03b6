"""Ranks run out of memory at different layers, or not at all, and skip the batch together."""

import pytest
import torch
from torch import nn

import shardwise
from tests.engines.collectives.test_collectives import engine_on
from tests.engines.conformance.harness import Block, Plain, assert_close, sgd


class OutOfMemory(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())

    @staticmethod
    def backward(*_):
        raise torch.OutOfMemoryError("out of memory")


def train(engine, failing_layers, *, plain_backward=False):
    """For each step, the layer behind which each rank fails. Returns the weights, and each step's error."""
    torch.manual_seed(0)
    model, errors = nn.Sequential(*(Block() for _ in range(4))), []
    for index, block in enumerate(model):
        block.register_forward_hook(lambda _, __, y, at=index: OutOfMemory.apply(y) if at == layer else None)
    model, optimizer = engine.prepare(model, sgd(model.parameters()))
    for layers in failing_layers:
        layer, batch = layers[engine.rank], torch.randn(12, 13).chunk(engine.world_size)[engine.rank]
        if isinstance(engine, Plain) and set(layers) != {None}:
            continue
        try:
            (torch.Tensor.backward if plain_backward else engine.backward)(model(batch).square().mean())
            optimizer.step()
            errors.append(None)
        except (torch.OutOfMemoryError, shardwise.PeerError) as error:
            errors.append(type(error))
        optimizer.zero_grad()
    return engine.full_state_dict(model), errors


def assert_skipped_together(pool, name, transport, failing_layers, plain_backward, **options):
    def script():
        with engine_on(transport, name, bucket_mb=0.002, timeout=100, **options) as engine:
            return train(engine, failing_layers, plain_backward=plain_backward)

    results = pool.run(script, seconds=90)
    assert_close(results[0][0], train(Plain("cpu"), failing_layers)[0], 1e-6)
    for rank, (_, errors) in enumerate(results):
        for layers, error in zip(failing_layers, errors, strict=True):
            of_a_peer = None if set(layers) == {None} else shardwise.PeerError
            assert error is (of_a_peer if layers[rank] is None else torch.OutOfMemoryError), (rank, layers)


@pytest.mark.parametrize(
    ("name", "transport", "plain_backward"),
    [
        ("ddp", "auto", False),
        ("sharded_ddp", "network", True),
        ("fsdp", "nccl", False),
        ("fsdp", "auto", True),
    ],
)
def test_all_ranks_skip_the_batch_and_training_goes_on_exactly(ranks, name, transport, plain_backward):
    fine = (None,) * 3
    steps = [fine, (None, 2, None), fine, (0, 2, 1), fine]
    assert_skipped_together(ranks(3), name, transport, steps, plain_backward)
