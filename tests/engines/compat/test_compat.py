"""Each private torch name in `compat` still means what we take it to."""

import collections

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from shardwise.engines import compat
from shardwise.engines.compat.subclasses import storageless


def test_tree_functions_see_into_containers():
    leaves, structure = compat.tree_flatten({"a": (1, [2])})
    assert leaves == compat.tree_leaves({"a": (1, [2])}) == [1, 2]
    assert compat.tree_unflatten([2, 4], structure) == compat.tree_map(lambda x: 2 * x, {"a": (1, [2])})
    assert compat.tree_map_only(int, str, [1, 2.0]) == ["1", 2.0]


def test_foreach_kernels():
    tensors = [torch.zeros(4)]
    compat.foreach_copy_(tensors, [torch.ones(4)])
    compat.foreach_mul_(tensors, 4.0)
    compat.foreach_lerp_(tensors, [torch.zeros(4)], 0.5)
    compat.foreach_add_(tensors, [torch.ones(4)])
    assert compat.foreach_norm(tensors, 2)[0] == 6
    assert compat.foreach_norm([torch.tensor([1, torch.nan, 2])], torch.inf)[0].isnan()


def test_a_node_knows_its_function():
    x = torch.ones(1, requires_grad=True)
    assert compat.function_of(checkpoint(torch.sin, x, use_reentrant=True).grad_fn) is CheckpointFunction
    assert compat.function_of(x.sin().grad_fn) is None


def test_a_functions_forward_is_told_from_other_code_without_gradients():
    seen = []
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(compat.in_function())
    checkpoint(
        lambda x: seen.append(compat.in_function()) or x,
        torch.ones(1, requires_grad=True),
        use_reentrant=True,
    )
    assert seen == [False, False, False, True]


def test_a_callback_runs_after_backward():
    events, x = [], torch.ones(1, requires_grad=True)
    x.register_hook(
        lambda _: (compat.after_backward(lambda: events.append(x.grad)), events.append(compat.in_backward()))[
            0
        ]
    )
    (2 * x).backward()
    assert events == [True, 2]
    assert not compat.in_backward()


def test_views_share_a_base_and_a_version():
    base = torch.zeros(2)
    before = compat.version(base)
    assert compat.view_base(base[0].add_(1)) is base
    assert compat.version(base) > before


def test_a_subclass_without_memory_and_without_its_overrides():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            return "overridden"

        @classmethod
        def __torch_dispatch__(cls, *_):
            raise AssertionError

    hollow = storageless(Hollow, torch.zeros(100, 100))
    assert hollow.size() == "overridden"
    with compat.without_subclass_overrides():
        assert (hollow.size(), hollow.untyped_storage().nbytes()) == ((100, 100), 0)


def test_module_tables_hooks_and_compiled_keys():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.zeros(1), persistent=False)
    assert isinstance(norm, compat.BatchNorm)
    assert list(compat.own_parameters(norm)) == ["weight", "bias"]
    assert (len(compat.own_buffers(norm)), len(compat.saved_buffers(norm))) == (4, 3)
    first = compat.next_hook_id()
    norm.register_forward_hook(lambda *_: 1 / 0, with_kwargs=True)
    compat.remove_hooks(norm, range(first, compat.next_hook_id()))
    assert norm(torch.ones(2, 2)).shape == (2, 2)
    compiled = torch.compile(norm, backend="eager")
    assert compat.uncompiled(compiled) is norm
    assert list(map(compat.plain_key, compiled.state_dict())) == list(norm.state_dict())


@pytest.mark.filterwarnings("error")
def test_a_scheduler_believes_the_mark():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    compat.mark_as_stepped(optimizer)
    scheduler.step()
    assert scheduler.get_last_lr() == [0.1]


def test_torchs_interleaved_orders_need_no_real_stage():
    assert compat.pipeline_order(False, 1, 2, 1, 2) == [("F", 1, 0), ("B", 1, 0), ("F", 1, 1), ("B", 1, 1)]
    assert {kind for kind, _, _ in compat.pipeline_order(True, 0, 2, 2, 2)} == {"F", "I", "W"}


def test_a_backward_that_raises_drops_its_callback():
    events, x = [], torch.ones(1, requires_grad=True)
    y = x * 2
    y.register_hook(
        lambda _: compat.after_backward(lambda: events.append("end"), lambda: events.append("failed"))
    )
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.backward()
    assert events == ["failed"]


def test_versions_and_the_users_of_a_storage():
    with torch.inference_mode():
        uncounted = torch.zeros(1)
    tensor = torch.zeros(4)
    assert compat.versions([tensor.add_(1), uncounted]) == [1, 0]
    storage, alias = tensor.untyped_storage(), tensor.data
    assert compat.tensors_on(storage) == 2
    del alias, tensor
    assert compat.tensors_on(storage) == 0


def test_an_optimizers_step_hooks_can_be_listed_and_held():
    calls, optimizer = [], torch.optim.SGD([nn.Parameter(torch.ones(1))])
    optimizer.register_step_pre_hook(before := lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(after := lambda *_: calls.append("after"))
    assert compat.takes_hooks(optimizer)
    assert (compat.step_hooks(optimizer)[0][-1], compat.step_hooks(optimizer)[1][0]) == (before, after)
    with compat.without_step_hooks(optimizer):
        optimizer.step()
    optimizer.step()
    assert calls == ["before", "after"]


def test_a_leafs_tables_of_hooks():
    leaf, table, calls = torch.ones(1, requires_grad=True), collections.OrderedDict(), []
    compat.set_accumulation_hooks(leaf, table)
    handle = leaf.register_post_accumulate_grad_hook(calls.append)
    leaf.sum().backward()
    assert (compat.accumulation_hooks(leaf) is table, list(table), len(calls)) == (True, [handle.id], 1)
    assert [leaf.register_hook(print).id for _ in range(2)][1] == compat.last_gradient_hook(leaf)


def test_compiled_modules_are_recognised():
    in_place = nn.ReLU()
    in_place.compile(backend="eager")
    modules = [nn.ReLU(), in_place, torch.compile(nn.ReLU(), backend="eager")]
    assert list(map(compat.is_compiled, modules)) == [False, True, True]


def test_ordinary_tensors_under_inference_mode():
    with torch.inference_mode(), compat.outside_inference_mode():
        assert not torch.zeros(1).is_inference()
        assert not torch.is_grad_enabled()


def test_a_mode_goes_below_others_and_above_the_default_device():
    ours, theirs = (type("Mode", (torch.overrides.BaseTorchFunctionMode,), {})() for _ in range(2))
    with torch.device("meta"), theirs:
        before = compat.function_modes()
        compat.set_function_modes([ours, *before])
        assert compat.function_modes()[-2:] == [ours, theirs]
        compat.set_function_modes(before)
    assert compat.function_modes() == []


def test_a_checkpoint_shows_in_the_hook_on_saved_tensors():
    from torch.utils.checkpoint import checkpoint

    seen = []
    checkpoint(lambda x: seen.append(compat.saved_tensor_hook()) or x, torch.ones(1), use_reentrant=False)
    assert seen[0] is not None
    assert compat.saved_tensor_hook() is None


def test_a_function_transform_is_noticed():
    seen = [compat.in_transform()]
    torch.vmap(lambda x: seen.append(compat.in_transform()) or x)(torch.ones(2))
    assert seen == [False, True]
