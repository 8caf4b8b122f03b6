"""The settings of VISSL, ClassyVision and MMF, as an engine block.

Their files describe a whole experiment, so only these keys are looked at, at the top level or under `config:`, in a
file without an `engine` key. `includes` and `defaults` are not followed: list those files as sources. The engine is
`ddp` unless a key says otherwise, and a later one wins.

- `oss`: `OPTIMIZER.name` is `zero`, `OPTIMIZER.use_zero`, or `optimizer.enable_state_sharding`.
- `sharded_ddp`: `TRAINER.TASK_NAME` is `self_supervision_sdp_task`, `MODEL.SHARDED_DDP_SETUP.USE_SDP`, whose
  `reduce_buffer_size` is `bucket_mb`, or `use_sharded_ddp`.
- `fsdp`: the task `self_supervision_fsdp_task`, or `MODEL.FSDP_CONFIG.AUTO_SETUP_FSDP`. In `MODEL.FSDP_CONFIG`,
  `AUTO_WRAP_THRESHOLD` is `min_num_params`, `compute_dtype` is `param_dtype`, and the rest are fairscale's arguments.
- `precision`: `MODEL.AMP_PARAMS` with `USE_AMP: true` and an `AMP_TYPE` of `pytorch`, or of `apex` with `AMP_ARGS`;
  `amp_args` and its `amp_type`; `training.fp16`; `trainer.params.precision`. Apex's `opt_level` `O1`, `O2` and `O3`
  become native fp16, with a warning, and `O0` is fp32. A numeric `loss_scale` never grows, but still backs off.
- `sync_bn`: `MODEL.SYNC_BN_CONFIG.CONVERT_BN_TO_SYNC_BN`, and `batch_norm_sync_mode` or
  `distributed.batch_norm_sync_mode` unless `disabled`.
- `activation_checkpointing`: `MODEL.ACTIVATION_CHECKPOINTING.USE_ACTIVATION_CHECKPOINTING`.
- `find_unused_parameters`: `distributed.find_unused_parameters`, `training.find_unused_parameters`.
- `bucket_mb` and `reduce_dtype`: `distributed.bucket_cap_mb`, `distributed.fp16_grad_compress`.

These get a warning when they ask for something:

- `MODEL.SYNC_BN_CONFIG.GROUP_SIZE` and `distributed.batch_norm_sync_group_size`, unless 0, because `sync_bn` covers
  all ranks. VISSL's default is each node, so a file without `DISTRIBUTED.NUM_NODES: 1` is warned of too.
- `MODEL.GRAD_CLIP.USE_GRAD_CLIP`, `clip_grad_norm`, `training.clip_gradients`, `trainer.params.gradient_clip_val`,
  `simulated_global_batchsize`, `training.update_frequency` and `trainer.params.accumulate_grad_batches`, because
  clipping and accumulation belong to the loop, and `OPTIMIZER.use_larc`, which belongs to the optimizer.
"""

from collections.abc import Callable, Mapping
from typing import Any

from shardwise.configs import fairscale
from shardwise.configs.rules import (
    ABSENT,
    BATCHES,
    CLIPPING,
    Block,
    Rule,
    Section,
    Untranslated,
    apex,
    choice,
    flag,
    lookup,
    mapping,
    number,
    when,
)
from shardwise.configs.spelling import canonical_value, fold

#: The value at a dotted path of the file, or None.
_Find = Callable[[str], Any]


def _named(word: str, **block: Any) -> Rule:
    return lambda value, key: dict(block) if fold(value) == word else {}


def _amp(kind: Any, kind_key: str, arguments: Any, key: str) -> Block:
    native = choice(kind, kind_key, ["apex", "pytorch"]) == "pytorch"
    return {"precision": "fp16"} if native else apex(arguments, key)


def _vissl_amp(value: Any, key: str) -> Block:
    amp = mapping(value, key)
    for name in amp:
        choice(name, key, ["use_amp", "amp_type", "amp_args"])
    if not flag(amp.get("use_amp"), f"{key}.USE_AMP"):
        return {}
    return _amp(amp.get("amp_type", "apex"), f"{key}.AMP_TYPE", amp.get("amp_args"), f"{key}.AMP_ARGS")


