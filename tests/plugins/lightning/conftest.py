import pytest


@pytest.fixture(autouse=True, scope="package")
def _fresh_ranks_afterwards(ranks):
    """Trainers leave signal handlers, variables and hooks in a process, which other tests must not meet."""
    yield
    for size in (1, 2, 3):
        ranks(size).stop()
