"""A training config, checked, and the model, data, loss and optimizer that it describes."""

import dataclasses
import os
import random
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy
import torch
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from shardwise.cli import pretrained
from shardwise.cli.samples import Data, collate_plainly, open_data
from shardwise.cli.targets import Block, Target, build, build_callable, checked_target, expect
from shardwise.configs import engine_block, secrets
from shardwise.configs.loader import own_config
from shardwise.configs.spelling import canonical_options, fold
from shardwise.engines.errors import ConfigError, suggest
from shardwise.engines.modules import quantized
from shardwise.engines.options import Checked, option, option_types
from shardwise.engines.training.prescription import scheduled_rate

Loss = Callable[[Any, Any], Tensor]

_REQUIRED = ("data", "optimizer")
_OPTIONAL = ("loss", "collate", "scheduler", "sample")
_UNUSED = {"data": {"_target_": "list"}, "optimizer": {"_target_": "torch.optim.SGD"}}


def _described(description: str) -> Any:
    """A key without a default."""
    return option(dataclasses.MISSING, description)


@dataclasses.dataclass(kw_only=True)
class Checkpointing(Checked):
    every: int | None = option(100, "Steps between checkpoints. If null, only the last step.", above=0)
    keep: int | None = option(2, "How many checkpoints are kept. All if null.", above=0)


@dataclasses.dataclass(kw_only=True)
class Validating(Checked):
    data: Target | None = option(None, "The held-out samples.")
    every: int | None = option(100, "Steps between validations. The last step always has one.", above=0)


