"""Each test fails when torch changes a private name of FSDP2 or of its process groups."""

import copy
import datetime

import torch
import torch.distributed as dist
from torch import nn

from shardwise.engines import compat
from shardwise.engines.compat.distributed import (
    all_gather_flat,
    default_store,
    reduce_scatter_flat,
    set_group_timeout,
)
from shardwise.engines.compat.fsdp import FsdpInternals


def test_groups_dtensors_and_fsdp_units(ranks):
    def script():
        from torch.distributed.fsdp import fully_shard

        rank, group = dist.get_rank(), dist.new_group()
        set_group_timeout(group, datetime.timedelta(seconds=77))
        assert group._get_backend(torch.device("cpu")).options._timeout.seconds == 77
        assert isinstance(default_store(), dist.Store)
        gathered, reduced = torch.zeros(2), torch.zeros(1)
        all_gather_flat(gathered, torch.tensor([rank + 1.0]))
        reduce_scatter_flat(reduced, gathered)
        assert reduced == 2 * (rank + 1)

        first_hook = compat.next_hook_id()
        layer = fully_shard(nn.Linear(2, 3, bias=False), reshard_after_forward=False)
        unit, calls = FsdpInternals(layer), []
        (weight,) = unit.sharded
        assert compat.local_offsets(weight) == (2 * rank, 0)
        assert (
            compat.dtensor_like(torch.ones_like(compat.local_tensor(weight)), weight).full_tensor().sum() == 6
        )
        for name in unit.INTERCEPTED:
            unit.intercept(name, lambda original, name=name: (calls.append(name), original()))
        unit.initialise_as_root([weight])
        output = layer(torch.ones(1, 2))
        assert unit.is_gathered
        assert layer.weight is unit.gathered[0]
        unit.register_on_modules(gathered=False)
        assert layer.weight is weight
        output.sum().backward()
        assert set(calls) == set(unit.INTERCEPTED)
        unit.return_to_idle()
        unit.drop_prefetched()
        unit.finish_backward()
        assert unit.has_plain_shards
        (shard,) = unit.padded_shards()
        whole = unit.allocate_gathered(0, shard, 2)
        assert (shard.shape, whole.shape) == ((4,), (2, 4))
        version = compat.version(unit.gathered[0])
        whole.copy_(torch.arange(8).view(2, 4))
        unit.mark_gathered()
        assert (layer.weight.tolist(), compat.version(layer.weight)) == ([[0, 1], [2, 3], [4, 5]], version)
        FsdpInternals.undo(layer)
        compat.remove_hooks(layer, range(first_hook, compat.next_hook_id()))
        layer.weight = nn.Parameter(torch.ones(3, 2))
        return type(layer), copy.deepcopy(layer)(torch.ones(2)).tolist()

    assert ranks(2).run(script) == [(nn.Linear, [2, 2, 2])] * 2
