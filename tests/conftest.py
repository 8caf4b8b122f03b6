import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.ranks import RankPool

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3).run(function, *args)` calls a function on three ranks of one process group."""
    pools = {}

    def pool(size, backend="gloo"):
        return pools.setdefault((size, backend), RankPool(size, backend))

    yield pool
    for started in pools.values():
        started.stop()
