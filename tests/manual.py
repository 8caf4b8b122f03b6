"""Reads the code out of the docs, and checks it against today's package."""

import ast
import contextlib
import importlib
import inspect
import pathlib
import pkgutil
import re
import shlex
import subprocess
import sys
import textwrap

import pytest

import shardwise
from shardwise import cli

ROOT = pathlib.Path(__file__).parent.parent
#: A block's indentation, language, title and code.
FENCE = re.compile(r'^( *)```+ *(\w*)(?: title="(\w+)")?[^\n]*\n(.*?)^\1```', re.S | re.M)
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(pages, language, holding="", *, fragments=True):
    """One case for each block of that language in which the pattern `holding` is found."""
    return [
        pytest.param(textwrap.dedent(code), id=f"{page.stem}-{index}")
        for page, text in pages.items()
        for index, (_, kind, title, code) in enumerate(FENCE.findall(text))
        if kind == language and (fragments or not title) and re.search(holding, textwrap.dedent(code), re.M)
    ]


def run_python(*arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def run_script(code, folder):
    (folder / "script.py").write_text(code)
    run_python("script.py", folder=folder)


def run_commands(code, folder):
    """Not all in a shell, whose `shardwise` would import torch anew."""
    for line in code.replace("\\\n", " ").splitlines():
        if line.startswith("shardwise "):
            run_python("-m", *shlex.split(line, comments=True), folder=folder)
        else:
            subprocess.run(["bash", "-ec", line], cwd=folder, check=True)


def check_fragment(code):
    """Its names exist, its calls fit their signatures, and an engine that it spells out can be made."""
    tree, known = ast.parse(code), {"engine": shardwise.create_engine("single"), "shardwise": shardwise}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("shardwise"):
            module = importlib.import_module(node.module)
            known |= {alias.asname or alias.name: getattr(module, alias.name) for alias in node.names}

    def find(node):
        match node:
            case ast.Name(id=name):
                return known.get(name)
            case ast.Attribute(value=ast.Name(id="engine"), attr=name):
                return getattr(known["engine"], name)
            case ast.Attribute() if re.fullmatch(r"shardwise[\w.]+", name := ast.unparse(node)):
                return pkgutil.resolve_name(name)

    for node in ast.walk(tree):
        find(node)
        if isinstance(node, ast.Call) and (function := find(node.func)):
            keywords = {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
            inspect.signature(function).bind_partial(*node.args, **keywords)
            if function is shardwise.create_engine and (name := _literals(dict(enumerate(node.args)))):
                function(name[0], **_literals(keywords))


def _literals(nodes):
    values = {}
    for key, node in nodes.items():
        with contextlib.suppress(ValueError):
            if (value := ast.literal_eval(node)) is not ...:
                values[key] = value
    return values


def check_prose(text):
    """The names and the commands in a page's sentences and tables. `engine.x` is a member or an option."""
    engine = shardwise.create_engine("fsdp")
    for name in re.findall(r"`(shardwise(?:\.\w+)+)[`(]", text):
        name.endswith(".jsonl") or pkgutil.resolve_name(name)
    for name in re.findall(r"`engine\.(?!py`)(\w+)", text):
        assert hasattr(type(engine), name) or hasattr(engine, name) or hasattr(engine.options, name), name
    for line in re.findall(r"^(?:\$ )?shardwise ([^>\n]+)", text.replace("\\\n", " "), re.M):
        command, *words = shlex.split(line, comments=True)
        cli._parser(command).parse_intermixed_args(words)
