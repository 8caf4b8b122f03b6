"""What a record means: a text, a prompt and its completion, or a chat. What would change that is used or refused."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any

from shardwise.configs.spelling import canonical_value, fold
from shardwise.engines.errors import ConfigError

LAYOUTS = "'text', 'messages', 'conversations', 'prompt' and 'completion', or 'instruction' and 'output'"

_CHATS = ("messages", "conversations", "conversation")
_ANSWERS = ("completion", "output", "response")
_CONTEXTS = ("input", "context")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}
_REFUSED = {
    **dict.fromkeys(("chosen", "rejected"), "preferences need another loss"),
    **dict.fromkeys(("image", "images", "audio", "audios", "video", "videos"), "only text is read"),
    **dict.fromkeys(("labels", "loss_mask", "completion_mask", "assistant_masks"), "masks are not read"),
    **dict.fromkeys(("functions", "function_call"), "it is an older form of 'tools' and 'tool_calls'"),
}
#: The keys that say whether a row or a turn is learnt, and the value which says that it is.
_SWITCHES = {"weight": True, "label": True, "train": True, "training": True, "masked": False}


@dataclasses.dataclass
class Text:
    pieces: Iterable[str]


@dataclasses.dataclass
class Pair:
    prompt: str
    completion: str


@dataclasses.dataclass
class Chat:
    #: As transformers' chat templates take them.
    messages: list[dict[str, Any]]
    #: The positions of the messages that are learnt.
    learnt: list[int]
    #: Further arguments of the template, such as `tools`.
    arguments: dict[str, Any]


def has_layout(columns: Iterable[str]) -> bool:
    names = set(map(fold, columns))
    return bool(names & {"text", *_CHATS} or (names & {"prompt", "instruction"} and names & set(_ANSWERS)))


def meaning(record: Any, *, has_template: bool) -> Text | Pair | Chat | None:
    """None for a record that says that it is not to be learnt."""
    record = {"text": record} if isinstance(record, str) else record
    if not isinstance(record, dict) or not has_layout(record):
        raise ConfigError(
            f"expected {LAYOUTS}, not {json.dumps(record, ensure_ascii=False, default=str):.60}."
        )
    named = {fold(key): value for key, value in record.items()}
    fields = {key: value for key, value in named.items() if value is not None}
    _refuse_unread(fields)
    asked, answer, chat = (_first(fields, keys) for keys in (("prompt", "instruction"), _ANSWERS, _CHATS))
    if not chat and not (asked and answer):
        if "text" not in fields and set(named) & {*_CHATS, *_ANSWERS}:
            raise ConfigError(f"'{next(key for key, value in named.items() if value is None)}' is null.")
        _refuse_beside(fields, "text", "system", "tools", "history", "completion")
        # Beside a text, a label that is not true or false is a class.
        fields = {key: value for key, value in fields.items() if key != "label" or fold(value) == "false"}
        text = fields.get("text", "")
        return (
            Text(text if isinstance(text, Iterator) else [_text(text, "text")])
            if _is_learnt(fields)
            else None
        )
    if not _is_learnt(fields):
        return None
    if chat:
        _refuse_beside(fields, chat, "completion", "history")
        return _chat(fields, [], _listed(fields[chat], chat))
    prompt, completion = fields[asked], fields[answer]
    _refuse_beside(fields, answer, *_ANSWERS[_ANSWERS.index(answer) + 1 :])
    if asked == "prompt":
        _refuse_beside(fields, "prompt", *_CONTEXTS)
    else:
        parts = [_text(fields[key], key) for key in (asked, *_CONTEXTS) if fields.get(key, "") != ""]
        prompt = "\n\n".join(parts)
    needs_turns = isinstance(prompt, list) or isinstance(completion, list)
    needs_turns |= any(map(fields.get, ("system", "tools", "history")))
    if not needs_turns and (asked == "prompt" or not has_template):
        prompt = _text(prompt, asked)
        return Pair(
            prompt if asked == "prompt" else f"### Instruction:\n{prompt}\n\n### Response:\n",
            _text(completion, answer),
        )
    history = _listed(fields.get("history") or [], "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ConfigError("'history' takes pairs of a question and its answer.")
    turns = [turn for pair in history for turn in (*_turns(pair[0], "user"), *_turns(pair[1], "assistant"))]
    if isinstance(prompt, list):
        return _chat(fields, turns + prompt, _turns(completion, "assistant"))
    return _chat(fields, [], turns + _turns(prompt, "user") + _turns(completion, "assistant"))


def _chat(fields: dict[str, Any], given: list[Any], turns: list[Any]) -> Chat:
    """Nothing of `given` is learnt."""
    messages = list(map(_message, given + turns))
    answers = [at for at in range(len(given), len(messages)) if messages[at]["role"] == "assistant"]
    if not answers:
        raise ConfigError("no message is the assistant's, so there is nothing to learn.")
    learnt = [at for at in answers if _is_learnt(messages[at])]
    messages = [{key: value for key, value in one.items() if key not in _SWITCHES} for one in messages]
    if fields.get("system") and (system := {"role": "system", "content": fields["system"]}) != messages[0]:
        if messages[0]["role"] == "system":
            raise ConfigError("'system' and the first message give two system prompts. Keep one.")
        messages, learnt = [_message(system), *messages], [at + 1 for at in learnt]
    arguments = _parsed(fields.get("chat_template_kwargs") or {})
    if not isinstance(arguments, dict):
        raise ConfigError("'chat_template_kwargs' takes a mapping.")
    for key in ("tools", "documents"):
        if entries := _listed(fields.get(key) or [], key):
            arguments = arguments | {key: list(map(_parsed, entries))}
    return Chat(messages, learnt, arguments)


def _message(turn: Any) -> dict[str, Any]:
    """From OpenAI's form or ShareGPT's."""
    named = {fold(key): value for key, value in turn.items()} if isinstance(turn, dict) else {}
    if not (_first(named, ("role", "from")) and _first(named, ("content", "value", "tool_calls"))):
        raise ConfigError('each message needs a "role" and a "content", or "from" and "value".')
    message = {key: value for key, value in named.items() if value is not None}
    _refuse_unread(message)
    role, content = (
        fold(message.pop("from", message.get("role"))),
        message.pop("value", message.get("content", "")),
    )
    if role == "function_call":
        role, message["tool_calls"], content = "assistant", _parsed(content), ""
    if isinstance(content, list):
        if kinds := {str(part.get("type")) for part in content if isinstance(part, dict)} - {"text"}:
            raise ConfigError(f"a message has a part of the type '{min(kinds)}', and only text is read.")
        content = "".join(
            _text(part.get("text") if isinstance(part, dict) else part, "text") for part in content
        )
    if calls := _parsed(message.pop("tool_calls", None)):
        message["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    return message | {"role": _ROLES.get(role, role), "content": _text(content, "content")}


def _tool_call(call: Any) -> dict[str, Any]:
    """Templates take the arguments as a mapping, where OpenAI's form has JSON text."""
    if isinstance(call, dict) and "function" not in call:
        call = {"type": "function", "function": call}
    if (
        not isinstance(call, dict)
        or not isinstance(function := call["function"], dict)
        or "name" not in function
    ):
        raise ConfigError('each tool call needs a "name" and its "arguments".')
    return call | {"function": function | {"arguments": _parsed(function.get("arguments", {}))}}


