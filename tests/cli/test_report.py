"""What `shardwise train` tells of its steps' time and memory."""

import contextlib
import gzip
import io
import json

import pytest

from shardwise import ConfigError
from shardwise.cli.output import Output
from shardwise.cli.recipe import read_recipe
from tests.cli.reference import TASK, assert_ends_as
from tests.cli.test_train import train


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        train(*arguments)
    return stream.getvalue()


@pytest.mark.parametrize(("host", "profile", "traced"), [("plain", "true", 3), ("lightning", "20", 8)])
def test_a_run_prints_and_logs_its_report_and_writes_each_ranks_trace(
    ranks, reference, tmp_path, host, profile, traced
):
    arguments = TASK, "engine.name=fsdp", f"host={host}", f"profile={profile}", f"output={tmp_path}"
    text, _ = ranks(2).run(printed, *arguments)
    assert "fsdp on 2 ranks, over" in text
    assert_ends_as(tmp_path, reference)
    last = Output(tmp_path).rows()[-1]
    assert last["slowest_rank"] in (0, 1)
    assert 0 < last["seconds/forward"] < last["seconds/step"]
    assert last["bytes/weights"] == last["bytes/gradients"] == last["bytes/optimizer"] > 0
    for rank in range(2):
        trace = json.loads(gzip.decompress((tmp_path / f"traces/rank-{rank}.json.gz").read_bytes()))
        names = [event.get("name", "").replace("layers.", "") for event in trace["traceEvents"]]
        assert names.count("shardwise::update") == names.count("shardwise::reduce (1)") == traced


@pytest.mark.parametrize("value", ["-1", "1.5", "trace.json"])
def test_profile_takes_true_or_a_number_of_steps(value):
    with pytest.raises(ConfigError, match="profile"):
        read_recipe([TASK], [f"profile={value}"])
