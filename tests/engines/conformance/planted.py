"""Faults that the state machine has to find. Each spoils one public call of an engine."""

import torch
from torch.utils.data import DataLoader

from shardwise import ShardwiseError


def _after_prepare(engine, spoil):
    prepare = engine.prepare

    def spoilt(model, optimizer):
        prepared = prepare(model, optimizer)
        spoil(model, optimizer)
        return prepared

    engine.prepare = spoilt


def halves_the_learning_rate(engine):
    def spoil(_, optimizer):
        for group in optimizer.param_groups:
            group["lr"] /= 2

    _after_prepare(engine, spoil)


def learns_nothing_in_bf16(engine):
    if engine.options.precision == "bf16":
        engine.step = lambda optimizer: True


def doubles_the_gradient_of_a_scalar(engine):
    def spoil(model, _):
        for parameter in model.parameters():
            if not parameter.ndim:
                parameter.register_hook(lambda gradient: 2 * gradient)

    _after_prepare(engine, spoil)


def decays_a_weight_that_nothing_used(engine):
    def fill(optimizer, *_):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None and parameter.requires_grad:
                    parameter.grad = torch.zeros_like(parameter)

    _after_prepare(engine, lambda _, optimizer: optimizer.register_step_pre_hook(fill))


def drops_the_last_samples(engine):
    prepare = engine.prepare_loader
    engine.prepare_loader = lambda loader: prepare(
        DataLoader(loader.dataset, loader.batch_size, drop_last=True)
    )


def loads_no_optimizer_state(engine):
    load = engine.load
    engine.load = lambda folder, optimizer, **others: load(folder, **others)


def refuses_to_clip(engine):
    def refuse(*_):
        raise ShardwiseError("Not today.")

    engine.clip_grad_norm = refuse


FAULTS = [
    learns_nothing_in_bf16,
    doubles_the_gradient_of_a_scalar,
    decays_a_weight_that_nothing_used,
    drops_the_last_samples,
    loads_no_optimizer_state,
    refuses_to_clip,
]
