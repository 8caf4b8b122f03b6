"""`pytest -m gpu` on a machine that is paid by the minute and has only some of our dependencies.

It collects only what can hold a GPU test, runs the most telling tests first, and stops after `--minutes`.
"""

import collections
import itertools
import re
import time

import pytest
import torch

#: Each engine's first case of these comes before all others.
MOST_TELLING = [
    "test_rank_zeros_weights_train_as_in_one_process",
    "test_microbatches_add_up_in_and_out_of_no_sync",
    "test_accumulated_and_clipped_steps_stay_near_the_unscaled_reference",
    "test_an_overflow_on_one_rank_makes_all_skip_and_halve",
    "test_recomputation_repeats_dropout_and_spectral_norm",
    "test_each_engine_shards_what_it_says",
]
MARKS_GPU_TESTS = re.compile(r"pytest\.mark\.gpu|from tests\.engines\.conformance\.conftest import")
STARTED = time.monotonic()


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--minutes", type=float, help="start no test after this time")
    if not pluginmanager.has_plugin("timeout"):
        parser.addini("timeout", "does nothing without pytest-timeout")


def pytest_configure(config):
    if not config.pluginmanager.has_plugin("timeout"):
        config.addinivalue_line("markers", "timeout: does nothing without pytest-timeout")


def _is_gpu_run(config):
    return config.getoption("markexpr") == "gpu"


def pytest_ignore_collect(collection_path, config):
    """A test is for GPUs by its own file or by the conftest beside it. No other file is even imported."""
    if not _is_gpu_run(config) or not collection_path.is_relative_to(config.rootpath / "tests"):
        return None
    files = [*collection_path.rglob("*.py"), collection_path, collection_path.parent / "conftest.py"]
    sources = (file.read_text() for file in files if file.suffix == ".py" and file.is_file())
    return None if any(map(MARKS_GPU_TESTS.search, sources)) else True


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A file that needs an absent package is skipped, and the package named."""
    report = yield
    if report.failed and _is_gpu_run(collector.config):
        error = report.call.excinfo.value
        while error is not None and not isinstance(error, ModuleNotFoundError):
            error = error.__cause__
        package = error and (error.name or str(error)).partition(".")[0]
        if package not in (None, "shardwise", "tests", "benchmarks", "torch"):
            report.outcome = "skipped"
            report.longrepr = (str(collector.path), 1, f"Skipped: needs {package}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    yield
    if _is_gpu_run(config):
        items[:] = breadth_first(items)


def breadth_first(items):
    """One case of every test, then a second of each, and so on. Files and engines take turns."""
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.path, item.originalname].append(item)
    telling, engines = [], set()
    for item in items:
        engine = item.callspec.params.get("name") if hasattr(item, "callspec") else None
        if item.originalname in MOST_TELLING and (item.originalname, engine) not in engines:
            engines.add((item.originalname, engine))
            telling.append(item)
    telling.sort(key=lambda item: MOST_TELLING.index(item.originalname))
    files = collections.defaultdict(list)
    for turn, ((path, _), some) in enumerate(cases.items()):
        files[path].append(some[turn % len(some) :] + some[: turn % len(some)])
    return list(dict.fromkeys([*telling, *_in_turns(_in_turns(files.values()))]))


def _in_turns(lists):
    return [entry for entries in itertools.zip_longest(*lists) for entry in entries if entry is not None]


def pytest_runtest_setup(item):
    minutes = item.config.getoption("--minutes")
    if minutes is not None and time.monotonic() > STARTED + 60 * minutes:
        pytest.skip(f"not reached in {minutes:g} minutes")


def pytest_terminal_summary(terminalreporter, config):
    if not _is_gpu_run(config):
        return
    if not torch.cuda.is_available():
        terminalreporter.write_line(
            f"torch {torch.__version__} sees no GPU, so nothing was tested.", red=True
        )
    reasons = collections.Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{reason} ({count})")
