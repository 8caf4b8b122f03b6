"""Shards of tensors, and tensors that are gathered on demand."""
