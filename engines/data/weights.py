"""Works out which batch a loss or a result comes from, and so how much it counts in the mean over all ranks.

A batch is known by its tensors, wherever they or views of them reach a prepared model or the engine. A model
that is given other tensors, such as augmented ones, is taken to run the batch that was drawn for it. Where
several may be meant and their weights differ, the ranks compare the inputs' shapes with the batches' sizes.
If that leaves a doubt, it is an error.
"""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.engines import compat
from shardwise.engines.data.counting import count_samples
from shardwise.engines.data.loss_terms import (
    Call,
    Observer,
    calls_behind,
    entry_points,
    mixed_batches,
    weigh_terms,
)
from shardwise.engines.data.shares import Pending, Share, fitting
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.batches import tensors_in
from shardwise.engines.parallelism import Parallelism

_COMPARED_DIMENSIONS = 4


class BatchWeights:
    """Prepared loaders report each draw to it. `models` returns the prepared models."""

    def __init__(self, parallelism: Parallelism, models: Callable[[], Sequence[nn.Module]]) -> None:
        self._parallelism, self._models = parallelism, models
        #: Stands for data that no prepared loader gave.
        self._plain = Share((1.0,) * parallelism.data_size, parallelism.data_rank)
        self._by_tensor = WeakIdKeyDictionary()
        self._uneven: weakref.WeakSet[Share] = weakref.WeakSet()
        self._observers: dict[nn.Module, list[Observer]] = {}
        self._numbers = itertools.count()
        #: In the order of their last draws.
        self._epochs: list[Pending] = []
        self._last_trained: list[Pending] = []
        #: By their rows, the unequal shares whose iterations ended before they were trained on or gathered.
        self._left_over: dict[tuple[int, ...], Share] = {}
        self.has_warned_of_detaching = False
        self._held: Share | None = None
        #: The iteration that drew last while a share was held, such as a validation among microbatches.
        self._inner: Pending | None = None
        #: The uneven shares whose weights nobody has asked for since they were drawn.
        self._unweighted: list[Share] = []
        self._has_warned_of_plain_backward = False
        #: The last forward since the last draw, and its share, if that is known.
        self._call: Call | None = None
        self._focus: Share | None = None

    @property
    def current(self) -> Share:
        """The batch that was last drawn or run. Needs no other rank."""
        open_shares = (epoch.shares[-1] for epoch in reversed(self._epochs) if not epoch.has_ended)
        return self._held_for_results or self._focus or next(open_shares, self._plain)

    def read_weight(self) -> float:
        """For a caller that applies it itself."""
        self._note_weighing()
        return float(self.current.weight)

    def drawn(self, share: Share, batch: Any) -> None:
        assert share.epoch is not None
        self._warn_of_plain_backward()
        self._inner = None if self._held is None else share.epoch
        share.first_dimension, share.batch_id = count_samples(batch), id(batch)
        share.drawn_without_grad = not torch.is_grad_enabled()
        share.epoch.add(share)
        self._epochs = [one for one in self._epochs if one is not share.epoch and not one.has_ended]
        self._epochs.append(share.epoch)
        self._call = self._focus = None
        if share.is_uneven:
            self._unweighted = [*self._unweighted[-1:], share]
        self.attach(share, batch)

    def attach(self, share: Share, batch: Any) -> None:
        """From now on the batch's tensors stand for `share`."""
        for tensor in tensors_in(batch):
            self._by_tensor[tensor] = share
        if share.is_uneven:
            self._uneven.add(share)
        for model in self._models() if self._parallelism.data_size > 1 or self._uneven else ():
            if model not in self._observers:
                self._observers[model] = [Observer(module, self._observe) for module in entry_points(model)]

    def ended(self, epoch: Pending, *, exhausted: bool) -> None:
        self._warn_of_plain_backward()
        for share in epoch.end(exhausted=exhausted):
            if len(set(share.rows)) > 1 and not share.is_settled:
                self._left_over[share.rows] = share
        self._forget_spent_epochs()
        if self._focus is not None and self._focus.epoch is epoch:
            self._call = self._focus = None

    def release(self, model: nn.Module) -> None:
        for module in model.modules():
            for observer in self._observers.pop(module, ()):
                observer.remove()

    @contextlib.contextmanager
    def holding(self, share: Share) -> Iterator[None]:
        """Inside, everything belongs to `share`, unless it is known to come from a batch drawn meanwhile."""
        outer, self._held, self._inner = self._held, share, None
        try:
            yield
        finally:
            if self._held is share:  # not so if an abandoned generator is collected late
                self._held = outer

    def using(self, batch: Any) -> AbstractContextManager[None]:
        """Hold the share of a batch as a loader gave it. None stands for data that counts alike on all ranks."""
        if batch is None:
            return self.holding(self._plain)
        call = self._describe(None, batch)
        if len({share.weights for share in call.shares}) != 1:  # each forward must tell which one it runs
            self._note_use(call)
            return contextlib.nullcontext()
        return self.holding(self._resolve(call))

    @contextlib.contextmanager
    def running(self, model: nn.Module, batch: Any) -> Iterator[float | Tensor]:
        """Around a forward and its backward. Gives the factor on the loss."""
        held = self._held if torch.is_grad_enabled() else self._held_for_results
        share = held or self._resolve(self._describe(compat.uncompiled(model), batch))
        self._note_weighing()
        with contextlib.nullcontext() if held else self.holding(share):
            yield share.weight

    def for_backward(self, loss: Tensor) -> float | Tensor:
        """The factor on `loss`. All ranks must call."""
        self._note_weighing()
        if self._held is not None:
            return self._held.weight
        if not (self._epochs or self._uneven or self._left_over):
            return 1.0
        last = self._call or self._describe(None, ())
        calls = calls_behind(loss.grad_fn) if self._uneven else []
        shares = self._trained_on(calls or [last])
        if len({share.weights for share in shares.values()}) == 1:
            return next(iter(shares.values())).weight
        return weigh_terms(loss.grad_fn, shares)

    def for_results(self, values: Any) -> Share:
        """The share to which per-sample `values` belong. All ranks must call."""
        call = self._describe(None, values)
        last_run = self._call.shares[:1] if self._call is not None else []
        if held := self._held_for_results:
            share = held
        elif call.shares or any(map(self._is_pending, last_run)):
            call.shares = call.shares or last_run
            self._note_use(call)
            share = call.shares[0]
        elif last_run:  # of a loader that has gone on, or ended
            share = self._choose([*last_run, self._plain, *self._left_over.values()], call, last_run[0])
        elif (share := self._take(call)) is self._plain:
            share = self._choose([share, *self._left_over.values()], call, share)
        share.is_settled = True
        return share

    def take(self, microbatch: Any) -> Share:
        """The share of which `microbatch` is all or a part, for a caller that weighs it itself."""
        if held := self._held_for_results:
            return held
        call = self._describe(None, microbatch)
        is_new = self._epochs and (self._epochs[-1].drew_since_backward or self._epochs[-1].has_trained)
        if not call.shares and not is_new:
            return self._plain
        share = call.shares[0] if call.shares else self._take(call, together=False)
        if share.epoch is not None:
            share.epoch.use(share)
            share.epoch.trained, share.epoch.has_trained, share.is_settled = share, True, True
        return share

    @property
    def _held_for_results(self) -> Share | None:
        return self._held if self._inner is None or self._inner.has_ended else None

    def _resolve(self, call: Call) -> Share:
        if torch.is_grad_enabled():
            return self._trained_on([call])[call]
        self._note_use(call)
        return call.shares[0] if call.shares else self.current

    def _note_weighing(self) -> None:
        self._unweighted.clear()
        if self._held is not None:
            self._held.used = True

    def _warn_of_plain_backward(self) -> None:
        if any(share.has_gradient for share in self._unweighted) and not self._has_warned_of_plain_backward:
            self._has_warned_of_plain_backward = True
            warnings.warn(
                "The ranks' batches differed in size, and a plain loss.backward() counted them alike, so the "
                "gradient is not one process's. Use engine.backward(loss), or multiply by engine.batch_weight.",
                stacklevel=4,
            )

    def _describe(self, model: nn.Module | None, inputs: Any) -> Call:
        tensors = tensors_in(inputs)
        known = [self._share_of(tensor) for tensor in tensors]
        # A tensor that was kept from an earlier batch counts only where it is the main input.
        shares = [one for one in known if self._is_pending(one)] or list(filter(None, known[:1]))
        if not tensors and model is None:
            pending = (share for epoch in self._epochs for share in epoch.shares)
            shares = [share for share in pending if share.batch_id == id(inputs)][-1:]
        shape = next((tuple(tensor.shape) for tensor in tensors if tensor.ndim and not tensor.is_nested), ())
        return Call(next(self._numbers), id(model), list(dict.fromkeys(shares)), shape)

    def _share_of(self, tensor: Tensor) -> Any:
        base = compat.view_base(tensor)
        return self._by_tensor.get(tensor) or (None if base is None else self._by_tensor.get(base))

    def _is_pending(self, share: Share | None) -> bool:
        return share is not None and share.epoch is not None and share in share.epoch.shares

    def _observe(self, model: nn.Module, inputs: Any) -> Call:
        call = self._describe(model, inputs)
        if not compat.in_backward():  # where a checkpointed model runs again
            self._note_use(call)
            call.unweighted = self._focus if self._focus in self._unweighted else None
        return call

    def _note_use(self, call: Call) -> None:
        for share in call.shares:
            assert share.epoch is not None
            share.epoch.use(share)
        shares = call.shares
        if not shares and torch.is_grad_enabled():
            shares = self._candidates(call)
        elif not shares and self._epochs:
            self._epochs[-1].use_oldest()
            shares = self._epochs[-1].shares
        if not torch.is_grad_enabled():
            for share in shares:
                if share.used:
                    share.evaluated_by.add(call.model_id)
        self._call, self._focus = call, self._best_guess(shares, call.shape)

    def _best_guess(self, shares: Sequence[Share], shape: tuple[int, ...]) -> Share:
        """From what this rank alone knows."""
        fit = (share for share in shares if share.rows and share.rows[share.rank] in shape[:1])
        return next(fit, shares[0] if shares else self._plain)

    def _take(self, call: Call, *, together: bool = True) -> Share:
        """The share of the loader that drew last, for values that are not known by their tensors."""
        if not self._epochs:
            return self._plain
        epoch = self._epochs[-1]
        epoch.use_oldest()
        candidates = [*epoch.shares, self._plain] if epoch.has_ended else epoch.shares
        share = self._choose(candidates, call) if together else self._best_guess(candidates, call.shape)
        if together and len({one.weights for one in candidates}) > 1:
            self._settle(share, epoch)
        return share

    def _settle(self, share: Share, epoch: Pending) -> None:
        if share is self._plain and epoch.has_ended:
            epoch.shares.clear()
            self._forget_spent_epochs()
        elif share.epoch is not None:
            share.epoch.use(share)

    def _candidates(self, call: Call) -> list[Share]:
        """The shares that a training forward may be running, if its tensors do not say."""
        recent = [epoch for epoch in self._epochs if epoch.drew_since_backward]
        likely, doubtful = [], []
        for share in (share for epoch in recent for share in epoch.shares):
            doubts = share.drawn_without_grad + (call.model_id in share.evaluated_by)
            likely += [share] * (doubts == 0)
            doubtful += [share] * (doubts == 1)
        earlier = [epoch for epoch in self._last_trained if epoch not in recent and not likely]
        likely += [share for epoch in earlier for share in epoch.shares]
        return likely + doubtful + [self._plain] * (not likely)

    def _trained_on(self, calls: Sequence[Call]) -> dict[Call, Share]:
        """Each call's share. All ranks must call."""
        chosen: dict[Call, Share] = {}
        epochs: dict[Pending | None, Share | None] = {}
        for call in calls:
            if len({share.weights for share in call.shares}) > 1:
                raise mixed_batches()
            candidates = call.shares or self._candidates(call)
            chosen[call] = share = self._choose(candidates, call)
            if not call.shares and share.is_uneven and self._is_spent(share):
                default = self._plain if share.epoch is not None and share.epoch.has_ended else share
                chosen[call] = share = self._choose([share, self._plain], call, default)
            if share is self._plain:
                left = [
                    one
                    for one in self._left_over.values()
                    if not (one.drawn_without_grad or one.evaluated_by)
                ]
                chosen[call] = share = self._choose([share, *left], call, share)
            if call.shares or len({one.weights for one in candidates}) > 1:
                epochs |= {one.epoch: one for one in call.shares or [share]}
            elif share is not self._plain:
                epochs = {one.epoch: None for one in candidates} | epochs
        for epoch, known in epochs.items():
            if epoch is not None:
                epoch.trained, epoch.has_trained = known, True
                epoch.use_oldest() if known is None else epoch.use(known)
        for share in chosen.values():
            share.evaluated_by.clear()
            share.is_settled = True
        for epoch in self._epochs:
            epoch.use_oldest()
            epoch.drew_since_backward = False
        self._last_trained = [epoch for epoch in epochs if epoch is not None]
        self._focus = chosen[calls[-1]]
        return chosen

    def _is_spent(self, share: Share) -> bool:
        """Whether the loop may have gone on to data of its own, leaving its iterator at this batch."""
        return share.epoch is not None and (share.epoch.has_ended or not share.epoch.drew_since_backward)

    def _choose(self, candidates: Sequence[Share], call: Call, default: Share | None = None) -> Share:
        if len({share.weights for share in candidates}) > 1:
            padded = (*call.shape, *[-1] * _COMPARED_DIMENSIONS)[:_COMPARED_DIMENSIONS]
            lockstep, rank = self._parallelism.world.lockstep, self._parallelism.data_rank
            rows = {row[0]: row[1:] for row in lockstep.numbers("finding a batch's weight", rank, *padded)}
            candidates = fitting(candidates, [[int(n) for n in rows[at] if n >= 0] for at in sorted(rows)])
        if len({share.weights for share in candidates}) == 1:
            return candidates[0]
        if default is None:
            raise ShardwiseError(
                "The ranks' batches differ in size here, and several were drawn, so it is unclear which one "
                "this call belongs to. Say so with `with engine.use_batch(batch):`, draw microbatches through "
                "engine.accumulate, and draw validation batches under torch.no_grad(). Or use drop_last=True."
            )
        return default

    def _forget_spent_epochs(self) -> None:
        self._epochs = [epoch for epoch in self._epochs if epoch.shares]
