"""shardwise for Hugging Face: `Trainer`, its subclasses, accelerate's loops, and `save_pretrained`."""

from shardwise.plugins.transformers.saving import save_pretrained

__all__ = ["save_pretrained"]
