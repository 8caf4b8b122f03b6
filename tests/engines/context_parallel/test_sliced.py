"""Any operation on a sliced tensor gives what it gives on the whole, with its gradient, or is refused."""

import contextlib
import functools
import pickle

import numpy
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ConfigError, ShardwiseError
from shardwise.engines.context_parallel.sliced import Sliced
from tests.engines.context_parallel.models import Block, Decoder, assert_parity, decoders_loss, started


def like(x, *shape):
    shape = shape or x.shape
    return torch.arange(torch.Size(shape).numel(), dtype=x.dtype).view(shape).sin()


def classes(x):
    return (like(x, *x.shape[:2]) * 3).long().abs()


def attention(x, **options):
    heads = x.unflatten(2, (2, 2)).transpose(1, 2)
    result = F.scaled_dot_product_attention(heads, heads[:, :1], heads[:, 1:], enable_gqa=True, **options)
    return result.transpose(1, 2).flatten(2)


def torchs_layer(x):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True, dtype=x.dtype)
    mask = nn.Transformer.generate_square_subsequent_mask(x.size(1), dtype=x.dtype)
    return layer(x, mask, is_causal=True) + layer.self_attn(x, x, x, key_padding_mask=like(x)[..., 0])[0]


def filled(x):
    result = x.new_empty(x.shape)
    result[..., :2].copy_(x[..., 2:])
    result[..., 2:] = like(x)[0, :, 2:]
    result[:, 1:, 3:] = 0.5
    return result


def assigned(x):
    x = x * 1
    x[:, 2:4] = 3 * x[:, :2]
    x[:, -1] = x[:, 0] * 2
    x[..., 0].mul_(2)
    return x


#: Each takes and returns (rows, positions, 4).
KEEP_THE_SLICE = {
    "pointwise": lambda x: torch.where(x > like(x), 1 - x / 2, F.silu(x) ** 2).clamp(max=like(x)[0] + 1),
    "in place": lambda x: (x * 1).add_(like(x)).masked_fill_(like(x, x.size(1), 1) > 0.5, 0.0),
    "converted": lambda x: (
        x.float().double().to(like(x)).type_as(x) * 0 + x.contiguous() + x.new_ones(x.shape)
    ),
    "flattened": lambda x: torch.addmm(like(x, 4), x.reshape(-1, 4), like(x, 4, 4)).view(x.shape),
    "merged": lambda x: (x.flatten() * like(x).flatten()).view_as(x),
    "time first": lambda x: (x.transpose(0, 1).flatten(0, 1) + 1).unflatten(0, (-1, len(x))).movedim(0, 1),
    "normalised": lambda x: F.normalize(F.layer_norm(x, [4]), dim=2).softmax(-1).cumsum(0),
    "reduced": lambda x: x.sum(0) + x.max(-1).values[..., None] + x.mean((0, 2), keepdim=True) + x.max(-x),
    "dim from NumPy": lambda x: x + x.sum(numpy.int64(2))[..., None],
    "implicit einsum": lambda x: torch.einsum("...i,ij", x, like(x, 4, 4)).mH.mT,
    "joined": lambda x: torch.stack(torch.cat([x.chunk(2, -1)[1], like(x)[..., :2]], -1).unbind(0)),
    "expanded": lambda x: x[None, ..., 1:3, None].expand(3, -1, -1, -1, 2)[1].flatten(-2),
    "padded": lambda x: F.pad(x[..., 1:], (0, 1, 0, 0)),
    "picked": lambda x: torch.zeros_like(x).scatter(2, x.topk(2).indices, x.gather(2, x.argsort()[..., :2])),
    "looked up": lambda x: like(x, 4, 4)[x.argmax(-1)] * x + F.one_hot(x.argmin(2), 4),
    "scores": lambda x: (x @ x.mT).softmax(-1) @ x + torch.einsum("...id,...jd->...ij", x, x) @ like(x),
    "complex": lambda x: torch.view_as_real(
        torch.view_as_complex(x.unflatten(2, (2, 2)).clone(memory_format=torch.contiguous_format)) * 1j
    ).flatten(2),
    "causal": functools.partial(attention, is_causal=True),
    "masked": lambda x: attention(x, attn_mask=like(x, x.size(1), x.size(1)), scale=0.3),
    "unmasked": attention,
    "filled": filled,
    "repeated": lambda x: torch.cat([x, x[..., 4:]], 2).flatten(0, 1).repeat(2, 1).view(2, *x.shape)[1],
    "torch's layer": torchs_layer,
    "centred": lambda x: x - x.mean(1, keepdim=True) + x.sum() / x.numel(),
    "losses": lambda x: x * F.cross_entropy(x.mT, classes(x), ignore_index=1) + F.mse_loss(x, like(x)),
    "soft losses": lambda x: (
        x * F.cross_entropy(x.mT, x.mT.softmax(1)) + F.kl_div(x, x.softmax(2), reduction="batchmean")
    ),
}
ANY = KEEP_THE_SLICE | {
    "narrowed": lambda x: x[:, 1:] * x[:, :-1],
    "end": lambda x: x[:, -5:] + x[:, -1, None] + x[0, 2],
    "strided": lambda x: torch.cat([x[:, ::2], x[:, 1::2].flip(1)], 1),
    "scanned": lambda x: x.cumsum(1).roll(2, 1).softmax(-2) + x.amax(1, keepdim=True) + x.std(),
    "shifted": lambda x: F.pad(x, (0, 0, 1, -1)),
    "regrouped": lambda x: x.reshape(len(x), 4, -1).mT,
    "contracted": lambda x: x @ (x.mT @ x) / 9,
    "selected": lambda x: x + x[x > 0.1].sum() / (1 + len(torch.where(x > 0.1)[0])),
    "assigned": assigned,
    "compared": lambda x: x + torch.equal(x, x * (torch.arange(x.size(1)) > 0)[:, None]),
}