@dataclasses.dataclass(kw_only=True)
class Recipe(Checked):
    """Everything that a run depends on. The `build_*` methods need no engine and no process group."""

    engine: Block = _described("An engine's name, or its block of options.")
    host: Literal["plain", "lightning", "catalyst"] = option(
        "plain", "Whose loop runs: one written by hand, a Lightning Trainer or a Catalyst Runner."
    )
    devices: int | Literal["auto"] = option(
        "auto",
        "Ranks. auto is every GPU, else 2 on the CPU. It is 1 for single, and under torchrun, srun or mpirun all "
        "their ranks.",
        above=0,
    )
    output: str | None = option(
        None, "The run's folder, or its URL in an object store. runs/NAME-1, -2 and so on if null."
    )
    resume: bool = option(False, "Go on in `output` although the run has finished or settings differ.")
    steps: int = option(300, "Optimizer steps.", above=0)
    batch_size: int = option(24, "Samples in one step, over all ranks together.", above=0)
    microbatch_size: int | None = option(
        None, "The most samples on one rank at a time. It need not divide anything.", above=0
    )
    loss_weight: Literal["samples", "tokens"] = option(
        "samples",
        "What the loss is a mean over. tokens are the targets that are not -100. It must be given where targets "
        "hold -100 and a batch is cut unevenly or into microbatches.",
    )
    clip_norm: float | None = option(None, "The largest global gradient norm.", above=0)
    seed: int = option(0, "Decides the first weights, the data order and dropout.", above=-1)
    workers: int = option(0, "Loader processes per rank.", above=-1)
    log_every: int = option(10, "Steps between lines of metrics.jsonl.", above=0)
    tensorboard: bool = option(False, "Also write the metrics as event files in output.")
    profile: bool | int = option(
        False, "Write each rank's torch.profiler trace of so many steps to output/traces. true is 3."
    )
    checkpoint: Checkpointing = option(Checkpointing, "When checkpoints are written.")
    validation: Validating | None = option(None, "On what, and when, the loss is measured.")
    pretrained: str | None = option(None, "A Hugging Face folder or hub name to start from.")
    lora: Block | None = option(None, "Train only adapters, with these arguments of peft.LoraConfig.")
    quantize: Literal["nf4", "fp4", "int8"] | None = option(
        None, "Keep the frozen weights of `pretrained` in 4 or 8 bits, under `lora`: QLoRA."
    )
    export: bool | None = option(None, "Write a folder for from_pretrained. If null, when started from one.")
    model: Target | None = option(
        None,
        "Gives an nn.Module, which is called with the input: a tuple is spread over its arguments, a dict over its "
        "keywords. With pretrained it may be left out, or holds changes to that model's config.",
    )
    data: Target = _described(
        "Gives a map-style dataset or any iterable, of (input, target) pairs or of dicts."
    )
    collate: Target | None = option(
        None,
        "A function, or a class whose instance is one, that makes a pair or a dict from a list of samples, which "
        "may then be anything. shardwise.demo.pad pads dicts of token ids.",
    )
    loss: Target | None = option(
        None,
        "A function (output, target), or a class whose instance is one, that returns the batch's mean loss. Leave "
        "it out if the model returns its own.",
    )
    optimizer: Target = _described("Gives an optimizer. The model's parameters are its first argument.")
    scheduler: Target | None = option(
        None,
        "Gives a scheduler, with the optimizer as its first argument. It is stepped after every step, or if it is "
        "a ReduceLROnPlateau, after every validation.",
    )
    sample: Target | None = option(
        None, "A function (model), whose result is shown at the end. It gets a whole copy on rank 0's CPU."
    )
    #: The config with its variables, and with an `Expression` for each value from the environment.
    written: Block = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.profile < 0:
            raise ConfigError(f"Option 'profile' takes true or a number of steps, not {self.profile}.")

    @property
    def world_size(self) -> int:
        """The number of ranks to start."""
        if self.devices != "auto":
            return self.devices
        if self.engine["name"] == "single":
            return 1
        return 2 if self.engine.get("device") == "cpu" else torch.cuda.device_count() or 2

    @property
    def exports(self) -> bool:
        return self.pretrained is not None if self.export is None else self.export

    def build_model(self, *, outline: bool = False) -> nn.Module:
        """The model, with the same weights in every process.

        With `outline`, a pretrained model stays on the meta device, for an engine to load into shards.
        """
        seed_everything(self.seed)
        if self.pretrained is None:
            model = expect("model", build("model", self.model or {}, "call"), nn.Module)
        else:
            how = {"quantize": self.quantize, "precision": self.engine.get("precision", "fp32")}
            model = pretrained.build(self.pretrained, self.model or {}, outline=outline, **how)
            if self.lora is None and getattr(model, "is_quantized", False):
                raise ConfigError("Quantized weights are frozen, so only adapters can learn. Set lora=true.")
        quantized.forbid_repacking(model)
        if not model.training:  # as `from_pretrained` leaves it. Parts that the user set apart stay so.
            model.train()
        return model if self.lora is None else pretrained.with_lora(model, self.lora)

    def build_data(self) -> Data:
        """The samples, from which `batches` makes each step's batch."""
        return self._open("data", self.data)

    def build_validation_data(self) -> Data | None:
        return None if self.validation is None else self._open("validation.data", self.validation.data or {})

    def build_collate(self) -> Callable[[list[Any]], Any]:
        return collate_plainly if self.collate is None else build_callable("collate", self.collate)

    def build_loss(self, device: torch.device | None = None) -> Loss | None:
        """`loss(output, target)`, the mean over a batch. None if the model computes it."""
        loss = None if self.loss is None else build_callable("loss", self.loss)
        if isinstance(loss, nn.Module):
            if any(parameter.requires_grad for parameter in loss.parameters()):
                raise ConfigError("loss: its parameters would not be trained. Move them into the model.")
            loss.to(device)
        return loss

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        parameters = (p for p in model.parameters() if p.requires_grad or self.lora is None)
        optimizer = build("optimizer", self.optimizer, "partial", parameters)
        return expect("optimizer", optimizer, torch.optim.Optimizer)

    def build_scheduler(self, optimizer: torch.optim.Optimizer) -> LRScheduler | None:
        if self.scheduler is None:
            return None
        scheduler = expect("scheduler", build("scheduler", self.scheduler, "partial", optimizer), LRScheduler)
        if isinstance(scheduler, ReduceLROnPlateau) and self.validation is None:
            raise ConfigError(
                "scheduler: ReduceLROnPlateau needs a validation loss. Add `validation`, or use a scheduler "
                "that counts steps."
            )
        return scheduler

    def build_sampler(self) -> Callable[[nn.Module], object] | None:
        """`sample(model)`, whose result is shown after training."""
        return None if self.sample is None else build_callable("sample", self.sample)

    def _open(self, key: str, block: Target) -> Data:
        def make() -> Any:
            seed_everything(self.seed, 1)
            return build(key, block, "call")

        return open_data(key, make, any_samples=self.collate is not None)


def read_recipe(sources: Sequence[Any], overrides: Sequence[str] = (), *, model_only: bool = False) -> Recipe:
    """Read and check a config. Modules beside it, or in the working directory, become importable.

    With `model_only` the other blocks are not resolved, so the variables that they name need not be set.
    """
    engine: Block = {"name": "single"} if model_only else engine_block(sources, overrides)
    config = own_config(sources, overrides)
    if model_only:
        needed = {"model", "pretrained", "lora", "quantize", "seed"}
        for _ in config:
            needed |= referred_to([value for key, value in config.items_ex(resolve=False) if key in needed])
        config = OmegaConf.merge(_UNUSED, OmegaConf.masked_copy(config, list(needed)))  # type: ignore[assignment]
    try:
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        cause = str(error).partition("\n")[0]
        if cause.startswith("Missing mandatory"):
            cause = f"it has no value yet. Add {error.full_key}=..."
        raise ConfigError(f"{error.full_key}: {cause}") from None
    written = secrets.as_written(config, resolved)
    values = _known_keys(resolved, OmegaConf.to_container(config))
    folders = [
        Path(source).resolve().parent
        for source in sources
        if isinstance(source, str | Path) and os.path.isfile(source)
    ]
    sys.path += [path for path in dict.fromkeys(map(str, [*folders, Path.cwd()])) if path not in sys.path]
    if engine.get("optimizer") and values.get("optimizer") is None:
        values["optimizer"] = _as_target(engine["optimizer"])
    # With `pretrained`, the model's block holds changes to that model's config.
    keys = [*["model"] * (values.get("pretrained") is None), *_REQUIRED]
    keys += [key for key in _OPTIONAL if values.get(key) is not None]
    targets = {key: checked_target(key, values.pop(key, None)) for key in keys}
    for key in ("output", "pretrained"):
        if isinstance(values.get(key), int | float):  # output=2024
            values[key] = str(values[key])
    if isinstance(values.get("lora"), bool):
        values["lora"] = {} if values["lora"] else None
    values = canonical_options(values, Recipe) | targets | {"engine": engine, "written": written}
    recipe = Recipe(**values)
    if recipe.quantize is not None and recipe.pretrained is None:
        raise ConfigError(
            "quantize applies to the weights of `pretrained`. Name a folder or a hub model there."
        )
    _take_over_the_update(recipe)
    if recipe.validation is not None:
        checked_target("validation.data", recipe.validation.data)
    return recipe


