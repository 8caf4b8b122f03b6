"""Gathers a unit on the CPU straight into its parameters.

FSDP2 copies the shards into one buffer, gathers that, and copies the parameters out of it. A GPU hides those
copies behind its other work. A CPU cannot, and they cost it more than the collective.
"""

import torch
from torch import Tensor

from shardwise.engines.collectives import Finish
from shardwise.engines.compat.fsdp import FsdpInternals
from shardwise.engines.fsdp.traffic import Traffic

#: Smaller parameters are packed together, which is cheaper than a collective for each.
IN_PLACE_BYTES = 512 * 2**10


@torch.no_grad()
def start_gather(internals: FsdpInternals, traffic: Traffic) -> Finish:
    """Once finished, the unit is gathered."""
    ranks = traffic.shards
    finishes, small = [], {}
    for index, shard in enumerate(internals.padded_shards()):
        if shard.nbytes * ranks.size < IN_PLACE_BYTES:
            small[index] = shard
            continue
        rows = internals.allocate_gathered(index, shard, ranks.size)
        rows[ranks.rank].copy_(shard)
        finishes.append(ranks.start_all_gather(rows.view(-1), [shard.numel()] * ranks.size))
    if small:
        finishes.append(_start_packed(small, internals, traffic))

    def finish() -> None:
        for one in finishes:
            one()
        internals.mark_gathered()

    return finish


def _start_packed(shards: dict[int, Tensor], internals: FsdpInternals, traffic: Traffic) -> Finish:
    ranks, pieces = traffic.shards, list(shards.values())
    lengths = [piece.numel() for piece in pieces]
    rows = traffic.scratch.take(sum(lengths) * ranks.size, pieces[0].dtype).view(ranks.size, -1)
    torch.cat(pieces, out=rows[ranks.rank])
    arrive = ranks.start_all_gather(rows.view(-1), [sum(lengths)] * ranks.size)

    def finish() -> None:
        arrive()
        wholes = [internals.allocate_gathered(index, shard, ranks.size) for index, shard in shards.items()]
        torch.split_with_sizes_copy(rows, lengths, 1, out=wholes)

    return finish
