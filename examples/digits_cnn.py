"""A convolutional net with synchronised BatchNorm and a weight average, on scikit-learn's digits.

The digits are the test set of the UCI "Optical Recognition of Handwritten Digits" data, by Alpaydin and Kaynak.

python examples/digits_cnn.py [ENGINE]
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import shardwise


def stage(inputs, outputs, stride):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU()
    )


def train(engine, epochs=3, batch_size=50):
    """Returns the model, and whether the averaged weights get each held-out digit right."""
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.images / 16).float().unsqueeze(1), torch.tensor(digits.target))
    training = engine.prepare_loader(DataLoader(Subset(data, range(1450)), batch_size, shuffle=True))
    held_out = engine.prepare_loader(DataLoader(Subset(data, range(1450, len(data))), batch_size))
    torch.manual_seed(0)
    model = nn.Sequential(stage(1, 8, 1), stage(8, 16, 2), nn.Flatten(), nn.Linear(256, 10))
    model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9))
    average = engine.average_weights(model, decay=0.5)

    for _ in range(epochs):
        for images, labels in training:
            engine.forward_backward(model, images, labels, nn.functional.cross_entropy)
            engine.step(optimizer)
            engine.zero_grad(optimizer)
            average.update()

    with average.applied(), torch.no_grad():
        hits = [
            engine.gather_samples(model.eval()(images).argmax(1) == labels) for images, labels in held_out
        ]
    return model, torch.cat(hits)


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "sharded_ddp"
    hits = shardwise.launch(lambda: train(shardwise.create_engine(name))[1], 2)
    print(f"{hits.sum()} of {len(hits)} held-out digits are right")
