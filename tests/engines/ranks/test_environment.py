"""Ranks that srun or mpirun has started find each other, and their node and device."""

import contextlib
import os
import socket
import subprocess

import pytest
import torch

import shardwise
from shardwise.engines.launch import running_as_rank
from shardwise.engines.ranks.devices import choose_device
from shardwise.engines.ranks.environment import Task, first_host, scheduled_task
from tests.cli.processes import Job
from tests.engines.ranks.tasks import run_tasks
from tests.ranks import free_port


def srun(rank, size=2, **others):
    variables = {"PROCID": rank, "LOCALID": rank, "NTASKS": size, "STEP_NUM_TASKS": size, "STEP_ID": 0}
    return {f"SLURM_{name}": value for name, value in (variables | others).items()}


def mpirun(rank, size=2, local_size=2):
    variables = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank % local_size, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in variables.items()}


@pytest.fixture
def environment(monkeypatch):
    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


def one_step():
    with shardwise.create_engine("ddp") as engine:
        model = engine.prepare(torch.nn.Linear(1, 1))
        engine.backward(model(torch.full((1,), 1.0 + engine.rank)).mean())
        return engine.rank, engine.parallelism.world.local_size, model.weight.grad.item()


@pytest.mark.parametrize("launcher", [lambda rank: srun(rank, STEP_NODELIST="127.0.0.[1-2]"), mpirun])
def test_tasks_train_one_model_with_one_engine_after_another_and_under_launch(launcher):
    def script():
        def launched():
            return one_step(), os.environ["LOCAL_RANK"]

        results = one_step(), one_step(), shardwise.launch(launched)
        return *results, {"RANK", "GLOO_SOCKET_IFNAME"} & os.environ.keys()

    port = {"MASTER_PORT": free_port()}
    for rank, results in enumerate(run_tasks(script, [launcher(rank) | port for rank in range(2)])):
        assert results == ((rank, 2, 1.5), (rank, 2, 1.5), ((rank, 2, 1.5), str(rank)), set())


def test_command_at_the_prompt_of_srun_pty_stands_alone(environment):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as shell:
        environment(srun(0, 4, PTY_PORT=1, TASK_PID=shell.pid))
        assert one_step() == (0, 1, 1.0)


def devices_without_local_rank(machines, current, *, has_group=False):
    """Each rank's GPU, of two, and a mean over the ranks. `current` is what `set_device` has left on each."""

    def script():
        if has_group:
            torch.distributed.init_process_group("gloo")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: os.environ["MACHINE"])
            own = current[int(os.environ["RANK"])]
            for name, answer in {"is_available": True, "device_count": 2, "current_device": own}.items():
                patch.setattr(torch.cuda, name, lambda answer=answer: answer)
            device = choose_device("cuda" if has_group else "auto")
        with shardwise.create_engine("ddp") as engine:
            return device.index, engine.mean(float(engine.rank))

    shared = {"WORLD_SIZE": len(machines), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return run_tasks(script, [shared | {"RANK": rank, "MACHINE": name} for rank, name in enumerate(machines)])


def test_ranks_without_local_rank_count_those_on_their_node():
    assert devices_without_local_rank("aba", [0, 0, 0]) == [(0, 1), (0, 1), (1, 1)]


@pytest.mark.parametrize("has_group", [False, True])
def test_ranks_of_several_nodes_keep_the_gpu_that_they_have_set(has_group):
    assert devices_without_local_rank("aab", [0, 1, 0], has_group=has_group) == [(0, 1), (1, 1), (0, 1)]


@pytest.mark.scripts
def test_rank_0_that_freezes_with_the_store_is_named():
    program = """
import os, signal, shardwise
with shardwise.create_engine("ddp", timeout=3) as engine:
    engine.barrier()
    if engine.rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    engine.barrier()
"""
    with contextlib.ExitStack() as stack:
        shared = {"MASTER_PORT": free_port(), "SLURM_STEP_NUM_NODES": 1}
        environments = [
            {key: str(value) for key, value in (srun(rank, 3) | shared).items()} for rank in range(3)
        ]
        for job in [stack.enter_context(Job("-c", program, env=one)) for one in environments][1:]:
            assert job.finish() == 1, job.text
            assert "Rank 0 stalled" in job.text


def test_tasks_that_are_told_to_stand_alone_do():
    alone = {"RANK": 0, "WORLD_SIZE": 1}
    assert run_tasks(one_step, [srun(rank) | alone for rank in range(2)]) == [(0, 1, 1.0)] * 2


@pytest.mark.scripts
def test_a_task_that_gives_local_world_size_starts_its_own_ranks(environment):
    environment(srun(1))
    assert shardwise.launch(lambda: (os.environ["RANK"], os.getppid()), 1, local_world_size=1) == (
        "0",
        os.getpid(),
    )


@pytest.mark.parametrize(
    ("variables", "task"),
    [
        ({"SLURM_NTASKS": 4, "SLURM_PROCID": 0}, None),  # a batch script
        ({"SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_STEP_ID": 2**32 - 6}, None),  # salloc's shell
        (srun(0, 1, NTASKS=8), None),
        (srun(0, 4, PTY_PORT=1) | {"PMI_RANK": 0, "PMI_SIZE": 4}, None),  # the shell of srun --pty
        (srun(0, 4, PTY_PORT=1, TASK_PID=os.getpid()), Task("srun", 0, 4, 0, None)),  # srun inside that shell
        (srun(1, 4, PTY_PORT=1), Task("srun", 1, 4, 1, None)),
        ({"SLURM_NTASKS": 4, "SLURM_PROCID": 3, "SLURM_STEP_ID": 1}, Task("srun", 3, 4, None, None)),
        (srun(9, 11, LOCALID=1, NODEID=2, STEP_TASKS_PER_NODE="4(x2),3"), Task("srun", 9, 11, 1, 3)),
        (srun(1, STEP_NUM_NODES=1) | {"PMI_RANK": 1, "PMI_SIZE": 2}, Task("srun", 1, 2, 1, 2)),
        (srun(1) | mpirun(5, 8, 4), Task("mpirun", 5, 8, 1, 4)),
        (
            {"PMI_RANK": 2, "PMI_SIZE": 3, "MPI_LOCALRANKID": 2, "MPI_LOCALNRANKS": 3},
            Task("mpirun", 2, 3, 2, 3),
        ),
        (mpirun(0, 1, 1), None),
        (srun(1) | {"RANK": 5, "WORLD_SIZE": 8}, None),
    ],
)
def test_a_task_is_told_from_a_process_that_stands_alone(environment, variables, task):
    environment(variables)
    assert scheduled_task() == task
    assert running_as_rank() == (task is not None or "RANK" in variables)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu7", "gpu7"),
        ("a1,b[2-3]", "a1"),
        ("node[007-009,012],login", "node007"),
        ("rack[1,4]-gpu[07-12].site", "rack1-gpu07.site"),
    ],
)
def test_rank_0_is_on_the_first_node_of_the_list(nodes, first):
    assert first_host(nodes) == first


