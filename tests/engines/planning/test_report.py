"""`engine.report()`, and our names in torch.profiler. A slowed rank sleeps far longer than any step's noise."""

import copy
import io
import json
import time
import weakref

import pytest
import torch
from torch import nn

import shardwise
from tests.engines.conformance.harness import ENGINES, Block, Cluster, Net, mse
from tests.engines.conformance.test_memory import MODEL_BYTES, WIDTH, expected, growth, stack
from tests.engines.planning.measuring import language_model

NAP = 0.1
PARTS = ["data", "forward", "backward", "update", "waiting"]


class Naps:
    """Sleeps in `phase` of each step, which a loop may change. It is a dataset, and has hooks for a layer."""

    def __init__(self, layer, phase=None):
        self.phase = phase
        layer.register_forward_hook(self._after_forward)

    def __call__(self, phase):
        if phase == self.phase:
            time.sleep(NAP)

    def batches(self, count):
        for _ in range(count):
            self("data")
            yield torch.randn(4, 7), torch.randn(4, 5)

    def _after_forward(self, module, args, output):
        self("forward")
        if output.requires_grad:
            output.register_hook(lambda _: self("backward"))


def layers():
    return nn.Sequential(nn.Linear(7, 13), Block(), Block(), nn.Linear(13, 5))


def slowed(run, rank, phase, loop):
    engine, model = run.engine, layers()
    naps = Naps(model[2].up, phase if engine.rank == rank else None)
    model, optimizer = run.prepared(model)
    batches = engine.prepare_loader(naps.batches(4), shard=False) if loop == "engine" else naps.batches(4)
    for x, y in batches:
        if loop == "plain":
            mse(model(x.to(engine.device)), y.to(engine.device)).backward()
        elif engine.parallelism.splits_forward:
            engine.forward_backward(model, torch.ones(4, 7), torch.ones(4, 5), mse)
        else:
            engine.backward(mse(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    return engine.report()


def assert_blames(reports, rank, phase):
    for own, report in enumerate(reports):
        assert report.slowest_rank == rank, str(report)
        assert report.advice.startswith(f"Rank {rank} takes"), str(report)
        assert f"longer in {phase}" in report.advice, str(report)
        assert max(PARTS, key=report.seconds.get) == (phase if own == rank else "waiting"), str(report)
        assert report.seconds["step"] == pytest.approx(sum(map(report.seconds.get, PARTS)))
        assert str(report) == str(reports[0])


@pytest.mark.parametrize("phase", ["data", "forward", "backward"])
@pytest.mark.parametrize("name", ENGINES)
def test_the_rank_that_is_slowed_is_named_with_the_phase(ranks, name, phase):
    turn = ENGINES.index(name) + PARTS.index(phase)
    size, transport = (2, "network") if turn % 2 else (3, "auto")
    rank, loop = turn % size, "plain" if turn % 3 else "engine"
    cluster = Cluster(ranks(size), name, {"transport": transport})
    assert_blames(cluster.run(lambda run: slowed(run, rank, phase, loop)), rank, phase)


@pytest.mark.parametrize("phase", ["data", "forward", "backward"])
def test_a_slowed_pipeline_stage_is_named(ranks, phase):
    cluster = Cluster(ranks(2), "pipeline", {"balance": [2, 2], "chunks": 1, "checkpoint": "never"})
    assert_blames(cluster.run(lambda run: slowed(run, 1, phase, "own loader")), 1, phase)


def test_a_plain_backward_is_seen_where_no_batch_is_watched(ranks):
    cluster = Cluster(ranks(2), "sharded_ddp", {"batch_statistics": "per_rank"})
    assert_blames(cluster.run(lambda run: slowed(run, 0, "backward", "plain")), 0, "backward")


@pytest.mark.parametrize("phase", ["data", "forward", "backward"])
def test_one_process_with_a_plain_loop_finds_its_slow_phase(ranks, phase):
    (report,) = Cluster(ranks(1), "single", {}).run(lambda run: slowed(run, 0, phase, "plain"))
    assert max(PARTS, key=report.seconds.get) == phase
    assert report.seconds["waiting"] == report.slowest_rank == 0
    assert ("loader" in report.advice) == (phase == "data")


def test_the_first_step_an_evaluation_and_a_checkpoint_are_left_out(ranks, tmp_path):
    def script(run):
        engine, (model, optimizer) = run.engine, run.prepared()
        before = engine.report()
        for step in range(7):
            if step == 2 and engine.rank == 0:
                with torch.no_grad():
                    model(run.batch(0)[0])
            if step == 4:
                engine.save(tmp_path / "saved", model=model)
            time.sleep(3 * NAP if step in (0, 2, 4) and engine.rank == 0 else 0)
            time.sleep(NAP if step in (1, 5) and engine.rank == 1 else 0)  # as a loader that stalls at times
            run.backward(model, step)
            run.step(optimizer)
        return before, engine.report()

    for before, report in Cluster(ranks(2), "ddp", {}).run(script):
        assert (before.steps, before.seconds["step"]) == (0, 0)
        assert str(before).endswith("No step has been taken yet.")
        assert (report.steps, report.slowest_rank) == (4, 1)


def test_only_the_recent_steps_count_however_many_have_run():
    with shardwise.create_engine("single", device="cpu") as engine:
        model = nn.Linear(2, 2)
        model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters()))
        for _ in range(400):
            engine.backward(model(torch.ones(2)).sum())
            engine.step(optimizer)
        assert len(engine.parallelism.world.clock._stamps) < 1024
        assert engine.report().steps == 20


