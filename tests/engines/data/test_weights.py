"""A batch's weight belongs to that batch, however the loop draws it."""

import collections
import dataclasses
import itertools

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

from shardwise import ShardwiseError
from tests.engines.conformance.harness import Cluster, mse
from tests.engines.data.loaders import Stream, fit, gathered, linear, loader_of, samples


def ahead(batches, depth):
    waiting = collections.deque()
    for batch in batches:
        waiting.append(batch)
        if len(waiting) > depth:
            yield waiting.popleft()
    yield from waiting


WALKS = {
    "plain": iter,
    "one ahead": lambda loader: ahead(loader, 1),
    "three ahead": lambda loader: ahead(loader, 3),
    "list": list,
    "backwards": lambda loader: reversed(list(loader)),
    "every other": lambda loader: itertools.islice(loader, 1, None, 2),
    "cycle": lambda loader: itertools.islice(itertools.cycle(loader), 9),
}


@settings(max_examples=60, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(
    size=st.sampled_from([2, 3]),
    kind=st.sampled_from([samples, Stream]),
    count=st.integers(1, 20),
    batch_size=st.integers(1, 3),
    walk=st.sampled_from(list(WALKS)),
    augments=st.booleans(),
    validation=st.sampled_from([None, "a batch", "an epoch"]),
    in_one_call=st.booleans(),
)
def test_any_walk_over_a_loader_gives_the_plain_result(
    ranks, size, kind, count, batch_size, walk, augments, validation, in_one_call
):
    def script(run):
        model, optimizer = linear(run)
        loader, held_out = loader_of(run, kind(count), batch_size), loader_of(run, samples(5, 1))
        endless, outputs = itertools.chain.from_iterable(itertools.repeat(held_out)), []
        for x, y in itertools.chain.from_iterable(WALKS[walk](loader) for _ in range(2)):
            x = x * 2 if augments and (walk == "plain" or kind is samples) else x
            if in_one_call:
                run.engine.forward_backward(model, x, y, mse)
            else:
                run.engine.backward(mse(model(x), y))
            run.step(optimizer)
            with torch.no_grad():
                batches = {None: [], "a batch": itertools.islice(endless, 1), "an epoch": held_out}
                outputs += [gathered(run, model(u)) for u, _ in batches[validation]]
        fit(run, model, optimizer, *run.batch(0))
        return run.weights(model), outputs

    Cluster(ranks(size), "ddp", {}).assert_parity(script, 1e-5)


@pytest.mark.parametrize("counts", [(13, 13), (13, 17), (15, 13)])
def test_zipped_loaders_weigh_each_term_by_its_own_batch(three, counts):
    def script(run):
        model, optimizer = linear(run)
        loaders = [loader_of(run, samples(count, seed)) for seed, count in enumerate(counts)]
        for (x, y), (u, v) in zip(*loaders, strict=False):
            run.engine.backward(mse(model(x), y) + 0.5 * mse(model(u), v))
            run.step(optimizer)
        return run.train(model, optimizer)

    three.assert_parity(script)


def test_zipped_loaders_that_are_shared_alike_may_be_mixed(two):
    def script(run):
        model, optimizer = linear(run)
        for (x, y), (u, v) in zip(*(loader_of(run, samples(13, seed)) for seed in (1, 2)), strict=False):
            fit(run, model, optimizer, x + u, y + v)
        return run.train(model, optimizer)

    two.assert_parity(script)


def test_a_product_of_losses_over_unlike_batches_is_that_of_the_combined_ones(two):
    def script(run):
        model, optimizer = linear(run)
        for (x, y), (u, v) in zip(*(loader_of(run, samples(count)) for count in (3, 4)), strict=True):
            run.engine.backward(mse(model(x), y) * mse(model(u), v))
            run.step(optimizer)
        return run.weights(model)

    two.assert_parity(script)


def test_one_loaders_filler_cannot_be_mixed_with_anothers_samples(two):
    def script(run):
        model, optimizer = linear(run)
        for (x, y), (u, _) in zip(*(loader_of(run, samples(count)) for count in (1, 4)), strict=True):
            fit(run, model, optimizer, x + u[: len(x)], y)

    assert all("drop_last=True" in text for text in two.errors(script, ShardwiseError))


def test_a_validation_batch_between_steps_leaves_the_users_own_batches_alone(two):
    def script(run):
        model, optimizer = linear(run)
        validation = iter(loader_of(run, samples(5)))
        for step in range(2):
            x, _ = next(validation)
            with torch.no_grad():
                model(x)
            run.train(model, optimizer, [step, 9])
        return run.weights(model)

    two.assert_parity(script)


def test_a_teachers_forward_without_gradients_does_not_take_the_batch(two):
    def script(run):
        model, optimizer = linear(run)
        for x, _ in loader_of(run, samples(9)):
            with torch.no_grad():
                target = model(x)
            fit(run, model, optimizer, x * 2, target)
        return run.weights(model)

    two.assert_parity(script)


def test_a_copy_that_may_be_of_several_batches_is_refused_unless_use_batch_says_which(two):
    def script(run, says_which=True):
        model, optimizer = linear(run)
        batches = iter(loader_of(run, Stream(6)))  # two rows everywhere, and the last batch is a filler
        for batch in reversed([next(batches), next(batches)]):
            with run.engine.use_batch(batch) if says_which and not run.is_reference else torch.enable_grad():
                fit(run, model, optimizer, *(torch.tensor(part.tolist()) for part in batch))
        return run.weights(model)

    two.assert_parity(script)
    assert all("use_batch" in text for text in two.errors(lambda run: script(run, False), ShardwiseError))


def test_a_batch_keeps_its_weight_after_its_iterator_is_gone(two):
    def script(run):
        model, optimizer = linear(run)
        for _ in range(2):
            x, y = next(iter(loader_of(run, samples(3))))
            fit(run, model, optimizer, x * 2, y)
        return run.train(model, optimizer)

    two.assert_parity(script)


@pytest.mark.parametrize("walk", [iter, list])
@pytest.mark.parametrize("prepare", [lambda x: x, torch.tanh])
@pytest.mark.parametrize("when", [iter, list])
def test_results_may_be_gathered_after_all_are_computed(two, walk, prepare, when):
    def script(run):
        model, _ = linear(run)
        with torch.no_grad():
            outputs = when(model(prepare(x)) for x, _ in walk(loader_of(run, samples(9))))
            return torch.cat([gathered(run, output.sum(1)) for output in outputs])

    two.assert_parity(script)


def test_microbatches_keep_their_weights_in_a_list(three):
    def script(run):
        model, optimizer = linear(run)
        if run.is_reference:
            fit(run, model, optimizer, *samples(13).tensors)
        else:
            for x, y in list(run.engine.accumulate(loader_of(run, samples(13)))):
                run.engine.backward(mse(model(x), y))
            run.step(optimizer)
        return run.train(model, optimizer)

    three.assert_parity(script)


def test_a_validation_among_microbatches_has_its_own_fillers(two):
    def script(run):
        model, optimizer = linear(run)
        held_out, counts = loader_of(run, samples(5)), []
        batches = [run.batch(0)] if run.is_reference else run.engine.accumulate([run.batch(0)])
        for x, y in batches:
            with torch.no_grad():
                counts += [len(gathered(run, model(u))) for u, _ in held_out]
            fit(run, model, optimizer, x, y)
        return counts, run.weights(model)

    two.assert_parity(script)


@dataclasses.dataclass(frozen=True)
class Sequences:
    steps: object
    targets: torch.Tensor


@pytest.mark.parametrize("packs", [False, True], ids=["time first", "packed"])
@pytest.mark.parametrize("shard", [None, False])
def test_samples_are_counted_by_the_sampler_whatever_the_batch_is_made_of(two, packs, shard):
    generator = torch.Generator().manual_seed(0)
    rows = [(torch.randn(n, 7, generator=generator), torch.ones(5) * n) for n in (1, 2, 7, 8, 3, 1, 9)]

    def collate(rows):
        steps, targets = zip(*rows, strict=True)
        joined = pack_sequence(steps, enforce_sorted=False) if packs else pad_sequence(steps)
        return Sequences(joined, torch.stack(targets))

    def script(run):
        model, optimizer = linear(run)
        batches = [collate(rows)]
        if not run.is_reference:
            own = rows if shard is None else rows[run.engine.rank :: 2]
            loader = run.engine.prepare_loader(DataLoader(own, 2, collate_fn=collate), shard=shard)
            batches = run.engine.accumulate(loader)
        for batch in batches:
            steps = pad_packed_sequence(batch.steps)[0] if packs else batch.steps
            run.engine.backward(mse(model(steps.sum(0)), batch.targets))
        run.step(optimizer)
        return run.weights(model)

    two.assert_parity(script, 1e-5)


def test_a_batch_whose_first_tensor_is_empty_is_no_filler(two):
    def script(run):
        stream = [{"boxes": torch.zeros(3 * (n not in (2, 3)), 4), "id": torch.tensor([n])} for n in range(7)]
        return torch.cat([run.engine.gather_samples(one["id"]) for one in run.engine.prepare_loader(stream)])

    assert [ids.tolist() for ids in two.run(script)] == [list(range(7))] * 2


@pytest.mark.parametrize("detaches", [False, True])
def test_a_loss_from_gather_samples_is_refused_unless_its_input_was_detached(two, detaches):
    def script(run):
        model, optimizer = linear(run)
        x, y = run.batch(0)
        out = model(x)
        run.engine.backward(mse(out, y) * gathered(run, out.detach() if detaches else out).var())
        run.step(optimizer)
        return run.weights(model)

    if detaches:
        two.assert_parity(script)
    else:
        assert all("all_gather" in text for text in two.errors(script, ShardwiseError))


def test_release_takes_the_loaders_hooks_off_the_model(two):
    def script(run):
        model, optimizer = linear(run)
        for x, y in loader_of(run, samples(3)):
            fit(run, model, optimizer, x, y)
        run.engine.release(model)
        return vars(model).keys() == vars(nn.Linear(1, 1)).keys(), len(model._forward_hooks)

    assert two.run(script) == [(True, 0)] * 2
