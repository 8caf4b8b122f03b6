"""A user's sampler inside Lightning's wrapper, which takes for granted that it draws alike on all ranks."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import SequentialSampler

from shardwise.engines import Engine
from shardwise.engines.ranks import randomness
from shardwise.plugins.common.agreement import any_rank
from shardwise.plugins.lightning import internals

_LABEL = "drawing the sampler's order"


class RankZerosOrder:
    """Stands in for the sampler. Only `draw` communicates, so one rank can still iterate its loader alone."""

    def __init__(
        self, sampler: Any, wrapper: Any, engine: Engine, *, is_training: bool, is_resumable: bool
    ) -> None:
        self.given, self._wrapper, self._engine = sampler, wrapper, engine
        self._is_training, self._is_resumable = is_training, is_resumable
        self._epoch: int | None = None
        self._keys: list[Any] = []
        self._is_own_share = False

    @classmethod
    def install(cls, loader: Any, engine: Engine, **kind: bool) -> "RankZerosOrder | None":
        """In the loader's wrapper, if it has one around a sampler that may draw at random."""
        sampler = _wrapped_sampler(loader)
        if sampler is None or type(sampler) is SequentialSampler:
            return None
        wrapper = sampler_of(loader)
        order = cls(sampler.given if isinstance(sampler, cls) else sampler, wrapper, engine, **kind)
        internals.WRAPPED_SAMPLER.put(wrapper, order)
        return order

    @classmethod
    def of(cls, loader: Any) -> "RankZerosOrder | None":
        return sampler if isinstance(sampler := _wrapped_sampler(loader), cls) else None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "given":
            raise AttributeError(name)
        return getattr(self.given, name)

    def __len__(self) -> int:
        return len(self.given)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.given if self._epoch is None else self._keys)

    def set_epoch(self, epoch: int) -> None:
        """A training sampler draws later, after the hooks that start its epoch and may change it."""
        if callable(set_epoch := getattr(self.given, "set_epoch", None)):
            set_epoch(epoch)
        if not self._is_training:
            self.draw(epoch)

    def draw(self, epoch: int) -> None:
        """All ranks must call. Once for each epoch, each draws, and all take rank 0's order."""
        if epoch == self._epoch:
            return
        own = keys = self._listed()
        if not self._is_own_share:
            keys = self._engine.broadcast(own, label=_LABEL)
        if self._epoch is None and self._splits_itself(own, keys):
            # The wrapper would keep only this rank's part of what is this rank's part already.
            vars(self._wrapper).update(num_replicas=1, rank=0, num_samples=len(own), total_size=len(own))
            self._is_own_share, keys = True, own
        if self._is_resumable and all(type(key) is int for key in keys):
            keys = sorted(keys)  # the wrapper shuffles by the epoch, which a resumed run can repeat
        self._epoch, self._keys = epoch, keys if len(keys) == len(own) else own

    def _listed(self) -> list[Any]:
        return [key.tolist() if hasattr(key, "tolist") else key for key in self.given]

    def _splits_itself(self, own: list[Any], rank_zeros: list[Any]) -> bool:
        """Whether each rank draws other indices than rank 0, but for padding, and always the same ones."""
        engine, is_share = self._engine, all(type(key) is int for key in own)
        if is_share and engine.data_rank:
            is_share = len(set(own).intersection(rank_zeros)) < min(engine.data_world_size, len(own) / 2)
        if engine.data_world_size == 1 or any_rank(engine, not is_share, label=_LABEL)[0]:
            return False
        with randomness.replaying(randomness.capture()):
            return not any_rank(engine, set(self._listed()) != set(own), label=_LABEL)[0]

    def state(self) -> tuple[int | None, list[Any]] | None:
        """What a position in this epoch refers to, unless that is simply all samples."""
        is_all = self._keys == list(range(len(self._keys)))
        return (
            (self._epoch, self._keys) if self._is_resumable and not (is_all or self._is_own_share) else None
        )

    def restore(self, state: tuple[int | None, list[Any]]) -> None:
        if len(state[1]) == len(self):
            self._epoch, self._keys = state


def sampler_of(loader: Any) -> Any:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


def _wrapped_sampler(loader: Any) -> Any:
    kind = type(wrapper := sampler_of(loader))
    is_wrapper = kind.__name__.endswith("DistributedSamplerWrapper") and "lightning" in kind.__module__
    return internals.WRAPPED_SAMPLER.of(wrapper) if is_wrapper else None
