"""Between a folder's keys and a model's, by transformers' own mapping. Only its models import it.

The library converts a whole state_dict at once. Here each group of keys that belong together is converted
alone, so that one group is in memory at a time. All of transformers' private names that the engine uses are
in this module.
"""

import copy
import dataclasses
import functools
import importlib.util
import inspect
import re
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from shardwise.engines.modules.adapters import is_transformers_model

ReadTensor = Callable[[str], Tensor]


@dataclasses.dataclass
class Conversion:
    """Some keys on one side, and the function that reads them and returns the other side's tensors."""

    sources: list[str]
    apply: Callable[[ReadTensor], dict[str, Tensor]]


@dataclasses.dataclass
class Reading:
    conversions: list[Conversion]
    #: The folder's keys that lead to none of the model's.
    unused: list[str]
    #: Call it after the load, so that a save gives the folder's keys back.
    remember: Callable[[], None] = lambda: None


def renaming(key: str, target: str) -> Conversion:
    return Conversion([key], lambda read: {target: read(key)})


def into_model(model: Any, keys: Iterable[str], state: dict[str, Tensor]) -> Reading:
    """How `from_pretrained` would fill `state`, the model's own keys, from a folder's `keys`."""
    if not is_transformers_model(model):
        keys = list(keys)
        return Reading([renaming(k, k) for k in keys if k in state], [k for k in keys if k not in state])
    if _only_renames():
        return _renamed_into(model, list(keys), state)
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings, converters = _by_kind(transforms)
    groups, unused = _KeyGroups(model, converters, lambda key: key), []
    for key in sorted(keys, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if target not in state and key in state:  # the folder has the model's own keys
            target, pattern = key, None
        if target in state:
            groups.add(key, target, pattern)
        else:
            unused.append(key)
    used = [transform for transform in transforms if getattr(transform, "was_used", lambda: True)()]
    return Reading(groups.conversions(), unused, lambda: setattr(model, "_weight_conversions", used))


def out_of_model(model: Any, keys: Iterable[str]) -> list[Conversion]:
    """How `save_pretrained` would name and split the model's `keys`."""
    if not is_transformers_model(model) or _only_renames():
        return [renaming(key, key) for key in keys]
    from transformers import core_model_loading as library
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = getattr(model, "_weight_conversions", None)
    if transforms is None:  # no folder was read, so none had a prefix to give back
        transforms = get_model_conversion_mapping(model, add_legacy=False)
        transforms = [transform for transform in transforms if type(transform).__name__ != "PrefixChange"]
    renamings, converters = _by_kind([transform.reverse_transform() for transform in reversed(transforms)])
    # Until transformers split the two steps, it renamed a converter's target before the converter ran.
    is_split = hasattr(library, "apply_converters")
    groups = _KeyGroups(
        model, converters, lambda key: library.apply_renamings(key, renamings) if is_split else key
    )
    takes_reverse = "reverse" in inspect.signature(library.rename_source_key).parameters
    order: dict[str, Any] = {"reverse": True} if takes_reverse else {}
    for key in sorted(keys, key=library.dot_natural_key):
        target, pattern = library.apply_converters(key, converters) if is_split else (key, None)
        if pattern is None:
            target, pattern = library.rename_source_key(key, renamings, converters, **order)
        groups.add(key, target, pattern)
    return groups.conversions()


def without_expected(model: Any, unfilled: list[str], unused: list[str]) -> tuple[list[str], list[str]]:
    """Without the keys that the model knows a folder to lack or to have, such as old attention masks."""
    if not is_transformers_model(model):
        return unfilled, unused
    if _only_renames():
        return model._adjust_missing_and_unexpected_keys(unfilled, unused, False)
    left = types.SimpleNamespace(missing_keys=set(unfilled), unexpected_keys=set(unused))
    model._adjust_missing_and_unexpected_keys(left)
    return [k for k in unfilled if k in left.missing_keys], [k for k in unused if k in left.unexpected_keys]


def keys_to_save(model: Any, state: Mapping[str, Any]) -> list[str]:
    """Without those that `from_pretrained` restores by tying. A tie that the config does not know is cut."""
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    is_old = is_transformers_model(model) and _only_renames()
    if is_old and model.config.get_text_config().tie_word_embeddings:
        marked = {key for key in state if any(re.search(one, key) for one in model._tied_weights_keys or ())}
        firsts = {id(state[key]): key for key in state if key not in marked}
        tied = {key: firsts.get(id(state[key]), "") for key in marked}
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return [k for k, value in state.items() if k not in ignored and state.get(tied.get(k, "")) is not value]


class _KeyGroups:
    def __init__(self, model: Any, converters: list[Any], rename: Callable[[str], str]) -> None:
        self._model, self._rename = model, rename
        self._converters = {pattern: one for one in converters for pattern in one.source_patterns}
        self._renamed: list[Conversion] = []
        #: By the first target's name: each source's key, and the pattern that matched it.
        self._converted: dict[str, dict[str, str]] = {}

    def add(self, key: str, target: str, pattern: str | None) -> None:
        if pattern is None:
            self._renamed.append(renaming(key, target))
        else:
            self._converted.setdefault(target, {})[key] = pattern

    def conversions(self) -> list[Conversion]:
        return self._renamed + [
            Conversion(list(patterns), functools.partial(self._convert, target, patterns))
            for target, patterns in self._converted.items()
        ]

    def _convert(self, target: str, patterns: dict[str, str], read: ReadTensor) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converters[next(iter(patterns.values()))])
        for key, pattern in patterns.items():
            converter.add_tensor(target, key, pattern, functools.partial(read, key))
        made = converter.convert(target, model=self._model, config=self._model.config)
        return {self._rename(k): value[0] if isinstance(value, list) else value for k, value in made.items()}


def _only_renames() -> bool:
    """As transformers 4 does. It reads a model's own keys back, too."""
    return importlib.util.find_spec("transformers.core_model_loading") is None


def _renamed_into(model: Any, keys: list[str], state: dict[str, Tensor]) -> Reading:
    there, here = (
        any(key.startswith(f"{model.base_model_prefix}.") for key in side) for side in (keys, state)
    )
    mapping = model._checkpoint_conversion_mapping or None
    targets = model._get_key_renaming_mapping(keys, mapping, there and not here, here and not there)
    targets = {key: targets[key] if targets.get(key) in state else key for key in keys}
    used = [renaming(key, target) for key, target in targets.items() if target in state]
    return Reading(used, [key for key, target in targets.items() if target not in state])


def _by_kind(transforms: list[Any]) -> tuple[list[Any], list[Any]]:
    from transformers.core_model_loading import WeightConverter

    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    return [transform for transform in transforms if not isinstance(transform, WeightConverter)], converters
