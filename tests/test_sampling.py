import pytest

CASES = """
import pytest

@pytest.mark.parametrize("engine", ["a", "b", "c"])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_product(engine, size): pass

@pytest.mark.parametrize(("text", "valid"), [("x", True), ("y", True), ("z", False)])
def test_table(text, valid): pass

def test_alone(): pass
"""


def collected(pytester, how):
    pytester.makepyfile(CASES)
    run = pytester.inline_run("--collect-only", "-p", "tests.sampling", "--cases", how)
    return [item.name for item in run.getcall("pytest_collection_finish").session.items]


@pytest.mark.parametrize(("how", "count"), [("all", 16), ("each-value", 8), ("two", 5), ("one", 3)])
def test_every_test_stays(pytester, how, count):
    names = collected(pytester, how)
    assert len(names) == count
    assert {name.partition("[")[0] for name in names} == {"test_product", "test_table", "test_alone"}


def test_each_value_of_each_parameter_stays(pytester):
    ids = {
        word for name in collected(pytester, "each-value") for word in name.partition("[")[2][:-1].split("-")
    }
    assert ids >= {*"abc1234xyz"}