def _as_target(optimizer: dict[str, Any]) -> Target:
    """DeepSpeed's optimizer, for a config that has none."""
    arguments = {key: value for key, value in optimizer.items() if key != "type"}
    name = next((one for one in torch.optim.__all__ if fold(one) == fold(optimizer.get("type"))), None)
    if name is None or "auto" in arguments.values():
        raise ConfigError(
            f"DeepSpeed's optimizer {optimizer.get('type')} "
            + ("is not in torch" if name is None else 'has "auto" values')
            + ". Give the config an `optimizer` with a _target_."
        )
    return {"_target_": f"torch.optim.{name}", **arguments}


def _take_over_the_update(recipe: Recipe) -> None:
    """What a DeepSpeed file prescribes: the loop clips, and knows the schedule's "auto" values."""
    if (wanted := recipe.engine.get("clip_norm")) is not None:
        if wanted != "default" and recipe.clip_norm not in (None, wanted):
            raise ConfigError(
                f"clip_norm is {recipe.clip_norm}, and the engine's, which is gradient_clipping in DeepSpeed's "
                f"file, is {wanted}. Make them agree, or set one to null."
            )
        recipe.clip_norm = recipe.clip_norm or (1.0 if wanted == "default" else wanted)
        recipe.engine["clip_norm"] = None
    if schedule := recipe.engine.get("scheduler"):
        if recipe.scheduler is not None:
            raise ConfigError(
                f"DeepSpeed's file has the scheduler {schedule.get('type')}, and the config has one of its own. "
                "Choose with scheduler=null or engine.scheduler=null."
            )
        own = {
            "warmup_min_lr": 0.0,
            "warmup_max_lr": recipe.optimizer.get("lr", "auto"),
            "total_num_steps": recipe.steps,
        }
        schedule |= {key: value for key, value in own.items() if schedule.get(key) == "auto"}
        scheduled_rate(schedule, 1.0, 0)  # what it refuses is refused before any rank starts


def seed_everything(*numbers: int) -> None:
    """Seed torch, NumPy and Python from these numbers together."""
    seed = int(numpy.random.SeedSequence(numbers).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is too slow to call for every sample
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    numpy.random.seed(seed)
    random.seed(seed)


def _known_keys(config: dict[Any, Any], unresolved: Any) -> dict[str, Any]:
    """The recipe's own keys. Any other must be there for an interpolation to refer to."""
    known, variables = [key for key in option_types(Recipe) if key != "written"], referred_to(unresolved)
    values: dict[str, Any] = {}
    for key, value in config.items():
        if fold(key) in values:
            raise ConfigError(f"Key '{fold(key)}' is given in two spellings, one of them '{key}'. Keep one.")
        if fold(key) in known and not (key in variables and _is_older_variable(key, value, unresolved)):
            values[fold(key)] = value
        elif key not in variables:
            raise ConfigError(f"Unknown key '{key}'. {suggest(key, known)}")
    return values


def referred_to(unresolved: Any) -> set[str]:
    return set(re.findall(r"\$\{\W*(?:oc\.select\W*)?([\w-]+)", str(unresolved)))


def _is_older_variable(key: str, value: Any, unresolved: Any) -> bool:
    """A config from before a key existed may have a variable of that name, such as `loss_weight: 0.5`."""
    if key in ("pretrained", "lora", "quantize") and key in referred_to(unresolved.get("model")):
        return True
    if inner := {"validation": "data", "collate": "_target_"}.get(key):
        return not (isinstance(value, dict) and inner in map(fold, value))
    kinds = {
        "pretrained": str,
        "lora": dict,
        "quantize": str,
        "loss_weight": str,
        "export": bool,
        "tensorboard": bool,
        "profile": bool,
    }
    return not isinstance(value, kinds.get(key, object))
