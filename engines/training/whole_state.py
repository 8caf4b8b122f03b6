"""What `optimizer.state` is between steps, where each rank stores only a part of it.

Looking a parameter up gives its whole state, with tensors that are gathered on demand. Iterating gives what this
rank stores, as `optimizer.state_dict()` does. Inside its own step the optimizer has the stored dict.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.parallelism import Parallelism, join_boxes
from shardwise.engines.sharding.checksums import checksum
from shardwise.engines.sharding.gradient import GradientPieces, ShardedGradient
from shardwise.engines.sharding.on_demand import Gathered, GatheredOnDemand, whole_copy
from shardwise.engines.sharding.shards import Shard
from shardwise.engines.training.state import Part, local_state, on_cpu, optimizer_parts, state_part
from shardwise.engines.training.update import parameters_of, stored_state

_ACTIVITY = "using optimizer.state[parameter]"


class WholeState(MutableMapping[Any, Any]):
    """All ranks must make it together. They must look up together too, unless each has a part of that parameter."""

    def __init__(self, optimizer: Optimizer, parallelism: Parallelism) -> None:
        self.optimizer, self.parallelism = optimizer, parallelism
        self.stored: dict[Any, Any] = {}
        #: Whether the program has reached for it since the last step.
        self.was_used = False
        parameters = parameters_of(optimizer)
        lacks = [parallelism.state_shard(parameter) is None for parameter in parameters]
        #: Whether some rank has no part of a parameter's state, and so has to be told what it consists of.
        self.is_lacking: dict[Tensor, bool] = dict(
            zip(parameters, parallelism.world.lockstep.any("prepare", lacks), strict=True)
        )
        self._outlines: dict[Tensor, dict[str, Any]] | None = None
        self.show()

    def show(self) -> None:
        """Take the place of the optimizer's dict, which has changed or is new."""
        self.stored, self._outlines = stored_state(self.optimizer), None
        self.was_used = False
        vars(self.optimizer)["state"] = self

    def hide(self) -> None:
        if self.optimizer.state is self:
            vars(self.optimizer)["state"] = self.stored

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        self.hide()
        try:
            yield
        finally:
            self.show()

    def _outline(self, parameter: Tensor) -> dict[str, Any]:
        """Its state as the ranks that hold it describe it. The first call after a step asks them."""
        if self._outlines is None:
            own = {
                key: _outline(part) for key, part in optimizer_parts(self.optimizer, self.parallelism).items()
            }
            parameters, self._outlines = parameters_of(self.optimizer), {}
            for listed in self.parallelism.world.lockstep.gather(_ACTIVITY, own):
                for (index, name), value in listed.items():
                    self._outlines.setdefault(parameters[index], {}).setdefault(name, value)
        return self._outlines.setdefault(parameter, {})

    def __getitem__(self, key: Any) -> Any:
        if not self._is_parameter(key):
            return self._used[key]
        outline = self._outline(key) if self.is_lacking[key] else {}
        entry, has_part = self._used.get(key, {}), self.parallelism.state_shard(key) is not None
        return _WholeEntry(self, key, entry if has_part else outline)

    def __contains__(self, key: object) -> bool:
        return bool(self[key]) if self._is_parameter(key) else key in self.stored

    def get(self, key: Any, default: Any = None) -> Any:
        return (self[key] or default) if self._is_parameter(key) else self.stored.get(key, default)

    def __setitem__(self, key: Any, entry: Any) -> None:
        if not self._is_parameter(key):
            self.stored[key] = entry
            return
        if not (isinstance(entry, _WholeEntry) and entry.parameter is key):
            values, entry = entry, _WholeEntry(self, key, {})
            entry.update(values)
        self.was_used = True
        if self.parallelism.state_shard(key) is not None:
            self.stored[key] = entry.held
        elif self._outlines is not None:
            self._outlines[key] = entry.held

    def __delitem__(self, key: Any) -> None:
        self._used.pop(key, None)
        if self._outlines is not None:
            self._outlines.pop(key, None)

    def clear(self) -> None:
        self._used.clear()
        self._outlines = None

    def __iter__(self) -> Iterator[Any]:
        return iter(self._used)

    def __len__(self) -> int:
        return len(self.stored)

    def items(self) -> Any:
        return self._used.items()

    def values(self) -> Any:
        return self._used.values()

    def __repr__(self) -> str:
        return repr(self.stored)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.stored.__reduce_ex__(protocol)

    @property
    def _used(self) -> dict[Any, Any]:
        self.was_used = True
        return self.stored

    def _is_parameter(self, key: object) -> bool:
        return isinstance(key, Tensor) and key in self.is_lacking


