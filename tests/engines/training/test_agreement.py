import collections
import copy
import pickle
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shardwise
from shardwise.engines.sharding.checksums import checksum
from shardwise.engines.training import agreement
from shardwise.engines.training.update import stored_state
from tests.engines.conformance.harness import Net, refused, sgd

SETTLED = range(agreement.FIRST_STEPS + 1)


def steps(run, model, optimizer, seeds):
    for seed in seeds:
        run.backward(model, seed)
        run.step(optimizer)


def assert_refused(cluster, script, *words):
    for text in cluster.errors(script, shardwise.ShardwiseError):
        assert all(word in text for word in words), text


@given(st.integers(2, 5000), st.sampled_from([torch.float32, torch.bfloat16, torch.complex64]), st.data())
def test_a_checksum_sees_a_changed_element_a_swap_and_flipped_signs(length, dtype, data):
    values = (torch.arange(length) % 251 + 1).to(dtype)
    at = data.draw(st.integers(0, length - 2))
    changed, swapped, flipped = values.clone(), values.clone(), values.clone()
    changed[at] *= 2
    swapped[[at, at + 1]] = values[[at + 1, at]]
    flipped[at : at + 2] *= -1
    assert len({int(checksum(one)) for one in (values, values.clone(), changed, swapped, flipped)}) == 4


def test_weights_loaded_on_one_rank_are_refused_at_the_next_step(cluster):
    def script(run):
        model, optimizer = run.prepared()
        steps(run, model, optimizer, SETTLED)
        if run.engine.rank == 0:
            model.head.load_state_dict(nn.Linear(13, 5).state_dict())
        steps(run, model, optimizer, [9])

    assert_refused(cluster, script, *[] if cluster.name == "fsdp" else ["'head.weight'", "some ranks only"])


@pytest.mark.parametrize("name", ["ddp", "sharded_ddp"])
def test_an_edit_through_data_is_refused_before_it_is_saved(on, name, tmp_path):
    def script(run):
        model, optimizer = run.prepared()
        steps(run, model, optimizer, SETTLED)
        if run.engine.rank == 1:
            model.stem.bias.data[5] += 1
        steps(run, model, optimizer, range(2))  # under sharded_ddp these make the ranks equal again
        run.engine.save(tmp_path / "saved", model=model)

    assert_refused(on(name), script, "'stem.bias'")
    assert not (tmp_path / "saved").exists()


def test_an_edit_through_data_is_found_while_training_goes_on(on):
    def script(run):
        model, optimizer = run.prepared(nn.Linear(7, 5))
        steps(run, model, optimizer, SETTLED)
        model.weight.data[2, 3] += run.engine.rank * 1e-3
        steps(run, model, optimizer, [0] * agreement.INTERVAL)

    assert_refused(on("ddp"), script, "'weight'")


def test_optimizer_state_reset_on_one_rank_is_refused(on):
    def script(run):
        model, optimizer = run.prepared()
        steps(run, model, optimizer, SETTLED)
        if run.engine.rank == 0:
            optimizer.state[model.head.bias]["momentum_buffer"].zero_()
        steps(run, model, optimizer, [9])

    assert_refused(on("ddp"), script, "optimizer state for 'head.bias'")


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_sharded_state_edited_on_one_rank_is_refused_and_one_parameters_on_all_is_not(on, name):
    def script(run):
        model, optimizer = run.prepared()
        steps(run, model, optimizer, SETTLED)
        optimizer.state.pop(model.head.bias, None)
        steps(run, model, optimizer, [8])
        for entry in optimizer.state.values() if run.engine.rank == 0 else ():
            entry["momentum_buffer"].mul_(0.5)
        with refused(shardwise.ShardwiseError, "optimizer state for"):
            steps(run, model, optimizer, [9])

    on(name, 3).run(script)


def test_a_learning_rate_that_differs_is_refused(cluster):
    def script(run):
        model, optimizer = run.prepared()
        optimizer.param_groups[0]["lr"] /= 1 + (run.engine.rank == 1)
        steps(run, model, optimizer, [0])

    assert_refused(cluster, script, "lr=0.05", "lr=0.025")


