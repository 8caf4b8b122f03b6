"""Verifies, while training runs, that the ranks hold the same weights and optimizer state.

Each step tells the other ranks, on a message that is sent anyway, the optimizer's settings, which tensors are
frozen, and which have been edited since the step before. Edited tensors are then compared by checksum. An edit through
`.data` moves no version counter, so everything is compared in the first steps, now and then, and before it is saved.

Checksums are summed over the ranks on the device. On a GPU, the sum is read one step later, when it has long
arrived.
"""

import dataclasses
import itertools
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.gradient_hooks import leaves_of, trainable_flags
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.sharding import mirrors
from shardwise.engines.sharding.checksums import checksum
from shardwise.engines.sharding.on_demand import is_gathered_copy
from shardwise.engines.sharding.shards import Shard, is_composite, is_dtensor, local
from shardwise.engines.training.binding import Binding
from shardwise.engines.training.prepared import Prepared
from shardwise.engines.training.update import stored_state

FIRST_STEPS = 3
#: Steps between comparisons of everything. With many tensors there are more, since each costs some kernels.
INTERVAL = 100

#: What schedulers change. An optimizer may keep other entries that depend on the tensors which it is shown.
_SETTINGS = ("lr", "momentum", "betas", "weight_decay")

_ACTIVITY = "comparing the ranks' weights"
_WEIGHT_CAUSE = (
    "It was probably loaded, initialised or edited on some ranks only, or from data or random numbers that "
    "differ by rank, as a forward may do. Make the same change on every rank, or use engine.load or engine.broadcast."
)
_STATE_CAUSE = (
    "It was probably loaded, reset or edited on some ranks only, or the ranks' gradients were edited "
    "differently. Make the same change on every rank, or use engine.load."
)
_STRANGER_CAUSE = (
    "It joined the model after prepare, so each rank has its own. Call engine.prepare(model, optimizer) with an "
    "optimizer that holds it, before its first forward."
)
_UNPREPARED = (
    "The loss depends on a parameter of shape {shape} that no prepared model or optimizer holds. It was the same on "
    "all ranks, and each has trained it on its own data. Pass its optimizer to engine.prepare too."
)


@dataclasses.dataclass
class _Subject:
    """A parameter, or an optimizer's state for it."""

    parameter: Tensor
    optimizer: Optimizer | None = None
    edited_here: bool = False

    @property
    def key(self) -> tuple[int, int]:
        return id(self.parameter), id(self.optimizer)


@dataclasses.dataclass
class _Announcement:
    """What a step tells the other ranks. The masks have a bit for each prepared parameter."""

    #: One rank's, and another's if any differ.
    settings: list[Any]
    edited_on_any: int
    edited_state: bool
    frozen_on_any: int
    #: A rank that lacks the parameter agrees with any other.
    frozen_on_all: int
    #: Whether some rank has taken sharded state from the optimizer and edited it, and whether one has taken none.
    edited_own_state: bool
    left_state_alone: bool

    def merge(self, other: "_Announcement") -> "_Announcement":
        others = [one for one in self.settings[1:] + other.settings if one != self.settings[0]]
        return _Announcement(
            self.settings[:1] + others[:1],
            self.edited_on_any | other.edited_on_any,
            self.edited_state or other.edited_state,
            self.frozen_on_any | other.frozen_on_any,
            self.frozen_on_all & other.frozen_on_all,
            self.edited_own_state or other.edited_own_state,
            self.left_state_alone or other.left_state_alone,
        )


