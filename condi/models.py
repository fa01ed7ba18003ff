"""Classifiers that expose their penultimate features."""

from torch import Tensor, nn


class Classifier(nn.Module):
    """An encoder and a linear head. Calling it returns (logits, features)."""

    def __init__(self, encoder: nn.Module, feature_dim: int, num_classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(feature_dim, num_classes)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(inputs)
        return self.head(features), features


def mlp(input_dim: int, feature_dim: int, num_classes: int) -> Classifier:
    encoder = nn.Sequential(
        nn.Linear(input_dim, feature_dim), nn.ReLU(), nn.Linear(feature_dim, feature_dim), nn.ReLU()
    )
    return Classifier(encoder, feature_dim, num_classes)
