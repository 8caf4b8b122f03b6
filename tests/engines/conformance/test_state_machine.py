"""Random ordinary operations, on all ranks or on one, give the plain result or an error that we name.

`--sequences N` sets how many each engine gets, and `--hypothesis-seed` draws others.
"""

import pathlib
import tempfile

import pytest
import torch
from hypothesis import note, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import shardwise
from tests.engines.conformance.harness import ENGINES, assert_close, on_rank, reference
from tests.engines.conformance.operations import EDITS, OPTIMIZERS, PARAMETERS, Script


def one_of(*values):
    return st.sampled_from(values)


NAMES = one_of(*PARAMETERS)
THEN = one_of("nothing", "train", "backward", "train", "no_sync")
#: The rank that does it alone, which is mostly none.
ALONE = one_of(None, None, None, None, 1, 0)
OPTIONS = {
    "precision": one_of("fp32", "fp32", "fp32", "fp16", "bf16"),
    "activation_checkpointing": st.booleans(),
    "bucket_mb": one_of(1.0, 0.0002),
    "transport": one_of("auto", "network"),
    "find_unused_parameters": st.booleans(),
}
SPLIT = one_of(None, None, None, {"size": 2, "plan": {"0": "colwise_gather"}})
OWN_OPTIONS = {
    "ddp": {"tensor_parallel": SPLIT},
    "oss": {"overlap_all_gather": st.booleans()},
    "sharded_ddp": {"overlap_all_gather": st.booleans()},
    "fsdp": {
        "sharding": one_of("full", "grad_op", "none"),
        "forward_prefetch": st.booleans(),
        "tensor_parallel": SPLIT,
    },
    "pipeline": {"chunks": one_of(1, 2)},
}


def script_of(steps, folder, setting):
    def script(run):
        one = Script(run, pathlib.Path(folder, "checkpoint"), **setting)
        for rank, operation, *arguments in steps:
            if rank is None or rank in run.ranks:
                getattr(one, operation)(*arguments)
        one.train()
        return one.seen, {key: value.float() for key, value in run.weights(one.model).items()}

    return script


def result_or_refusal(script, name, options):
    try:
        return on_rank(script, name, options)
    except shardwise.ShardwiseError as error:
        return f"{type(error).__name__}: {error}"
    except ValueError as error:
        if "read-only" not in str(error):  # an array cannot raise anything else
            raise
        return str(error)


def may_refuse(name, options, step):
    """Whatever is not listed here has to work."""
    rank, operation, *arguments = step
    how = arguments[-1] if arguments else None
    if rank is not None or operation in ("keep", "replace") or (operation == "fail" and how is not None):
        return True
    if how == "autograd.grad" or (name == "fsdp" and how == "functional_call"):
        return True
    if options["precision"] == "fp16" and (
        operation == "edit_gradient"
        or {"plain", "plain backward", "GradScaler", "accumulated"} & {*arguments}
    ):
        return True
    if name == "pipeline":
        return operation not in (
            "train",
            "zero_grad",
            "freeze",
            "load",
            "prepare_again",
            "edit_optimizer",
        ) and (
            how
            not in (
                "engine",
                "full",
                "optimizer",
                "closure",
                "forward_backward",
                "no_sync",
                "weights",
                "no_grad",
            )
        )
    return name in ("oss", "sharded_ddp", "fsdp") and how == "numpy"


def check(pool, name, options, setting, steps):
    """Returns whether the steps ran to their end. What one rank did alone must count wholly or not at all."""
    replicas = 1 if name == "pipeline" or options.get("tensor_parallel") else pool.size
    with tempfile.TemporaryDirectory() as folder:
        script = script_of(steps, folder, setting)
        given = {"timeout": 30, "scaler": {"init_scale": 64.0}, "device": "cpu"} | options
        results = pool.run(result_or_refusal, script, name, given)
        for refusal in (result for result in results if isinstance(result, str)):
            assert "stalled" not in refusal
            assert any(may_refuse(name, options, step) for step in steps), refusal
        results = [result for result in results if not isinstance(result, str)]
        if not results:
            return False
        tolerance = {"fp32": 2e-5, "fp16": 1e-2, "bf16": 4e-2}[options["precision"]]
        expected = reference(script, replicas)
        if any(rank is not None for rank, *_ in steps):
            without = reference(
                script_of([step for step in steps if step[0] is None], folder, setting), replicas
            )
            expected = min(expected, without, key=lambda one: distance(one[1], results[0][1]))
    for result in results:
        assert_close(result, expected, tolerance)
    return True


def distance(first, second):
    return sum(torch.dist(first[key], second[key]) for key in first)


