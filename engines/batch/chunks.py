"""Weighs the chunks into which a pipeline cuts one rank's batch.

The last stage weighs them against each other, without a message. What they add up to then stands for this
replica's loss, and is weighed as any other. One factor for the gradients comes of both, and goes to all stages.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines.batch import microbatches
from shardwise.engines.batch.batches import Batches
from shardwise.engines.batch.completion import across_microbatches
from shardwise.engines.batch.labels import PARTIAL, Label, Share, Site
from shardwise.engines.batch.losses import Loss
from shardwise.engines.batch.microbatches import SUM, Accumulation, Microbatch, Number, Tell
from shardwise.engines.batch.reductions import Reducing
from shardwise.engines.batch.scopes import Scope
from shardwise.engines.batch.tape import Call, Input
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.batches import map_leaves, tensors_in


@dataclasses.dataclass
class Scale:
    """Turns a loss into the one to backpropagate. All ranks must call it together."""

    batches: Batches
    #: What does not depend on the batch, such as the loss scale.
    factor: float

    def __call__(self, loss: Tensor) -> Tensor:
        self.batches.watcher.switch(False)  # until backward has run
        return microbatches.scaled(loss, self.factor * self.batches.weigh(loss))


class Chunks:
    """One call of a pipeline. `rows` is None if the batch is not to be cut, whatever its size."""

    def __init__(self, scale: Scale, rows: Sequence[int] | None, tell: Tell, *, may_rescale: bool) -> None:
        self._scale, self._batches, self._tell = scale, scale.batches, tell
        state, self._trains = self._batches.state, torch.is_grad_enabled()
        self._share = state.current
        # A lone chunk is weighed as several are, if it has to fit in with other batches that may have several.
        has_others = state.replicas.size > 1 or self._share.is_a_microbatch
        self._is_cut = rows is not None and (len(rows) > 1 or has_others)
        self._accumulation = Accumulation(max(len(rows or ()), 2))
        self._shares = [
            Share(rows=count, part=Microbatch(self._accumulation, count / sum(rows or ()) if count else 1.0))
            for count in (rows if rows is not None and self._is_cut else ())
        ]
        self._losses: list[tuple[Tensor, Number]] = []
        self._scales: dict[Any, float] = {}
        #: Whether the last call may have needed a factor, and this one too, once it has finished.
        self.may_rescale = may_rescale
        #: Whether the factor depended on values. Then any later call may need one, even if the next by chance does not.
        self.counts_values = False
        self._is_dense = True
        self._has_gradients = False
        self._earlier: dict[Tensor, Tensor] | None = None
        self._others: Any = None
        if self._trains:
            self._share.note_training()
            self._batches.begin(self._share)
            if self._share.part is not None:
                self._share.part.accumulation.tell = tell

    def begin(self) -> None:
        """Before the first backward. Notes the gradients that are not to be scaled with this call's."""
        gradients = self._batches.gradients
        if self._is_cut and self._batches.state.completes:
            self._has_gradients, self._others = gradients.exist(), gradients.follow_others()
        self._earlier = gradients.copy() if self._has_gradients and self.may_rescale else None

    @contextlib.contextmanager
    def stage(self, number: int, inputs: Any, layers: Sequence[tuple[str, nn.Module]]) -> Iterator[None]:
        """Around one stage's forward on one chunk, with the loss if it is the last."""
        batches, state = self._batches, self._batches.state
        share = self._shares[number] if self._is_cut else self._share
        with state.holding(share), batches.noise.apart():
            if not state.must_complete:
                yield
                return
            state.rows = share.rows or state.rows
            for tensor in tensors_in(inputs):
                axis = batches.axis_of(tensor, state.rows)
                if tensor.ndim and (axis >= 0 or tensor.requires_grad or len(tensor) == state.rows):
                    state.labels.set(tensor, Label(share, axis))
            for name, layer in layers:
                if not isinstance(layer, torch.jit.ScriptModule):
                    batches.hooks_of(layer, name).install()
            with state.inside(Scope(None)):
                with batches.watcher.switched(True):
                    yield
                batches.watcher.complete_buffers()

    def leaving(self, values: Any) -> Any:
        """What a stage sends. The next one takes a single number for a mean over the samples."""

        def checked(leaf: Any) -> Any:
            label = self._batches.label_of(leaf) if isinstance(leaf, Tensor) and self._trains else None
            if label is not None and label.fault:
                raise ShardwiseError(label.fault)
            if label is None or (node := label.node) is None:
                return leaf
            if label.axis == PARTIAL and not leaf.ndim and all(map(_is_dense, node.terms or [None])):
                return leaf
            with self._batches.watcher.switched(False):
                return self._batches.watcher.whole(leaf)

        return map_leaves(checked, values)

    def weigh(self, number: int, loss: Tensor) -> Tensor:
        """A chunk's loss as it is to be backpropagated."""
        batches = self._batches
        if not self._is_cut:
            self._losses.append((loss.detach(), 1.0))
            return self._scale(loss) if self._trains else loss
        with batches.watcher.switched(False):
            share, alone = self._shares[number], dataclasses.replace(batches.state.replicas, size=1, rank=0)
            weighed = Loss(loss, batches.label_of(loss), share, alone)
            form = weighed.form
            if not self._trains:  # no weight depends on it
                form = form._replace(fault=None, is_linear=True, is_weighed=not form.is_linear)
            factor = weighed.weigh(form)
            assert share.part is not None
            value = loss.detach() if weighed.whole is None else weighed.whole
            self._losses.append((value, share.part.fraction * share.part.excess))
            self._scales = form.scales
            self._is_dense &= all(map(_is_dense, weighed.terms or ()))
            return microbatches.scaled(loss, factor * self._share.factor * self._scale.factor)

    @property
    def loss(self) -> Tensor | None:
        """This replica's, on the last stage."""
        if not self._losses:
            return None
        losses = torch.stack([one.float().reshape(()) for one, _ in self._losses])
        weights = torch.stack([torch.ones_like(losses[0]) * weight for _, weight in self._losses])
        return torch.where(weights > 0, losses * weights, 0.0).sum() / weights.sum()

    def finish(self) -> None:
        """After the last backward, and before the gradients are reduced. All ranks must call."""
        batches = self._batches
        if self._is_cut and self._trains and batches.state.completes:
            factor = self._tell(self._factor)
            self.counts_values = isinstance(factor, Tensor)
            self.may_rescale = self.counts_values or not microbatches.is_one(factor)
            if self._has_gradients and self._earlier is None:
                factor = float(factor)
            if not microbatches.is_one(factor):
                self._others.rescale(factor)
                batches.gradients.rescale(factor, self._earlier or {})
        batches.state.step += self._is_cut
        batches.state.numbers.forget()
        batches.close_cases()

    def _factor(self) -> Number:
        totals = self._accumulation.totals()
        factor = self._accumulation.finish()
        if self._batches.state.replicas.size > 1 or self._share.is_a_microbatch:
            assumed, where = self._share.factor, microbatches.where
            found = self._among_others(totals) / where(assumed > 0, assumed, 1.0)
            factor = factor * where(assumed > 0, found, 1.0)
        if not self.may_rescale and self._has_gradients and abs(float(factor) - 1) > 1e-5:
            raise ShardwiseError(
                "The batches' counts have become unequal in a call that adds to earlier gradients, and the "
                "pipeline learnt that too late. Draw them from a prepared loader, or through engine.accumulate."
            )
        if not self._is_dense and not isinstance(factor, Tensor):
            return torch.full((), factor, device=self._batches.state.replicas.device)
        return factor

    def _among_others(self, totals: dict[Any, Number]) -> Number:
        """The factor on a loss with these counts, found by weighing one that has them."""
        state, share = self._batches.state, self._share
        reducing = Reducing(Site.here(), state.step, not share.is_filler, None)
        leaves = [torch.zeros((), device=state.replicas.device, requires_grad=True) for _ in totals]
        inputs, terms = list(map(Input, leaves)), []
        for one, (term, count) in zip(inputs, totals.items(), strict=True):
            own = Input(count.sum()) if isinstance(count, Tensor) else count
            terms.append(reducing.total(one) if term == SUM else reducing.mean(one, (), reducing.count(own)))
        node = Call(lambda *all: sum(all), terms, terms=tuple(t for one in terms for t in one.terms or ()))
        loss: Any = sum(one.take_alias() for one in inputs)
        weighed = Loss(loss, Label(share, PARTIAL, node=node) if terms else None, share, state.replicas)
        factor = weighed.weigh(self._batches.agree(weighed.form._replace(scales=self._scales)))
        if weighed.whole is None:
            return factor
        first, *others = torch.autograd.grad(loss, leaves)
        if not all(microbatches.in_proportion([(first, other), (1.0, 1.0)]) for other in others):
            raise ShardwiseError(across_microbatches("A loss whose terms divide by different counts"))
        return first


def _is_dense(count: Any) -> bool:
    """Whether it counts samples, whatever their values."""
    return getattr(count, "is_dense", False) and not isinstance(count.own, Call | Input)
