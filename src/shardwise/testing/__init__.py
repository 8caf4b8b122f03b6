"""Prove on your own model that an engine trains it as one plain process does."""

from shardwise.testing.parity import assert_parity

__all__ = ["assert_parity"]
