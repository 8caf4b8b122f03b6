"""Random ordinary operations, on all ranks or on one, give the plain result or an error that we name.

`--sequences N` sets how many each engine gets, and `--hypothesis-seed` draws others.

Each sequence gets an engine's options, a transport, an optimizer, a loss, an architecture, and even, uneven or ragged
batches. Operations are dealt from a shuffled deck, so that the default number tries each under each engine. To add one,
give `Script` in operations.py a method, and list it in drawing.py.
"""

import itertools

import pytest

from tests.engines.conformance import planted
from tests.engines.conformance.architectures import ARCHITECTURES
from tests.engines.conformance.drawing import sequences
from tests.engines.conformance.harness import ENGINES
from tests.engines.conformance.sequences import Mismatch, check

pytestmark = [
    pytest.mark.timeout(0),  # each sequence has a deadline of its own
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
SIMPLEST = {"architecture": "mlp", "optimizer": "sgd", "data": "even", "loss": "mean"}


def fails(*arguments):
    try:
        check(*arguments)
    except AssertionError:
        return True
    return False


@pytest.mark.parametrize("name", ["single", *ENGINES, "pipeline"])
def test_any_sequence_gives_the_plain_result_or_a_named_error(ranks, name, pytestconfig):
    count, refused = pytestconfig.getoption("--sequences"), []
    drawn = sequences(name, pytestconfig.getoption("--hypothesis-seed", None))
    for size, options, setting, steps in itertools.islice(drawn, count):
        try:
            refused += check(ranks(size), name, options, setting, steps)
        except AssertionError:
            for index in reversed(range(len(steps))):
                if fails(ranks(size), name, options, setting, fewer := steps[:index] + steps[index + 1 :]):
                    steps = fewer
            print(f"check(ranks({size}), {name!r}, {options}, {setting}, {steps})")
            check(ranks(size), name, options, setting, steps)
            raise
    print(f"{name}: {count} sequences gave the plain result, less {len(refused)} steps that were refused")


@pytest.mark.parametrize("fault", planted.FAULTS, ids=lambda fault: fault.__name__)
def test_the_machine_finds_a_planted_fault(ranks, fault):
    drawn = itertools.islice(sequences("single"), 40)
    found = next(sequence for _, *sequence in drawn if fails(ranks(1), "single", *sequence, fault))
    assert not fails(ranks(1), "single", *found)


@pytest.mark.parametrize(
    "differs",
    [{"loss": "sum"}, {"loss": "mask"}, {"loss": "variance"}, {"architecture": "normalised"}],
    ids=str,
)
def test_each_ranks_own_losses_and_statistics_do_not_pass(ranks, differs):
    options, setting = {"precision": "fp32", "batch_statistics": "per_rank"}, SIMPLEST | differs
    with pytest.raises(Mismatch, match="not close"):
        check(ranks(2), "ddp", options, setting, [])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_16_bit_sequence_passes_if_little_is_learnt(ranks, architecture, precision):
    options = {"precision": precision, "master_weights": precision == "bf16"}
    setting = SIMPLEST | {"architecture": architecture, "optimizer": "fused"}
    steps = [(None, "swap", "copy_")]  # which moves the weights more than training does
    assert check(ranks(1), "single", options, setting, steps) == []
    with pytest.raises(Mismatch, match="of what it learns"):
        check(ranks(1), "single", options, setting, steps, planted.halves_the_learning_rate)


def test_a_pipeline_adds_to_the_gradients_of_a_batch_whose_mask_has_as_many_as_its_rows(ranks):
    setting = SIMPLEST | {"data": 3, "loss": "mask counted in python"}
    steps = [(None, "train"), (None, "train"), (None, "backward", "forward_backward")]
    assert not check(ranks(2), "pipeline", {"precision": "fp32", "chunks": 2}, setting, steps)


def test_gradients_may_be_assigned_where_ranks_use_different_parameters(ranks):
    setting = SIMPLEST | {"architecture": "routed", "data": 3, "loss": "mask counted in python"}
    options = {"precision": "fp32", "find_unused_parameters": True}
    assert not check(ranks(3), "oss", options, setting, [(None, "backward", "autograd.grad")])


def test_a_failed_backward_needs_no_zeroing_of_a_parameter_that_it_did_not_reach(ranks):
    steps = [(None, "temper", "plain"), (None, "fail", "plain backward", 1)]
    options = {"precision": "fp32", "bucket_mb": 0.0002}
    assert not check(ranks(3), "sharded_ddp", options, SIMPLEST | {"architecture": "language"}, steps)


def test_nor_of_one_that_was_replaced(ranks):
    steps = [(None, "replace", "module", True), (None, "fail", "backward", 0)]
    assert not check(ranks(2), "fsdp", {"precision": "fp32"}, SIMPLEST, steps)


def test_a_closures_forward_is_not_compared_with_another_ranks_after_the_step(ranks):
    options = {"precision": "fp32", "find_unused_parameters": True, "wrap": ["Linear"]}
    setting = SIMPLEST | {"architecture": "routed", "optimizer": "elementwise"}
    for drawn in range(4):  # for which the ranks take different routes
        steps = [(None, "backward", "no_sync")] * drawn + [(None, "step", "closure")]
        assert not check(ranks(2), "fsdp", options, setting, steps)


@pytest.mark.parametrize("before", [0, 3])
def test_a_slice_of_a_sequential_has_the_whole_batch(ranks, before):
    setting = SIMPLEST | {"data": "uneven", "loss": "root"}
    steps = [(None, "train")] * before + [(None, "backward", "some layers")]
    assert not check(ranks(2), "ddp", {"precision": "fp32"}, setting, steps)


def test_a_step_that_may_be_refused_excuses_no_other(ranks):
    steps = [(1, "freeze", "0.weight"), (None, "train"), (None, "clip", "engine")]
    assert check(ranks(2), "ddp", {"precision": "fp32"}, SIMPLEST, steps) == steps[:1]
    with pytest.raises(Mismatch, match=r"'clip'.* was refused"):
        check(ranks(2), "ddp", {"precision": "fp32"}, SIMPLEST, steps, planted.refuses_to_clip)
