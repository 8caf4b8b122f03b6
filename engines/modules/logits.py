"""`chunked_loss`: an output layer's logits are deferred, and a cross-entropy never computes them whole.

The model's code stays as it is, whether it scales, caps or shifts its logits. What it does to their rows is done to the
layer's input, and what it does to each element is noted, and done to each chunk. Any other use computes them after all.

A chunk is some classes of all rows. So each part of the weight's gradient comes from one matrix product, as without
chunks, and the number of chunks does not depend on the batch. torch's `linear_cross_entropy` is not used: it cannot cap
logits, came with 2.13, and gives a 16-bit model its loss in 16 bits.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise.engines import compat
from shardwise.engines.compat.subclasses import never_compiled, storageless
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.overrides import ForwardOverride
from shardwise.engines.options import Options
from shardwise.engines.sharding.proxy import Effect, Operation, Proxy
from shardwise.engines.sharding.shards import is_dtensor

_CASTS = frozenset(["to", "float", "double", "half", "bfloat16"])
_ELEMENTWISE = _CASTS | {"mul", "__rmul__", "div", "__truediv__", "add", "sub", "tanh", "sigmoid", "clamp"}
_RESHAPES = frozenset(["view", "reshape", "flatten", "contiguous"])
_NEED_MEMORY = frozenset(["register_hook", "retain_grad", "requires_grad_", "data_ptr", "untyped_storage"])

#: The layer's input, its weight, and its bias if it has one.
Factors = Sequence[Tensor]
Steps = tuple[Callable[[Tensor], Tensor], ...]


def output_layers(model: nn.Module) -> list[nn.Module]:
    """The plain linear layers in the head that a transformers model names, or else the model's last one."""
    modules: list[Any] = list(model.modules())
    named = (one.get_output_embeddings() for one in modules if hasattr(one, "get_output_embeddings"))
    head = next((one for one in named if one is not None), None)
    layers: list[nn.Module] = [one for one in (head or model).modules() if isinstance(one, nn.Linear)]
    return [
        one
        for one in (layers if head is not None else layers[-1:])
        if compat.runs_as(one, nn.Linear) and "forward" not in vars(one)
    ]


def defer_logits(model: nn.Module, options: Options) -> None:
    for layer in output_layers(model) if options.chunked_loss else ():
        Deferring(layer)


class Deferring(ForwardOverride):
    """The logits get copies of their factors, which no later edit, step or freeing of a unit can change."""

    @never_compiled
    def __call__(self, input: Tensor) -> Tensor:
        layer: Any = self.module
        # With fewer rows, the weight's copy would cost about what the logits do.
        is_large = layer.out_features > layer.in_features and 2 * input.numel() >= layer.in_features**2
        if not is_large or input.ndim < 2 or compat.in_transform():
            return self.__wrapped__(input)
        is_cast = torch.is_autocast_enabled(kind := input.device.type) and input.dtype != torch.float64
        dtype = torch.get_autocast_dtype(kind) if is_cast else None
        given = [one for one in (input, layer.weight, layer.bias) if one is not None]
        factors = [one.to(input.device, dtype, copy=True) for one in given]
        if any(map(is_dtensor, factors)):  # tensor parallelism has split the logits already
            return self.__wrapped__(input)
        classes = storageless(_Classes, factors[0].new_empty(()).expand(layer.out_features))
        classes.factors = factors
        return classes * input[..., :1]


class _Classes(Proxy):
    """Makes the logits as its product with the rows, so that what follows samples through torch's functions can."""

    factors: Factors

    @classmethod
    def compute(cls, operation: Operation) -> Any:
        classes = operation.args[0]
        return Logits.make(classes.factors, (), classes.dtype, None)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


