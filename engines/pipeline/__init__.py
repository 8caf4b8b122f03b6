"""`pipeline`: each rank holds some of the layers, and microbatches flow through them."""

from shardwise.engines.pipeline.parallelism import Pipeline

__all__ = ["Pipeline"]
