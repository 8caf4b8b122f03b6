"""Shortens a run: `--cases` leaves out the cases that repeat others, and the slowest files start first."""

import collections
import zlib

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--cases",
        choices=["all", "each-value", "two", "one"],
        default="all",
        help="of each test: all, enough that each value of each parameter occurs, two of those, or one",
    )


@pytest.hookimpl(wrapper=True)  # so that it chooses among what all other hooks have left
def pytest_collection_modifyitems(config, items):
    yield
    slow = {
        item.path
        for item in items
        if item.get_closest_marker("scripts") or item.get_closest_marker("install")
    }
    if config.getoption("markexpr") != "gpu":  # which has an order of its own
        items.sort(key=lambda item: item.path not in slow)  # or one worker would run them alone at the end
    if (how := config.getoption("--cases")) != "all":
        tests = collections.defaultdict(list)
        for item in items:
            tests[item.nodeid.partition("[")[0]].append(item)
        kept = {item for test, cases in tests.items() for item in sample(test, cases, how)}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def sample(test, cases, how):
    """The test's name decides where to begin, so that the engines take turns and a run can be repeated."""
    start = zlib.crc32(f"{test} {how.replace('two', 'each-value')}".encode()) % len(cases)
    cases = cases[start:] + cases[:start]
    if how == "one" or len(cases) == 1:
        return cases[:1]
    values = {case: {(key, id(value)) for key, value in case.callspec.params.items()} for case in cases}
    chosen, missing = [], set().union(*values.values())
    while missing:
        chosen.append(max(cases, key=lambda case: len(values[case] & missing)))
        missing -= values[chosen[-1]]
    return chosen[:2] if how == "two" else chosen
