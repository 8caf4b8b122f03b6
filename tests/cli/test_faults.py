"""`shardwise train` with its own launcher and under torchrun, when processes fail."""

import signal

import pytest

from benchmarks.soak import soak
from shardwise.cli import main
from shardwise.cli.output import Output
from tests.cli.processes import Job
from tests.cli.reference import ROOT, TASK, assert_ends_as
from tests.ranks import free_port

pytestmark = pytest.mark.scripts

# A shell's background jobs start with Ctrl-C ignored.
COMMAND = (
    "import signal, sys, shardwise.cli as c; signal.signal(2, signal.default_int_handler); sys.exit(c.main())"
)
ENDLESS = ["train", TASK, "steps=100000", "checkpoint.every=null", "workers=1"]


def test_each_fault_of_a_rank_is_named_last_and_the_run_goes_on_afterwards(
    reference, tmp_path, monkeypatch, capfd
):
    output = Output(tmp_path / "run")
    for fault, saved, message in [
        ("models", 0, "0.weight"),
        ("raise:4", 3, "Rank 1 failed: ValueError: bad batch"),
        ("SIGKILL:2", 3, "Rank 1 was killed by SIGKILL"),
        ("stall:4", 6, "Rank 1 stalled"),
        ("late:1", 8, "Rank 1 exited with status 3"),
    ]:
        monkeypatch.setenv("FAULT", fault)
        timeout = ["engine.timeout=4"] if "stall" in fault else []
        assert main(["train", TASK, f"output={output.path}", *timeout]) == 1
        printed = capfd.readouterr().err
        assert message in printed.splitlines()[-1]
        assert "Traceback" not in printed
        assert output.last_saved_step() == saved
    assert_ends_as(output.path, reference)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda one: one.name)
def test_signal_to_the_launcher_leaves_no_process_and_saves_if_it_can(tmp_path, number):
    with Job("-c", COMMAND, *ENDLESS, f"output={tmp_path}", cwd=ROOT) as job:
        job.wait_for("step 2/")
        assert len(job.descendants()) >= 4
        if number == signal.SIGTERM:  # as torchrun and SLURM do
            for worker in job.rank(1).children():
                worker.terminate()
        job.process.send_signal(number)
        assert job.finish() == (-number if number == signal.SIGKILL else 128 + number), job.text
        assert "Traceback" not in job.text
    if number != signal.SIGKILL:
        assert Output(tmp_path).last_saved_step() == Output(tmp_path).rows()[-1]["step"] >= 2


def test_second_ctrl_c_ends_a_run_that_cannot_finish_its_step(tmp_path):
    with Job("-c", COMMAND, *ENDLESS, f"output={tmp_path}", cwd=ROOT, env={"FAULT": "stall:2"}) as job:
        job.wait_for("stalling")
        job.process.send_signal(signal.SIGINT)
        job.wait_for("Ctrl-C again")
        job.process.send_signal(signal.SIGINT)
        assert job.finish() == 130


def test_ranks_save_and_end_when_sigusr1_kills_their_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    with Job(*torchrun, "-m", "shardwise", *ENDLESS, f"output={tmp_path}", cwd=ROOT) as job:
        job.wait_for("step 2/")
        job.process.send_signal(signal.SIGUSR1)
        assert job.finish() == -signal.SIGUSR1
        assert "Traceback" not in job.text
    assert Output(tmp_path).last_saved_step() == Output(tmp_path).rows()[-1]["step"] >= 2


def test_two_torchrun_nodes_train_save_and_resume_by_themselves(reference, tmp_path):
    torchrun = (
        "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts 1 --master-addr 127.0.0.1"
    )
    port = free_port()

    def node(number):
        place = ["--master-port", port, "--node-rank", number]
        train = ["-m", "shardwise", "train", TASK, f"output={tmp_path / 'run'}"]
        return Job(*torchrun.split(), *place, *train, cwd=ROOT, env={"FAULT": "SIGKILL:5"})

    with node(0) as first, node(1) as second:
        assert (first.finish(), second.finish()) == (0, 0), first.text + second.text
        assert "Resuming after step 3" in first.text
    assert_ends_as(tmp_path / "run", reference)


@pytest.mark.parametrize("host", ["plain", "lightning"])
def test_the_tasks_of_srun_train_one_model(reference, tmp_path, host):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "SLURM_JOB_ID": "7"}
    step |= {"SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": str(free_port())}

    def task(number):
        train = ["-m", "shardwise", "train", TASK, f"host={host}", f"output={tmp_path / 'run'}"]
        return Job(*train, cwd=ROOT, env=step | {"SLURM_PROCID": number, "SLURM_LOCALID": number})

    with task("0") as first, task("1") as second:
        assert (first.finish(), second.finish()) == (0, 0), first.text + second.text
        assert "2 x cpu" in first.text
    assert_ends_as(tmp_path / "run", reference)


def test_soak_ends_on_exactly_the_uninterrupted_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    difference, hits = soak([TASK, "model.dropout=0.1"], kills=2, seed=0, folder=tmp_path, steps_per_kill=50)
    assert difference == 0
    assert (hits["saving"], hits["training"]) == (1, 1)
