"""`shardwise train` follows the same curve with `chunked_loss` and `cpu_offload`, under each host."""

from unittest import mock

import pytest
import torch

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


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    ("host", "engine"), [("plain", "oss"), ("lightning", "sharded_ddp"), ("catalyst", "sharded_ddp")]
)
def test_an_offloaded_run_is_resumed(ranks, tmp_path, host, engine):
    settings = f"host={host}", f"engine.name={engine}", "engine.cpu_offload=true", "engine.device=cuda"
    for steps in (2, 5):
        ranks(2, "nccl").run(
            train_in_chunks, *settings, f"steps={steps}", "resume=true", f"output={tmp_path}"
        )
    assert_follows(tmp_path, train_plainly())
