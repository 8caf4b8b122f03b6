"""`fsdp`: parameters, gradients and optimizer state are all sharded."""

from shardwise.engines.fsdp.parallelism import FullySharded

__all__ = ["FullySharded"]