def _classy_amp(value: Any, key: str) -> Block:
    if value is None:
        return {}
    return _amp(mapping(value, key).get("amp_type", "apex"), f"{key}.amp_type", value, key)


def _classy_sync_bn(value: Any, key: str) -> Block:
    return {} if choice(value, key, ["disabled", "pytorch", "apex"]) == "disabled" else {"sync_bn": True}


def _mmf_precision(value: Any, key: str) -> Block:
    return {} if fold(value) in ("none", "32") else {"precision": value}


#: The keys that mark a file as one of these tools'. A later row wins.
KEYS: dict[str, Rule] = {
    # VISSL
    "MODEL.AMP_PARAMS": _vissl_amp,
    "MODEL.SYNC_BN_CONFIG.CONVERT_BN_TO_SYNC_BN": when(True, sync_bn=True),
    "MODEL.ACTIVATION_CHECKPOINTING.USE_ACTIVATION_CHECKPOINTING": when(True, activation_checkpointing=True),
    "OPTIMIZER.name": _named("zero", name="oss"),  # ClassyVision too
    "OPTIMIZER.use_zero": when(True, name="oss"),
    "TRAINER.TASK_NAME": lambda value, key: _VISSL_TASKS.get(fold(value), {}),
    "MODEL.SHARDED_DDP_SETUP.USE_SDP": when(True, name="sharded_ddp"),
    "MODEL.FSDP_CONFIG.AUTO_SETUP_FSDP": when(True, name="fsdp"),
    # ClassyVision
    "amp_args": _classy_amp,
    "use_sharded_ddp": when(True, name="sharded_ddp"),
    "batch_norm_sync_mode": _classy_sync_bn,
    "distributed.batch_norm_sync_mode": _classy_sync_bn,
    "distributed.find_unused_parameters": when(True, find_unused_parameters=True),
    # MMF
    "training.fp16": when(True, precision="fp16"),
    "training.find_unused_parameters": when(True, find_unused_parameters=True),
    "optimizer.enable_state_sharding": when(True, name="oss"),
}
_VISSL_TASKS: dict[str, Block] = {
    "self_supervision_sdp_task": {"name": "sharded_ddp"},
    "self_supervision_fsdp_task": {"name": "fsdp"},
}

#: Keys that are too common to mark a file, and are read from one that `KEYS` has marked.
FURTHER_KEYS: dict[str, Rule] = {
    "distributed.bucket_cap_mb": fairscale.RULES["bucket_cap_mb"],
    "distributed.fp16_grad_compress": fairscale.RULES["reduce_fp16"],
    "trainer.params.precision": _mmf_precision,
}

#: Keys that change the update and are no engine's business: the value at which they do not, and what to do.
LOOP_KEYS: dict[str, tuple[Any, str]] = {
    "MODEL.GRAD_CLIP.USE_GRAD_CLIP": (False, CLIPPING),
    "OPTIMIZER.use_larc": (False, "Pass an optimizer that applies LARC."),
    "clip_grad_norm": (0.0, CLIPPING),
    "simulated_global_batchsize": (0, BATCHES),
    "training.clip_gradients": (False, CLIPPING),
    "training.update_frequency": (1, BATCHES),
    "trainer.params.gradient_clip_val": (0.0, CLIPPING),
    "trainer.params.accumulate_grad_batches": (1, BATCHES),
}


def has_old_keys(values: Mapping[Any, Any]) -> bool:
    return any(lookup(root, path) is not ABSENT for root in _roots(values) for path in KEYS)


