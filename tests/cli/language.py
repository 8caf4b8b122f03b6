"""A language model's task, with sequences of different lengths, and its result in one plain process."""

import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from shardwise.cli.batches import batch_loader
from shardwise.cli.recipe import read_recipe
from shardwise.demo import pad

JOB = str(Path(__file__).with_name("language.yaml"))
WORDS = 13


def sentences(count, seed):
    """Some have one word, and so nothing to predict."""
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(WORDS, (1 + 7 * at % 9,), generator=generator).tolist() for at in range(count)]
    return [{"input_ids": row, "labels": row} for row in rows]


def stream(count, seed):
    yield from sentences(count, seed)


def stream_of_this_rank(count, seed):
    return stream(count, seed + int(os.environ["RANK"]))


def pairs(samples):
    batch = pad(samples)
    return batch["input_ids"], batch["labels"]


def labelled_twice(samples):
    batch = pad(samples)
    return batch, batch["labels"].clone()


def loss_of(output, labels):
    return output["loss"]


def next_word_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def layers():
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(nn.Embedding(WORDS, 8), *blocks, nn.Linear(8, WORDS))


class Model(nn.Module):
    """As Hugging Face's, it shifts the labels and returns its loss."""

    def __init__(self, most_rows=None):
        super().__init__()
        self.layers, self.most_rows = layers(), most_rows

    def forward(self, input_ids, attention_mask, labels):
        assert len(input_ids) <= (self.most_rows or len(input_ids))
        assert self.training == torch.is_grad_enabled()
        return {"loss": next_word_loss(self.layers(input_ids), labels)}


def train_plainly(*overrides):
    """The loss, gradient norm and validation loss after each step."""
    recipe = read_recipe([JOB], overrides)
    torch.manual_seed(0)
    model, held_out = recipe.build_model().layers, pad(sentences(11, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.9, momentum=0.9)
    rows = []
    for batch in batch_loader(recipe, recipe.build_data()):
        loss = next_word_loss(model(batch["input_ids"]), batch["labels"])
        loss.backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        validation_loss = next_word_loss(model(held_out["input_ids"]), held_out["labels"])
        rows.append(
            {"loss": loss.item(), "grad_norm": norm.item(), "validation_loss": validation_loss.item()}
        )
    return rows
