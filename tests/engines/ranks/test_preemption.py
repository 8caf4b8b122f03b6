"""A signal to any rank is noted, agreed on between steps, and otherwise left as the program has set it."""

import os
import pickle
import pty
import signal

import pytest
from torch.utils.data import DataLoader

import shardwise
from shardwise.engines.ranks.preemption import SIGNALS, Preempted, Preemption, handling


@pytest.fixture(autouse=True)
def _usual_handlers():
    """A shell's background jobs start with Ctrl-C ignored."""
    before = {number: signal.signal(number, signal.SIG_DFL) for number in SIGNALS}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_all_ranks_stop_after_the_step_in_which_the_first_was_signalled(ranks, number):
    def loop():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        with shardwise.create_engine("ddp") as engine, Preemption() as preemption:
            for step in range(9):
                if step == 6 - 2 * engine.rank:
                    signal.raise_signal(number)
                if preemption.agree(engine):
                    break
        with pytest.raises(SystemExit) as stop:
            preemption.exit_if_agreed()
        return step, stop.value.code

    assert ranks(3).run(loop) == [(2, 128 + number)] * 3


def test_second_ctrl_c_interrupts():
    with Preemption() as preemption:
        signal.raise_signal(signal.SIGINT)
        assert preemption.follow(preemption.noted) == signal.SIGINT
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_signal_after_the_last_agreement_takes_its_course_unless_dismissed():
    with pytest.raises(KeyboardInterrupt), Preemption():
        signal.raise_signal(signal.SIGINT)
    with Preemption() as preemption:
        signal.raise_signal(signal.SIGINT)
        preemption.dismiss()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_nohup_and_the_programs_own_handlers_stand():
    heard = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, frame: heard.append(number))
    with Preemption() as outer, Preemption() as inner:
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGUSR1)
        assert not outer.noted
        signal.raise_signal(signal.SIGTERM)
    assert (outer.noted, inner.noted, heard) == (signal.SIGTERM, 0, [signal.SIGUSR1, signal.SIGTERM])


class Signalling(list):
    def __getitem__(self, index):
        os.kill(os.getpid(), SIGNALS[index])
        return index


def test_loader_workers_outlive_the_signals_that_reach_them_too():
    with Preemption():
        loader = DataLoader(Signalling(SIGNALS), None, num_workers=1, multiprocessing_context="fork")
        assert list(loader) == [0, 1, 2, 3]


def test_a_launchers_forked_child_starts_with_the_usual_handlers():
    with handling(print):
        if not (child := os.fork()):
            os._exit(signal.getsignal(signal.SIGUSR1) != signal.SIG_DFL)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("connect", [os.pipe, pty.openpty], ids=["tee", "terminal"])
def test_output_that_went_with_the_signal_cannot_fail_the_save(connect):
    reader, writer = connect()
    os.close(reader)
    if not (child := os.fork()):
        try:
            os.dup2(writer, 1)
            with Preemption():
                signal.raise_signal(signal.SIGHUP)
                os._exit(os.write(1, b"saving"))
        finally:
            os._exit(1)
    os.close(writer)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len("saving")


def test_stop_travels_between_processes():
    assert pickle.loads(pickle.dumps(Preempted(signal.SIGUSR1))).code == 128 + signal.SIGUSR1
