"""Tells whether the ranks' loaders hold the same data, or each its own share.

Samplers and streams are tried on copies, and the global random state is put back, so the answer leaves no trace.
"""

import copy
import itertools
import random
import warnings
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
)

from shardwise.engines.data import samplers
from shardwise.engines.data.fingerprints import fingerprint, fingerprints
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.ranks import randomness

T = TypeVar("T")

_ACTIVITY = "prepare_loader"
_COMPARED_INDICES = 1_000_000
_COMPARED_SAMPLES = 6


def by_data_rank(parallelism: Parallelism, activity: str, value: T) -> list[T]:
    """Each data rank's `value`, as its first rank has it."""
    told = dict(reversed(parallelism.world.lockstep.gather(activity, (parallelism.data_rank, value))))
    return [told[rank] for rank in sorted(told)]


def warn_of_own_shares(evidence: str) -> None:
    warnings.warn(
        f"The ranks' loaders have different {evidence}, so each rank keeps all of its own batches. If each "
        "reads its own data, pass shard=False. If all read the same, pass shard=True, or it is seen once per rank.",
        stacklevel=2,
    )


def length_of(loader: object) -> int:
    try:
        return len(loader) if isinstance(loader, Sized) else -1
    except TypeError:  # a DataLoader over a stream
        return -1


def needs_sharding(loader: Any, parallelism: Parallelism) -> bool | None:
    """False for a rank's own share, and None for a stream that must be read to tell. All ranks must call."""
    chain = [] if samplers.deals_out_one_order(loader) else samplers.samplers_of(loader)
    if any(
        isinstance(one, DistributedSampler) and one.num_replicas == parallelism.data_size for one in chain
    ):
        return False
    if parallelism.data_size == 1:
        return True
    told_ranks = tuple(one.rank for one in chain if isinstance(getattr(one, "rank", None), int))
    lengths = length_of(loader), length_of(loader.dataset) if isinstance(loader, DataLoader) else -1
    all_ranks, all_lengths = zip(*by_data_rank(parallelism, _ACTIVITY, (told_ranks, lengths)), strict=True)
    if len(set(all_ranks)) > 1:
        return False
    if len(set(all_lengths)) == 1 and not samplers.is_indexed(loader):
        # Without batching, a map-style loader is read as a stream, whose order may differ only by the seeds.
        is_unbatched = samplers.iterates_as_stock(loader) and not isinstance(loader.dataset, IterableDataset)
        return True if is_unbatched and begin_alike(loader, parallelism, seeded=True) else None
    evidence = "lengths" if len(set(all_lengths)) > 1 else _difference(loader, parallelism)
    if evidence:
        warn_of_own_shares(evidence)
    return not evidence


def begin_alike(loader: Any, parallelism: Parallelism, *, seeded: bool = False) -> bool:
    """Whether copies of the ranks' streams begin with one batch, as far as that can be tried."""

    def first_batch() -> Any:
        tried = loader if isinstance(loader, list | tuple) else _copy_without_data(loader)
        if seeded:
            _seed(tried)
        return fingerprint(list(itertools.islice(tried, 1)))

    return len(set(by_data_rank(parallelism, _ACTIVITY, _tried(first_batch)))) == 1


