"""The 8- and 4-bit optimizers of bitsandbytes and torchao.

Their state is quantized in blocks, so they get whole tensors as any optimizer that is not elementwise does. Only
bitsandbytes needs more: it keeps settings outside the optimizer, and loads a state_dict without torch's hooks.
"""

import contextlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from shardwise.engines.modules.adapters import is_instance


def is_bitsandbytes(optimizer: Optimizer) -> bool:
    return is_instance(optimizer, "bitsandbytes.optim.optimizer", "Optimizer8bit")


def is_low_bit(optimizer: Optimizer) -> bool:
    """Whether its step is one of those libraries', which update each tensor by itself."""
    module = getattr(inspect.unwrap(type(optimizer).step), "__module__", "")
    return module.startswith(("bitsandbytes.optim.", "torchao.optim.adam"))


@contextlib.contextmanager
def own_settings(optimizer: Any) -> Iterator[None]:
    """Enter while the groups hold the model's parameters. Inside, their settings follow them as their state does.

    bitsandbytes files settings, such as 32 bits for an embedding, in a table for the whole process, by a parameter's
    `id` and by its position. A rank that is shown only some tensors would apply them to others, or to none.
    """
    if not is_bitsandbytes(optimizer):
        yield
        return
    if not optimizer.initialized:
        optimizer.check_overrides()
    manager, by_id = optimizer.mng, {}
    for number, group in enumerate(optimizer.param_groups):
        for at, parameter in enumerate(group["params"]):
            found = manager.index2config.get((number, at), {}) | manager.pid2config.get(id(parameter), {})
            by_id.update({id(parameter): found} if found else {})
    optimizer.mng = types.SimpleNamespace(pid2config=by_id, index2config={}, module_weight_config_triple=[])
    optimizer.settings_by_id = by_id  # among its own tables, where `rekey` finds it
    try:
        yield
    finally:
        optimizer.mng = manager
        del optimizer.settings_by_id
