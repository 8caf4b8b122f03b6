import pytest

from shardwise.engines.checkpoint import locate


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "weights"
    path.write_text("old")
    with locate(path).writing() as draft:
        draft.write_text("new")
        assert path.read_text() == "old"
    assert [one.read_text() for one in tmp_path.iterdir()] == ["new"]


def test_a_write_that_fails_leaves_only_the_old_file(tmp_path):
    def write():
        with locate(path).writing() as draft:
            draft.write_text("half")
            raise OSError("disk full")

    path = tmp_path / "weights"
    path.write_text("old")
    with pytest.raises(OSError, match="disk full"):
        write()
    assert [one.read_text() for one in tmp_path.iterdir()] == ["old"]