@pytest.mark.parametrize("name", ENGINES)
def test_bytes_are_those_of_the_live_tensors_and_of_the_plan(ranks, name):
    def script(run):
        return growth(run), run.engine.report()

    cluster = Cluster(ranks(3), name, {})
    for live, report in cluster.run(script, bucket_mb=0.03):
        held = [report.bytes[kind] / MODEL_BYTES for kind in ("weights", "gradients", "optimizer")]
        assert held == pytest.approx(expected(cluster)[:3], abs=0.02)
        assert held[::2] == pytest.approx(live[:3:2], abs=0.02)
        planned = (
            report.planned.parameter_bytes,
            report.planned.gradient_bytes,
            report.planned.optimizer_bytes,
        )
        assert held == pytest.approx([one / MODEL_BYTES for one in planned], abs=0.02)
        assert report.bytes["peak"] >= sum(held) * MODEL_BYTES
        assert json.loads(json.dumps(report.as_dict()))["bytes/weights"] >= report.bytes["weights"]


@pytest.mark.parametrize(("name", "sizes"), [("oss", [1 / 2, 1 / 2, 3 / 2]), ("fsdp", [1 / 2, 1 / 2, 1])])
def test_master_weights_count_as_the_plan_counts_them(ranks, name, sizes):
    def script(run):
        model, optimizer = run.prepared(stack(), torch.optim.Adam)
        run.engine.forward_backward(model, run.rows(0, WIDTH).bfloat16(), run.rows(1, WIDTH), mse)
        run.step(optimizer)
        return run.engine.report()

    for report in Cluster(ranks(2), name, {}).run(script, precision="bf16", master_weights=True):
        held = [report.bytes[kind] / MODEL_BYTES for kind in ("weights", "gradients", "optimizer")]
        assert held == pytest.approx(sizes, abs=0.02)
        assert report.planned.state_bytes / MODEL_BYTES == pytest.approx(sum(sizes), abs=0.05)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"architecture": "llama"}, {"chunked_loss": True, "context_parallel": {"size": 2}}),
        ({"architecture": "llama"}, {"tensor_parallel": {"size": 2}}),
        ({"architecture": "mixtral"}, {"expert_parallel": {"size": 2}}),
        pytest.param({"architecture": "llama", "quantize": "nf4"}, {}, marks=pytest.mark.scripts),
        pytest.param({"architecture": "llama", "quantize": "int8"}, {}, marks=pytest.mark.scripts),
    ],
    ids=["context", "tensor", "expert", "nf4", "int8"],
)
def test_other_layouts_hold_what_the_plan_beside_them_says(ranks, model, options):
    def script(run):
        task = language_model(length=8, **model)
        prepared = task.model()
        prepared, optimizer = run.prepared(prepared, torch.optim.AdamW)
        if task.fill:
            task.fill(run.engine, prepared)
        run.engine.forward_backward(prepared, *task.batch(1), task.loss_fn)
        run.step(optimizer)
        return run.engine.report()

    report, _ = Cluster(ranks(2), "fsdp", {}).run(script, **options)
    planned = report.planned.parameter_bytes, report.planned.gradient_bytes, report.planned.optimizer_bytes
    assert list(report.bytes.values())[:3] == pytest.approx(planned, rel=0.1)


