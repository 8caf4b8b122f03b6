import codecs
import gzip

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardwise.demo import TextBytes, gpt, next_byte_loss, sample
from shardwise.engines.errors import ConfigError

TEXT = "Café au lait, 3 €.\nA second line, and a third below it.\nThe end.\n"


def test_no_position_sees_a_later_byte():
    model = gpt(blocks=2, width=16, heads=2, context=8)
    tokens = torch.randint(255, (2, 8))
    changed = tokens.clone()
    changed[:, 5] += 1
    moved = (model(tokens) - model(changed)).abs().amax((0, 2)) > 1e-6
    assert moved.tolist() == [False] * 5 + [True] * 3


def test_model_learns_a_text_and_recites_it_beyond_its_context(tmp_path):
    (tmp_path / "text").write_text("abcde" * 20)
    x, y = torch.utils.data.default_collate(list(TextBytes(tmp_path / "text", context=8)))
    torch.manual_seed(0)
    model = gpt(blocks=1, width=16, heads=2, context=8)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(40):
        next_byte_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert sample(model, context=8, prompt="cd", length=13, temperature=0) == "cdeab" * 3


@given(context=st.integers(1, 40))
def test_windows_cover_the_text_once_and_targets_are_the_next_bytes(tmp_path, context):
    (tmp_path / "text").write_bytes(TEXT.encode())
    inputs, targets = (
        bytes(torch.cat(part)) for part in zip(*TextBytes(tmp_path / "text", context), strict=True)
    )
    assert TEXT.encode().startswith(inputs)
    assert TEXT.encode()[1:].startswith(targets)
    assert 1 <= len(TEXT.encode()) - len(inputs) <= context


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert bytes(TextBytes(tmp_path / "text", 4).text) == TEXT.encode()


@pytest.mark.parametrize(
    ("text", "encoding"), [("Каждая семья несчастлива.\n", "cp1251"), ("吾輩は猫である。\n", "shift_jis")]
)
def test_other_8_bit_text_is_trained_on_as_its_bytes(tmp_path, text, encoding):
    (tmp_path / "text").write_bytes(content := text.encode(encoding) * 20)
    assert bytes(TextBytes(tmp_path / "text").text) == content


def test_stray_zero_byte_and_legacy_encoding_are_trained_on_as_they_are(tmp_path):
    content = TEXT.encode("cp1252") * 3 + b"\0."
    (tmp_path / "text").write_bytes(content)
    assert bytes(TextBytes(tmp_path / "text").text) == content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n" * 50, "is empty"),
        (b"short", "holds 5 bytes, and one sample needs 65"),
        (gzip.compress(TEXT.encode() * 9, mtime=0), "not plain text"),
    ],
    ids=["empty", "blank", "short", "gzip"],
)
def test_unusable_text_is_refused(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        TextBytes(tmp_path / "text")
