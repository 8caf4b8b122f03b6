"""Checks converted tensors against a model's, and then copies this rank's part of each."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.checkpoint.models import some
from shardwise.engines.errors import CheckpointError
from shardwise.engines.modules import quantized
from shardwise.engines.modules.adapters import Derived, base_modules
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.pretrained.conversion import Conversion, ReadTensor


def base_state(model: nn.Module) -> dict[str, Tensor]:
    """The live parameters and saved buffers, under the keys that they had before PEFT or `torch.compile`."""
    state, saved = {}, set(map(id, model.state_dict(keep_vars=True).values()))
    for path, module in base_modules(model):
        buffers = {name: buffer for name, buffer in compat.own_buffers(module).items() if id(buffer) in saved}
        for name, tensor in (compat.own_parameters(module) | buffers).items():
            if tensor is not None:
                state[compat.plain_key(f"{path}.{name}".lstrip("."))] = tensor
    return state


def quantized_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """What a quantized folder has beside `base_state`, and by the key of its notes, each quantized layer."""
    state: dict[str, Tensor] = {}
    layers = {}
    for path, layer in base_modules(model):
        if quantized.is_layer(layer):
            notes = compat.plain_key(f"{path}.{quantized.notes_key(layer)}")
            state |= {compat.plain_key(f"{path}.{key}"): one for key, one in quantized.tensors(layer).items()}
            state[notes], layers[notes] = torch.empty(0, dtype=torch.uint8, device="cpu"), layer
    return state, layers


@dataclasses.dataclass
class Filling:
    """A load whose shapes fit. Nothing changes until `write`."""

    #: The model's tensors that the folder should fill, by key.
    state: Mapping[str, Tensor]
    read: ReadTensor
    parallelism: Parallelism
    derived: Sequence[Derived] = ()
    #: Quantized layers: by the key of a weight that the folder has dense, and by that of their notes if not.
    to_quantize: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    noted: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    conversions: list[Conversion] = dataclasses.field(default_factory=list)
    unfilled: list[str] = dataclasses.field(default_factory=list)
    unused: list[str] = dataclasses.field(default_factory=list)

    def plan(self, conversions: Iterable[Conversion], outlines: Mapping[str, Tensor]) -> None:
        """Run each conversion on the meta device, and refuse what could not be copied."""
        first: dict[int, tuple[str, Conversion]] = {}
        misfits, untied = [], []
        for conversion in conversions:
            needed = False
            for key, outline in _converted(conversion, outlines).items():
                if key not in self.state:
                    self.unused.append(key)
                elif misfit := self._misfit(key, outline):
                    misfits.append(misfit)
                elif (earlier := first.get(id(self.state[key]))) is None:
                    first[id(self.state[key])], needed = (key, conversion), True
                elif not earlier[1].apply(self.read)[earlier[0]].equal(conversion.apply(self.read)[key]):
                    untied.append(f"{earlier[0]} and {key}")
            self.conversions += [conversion] * needed
        if misfits:
            raise CheckpointError(
                f"It holds another model: {some(misfits)}. Build the model from that folder's config, and "
                "resize it only after loading."
            )
        if untied:
            raise CheckpointError(
                f"Tied here and different there: {some(untied)}. Build the model with tie_word_embeddings=False."
            )
        self.unfilled = [key for key, tensor in self.state.items() if id(tensor) not in first]

    def write(self) -> None:
        derived = collections.defaultdict(list)
        for one in self.derived:
            derived[id(one.source)].append(one)
        for conversion in self.conversions:
            for key, whole in conversion.apply(self.read).items():
                if key in self.state:
                    self._write(key, whole, derived[id(self.state[key])])

    def _write(self, key: str, whole: Tensor, derived: list[Derived]) -> None:
        pairs = [(self.state[key], whole)]
        if key in self.noted:
            pairs = quantized.from_notes(self.noted[key], whole)
        elif key in self.to_quantize:
            pairs, decode = quantized.from_dense(self.to_quantize[key], whole, self.parallelism.device)
            pairs += [(target, compute(decode())) for target, _, compute in derived]
        else:
            pairs += [(target, compute(whole.to(source.dtype))) for target, source, compute in derived]
        for tensor, values in pairs:
            if (shard := self.parallelism.shard(tensor)) is not None:
                shard.fill(shard.values, values)

    def _misfit(self, key: str, outline: Tensor) -> str | None:
        tensor = self.state[key]
        if (shard := self.parallelism.shard(tensor)) is not None and shard.values.is_meta:
            raise CheckpointError(
                f"'{key}' is on the meta device and can take no values. Prepare the model first: "
                "engine.load(folder, model=engine.prepare(model))."
            )
        if key in self.noted:
            return None
        if key in self.to_quantize:
            tensor = nn.Parameter(torch.empty(quantized.dense_shape(self.to_quantize[key]), device="meta"))
        if outline.shape != tensor.shape:
            return f"{key} is {tuple(outline.shape)} there and {tuple(tensor.shape)} here"
        is_other_kind = outline.is_floating_point() != tensor.is_floating_point()
        is_recoded = quantized.is_quantized(tensor) and outline.dtype != tensor.dtype
        if is_recoded or (is_other_kind and isinstance(tensor, nn.Parameter)):
            return f"{key} is {outline.dtype} there and {tensor.dtype} here"
        return None


def _converted(conversion: Conversion, outlines: Mapping[str, Tensor]) -> dict[str, Tensor]:
    try:
        return conversion.apply(outlines.__getitem__)
    except Exception as error:  # whatever the library's operation makes of sources that are missing
        raise CheckpointError(
            f"{some(conversion.sources)} do not make up the model's tensor ({error}). Is a file missing?"
        ) from error
