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
from shardwise.engines.modules.batches import tensors_in
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.ranks import randomness

T = TypeVar("T")

_ACTIVITY = "prepare_loader"
_COMPARED_INDICES = 1_000_000
_COMPARED_SAMPLES = 6
#: Of data that differs between the ranks, to see whether it does so only in its order.
_COMPARED_BATCHES, _COMPARED_ROWS = 32, 256


def by_data_rank(parallelism: Parallelism, activity: str, value: T) -> list[T]:
    """Each data rank's `value`, as its first rank has it."""
    told = dict(reversed(parallelism.world.lockstep.gather(activity, (parallelism.data_rank, value))))
    return [told[rank] for rank in sorted(told)]


def note_own_shares(evidence: str) -> None:
    warnings.warn(
        f"The ranks' loaders have different {evidence}, so each rank keeps all of its own batches. Pass "
        "shard=False to prepare_loader to say so, and to save the comparison.",
        stacklevel=2,
    )


def _ask(finding: str) -> ShardwiseError:
    return ShardwiseError(
        f"{finding} Pass shard=True to prepare_loader if all ranks hold the same data, or shard=False if each "
        "holds its own share."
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
        return _compare_streams(loader, parallelism)
    evidence = "lengths" if len(set(all_lengths)) > 1 else _difference(loader, parallelism)
    if evidence:
        note_own_shares(evidence)
    return not evidence


def begin_alike(loader: Any, parallelism: Parallelism) -> bool:
    """Whether copies of the ranks' streams begin with one batch, as far as that can be tried."""
    return len(set(_beginnings(loader, parallelism, seeded=False))) == 1


def _beginnings(loader: Any, parallelism: Parallelism, *, seeded: bool) -> list[bytes | None]:
    return by_data_rank(parallelism, _ACTIVITY, _tried(lambda: fingerprint(_first(loader, 1, seeded=seeded))))


def _first(loader: Any, count: int, *, seeded: bool) -> list[Any]:
    tried = loader if isinstance(loader, list | tuple) else _copy_without_data(loader)
    if seeded:
        _seed(tried)
    return list(itertools.islice(tried, count))


def _compare_streams(loader: Any, parallelism: Parallelism) -> bool | None:
    """Streams that begin alike may still part later, so the reader goes on comparing those."""
    if begin_alike(loader, parallelism):
        return None
    seeded = _beginnings(loader, parallelism, seeded=True)
    if None not in seeded and len(set(seeded)) == 1:  # it shuffles or draws, and the ranks were seeded apart
        return True
    _refuse_reordered(_tried(lambda: _first(loader, _COMPARED_BATCHES, seeded=True)) or [], parallelism)
    return None


def _refuse_reordered(batches: list[Any], parallelism: Parallelism) -> None:
    """Data that differs only in its order looks like a share, and each sample would count once for each rank."""
    own = {
        fingerprint([one[row] for one in tensors if len(one) == len(tensors[0])])
        for batch in batches
        if (tensors := [one for one in tensors_in(batch) if one.ndim and not one.is_nested])
        for row in range(min(len(tensors[0]), _COMPARED_ROWS))
    }
    first = parallelism.world.lockstep.broadcast(_ACTIVITY, own)
    is_mostly_common = parallelism.data_rank > 0 and len(own & first) > max(len(own) / 2, 1)
    if parallelism.world.lockstep.any(_ACTIVITY, [is_mostly_common])[0]:
        raise _ask("The ranks' loaders hold many of the same samples, in different orders.")


def _difference(loader: DataLoader[Any], parallelism: Parallelism) -> str | None:
    """What shows that loaders of one length are shares."""
    keys: Sequence[Any] = range(max(length_of(loader.dataset), 0))
    if not _draws_from_all(loader):
        keys = _tried(lambda: _draw_keys(loader, parallelism.data_size)) or []
        relation, keys = _relation(keys, parallelism)
        if relation == "disjoint":
            return "indices"
        # A sampler that draws other samples in each epoch does so on each rank too, and rank 0's serves all.
        is_fixed = relation == "overlapping" and _tried(lambda: _repeats_itself(loader)) is not False
        if any(by_data_rank(parallelism, _ACTIVITY, is_fixed)):
            raise _ask("The ranks' samplers draw different samples, some of them in common.")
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
    if not _samples_differ(loader, compared, parallelism):
        return None
    batches = _loader_of(loader, [[key] for key in keys[:_COMPARED_ROWS]], _as_one_row)
    _refuse_reordered(_tried(lambda: list(batches)) or [], parallelism)
    return "samples"


def _repeats_itself(loader: Any) -> bool:
    source = _copy_without_data(DataLoader(loader.dataset, batch_sampler=loader.batch_sampler)).batch_sampler
    first, second = (set(map(repr, _plain(itertools.chain.from_iterable(source)))) for _ in range(2))
    return first == second


def _loader_of(
    loader: DataLoader[Any], keys: list[list[Any]], collate: Callable[[Any], Any]
) -> DataLoader[Any]:
    """With a worker if `loader` has some, because a dataset may open files that must not be inherited."""
    return DataLoader(
        loader.dataset,
        batch_sampler=keys,
        collate_fn=collate,
        num_workers=min(loader.num_workers, 1),
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def _as_one_row(samples: Any) -> Tensor:
    _seed(None)
    return torch.tensor([list(fingerprint(samples) or b"")], device="cpu")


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
        return list(_loader_of(loader, [keys[:1], keys, keys], _fingerprint_and_reseed))[1:]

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
        raise _ask("This dataset gives other values each time, so the ranks cannot compare theirs.")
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
