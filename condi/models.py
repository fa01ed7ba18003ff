"""Classifiers that expose their penultimate features."""

import re

import torch
from torch import Tensor, nn

from condi.errors import InputError, import_torchvision


class Classifier(nn.Module):
    """An encoder and a linear head. Calling it returns (logits, features).

    `embed` comes before the encoder, for inputs that are integers. ODIN and Mahalanobis take their
    step on what it gives.
    """

    def __init__(
        self, encoder: nn.Module, feature_dim: int, num_classes: int, embed: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.embed, self.encoder = nn.Identity() if embed is None else embed, encoder
        self.head = nn.Linear(feature_dim, num_classes)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.from_embedded(self.embed(inputs))

    def from_embedded(self, embedded: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(embedded)
        if features.shape != (len(embedded), self.head.in_features):
            raise InputError(
                f"the encoder must give shape (rows, {self.head.in_features}), "
                f"got {tuple(features.shape)}"
            )
        return self.head(features), features


class Standardise(nn.Module):
    mean: Tensor
    spread: Tensor

    def __init__(self, mean: Tensor, spread: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean.clone())
        self.register_buffer("spread", spread.clone())

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.spread).float()


def mlp(input_dim: int, feature_dim: int, num_classes: int) -> Classifier:
    encoder = nn.Sequential(
        nn.Linear(input_dim, feature_dim), nn.ReLU(), nn.Linear(feature_dim, feature_dim), nn.ReLU()
    )
    return Classifier(encoder, feature_dim, num_classes)


class _LastState(nn.Module):
    def __init__(self, width: int, units: int) -> None:
        super().__init__()
        self.gru = nn.GRU(width, units, num_layers=2, batch_first=True)

    def forward(self, embedded: Tensor) -> Tensor:
        state = None
        if not self.training:
            is_token = embedded.any(2, keepdim=True)
            embedded = embedded * is_token  # A score's step on the input leaves the padding alone.
            # The padding that all rows start with gives all the same state, so one row does for it.
            if common_padding := int(is_token.any(0).byte().argmax()):
                state = self.gru(embedded[:1, :common_padding].detach())[1].repeat(
                    1, len(embedded), 1
                )
                embedded = embedded[:, common_padding:]
        last: Tensor = self.gru(embedded, state)[1][-1]
        return last


def gru(tokens: int, num_classes: int) -> Classifier:
    """Two layers of 128 units, on tokens that are padded with 0 on the left."""
    return Classifier(
        _LastState(50, 128), 128, num_classes, nn.Embedding(tokens, 50, padding_idx=0)
    )


class _FromBytes(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        return images / 255 if images.dtype == torch.uint8 else images


def _norm_and_relu(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def _convolution(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> nn.Module:
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return layer


class _WideBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.activate = _norm_and_relu(in_channels)
        self.residual = nn.Sequential(
            _convolution(in_channels, out_channels, 3, stride),
            _norm_and_relu(out_channels),
            nn.Dropout(dropout),
            _convolution(out_channels, out_channels, 3),
        )
        self.shortcut = (
            None
            if in_channels == out_channels
            else _convolution(in_channels, out_channels, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        active = self.activate(x)
        out: Tensor = self.residual(active) + (
            x if self.shortcut is None else self.shortcut(active)
        )
        return out


def wrn(depth: int, width: int, num_classes: int) -> Classifier:
    """Zagoruyko and Komodakis's wide residual network, with dropout 0.3 unless its width is 1."""
    if depth < 10 or (depth - 4) % 6 or width < 1:
        raise InputError(
            f"a WRN's depth is 10, 16, 22, ... and its width 1 or more, got {depth}-{width}"
        )
    layers, channels = [_convolution(3, 16, 3)], 16
    for stage in range(3):
        for block in range((depth - 4) // 6):
            out_channels, stride = (16 * width) << stage, 2 if stage and not block else 1
            layers.append(_WideBlock(channels, out_channels, stride, 0.3 if width > 1 else 0))
            channels = out_channels
    encoder = nn.Sequential(
        *layers, _norm_and_relu(channels), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    return Classifier(encoder, channels, num_classes, _FromBytes())


def resnet18(num_classes: int) -> Classifier:
    encoder = import_torchvision("models").resnet18()
    encoder.fc = nn.Identity()
    return Classifier(encoder, 512, num_classes, _FromBytes())


def build(name: str, kind: str, size: int, num_classes: int) -> Classifier:
    """`size` is the number of features or of tokens."""
    if (name, kind) == ("mlp", "features"):
        return mlp(size, 128, num_classes)
    if (name, kind) == ("gru", "text"):
        return gru(size, num_classes)
    if (name, kind) == ("resnet-18", "images"):
        return resnet18(num_classes)
    if kind == "images" and (found := re.fullmatch(r"wrn-(\d{1,3})-(\d\d?)", name)):
        return wrn(int(found[1]), int(found[2]), num_classes)
    choices = {"features": "mlp", "text": "gru", "images": "resnet-18 or wrn-DEPTH-WIDTH"}
    raise InputError(f"the model for {kind} must be {choices[kind]}, got {name!r}")
