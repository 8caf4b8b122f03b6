"""Two nodes, which are network namespaces joined by one link. Only root may make those."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.cli.processes import wait_until

pytestmark = pytest.mark.scripts

ADDRESSES = "192.0.2.1", "192.0.2.2"

PROGRAM = """
import pathlib, signal, sys, time, torch, shardwise

def train():
    signal.signal(signal.SIGTERM, lambda *_: None)  # as a program does that saves after its step
    with shardwise.create_engine("sharded_ddp", timeout=timeout) as engine:
        model = engine.prepare(torch.nn.Linear(2, 2))
        while True:
            engine.backward(model(torch.ones(2)).sum())
            pathlib.Path(f"training{engine.rank}").touch()
            time.sleep(0.05)

node, timeout = map(int, sys.argv[1:3])
shardwise.launch(train, 2, address=sys.argv[3], port=29500, first_rank=node, local_world_size=1)
"""


class Node:
    def __init__(self, stack, folder):
        self._stack, self._folder = stack, folder
        holder = self._start(["unshare", "--net", "--mount", "sleep", "3600"])
        own = os.readlink("/proc/self/ns/net")
        wait_until(lambda: open(f"/proc/{holder.pid}/comm").read() == "sleep\n", "a namespace")  # noqa: SIM115
        assert os.readlink(f"/proc/{holder.pid}/ns/net") != own
        self.pid = holder.pid
        self._enter = ["nsenter", "--target", str(holder.pid), "--net", "--mount", f"--wd={folder}"]

    def run(self, command):
        subprocess.run([*self._enter, *command.split()], check=True)

    def python(self, *arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
        command = [*self._enter, sys.executable, *map(str, arguments)]
        return self._start(
            command, env=environment | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    def _start(self, command, **how):
        process = self._stack.enter_context(subprocess.Popen(command, text=True, **how))
        self._stack.callback(process.kill)
        return process


@pytest.fixture
def nodes(tmp_path):
    """The first node is called `head`, which on that node itself means loopback, as it does on Debian."""
    tools = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
    if not tools or subprocess.run(["unshare", "--net", "--mount", "true"], check=False).returncode:
        pytest.skip("needs the right to make network namespaces")
    with contextlib.ExitStack() as stack:
        pair = Node(stack, tmp_path), Node(stack, tmp_path)
        pair[0].run(f"ip link add link0 type veth peer name link1 netns {pair[1].pid}")
        for index, node in enumerate(pair):
            hosts = tmp_path / f"hosts{index}"
            head = ADDRESSES[0] if index else "127.0.1.1"
            hosts.write_text(f"127.0.0.1 localhost {os.uname().nodename}\n{head} head\n")
            node.run(f"mount --bind {hosts} /etc/hosts")
            node.run(f"ip address add {ADDRESSES[index]}/24 dev link{index}")
            node.run(f"ip link set link{index} up")
            node.run("ip link set lo up")
        yield pair


def test_tasks_of_srun_find_the_interface_between_their_nodes(nodes):
    program = """
import torch, shardwise
with shardwise.create_engine("ddp") as engine:
    print("mean", engine.mean(torch.tensor(engine.rank)).item())
"""
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "head,other", "SLURM_JOB_ID": "7"}
    tasks = [node.python("-c", program, SLURM_PROCID=str(rank), **step) for rank, node in enumerate(nodes)]
    for task in tasks:
        assert "mean 0.5" in task.communicate(timeout=120)[0]


@pytest.mark.parametrize("terminated", [False, True])
def test_launchers_that_are_cut_off_end_after_the_timeout_or_on_sigterm(nodes, tmp_path, terminated):
    timeout = 1800 if terminated else 5
    launchers = [node.python("-c", PROGRAM, index, timeout, "head") for index, node in enumerate(nodes)]
    wait_until(
        lambda: len(list(tmp_path.glob("training*"))) == 2 or any(one.poll() for one in launchers), "training"
    )
    nodes[0].run("ip link set link0 down")
    if terminated:
        for launcher in launchers:
            launcher.send_signal(signal.SIGTERM)
    for launcher in launchers:
        text = launcher.communicate(timeout=120)[0]
        assert launcher.returncode == 1, text
        assert ("is cut off" if terminated else "stalled") in text.splitlines()[-1], text
