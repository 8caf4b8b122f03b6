"""Starts and finishes the units' gathers and reductions, each in its turn."""

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.fsdp.member import Member
from shardwise.engines.fsdp.packs import Reduction, Traffic
from shardwise.engines.fsdp.turns import Action, AnyOrder, Phase, Request, SameOrder
from shardwise.engines.fsdp.unit import Unit
from shardwise.engines.sharding.on_demand import expire_views


class UnitCollectives:
    def __init__(self, traffic: Traffic, lockstep: Lockstep, *, any_order: bool) -> None:
        self.traffic, self._any_order = traffic, any_order
        self.units: dict[int, Unit] = {}
        self.turns = (
            AnyOrder(lockstep, self._serve, self.finish_reductions) if any_order else SameOrder(lockstep)
        )
        #: The members that got a gradient on any rank, and have hooks that wait for that.
        self.accumulated: dict[Member, None] = {}
        self.hooked: set[Member] = set()
        self._reductions: list[Reduction] = []
        self._abandoned: list[Reduction] = []
        self._stale: list[Unit] = []

    def fetch(self, unit: Unit) -> None:
        """Start to gather it, unless it is here or on its way."""
        self.recover()
        if not unit.is_fetched:
            if unit.members:
                self.turns.gather(unit, _phase())
            unit.start_gather()

    def read(self, unit: Unit, member: Member) -> Tensor:
        self.recover()
        self.turns.read(unit, unit.members.index(member), _phase())
        return self.gather_rows(member, member.padded, member.parameter.dtype)

    def gather_rows(self, member: Member, padded: Tensor, dtype: torch.dtype) -> Tensor:
        """A new whole tensor, from each rank's `padded`."""
        ranks = self.traffic.shards
        rows = torch.empty(ranks.size, member.length, dtype=dtype, device=ranks.device)
        rows[ranks.rank].copy_(padded)
        ranks.start_all_gather(rows.view(-1), [member.length] * ranks.size)()
        whole = rows.view(-1)[: member.shape.numel()].view(member.shape)
        return whole.clone() if member.padding else whole.data

    @torch.no_grad()
    def reduce(self, unit: Unit) -> None:
        """Start to reduce its gradients. They are in their shards one or two units later."""
        self.recover()
        if unit.members and (bits := self.turns.reduce(unit, unit.unreduced())):
            self._start_reductions(unit, bits, contributes=True)

    @torch.no_grad()
    def advance_reductions(self) -> None:
        self._reductions = [one for one in self._reductions if one.advance()]

    def finish_reductions(self) -> None:
        while self._reductions:
            self.advance_reductions()

    def abandon(self, units: list[Unit]) -> None:
        """After an error, without waiting for any rank. What is in flight keeps its memory until `recover`."""
        self._abandoned += self._reductions
        self._reductions, self.accumulated = [], {}
        for unit in units:
            if unit.is_arriving:
                self._stale.append(unit)
            else:
                unit.free()

    def recover(self) -> None:
        while self._abandoned:
            self._abandoned.pop(0).wait()
        while self._stale:
            self._stale.pop(0).free()

    def _start_reductions(self, unit: Unit, bits: int, *, contributes: bool) -> None:
        self.advance_reductions()
        expire_views()
        if self.hooked:
            self.accumulated |= dict.fromkeys(filter(self.hooked.__contains__, unit.chosen(bits)))
        unit.start_reductions(bits, self._reductions, contributes=contributes)
        if self._any_order and self.traffic.copies is not None:
            self.advance_reductions()  # which starts collectives, and ranks will not be in step again later

    @torch.no_grad()
    def _serve(self, request: Request) -> None:
        unit = self.units[abs(request.place)]
        with compat.outside_inference_mode():
            if request.action == Action.GATHER:
                unit.serve_gather()
            elif request.action == Action.READ:
                member = unit.members[request.member]
                self.gather_rows(member, member.padded, member.parameter.dtype)
            else:
                self._start_reductions(unit, request.bits, contributes=False)


def _phase() -> Phase:
    """A derivative by the inputs is a part of computing the loss, which only some ranks may take."""
    return Phase.BACKWARD if compat.in_backward() and internals.reaches_all_leaves() else Phase.FORWARD
