"""What `launch` gives the ranks and takes back. Every launch here starts real processes."""

import concurrent.futures
import contextlib
import operator
import os
import signal
import socket
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from shardwise.engines.errors import ConfigError, PeerError, ShardwiseError
from shardwise.engines.launch import RankError, launch, rendezvous
from shardwise.engines.launch.failures import Failure, causes_first
from shardwise.engines.launch.rendezvous import Rendezvous
from shardwise.engines.ranks.store import fresh_store
from tests.cli.processes import Job
from tests.ranks import free_port

FLAGS = {
    "cudnn.allow_tf32": False,
    "cudnn.benchmark": True,
    "cudnn.deterministic": True,
    "mkldnn.enabled": False,
}


@pytest.fixture(scope="module")
def launched():
    """One launch of a closure, and what each rank saw in it."""
    weights, flags = torch.zeros(3), FLAGS

    def look(step):
        dist.init_process_group("gloo")
        weights.add_(step * (dist.get_rank() + 1))
        dist.barrier()
        listening = psutil.Process(os.getppid()).net_connections()
        seen = [None] * dist.get_world_size()
        own = {
            "weights": weights.tolist(),
            "environment": dict(os.environ),
            "threads": torch.get_num_threads(),
            "random": torch.rand(1).item(),
            "store": [c.laddr.ip for c in listening if c.laddr.port == int(os.environ["MASTER_PORT"])],
            "flags": operator.attrgetter(*flags)(torch.backends),
            "cudnn": torch.backends.cudnn.benchmark,
            "nested": launch(os.getpid, 2) == os.getpid(),
        }
        dist.all_gather_object(seen, own)
        return {"rank": dist.get_rank(), "seen": seen, "large": torch.ones(2_000_000)}

    before = set(psutil.Process().children())
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng():
        patch.delenv("OMP_NUM_THREADS", raising=False)
        for path, value in flags.items():
            owner, _, name = path.rpartition(".")
            patch.setattr(operator.attrgetter(owner)(torch.backends), name, value)
        torch.set_num_threads(2)
        torch.seed()
        try:
            result = launch(look, 2, 10.0)
        finally:
            torch.set_num_threads(1)
    return result | {"weights": weights, "left": set(psutil.Process().children()) - before}


def test_result_of_rank_0_comes_back(launched):
    assert launched["rank"] == 0
    assert launched["large"].sum() == 2_000_000


def test_each_rank_has_its_own_copy_of_a_tensor(launched):
    assert [seen["weights"] for seen in launched["seen"]] == [[10.0] * 3, [20.0] * 3]
    assert not launched["weights"].any()
    assert not launched["weights"].is_shared()


def test_ranks_get_torchruns_variables_and_the_launcher_keeps_none(launched):
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    values = [[seen["environment"][name] for name in names] for seen in launched["seen"]]
    assert values == [["0", "0", "2", "2", "0"], ["1", "1", "2", "2", "0"]]
    assert not {*names, "MASTER_PORT"} & os.environ.keys()


def test_ranks_get_the_backends_flags(launched):
    assert [seen["flags"] for seen in launched["seen"]] == [tuple(FLAGS.values())] * 2
    assert all(seen["cudnn"] for seen in launched["seen"])


def test_threads_are_split_between_ranks(launched):
    assert [seen["threads"] for seen in launched["seen"]] == [1, 1]


def test_ranks_of_an_unseeded_script_draw_differently(launched):
    assert len({seen["random"] for seen in launched["seen"]}) == 2


def test_launcher_hosts_the_store_on_loopback_only(launched):
    assert set(launched["seen"][0]["store"]) == {"127.0.0.1"}


def test_launch_inside_a_rank_just_calls(launched):
    assert all(seen["nested"] for seen in launched["seen"])


def test_nothing_is_left_after_success(launched):
    assert launched["left"] == set()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.scripts
def test_script_without_main_guard_carries_its_classes_and_settings(tmp_path):
    (tmp_path / "script.py").write_text(
        """
import dataclasses, pickle, torch
from shardwise.engines import registry
from shardwise.engines.launch import launch

@dataclasses.dataclass
class Point:
    x: float

class Mine(registry.parallelism_class("single")):
    pass

def work():
    assert registry.parallelism_class("my_alias").__name__ == "Mine"
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert not torch.backends.cuda.flash_sdp_enabled()
    assert torch.ones(1).is_meta
    return pickle.loads(pickle.dumps(Point(torch.rand((), device="cpu").item()))), torch.ones(1).dtype

print("top level")
registry.register_parallelism("mine", Mine, aliases=["my_alias"])
torch.set_default_dtype(torch.float64)
torch.manual_seed(7)
torch.backends.cudnn.conv.fp32_precision = "ieee"
torch.backends.cuda.matmul.fp32_precision = "tf32"
torch.backends.cuda.enable_flash_sdp(False)
torch.set_default_device("meta")
assert launch(work, 1) == (Point(torch.rand((), device="cpu").item()), torch.float64)
"""
    )
    with Job("script.py", cwd=tmp_path) as job:
        assert job.finish() == 0, job.text
        assert job.text.count("top level") == 1