def _is_learnt(fields: dict[str, Any]) -> bool:
    for key, wanted in _SWITCHES.items():
        if (given := fields.get(key, "")) != "":
            if (value := canonical_value(given, float | bool)) not in (0, 1):
                raise ConfigError(
                    f"'{key}' says whether this is learnt, and takes 0 or 1, not {given!r:.40}."
                )
            if value != wanted:
                return False
    return True


def _turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _first(fields: dict[str, Any], keys: Iterable[str]) -> str:
    return next((key for key in keys if key in fields), "")


def _text(value: Any, key: str) -> str:
    if type(value) not in (str, int):
        raise ConfigError(f"'{key}' takes text, not {value!r:.40}.")
    return str(value)


def _listed(value: Any, key: str) -> list[Any]:
    if not isinstance(entries := _parsed(value), list):
        raise ConfigError(f"'{key}' takes a list, not {value!r:.40}.")
    return entries


def _parsed(value: Any) -> Any:
    """A table's cell holds a list or a mapping as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _refuse_unread(fields: dict[str, Any]) -> None:
    for key, reason in _REFUSED.items():
        if fields.get(key):
            raise ConfigError(f"'{key}' cannot be used: {reason}. Remove it, or write a dataset of your own.")


def _refuse_beside(fields: dict[str, Any], used: str, *others: str) -> None:
    if key := next(filter(fields.get, others), None):
        raise ConfigError(
            f"'{key}' has no place beside '{used}', and would be dropped. Put it into that, or remove it."
        )
