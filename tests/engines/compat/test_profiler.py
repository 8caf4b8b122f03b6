import torch
from torch.overrides import BaseTorchFunctionMode

from shardwise.engines.compat.profiler import is_profiling, unobserved


def test_a_profiler_is_noticed_in_backward_too():
    seen, leaf = [is_profiling()], torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda _: seen.append(is_profiling()))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        leaf.sum().backward()
    assert [*seen, is_profiling()] == [False, True, False]


def test_a_function_mode_sees_nothing_that_is_unobserved():
    class Refusing(BaseTorchFunctionMode):
        def __torch_function__(self, *_, **__):
            raise AssertionError

    tensor = torch.ones(1)
    with Refusing(), unobserved():
        assert tensor.grad_fn is None
