"""Makes the ranks' batches one batch.

What comes from a prepared loader, or enters a prepared model, is *rows*. A reduction over rows is *partial*: it
covers this rank's samples only. The program gets its own rank's values, so what is only logged costs nothing, and
what it computes from a partial value is recorded on a tape. When such a value reaches a loss, a module or a
buffer, the ranks complete the reductions and the tape is run again on the whole batch's values.
"""

from shardwise.engines.batch.batches import Batches
from shardwise.engines.batch.chunks import Chunks, Scale
from shardwise.engines.batch.labels import Epoch, Share
from shardwise.engines.batch.microbatches import Microbatch
from shardwise.engines.batch.watcher import is_watching

__all__ = ["Batches", "Chunks", "Epoch", "Microbatch", "Scale", "Share", "is_watching"]
