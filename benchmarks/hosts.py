"""Our `ddp` under Lightning and Catalyst, beside the same host on torch's own DDP."""

import contextlib
import itertools
import logging
import statistics
import warnings

import lightning
import torch
import torch.distributed as dist
from catalyst import dl
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import shardwise
from benchmarks.measure import WARM_UP_STEPS, now, start_rank
from benchmarks.workloads import ADAMW
from shardwise.plugins.catalyst import ShardwiseEngine
from shardwise.plugins.lightning import ShardwiseStrategy

STEPS = WARM_UP_STEPS + 6


def step_times(workload, ranks, rounds):
    """By label, each round's median seconds from one step to the next. A round is one short run of each."""
    return shardwise.launch(_take_turns, ranks, workload, rounds)


def _take_turns(workload, rounds):
    device = start_rank()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    times = {}
    for _, host, transport in itertools.product(
        range(rounds), (_lightning, _catalyst), (None, "auto", "network")
    ):
        marks = []
        host(workload, device, transport, lambda marks=marks: marks.append(now(device)))
        gaps = [after - before for before, after in itertools.pairwise(marks[WARM_UP_STEPS:])]
        times.setdefault((host.__name__[1:], transport), []).append(statistics.median(gaps))
    return times


def _lightning(workload, device, transport, mark):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = workload.model()

        def training_step(self, batch):
            mark()
            return workload.loss(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), **ADAMW)

    trainer = lightning.Trainer(
        strategy=ShardwiseStrategy("ddp", transport=transport) if transport else DDPStrategy(),
        accelerator=device.type,
        devices=dist.get_world_size(),
        plugins=[TorchElasticEnvironment()],
        max_epochs=1,
        use_distributed_sampler=False,
        barebones=True,
    )
    trainer.fit(Module(), DataLoader([workload.batch(dist.get_rank(), "cpu")] * STEPS, batch_size=None))


class _TorchEngine:
    """The least that Catalyst's runner needs. Its own engines no longer start."""

    distributed_type, use_fp16 = "MULTI_CPU", False

    def __init__(self, device):
        self.device, self.process_index, self.num_processes = device, dist.get_rank(), dist.get_world_size()
        self.is_main_process = self.process_index == 0

    def prepare(self, one):
        return DistributedDataParallel(one.to(self.device)) if isinstance(one, torch.nn.Module) else one

    def spawn(self, function):
        return function()

    def backward(self, loss):
        loss.backward()

    def mean_reduce_ddp_metrics(self, metrics):
        return metrics

    def setup(self, *_, **__):
        pass

    cleanup = wait_for_everyone = unscale_gradients = setup
    local_main_process_first = staticmethod(contextlib.nullcontext)


def _catalyst(workload, device, transport, mark):
    class Runner(dl.Runner):
        def get_loggers(self):
            return {}

        def handle_batch(self, batch):
            mark()
            self.engine.backward(workload.loss(self.model(batch[0].to(device)), batch[1].to(device)))
            self.optimizer.step()
            self.optimizer.zero_grad()

    model = workload.model()
    x, y = workload.batch(dist.get_rank(), "cpu")
    # Ours shares a loader between the ranks, and torch's does not.
    rows = list(zip(x, y, strict=True)) * STEPS * (dist.get_world_size() if transport else 1)
    Runner().train(
        engine=ShardwiseEngine("ddp", transport=transport) if transport else _TorchEngine(device),
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), **ADAMW),
        loaders={"train": DataLoader(rows, batch_size=len(x))},
        num_epochs=1,
    )
