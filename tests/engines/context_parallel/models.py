"""Tiny language models, their batches, and one training run that an engine and plain PyTorch can both make."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn

import shardwise
from tests.engines.conformance.harness import Plain, sgd

VOCABULARY = 41
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SIZES | {"num_key_value_heads": 1, "head_dim": 8}
_NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)

ARCHITECTURES = {
    "llama": ("llama", _GROUPED),
    "gpt2": ("gpt2", {"n_embd": 24, "n_layer": 2, "n_head": 3, **_NO_DROPOUT}),
    "mistral": ("mistral", _GROUPED | {"num_key_value_heads": 2, "sliding_window": 5}),
    "gemma2": ("gemma2", _GROUPED | {"sliding_window": 4, "attn_implementation": "eager"}),
    "opt": ("opt", _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0}),
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "mixtral": ("mixtral", _GROUPED | {"num_local_experts": 4, "output_router_logits": True}),
    "mamba": ("mamba", {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}),
    "lfm2": ("lfm2", _GROUPED | {"layer_types": ["conv", "full_attention"]}),
}


def language_model(architecture, **changes):
    import transformers

    kind, settings = ARCHITECTURES.get(architecture, (architecture, _GROUPED))
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **tokens | settings | {"initializer_range": 0.1} | changes
    )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def batch(kind, seed, ranks, length=19):
    """Two rows for each of `ranks`, which are data ranks."""
    parts = [_rows(kind, 100 * seed + rank, length) for rank in ranks]
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def _rows(kind, seed, length):
    ids = torch.randint(3, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(seed))
    rows, places = {"input_ids": ids, "labels": ids.clone()}, torch.arange(length).expand(2, -1)
    if kind == "padded":
        rows["attention_mask"] = torch.stack([places[0] < length - 3 - seed % 7, places[0] >= 4]).long()
        rows["labels"][(rows["attention_mask"] == 0) | (places == 4)] = -100
    elif kind == "packed":
        rows["position_ids"] = torch.stack([places[0] % 7, places[0] % (11 + seed % 3)])
        rows["labels"][rows["position_ids"] == 0] = -100
    elif kind == "one answer":
        rows["labels"][:, : -1 - seed % 2] = -100
    return rows


def models_loss(model, inputs, engine):
    return model(**inputs, use_cache=None if "position_ids" not in inputs else False).loss


class Decoder(nn.Module):
    """Written for one process, without transformers. `mix` runs between its blocks."""

    def __init__(self, mix=None):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 12), nn.Embedding(64, 12)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.mix, self.head = mix() if mix else nn.Identity(), nn.Linear(12, VOCABULARY)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.blocks[1](self.mix(self.blocks[0](x))))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(12), nn.Linear(12, 36), nn.Linear(12, 12)

    def forward(self, x):
        rows, length, width = x.shape
        q, k, v = self.qkv(self.norm(x)).view(rows, length, 3, 3, 4).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + F.gelu(self.out(attended.transpose(1, 2).reshape(rows, length, width)))


def decoders_loss(model, inputs, engine):
    ids = engine.split_sequence(inputs["input_ids"], dim=1)
    labels = engine.split_sequence(inputs["labels"], dim=1)
    return F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Alone(Plain):
    def split_sequence(self, tensor, dim):
        return tensor

    def accumulate(self, microbatches):
        yield {key: torch.cat([one[key] for one in microbatches]) for key in microbatches[0]}


def train(engine, ranks, make, loss=models_loss, kind="plain", steps=2, microbatches=1, length=19):
    model = make()
    model, optimizer = engine.prepare(model, sgd([one for one in model.parameters() if one.requires_grad]))
    for step in range(steps):
        parts = [batch(kind, step * microbatches + at, ranks, length) for at in range(microbatches)]
        for inputs in engine.accumulate(parts) if microbatches > 1 else parts:
            with engine.autocast():
                value = loss(model, {key: one.to(engine.device) for key, one in inputs.items()}, engine)
            engine.backward(value)
        engine.clip_grad_norm(optimizer, 1.0)
        engine.step(optimizer)
        engine.zero_grad(optimizer)
    return engine.full_state_dict(model)


@contextlib.contextmanager
def started(name, size, **options):
    options = {"device": "cpu", "timeout": 30} | options
    with shardwise.create_engine(name, context_parallel={"size": size}, **options) as engine:
        yield engine


def assert_parity(pool, name, size, *args, options=None, script=train, atol=2e-6, **kwargs):
    """The reference runs on rank 0, which has imported all that it needs."""

    def job():
        with started(name, size, **options or {}) as engine:
            assert engine.data_world_size == engine.world_size // size
            result = script(engine, [engine.data_rank], *args, **kwargs)
            rank, device, ranks = engine.rank, engine.device, range(engine.data_world_size)
        if rank == 0:
            expected = script(Alone(device), ranks, *args, **kwargs)
            torch.testing.assert_close(result, expected, atol=atol, rtol=1e-5)

    pool.run(job)