def stays_sliced(engine, chain, rows, length):
    torch.manual_seed(0)
    source, results = torch.randn(rows, length, 4, dtype=torch.float64, requires_grad=True), []
    for x in (engine.split_sequence(source, dim=1), source):
        for name in chain:
            x = ANY[name](x).asinh()  # or rounding errors would grow with the values
        gradient = torch.autograd.grad((x * like(x)).sum(), source)[0]
        results.append((pickle.loads(pickle.dumps(x.detach())), gradient, isinstance(x, Sliced)))
    torch.testing.assert_close(results[0][:2], results[1][:2], msg=lambda text: f"{chain}: {text}")
    return results[0][2]


def compare(cases, size):
    """The chains whose results are whole."""
    with started("ddp", size) as engine:
        return [case[0] for case in cases if not stays_sliced(engine, *case)]


def test_operations_that_treat_each_position_by_itself_keep_the_slice(ranks):
    assert ranks(2).run(compare, [([name], 3, 11) for name in KEEP_THE_SLICE], 2) == [[], []]


CASES = st.tuples(
    st.lists(st.sampled_from(sorted(ANY)), min_size=3, max_size=5), st.integers(1, 4), st.integers(6, 14)
)


@settings(max_examples=4, phases=[Phase.generate])  # a failure names its chain
@given(st.lists(CASES, min_size=12, max_size=12))
def test_any_chain_of_operations_gives_the_whole_tensors_result(ranks, cases):
    ranks(3).run(compare, cases, 3)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3 / 9

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] ** 2 / 3


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin().cumsum(1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.flip(1).cumsum(1).flip(1) * ctx.saved_tensors[0].cos()


class ScanWithoutContext(torch.autograd.Function):
    forward = staticmethod(lambda x: x.cumsum(1))
    setup_context = staticmethod(lambda *_: None)


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.double().mean(1, keepdim=True).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(1, keepdim=True)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize("recomputes", [False, True])
def test_autograd_functions_train_whether_they_mix_positions_or_not(ranks, recomputes):
    def functions(x):
        return x + Centre.apply(x) + Scan.apply(Cube.apply(x)) / 9

    def make():
        return Decoder(lambda: Applying(functions))

    options = {"activation_checkpointing": [Applying] if recomputes else False}
    assert_parity(ranks(2), "ddp", 2, make, decoders_loss, options=options)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_of_the_users_own_trains(ranks, is_reentrant):
    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=is_reentrant)

    assert_parity(ranks(2), "ddp", 2, lambda: Decoder(Checkpointed), decoders_loss)


