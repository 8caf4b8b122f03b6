"""Code that treats a sharded gradient as a whole one gets the plain result, or an error that says why not."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist

from shardwise import ShardwiseError

pytestmark = pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])


def test_torchs_own_scaler_unscales_and_skips(cluster):
    def script(run):
        model, optimizer = run.prepared()
        scaler = torch.amp.GradScaler(run.engine.device.type, init_scale=16.0)
        for seed in range(3):
            overflows = seed == 1 and 0 in run.ranks
            scaler.scale(run.loss(model, seed) * (torch.inf if overflows else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return run.weights(model), scaler.get_scale()

    assert cluster.assert_parity(script)[1] == 8


def test_collectives_and_foreach_kernels_write_to_it(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0)
        stem, head = model.stem.weight.grad, model.head.weight.grad
        if run.is_reference:
            stem *= run.size**2
        else:
            dist.all_reduce(stem)
            dist.all_reduce(stem.data.view(-1), async_op=True).wait()
            dist.broadcast(head, 0)
        torch._foreach_add_([stem, head], [0.5, -0.25])
        torch._foreach_clamp_max_([p.grad for p in model.blocks.parameters()], 0.01)
        torch.add(head, 1, out=head)
        run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def test_assigning_data_leaves_earlier_aliases_their_values(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0)
        gradient = model.head.weight.grad
        before = gradient.data
        gradient.data = before.sign()
        alias = model.stem.weight.grad.detach()
        alias.data = torch.zeros_like(alias)
        seen = before.clone(), gradient.clone(), alias.clone()
        gradient.data = gradient + before
        model.to(run.engine.device)
        run.step(optimizer)
        return seen, run.weights(model)

    cluster.assert_parity(script)


def test_a_kept_view_follows_later_backwards_and_clipping(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0)
        flat, row = model.head.weight.grad.view(-1), model.head.weight.grad[2]
        run.backward(model, 1)
        seen = [flat.clone()]
        row.zero_()
        seen.append(flat.clone())
        run.engine.clip_grad_norm(optimizer, 0.1)
        flat[:3] += 1
        seen.append(row.clone())
        run.step(optimizer)
        return seen, run.weights(model)

    cluster.assert_parity(script)


def test_copies_are_whole_and_one_rank_may_read_a_view_that_all_took(cluster):
    def script(run):
        model, _ = run.prepared()
        run.backward(model, 0)
        gradient = model.head.weight.grad
        copies = copy.deepcopy(gradient), pickle.loads(pickle.dumps(gradient))
        corner = gradient[0, 0]
        if run.engine.rank == 0:
            assert corner.item() == copies[0][0, 0]
        return copies

    cluster.assert_parity(script)


def kept_past_zero_grad(run):
    model, optimizer = run.prepared()
    run.backward(model, 0)
    kept = model.head.weight.grad
    optimizer.zero_grad()
    seen = kept.clone()
    run.backward(model, 1)
    model.head.weight.grad += kept
    run.step(optimizer)
    return seen, run.weights(model)


def test_a_gradient_kept_past_zero_grad_is_never_taken_for_the_next(cluster):
    cluster.assert_parity(kept_past_zero_grad)


def test_one_parameter_may_take_anothers_gradient(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0)
        model.blocks[0].up.weight.grad = model.blocks[2].up.weight.grad
        run.step(optimizer)
        return run.weights(model)

    if cluster.name == "fsdp":
        cluster.assert_parity(script)
    else:
        assert all("grad.clone()" in text for text in cluster.errors(script, ShardwiseError))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda gradient: gradient.t_(), "cannot become (13, 5)"),
        (lambda gradient: setattr(gradient, "data", gradient.double()), "torch.float64"),
        (lambda gradient: dist.send(gradient, (dist.get_rank() + 1) % dist.get_world_size()), "clone()"),
        (lambda gradient: setattr(torch.ones(5, 13), "data", gradient.data), "cannot share the memory"),
    ],
    ids=["transposed", "cast", "sent", "shared"],
)
def test_what_cannot_be_written_back_is_refused(several, edit, words):
    def script(run):
        model, _ = run.prepared()
        run.backward(model, 0)
        edit(model.head.weight.grad)

    assert all(words in text for text in several.errors(script, ShardwiseError))