def has_large_weights(module):
    return isinstance(module, nn.Linear) and module.weight.abs().max().item() > 0.1


@pytest.mark.parametrize(
    ("options", "words"),
    [({"wrap": has_large_weights}, "meta tensors"), ({"sharding": "hybrid"}, "needs a shard_size")],
    ids=["raises", "refuses"],
)
def test_a_report_without_a_plan_says_why(ranks, options, words):
    def script(run):
        run.prepared()
        return run.engine.report()

    for report in Cluster(ranks(2), "fsdp", {}).run(script, **options):
        assert report.planned is None
        assert words in report.why_unplanned
        assert f"The plan is left out. {report.why_unplanned}" in str(report)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_report_leaves_the_model_as_it_is():
    with shardwise.create_engine("single", device="cpu") as engine:
        model = nn.Sequential(nn.Tanh(), Block(), torch.jit.script(Block()))
        del model[0]  # after which its children are in another kind of table
        before = [*engine.prepare(model).modules(), *model.parameters()]
        assert engine.report().planned.parameter_bytes == engine.report().bytes["weights"]
        assert list(map(id, before)) == list(map(id, [*model.modules(), *model.parameters()]))


@pytest.mark.scripts
@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_the_peak_is_the_benchmarks(name, monkeypatch):
    def measure():
        from benchmarks.measure import _memory

        def train(engine, width):
            model = nn.Sequential(*(nn.Linear(width, width) for _ in range(16)))
            model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
            for _ in range(3):
                engine.forward_backward(model, torch.ones(8, width), torch.ones(8, width), mse)
                engine.step(optimizer)
                engine.zero_grad(optimizer)

        with shardwise.create_engine("ddp", device="cpu") as first:
            first.barrier()
            with shardwise.create_engine(name, device="cpu") as engine:
                train(engine, 8)
            before = _memory(first.device, "VmRSS")
            with shardwise.create_engine(name, device="cpu") as engine:
                train(engine, 1024)
                return _memory(first.device, "VmHWM") - before, engine.report().bytes["peak"]

    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    benchmarks, reported = shardwise.launch(measure, 2)
    assert reported == pytest.approx(benchmarks, rel=0.03)


@pytest.mark.parametrize("name", ENGINES)
def test_the_profiler_shows_our_work_by_name(ranks, name):
    def script(run):
        model, optimizer = run.prepared()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            for x, y in run.engine.prepare_loader([run.batch(0)], shard=False):
                mse(model(x), y).backward()
                run.engine.clip_grad_norm(optimizer, 1.0)
                run.step(optimizer)
        return {event.name for event in profiler.events() if event.name.startswith("shardwise::")}

    wanted = {"data", "backward", "update", "update (clipping)"}
    wanted |= {"reduce (blocks.1)", "all_gather (blocks.1)"} if name == "fsdp" else {"reduce"}
    wanted |= set() if name == "ddp" else {"all_gather"}
    for names in Cluster(ranks(2), name, {}).run(script):
        assert {f"shardwise::{one}" for one in wanted} <= names
        assert any(one.startswith("shardwise::waiting (") for one in names)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_prepared_model_can_still_be_copied_pickled_and_scripted():
    with shardwise.create_engine("single", device="cpu") as engine:
        model, x, stream = engine.prepare(Net()), torch.randn(2, 7), io.BytesIO()
        torch.save(model, stream)
        loaded = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
        dropped = weakref.ref(copy.deepcopy(model))
        assert dropped() is None
        for one in (loaded, copy.deepcopy(model), model):
            assert torch.equal(one(x), torch.jit.script(one)(x))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", ENGINES)
def test_a_gpu_is_timed_by_events_that_nothing_waits_for(ranks, name):
    def script(run):
        slowed(run, 1, "backward", "plain")
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run.engine.report()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_blames(Cluster(ranks(2, "nccl"), name, {"device": "cuda"}).run(script), 1, "backward")
