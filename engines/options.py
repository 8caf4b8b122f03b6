"""The options that every engine takes, and the one check of all option classes against their types."""

import collections.abc
import dataclasses
import math
import re
import types
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from shardwise.engines.errors import ConfigError, suggest

DtypeName = Literal["fp32", "bf16", "fp16"]

#: Module classes, or their names, which is how YAML gives them.
ModuleClasses = list[str | type]


def option(default: Any, description: str, *, above: float | None = None) -> Any:
    """Declare an option, as a field of a subclass of `Options`.

    Args:
        default: Its value if none is given, or a dataclass of nested options.
        description: What the schema and the reference say of it.
        above: An exclusive lower bound, for a number.

    Returns:
        The dataclass field.
    """
    metadata = {"description": description, "above": above}
    if dataclasses.is_dataclass(default) and isinstance(default, type):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(kw_only=True)
class Checked:
    """A dataclass that refuses values outside its annotations, and builds nested ones from mappings."""

    def __post_init__(self) -> None:
        annotations = option_types(type(self))
        for field in dataclasses.fields(self):
            value = _checked(field.name, getattr(self, field.name), annotations[field.name])
            bound = field.metadata.get("above")
            if bound is not None and isinstance(value, int | float) and not bound < value < math.inf:
                raise ConfigError(f"Option '{field.name}' must be above {bound:g}, not {value!r}.")
            setattr(self, field.name, value)


