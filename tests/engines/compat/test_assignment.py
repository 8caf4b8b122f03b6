import torch

from shardwise.engines import compat
from shardwise.engines.compat.assignment import give_memory
from shardwise.engines.sharding.on_demand import GatheredOnDemand


class Hollow(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


class Filled(GatheredOnDemand, Hollow):
    def before_it_becomes_data(self):
        give_memory(self, torch.arange(3.0))


def test_a_subclass_learns_that_it_becomes_data_and_can_bring_memory():
    plain = torch.zeros(3)
    plain.data = compat.storageless(Filled, plain)
    assert type(plain) is torch.Tensor
    assert plain.tolist() == [0, 1, 2]


def test_other_subclasses_get_torchs_own_answer():
    hollow = compat.storageless(Hollow, torch.zeros(3))
    assert torch._has_compatible_shallow_copy_type(torch.zeros(3), hollow)
    assert not torch._has_compatible_shallow_copy_type(torch.zeros(3).to_sparse(), hollow)
