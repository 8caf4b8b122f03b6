"""An ordinary accelerate loop gives, on several ranks, what the stock Accelerator does on one."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardwise import ConfigError
from tests.engines.pretrained.models import assert_same_state, auto_class, build
from tests.s3 import s3  # noqa: F401

accelerate = pytest.importorskip("accelerate")

from shardwise.plugins.transformers import ShardwiseAccelerator  # noqa: E402


def start(engine, **arguments):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    if engine is None:
        return accelerate.Accelerator(cpu=True, **arguments)
    return ShardwiseAccelerator(engine=engine, cpu=True, **arguments)


def parts(accelerator, shuffle=False):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(25, 5), torch.randn(25, 3))
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    # accelerate steps a scheduler once for each rank.
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2 * accelerator.num_processes, 0.5)
    return model, optimizer, DataLoader(data, 6 // accelerator.num_processes, shuffle), scheduler


def epoch(accelerator, model, optimizer, loader, scheduler, clip=None):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(x), y))
            if accelerator.sync_gradients and clip is not None:
                clip(accelerator, model)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


CLIPS = {
    "norm": lambda accelerator, model: accelerator.clip_grad_norm_(model.parameters(), 0.3),
    "value": lambda accelerator, model: accelerator.clip_grad_value_(model.parameters(), 0.05),
    "a part": lambda accelerator, model: accelerator.clip_grad_norm_(model[4].parameters(), 0.1),
}


@pytest.mark.parametrize(
    ("engine", "size", "clip"),
    [
        ("ddp", 3, "norm"),
        ("oss", 2, "value"),
        ("sharded_ddp", 3, "a part"),
        ("fsdp", 3, "norm"),
        ("fsdp", 2, "a part"),
    ],
)
def test_a_loop_that_accumulates_clips_and_evaluates(ranks, engine, size, clip):
    def job(engine):
        config = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
        accelerator = start(engine, gradient_accumulation_steps=2, dataloader_config=config)
        model, optimizer, loader, scheduler = accelerator.prepare(*parts(accelerator, shuffle=True))
        for _ in range(2):
            epoch(accelerator, model, optimizer, loader, scheduler, CLIPS[clip])
        outputs, counts, firsts = [], 0, []
        for x, _ in loader:
            with torch.no_grad():
                outputs.append(accelerator.gather_for_metrics({"y": model(x)})["y"])
            counts += len(accelerator.gather_for_metrics(x.mean().repeat(6 // accelerator.num_processes)))
            firsts += accelerator.gather_for_metrics(x[:, 0].tolist())
        return accelerator.get_state_dict(model), torch.cat(outputs), counts, firsts

    expected = job(None)
    assert expected[2] == 25
    torch.testing.assert_close(ranks(size).run(job, engine)[0], expected, rtol=0, atol=1e-6)


def test_objects_may_be_prepared_one_by_one_in_any_order(ranks):
    def job(engine):
        accelerator = start(engine)
        model, optimizer, loader, scheduler = parts(accelerator)
        loader, optimizer = accelerator.prepare(loader), accelerator.prepare(optimizer)
        model, scheduler = accelerator.prepare(model), accelerator.prepare(scheduler)
        assert accelerator.prepare(model, optimizer, loader) == (model, optimizer, loader)
        epoch(accelerator, model, optimizer, loader, scheduler)
        return accelerator.get_state_dict(model)

    assert_same_state(ranks(2).run(job, "fsdp")[0], job(None), 1e-6)


@pytest.mark.parametrize("stateful", [False, True])
def test_a_saved_state_resumes_within_an_epoch_under_another_engine(ranks, tmp_path, stateful):
    def job(engine, resume):
        accelerator = start(
            engine,
            project_config=accelerate.utils.ProjectConfiguration(tmp_path, None, True, total_limit=1),
            dataloader_config=accelerate.DataLoaderConfiguration(use_stateful_dataloader=stateful),
        )
        model, optimizer, loader, scheduler = accelerator.prepare(*parts(accelerator))

        def saving():
            for number, batch in enumerate(loader):
                yield batch
                if number < 2:
                    accelerator.save_state()

        if resume:
            accelerator.load_state()
            assert accelerator.save_iteration == 2
        rest = accelerator.skip_first_batches(loader, 0 if stateful else 2)
        epoch(accelerator, model, optimizer, rest if resume else saving(), scheduler)
        return accelerator.get_state_dict(model)

    expected = ranks(2).run(job, "sharded_ddp", False)[0]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["checkpoint_1"]
    assert_same_state(ranks(2).run(job, "fsdp", True)[0], expected, 1e-6)


def test_hooks_and_registered_objects_take_part_in_a_saved_state(tmp_path):
    accelerator = start("single")
    model, counter, seen = accelerator.prepare(parts(accelerator)[0]), nn.BatchNorm1d(1), []
    accelerator.register_for_checkpointing(counter)
    accelerator.register_save_state_pre_hook(
        lambda _, weights, folder: torch.save(weights[0], folder / "own.pt")
    )
    accelerator.register_load_state_pre_hook(lambda models, folder: seen.append((models.pop(), folder)))
    accelerator.save_state(tmp_path / "state")
    counter.num_batches_tracked += 1
    accelerator.load_state(tmp_path / "state")
    assert (seen, counter.num_batches_tracked) == ([(model, tmp_path / "state")], 0)
    assert_same_state(torch.load(tmp_path / "state/own.pt"), model.state_dict())


def test_a_state_goes_to_an_object_store(s3):  # noqa: F811
    accelerator = start("single")
    model = accelerator.prepare(parts(accelerator)[0])
    accelerator.save_state(f"{s3.url}/state")
    nn.init.zeros_(model[0].weight)
    accelerator.load_state(f"{s3.url}/state")
    assert_same_state(model.state_dict(), parts(accelerator)[0].state_dict())


def test_a_model_is_saved_in_either_of_accelerates_ways(ranks, tmp_path):
    def job():
        accelerator = start("fsdp")
        model = accelerator.prepare(build("llama"))
        accelerator.save_model(model, tmp_path / "ours")
        accelerator.unwrap_model(model).save_pretrained(
            tmp_path / "own",
            is_main_process=accelerator.is_main_process,
            state_dict=accelerator.get_state_dict(model),
        )

    ranks(2).run(job)
    for name in ("ours", "own"):
        assert_same_state(
            auto_class("llama").from_pretrained(tmp_path / name).state_dict(), build("llama").state_dict()
        )


def test_fp16_runs_on_a_cpu_and_skips_a_step_that_overflows():
    handler = accelerate.GradScalerKwargs(init_scale=2.0**40, backoff_factor=2.0**-30)
    accelerator = start("single", mixed_precision="fp16", kwargs_handlers=[handler])
    model, optimizer, loader, scheduler = accelerator.prepare(*parts(accelerator))
    dtypes = set()
    model[0].register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
    epoch(accelerator, model, optimizer, loader, scheduler)
    assert (dtypes, model(torch.ones(5)).dtype) == ({torch.float16}, torch.float32)
    assert (scheduler.scheduler.last_epoch, accelerator.engine.loss_scale) == (4, 1024)
    assert "forward" not in vars(accelerator.unwrap_model(model, keep_fp32_wrapper=False))


def test_master_weights_follow_fp32(ranks):
    def job(engine, **arguments):
        accelerator = start(engine, **arguments)
        model, optimizer, loader, scheduler = accelerator.prepare(*parts(accelerator))
        optimizer.param_groups[0]["lr"] = 1e-4
        epoch(accelerator, model, optimizer, loader, scheduler, CLIPS["norm"])
        return accelerator.get_state_dict(model), model[0].weight.dtype

    weights, dtype = ranks(2).run(
        job, {"name": "sharded_ddp", "master_weights": True}, mixed_precision="bf16"
    )[0]
    assert dtype == torch.bfloat16
    assert_same_state(weights, job(None)[0], 3e-6)


def test_what_would_go_wrong_in_silence_is_refused(monkeypatch):
    accelerator = start("single")
    loader = accelerator.prepare(parts(accelerator)[2])
    with pytest.raises(AttributeError, match="skip_first_batches"):
        DataLoader(loader.dataset, batch_sampler=loader.batch_sampler)
    assert len(list(accelerate.skip_first_batches(loader, 1))) == len(loader) - 1
    with pytest.raises(ConfigError, match="no rank runs the whole forward"):
        start("pipeline")
    with pytest.raises(ConfigError, match=r"fsdp_plugin= is set as well.*engine='fsdp'"):
        start("ddp", fsdp_plugin=object())
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(ConfigError, match="pass that config's path as engine="):
        start("ddp")
