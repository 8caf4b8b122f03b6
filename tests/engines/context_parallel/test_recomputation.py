"""A checkpoint of the program's own recomputes on slices, whatever has kept its arguments."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from tests.engines.conformance.harness import Cluster, mse


class Attending(nn.Linear):
    def forward(self, x):
        heads = super().forward(x).unsqueeze(1).chunk(3, -1)
        return x + nn.functional.scaled_dot_product_attention(*heads, is_causal=True).squeeze(1)


class Recomputing(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.stem, self.blocks = nn.Linear(3, 8), nn.ModuleList(Attending(8, 24) for _ in range(2))
        self.is_reentrant = is_reentrant

    def forward(self, x):
        x = self.stem(x)
        with saved_tensors_hooks(torch.clone, lambda kept: kept):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=self.is_reentrant)
        return x


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_under_a_hook_on_saved_tensors(ranks, is_reentrant):
    def script(run):
        model, optimizer = run.prepared(Recomputing(is_reentrant))
        x = run.rows(0, 11, 3)
        x = x if run.is_reference else run.engine.split_sequence(x, dim=1)
        run.engine.backward(mse(model(x), run.rows(1, 11, 8)))
        run.step(optimizer)
        return run.weights(model)

    Cluster(ranks(2), "ddp", {"context_parallel": {"size": 2}}).assert_parity(script, replicas=1)
