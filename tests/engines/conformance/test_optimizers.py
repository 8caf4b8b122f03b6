"""The user's own optimizer, whatever it is, makes the updates that it would in one process."""

import functools
import warnings

import pytest
import torch
from torch import nn, optim

from shardwise import ShardwiseError
from tests.engines.conformance.harness import Net, sgd


class Lamb(optim.Optimizer):
    """Scales each tensor's update by that tensor's norms, and rebinds `data` as older optimizers do."""

    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (one for one in group["params"] if one.grad is not None):
                state = self.state[parameter]
                state["steps"] = state.get("steps", 0) + 1
                state["moment"] = 0.9 * state.get("moment", 0) + parameter.grad
                trust = (parameter.data.norm() + 0.1) / (state["moment"].norm() + 0.1)
                parameter.data = parameter.data - group["lr"] * trust * state["moment"] / state["steps"]


class SignSgd(optim.Optimizer):
    elementwise = True

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.01 * torch.tanh(100 * parameter.grad)


# A large eps keeps rounding in tiny gradients from becoming a full-size update.
ELEMENTWISE = [
    *(
        functools.partial(kind, lr=0.01, eps=1e-3)
        for kind in (optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad)
    ),
    *(
        functools.partial(kind, lr=0.01, eps=1e-3)
        for kind in (optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam)
    ),
    functools.partial(optim.AdamW, eps=1e-3, fused=True),
    functools.partial(optim.Adam, eps=1e-3, amsgrad=True, foreach=True),
    *(optim.Rprop, optim.ASGD, SignSgd),
]


def test_every_elementwise_optimizer(cluster):
    def build():
        return nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 5))

    cluster.assert_parity(
        lambda run: [run.train(*run.prepared(build(), kind), range(2)) for kind in ELEMENTWISE]
    )


def with_muon(run):
    model = Net()
    matrices = [parameter for parameter in model.blocks.parameters() if parameter.ndim == 2]
    others = [parameter for parameter in model.parameters() if all(parameter is not one for one in matrices)]
    model, *optimizers = run.engine.prepare(model, optim.Muon(matrices, lr=1e-3), sgd(others))
    for seed in range(2):
        run.backward(model, seed)
        for optimizer in optimizers:
            run.step(optimizer)
    return run.weights(model)


@pytest.mark.parametrize(
    ("script", "tolerance"),
    [
        (lambda run: run.train(*run.prepared(optimizer=optim.Adafactor)), 1e-6),
        (lambda run: run.train(*run.prepared(optimizer=Lamb)), 1e-6),
        (with_muon, 5e-5),  # Muon orthogonalises in bf16, which magnifies the last bit of a gradient
    ],
    ids=["Adafactor", "Lamb", "Muon"],
)
def test_optimizers_that_need_whole_tensors(cluster, script, tolerance):
    cluster.assert_parity(script, tolerance)


