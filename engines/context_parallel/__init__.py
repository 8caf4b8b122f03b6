"""Context parallelism: the ranks of a group get one batch, and each computes a slice of every sequence.

A `Sliced` tensor holds this rank's positions and shows the whole shape, so a model computes its positions, masks
and shifted labels as it would alone. An operation that is known to treat each position by itself runs on the
slice. Attention gathers the keys and values. Any other operation gathers its tensors, and so is right.

Every rank of the group backpropagates the whole loss, and the backward of a gather sums the ranks' gradients. So
the mean of the ranks' gradients, which the reducer takes anyway, is one process's.
"""

from shardwise.engines.context_parallel.entries import ContextParallel

__all__ = ["ContextParallel"]
