"""Adapters and commands use the engine's calls, and never the ranks' own objects."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_no_plugin_or_command_reaches_into_the_ranks():
    for path in [*(ROOT / "plugins").rglob("*.py"), *(ROOT / "src/shardwise/cli").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node) != "Table.grid":  # rich's
                assert node.attr not in ("world", "grid", "lockstep"), f"{path}:{node.lineno}"


def test_the_adapters_import_few_of_the_engines_modules():
    import grimp

    graph = grimp.build_graph("shardwise", cache_dir=None)
    adapters = graph.find_descendants("shardwise.plugins")
    imported = {one for adapter in adapters for one in graph.find_modules_directly_imported_by(adapter)}
    assert 0 < len(imported & {"shardwise.engines", *graph.find_descendants("shardwise.engines")}) <= 12
