"""The options that prescribe the update, as DeepSpeed's file does: clipping, skipping, the optimizer, the schedule.

What a program leaves out, the step does for it. What it does otherwise is refused.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise.engines.errors import ConfigError
from shardwise.engines.options import Options
from shardwise.engines.training.gradients import OwnedGradients

#: In each of the optimizer's groups, and so in its checkpoint: the steps taken, the first rate, and the last.
#: None says that the host follows the schedule itself.
PROGRESS = "scheduled"
_SCHEDULES = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")


class Prescription:
    def __init__(self, options: Options, gradients: OwnedGradients) -> None:
        self._options, self._gradients = options, gradients
        #: The parameters that the program has clipped in this step.
        self._clipped: set[Tensor] = set()

    def check(self, optimizer: Optimizer) -> None:
        """A program that has several groups may set some apart, as it does for weight decay."""
        wanted = {key: value for key, value in (self._options.optimizer or {}).items() if value != "auto"}
        groups, name = optimizer.param_groups, type(optimizer).__name__
        if "adam" in name.lower() and not any(group.get("weight_decay") for group in groups):
            name += "W"  # without decay the two are one
        elif name.endswith("AdamW") or groups[0].get("decoupled_weight_decay"):
            name = "AdamW" if wanted.get("type") != "Adam" else "decoupled"
        if str(kind := wanted.pop("type", "")).lower() not in name.lower():
            raise _contradiction("optimizer", kind, type(optimizer).__name__)
        for key, value in wanted.items():
            found = [group.get(f"initial_{key}", group.get(key)) for group in groups]
            is_scheduled = key == "lr" and self._options.scheduler is not None and PROGRESS in groups[0]
            if not is_scheduled and value not in [
                list(one) if isinstance(one, tuple) else one for one in found
            ]:
                raise _contradiction("optimizer", f"{key}={value}", f"{key}={found[0]}")

    def note_clipping(self, parameters: Sequence[Tensor], max_norm: float) -> None:
        if math.isfinite(max_norm) and (wanted := self._options.clip_norm) is not None:
            if wanted not in ("default", max_norm):
                raise _contradiction("clip_norm", wanted, max_norm)
            self._clipped.update(parameters)

    def allows_update(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> bool:
        """All ranks must call, with reduced gradients. It clips them and sets the rate, unless it skips the step."""
        options, limit = self._options, math.inf
        if options.clip_norm is not None and self._clipped.isdisjoint(parameters):
            limit = 1.0 if options.clip_norm == "default" else options.clip_norm
        self._clipped.difference_update(parameters if self._clipped else ())  # hashing a tensor runs Python
        if limit < math.inf or options.skip_nonfinite:
            norm = self._gradients.clip_norm(parameters, limit, 2.0)
            if options.skip_nonfinite and not norm.isfinite():
                return False
        for group in optimizer.param_groups if options.scheduler is not None else ():
            if progress := group.setdefault(PROGRESS, (0, group["lr"], group["lr"])):
                steps, first, last = progress
                if "initial_lr" in group or group["lr"] != last:
                    raise _contradiction(
                        "scheduler", (options.scheduler or {}).get("type"), "a schedule of its own"
                    )
                group["lr"] = scheduled_rate(options.scheduler or {}, first, steps)
                group[PROGRESS] = steps, first, group["lr"]
        return True

    def stepped(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            if progress := group.get(PROGRESS):
                group[PROGRESS] = progress[0] + 1, *progress[1:]


def scheduled_rate(schedule: Mapping[str, Any], first: float, steps: int) -> float:
    """The rate after `steps` steps, for an optimizer built with `first`. DeepSpeed's schedules lag by one step."""
    if (kind := schedule.get("type")) not in _SCHEDULES:
        raise ConfigError(
            f"The engine follows {', '.join(_SCHEDULES)}, not the scheduler {kind}. "
            "Build it in the program, and set engine.scheduler=null."
        )
    defaults: dict[str, Any] = {
        "warmup_num_steps": 1000,
        "warmup_min_lr": 0.0,
        "warmup_min_ratio": 0.0,
        "cos_min_ratio": 1e-4,
    }
    defaults |= (
        {"warmup_max_lr": first} if kind == "WarmupLR" else {"warmup_max_lr": 1e-3, "total_num_steps": "auto"}
    )
    given = defaults | dict(schedule)
    if unknown := [key for key, value in given.items() if value == "auto"]:
        raise ConfigError(
            f"The scheduler needs a number for {unknown[0]}, as in engine.scheduler.{unknown[0]}=100."
        )
    done, warmup = steps - 1, max(2, given["warmup_num_steps"])
    rest = max(1, given.get("total_num_steps", 0) - warmup)
    if done < warmup:
        is_linear = given.get("warmup_type") == "linear"
        share = 0.0 if done < 0 else done / warmup if is_linear else math.log(done + 1, warmup)
    elif kind == "WarmupCosineLR":
        share = (1 + math.cos(math.pi * min(1.0, (done - warmup + 1) / rest))) / 2
    else:
        share = 1.0 if kind == "WarmupLR" else max(0.0, (given["total_num_steps"] - done) / rest)
    if kind != "WarmupCosineLR":
        return given["warmup_min_lr"] + (given["warmup_max_lr"] - given["warmup_min_lr"]) * share
    least = given["warmup_min_ratio" if done < warmup else "cos_min_ratio"]
    return first * (least + (1 - least) * share) if done >= 0 else 0.0


def _contradiction(option: str, wanted: object, found: object) -> ConfigError:
    key = "gradient_clipping" if option == "clip_norm" else option
    return ConfigError(
        f"The engine's '{option}', which is '{key}' in DeepSpeed's file, asks for {wanted}, and the program has "
        f"{found}. Make them agree, or let the program decide with the override engine.{option}=null."
    )
