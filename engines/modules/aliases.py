"""Notices a tensor that shows a parameter's memory, and is left behind when `prepare` moves that parameter."""

import contextlib
import warnings
from collections.abc import Iterator

from torch import nn

from shardwise.engines import compat
from shardwise.engines.modules.replaced import current


@contextlib.contextmanager
def warning_of_stale_aliases(model: nn.Module) -> Iterator[None]:
    """Only warns, since an alias that is not used again does no harm."""
    aliased = [(name, one, one.data_ptr()) for name, one in model.named_parameters() if _has_alias(one)]
    yield
    for name, parameter, address in aliased:
        successor = current(parameter)
        if type(successor) is not nn.Parameter or successor.data_ptr() != address:
            warnings.warn(
                f"prepare has moved '{name}', and a tensor that shared its memory, as those of a state_dict do, "
                "no longer follows it. If it should, take it again after prepare.",
                stacklevel=1,
            )
            return


def _has_alias(parameter: nn.Parameter) -> bool:
    if type(parameter) is not nn.Parameter or parameter.is_meta or parameter.is_sparse:
        return False
    storage = parameter.untyped_storage()
    # A larger storage is that of a file, or of several parameters.
    return 0 < storage.nbytes() == parameter.nbytes and compat.tensors_on(storage) > 1
