"""Reads and writes one sharded parameter as a whole, for user code outside its unit's forward."""

import dataclasses
import functools
import operator
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.compat.hooks import gradient_hooks
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.fsdp.collectives import UnitCollectives
from shardwise.engines.fsdp.member import Member
from shardwise.engines.fsdp.unit import Unit
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.sharding.on_demand import Gathered
from shardwise.engines.sharding.shards import copy_changes
from shardwise.engines.training.checksums import checksum


@dataclasses.dataclass(eq=False)
class Access:
    """`padded` is the member's shard, or an earlier one that an alias still holds."""

    member: Member
    unit: Unit
    collectives: UnitCollectives
    parallelism: Parallelism
    #: While a meta model is initialised, which must draw the numbers that it would without master weights.
    is_initialising: bool = True
    is_released: bool = False
    #: A master as it was before the edits since its last update, so that undoing them in 16 bits restores it.
    unedited: Tensor | None = None
    #: For each tensor that in one process would share the shard's memory, whether it still would.
    _sharers: list[Callable[[], bool]] = dataclasses.field(default_factory=list)

    def gathered(self, padded: Tensor, *, differentiable: bool) -> Gathered:
        read = functools.partial(
            self.read, padded, self.member.original_dtype if self.is_initialising else None
        )
        whole = _Read.apply(self.member.whole, self.member, read) if differentiable else read()
        return Gathered(whole, functools.partial(self.write, padded), self.agree_on_edit)

    def read(self, padded: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        member, activity = self.member, f"reading '{self.member.name}'"
        if member.split is not None:
            return self.parallelism.assemble(member.parameter, member.unpadded(padded), activity, dtype)
        if padded is member.padded and dtype is None and not self.is_released:
            return self.collectives.read(self.unit, member)
        self.parallelism.world.lockstep.barrier(activity)
        return self.collectives.gather_rows(member, padded, dtype or member.parameter.dtype)

    @torch.no_grad()
    def write(self, padded: Tensor, whole: Tensor, *, exactly: bool = False) -> None:
        """Needs no other rank. Unless `exactly`, a master keeps its value where its rounding is written."""
        member = self.member
        whole = member.own_slice(whole.detach())
        values, rows = member.unpadded(padded), whole[member.rows]
        if exactly or whole.dtype != member.parameter.dtype:
            values.copy_(rows)
            self.unedited = None
        elif self.unedited is not None and padded is member.padded:
            copy_changes(values.copy_(member.unpadded(self.unedited)), rows)
        else:
            copy_changes(values, rows)
        if padded is member.padded and self.unit.is_fetched:
            self.unit.finish_gather()
            member.memory.copy_(whole)

    def gather_again(self) -> None:
        """After the member got another shard."""
        if self.unit.is_fetched:
            self.write(self.member.padded, self.read(self.member.padded))

    def agree_on_edit(self, whole: Tensor | None) -> None:
        """Call it first. Each rank keeps its own rows, so different values would leave a patchwork."""
        member, name, lockstep = self.member, self.member.name, self.parallelism.world.lockstep
        if self.unedited is None and member.padded.dtype != member.parameter.dtype:
            self.unedited = member.copy_of_shard(member.padded)
        if lockstep.size == 1 or lockstep.same(
            f"writing to '{name}'", whole is None or checksum(whole).item()
        ):
            return
        text = (
            f"The ranks wrote different values to '{name}', of which each holds a shard. Write the same on all: "
            "seed them alike, or pass the values through engine.broadcast."
        )
        if self.parallelism.options.on_drift == "raise":
            raise ShardwiseError(f"{text} If the ranks differ on purpose, set on_drift='warn'.")
        warnings.warn(text, stacklevel=1)

    def holds(self, padded: Tensor) -> Callable[[], bool]:
        """Tells whether that is still the member's shard, without keeping it alive."""
        reference = weakref.ref(padded)
        return lambda: reference() is self.member.padded and not self.is_released

    def note_sharing(self, padded: Tensor, other_holds: Callable[[], bool]) -> None:
        """Another tensor got a copy of `padded` through `data`. That is right if either lets go before a step."""
        holds = self.holds(padded)
        self._sharers = [*filter(operator.call, self._sharers), lambda: holds() and other_holds()]

    def refuse_shared_update(self) -> None:
        if self._sharers and self.member.gradient is not None:
            if any(map(operator.call, self._sharers)):
                raise ShardwiseError(
                    f"An assignment to `data` asked that '{self.member.name}' share its memory with another tensor, "
                    "which a shard cannot, so this step would change only one of them. To copy, assign "
                    "`data.clone()`. To tie, assign the parameter itself before prepare."
                )
            self._sharers = []

    def follow_hooks(self) -> None:
        """Call it when the parameter may have got a hook."""
        if gradient_hooks(self.member.parameter):
            self.member.run_gradient_hooks()
        if self.member.accumulation_hooks:
            self.collectives.hooked.add(self.member)


def before_loading(
    accesses: Mapping[Tensor, Access],
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    how: Any,
    *_: object,
) -> None:
    """Refuses what `load_state_dict` would, which turns an error in a copy into its own and goes on."""
    for name, parameter in compat.own_parameters(module).items():
        access, values = accesses.get(parameter), state.get(prefix + name)
        if access is None or values is None:
            continue
        if how.get("assign_to_params_buffers"):
            raise ShardwiseError(
                f"assign=True would put a whole tensor in place of the sharded '{access.member.name}', and no "
                "optimizer would train it. Leave that argument out."
            )
        is_whole = type(values) in (Tensor, nn.Parameter) and values.shape == parameter.shape
        access.agree_on_edit(values if is_whole else None)
        if is_whole and access.member.padded.dtype != parameter.dtype:  # no bit of the old master stays
            access.write(access.member.padded, values, exactly=True)


class _Read(torch.autograd.Function):
    """Sends the gradient of a gathered copy the way that its unit's own gradients go."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, member: Member, read: Callable[[], Tensor]) -> Tensor:
        ctx.member = member
        return read()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.member.as_own(gradient), None, None
