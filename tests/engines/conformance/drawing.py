"""Draws the state machine's sequences. They are dealt from shuffled decks, so that a few try every operation."""

import itertools
import random

from tests.engines.conformance.architectures import ARCHITECTURES, editable
from tests.engines.conformance.harness import ENGINES
from tests.engines.conformance.operations import EDITS, LOSSES, OPTIMIZERS
from tests.engines.conformance.sequences import couples_samples

#: Stand for a parameter's name and for the rank that fails, which are drawn for each step.
NAME, RANK = object(), object()
#: Each method of `Script`, with the choices for each of its arguments.
OPERATIONS = {
    "backward": [
        [
            *("engine", "plain", "no_sync", "accumulate", "two forwards", "penalty", "some layers"),
            *("inputs", "autograd.grad", "functional_call", "reentrant", "adversarial", "twice"),
        ]
    ],
    "temper": [["forward_backward", "plain", "no_sync", "accumulate"]],
    "criticise": [["both", "frozen", "detached"]],
    "step": [["engine", "optimizer", "closure", "by hand", "sharpness", "GradScaler"]],
    "zero_grad": [["optimizer", "model", "optimizer, zeros", "model, zeros", "by hand"]],
    "clip": [["engine", "norm", "value"]],
    "edit_gradient": [[NAME], [*EDITS, "assign", "drop", "constant", "all_reduce"]],
    "edit_weight": [[NAME], [*EDITS, "state_dict", "load_state_dict", "clamp_", "vector"]],
    "edit_optimizer": [["lr", "clear", "reload", "replace", "regroup", "momentum", "row"]],
    "edit_buffer": [["mul_", "assign"]],
    "swap": [["copy_", "data.copy_", "data ="]],
    "hook": [[NAME], ["gradient", "bounding", "accumulated", "forward", "before step", "after step"]],
    "freeze": [[NAME] * 3],
    "save": [["engine", "engine", "full", "state_dict"]],
    "fail": [["backward", "forward", "plain backward"], [None, RANK]],
    "read": [["weights", "norms", "forward", "no_grad", "inference"]],
    "move": [],
    "prepare_again": [],
    "keep": [[NAME], ["data", "view", "gradient", "deepcopy", "pickle"]],
    "replace": [["parameter", "module", "prune", "tie"], [False, True]],
}
CARDS = [(name, *chosen) for name, choices in OPERATIONS.items() for chosen in itertools.product(*choices)]
#: What makes sense only after another operation, and comes at some time after it.
SEQUELS = {"hook": "unhook", "save": "load", "keep": "use_kept"}
NEED_GRADIENTS = ("step", "zero_grad", "clip", "edit_gradient")
ONE_RANK_MAY_DO = ("edit_weight", "edit_optimizer", "swap", "freeze", "load")

SETTING = {
    "architecture": [*ARCHITECTURES],
    "optimizer": [*OPTIMIZERS],
    "data": ["even", "uneven", 1, 3],
    "loss": [*LOSSES],
}
OPTIONS = {
    "precision": ["fp32", "fp32", "fp32", "fp16", "bf16"],
    "activation_checkpointing": [False, True],
    "bucket_mb": [1.0, 0.0002],
    "transport": ["auto", "network", "strict"],
    "find_unused_parameters": [False, True],
    "skip_nonfinite": [False, False, True],
}
SPLIT = [None, None, {"size": 2, "plan": {"0": "colwise_gather"}}]
SPREAD = {"mixture": "expert_parallel", "sequence": "context_parallel"}
OWN_OPTIONS = {
    "ddp": {"tensor_parallel": SPLIT},
    "oss": {"overlap_all_gather": [False, True], "cpu_offload": [False, False, True]},
    "sharded_ddp": {"overlap_all_gather": [False, True], "cpu_offload": [False, False, True]},
    "fsdp": {
        "sharding": ["full", "full", "full", "grad_op", "grad_op", "none", "hybrid"],
        "wrap": [None, None, ["Linear"]],
        "cpu_offload": [False, False, True],
        "forward_prefetch": [False, True],
        "tensor_parallel": SPLIT,
    },
    "pipeline": {
        "chunks": [1, 2],
        "schedule": ["1f1b", "gpipe"],
        "checkpoint": ["never", "never", "except_last"],
        "stages": [None, None, 2],
    },
}


