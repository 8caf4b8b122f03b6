"""A pipeline adds to the gradients what one plain backward of the whole batch would."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from shardwise import PeerError, ShardwiseError
from tests.engines.batch.programs import masked
from tests.engines.conformance.harness import Block, Cluster, Net, assert_close, mse, reference, sgd
from tests.engines.pipeline.models import stack, train

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble"]


def parity(pipe, script, tolerance=1e-6, **options):
    return pipe.assert_parity(script, tolerance, replicas=1, **options)


def balance(pipe, two, three):
    return two if pipe.size == 2 else three


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_batches_of_any_size_add_up_before_one_step(pipe, schedule):
    parity(pipe, lambda run: train(run, stack(), rows=(8, 7, 1, 3), clip=0.5), schedule=schedule, chunks=4)


def test_zero_bubble_runs_two_stages_on_each_rank(pipe):
    parity(pipe, lambda run: train(run, stack()), schedule="zero_bubble", stages_per_rank=2, chunks=5)


def test_sequence_length_may_change_and_padding_does_not_count(pipe):
    def script(run):
        model = nn.Sequential(nn.Embedding(11, 13), Block(), Block(), nn.Linear(13, 11))
        model, optimizer = run.prepared(model)
        losses = []
        for length in (5, 9, 2):
            generator = torch.Generator().manual_seed(length)
            x, y = torch.randint(11, (2, 6, length), generator=generator).to(run.engine.device)
            y[:2], y[2, 1:] = -100, -100  # the first microbatch has no target at all
            losses.append(
                run.engine.forward_backward(
                    model, x, y, lambda out, y: nn.functional.cross_entropy(out.mT, y)
                )
            )
            run.step(optimizer)
        return losses, run.weights(model)

    parity(pipe, script, chunks=3)


def test_class_weights_and_summed_losses_are_those_of_the_whole_batch(pipe):
    def script(run):
        weighted = nn.CrossEntropyLoss(torch.arange(1.0, 6.0)).to(run.engine.device)
        model, optimizer = run.prepared(stack())
        x, y = run.batch(0)
        losses = [run.engine.forward_backward(model, x, y.argmax(1), weighted)]
        losses.append(run.engine.forward_backward(model, x, y, nn.L1Loss(reduction="sum")))
        run.step(optimizer)
        return losses, run.weights(model)

    parity(pipe, script, chunks=3)


def test_forward_only_gives_every_stage_the_output_and_leaves_no_gradient(pipe):
    def script(run):
        model, _ = run.prepared(stack())
        x, y = run.rows(0, 7)[:3].repeat(2, 1), run.rows(1, 5)[:3].repeat(2, 1)
        with torch.no_grad():
            results = [model.eval()(x), run.engine.forward_backward(model, x, y, mse)]
        with torch.inference_mode():
            results.append(model(x[:1]))
        assert all(parameter.grad is None for parameter in model.parameters())
        return results

    assert parity(pipe, script, chunks=4)[0].shape == (6, 5)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_reused_module_and_a_tied_weight_get_summed_gradients(pipe, schedule):
    def script(run):
        shared, first, last = Block(), nn.Linear(13, 13), nn.Linear(13, 13)
        last.weight = first.weight
        layers = [nn.Linear(7, 13), shared, first, shared, shared, Block(), last, shared, nn.Linear(13, 5)]
        return train(run, nn.Sequential(*layers), clip=0.5)

    parity(pipe, script, schedule=schedule)


class Same(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_stages_without_parameters_and_with_odd_outputs(pipe, schedule):
    def script(run):
        layers = [nn.Linear(7, 12), Apply(lambda x: x.view(-1, 3, 4).mT), Apply(Same.apply)]
        layers += [Apply(lambda x: {"x": x, "length": 12, "mask": x > 0, "unused": x * 2})]
        layers += [Apply(lambda d: (d["x"] * d["mask"]).reshape(-1, d["length"])), nn.Linear(12, 5)]
        return train(run, nn.Sequential(*layers))

    parity(pipe, script, balance=balance(pipe, [2, 4], [2, 2, 2]), schedule=schedule)
    parity(pipe, script, balance=balance(pipe, [4, 2], [2, 1, 3]), schedule=schedule)


@pytest.mark.parametrize("checkpoint", ["never", "always"])
def test_a_stage_may_change_its_input_in_place(pipe, checkpoint):
    def script(run):
        layers = [
            nn.Linear(7, 13),
            nn.ReLU(inplace=True),
            nn.Linear(13, 13),
            nn.ELU(inplace=True),
            nn.Linear(13, 5),
        ]
        return train(run, nn.Sequential(*layers))

    parity(pipe, script, balance=balance(pipe, [1, 4], [1, 2, 2]), checkpoint=checkpoint)


class Skipping(Net):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(13))

    def forward(self, x, unused=None):
        rows, _ = x.shape
        assert rows > 0
        skip = hidden = self.stem(x) * self.gain
        for block in self.blocks:
            hidden = nn.functional.dropout(block(hidden), 0.0, self.training)
        return self.head((hidden + skip).view(rows, 13) * self.gain) + x[:, :5]


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_a_skip_connection_crosses_stages_split_by_name(pipe, schedule):
    points = balance(pipe, ["blocks.1"], ["blocks.1", "blocks.2"])
    parity(pipe, lambda run: train(run, Skipping()), split_points=points, schedule=schedule)


def test_any_traceable_model_is_split_by_size(pipe):
    parity(pipe, lambda run: train(run, Skipping()))


def test_a_skipped_stage_never_gets_the_tensor_and_its_source_frees_it(pipe):
    def script(run):
        model, _ = run.prepared(Skipping())
        stages = run.engine.parallelism._partitions[model].stages(1, ())
        made = []
        model.stem.register_forward_hook(lambda _, __, output: made.append(weakref.ref(output)))
        model.head.register_forward_pre_hook(lambda _, args: made.append(weakref.ref(args[0])))
        gc.disable()
        run.engine.forward_backward(model, *run.batch(0), mse)
        alive = sum(reference() is not None for reference in made)
        gc.enable()
        return (
            alive,
            len(made),
            [{source: len(nodes) for source, nodes in s.receives.items()} for s in stages],
        )

    results = pipe.run(script, split_points=balance(pipe, ["blocks.1"], ["blocks.1", "blocks.2"]), chunks=2)
    assert [alive for alive, _, _ in results] == [0] * pipe.size
    assert results[0][1] == results[-1][1] == 2
    if pipe.size == 3:  # the middle stage gets the hidden state, and the last the skip and the row count too
        assert results[0][2] == [{}, {0: 1}, {1: 1, 0: 2}]


@pytest.mark.parametrize("checkpoint", ["never", "always"])
def test_batchnorm_is_updated_once_for_each_microbatch(pipe, checkpoint):
    def script(run):
        layers = [nn.Linear(7, 13), nn.BatchNorm1d(13), nn.Linear(13, 5), nn.BatchNorm1d(5)]
        model, optimizer = run.prepared(nn.Sequential(*layers))
        x, y = (torch.cat(parts) for parts in zip(run.batch(0), run.batch(1), strict=True))
        for part in zip(x.chunk(2), y.chunk(2), strict=True) if run.is_reference else [(x, y)]:
            run.engine.forward_backward(model, *part, lambda out, y: mse(out, y) / (1 + run.is_reference))
        run.step(optimizer)
        return run.weights(model)

    weights = parity(
        pipe,
        script,
        balance=balance(pipe, [2, 2], [2, 1, 1]),
        chunks=2,
        checkpoint=checkpoint,
        batch_statistics="per_rank",
    )
    assert weights["1.num_batches_tracked"] == weights["3.num_batches_tracked"] == 2


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"checkpoint": "never"}, 4),
        ({"checkpoint": "except_last"}, 7),
        ({"checkpoint": "always"}, 8),
        ({"checkpoint": "always", "schedule": "zero_bubble"}, 8),
        ({"activation_checkpointing": True}, 8),
    ],
)
def test_activations_are_recomputed_in_training_only(pipe, options, calls):
    def script(run):
        model, optimizer = run.prepared(stack())
        counts = []
        model[1].up.register_forward_pre_hook(lambda *_: counts.append(counts.pop() + 1))
        for training in (True, False):
            counts.append(0)
            run.engine.forward_backward(model.train(training), *run.batch(0), mse)
        run.step(optimizer)
        return counts, run.weights(model)

    (counts, weights), *_ = pipe.run(script, chunks=4, balance=balance(pipe, [3, 3], [2, 2, 2]), **options)
    assert counts == [calls, 4]
    assert_close(weights, reference(script, 1)[1], 1e-5 if pipe.options else 1e-6)


@pytest.mark.parametrize(
    ("schedule", "layer", "phase"),
    [
        ("1f1b", 0, "forward"),
        ("1f1b", 5, "forward"),
        ("interleaved", 3, "forward"),
        ("zero_bubble", 3, "backward"),
    ],
)
def test_every_stage_raises_when_one_does_and_training_can_go_on(pipe, schedule, layer, phase):
    def script(run):
        model, optimizer = run.prepared(stack())
        calls = []

        def fail(*_):
            calls.append(None)
            if len(calls) == 2:
                raise ValueError("a bad sample")

        if not run.is_reference:
            register = (
                model[layer].register_forward_hook
                if phase == "forward"
                else model[layer].register_full_backward_hook
            )
            handle = register(fail)
            with pytest.raises(
                PeerError if next(model[layer].parameters()).is_meta else ValueError, match="a bad sample"
            ):
                run.engine.forward_backward(model, *run.batch(0), mse)
            handle.remove()
            run.engine.zero_grad(optimizer)
        run.engine.forward_backward(model, *run.batch(1), mse)
        run.step(optimizer)
        return run.weights(model)

    parity(pipe, script, schedule=schedule, chunks=4)


def test_frozen_first_stages_and_a_loss_with_a_parameter(pipe):
    def script(run):
        model, temperature = stack(), nn.Parameter(torch.rand(()) + 1)
        model[:4].requires_grad_(False)
        model, optimizer = run.engine.prepare(model, sgd([*model.parameters(), temperature]))
        for seed in range(3):
            run.engine.forward_backward(model, *run.batch(seed), lambda out, y: mse(out * temperature, y))
            run.engine.clip_grad_norm(optimizer, 0.3)
            run.step(optimizer)
            model[:4].requires_grad_(seed == 0)
        return run.weights(model), temperature.detach()

    parity(pipe, script)


@pytest.mark.parametrize("joins_by", ["step", "add_param_group", "prepare"])
@pytest.mark.parametrize(("size", "stages"), [(2, 2), (3, 3), (4, 2)])
def test_a_parameter_that_joins_after_its_first_backward_has_its_gradient_on_every_stage(
    ranks, size, stages, joins_by
):
    def script(run):
        (model, optimizer), temperature = run.prepared(stack()), nn.Parameter(torch.ones(()))
        own = sgd([temperature])
        for seed in range(2):
            run.engine.forward_backward(model, *run.batch(seed), lambda out, y: masked(out * temperature, y))
            if joins_by == "add_param_group" and not seed:
                optimizer.add_param_group({"params": [temperature]})
            elif joins_by == "prepare":
                run.engine.prepare(model, own)
            run.step(optimizer)
            if joins_by != "add_param_group":
                run.step(own)
        return run.weights(model), temperature.detach()

    Cluster(ranks(size), "pipeline", {"stages": stages}).assert_parity(script, 1e-6, replicas=size // stages)


def test_it_is_refused_if_the_stages_gradients_cannot_be_told_apart(pipe):
    def script(run):
        (model, _), temperature = run.prepared(stack()), nn.Parameter(torch.ones(()))
        temperature.square().backward()
        run.engine.forward_backward(model, *run.batch(0), lambda out, y: mse(out * temperature, y))
        with pytest.raises(ShardwiseError, match="Pass its optimizer to prepare"):
            run.step(sgd([temperature]))
        return temperature.item()

    assert set(pipe.run(script)) == {1.0}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_stays_close(pipe, precision):
    parity(
        pipe, lambda run: train(run, stack(), clip=0.5), 0.03, precision=precision, scaler={"init_scale": 256}
    )


def test_an_overflow_on_one_stage_skips_the_step_on_all(pipe):
    def script(run):
        model, optimizer = run.prepared(stack())
        before = run.weights(model)
        run.engine.forward_backward(model, *run.batch(0), mse)
        if run.engine.rank == 0:
            model[0].bias.grad[0] = torch.inf
        stepped = run.step(optimizer)
        assert_close(run.weights(model), before, 0)
        return stepped, run.engine.loss_scale

    assert pipe.run(script, precision="fp16", scaler={"init_scale": 256}) == [(False, 128)] * pipe.size


def test_a_meta_model_is_made_stage_by_stage(pipe):
    def script(run):
        with torch.device("cpu" if run.is_reference else "meta"):
            model = stack()
        return train(run, model)

    if not pipe.options:  # a GPU draws other numbers than the reference's CPU
        parity(pipe, script)

    def most_held(run):
        with torch.device("meta"):
            model = stack(10)
        held = []

        def reset():
            held.append(sum(p.numel() for p in model.parameters() if not p.is_meta))
            nn.Linear.reset_parameters(model[-1])

        model[-1].reset_parameters = reset
        run.engine.prepare(model)
        return held[0] / sum(p.numel() for p in model.parameters())

    assert max(pipe.run(most_held)) < 1 / pipe.size + 0.1


def test_release_gives_back_a_plain_model_and_optimizer(pipe):
    def script(run):
        model, optimizer = run.prepared(
            nn.Sequential(*stack(), nn.BatchNorm1d(5).eval()), torch.optim.Adafactor
        )
        run.engine.forward_backward(model, *run.batch(0), mse)
        run.step(optimizer)
        if not run.is_reference:
            run.engine.release(model)
        model = copy.deepcopy(model)
        return model(run.batch(1)[0]), model.state_dict(), optimizer.state_dict()["state"]

    parity(pipe, script, 1e-5)
