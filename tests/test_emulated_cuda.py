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


def test_an_event_ends_only_the_earlier_copies_of_its_stream():
    values, event = torch.ones(2, device="cuda"), torch.cuda.Event()
    with torch.cuda.stream(torch.cuda.Stream("cuda:0")):
        other = values.to("cpu", non_blocking=True)
    earlier = values.to("cpu", non_blocking=True)
    event.record()
    later = values.to("cpu", non_blocking=True)
    event.synchronize()
    assert [bool(copy.isnan().all()) for copy in (earlier, later, other)] == [False, True, True]
    torch.cuda.synchronize()


def test_writing_to_pinned_memory_that_the_device_is_reading_raises():
    source = torch.ones(2, pin_memory=True)
    source.to("cuda", non_blocking=True)
    source.zero_()
    with pytest.raises(RuntimeError, match="wrote to pinned memory"):
        torch.cuda.synchronize()


def test_the_bytes_on_a_device_are_counted():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    kept = torch.empty(100, device="cuda")
    torch.empty(1000, device="cuda")
    assert torch.cuda.memory_allocated() - before == kept.nbytes
    assert torch.cuda.max_memory_allocated() - before == 4400