def write_through_a_view(x):
    x[:, 0].zero_()
    return x.sum()


def write_under_a_view(x):
    first = x[:, 0]
    return first + x.mul_(2).sum()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (ScanWithoutContext.apply, "ScanWithoutContext mixes the positions"),
        (write_through_a_view, "is a copy under context_parallel"),
        (write_under_a_view, "is a copy under context_parallel"),
        (lambda x: torch.autograd.grad(x.sum(), x), "A gradient with respect to a sliced sequence"),
        (lambda x: x + torch.ones(2, 4, 3), "all tensors show their whole shape"),
    ],
)
def test_what_cannot_be_right_is_refused(ranks, function, message):
    def job():
        with started("ddp", 2) as engine, pytest.raises(ShardwiseError, match=message):
            function(engine.split_sequence(torch.ones(2, 8, 3, requires_grad=True), dim=1) * 2)

    ranks(2).run(job)


def test_ranks_of_a_group_with_different_batches_are_refused(ranks):
    def job():
        with (
            started("ddp", 2) as engine,
            pytest.raises(ShardwiseError, match="were given different batches"),
        ):
            engine.split_sequence(torch.full((2, 8), engine.rank), dim=1)

    ranks(2).run(job)


def test_the_user_is_told_where_no_memory_is_saved(ranks):
    def job():
        with started("ddp", 2) as engine:
            with pytest.warns(UserWarning, match="no sequence to cut"):
                engine.prepare(nn.Linear(3, 3))(torch.ones(2, 8, 3))
            with pytest.warns(UserWarning, match="'cumsum' is not known"):
                engine.split_sequence(torch.ones(1, 8, 2**20, requires_grad=True), dim=1).cumsum(1)

    ranks(2).run(job)


def test_any_models_token_ids_are_cut(ranks):
    def job():
        with started("ddp", 2) as engine:
            return repr(engine.prepare(Decoder())(torch.ones(2, 8).long()))

    assert ranks(2).run(job)[0].startswith("Sliced(positions 0:2 and 6:8 of 8 in dim 1")


def test_without_the_option_a_sequence_stays_as_it_is():
    with shardwise.create_engine("single") as engine:
        assert engine.split_sequence(ids := torch.ones(2, 8), dim=1) is ids


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fsdp", {"compile": True}, "does not compose with compile"),
        ("ddp", {"tensor_parallel": {"size": 2}}, "does not compose with tensor_parallel"),
        ("pipeline", {}, "context_parallel"),
        ("single", {}, "context_parallel"),
    ],
)
def test_options_that_do_not_compose_are_refused(name, options, message):
    with pytest.raises(ConfigError, match=message):
        shardwise.create_engine(name, context_parallel={"size": 2}, **options)


def test_code_that_would_take_a_slice_for_the_whole_is_refused_at_prepare(ranks):
    def job():
        with started("ddp", 2) as engine, pytest.raises(ConfigError, match="'mix' is compiled or scripted"):
            engine.prepare(Decoder(lambda: torch.jit.script(nn.Linear(12, 12))))
        with contextlib.suppress(ModuleNotFoundError), started("ddp", 2) as engine:
            from tests.engines.context_parallel.models import language_model

            with pytest.raises(ConfigError, match="attn_implementation='sdpa'"):
                engine.prepare(language_model("llama", attn_implementation="flex_attention"))

    ranks(2).run(job)
