"""The emulated devices punish what a GPU would."""

import threading

import pytest
import torch

from tests.ranks import IS_EMULATED

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not IS_EMULATED, reason="is for emulated devices")]


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_mixing_devices_raises(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


def test_backward_runs_on_another_thread():
    x, threads = torch.ones(2, device="cuda:1", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.square().sum().backward()
    assert x.grad.tolist() == [2, 2]
    assert threads[0] != threading.get_ident()


def test_new_memory_holds_nan_and_freed_memory_raises():
    x = torch.empty(2, device="cuda")
    assert x.isnan().all()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        x.sum()


def test_a_copy_to_the_host_arrives_when_the_host_waits():
    copy = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    assert copy.isnan().all()
    torch.cuda.synchronize()
    assert copy.tolist() == [1, 1]


def test_noise_on_the_device_leaves_the_cpus_generator_alone():
    host, device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(device)
    assert torch.equal(torch.rand(4, device="cuda"), first)
    assert torch.equal(torch.get_rng_state(), host)
