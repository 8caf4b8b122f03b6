"""A training config, checked, and the model, data, loss and optimizer that it describes."""

import dataclasses
import difflib
import inspect
import os
import pydoc
import random
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import hydra_slayer
import numpy
import torch
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from shardwise.configs import engine_block, load_config
from shardwise.configs.spelling import canonical_options, canonical_value, fold
from shardwise.engines.errors import ConfigError, ShardwiseError, suggest
from shardwise.engines.options import Checked, option, option_types

if TYPE_CHECKING:
    Block = dict[str, Any]
else:
    Block = dict[str, object]  # `Checked` tests values with isinstance, which refuses Any
#: `_target_`, a dotted path, and the keyword arguments to call it with.
Target = Block
Loss = Callable[[Any, Any], Tensor]

_REQUIRED = ("model", "data", "loss", "optimizer")
_OPTIONAL = ("scheduler", "sample")


@dataclasses.dataclass(kw_only=True)
class Checkpointing(Checked):
    every: int | None = option(100, "Steps between checkpoints. If null, only the last step.", above=0)
    keep: int | None = option(2, "How many checkpoints are kept. All if null.", above=0)


@dataclasses.dataclass(kw_only=True)
class Recipe(Checked):
    """Everything that a run depends on. The `build_*` methods need no engine and no process group."""

    engine: Block
    host: Literal["plain", "lightning", "catalyst"] = option("plain", "Whose training loop runs.")
    devices: int | Literal["auto"] = option("auto", "Ranks: every GPU, else 2 on the CPU.", above=0)
    output: str | None = option(None, "The run's folder. A new one under runs/ if null.")
    resume: bool = option(False, "Go on in `output` although the run has finished or settings differ.")
    steps: int = option(300, "Optimizer steps.", above=0)
    batch_size: int = option(24, "Samples in one step, over all ranks together.", above=0)
    clip_norm: float | None = option(None, "The largest global gradient norm.", above=0)
    seed: int = option(0, "Decides the first weights, the data order and dropout.", above=-1)
    workers: int = option(0, "Loader processes per rank.", above=-1)
    log_every: int = option(10, "Steps between lines of metrics.jsonl.", above=0)
    checkpoint: Checkpointing = option(Checkpointing, "When checkpoints are written.")
    model: Target
    data: Target
    loss: Target
    optimizer: Target
    scheduler: Target | None = None
    sample: Target | None = None

    @property
    def world_size(self) -> int:
        """The number of ranks to start."""
        if self.devices != "auto":
            return self.devices
        if self.engine["name"] == "single":
            return 1
        return 2 if self.engine.get("device") == "cpu" else torch.cuda.device_count() or 2

    def build_model(self) -> nn.Module:
        """The model, with the same weights in every process."""
        seed_everything(self.seed)
        return _expect("model", _build("model", self.model, "call"), nn.Module)

    def build_data(self) -> Sequence[Any]:
        """The dataset of (input, target) pairs. `batch_loader` makes each step's batch from it."""
        seed_everything(self.seed, 1)
        data = _build("data", self.data, "call")
        if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
            raise ConfigError(
                f"data: {type(data).__name__} has no length or no index. Use a map-style dataset."
            )
        if len(data) == 0:
            raise ConfigError("data: the dataset is empty.")
        if not isinstance(first := data[0], tuple | list) or len(first) != 2:
            raise ConfigError(f"data: each sample must be a pair (input, target), not {first!r:.60}.")
        return data

    def build_loss(self, device: torch.device | None = None) -> Loss:
        """`loss(output, target)`, the mean over a batch."""
        loss = _build("loss", self.loss, _mode_of_callable("loss", self.loss))
        if isinstance(loss, nn.Module):
            if any(parameter.requires_grad for parameter in loss.parameters()):
                raise ConfigError("loss: its parameters would not be trained. Move them into the model.")
            loss.to(device)
        if not callable(loss):
            raise ConfigError(f"loss: {type(loss).__name__} cannot be called as loss(output, target).")
        return loss

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        optimizer = _build("optimizer", self.optimizer, "partial", model.parameters())
        return _expect("optimizer", optimizer, torch.optim.Optimizer)

    def build_scheduler(self, optimizer: torch.optim.Optimizer) -> LRScheduler | None:
        if self.scheduler is None:
            return None
        scheduler = _expect(
            "scheduler", _build("scheduler", self.scheduler, "partial", optimizer), LRScheduler
        )
        if isinstance(scheduler, ReduceLROnPlateau):
            raise ConfigError(
                "scheduler: ReduceLROnPlateau needs a validation metric. Use one that counts steps."
            )
        return scheduler

    def build_sampler(self) -> Callable[[nn.Module], object] | None:
        """`sample(model)`, whose result is shown after training."""
        if self.sample is None:
            return None
        return _build("sample", self.sample, _mode_of_callable("sample", self.sample))


