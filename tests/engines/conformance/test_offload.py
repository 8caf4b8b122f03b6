"""`cpu_offload` moves bytes to the host and changes no weight. On a CPU it moves nothing, so most tests need CUDA."""

import contextlib
import gc

import pytest
import torch
from torch import nn

from tests.engines.conformance.harness import assert_close, mse
from tests.engines.conformance.test_device import waits_forbidden
from tests.engines.conformance.test_loops import accumulating
from tests.ranks import IS_EMULATED

pytestmark = pytest.mark.parametrize("name", ["oss", "sharded_ddp", "fsdp"])
on_gpus = pytest.mark.only_on("nccl")
MASTERS = {"precision": "bf16", "master_weights": True}


def same_as_on_the_device(cluster, script, **options):
    """Where 16 bits leave one plain process no exact reference."""
    assert_close(cluster.run(script, cpu_offload=True, **options), cluster.run(script, **options))


def test_it_accumulates_in_and_out_of_no_sync_and_clips(cluster):
    scripts = accumulating([1, 1, 0, 1], 0.1), accumulating([0, 0, 1, 0])
    cluster.assert_parity(lambda run: [script(run) for script in scripts], cpu_offload=True)


def with_edits(run):
    model, optimizer = run.prepared()
    for seed in range(4):
        model.stem.requires_grad_(seed > 0)
        run.backward(model, seed)
        model.head.weight.data.mul_(0.5)
        model.head.bias.grad.mul_(torch.tensor(0.5, device=run.engine.device))
        model.head.weight.grad.clamp_(-0.25, 0.25)
        if seed == 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        run.engine.step(optimizer)
        run.engine.zero_grad(optimizer, set_to_none=bool(seed % 2))
    return run.weights(model)


@on_gpus
def test_edits_of_weights_and_gradients_reach_the_host(cluster):
    cluster.assert_parity(with_edits, cpu_offload=True)
    same_as_on_the_device(cluster, with_edits, **MASTERS)


@on_gpus
@pytest.mark.parametrize("master_weights", [False, True])
def test_fp16_skips_an_overflow_and_clips_the_unscaled_gradient(cluster, master_weights):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0, torch.inf)
        assert (run.step(optimizer), run.engine.loss_scale) == (False, 128)
        for seed in range(2):
            run.backward(model, seed)
            run.backward(model, seed + 2)
            norm = run.engine.clip_grad_norm(optimizer, 0.1)
            assert run.step(optimizer)
        return norm, run.weights(model)

    same_as_on_the_device(
        cluster, script, precision="fp16", scaler={"init_scale": 256}, master_weights=master_weights
    )


@on_gpus
def test_a_fused_step_gets_torchs_scaler_and_its_rate_from_the_device(cluster):
    def script(run):
        rate, scaler = torch.tensor(0.01, device=run.engine.device), torch.amp.GradScaler(init_scale=64.0)
        model, optimizer = run.prepared(
            optimizer=lambda own: torch.optim.Adam(own, rate, eps=0.1, fused=True)
        )
        for seed, factor in enumerate([1, torch.inf, 1]):
            scaler.scale(run.loss(model, seed) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return run.weights(model)

    same_as_on_the_device(cluster, script)


class Normalised(torch.optim.Optimizer):
    """Needs whole tensors, and is not one of torch's."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                total = self.state[parameter].setdefault("total", torch.zeros_like(parameter))
                parameter -= 0.05 * total.add_(parameter.grad) / (total.norm() + 1)


@on_gpus
@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adafactor, Normalised])
def test_any_optimizer_steps_on_the_host(cluster, kind):
    cluster.assert_parity(lambda run: run.train(*run.prepared(optimizer=kind)), 1e-5, cpu_offload=True)


@on_gpus
@pytest.mark.parametrize("options", [{}, MASTERS], ids=["fp32", "masters"])
def test_a_run_resumes_with_or_without_it_and_state_never_visits_the_device(cluster, options, tmp_path):
    def start(run):
        model, optimizer = run.prepared(optimizer=torch.optim.AdamW)
        run.train(model, optimizer)
        run.engine.save(tmp_path / "saved", model=model, optimizer=optimizer)
        return run.train(model, optimizer, [4, 5])

    def resume(run):
        model, optimizer = run.prepared(optimizer=torch.optim.AdamW)
        run.engine.load(tmp_path / "saved", model=model, optimizer=optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
        homes = {entry["exp_avg"].device.type for entry in optimizer.state.values()}
        assert homes == {"cpu" if run.engine.options.cpu_offload else "cuda"}
        return run.train(model, optimizer, [4, 5])

    for saves, loads in ((True, True), (True, False), (False, True)):
        expected = cluster.run(start, cpu_offload=saves, **options)
        assert_close(cluster.run(resume, cpu_offload=loads, **options), expected)


@on_gpus
def test_an_average_is_applied_and_a_released_model_trains_on(cluster):
    def script(run):
        model, optimizer = run.prepared()
        average, (x, _) = run.engine.average_weights(model, 0.5), run.batch(9)
        for seed in range(2):
            run.train(model, optimizer, [seed])
            average.update()
        with average.applied(), torch.no_grad():
            averaged = model(x)
        run.engine.release(model)
        mse(model(x), averaged).backward()
        optimizer.step()
        return averaged, model.state_dict()

    same_as_on_the_device(cluster, script)


@on_gpus
@pytest.mark.parametrize("options", [{}, MASTERS], ids=["fp32", "masters"])
def test_no_copy_blocks_in_a_steady_step(cluster, options):
    def script(run):
        model, optimizer = run.prepared(optimizer=torch.optim.AdamW)
        batches, travelling = [run.batch(seed) for seed in range(14)], []
        if IS_EMULATED:
            from tests.emulated_cuda.api import copies_in_background

            model.blocks[0].up.register_full_backward_hook(
                lambda *_: travelling.append(copies_in_background())
            )
        for step in range(7):
            with waits_forbidden() if step > 4 else contextlib.nullcontext():
                for x, y in run.engine.accumulate(batches[2 * step : 2 * step + 2]):
                    run.engine.forward_backward(model, x, y, mse)
                run.step(optimizer)
        assert not IS_EMULATED or travelling[-1] > 0

    cluster.run(script, cpu_offload=True, bucket_mb=0.0005, **options)


def bytes_per_parameter(run):
    """On the device, beside the transport's buffers: before the update, and between steps."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(384, 384, bias=False), nn.Tanh()) for _ in range(32)))
    model, optimizer = run.prepared(model, torch.optim.AdamW)
    for seed in range(2):
        with run.engine.autocast():
            loss = model(run.rows(seed, 384)).float().square().mean()
        run.engine.backward(loss)
        held = [torch.cuda.memory_allocated()]
        run.step(optimizer)
        held.append(torch.cuda.memory_allocated())
    return [(one - before) / (32 * 384 * 384) for one in held]


@on_gpus
def test_only_the_weights_stay_on_the_device(cluster):
    """And under oss the whole gradient, which it reduces once a step."""
    stays = {"oss": 4, "sharded_ddp": 2, "fsdp": 0}[cluster.name]
    offloaded, plain = (
        cluster.run(bytes_per_parameter, cpu_offload=one, **MASTERS)[0] for one in (True, False)
    )
    assert offloaded == pytest.approx([stays, stays], abs=0.25)
    assert min(plain) > stays + 11.9 / cluster.size
