"""Wherever Ctrl-C strikes, no weight is read that has not arrived, and a save works or says why not."""

import contextlib
import os
import sys

import pytest
import torch
from torch import nn

import shardwise
from tests.engines.conformance.harness import Block, mse, sgd

#: Set it to 1 to try every line.
STRIDE = int(os.environ.get("SHARDWISE_INTERRUPT_STRIDE", "0"))
CASES = [
    ("ddp", {}),
    ("oss", {}),
    ("sharded_ddp", {"overlap_all_gather": True, "transport": "network"}),
    ("fsdp", {}),
    ("fsdp", {"forward_prefetch": True, "transport": "network"}),
]


@contextlib.contextmanager
def ctrl_c_at(count):
    """Raises before the `count`-th line of the engine's own code. Yields the lines that have run."""
    seen = []

    def trace(frame, event, _):
        if "engines" not in frame.f_code.co_filename or "tests" in frame.f_code.co_filename:
            return None
        if event == "line":
            seen.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
            if len(seen) == count:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield seen
    finally:
        sys.settrace(None)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block())
    return model, sgd(model.parameters())


def step(engine, model, optimizer, x):
    optimizer.zero_grad()
    engine.forward_backward(model, x, x, mse)
    optimizer.step()


def outputs_after_each_step(x):
    model, optimizer = build()
    outputs = []
    for _ in range(2):
        optimizer.zero_grad()
        mse(model(x), x).backward()
        optimizer.step()
        outputs.append(model(x).detach())
    return outputs


def interrupted(name, options, count, folder):
    """The lines of the second step, and what the model and a checkpoint of it give afterwards, or the refusals."""
    x, results = torch.linspace(-1, 1, 26).view(2, 13), {}
    with shardwise.create_engine(name, timeout=10, **options) as engine:
        model, optimizer = engine.prepare(*build())
        step(engine, model, optimizer, x)
        try:
            with ctrl_c_at(count) as lines:
                step(engine, model, optimizer, x)
            raise KeyboardInterrupt  # on a rank that had fewer lines to run
        except (KeyboardInterrupt, shardwise.PeerError):
            try:
                engine.save(folder, model=model)
                results["saved"] = None
            except shardwise.ShardwiseError as error:
                results["refusal"] = str(error)
        with contextlib.suppress(shardwise.ShardwiseError), torch.no_grad():
            results["model"] = model(x)
    if "saved" in results:
        with shardwise.create_engine("ddp", timeout=10) as engine:
            engine.load(folder, model=(model := engine.prepare(build()[0])))
            results["saved"] = model(x).detach()
    elif name == "ddp":  # whose weights never travel: a step that was cut short is as torn as one process's
        results.pop("model", None)
    return lines, results, outputs_after_each_step(x)


@pytest.mark.timeout(0 if STRIDE else 180)
@pytest.mark.parametrize("lag", [0, 150], ids=["alike", "apart"])
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_after_ctrl_c_the_weights_are_those_of_a_whole_step_or_refused(ranks, tmp_path, name, options, lag):
    def script(count):
        count += count and lag * torch.distributed.get_rank()
        return interrupted(name, options, count, tmp_path / "saved")

    lines = ranks(2).run(script, 0)[0][0]
    counts = sorted({line: at for at, line in reversed(list(enumerate(lines, 1)))}.values())
    saves = 0
    for count in counts[lag % 7 :: STRIDE or len(counts) // 6]:
        outcomes = ranks(2).run(script, count)
        places = [lines[-1] for lines, _, _ in outcomes]
        for _, results, (before, after) in outcomes:
            saves += "saved" in results
            assert "KeyboardInterrupt" in results.pop("refusal", "KeyboardInterrupt"), places
            for output in results.values():
                is_before = torch.allclose(output, before, atol=1e-5)
                torch.testing.assert_close(output, before if is_before else after, msg=str(places))
    assert saves


@pytest.mark.parametrize("place", ["start_all_gather", "finish_gather", "write_back", "_hand_over"])
def test_fsdp_trains_on_after_ctrl_c_between_collectives(on, place):
    def ctrl_c(frame, event, _):
        if event == "call" and frame.f_code.co_name == place:
            raise KeyboardInterrupt

    def script(run):
        model, optimizer = run.prepared()
        if not run.is_reference:
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                sys.setprofile(ctrl_c)
                run.backward(model, 9)
            optimizer.zero_grad()
        return run.train(model, optimizer)

    on("fsdp").assert_parity(script)