@pytest.mark.scripts
@pytest.mark.parametrize("fails", [False, True])
def test_two_launchers_make_one_job_and_share_its_first_cause(fails):
    def work():
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        if fails and dist.get_rank() == 1:
            raise KeyError(f"sum {total}, local rank {os.environ['LOCAL_RANK']}")
        return total.item()

    node = {"port": free_port(), "local_world_size": 1}
    with concurrent.futures.ThreadPoolExecutor() as threads:
        nodes = [threads.submit(launch, work, 2, first_rank=rank, **node) for rank in (1, 0)]
    if not fails:
        assert [node.result() for node in nodes] == [None, 3]
        return
    for error in (node.exception() for node in nodes):
        assert isinstance(error, RankError)
        assert str(error) == "Rank 1 failed: KeyError: 'sum 3, local rank 0'"


def test_the_first_node_waits_for_a_slow_node_and_not_for_a_silent_one(monkeypatch):
    port = free_port()
    first, second = (Rendezvous("127.0.0.1", port, range(rank, rank + 1), 2) for rank in range(2))
    with contextlib.closing(first), concurrent.futures.ThreadPoolExecutor() as threads:
        verdict = threads.submit(first.finish, None)
        assert not concurrent.futures.wait([verdict], 0.5).done
        second.close()
        monkeypatch.setattr(rendezvous, "_SILENT_SECONDS", 2)
        assert "The launcher of rank 1 has not answered" in verdict.result().summary


def test_a_node_that_is_ahead_does_not_join_the_job_before():
    port = free_port()

    def two_jobs(rank):
        verdicts = []
        for job in range(2):
            with contextlib.closing(Rendezvous("127.0.0.1", port, range(rank, rank + 1), 2)) as node:
                time.sleep(0.5 * (rank == job == 0))
                verdicts.append(node.finish(Failure(1, "late") if rank == job == 1 else None))
        return [verdict and verdict.summary for verdict in verdicts]

    with concurrent.futures.ThreadPoolExecutor() as threads:
        assert list(threads.map(two_jobs, range(2))) == [[None, "late"]] * 2


def test_nodes_that_disagree_on_the_layout_are_refused(monkeypatch):
    monkeypatch.setattr(rendezvous, "_SILENT_SECONDS", 0)
    with contextlib.closing(Rendezvous("127.0.0.1", port := free_port(), range(2), 4)):
        with pytest.raises(ConfigError, match="world_size=4, and this one 3"):
            launch(print, 3, port=port, first_rank=2, local_world_size=1)
        with pytest.raises(ConfigError, match="its own first_rank"):
            launch(print, 4, port=port, first_rank=1, local_world_size=2)


def test_other_size_under_torchrun_is_pointed_out(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.warns(UserWarning, match="3 ranks run already"):
        assert launch(divmod, 2, 7, 2) == (3, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"world_size": 0}, "at least 1"),
        ({"world_size": "2"}, "whole number"),
        ({"world_size": 2, "first_rank": 1}, "local_world_size"),
        ({"world_size": 4, "local_world_size": 2}, "same address and port"),
        ({"world_size": 2, "port": 70000}, "65535"),
    ],
)
def test_impossible_layout_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        launch(print, **arguments)


def test_argument_that_cannot_travel_is_named():
    with pytest.raises(ShardwiseError, match=r"cannot be sent.*lock.*inside the function"):
        launch(print, 2, threading.Lock())


def test_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ShardwiseError, match=f"Cannot listen on 127.0.0.1:{port}"):
            launch(print, 2, port=port)


@given(st.permutations(range(4)))
def test_cause_wins_over_consequences_that_were_reported_earlier(order):
    makers = [
        lambda: Failure.from_exception(0, PeerError("rank 3 is gone")),
        lambda: Failure.from_exception(1, RuntimeError("[gloo/pair.cc:547] Connection closed by peer")),
        lambda: Failure.from_exit(2, -signal.SIGABRT),
        lambda: Failure.from_exception(3, ValueError("the cause")),
    ]
    assert causes_first([makers[index]() for index in order])[0].rank == 3


def test_restarted_ranks_see_no_key_of_a_dead_attempt():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def join(rank, seconds=60):
        return fresh_store(dist.TCPStore("127.0.0.1", server.port), rank, 3, seconds)

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        first = list(threads.map(join, range(3)))
        first[0].set("address", "old")
        with pytest.raises(PeerError, match="Rank 0 did not"):
            join(1, seconds=0.05)
        with pytest.raises(PeerError, match="Rank 1, 2 did not"):
            join(0, seconds=0.05)
        second = list(threads.map(join, range(3)))
    assert [store.check(["address"]) for store in first + second] == [True] * 3 + [False] * 3
    second[2].set("address", "new")
    assert second[0].get("address") == b"new"
