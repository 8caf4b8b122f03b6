"""What a torch function does to a tensor is decided once, and alike for every kind of proxy."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.engines.modules.replaced import replace
from shardwise.engines.sharding.proxy import Effect, Operation
from tests.engines.conformance.harness import Cluster


class Seen(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.operation = Operation(func, args, kwargs)


@pytest.mark.parametrize(
    ("use", "effect", "written"),
    [
        (lambda x, y: x.shape, Effect.DESCRIBES, ""),
        (lambda x, y: x.requires_grad_(), Effect.DESCRIBES, ""),
        (lambda x, y: setattr(x, "grad", y), Effect.DESCRIBES, ""),
        (lambda x, y: x.data_ptr(), Effect.LOCATES, ""),
        (lambda x, y: x.data, Effect.ALIASES, ""),
        (lambda x, y: x.T, Effect.READS, ""),
        (lambda x, y: x @ y, Effect.READS, ""),
        (lambda x, y: torch.add(x, 1, out=y), Effect.READS, "y"),
        (lambda x, y: dist.all_reduce(x), Effect.READS, "x"),
        (lambda x, y: x.__iadd__(y), Effect.WRITES, "x"),
        (lambda x, y: x.__setitem__(0, y), Effect.WRITES, "x"),
        (lambda x, y: F.relu(x, inplace=True), Effect.WRITES, "x"),
        (lambda x, y: nn.init.uniform_(x), Effect.WRITES, "x"),
        (lambda x, y: torch._foreach_mul_([x, y], 2), Effect.WRITES, "xy"),
        (lambda x, y: setattr(x, "data", y), Effect.ASSIGNS, ""),
    ],
)
def test_the_effect_of_a_call(use, effect, written):
    tensors = {"x": torch.ones(2, 2), "y": torch.ones(2, 2)}
    with Seen() as seen:
        use(**tensors)
    assert seen.operation.effect is effect
    assert list(map(id, seen.operation.written)) == [id(tensors[name]) for name in written]


def test_a_foreach_call_gives_the_same_one_by_one():
    values = [torch.full((size,), 1.0 + size) for size in (2, 3, 4)]
    for factors in ([1.0, 2.0, 3.0], torch.tensor([1.0, 2.0, 3.0])):
        operation = Operation(torch._foreach_addcmul, (values, values, values, factors))
        assert operation.is_over_lists
        torch.testing.assert_close(operation.run_one_by_one(), list(operation.run()))


def test_a_replaced_parameter_passes_on_reads_writes_and_copies():
    old, new = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.ones(3))
    replace(old, new)
    old.grad = torch.cat([old, old])[:3].detach() * 2
    old.data.add_(old.grad)
    assert (new.tolist(), new.grad.tolist()) == ([3] * 3, [2] * 3)
    assert type(twin := copy.deepcopy(old)) is nn.Parameter
    assert twin.tolist() == [3] * 3


@pytest.mark.parametrize(("name", "options"), [("fsdp", {}), ("sharded_ddp", {"overlap_all_gather": True})])
def test_references_from_before_prepare_mix_with_sharded_gradients(ranks, name, options):
    def script(run):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(7, 6), nn.Linear(6, 5))
        kept = list(model.parameters())
        model, optimizer = run.prepared(model)
        for step in range(3):
            run.engine.backward(run.loss(model, step))
            optimizer.step()
            for parameter in kept:
                with torch.no_grad():
                    Tensor.add_(parameter.grad, parameter, alpha=0.5)
                if step == 1:
                    parameter.grad = None
        return run.weights(model)

    Cluster(ranks(2), name, options).assert_parity(script)