@pytest.mark.parametrize("through_the_engine", [False, True])
def test_a_new_head_that_was_never_prepared_is_refused(on, through_the_engine):
    def script(run):
        model, optimizer = run.prepared()
        model.head = nn.Linear(13, 5)  # from each rank's own seed
        new = sgd(model.head.parameters())
        run.backward(model, 0)
        run.step(new) if through_the_engine else new.step()
        run.step(optimizer)

    assert_refused(on("oss"), script, "'head.weight'", "engine.prepare")


def test_edits_that_all_ranks_make_are_accepted(cluster):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(5):
            steps(run, model, optimizer, [seed])
            with torch.no_grad():
                model.head.weight.clamp_(-0.2, 0.2)
            for entry in optimizer.state.values():
                entry["momentum_buffer"].mul_(0.5)
        return run.weights(model)

    cluster.assert_parity(script)


def warned(run, script):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        script(run)
    return [str(one.message) for one in caught if "differ" in str(one.message)]


def test_ranks_that_differ_on_purpose_get_one_warning(on):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(5):
            nn.init.normal_(model.head.bias)
            steps(run, model, optimizer, [seed])
        run.engine.full_state_dict(model)

    for texts in on("ddp").run(lambda run: warned(run, script), on_drift="warn"):
        assert ["'head.bias'" in text for text in texts] == [True]


@pytest.mark.parametrize("kind", ["max_norm", "codebook"])
def test_a_forward_that_changes_weights_from_its_own_batch_is_refused(on, kind):
    class Changing(Net):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(50, 7, max_norm=0.5 if kind == "max_norm" else None)

        def forward(self, x):
            if kind == "codebook":
                self.table.weight.data[0].lerp_(x.mean(0), 0.1)
            return super().forward(x + self.table((x[:, 0].abs() * 1000).long() % 50))

    def script(run):
        model, optimizer = run.prepared(Changing())
        for seed in range(5):
            x, _ = run.batch(seed)
            (model(x).mean() if kind == "max_norm" else run.loss(model, seed)).backward()
            run.step(optimizer)
        run.engine.full_state_dict(model)

    for text in on("oss").errors(script, shardwise.ShardwiseError, batch_statistics="per_rank"):
        assert "'table.weight'" in text


@pytest.mark.parametrize("name", ["oss", "sharded_ddp"])
@pytest.mark.parametrize("element", [7, 20_001, 69_999])
def test_one_ranks_edit_of_any_element_is_found(on, name, element):
    def script(run):
        model, optimizer = run.prepared(nn.Sequential(nn.Linear(7, 10_000), nn.Linear(10_000, 5)))
        steps(run, model, optimizer, SETTLED)
        if run.engine.rank == 0:
            model[0].weight.data.view(-1)[element] = 0.5
        steps(run, model, optimizer, [0])
        run.engine.full_state_dict(model)

    assert_refused(on(name), script, "copies of", "differ")


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_a_parameter_of_the_loss_that_each_rank_trains_by_itself_is_refused(on, name):
    def script(run, trains=True):
        (model, optimizer), gain = run.prepared(), nn.Parameter(torch.ones(5))
        second = torch.optim.SGD([gain], 0.1 * trains)
        for seed in range(2):
            x, y = run.batch(seed)
            run.engine.backward(nn.functional.mse_loss(model(x) * gain, y))
            run.step(optimizer)
            second.step()
        return run.weights(model)

    assert_refused(on(name), script, "shape (5,)", "engine.prepare")
    on(name).assert_parity(lambda run: script(run, trains=False))


def test_an_ordinary_step_sends_no_message_for_it(on):
    def script(run):
        model, optimizer = run.prepared()
        steps(run, model, optimizer, SETTLED)
        lockstep = run.engine.parallelism.world.lockstep
        run.backward(model, 0)
        before = lockstep.calls
        run.engine.unscale(optimizer)
        reducing = lockstep.calls - before
        run.step(optimizer)
        return lockstep.calls - before - reducing, reducing

    assert on("sharded_ddp").run(script) == [(1, 1)] * 2


