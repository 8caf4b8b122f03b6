"""`xla_fsdp`: FSDP on torch_xla's SPMD mode. Importing this package does not import torch_xla."""

from shardwise.engines.xla.parallelism import XlaFullySharded

__all__ = ["XlaFullySharded"]
