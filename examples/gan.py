"""A GAN that learns a Gaussian blob: two models, two optimizers, and a backward through both.

python examples/gan.py [ENGINE]
"""

import sys

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, TensorDataset

import shardwise

CENTRE = torch.tensor([2.0, -1.0])


def prepared_mlp(engine, outputs):
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, outputs))
    return engine.prepare(model, torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.5))


def train(engine, steps=200, batch_size=16):
    """Returns the generator and the mean of what it makes."""
    torch.manual_seed(0)
    count = steps * batch_size * engine.data_world_size
    data = TensorDataset(torch.randn(count, 2), CENTRE + 0.5 * torch.randn(count, 2))
    generator, generator_optimizer = prepared_mlp(engine, 2)
    critic, critic_optimizer = prepared_mlp(engine, 1)

    for noise, real in engine.prepare_loader(DataLoader(data, batch_size)):
        with engine.autocast():
            fake = generator(noise)
            critic_loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
        engine.zero_grad(critic_optimizer)
        engine.backward(critic_loss)
        engine.step(critic_optimizer)

        with engine.autocast():
            generator_loss = softplus(-critic(fake)).mean()
        engine.zero_grad(generator_optimizer)
        engine.backward(generator_loss)
        engine.step(generator_optimizer)

    with torch.no_grad():
        return generator, generator(data.tensors[0].to(engine.device)).mean(0).cpu()


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "oss"
    mean = shardwise.launch(lambda: train(shardwise.create_engine(name))[1], 2)
    print(f"The samples centre on {mean.numpy().round(2)}, and the data on {CENTRE.numpy()}")
