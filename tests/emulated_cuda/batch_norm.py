"""The kernels of a BatchNorm across ranks, which torch has for CUDA alone."""

import torch

KERNELS = torch.library.Library("aten", "IMPL", "CUDA")


def kernel(function):
    KERNELS.impl(function.__name__, function)


def _wide(tensor):
    """Channels last, and in the dtype in which the kernels add up."""
    return tensor.movedim(1, -1).to(torch.promote_types(tensor.dtype, torch.float32))


def _like(values, tensor):
    return torch.empty_like(tensor).copy_(values.movedim(-1, 1))


@kernel
def batch_norm_stats(input, eps):
    variance, mean = torch.var_mean(_wide(input).flatten(0, -2), 0, correction=0)
    return mean, (variance + eps).rsqrt()


@kernel
def batch_norm_elemt(input, weight, bias, mean, invstd, eps):
    scaled = (_wide(input) - mean) * (invstd if weight is None else invstd * weight)
    return _like(scaled if bias is None else scaled + bias, input)


@kernel
def batch_norm_backward_reduce(gradient, input, mean, invstd, weight, for_input, for_weight, for_bias):
    rows, centred = _wide(gradient).flatten(0, -2), _wide(input).flatten(0, -2) - mean
    total, moment = rows.sum(0), (rows * centred).sum(0)
    wanted = for_input, for_input, for_weight, for_bias
    results = total, moment, moment * invstd, total.clone()
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True))


@kernel
def batch_norm_backward_elemt(gradient, input, mean, invstd, weight, total, moment, counts):
    assert counts.dtype == torch.int32
    through_statistics = (total + (_wide(input) - mean) * moment * invstd.square()) / counts.sum()
    return _like(
        (_wide(gradient) - through_statistics) * (invstd if weight is None else invstd * weight), input
    )
