"""Finds why an engine parted from one plain process, by experiments on the plain model alone."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.modules.batches import count_samples
from shardwise.engines.parallelism import call
from shardwise.engines.training.update import is_elementwise
from shardwise.testing.outcome import Mismatch
from shardwise.testing.task import TOLERANCES, Batch, Task, gradients_of, norm, relative_errors, share

_EVAL = "To check all the rest, add --eval, or training=False in Python."


@dataclasses.dataclass(frozen=True)
class Split:
    """How an engine divides the work."""

    #: Into how many parts a batch falls: the ranks' shares, and under a pipeline their microbatches.
    parts: int
    sync_bn: bool
    whole_gradients: bool


def likely_causes(task: Task, mismatch: Mismatch, split: Split) -> list[str]:
    """Each with its evidence and its remedy. The engine is blamed only if no experiment finds anything."""
    task = dataclasses.replace(task, precision="fp32", tolerance=min(task.tolerance, TOLERANCES["fp32"]))
    batch = task.batches[max(mismatch.step - 1, 0)]
    if mismatch.step == 0:
        return ["the model's function gives other weights each time, or the engine changes them in prepare."]
    if mismatch.kind == "clipped gradient":
        return ["the engine. The gradients agreed before clipping, so it counts some twice or not at all."]
    if mismatch.kind == "weight":
        causes = [] if split.whole_gradients else list(_optimizer_causes(task, batch))
        return causes or [
            "the engine. The gradients agreed, so its update is wrong or does not reach all ranks."
        ]
    causes = list(_Experiments(task, batch, split).causes(mismatch))
    return causes or [
        f"the engine. Plain PyTorch gives the same for the batch in {split.parts} parts as for the whole."
        + (" A constant factor points at a sum in place of a mean." if mismatch.factor else "")
    ]


class _Experiments:
    """A cause that is found is switched off, so that the next experiment is not misled by it."""

    def __init__(self, task: Task, batch: Batch, split: Split) -> None:
        self._task, self._batch, self._split = task, batch, split
        self._model, _ = task.build()
        self._start = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        self._count = min(split.parts, count_samples(batch[0]))

    def causes(self, mismatch: Mismatch) -> Iterator[str]:
        if self._is_random():
            drawing = self._drawing_modules()
            for module in drawing.values():
                module.training = False
            lasting = self._is_random()
            yield (
                f"{'randomness' if lasting else 'dropout'}. Two plain passes over one batch give other gradients, "
                f"and {_listed(drawing) or 'the loss or a generator of its own'} draws random numbers. Each rank "
                "draws its own, which is sound but cannot equal one process. "
                + ("Switch that off to check all the rest." if lasting else _EVAL)
            )
            if lasting:
                return
        norms = {
            name: module
            for name, module in self._model.named_modules()
            if isinstance(module, compat.BatchNorm) and (module.training or module.running_mean is None)
        }
        mixes = self._mixes_samples()
        with _without_batch_statistics(list(norms.values())):
            still_mixes = self._mixes_samples() if norms else mixes
            unshared = {k: one for k, one in norms.items() if not isinstance(one, nn.SyncBatchNorm)}
            if mixes and not still_mixes and unshared and not self._split.sync_bn:
                yield (
                    f"BatchNorm. A sample's output depends on the rest of its batch, and no longer does once "
                    f"{_listed(unshared)} takes no statistics. Leave the options sync_bn and "
                    "batch_statistics at their defaults, or use GroupNorm or LayerNorm."
                )
            if still_mixes:
                yield (
                    "the model mixes the samples of a batch: a sample's output depends on the rest of it, of which "
                    "a rank sees only its share. Check that the first dimension is the batch."
                )
            else:
                yield from self._loss_causes()
            if mismatch.kind == "buffer" and self._follows_the_batch(mismatch.name):
                yield (
                    f"the buffer '{mismatch.name}' is updated from the batch. All ranks take rank 0's, which saw "
                    "only its share."
                )

    def _parts(self) -> list[Batch]:
        return [share(self._batch, part, self._count) for part in range(self._count)]

    def _whole(self) -> Batch:
        return share(self._batch, 0, 1)

    def _reset(self) -> None:
        """Forward may change buffers, as spectral norm does, and so its own next result."""
        with torch.no_grad():
            for name, buffer in self._model.named_buffers():
                if name in self._start and buffer.shape == self._start[name].shape:
                    buffer.copy_(self._start[name])

    def _gradients(self, parts: Sequence[Batch]) -> tuple[dict[str, Tensor], list[float]]:
        """As ranks with these parts would average them, and each part's loss."""
        self._model.zero_grad()
        losses = []
        for part in parts:
            self._reset()
            weight = self._task.count(part) / self._task.count(self._batch)
            losses.append(self._task.backward(self._model, part, weight))
        return gradients_of(self._model), losses

    def _differ(self, first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
        return max(relative_errors(first, second).values(), default=0) > self._task.tolerance

    def _is_random(self) -> bool:
        first, _ = self._gradients([self._whole()])
        # More than one more, because a layer that is dropped now and then may well be kept twice.
        return any(self._differ(self._gradients([self._whole()])[0], first) for _ in range(3))

    def _drawing_modules(self) -> dict[str, nn.Module]:
        """Those in whose own code, as against a child's, torch's generator advances."""
        found: dict[str, nn.Module] = {}
        running: list[str] = []
        state = torch.get_rng_state()
        modules = dict(self._model.named_modules())

        def note(name: str | None, *_: Any) -> None:
            nonlocal state
            before, state = state, torch.get_rng_state()
            if running and not torch.equal(before, state):
                found[running[-1]] = modules[running[-1]]
            running.pop() if name is None else running.append(name)

        with contextlib.ExitStack() as hooks:
            for name, module in modules.items():
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(note, name)))
                hooks.enter_context(module.register_forward_hook(lambda *_: note(None)))
            self._outputs(self._whole())
        return found

    def _outputs(self, batch: Batch) -> list[Tensor]:
        self._reset()
        leaves = compat.tree_leaves(call(self._model, batch[0]))
        return [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]

    def _mixes_samples(self) -> bool:
        by_output = zip(self._outputs(self._whole()), *map(self._outputs, self._parts()), strict=False)
        for whole, *pieces in by_output:
            # One without a batch dimension, such as a loss that the model computes, is left to the next test.
            if pieces[0].shape[1:] == whole.shape[1:] and whole.ndim and sum(map(len, pieces)) == len(whole):
                error = (torch.cat(pieces) - whole).nan_to_num(0, 0, 0)
                if norm(error) > self._task.tolerance * norm(whole.nan_to_num(0, 0, 0)):
                    return True
        return False

    def _loss_causes(self) -> Iterator[str]:
        (whole, (loss,)), (averaged, losses) = (
            self._gradients([self._whole()]),
            self._gradients(self._parts()),
        )
        if not self._differ(averaged, whole):
            return
        seen = (
            f"It is {loss:.4g} for the batch, and {', '.join(f'{one:.4g}' for one in losses)} for its parts."
        )
        if math.isclose(sum(losses), loss, rel_tol=self._task.tolerance):
            yield f"the loss is a sum, not a mean. {seen} Ranks average their gradients, so use reduction='mean'."
        else:
            yield (
                f"the loss is not a mean over samples. {seen} The mean of the parts' gradients is not the batch's. "
                "If it is a mean over tokens or weighted classes, set loss_weight: tokens, or pass their count as "
                "`weight` to engine.accumulate and assert_parity. If it compares samples, it needs the whole "
                "batch on one rank."
            )

    def _follows_the_batch(self, name: str) -> bool:
        values = []
        for batch in (self._whole(), self._parts()[0]):
            self._outputs(batch)
            values.append(self._model.state_dict().get(name, torch.zeros(())).double().clone())
        return values[0].shape != values[1].shape or not torch.allclose(values[0], values[1])


