"""Optuna's trials under spawned ranks: the trial stays in the parent, and a rank's copy calls it there."""

import collections
import contextlib
import os
import secrets
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Client, Listener
from typing import Any

from shardwise.engines import Engine
from shardwise.plugins.common.overrides import Overrides


def is_pruning(error: BaseException) -> bool:
    optuna = sys.modules.get("optuna")  # nobody has a trial before it is imported
    return optuna is not None and isinstance(error, optuna.TrialPruned)


def prune_together(core: Engine, on_epoch_end: Callable[[Any], None], runner: Any) -> None:
    """Under torchrun each rank has a trial of its own, so rank 0's verdict counts."""
    verdict = None
    try:
        on_epoch_end(runner)
    except Exception as error:
        if not is_pruning(error):
            raise
        verdict = error
    if (verdict := core.broadcast(verdict, label="deciding whether to prune the trial")) is not None:
        raise verdict


@contextlib.contextmanager
def serving_trials(candidates: Iterable[Any]) -> Iterator[None]:
    """Inside, a trial among `candidates`, or held by one, is sent to the ranks as a `RemoteTrial`."""
    optuna = sys.modules.get("optuna")
    found = (
        [value for one in candidates for value in (one, *getattr(one, "__dict__", {}).values())]
        if optuna
        else []
    )
    trials = {id(one): one for one in found if optuna and isinstance(one, optuna.Trial)}
    with Overrides() as overrides:
        for trial in trials.values():
            remote = RemoteTrial, overrides.enter_context(_serving(trial))
            overrides.set(trial, "__reduce_ex__", lambda protocol, remote=remote: remote)
        yield


class RemoteTrial:
    """Needs no other rank. The n-th such call of each rank is one call, so all get one answer."""

    def __init__(self, address: str, key: bytes) -> None:
        vars(self).update(_address=address, _key=key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        is_method, value = self._ask("get", name)
        return (lambda *args, **kwargs: self._ask("call", name, args, kwargs)) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("set", name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteTrial, (self._address, self._key)

    def _ask(self, *request: Any) -> Any:
        with Client(self._address, authkey=self._key) as connection:
            connection.send((os.getpid(), *request))
            error, result = connection.recv()
        if error is not None:
            raise error
        return result


@contextlib.contextmanager
def _serving(trial: Any) -> Iterator[tuple[Any, bytes]]:
    key = secrets.token_bytes(32)
    answers: dict[Any, list[Any]] = collections.defaultdict(list)
    asked: collections.Counter[Any] = collections.Counter()

    def answer(process: int, kind: str, name: str, *details: Any) -> Any:
        if kind == "get":
            return (True, None) if callable(value := getattr(trial, name)) else (False, value)
        if kind == "set":
            return setattr(trial, name, *details)
        call = name, repr(details)
        if asked[process, call] == len(answers[call]):
            answers[call].append(getattr(trial, name)(*details[0], **details[1]))
        asked[process, call] += 1
        return answers[call][asked[process, call] - 1]

    def serve(listener: Listener) -> None:
        while True:
            # A rank may be killed at any moment.
            with contextlib.suppress(EOFError, ConnectionError), listener.accept() as connection:
                if (request := connection.recv()) is None:
                    return
                try:
                    connection.send((None, answer(*request)))
                except Exception as error:  # raised on the rank
                    connection.send((error, None))

    with Listener(family="AF_UNIX", backlog=128, authkey=key) as listener:
        server = threading.Thread(target=serve, args=(listener,), name="shardwise-trial", daemon=True)
        server.start()
        try:
            yield listener.address, key
        finally:
            with Client(listener.address, authkey=key) as connection:
                connection.send(None)
            server.join()
