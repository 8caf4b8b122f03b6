"""Carries values of any shape and structure between the ranks of one pipeline.

A message is a header over gloo, which describes its tensors, and then the tensors on the device's backend.
So shapes may change at any time, and a rank that fails can say so. Sending never waits.

NCCL runs a communicator's transfers strictly in order, and a send blocks those behind it until its receive runs.
Under an eager `device_id` that holds across peers too. So each lane, which is one kind of traffic from one rank
to another, has a communicator of its own, where a send can delay only later messages of its lane.
"""

import collections
import datetime
import io
import itertools
import operator
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.engines.collectives.base import is_nccl
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.shards import as_bytes, is_dtensor

Kind = Literal["activations", "gradients"]
KINDS: tuple[Kind, ...] = ("activations", "gradients")

_HEADER_BYTES = 1024
_LENGTH_BYTES = 8
#: In place of the number of a microbatch.
_ABORT = -1


class Lane(NamedTuple):
    source: int
    target: int
    kind: Kind


class Address(NamedTuple):
    """Of a message from one stage to another. Stage s lives on rank `s % size`."""

    source: int
    target: int
    kind: Kind
    microbatch: int


class AbortedError(Exception):
    """Another rank of the pipeline failed."""


def pack(value: Any, device: torch.device) -> tuple[bytes, list[Tensor]]:
    """`value` without its tensors, and those, each once. A mention of `device` will be of the receiver's."""
    stream = io.BytesIO()
    packer = _Packer(stream)
    packer.places, packer.device = {}, device
    packer.dump(value)
    found: list[Any] = list(packer.places)
    return stream.getvalue(), [tensor.full_tensor() if is_dtensor(tensor) else tensor for tensor in found]


def unpack(skeleton: bytes, tensors: Sequence[Tensor], device: torch.device) -> Any:
    unpickler = _Unpacker(io.BytesIO(skeleton))
    unpickler.tensors, unpickler.device = tensors, device
    return unpickler.load()


class _Packer(pickle.Pickler):
    places: dict[Tensor, int]
    device: torch.device

    def persistent_id(self, obj: Any) -> int | tuple[()] | None:
        if isinstance(obj, torch.device) and obj == self.device:
            return ()
        return self.places.setdefault(obj, len(self.places)) if isinstance(obj, Tensor) else None


class _Unpacker(pickle.Unpickler):
    tensors: Sequence[Tensor]
    device: torch.device

    def persistent_load(self, pid: Any) -> Tensor | torch.device:
        return self.tensors[pid] if isinstance(pid, int) else self.device


