"""A loader's order: what its sampler tells without being run, the random state behind it, and a position in it."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from shardwise.engines.ranks import randomness


def is_stock(value: object, base: type) -> bool:
    """Whether it is torch's class, or torchdata's resumable subclass, which gives the same results."""
    return type(value) is base or (
        isinstance(value, base) and type(value).__module__.startswith("torchdata.")
    )


def iterates_as_stock(loader: object) -> bool:
    """A subclass that iterates in its own way cannot be rebuilt from its settings."""
    iterating = next((kind for kind in type(loader).__mro__ if "__iter__" in vars(kind)), object)
    return isinstance(loader, DataLoader) and (
        iterating is DataLoader or iterating.__module__.startswith("torchdata.")
    )


def is_indexed(loader: Any) -> bool:
    return (
        iterates_as_stock(loader)
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
    )


def samplers_of(loader: object) -> list[Any]:
    """The batch sampler, and each sampler that it wraps."""
    found: list[Any] = []
    sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None) if sampler is None else sampler
    while sampler is not None and not any(sampler is one for one in found):
        found.append(sampler)
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))
    return found


def deals_out_one_order(loader: Any) -> bool:
    """Whether its sampler is a DistributedSampler whose order, before it is dealt out, can be had."""
    return (
        is_indexed(loader)
        and is_stock(loader.batch_sampler, BatchSampler)
        and is_stock(loader.batch_sampler.sampler, DistributedSampler)
    )


def epoch_sampler(loader: object) -> Any:
    """The sampler whose order follows `set_epoch`, if there is one."""
    found = (one for one in samplers_of(loader) if hasattr(one, "set_epoch"))
    return next((one for one in found if isinstance(getattr(one, "epoch", None), int)), None)


def generators_of(loader: object) -> dict[str, torch.Generator]:
    """The loader's own, which seeds its workers, and its sampler's. Often they are one."""
    owners = [("loader", loader), *(("sampler", one) for one in samplers_of(loader))]
    found = [(name, getattr(owner, "generator", None)) for name, owner in owners]
    return {name: generator for name, generator in found if isinstance(generator, torch.Generator)}


def generator_states(loader: object) -> dict[str, Any]:
    return {name: generator.get_state() for name, generator in generators_of(loader).items()}


def set_generator_states(loader: object, states: Mapping[str, Any]) -> None:
    for name, generator in generators_of(loader).items():
        if states.get(name) is not None:
            generator.set_state(states[name])


def capture_randomness(loader: object) -> dict[str, Any]:
    return randomness.capture() | generator_states(loader)


@contextlib.contextmanager
def replaying(loader: object, state: Mapping[str, Any] | None) -> Iterator[None]:
    """The global generators return to where they were. The loader's own go on from the replay."""
    set_generator_states(loader, state or {})
    with randomness.replaying(state or {}):
        yield


class Round(NamedTuple):
    """This rank's batch, out of one for each data rank."""

    batch: Any
    #: For each data rank, the samples that count. None for a filler.
    samples: list[int]
    #: For each data rank, the samples in its batch, a filler's too.
    rows: list[int]


@dataclasses.dataclass
class Position:
    #: Handed out in this epoch, on all ranks together.
    samples: int = 0
    sampler_epoch: int = 0
    #: The random state from which this epoch's order came.
    randomness: dict[str, Any] | None = None
    #: The wrapped loader's own `state_dict`, which is one data rank's.
    loader: Any = None
    #: Whether that loader has run out. It would then start over, while other ranks still have batches.
    has_ended: bool = False
    #: False in the first format, which counted a stream's samples by the first tensor of each batch.
    counts_samples: bool = True

    @classmethod
    def read(cls, state: Mapping[str, Any]) -> "Position":
        if "version" not in state:
            generators = state["randomness"] and _upgraded(state["randomness"])
            return cls(state["samples"], state["sampler_epoch"], generators, counts_samples=False)
        return cls(**{field.name: state[field.name] for field in dataclasses.fields(cls)})


def _upgraded(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "torch": saved["torch"],
        "python": (random.getstate()[0], torch.tensor(saved["python"], device="cpu"), None),
        "numpy": ("MT19937", *saved["numpy"]),
        "sampler": saved["generator"],
    }
