"""Batches of any structure are moved and counted."""

import collections
import dataclasses
import types

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from shardwise.engines.modules.batches import count_samples, tensors_in, to_device


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    name: str
    rows: object


STRUCTURES = {
    "dataclass": lambda rows: Record("a", rows),
    "nested": lambda rows: {"parts": [(None, Record("a", {"rows": rows}))]},
    "namespace": lambda rows: types.SimpleNamespace(rows=rows),
    "UserDict": lambda rows: collections.UserDict(rows=rows),
    "after an empty tensor": lambda rows: (rows[:0], rows),
    "packed": lambda rows: pack_sequence([rows[0], rows[1, :1], rows[2]], enforce_sorted=False),
}


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_batch_is_moved_as_a_copy_and_counted_by_its_samples(structure):
    batch = STRUCTURES[structure](torch.ones(3, 5))
    moved = to_device(batch, torch.device("meta"))
    assert type(moved) is type(batch)
    assert {tensor.device.type for tensor in tensors_in(moved)} == {"meta"}
    assert {tensor.device.type for tensor in tensors_in(batch)} == {"cpu"}
    assert count_samples(moved) == 3