class Channels:
    """Ranks are numbered within the pipeline. All ranks of the world must construct it together."""

    def __init__(self, world: World, pipelines: list[list[int]], timeout: float) -> None:
        self._world, self._pipelines, self._timeout = world, pipelines, datetime.timedelta(seconds=timeout)
        ranks = next(ranks for ranks in pipelines if world.rank in ranks)
        self.rank, self.size = ranks.index(world.rank), len(ranks)
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._inbox: dict[Address, tuple[Any, list[Tensor]]] = {}
        self._in_flight: dict[Address, list[tuple[Any, Tensor]]] = collections.defaultdict(list)
        #: Headers for whose tensors there was no memory. Such a message must still be taken in later.
        self._unread: dict[Lane, Any] = {}
        #: The lanes on which an abort of this batch has come, and whether this rank has sent its own.
        self._ended: set[Lane] = set()
        self._has_aborted = False
        #: gloo keeps no order between peers or tags, so there the headers' group carries everything.
        self.uses_lanes = bool(self._peers) and is_nccl(world.device)
        #: The groups of all lanes that are connected, or None where this rank is at neither end.
        self.lanes: dict[Lane, Any] = {}
        self.headers: Any = world.point_to_point_group(pipelines, "gloo") if self._peers else None

    def begin(self, activity: str, needed: Iterable[Lane]) -> None:
        """Start a batch, and connect the lanes that are new. All ranks of the world must call."""
        missing = {lane for lane in needed if self.uses_lanes and lane.source != lane.target}
        missing -= self.lanes.keys()
        for lane in sorted(self._world.lockstep.reduce(activity, missing, operator.or_)):
            pairs = [sorted([ranks[lane.source], ranks[lane.target]]) for ranks in self._pipelines]
            self.lanes[lane] = self._world.point_to_point_group(pairs)
            # NCCL connects a pair at its first transfer and blocks meanwhile, so do those in one agreed order.
            token = torch.zeros(1, dtype=torch.uint8, device=self._world.device)
            if self.rank in (lane.source, lane.target):
                self._wait(self._start(lane, token, in_lane=True), token)

    def send(self, address: Address, note: Any, tensors: Sequence[Tensor]) -> None:
        lane, tensors = self._lane(address), [tensor.detach() for tensor in tensors]
        if lane.target == self.rank:
            self._inbox[address] = note, tensors
            return
        on_device = [tensor.device.type == self._world.device.type for tensor in tensors]
        header = pickle.dumps((address, note, [(tuple(one.shape), one.dtype) for one in tensors], on_device))
        header = (len(header).to_bytes(_LENGTH_BYTES, "little") + header).ljust(_HEADER_BYTES)
        raw = torch.frombuffer(bytearray(header), dtype=torch.uint8)
        # All copies come first, since an error between two parts would leave the receiver in mid-message.
        parts = [(raw[:_HEADER_BYTES], False), (raw[_HEADER_BYTES:], False)]
        for tensor, flag in zip(tensors, on_device, strict=True):
            in_lane = flag and self.uses_lanes
            parts.append((as_bytes(tensor if in_lane or tensor.is_cpu else tensor.cpu()), in_lane))
        for part, in_lane in parts:
            if part.numel():
                self._in_flight[address].append((self._start(lane, part, in_lane=in_lane), part))

    def receive(self, address: Address) -> tuple[Any, list[Tensor]]:
        while address not in self._inbox:
            if (lane := self._lane(address)) in self._ended:
                raise AbortedError
            self._receive_next(lane)
        return self._inbox.pop(address)

    def forget(self, address: Address) -> None:
        """Free a message that is known to have arrived."""
        for work, part in self._in_flight.pop(address, ()):
            self._wait(work, part)

    def abort(self) -> None:
        """Wake every rank that waits for this one."""
        if not self._has_aborted:
            self._has_aborted = True
            for peer, kind in itertools.product(self._peers, KINDS):
                self.send(Address(self.rank, peer, kind, _ABORT), None, [])

    def finish(self, *, failed: bool) -> None:
        """End a batch. After a failure, of which all ranks must know, what is under way is taken in and dropped."""
        if failed:
            self.abort()
            for peer, kind in itertools.product(self._peers, KINDS):
                while (lane := Lane(peer, self.rank, kind)) not in self._ended:
                    self._inbox.clear()
                    self._receive_next(lane)
        for address in list(self._in_flight):
            self.forget(address)
        self._inbox.clear()
        self._ended, self._has_aborted = set(), False

    def _lane(self, address: Address) -> Lane:
        return Lane(address.source % self.size, address.target % self.size, address.kind)

    def _receive_next(self, lane: Lane) -> None:
        if lane not in self._unread:
            self._unread[lane] = self._receive_header(lane)
        (address, note, described, on_device), device = self._unread[lane], self._world.device
        arriving = [
            (torch.empty(shape, dtype=dtype, device=device if flag and self.uses_lanes else "cpu"), flag)
            for (shape, dtype), flag in zip(described, on_device, strict=True)
        ]
        del self._unread[lane]
        for tensor, flag in arriving:
            if tensor.numel():
                self._wait(self._start(lane, as_bytes(tensor), in_lane=flag and self.uses_lanes), tensor)
        if address.microbatch == _ABORT:
            self._ended.add(lane)
        self._inbox[address] = note, [tensor.to(device) if flag else tensor for tensor, flag in arriving]

    def _receive_header(self, lane: Lane) -> Any:
        def read(count: int) -> bytearray:
            buffer = bytearray(count)
            raw = torch.frombuffer(buffer, dtype=torch.uint8)
            self._wait(self._start(lane, raw, in_lane=False), raw)
            return buffer

        header = read(_HEADER_BYTES)
        missing = _LENGTH_BYTES + int.from_bytes(header[:_LENGTH_BYTES], "little") - _HEADER_BYTES
        return pickle.loads(header[_LENGTH_BYTES:] + (read(missing) if missing > 0 else b""))

    def _start(self, lane: Lane, tensor: Tensor, *, in_lane: bool) -> Any:
        """Send or receive, as this rank's end of the lane has it."""
        peer = lane.target if self.rank == lane.source else lane.source
        group: dist.ProcessGroup = self.lanes[lane] if in_lane else self.headers
        transfer = group.send if self.rank == lane.source else group.recv
        with self._world.waiting("talking to another pipeline stage"):
            return transfer([tensor], int(peer > self.rank) if in_lane else peer, KINDS.index(lane.kind))

    def _wait(self, work: Any, tensor: Tensor) -> None:
        with self._world.waiting("waiting for another pipeline stage"):
            # NCCL would block the CPU if given a timeout, and gloo would not use its group's without one.
            work.wait() if tensor.is_cuda else work.wait(self._timeout)
