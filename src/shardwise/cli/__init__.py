"""The `shardwise` command.

A command is a module of this package, named in `COMMANDS`, with a docstring whose first line sums it up,
`EXAMPLE`, `add_arguments(parser)` and `run(arguments)`, which returns an exit status or None.
"""

import argparse
import ast
import importlib
import importlib.metadata
import os
import re
import select
import signal
import sys
import sysconfig
import textwrap
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

import shardwise  # its names load torch on first use, which --help and --version need not wait for

COMMANDS = ["train", "plan", "check", "config", "export"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 2 for bad input, 128 plus a signal that stopped it, else 1."""
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0].startswith("-"):
        overview = _overview()
        overview.parse_args(words)
        overview.print_help(sys.stderr)
        return 2
    if words[0] not in COMMANDS:
        from shardwise.engines.errors import suggest

        print(f"error: Unknown command {words[0]!r}. {suggest(words[0], COMMANDS)}", file=sys.stderr)
        return 2
    arguments = _parser(words[0]).parse_intermixed_args(words[1:])
    from shardwise.configs import secrets

    with secrets.hiding():
        return _run(words[0], arguments, has_secrets=lambda: bool(secrets.known))


def _run(name: str, arguments: argparse.Namespace, *, has_secrets: Callable[[], bool]) -> int:
    # A warning's place in our code means nothing to the user of a command.
    usual, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        status = _command(name).run(arguments) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except shardwise.Preempted as stop:
        return 128 + stop.signal
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _reader_has_left():
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or exit would flush it again
            return 128 + signal.SIGPIPE
        cause = error.error if isinstance(error, shardwise.RankError) and error.error else error
        if isinstance(cause, shardwise.Preempted):
            return 128 + cause.signal
        if arguments.traceback and not has_secrets():
            raise
        whole = "".join(traceback.format_exception(error))
        sys.stderr.write(whole if arguments.traceback else f"{_explained(error, cause)}\n")
        return 2 if isinstance(cause, shardwise.ConfigError) else 1
    finally:
        warnings.formatwarning = usual


def _format_warning(message: Warning | str, *place: object, **more: object) -> str:
    return f"warning: {message}\n"


def _reader_has_left() -> bool:
    """As `head` does, which is no fault of the command."""
    if not hasattr(select, "poll"):  # Windows
        return False
    poll = select.poll()
    poll.register(1, select.POLLERR)
    return bool(poll.poll(0))


def _source(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.py")


def _command(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def _overview() -> argparse.ArgumentParser:
    docstrings = {name: ast.get_docstring(ast.parse(_source(name).read_bytes())) or "" for name in COMMANDS}
    rows = [f"  {name:8}" + docstring.partition("\n")[0] for name, docstring in docstrings.items()]
    parser = argparse.ArgumentParser(
        prog="shardwise",
        usage="shardwise [-h] [--version] COMMAND ...",
        description="\n".join(["commands:", *rows]),
        epilog="example:\n  shardwise train gpt engine.name=fsdp\n\nEach command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"shardwise {_version()}")
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("shardwise")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _parser(name: str) -> argparse.ArgumentParser:
    command = _command(name)
    parser = argparse.ArgumentParser(
        prog=f"shardwise {name}",
        description=command.__doc__,
        epilog=f"example:\n{textwrap.indent(textwrap.dedent(command.EXAMPLE).strip(), '  ')}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(parser)
    parser.add_argument("--traceback", action="store_true", help="on an error, print the whole traceback")
    return parser


def _explained(error: Exception, cause: BaseException) -> str:
    """The message, last, and above it the line of the user's own code that led there."""
    if isinstance(cause, shardwise.ConfigError):  # the same on every rank
        message = str(cause)
    else:
        message = (
            str(error) if isinstance(error, shardwise.ShardwiseError) else f"{type(error).__name__}: {error}"
        )
    report = "".join(
        traceback.format_exception(error.__cause__ if isinstance(error, shardwise.RankError) else error)
    )
    libraries = (*sysconfig.get_paths().values(), str(Path(__file__).parent.parent), "<")
    frames = re.findall(r'File "(.+)", line (\d+), in (\S+)', report)
    lines = [f"In {name} ({file}:{line}):" for file, line, name in frames if not file.startswith(libraries)]
    lines = lines[-1:]
    if not isinstance(cause, shardwise.ShardwiseError):
        lines.insert(0, "Add --traceback to see the whole stack.")
    return "\n".join([*lines, f"error: {message}"])