def machine(name, ranks, outcomes):
    def unless_split(*ways):
        """A pipeline trains through `forward_backward` alone."""
        return () if name == "pipeline" else ways

    class Machine(RuleBasedStateMachine):
        """The ranks get all steps at the end, because one that acts alone may wait for the others' next."""

        def __init__(self):
            super().__init__()
            self.steps = []

        @initialize(
            size=one_of(1) if name == "single" else one_of(2, 2, 3),
            options=st.fixed_dictionaries(OPTIONS | OWN_OPTIONS.get(name, {})),
            setting=st.fixed_dictionaries({"optimizer": one_of(*OPTIMIZERS), "tied": st.booleans()}),
        )
        def start(self, size, options, setting):
            self.size = 2 if options.get("tensor_parallel") else size
            self.options = options | {"master_weights": options["precision"] == "bf16"}
            self.setting = setting

        def add(self, then, *step, alone=None):
            if step[-1] in ("numpy", "GradScaler") and self.options["master_weights"]:
                return  # neither knows bf16
            self.steps.append((alone if self.can_part() else None, *step))
            if then != "nothing":
                how = "no_sync" if then == "no_sync" else "forward_backward"
                self.steps.append((None, "train") if then == "train" else (None, "backward", how))

        def can_part(self):
            """Only once, which leaves two right results."""
            return (
                name not in ("single", "pipeline")
                and not self.options.get("tensor_parallel")
                and all(rank is None for rank, *_ in self.steps)
            )

        def did(self, operation):
            return any(step[1] == operation for step in self.steps)

        @rule(
            how=one_of(
                "no_sync",
                *unless_split(
                    "engine",
                    "plain",
                    "two forwards",
                    "penalty",
                    "some layers",
                    "inputs",
                    "autograd.grad",
                    "functional_call",
                ),
            ),
            then=THEN,
        )
        def backward(self, how, then):
            self.add(then, "backward", how)

        @rule(
            how=one_of("engine", "optimizer", "closure", "by hand", "sharpness", *unless_split("GradScaler")),
            then=THEN,
        )
        def step(self, how, then):
            self.add(then, "step", how)

        @rule(how=one_of("optimizer", "model", "optimizer, zeros", "model, zeros", "by hand"), then=THEN)
        def zero_grad(self, how, then):
            self.add(then, "zero_grad", how)

        @rule(how=one_of("engine", "norm", "value"), then=THEN)
        def clip(self, how, then):
            self.add(then, "clip", how)

        @rule(name=NAMES, how=one_of(*EDITS, "assign", "drop", "constant", "all_reduce"), then=THEN)
        def edit_gradient(self, name, how, then):
            self.add(then, "edit_gradient", name, how)

        @rule(
            name=NAMES,
            how=one_of(*EDITS, "state_dict", "load_state_dict", "clamp_", "vector"),
            then=THEN,
            alone=ALONE,
        )
        def edit_weight(self, name, how, then, alone):
            self.add(then, "edit_weight", name, how, alone=alone)

        @rule(how=one_of("lr", "clear", "reload", "replace", "regroup", "momentum"), then=THEN, alone=ALONE)
        def edit_optimizer(self, how, then, alone):
            # One rank's edit of sharded state is not noticed where no other rank holds a part of that state.
            is_unseen = how in ("momentum", "clear") and name != "ddp"
            self.add(then, "edit_optimizer", how, alone=None if how == "replace" or is_unseen else alone)

        @rule(how=one_of("mul_", "assign"), then=THEN)
        def edit_buffer(self, how, then):
            self.add(then, "edit_buffer", how)

        @rule(how=one_of("copy_", "data.copy_", "data ="), then=THEN, alone=ALONE)
        def swap(self, how, then, alone):
            self.add(then, "swap", how, alone=alone)

        @rule(
            name=NAMES,
            how=one_of("gradient", "accumulated", "forward", "before step", "after step"),
            then=THEN,
        )
        def hook(self, name, how, then):
            self.add(then, "hook", name, how)

        @precondition(lambda self: self.did("hook"))
        @rule(then=THEN)
        def unhook(self, then):
            self.add(then, "unhook")

        @rule(name=NAMES, then=THEN, alone=ALONE)
        def freeze(self, name, then, alone):
            self.add(then, "freeze", name, alone=alone)

        @rule(how=one_of("engine", "full", "state_dict"), then=THEN)
        def save(self, how, then):
            self.add(then, "save", how)

        @precondition(lambda self: self.did("save"))
        @rule(then=THEN, alone=ALONE)
        def load(self, then, alone):
            self.add(then, "load", alone=alone)

        @rule(where=one_of("backward", "forward", *unless_split("plain backward")), then=THEN, alone=ALONE)
        def fail(self, where, then, alone):
            self.add(then, "fail", where, alone if self.can_part() else None)

        @rule(how=one_of("weights", "norms", "forward", "no_grad", "inference"), then=THEN)
        def read(self, how, then):
            self.add(then, "read", how)

        @rule(operation=one_of("move", "prepare_again"), then=THEN)
        def place(self, operation, then):
            self.add(then, operation)

        @rule(name=NAMES, how=one_of("data", "view", "deepcopy", "pickle"), then=THEN)
        def keep(self, name, how, then):
            self.add(then, "keep", name, how)

        @precondition(lambda self: self.did("keep"))
        @rule(then=THEN)
        def use_kept(self, then):
            self.add(then, "use_kept")

        @rule(how=one_of("parameter", "module", "prune", "tie"), then=THEN)
        def replace(self, how, then):
            self.add(then, "replace", how)

        def teardown(self):
            if self.steps:
                note(f"check(ranks({self.size}), {name!r}, {self.options}, {self.setting}, {self.steps})")
                outcomes.append(check(ranks(self.size), name, self.options, self.setting, self.steps))

    return Machine


@pytest.mark.timeout(0)  # each sequence has a deadline of its own
@pytest.mark.parametrize("name", ["single", *ENGINES, "pipeline"])
def test_any_sequence_gives_the_plain_result_or_a_named_error(ranks, name, pytestconfig):
    outcomes, sequences = [], pytestconfig.getoption("--sequences")
    is_fixed = pytestconfig.getoption("--hypothesis-seed") is None
    chosen = settings(max_examples=sequences, stateful_step_count=8, derandomize=is_fixed)
    run_state_machine_as_test(machine(name, ranks, outcomes), settings=chosen)
    print(
        f"{name}: {sum(outcomes)} sequences gave the plain result, and {outcomes.count(False)} were refused"
    )
    assert any(outcomes)
