"""What a pipeline cannot do is named before it starts."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shardwise
from shardwise.engines.pipeline import schedules
from shardwise.engines.pipeline.partition import even_starts
from tests.engines.conformance.harness import Cluster, Net, mse
from tests.engines.pipeline.models import stack


@pytest.fixture
def three(ranks):
    return Cluster(ranks(3), "pipeline", {})


class Branching(Net):
    def forward(self, x):
        return self.head(self.features(x if x.sum() > 0 else -x))


class Noisy(Net):
    def forward(self, x):
        return self.head(self.features(x + torch.randn(7)))


class Overwriting(Net):
    def forward(self, x):
        skip = self.stem(x)
        return self.head(self.blocks[1](self.blocks[0](skip) + skip.relu_()) + skip)


def twice_normalised():
    norm = nn.BatchNorm1d(7)
    return nn.Sequential(norm, nn.Linear(7, 7), norm)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (stack, {"balance": [2, 2, 3]}, "adds up to 7 layers, and the model has 6"),
        (stack, {"balance": [3, 3]}, "takes 2 ranks (2 pipeline stages), and there are 3"),
        (stack, {"balance": [1, 1, 2, 2]}, "takes 4 ranks"),
        (Net, {"balance": [1, 1, 3]}, "Use split_points"),
        (Net, {"split_points": ["block.1", "head"]}, "Did you mean 'blocks.1'?"),
        (Net, {"split_points": ["head", "blocks.1"]}, "must be called in this order"),
        (lambda: nn.Sequential(nn.Linear(7, 5)), {}, "too few for 3 stages"),
        (Branching, {}, "branches on the batch"),
        (Noisy, {}, "draws random numbers"),
        (twice_normalised, {"balance": [1, 1, 1]}, "'0' runs in two stages"),
    ],
)
def test_a_split_that_does_not_fit_is_refused_with_the_model_untouched(three, model, options, words):
    kind = (
        shardwise.ShardwiseError if model in (Branching, Noisy, twice_normalised) else shardwise.ConfigError
    )

    def script(run):
        built = model()
        try:
            run.prepared(built)
        finally:
            assert not any(parameter.is_meta for parameter in built.parameters())

    assert all(words in message for message in three.errors(script, kind, **options))


def test_backward_points_to_forward_backward(three):
    def script(run):
        run.backward(run.prepared(stack())[0], 0)

    assert all("engine.forward_backward(" in message for message in three.errors(script))


def test_stages_that_are_given_different_batches_say_so(three):
    def script(run):
        run.engine.forward_backward(run.prepared(stack())[0], *run.batch(run.engine.rank), mse)

    assert all("different batches" in message for message in three.errors(script))


def test_changing_a_skipped_tensor_in_place_names_the_operation(three):
    def script(run):
        run.engine.forward_backward(run.prepared(Overwriting())[0], *run.batch(0), mse)

    messages = three.errors(script, split_points=["blocks.0", "blocks.1"])
    assert all("'relu_' changes its input in place" in message for message in messages)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"balance": [2, 0]}, "leaves a stage empty"),
        ({"balance": [2, 2], "split_points": ["a"]}, "Give only one"),
        ({"balance": [2, 2, 2], "schedule": "interleaved"}, "split in 3"),
        ({"stages_per_rank": 2}, "runs one stage on each rank"),
    ],
)
def test_contradicting_options_are_refused_at_once(options, words):
    with pytest.raises(shardwise.ConfigError, match=words):
        shardwise.create_engine("pipeline", **options)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=8), st.data())
def test_the_automatic_split_has_the_smallest_largest_stage(sizes, data):
    count = data.draw(st.integers(1, len(sizes)))

    def largest(starts):
        return max(sum(sizes[start:stop]) for start, stop in itertools.pairwise([0, *starts, len(sizes)]))

    starts = even_starts(sizes, count)
    splits = list(itertools.combinations(range(1, len(sizes)), count - 1))
    assert tuple(starts) in splits
    assert largest(starts) == min(map(largest, splits))


@given(
    st.sampled_from(["gpipe", "1f1b", "interleaved", "zero_bubble"]),
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(1, 11),
)
def test_every_schedule_runs_each_pass_once_and_cannot_deadlock(schedule, ranks, rounds, microbatches):
    rounds = 1 if schedule in ("gpipe", "1f1b") else rounds
    last = ranks * rounds - 1
    queues = [list(schedules.order(schedule, rank, ranks, rounds, microbatches)) for rank in range(ranks)]
    done = set()

    def is_ready(kind, stage, number):
        if kind == "F":
            return stage == 0 or ("F", stage - 1, number) in done
        if kind == "W":
            return ("I", stage, number) in done
        return ("F", stage, number) in done and (stage == last or (kind, stage + 1, number) in done)

    while ready := [queue for queue in queues if queue and is_ready(*queue[0])]:
        done.add(ready[0].pop(0))
    assert not any(queues)
    assert len(done) == (last + 1) * microbatches * (3 if schedule == "zero_bubble" else 2)


def test_a_weight_that_is_tied_to_another_stages_after_prepare(three):
    def script(run):
        model, _ = run.prepared(stack())
        model[4].up.weight = model[1].up.weight
        run.engine.forward_backward(model, *run.batch(0), mse)

    assert all("'4.up.weight' joined the model after prepare" in text for text in three.errors(script))
