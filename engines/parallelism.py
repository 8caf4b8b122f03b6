"""The interface between `Engine` and a way of spreading a model over ranks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines.collectives import Collectives
from shardwise.engines.modules.batches import to_device
from shardwise.engines.modules.gradient_hooks import HeldHooks
from shardwise.engines.modules.masters import Masters
from shardwise.engines.modules.placement import place, place_narrowed
from shardwise.engines.options import Options
from shardwise.engines.ranks.devices import in_one_order
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.shards import Box, Shard

LossFunction = Callable[[Any, Any], Tensor]


class Parallelism:
    """The defaults describe a model that every rank holds whole, and reduce nothing.

    A subclass overrides what it does differently. Clipping, loss scaling, checkpoints and weight averaging
    are written once, on `shard`, `gradient` and `publish`. All ranks call each method together, except the
    first two of those.
    """

    options_class: ClassVar[type[Options]] = Options
    #: Whether ranks run different layers, so that only `forward_backward` can train.
    splits_forward: ClassVar[bool] = False

    def __init__(self, name: str, options: Options, world: World) -> None:
        self.name, self.options, self.world = name, options, world
        #: Ranks with one `data_rank` must get the same batches.
        self.data_rank, self.data_size = world.rank, world.size
        #: Whether each rank holds every gradient whole. If so, an optimizer sees the parameters themselves.
        self.whole_gradients = True
        #: Whether a backward outside `no_sync` leaves nothing for `finish_reduction` to do.
        self.reduces_in_backward = False
        #: Multiplies every loss.
        self.loss_factor = 1.0
        #: False under `no_sync`.
        self.sync = True
        #: Empty without `master_weights`.
        self.masters = Masters(options, self._weights, alone=world.size == 1)
        self.hooks = HeldHooks()
        #: Under fp16, gradients carry the loss scale inside it, and nowhere else.
        self.loss_scaled: Callable[..., AbstractContextManager[None]] = lambda **_: contextlib.nullcontext()
        #: Gives the tensor of which this rank holds only its own positions along a dimension.
        self.split_sequence: Callable[[Tensor, int], Tensor] = lambda tensor, _: tensor
        #: For a layer's own traffic: inside, nothing is taken for a statistic of the batch.
        self.unwatched: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
        #: Returns its first tensor, which from then on holds the samples of its second.
        self.label_like: Callable[[Tensor, Tensor], Tensor] = lambda result, _: result

    @property
    def device(self) -> torch.device:
        return self.world.device

    @functools.cached_property
    def replicas(self) -> Collectives:
        """The ranks that hold the same layers as this one, and average their gradients."""
        return self.world.collectives(self.replica_groups())

    def replica_groups(self, *, with_other_batches: bool = False) -> list[list[int]]:
        """All replicas get other batches, unless some share their sequences."""
        return [list(range(self.world.size))]

    def check(self, model: nn.Module, earlier: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        """Refuse what `wrap` could not do, while nothing has changed. `earlier` models are prepared already."""

    def wrap(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Spread `model` in place, on `device`, starting from rank 0's parameters and buffers."""
        if self.options.master_weights and not self.whole_gradients:
            place_narrowed(model, self.world, self.options, self.masters)
        else:
            place(model, self.world)
        self.masters.narrow(model)

    def unwrap(self, model: nn.Module, device: torch.device) -> None:
        """Undo `wrap`: every rank ends with the whole model, on `device`."""
        model.to(device)

    def bind(self, optimizer: Optimizer) -> None:
        """Accept or refuse an optimizer. Called again when it gains a parameter group."""

    def adopt(self, parameters: Sequence[nn.Parameter]) -> None:
        """Train parameters that an optimizer holds and no prepared model does."""
        for parameter in parameters:
            parameter.data = parameter.data.to(self.device)
        self.world.collectives().broadcast_(parameters)

    def place_batch(self, batch: Any) -> Any:
        """This rank's batch, where forward needs it."""
        return to_device(batch, self.device)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        outer, self.sync = self.sync, False
        try:
            yield
        finally:
            self.sync = outer

    @property
    def no_sync_is_free(self) -> bool:
        """Whether deferring the reduction costs no memory."""
        return self.whole_gradients

    def backward_pass(self) -> AbstractContextManager[None]:
        """Surrounds each backward that the engine runs."""
        return contextlib.nullcontext()

    @property
    def backward_is_collective(self) -> bool:
        """Whether all ranks run a backward that starts now together."""
        return False

    def backward_failed(self) -> None:
        """Forget a backward that raised on any rank, and send nothing."""

    def forward_backward(
        self,
        model: nn.Module,
        inputs: Any,
        targets: Any,
        loss_fn: LossFunction,
        *,
        autocast: Callable[[], AbstractContextManager[Any]],
        scale: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Backpropagate `scale(loss)`, unless gradients are disabled, and return the loss."""
        with autocast():
            loss = loss_fn(call(model, inputs), targets)
        if torch.is_grad_enabled():
            scaled = scale(loss)
            with guarded_backward(self):
                scaled.backward()
        return loss.detach()

    def before_own_collective(self) -> None:
        """Called before a collective that a layer makes by itself, in forward or backward."""

    def finish_reduction(self, activity: str) -> None:
        """Leave the ranks' mean in every gradient. Called before each clip and step, maybe more than once."""

    def shard(self, tensor: Tensor) -> Shard | None:
        """This rank's part of a parameter or buffer, if it has one. It is the master, where there is one."""
        weights = self._weights(tensor)
        return self.masters.over(tensor, weights) if self.masters else weights

    def replica(self, parameter: Tensor) -> tuple[Shard | None, Tensor | None]:
        """What this rank holds of a parameter, to compare with the other ranks that hold the same.

        Where updates overwrite a difference, it comes with a digest of its values since the last call.
        """
        return self.shard(parameter), None

    def state_shard(self, parameter: Tensor) -> Shard | None:
        """The part of a parameter for which this rank holds optimizer state. Only its layout is used."""
        return self.shard(parameter)

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """The reduced gradient of `shard(parameter).values`, as a plain tensor."""
        return parameter.grad

    def update(self, optimizer: Optimizer, step: Callable[[], object]) -> None:
        """Call `step`, which is the optimizer's own, and bring the result to all ranks that need it."""
        step()

    def publish(self, parameters: Sequence[Tensor]) -> None:
        """Make the model compute with what was written to these parameters' shards."""
        self.masters.publish(parameters)
        self._distribute(parameters)

    def _weights(self, tensor: Tensor) -> Shard | None:
        """As `shard`, but never the master: the values that the model computes with."""
        return Shard(tensor.detach(), primary=self.world.rank == 0)

    def _distribute(self, parameters: Sequence[Tensor]) -> None:
        """Bring this rank's new `_weights` to the ranks that compute with them."""


@contextlib.contextmanager
def guarded_backward(parallelism: Parallelism) -> Iterator[None]:
    """Around a backward, in which an error on one rank reaches all, and leaves them able to go on."""
    together, world = parallelism.backward_is_collective, parallelism.world
    try:
        with (
            world.clock.span("backward"),
            in_one_order(world.device, world.size),
            world.failing_together() if together else contextlib.nullcontext(),
            parallelism.hooks.held(),
            parallelism.loss_scaled(is_backward=True),
            parallelism.backward_pass(),
        ):
            yield
    except BaseException as error:
        parallelism.backward_failed()
        if isinstance(error, Exception | KeyboardInterrupt) and not together:
            world.report_failure(error)
        raise


def stored_gradient(parallelism: Parallelism, parameter: Tensor) -> Tensor | None:
    """`gradient` in the dtype of the shard. It is a copy where a master's whole gradient has 16 bits."""
    gradient, masters = parallelism.gradient(parameter), parallelism.masters
    return masters.gradient(parameter, gradient) if gradient is not None and masters.narrowed else gradient


def assemble(
    parallelism: Parallelism,
    parameter: Tensor,
    values: Tensor | None,
    activity: str,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The whole tensor, on every rank, of which `values` is laid out like the parameter's shard."""
    shard = parallelism.shard(parameter)
    boxes = shard.boxes(values) if shard is not None and shard.primary and values is not None else []
    return join_boxes(parallelism, boxes, parameter.shape, dtype or parameter.dtype, activity)


def join_boxes(
    parallelism: Parallelism, boxes: Sequence[Box], shape: torch.Size, dtype: torch.dtype, activity: str
) -> Tensor:
    """On every rank, the tensor that all ranks' `boxes` tile."""
    parallelism.world.lockstep.barrier(f"{activity} of shape {tuple(shape)}")
    whole = torch.zeros(shape, dtype=dtype, device=parallelism.device)
    for box in boxes:
        box.within(whole).copy_(box.values)
    parallelism.world.collectives().sum_(whole)
    return whole


def as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or list is a model's positional arguments, and a mapping its keyword arguments."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if type(inputs) in (tuple, list) else (inputs,), {}


def call(model: nn.Module, inputs: Any) -> Any:
    args, kwargs = as_arguments(inputs)
    return model(*args, **kwargs)
