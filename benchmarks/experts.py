"""A small Mixtral with its experts spread, beside fsdp and FSDP2: python -m benchmarks.experts"""

import argparse
import random
import statistics

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.models.mistral.modeling_mistral import MistralMLP

import shardwise
from benchmarks import measure
from benchmarks.run import table
from benchmarks.traffic import bytes_sent
from benchmarks.workloads import ADAMW

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "num_local_experts": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 256, "use_cache": False}
#: Whether each spreads the experts, and its transport. The kernel counts only what passes through sockets.
OURS = {
    "fsdp": (False, "network"),
    "fsdp, expert_parallel": (True, "network"),
    "fsdp, shared memory": (False, "auto"),
    "fsdp, expert_parallel, shared memory": (True, "auto"),
}
LABELS = ["FSDP2", *OURS]


class Listed(nn.Module):
    """The same experts as modules, which a loop calls."""

    def __init__(self, config):
        super().__init__()
        self.experts = nn.ModuleList(MistralMLP(config) for _ in range(config.num_local_experts))

    def forward(self, hidden, index, weights):
        output = torch.zeros_like(hidden)
        for number, expert in enumerate(self.experts):
            tokens, places = torch.where(index == number)
            output.index_add_(0, tokens, expert(hidden[tokens]) * weights[tokens, places, None])
        return output


def build(label, tokens, listed, device):
    """Returns a function that takes one step and gives its loss."""
    torch.manual_seed(0)
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES))
    for layer in model.model.layers if listed else ():
        layer.mlp.experts = Listed(model.config)
    generator = torch.Generator().manual_seed(dist.get_rank())
    batch = torch.randint(256, (tokens // 64, 64), generator=generator).to(device)
    if label == "FSDP2":
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh)
    optimizer, backward = torch.optim.AdamW(model.parameters(), **ADAMW), torch.Tensor.backward
    if label in OURS:
        spreads, transport = OURS[label]
        size = dist.get_world_size() if spreads else 1
        engine = shardwise.create_engine("fsdp", transport=transport, expert_parallel={"size": size})
        (model, optimizer), backward = engine.prepare(model, optimizer), engine.backward

    def step():
        backward(loss := model(batch, labels=batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def take_turns(tokens, listed, rounds):
    """By label, each round's seconds on the slowest rank and bytes sent by the mean one."""
    device = measure.start_rank()
    steps = [build(label, tokens, listed, device) for label in LABELS]
    seconds, sent, losses = torch.zeros(3, len(LABELS), measure.WARM_UP_STEPS + rounds, dtype=torch.float64)
    for turn in range(seconds.shape[1]):
        for at in random.Random(turn).sample(range(len(LABELS)), len(LABELS)):
            dist.barrier()
            before, started = bytes_sent(), measure.now(device)
            losses[at, turn] = steps[at]().item()
            seconds[at, turn] = measure.now(device) - started
            dist.barrier()
            sent[at, turn] = (bytes_sent() - before) / dist.get_world_size()
    torch.testing.assert_close(losses, losses[:1].expand_as(losses), atol=1e-2, rtol=0)
    seconds, sent = (one[:, measure.WARM_UP_STEPS :].contiguous().to(device) for one in (seconds, sent))
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    dist.all_reduce(sent)
    return (dict(zip(LABELS, one.tolist(), strict=True)) for one in (seconds, sent))


def on_rank(tokens, listed, rounds):
    seconds, sent = take_turns(tokens, listed, rounds)
    return [
        [
            label,
            tokens,
            round(1000 * statistics.median(seconds[label])),
            measure.ratio(seconds, label, "FSDP2"),
            "" if "shared" in label else statistics.median(sent[label]) / 1e6,
        ]
        for label in LABELS
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 2048], help="of one rank's batch")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--listed", action="store_true", help="a ModuleList in place of fused experts")
    arguments = parser.parse_args()
    rows = [
        row
        for tokens in arguments.tokens
        for row in shardwise.launch(on_rank, arguments.ranks, tokens, arguments.listed, arguments.rounds)
    ]
    table(["", "tokens", "ms a step", "over FSDP2", "MB sent"], rows)


if __name__ == "__main__":
    main()
