"""The options of `xla_fsdp`."""

import dataclasses

from shardwise.engines.data_parallel.options import WrapOptions
from shardwise.engines.errors import ConfigError

_MEANINGLESS = {
    "compile": "XLA compiles every step anyway",
    "chunked_loss": "XLA's compiler decides which tensors exist",
    "bucket_mb": "XLA's compiler groups the collectives",
    "reduce_dtype": "XLA's compiler places the reductions",
    "device": "the variable PJRT_DEVICE chooses the devices",
}


@dataclasses.dataclass(kw_only=True)
class XlaOptions(WrapOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision == "fp16":
            raise ConfigError(
                "Option 'precision' cannot be 'fp16' under 'xla_fsdp': TPUs have no fp16, and the overflow "
                "check would cut every step's graph in two. Use precision='bf16'."
            )
        for field in dataclasses.fields(self):
            if field.name in _MEANINGLESS and getattr(self, field.name) != field.default:
                raise ConfigError(
                    f"Option '{field.name}' has no meaning under 'xla_fsdp', where "
                    f"{_MEANINGLESS[field.name]}. Remove it."
                )
