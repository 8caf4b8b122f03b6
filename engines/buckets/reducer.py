"""Decides when each bucket travels, so that all ranks send the same buckets in the same order.

A backward pass has a plan: the trainable buckets that recent passes used, in the order in which rank 0 once
saw them fill. All ranks derive it from what they have agreed on, so it needs no message.

1. A gradient hook sends the next buckets of the plan as soon as they are full.
2. When backward ends, each rank sends the rest of the plan, with zeros for the gradients that it lacks.
3. One small message tells all ranks which parameters any of them used, and which are still unreduced.
4. Buckets with unreduced gradients, which the plan did not foresee, are sent now.

So ranks may use different parameters, parameters may freeze and thaw, and a second model costs nothing in a
pass that does not reach it. A wrong plan costs overlap, never correctness.
"""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise.engines import compat
from shardwise.engines.buckets.bucket import Bucket, Route, Slot
from shardwise.engines.buckets.layout import BucketLayout, Item, default_bucket_bytes, lay_out
from shardwise.engines.collectives.lockstep import Lockstep, digest
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules import heap
from shardwise.engines.modules.gradient_hooks import after_accumulation, hold_users_hooks, run_users_hooks
from shardwise.engines.sharding.shards import local

MakeBucket = Callable[[Sequence[nn.Parameter], BucketLayout, Route], Bucket]


