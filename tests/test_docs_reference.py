"""The reference has every public name, and each call's docstring says what it takes, gives and raises."""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap

import pytest
import yaml

from tests.manual import PAGES, ROOT

API = PAGES[ROOT / "docs/api.md"]
ENTRIES = {
    name: yaml.safe_load(options) or {}
    for name, options in re.findall(r"^::: (\S+)\n(?: +options: (.*))?", API, re.M)
}
PACKAGES = ["", ".configs", ".testing", ".plugins.transformers", ".plugins.lightning", ".plugins.catalyst"]


def calls(name):
    """An entry's functions, each with the docstring that the reference shows for it."""
    entry, options = pkgutil.resolve_name(name), ENTRIES[name]
    if not inspect.isclass(entry):
        yield entry, entry.__doc__
        return
    if options.get("merge_init_into_class", True) and not issubclass(entry, BaseException):
        yield entry.__init__, entry.__doc__
    members = options.get("members", [])
    for member in [one for one in vars(entry) if not one.startswith("_")] if members is None else members:
        if inspect.isroutine(function := getattr(entry, member, None)):
            yield inspect.unwrap(function), function.__doc__


def gaps(function, docstring):
    text, signature = inspect.cleandoc(docstring or ""), inspect.signature(function)
    sections = dict(re.findall(r"^(\w+):\n((?: .*\n?)+)", text, re.M))
    described = re.findall(r"^    \**(\w+):", sections.get("Args", ""), re.M)
    yield from sorted((signature.parameters.keys() - {"self"}) ^ set(described))
    # What a context manager does inside its block is its summary.
    gives_nothing = re.search(
        r"^None$|(ContextManager|Iterator)\[(None|typing.Any)\]", str(signature.return_annotation)
    )
    if not gives_nothing and not sections.keys() & {"Returns", "Yields"}:
        yield "Returns"
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    if any(isinstance(node, ast.Raise) and node.exc for node in ast.walk(tree)) and "Raises" not in sections:
        yield "Raises"
    if not text:
        yield "a docstring"


@pytest.mark.parametrize("name", ENTRIES)
def test_a_public_call_documents_its_arguments_result_and_errors(name):
    found = {function.__name__: list(gaps(function, docstring)) for function, docstring in calls(name)}
    assert {call: missing for call, missing in found.items() if missing} == {}


def test_a_gap_in_a_docstring_is_noticed():
    def call(first, second) -> int:
        """Adds.

        Args:
            first: One.
            third: Gone.
        """
        raise ValueError

    assert list(gaps(call, call.__doc__)) == ["second", "third", "Returns", "Raises"]


@pytest.mark.parametrize("package", [f"shardwise{name}" for name in PACKAGES])
def test_the_reference_has_every_public_name(package):
    older = re.findall(r"^::: (shardwise.plugins\S+)", PAGES[ROOT / "docs/other-tools.md"], re.M)
    described = "".join(
        importlib.import_module(name).__doc__ for name in older if name.startswith(package + ".")
    )
    listed = {name.rpartition(".")[2] for name in ENTRIES} | set(re.findall(r"`(\w+)", described))
    assert set(importlib.import_module(package).__all__) <= listed