def sequences(name, seed=None):
    """Endless `(ranks, options, setting, steps)` for an engine."""
    chance = random.Random(f"{name} {seed}")

    def deck(cards):
        while True:
            yield from chance.sample(cards, len(cards))

    def decks(choices):
        piles = {key: deck(values) for key, values in choices.items()}
        while True:
            yield {key: next(pile) for key, pile in piles.items()}

    cards = deck(CARDS)
    for options, setting in zip(decks(OPTIONS | OWN_OPTIONS.get(name, {})), decks(SETTING), strict=True):
        options["master_weights"] = options["precision"] == "bf16" or (
            options["precision"] == "fp16" and chance.random() < 0.5
        )
        options["find_unused_parameters"] |= setting["architecture"] == "routed"
        if setting["architecture"] in ("routed", "language", "sequence", "mixture"):
            options.pop("tensor_parallel", None)  # the stem is no plain `Linear`, or another option is due
        if setting["architecture"] == "mixture":  # rounding would choose other experts
            options |= {"precision": "fp32", "master_weights": False}
        if (spread := SPREAD.get(setting["architecture"])) and name in ENGINES:
            options[spread] = {"size": 2}
        if couples_samples(setting):
            setting["data"] = 3 if setting["data"] == 1 else setting["data"]  # one sample has no variance
            options |= {"chunks": 1} if name == "pipeline" else {}
        in_pairs = any(map(options.get, ["tensor_parallel", *SPREAD.values()]))
        if in_pairs and setting["optimizer"] == "whole tensors":
            setting["optimizer"] = "elementwise"
        setting["forgets_aliases"] = (
            bool(options["master_weights"] or options.get("tensor_parallel")) or name == "pipeline"
        )
        size = 1 if name == "single" else 2 if in_pairs else chance.choice([2, 2, 3])
        if options.get("sharding") == "none":
            options["cpu_offload"] = False
        if options.get("sharding") == "hybrid":
            size, options["shard_size"], options["tensor_parallel"] = 4, 2, None
        elif options.get("stages") or (in_pairs and chance.random() < 0.3):
            size = 4
        hand = [card for card in itertools.islice(cards, 6) if _applies(card, name, options)]
        yield size, options, setting, _steps(hand, name, options, editable(setting["architecture"]), chance)


def _applies(card, name, options):
    if options["master_weights"] and card[-1] in ("numpy", "GradScaler"):  # neither knows bf16
        return False
    if name == "pipeline" and card[-1] in (
        "row",
        "bounding",
    ):  # a stage has its own state, and its microbatches
        return False
    if name == "pipeline":  # which trains through `forward_backward` alone
        is_by_hand = card[0] == "criticise" or (
            card[0] == "backward" and card[1] not in ("no_sync", "accumulate")
        )
        return not is_by_hand and not {"GradScaler", "plain", "plain backward"} & {*card}
    return True


def _steps(hand, name, options, parameters, chance):
    for card in [card for card in hand if card[0] in SEQUELS]:
        hand.insert(chance.randint(hand.index(card) + 1, len(hand)), (SEQUELS[card[0]],))
    # One rank acts alone at most once, which leaves two right results.
    can_part = name not in ("single", "pipeline") and not {"tensor_parallel", "context_parallel"} & {
        key for key, value in options.items() if value
    }
    backward = [[("backward", "forward_backward")], [("backward", "no_sync")]]
    steps = []
    for operation, *arguments in hand:
        before = chance.choice(
            [*backward, [("train",), *backward[0]]]
            if operation in NEED_GRADIENTS
            else [[], [], [("train",)], [("train",)], *backward]
        )
        alone = chance.choice([0, 1]) if can_part else None
        drawn = {NAME: chance.choice(parameters), RANK: alone}
        parts = operation in ONE_RANK_MAY_DO and arguments != ["replace"] and chance.random() < 0.2
        steps += [(None, *step) for step in before]
        steps.append((alone if parts else None, operation, *(drawn.get(one, one) for one in arguments)))
        can_part &= not parts and RANK not in arguments
    return steps
