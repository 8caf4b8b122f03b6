"""Models as people write or download them are neither refused nor weighed wrongly."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.engines.batch.programs import loaded_batches, own_batches, state_of


def tokens(x):
    return (x.abs() * 5).long().clamp(max=14) + 1


class Program(nn.Module):
    """Its forward gives the loss."""

    def __init__(self, step, **modules):
        super().__init__()
        self.step = step
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x, y):
        return self.step(self, x, y)


def autoencoder(self, x, y):
    mean, log_variance = self.encode(x).chunk(2, 1)
    divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
    return (F.mse_loss(self.decode(mean + y[:, :3]), x, reduction="sum") + divergence) / x.size(0)


def critic(self, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
    return self.net(x).mean() + (slope.norm(2, dim=1) - 1).square().mean()


def encoder(self, x, y):
    padding = torch.arange(7) > tokens(x)[:, :1].clamp(max=6)
    states = self.layers(self.embed(tokens(x)).transpose(0, 1), src_key_padding_mask=padding).transpose(0, 1)
    pooled = (states * ~padding[..., None]).sum(1) / (~padding).sum(1, keepdim=True)
    return F.mse_loss(self.head(pooled), y)


def tagger(self, x, y):
    lengths = tokens(x)[:, 0].clamp(max=7)
    packed = nn.utils.rnn.pack_padded_sequence(x[..., None], lengths, batch_first=True, enforce_sorted=False)
    states, (last, _) = self.rnn(packed)
    states, _ = nn.utils.rnn.pad_packed_sequence(states, batch_first=True, total_length=7)
    mask = torch.arange(7) < lengths[:, None]
    return (states.square().sum(-1) * mask).sum() / lengths.sum() + F.mse_loss(last.mean(0), y)


def unrolled(self, x, y):
    state, loss = torch.zeros(len(x), 5), 0
    for column in x.T:
        state = self.cell(column[:, None], state)
        loss = loss + F.mse_loss(state, y)
    return loss / 7


def segmenter(self, x, y):
    image = (x[:, None, :, None] * x[:, None, None, :]).contiguous(memory_format=torch.channels_last)
    out, target = F.interpolate(self.net(image), size=7).sigmoid(), (image > 0).float().expand(-1, 2, -1, -1)
    overlap = (out * target).sum((0, 2, 3)) / (out + target).sum((0, 2, 3))
    return F.binary_cross_entropy(out, target) - overlap.mean()


def detector(self, x, y):
    out, found = self.net(x), y > 0.8
    focal = (F.binary_cross_entropy_with_logits(out, found.float(), reduction="none") * out.sigmoid()).sum()
    return (focal + F.smooth_l1_loss(out[found], y[found], reduction="sum")) / max(1, found.sum().item())


def policy(self, x, y):
    distribution = torch.distributions.Normal(self.net(x), torch.ones(5))
    ratio = (distribution.log_prob(y).sum(-1) / 10).exp()
    advantage = (y[:, 0] - y[:, 0].mean()) / (y[:, 0].std() + 0.1)
    clipped = torch.min(ratio * advantage, ratio.clamp(0.4, 0.5) * advantage)
    return -clipped.mean() - 0.01 * distribution.entropy().mean()


def graphs(self, x, y):
    nodes, owner = self.net(x.reshape(-1, 1)), torch.arange(len(x)).repeat_interleave(7)
    return F.mse_loss(torch.zeros(len(x), 5).index_add(0, owner, nodes.tanh()) / 7, y)


def tasks(self, x, y):
    out = self.net(x)
    losses = torch.stack([F.mse_loss(out, y), F.cross_entropy(out, y.argmax(1)), out.abs().mean()])
    return (losses * self.weights.weight[0].softmax(0)).sum()


def encoder_layers():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0), 2, enable_nested_tensor=False)


PROGRAMS = {
    autoencoder: lambda: {"encode": nn.Linear(7, 6), "decode": nn.Linear(3, 7)},
    critic: lambda: {"net": nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 1))},
    encoder: lambda: {"embed": nn.Embedding(16, 8), "layers": encoder_layers(), "head": nn.Linear(8, 5)},
    tagger: lambda: {"rnn": nn.LSTM(1, 5, 2, batch_first=True)},
    unrolled: lambda: {"cell": nn.GRUCell(1, 5)},
    segmenter: lambda: {
        "net": nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Conv2d(3, 2, 3), nn.GroupNorm(1, 2))
    },
    detector: lambda: {"net": nn.Linear(7, 5)},
    policy: lambda: {"net": nn.Linear(7, 5)},
    graphs: lambda: {"net": nn.Linear(1, 5)},
    tasks: lambda: {"net": nn.Linear(7, 5), "weights": nn.Linear(3, 1, bias=False)},
}


def trained(run, model, batches, loss):
    model, optimizer = run.prepared(model)
    for x, y in batches(run):
        loss(model, x, y).backward()
        run.step(optimizer)
    return state_of(run, model)


@pytest.mark.parametrize("batches", [own_batches, loaded_batches])
@pytest.mark.parametrize("step", PROGRAMS, ids=lambda step: step.__name__)
def test_a_program_equals_one_process(three, step, batches):
    def script(run):
        return trained(run, Program(step, **PROGRAMS[step]()), batches, lambda model, x, y: model(x, y))

    three.assert_parity(script, 2e-5)


SMALL = {
    "vocab_size": 16,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
ROUTED = {
    "num_key_value_heads": 2,
    "num_local_experts": 3,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
}
ARCHITECTURES = {
    "BertForMaskedLM": SMALL | NO_DROPOUT,
    "MixtralForCausalLM": SMALL | ROUTED,
    "T5ForConditionalGeneration": {
        **{"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
        **{"dropout_rate": 0.0, "decoder_start_token_id": 0},
    },
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_transformers_model_with_padding_equals_one_process(three, name):
    pytest.importorskip("transformers")

    def loss(model, x, y):
        mask = torch.arange(7) <= tokens(x)[:, :1]
        return model(
            input_ids=tokens(x), attention_mask=mask.long(), labels=tokens(-x + 1).where(mask, -100)
        ).loss

    def script(run):
        import transformers

        kind = getattr(transformers, name)
        return trained(run, kind(kind.config_class(**ARCHITECTURES[name])), loaded_batches, loss)

    three.assert_parity(script, 2e-5)
