"""Joins samples of token ids into a batch: padded, or packed several to a row."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100
#: In a sample that may share a row with others: how long a row may be.
PACK_TO = "pack_to"


def pad(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Pads each sequence on the right, `labels` with -100 and others with 0, and adds `attention_mask`.

    Samples of `Documents(packing=True)` share rows instead, and `position_ids` say where each begins.

    Args:
        samples: Dicts of token ids.

    Returns:
        One batch, with the samples' keys.
    """
    if PACK_TO in samples[0]:
        # transformers keeps documents apart only where it gets neither a mask nor a cache.
        return _padded(_packed(samples)) | {"use_cache": False}
    batch = _padded(samples)
    if "input_ids" in batch and "attention_mask" not in batch:
        lengths = torch.tensor([len(sample["input_ids"]) for sample in samples])
        batch["attention_mask"] = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return batch


def _padded(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    batch = {}
    for key in samples[0]:
        rows = [torch.as_tensor(sample[key]) for sample in samples]
        filler = IGNORED if key == "labels" else 0
        batch[key] = pad_sequence(rows, True, filler) if rows[0].ndim else torch.stack(rows)
    return batch


def _packed(samples: Sequence[Mapping[str, Any]]) -> list[dict[str, torch.Tensor]]:
    """The longest first, each into the emptiest of as few rows as will do, so that little padding is left."""
    longest_first = sorted(samples, key=lambda sample: -len(sample["input_ids"]))
    limit, total = samples[0][PACK_TO], sum(len(sample["input_ids"]) for sample in samples)
    for count in range(min(-(-total // limit), len(samples)), len(samples) + 1):
        rows: list[list[Mapping[str, Any]]] = [[] for _ in range(count)]
        lengths = [0] * count
        for sample in longest_first:
            emptiest = lengths.index(min(lengths))
            rows[emptiest].append(sample)
            lengths[emptiest] += len(sample["input_ids"])
        if max(lengths) <= limit:
            break
    return list(map(_joined, rows))


def _joined(row: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    positions = torch.cat([torch.arange(len(sample["input_ids"])) for sample in row])
    ids, labels = (torch.cat([sample[key] for sample in row]) for key in ("input_ids", "labels"))
    # A first token would be predicted from the document before.
    return {
        "input_ids": ids,
        "labels": labels.masked_fill(positions == 0, IGNORED),
        "position_ids": positions,
    }
