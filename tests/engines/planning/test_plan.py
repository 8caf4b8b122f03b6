"""`shardwise.plan`, where no rank is needed."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shardwise import ConfigError, ShardwiseError, create_engine, plan
from shardwise.engines.planning.sizes import format_bytes, parse_bytes
from tests.engines.planning.measuring import distilgpt2

ENGINES = ["ddp", "oss", "sharded_ddp", "fsdp"]
STEP = {"batch": (torch.ones(4, 64), torch.ones(4, 64)), "loss_fn": F.mse_loss}


def stack(*more):
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)), *more)


@pytest.mark.parametrize(
    ("params", "ranks", "gigabytes"),
    [
        (7.5e9, 64, [120, 31.4, 16.6, 1.88]),
        (7.5e9, 4, [120, 52.5, 41.3, 30]),
        (1e12, 1024, [16000, 4011, 2013, 15.6]),
    ],
)
def test_the_zero_papers_table(params, ranks, gigabytes):
    planned = plan(params=params, world_size=ranks, layout="mixed-adam")
    assert [planned[name].state_bytes / 1e9 for name in ENGINES] == pytest.approx(gigabytes, rel=3e-3)


@settings(max_examples=8)
@given(st.integers(10**8, 10**12), st.integers(2, 512))
def test_by_default_a_count_holds_fp32_weights_gradients_and_two_moments(count, ranks):
    planned = plan(params=count, world_size=ranks)
    each = [16, 8 + 8 / ranks, 4 + 12 / ranks, 16 / ranks]
    assert [planned[name].state_bytes / count for name in ENGINES] == pytest.approx(each, rel=0.01)
    sent = [planned[name].sent_bytes / (4 * count * (ranks - 1) / ranks) for name in ENGINES]
    assert sent == pytest.approx([2, 2, 2, 3], rel=0.01)
    assert all(one.peak_bytes > one.state_bytes for one in planned.estimates.values())


def test_the_best_engine_shards_no_more_than_the_budget_demands():
    budgets = ["200GB", "70GB", "40GB", "8GB", "1GB", None]
    chosen = [plan(params=7.5e9, world_size=64, memory=memory).best for memory in budgets]
    assert chosen == [*ENGINES, None, None]


def test_a_tight_fit_is_marked_and_an_engine_that_leaves_the_headroom_is_preferred():
    def planned(**headroom):
        return plan(params=7.5e9, world_size=64, memory=peak + 10**9, **headroom)

    peak = plan(params=7.5e9, world_size=64)["sharded_ddp"].peak_bytes
    assert (planned().fits("sharded_ddp"), planned().is_tight("sharded_ddp"), planned().best) == (
        True,
        True,
        "fsdp",
    )
    assert "fits, but tight" in str(planned())
    assert [planned(headroom=one).best for one in (0, "1GB", "2%", "1.1GB")] == [*["sharded_ddp"] * 3, "fsdp"]


def test_master_weights_have_the_zero_papers_layout():
    ours = plan(params=7.5e9, world_size=64, precision="bf16", master_weights=True)
    paper = plan(params=7.5e9, world_size=64, layout="mixed-adam")
    for name in ENGINES[:3]:
        assert ours[name].state_bytes == pytest.approx(paper[name].state_bytes, rel=0.01)
    for name in ENGINES:
        assert ours[name].sent_bytes == pytest.approx(paper[name].sent_bytes, rel=0.01)


def test_microbatches_cost_traffic_only_where_gradients_are_sharded():
    one, four = (plan(params=10**9, world_size=8, microbatches=count) for count in (1, 4))
    assert [four[name].sent_bytes / one[name].sent_bytes for name in ENGINES] == pytest.approx([1, 1, 2.5, 4])


def test_less_traffic_wins_over_less_sharding_and_pipeline_is_the_last_resort():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(2)))
    roomy = plan(model, world_size=2, memory="1GB", **STEP)
    assert roomy["pipeline"].sent_bytes < roomy["ddp"].sent_bytes
    assert roomy.best == "ddp"
    assert plan(model, world_size=2, memory=roomy["pipeline"].peak_bytes, **STEP).best == "pipeline"
    narrow = {"precision": "bf16", "param_dtype": "bf16"}
    assert plan(nn.Linear(64, 64), world_size=2, memory="1GB", **narrow).best == "fsdp"


def test_nothing_that_it_is_given_changes():
    model = stack(nn.BatchNorm1d(64), nn.Dropout()).eval()
    optimizer = torch.optim.AdamW(model.parameters())
    before, groups, random = copy.deepcopy(model.state_dict()), optimizer.state_dict(), torch.get_rng_state()
    plan(model, optimizer, world_size=2, activation_checkpointing=True, **STEP)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert optimizer.state_dict() == groups
    assert torch.equal(torch.get_rng_state(), random)
    assert not any(module.training or "forward" in vars(module) for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("make", "copies"),
    [
        (torch.optim.SGD, 0),
        (lambda parameters: torch.optim.SGD(parameters, momentum=0.9), 1),
        (torch.optim.Adagrad, 1),
        (lambda parameters: torch.optim.Adam(parameters, amsgrad=True), 3),
        (torch.optim.Muon, 1),
        (torch.optim.Adafactor, 2 / 64),
    ],
)
def test_optimizer_state_is_that_of_the_optimizer_given(make, copies):
    layer = nn.Linear(64, 64, bias=False)
    planned = plan(layer, make(layer.parameters()), world_size=2)
    assert planned["ddp"].optimizer_bytes == copies * layer.weight.nbytes
    assert not any("counted as Adam" in note for note in planned.notes)


def test_an_optimizer_that_cannot_be_tried_is_said_to_be_guessed():
    class Needy(torch.optim.SGD):
        def __init__(self, parameters, secret):
            super().__init__(parameters)

    model = stack()
    assert "Needy could not be tried" in str(plan(model, Needy(model.parameters(), 1), world_size=2))


def test_on_gpus_an_unfused_adam_needs_temporaries_for_all_parameters_at_once():
    on_gpus, on_cpus = (plan(params=10**9, world_size=8, device=device)["ddp"] for device in ("auto", "cpu"))
    assert on_gpus.buffer_bytes == pytest.approx(4e9, rel=0.01)
    assert on_cpus.buffer_bytes < 1e8


def test_offloaded_shards_leave_the_gpu():
    planned = plan(params=10**9, world_size=8, cpu_offload=True)
    assert planned["fsdp"].state_bytes == 0 < planned["fsdp"].peak_bytes
    assert "host's memory" in str(planned)


def test_offload_leaves_16_bit_weights_on_the_gpu_and_says_what_the_host_holds():
    planned = plan(params=10**9, world_size=8, cpu_offload=True, precision="bf16", master_weights=True)
    # For each parameter of its share, a rank has a master, a gradient and two moments in fp32.
    for name, state in {"oss": 4e9, "sharded_ddp": 2e9, "fsdp": 0}.items():
        assert planned[name].state_bytes == pytest.approx(state, rel=0.01)
        assert planned[name].offloaded_bytes == pytest.approx(16e9 / 8, rel=0.01)
    assert planned["ddp"].offloaded_bytes == 0


def test_it_says_what_tensor_parallel_leaves_whole():
    from tests.engines.pretrained.models import build

    layers = {"q_proj": "colwise", "o_proj": "rowwise"}
    model = build("mixtral", device="meta")
    planned = plan(model, world_size=2, tensor_parallel={"size": 2, "plan": layers})
    split = sum(p.nbytes for name, p in model.named_parameters() if name.split(".")[-2] in layers)
    assert planned["ddp"].parameter_bytes == plan(model, world_size=2)["ddp"].parameter_bytes - split // 2
    assert list(planned.estimates) == ["ddp", "fsdp"]
    assert "the experts among them. The largest are 'model.layers.*.mlp.experts.gate_up_proj'" in str(planned)


def test_engines_that_are_left_out_come_with_the_reason():
    model = stack()
    planned = plan(model, torch.optim.LBFGS(model.parameters()), world_size=8, **STEP)
    assert list(planned.estimates) == ["ddp"]
    assert "Not fsdp: LBFGS needs whole gradients" in str(planned)
    assert "too few for 8 stages" in plan(model, world_size=8, **STEP).refusals["pipeline"]


def compiled():
    return stack(torch.compile(nn.Tanh(), backend="eager"))


def overlapping():
    model = stack()
    model[1].weight = nn.Parameter(model[0].weight.data)
    return model


@pytest.mark.parametrize(
    ("make", "optimizer", "options"),
    [
        (stack, torch.optim.Adafactor, {}),
        (stack, torch.optim.Adafactor, {"sharding": "none"}),
        (stack, torch.optim.LBFGS, {}),
        (stack, torch.optim.LBFGS, {"sharding": "none"}),
        (stack, torch.optim.LBFGS, {"precision": "fp16"}),
        (stack, torch.optim.LBFGS, {"precision": "bf16", "master_weights": True}),
        (overlapping, torch.optim.SGD, {}),
        (overlapping, torch.optim.SGD, {"sharding": "none"}),
        (overlapping, torch.optim.SGD, {"sharding": "hybrid", "shard_size": 1}),
        (lambda: nn.Sequential(nn.Linear(64, 64)), torch.optim.SGD, {"activation_checkpointing": True}),
    ],
)
def test_it_refuses_exactly_what_prepare_refuses(ranks, make, optimizer, options):
    def refusals():
        found = {}
        for name in [*ENGINES, "pipeline"]:
            model = make()
            with create_engine(
                name, **{k: v for k, v in options.items() if name == "fsdp" or "shard" not in k}
            ) as engine:
                try:
                    engine.prepare(model, optimizer(model.parameters()))
                except ShardwiseError as error:
                    found[name] = str(error)
        return found

    model = make()
    planned = plan(model, optimizer(model.parameters()), world_size=2, device="cpu", **STEP, **options)
    assert ranks(2).run(refusals) == [planned.refusals] * 2


@pytest.mark.parametrize(
    ("name", "make", "options", "is_refused"),
    [
        ("ddp", overlapping, {"tensor_parallel": {"size": 2, "plan": {"3": "colwise_gather"}}}, False),
        ("oss", compiled, {"overlap_all_gather": True}, True),
        ("ddp", compiled, {"context_parallel": {"size": 2}}, True),
        ("pipeline", stack, {"stages": 3}, True),
    ],
    ids=["tensor_parallel", "overlap_all_gather", "context_parallel", "stages"],
)
def test_it_refuses_an_engines_own_options_as_prepare_does(ranks, name, make, options, is_refused):
    def refusal():
        try:
            with create_engine(name, **options) as engine:
                engine.prepare(make())
        except ShardwiseError as error:
            return str(error)

    planned = plan(make(), world_size=2, engines=[name], **STEP if name == "pipeline" else {}, **options)
    assert (name in planned.refusals) == is_refused
    assert ranks(2).run(refusal) == [planned.refusals.get(name)] * 2


def test_distilgpt2_has_the_published_size_and_takes_keyword_inputs():
    with torch.device("meta"):
        model = distilgpt2()
    tokens = torch.zeros(1, 8, dtype=torch.int64)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    planned = plan(model, world_size=2, batch=(inputs, None), loss_fn=lambda output, _: output.loss)
    assert planned["ddp"].parameter_bytes == 4 * 81_912_576
    assert planned["ddp"].activation_bytes > 8 * 50257 * 4  # its logits


class Checking(nn.Module):
    def forward(self, x):
        assert x.isfinite().all()
        return x


class Selecting(nn.Module):
    def forward(self, x):
        return x[x > 0].sum() + x


def test_a_check_on_values_is_passed_and_noted():
    assert "branches on values" in str(plan(stack(Checking()), world_size=2, **STEP))


def test_shapes_that_depend_on_values_are_refused_with_a_remedy_that_works():
    with pytest.raises(ShardwiseError, match="leave out `batch`"):
        plan(stack(Selecting()), world_size=2, **STEP)
    assert "Activations are not counted" in str(plan(stack(Selecting()), world_size=2))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "either a model or"),
        ({"params": 1e9, "model": stack()}, "either a model or"),
        ({"model": "gpt"}, "shardwise plan CONFIG"),
        ({"params": float("nan")}, "whole number"),
        ({"params": 7.5}, "whole number"),
        ({"params": 1e9, "world_size": 0}, "at least 1"),
        ({"params": 1e9, "layout": "mixed_adam"}, "Did you mean 'mixed-adam'"),
        ({"params": 1e9, "memory": 24}, "as in 24GB"),
        ({"params": 1e9, "memory": "lots"}, "such as 24GB"),
        ({"params": 1e9, "memory": "8GB", "headroom": "8GB"}, "leaves nothing"),
        ({"params": 1e9, "headroom": 0.1}, "percentage such as 10%"),
        ({"params": 1e9, "precison": "bf16"}, "Did you mean 'precision'"),
        ({"params": 1e9, **STEP}, "needs its model"),
        ({"model": stack(), "batch": STEP["batch"]}, "Give both"),
        ({"model": stack(), "optimizer": torch.optim.SGD(stack().parameters())}, "none of this model's"),
        ({"model": stack(), "wrap": ["Block"]}, "the model has none"),
        ({"model": stack(), "context_parallel": {"size": 3}}, "takes 3 ranks"),
        ({"model": stack(), "expert_parallel": {"size": 2}}, "finds no experts"),
    ],
)
def test_a_question_without_an_answer_is_refused(arguments, words):
    with pytest.raises(ConfigError, match=words):
        plan(**{"world_size": 2} | arguments)


def test_sizes_are_read_as_people_write_them():
    spellings = ["24GB", "24 gb", "24G", "2.4e10", 24e9, "24000MB"]
    assert {parse_bytes("memory", one) for one in spellings} == {24 * 10**9}
    assert parse_bytes("memory", "1.5GiB") == 3 * 2**29


@given(st.integers(0, 10**14))
def test_a_size_that_is_shown_reads_back_to_three_digits(amount):
    assert parse_bytes("memory", format_bytes(amount)) == pytest.approx(amount, rel=5e-3)
