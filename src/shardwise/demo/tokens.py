"""A text, a pair or a chat as token ids. One that is not to be learnt is written as `~id`, which is negative."""

import itertools
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any

from shardwise.demo.layouts import Chat, Pair, Text
from shardwise.engines.errors import ConfigError

#: The characters that are tokenized at once. A tokenizer takes over 100 bytes of memory for each.
_PIECE = 1 << 15
#: Hardly a token has more characters, so what lies beyond `length` times as many is cut anyway.
_LONGEST_TOKEN = 64
#: The last word that a space follows, and then another word. No tokenizer joins across its end.
_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)
_PARTS_OF_A_TURN = ("tool_calls", "reasoning_content", "thinking")


class Encoder:
    def __init__(self, tokenizer: Any, length: int) -> None:
        self._tokenizer, self._length = tokenizer, length
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        #: How many pairs and chats were longer than `length`.
        self.cut = 0

    def samples(self, document: Text | Pair | Chat) -> Iterator[list[int]]:
        """Those that have something to predict."""
        if isinstance(document, Text):
            ids = itertools.chain.from_iterable(
                self._text(document.pieces, strip=isinstance(document.pieces, Iterator))
            )
            found: Iterable[list[int]] = iter(lambda: list(itertools.islice(ids, self._length)), [])
        else:
            whole = [self._pair(document)] if isinstance(document, Pair) else list(self._chat(document))
            self.cut += any(len(one) > self._length for one in whole)
            found = (one[: self._length] for one in whole)
        return (one for one in found if max(one[1:], default=-1) >= 0)

    def _ids(self, text: str, *, is_start: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = ascii(text[error.start])
            raise ConfigError(
                f"{half} is half of a character, as where an emoji was cut. Remove it."
            ) from None
        found = self._tokenizer(text, add_special_tokens=is_start, verbose=False)["input_ids"]
        return found[:-1] if is_start and self._end and found[-1:] == self._end else found

    def _beginning(self, text: str, *, is_start: bool = False) -> list[int]:
        return self._ids(text[: self._length * _LONGEST_TOKEN], is_start=is_start)

    def _text(self, parts: Iterable[str], *, strip: bool) -> Iterator[list[int]]:
        before = None
        for piece in _pieces(parts, strip=strip):
            if before is None:
                yield self._ids(piece, is_start=True)
            else:  # after what precedes it, or the tokenizer may mark it as a beginning
                known, both = self._ids(before), self._ids(before + piece)
                yield both[len(known) :] if both[: len(known)] == known else self._ids(piece)
            before = piece[-_LONGEST_TOKEN:]
        yield [] if before is None else self._end

    def _pair(self, pair: Pair) -> list[int]:
        given = self._beginning(pair.prompt, is_start=True)
        return [~one for one in given] + self._beginning(pair.completion) + self._end

    def _chat(self, chat: Chat) -> Iterator[list[int]]:
        """One sample, and one more for each turn that the template writes otherwise once others follow it."""
        if not self._tokenizer.chat_template:
            raise ConfigError("this tokenizer has no chat template. Give a prompt and a completion as text.")
        messages = chat.messages[: max(chat.learnt, default=-1) + 1]
        whole = self._rendered(messages, chat.arguments)
        self._require_all_written(messages, chat.arguments, whole)
        ids = self._beginning(whole)
        sample = [~one for one in ids]
        for at in chat.learnt:
            so_far = self._rendered(messages[: at + 1], chat.arguments)
            for key in filter(messages[at].get, _PARTS_OF_A_TURN):
                without = {name: value for name, value in messages[at].items() if name != key}
                self._require_effect(key, [*messages[:at], without], chat.arguments, so_far)
            own = self._beginning(so_far)
            start = _alike(self._beginning(self._rendered(messages[:at], chat.arguments, asking=True)), own)
            if not whole.startswith(so_far):
                yield [~one for one in own[:start]] + own[start:]
            else:
                end = _alike(own, ids)
                sample[start:end] = ids[start:end]
            if start >= self._length:
                break
        yield sample

    def _rendered(self, messages: list[Any], arguments: dict[str, Any], *, asking: bool = False) -> str:
        if not messages:
            return ""
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=asking, **arguments
            )
        except Exception as error:  # a template raises what its author chose
            raise ConfigError(f"the tokenizer's chat template refuses it: {error}") from error

    def _require_all_written(self, messages: list[Any], arguments: dict[str, Any], whole: str) -> None:
        for key in arguments.keys() & {"tools", "documents"} if messages else ():
            self._require_effect(key, messages, arguments | {key: None}, whole)
        for at, message in enumerate(messages):
            if message["role"] != "assistant" and message["content"].strip() not in whole:  # or it is escaped
                changed = [*messages[:at], message | {"content": "?"}, *messages[at + 1 :]]
                self._require_effect(f"role: {message['role']}", changed, arguments, whole)
        if unknown := {message["role"] for message in messages} - {
            "system",
            "developer",
            "user",
            "assistant",
            "tool",
            "ipython",
            "function",
        }:
            raise ConfigError(
                f"nothing says whether the role '{min(unknown)}' is learnt. Use 'user' or 'assistant'."
            )

    def _require_effect(self, what: str, messages: list[Any], arguments: dict[str, Any], text: str) -> None:
        if self._rendered(messages, arguments) == text:
            raise ConfigError(
                f"the tokenizer's chat template leaves out '{what}'. Use a model whose template has it, or remove it."
            )


def _pieces(parts: Iterable[str], *, strip: bool) -> Iterator[str]:
    """The text in pieces that end between words where it has any. Nothing for one that is blank."""
    held, has_begun = "", False
    for part in (one[at : at + _PIECE] for one in parts for at in range(0, len(one), _PIECE)):
        held += part.lstrip() if strip and not (held or has_begun) else part
        if len(held) > 2 * _PIECE:
            end = found.end() if (found := _LAST_WORD.match(held, 0, _PIECE)) else _PIECE
            yield held[:end]
            held, has_begun = held[end:], True
    if has_begun or held.strip():
        yield held.rstrip() if strip else held


def _alike(first: list[int], second: list[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))
