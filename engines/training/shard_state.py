"""Keeps one rank's `optimizer.state_dict()` from passing for the whole, also in an optimizer that is not ours.

Under a sharding engine the first parameter group of that dict says whose shard it is. torch copies the group
into whatever optimizer loads it, so the mark arrives there too.
"""

import functools
import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise.engines.errors import ShardwiseError

#: The key under which `optimizer.state_dict()` says whose shard it is.
SHARD_KEY = "shardwise_shard"


class OneRanksGroup(dict[str, Any]):
    """A saved group that notices when torch's `load_state_dict` gives it real parameters."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params" and SHARD_KEY in self and any(isinstance(one, Tensor) for one in value):
            if not (dist.is_initialized() or {"RANK", "SLURM_PROCID"} & os.environ.keys()):
                raise only_a_shard(self[SHARD_KEY])
            _guard_plain_steps()  # each rank may be loading its own, which `prepare` will check
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def let_torch_load_marks() -> None:
    torch.serialization.add_safe_globals([OneRanksGroup])


def mark(saved: dict[str, Any], shard: str) -> None:
    saved["param_groups"][0] = OneRanksGroup(saved["param_groups"][0] | {SHARD_KEY: shard})


def unmarked(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The state_dict without what says whose shard it is."""
    groups = [{key: one[key] for key in one if key != SHARD_KEY} for one in saved["param_groups"]]
    return {key: saved[key] for key in saved if key != SHARD_KEY} | {"param_groups": groups}


def loaded_shard(optimizer: Optimizer) -> str | None:
    """Whose shard the optimizer loaded before it was prepared."""
    return optimizer.param_groups[0].get(SHARD_KEY) if optimizer.param_groups else None


def only_a_shard(shard: str) -> ShardwiseError:
    return ShardwiseError(
        f"This optimizer state is only the shard of {shard}, and cannot stand for another or for the whole. "
        "Save with engine.save(...) or engine.full_optimizer_state_dict(optimizer)."
    )


def refuse_plain_step(optimizer: Optimizer, *_: object) -> None:
    """A step hook for the optimizers that no engine has prepared."""
    if (shard := loaded_shard(optimizer)) is not None:
        raise only_a_shard(shard)


@functools.cache
def _guard_plain_steps() -> None:
    register_optimizer_step_pre_hook(refuse_plain_step)
