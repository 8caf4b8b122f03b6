"""A text or JSONL file as token ids for a language model, and the collate function that pads them."""

import itertools
import json
import math
import operator
import os
import random
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from shardwise.demo.text import read_text
from shardwise.engines.errors import ConfigError, suggest

_PADDING = -100
_SPLITS = ("train", "validation")
_RECORDS = (".jsonl", ".json", ".ndjson")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_FORMS = '{"text": ...}, {"prompt": ..., "completion": ...} or {"messages": [...]}'


class Documents(Dataset[dict[str, Tensor]]):
    """Dicts of `input_ids` and `labels`, at most `length` tokens long. `tokenizer` is a folder or a hub name.

    A text file is cut into windows, and so is a record's text. Of a prompt and its completion, or of a chat,
    only the completion or the last message is learnt. The share `holdout` goes to the split "validation".
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tokenizer: Any,
        length: int = 512,
        split: Literal["train", "validation"] = "train",
        holdout: float = 0.0,
    ) -> None:
        if type(length) is not int or length < 2:
            raise ConfigError(f"'length' takes a whole number of at least 2, not {length!r}.")
        if split not in _SPLITS:
            raise ConfigError(f"'split' cannot be {split!r}. {suggest(split, _SPLITS)}")
        if not 0 <= holdout < 1:
            raise ConfigError(f"'holdout' is a share from 0 to below 1, not {holdout!r}.")
        path = Path(str(path)).expanduser()
        text = read_text(path)
        if isinstance(tokenizer, str | os.PathLike):
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(tokenizer))
        records = (
            _records(text, path) if path.suffix.lower() in _RECORDS else [(str(path), {"text": text.strip()})]
        )
        samples, cut = [], 0
        for place, record in records:
            ids, given = _encode(record, tokenizer, place)
            cut += bool(given) and len(ids) > length
            windows = (
                [ids[:length]] if given else [ids[at : at + length] for at in range(0, len(ids), length)]
            )
            samples += [(torch.tensor(one), given) for one in windows if len(one) > max(given, 1)]
        if cut and split == "train":
            warnings.warn(
                f"{path}: {cut} records are cut at {length} tokens, or left out where the prompt fills those. "
                "Raise data.length to keep them whole.",
                stacklevel=1,
            )
        if len(samples) < 1 + bool(holdout):
            raise ConfigError(
                f"{path} gives {len(samples)} samples of up to {length} tokens, too few to train"
                + (" and validate on. Add data, or validation=null data.holdout=0." if holdout else " on.")
            )
        held = min(math.ceil(holdout * len(samples)), len(samples) - 1)
        chosen = set(random.Random(0).sample(range(len(samples)), held))
        is_wanted = split == "validation"
        self._samples = [one for at, one in enumerate(samples) if not held or (at in chosen) == is_wanted]

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        ids, given = self._samples[index]
        return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(len(ids)) < given, _PADDING)}


def pad(samples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """Pads each sequence on the right, `labels` with -100 and others with 0, and adds `attention_mask`."""
    batch = {}
    for key in samples[0]:
        rows = [torch.as_tensor(sample[key]) for sample in samples]
        filler = _PADDING if key == "labels" else 0
        batch[key] = pad_sequence(rows, True, filler) if rows[0].ndim else torch.stack(rows)
    if "input_ids" in batch and "attention_mask" not in batch:
        lengths = torch.tensor([len(sample["input_ids"]) for sample in samples])
        batch["attention_mask"] = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return batch


def _records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """JSON values one after another, as in JSONL, or in one array. Each comes with its place."""
    decoder, end, line = json.JSONDecoder(strict=False), 0, 1
    while (start := _BETWEEN_RECORDS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {line}: not valid JSON: {error}.") from None
        if isinstance(value, list):
            yield from ((f"{path}, record {number}", one) for number, one in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", start, end)


def _encode(record: Any, tokenizer: Any, place: str) -> tuple[list[int], int]:
    """The token ids, and how many of them are given and not to be learnt."""
    fields = (
        {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else record
    )
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def ids(text: str, *, is_start: bool) -> list[int]:
        found = tokenizer(text, add_special_tokens=is_start, verbose=False)["input_ids"]
        return found[:-1] if is_start and end and found[-1:] == end else found

    match fields:
        case {"messages": [_, *_, {"role": "assistant", "content": str()}] as messages}:
            if not tokenizer.chat_template:
                raise ConfigError(
                    f"{place}: this tokenizer has no chat template. Give a prompt and a completion."
                )
            if not all(isinstance(one, dict) and "role" in one for one in messages):
                raise ConfigError(f'{place}: each message needs a "role" and a "content".')
            asked = tokenizer.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)
            whole = ids(tokenizer.apply_chat_template(messages, tokenize=False), is_start=False)
            alike = map(operator.eq, ids(asked, is_start=False), whole)
            return whole, sum(itertools.takewhile(bool, alike))
        case {"messages": list()}:
            raise ConfigError(
                f"{place}: a chat needs two messages or more, of which the last is the assistant's."
            )
        case {"prompt": str(prompt), "completion": str(completion)}:
            given = ids(prompt, is_start=True)
            return given + ids(completion, is_start=False) + end, len(given)
        case {"text": str(text)} | str(text):
            return ids(text, is_start=True) + end if text.strip() else [], 0
    raise ConfigError(f"{place}: expected {_FORMS}, not {json.dumps(record, ensure_ascii=False):.60}.")
