"""A stand-in for NCCL on real gloo processes, which punishes what only works because gloo is forgiving.

- A result arrives at `wait`. Until then its buffer holds NaN.
- Writing to a buffer in flight, or freeing it, raises `InFlightError` at `wait`.
- A group runs its operations one after another, as on one stream. Sends ignore their tags.
- Collectives that do not match never end. In an all-to-all, it is each pair of ranks that must match.
- Destroying a group waits for all of its ranks. Aborting it does not.
- A mean over one rank loses its last element, as in NCCL before 2.29.7.

Inside `with strict_nccl():` on each rank, an engine takes it for NCCL. On emulated GPUs it is the pool's backend.
"""

import concurrent.futures
import contextlib
import ctypes
import sys
import threading
import zlib

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from shardwise.engines.collectives import base
from shardwise.engines.collectives.links import disconnect

BACKEND = "strict_nccl"
DEVICE = "cuda" if "tests.emulated_cuda" in sys.modules else "cpu"
_POISON = 0xFF  # NaN in every floating-point dtype


class InFlightError(AssertionError):
    pass


@contextlib.contextmanager
def strict_nccl():
    """Engines make their groups as if the default group were NCCL's."""
    real = base.backend_for
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            base, "backend_for", lambda device, group=None: real(device, group) if group else BACKEND
        )
        yield


def _bytes(tensor):
    if not tensor.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    flat = tensor.data.reshape(-1).view(torch.uint8)
    if not flat.is_cuda:
        return flat
    # An emulated device's memory is the host's.
    return torch.frombuffer((ctypes.c_uint8 * len(flat)).from_address(flat.data_ptr()), dtype=torch.uint8)


def _place(tensor):
    return tensor.data_ptr(), tensor.untyped_storage().nbytes()


class _Work(dist.Work):
    """`compute` gets flat copies of `inputs` on the group's stream, and returns the values of `outputs`."""

    def __init__(self, stream, name, inputs, outputs, compute):
        super().__init__()
        if any(tensor.device.type != DEVICE for tensor in (*inputs, *outputs)):
            raise RuntimeError(f"A buffer of {name} is not on {DEVICE}.")
        with _disable_current_modes(), torch.inference_mode():
            self._name, self._outputs = name, [tensor.data for tensor in outputs]
            copies = [_bytes(tensor).clone().view(tensor.dtype) for tensor in inputs]
            for tensor in outputs:
                _bytes(tensor).fill_(_POISON)
            self._watched = [(t.data, _place(t), _bytes(t).clone()) for t in (*inputs, *outputs)]
        self._results = stream.submit(torch.inference_mode()(compute), *copies)

    def wait(self, timeout=None):
        if self._results is None:
            return True
        results, watched, outputs = self._results, self._watched, self._outputs
        self._results = self._watched = self._outputs = None
        results = results.result()
        with _disable_current_modes(), torch.inference_mode():
            for tensor, place, content in watched:
                if tensor.numel() and _place(tensor) != place:
                    raise InFlightError(f"A buffer of {self._name} was freed in flight.")
                if not torch.equal(_bytes(tensor), content):
                    raise InFlightError(f"A buffer of {self._name} was written to in flight.")
            for tensor, result in zip(outputs, results, strict=True):
                _bytes(tensor).copy_(_bytes(result))
        return True


class _Works(dist.Work):
    def __init__(self, works):
        super().__init__()
        self._works = works

    def wait(self, timeout=None):
        return all(work.wait() for work in self._works)


class StrictGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo, self._name = dist.ProcessGroupGloo(store, rank, size, timeout), ""
        self._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self._gloo)
        self._stream = concurrent.futures.ThreadPoolExecutor(1, "stream")
        #: The name of each operation, with the bytes that it sends to other ranks on a ring.
        self.operations = []
        self.ending, self._aborted = None, threading.Event()

    def getBackendName(self):
        return BACKEND

    def _get_sequence_number_for_group(self):
        return len(self.operations)

    def allreduce(self, tensors, options=None):
        (tensor,) = tensors
        share = 2 * (self.size() - 1) / self.size()
        return self._run("an all-reduce", share * tensor.nbytes, [tensor], [tensor], self._reducer(options))

    def allreduce_coalesced(self, tensors, options=None):
        return _Works([self.allreduce([tensor], options) for tensor in tensors])

    def reduce_scatter(self, outputs, inputs, options=None):
        (output,), (parts,) = outputs, inputs
        reduce, sizes, rank = self._reducer(options), [part.numel() for part in parts], self.rank()
        assert output.numel() == sizes[rank]

        def compute(*copies):
            return [reduce(torch.cat(copies))[0].split(sizes)[rank]]

        return self._run(
            "a reduce-scatter", sum(p.nbytes for p in parts) - output.nbytes, parts, [output], compute
        )

    def reduce_scatter_single(self, output, whole, options=None):
        return self.reduce_scatter([output], [self._rows(whole)], options)

    def reduce_scatter_single_coalesced(self, outputs, inputs, options=None):
        return _Works(
            [self.reduce_scatter_single(*pair, options) for pair in zip(outputs, inputs, strict=True)]
        )

    def allgather(self, outputs, inputs, options=None):
        (parts,), (own,) = outputs, inputs
        # An input that is in its place already is only read.
        written = [r for r, part in enumerate(parts) if r != self.rank() or part.data_ptr() != own.data_ptr()]

        def compute(copy):
            arrivals = [torch.empty_like(_bytes(copy)) for _ in parts]
            self._gloo.allgather([arrivals], [_bytes(copy)]).wait()
            return [arrivals[rank] for rank in written]

        sent = own.nbytes * (self.size() - 1)
        return self._run("an all-gather", sent, [own], [parts[rank] for rank in written], compute)

    def all_gather_single(self, output, own, options=None):
        return self.allgather([self._rows(output)], [own])

    def all_gather_single_coalesced(self, outputs, inputs, options=None):
        return _Works([self.all_gather_single(*pair) for pair in zip(outputs, inputs, strict=True)])

    def all_to_all_single(self, output, whole, output_sizes, input_sizes, options=None):
        def per_rank(tensor, sizes):
            shares = [*sizes] or [len(tensor) // self.size()] * self.size()
            return torch.tensor(shares, device="cpu") * tensor.shape[1:].numel() * tensor.element_size()

        def compute(copy):
            offered = torch.empty(self.size(), dtype=torch.int64, device="cpu")
            self._gloo.alltoall_base(offered, per_rank(whole, input_sizes), [], []).wait()
            misfits = (offered != per_rank(output, output_sizes)).sum().view(1)
            self._gloo.allreduce(misfits).wait()
            if misfits:
                self._hang()
            arrivals = torch.empty(output.shape, dtype=output.dtype, device="cpu")
            self._gloo.alltoall_base(arrivals, copy.view(whole.shape), output_sizes, input_sizes).wait()
            return [arrivals]

        kept = input_sizes[self.rank()] * whole.element_size() if input_sizes else whole.nbytes / self.size()
        return self._run("an all-to-all", whole.nbytes - kept, [whole], [output], compute)

    def broadcast(self, tensors, options):
        (tensor,), root = tensors, options.rootRank

        def compute(copy):
            self._gloo.broadcast(_bytes(copy), root).wait()
            return [copy] * (root != self.rank())

        sent = tensor.nbytes * (self.size() - 1) / self.size()
        return self._run("a broadcast", sent, [tensor], [tensor] * (root != self.rank()), compute)

    def scatter(self, outputs, inputs, options):
        (output,), root = outputs, options.rootRank

        def compute(*copies):
            whole = torch.cat([_bytes(copy) for copy in copies or [output] * self.size()])
            self._gloo.broadcast(whole, root).wait()
            return [whole.view(self.size(), -1)[self.rank()]]

        return self._run("a scatter", 0, inputs[0] if inputs else [], [output], compute)

    def barrier(self, opts=None):
        return self._run("a barrier", 0, [], [], lambda: [] * self._gloo.barrier().wait())

    def send(self, tensors, peer, tag):
        def compute(copy):
            self._gloo.send([_bytes(copy)], peer, 0).wait()
            return []

        return self._run("a send", tensors[0].nbytes, tensors, [], compute)

    def recv(self, tensors, peer, tag):
        arrival = torch.empty(tensors[0].nbytes, dtype=torch.uint8, device="cpu")
        return self._run(
            "a receive", 0, [], tensors, lambda: [arrival] * self._gloo.recv([arrival], peer, 0).wait()
        )

    def shutdown(self):
        if self.ending is None:
            self.barrier().wait()
            self.ending = "destroyed"
            self._stream.shutdown(wait=False)

    def abort(self):
        if self.ending is None:
            self.ending = "aborted"
            self._aborted.set()
            disconnect(self._gloo)
            self._stream.shutdown(wait=False)

    # Their names before torch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = (
        reduce_scatter_single,
        reduce_scatter_single_coalesced,
    )
    alltoall_base = all_to_all_single

    def _rows(self, whole):
        _bytes(whole)
        return list(whole.data.view(self.size(), whole.numel() // self.size()))

    def _reducer(self, options):
        operation = dist.ReduceOp.SUM if options is None else options.reduceOp
        is_mean, how = operation == dist.ReduceOp.AVG, dist.AllreduceOptions()
        how.reduceOp = dist.ReduceOp.SUM if is_mean else operation

        def reduce(copy):
            self._gloo.allreduce([copy.div_(self.size()) if is_mean else copy], how).wait()
            if is_mean and self.size() == 1:
                _bytes(copy[-1:]).fill_(_POISON)
            return [copy]

        return reduce

    def _hang(self):
        self._aborted.wait()
        raise dist.DistBackendError("NCCL communicator was aborted.")

    def _run(self, name, sent, inputs, outputs, compute):
        if self.ending is not None:
            raise dist.DistBackendError("NCCL communicator was aborted.")
        self.operations.append((name, sent))
        sizes = [] if name in ("a scatter", "an all-to-all") else [(t.dtype, t.numel()) for t in inputs]
        own = zlib.crc32(repr((name, sizes)).encode())

        def if_matched(*copies):
            if name not in ("a send", "a receive"):
                extremes = torch.tensor([own, -own], device="cpu")
                self._gloo.allreduce(extremes, dist.ReduceOp.MAX).wait()
                if extremes.sum() != 0:
                    self._hang()
            return compute(*copies)

        return _Work(self._stream, name, inputs, outputs, if_matched)


dist.Backend.register_backend(BACKEND, StrictGroup, devices=[DEVICE])