def test_lbfgs_searches_on_the_shared_loss_or_is_refused(cluster):
    def script(run):
        search = functools.partial(optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")
        model, optimizer = run.prepared(Net().double(), search)

        def closure():
            optimizer.zero_grad()
            x, y = run.batch(0)
            loss = nn.functional.mse_loss(model(x.double()), y.double())
            run.engine.backward(loss)
            return loss

        return optimizer.step(closure).detach(), run.engine.step(optimizer, closure), run.weights(model)

    if cluster.name == "ddp":
        cluster.assert_parity(script, 1e-9)
    else:
        assert all(
            "LBFGS needs whole gradients" in text and "'ddp'" in text
            for text in cluster.errors(script, ShardwiseError)
        )


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_a_scheduler_keeps_working_and_warns_of_nothing(cluster, scheduler_first):
    def script(run):
        model = Net()
        optimizer = sgd(model.parameters())
        schedule = functools.partial(optim.lr_scheduler.StepLR, optimizer, 1, 0.5)
        scheduler = scheduler_first and schedule()
        assert run.engine.prepare(model, optimizer)[1] is optimizer
        scheduler = scheduler or schedule()
        for seed in range(3):
            run.train(model, optimizer, [seed])
            with warnings.catch_warnings(action="error"):
                scheduler.step()
        return run.weights(model)

    cluster.assert_parity(script)


def test_groups_by_name_or_ndim_and_one_added_later(cluster):
    def script(run):
        model = Net()
        named = [(name, p) for name, p in model.named_parameters() if not name.startswith("stem")]
        groups = [
            {"params": [(name, p) for name, p in named if p.ndim > 1], "weight_decay": 0.1},
            {"params": [(name, p) for name, p in named if p.ndim <= 1], "weight_decay": 0.0, "lr": 0.1},
        ]
        made_earlier = list(model.stem.named_parameters())
        model, optimizer = run.engine.prepare(model, sgd(groups))
        run.train(model, optimizer, [0, 1])
        optimizer.add_param_group({"params": made_earlier, "lr": 0.02})
        return run.train(model, optimizer, [2, 3])

    cluster.assert_parity(script)


def test_an_optimizer_made_after_prepare_or_one_that_has_stepped_before(cluster):
    def script(run):
        late = run.engine.prepare(Net())
        torch.manual_seed(3)
        early = Net().to(run.engine.device)
        optimizer = sgd(early.parameters())
        early(run.batch(0, rank=0)[0]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return run.train(late, sgd(late.parameters())), run.train(*run.engine.prepare(early, optimizer))

    cluster.assert_parity(script)


def test_one_optimizer_over_two_models_and_a_loose_parameter(cluster):
    def script(run):
        first, second, gain = Net(), nn.Linear(5, 5), nn.Parameter(torch.rand(5).to(run.engine.device))
        optimizer = sgd([*first.parameters(), *second.parameters(), gain])
        run.engine.prepare(first, optimizer)
        run.engine.prepare(second, optimizer)
        for seed in range(3):
            run.backward(lambda x: second(first(x)) * gain, seed)
            run.engine.clip_grad_norm(optimizer, 0.1)
            run.step(optimizer)
        return run.weights(first), run.weights(second), gain.detach()

    cluster.assert_parity(script)


def test_whole_optimizer_state_leaves_and_arrives(cluster):
    def script(run):
        adam = functools.partial(optim.AdamW, lr=0.01, eps=1e-3)
        model, optimizer = run.prepared(optimizer=adam)
        weights = run.train(model, optimizer, [0, 1])
        state = run.engine.full_optimizer_state_dict(optimizer)
        state = run.engine.broadcast(state)
        assert state["param_groups"] == adam(Net().parameters()).state_dict()["param_groups"]
        model, optimizer = run.prepared(optimizer=adam)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        optimizer.load_state_dict(optimizer.state_dict())
        return run.train(model, optimizer, [2, 3])

    cluster.assert_parity(script)


def test_one_ranks_shard_of_the_state_does_not_load_on_another(several):
    def script(run):
        model, optimizer = run.prepared()
        run.train(model, optimizer)
        states = run.engine.all_gather_object(optimizer.state_dict())
        optimizer.load_state_dict(states[run.engine.rank - 1])
        return run.train(model, optimizer)

    if several.name == "ddp":
        assert len(several.run(script)) == several.size
    else:
        assert all("only the shard of" in text for text in several.errors(script, ShardwiseError))


@pytest.mark.parametrize("decay", [0.7, None])
def test_a_weight_average_is_the_references(cluster, decay):
    def script(run):
        model, optimizer = run.prepared()
        x = run.batch(0, rank=0)[0]
        if run.is_reference:
            ema = {"multi_avg_fn": optim.swa_utils.get_ema_multi_avg_fn(decay)} if decay else {}
            average = optim.swa_utils.AveragedModel(model, **ema)
        else:
            average = run.engine.average_weights(model, decay)
        for seed in range(4):
            run.train(model, optimizer, [seed])
            average.update_parameters(model) if run.is_reference else average.update()
        if run.is_reference:
            return average.module.state_dict(), average(x).detach(), run.train(model, optimizer)
        state = run.engine.broadcast(average.full_state_dict())
        with average.applied(), torch.no_grad():
            output = model(x)
        return state, output, run.train(model, optimizer)

    cluster.assert_parity(script)
