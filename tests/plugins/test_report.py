"""Under each host, the engine's report names a rank that was slowed, and the phase."""

import pytest
import torch
import torch.distributed as dist

from tests.engines.planning.test_report import Naps, assert_blames


class SlowSamples(torch.utils.data.Dataset):
    def __init__(self, samples, naps):
        self.samples, self.naps = samples, naps

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.naps("data")
        return self.samples[index]


def slow_rank_1(layer, phase):
    return Naps(layer, phase if dist.get_rank() == 1 else None)


def under_lightning(name, phase, folder):
    from tests.plugins.lightning.scene import play, samples

    def script(scene):
        module, trainer = scene.module(), scene.trainer(max_epochs=1)
        data = SlowSamples(samples(10), slow_rank_1(module.head, phase))
        trainer.fit(module, torch.utils.data.DataLoader(data))
        return trainer.strategy.engine.report()

    return play(script, f"shardwise_{name}", 2)


def under_catalyst(name, phase, folder):
    from tests.plugins.catalyst.task import dataset, network, train

    model = network()
    loader = torch.utils.data.DataLoader(SlowSamples(dataset(8), slow_rank_1(model[2], phase)))
    with train(name, model=model, loaders={"train": loader}, num_epochs=1).engine.core as engine:
        return engine.report()


def under_trainer(name, phase, folder):
    from tests.plugins.transformers.tuning import build, make, rows

    model = build("llama")
    data = SlowSamples(rows(8), slow_rank_1(model.model.norm, phase))
    args = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    trainer = make(name, folder, lambda: model, args=args, train_dataset=data)
    trainer.train()
    with trainer.engine as engine:
        return engine.report()


@pytest.mark.parametrize(("name", "phase"), [("oss", "data"), ("fsdp", "forward"), ("ddp", "backward")])
@pytest.mark.parametrize("host", [under_lightning, under_catalyst, under_trainer])
def test_the_rank_that_is_slowed_is_named(ranks, tmp_path, host, name, phase):
    assert_blames(ranks(2).run(host, name, phase, tmp_path), 1, phase)
