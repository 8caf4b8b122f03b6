"""Judges one sequence of operations: what may be refused, and how near one process's result the rest must end.

A step is `(rank, operation, *arguments)`. The rank is that which does it alone, or None.

- Only a step that the docs let the engine refuse may be refused. That step is then taken out, and the rest runs again.
- What one rank did alone counts wholly or not at all.
- In 16 bits the error may be a fifth of what was learnt, which is the distance from a run whose learning rate is 0.
"""

import contextlib
import pathlib
import tempfile
import typing

import torch

import shardwise
from tests.engines.batch.programs import OTHERS
from tests.engines.conformance.harness import assert_close, on_rank, reference
from tests.engines.conformance.operations import Script
from tests.strict_nccl import strict_nccl

#: Every sequence ends so. Three steps teach more than 16 bits round away, and reach a loader's last batch.
ENDING = [(None, "train")] * 3 + [(None, "read", "weights")]
TOLERANCES = {"fp32": 2e-5, "fp16": 1e-2, "bf16": 4e-2}
AT_ONCE, LATER = "by the step itself", "by the step, or by a later one that notices it"
REFUSED_AT_ONCE = {
    "oss": {"numpy"},
    "sharded_ddp": {"numpy"},
    "fsdp": {"numpy", "pickle", "autograd.grad"},
    "pipeline": {"numpy", "pickle", "deepcopy", "use_kept", "norm", "norms"},
}


class Mismatch(AssertionError):
    pass


class Refusal(typing.NamedTuple):
    position: int
    message: str


def couples_samples(setting):
    return setting["architecture"] == "normalised" or setting["loss"] in OTHERS


def refusable(name, options, setting, step):
    """`AT_ONCE` or `LATER` for a step that the docs let an engine refuse. Any other has to work."""
    rank, operation, *arguments = step
    words = {operation, *(argument for argument in arguments if isinstance(argument, str))}
    is_unprepared = operation == "replace" and not arguments[-1]
    if rank is not None or is_unprepared or (words == {"fail", "forward"} and arguments[-1] is not None):
        return LATER
    if "bounding" in words and "rare" in arguments[0]:  # which only some ranks run
        return LATER
    if "accumulate" in words and couples_samples(setting):
        return AT_ONCE
    if name == "pipeline" and words & {"replace", "before step"}:
        return LATER
    refused = REFUSED_AT_ONCE.get(name, set()) | (
        {"numpy", "pickle"} if options.get("tensor_parallel") else set()
    )
    refused |= {*REFUSED_AT_ONCE["fsdp"], "functional_call"} if options.get("expert_parallel") else set()
    refused |= {"adversarial"} if options.get("context_parallel") else set()
    return AT_ONCE if words & refused else None


def script_of(steps, folder, setting, fault=None, learns=True):
    def script(run):
        if fault and not run.is_reference:
            fault(run.engine)
        one = Script(run, pathlib.Path(folder, "checkpoint"), **setting, learns=learns)
        for position, (rank, operation, *arguments) in enumerate([*steps, *ENDING]):
            try:
                if rank is None or rank in run.ranks:
                    getattr(one, operation)(*arguments)
            except Exception as error:
                error.position = position
                raise
        return one.seen[:-1], one.seen[-1]

    return script


def result_or_refusal(script, name, options):
    is_strict = options.get("transport") == "strict"
    try:
        with strict_nccl() if is_strict else contextlib.nullcontext():
            return on_rank(script, name, options | ({"transport": "auto"} if is_strict else {}))
    except (shardwise.ShardwiseError, ValueError) as error:
        if not isinstance(error, shardwise.ShardwiseError) and "read-only" not in str(error):
            raise  # an array cannot raise an error of ours
        return Refusal(getattr(error, "position", -1), f"{type(error).__name__}: {error}")


def check(pool, name, options, setting, steps, fault=None):
    """Returns the steps that were refused. Each is taken out, and what remains has to give the plain result."""
    given = {"timeout": 30, "scaler": {"init_scale": 64.0}, "device": "cpu"} | options
    stages = (options.get("stages") or pool.size) if name == "pipeline" else 1
    replicas = (
        pool.size // stages // (2 if options.get("tensor_parallel") or options.get("context_parallel") else 1)
    )
    with tempfile.TemporaryDirectory() as folder:
        outcomes = pool.run(result_or_refusal, script_of(steps, folder, setting, fault), name, given)
    refusals = [outcome for outcome in outcomes if isinstance(outcome, Refusal)]
    if results := [outcome for outcome in outcomes if not isinstance(outcome, Refusal)]:
        compare(results, steps, setting, replicas, options["precision"])
    if not refusals:
        return []
    assert not any("stalled" in refusal.message for refusal in refusals), refusals
    position, message = min(refusals)
    for index in reversed(range(min(position + 1, len(steps)))):
        when = refusable(name, options, setting, steps[index])
        if when == LATER or (when == AT_ONCE and index == position):
            return [
                steps[index],
                *check(pool, name, options, setting, steps[:index] + steps[index + 1 :], fault),
            ]
    raise Mismatch(f"{[*steps, *ENDING, 'prepare'][position]} was refused. {message}")


def compare(results, steps, setting, replicas, precision):
    """What one rank did alone must count wholly or not at all."""

    def plain(steps, learns=True):
        return reference(script_of(steps, "", setting, learns=learns), replicas)

    shared = [step for step in steps if step[0] is None]
    candidates = [(plain(some), some) for some in ([steps] if shared == steps else [steps, shared])]
    expected, steps = min(candidates, key=lambda candidate: distance(candidate[0][1], results[0][1]))
    if precision != "fp32":
        check_learning(results[0][1], expected[1], plain(steps, learns=False)[1])
    for result in results:
        try:
            assert_close(result, expected, TOLERANCES[precision])
        except AssertionError as error:
            raise Mismatch(error) from None


def check_learning(weights, expected, unlearnt):
    """A tolerance that covers 16 bits' rounding covers a few updates too, so the error is also measured by those."""
    for keys in [[*expected], *([key] for key in expected)]:
        ours, theirs, idle = ({key: state[key] for key in keys} for state in (weights, expected, unlearnt))
        rounding = 0 if len(keys) > 1 else 2**-7 * expected[keys[0]].norm() + 1e-3
        error, learnt = distance(ours, theirs), distance(idle, theirs)
        if not error <= 0.2 * learnt + rounding:
            raise Mismatch(
                f"{keys[0] if len(keys) == 1 else 'The model'} is off by {error / learnt:.0%} of what it learns."
            )


def distance(first, second):
    return torch.stack([torch.dist(first[key], second[key]) for key in first]).norm()
