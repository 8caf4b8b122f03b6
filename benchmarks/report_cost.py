"""What it costs each step that `engine.report()` can be called: python -m benchmarks.report_cost

That is far below the noise between two steps. So one step's spans are noted, and run again without the work inside
them, together with the model's hooks and the count of its gradients.
"""

import itertools
import time
from unittest import mock

import torch

import shardwise
from benchmarks import measure
from benchmarks.workloads import ADAMW, Workload

REPEATS = 200


def cost(name, workload):
    """The processor's seconds for the timing, and for a whole step."""
    with shardwise.create_engine(name, device="cpu") as engine:
        model = workload.model()
        model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters(), **ADAMW))
        clock, batch = engine.parallelism.world.clock, workload.batch(engine.rank, engine.device)
        for _ in range(5):
            started = time.thread_time()
            with mock.patch.object(clock, "span", wraps=clock.span) as spans:
                engine.zero_grad(optimizer)
                engine.forward_backward(model, *batch, workload.loss)
                engine.step(optimizer)
            step = time.thread_time() - started
        calls = [call.args for call in spans.call_args_list]
        hooks, output = model.__prepare_scriptable__.__self__, torch.ones(1, requires_grad=True)
        started = time.thread_time()
        for _ in range(REPEATS):
            hooks._before()
            hooks._after(model, (), output + 1)
            for arguments in calls:
                with clock.span(*arguments):
                    pass
            engine._session.usage.count_gradients(optimizer)
            clock.end_step()
        return (time.thread_time() - started) / REPEATS, step


def main():
    measure.start_rank()
    for model, name in itertools.product(["gpt", "small-tensors"], ["ddp", "sharded_ddp", "fsdp"]):
        timing, step = cost(name, Workload(model))
        if torch.distributed.get_rank() == 0:
            print(f"{model:14} {name:12} {1000 * timing:.2f} ms of {1000 * step:.0f} ms, {timing / step:.2%}")


if __name__ == "__main__":
    shardwise.launch(main, 2)
