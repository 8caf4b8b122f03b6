"""What each rank holds, counted over every live tensor in its process."""

import gc

import pytest
import torch
from torch import nn

import shardwise
from tests.engines.conformance.harness import mse

WIDTH, DEPTH = 96, 24
MODEL_BYTES = 4 * DEPTH * WIDTH * (WIDTH + 1)


def live_bytes():
    from shardwise.engines.collectives.shared_memory import SharedMemoryCollectives

    gc.collect()
    staging = SharedMemoryCollectives.segment_bytes(torch.distributed.get_world_size())
    storages = {}
    for one in gc.get_objects():
        if type(one) in (torch.Tensor, nn.Parameter):
            storages |= _storages(one)
    return sum(size for size in storages.values() if size != staging)


def _storages(tensor):
    """The sizes of a tensor's storage and its gradient's, by address.

    Up to torch 2.9, a reference from `gc.get_objects` does not keep alive a tensor that only C++ holds, as gloo's
    thread does for a moment after each collective. Once that lets go, the tensor is undefined and raises.
    """
    try:
        held = [tensor, tensor.grad] if tensor.is_leaf and type(tensor.grad) is torch.Tensor else [tensor]
        storages = [one.untyped_storage() for one in held if not (one.is_meta or one.is_sparse)]
    except RuntimeError:
        if tensor._use_count():
            raise
        return {}
    return {storage._cdata: storage.nbytes() for storage in storages}


@pytest.mark.filterwarnings("ignore:Deallocating Tensor")
def test_counting_survives_a_tensor_that_is_freed_meanwhile():
    owner = torch.zeros(1, requires_grad=True)
    owner.grad = torch.zeros(1)
    address = id(owner.grad)
    found = next(one for one in gc.get_objects() if id(one) == address)
    del owner
    assert list(_storages(found).values()) in ([], [4])


def stack():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))


def growth(run, frozen=0):
    """The memory that parameters, gradients, optimizer state and an average add, in sizes of the model."""
    marks = [live_bytes()]
    model = stack()
    model[:frozen].requires_grad_(False)
    model, optimizer = run.prepared(model, torch.optim.Adam)
    marks.append(live_bytes())
    for _ in range(2):
        run.engine.backward(mse(model(run.rows(0, WIDTH)), run.rows(1, WIDTH)))
    marks.append(live_bytes())
    run.engine.step(optimizer)
    marks.append(live_bytes())
    average = run.engine.average_weights(model)
    average.update()
    marks.append(live_bytes())
    return [(after - before) / MODEL_BYTES for before, after in zip(marks, marks[1:], strict=False)]  # noqa: RUF007


def expected(cluster):
    share = 1 / cluster.size
    return {
        "ddp": [1, 1, 2, 1],
        "oss": [1, 1, 2 * share, share],
        "sharded_ddp": [1, share, 2 * share, share],
        "fsdp": [share, share, 2 * share, share],
    }[cluster.name]


def test_each_engine_shards_what_it_says(cluster):
    for held in cluster.run(growth, bucket_mb=0.03):
        # Beside its gradients a rank keeps a few buckets for those in transit, each 1/24 of this model.
        assert 0 <= held[1] - expected(cluster)[1] + 0.01 < 0.15
        assert held[:1] + held[2:] == pytest.approx(expected(cluster)[:1] + expected(cluster)[2:], abs=0.02)


def test_frozen_weights_get_no_gradient_or_optimizer_memory(cluster):
    _, gradients, state, _ = expected(cluster)
    for held in cluster.run(lambda run: growth(run, frozen=18), bucket_mb=0.03):
        assert held[1] < gradients / 4 + 0.15
        assert held[2] == pytest.approx(state / 4, abs=0.02)


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_gradients_are_freed_during_backward_not_after_it(cluster):
    def script(run):
        model, _ = run.prepared(stack())
        before, held = live_bytes(), []
        model[1].register_full_backward_hook(lambda *_: held.append(live_bytes() - before))
        run.engine.backward(mse(model(run.rows(0, WIDTH)), run.rows(1, WIDTH)))
        return held[0] / MODEL_BYTES

    assert max(cluster.run(script, bucket_mb=0.03)) < 1 / cluster.size + 0.25


@pytest.mark.parametrize("name", ["fsdp"])
def test_no_rank_ever_holds_a_whole_meta_model(cluster):
    def script(run):
        with torch.device("meta"):
            model = stack()
        before, held = live_bytes(), []
        model[-1].reset_parameters = lambda: (
            held.append(live_bytes()),
            nn.Linear.reset_parameters(model[-1]),
        )
        run.engine.prepare(model)
        return (held[0] - before) / MODEL_BYTES

    assert max(cluster.run(script)) < 1 / cluster.size + 0.06


@pytest.mark.parametrize("name", ["oss"])
def test_whole_tensors_are_balanced_between_ranks(cluster):
    def script(run):
        model, optimizer = run.prepared(stack(), torch.optim.Adafactor)
        run.engine.backward(mse(model(run.rows(0, WIDTH)), run.rows(1, WIDTH)))
        run.engine.step(optimizer)
        return sum(parameter.nbytes for parameter in optimizer.state) / MODEL_BYTES

    assert cluster.run(script) == pytest.approx([1 / cluster.size] * cluster.size, abs=0.05)


def test_a_model_that_is_dropped_with_its_gradients_is_freed(cluster):
    options = cluster.options

    def train_and_forget(name):
        with shardwise.create_engine(name, **options) as engine:
            model = stack()
            model, optimizer = engine.prepare(model, torch.optim.Adam(model.parameters()))
            engine.backward(model(torch.ones(1, WIDTH, device=engine.device)).sum())
            engine.step(optimizer)

    def script(run):
        before = live_bytes()
        train_and_forget(run.engine.name)
        gc.collect()
        return (live_bytes() - before) / MODEL_BYTES

    assert max(cluster.run(script)) < 0.01
