"""What is particular to `fsdp`, whose shards are the masters."""

import pytest
import torch
from torch import nn

from benchmarks.traffic import bytes_sent
from tests.engines.conformance.harness import Cluster, Net, assert_close

BF16 = {"precision": "bf16", "master_weights": True}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_only_trained_weights_have_fp32_shards_also_beside_frozen_ones(cluster, precision):
    narrow = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]

    def script(run):
        model = Net().to(narrow).requires_grad_(False)
        for block in model.blocks:  # as LoRA's adapters, which come in fp32
            block.up.float().requires_grad_(True)
        model, optimizer = run.prepared(model)
        seen = []
        model.blocks[0].up.register_forward_hook(lambda layer, *_: seen.append(layer.weight.dtype))
        run.train(model, optimizer, [0])
        held = {(p.requires_grad, p.dtype, p.to_local().dtype) for p in model.parameters()}
        run.engine.release(model)
        return seen, held, model.blocks[0].up.weight.dtype, model.head.weight.dtype

    expected = [narrow], {(False, narrow, narrow), (True, narrow, torch.float32)}, torch.float32, narrow
    assert cluster.run(script, precision=precision, master_weights=True) == [expected] * cluster.size


def test_reading_swapping_and_running_leave_the_masters_exact(cluster):
    def script(run):
        model = Net()
        model.blocks[1].up, model.blocks[1].down = nn.Linear(13, 30_011), nn.Linear(30_011, 13)
        model, _ = run.prepared(model)
        before = run.weights(model)
        for parameter in model.parameters():
            kept, parameter.data = parameter.data, torch.zeros_like(parameter)
            parameter.data = kept
            rounded = parameter.data.clone()
            parameter.data.add_(1)
            parameter.data.copy_(rounded)
        run.backward(model.bfloat16(), 0)
        assert_close(run.weights(model), before, 0)
        return before["head.weight"]

    for weight in cluster.run(script, **BF16):
        assert not torch.equal(weight, weight.bfloat16().float())


def test_a_meta_model_draws_its_masters_in_fp32(cluster):
    class Rescaled(Net):
        def __init__(self):
            super().__init__()
            self.reset_parameters()

        def reset_parameters(self):
            nn.init.normal_(self.blocks[1].up.weight, std=0.1)

    def script(run):
        with torch.device(run.engine.device if run.is_reference else "meta"):
            model = Rescaled()
        return run.weights(run.prepared(model)[0])

    cluster.assert_parity(script, 0, **BF16)


def test_two_gathers_and_a_reduction_travel_in_16_bits(ranks):
    def script(run):
        model, optimizer = run.prepared(nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))))
        run.engine.barrier()
        before = bytes_sent()
        with run.engine.autocast():
            loss = model(torch.ones(1, 256)).sum()
        run.engine.backward(loss)
        run.step(optimizer)
        return (bytes_sent() - before) / sum(parameter.numel() for parameter in model.parameters())

    assert Cluster(ranks(2), "fsdp", {"transport": "network"}).run(script, **BF16) == pytest.approx(
        [3, 3], abs=0.1
    )
