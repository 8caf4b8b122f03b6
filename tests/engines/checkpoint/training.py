"""A small run with everything that a checkpoint must carry, for any engine and for plain PyTorch."""

import hashlib
import json
import warnings

import pytest
import torch
from torch import nn

import shardwise
from tests.engines.conformance.harness import Block, Plain, mse

ROWS = 6  # of the combined batch, which 1, 2 and 3 ranks share evenly


class Model(nn.Module):
    """With a tie, a frozen layer, a 0-dim parameter, a channels_last weight and a buffer."""

    def __init__(self, width=13):
        super().__init__()
        self.conv = nn.Conv2d(3, 7, 2).to(memory_format=torch.channels_last)
        self.stem = nn.Linear(7, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks[1].down.requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.head = nn.Linear(width, 5)
        self.register_buffer("shift", torch.randn(width))

    def forward(self, x):
        x = self.stem(self.conv(x).flatten(1)) + self.shift
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.gain


def adam(parameters):
    """A large eps keeps rounding from deciding the direction of a step."""
    matrices, others = ([p for p in parameters if (p.ndim > 1) == wanted] for wanted in (True, False))
    return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], lr=0.02, eps=1e-2)


class Training:
    def __init__(self, engine, seed=0, optimizer=adam, model=Model):
        torch.manual_seed(seed)
        self.engine, self.model = engine, model()
        self.temperature = nn.Parameter(torch.rand(5) + 0.5)  # held by the optimizer alone
        self.optimizer = optimizer([*self.model.parameters(), self.temperature])
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3], 0.5)
        self.progress = {"step": 0}
        engine.prepare(self.model, self.optimizer)
        if isinstance(engine, Plain):
            self.average = torch.optim.swa_utils.AveragedModel(
                self.model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
            )
        else:
            engine.prepare_scheduler(self.scheduler)
            self.average = engine.average_weights(self.model, 0.8)

    @property
    def objects(self):
        return {
            name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "average", "progress")
        }

    def train(self, steps):
        engine = self.engine
        for _ in range(steps):
            generator = torch.Generator().manual_seed(self.progress["step"])
            batch = torch.randn(ROWS, 3, 2, 2, generator=generator), torch.randn(ROWS, 5, generator=generator)
            x, y = (rows.chunk(engine.world_size)[engine.rank].to(engine.device) for rows in batch)

            def closure(x=x, y=y):
                engine.zero_grad(self.optimizer)
                return engine.forward_backward(
                    self.model, x, y, lambda out, y: mse(out * self.temperature, y)
                )

            engine.step(self.optimizer, closure)
            self.scheduler.step()
            self.average.update_parameters(self.model) if isinstance(engine, Plain) else self.average.update()
            self.progress["step"] += 1
        return self

    def state(self):
        """Whole on rank 0."""
        engine, plain = self.engine, isinstance(self.engine, Plain)
        return {
            "model": engine.full_state_dict(self.model),
            "moments": engine.full_optimizer_state_dict(self.optimizer).get("state"),
            "rates": [group["lr"] for group in self.optimizer.param_groups],
            "epoch": self.scheduler.last_epoch,
            "average": self.average.module.state_dict() if plain else self.average.full_state_dict(),
            "temperature": self.temperature.detach().clone(),
            "progress": dict(self.progress),
        }


def plain(steps, **kwargs):
    return Training(Plain(torch.device("cpu")), **kwargs).train(steps)


def engine_named(name, **options):
    return shardwise.create_engine(name, **{"bucket_mb": 0.002, "timeout": 60, "device": "cpu"} | options)


def train_and_save(name, path, steps=2, options=None, **kwargs):
    with engine_named(name, **options or {}) as engine:
        engine.save(path, **Training(engine, **kwargs).train(steps).objects)


def resume(name, path, steps=2, options=None, **kwargs):
    with engine_named(name, **options or {}) as engine:
        training = Training(engine, seed=1, **kwargs)
        engine.load(path, **training.objects)
        return training.train(steps).state()


def refusal(call, *args, raises=shardwise.CheckpointError, **kwargs):
    """The message of the error that the call must raise, which is of exactly that class."""
    with pytest.raises(raises) as raised:
        call(*args, **kwargs)
    assert raised.type is raises
    return str(raised.value)


def save_filled(path, value, resume=None, timeout=60, **options):
    """One start of a job, which is a new run unless it resumes."""
    with engine_named("single", timeout=timeout) as engine, warnings.catch_warnings():
        if resume is not None:
            warnings.filterwarnings("ignore", ".*unfinished or damaged")
            engine.load(resume, missing_ok=True)
        engine.save(path, step=value, weights={"a": torch.full([5], value)}, **options)


def read_filled(path):
    with engine_named("single") as engine:
        values = engine.load(path, restore_rng=False)
    assert values["weights"]["a"].tolist() == [values["step"]] * 5
    return values["step"]


def rewrite_manifest(checkpoint, change):
    manifest = checkpoint / "shardwise.jsonl"
    header, body = map(json.loads, manifest.read_text().splitlines())
    change(header, body)
    line = f"{json.dumps(body)}\n"
    header["sha256"] = hashlib.sha256(line.encode()).hexdigest()
    manifest.write_text(f"{json.dumps(header)}\n{line}")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, check_device=False)