def test_steps_meet_on_different_ports_unless_told_where(environment):
    places = []
    for others in ({}, {"SLURM_STEP_ID": 1}, {"MASTER_ADDR": "head", "MASTER_PORT": 1234}):
        environment(srun(1, JOB_ID=77, STEP_NODELIST="n[3-4]", JOB_NODELIST="n[1-4]") | others)
        places.append((scheduled_task().address(), scheduled_task().port()))
    assert [address for address, _ in places] == ["n3", "n3", "head"]
    assert places[0][1] != places[1][1] != places[2][1] == 1234


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (mpirun(1, 4), "Pass that node's address to all ranks as MASTER_ADDR"),
        ({"SLURM_STEP_NUM_TASKS": 4}, "SLURM_PROCID"),
        (srun(2), "rank 2 of 2"),
        (mpirun(1) | {"MASTER_PORT": "auto"}, "MASTER_PORT takes a whole number, not 'auto'"),
    ],
)
def test_a_task_that_cannot_find_the_others_does_not_train_alone(environment, variables, words):
    environment(variables)
    for start in (lambda: shardwise.create_engine("ddp").rank, lambda: shardwise.launch(print)):
        with pytest.raises(shardwise.ConfigError, match=words):
            start()


def test_a_rank_without_an_address_is_told_what_is_missing(environment):
    environment({"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"})
    with pytest.raises(shardwise.ConfigError, match="MASTER_PORT does not say"):
        shardwise.create_engine("ddp").barrier()


def test_a_wrong_interface_is_named_with_the_variable():
    def script():
        with pytest.raises(shardwise.PeerError, match=r"interface 'none0'.*set GLOO_SOCKET_IFNAME"):
            one_step()

    variables = {"MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "none0"}
    run_tasks(script, [mpirun(rank) | variables for rank in range(2)])


def test_ranks_find_out_which_of_them_share_a_node(ranks):
    def script(layouts):
        found = []
        for names, stated in layouts:
            with pytest.MonkeyPatch.context() as patch, shardwise.create_engine("ddp") as engine:
                patch.setattr(socket, "gethostname", lambda name=names[engine.rank]: name)
                patch.setenv("LOCAL_WORLD_SIZE", stated)
                try:
                    found.append(engine.parallelism.world.local_size)
                except shardwise.ConfigError as error:
                    found.append(str(error))
        return found

    layouts = [("aaa", ""), ("abc", ""), ("aaa", "1"), ("aab", ""), ("aba", "")]
    for *sizes, uneven, cyclic in ranks(3).run(script, layouts):
        assert sizes == [3, 1, 1]
        assert "different numbers of ranks, from 1 to 2" in uneven
        assert "not neighbours" in cyclic


@pytest.mark.parametrize(("name", "backend"), [("MPS", torch.backends.mps), ("XPU", torch.xpu)])
def test_a_machine_with_another_accelerator_says_that_it_trains_on_the_cpu(
    monkeypatch, recwarn, name, backend
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(backend, "is_available", lambda: True)
    assert shardwise.create_engine("single", device="cpu").device.type == "cpu"
    assert not [warning for warning in recwarn if name in str(warning.message)]
    with pytest.warns(UserWarning, match=f"{name} device.*trains on the CPU"):
        assert shardwise.create_engine("single").device.type == "cpu"


@pytest.mark.scripts
@pytest.mark.cold
def test_one_process_trains_without_what_only_posix_has(tmp_path):
    program = """
import os, sys, torch, torch._dynamo
sys.modules["fcntl"] = sys.modules["resource"] = None
import shardwise
with shardwise.create_engine("single") as engine:
    model = torch.nn.Linear(1, 1)
    model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    engine.backward(model(torch.ones(1, device=engine.device)).sum())
    assert engine.step(optimizer)
    engine.save("saved", model=model)
    engine.load("saved", model=model)
"""
    with Job("-c", program, cwd=tmp_path) as job:
        assert job.finish() == 0, job.text
