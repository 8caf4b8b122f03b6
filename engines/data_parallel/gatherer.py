"""Makes whole the weights that a rank updates only a shard of: after each step, or around each unit.

A weight that has not arrived is never readable, wherever an error or Ctrl-C strikes. A unit shows its whole
parameters only after their gather has ended, and hides them before they are freed. Weights that stay whole are hidden
behind a class that waits, for as long as their gather runs, and for good if it was cut short.
"""

import contextlib
import functools
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.collectives import Finish
from shardwise.engines.data_parallel.buckets import Route, Slot
from shardwise.engines.data_parallel.order import SameOrder
from shardwise.engines.data_parallel.sharded_buckets import RowBucket
from shardwise.engines.data_parallel.weights import UnitWeights, WholeWeights
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules import quantized
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.gradient import ShardedGradient
from shardwise.engines.sharding.proxy import redirect
from shardwise.engines.sharding.shards import Shard

if TYPE_CHECKING:
    from shardwise.engines.data_parallel.rows import RowShard


class Unit:
    """A module whose parameters are gathered together just before it runs, and freed together after."""

    def __init__(self, name: str, module: nn.Module, weights: list[UnitWeights], *, is_root: bool) -> None:
        self.name, self.module, self.weights, self.is_root = name, module, weights, is_root
        self.shards = [shard for one in weights for shard in one.shards]
        #: Its place among all units of the engine, in order of definition.
        self.index = 0
        #: The unit that is defined after it in its root.
        self.following: Unit | None = None
        #: Whether it is gathered, or on its way.
        self.is_fetched = False
        #: The calls that need it whole, and those of them that are running forward.
        self.users: set[object] = set()
        self.running: set[object] = set()
        #: Whether it stays gathered until its backward.
        self.is_kept = False
        #: By name, what its modules held in place of their sharded parameters when it was last entered.
        self.replaced: dict[str, Tensor | None] = {}
        #: What must end before its memory is read or freed.
        self.arriving: list[Finish] = []
        self.inner = [inner for inner in module.modules() if inner is not module]
        #: The modules in which to look for a kept view of a weight. After the first forward, those that had one.
        self._keepers = [module, *self.inner]
        self._places: list[tuple[dict[str, Any], str, RowShard]] = []

    def take_places(self, successors: dict[Tensor, "RowShard"]) -> None:
        """Put the sharded parameters wherever the modules have their originals."""
        tables = map(compat.own_parameters, self.module.modules())
        for table in (*tables, *quantized.tables_of_scales(self.module)):
            for name, tensor in table.items():
                if isinstance(tensor, Tensor) and (shard := successors.get(tensor)) is not None:
                    table[name] = shard.parameter
                    self._places.append((table, name, shard))

    @property
    def has_deferred(self) -> bool:
        """Whether any of its shards has, without a call for each."""
        for shard in self.shards:
            if (gradient := shard.gradient) is not None and (
                type(gradient) is not ShardedGradient or gradient.pieces.unreduced is not None
            ):
                return True
        return False

    def left_behind(self) -> list["RowShard"]:
        """Its shards whose parameter or module the program has replaced."""
        present = set(map(id, self.module.parameters()))
        return [one for one in self.shards if present.isdisjoint([id(one.parameter), id(one.whole)])]

    def start_gather(self) -> None:
        self._drain()
        self.arriving = [shard.ranks.drain for shard in self.shards[:1]]  # until all have started
        self.arriving = [one.start_gather() for one in self.weights]
        self.is_fetched = True

    def finish_gather(self) -> None:
        if self.arriving:
            self.is_fetched = False
            self._drain()
            self.is_fetched = True

    def free(self) -> None:
        self.is_fetched = self.is_kept = False
        self._drain()
        for one in self.weights:
            one.free()

    def show(self, call: object) -> None:
        """What the user has put in a parameter's place since `prepare` is left there."""
        self.finish_gather()
        self.users.add(call)
        if len(self.users) == 1:
            self.replaced = {}
            for table, name, shard in self._places:
                if table.get(name) is shard.parameter:
                    table[name] = shard.whole
                else:
                    self.replaced[shard.name] = table.get(name)

    def hide(self, call: object) -> None:
        self.running.discard(call)
        for table, name, shard in self._places if self.users == {call} else ():
            shown = table.get(name)
            # PEFT wraps quantized codes anew whenever it has dequantized them on a CPU.
            if shown is shard.whole or (type(shown) is type(shard.whole) and _wraps(shown, shard)):
                table[name] = shard.parameter
        self.users.discard(call)

    def start_forward(self, call: object) -> None:
        for one in () if self.running else self.weights:
            one.watch()
        self.running.add(call)

    def buckets(self, chosen: Container["RowShard"], route: Route, *, contributes: bool) -> list[RowBucket]:
        """For one reduction of the `chosen` gradients."""
        return [
            RowBucket(one.buffer, shards, route, contributes=contributes)
            for one in self.weights
            if (shards := [shard for shard in one.shards if shard in chosen])
        ]

    def write_back(self) -> None:
        """Keep what forward did to the whole parameters."""
        for shard in self.shards:
            whole = shard.whole
            if whole.requires_grad != shard.trainable:
                shard.parameter.requires_grad_(whole.requires_grad)
            if shard.split is None and not whole.is_set_to(shard.memory):
                _take_back(shard)
        for one in self.weights:
            one.write_back()
        self._keepers = [module for module in self._keepers if self._redirect_views(module)]

    def _redirect_views(self, module: nn.Module) -> bool:
        """Make those in its attributes views of the sharded parameters. Returns whether it had any."""
        views = [one for one in vars(module).values() if type(one) is Tensor and self.owns_memory_of(one)]
        for view, shard in itertools.product(views, self.shards):
            offset = (
                (view.data_ptr() - shard.memory.data_ptr()) // view.itemsize if type(view) is Tensor else -1
            )
            if 0 <= offset < shard.shape.numel() and shard.split is None:
                base = shard.parameter if view.requires_grad else shard.parameter.data
                redirect(view, functools.partial(base.as_strided, view.shape, view.stride(), offset))
        return bool(views)

    def owns_memory_of(self, tensor: Tensor) -> bool:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return False
        storage = tensor.untyped_storage()
        return any(storage is one.storage for one in self.weights)

    def _drain(self) -> None:
        for finish in self.arriving:
            finish()
        self.arriving = []


