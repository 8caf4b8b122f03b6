"""The MkDocs hook that fills options.md from the descriptions in the source."""

import dataclasses
import html
import json

from shardwise import cli
from shardwise.cli.recipe import Recipe
from shardwise.configs.schema import option_classes
from shardwise.configs.spelling import option_class_in
from shardwise.engines.options import describe, option_types


def rows(options, prefix=""):
    for field in dataclasses.fields(options):
        if not field.repr:  # no key of a config
            continue
        annotation = option_types(options)[field.name]
        default = "" if field.default is dataclasses.MISSING else f"`{json.dumps(field.default)}`"
        takes = describe(annotation).replace("'", "`")
        meaning = html.escape(field.metadata["description"], quote=False).replace("|", r"\|")
        yield f"| `{prefix}{field.name}` | {meaning} | {takes} | {default} |"
        if nested := option_class_in(annotation):
            yield from rows(nested, f"{prefix}{field.name}.")


def table(lines):
    return "\n".join(["| name | meaning | takes | default |", "|---|---|---|---|", *lines, ""])


def engine_options():
    """A table for each set of engines that has options in common."""
    classes, engines_of, groups = dict(option_classes()), {}, {}
    for name, options in classes.items():
        for row in rows(options):
            engines_of.setdefault(row, []).append(f"`{name}`")
    for row, engines in engines_of.items():
        groups.setdefault(", ".join(engines) if len(engines) < len(classes) else "Every engine", []).append(
            row
        )
    return "\n".join(f"### {title}\n\n{table(lines)}" for title, lines in groups.items())


def commands():
    return "\n".join(
        f"### `{name}`\n\n```text\n{cli._parser(name).format_help()}```\n" for name in cli.COMMANDS
    )


def on_page_markdown(markdown, **_):
    parts = {
        "engine options": engine_options,
        "train keys": lambda: table(rows(Recipe)),
        "commands": commands,
    }
    for name, make in parts.items():
        if (mark := f"<!-- {name} -->") in markdown:
            markdown = markdown.replace(mark, make())
    return markdown
