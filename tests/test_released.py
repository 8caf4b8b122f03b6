"""A program that follows the docs or the examples of a release keeps working.

They are read from the history. What today's docs and examples still hold word for word is run by their own tests.
"""

import io
import pathlib
import re
import subprocess
import sys
import tarfile

import pytest
import yaml

import shardwise
from tests import manual
from tests.engines.conformance.harness import Cluster
from tests.ranks import RankPool

RELEASE = "9da134c"

if not (manual.ROOT / ".git").exists():
    pytest.skip("needs the history", allow_module_level=True)


def released_files():
    command = ["git", "archive", RELEASE, "README.md", "docs", "examples"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command, cwd=manual.ROOT))) as archive:
        return {
            pathlib.Path(one.name): archive.extractfile(one).read().decode()
            for one in archive
            if one.isfile()
        }


FILES = released_files()
PAGES = {path: text for path, text in FILES.items() if path.suffix == ".md"}
#: Each example's files, and the arguments that make Python run it.
EXAMPLES = {path.name: [path] for path in FILES if path.match("examples/*.py")} | {
    "catalyst_run.yaml": ["-m", "catalyst.contrib.scripts.run", "-C", "examples/catalyst_run.yaml"],
    "lightning_cli.py": ["examples/lightning_cli.py", "fit", "--config", "examples/lightning_cli.yaml"],
}


def has_changed(name):
    """The example, or the YAML file beside it."""
    paths = [path for path in FILES if path.parts[0] == "examples" and path.stem == name.partition(".")[0]]
    return any(not (now := manual.ROOT / path).exists() or now.read_text() != FILES[path] for path in paths)


@pytest.fixture
def checkout(tmp_path):
    for path, text in FILES.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    return tmp_path


@pytest.mark.scripts
@pytest.mark.timeout(400)
@pytest.mark.parametrize("code", manual.blocks(PAGES, "python"))
def test_a_script_still_runs(code, tmp_path):
    if code in [block.values[0] for block in manual.blocks(manual.PAGES, "python")]:
        pytest.skip("today's docs show it")
    manual.run_script(code, tmp_path)


@pytest.mark.scripts
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_still_runs(name, checkout):
    if not has_changed(name):
        pytest.skip("it is today's")
    manual.run_python(*EXAMPLES[name], folder=checkout)


@pytest.mark.parametrize("code", manual.blocks(PAGES, "py"))
def test_a_fragment_still_fits(code):
    manual.check_fragment(code)


@pytest.mark.parametrize("code", manual.blocks(PAGES, "yaml", holding="^engine:"))
def test_an_engine_block_is_still_valid(code):
    assert isinstance(shardwise.from_config(yaml.safe_load(code)), shardwise.Engine)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_names_and_commands_still_exist(page):
    manual.check_prose(PAGES[page])


def test_a_parallelism_still_has_what_its_authors_were_told_to_override():
    table = PAGES[pathlib.Path("docs/extending.md")].split("| member |")[1].split("\n\n")[0]
    names = [name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)", row.split("|")[1])]
    with shardwise.create_engine("single") as engine:
        assert len(names) == 14
        assert [name for name in names if not hasattr(engine.parallelism, name)] == []


def test_the_third_party_engine_still_trains_as_one_process(checkout):
    def register():
        sys.path.append(str(checkout / "examples/third_party"))
        shardwise.engines.register_parallelism("late_ddp", __import__("late_ddp").LateDataParallel)

    pool = RankPool(2)  # of its own, because a name stays registered
    try:
        pool.run(register)
        Cluster(pool, "late_ddp", {}).assert_parity(lambda run: run.train(*run.prepared()), float64=True)
    finally:
        pool.stop()


@pytest.mark.parametrize(
    "code",
    [
        "engine.stride(optimizer)",
        "engine.step(optimizer, closed=None)",
        "shardwise.create_engine('ddp', sharding='full')",
        "shardwise.engines.checkpoint.earliest(folder)",
        "from shardwise.engines import Motor",
    ],
)
def test_a_fragment_that_no_longer_fits_is_noticed(code):
    with pytest.raises((AttributeError, TypeError, shardwise.ConfigError)):
        manual.check_fragment(code)