class Reducer:
    """`lockstep` joins the ranks of `route`. Without `overlap` the plan is empty, and all is sent in step 4."""

    def __init__(
        self, route: Route, lockstep: Lockstep, *, bucket_mb: float | None, overlap: bool = True
    ) -> None:
        self._route, self._lockstep, self._bucket_mb, self._overlap = route, lockstep, bucket_mb, overlap
        #: False under `no_sync`.
        self.sync = True
        #: Called when a pass has reduced its gradients.
        self.after_pass: Callable[[], None] = lambda: None
        #: Told of an error in a plain `loss.backward()`.
        self.report_failure: Callable[[Exception], None] = lambda _: None
        self.slots: dict[Tensor, Slot] = {}
        self._buckets: list[Bucket] = []
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._loads = [0] * route.collectives.size
        self._orders: dict[bytes, list[int]] = {}
        self._pass = 0
        self._running = False
        self._plan_key = b""
        self._trainable: list[Bucket] = []
        self._plan: list[Bucket] = []
        self._filled: list[Bucket] = []
        self._sent: dict[Bucket, list[bool]] = {}
        #: The buckets that the last pass has taken gradients from, and those of a pass that failed.
        self._touched: list[Bucket] = []
        self._abandoned: list[Bucket] = []
        #: A parameter whose gradient was made NaN when gradients were lost, to see whether the user zeroes them.
        self._marked: Tensor | None = None
        self._lacks_gradients = False

    def add(
        self,
        parameters: Sequence[nn.Parameter],
        make_bucket: MakeBucket = Bucket,
        whole: Collection[Tensor] = (),
        *,
        avoid_packing: bool = False,
    ) -> None:
        """Reduce these too, given in order of use. No bucket cuts through a parameter in `whole`."""
        self.remove(parameters)
        parameters = [
            p for p in reversed(parameters) if (p.is_floating_point() or p.is_complex()) and p.numel()
        ]
        items = [
            Item(local(p).numel(), p.element_size(), p not in whole, (p.dtype, p.requires_grad))
            for p in parameters
        ]
        total = sum(item.numel * item.element_size for item in items)
        bucket_bytes = default_bucket_bytes(total) if self._bucket_mb is None else self._bucket_mb * 2**20
        layouts = lay_out(items, bucket_bytes, self._loads, avoid_packing=avoid_packing)
        buckets = [make_bucket(parameters, layout, self._route) for layout in layouts]
        self._buckets[:0] = buckets  # a model that is prepared later tends to run later
        self._orders.clear()
        anchor = _Anchor(self)
        for slot in itertools.chain.from_iterable(bucket.slots for bucket in buckets):
            parameter = slot.parameter
            self.slots[parameter] = slot
            vars(parameter)[_ANCHOR] = anchor
            hold_users_hooks(parameter, self._holds_hooks)
            self._hooks[parameter] = after_accumulation(parameter, self._on_gradient)

    def remove(self, parameters: Sequence[nn.Parameter]) -> None:
        """Forget these. Others in their buckets, which only replicated ones can have, get new buckets."""
        gone = set(parameters)
        buckets = {self.slots[parameter].bucket for parameter in gone if parameter in self.slots}
        members = [slot.parameter for bucket in self._buckets if bucket in buckets for slot in bucket.slots]
        self._buckets = [bucket for bucket in self._buckets if bucket not in buckets]
        self._orders.clear()
        for parameter in members:
            del self.slots[parameter], vars(parameter)[_ANCHOR]
            self._hooks.pop(parameter).remove()
            hold_users_hooks(parameter, None)
        if staying := [parameter for parameter in reversed(members) if parameter not in gone]:
            self.add(staying)

    def mark_unreduced(self) -> None:
        """Stands in for the hooks, where there are none."""
        for slot in self.slots.values():
            slot.dirty = True

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Around a backward pass, so that a rank joins in even if none of its hooks fires."""
        self._touched = []
        if self.sync:
            self._begin()
        yield
        if self._running:
            self._end()

    @torch.no_grad()
    def abandon(self, *, mark: bool = True) -> None:
        """After an error in backward on any rank. What had been sent is lost, so the user must zero the rest."""
        touched, self._touched = self._touched, []
        self._abandoned += touched
        self._running, self._sent = False, {}
        parameters = [slot.parameter for one in touched for slot in one.slots if slot.parameter.requires_grad]
        if parameters and mark:
            self._marked = min(parameters, key=Tensor.numel)
            self._marked.grad = torch.full_like(self._marked, torch.nan)

    @torch.no_grad()
    def flush(self, activity: str) -> None:
        """Reduce what `no_sync` left, or what the user assigned. All ranks must call."""
        self._recover()
        self._pass += 1
        slots = [slot for bucket in self._buckets for slot in bucket.slots]
        unreduced = self._agree(activity, [slot.bucket.is_unreduced(slot) for slot in slots])
        if any(unreduced):
            self._send_now(self._by_bucket(iter(unreduced)))
            self.after_pass()
        self._touched = []

    def _recover(self) -> None:
        while self._abandoned:
            self._abandoned.pop().finish()
        marked, self._marked = self._marked, None
        if marked is not None and marked.grad is not None:
            self._lacks_gradients = bool(local(marked.grad).isnan().any())

    def _agree(self, activity: str, flags: list[bool]) -> Sequence[bool]:
        *agreed, lacks = self._lockstep.any(activity, [*flags, self._lacks_gradients])
        self._lacks_gradients = False
        if lacks:
            raise ShardwiseError(
                "A backward has failed since the gradients were last zeroed, and some of them were lost with it. "
                "Call zero_grad after catching such an error."
            )
        return agreed

    def _holds_hooks(self) -> bool:
        return self.sync and self._route.hooked

    def _on_gradient(self, parameter: Tensor) -> None:
        if not self._route.hooked:
            return
        self._route.wide.commit(parameter)
        slot = self.slots[parameter]
        slot.dirty = True
        if not self.sync:
            with torch.no_grad():
                self._recover()
                slot.bucket.defer(slot)
            return
        if not self._running:  # a plain `loss.backward()`
            self._begin()
            compat.after_backward(self._end_plain, self._fail_plain)
        if slot.seen_in != self._pass:
            slot.seen_in = self._pass
            slot.bucket.awaited -= 1
            if not slot.bucket.awaited:
                self._filled.append(slot.bucket)
                self._send_plan(only_full=True)

    def _end_plain(self) -> None:
        try:
            self._end()
        except Exception as error:
            self.abandon()
            self.report_failure(error)
            raise

    def _fail_plain(self) -> None:
        # In autograd's own thread the user may have zeroed the gradients already, and a mark would outlast that.
        self.abandon(mark=threading.current_thread() is threading.main_thread())
        self.report_failure(RuntimeError("loss.backward() raised. That rank has the error."))

    def _begin(self) -> None:
        self._recover()
        self._touched = []
        self._pass += 1
        self._running, self._filled, self._sent = True, [], {}
        trainable = [bytes(slot.parameter.requires_grad for slot in bucket.slots) for bucket in self._buckets]
        for bucket, flags in zip(self._buckets, trainable, strict=True):
            bucket.awaited = sum(flags)
        self._trainable = [bucket for bucket in self._buckets if bucket.awaited]
        planned = [self._overlap and b.awaited > 0 and b.streak >= 2 for b in self._buckets]
        self._plan_key = bytes(planned)
        order = self._orders.get(self._plan_key) or itertools.compress(itertools.count(), planned)
        self._plan = [self._buckets[index] for index in order]
        if self._overlap:
            self._lockstep.note("backward", digest(b"".join(trainable)), _explain_frozen)

    @torch.no_grad()
    def _send_plan(self, *, only_full: bool) -> None:
        while len(self._sent) < len(self._plan):
            bucket = self._plan[len(self._sent)]
            if only_full and bucket.awaited > 0:
                return
            self._touched.append(bucket)
            self._sent[bucket] = bucket.start()

    @torch.no_grad()
    def _end(self) -> None:
        self._running = False
        self._send_plan(only_full=False)
        flags: list[bool] = []
        for bucket in self._buckets:
            flags += self._sent.get(bucket) or [False] * len(bucket.slots)
        flags += [bucket.is_unreduced(slot) for bucket in self._buckets for slot in bucket.slots]
        agreed = iter(self._agree("the end of backward", flags))
        sent, unreduced = self._by_bucket(agreed), self._by_bucket(agreed)
        # At once, so that the ranks' plans stay equal whatever fails on one of them.
        for bucket in self._trainable:
            bucket.streak = bucket.streak + 1 if any(sent[bucket]) or any(unreduced[bucket]) else 0
        for bucket in self._sent:
            bucket.finish()
            bucket.attach(sent[bucket])
        self._sent = {}
        self._send_now(unreduced)
        if self._plan and self._plan_key not in self._orders:
            self._learn_order()
            if self._route.collectives.device.type == "cpu":  # a few buckets' gradients come and go
                heap.keep_freed_memory(4 * max(one.numel * one.dtype.itemsize for one in self._plan))
        self.after_pass()
        for bucket in self._trainable:
            for slot, *is_used in zip(bucket.slots, sent[bucket], unreduced[bucket], strict=True):
                if any(is_used):
                    run_users_hooks(slot.parameter)

    def _send_now(self, unreduced: dict[Bucket, list[bool]]) -> None:
        buckets = [bucket for bucket in self._buckets if any(unreduced[bucket])]
        self._touched += buckets
        for bucket in buckets:
            bucket.start()
        for bucket in buckets:
            bucket.finish()
            bucket.attach(unreduced[bucket])

    def _learn_order(self) -> None:
        """The order of definition is only a guess, and a bucket that fills late holds up all behind it."""
        index = {bucket: position for position, bucket in enumerate(self._buckets)}
        order = [index[b] for b in dict.fromkeys(self._filled + self._plan) if self._plan_key[index[b]]]
        self._orders[self._plan_key] = self._lockstep.broadcast("the end of backward", order)

    def _by_bucket(self, flags: Iterator[bool]) -> dict[Bucket, list[bool]]:
        return {bucket: list(itertools.islice(flags, len(bucket.slots))) for bucket in self._buckets}


_ANCHOR = "_shardwise_anchor"


class _Anchor:
    """Keeps a reducer alive for as long as its parameters are, or a model would silently stop reducing.

    The hook cannot do that: Python does not collect a cycle through one.
    """

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return collections.OrderedDict, ()  # a copy of a parameter is not reduced


def _explain_frozen(*_: object) -> str:
    return (
        "The ranks have frozen different parameters, so they would not train one model. "
        "Set requires_grad alike on all ranks."
    )
