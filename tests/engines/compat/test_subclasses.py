import torch

from shardwise.engines.compat.subclasses import give_memory, storageless
from shardwise.engines.sharding.on_demand import GatheredOnDemand, guard_assignments


class Hollow(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


class Filled(GatheredOnDemand):
    def before_it_becomes_data(self):
        give_memory(self, torch.arange(3.0))


def test_a_subclass_learns_that_it_becomes_data_and_can_bring_memory():
    guard_assignments()
    plain = torch.zeros(3)
    plain.data = storageless(Filled, plain)
    assert type(plain) is torch.Tensor
    assert plain.tolist() == [0, 1, 2]


def test_other_subclasses_get_torchs_own_answer():
    guard_assignments()
    hollow = storageless(Hollow, torch.zeros(3))
    assert torch._has_compatible_shallow_copy_type(torch.zeros(3), hollow)
    assert not torch._has_compatible_shallow_copy_type(torch.zeros(3).to_sparse(), hollow)


def test_a_storageless_tensor_has_the_strides_that_autograd_expects_and_no_memory():
    like = torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last)
    hollow = storageless(Hollow, like)
    assert hollow.stride() == like.stride()
    assert hollow.untyped_storage().nbytes() == 0
