"""How far an iteration over a prepared loader has come, and its form in a checkpoint."""

import dataclasses
import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch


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
            randomness = state["randomness"] and _upgraded(state["randomness"])
            return cls(state["samples"], state["sampler_epoch"], randomness, counts_samples=False)
        return cls(**{field.name: state[field.name] for field in dataclasses.fields(cls)})


def _upgraded(randomness: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "torch": randomness["torch"],
        "python": (random.getstate()[0], torch.tensor(randomness["python"], device="cpu"), None),
        "numpy": ("MT19937", *randomness["numpy"]),
        "sampler": randomness["generator"],
    }
