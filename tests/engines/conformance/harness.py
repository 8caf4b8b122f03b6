"""Runs one training script twice: under an engine on real ranks, and in plain PyTorch on the combined batch."""

import contextlib
import dataclasses

import pytest
import torch
from torch import nn

import shardwise

ENGINES = ["ddp", "oss", "sharded_ddp", "fsdp"]
ROWS = 4  # of one rank's batch


class Block(nn.Module):
    def __init__(self, width=13):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 17), nn.Linear(17, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    """No size divides by 2 or by 3."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(7, 13)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(13, 5)

    def features(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.features(x))


def sgd(parameters, lr=0.05):
    """Momentum and decay show a wrong scale or a spurious zero gradient, which Adam would hide."""
    return torch.optim.SGD(parameters, lr=lr, momentum=0.9, weight_decay=0.01)


def mse(output, target):
    return nn.functional.mse_loss(output.float(), target)


class Plain:
    """The engine's calls, in torch alone."""

    rank, world_size, name = 0, 1, "plain"
    no_sync = autocast = staticmethod(contextlib.nullcontext)

    def __init__(self, device):
        self.device = device

    def prepare(self, model, *optimizers):
        model.to(self.device)
        for optimizer in optimizers:
            if optimizer.state and self.device.type != "cpu":  # Adagrad has made its state on the CPU
                optimizer.load_state_dict(optimizer.state_dict())
        return (model, *optimizers) if optimizers else model

    def backward(self, loss, **kwargs):
        loss.backward(**kwargs)

    def forward_backward(self, model, x, y, loss_fn):
        loss = loss_fn(model(x), y)
        if torch.is_grad_enabled():
            loss.backward()
        return loss.detach()

    def accumulate(self, microbatches, weight=None):
        yield [torch.cat(parts) for parts in zip(*microbatches, strict=True)]

    def clip_grad_norm(self, optimizer, max_norm, norm_type=2.0):
        return nn.utils.clip_grad_norm_(self._parameters(optimizer), max_norm, norm_type)

    def clip_grad_value(self, optimizer, limit):
        nn.utils.clip_grad_value_(self._parameters(optimizer), limit)

    def unscale(self, optimizer):
        pass

    def step(self, optimizer, closure=None):
        optimizer.step(closure)
        return True

    def zero_grad(self, optimizer, set_to_none=True):
        optimizer.zero_grad(set_to_none)

    def full_state_dict(self, model):
        return {key: value.cpu().clone() for key, value in model.state_dict().items()}

    def full_optimizer_state_dict(self, optimizer):
        return optimizer.state_dict()

    def barrier(self):
        pass

    def broadcast(self, value):
        return value

    def _parameters(self, optimizer):
        return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@dataclasses.dataclass
class Run:
    """What a script is given. It stands for `ranks` of the `size` data ranks: one, or all in the reference."""

    engine: object
    ranks: list
    size: int

    @property
    def is_reference(self):
        return isinstance(self.engine, Plain)

    def rows(self, seed, *shape, rank=None):
        """Random rows that differ by rank."""
        ranks = self.ranks if rank is None else [rank]
        draws = [
            torch.randn(ROWS, *shape, generator=torch.Generator().manual_seed(100 * seed + r)) for r in ranks
        ]
        return torch.cat(draws).to(self.engine.device)

    def batch(self, seed, rank=None):
        return self.rows(2 * seed, 7, rank=rank), self.rows(2 * seed + 1, 5, rank=rank)

    def prepared(self, model=None, optimizer=sgd):
        model = Net() if model is None else model
        return self.engine.prepare(model, optimizer(model.parameters()))

    def loss(self, model, seed):
        x, y = self.batch(seed)
        with self.engine.autocast():
            return mse(model(x), y)

    def backward(self, model, seed, factor=1.0):
        self.engine.backward(self.loss(model, seed) * factor)

    def step(self, optimizer):
        stepped = self.engine.step(optimizer)
        self.engine.zero_grad(optimizer)
        return stepped

    def train(self, model, optimizer, seeds=range(3)):
        for seed in seeds:
            self.backward(model, seed)
            self.step(optimizer)
        return self.weights(model)

    def weights(self, model):
        """Rank 0's state_dict, on all ranks, after checking that each rank computes with the same weights."""
        state = self.engine.full_state_dict(model)
        if self.is_reference:
            return state
        state = self.engine.broadcast(state)
        for key, parameter in model.named_parameters():
            if type(parameter) is nn.Parameter and not parameter.is_meta:
                stored = state[key.replace("_orig_mod.", "")].to(parameter.dtype)  # it may be a master
                assert torch.equal(parameter.detach().cpu(), stored), key
        return state


def on_rank(script, name, options):
    with shardwise.create_engine(name, **options) as engine:
        torch.manual_seed(engine.rank)  # each rank builds another model
        return script(Run(engine, [engine.data_rank], engine.data_world_size))


@contextlib.contextmanager
def refused(kind, match=None):
    """As `pytest.raises`, but a subclass will not do, unless it is a `PeerError` that quotes another rank's `kind`."""
    with pytest.raises(kind, match=match) as caught:
        yield caught
    is_quoted = caught.type is shardwise.PeerError and f": {kind.__name__}: " in str(caught.value)
    assert caught.type is kind or is_quoted, f"expected {kind.__name__}, got {caught.value!r}"


def error_on_rank(script, name, options, kind=shardwise.ShardwiseError):
    with refused(kind) as caught:
        on_rank(script, name, options)
    return str(caught.value)


def reference(script, size, device="cpu"):
    torch.manual_seed(0)
    return script(Run(Plain(torch.device(device)), list(range(size)), size))


def assert_close(actual, expected, tolerance=1e-6):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_device=False)


@dataclasses.dataclass
class Cluster:
    pool: object
    name: str
    options: dict

    @property
    def size(self):
        return self.pool.size

    def run(self, script, **options):
        """Every rank's result."""
        return self.pool.run(on_rank, script, self.name, self._options(options))

    def _options(self, given):
        """Buckets are tiny, so that a tiny model has many."""
        return {"bucket_mb": 0.002, "timeout": 60} | self.options | given

    def assert_parity(self, script, tolerance=1e-6, replicas=None, **options):
        """The script returns on every rank what it returns in one plain process."""
        device = self.options.get("device", "cpu")
        expected = reference(script, replicas or self.size, device)
        for result in self.run(script, **options):
            assert_close(result, expected, tolerance if device == "cpu" else 10 * tolerance)
        return expected

    def errors(self, script, kind=shardwise.ShardwiseError, **options):
        """The messages of the error, of exactly the class `kind`, that the script must raise on every rank."""
        return self.pool.run(error_on_rank, script, self.name, self._options(options), kind)
