import pytest
import torch

from tests.cli.reference import train_plainly


@pytest.fixture(scope="session")
def reference():
    """The losses and final weights of task.yaml in one plain process."""
    with torch.random.fork_rng():
        return train_plainly()
