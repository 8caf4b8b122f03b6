"""The task behind `shardwise train gpt`: a small byte-level GPT and a text to train it on."""

from shardwise.demo.model import gpt, next_byte_loss, sample
from shardwise.demo.text import TextBytes

__all__ = ["TextBytes", "gpt", "next_byte_loss", "sample"]
