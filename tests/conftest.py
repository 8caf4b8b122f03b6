import contextlib
import gc
import os

import pytest
import torch

from tests import warm
from tests.ranks import RankPool, preload_what_is_used

pytest_plugins = ["tests.gpu_run", "tests.sampling", "pytester"]

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# On some CPUs, importing bitsandbytes would fetch a kernel from the hub.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

with contextlib.suppress(ModuleNotFoundError):  # a bare GPU machine runs the tests that do without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--half",
        choices=["first", "second", "both"],
        default="first",
        help="which half of the conformance suite's product of tests and CPU clusters runs",
    )
    parser.addoption("--sequences", type=int, default=20, help="that the state machine gives each engine")
    parser.addoption("--cold", action="store_true", help="let every program import its libraries itself")


def pytest_configure(config):
    config.addinivalue_line("markers", "cold: its programs import their libraries themselves; see warm.py")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Or each collection of garbage, now and later, would walk through all that the tests import."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_finish():
    preload_what_is_used()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    is_cold = item.config.getoption("--cold") or item.get_closest_marker("cold")
    with warm.starts() if item.get_closest_marker("scripts") and not is_cold else contextlib.nullcontext():
        return (yield)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3).run(function, *args)` calls a function on three ranks of one process group."""
    pools = {}

    def pool(size, backend="gloo"):
        return pools.setdefault((size, backend), RankPool(size, backend))

    yield pool
    for started in pools.values():
        started.stop()
