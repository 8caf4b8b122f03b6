"""The engine's loader, with what accelerate's loops and Trainer expect of a prepared one.

accelerate's own pads an epoch's end with samples from its start, which are then trained on twice.
"""

import contextlib
import copy
import itertools
import sys
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

from accelerate.data_loader import SeedableRandomSampler
from accelerate.state import GradientState
from accelerate.utils import DataLoaderConfiguration, find_batch_size
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler

from shardwise.engines import Engine
from shardwise.engines.errors import ConfigError


class Share(NamedTuple):
    """What one rank's batch is of the combined batch."""

    #: As `engine.batch_weight`. Zero for a filler.
    weight: float = 1.0
    #: Its samples and the loader's batch size, if the batch may be short.
    samples: int | None = None
    full: int | None = None


class AcceleratedLoader:
    """All ranks must iterate it together."""

    #: accelerate's number of samples to keep of a padded batch. None is padded here.
    remainder = -1

    def __init__(self, loader: DataLoader[Any], engine: Engine, config: DataLoaderConfiguration) -> None:
        self._engine, self._loader = engine, _configured(loader, config, engine.data_world_size)
        is_own = hasattr(loader.batch_sampler, "dp_size")  # transformers' BatchRebalanceSampler
        self.prepared = engine.prepare_loader(self._loader, shard=False if is_own else None)
        self._samples = self._count_samples()
        self._skip = self.iteration = 0
        #: The samples of this epoch that all ranks have been given, and those at which the next one begins.
        self.position = self._restored = 0
        self.end_of_dataloader = self._is_open = False
        #: Of the batch that was handed out last.
        self.share = Share()

    def __getattr__(self, name: str) -> Any:
        if sys._getframe(1).f_globals.get("__name__") == "accelerate.data_loader":
            # Its skip_first_batches builds a new loader from these attributes, and gets one over our batches.
            stream = {
                "dataset": _Batches(self),
                "batch_size": None,
                "drop_last": False,
                "prefetch_factor": None,
                "collate_fn": _as_it_is,
            }
            if name in stream:
                return stream[name]
            raise AttributeError(name)
        if name in ("batch_sampler", "drop_last"):
            raise AttributeError(
                f"A prepared loader has no {name}: one that is rebuilt from it would give every rank all the "
                "data. To skip batches, use skip_first_batches(loader, count)."
            )
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.prepared, name)

    def __len__(self) -> int:
        return max(len(self.prepared) - self._skip, 0)

    def __iter__(self) -> Iterator[Any]:
        self.set_epoch(self.iteration)
        self.position, self._restored = self._restored + self._skip * self.total_batch_size, 0
        self.end_of_dataloader, self._is_open = False, True
        GradientState()._add_dataloader(self)
        try:
            for batch, weight, is_last in self._with_last_marked():
                self.end_of_dataloader = is_last
                self.share = self._share_of(batch, weight)
                yield batch
            self.iteration, self._is_open = self.iteration + 1, False
        finally:
            GradientState()._remove_dataloader(self)

    @property
    def total_batch_size(self) -> int:
        return (self._loader.batch_size or 1) * self._engine.data_world_size

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        self.iteration, loader = epoch, self._loader
        for part in (loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.dataset):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """After an epoch's last batch, it stands at the start of the next."""
        state = self.prepared.state_dict()
        is_within = self._is_open and not self.end_of_dataloader
        return {
            "iteration": self.iteration + (self._is_open and not is_within),
            "position": self.position if is_within else 0,
            "prepared": state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iteration, self._restored = state["iteration"], state["position"]
        self.prepared.load_state_dict(state["prepared"])

    def without_first(self, batches: int) -> "AcceleratedLoader":
        rest = copy.copy(self)
        rest._skip += batches
        return rest

    def _count_samples(self) -> int | None:
        """Those of an epoch, if the ranks share one sampler whose length gives each batch's size."""
        loader = self._loader
        if loader.batch_size is None or isinstance(loader.dataset, IterableDataset):
            return None
        if not isinstance(loader.sampler, Sized) or isinstance(loader.sampler, DistributedSampler):
            return None
        if self.prepared.state_dict()["rank"] is not None:  # each rank has data of its own
            return None
        return len(loader.sampler)

    def _with_last_marked(self) -> Iterator[tuple[Any, float, bool]]:
        """Only a loader of unknown length is read ahead: a resumed run would draw that batch anew."""
        weighed = ((batch, self._engine.batch_weight) for batch in self.prepared)
        rest = itertools.islice(weighed, self._skip, None)
        if self._samples is not None:
            least = self.total_batch_size if self._loader.drop_last else 1
            for batch, weight in rest:
                self.position += self.total_batch_size
                yield batch, weight, self.position + least > self._samples
            return
        for current, following in itertools.pairwise(itertools.chain(rest, [None])):
            assert current is not None
            self.position += self.total_batch_size
            yield *current, following is None

    def _share_of(self, batch: Any, weight: float) -> Share:
        full, ranks = self._loader.batch_size, self._engine.data_world_size
        if not self.end_of_dataloader or full is None:
            return Share(weight)
        if self._samples is not None:
            combined = min(self._samples - self.position, 0) + full * ranks
            return Share(weight, round(weight * combined / ranks), full)
        with contextlib.suppress(TypeError, ValueError):  # a batch without tensors
            return Share(weight, find_batch_size(batch), full)
        return Share(weight)


class _Batches(IterableDataset[Any]):
    def __init__(self, loader: AcceleratedLoader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)


def _as_it_is(batch: Any) -> Any:
    return batch


def _configured(loader: DataLoader[Any], config: DataLoaderConfiguration, ranks: int) -> DataLoader[Any]:
    """With the batch size of one rank, and the order that accelerate would give one process."""
    changes: dict[str, Any] = {}
    if config.split_batches and ranks > 1:
        if loader.batch_size is None or loader.batch_size % ranks:
            raise ConfigError(
                f"split_batches needs a batch_size that is a multiple of the {ranks} ranks, not {loader.batch_size}."
            )
        changes["batch_size"] = loader.batch_size // ranks
    if config.use_seedable_sampler and loader.batch_size and isinstance(old := loader.sampler, RandomSampler):
        changes["sampler"] = SeedableRandomSampler(
            old.data_source, old.replacement, old.num_samples, old.generator, data_seed=config.data_seed
        )
    if not changes:
        return loader
    loader = copy.copy(loader)
    vars(loader).update(changes)  # DataLoader's __setattr__ refuses these
    vars(loader)["batch_sampler"] = BatchSampler(loader.sampler, loader.batch_size or 1, loader.drop_last)
    return loader
