"""Each test fails when torch changes a private name of autograd, DTensor or its process groups."""

import copy
import datetime

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from shardwise.engines import compat
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.compat.distributed import (
    all_gather_flat,
    default_store,
    reduce_scatter_flat,
    set_group_timeout,
)
from shardwise.engines.compat.hooks import gradient_hooks


def test_groups_and_dtensors(ranks):
    def script():
        rank, group = dist.get_rank(), dist.new_group()
        set_group_timeout(group, datetime.timedelta(seconds=77))
        assert group._get_backend(torch.device("cpu")).options._timeout.seconds == 77
        assert isinstance(default_store(), dist.Store)
        gathered, reduced = torch.zeros(2), torch.zeros(1)
        all_gather_flat(gathered, torch.tensor([rank + 1.0]))
        reduce_scatter_flat(reduced, gathered)
        assert reduced == 2 * (rank + 1)

        mesh = init_device_mesh("cpu", (2,))
        split = distribute_tensor(torch.zeros(3, 2), mesh, [Shard(0)])
        assert compat.local_offsets(split) == (2 * rank, 0)
        values = torch.ones_like(compat.local_tensor(split))
        assert compat.dtensor_like(values, split).full_tensor().sum() == 6
        assert internals.rows_of(split)[0].split_factor == 2
        narrow = internals.spread(values, internals.layout(mesh, [Shard(0)], split, torch.bfloat16))
        assert (narrow.shape, narrow.dtype) == ((3, 2), torch.bfloat16)
        assert compat.local_tensor(narrow) is values
        internals.mark_as_parameter(narrow)
        return isinstance(narrow, nn.Parameter)

    assert ranks(2).run(script) == [True, True]


def test_backward_runs_the_latest_ready_node_first():
    first, order = internals.next_node_number(), []
    x = torch.ones(1, requires_grad=True)
    branches = [x.sin(), x.cos(), x.exp()]
    assert [internals.node_number(one.grad_fn) - first for one in branches] == [0, 1, 2]
    for index, one in enumerate(branches):
        one.grad_fn.register_prehook(lambda _, index=index: order.append((index, compat.backward_id())))
    torch.cat([branches[1], branches[2], branches[0]]).sum().backward()
    assert [index for index, _ in order] == [2, 1, 0]
    assert compat.backward_id() == -1 < order[0][1]


def test_a_backward_says_whether_it_reaches_all_leaves():
    x, seen = torch.ones(1, requires_grad=True), []
    y = x.sin()
    y.grad_fn.register_prehook(lambda _: seen.append(compat.reaches_all_leaves()))
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    assert seen == [False, True]


def test_a_transform_can_be_left():
    def inside(x):
        assert compat.in_transform()
        with internals.outside_transforms():
            outer.add_(1)  # which a transform forbids
        return x

    outer = torch.zeros(1)
    torch.func.grad(inside)(torch.ones(()))
    assert outer == 1
    assert not compat.in_transform()


def test_forward_hooks_are_listed():
    module = nn.Identity()
    module.register_forward_pre_hook(print)
    module.register_forward_hook(max)
    assert internals.forward_hooks(module) == [print, max]


def test_shared_hooks_run_and_their_handles_remove_them():
    source, target, calls = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1)), []
    handles = [source.register_hook(calls.append), source.register_post_accumulate_grad_hook(calls.append)]
    internals.give_hooks(target, gradient_hooks(source), internals.accumulation_hooks(source))
    target.sum().backward()
    assert calls[1] is target
    for handle in handles:
        handle.remove()
    target.sum().backward()
    assert len(calls) == 2


def test_a_copy_of_a_marked_module_is_not_marked():
    module = nn.Identity()
    internals.mark_as_sharded(module)
    assert module._is_fsdp_managed_module
    assert not copy.deepcopy(module)._is_fsdp_managed_module
    internals.unmark(module)
    assert vars(module).keys() == vars(nn.Identity()).keys()


def test_a_watched_storage_tells_reads_from_writes_and_can_be_resized_after():
    weight = nn.Parameter(torch.ones(4, 4))
    address, storage = weight.data_ptr(), weight.untyped_storage()
    assert not compat.stop_watching(weight)
    for write in (lambda: weight.data.mul_(2), weight.untyped_storage().data_ptr):
        compat.watch_for_writes(weight.data)
        write()
        assert not compat.stop_watching(weight)
    compat.watch_for_writes(weight.data)
    nn.functional.linear(torch.ones(4), weight)
    assert compat.stop_watching(weight)
    assert weight.data_ptr() == address
    storage.resize_(0)
    storage.resize_(64)
    assert weight.data.fill_(1).sum() == 16
