"""The modules and parameters that a model has lost since `prepare`, such as a head that the program replaced.

They are still sharded, narrowed and hooked, and the program may still hold them. So `release` puts them back into the
model while it works, and all that walks through the model finds them.
"""

import contextlib
from collections.abc import Iterable, Iterator

from torch import nn

from shardwise.engines import compat
from shardwise.engines.modules.replaced import current


class Members:
    """What a model holds when it is prepared."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._modules, self._parameters = model, list(model.modules()), list(model.parameters())

    @contextlib.contextmanager
    def reunited(self, others: Iterable[nn.Module]) -> Iterator[None]:
        """The model holds again what it has lost, unless that has moved to one of the other models."""
        theirs = _parts(nn.ModuleList(others))
        held = theirs | _parts(self._model)
        departed = nn.ModuleList(
            one for one in self._modules if one not in held and theirs.isdisjoint(_parts(one))
        )
        loose = [one for one in map(current, self._parameters) if one not in held]
        compat.own_parameters(departed).update({f"lost{index}": one for index, one in enumerate(loose)})
        with contextlib.ExitStack() as undo:
            if loose or len(departed):
                self._model.add_module("_departed", departed)
                undo.callback(nn.Module.__delattr__, self._model, "_departed")
            yield


def _parts(module: nn.Module) -> set[object]:
    return {*module.modules(), *module.parameters()}
