"""Places a model for `master_weights` one module at a time, so that no device ever holds all of it in fp32.

Which rank will have which master is not known yet. So each keeps an even part of every weight's exact values, and
`Masters.cut` gathers them again, one weight at a time.
"""

import functools

import torch
from torch import Tensor, nn

from shardwise.engines.collectives.base import even_sizes, segments
from shardwise.engines.modules.masters import Masters, narrowed
from shardwise.engines.modules.placement import materialise, start_from_rank_zero, tensors_of
from shardwise.engines.options import Options
from shardwise.engines.precision import DTYPES
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.observer import Observer
from shardwise.engines.sharding.proxy import Operation


def place_narrowed(model: nn.Module, world: World, options: Options, masters: Masters) -> None:
    """As `place`, followed by `masters.narrow` of the weights that lose bits."""
    narrow, exact = DTYPES[options.precision], dict[Tensor, _Spread]()
    home = torch.device("cpu") if getattr(options, "cpu_offload", False) else world.device
    cast = {one for one in narrowed(model, options) if one.dtype != narrow and one not in masters.narrowed}
    for module in materialise(model, world, Observer(functools.partial(_widen, exact))):
        for parameter in [one for one in module.parameters() if one in cast and one not in exact]:
            start_from_rank_zero([parameter], world)
            exact[parameter] = _Spread(parameter.data, world, home)
            parameter.data = parameter.data.to(narrow)
    start_from_rank_zero([one for one in tensors_of(model) if one not in exact], world)
    for one, spread in exact.items():
        masters.add(one, spread.dtype, spread.gather)
    model.to(world.device)


class _Spread:
    """A tensor of which each rank keeps a part."""

    def __init__(self, whole: Tensor, world: World, home: torch.device) -> None:
        self.dtype, self._shape, self._ranks = whole.dtype, whole.shape, world.collectives()
        self._sizes = even_sizes(whole.numel(), self._ranks.size)
        self._own = segments(whole.reshape(-1), self._sizes)[self._ranks.rank].to(home, copy=True)

    def gather(self) -> Tensor:
        """All ranks must call."""
        flat = torch.empty(sum(self._sizes), dtype=self.dtype, device=self._ranks.device)
        segments(flat, self._sizes)[self._ranks.rank].copy_(self._own)
        if flat.numel():
            self._ranks.start_all_gather(flat, self._sizes)()
        return flat.view(self._shape)


def _widen(exact: dict[Tensor, _Spread], operation: Operation) -> None:
    """An initialiser may come back to the weights of its module's children, and must find them as they were."""
    for tensor in operation.tensors:
        if (spread := exact.pop(tensor, None)) is not None:
            tensor.data = torch.empty_like(tensor, dtype=spread.dtype).copy_(spread.gather())
