"""Gives a collective its gradient, which is another collective."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Linear = Callable[[Tensor], Tensor]


def with_adjoint(tensor: Tensor, forward: Linear, backward: Linear) -> Tensor:
    """`forward(tensor)`, whose gradient goes through `backward`. Second derivatives need that to have its own."""
    return _Collective.apply(tensor, forward, backward)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Linear, backward: Linear) -> Tensor:
        ctx.adjoint = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(gradient), None, None
