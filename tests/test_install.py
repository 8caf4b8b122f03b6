"""The package as users get it: built from a copy of the tree, and run far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"src/shardwise": "shardwise"} | {
    name: f"shardwise/{name}" for name in ("engines", "plugins", "configs")
}
#: Each host and each engine. `tests/cli` has their whole product.
RUNS = [("plain", "ddp"), ("lightning", "fsdp"), ("catalyst", "sharded_ddp"), ("plain", "oss")]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def call(*command, cwd):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))
    }
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    """By relative path. rglob does not follow the symlinks that src/shardwise keeps for the type checker."""
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, because a build leaves folders behind that would feed stale files into the next one."""
    copy = tmp_path_factory.mktemp("source") / "shardwise"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "runs", "venv")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=ignored)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(source, folder / "source", symlinks=True)
    call(*PIP, "wheel", *OFFLINE, "./source", cwd=folder)
    return next(folder.glob("*.whl"))


def test_wheel_holds_every_file_of_the_tree_and_nothing_else(source, wheel):
    tree = {f"{package}/{name}" for folder, package in FOLDERS.items() for name in files_in(source / folder)}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == tree


@pytest.fixture(scope="module")
def installs(source, wheel, tmp_path_factory):
    """A virtual environment with the wheel, and one with the git URL."""
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for step in (["init"], ["add", "."], ["commit", "-m", "The tree"]):
        call(*git, *step, cwd=source)
    folders = []
    for requirement in (wheel, f"git+{source.as_uri()}"):
        folders.append(folder := tmp_path_factory.mktemp("venv"))
        venv.create(folder, symlinks=True)
        # A folder named in a .pth file lends its packages, but its own .pth files, which make the
        # editable install, are not read.
        (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        call(
            *PIP,
            "--python",
            folder / "bin/python",
            "install",
            *OFFLINE,
            "--ignore-installed",
            requirement,
            cwd=folder,
        )
    return folders


@pytest.mark.install
def test_wheel_and_git_url_install_the_same_files_and_import_only_those(installs):
    packages = [next(folder.glob("lib/*/site-packages/shardwise")) for folder in installs]
    assert files_in(packages[0]) == files_in(packages[1])
    for folder, package in zip(installs, packages, strict=True):
        assert {path.name.split("-")[0] for path in package.parent.iterdir()} == {"shardwise", "borrowed.pth"}
        where = call(
            folder / "bin/python", "-c", "import shardwise.engines as e; print(e.__file__)", cwd=folder
        )
        assert Path(where.strip()).is_relative_to(package)


@pytest.fixture(scope="module")
def losses(installs, tmp_path_factory):
    """`losses(host, engine)` trains once. The two installs take turns."""
    folder = tmp_path_factory.mktemp("work")
    shutil.copy(ROOT / "LICENSE", folder / "book.txt")

    def train(host, engine):
        output = folder / f"{host}-{engine}"
        if not output.exists():
            command = installs[RUNS.index((host, engine)) % 2] / "bin/shardwise"
            settings = f"host={host} engine.name={engine} devices=2 steps=12 data.path=book.txt"
            call(command, "train", "gpt", *settings.split(), f"output={output}", cwd=folder)
        rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
        return {row["step"]: row["loss"] for row in rows}

    return train


@pytest.mark.install
@pytest.mark.parametrize(("host", "engine"), RUNS)
def test_every_host_and_engine_ends_on_the_same_lower_loss(losses, host, engine):
    found = losses(host, engine)
    assert found[12] < found[1] - 1
    assert found == pytest.approx(losses(*RUNS[0]), abs=1e-4)


@pytest.mark.install
@pytest.mark.timeout(900)
def test_the_fine_tuning_example_makes_an_adapter_of_a_hub_model(installs, tmp_path):
    rows = [
        {"prompt": f"What comes after {n}?", "completion": f" It is {n + 1}." * (1 + n % 3)}
        for n in range(20)
    ]
    (tmp_path / "mine.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = "data.path=mine.jsonl data.length=32 devices=2 steps=3 batch_size=4 output=run"
    call(installs[0] / "bin/shardwise", "train", "finetune", *settings.split(), cwd=tmp_path)
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 3
    assert 0 < last["validation_loss"] < 8  # random weights would give 10.8
    script = """
import peft, transformers
model = peft.AutoPeftModelForCausalLM.from_pretrained("run/model")
transformers.AutoTokenizer.from_pretrained("run/model")
print(all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name))
"""
    assert call(installs[0] / "bin/python", "-c", script, cwd=tmp_path).split()[-1] == "True"
