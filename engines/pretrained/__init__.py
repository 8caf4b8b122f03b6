"""Reads and writes the folders of Hugging Face's `save_pretrained`, and PEFT's, for a model that is sharded."""

from shardwise.engines.pretrained.loading import is_model_folder, load
from shardwise.engines.pretrained.quantizing import quantize
from shardwise.engines.pretrained.saving import guard_own_save, remove_guard, save, save_with

__all__ = ["guard_own_save", "is_model_folder", "load", "quantize", "remove_guard", "save", "save_with"]
