"""shardwise for Hugging Face: `Trainer`, its subclasses, accelerate's loops, and `save_pretrained`."""

import importlib
from typing import TYPE_CHECKING, Any

from shardwise.engines.pretrained import quantize
from shardwise.plugins.transformers.saving import save_pretrained

if TYPE_CHECKING:
    from shardwise.plugins.transformers.accelerator import ShardwiseAccelerator
    from shardwise.plugins.transformers.trainer import ShardwiseTrainer, ShardwiseTrainerMixin

__all__ = ["ShardwiseAccelerator", "ShardwiseTrainer", "ShardwiseTrainerMixin", "quantize", "save_pretrained"]


def __getattr__(name: str) -> Any:
    """On first use, so that saving needs no accelerate, and accelerate's loops no transformers."""
    if name not in __all__:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    home = "accelerator" if name == "ShardwiseAccelerator" else "trainer"
    try:
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    except ModuleNotFoundError as error:
        if error.name not in ("accelerate", "transformers"):
            raise
        raise ModuleNotFoundError(
            f"{name} needs {error.name}. Run: pip install 'shardwise[transformers]'", name=error.name
        ) from None
