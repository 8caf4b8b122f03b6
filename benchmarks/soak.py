"""Kill a rank again and again, and check that training still ends on the uninterrupted run's weights.

    python -m benchmarks.soak --kills 50 --seed 0 engine.name=fsdp

The job is `shardwise train` under `torchrun --max-restarts`, and nothing but its own checkpoints brings it back.
"""

import argparse
import collections
import contextlib
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from shardwise.cli import main as shardwise
from shardwise.cli.output import Output
from shardwise.engines.checkpoint import export, latest

#: Of every ten kills. A moment in training falls inside a save often enough too.
MOMENTS = ["saving", "training"] * 4 + ["training", "starting"]
SAVE_EVERY = 2
#: More than an attempt can take before its kill lands, so that the job outlasts all kills.
STEPS_PER_KILL = 8


class Job:
    def __init__(self, arguments, ranks, restarts, output, log):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        torchrun = f"-m torch.distributed.run --nproc-per-node {ranks} --max-restarts {restarts}"
        torchrun += f" --master-addr 127.0.0.1 --master-port {port} -m shardwise train"
        command = [sys.executable, *torchrun.split(), *arguments, f"output={output}"]
        self.process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        self._agent = psutil.Process(self.process.pid)
        self.output, self.log, self._size = Output(output), Path(log.name), ranks

    def wait_for(self, condition, pause=0.001):
        deadline = time.monotonic() + 300
        while not (result := condition()):
            if (self.process.poll() is not None and not condition()) or time.monotonic() > deadline:
                raise RuntimeError(f"The job ended early or hangs:\n{self.log.read_text()[-4000:]}")
            time.sleep(pause)
        return result

    def ranks(self, attempt):
        """The processes of that attempt by rank, once all exist."""
        found = {}
        for child in self._agent.children() if self._agent.is_running() else ():
            with contextlib.suppress(psutil.Error):
                if (variables := child.environ()).get("TORCHELASTIC_RESTART_COUNT") == str(attempt):
                    found[int(variables["RANK"])] = child
        return found if len(found) == self._size else None

    def steps_logged(self):
        return self.log.read_bytes().count(b" samples/s\n")

    def data_files(self):
        try:
            return set(self.output.path.glob("checkpoints/*/*-rank*"))
        except FileNotFoundError:  # an old checkpoint went while it was being listed
            return set()

    def stop(self):
        if self.process.poll() is None:
            for process in [*self._agent.children(recursive=True), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()


def kill_one(job, attempt, moment, rng):
    """Returns the rank that was killed, and whether that left a save unfinished."""
    ranks = job.wait_for(lambda: job.ranks(attempt), pause=0.02)
    before, victim = job.data_files(), rng.choice(sorted(ranks))
    steps, fraction = job.steps_logged() + rng.randint(1, 3), rng.random()
    if moment == "starting":
        time.sleep(2 * fraction)
    else:
        job.wait_for(lambda: job.steps_logged() >= steps, pause=0.002)
        if moment == "saving":
            known = job.data_files()
            job.wait_for(lambda: job.data_files() - known, pause=0.0002)
        else:  # the next step shows how long one takes
            started = time.monotonic()
            job.wait_for(lambda: job.steps_logged() > steps)
            time.sleep(fraction * (time.monotonic() - started))
    ranks[victim].kill()
    job.wait_for(lambda: not any(process.is_running() for process in ranks.values()), pause=0.02)
    return victim, any(latest(file.parent) is None for file in job.data_files() - before)


def soak(arguments, kills, seed, folder, ranks=2, steps_per_kill=STEPS_PER_KILL):
    """Returns the largest difference between the two runs' final weights, and what the kills hit."""
    rng, hits = random.Random(seed), collections.Counter()
    steps = steps_per_kill * (kills + 1)
    arguments = [
        *arguments,
        f"steps={steps}",
        f"checkpoint.every={SAVE_EVERY}",
        "log_every=1",
        f"devices={ranks}",
    ]
    if shardwise(["train", *arguments, f"output={folder / 'calm'}", f"log_every={steps}"]):
        raise RuntimeError("The uninterrupted run failed.")
    with (folder / "log").open("ab") as log:
        job = Job(arguments, ranks, kills, folder / "killed", log)
        try:
            for attempt in range(kills):
                moment = MOMENTS[attempt % len(MOMENTS)]
                victim, torn = kill_one(job, attempt, moment, rng)
                hits.update([moment, *["unfinished saves"] * torn])
                saved = job.output.last_saved_step()
                print(f"kill {attempt + 1}: rank {victim} while {moment}, step {saved} saved", flush=True)
            job.wait_for(lambda: job.process.poll() == 0, pause=0.1)
        finally:
            job.stop()
    weights = []
    for name in ("calm", "killed"):
        export(Output(folder / name).checkpoint(steps), folder / f"{name}.pt", only="model")
        weights.append(torch.load(folder / f"{name}.pt"))
    if [row["step"] for row in job.output.rows()] != list(range(1, steps + 1)):
        raise RuntimeError("metrics.jsonl does not list every step exactly once.")
    differences = [(tensor - weights[1][key]).abs().max() for key, tensor in weights[0].items()]
    return torch.stack(differences).max().item(), hits


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config", default="gpt")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.setdefault(
        "OMP_NUM_THREADS", "1"
    )  # in both runs, since the number of threads changes rounding
    with tempfile.TemporaryDirectory() as folder:
        arguments = [options.config, *options.overrides]
        difference, hits = soak(arguments, options.kills, options.seed, Path(folder), options.ranks)
    print(f"{options.kills} kills {dict(hits)}. Largest difference in the final weights: {difference:g}")
    return 0 if difference == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
