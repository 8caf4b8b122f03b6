"""What an adapter for a host may use beside `Engine`. The rest of the engine can change without any adapter."""

from shardwise.engines.compat.distributed import default_store
from shardwise.engines.data.counting import loss_denominator
from shardwise.engines.data.loader import PreparedLoader
from shardwise.engines.data.samplers import is_stock
from shardwise.engines.modules import quantized
from shardwise.engines.modules.batches import count_samples, tensors_in, to_device
from shardwise.engines.modules.blocks import has_forward
from shardwise.engines.modules.overrides import ForwardOverride
from shardwise.engines.options import ScalerOptions
from shardwise.engines.parallelism import LossFunction
from shardwise.engines.planning.sizes import format_bytes
from shardwise.engines.ranks import randomness
from shardwise.engines.ranks.environment import scheduled_task
from shardwise.engines.ranks.nodes import local_rank
from shardwise.engines.registry import options_class
from shardwise.engines.sharding.shards import is_dtensor, local
from shardwise.engines.training.averaging import WeightAverage
from shardwise.engines.training.communication import reduce_values
from shardwise.engines.training.prescription import PROGRESS, scheduled_rate
from shardwise.engines.training.update import parameters_of
from shardwise.engines.training.usage import leave_step_out_of_report

__all__ = [
    "PROGRESS",
    "ForwardOverride",
    "LossFunction",
    "PreparedLoader",
    "ScalerOptions",
    "WeightAverage",
    "count_samples",
    "default_store",
    "format_bytes",
    "has_forward",
    "is_dtensor",
    "is_stock",
    "leave_step_out_of_report",
    "local",
    "local_rank",
    "loss_denominator",
    "options_class",
    "parameters_of",
    "quantized",
    "randomness",
    "reduce_values",
    "scheduled_rate",
    "scheduled_task",
    "tensors_in",
    "to_device",
]
