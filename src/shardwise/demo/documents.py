"""A data file as samples of token ids for a language model, which wait on disk."""

import array
import codecs
import math
import mmap
import os
import random
import tempfile
import warnings
import weakref
from pathlib import Path
from typing import Any, Literal

import numpy
import torch
from torch.utils.data import Dataset

from shardwise.demo.collate import IGNORED, PACK_TO
from shardwise.demo.layouts import meaning
from shardwise.demo.records import read_records
from shardwise.demo.tokens import Encoder
from shardwise.engines.errors import ConfigError, suggest

_SPLITS = ("train", "validation")


class Documents(Dataset[dict[str, Any]]):
    """Dicts of `input_ids` and `labels`, for the collate function `pad`.

    Args:
        path: JSON, JSON Lines, CSV, Parquet or plain text, which may be compressed.
        tokenizer: One of transformers, or its folder or hub name.
        length: The most tokens in a sample. A text is cut into windows, and a pair or a chat loses its end.
        split: Which part these are.
        holdout: The share of the samples that goes to the split "validation".
        packing: `pad` puts several samples into each row of a batch.
        encoding: That of a file which has no byte order mark and is not in UTF-8.

    Raises:
        ConfigError: A record cannot be read, or holds something that would be lost. It names the file and the row.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tokenizer: Any,
        length: int = 512,
        split: Literal["train", "validation"] = "train",
        holdout: float = 0.0,
        packing: bool | None = None,
        encoding: str | None = None,
    ) -> None:
        if type(length) is not int or length < 2:
            raise ConfigError(f"'length' takes a whole number of at least 2, not {length!r}.")
        if split not in _SPLITS:
            raise ConfigError(f"'split' cannot be {split!r}. {suggest(split, _SPLITS)}")
        if not 0 <= holdout < 1:
            raise ConfigError(f"'holdout' is a share from 0 to below 1, not {holdout!r}.")
        if packing not in (True, False, None):
            raise ConfigError(f"'packing' takes true or false, not {packing!r}.")
        try:
            codecs.lookup(encoding or "utf-8")
        except (LookupError, TypeError):
            raise ConfigError(f"'encoding' takes a name such as cp1252, not {encoding!r}.") from None
        path, self.packing, self._length = Path(str(path)).expanduser(), bool(packing), length
        self._tokens = _tokens_of(path, tokenizer, length, encoding)
        count = len(self._tokens)
        if count < 1 + bool(holdout):
            raise ConfigError(
                f"{path} gives {count} samples of up to {length} tokens, too few to train"
                + (" and validate on. Add data, or validation=null data.holdout=0." if holdout else " on.")
            )
        held = min(math.ceil(holdout * count), count - 1)
        is_held = numpy.zeros(count, dtype=bool)
        is_held[random.Random(0).sample(range(count), held)] = True
        self._chosen = numpy.flatnonzero(is_held if split == "validation" and held else ~is_held)

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> dict[str, Any]:
        tokens = self._tokens[self._chosen[index]]
        sample = {
            "input_ids": tokens.where(tokens >= 0, ~tokens),
            "labels": tokens.masked_fill(tokens < 0, IGNORED),
        }
        return {**sample, PACK_TO: self._length} if self.packing else sample


class _Tokens:
    """All samples of a file, in a temporary file that has no name, so that nothing outlives the process."""

    def __init__(self, path: Path, tokenizer: Any, length: int, encoding: str | None) -> None:
        self._source = path.absolute(), tokenizer, length, encoding
        if isinstance(tokenizer, str | os.PathLike):
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(tokenizer))
        encoder, skipped = Encoder(tokenizer, length), 0
        self._ends = array.array("q", [0])
        with tempfile.TemporaryFile() as file:
            for place, record in read_records(path, encoding):
                try:
                    document = meaning(record, has_template=bool(tokenizer.chat_template))
                    skipped += document is None
                    for sample in () if document is None else encoder.samples(document):
                        self._ends.append(self._ends[-1] + file.write(array.array("i", sample)))
                except ConfigError as error:
                    raise ConfigError(
                        str(error) if str(path) in str(error) else f"{place}: {error}"
                    ) from None
            file.write(b"\0")  # an empty file cannot be mapped
            file.flush()
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if encoder.cut:
            warnings.warn(
                f"{path}: {encoder.cut} records are cut at {length} tokens, or left out where the prompt fills "
                "those. Raise data.length to keep them whole.",
                stacklevel=1,
            )
        if skipped:
            warnings.warn(
                f"{path}: {skipped} records are left out, as their label or weight asks.", stacklevel=1
            )

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> torch.Tensor:
        stored = self._data[self._ends[index] : self._ends[index + 1]]
        return torch.from_numpy(numpy.frombuffer(stored, numpy.intc).astype(numpy.int64))

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process reads the file again."""
        return _tokens_of, self._source


#: So that the two splits of a file tokenize it once.
_in_use: weakref.WeakValueDictionary[object, _Tokens] = weakref.WeakValueDictionary()


def _tokens_of(path: Path, tokenizer: Any, length: int, encoding: str | None) -> _Tokens:
    if not isinstance(tokenizer, str) or not path.is_file():
        return _Tokens(path, tokenizer, length, encoding)
    key = path.absolute(), path.stat().st_mtime_ns, path.stat().st_size, tokenizer, length, encoding
    if (tokens := _in_use.get(key)) is None:
        tokens = _in_use[key] = _Tokens(path, tokenizer, length, encoding)
    return tokens
