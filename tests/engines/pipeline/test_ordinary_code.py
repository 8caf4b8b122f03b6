"""Code around a pipeline gives the plain result, or an error that names the tensor on another stage."""

import copy
import dataclasses
import io
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from shardwise import ShardwiseError
from shardwise.engines.pipeline.absent import AbsentTensor, Whereabouts
from shardwise.engines.pipeline.channels import pack, unpack
from tests.engines.conformance.harness import Block, Cluster, Net, mse
from tests.engines.pipeline.models import stack, train


@pytest.fixture
def two(ranks):
    return Cluster(ranks(2), "pipeline", {})


def step(run, model, optimizer, seed=0):
    run.engine.forward_backward(model, *run.batch(seed), mse)
    run.step(optimizer)
    return run.weights(model)


def test_edits_that_each_stage_can_make_for_itself_give_the_plain_result(two):
    def script(run):
        model, optimizer = run.prepared(nn.Sequential(*stack(), nn.BatchNorm1d(5).eval()))
        parameters = list(model.parameters())
        shadows, kept = [p.detach().clone() for p in parameters], copy.deepcopy(model.state_dict())
        for seed in range(2):
            run.engine.forward_backward(model.to(run.engine.device).cpu().float(), *run.batch(seed), mse)
            nn.utils.clip_grad_value_(parameters, 0.05)
            model[0].weight.grad[0] = 0
            model[5].bias.grad = torch.ones(5)
            optimizer.step()
            model.zero_grad(set_to_none=bool(seed))
            with torch.no_grad():
                torch._foreach_lerp_(shadows, parameters, 0.5)
                model[5].weight.clamp_(-0.1, 0.1)
                nn.init.constant_(model[0].bias, 0.3)
        results = [run.weights(model)]
        for parameter, shadow in zip(parameters, shadows, strict=True):
            parameter.data = shadow * 2
        results.append(run.weights(model))
        model.load_state_dict(kept)
        assert run.is_reference or not any(parameter.is_meta for parameter in optimizer.state)
        return results, run.weights(model)

    two.assert_parity(script, replicas=1)


READS = {
    "torch's clipping": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "a norm by hand": lambda model: sum(p.grad.norm().item() for p in model.parameters()),
    "a penalty": lambda model: sum(p.square().sum() for p in model.parameters()).backward(),
    "a save": lambda model: torch.save(model.state_dict(), io.BytesIO()),
    "an average from before prepare": lambda model: [
        torch.zeros(p.shape).add_(p) for p in model.parameters()
    ],
    "a layer by itself": lambda model: [
        layer(torch.ones(layer.in_features)).tolist() for layer in model[::5]
    ],
    "a copy": copy.deepcopy,
}


@pytest.mark.parametrize("read", READS)
def test_reading_another_stages_tensor_is_refused_by_name(two, read):
    def script(run):
        model, _ = run.prepared(stack())
        run.engine.forward_backward(model, *run.batch(0), mse)
        READS[read](model)

    texts = two.errors(script, ShardwiseError)
    assert all("engine.full_state_dict" in text for text in texts)
    assert read == "a copy" or "'0.weight', which is on the pipeline stage of rank 0" in texts[1]


@pytest.mark.parametrize(
    "read",
    [
        float,
        bool,
        torch.Tensor.numpy,
        "{:.2f}".format,
        lambda x: torch.zeros(()).copy_(x.cpu() + torch.ones(())),
    ],
)
def test_no_value_comes_out_of_an_absent_tensor(read):
    absent = AbsentTensor.like(torch.ones(3), Whereabouts("'bias'", 1)).sum()
    try:
        assert "'bias'" in read(absent)
    except ShardwiseError as error:
        assert "'bias'" in str(error)  # noqa: PT017


def test_a_layer_that_joins_after_prepare_and_a_batch_on_the_meta_device_are_refused(two):
    def new_head(run):
        model, optimizer = run.prepared(stack())
        model[5] = nn.Linear(13, 5)
        step(run, model, optimizer)

    def moved(run):
        model, _ = run.prepared(stack())
        run.engine.forward_backward(model, *(part.to("meta") for part in run.batch(0)), mse)

    assert all("'5.weight'" in text for text in two.errors(new_head, ShardwiseError))
    assert all("engine.device" in text for text in two.errors(moved, ShardwiseError))


@pytest.mark.parametrize("early", [True, False], ids=["before prepare", "after a step"])
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_hooks_run_also_on_the_modules_that_are_cut_and_stay_after_release(two, schedule, early):
    def script(run):
        model, seen = Net(), []

        def register():
            model.head.weight.register_hook(lambda gradient: gradient * torch.arange(13))
            model.register_forward_pre_hook(lambda _, args: args[0] * 2)
            model.register_forward_hook(lambda _, args, output: output + args[0][:, :5])
            model.blocks[1].register_forward_pre_hook(
                lambda _, args: seen.append(float(args[0].detach().sum()))
            )
            model.blocks[1].register_forward_pre_hook(lambda _, a, k: ((a[0] / 3,), k), with_kwargs=True)
            return model.blocks[1].register_forward_hook(lambda _, args, output: output - args[0] / 2)

        handle = register() if early else None
        model, optimizer = run.prepared(model)
        results = [step(run, model, optimizer)]
        handle = handle or register()
        results += [step(run, model, optimizer, 1), model(run.batch(0)[0]).detach()]
        handle.remove()
        results.append(step(run, model, optimizer, 2))
        if not run.is_reference:
            run.engine.release(model)
        mse(model(run.batch(0)[0]), run.batch(0)[1]).backward()
        return results, model.head.weight.grad

    two.assert_parity(script, 1e-5, replicas=1, split_points=["blocks.1.down"], schedule=schedule)


