"""Notices gradients that user code has changed while they carried the fp16 loss scale.

Clipping such a gradient, or adding an unscaled one to it, gives other weights in silence. Zeroing it, or
dividing it by a count, gives the right ones. The two are told apart by each gradient's norm, which is taken
whenever the engine hands the gradients back to the user and again when it next works on them.
"""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise.engines import compat
from shardwise.engines.modules.gradient_hooks import after_accumulation

#: A factor passes if it or its inverse is a whole number up to this. A clipping factor all but never is.
_LARGEST_COUNT = 256


class ScaleGuard:
    """`scaled` gives the parameters whose gradients carry the scale, with this rank's part of each, if any."""

    def __init__(
        self, scaled: Callable[[], dict[Tensor, Tensor | None]], carries: Callable[[Tensor], bool]
    ) -> None:
        self._scaled, self._carries = scaled, carries
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._is_engines_turn = False
        self._norms: dict[Tensor, Tensor] = {}
        #: Parameters, and on the device whether each was edited.
        self._findings: list[tuple[list[Tensor], Tensor]] = []
        self._added_to: Tensor | None = None

    def watch(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter not in self._hooks and parameter.is_floating_point() and not parameter.is_meta:
                self._hooks[parameter] = after_accumulation(parameter, self._on_gradient)

    def unwatch(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            self._norms.pop(parameter, None)
            if parameter in self._hooks:
                self._hooks.pop(parameter).remove()

    @contextlib.contextmanager
    def engines_turn(self) -> Iterator[None]:
        """Around everything of the engine's that changes scaled gradients."""
        if self._is_engines_turn:
            yield
            return
        self._compare()
        self._is_engines_turn = True
        try:
            yield
        finally:
            self._is_engines_turn = False
            self._norms = self._measure()

    def take_finding(self) -> tuple[Tensor, str] | None:
        """A parameter whose gradient cannot be unscaled, and what happened to it. This waits for the device."""
        findings, added_to, self._findings, self._added_to = self._findings, self._added_to, [], None
        if added_to is not None:
            return added_to, "A plain backward() gave an unscaled gradient to {}. Use engine.backward(loss)."
        for parameters, edited in findings:
            if True in (flags := edited.tolist()):
                return parameters[flags.index(True)], (
                    "The gradient of {} was edited or assigned. Call engine.unscale(optimizer) before you change "
                    "gradients, or clip with engine.clip_grad_norm."
                )
        return None

    def _on_gradient(self, parameter: Tensor) -> None:
        if not self._is_engines_turn and self._carries(parameter):
            self._added_to = parameter

    def _compare(self) -> None:
        by_device = collections.defaultdict(list)
        for parameter, norm in self._measure().items():
            before = self._norms.get(parameter)
            by_device[norm.device].append(
                (parameter, norm, torch.zeros_like(norm) if before is None else before)
            )
        for entries in by_device.values():
            parameters, norms, earlier = zip(*entries, strict=True)
            now, before = torch.stack(norms), torch.stack(earlier)
            count = torch.maximum(now / before, before / now)
            is_whole = ((count - count.round()).abs() <= 1e-5 * count) & (count <= _LARGEST_COUNT + 0.5)
            self._findings.append((list(parameters), ~(is_whole | (now == 0) | ~(before + now).isfinite())))

    @torch.no_grad()
    def _measure(self) -> dict[Tensor, Tensor]:
        alike: dict[tuple[torch.device, torch.dtype], dict[Tensor, Tensor]] = collections.defaultdict(dict)
        for parameter, gradient in self._scaled().items():
            if gradient is not None and gradient.is_floating_point():
                values = gradient.coalesce().values() if gradient.is_sparse else gradient
                if values.numel():
                    alike[values.device, values.dtype][parameter] = values
        norms: dict[Tensor, Tensor] = {}
        for (_, dtype), gradients in alike.items():
            each = compat.foreach_norm(
                list(gradients.values()), 1, dtype=torch.promote_types(dtype, torch.float32)
            )
            norms.update(zip(gradients, each, strict=True))
        return norms
