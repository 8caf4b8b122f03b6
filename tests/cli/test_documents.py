"""What `Documents` learns of each format and layout, and what it refuses."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import tracemalloc
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.demo import Documents, pad, records, tokens
from shardwise.demo.layouts import Text
from shardwise.engines.errors import ConfigError
from tests.cli.test_finetune import JSONL, RECORDS, tokenizer, transformers  # noqa: F401

ANSWERS = [f"{record['completion']}<end>" for record in RECORDS]
WITH_TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %};"
    "{% endfor %}{{ 'a:' if add_generation_prompt }}"
)


@pytest.fixture
def read(tmp_path, tokenizer):  # noqa: F811
    def documents(content, name="data.jsonl", **settings):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Documents(tmp_path / name, tokenizer, **settings)

    return documents


@pytest.fixture
def learnt(read, tokenizer):  # noqa: F811
    return lambda *args, **kwargs: [
        tokenizer.decode(one["labels"][one["labels"] >= 0]) for one in read(*args, **kwargs)
    ]


def table(rows=RECORDS, **how):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **how)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def zipped(text):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("data.jsonl", text)
    return file.getvalue()


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


FILES = {
    "clean.jsonl": JSONL,
    "utf-16.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "bom.jl": JSONL.encode("utf-8-sig"),
    "capitals [1].JSONL": JSONL.replace("prompt", "Prompt"),
    "notepad.jsonl.txt": JSONL,
    "no-suffix": JSONL,
    "array.json": json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
    "array-16.json.gz": gzip.compress(json.dumps(RECORDS, ensure_ascii=False).encode("utf-16")),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "a.jsonl.gz": gzip.compress(JSONL.encode("utf-16")),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "misnamed.txt": gzip.compress(JSONL.encode()),
    "a.zip": zipped(JSONL),
    "a.csv": table(),
    "a.csv.bz2": bz2.compress(table().encode()),
    "excel.csv": f"sep=;\r\nSums;\r\n;\r\n{table(delimiter=';')};\r\n".encode("utf-8-sig"),
    "excel.txt": table(delimiter="\t").encode("utf-16"),
    "a.parquet": parquet(RECORDS),
}


@pytest.mark.parametrize("name", FILES)
def test_only_completions_are_learnt_however_the_file_was_saved(learnt, name):
    assert learnt(FILES[name], name) == ANSWERS


@pytest.mark.parametrize("write", [table, parquet, json.dumps, lambda rows: "\n".join(map(json.dumps, rows))])
def test_text_stays_text(learnt, write):
    for texts in (["2024-01-01", "2024-01-02"], ["007", "1.50"], ["NA", "null", 'a,"b"\nc']):
        name = "a.csv" if write is table else "a"
        found = learnt(write([{"prompt": "?", "completion": text} for text in texts]), name)
        assert found == [f"{text}<end>" for text in texts]


def test_encoding_is_named_and_not_guessed(learnt):
    content = '{"text": "ok"}\n{"text": "w Łodzi"}'.encode("cp1250")
    with pytest.raises(ConfigError, match=r"line 2: not UTF-8.*guessed.*data.encoding"):
        learnt(content)
    assert learnt(content, encoding="cp1250") == ["ok<end>", "w Łodzi<end>"]


ASK, SAY = turn("user", "q"), turn("assistant", "x")
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}


@pytest.mark.parametrize(
    ("record", "seen", "expected"),
    [
        ({"messages": [ASK, SAY, ASK, turn("assistant", "y"), ASK]}, "u:q;a:x;u:q;a:y;", "x;y;"),
        ({"messages": [ASK, SAY | {"weight": 0}, ASK, turn("assistant", "y")]}, "u:q;a:x;u:q;a:y;", "y;"),
        ({"messages": [turn("user", [{"type": "text", "text": "q"}]), SAY], "label": True}, "u:q;a:x;", "x;"),
        (
            {
                "messages": [ASK, turn("assistant", None, tool_calls=[CALL]), turn("tool", "1"), SAY],
                "tools": '[{"n": 1}]',
            },
            '[{"n": 1}]u:q;a:f{"a": 1};t:1;a:x;',
            'f{"a": 1};x;',
        ),
        (
            {
                "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "x"}],
                "system": "z",
            },
            "s:z;u:q;a:x;",
            "x;",
        ),
        ({"prompt": [ASK, SAY, ASK], "completion": [turn("assistant", "y")]}, "u:q;a:x;u:q;a:y;", "y;"),
        (
            {"instruction": "q", "input": "i", "output": "y", "history": [["q", "x"]]},
            "u:q;a:x;u:q\n\ni;a:y;",
            "x;y;",
        ),
        ({"text": "abc", "label": 0, "id": 7}, "abc<end>", "abc<end>"),
    ],
)
def test_each_layout(read, tokenizer, monkeypatch, record, seen, expected):  # noqa: F811
    monkeypatch.setattr(tokenizer, "chat_template", WITH_TOOLS)
    (sample,) = read(record)
    assert tokenizer.decode(sample["input_ids"]) == seen
    assert tokenizer.decode(sample["labels"][sample["labels"] >= 0]) == expected


def test_turn_that_the_template_rewrites_later_is_a_sample_of_its_own(learnt, tokenizer, monkeypatch):  # noqa: F811
    forgetful = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content if loop.last else m.content[-1] }};{% endfor %}"
    )
    monkeypatch.setattr(tokenizer, "chat_template", forgetful + "{{ 'a:' if add_generation_prompt }}")
    chat = [ASK, turn("assistant", "hm x"), ASK, turn("assistant", "hm y")]
    assert learnt({"messages": chat}) == ["hm x;", "hm y;"]


def test_rows_that_are_marked_as_bad_are_left_out(learnt):
    rows = [record | {"label": at % 2 == 0} for at, record in enumerate(RECORDS)]
    for content, name in ((rows, "a.json"), (table(rows), "a.csv")):
        with pytest.warns(UserWarning, match="10 records are left out"):
            assert learnt(content, name) == ANSWERS[::2]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ('{"text": "a b"}\n\n{"text": "a', "a.jsonl", "line 3: not valid JSON"),
        ('{"text": "a b"}\n{"body": "a"}', "a.jsonl", "line 2: expected 'text'"),
        ('[{"text": "a b"}, {"text": ]', "a.json", "after record 1: not valid JSON"),
        ('["q", "a"]\n["q", "a"]', "a.jsonl", "not valid JSON"),
        ('{"text": "cut \\ud83d"}', "a.jsonl", "line 1: .*half of a character"),
        ({"messages": [ASK]}, "a.jsonl", "no message is the assistant's"),
        ({"messages": [ASK, SAY], "tools": [{"name": "f"}]}, "a.jsonl", "line 1: .*leaves out 'tools'"),
        ({"messages": [ASK, SAY | {"tool_calls": [CALL]}]}, "a.jsonl", "leaves out 'tool_calls'"),
        ({"messages": [ASK, SAY | {"weight": 0.5}]}, "a.jsonl", "takes 0 or 1"),
        ({"messages": [turn("user", [{"type": "image_url"}]), SAY]}, "a.jsonl", "only text is read"),
        ({"messages": [ASK, turn("bot", "x"), SAY]}, "a.jsonl", "role 'bot'"),
        ({"prompt": "q", "completion": "a", "rejected": "b"}, "a.jsonl", "'rejected' cannot be used"),
        ({"prompt": "q", "completion": None}, "a.jsonl", "'completion' is null"),
        ("question,answer\nq,a\n", "a.csv", "the header must name"),
        ("prompt,completion\nq,a\nq,a, b\n", "a.csv", "row 3: it has 3 cells"),
        ('prompt,completion\nq,a\nq,"a\n', "a.csv", "row 3: unexpected end"),
        (gzip.compress(JSONL.encode())[:-20], "a.jsonl.gz", "Cannot read"),
        (JSONL.encode("utf-16-le"), "a.jsonl", "could only be guessed"),
        ("\n", "a.jsonl", "is empty"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_would_be_misread_is_refused_with_its_place(read, content, name, message):
    with pytest.raises(ConfigError, match=message) as caught:
        read(content, name)
    assert name in str(caught.value)


def test_record_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 100)
    for content, name in [({"text": "a" * 101}, "a.jsonl"), (["a" * 101], "a.json"), ("a" * 101, "a.txt")]:
        with pytest.raises(ConfigError, match=" 1: longer than 100 characters"):
            read(content, name)


def test_text_is_cut_into_windows_and_the_splits_share_none(learnt, read):
    assert learnt("abcd\r\nefg", "a.txt", length=5) == ["abcd\n", "efg<end>"]
    parts = [learnt(JSONL, split=split, holdout=0.12) for split in ("train", "validation")]
    assert (len(parts[1]), sorted(parts[0] + parts[1])) == (3, sorted(ANSWERS))
    documents = read(JSONL)
    torch.testing.assert_close(list(pickle.loads(pickle.dumps(documents))), list(documents))


@pytest.fixture(scope="module")
def marking():
    """As SentencePiece's do, it marks the beginning of whatever it is given."""
    from tokenizers import Tokenizer, models, normalizers

    merges = [("_", "a"), ("_a", "b"), ("b", "b"), ("_", "_")]
    vocabulary = ["_", "a", "b", "\n", *map("".join, merges)]
    core = Tokenizer(models.BPE({one: at for at, one in enumerate(vocabulary)}, merges))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@settings(max_examples=30)
