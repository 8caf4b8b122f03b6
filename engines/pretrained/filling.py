"""Checks converted tensors against a model's, and then copies this rank's part of each."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.checkpoint.models import some
from shardwise.engines.errors import CheckpointError
from shardwise.engines.modules.adapters import Derived, base_modules
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.pretrained.conversion import Conversion, Read


def base_state(model: nn.Module) -> dict[str, Tensor]:
    """The live parameters and saved buffers, under the keys that they had before PEFT or `torch.compile`."""
    state, saved = {}, set(map(id, model.state_dict(keep_vars=True).values()))
    for path, module in base_modules(model):
        buffers = {name: buffer for name, buffer in compat.own_buffers(module).items() if id(buffer) in saved}
        for name, tensor in (compat.own_parameters(module) | buffers).items():
            if tensor is not None:
                state[compat.plain_key(f"{path}.{name}".lstrip("."))] = tensor
    return state


@dataclasses.dataclass
class Filling:
    """A load whose shapes fit. Nothing changes until `write`."""

    #: The model's tensors that the folder should fill, by key.
    state: Mapping[str, Tensor]
    read: Read
    parallelism: Parallelism
    derived: Sequence[Derived] = ()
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
                elif (earlier := first.setdefault(id(self.state[key]), (key, conversion))) == (
                    key,
                    conversion,
                ):
                    needed = True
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
                    self._copy(self.state[key], whole)
                    for target, source, compute in derived[id(self.state[key])]:
                        self._copy(target, compute(whole.to(source.dtype)))

    def _copy(self, tensor: Tensor, whole: Tensor) -> None:
        if (shard := self.parallelism.shard(tensor)) is not None:
            shard.fill(shard.values, whole)

    def _misfit(self, key: str, outline: Tensor) -> str | None:
        tensor = self.state[key]
        if (shard := self.parallelism.shard(tensor)) is not None and shard.values.is_meta:
            raise CheckpointError(
                f"'{key}' is on the meta device and can take no values. Prepare the model first: "
                "engine.load(folder, model=engine.prepare(model))."
            )
        if outline.shape != tensor.shape:
            return f"{key} is {tuple(outline.shape)} there and {tuple(tensor.shape)} here"
        if outline.is_floating_point() != tensor.is_floating_point() and isinstance(tensor, nn.Parameter):
            return f"{key} is {outline.dtype} there and {tensor.dtype} here"
        return None


def _converted(conversion: Conversion, outlines: Mapping[str, Tensor]) -> dict[str, Tensor]:
    try:
        return conversion.apply(outlines.__getitem__)
    except Exception as error:  # whatever the library's operation makes of sources that are missing
        raise CheckpointError(
            f"{some(conversion.sources)} do not make up the model's tensor ({error}). Is a file missing?"
        ) from error
