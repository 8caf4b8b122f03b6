"""Runs one rank's share of one batch."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx, nn

from shardwise.engines import compat
from shardwise.engines.batch import Chunks
from shardwise.engines.collectives.clock import Clock
from shardwise.engines.compat import hooks
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.activation_checkpoint import recompute_on
from shardwise.engines.modules.batches import map_leaves, tensors_in
from shardwise.engines.pipeline.channels import Address, Channels, Lane, pack, unpack
from shardwise.engines.pipeline.partition import Stage, is_everywhere, name_of, target_of
from shardwise.engines.pipeline.schedules import Microbatch, StageAction
from shardwise.engines.pipeline.split_backward import backward_for_inputs
from shardwise.engines.sharding.shards import is_dtensor


@dataclasses.dataclass
class _Pass:
    """What a stage's forward on one microbatch leaves for its backward."""

    #: By earlier stage, the leaves that stand for its tensors.
    inputs: dict[int, list[Tensor]]
    #: By later stage, the tensors that it was sent. The last stage has its loss here, under its own index.
    outputs: dict[int, list[Tensor]]
    weight_pass: Callable[[], object] = lambda: None


@dataclasses.dataclass
class Execution:
    stages: Sequence[Stage]
    microbatches: Sequence[Microbatch]
    channels: Channels
    device: torch.device
    autocast: Callable[[], AbstractContextManager[Any]]
    #: None to keep the model's output instead.
    loss_fn: Callable[[Any, Any], Tensor] | None
    chunks: Chunks | None
    #: Whether a microbatch's activations are recomputed.
    recomputes: Callable[[int], bool]
    #: The model, if its forward hooks are to run on the last stage.
    hooked: nn.Module | None = None
    clock: Clock = dataclasses.field(default_factory=lambda: Clock(torch.device("cpu")))
    #: On the last stage: the model's output, if there is no loss.
    result: Any = None
    _passes: dict[tuple[int, int], _Pass] = dataclasses.field(default_factory=dict)

    def run(self, actions: Sequence[StageAction]) -> None:
        for kind, stage, microbatch in actions:
            with self.clock.span("forward" if kind == "F" else "backward", f"stage {stage}"):
                if kind == "F":
                    self._forward(stage, microbatch)
                elif kind == "W":
                    self._passes.pop((stage, microbatch)).weight_pass()
                else:
                    self._backward(stage, microbatch, inputs_only=kind == "I")

    def _forward(self, index: int, number: int) -> None:
        stage, microbatch = self.stages[index], self.microbatches[number]
        done = _Pass({}, {})
        skeletons = {}
        for source in stage.receives:
            address = Address(source, index, "activations", number)
            (skeletons[source], trainable), tensors = self.channels.receive(address)
            done.inputs[source] = [t.requires_grad_(flag) for t, flag in zip(tensors, trainable, strict=True)]

        def compute(*leaves: Tensor) -> dict[fx.Node, Any]:
            values: dict[fx.Node, Any] = {}
            remaining = iter(leaves)
            for source, nodes in stage.receives.items():
                # Copies, which a layer may change in place, as it could not a leaf.
                copies = [next(remaining).clone() for _ in done.inputs[source]]
                values.update(zip(nodes, unpack(skeletons[source], copies, self.device), strict=True))
            return self._interpret(index, values, microbatch)

        leaves = [leaf for tensors in done.inputs.values() for leaf in tensors]
        layers = [(name_of(node), target_of(node)) for node in stage.nodes if node.op == "call_module"]
        inputs = microbatch.args, microbatch.kwargs, microbatch.targets, leaves
        with (
            self.autocast(),
            self.chunks.stage(number, inputs, layers) if self.chunks else contextlib.nullcontext(),
        ):
            if torch.is_grad_enabled() and self.recomputes(number):
                values = recompute_on(self.device, nn.ModuleList(one for _, one in layers), compute, *leaves)
            else:
                values = compute(*leaves)
            if index == len(self.stages) - 1:
                done.outputs[index] = self._finish(values[stage.nodes[-1]], number)
            elif self.chunks is not None:
                values = dict(zip(values, self.chunks.leaving(list(values.values())), strict=True))
        for target, nodes in stage.sends.items():
            skeleton, tensors = pack([values[node] for node in nodes], self.device)
            note = skeleton, [tensor.requires_grad for tensor in tensors]
            self.channels.send(Address(index, target, "activations", number), note, tensors)
            done.outputs[target] = tensors
        if torch.is_grad_enabled():
            self._passes[index, number] = done

    def _finish(self, output: Any, number: int) -> list[Tensor]:
        microbatch = self.microbatches[number]
        output = map_leaves(lambda leaf: leaf.full_tensor() if is_dtensor(leaf) else leaf, output)
        if self.hooked is not None:
            output = hooks.run_forward_hooks(self.hooked, microbatch.args, microbatch.kwargs, output)
        if self.loss_fn is None:
            self.result = output
            return []
        loss = self.loss_fn(output, microbatch.targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ShardwiseError("loss_fn must return one number, the loss of the batch that it is given.")
        return [loss if self.chunks is None else self.chunks.weigh(number, loss)]

    def _backward(self, index: int, number: int, *, inputs_only: bool) -> None:
        done = self._passes[index, number] if inputs_only else self._passes.pop((index, number))
        outputs, gradients = [], []
        for target, tensors in done.outputs.items():
            if target == index:
                present = [loss.requires_grad for loss in tensors]
                arrived = list(map(torch.ones_like, tensors))
            else:
                present, arrived = self.channels.receive(Address(target, index, "gradients", number))
                self.channels.forget(Address(index, target, "activations", number))
            outputs += [tensor for tensor, flag in zip(tensors, present, strict=True) if flag]
            gradients += arrived[: sum(present)]
        leaves = [leaf for tensors in done.inputs.values() for leaf in tensors if leaf.requires_grad]
        if outputs and inputs_only and not leaves:
            done.weight_pass = lambda: torch.autograd.backward(outputs, gradients)
        elif outputs and inputs_only:
            done.weight_pass = backward_for_inputs(outputs, gradients, leaves)
        elif outputs:
            torch.autograd.backward(outputs, gradients)
        for source, tensors in done.inputs.items():
            found = [leaf.grad for leaf in tensors if leaf.grad is not None]
            present = [leaf.grad is not None for leaf in tensors]
            self.channels.send(Address(index, source, "gradients", number), present, found)

    def _interpret(
        self, index: int, values: dict[fx.Node, Any], microbatch: Microbatch
    ) -> dict[fx.Node, Any]:
        """Returns the values that later stages need, and the model's output. Others go after their last use."""
        stage = self.stages[index]
        kept = {node for nodes in stage.sends.values() for node in nodes}
        last_user = {source: node for node in stage.nodes for source in node.all_input_nodes}
        # A later stage gets these from their source, and would not see a change made here.
        shared = {
            node: [
                (leaf, compat.version(leaf)) for leaf in tensors_in(values[node]) if not leaf.is_inference()
            ]
            for source, nodes in stage.receives.items()
            for node in nodes
            if any(node in others for later, others in self.stages[source].sends.items() if later > index)
        }

        def read(node: fx.Node) -> Any:
            if not is_everywhere(node):
                return values[node]
            if node.op == "get_attr":
                return self._attribute(node)
            source: Any = node.args[0]
            return (microbatch.args if source.target == "args" else microbatch.kwargs)[node.args[1]]  # type: ignore[index]

        for node in stage.nodes:
            values[node] = _call(node, *fx.node.map_arg((node.args, node.kwargs), read))
            for source in node.all_input_nodes:
                if any(compat.version(leaf) != version for leaf, version in shared.get(source, ())):
                    raise ShardwiseError(
                        f"'{name_of(node)}' changes its input in place, and a later stage uses that input too. "
                        "Make the operation out of place, or split elsewhere."
                    )
                if last_user[source] is node and source not in kept:
                    values.pop(source, None)
        return values

    def _attribute(self, node: fx.Node) -> Any:
        value = target_of(node)
        if isinstance(value, Tensor) and value.is_meta:
            raise ShardwiseError(
                f"'{name_of(node)}' is on another stage, because forward did not use it here when it was given its "
                "required arguments only. Use it inside a layer."
            )
        return value.to(self.device) if type(value) is Tensor and value.ndim else value


def lanes_of(stages: Sequence[Stage], ranks: int, *, trains: bool) -> set[Lane]:
    pairs = {(index % ranks, target % ranks) for index, stage in enumerate(stages) for target in stage.sends}
    backward = {Lane(target, source, "gradients") for source, target in pairs if trains}
    return {Lane(source, target, "activations") for source, target in pairs} | backward


def _call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    if node.op == "output":
        return args[0]
    if node.op == "call_module":
        return target_of(node)(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    function: Any = node.target
    return function(*args, **kwargs)
