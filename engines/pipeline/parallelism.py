"""Gives each rank its stages, and runs batches through them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.batch import Chunks, Scale
from shardwise.engines.compat import hooks
from shardwise.engines.data_parallel.parallelism import DataParallel
from shardwise.engines.errors import PeerError, ShardwiseError
from shardwise.engines.modules.batches import tensors_in, to_device
from shardwise.engines.modules.overrides import ForwardOverride
from shardwise.engines.modules.placement import materialise, own_tensors, start_from_rank_zero, tensors_of
from shardwise.engines.modules.replaced import Places
from shardwise.engines.parallelism import LossFunction, assemble
from shardwise.engines.pipeline import schedules
from shardwise.engines.pipeline.absent import AbsentTensor, Whereabouts, as_if_on
from shardwise.engines.pipeline.channels import AbortedError, Channels
from shardwise.engines.pipeline.execution import Execution, lanes_of
from shardwise.engines.pipeline.options import PipelineOptions
from shardwise.engines.pipeline.partition import Partition
from shardwise.engines.pipeline.ties import Ties
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.shards import Shard, is_dtensor
from shardwise.engines.training.update import parameters_of


class Pipeline(DataParallel):
    """The model keeps its structure on every rank. The tensors of other ranks' stages are on the meta device."""

    options_class = PipelineOptions
    options: PipelineOptions
    splits_forward = True

    def __init__(self, name: str, options: PipelineOptions, world: World) -> None:
        super().__init__(name, options, world)
        self._index, self._size = self.grid.index("stage"), self.grid.stages
        self._partitions: dict[nn.Module, Partition] = {}
        #: The ranks of a pipeline that hold each parameter, and each tensor by its module and name.
        self._holders: dict[Any, list[int]] = {}
        self._buffer_holders = WeakIdKeyDictionary()
        self._ties = Ties(world, self.grid, self.masters.gradients, are_final=not self.reduces_in_backward)
        self._ties_differ, self._may_rescale, self._counts_values = False, True, False

    @override
    def count_stages(self, ranks: int) -> int:
        return self.options.count_stages(ranks)

    @override
    def check(self, model: nn.Module, earlier: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        super().check(model, earlier, optimizers)
        self._partitions[model] = Partition(model, self.options, self._size * self.options.rounds)

    @override
    def spread(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._ties.remove(list(model.parameters()))
        users = self._partitions[model].users
        for module in model.modules():
            for name, tensor in own_tensors(module):
                self._holders[module, name] = sorted({stage % self._size for stage in users[tensor]})
        users.clear()  # which would keep every stage's weights alive
        layers = self.tensor_parallel_layers(model)
        self.world.collectives().broadcast_(tensor for tensor in tensors_of(model) if not tensor.is_meta)
        paths = {module: compat.plain_key(path) for path, module in model.named_modules()}
        places = Places(model)
        for module in materialise(model, self.world):
            for name, tensor in own_tensors(module):
                if self._index in (holders := self._holders[module, name]):
                    tensor.data = tensor.data.to(self.device, copy=tensor.is_cpu and tensor.is_shared())
                elif not tensor.is_meta:
                    path, rank = f"{paths[module]}.{name}".lstrip("."), self.grid.group("stage")[holders[0]]
                    places.substitute(tensor, AbsentTensor.like(tensor, Whereabouts(repr(path), rank)))
            if module in layers and not module.weight.is_meta:
                self.masters.narrow(module)
                self.split_layer(module, layers[module])
        self.masters.narrow(
            model, [parameter for parameter in model.parameters() if not is_dtensor(parameter)]
        )
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                holders = self._holders[parameter] = self._holders[module, name]
                if len(holders) > 1:
                    self._ties.add(parameter, holders)
        self._train([parameter for parameter in model.parameters() if not parameter.is_meta])
        _Pipelined(model, self)
        self._channels  # noqa: B018  # connects now, while all ranks are here

    @override
    def unwrap(self, model: nn.Module, device: torch.device) -> None:
        self.reducer.remove(list(model.parameters()))
        self._ties.remove(list(model.parameters()))
        places = Places(model)
        # Buffers first: the holder of one from after prepare is known by the parameters beside it.
        for tensor in sorted(tensors_of(model), key=lambda tensor: tensor in self._holders):
            shard = self.shard(tensor)
            whole = assemble(self, tensor, None if shard is None else shard.values, "release")
            self._holders.pop(tensor, None)
            places.substitute(tensor, whole.to(device))
        for module in model.modules():
            for name, _ in own_tensors(module):
                self._holders.pop((module, name), None)
        del self._partitions[model]
        super().unwrap(model, device)

    @override
    def adopt(self, parameters: Sequence[nn.Parameter]) -> None:
        """Such as a loss function's, whose gradient arises on the last stage only."""
        start_from_rank_zero(parameters, self.world)
        self._ties.add_everywhere(parameters)
        self._train(parameters)

    @override
    def _weights(self, tensor: Tensor) -> Shard | None:
        shard = None if tensor.is_meta else super()._weights(tensor)
        if shard is not None:
            shard.primary &= self._first_holder(tensor) == self._index
        return shard

    @override
    def gradient(self, parameter: Tensor) -> Tensor | None:
        return None if isinstance(parameter, AbsentTensor) else super().gradient(parameter)

    @override
    def update(self, optimizer: Optimizer, step: Callable[[], object]) -> None:
        absent = {p: p.grad for p in parameters_of(optimizer) if isinstance(p, AbsentTensor)}
        try:
            for parameter in absent:
                parameter.grad = None
            super().update(optimizer, step)
        finally:
            for parameter, gradient in absent.items():
                parameter.grad = gradient
        self._ties.forget(parameters_of(optimizer))

    @override
    def finish_reduction(self, activity: str) -> None:
        super().finish_reduction(activity)
        # Each stage averages over the replicas in an order of its own, so tied copies would drift by rounding.
        if self._ties_differ:
            self._ties_differ = False
            self._ties.equalise_gradients(self)

    @override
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
        inputs, targets = self._placed((inputs, targets))
        self.before_forward((inputs, targets))
        with autocast():
            pre_hooks = functools.partial(hooks.run_pre_hooks, compat.uncompiled(model))
            batches = schedules.split(inputs, targets, self.options.count_chunks(self._size), pre_hooks)
        rows = None if self.options.chunks == 1 else [batch.rows for batch in batches]
        chunks = Chunks(cast(Scale, scale), rows, self._from_last_stage, may_rescale=self._may_rescale)
        if not torch.is_grad_enabled():
            return self._run(model, batches, loss_fn, autocast, chunks)
        self.reducer.mark_unreduced()
        self._ties_differ = self.data_size > 1
        with self.hooks.held(), self.loss_scaled(is_backward=True):
            chunks.begin()
            with self._ties.summing():
                loss = self._run(model, batches, loss_fn, autocast, chunks)
            chunks.finish()
            self._counts_values |= chunks.counts_values
            self._may_rescale = chunks.may_rescale or self._counts_values
            for parameter in model.parameters():
                # With None there, a norm over the model's gradients would be this stage's alone.
                if isinstance(parameter, AbsentTensor) and parameter.requires_grad and parameter.grad is None:
                    parameter.grad = parameter.new_gradient()
            if self.reduces_in_backward and self.sync:
                self.finish_reduction("forward_backward")
            self.hooks.due.clear()
            self.hooks.add(
                one for one in [*model.parameters(), *self._ties] if self.gradient(one) is not None
            )
        return loss

    @torch.no_grad()
    def evaluate(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The model's output on every rank."""
        batch = schedules.Microbatch(*self._placed((args, kwargs)))
        if self.tensor_parallel is not None:
            self.tensor_parallel.share_randomness()
        return self._run(model, [batch], None, contextlib.nullcontext, None)

    @functools.cached_property
    def _channels(self) -> Channels:
        self.world.lockstep_of(self.grid.groups("stage"))
        return Channels(self.world, self.grid.groups("stage"), self.options.timeout)

    def _train(self, parameters: Sequence[nn.Parameter]) -> None:
        self.reduce_in_buckets(parameters)
        for parameter in parameters:
            if parameter.is_floating_point() or parameter.is_complex():
                self.hooks.watch(parameter)

    def _placed(self, batch: Any) -> Any:
        if any(tensor.is_meta for tensor in tensors_in(batch)):
            raise ShardwiseError(
                "The batch is on the meta device, as the parameters of other pipeline stages are. "
                "Move it to engine.device, not to a parameter's device."
            )
        return to_device(batch, self.device)

    def _first_holder(self, tensor: Tensor) -> int:
        if tensor in self._holders:
            return self._holders[tensor][0]
        if isinstance(tensor, nn.Parameter):  # of no prepared model, so on every rank
            return 0
        if tensor not in self._buffer_holders:
            for module in (module for model in self._partitions for module in model.modules()):
                # One from after prepare, such as a pruning mask, goes with its module. A tied weight is elsewhere too.
                for name, buffer in module.named_buffers(recurse=False):
                    beside = filter(None, map(self._holders.get, module.parameters(recurse=False)))
                    holders = self._holders.get((module, name)) or min(beside, key=len, default=[0])
                    self._buffer_holders.setdefault(buffer, holders[0])
        return self._buffer_holders.get(tensor, 0)

    def _require_unchanged(self, model: nn.Module) -> None:
        for path, module in model.named_modules():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter in self._holders:
                    is_held = {*self._holders.get((module, name), ())} <= {*self._holders[parameter]}
                else:
                    is_held = parameter in self._ties or not parameter.requires_grad
                if not is_held:
                    raise ShardwiseError(
                        f"'{f'{path}.{name}'.lstrip('.')}' joined the model after prepare, so its stage does not hold "
                        "it. Change the model before prepare, or call engine.release(model) and prepare it again."
                    )

    def _run(
        self,
        model: nn.Module,
        batches: list[schedules.Microbatch],
        loss_fn: LossFunction | None,
        autocast: Callable[[], AbstractContextManager[Any]],
        chunks: Chunks | None,
    ) -> Any:
        model, options = compat.uncompiled(model), self.options
        if model not in self._partitions:
            raise ShardwiseError(
                f"Under '{self.name}', forward_backward takes the very model that was prepared."
            )
        self._require_unchanged(model)
        with as_if_on(self.device):
            stages = self._partitions[model].stages(len(batches[0].args), tuple(batches[0].kwargs))
        channels, trains = self._channels, torch.is_grad_enabled()
        channels.begin("forward_backward", lanes_of(stages, self._size, trains=trains))
        place = self._index, self._size, options.rounds, len(batches)
        actions = schedules.order(options.schedule, *place) if trains else schedules.forward_order(*place)
        recomputed = {"never": 0, "always": len(batches), "except_last": len(batches) - 1}[options.checkpoint]
        execution = Execution(
            stages, batches, channels, self.device, autocast, loss_fn, chunks,
            recomputes=lambda number: model.training and number < recomputed,
            hooked=None if loss_fn is None else model, clock=self.world.clock,
        )  # fmt: skip
        with self._failing_together():
            execution.run(actions)
        if chunks is not None:
            return self._share_loss(chunks.loss)
        return to_device(
            self._share("forward", to_device(execution.result, torch.device("cpu"))), self.device
        )

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """A stage that raised may live on, so the others must hear of it from that stage."""
        channels = self._channels
        try:
            with self.world.failing_together("its pipeline stage"), contextlib.suppress(AbortedError):
                try:
                    yield
                except Exception:
                    with contextlib.suppress(PeerError):
                        channels.abort()
                    raise
        except Exception:
            with contextlib.suppress(ShardwiseError):  # the ranks have lost each other, which is no news
                channels.finish(failed=True)
            raise
        channels.finish(failed=False)

    def _from_last_stage(self, function: Callable[[], float | Tensor]) -> float | Tensor:
        """Its result on the last stage, or its error, on every stage."""
        last, result = self._size - 1, None
        try:
            note: object = None if self._index != last or isinstance(result := function(), Tensor) else result
        except ShardwiseError as error:
            note = str(error)
        note = self._share("weighing microbatches", note)
        if isinstance(note, str):
            raise ShardwiseError(note)
        return self._share_loss(cast(Tensor, result)) if note is None else cast(float, note)

    def _share_loss(self, loss: Tensor | None) -> Tensor:
        """The last stage's, on every stage. It stays on the device, so that the CPU does not wait for it."""
        if loss is None:
            loss = torch.zeros(1, dtype=torch.float32, device=self.device)
        loss = loss.to(self.device, torch.float32).view(1)
        self.world.collectives(self.grid.groups("stage")).broadcast_([loss], self._size - 1)
        return loss[0]

    def _share(self, activity: str, value: Any) -> Any:
        """The last stage's picklable `value`, on every stage."""
        return self.world.lockstep_of(self.grid.groups("stage")).broadcast(activity, value, self._size - 1)


class _Pipelined(ForwardOverride):
    """Makes `model(inputs)` an evaluation that all ranks call together."""

    def __init__(self, module: nn.Module, pipeline: Pipeline) -> None:
        super().__init__(module)
        self._pipeline = pipeline

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._pipeline.evaluate(self.module, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ShardwiseError(
            "This rank holds only its own stages of the model, so a copy or a pickle would lack the rest. Copy the "
            "model before prepare and prepare the copy too, or use engine.full_state_dict(model)."
        )
