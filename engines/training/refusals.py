"""Which optimizers an engine takes, and how. It needs no ranks, so that a plan refuses what `prepare` refuses."""

from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.options import Options
from shardwise.engines.training.probe import needs_all_tensors, treats_elements_alike
from shardwise.engines.training.update import found_elementwise, needs_closure


def refuse_optimizer(
    optimizer: Optimizer, engine: str, options: Options, ranks: int, *, whole_gradients: bool
) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise ShardwiseError(
            f"prepare takes a model and its optimizers, not a {name}. "
            "Use prepare_loader for a loader, and prepare_scheduler for a scheduler."
        )
    if name == "ZeroRedundancyOptimizer":
        raise ShardwiseError(f"{name} shards by itself. Pass the plain optimizer, and use engine 'oss'.")
    if not compat.takes_hooks(optimizer) and (options.master_weights or not whole_gradients):
        raise ShardwiseError(
            f"{name} does not call Optimizer.__init__, so '{engine}' cannot follow its state. "
            "Prepare the optimizer inside it, and wrap that afterwards."
        )
    if needs_closure(optimizer) and not whole_gradients:
        raise ShardwiseError(
            f"{name} needs whole gradients, which '{engine}' does not keep. Use engine 'ddp'."
        )
    if needs_closure(optimizer) and options.precision == "fp16":
        raise ShardwiseError(f"{name} cannot skip a step in which fp16 overflowed. Use precision='bf16'.")
    # One rank alone is shown all tensors at once, unless it must gather them a few at a time.
    if not whole_gradients and (ranks > 1 or engine == "fsdp") and needs_all_tensors(optimizer):
        raise ShardwiseError(
            f"{name} updates each tensor by what it finds in the others, and under '{engine}' it would see only "
            "some. Use engine 'ddp'. If it clips by the global norm, switch that off and use engine.clip_grad_norm."
        )
    if not (whole_gradients or hasattr(optimizer, "elementwise")) and treats_elements_alike(optimizer):
        found_elementwise.add(optimizer)
