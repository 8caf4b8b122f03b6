"""Reads a text file, and gives it as windows of bytes."""

import codecs
import os
from pathlib import Path

import charset_normalizer
import torch
from torch import Tensor
from torch.utils.data import Dataset

from shardwise.configs.reader import decode
from shardwise.engines.errors import ConfigError

#: charset-normalizer's own bound, beyond which a reading is another encoding's text.
_GIBBERISH = 0.2


class TextBytes(Dataset[tuple[Tensor, Tensor]]):
    """Pairs of `context` bytes and the byte after each. Without `path`, Python's own reference manual."""

    def __init__(self, path: str | os.PathLike[str] | None = None, context: int = 64) -> None:
        if type(context) is not int or context < 1:
            raise ConfigError(f"'context' takes a whole number of at least 1, not {context!r}.")
        text = _python_manual() if path is None else _read(Path(str(path)).expanduser())
        if len(text) <= context:
            raise ConfigError(
                f"{path or 'The default text'} holds {len(text)} bytes, and one sample needs {context + 1}. "
                "Use a longer text or a smaller model.context."
            )
        self.context = context
        self.text = torch.frombuffer(bytearray(text), dtype=torch.uint8)

    def __len__(self) -> int:
        return (len(self.text) - 1) // self.context

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = range(len(self))[index] * self.context
        window = self.text[start : start + self.context + 1].long()
        return window[:-1], window[1:]


def _python_manual() -> bytes:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ConfigError("This Python ships without pydoc_data. Give a text file as data.path.") from None
    # Without its tables, rules and indentation, which a small model would learn first and write little else.
    lines = (" ".join(line.split()) for topic in topics.values() for line in topic.splitlines())
    return "\n".join(line for line in lines if not line.startswith("|") and line.strip("+-=*~")).encode()


def _read(path: Path) -> bytes:
    """In UTF-8 with Unix line ends. A model of bytes has no need to tell 8-bit encodings apart, so they stay."""
    data, match = _open(path)
    return _cleaned(
        str(match).encode() if match is not None and match.encoding.startswith("utf") else data, path
    )


def _open(path: Path) -> tuple[bytes, charset_normalizer.CharsetMatch | None]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Give the path of a text file.") from None
    match = decode(data)
    is_text = match is not None and (match.bom or match.encoding == "utf_8" or match.chaos < _GIBBERISH)
    return data, match if is_text else None


def _cleaned(data: bytes, path: Path) -> bytes:
    if _is_binary(data):
        raise ConfigError(f"{path} is not plain text. Unpack it, or save it as a .txt file.")
    data = data.replace(codecs.BOM_UTF8, b"").rstrip(b"\x1a")
    data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not data.strip():
        raise ConfigError(f"{path} is empty. Give the path of a file with text in it.")
    return data


def _is_binary(data: bytes) -> bool:
    """A stray zero byte occurs in scraped text. Archives and documents have many, or are no UTF-8 either."""
    zeros = data.count(0)
    if zeros > len(data) / 100 or data.startswith(b"%PDF-"):
        return True
    return zeros > 0 and data.decode(errors="replace").count("\ufffd") > len(data) / 10