class Logits(Proxy):
    """Those that derive from one call of the layer are a family. If one is computed all are, so that views share."""

    factors: Factors
    steps: Steps
    #: The call on an older member of the family that has made it.
    source: Operation | None
    family: list[weakref.ref["Logits"]]

    @staticmethod
    def make(factors: Factors, steps: Steps, dtype: torch.dtype, source: Operation | None) -> "Logits":
        logits, *linked = _Link.apply(steps, dtype, *factors)
        logits.factors, logits.steps, logits.source = linked, steps, source
        logits.family = [] if source is None else source.args[0].family
        logits.family.append(weakref.ref(logits))
        return logits

    def stand_in(self, effect: Effect) -> Tensor:
        if effect <= Effect.LOCATES:
            return self
        is_cut_off = self.requires_grad and not any(one.requires_grad for one in self.factors)
        if is_cut_off and "successor" not in vars(self):
            raise ShardwiseError(
                "An autograd function, such as a reentrant checkpoint, has returned logits that chunked_loss "
                "defers, and no gradient could pass through them. Use use_reentrant=False, or remove the option."
            )
        return vars(self).get("successor", self)

    def shortcut(self, operation: Operation) -> Any:
        return self._on_values(operation) if operation.name in _NEED_MEMORY else NotImplemented

    @classmethod
    def compute(cls, operation: Operation) -> Any:
        first = operation.args[0] if operation.args else None
        result = first._deferred(operation) if isinstance(first, cls) else NotImplemented
        return cls._on_values(operation) if result is NotImplemented else result

    def _deferred(self, operation: Operation) -> Any:
        name, (hidden, *weights) = operation.name, self.factors
        if operation.function is nn.functional.cross_entropy:
            return self._cross_entropy(*operation.args[1:], **operation.kwargs)
        if name == "__getitem__" and _spares_last(index := operation.args[1], self.ndim):
            return self.make([hidden[index], *weights], self.steps, self.dtype, operation)
        if len(operation.tensors) > 1:
            return NotImplemented
        step = functools.partial(_with_first, operation.function, operation.args[1:], operation.kwargs)
        if name in _RESHAPES:
            like = step(torch.empty(self.shape, dtype=self.dtype, device="meta"))
            if (like.shape[-1:], like.dtype) == (self.shape[-1:], self.dtype) and like.ndim > 1:
                rows = hidden.reshape(*like.shape[:-1], hidden.shape[-1])
                return self.make([rows, *weights], self.steps, self.dtype, operation)
        elif name in _ELEMENTWISE:
            like = step(hidden.new_empty(0, dtype=self.dtype))
            if like.device == self.device and like.is_floating_point():
                return self.make(self.factors, (*self.steps, step), like.dtype, operation)
        return NotImplemented

    @classmethod
    def _on_values(cls, operation: Operation) -> Any:
        for logits in operation.tensors:
            if isinstance(logits, cls) and "successor" not in vars(logits):
                logits._compute_family(operation.name)
        return operation.map(lambda one: vars(one)["successor"] if isinstance(one, cls) else one).run()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls._on_values(Operation(func, args, kwargs))

    def _compute_family(self, cause: str) -> None:
        if self.requires_grad:
            warnings.warn(
                f"chunked_loss saves no memory, because the logits are used whole, by `{cause}`. Only "
                "cross_entropy over class indices, after reshaping, scaling or capping, can do without them.",
                stacklevel=1,
            )
        for one in [member() for member in self.family]:
            if one is not None:
                with compat.outside_inference_mode(), torch.set_grad_enabled(one.requires_grad):
                    made = _values(*one.factors) if one.source is None else self._on_values(one.source)
                vars(one)["successor"] = made

    def _cross_entropy(
        self, target: Tensor, *, ignore_index: int, reduction: str, label_smoothing: float, **others: Any
    ) -> Any:
        is_plain = all(one is None for one in others.values()) and 0 <= label_smoothing <= 1
        if not is_plain or self.ndim != 2 or target.dtype != torch.int64 or target.shape != self.shape[:1]:
            return NotImplemented
        kind, is_ignored = self.device.type, target == ignore_index
        is_wide = torch.is_autocast_enabled(kind) and self.dtype != torch.float64
        with torch.autocast(kind, enabled=False):
            scores = _log_likelihoods(
                self.factors, self.steps, target.masked_fill(is_ignored, 0), label_smoothing
            )
            loss = nn.functional.nll_loss(scores, -is_ignored.long(), ignore_index=-1, reduction=reduction)
        return loss if is_wide else loss.to(self.dtype)


