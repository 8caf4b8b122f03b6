"""What only a GPU shows: waits of the host, and autograd's thread for the device."""

import contextlib
import time

import pytest
import torch
from torch import nn

import shardwise
from tests.engines.conformance.harness import Block, mse
from tests.engines.conformance.operations import OutOfMemory

pytestmark = pytest.mark.only_on("nccl")


@contextlib.contextmanager
def waits_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("master_weights", [False, True])
def test_the_host_never_waits_in_a_steady_bf16_step(cluster, master_weights):
    def script(run):
        model, optimizer = run.prepared(optimizer=torch.optim.AdamW)
        batches = [run.batch(seed) for seed in range(16)]
        for step in range(8):
            with waits_forbidden() if step > 4 else contextlib.nullcontext():
                for x, y in run.engine.accumulate(batches[2 * step : 2 * step + 2]):
                    loss = run.engine.forward_backward(model, x, y, mse)
                run.engine.clip_grad_norm(optimizer, 1.0)
                run.step(optimizer)
        with waits_forbidden(), pytest.raises(RuntimeError, match="synchronizing"):
            loss.item()

    cluster.run(script, precision="bf16", master_weights=master_weights)


@pytest.mark.parametrize("plain", [False, True], ids=["engine", "plain"])
def test_a_batch_whose_backward_fails_on_one_rank_is_skipped_by_all(several, plain):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(12):
            fails = seed % 2 and 1 in run.ranks
            with model.blocks[1].up.register_forward_hook(
                lambda *a, f=fails: OutOfMemory.apply(a[2]) if f else None
            ):
                loss = run.loss(model, seed)
            try:
                loss.backward() if plain else run.engine.backward(loss)
                run.engine.step(optimizer)
            except (torch.OutOfMemoryError, shardwise.PeerError):
                run.engine.barrier()
            run.engine.zero_grad(optimizer)
        return run.weights(model)

    several.assert_parity(script)


def test_no_step_is_taken_on_what_a_failed_plain_backward_has_left(several):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(6):
            with model.stem.register_forward_hook(lambda *arguments: OutOfMemory.apply(arguments[2])):
                loss = run.loss(model, seed)
            with pytest.raises((torch.OutOfMemoryError, shardwise.PeerError)):
                loss.backward()
            with pytest.raises(shardwise.ShardwiseError, match="zero_grad"):  # noqa: PT012
                run.loss(model, seed).backward()
                run.engine.step(optimizer)
            run.engine.zero_grad(optimizer)

    several.run(script)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(7) for _ in range(4))

    def forward(self, x):
        return [second(first(x)) for first, second in (self.blocks[:2], self.blocks[2:])]


@pytest.mark.parametrize("plain", [False, True], ids=["engine", "plain"])
def test_a_loss_on_the_cpu_does_not_change_the_order_of_backward(several, plain):
    def script(run):
        model, optimizer = run.prepared(Towers())
        for seed in range(2):
            on_device, on_host = model(run.rows(seed, 7))
            losses = [on_device.square().mean(), on_host.cpu().square().mean()]
            losses[run.ranks[0] % 2].register_hook(lambda _: time.sleep(0.2))
            loss = losses[0] + losses[1].to(run.engine.device)
            loss.backward() if plain else run.engine.backward(loss)
            run.step(optimizer)
        return run.weights(model)

    several.assert_parity(script)
