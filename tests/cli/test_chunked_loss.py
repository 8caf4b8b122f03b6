"""`shardwise train` follows the same curve with `engine.chunked_loss`, under each host."""

from unittest import mock

import pytest

from shardwise.engines.modules import logits
from tests.cli.language import JOB, train_plainly
from tests.cli.test_language import PAIRS, assert_follows, train


def train_in_chunks(*arguments):
    with mock.patch.object(logits, "_log_likelihoods", wraps=logits._log_likelihoods) as chunked:
        train(JOB, "engine.chunked_loss=true", "microbatch_size=3", *arguments)
    return chunked.called


@pytest.mark.parametrize(
    ("host", "engine", "loss"),
    [
        ("plain", "fsdp", []),
        ("lightning", "sharded_ddp", PAIRS),
        ("catalyst", "ddp", []),
        ("plain", "pipeline", PAIRS),
    ],
    ids=["plain", "lightning", "catalyst", "pipeline"],
)
def test_the_models_own_loss_or_the_jobs_is_chunked(ranks, tmp_path, host, engine, loss):
    assert any(
        ranks(2).run(train_in_chunks, *loss, f"host={host}", f"engine.name={engine}", f"output={tmp_path}")
    )
    assert_follows(tmp_path, train_plainly())
