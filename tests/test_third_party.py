"""The example package, really installed, becomes an engine everywhere with no further code."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.reference import TASK, assert_ends_as, train_plainly
from tests.cli.test_train import train
from tests.ranks import RankPool

EXAMPLE = Path(__file__).parents[1] / "examples" / "third_party"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Two ranks of their own, because a process reads the entry points once."""
    folder = tmp_path_factory.mktemp("third_party")
    source = shutil.copytree(EXAMPLE, folder / "source")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", folder / "site", source],
        check=True,
    )
    pool = RankPool(2)
    pool.run(lambda site: sys.path.append(site), str(folder / "site"))
    yield pool
    pool.stop()


def test_the_example_is_under_sixty_lines_with_its_packaging():
    files = EXAMPLE / "late_ddp.py", EXAMPLE / "pyproject.toml"
    assert sum(len(file.read_text().splitlines()) for file in files) < 60


@pytest.mark.parametrize("host", ["plain", "lightning", "catalyst"])
def test_chosen_in_yaml_it_trains_as_one_plain_process_under_every_host(installed, tmp_path, host):
    (tmp_path / "engine.yaml").write_text("engine: {name: late_ddp, float64: true}")
    installed.run(train, TASK, str(tmp_path / "engine.yaml"), f"host={host}", f"output={tmp_path / 'run'}")
    assert_ends_as(tmp_path / "run", train_plainly())


def test_it_is_a_lightning_strategy_string_and_in_the_schema_and_passes_check(installed):
    def look():
        from lightning.pytorch import Trainer

        import shardwise.plugins.lightning  # noqa: F401
        from shardwise.cli import main
        from shardwise.configs import json_schema

        trainer = Trainer(strategy="shardwise_late_ddp", accelerator="cpu", logger=False)
        status = main(["check", TASK, "--engines", "late_ddp"])
        return trainer.strategy.engine.name, "Average in float64" in str(json_schema()), status

    assert installed.run(look) == [("late_ddp", True, 0)] * 2