def test_one_ranks_edit_of_state_that_no_other_holds_is_refused(on):
    def script(run):
        model, optimizer = run.prepared(optimizer=torch.optim.Adafactor)
        steps(run, model, optimizer, SETTLED)
        if run.engine.rank == 0:
            optimizer.state.clear()
        steps(run, model, optimizer, [9])

    assert_refused(on("sharded_ddp"), script, "Only some ranks have edited their optimizer state")


def _reloaded(optimizer, parameter):
    optimizer.load_state_dict(optimizer.state_dict())
    return optimizer.state[parameter]["momentum_buffer"]


WAYS_TO_STATE = {
    "entry": lambda optimizer, parameter: optimizer.state[parameter],
    "tensor": lambda optimizer, parameter: optimizer.state[parameter]["momentum_buffer"],
    "view": lambda optimizer, parameter: optimizer.state.get(parameter)["momentum_buffer"][:2],
    "copied dict": lambda optimizer, parameter: dict(optimizer.state)[parameter],
    "state_dict": lambda optimizer, _: list(optimizer.state_dict()["state"].values())[-1],
    "reloaded": _reloaded,
}


@pytest.mark.parametrize("way", WAYS_TO_STATE)
@pytest.mark.parametrize("kept_for", [0, 2, agreement.INTERVAL + 1])
def test_state_that_one_rank_edits_through_a_kept_reference_is_refused(on, way, kept_for):
    def script(run):
        model, optimizer = run.prepared(nn.Linear(7, 5))
        steps(run, model, optimizer, SETTLED)
        kept = WAYS_TO_STATE[way](optimizer, model.bias)
        steps(run, model, optimizer, [0] * kept_for)
        if way == "reloaded" and not kept_for:
            steps(run, model, optimizer, [0])
        if run.engine.rank == 0:
            (kept["momentum_buffer"] if isinstance(kept, dict) else kept).zero_()
        with refused(shardwise.ShardwiseError, "optimizer state for 'bias'"):
            steps(run, model, optimizer, [9])

    on("ddp").run(script)


def test_state_that_one_rank_replaces_whole_is_refused(on):
    def script(run):
        model, optimizer = run.prepared()
        steps(run, model, optimizer, SETTLED)
        if run.engine.rank == 0:
            optimizer.state = collections.defaultdict(dict)
        steps(run, model, optimizer, [9])

    assert_refused(on("ddp"), script, "optimizer state")


@pytest.mark.parametrize("name", ["ddp", "sharded_ddp"])
def test_watched_state_is_copied_pickled_and_released_as_torchs_own(on, name):
    def script(run):
        model, optimizer = run.prepared()
        steps(run, model, optimizer, SETTLED)
        state = stored_state(optimizer)
        copies = [copy.copy(state), copy.deepcopy(state), pickle.loads(pickle.dumps(state))]
        assert [len(one) for one in copies] == [len(state)] * 3
        del state
        run.engine.release(model)
        assert {type(one) for one in [*copies[1:], optimizer.state]} == {collections.defaultdict}

    on(name).run(script)


@pytest.mark.parametrize("how", ["engine", "state_dict"])
@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_one_rank_may_read_the_state_between_a_load_and_the_next_step(on, name, how, tmp_path):
    def script(run):
        model, optimizer = run.prepared()
        run.train(model, optimizer, [0])
        if how == "state_dict":
            optimizer.load_state_dict(optimizer.state_dict())
        elif not run.is_reference:
            run.engine.save(tmp_path / "saved", model=model, optimizer=optimizer)
            run.engine.load(tmp_path / "saved", model=model, optimizer=optimizer)
        run.engine.full_optimizer_state_dict(optimizer)
        if 0 in run.ranks:
            assert list(optimizer.state.values())
        return run.train(model, optimizer, [1])

    on(name).assert_parity(script)