class _WholeEntry(MutableMapping[str, Any]):
    """One parameter's state. `held` is this rank's part of it, or on a rank that has none, its outline."""

    def __init__(self, state: WholeState, parameter: Tensor, held: dict[str, Any]) -> None:
        self._state, self.parameter, self.held = state, parameter, held
        self._shard = state.parallelism.state_shard(parameter)

    def __getitem__(self, name: str) -> Any:
        value, shard, parallelism = self.held[name], self._shard, self._state.parallelism
        part = value if shard is None else state_part(self.parameter, shard, value)
        if not isinstance(part, Part) or not part.shape:
            return value
        if not self._state.is_lacking[self.parameter] and part.shape == value.shape:
            return value
        like = torch.empty((), dtype=part.dtype, device=parallelism.device).expand(part.shape)
        gather = _StateGatherer(parallelism, self.parameter, part)
        return ShardedGradient(like, GradientPieces(gather, None if shard is None else value, is_sum=False))

    def __setitem__(self, name: str, value: Any) -> None:
        shard, pieces = self._shard, value.pieces if isinstance(value, ShardedGradient) else None
        if pieces and isinstance(pieces.gather, _StateGatherer) and pieces.gather.parameter is self.parameter:
            self.held[name] = pieces.gather.part if shard is None else pieces.reduced
        else:
            value = whole_copy(value) if isinstance(value, GatheredOnDemand) else value
            if shard is None:
                self.held[name] = _outline(state_part(self.parameter, Shard(self.parameter, False), value))
            else:
                self.held[name] = local_state(self.parameter, shard, {name: value})[name]
        if shard is not None:
            self._state.stored.setdefault(self.parameter, self.held)

    def __delitem__(self, name: str) -> None:
        del self.held[name]

    def __contains__(self, name: object) -> bool:
        return name in self.held

    def __iter__(self) -> Iterator[str]:
        return iter(self.held)

    def __len__(self) -> int:
        return len(self.held)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)


@dataclasses.dataclass
class _StateGatherer:
    parallelism: Parallelism
    parameter: Tensor
    part: Part

    def __call__(self, _: GradientPieces) -> Gathered:
        part = self.part
        whole = join_boxes(
            self.parallelism, part.boxes if part.primary else [], part.shape, part.dtype, _ACTIVITY
        )
        return Gathered(whole, self._write_back, self._agree)

    def _write_back(self, whole: Tensor) -> None:
        for box in self.part.boxes:
            box.values.data.copy_(box.within(whole))  # which the drift check does not take for an edit

    def _agree(self, whole: Tensor) -> None:
        is_same = self.parallelism.world.lockstep.same(_ACTIVITY, checksum(whole).item())
        if not is_same and self.parallelism.options.on_drift == "raise":
            raise ShardwiseError(
                f"The ranks wrote different values to optimizer state of shape {tuple(whole.shape)}, of which each "
                "holds a shard. Write the same on all, or set on_drift='warn' if they differ on purpose."
            )


def _outline(part: Any) -> Any:
    """A tensor's shape and dtype, and all of any other value."""
    if not isinstance(part, Part):
        return on_cpu(part)
    return dataclasses.replace(part, boxes=[]) if part.shape else on_cpu(part.boxes[0].values.reshape(()))
