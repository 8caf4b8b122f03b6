"""A module whose parameters are gathered together just before it runs, and freed together after."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.collectives import Finish
from shardwise.engines.compat.fsdp import forward_hooks
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.fsdp.hooks import ModuleHook
from shardwise.engines.fsdp.member import Member
from shardwise.engines.fsdp.packs import Reduction, Traffic, make_packs


class Unit:
    """Holds the state, and leaves it to its caller that all ranks start each collective together."""

    def __init__(
        self, name: str, module: nn.Module, members: Sequence[Member], traffic: Traffic, *, is_root: bool
    ) -> None:
        self.name, self.module, self.members, self.is_root = name, module, members, is_root
        self._packs = make_packs(members, traffic)
        self.nbytes = sum(pack.nbytes for pack in self._packs)
        self.shard_nbytes = sum(member.padded.nbytes for member in members)
        #: Its place among all units of the engine, in order of definition.
        self.index = 0
        #: The unit that is defined after it in its root.
        self.following: Unit | None = None
        #: Whether it is gathered, or on its way.
        self.is_fetched = False
        #: How many of its forwards are running.
        self.running = 0
        #: Whether it stays gathered until its backward.
        self.is_kept = False
        #: By name, what its modules held in place of their sharded parameters when it was last entered.
        self.replaced: dict[str, Tensor | None] = {}
        self._inner = [inner for inner in module.modules() if inner is not module]
        self._users = 0
        self._arriving: list[Finish] = []
        self._places: list[tuple[dict[str, Any], str, Member]] = []

    def take_places(self, originals: Sequence[Tensor]) -> None:
        """Put the members' sharded parameters wherever the modules have these."""
        members = dict(zip(originals, self.members, strict=True))
        for table in map(compat.own_parameters, self.module.modules()):
            for name, tensor in table.items():
                if (member := members.get(tensor)) is not None:
                    table[name] = member.parameter
                    self._places.append((table, name, member))

    @property
    def is_used(self) -> bool:
        return self._users > 0

    @property
    def is_arriving(self) -> bool:
        return bool(self._arriving)

    @property
    def is_observed(self) -> bool:
        """Whether hooks see tensors in its middle, from which a loss may start that skips its outputs."""
        return any(not isinstance(hook, ModuleHook) for inner in self._inner for hook in forward_hooks(inner))

    def start_gather(self) -> None:
        self.is_fetched = True
        for pack in self._packs:
            self._arriving.append(pack.start_gather())

    def serve_gather(self) -> None:
        for finish in [pack.start_gather(keep=False) for pack in self._packs]:
            finish()

    def finish_gather(self) -> None:
        while self._arriving:
            self._arriving[0]()
            del self._arriving[0]

    def free(self) -> None:
        self.finish_gather()
        self.is_fetched = self.is_kept = False
        for pack in self._packs:
            pack.free()

    def enter(self) -> None:
        """Show the whole parameters. What the user has put in a parameter's place since is left there."""
        self.finish_gather()
        self._users += 1
        if self._users == 1:
            self.replaced = {}
            for table, name, member in self._places:
                if table.get(name) is member.parameter:
                    table[name] = member.whole
                else:
                    self.replaced[member.name] = table.get(name)

    def leave(self) -> None:
        self._users -= 1
        if not self._users:
            for table, name, member in self._places:
                if table.get(name) is member.whole:
                    table[name] = member.parameter

    def start_forward(self) -> None:
        self.running += 1
        for pack in self._packs if self.running == 1 else ():
            pack.watch()

    def write_back(self) -> None:
        """Keep what forward did to the whole parameters."""
        for member in self.members:
            whole = member.whole
            if whole.requires_grad != member.trainable:
                member.parameter.requires_grad_(whole.requires_grad)
            if member.split is None and not whole.is_set_to(member.memory):
                _take_back(member)
        for pack in self._packs:
            pack.write_back()

    def owns_memory_of(self, tensor: Tensor) -> bool:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return False
        storage = tensor.untyped_storage()
        return any(storage is pack.storage for pack in self._packs)

    def unreduced(self) -> int:
        """A bit for each member that has a gradient to reduce."""
        return sum(1 << at for at, m in enumerate(self.members) if m.whole.grad is not None or m.has_deferred)

    def chosen(self, bits: int) -> list[Member]:
        return [member for at, member in enumerate(self.members) if bits >> at & 1]

    def start_reductions(self, bits: int, started: list[Reduction], *, contributes: bool) -> None:
        chosen = set(self.chosen(bits))
        for pack in self._packs:
            if members := [member for member in pack.members if member in chosen]:
                started.append(Reduction(pack, members, contributes=contributes))


def _take_back(member: Member) -> None:
    """After `whole.data = values`, or cuDNN's flattening of an RNN's weights."""
    values, member.whole.data = member.whole.data, member.memory.data
    if values.shape != member.shape:
        raise ShardwiseError(
            f"Forward gave '{member.name}' the shape {tuple(values.shape)}, and its shards are those of "
            f"{tuple(member.shape)}. Resize it before prepare, or use engine 'ddp'."
        )
    member.memory.copy_(values)
