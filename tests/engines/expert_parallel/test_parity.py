"""Mixtures whose experts are spread end where one process does, whatever their loop and the training loop do."""

import copy
import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from shardwise.engines.sharding.shards import local
from tests.engines.conformance.harness import ENGINES, Cluster, assert_close, mse, reference
from tests.engines.expert_parallel.models import Expert, Net

KINDS = ["fused", "skipping"]
#: Ranks, and how many of them divide the experts.
SPLITS = [(2, 2), (4, 2), (2, 2), (3, 3)]


def in_turn(names, *values):
    """Each case under another engine and split."""
    places = itertools.cycle((name, *SPLITS[(at + at // 4) % 4]) for at, name in enumerate(ENGINES * 4))
    cases = [(*case, *next(places)) for case in itertools.product(*values)]
    return pytest.mark.parametrize(
        f"{names},engine,world,size", cases, ids=lambda one: getattr(one, "__name__", str(one))
    )


def spread(ranks, engine, world, size):
    return Cluster(ranks(world), engine, {"expert_parallel": {"size": size}})


@pytest.mark.parametrize("kind", KINDS)
def test_experts_train_with_a_balancing_loss_and_clipping(several, kind):
    def script(run):
        model, optimizer = run.prepared(Net(kind))
        norms = []
        for seed in range(3):
            x, y = run.batch(seed)
            output, balance = model(x, balance=True)
            run.engine.backward(mse(output, y) + balance)
            norms.append(run.engine.clip_grad_norm(optimizer, 0.5))
            run.step(optimizer)
        return run.weights(model), norms

    several.assert_parity(script, 2e-6, expert_parallel={"size": several.size})


@in_turn("loop,reachable", ["fused", "skipping", "by_place", "by_token", "dense"], [5, 1])
def test_every_loop_is_exact_also_where_experts_and_ranks_get_no_tokens(
    ranks, loop, reachable, engine, world, size
):
    spread(ranks, engine, world, size).assert_parity(
        lambda run: run.train(*run.prepared(Net(loop, reachable=reachable))), 2e-6
    )


@settings(max_examples=5)
@given(
    kind=st.sampled_from(KINDS),
    engine=st.sampled_from(ENGINES),
    size=st.sampled_from([2, 4]),
    lengths=st.lists(st.integers(0, 3), min_size=4, max_size=4).filter(any),
)
def test_ranks_may_have_batches_of_any_length_or_none(ranks, kind, engine, size, lengths):
    def script(run):
        model, optimizer = run.prepared(Net(kind))
        for seed in range(2):
            batches = [[one[: lengths[rank]] for one in run.batch(seed, rank)] for rank in run.ranks]
            x, y = map(torch.cat, zip(*batches, strict=True))
            run.engine.backward(0.1 * (model(x) - y).square().sum())
            run.step(optimizer)
        return run.weights(model)

    spread(ranks, engine, 4, size).assert_parity(script, 1e-5, loss_reduction="sum")


def accumulates(run, model, optimizer):
    for first in (0, 3):
        with run.engine.no_sync():
            run.backward(model, first)
        run.backward(model, first + 1)
        with run.engine.no_sync():
            run.backward(model, first + 2)
        run.step(optimizer)


def runs_twice_before_a_plain_backward(run, model, optimizer):
    for seed in range(2):
        loss = run.loss(model, seed) + run.loss(model, seed + 5)
        loss.backward(retain_graph=True)
        loss.backward()
        optimizer.step()
        model.zero_grad(set_to_none=False)


def clips_with_torch(run, model, optimizer):
    run.backward(model, 0)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    gradients = [None if one.grad is None else one.grad.clone() for one in model.parameters()]
    run.step(optimizer)
    return norm, gradients


def penalises_and_edits_the_weights(run, model, optimizer):
    weights = list(model.layers[0].experts.parameters())
    for seed in range(2):
        scale = model(run.batch(seed)[0]).detach().square().mean(1)
        penalty = (scale * sum(one.square().sum() for one in weights[:3])).mean()
        run.engine.backward(run.loss(model, seed) + 0.01 * penalty)
        run.step(optimizer)
        with torch.no_grad():
            weights[-1].mul_(0.5)
        weights[0].data = weights[0].data + 0.1


def freezes_and_thaws(run, model, optimizer):
    for seed, frozen in enumerate([[model.layers[0].experts, model.stem], [], [model.layers, model.stem]]):
        model.requires_grad_(True)
        for module in frozen:
            module.requires_grad_(False)
        run.train(model, optimizer, [seed])


def hooks_the_gradients(run, model, optimizer):
    first, *_, last = model.layers[1].experts.parameters()
    first.register_hook(lambda gradient: gradient * torch.arange(gradient.shape[-1]) + 0.01)
    seen = []
    last.register_post_accumulate_grad_hook(lambda parameter: seen.append(parameter.grad.clone()))
    run.train(model, optimizer, [0])
    return seen


def differentiates_by_the_input(run, model, optimizer):
    x, y = run.batch(0)
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    run.engine.backward(mse(model(x.detach() + 0.1 * slope), y))
    run.step(optimizer)


def evaluates_copies_and_loads(run, model, optimizer):
    x, before = run.batch(9, rank=0)[0], run.weights(model)
    run.train(model, optimizer, [0])
    with torch.inference_mode():
        outputs = [model.eval()(x), copy.deepcopy(model)(x)]
    model.train().load_state_dict(before)
    run.train(model, optimizer, [1])
    return [one.clone() for one in outputs]


def checkpoints_by_itself(run, model, optimizer):
    for seed, reentrant in enumerate([False, True]):
        x, y = run.batch(seed)
        x = model.stem(x)
        for layer in model.layers:
            x, _ = checkpoint(layer, x, use_reentrant=reentrant)
        run.engine.backward(mse(model.head(x), y))
        run.step(optimizer)


def releases(run, model, optimizer):
    run.train(model, optimizer, [0])
    if not run.is_reference:
        run.engine.release(model)
    assert all(type(one) is nn.Parameter for one in model.parameters())
    assert not any("forward" in vars(one) for one in model.modules())
    state = copy.deepcopy([model(run.batch(0, rank=0)[0]).detach(), optimizer.state_dict()["state"]])
    run.train(*run.engine.prepare(model, optimizer), [1])
    return state


HABITS = [
    *(accumulates, runs_twice_before_a_plain_backward, clips_with_torch, penalises_and_edits_the_weights),
    *(freezes_and_thaws, hooks_the_gradients, differentiates_by_the_input, evaluates_copies_and_loads),
    *(checkpoints_by_itself, releases),
]


@in_turn("kind,habit", KINDS, HABITS)
def test_a_loops_habits_are_exact(ranks, kind, habit, engine, world, size):
    def script(run):
        model, optimizer = run.prepared(Net(kind, reachable=4))
        return habit(run, model, optimizer), run.weights(model)

    spread(ranks, engine, world, size).assert_parity(script, 1e-5)


@pytest.mark.parametrize(
    ("kind", "engine", "world", "options"),
    [
        ("fused", "ddp", 2, {"activation_checkpointing": True}),
        ("fused", "oss", 2, {"activation_checkpointing": ["FusedExperts"], "overlap_all_gather": True}),
        ("skipping", "oss", 2, {"activation_checkpointing": ["Expert"], "cpu_offload": True}),
        ("skipping", "sharded_ddp", 4, {"activation_checkpointing": ["Linear"], "transport": "network"}),
        (
            "skipping",
            "fsdp",
            4,
            {"activation_checkpointing": True, "forward_prefetch": True, "transport": "network"},
        ),
        ("skipping", "fsdp", 2, {"find_unused_parameters": True, "wrap": ["Mixture", "Expert"]}),
        ("fused", "fsdp", 4, {"sharding": "hybrid", "shard_size": 2, "find_unused_parameters": True}),
        ("fused", "fsdp", 2, {"sharding": "grad_op", "cpu_offload": True}),
        ("fused", "fsdp", 2, {"sharding": "none", "compile": "eager"}),
    ],
    ids=str,
)
def test_options_change_nothing(ranks, kind, engine, world, options):
    spread(ranks, engine, world, 2).assert_parity(
        lambda run: run.train(*run.prepared(Net(kind))), 2e-6, **options
    )


@in_turn("kind,precision,masters", KINDS, ["bf16", "fp16"], [True, False])
def test_16_bits_learn_what_fp32_does(ranks, kind, precision, masters, engine, world, size):
    def script(run):
        """Every token goes to both experts that can be reached, so that no rounding changes a choice."""
        model, optimizer = run.prepared(Net(kind, reachable=2))
        before = run.weights(model)
        return {key: one - before[key] for key, one in run.train(model, optimizer).items()}

    options = {"precision": precision, "master_weights": masters, "scaler": {"init_scale": 256.0}}
    expected, learnt = reference(script, world), spread(ranks, engine, world, size).run(script, **options)[0]
    for key, change in expected.items():
        assert learnt[key].dtype == torch.float32
        assert (learnt[key] - change).norm() <= 0.05 * change.norm(), key


@in_turn("kind", KINDS)
def test_a_loaders_ragged_end_and_microbatches(ranks, kind, engine, world, size):
    def script(run):
        model, optimizer = run.prepared(Net(kind))
        samples = TensorDataset(
            *(torch.cat([run.batch(seed, 0)[at] for seed in range(4)])[:13] for at in (0, 1))
        )
        loader = DataLoader(samples, batch_size=len(run.ranks))
        for x, y in loader if run.is_reference else run.engine.prepare_loader(loader):
            output, balance = model(x, balance=True)
            run.engine.backward(mse(output, y) + balance)
            run.step(optimizer)
        for x, y in run.engine.accumulate([run.batch(5), run.batch(6)]):
            run.engine.forward_backward(model, x, y, mse)
        run.step(optimizer)
        return run.weights(model)

    spread(ranks, engine, world, size).assert_parity(script, 1e-5)


def test_lora_inside_listed_experts(ranks):
    peft = pytest.importorskip("peft")

    def script(run):
        config = peft.LoraConfig(r=2, target_modules=["up", "down"], init_lora_weights=False, use_dora=True)
        return run.train(*run.prepared(peft.get_peft_model(Net("skipping"), config)))

    spread(ranks, "fsdp", 2, 2).assert_parity(script, 1e-5)


@in_turn("kind", KINDS)
def test_an_overflow_in_one_expert_skips_the_step_on_all_ranks(ranks, kind, engine, world, size):
    def script(run):
        model, optimizer = run.prepared(Net(kind, reachable=2))
        before, weight = run.weights(model), next(model.layers[0].experts.parameters())
        run.backward(model, 0)
        weight.grad[0] = torch.inf
        assert not run.step(optimizer)
        assert_close(run.weights(model), before, 0)
        run.backward(model, 1)
        assert run.step(optimizer)

    spread(ranks, engine, world, size).run(script, precision="fp16", scaler={"init_scale": 256.0})


def test_fused_experts_have_a_second_derivative(ranks):
    def script(run):
        model, optimizer = run.prepared(Net("fused"))
        x = run.batch(0)[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        run.engine.backward(slope.square().mean() + run.loss(model, 1))
        run.step(optimizer)
        return run.weights(model)

    spread(ranks, "ddp", 2, 2).assert_parity(script, 2e-6)


class Weighing(Expert):
    """Takes its tokens' weights too, leaves a parameter unused, and shares one with the other experts."""

    def __init__(self, gain):
        super().__init__()
        self.gain, self.spare, self.scale = gain, nn.Linear(2, 2), nn.Parameter(torch.tensor(0.9))

    def forward(self, x, *, weight, squared):
        return {"result": super().forward(x) * self.gain * self.scale * weight ** (1 + squared)}


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head, gain = nn.Linear(7, 6), nn.Linear(6, 5), nn.Parameter(torch.ones(6))
        self.experts = nn.ModuleDict({key: Weighing(gain) for key in "abc"})

    def forward(self, x):
        x = self.stem(x)
        weights, index = x[:, :3].softmax(1).max(1)
        output = torch.zeros_like(x)
        for number in dict.fromkeys(index.tolist()):  # in another order on each rank
            expert, chosen = self.experts["abc"[number]], index == number
            output[chosen] = expert(x[chosen], weight=weights[chosen, None], squared=True)["result"]
        return self.head(output)


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_experts_may_take_several_arguments_and_share_or_ignore_parameters(ranks, engine):
    spread(ranks, engine, 3, 3).assert_parity(lambda run: run.train(*run.prepared(Unusual())))


@in_turn("kind", KINDS)
def test_a_rank_holds_only_its_share_of_the_experts_and_their_state(ranks, kind, engine, world, size):
    def script(run):
        with torch.device("meta"):
            model = Net(kind, count=12)
        model, optimizer = run.prepared(model)
        weights = run.train(model, optimizer, [0])
        experts = list(model.layers[0].experts.parameters())
        return weights, sum(local(one).numel() for one in experts) / sum(one.numel() for one in experts)

    results = spread(ranks, engine, world, size).run(script)
    assert_close(results[0][0], Cluster(ranks(world), "ddp", {}).run(script)[0][0], 2e-6)
    for _, share in results:
        assert share == pytest.approx(1 / (size if engine == "ddp" else world), rel=0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_resumes_under_any_other_split(ranks, tmp_path, kind):
    def leg(run, seed):
        model, optimizer = run.prepared(Net(kind), functools.partial(torch.optim.Adam, lr=0.01, eps=1e-3))
        if seed and not run.is_reference:
            run.engine.load(tmp_path / str(seed - 1), model=model, optimizer=optimizer)
        for step in range(seed + 1) if run.is_reference else [seed]:
            x, y = (torch.cat([run.batch(step, rank)[at] for rank in range(3)]) for at in (0, 1))
            x, y = (one.chunk(run.size)[run.ranks[0]] for one in (x, y))
            run.engine.backward(mse(model(x), y))
            run.step(optimizer)
        if not run.is_reference:
            run.engine.save(tmp_path / str(seed), model=model, optimizer=optimizer)
        return run.weights(model)

    legs = [("oss", 4, 2), ("fsdp", 3, 3), ("sharded_ddp", 2, 1), ("ddp", 2, 2)]
    for seed, where in enumerate(legs):
        weights = spread(ranks, *where).run(functools.partial(leg, seed=seed))[0]
    assert_close(weights, reference(functools.partial(leg, seed=seed), 1), 1e-5)
