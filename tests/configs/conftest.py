import pytest


@pytest.fixture
def saved(tmp_path):
    """`saved(text)` writes a config file and returns its path."""

    def save(content, name="train.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
