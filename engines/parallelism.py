"""The interface between `Engine` and a way of spreading a model over ranks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines.collectives import Collectives
from shardwise.engines.modules.activation_checkpoint import Recomputed
from shardwise.engines.modules.batches import to_device
from shardwise.engines.modules.masters import Masters
from shardwise.engines.modules.placement import place
from shardwise.engines.options import Options
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.on_demand import Gathered
from shardwise.engines.sharding.shards import Shard

LossFunction = Callable[[Any, Any], Tensor]
T = TypeVar("T")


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
        self.whole_gradients = self.keeps_whole_gradients(options, world.size)
        #: Multiplies every loss.
        self.loss_factor = 1.0
        #: False under `no_sync`.
        self.sync = True
        #: Empty without `master_weights`.
        self.masters = Masters(options, self.weight_shard, alone=world.size == 1)
        #: Surrounds a reduction that user code sets off by reading a sharded gradient.
        self.around_reduction: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext

    @classmethod
    def keeps_whole_gradients(cls, options: Options, world_size: int) -> bool:
        """What `whole_gradients` starts as. A plan asks this, since it has no ranks."""
        return True

    @property
    def keeps_masters(self) -> bool:
        """Whether `master_weights` works: `shard` must give the masters, and `publish` round them."""
        return type(self).shard is Parallelism.shard and type(self).publish is Parallelism.publish

    @property
    def device(self) -> torch.device:
        return self.world.device

    @functools.cached_property
    def replicas(self) -> Collectives:
        """The ranks that hold the same layers as this one and get other batches."""
        return self.world.collectives(self.replica_groups())

    def replica_groups(self) -> list[list[int]]:
        return [list(range(self.world.size))]

    def check(self, model: nn.Module, earlier: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        """Refuse what `wrap` could not do, while nothing has changed. `earlier` models are prepared already."""

    def select(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Called once every check has passed, before anything changes. `auto` becomes another engine here."""

    def recompute(self, module: nn.Module) -> None:
        """Make `module` run again in backward, instead of keeping its activations."""
        Recomputed(module)

    def wrap(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Spread `model` in place, on `device`, starting from rank 0's parameters and buffers."""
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

    @contextlib.contextmanager
    def guarded_backward(self) -> Iterator[None]:
        """`backward_pass`, in which an error on one rank reaches all, and leaves them able to go on."""
        together = self.backward_is_collective
        try:
            with (
                self.world.failing_together() if together else contextlib.nullcontext(),
                self.backward_pass(),
            ):
                yield
        except BaseException as error:
            self.backward_failed()
            if isinstance(error, Exception) and not together:
                self.world.report_failure(error)
            raise

    def graph_leaves(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """What stands in autograd's graph for these tensors, for `backward(inputs=...)`."""
        return list(tensors)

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
            with self.guarded_backward():
                scale(loss).backward()
        return loss.detach()

    def barrier(self, activity: str) -> None:
        """Return when all ranks have called."""
        self.world.lockstep.barrier(activity)

    def before_own_collective(self) -> None:
        """Called before a collective that a layer makes by itself, in forward or backward."""

    def reduce(self, activity: str, value: T, merge: Callable[[T, T], T]) -> T:
        """All ranks' picklable values as one. `merge(of_lower_ranks, of_higher_ranks)` is associative."""
        return self.world.lockstep.reduce(activity, value, merge)

    def finish_reduction(self, activity: str) -> None:
        """Leave the ranks' mean in every gradient. Called before each clip and step, maybe more than once."""

    def shard(self, tensor: Tensor) -> Shard | None:
        """This rank's part of a parameter or buffer, if it has one. It is the master, where there is one."""
        weights = self.weight_shard(tensor)
        return self.masters.over(tensor, weights) if self.masters else weights

    def weight_shard(self, tensor: Tensor) -> Shard | None:
        """As `shard`, but never the master: the values that the model computes with."""
        return Shard(tensor.detach(), primary=self.world.rank == 0)

    def stored_dtype(self, tensor: Tensor) -> torch.dtype:
        """The dtype of `shard(tensor).values`, also on a rank that has none."""
        return torch.float32 if tensor in self.masters else tensor.dtype

    def replica(self, parameter: Tensor) -> Shard | None:
        """What this rank holds of a parameter, to compare with the other ranks that hold the same."""
        return self.shard(parameter)

    def take_history(self, parameter: Tensor) -> Tensor | None:
        """A digest of the replica's past values, if updates overwrite a difference. It then starts anew."""
        return None

    def state_shard(self, parameter: Tensor) -> Shard | None:
        """The part of a parameter for which this rank holds optimizer state. Only its layout is used."""
        return self.shard(parameter)

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """The reduced gradient of `shard(parameter).values`, as a plain tensor."""
        return parameter.grad

    def stored_gradient(self, parameter: Tensor) -> Tensor | None:
        """`gradient` in the dtype of the shard. It is a copy where a master's gradient has 16 bits."""
        gradient = self.gradient(parameter)
        if gradient is None or not self.masters or parameter not in self.masters:
            return gradient
        return self.masters.gradients.reduced(parameter, gradient)

    def update(self, optimizer: Optimizer, step: Callable[[], object]) -> None:
        """Call `step`, which is the optimizer's own, and bring the result to all ranks that need it."""
        step()

    def publish(self, parameters: Sequence[Tensor]) -> None:
        """Make the model compute with what was written to these parameters' shards."""
        self.masters.publish(parameters)

    def settle(self) -> None:
        """Complete what an update has left running in the background. Needs no call on another rank."""

    def restore_layout(self, tensors: Sequence[Tensor]) -> None:
        """Called for tensors laid out like shards, such as averages, after they were written to."""

    def assemble(
        self, parameter: Tensor, values: Tensor | None, activity: str, dtype: torch.dtype | None = None
    ) -> Tensor:
        """The whole tensor, on every rank, of which `values` is laid out like the parameter's shard."""
        self.world.lockstep.barrier(f"{activity} of shape {tuple(parameter.shape)}")
        whole = torch.zeros(parameter.shape, dtype=dtype or parameter.dtype, device=self.device)
        shard = self.shard(parameter)
        if shard is not None and shard.primary and values is not None:
            for box in shard.boxes(values):
                box.within(whole).copy_(box.values)
        self.world.collectives().sum_(whole)
        return whole

    def gather_gradient(self, parameter: Tensor) -> Gathered:
        """The whole gradient, for user code that reads or edits a sharded one."""
        with self.around_reduction():
            self.finish_reduction("reading a sharded gradient")
        values, shard = self.gradient(parameter), self.shard(parameter)

        def write_back(whole: Tensor) -> None:
            if shard is not None and values is not None:
                shard.merge(values, whole)

        return Gathered(self.assemble(parameter, values, "reading a sharded gradient"), write_back)


def call(model: nn.Module, inputs: Any) -> Any:
    """A tuple or list is the model's positional arguments, and a mapping its keyword arguments."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if type(inputs) in (tuple, list) else model(inputs)