@pytest.mark.parametrize("prepares_again", [False, True])
def test_a_layer_may_be_pruned_after_prepare(two, prepares_again):
    def script(run):
        model, optimizer = run.prepared(stack())
        prune.custom_from_mask(model[5], "bias", torch.arange(5) % 2)
        if prepares_again and not run.is_reference:
            run.engine.prepare(model, optimizer)
        return dict(step(run, model, optimizer))

    two.assert_parity(script, replicas=1)


def test_a_backward_hook_on_a_module_that_is_cut_is_refused(two):
    def script(run):
        model, optimizer = run.prepared(stack())
        model.register_full_backward_hook(lambda *_: None)
        step(run, model, optimizer)

    assert all("The model has a backward hook" in text for text in two.errors(script, ShardwiseError))


class Tempered(Net):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0

    def forward(self, x):
        hidden = self.features(x)
        first = next(self.parameters())
        offsets = torch.arange(5.0, device=first.device) + first.new_ones(5)
        rows = torch.ones((x.shape[0], 1), device=hidden.device)
        return (self.head(hidden) * rows + offsets).to(next(self.parameters()).device) / self.temperature


def test_forward_may_ask_for_devices_and_read_attributes_that_change(pipe):
    def script(run):
        model, optimizer = run.prepared(Tempered())
        step(run, model, optimizer)
        model.temperature = 3.0
        return step(run, model, optimizer)

    pipe.assert_parity(script, replicas=1)


def test_a_device_that_crosses_stages_becomes_the_receivers():
    sender, receiver, cpu = torch.device("cuda", 0), torch.device("cuda", 1), torch.device("cpu")
    assert unpack(*pack({"own": sender, "other": cpu}, sender), receiver) == {"own": receiver, "other": cpu}


def test_a_penalty_between_the_layers_is_refused_rather_than_frozen(two):
    class Penalised(Net):
        def forward(self, x):
            return self.head(self.features(x)) + sum(p.sum() for p in self.head.parameters())

    assert all(
        "`parameters()`" in text for text in two.errors(lambda run: run.prepared(Penalised()), ShardwiseError)
    )


@dataclasses.dataclass
class Sequences:
    steps: object
    scale: torch.Tensor


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(7, 13)

    def forward(self, batch):
        return Sequences(self.rnn(batch.steps)[0], batch.scale)


class Pooled(nn.Linear):
    def forward(self, batch):
        return super().forward(pad_packed_sequence(batch.steps)[0].sum(0)) * batch.scale


@pytest.mark.parametrize("lengths", [(5, 4, 2, 1, 1), (2, 5, 1, 4, 3)])
def test_dataclasses_and_packed_sequences_are_cut_by_sample_and_cross_stages(two, lengths):
    def script(run):
        model, optimizer = run.prepared(nn.Sequential(Reader(), Pooled(13, 5)))
        generator = torch.Generator().manual_seed(0)
        steps = [torch.randn(length, 7, generator=generator) for length in lengths]
        batch = Sequences(pack_sequence(steps, enforce_sorted=lengths[0] == 5), torch.arange(5.0)[:, None])
        run.engine.forward_backward(model, batch, torch.eye(5), mse)
        run.step(optimizer)
        return run.weights(model)

    two.assert_parity(script, 1e-5, replicas=1, chunks=3)


class Noise(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.3) * random.uniform(0.5, 1.5)


def test_recomputation_draws_the_same_numbers_also_on_the_first_stage(pipe):
    def script(run):
        random.seed(0)
        return train(
            run, nn.Sequential(nn.Linear(7, 13), Noise(), Block(), Block(), Noise(), nn.Linear(13, 5))
        )

    kept, recomputed = (pipe.run(script, checkpoint=mode) for mode in ("never", "always"))
    torch.testing.assert_close(recomputed, kept)


def test_another_default_device_changes_nothing(two):
    def script(run):
        model, optimizer = run.prepared(stack())
        (x, y), loss_fn = run.batch(0), nn.CrossEntropyLoss()
        with torch.device("cpu" if run.is_reference else "meta"):
            results = [run.engine.forward_backward(model, x, y.argmax(1), loss_fn), model(x).detach()]
        run.step(optimizer)
        return results, run.weights(model)

    two.assert_parity(script, replicas=1, checkpoint="always")


def test_a_hook_after_accumulation_sees_the_whole_batchs_gradient_once(two):
    def script(run):
        model = stack()
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(
                lambda one: one.grad.clamp_(-0.05, 0.05).is_meta or None
            )
        return step(run, *run.prepared(model))

    two.assert_parity(script, replicas=1)
