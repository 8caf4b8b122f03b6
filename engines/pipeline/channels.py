"""Carries values of any shape and structure between the ranks of one pipeline.

A message is a header over gloo, which describes its tensors, and then the tensors on the device's backend.
So shapes may change at any time, and a rank that fails can say so. Sending never waits. Each direction of
each kind of traffic has its own process group, because NCCL runs one pair's transfers strictly in order.
"""

import collections
import datetime
import io
import itertools
import pickle
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.shards import as_bytes, is_dtensor

Kind = Literal["activations", "gradients"]
KINDS: tuple[Kind, ...] = ("activations", "gradients")

_HEADER_BYTES = 1024
_LENGTH_BYTES = 8
_ABORT = "abort"


class AbortedError(Exception):
    """Another rank of the pipeline failed."""


def pack(value: Any) -> tuple[bytes, list[Tensor]]:
    """`value` without its tensors, and those, each once."""
    stream = io.BytesIO()
    packer = _Packer(stream)
    packer.places = {}
    packer.dump(value)
    found: list[Any] = list(packer.places)
    return stream.getvalue(), [tensor.full_tensor() if is_dtensor(tensor) else tensor for tensor in found]


def unpack(skeleton: bytes, tensors: Sequence[Tensor]) -> Any:
    unpickler = _Unpacker(io.BytesIO(skeleton))
    unpickler.tensors = tensors
    return unpickler.load()


class _Packer(pickle.Pickler):
    places: dict[Tensor, int]

    def persistent_id(self, obj: Any) -> int | None:
        return self.places.setdefault(obj, len(self.places)) if isinstance(obj, Tensor) else None


class _Unpacker(pickle.Unpickler):
    tensors: Sequence[Tensor]

    def persistent_load(self, pid: Any) -> Tensor:
        return self.tensors[pid]


class Channels:
    """Ranks are numbered within the pipeline. All ranks of the world must construct it together."""

    def __init__(self, world: World, pipelines: list[list[int]], timeout: float) -> None:
        self._world, self._timeout = world, datetime.timedelta(seconds=timeout)
        ranks = next(ranks for ranks in pipelines if world.rank in ranks)
        self.rank, self.size = ranks.index(world.rank), len(ranks)
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._inbox: dict[Hashable, tuple[Any, list[Tensor]]] = {}
        self._in_flight: dict[tuple[Kind, Hashable], list[tuple[Any, Tensor]]] = collections.defaultdict(list)
        self.sent: collections.Counter[tuple[int, Kind]] = collections.Counter()
        self._received: collections.Counter[tuple[int, Kind]] = collections.Counter()
        self._lanes: dict[tuple[Kind, bool], dist.ProcessGroup] = {}
        if self._peers:
            self._headers = world.new_group(pipelines, backend="gloo")
            if world.device.type == "cuda" and "nccl" in dist.get_backend_config():
                self._lanes = {
                    lane: world.new_group(pipelines) for lane in itertools.product(KINDS, (False, True))
                }
                self._connect_lanes()

    def send(self, peer: int, kind: Kind, key: Hashable, note: Any, tensors: Sequence[Tensor]) -> None:
        tensors = [tensor.detach() for tensor in tensors]
        if peer == self.rank:
            self._inbox[kind, key] = note, tensors
            return
        header = pickle.dumps(
            (key, note, [(tuple(t.shape), t.dtype, t.device.type == "cpu") for t in tensors])
        )
        header = (len(header).to_bytes(_LENGTH_BYTES, "little") + header).ljust(_HEADER_BYTES)
        raw = torch.frombuffer(bytearray(header), dtype=torch.uint8)
        for part in (raw[:_HEADER_BYTES], raw[_HEADER_BYTES:], *tensors):
            if part.numel():
                group = self._group(kind, self.rank < peer, on_cpu=part.device.type == "cpu")
                part = part.cpu() if group is self._headers else part
                part = as_bytes(part)
                with self._world.waiting("sending to another pipeline stage"):
                    self._in_flight[kind, key].append((group.send([part], peer, KINDS.index(kind)), part))
        self.sent[peer, kind] += 1

    def receive(self, peer: int, kind: Kind, key: Hashable) -> tuple[Any, list[Tensor]]:
        while (kind, key) not in self._inbox:
            if self._receive_next(peer, kind) == _ABORT:
                raise AbortedError
        return self._inbox.pop((kind, key))

    def forget(self, kind: Kind, key: Hashable) -> None:
        """Free a message that is known to have arrived."""
        for work, part in self._in_flight.pop((kind, key), ()):
            self._wait(work, part)

    def abort(self) -> None:
        """Wake every rank that waits for this one."""
        for peer, kind in itertools.product(self._peers, KINDS):
            self.send(peer, kind, _ABORT, None, [])

    def finish(self, sent_by: Sequence[collections.Counter[tuple[int, Kind]]] = ()) -> None:
        """End a batch. After a failure, every rank's `sent` tells what is still to be taken in and dropped."""
        for peer, counts in enumerate(sent_by):
            for kind in KINDS:
                while self._received[peer, kind] < counts[self.rank, kind]:
                    self._receive_next(peer, kind)
        for kind, key in list(self._in_flight):
            self.forget(kind, key)
        self._inbox.clear()

    def _receive_next(self, peer: int, kind: Kind) -> Hashable:
        header = self._take(peer, kind, (_HEADER_BYTES,), torch.uint8, True).numpy().tobytes()
        missing = _LENGTH_BYTES + int.from_bytes(header[:_LENGTH_BYTES], "little") - _HEADER_BYTES
        header += self._take(peer, kind, (max(missing, 0),), torch.uint8, True).numpy().tobytes()
        key, note, described = pickle.loads(header[_LENGTH_BYTES:])
        self._inbox[kind, key] = note, [self._take(peer, kind, *description) for description in described]
        self._received[peer, kind] += 1
        return key

    def _take(
        self, peer: int, kind: Kind, shape: tuple[int, ...], dtype: torch.dtype, on_cpu: bool
    ) -> Tensor:
        group = self._group(kind, peer < self.rank, on_cpu=on_cpu)
        tensor = torch.empty(
            shape, dtype=dtype, device="cpu" if group is self._headers else self._world.device
        )
        if tensor.numel():
            with self._world.waiting("waiting for another pipeline stage"):
                self._wait(group.recv([as_bytes(tensor)], peer, KINDS.index(kind)), tensor)
        return tensor if on_cpu else tensor.to(self._world.device)

    def _wait(self, work: Any, tensor: Tensor) -> None:
        with self._world.waiting("waiting for another pipeline stage"):
            # NCCL would block the host if given a timeout, and gloo would not use its group's without one.
            work.wait() if tensor.is_cuda else work.wait(self._timeout)

    def _group(self, kind: Kind, upwards: bool, *, on_cpu: bool) -> dist.ProcessGroup:
        return self._headers if on_cpu or not self._lanes else self._lanes[kind, upwards]

    def _connect_lanes(self) -> None:
        """NCCL connects a pair at its first transfer and blocks meanwhile, so do those in one agreed order."""
        token = torch.zeros(1, dtype=torch.uint8, device=self._world.device)
        for (source, target), kind in itertools.product(itertools.permutations(range(self.size), 2), KINDS):
            lane = self._lanes[kind, source < target]
            if self.rank in (source, target):
                (
                    lane.send([token], target, 0) if self.rank == source else lane.recv([token], source, 0)
                ).wait()
