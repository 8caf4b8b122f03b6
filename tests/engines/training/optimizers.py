"""Optimizers with the habits of those that users bring."""

import torch


class Lamb(torch.optim.Optimizer):
    """Needs each tensor's norm, counts steps in its groups and itself, and knows some parameters by identity."""

    def __init__(self, parameters):
        parameters = list(parameters)
        super().__init__(parameters, {"lr": 0.02})
        self.undecayed = {parameter for parameter in parameters if parameter.ndim == 1}
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.calls += 1
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
                update = mean.lerp_(parameter.grad, 0.1) / (1 - 0.9 ** group["step"])
                update += 0.0 if parameter in self.undecayed else 0.1 * parameter
                trust = (parameter.norm() + 1e-3) / (update.norm() + 1e-3)
                parameter.data = parameter.data - group["lr"] / self.calls * trust * update
        return loss


class Extragradient(torch.optim.Optimizer):
    """Looks ahead with the gradient that it finds, and updates with the one that the closure gives there."""

    elementwise = False  # so that it gets whole tensors

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure):
        (group,) = self.param_groups
        starts = {parameter: parameter.data.clone() for parameter in group["params"]}
        for parameter in group["params"]:
            parameter.data.sub_(parameter.grad, alpha=group["lr"])
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for parameter in group["params"]:
            parameter.data.copy_(starts[parameter] - group["lr"] * parameter.grad)


class OptionalExtragradient(Extragradient):
    def step(self, closure=None):
        return super().step(closure)


class Polyak(torch.optim.Optimizer):
    """Takes its step size from the loss."""

    elementwise = True

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        loss = closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.05 * loss.detach() * parameter.grad
        return loss
