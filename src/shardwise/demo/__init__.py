"""The tasks behind `shardwise train gpt`, a small byte-level GPT, and `shardwise train finetune`."""

from shardwise.demo.documents import Documents, pad
from shardwise.demo.model import gpt, next_byte_loss, sample
from shardwise.demo.text import TextBytes

__all__ = ["Documents", "TextBytes", "gpt", "next_byte_loss", "pad", "sample"]