@given(st.lists(st.sampled_from(["a", "ab", "bb", "a\nb"]), min_size=2, max_size=60))
def test_text_in_pieces_has_the_tokens_of_the_whole(marking, words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens, "_PIECE", 8)
        (found,) = tokens.Encoder(marking, 1000).samples(Text([" ".join(words)]))
    assert found == marking(" ".join(words))["input_ids"]


def test_memory_does_not_grow_with_the_file(read, tmp_path, tokenizer):  # noqa: F811
    peaks = []
    for lines in (2000, 2000, 12000):
        (tmp_path / "book.txt").write_text("It was the best of times, it was the worst.\n" * lines)
        tracemalloc.start()
        Documents(tmp_path / "book.txt", tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@given(st.lists(st.integers(2, 12), min_size=1, max_size=12))
def test_packed_rows_hold_each_document_once_and_predict_none_from_another(lengths):
    documents = [torch.full((length,), at + 1) for at, length in enumerate(lengths)]
    batch = pad([{"input_ids": ids, "labels": ids, "pack_to": 12} for ids in documents])
    assert batch["input_ids"].shape[1] <= 12
    for ids in documents:
        own = batch["input_ids"] == ids[0]
        assert batch["position_ids"][own].tolist() == list(range(len(ids)))
        assert batch["labels"][own].tolist() == [-100, *ids[1:].tolist()]
