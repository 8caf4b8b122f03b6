"""bitsandbytes' frozen 4- and 8-bit layers. Nobody holds one before it is imported, so nothing here imports it.

Such a layer's `weight` holds *codes*, and beside it lie *scales*, one for each block or row, which are no parameter
of the model. A layout treats both as frozen weights whose bits must stay as they are. They are gathered whole before
any kernel reads them, so a shard may end inside a block. What else the layer keeps is small, and stays on every rank.
"""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.overrides import ForwardOverride
from shardwise.engines.modules.replaced import current, swap_in
from shardwise.engines.ranks.world import World

#: Double quantization gives so many scales a scale of their own.
_NESTED_BLOCK = 256
#: The attribute that lets an evaluation repack a 4-bit layer.
_REPACKS = "support_avx512bf16_for_cpu"


def is_quantized(tensor: object) -> bool:
    """Whether it holds codes or scales, which no cast may touch even if they are stored as floats."""
    marks = getattr(tensor, "__dict__", {})
    return "quant_state" in marks or marks.get("has_fp16_weights") is False or "is_scales" in marks


def is_layer(module: nn.Module) -> bool:
    table = compat.own_parameters(module)  # a scripted module's has no `get`
    return "weight" in table and is_quantized(table["weight"])


def layers(model: nn.Module) -> dict[Any, str]:
    """The quantized modules, with their paths."""
    return {module: compat.plain_key(path) for path, module in model.named_modules() if is_layer(module)}


def scales(layer: Any) -> Any:
    """None until the layer has been quantized."""
    held = (vars(holder).get(name) for holder, name in _places_of_scales(layer))
    if (found := next((one for one in held if one is not None), None)) is not None:
        vars(found)["is_scales"] = True
    return current(found)


def scales_in(module: nn.Module) -> list[Any]:
    """Those of this one module, which need not be quantized."""
    return [] if not is_layer(module) or (found := scales(module)) is None else [found]


def tables_of_scales(model: nn.Module) -> list[dict[str, Any]]:
    """The attributes of each object that holds a layer's scales."""
    return [vars(holder) for layer in layers(model) for holder, _ in _places_of_scales(layer)]


def tensors(layer: Any) -> dict[str, Tensor]:
    """What the layer's state_dict has beside its parameters and its `notes_key`, as the layer holds it."""
    if (state := _state_of(layer.weight)) is None:
        return {} if (found := scales(layer)) is None else {"SCB": found}
    own = {"weight.absmax": scales(layer), "weight.quant_map": state.code}
    if state.nested:
        own |= {"weight.nested_absmax": state.state2.absmax, "weight.nested_quant_map": state.state2.code}
    return own


def notes_key(layer: Any) -> str:
    """Of the bytes in which the layer's state_dict has its settings. Their number varies."""
    state = _state_of(layer.weight)
    return "weight_format" if state is None else f"weight.quant_state.bitsandbytes__{state.quant_type}"


