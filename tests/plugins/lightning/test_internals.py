"""Each private name of Lightning that the adapter uses is where `internals` says, and is used nowhere else."""

import ast
import importlib
from pathlib import Path

import pytest
from torch.utils.data import SubsetRandomSampler

from shardwise.plugins.lightning import internals
from shardwise.plugins.lightning.hosts import Host
from tests.plugins.lightning.scene import play

SEAMS = {name: seam for name, seam in vars(internals).items() if isinstance(seam, internals.Seam)}
SEAMS |= {seam.path: seam for seam in internals.ALL_RESULTS}


@pytest.fixture(scope="module", params=["lightning.pytorch", "pytorch_lightning"])
def roots(request):
    """One object of each kind, from the middle of a stock run."""

    def script(scene):
        def collect(self, trainer, module, *args):
            entry = next(iter(internals.logged_entries(trainer)))[1]
            found.update(trainer=trainer, loop=trainer.fit_loop.epoch_loop.val_loop, entry=entry)
            for name, seam in SEAMS.items():
                if seam.root in found:
                    found[name] = seam.of(found[seam.root])

        stock, fabric = scene.pl.callbacks, scene.package.replace("pytorch_lightning", "lightning_fabric")
        fabric = fabric.replace(".pytorch", ".fabric")
        wrapper = importlib.import_module(f"{fabric}.utilities.distributed").DistributedSamplerWrapper
        found = {
            "checkpoint": stock.ModelCheckpoint(),
            "stopping": stock.EarlyStopping("loss"),
            "finder": stock.LearningRateFinder(),
            "logger": scene.pl.loggers.CSVLogger("unused"),
            "sampler": wrapper(SubsetRandomSampler([1, 2]), 1, 0),
            "launcher": scene.pl.Trainer(
                strategy="ddp_spawn", devices=2, accelerator="cpu"
            ).strategy.launcher,
            "hosts": (Host(scene.package), Host(fabric)),
        }
        trainer = scene.trainer(callbacks=[scene.callback(on_validation_batch_end=collect)], max_epochs=1)
        trainer.fit(scene.module(), scene.train_loader(2), scene.loader(2))
        return found

    return play(script, None, 1, package=request.param)


@pytest.mark.parametrize("name", SEAMS)
def test_private_name_exists(roots, name):
    seam = SEAMS[name]
    if seam.root in roots:
        assert name in roots
    else:
        assert roots["hosts"][name.startswith("FABRIC")].private(seam) is not None


def test_no_other_module_reads_a_private_name_or_a_frame():
    for path in Path(internals.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.name != "internals.py" else ():
            is_private = isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_"
            if is_private or getattr(node, "attr", None) in ("f_locals", "currentframe"):
                assert ast.unparse(node.value) in ("self", "super()", "plugin", "os"), f"{path}:{node.lineno}"


def test_run_leaves_nothing_on_lightnings_objects(ranks, tmp_path):
    def script(scene):
        def attributes():
            owners = [seam._owner(trainer)[0] for seam in SEAMS.values() if seam.root == "trainer"]
            return [
                {k for k, v in vars(one).items() if callable(v)} - {"log", "log_dict"}
                for one in (*owners, saving)
            ]

        saving = scene.pl.callbacks.ModelCheckpoint(tmp_path)
        trainer = scene.trainer(callbacks=[saving], enable_checkpointing=True)
        before = attributes()
        trainer.fit(scene.module(), scene.train_loader(4), scene.loader(2))
        return attributes() == before

    assert ranks(2).run(play, script, "shardwise_fsdp", 2) == [True, True]
