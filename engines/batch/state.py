"""What the parts of this package know of the step that is running."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.batch.algebra import Numbers
from shardwise.engines.batch.completion import Replicas
from shardwise.engines.batch.labels import Labels, Share, Site, clock
from shardwise.engines.batch.reductions import Reducing
from shardwise.engines.options import Options

if TYPE_CHECKING:
    from shardwise.engines.batch.scopes import Scope


class State:
    def __init__(self, options: Options, replicas: Replicas) -> None:
        self.replicas = replicas
        #: False for DDP's behaviour, in which only the batch that a tensor comes from is followed.
        self.completes = options.batch_statistics == "whole"
        self.synchronises_batchnorm = self.completes if options.sync_bn is None else options.sync_bn
        self.labels, self.numbers = Labels(), Numbers(options.loss_reduction, replicas.size)
        #: The numbers of backward passes and of optimizer steps so far.
        self.step = 0
        self.updates = 0
        #: When a batch was drawn or entered a model, until its backward.
        self.began: int | None = None
        #: Whether a loss was found not to be finite, and how often a forward followed that without a backward.
        self.has_decided, self.skipped = False, 0
        #: The size of the batch that was last drawn or run.
        self.rows = 0
        #: The innermost call of a watched module.
        self.scope: Scope | None = None
        self.modules_with_buffers: list[nn.Module] = []
        #: Other tensors on the memory of weights and buffers, such as their `data`.
        self.aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        #: Tensors that the program has made of the number of its samples.
        self.own_counts: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        #: The batch that was last drawn or run, and the last one of each open loader, oldest first.
        self.focus: Share | None = None
        self.drawn: list[Share] = []
        #: While any of these lives, the program is watched: batches still to be run, and fillers.
        self.unused: weakref.WeakSet[Share] = weakref.WeakSet()
        self.fillers: weakref.WeakSet[Share] = weakref.WeakSet()
        #: Stands for data that no loader gave, and for whichever batch is current.
        self.plain, self.assumed = Share(), Share(number=-1)
        #: Whether the program draws noise or takes statistics outside its models.
        self.works_outside = False
        #: A batch that stands for all that were drawn before it was held, and when that was.
        self._held: tuple[Share, int] | None = None

    @property
    def current(self) -> Share:
        return self.effective(self.focus or next(reversed(self.drawn), self.plain))

    @property
    def is_in_step(self) -> bool:
        return self.began is not None

    def begin(self) -> None:
        self.began = next(clock) if self.began is None else self.began

    @property
    def held(self) -> Share | None:
        return None if self._held is None else self._held[0]

    @property
    def is_divided(self) -> bool:
        """Whether other ranks or microbatches have the rest of the batch."""
        return self.replicas.size > 1 or self.current.is_a_microbatch

    @property
    def must_complete(self) -> bool:
        return self.completes and self.is_divided

    def reducing(self, share: Share, site: Site) -> Reducing:
        return Reducing(site, self.step, not share.is_filler, self.scope.missed_in if self.scope else None)

    def effective(self, share: Share) -> Share:
        """A loader that is read while a batch is held, as for a validation among microbatches, has its own."""
        if share is self.assumed:
            return self.current
        if share.part is not None and share.part.accumulation.step < self.updates and share is not self.held:
            return self.effective(self.plain)  # a tensor that was once a microbatch
        if self._held is None or (share.epoch is not None and share.number > self._held[1]):
            return share
        return self._held[0]

    def use(self, share: Share) -> None:
        share.is_used = True
        self.unused.discard(share)

    def drawn_for(self, rows: int) -> tuple[Share | None, str | None]:
        """The batch from which tensors of so many rows were made out of sight, as by NumPy or a tokenizer."""
        unused = sorted(self.unused, key=lambda one: one.number)
        for last in reversed(self.drawn):
            waiting = [one for one in unused if one.epoch is not None and one.epoch is last.epoch] or [last]
            fitting = [one for one in waiting if one.rows and not rows % one.rows]
            likely = [one for one in fitting if not (one.is_for_evaluation and torch.is_grad_enabled())]
            is_spent = likely == [last] and last.is_filler and last.is_used and last.updates < self.updates
            if is_spent or len({one.is_filler for one in likely}) > 1:
                return likely[0], (
                    "A loader has given this rank a filler, which only keeps it in step, and the model got tensors "
                    "that may be a copy of that or other data. Say which, with `with engine.use_batch(batch):`, or "
                    "`use_batch(None)` for data of your own."
                )
            if likely:
                return likely[0], None
        return None, None

    @contextlib.contextmanager
    def inside(self, scope: "Scope") -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer

    @contextlib.contextmanager
    def holding(self, share: Share) -> Iterator[None]:
        outer, self._held = self._held, (held := (share, next(clock)))
        try:
            yield
        finally:
            if self._held is held:  # not so if an abandoned generator is collected late
                self._held = outer

    def keep_scopes_open(self) -> None:
        if self.scope is not None:
            self.scope.keep_open()

    def is_model_state(self, tensor: object) -> bool:
        """Whether it is a weight, a buffer of the state_dict, or on the memory of one."""
        if not isinstance(tensor, Tensor):
            return False
        for one in (tensor, compat.view_base(tensor)):
            if isinstance(one, nn.Parameter) or self.aliases.get(id(one)) is not None:
                return True
            for module in self.modules_with_buffers if one is not None and not one.requires_grad else ():
                if any(buffer is one for buffer in compat.own_buffers(module).values()):
                    return any(buffer is one for buffer in compat.saved_buffers(module))
        return False