def from_notes(layer: Any, notes: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The layer's tensors whose values are in there, each with those values."""
    if (state := _state_of(layer.weight)) is None or not state.nested:
        return []
    offset = _library().utils.unpack_tensor_to_dict(notes)["nested_offset"]
    return [(state.offset, torch.tensor(offset, dtype=torch.float32))]


def dense_shape(layer: Any) -> torch.Size:
    """That of the weight in a folder which is not quantized."""
    state = _state_of(layer.weight)
    shape = layer.weight.shape if state is None else state.shape
    return torch.Size(reversed(shape) if _is_transposed(layer) else shape)


def from_dense(layer: Any, dense: Tensor, device: torch.device) -> tuple[list[tuple[Tensor, Tensor]], Any]:
    """Quantize as `from_pretrained` does. Returns each tensor of the layer with its values, and their `decode`."""
    functional, weight, state = _library().functional, layer.weight, _state_of(layer.weight)
    dtype = vars(layer).get("dense_dtype", dense.dtype) if state is None else state.dtype
    dense = (dense.T if _is_transposed(layer) else dense).to(device, dtype).contiguous()
    if state is None:
        codes, rows, _ = functional.int8_vectorwise_quant(dense.half())
        pairs = [(weight, codes), (scales(layer), rows)]
        return pairs, lambda: functional.int8_vectorwise_dequant(codes, rows)
    codes, made = _quantize_4bit(weight, dense)
    pairs = [(weight, codes), (scales(layer), made.absmax)]
    if state.nested:
        pairs += [(state.state2.absmax, made.state2.absmax), (state.offset, made.offset)]
    return pairs, lambda: functional.dequantize_4bit(codes, made)


def dense_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """That of a whole model, as if it were not quantized."""
    state = model.state_dict()
    for layer, path in layers(model).items():
        functional, weight = _library().functional, layer.weight
        if _state_of(weight) is None:
            dense = functional.int8_vectorwise_dequant(weight.data, scales(layer))
        else:
            dense = functional.dequantize_4bit(weight.data, weight.quant_state)
        state[f"{path}.weight"] = dense.T if _is_transposed(layer) else dense
        for key in (*tensors(layer), notes_key(layer)):
            del state[f"{path}.{key}"]
    return state


def outline(layer: Any) -> None:
    """Give a layer on the meta device the tensors that quantizing would, with their shapes and no values."""
    weight, shape = layer.weight, layer.weight.shape
    if "quant_state" not in vars(weight):
        vars(layer).update({"dense_dtype": weight.dtype} if weight.is_floating_point() else {})
        weight.data, weight.SCB = weight.data.to(torch.int8), _meta(shape[0], torch.float32)
        return
    with torch.device("cpu"):
        codes, state = _quantize_4bit(weight, torch.ones(weight.blocksize, dtype=weight.dtype))
    blocks = -(-shape.numel() // weight.blocksize)
    state.shape, state.absmax = shape, _meta(blocks, state.absmax.dtype)
    if state.nested:
        state.state2.absmax = _meta(-(-blocks // _NESTED_BLOCK), torch.float32)
    weight.data = _meta(-(-shape.numel() // (2 * codes.itemsize)), codes.dtype).unsqueeze(1)
    weight.quant_state, weight.bnb_quantized, layer.quant_state = state, True, state


def refuse_other_kinds(model: nn.Module) -> None:
    """torchao's quantized weights are tensor subclasses that can be neither sent nor cut."""
    for name, parameter in model.named_parameters():
        if type(parameter).__module__.startswith(("torchao.quantization", "torchao.dtypes")):
            raise ShardwiseError(
                f"'{name}' is a {type(parameter).__name__} of torchao, which cannot be spread over ranks. "
                "Quantize the model with bitsandbytes."
            )


def take_over(model: nn.Module, device: torch.device) -> None:
    """Before the model is laid out. bitsandbytes moves and changes these tensors on first use, so settle them."""
    table = None
    for layer, path in layers(model).items():
        if scales(layer) is None:
            outline(layer) if layer.weight.is_meta else layer.weight.to(device)
        if (state := _state_of(layer.weight)) is not None:
            _unpack(layer, state)
        if state is not None and state.nested:  # the same kilobyte in every layer
            is_same = table is not None and table.equal(state.state2.code.to(table.device))
            table = state.state2.code = table if is_same else state.state2.code
        if type(found := scales(layer)) is Tensor:
            _set_scales(layer, nn.Parameter(found, requires_grad=False))
        if state is None:
            layer.weight.CB = None
            vars(vars(layer).get("state", layer.weight))["CB"] = None
        _QuantizedForward(layer, path)


def place(module: nn.Module, world: World) -> nn.Module:
    """If it is quantized, give it rank 0's scales on this rank's device, or memory if it has none."""
    if not is_layer(module):
        return module
    layer: Any = module
    state, is_empty = _state_of(layer.weight), layer.weight.is_meta
    others = [*tensors(layer).values(), *([state.offset] if state is not None and state.nested else [])]
    for tensor in (*layer.parameters(recurse=False), *others):
        if tensor.is_meta:
            swap_in(tensor, torch.zeros_like(tensor, device=world.device))
    for tensor in others:
        tensor.data = tensor.data.to(world.device)
    if is_empty:
        _float_scales(layer).data.fill_(torch.nan)
    else:
        world.collectives().broadcast_(others)
    return module


def give_back(model: nn.Module, device: torch.device | None = None) -> None:
    """Once the model is whole again, make its layers what bitsandbytes expects."""
    for layer in layers(model):
        weight = as_codes(layer.weight)
        _set_scales(layer, scales(layer).data.to(device))
        if (state := _state_of(weight)) is None:
            weight.CB = weight.data
        else:
            state.to(device)


def as_codes(weight: Any) -> Any:
    """Give a plain parameter with the marks of codes their class, by which PEFT knows them."""
    if is_quantized(weight) and "is_scales" not in vars(weight):
        weight.__class__ = (
            _library().nn.Params4bit if "quant_state" in vars(weight) else _library().nn.Int8Params
        )
    return weight


class _QuantizedForward(ForwardOverride):
    """Each call gets a state of its own, with the scales as they are gathered for it and for its backward.

    So what bitsandbytes writes to a layer in forward, such as a cast bias or repacked codes, does not last.
    """

    def __init__(self, layer: nn.Module, path: str) -> None:
        super().__init__(layer)
        self._path, self._awaits_load = path, layer.weight.is_meta

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self.module
        if self._awaits_load and _float_scales(layer).isnan().any():
            raise ShardwiseError(
                f"'{self._path}' was quantized on the meta device, and has no weights yet. Fill it with "
                "engine.load(folder, model=model)."
            )
        self._awaits_load = False
        changes = list(self._changes(x))
        before = [(table, name, table[name]) for table, name, _ in changes]
        try:
            for table, name, value in changes:
                table[name] = value
            return self.__wrapped__(x, *args, **kwargs)
        finally:
            for table, name, value in before:
                table[name] = value

    def _changes(self, x: Tensor) -> Iterator[tuple[dict[str, Any], str, Any]]:
        layer: Any = self.module
        weight, own = layer.weight, vars(layer)
        if (state := copy.copy(_state_of(weight))) is not None:
            state.absmax = scales(layer)[:]
            yield vars(weight), "quant_state", state
        elif (state := copy.copy(own.get("state"))) is not None:
            state.CB, state.SCB = weight.data, scales(layer)[:]
            yield own, "state", state
            yield vars(weight), "CB", None
        if own.get(_REPACKS):
            yield own, _REPACKS, False
        if (bias := getattr(layer, "bias", None)) is not None:
            yield compat.own_parameters(layer), "bias", bias.to(own.get("compute_dtype") or x.dtype)


def forbid_repacking(model: nn.Module) -> None:
    """For a model outside any engine, so that it evaluates with the kernel that it would use in one."""
    for layer in layers(model):
        vars(layer)[_REPACKS] = False


def _unpack(layer: Any, state: Any) -> None:
    """An evaluation on a CPU with AVX512-BF16 repacks the layer for a kernel that has no backward."""
    if getattr(state, "packing_format_for_cpu", False):
        layer.state_dict()  # which undoes it, but leaves scales that are not nested transposed and in bf16
    if state.absmax.ndim == 2:
        state.absmax = state.absmax.T.flatten().float()


def _library() -> Any:
    return sys.modules["bitsandbytes"]


def _state_of(weight: Tensor) -> Any:
    """Only codes of 4 bits have one."""
    return vars(weight).get("quant_state")


def _places_of_scales(layer: Any) -> list[tuple[Any, str]]:
    if (state := _state_of(layer.weight)) is not None:
        return [(state, "absmax")]
    return [(holder, "SCB") for holder in (vars(layer).get("state"), layer.weight) if holder is not None]


def _set_scales(layer: Any, values: Tensor) -> None:
    for holder, name in _places_of_scales(layer):
        setattr(holder, name, values)


def _float_scales(layer: Any) -> Tensor:
    state = _state_of(layer.weight)
    return state.state2.absmax if state is not None and state.nested else scales(layer)


def _is_transposed(layer: Any) -> bool:
    """transformers makes a Linear of GPT-2's Conv1D."""
    return getattr(vars(layer).get("source_cls"), "__name__", None) == "Conv1D"


def _quantize_4bit(like: Any, dense: Tensor) -> tuple[Tensor, Any]:
    names = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
    return _library().functional.quantize_4bit(dense, **{name: getattr(like, name) for name in names})


def _meta(length: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(length, dtype=dtype, device="meta")
