"""The state of the launching process that a script's top level would set on each rank under torchrun."""

import contextlib
import dataclasses
import importlib
import operator
import sys
from typing import Any

import torch

from shardwise.engines import registry
from shardwise.engines.compat.distributed import chosen_default_device
from shardwise.engines.ranks import randomness

#: Attributes below `torch.backends`. Setting one changes those after it, so the order matters.
_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.benchmark_limit",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "mkldnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


@dataclasses.dataclass
class Settings:
    default_dtype: torch.dtype
    default_device: torch.device | None
    deterministic: bool
    warn_only: bool
    matmul_precision: str
    flags: dict[str, Any]
    attention_kernels: dict[str, bool]
    random: tuple[int, randomness.RandomState] | None
    plugins: list[str]
    parallelisms: dict[str, tuple[Any, tuple[str, ...]]]

    @classmethod
    def capture(cls) -> "Settings":
        # A seed that torch drew has 64 random bits. Ranks of an unseeded script must draw differently.
        seeded = torch.initial_seed() < 2**32
        matmul_precision = "highest"
        with contextlib.suppress(RuntimeError):  # it has no answer once `fp32_precision` was set per backend
            matmul_precision = torch.get_float32_matmul_precision()
        cuda = torch.backends.cuda
        return cls(
            default_dtype=torch.get_default_dtype(),
            default_device=chosen_default_device(),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            matmul_precision=matmul_precision,
            flags={path: value for path in _FLAGS if (value := _flag(path)) is not None},
            attention_kernels={name: getattr(cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS},
            random=(torch.initial_seed(), randomness.capture(only_torch=True)) if seeded else None,
            plugins=[name for name in list(sys.modules) if name.rpartition(".")[0] == "shardwise.plugins"],
            parallelisms=registry.registered_classes(),
        )

    def restore(self) -> None:
        torch.set_default_dtype(self.default_dtype)
        if self.deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self.warn_only)
        if self.matmul_precision != "highest":
            torch.set_float32_matmul_precision(self.matmul_precision)
        for path, value in self.flags.items():
            if _flag(path) != value:  # torch refuses to read a flag that was set in both its old and new way
                owner, _, name = f"backends.{path}".rpartition(".")
                setattr(operator.attrgetter(owner)(torch), name, value)
        for name, enabled in self.attention_kernels.items():
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)
        for name, (parallelism, aliases) in self.parallelisms.items():
            if name not in registry.engine_names():
                registry.register_parallelism(name, parallelism, aliases=aliases)
        for plugin in self.plugins:  # importing one registers its strategy names
            importlib.import_module(plugin)
        if self.random:
            torch.manual_seed(self.random[0])  # which reaches the GPUs' generators too
            randomness.restore(self.random[1])
        if self.default_device is not None:
            torch.set_default_device(self.default_device)


def _flag(path: str) -> Any:
    """None where this version of torch lacks it, or has no answer."""
    try:
        return operator.attrgetter(path)(torch.backends)
    except (AttributeError, RuntimeError):
        return None