class Gatherer:
    """A unit stays gathered while it is used, kept for its backward, expected soon, or pinned."""

    order: SameOrder

    def __init__(self, world: World) -> None:
        self._world = world
        self.whole: dict[Tensor, tuple[WholeWeights, Slot]] = {}
        #: In the order of the models' parameters, which is that in which forward needs them.
        self._buffers: dict[WholeWeights, None] = {}
        self.units: dict[int, Unit] = {}
        #: Whether the backward that the pins were for has come.
        self.pins_are_spent = False
        self._expected: list[Unit] = []
        self._pinned: set[Unit] = set()
        self._stale: list[Unit] = []
        world.on_close.append(self._wait)

    def add(self, places: dict[Tensor, tuple[WholeWeights, Slot]]) -> None:
        self.whole |= places
        self._buffers |= dict.fromkeys(weights for weights, _ in places.values())

    def remove(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Returns those that lay in a flat buffer, and can leave it because no alias would stay behind."""
        places = [place for parameter in parameters if (place := self.whole.pop(parameter, None))]
        gone = [slot.parameter for weights, slot in places if not weights.has_aliases(slot)]
        self._buffers = dict.fromkeys(weights for weights, _ in self.whole.values())
        return gone

    def buffers_of(self, parameters: Iterable[Tensor]) -> list[WholeWeights]:
        ids = set(map(id, parameters))
        return [weights for weights in self._buffers if not ids.isdisjoint(weights.shards)]

    @contextlib.contextmanager
    def changing(self, buffers: Sequence[WholeWeights], cut_by: type[BaseException]) -> Iterator[None]:
        """Around what leaves their segments a mix of old and new, if `cut_by` ends it."""
        try:
            yield
        except cut_by as error:
            if buffers:
                self._world.abort(error, "updating the weights")
            for one in buffers:
                one.hide_until(functools.partial(self._world.lockstep.require_usable, "reading a weight"))
            raise

    @torch.no_grad()
    def before_update(self, buffers: Sequence[WholeWeights]) -> dict[int, Shard | None]:
        """Extends their histories. Returns this rank's shards by their parameter's id, as far as they are known."""
        digests, sums, shards = list[Tensor](), list[Tensor](), dict[int, Shard | None]()
        for weights in buffers:
            new, old = weights.before_update()
            digests += new
            sums += old
            shards.update(weights.resting_shards)
        if buffers:
            compat.foreach_add_(sums, digests)
        return shards

    def gather_whole(
        self, buffers: Sequence[WholeWeights], *, overlap: bool = False, unmoved: bool = False
    ) -> None:
        """With `overlap` the all-gathers may run on into the next forward."""
        with self.changing(buffers, BaseException), self._world.clock.span("all_gather"):
            for weights, finish in [(one, one.start_gather(unmoved=unmoved)) for one in buffers]:
                if overlap and weights.may_arrive_late():
                    weights.hide_until(finish)
                else:
                    finish()

    def enter(self, unit: Unit, call: object) -> None:
        if not unit.is_fetched:  # what was expected instead has been skipped
            self.expect_nothing()
            self._fetch(unit)
        self._expected = [other for other in self._expected if other is not unit]
        unit.show(call)

    def prefetch(self, unit: Unit) -> None:
        if not unit.is_fetched:
            self._fetch(unit)
            self.expect(unit)

    def read(self, unit: Unit, shard: "RowShard") -> Tensor:
        """One parameter, in memory of its own."""
        self.order.read(unit, unit.shards.index(shard))
        return shard.gather(shard.padded, shard.layout.dtype)

    def expect(self, unit: Unit) -> None:
        self._expected.append(unit)

    def expect_nothing(self) -> None:
        while self._expected:
            self.release(self._expected.pop())

    def pin(self, unit: Unit) -> None:
        """For autograd nodes that no hook precedes, such as those of a second derivative."""
        self._pinned.add(unit)
        self.pins_are_spent = False

    def drop_spent_pins(self) -> None:
        while self.pins_are_spent and self._pinned:
            self.release(self._pinned.pop())

    def release(self, unit: Unit) -> None:
        if unit.is_fetched and not (unit.users or unit.is_kept or unit in self._pinned):
            unit.free()

    def free(self, units: Iterable[Unit]) -> None:
        """Whatever holds them, since a change to their shards has left them stale."""
        for unit in units:
            self._pinned.discard(unit)
            if unit.is_fetched or unit.arriving:
                unit.free()

    def abandon(self) -> None:
        """After an error, which may have left a gather without its values. It waits for no rank."""
        self._expected = []
        for unit in self.units.values():
            if unit.arriving:
                unit.is_fetched = False
                self._stale.append(unit)
            elif not unit.users and unit not in self._pinned:
                unit.free()

    def _wait(self) -> None:
        for weights in self._buffers:
            weights.wait()

    def _fetch(self, unit: Unit) -> None:
        while self._stale:
            self._stale.pop().free()
        if unit.shards:
            self.order.gather(unit)
        with self._world.clock.span("all_gather", unit.name):
            unit.start_gather()


def _wraps(tensor: Any, shard: "RowShard") -> bool:
    return quantized.is_quantized(tensor) and tensor.is_set_to(shard.memory)


def _take_back(shard: "RowShard") -> None:
    """After `whole.data = values`, or cuDNN's flattening of an RNN's weights."""
    values, shard.whole.data = shard.whole.data, shard.memory.data
    if values.shape != shard.shape:
        raise ShardwiseError(
            f"Forward gave '{shard.name}' the shape {tuple(values.shape)}, and its shards are those of "
            f"{tuple(shard.shape)}. Resize it before prepare, or use engine 'ddp'."
        )
    shard.memory.copy_(values)
