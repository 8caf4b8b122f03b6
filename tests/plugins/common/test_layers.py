"""Adapters and commands use the engine's calls, and never the ranks' own objects."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_no_plugin_or_command_reaches_into_the_ranks():
    for path in [*(ROOT / "plugins").rglob("*.py"), *(ROOT / "src/shardwise/cli").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node) != "Table.grid":  # rich's
                assert node.attr not in ("world", "grid", "lockstep"), f"{path}:{node.lineno}"