class _Link(torch.autograd.Function):
    """Gives the logits a node that backward runs whether it comes through them or through their factors.

    `fsdp` meets a unit at the nodes of its outputs, and an autograd function may send the logits a gradient.
    """

    @staticmethod
    def forward(ctx: Any, steps: Steps, dtype: torch.dtype, *factors: Tensor) -> tuple[Tensor, ...]:
        hidden, weight = factors[:2]
        like = torch.empty((), dtype=dtype, device=hidden.device).expand(*hidden.shape[:-1], len(weight))
        aliases = [one.detach() for one in factors]
        ctx.steps = steps
        ctx.save_for_backward(*factors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(a for a, one in zip(aliases, factors, strict=True) if not one.requires_grad)
        )
        return storageless(Logits, like), *aliases

    @staticmethod
    def backward(ctx: Any, of_logits: Tensor | None, *of_factors: Any) -> tuple[Any, ...]:
        if of_logits is None:
            return None, None, *of_factors
        _, pull_back = torch.func.vjp(functools.partial(_values, steps=ctx.steps), *ctx.saved_tensors)[:2]
        pairs = zip(pull_back(of_logits), of_factors, strict=True)
        return None, None, *(one if other is None else one + other for one, other in pairs)


def _values(*factors: Tensor, steps: Steps = ()) -> Tensor:
    with torch.autocast(factors[0].device.type, enabled=False):
        values = nn.functional.linear(*factors)
        for step in steps:
            values = step(values)
    return values


def _log_likelihoods(factors: Factors, steps: Steps, target: Tensor, smoothing: float) -> Tensor:
    """Of each row's target, as a column. A chunk's logits are as many as the layer's inputs."""
    hidden, *weights = factors
    width, classes = hidden.shape[1], len(weights[0])
    chunk, place = target[:, None] // width, target[:, None] % width
    wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))  # in which its gradient adds up

    def summary(number: int, wide: Tensor, *weights: Tensor) -> Tensor:
        logits = _values(wide.to(weights[0].dtype), *weights, steps=steps).to(wide.dtype)
        score = logits.gather(1, place * (chunk == number))
        parts = [logits.logsumexp(1, keepdim=True), score]
        return torch.stack([*parts, logits.sum(1, keepdim=True)] if smoothing else parts)

    summaries = [
        checkpoint(summary, number, wide, *parts, use_reentrant=False, preserve_rng_state=False)
        for number, parts in enumerate(zip(*(one.split(width) for one in weights), strict=True))
    ]
    totals, scores, *sums = torch.cat(summaries, 2).unbind()  # each (rows, chunks)
    score = scores.gather(1, chunk)
    if smoothing:
        score = torch.lerp(score, sums[0].sum(1, keepdim=True) / classes, smoothing)
    return score - totals.logsumexp(1, keepdim=True)


def _with_first(function: Any, others: Sequence[Any], kwargs: dict[str, Any], first: Tensor) -> Tensor:
    return function(first, *others, **kwargs)


def _spares_last(index: Any, ndim: int) -> bool:
    """Whether indexing leaves the last dimension as it is."""
    items = index if type(index) is tuple else (index,)
    if items and isinstance(items[-1], slice) and items[-1] == slice(None):
        return True
    is_simple = all(type(one) in (int, slice, Tensor) for one in items)
    return is_simple and sum(one.ndim if _is_mask(one) else 1 for one in items) < ndim


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)
