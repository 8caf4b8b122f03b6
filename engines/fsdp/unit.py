"""One `fully_shard` unit, and the guards that make it agree with a plain module."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.collectives import Finish
from shardwise.engines.collectives.lockstep import PAYLOAD_BYTES
from shardwise.engines.compat.fsdp import FsdpInternals
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.fsdp import in_place
from shardwise.engines.fsdp.parameter import ShardedParameter
from shardwise.engines.fsdp.traffic import AllGather, ReduceScatter, Traffic

if TYPE_CHECKING:
    from shardwise.engines.fsdp.parallelism import FullySharded

ACTIVITY = "fsdp unit"
REMEDY = (
    "Under 'fsdp' they must also run the same units in the same order. Use the option 'wrap' to put modules "
    "that only some ranks run inside a unit that all run, and set find_unused_parameters=True."
)


class Unit:
    def __init__(self, name: str, module: Any, owner: "FullySharded", traffic: Traffic) -> None:
        self.name, self.module, self._owner = name, module, owner
        self.internals = FsdpInternals(module)
        self.parameters = [ShardedParameter.adopt(one, owner) for one in self.internals.sharded]
        self._showing_shards = False
        self._traffic = traffic
        on_cpus = traffic.shards.device.type == "cpu" and traffic.shards.size > 1
        self._gathers_in_place = on_cpus and self.internals.has_plain_shards
        self._arriving: Finish | None = None
        module.set_custom_all_gather(AllGather(traffic, self._announce_gather))
        module.set_custom_reduce_scatter(ReduceScatter(traffic))
        self.internals.intercept("unshard", self._start_gather)
        self.internals.intercept("wait_for_unshard", self._finish_gather)
        self.internals.intercept("post_backward", self._after_backward)
        self.internals.intercept("finalize_backward", self._after_all_backward)
        # A transport that keeps this thread busy gains nothing from an early start, and would hold two units.
        if not owner.options.backward_prefetch or traffic.shards.buffers_in_flight == 1:
            self.internals.intercept("_backward_prefetch", _ignore)
        module.register_forward_pre_hook(_own_the_input)
        module.register_forward_hook(_own_the_outputs, prepend=True)
        module.register_forward_hook(torch.compiler.disable(self._after_forward), always_call=True)

    @property
    def has_unreduced(self) -> bool:
        return any(whole is not None and whole.grad is not None for whole in self.internals.gathered)

    @property
    def has_deferred(self) -> bool:
        held = (parameter.gradient_pieces() for parameter in self.parameters)
        return any(pieces is not None and pieces.unreduced is not None for pieces in held)

    def make_whole_parameters(self) -> None:
        """An assigned gradient is reduced through them, and a unit that never ran has none."""
        if self.parameters and self.internals.gathered[0] is None:
            self.module.unshard()

    def free(self) -> None:
        """Drop the gathered parameters, which a change to the shards would leave stale."""
        self.internals.drop_prefetched()
        self._receive()
        self.module.reshard()

    def _start_gather(self, original: Callable[[], None]) -> None:
        # FSDP2 makes a unit's whole parameters once, and under inference_mode they could never train.
        with compat.outside_inference_mode():
            if not self._gathers_in_place:
                original()
            elif self._arriving is None and not self.internals.is_gathered:
                self._announce_gather()
                self._arriving = in_place.start_gather(self.internals, self._traffic)

    def _receive(self) -> None:
        finish, self._arriving = self._arriving, None
        if finish is not None:
            with compat.outside_inference_mode():
                finish()

    def _finish_gather(self, original: Callable[[], None]) -> None:
        self._receive()
        with compat.outside_inference_mode():
            original()
        if self._showing_shards and self.internals.is_gathered:
            self.internals.register_on_modules(gathered=True)
        self._showing_shards = False

    def _after_forward(self, module: Any, args: Any, output: Any) -> None:
        if compat.in_backward():
            return
        if output is None:  # forward raised, and FSDP2's own hook did not run
            self.internals.return_to_idle()
        if output is None or not torch.is_grad_enabled():
            module.reshard()
        elif self.internals.is_gathered:
            # It stays gathered for backward, but `model.zero_grad()` in between must find the shards.
            self.internals.register_on_modules(gathered=False)
            self._showing_shards = True

    def _after_backward(self, original: Callable[[], None]) -> None:
        if torch.is_grad_enabled():  # create_graph: the second backward will need the parameters
            return
        pairs = [
            (s, w) for s, w in zip(self.parameters, self.internals.gathered, strict=True) if w is not None
        ]
        if not self._owner.sync:
            for shard, whole in pairs:
                _defer(shard, whole)
            original()
            return
        for shard, whole in pairs:
            _resume(shard, whole)
        self._agree_on_use(pairs)
        # FSDP2 adds to a DTensor, on its own stream.
        reducing = [shard for shard, whole in pairs if whole.grad is not None]
        for shard in reducing:
            shard.grad = None if (pieces := shard.gradient_pieces()) is None else pieces.reduced
        original()
        for shard in reducing:
            shard.gradient_pieces()

    def _after_all_backward(self, original: Callable[[], None]) -> None:
        if self._arriving is not None:  # prefetched for a backward that never came
            self.free()
        original()

    def _agree_on_use(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """FSDP2 sends only the gradients that exist, so ranks that differ would add up unrelated ones."""
        used = [whole.grad is not None for _, whole in pairs]
        if self._owner.options.find_unused_parameters:
            anywhere = self._owner.world.lockstep.any(f"{ACTIVITY} '{self.name}': reducing", used)
            for (_, whole), needed in zip(pairs, anywhere, strict=True):
                if needed and whole.grad is None:
                    whole.grad = torch.zeros_like(whole, dtype=compat.gradient_dtype(whole))
            return
        bits = 8 * PAYLOAD_BYTES
        mask = 0
        for index, flag in enumerate(used):
            mask ^= flag << index % bits

        def require_same(payloads: list[bytes]) -> None:
            masks = [int.from_bytes(payload, "little") for payload in payloads]
            for rank, other in enumerate(masks):
                if difference := other ^ masks[0]:
                    index = (difference & -difference).bit_length() - 1
                    user, idler = (0, rank) if masks[0] >> index & 1 else (rank, 0)
                    raise ShardwiseError(
                        f"'{self._owner.names[self.parameters[index]]}' got a gradient on rank {user} and none on "
                        f"rank {idler}. Set find_unused_parameters=True."
                    )

        self._announce("reducing", mask.to_bytes(PAYLOAD_BYTES, "little"), require_same)

    def _announce_gather(self) -> None:
        self._announce("gathering", b"", _ignore)

    def _announce(self, verb: str, payload: bytes, check: Callable[[list[bytes]], None]) -> None:
        lockstep = self._owner.world.lockstep
        lockstep.announce(f"{ACTIVITY} '{self.name}': {verb}", payload, check)
        if self._owner.replicas.blocks_the_host:
            lockstep.settle()


def _defer(shard: ShardedParameter, whole: Tensor) -> None:
    """Move an unreduced gradient to the sharded parameter. Where FSDP2 keeps it, `zero_grad` misses it."""
    gradient, whole.grad = whole.grad, None
    if gradient is None:
        return
    pieces = shard.gradient_pieces() or shard.new_gradient()
    if pieces.unreduced is None:
        pieces.unreduced = gradient.to_dense().to(shard.dtype)
    else:
        pieces.unreduced += gradient


def _resume(shard: ShardedParameter, whole: Tensor) -> None:
    """Undo `_defer`."""
    if (pieces := shard.gradient_pieces()) is not None and pieces.unreduced is not None:
        deferred, pieces.unreduced = pieces.unreduced.to(whole.device), None
        total = deferred if whole.grad is None else deferred.add_(whole.grad)
        whole.grad = total.to(compat.gradient_dtype(whole))
    elif whole.grad is not None and whole.grad.is_sparse:
        whole.grad = whole.grad.to_dense()


def _own_the_input(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """FSDP2 hands a unit views of its inputs that refuse in-place operations."""
    if args and _is_trainable_view(args[0]):
        return (args[0].clone(), *args[1:])
    return None


def _own_the_outputs(module: Any, args: Any, output: Any) -> Any:
    """An in-place operation on a view would drop the hook that gathers the unit for backward."""
    if not any(map(_is_trainable_view, compat.tree_leaves(output))):
        return None
    return compat.tree_map(lambda value: value.clone() if _is_trainable_view(value) else value, output)


def _is_trainable_view(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and compat.view_base(value) is not None


def _ignore(_: object) -> None:
    pass
