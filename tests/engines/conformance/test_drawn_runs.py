"""Models, parameter groups, bucket sizes and loops that nobody thought of."""

import contextlib

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.engines.conformance.harness import mse, sgd

LAYERS = st.lists(
    st.fixed_dictionaries(
        {
            "width": st.integers(1, 24),
            "bias": st.booleans(),
            "frozen": st.booleans(),
            "group": st.integers(0, 2),
        }
    ),
    min_size=1,
    max_size=5,
)
ACTIONS = st.lists(
    st.sampled_from(
        ["backward", "backward", "deferred", "deferred", "step", "clip", "zero", "drop", "flip", "eval"]
    ),
    max_size=14,
)


@settings(max_examples=8)
@given(layers=LAYERS, actions=ACTIONS, bucket_bytes=st.integers(1, 4000))
def test_any_drawn_run_ends_on_the_references_weights(cluster, layers, actions, bucket_bytes):
    def script(run):
        widths = [7, *(layer["width"] for layer in layers)]
        linears = [
            nn.Linear(width, layer["width"], layer["bias"])
            for width, layer in zip(widths, layers, strict=False)
        ]
        model = nn.Sequential(
            *(part for linear in linears for part in (linear, nn.Tanh())), nn.Linear(widths[-1], 5)
        )
        groups = [
            {"params": [], "lr": 0.02 * (index + 1), "weight_decay": 0.05 * index} for index in range(3)
        ]
        groups[0]["params"] += model[-1].parameters()
        for linear, layer in zip(linears, layers, strict=True):
            groups[layer["group"]]["params"] += linear.requires_grad_(not layer["frozen"]).parameters()
        model, optimizer = run.engine.prepare(model, sgd([group for group in groups if group["params"]]))
        for seed, action in enumerate(["backward", *actions, "deferred", "step"]):
            if action in ("backward", "deferred"):
                with run.engine.no_sync() if action == "deferred" else contextlib.nullcontext():
                    run.backward(model, seed)
            elif action in ("zero", "drop"):
                (model if seed % 2 else optimizer).zero_grad(set_to_none=action == "drop")
            elif action == "flip":
                linear = linears[seed % len(linears)]
                linear.requires_grad_(not linear.weight.requires_grad)
            elif action == "eval":
                with torch.no_grad():
                    run.engine.forward_backward(model, *run.batch(seed), mse)
            elif action == "clip":
                run.engine.clip_grad_norm(optimizer, 0.2)
            else:
                run.engine.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script, bucket_mb=bucket_bytes / 2**20)
