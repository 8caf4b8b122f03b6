import contextlib

import pytest
import torch

import shardwise


class OutOfMemory(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())

    @staticmethod
    def backward(*_):
        raise torch.OutOfMemoryError("out of memory")


@contextlib.contextmanager
def failing_at(module):
    with module.register_forward_hook(lambda _, __, output: OutOfMemory.apply(output)):
        yield


@pytest.mark.parametrize("plain", [False, True])
def test_training_goes_on_exactly_when_all_ranks_catch_it_at_different_layers(cluster, plain):
    def script(run):
        model, optimizer = run.prepared()
        run.train(model, optimizer, range(2))
        with failing_at(model.blocks[run.ranks[0] % 2]), pytest.raises(torch.OutOfMemoryError):
            run.loss(model, 9).backward() if plain else run.backward(model, 9)
        optimizer.zero_grad()
        with run.engine.no_sync():
            run.backward(model, 2)
        return run.train(model, optimizer, range(3, 5))

    cluster.assert_parity(script)


@pytest.mark.parametrize(
    ("name", "how"), [("ddp", "plain"), ("ddp", "no_sync"), ("oss", "engine"), ("fsdp", "engine")]
)
def test_the_others_learn_of_an_error_on_one_rank_and_can_skip_the_batch_too(on, name, how):
    def script(run):
        model, optimizer = run.prepared()
        if not run.is_reference:
            is_cause = run.engine.rank == 1
            with (
                failing_at(model.blocks[1]) if is_cause else contextlib.nullcontext(),
                pytest.raises(torch.OutOfMemoryError if is_cause else shardwise.PeerError),
                run.engine.no_sync() if how == "no_sync" and is_cause else contextlib.nullcontext(),
            ):
                run.loss(model, 9).backward() if how == "plain" else run.backward(model, 9)
        optimizer.zero_grad()
        return run.train(model, optimizer)

    on(name).assert_parity(script)


@pytest.mark.parametrize("name", ["ddp", "sharded_ddp"])
def test_going_on_without_zeroing_is_refused(on, name):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0)
        with failing_at(model.stem), contextlib.suppress(torch.OutOfMemoryError):
            run.backward(model, 1)
        run.backward(model, 2)
        run.step(optimizer)

    for text in on(name).errors(script, shardwise.ShardwiseError):
        assert "zero_grad" in text
