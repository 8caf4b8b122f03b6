"""`fsdp`: parameters, gradients and optimizer state are all sharded, by torch's `fully_shard`."""

from shardwise.engines.fsdp.parallelism import FullySharded

__all__ = ["FullySharded"]
