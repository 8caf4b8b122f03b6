"""Each test fails when torch changes the frames that it runs a program's code in."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise.engines.compat import frames


def test_an_autograd_function_is_found_in_forward_and_in_backward():
    seen, x = [], torch.ones(1, requires_grad=True)

    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            seen.append(frames.running_function())
            return 2 * value

        @staticmethod
        def backward(ctx, gradient):
            seen.append(frames.running_function())
            return 2 * gradient

    (y := Doubling.apply(x)).backward()
    assert seen == [("Doubling", (x,), y.grad_fn), ("Doubling", (), y.grad_fn)]
    with torch.no_grad():
        assert frames.running_function() is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_shows_what_it_will_recompute_and_is_no_function(reentrant):
    x = torch.ones(1, requires_grad=True)

    def forward(value):
        holder, name, arguments = next(frames.running_checkpoints())
        assert callable(getattr(holder, name))
        assert arguments[-1] is x
        assert frames.running_function() is None
        return value.sin()

    checkpoint(forward, x, use_reentrant=reentrant)


def test_torchs_clipping_is_told_from_other_code():
    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.clamp_:
                seen.append(frames.is_called_by_clipping(1))
            return func(*args, **kwargs or {})

    weight, seen = nn.Parameter(torch.ones(1)), []
    weight.grad = torch.ones(1)
    with Noting():
        nn.utils.clip_grad_value_(weight, 0.5, foreach=False)
        weight.grad.clamp_(0, 1)
    assert seen == [True, False]
