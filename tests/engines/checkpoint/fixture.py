"""What the folders `format_N` hold. Each was written once, by `write` on two ranks, and must never change.

`format_2` has pieces of 1 KiB and parts of 8 KiB, and was resumed from `format_1`. `format_3` was resumed from that.
"""

import collections
import math
import pathlib

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader

import shardwise

PATH = pathlib.Path(__file__).with_name("format_1")
PATHS = [PATH, PATH.with_name("format_2"), PATH.with_name("format_3")]

#: One of every type that the formats have.
VALUES = {
    "plain": [None, True, 2**70, 0.1, "ü", -math.inf, 1j, b"\0", range(3)],
    (1, 2): [{3}, frozenset("a"), collections.deque([1], 2), torch.Size([2])],
    "mappings": [collections.Counter("aa"), collections.OrderedDict(a=1)],
    "torch": [
        torch.tensor([1.5], dtype=torch.bfloat16),
        torch.eye(2).to_sparse(),
        torch.int8,
        torch.device("cpu"),
    ],
    "numpy": [numpy.arange(4, dtype=numpy.int16).reshape(2, 2), numpy.float32(2)],
    "path": pathlib.Path("a/b"),
}


def build(engine, seed):
    model = nn.Linear(3, 5, bias=False)
    model.weight.data = torch.arange(15.0).view(5, 3) + 100 * seed
    model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters(), 0.5, 0.9))
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        "average": engine.average_weights(model),
        "loader": engine.prepare_loader(DataLoader(range(4))),
    }


def write(path, resume=None):
    with shardwise.create_engine("fsdp", precision="fp16", scaler={"init_scale": 8.0}) as engine:
        if resume is not None:
            engine.load(resume, **build(engine, seed=0))
        objects = build(engine, seed=0)
        for _ in objects["loader"]:
            engine.forward_backward(objects["model"], torch.ones(1, 3), None, lambda out, _: out.sum())
            engine.step(objects["optimizer"])
            objects["scheduler"].step()
            objects["average"].update()
            torch.manual_seed(7)
            return engine.save(path, values=VALUES, **objects)