def read_recipe(sources: Sequence[str], overrides: Sequence[str] = ()) -> Recipe:
    """Read and check a config. Modules beside it, or in the working directory, become importable."""
    engine = engine_block(sources, overrides)
    config = load_config(sources, overrides)
    try:
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).partition(chr(10))[0]}") from None
    values = _known_keys(resolved, variables=set(re.findall(r"\$\{\W*([\w-]+)", OmegaConf.to_yaml(config))))
    folders = [Path(source).resolve().parent for source in sources if os.path.isfile(source)]
    sys.path += [path for path in dict.fromkeys(map(str, [*folders, Path.cwd()])) if path not in sys.path]
    targets = {key: _checked_target(key, values.pop(key, None)) for key in (*_REQUIRED, *_OPTIONAL)}
    if isinstance(values.get("output"), int | float):  # output=2024
        values["output"] = str(values["output"])
    values = canonical_options(values, Recipe) | targets | {"engine": engine}
    return Recipe(**values)


def seed_everything(*numbers: int) -> None:
    """Seed torch, NumPy and Python from these numbers together."""
    seed = int(numpy.random.SeedSequence(numbers).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is too slow to call for every sample
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    numpy.random.seed(seed)
    random.seed(seed)


def _known_keys(config: dict[Any, Any], variables: set[str]) -> dict[str, Any]:
    """The recipe's own keys. Any other must be there for an interpolation to refer to."""
    known = option_types(Recipe)
    values: dict[str, Any] = {}
    for key, value in config.items():
        if fold(key) in values:
            raise ConfigError(f"Key '{fold(key)}' is given in two spellings, one of them '{key}'. Keep one.")
        if fold(key) in known:
            values[fold(key)] = value
        elif key not in variables:
            raise ConfigError(f"Unknown key '{key}'. {suggest(key, known)}")
    return values


def _checked_target(key: str, block: Any) -> Target | None:
    """Find the factory and check the argument names now, which costs less than starting the ranks."""
    if block is None and key in _OPTIONAL:
        return None
    if not isinstance(block, dict) or not isinstance(block.get("_target_"), str):
        raise ConfigError(
            f"'{key}' needs a '_target_', the dotted path of the class or function that makes it."
        )
    try:
        parameters = inspect.signature(_factory(key, block)).parameters
    except (TypeError, ValueError) as error:
        if isinstance(error, ConfigError):
            raise
        return block  # a built-in without a signature
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    for name, value in block.items():
        if name not in (*parameters, "_target_", "_mode_", "_var_") and not takes_any:
            raise ConfigError(
                f"Unknown key '{key}.{name}' for {block['_target_']}. {suggest(name, parameters)}"
            )
        if name in parameters and parameters[name].annotation in (int, float) and isinstance(value, str):
            block[name] = canonical_value(value, parameters[name].annotation)  # a number in quotes
            if isinstance(block[name], str):
                raise ConfigError(f"'{key}.{name}' takes a number, not {value!r}.")
    return block


def _factory(key: str, block: Target) -> Callable[..., Any]:
    path = block["_target_"]
    try:
        factory = pydoc.locate(path)
    except pydoc.ErrorDuringImport as error:
        raise ConfigError(f"{key}: importing {path} failed: {error.value!r}") from error
    if not callable(factory):
        module, _, name = path.rpartition(".")
        near = difflib.get_close_matches(name, dir(pydoc.locate(module)), n=1)
        hint = (
            f"Did you mean '{module}.{near[0]}'?"
            if near
            else "Is its module beside the config, or installed?"
        )
        raise ConfigError(f"{key}: there is no class or function '{path}'. {hint}")
    return factory


def _mode_of_callable(key: str, block: Target) -> str:
    """A class makes the callable; a function is the callable."""
    return "call" if inspect.isclass(_factory(key, block)) else "partial"


def _build(key: str, block: Target, mode: str, *first: Any) -> Any:
    try:
        built = hydra_slayer.get_from_params(**{"_mode_": mode, **block})
        return built(*first) if first else built
    except Exception as error:
        # hydra-slayer wraps what a factory raises in a message that lists every argument.
        cause = error.__cause__ if error.__cause__ and str(error).startswith("Factory '") else error
        kind = "" if isinstance(cause, ShardwiseError) else f"{type(cause).__name__}: "
        raise ConfigError(f"{key}: {kind}{cause}") from cause


def _expect(key: str, built: Any, kind: type) -> Any:
    if not isinstance(built, kind):
        raise ConfigError(f"{key}: its _target_ made a {type(built).__name__}, not a torch {kind.__name__}.")
    return built
