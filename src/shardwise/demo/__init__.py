"""The tasks behind `shardwise train gpt`, a small byte-level GPT, and `shardwise train finetune`."""

from typing import TYPE_CHECKING, Any

from shardwise.demo.collate import pad
from shardwise.demo.model import gpt, next_byte_loss, sample
from shardwise.engines.errors import ConfigError

if TYPE_CHECKING:
    from shardwise.demo.documents import Documents
    from shardwise.demo.text import TextBytes

__all__ = ["Documents", "TextBytes", "gpt", "next_byte_loss", "pad", "sample"]


def __getattr__(name: str) -> Any:
    """The datasets need libraries that the model does without, as on a stock GPU image."""
    if name == "TextBytes":
        from shardwise.demo.text import TextBytes

        return TextBytes
    if name != "Documents":
        raise AttributeError(f"module 'shardwise.demo' has no attribute '{name}'")
    try:
        from shardwise.demo.documents import Documents
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"Documents needs {error.name}, which is not installed. Run: pip install 'shardwise[transformers]'"
        ) from None
    return Documents
