"""Gives each rank noise of its own for its samples, and leaves other draws equal on ranks that were seeded alike.

A rank's stream is seeded from the state of the global generators, so whatever restores those repeats it too: a
resume, or a recomputation. Its seed is marked, so that a recomputation that begins inside it does not leave it.
"""

import collections
import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.batch.axes import Watched
from shardwise.engines.batch.state import State
from shardwise.engines.ranks import randomness
from shardwise.engines.sharding.dimensions import names

if TYPE_CHECKING:
    from shardwise.engines.batch.scopes import Scope

_DROPOUTS = names("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout rrelu")
_DRAWS = names("rand randn randint randperm rand_like randn_like randint_like random gumbel_softmax")
_DISTRIBUTIONS = names(
    """normal uniform bernoulli multinomial poisson exponential cauchy geometric log_normal standard_gamma
    sample_dirichlet"""
)
RANDOM = _DROPOUTS | _DRAWS | _DISTRIBUTIONS
_MARK = 0x5AD0 << 48
_REMEMBERED_DRAWS = 1024


class Noise:
    def __init__(self, rank: int, device: torch.device, *, is_shared: bool) -> None:
        #: Whether there are other ranks to differ from.
        self.is_shared = is_shared
        self._rank, self._device = rank, device
        #: While on the rank's stream: the state of the global one, and that of the rank's if it has drawn nothing.
        self._global: randomness.RandomState | None = None
        self._untouched = b""
        #: By the state of the rank's stream, that from which a draw for the whole batch was made there.
        self._draws: collections.OrderedDict[bytes, randomness.RandomState] = collections.OrderedDict()

    def is_for_rows(self, operation: Watched, state: State) -> bool | None:
        """None for a draw that may stay on the stream that is running."""
        first = operation.args[0] if operation.args else None
        if any(operation.axis(one) is not None for one in operation.tensors):
            drops = operation.kwargs.get("training", True) and operation.kwargs.get("p", 1)
            return None if operation.stem in _DROPOUTS and not drops else True
        if operation.stem in _DROPOUTS and not isinstance(first, nn.Parameter):
            return None
        if isinstance(first, Tensor):
            is_fresh = operation.writes or not first.requires_grad
            is_sized = is_fresh and "like" not in operation.stem and not state.is_model_state(first)
            size: Any = first.shape if is_sized else ()
        else:
            sizes = [one for one in operation.args if isinstance(one, tuple | list)]
            size = operation.kwargs.get("size") or (sizes[0] if sizes else operation.args)
        is_for_a_batch = state.is_in_step or bool(state.drawn)
        return is_for_a_batch and bool(size) and size[0] == state.rows and tuple(size) != (1,)

    @contextlib.contextmanager
    def apart(self, *, all_generators: bool = False) -> Iterator[None]:
        """Inside, this rank draws its own numbers. If it does, the global generator advances by one."""
        if not self.is_shared or torch.initial_seed() & ~0xFFFFFFFF == _MARK:
            yield
            return
        self._global = self._capture()
        seed = int.from_bytes(_digest(self._global, self._rank)[:4])
        others = (random.getstate(), numpy.random.get_state()) if all_generators else None
        torch.default_generator.manual_seed(_MARK | seed)
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(seed)
        if others is not None:
            seed_others(seed)
        self._untouched, before = _digest(self._capture()), _position() if others else None
        try:
            yield
        finally:
            has_drawn = _digest(self._capture()) != self._untouched or (before and _position() != before)
            randomness.restore(self._global, self._device)
            self._global = None
            if others is not None:
                random.setstate(others[0])
                numpy.random.set_state(others[1])
            if has_drawn:
                torch.empty((), device="cpu").uniform_()

    @contextlib.contextmanager
    def together(self, scope: "Scope | None") -> Iterator[None]:
        """Inside, the global generators draw, as they did when a recomputed forward first came here."""
        is_repeatable = compat.in_backward() or (scope is not None and scope.would_run_again_as_now)
        own = self._capture() if is_repeatable else None
        key = b"" if own is None else _digest(own)
        start = self._draws.get(key) if compat.in_backward() else self._global
        if own is None or start is None:
            yield
            return
        self._draws[key] = start
        if len(self._draws) > _REMEMBERED_DRAWS:
            self._draws.popitem(last=False)
        randomness.restore(start, self._device)
        try:
            yield
        finally:
            if not compat.in_backward():
                self._global = self._capture()
            randomness.restore(own, self._device)
            torch.empty((), device="cpu").uniform_()  # so that the next such draw has another key
            self._untouched = _digest(self._capture()) if key == self._untouched else self._untouched

    def _capture(self) -> randomness.RandomState:
        return randomness.capture(self._device, only_torch=True)


def seed_others(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)


def seed_worker(rank: int, then: Any, worker: int) -> None:
    """A `worker_init_fn`. A DataLoader seeds its workers alike on ranks that were seeded alike."""
    seed = int.from_bytes(hashlib.blake2b(f"{torch.initial_seed()} {rank}".encode()).digest()[:4])
    torch.manual_seed(seed)
    seed_others(seed)
    if then is not None:
        then(worker)


def _digest(state: randomness.RandomState, salt: int = 0) -> bytes:
    content = b"".join(one.numpy().tobytes() for one in state.values())
    return hashlib.sha1(content + salt.to_bytes(4), usedforsecurity=False).digest()


def _position() -> tuple[Any, ...]:
    _, words, place, *_ = numpy.random.get_state()
    return random.getstate(), place, words[0]