class Agreement:
    """All ranks must call each method together, except `note_leaves`."""

    def __init__(self, parallelism: Parallelism, prepared: Prepared) -> None:
        self._parallelism, self._prepared = parallelism, prepared
        self._is_alone = parallelism.world.size == 1
        self._generation = -1
        self._parameters: list[Tensor] = []
        self._counted: list[Tensor] = []
        self._versions: list[int] = []
        #: The mask of the parameters that other pipeline stages hold.
        self._absent = 0
        self._loads: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._steps = 0
        self._compared_all_at = -1
        #: The first losses' parameters that the engine does not train, with their checksums at that time.
        self._unprepared: list[tuple[weakref.ref[Tensor], Tensor]] = []
        #: What has been warned of, and is compared no more.
        self._accepted: set[Any] = set()
        self._waiting: Callable[[], None] | None = None

    def announce(self, binding: Binding) -> Callable[[], None]:
        """Before an update. Call the result once the gradients are reduced: it raises if the ranks differ."""
        if self._is_alone:
            return lambda: None
        edited, optimizer = self._edited(), binding.optimizer
        state = own = binding.state_edits.since_step(optimizer)
        if self._loads.get(optimizer, 0) != binding.loads:
            state = set(map(id, binding.parameters))
        trainable = trainable_flags(self._parameters)
        frozen = 0 if all(trainable) else _mask(at for at, flag in enumerate(trainable) if not flag)
        was_used = getattr(optimizer.state, "was_used", False)
        report = _Announcement(
            settings=[_settings(binding)],
            edited_on_any=_mask(edited),
            edited_state=bool(state),
            frozen_on_any=frozen & ~self._absent,
            frozen_on_all=frozen | self._absent,
            edited_own_state=was_used and bool(own),
            left_state_alone=not was_used,
        )
        merged = self._parallelism.world.lockstep.carry("edits", report, _Announcement.merge)
        return lambda: self._check(binding, merged(), edited, state)

    def stepped(self, binding: Binding) -> None:
        if not self._is_alone:
            self._steps += 1
            self._versions = self._read_versions()
            steps = binding.state_edits.steps  # after those in which all of it is compared
            reconsider = steps < FIRST_STEPS or not steps % INTERVAL
            binding.state_edits.after_step(binding.optimizer, reconsider=reconsider)
            self._loads[binding.optimizer] = binding.loads

    def verify(self) -> None:
        """Compare everything, and wait for the result."""
        if self._is_alone:
            return
        mirrors.announce(self._parallelism.world.lockstep.carry)()
        self._parallelism.masters.absorb()
        self._compare_all(self._edited(), set())
        self._judge_waiting()

    def verify_newcomers(self, parameters: Sequence[Tensor]) -> None:
        """Parameters that are about to get rank 0's values must not have gradients from other values."""
        lockstep = self._parallelism.world.lockstep
        if not lockstep.same("adopting parameters", [(one.shape, one.requires_grad) for one in parameters]):
            raise ShardwiseError(
                "The ranks have added different parameters to an optimizer, or frozen different ones. "
                "Add the same on every rank."
            )
        used = lockstep.any("adopting parameters", [parameter.grad is not None for parameter in parameters])
        if any(used) and not self._is_alone:
            self._compare([_Subject(parameter) for parameter in itertools.compress(parameters, used)])
            self._judge_waiting()

    def note_leaves(self, loss: Tensor) -> None:
        """Such as a criterion's temperature, which another optimizer may train on each rank's own gradient."""
        if self._steps or self._is_alone or self._parallelism.splits_forward:
            return
        for leaf in leaves_of(loss):
            is_foreign = type(leaf) is nn.Parameter and not is_gathered_copy(leaf)
            is_foreign = is_foreign and leaf not in self._prepared.parameters
            if is_foreign and not any(leaf is known() for known, _ in self._unprepared):
                self._unprepared.append((weakref.ref(leaf), checksum(leaf)))

    def _unprepared_sums(self, held: Collection[Tensor]) -> list[tuple[Any, ...]]:
        """For each that is not `held`: its shape, and its checksum at first and now."""
        leaves = [(known(), first) for known, first in self._unprepared]
        return [
            (tuple(leaf.shape), first.item(), checksum(leaf).item())
            for leaf, first in leaves
            if leaf is not None and leaf not in held
        ]

    def _check(self, binding: Binding, report: _Announcement, edited: set[int], state: set[int]) -> None:
        self._judge_waiting()
        if len(report.settings) > 1:
            pairs = itertools.zip_longest(*report.settings, fillvalue="nothing more")
            first, other = next(pair for pair in pairs if pair[0] != pair[1])
            self._complain(
                "settings",
                f"The ranks' optimizers differ: one has {first}, and another {other}. Step schedulers on every "
                "rank, from values that all share such as engine.mean(loss), and load state on every rank.",
            )
        if disputed := report.frozen_on_any & ~report.frozen_on_all:
            name = self._prepared.describe(self._parameters[disputed.bit_length() - 1])
            self._complain(
                "frozen", f"Only some ranks have frozen {name}. Set requires_grad alike on all ranks."
            )
        is_due = self._steps < FIRST_STEPS or not self._steps % max(INTERVAL, len(self._parameters))
        if is_due and self._compared_all_at != self._steps:
            self._compared_all_at = self._steps
            self._compare_all(edited, state)
        elif report.edited_on_any or report.edited_state:
            places = [at for at in range(len(self._parameters)) if report.edited_on_any >> at & 1]
            subjects = [_Subject(self._parameters[at], None, at in edited) for at in places]
            subjects += [
                _Subject(p, binding.optimizer, id(p) in state)
                for p in binding.parameters
                if report.edited_state
            ]
            self._compare(subjects)
        if self._parallelism.device.type != "cuda":
            self._judge_waiting()
        if report.edited_own_state and report.left_state_alone:  # perhaps where no other rank has a part
            self._complain("state", f"Only some ranks have edited their optimizer state. {_STATE_CAUSE}")

    def _compare_all(self, edited: set[int], state: set[int]) -> None:
        prepared = self._prepared
        subjects = [_Subject(parameter, None, at in edited) for at, parameter in enumerate(self._parameters)]
        strangers = {
            name: parameter
            for model in prepared.models
            for name, parameter in model.named_parameters()
            if parameter not in prepared.parameters
        }
        unprepared = self._unprepared_sums({*prepared.parameters, *strangers.values()})
        ranks = self._parallelism.world.lockstep.gather(
            _ACTIVITY, ((len(subjects), list(strangers)), unprepared)
        )
        for copies in zip(*(sums for _, sums in ranks), strict=False):
            if len({one[:2] for one in copies}) == 1 < len(set(copies)):
                self._complain("unprepared", _UNPREPARED.format(shape=copies[0][0]))
        if any(structure != ranks[0][0] for structure, _ in ranks):
            self._complain("structure", "The ranks' models have gained different parameters since prepare. "
                           "Change the model alike on every rank.")  # fmt: skip
            return
        subjects += map(_Subject, strangers.values())
        subjects += [
            _Subject(p, optimizer, id(p) in state)
            for optimizer, one in prepared.bindings.items()
            for p in one.parameters
        ]
        self._compare(subjects)

    @torch.no_grad()
    def _compare(self, subjects: list[_Subject]) -> None:
        self._judge_waiting()
        subjects = [
            subject
            for subject in subjects
            if subject.key not in self._accepted and _has_values(subject.parameter)
        ]
        if not subjects:
            return
        device = self._parallelism.device
        nothing = torch.zeros((), dtype=torch.int64, device=device)
        counts, sums = [], []
        for subject in subjects:
            shard, tensors = self._held(subject)
            held = 0 if shard is None else shard.values.numel()
            counts.append([held, held * subject.edited_here, shard is not None and shard.primary])
            each = [
                checksum(one).to(device, non_blocking=True) * (2 * at + 1) for at, one in enumerate(tensors)
            ]
            sums.append(sum(each, nothing))
        counted, own = torch.tensor(counts, device="cpu").to(device, non_blocking=True), torch.stack(sums)
        table = torch.column_stack([counted, own, own * counted[:, 2]])
        self._parallelism.world.collectives().sum_(table)
        arrived = torch.cuda.Event() if table.is_cuda else None
        table = table.to("cpu", non_blocking=True)
        if arrived is not None:
            arrived.record()

        def judge() -> None:
            if arrived is not None:
                arrived.synchronize()
            for subject, row in zip(subjects, table.tolist(), strict=True):
                self._judge(subject, *row)

        self._waiting = judge

    def _held(self, subject: _Subject) -> tuple[Shard | None, list[Tensor]]:
        parallelism, parameter = self._parallelism, subject.parameter
        if subject.optimizer is not None:
            shard, entry = (
                parallelism.state_shard(parameter),
                stored_state(subject.optimizer).get(parameter, {}),
            )
            leaves = compat.tree_leaves([entry[name] for name in sorted(entry, key=str)])
            leaves = [part for leaf in leaves for part in _plain_parts(leaf)]
            return shard, [leaf for leaf in leaves if isinstance(leaf, Tensor)] if shard else []
        if parameter in self._prepared.parameters:
            shard, history = parallelism.replica(parameter)
        else:
            is_plain = not (is_dtensor(parameter) or parameter.is_meta)
            shard, history = (
                Shard(parameter.detach(), parallelism.world.rank == 0) if is_plain else None,
                None,
            )
        return shard, [] if shard is None else [shard.values] if history is None else [shard.values, history]

    def _judge_waiting(self) -> None:
        judge, self._waiting = self._waiting, None
        if judge is not None:
            judge()

    def _judge(
        self, subject: _Subject, held: int, edited: int, pieces: int, total: int, primary: int
    ) -> None:
        """With k copies of each element, the checksums of all ranks add up to k times those of the primary ones."""
        parameter = subject.parameter
        copies = held // parameter.numel() if held else 0
        is_partly_edited = pieces > 1 and 0 < edited < held
        if (total - copies * primary) % 2**64 == 0 and not is_partly_edited:
            return
        name = self._prepared.describe(parameter)
        if subject.optimizer is not None:
            if _Subject(parameter).key in self._accepted:  # weight decay passes the difference on
                self._accepted.add(subject.key)
                return
            text = f"The ranks' optimizer state for {name} differs. {_STATE_CAUSE}"
        elif is_partly_edited:
            text = f"Only some ranks have edited their shards of {name}. {_WEIGHT_CAUSE}"
        else:
            cause = _WEIGHT_CAUSE if parameter in self._prepared.parameters else _STRANGER_CAUSE
            text = f"The ranks' copies of {name} differ. {cause}"
        self._complain(subject.key, text)

    def _complain(self, key: Any, text: str) -> None:
        if self._parallelism.options.on_drift == "raise":
            raise ShardwiseError(f"{text} If the ranks differ on purpose, set on_drift='warn'.")
        if key not in self._accepted:
            self._accepted.add(key)
            warnings.warn(text, stacklevel=1)

    def _edited(self) -> set[int]:
        """The positions of the parameters whose counters have moved since the last step."""
        if self._generation != self._prepared.generation:
            self._generation, self._parameters = self._prepared.generation, list(self._prepared.parameters)
            # An edit of a DTensor moves its own counter, and a write to its shard moves that of the shard.
            self._counted = [*self._parameters, *(local(p) for p in self._parameters if is_dtensor(p))]
            self._versions = self._read_versions()
            self._absent = _mask(at for at, one in enumerate(self._parameters) if one.is_meta)
        now = self._read_versions()
        if now == self._versions:
            return set()
        places = [
            *range(len(self._parameters)),
            *(at for at, p in enumerate(self._parameters) if is_dtensor(p)),
        ]
        return {at for at, old, new in zip(places, self._versions, now, strict=True) if old != new}

    def _read_versions(self) -> list[int]:
        return compat.versions(self._counted)


def _mask(places: Iterable[int]) -> int:
    return sum(1 << place for place in places)


def _has_values(parameter: Tensor) -> bool:
    return not nn.parameter.is_lazy(parameter) and parameter.numel() > 0


def _settings(binding: Binding) -> list[str]:
    lines = [f"loaded a state_dict {binding.loads} times"]
    for index, group in enumerate(binding.optimizer.param_groups):
        lines.append(f"{len(group['params'])} parameters in group {index}")
        for name in _SETTINGS:
            values: Any = group[name] if isinstance(group.get(name), tuple | list) else [group.get(name)]
            if all(isinstance(value, int | float) for value in values):  # a tensor's value is not read
                lines.append(f"{name}={', '.join(repr(float(value)) for value in values)} in group {index}")
    return lines


def _plain_parts(value: Any) -> list[Any]:
    """A tensor subclass, such as quantized state, is compared by the tensors that it consists of."""
    if not is_composite(value):
        return [value]
    return [part for name in value.__tensor_flatten__()[0] for part in _plain_parts(getattr(value, name))]