@contextlib.contextmanager
def _without_batch_statistics(norms: Sequence[nn.Module]) -> Iterator[None]:
    for module in norms:
        vars(module)["forward"] = lambda values: values
    try:
        yield
    finally:
        for module in norms:
            del vars(module)["forward"]


def _optimizer_causes(task: Task, batch: Batch) -> Iterator[str]:
    """Whether an update depends on what a rank that holds only part of the model cannot see."""

    def updates(change: Callable[[list[Tensor]], object]) -> list[Tensor]:
        model, optimizer = task.build()
        task.backward(model, share(batch, 0, 1))
        trained: list[Tensor] = [p for p in model.parameters() if p.grad is not None and not p.grad.is_sparse]
        before = [parameter.detach().clone() for parameter in trained]
        change(trained)
        optimizer.step()
        return [(p.detach() - old).flatten() for p, old in zip(trained, before, strict=True)]

    def differ(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
        return any(norm(a - b) > task.tolerance * norm(a) for a, b in zip(first, second, strict=True))

    def hide_every_other_tensor(trained: list[Tensor]) -> None:
        for parameter in trained[1::2]:
            parameter.grad = None

    def zero_second_halves(trained: list[Tensor]) -> None:
        for parameter in trained:
            assert parameter.grad is not None
            parameter.grad = parameter.grad.contiguous()
            parameter.grad.view(-1)[parameter.numel() // 2 :] = 0

    def first_halves(tensors: list[Tensor]) -> list[Tensor]:
        return [tensor[: len(tensor) // 2] for tensor in tensors]

    _, optimizer = task.build()
    name, plain = type(optimizer).__name__, updates(lambda _: None)
    if differ(plain[::2], updates(hide_every_other_tensor)[::2]):
        yield (
            f"{name} keeps statistics across tensors: a weight's update changes when other weights' gradients are "
            "hidden, as they are on a rank that steps only its share. Use engine 'ddp'. If it clips by the global "
            "norm, switch that off and use engine.clip_grad_norm."
        )
    elif is_elementwise(optimizer) and differ(first_halves(plain), first_halves(updates(zero_second_halves))):
        yield (
            f"{name} says `elementwise = True`, but an element's update changes with the rest of its tensor. "
            "Remove that, and use engine 'oss' or 'sharded_ddp', which then keep tensors whole."
        )


def _listed(modules: Mapping[str, nn.Module]) -> str:
    names = [
        f"'{name}' ({type(module).__name__})" if name else "the model" for name, module in modules.items()
    ]
    return "".join(names[:1]) + (f", like {len(names) - 1} more," if len(names) > 1 else "")