def from_old_keys(values: Mapping[Any, Any], untranslated: Untranslated) -> Block:
    """The block for a VISSL, ClassyVision or MMF file. All three ran DDP unless told otherwise."""

    def find(path: str) -> Any:
        found = (lookup(root, path) for root in reversed(_roots(values)))
        return next((value for value in found if value is not ABSENT), None)

    rules = FURTHER_KEYS | KEYS
    switches = "MODEL.SHARDED_DDP_SETUP.USE_SDP", "MODEL.FSDP_CONFIG.AUTO_SETUP_FSDP"
    if any(flag(find(path), path) for path in switches):  # VISSL then takes torch's AMP, whatever is written
        rules["MODEL.AMP_PARAMS"] = lambda value, key: _vissl_amp(
            mapping(value, key) | {"amp_type": "pytorch"}, key
        )
    block: Block = {"name": "ddp"}
    for root in _roots(values):
        for path, rule in rules.items():
            if (value := lookup(root, path)) is not ABSENT:
                block |= rule(value, path)
    for path, (neutral, advice) in LOOP_KEYS.items():
        if canonical_value(find(path), type(neutral)) not in (None, neutral):
            untranslated.add(path, advice)
    if block.get("sync_bn"):
        _note_batchnorm_groups(find, untranslated)
    if block["name"] == "sharded_ddp":
        path = "MODEL.SHARDED_DDP_SETUP.reduce_buffer_size"
        block |= fairscale.RULES["reduce_buffer_size"](find(path), path)
    if block["name"] == "fsdp":
        arguments = Section(find("MODEL.FSDP_CONFIG"), "MODEL.FSDP_CONFIG", untranslated)
        block |= _vissl_fsdp(arguments, amp=block.get("precision") == "fp16")
    return block


def _roots(values: Any) -> list[Any]:
    return [values, lookup(values, "config")]


def _note_batchnorm_groups(find: _Find, untranslated: Untranslated) -> None:
    """Both tools can share statistics within groups of ranks, and VISSL does so by default."""

    def count(path: str, default: float) -> float:
        return default if find(path) is None else number(find(path), path)

    nodes = count("DISTRIBUTED.NUM_NODES", float("inf"))
    key, size = "distributed.batch_norm_sync_group_size", 0
    if find("MODEL.SYNC_BN_CONFIG") is not None:
        key, size = "MODEL.SYNC_BN_CONFIG.GROUP_SIZE", -1
    group = count(key, size)
    if group == 0 or (
        nodes == 1 if group < 0 else group >= nodes * count("DISTRIBUTED.NUM_PROC_PER_NODE", 8)
    ):
        return
    within = "each node, which is VISSL's default" if group < 0 else f"groups of {group:g} ranks"
    untranslated.add(
        key, f"sync_bn takes its statistics over all ranks, not within {within}. Set it to 0 to accept that."
    )


def _vissl_fsdp(arguments: Section, *, amp: bool) -> Block:
    """VISSL's own setup derives the dtypes from AMP_TYPE. Its default, "01" with a zero, derives nothing."""
    automatic = arguments.take("auto_setup_fsdp", flag)
    level = fold(arguments.take("amp_type"))
    dtype = arguments.take("compute_dtype", fairscale.RULES["compute_dtype"], {}).get("precision")
    mixed = arguments.take("mixed_precision", flag)
    wide_sums = arguments.take("fp32_reduce_scatter", flag)
    block: Block = {}
    if automatic:
        dtype, mixed = "fp16" if level == "o2" else "fp32", amp
    if mixed and not amp:
        arguments.note("mixed_precision", "fp16 follows MODEL.AMP_PARAMS.USE_AMP. Set that, or remove this.")
    if dtype not in (None, "fp32") and amp and mixed is not False:
        block["param_dtype"] = dtype
    elif dtype not in (None, "fp32") and not automatic:
        arguments.note("compute_dtype", "It needs mixed_precision and MODEL.AMP_PARAMS.USE_AMP.")
    if wide_sums or (automatic and amp and level == "o1"):
        block["reduce_dtype"] = "fp32"
    if threshold := arguments.take("auto_wrap_threshold", number):
        block["min_num_params"] = threshold
    for key, rule in fairscale.RULES.items():
        block |= arguments.take(key, rule, {})
    arguments.finish(dict.fromkeys(fairscale.WITHOUT_EFFECT.keys() - fairscale.CHANGED_WEIGHTS.keys()))
    return block
