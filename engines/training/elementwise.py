"""Moved to `probe.py`."""

from shardwise.engines.training.probe import watching_step

__all__ = ["watching_step"]
