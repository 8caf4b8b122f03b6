"""A user's own task, small enough to train in milliseconds, with faults that the environment switches on."""

import atexit
import os
import signal
import time

import torch
from torch import nn


class Points(torch.utils.data.Dataset):
    def __init__(self, count=23):
        self.x = torch.randn(count, 5)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(5), self.x[index, :2].sin()


def net(width=8, dropout=0.0):
    if os.environ.get("FAULT") == "models":
        width += int(os.environ["RANK"])
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2)]
    return nn.Sequential(nn.Linear(5, width), *blocks, nn.Linear(width, 2))


class Loss:
    """FAULT=raise:3 makes the last rank raise in its third call, and FAULT=SIGTERM:3 sends it that signal."""

    def __init__(self):
        self.calls = 0

    def __call__(self, output, target):
        self.calls += 1
        fault, _, call = os.environ.get("FAULT", "").partition(":")
        is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
        if is_last and is_first_attempt and call == str(self.calls):
            if fault == "raise":
                raise ValueError("bad batch")
            if fault == "stall":
                print("stalling")
                time.sleep(600)
            elif fault == "late":
                atexit.register(lambda: (time.sleep(1), os._exit(3)))
            else:
                os.kill(os.getpid(), getattr(signal, fault))
        return nn.functional.mse_loss(output, target)


def describe(model, name):
    return f"{name} {sum(parameter.sum() for parameter in model.parameters()):.3f}"