def _difference(loader: DataLoader[Any], parallelism: Parallelism) -> str | None:
    """What shows that loaders of one length are shares."""
    keys: Sequence[Any] = range(max(length_of(loader.dataset), 0))
    if not _draws_from_all(loader):
        keys = _tried(lambda: _draw_keys(loader, parallelism.data_size)) or []
        relation, keys = _relation(keys, parallelism)
        if relation == "disjoint":
            return "indices"
        if relation == "overlapping":
            warnings.warn(
                "The ranks' samplers draw different samples, some of them in common, so all follow rank 0's. "
                "Pass shard=True to prepare_loader if that is meant, or shard=False to keep each rank's own.",
                stacklevel=5,
            )
    if type(loader.dataset) is Subset:
        relation, _ = _relation(_plain(loader.dataset.indices), parallelism)
        if relation in ("overlapping", "reordered"):
            raise ShardwiseError(
                "The ranks' datasets are different subsets with samples in common, as after a random_split on "
                "ranks that were seeded apart. Give the split one seed on all ranks, or pass shard=False to "
                "prepare_loader to keep each rank's subset."
            )
        if relation == "disjoint":
            return "subsets"
    step = max(1, len(keys) // _COMPARED_SAMPLES)
    compared = list(keys[::step][: _COMPARED_SAMPLES - 1]) + list(keys[-1:])
    return "samples" if _samples_differ(loader, compared, parallelism) else None


def _draws_from_all(loader: Any) -> bool:
    stock = (SequentialSampler, RandomSampler, DistributedSampler)
    return samplers.is_stock(loader.batch_sampler, BatchSampler) and any(
        samplers.is_stock(loader.batch_sampler.sampler, kind) for kind in stock
    )


def _draw_keys(loader: Any, ranks: int) -> list[Any]:
    """An epoch's indices, as they would be if the ranks had been seeded alike."""
    holder = _copy_without_data(DataLoader(loader.dataset, batch_sampler=loader.batch_sampler))
    _seed(holder)
    source = holder.batch_sampler
    keys = (
        source.sampler if samplers.is_stock(source, BatchSampler) else itertools.chain.from_iterable(source)
    )
    samples = length_of(loader.dataset)
    drawn = _plain(itertools.islice(keys, samples + 1) if samples > 0 else keys)
    # A sampler that goes on for epochs gives each rank every sample in time, even if it deals them out.
    return drawn[: samples // ranks] if 0 < ranks <= samples < len(drawn) else drawn


def _plain(keys: Iterable[Any]) -> list[Any]:
    taken = itertools.islice(keys, _COMPARED_INDICES)
    return [key.tolist() if isinstance(key, Tensor | numpy.generic) else key for key in taken]


def _relation(keys: list[Any], parallelism: Parallelism) -> tuple[str, list[Any]]:
    """How the other data ranks' keys relate to rank 0's, and those."""
    first = parallelism.world.lockstep.broadcast(_ACTIVITY, keys)
    ours, theirs = set(map(repr, keys)), set(map(repr, first))
    common = len(ours & theirs)
    # Shares of equal length repeat a few samples as padding.
    is_disjoint = common < min(parallelism.data_size, len(ours) / 2)
    relation = "reordered" if ours == theirs else "disjoint" if is_disjoint else "overlapping"
    relation = "equal" if list(map(repr, keys)) == list(map(repr, first)) else relation
    found = set(by_data_rank(parallelism, _ACTIVITY, relation)[1:])
    return next(one for one in ("overlapping", "disjoint", "reordered", "equal") if one in found), first


def _samples_differ(loader: DataLoader[Any], keys: list[Any], parallelism: Parallelism) -> bool:
    """Each sample is loaded twice, and a field that does not repeat itself is an augmentation's noise."""

    def load() -> list[Any]:
        # In a worker if the loader has some, because a dataset may open files that must not be inherited.
        batches = DataLoader(
            loader.dataset,
            batch_sampler=[keys[:1], keys, keys],
            collate_fn=_fingerprint_and_reseed,
            num_workers=min(loader.num_workers, 1),
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        return list(batches)[1:]

    loads = by_data_rank(parallelism, _ACTIVITY, _tried(load) if keys else None)
    if None in loads:
        return False
    noisy = {
        field
        for first, second in filter(None, loads)
        for one, other in zip(first, second, strict=False)
        for field, pair in enumerate(itertools.zip_longest(one, other))
        if pair[0] != pair[1]
    }
    steady = {
        tuple(mark for sample in first for field, mark in enumerate(sample) if field not in noisy)
        for first, _ in filter(None, loads)
    }
    if steady == {()} and noisy:
        warnings.warn(
            "This dataset gives other values each time, so the ranks cannot compare theirs, and take it for the "
            "same. Pass shard=True to prepare_loader if it is, or shard=False if each rank has its own share.",
            stacklevel=6,
        )
    return len(steady) > 1


def _fingerprint_and_reseed(samples: Any) -> list[list[bytes | None]]:
    """So every rank loads the next samples from one random state."""
    _seed(None)
    return [fingerprints(sample) for sample in (samples if isinstance(samples, list) else [samples])]


def _seed(loader: object) -> None:
    """The global generators, and the loader's own."""
    for generator in samplers.generators_of(loader).values():
        generator.manual_seed(0)
    torch.default_generator.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)


def _tried(attempt: Callable[[], T]) -> T | None:
    """None if the user's objects cannot be copied or run here. A real fault shows when they are iterated."""
    with randomness.replaying(randomness.capture()):
        try:
            return attempt()
        except Exception:
            return None


def _copy_without_data(loader: Any) -> Any:
    """A copy with cursors and generators of its own, on the same tensors and map-style datasets."""
    kept: dict[int, Any] = {}
    owners = [loader, getattr(loader, "dataset", None), *samplers.samplers_of(loader)]
    for value in (value for owner in owners for value in getattr(owner, "__dict__", {}).values()):
        is_map_style = isinstance(value, Dataset) or value is owners[1]
        if (is_map_style and not isinstance(value, IterableDataset)) or _is_large_array(value):
            kept[id(value)] = value
    return copy.deepcopy(loader, kept)


def _is_large_array(value: object) -> bool:
    """Small ones are copied, as they may be an order that is shuffled in place."""
    return isinstance(value, Tensor | numpy.ndarray) and value.nbytes > 2**26