@dataclasses.dataclass(kw_only=True)
class ScalerOptions(Checked):
    """How the fp16 loss scale moves."""

    init_scale: float = option(65536.0, "The first loss scale.", above=0)
    growth_factor: float = option(2.0, "Multiplies the scale after growth_interval clean steps.", above=1)
    backoff_factor: float = option(0.5, "Multiplies the scale after an overflow. Below 1.", above=0)
    growth_interval: int = option(2000, "Clean steps in a row before the scale grows.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backoff_factor >= 1:
            raise ConfigError(f"Option 'backoff_factor' must be below 1, not {self.backoff_factor!r}.")


@dataclasses.dataclass(kw_only=True)
class Options(Checked):
    """The options of every engine. A parallelism with more of them subclasses this."""

    precision: DtypeName = option("fp32", "The autocast dtype. fp16 also scales the loss.")
    scaler: ScalerOptions = option(ScalerOptions, "How the loss scale moves under fp16.")
    find_unused_parameters: bool = option(False, "Ranks may use different parameters in one step.")
    activation_checkpointing: bool | ModuleClasses = option(
        False, "Recompute in backward: the repeated blocks if true, or modules of the listed classes."
    )
    chunked_loss: bool = option(
        False, "Compute the cross-entropy of a large output layer in chunks, without ever holding its logits."
    )
    compile: bool | str = option(False, "Apply torch.compile. A string names its backend.")
    batch_statistics: Literal["whole", "per_rank"] = option(
        "whole", "Sums, means and other statistics cover all ranks' batches, or as under DDP each rank's own."
    )
    loss_reduction: Literal["mean", "sum"] | None = option(
        None,
        "What a sum over the batch is once a Python number has scaled it. Needed only where an error asks.",
    )
    sync_bn: bool | None = option(
        None, "BatchNorm takes its statistics over all ranks' batches. If null, as batch_statistics says."
    )
    timeout: float = option(1800.0, "Seconds that a rank waits for the others.", above=0)
    transport: Literal["auto", "network"] = option(
        "auto", "auto lets ranks on one node use local sockets, and CPU ranks shared memory."
    )
    bucket_mb: float | None = option(
        None, "MiB of gradients in one collective. If null, 1 or more, and up to 1/20 of the model.", above=0
    )
    reduce_dtype: DtypeName | None = option(
        None, "The dtype in which gradients travel. Each parameter's own if null."
    )
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    master_weights: bool = option(
        False,
        "Keep weights and gradients in the 16 bits of precision, and update fp32 copies of the weights.",
    )
    clip_norm: float | Literal["default"] | None = option(
        None, "Each step clips the gradients to this norm. default is 1, unless the program clips.", above=0
    )
    skip_nonfinite: bool = option(
        False, "Skip a step whose gradients are not finite. It waits for the device."
    )
    optimizer: dict[str, object] | None = option(None, "The type and arguments that the optimizer must have.")
    scheduler: dict[str, object] | None = option(
        None, "The type and arguments of a DeepSpeed schedule to follow."
    )
    on_drift: Literal["raise", "warn"] = option(
        "raise",
        "What to do when the ranks' weights or optimizers differ. warn suits ranks that differ on purpose.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.master_weights and self.precision == "fp32":
            raise ConfigError(
                "master_weights keeps fp32 copies of 16-bit weights, and precision is 'fp32'. "
                "Set precision='bf16' or 'fp16', or remove master_weights."
            )
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise ConfigError(
                f"Unknown device {self.device!r}. {suggest(self.device, ['auto', 'cpu', 'cuda'])}"
            )


def option_types(options_class: type) -> dict[str, Any]:
    """Each option's annotation, by name."""
    hints = get_type_hints(options_class)
    return {field.name: hints[field.name] for field in dataclasses.fields(options_class)}


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the annotation alone."""
    return get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)


def describe(annotation: Any) -> str:
    """An annotation in the words of an error message."""
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}
    words |= {type: "a class", types.NoneType: "null"}
    described = []
    for member in alternatives(annotation):
        if get_origin(member) is Literal:
            described.append(", ".join(map(repr, get_args(member))))
        elif get_origin(member) is list:
            described.append(f"a list, each entry {describe(get_args(member)[0])}")
        elif get_origin(member) is collections.abc.Callable:
            described.append("a function")
        else:
            described.append(words.get(member, "a mapping"))
    return " or ".join(described)


_NO_MATCH = object()


def _checked(name: str, value: Any, annotation: Any) -> Any:
    for member in alternatives(annotation):
        if (converted := _as_member(name, value, member)) is not _NO_MATCH:
            return converted
    choices = [arg for one in alternatives(annotation) if get_origin(one) is Literal for arg in get_args(one)]
    if choices:
        raise ConfigError(f"Option '{name}' cannot be {value!r}. {suggest(value, choices)}")
    raise ConfigError(f"Option '{name}' takes {describe(annotation)}, not {value!r}.")


def _as_member(name: str, value: Any, member: Any) -> Any:
    origin, arguments = get_origin(member), get_args(member)
    is_mapping = isinstance(value, collections.abc.Mapping)
    if origin is Literal:
        return value if isinstance(value, str) and value in arguments else _NO_MATCH
    if origin is collections.abc.Callable:
        return value if callable(value) and not isinstance(value, type) else _NO_MATCH
    if origin is list:
        if isinstance(value, type) and type in alternatives(arguments[0]):
            return [value]
        if isinstance(value, str) or not isinstance(value, collections.abc.Sequence | collections.abc.Set):
            return _NO_MATCH
        return [_checked(name, entry, arguments[0]) for entry in value]
    if origin is dict:
        if not is_mapping:
            return _NO_MATCH
        return {
            _checked(name, k, arguments[0]): _checked(f"{name}.{k}", v, arguments[1])
            for k, v in value.items()
        }
    if is_mapping and dataclasses.is_dataclass(member) and isinstance(member, type):
        for key in value:
            if key not in option_types(member):
                raise ConfigError(f"Unknown option '{name}.{key}'. {suggest(key, option_types(member))}")
        return member(**value)
    if member in (int, float):
        if isinstance(value, bool) or not isinstance(value, int | float):
            return _NO_MATCH
        return member(value) if member is float or float(value).is_integer() else _NO_MATCH
    return value if isinstance(value, member) else _NO_MATCH
