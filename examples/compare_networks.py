"""Trains two networks on digits, and draws the CKA of each layer of one with each of the other."""

from itertools import pairwise

import click
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from hsic_kernels import compare_models


def block(layer: nn.Module, norm: nn.Module) -> nn.Module:
    return nn.Sequential(layer, norm, nn.ReLU())


def convolutional() -> nn.Sequential:
    sizes = pairwise([1, 8, 8, 16, 16, 16])
    blocks = [block(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b)) for a, b in sizes]
    return nn.Sequential(*blocks, nn.Sequential(nn.Flatten(), nn.Linear(16 * 64, 10)))


def dense() -> nn.Sequential:
    blocks = [block(nn.Linear(a, b), nn.BatchNorm1d(b)) for a, b in pairwise([64] + 7 * [128])]
    return nn.Sequential(nn.Flatten(), *blocks, nn.Linear(128, 10))


def train(network: nn.Sequential, images: Tensor, labels: Tensor, steps: int) -> nn.Sequential:
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    for batch in torch.randint(len(images), (steps, 64)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimiser.step()
    return network.eval()


@click.command(help=__doc__)
@click.option("--out", default="cka.png", show_default=True, type=click.Path(dir_okay=False))
@click.option("--steps", default=300, show_default=True, type=click.IntRange(min=0))
def main(out: str, steps: int) -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images)[:, None].float() / 16, torch.tensor(digits.target)
    first, second = (
        train(make(), images[:1000], labels[:1000], steps) for make in (convolutional, dense)
    )

    result = compare_models(first, second, images[1000:].split(256))
    result.plot(out)
    least, most = result.matrix.aminmax()
    print(f"CKA over {result.rows} images, from {least:.2f} to {most:.2f}: {out}")


if __name__ == "__main__":
    main()
