"""Classifiers that expose their penultimate features."""

import re

import torch
from torch import Tensor, nn

from condi.errors import InputError, import_torchvision

USUAL_LIMIT = 4  # Standardised features of the training inliers are within this, unless wild.
CHOICES = {"features": "mlp", "text": "gru", "images": "resnet-18 or wrn-DEPTH-WIDTH"}


class Classifier(nn.Module):
    """An encoder followed by a linear head. Calling it returns (logits, features).

    The losses and the scores need the penultimate features, so every model that condi trains or
    scores is wrapped in this class.

    Args:
        encoder: Maps a batch of n inputs to features of shape (n, feature_dim).
        feature_dim: The width of those features.
        num_classes: The number of inlier classes, and so of logits.
        embed: Runs before the encoder, to turn integer inputs such as token ids into floats. The
            scores "odin" and "mahalanobis" perturb its output, since integers have no gradient. By
            default the inputs go straight to the encoder.

    Example:
        >>> import condi, torch
        >>> encoder = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
        >>> model = condi.Classifier(encoder, feature_dim=8, num_classes=3)
        >>> model.head
        Linear(in_features=8, out_features=3, bias=True)
    """

    def __init__(
        self, encoder: nn.Module, feature_dim: int, num_classes: int, embed: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.embed, self.encoder = nn.Identity() if embed is None else embed, encoder
        self.head = nn.Linear(feature_dim, num_classes)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Runs `embed`, the encoder and the head.

        Args:
            inputs: A batch of shape (n, ...).

        Returns:
            The logits, (n, num_classes), and the features, (n, feature_dim).

        Example:
            >>> import condi, torch
            >>> model = condi.Classifier(torch.nn.Linear(4, 8), 8, 3)
            >>> logits, features = model(torch.randn(5, 4))
            >>> logits.shape, features.shape
            (torch.Size([5, 3]), torch.Size([5, 8]))
        """
        return self.from_embedded(self.embed(inputs))

    def from_embedded(self, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the encoder and the head, on inputs that have been through `embed` already.

        Args:
            embedded: What `embed` gave for a batch, of shape (n, ...).

        Returns:
            The logits, (n, num_classes), and the features, (n, feature_dim).

        Raises:
            InputError: If the encoder's output has another shape than (n, feature_dim).

        Example:
            >>> import condi, torch
            >>> model = condi.Classifier(torch.nn.Flatten(), 8, 3, torch.nn.Embedding(10, 4))
            >>> tokens = torch.tensor([[1, 2], [3, 4]])
            >>> logits, features = model.from_embedded(model.embed(tokens))
            >>> torch.equal(logits, model(tokens)[0])
            True
        """
        features = self.encoder(embedded)
        if features.shape != (len(embedded), self.head.in_features):
            raise InputError(
                f"the encoder must give shape (rows, {self.head.in_features}), "
                f"got {tuple(features.shape)}"
            )
        return self.head(features), features


class Wrapped(Classifier):
    """An ordinary classifier, which returns logits. Its features are what its last linear layer
    takes. The module is not changed."""

    def __init__(self, model: nn.Module) -> None:
        nn.Module.__init__(self)
        layers = [x for x in getattr(model, "modules", list)() if isinstance(x, nn.Linear)]
        named = getattr(model, "get_classifier", lambda: None)()  # timm's
        if not layers or not isinstance(named, nn.Linear | None):
            raise InputError("the model must end in one nn.Linear, or be a condi.Classifier")
        self.embed, self.encoder, self.head = nn.Identity(), model, named or layers[-1]

    def from_embedded(self, embedded: Tensor) -> tuple[Tensor, Tensor]:
        seen: list[tuple[Tensor, Tensor]] = []
        with self.head.register_forward_hook(lambda _, x, y: seen.append((y, x[0]))):
            outputs = self.encoder(embedded)
        outputs = getattr(outputs, "logits", outputs)
        if len(seen) != 1 or seen[0][0].shape != getattr(outputs, "shape", None):
            raise InputError("the model's last nn.Linear does not give its logits")
        return seen[0]


class WithSigns(nn.Module):
    """An `embed` for inputs (n, width + extra) that end in their signs and their length.

    data/signs.py explains those. They are measured on the raw text or image, which the model never
    sees, so they travel in its input, as whole thousandths. The length is in tokens, or 0.
    """

    def __init__(self, embed: nn.Module, extra: int) -> None:
        super().__init__()
        self.embed, self.extra = embed, extra

    def forward(self, inputs: Tensor) -> Tensor:
        embedded: Tensor = self.embed(inputs[:, : -self.extra])
        return embedded

    @staticmethod
    def columns(signs: Tensor, length: int = 0) -> Tensor:
        return nn.functional.pad((1000 * signs).round().int(), (0, 1), value=length)

    def signs_and_lengths(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return inputs[:, -self.extra : -1].double() / 1000, inputs[:, -1].double()


class Standardise(nn.Module):
    """Computes (x - mean) / spread in the buffers' precision, and returns it as float32."""

    mean: Tensor
    spread: Tensor

    def __init__(self, mean: Tensor, spread: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean.clone())
        self.register_buffer("spread", spread.clone())

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.spread).float()


class StandardiseAndTame(Standardise):
    """Standardises rows (n, d), and keeps wild values, far beyond the rest, from harming training.

    In training, a wild row is drawn in to a few times a usual row's length, or it would swamp the
    gradients. In scoring it stays far out, and so is flagged, unless the inliers are `often_wild`.
    `codes`, (2, d), are wild values that are common among the inliers, and count as usual ones.
    """

    codes: Tensor

    def __init__(self, mean: Tensor, spread: Tensor, codes: Tensor, often_wild: bool) -> None:
        super().__init__(mean, spread)
        self.register_buffer("codes", codes.clone())
        self.often_wild = often_wild

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.mean.dtype)
        z = ((x - self.mean) / self.spread).clamp(-1e12, 1e12)  # So that the scores stay finite.
        usual = z.clamp(-USUAL_LIMIT, USUAL_LIMIT)
        # The tolerance finds a code that has been rounded to float32.
        is_code = torch.isclose(x[..., None, :], self.codes, rtol=1e-7, atol=0).any(-2)
        excess = (z - usual).masked_fill(is_code, 0)
        if self.training or self.often_wild:
            # A usual row's length is about √d. Beyond twice that, the excess grows as log log.
            length = (excess.norm(dim=-1, keepdim=True) / (2 * x.shape[-1] ** 0.5)).clamp(min=1)
            excess = excess * (1 + length.log().log1p()) / length
        return (usual + excess).float()


def mlp(input_dim: int, feature_dim: int, num_classes: int) -> Classifier:
    """The model for feature vectors: two ReLU layers of `feature_dim` units each."""
    encoder = nn.Sequential(
        nn.Linear(input_dim, feature_dim), nn.ReLU(), nn.Linear(feature_dim, feature_dim), nn.ReLU()
    )
    return Classifier(encoder, feature_dim, num_classes)


class _LastState(nn.Module):
    """A two-layer GRU that maps (n, tokens, width) to its last hidden state, (n, units)."""

    def __init__(self, width: int, units: int) -> None:
        super().__init__()
        self.gru = nn.GRU(width, units, num_layers=2, batch_first=True)

    def forward(self, embedded: Tensor) -> Tensor:
        state = None
        if not self.training:
            is_token = embedded.any(2, keepdim=True)
            # Masking gives the padding no gradient, so a score's perturbation leaves it alone.
            embedded = embedded * is_token
            # Padding that all rows start with leads to one state, so it is run for one row only.
            if common_padding := int(is_token.any(0).byte().argmax()):
                state = self.gru(embedded[:1, :common_padding].detach())[1].repeat(
                    1, len(embedded), 1
                )
                embedded = embedded[:, common_padding:]
        last: Tensor = self.gru(embedded, state)[1][-1]
        return last


def gru(tokens: int, num_classes: int) -> Classifier:
    """The model for text: a GRU with two layers of 128 units, on embeddings of 50.

    `tokens` is the number of token ids. Inputs are (n, length) ids, padded with 0 on the left.
    """
    return Classifier(
        _LastState(50, 128), 128, num_classes, nn.Embedding(tokens, 50, padding_idx=0)
    )


class FromBytes(nn.Module):
    """Scales uint8 images to the range 0 to 1, and stores them with the channels last."""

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
    """A residual block of a wide residual network, with the activation before each convolution."""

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
    return Classifier(encoder, channels, num_classes, FromBytes())


def resnet18(num_classes: int) -> Classifier:
    """torchvision's ResNet-18 with random weights, whose 512 pooled outputs are the features."""
    encoder = import_torchvision("models").resnet18()
    encoder.fc = nn.Identity()
    return Classifier(encoder, 512, num_classes, FromBytes())


def is_built_in(name: str | None) -> bool:
    return name in (None, "mlp", "gru", "resnet-18") or bool(
        re.fullmatch(r"wrn-[-\d]*", name or "")
    )


def build(name: str, kind: str, size: int, num_classes: int) -> Classifier:
    """Builds the model called `name`, which must suit the `kind` of data.

    `size` is the number of input features, or of token ids. The image models ignore it.
    """
    if (name, kind) == ("mlp", "features"):
        return mlp(size, 128, num_classes)
    if (name, kind) == ("gru", "text"):
        return gru(size, num_classes)
    if (name, kind) == ("resnet-18", "images"):
        return resnet18(num_classes)
    if kind == "images" and (found := re.fullmatch(r"wrn-(\d{1,3})-(\d\d?)", name)):
        return wrn(int(found[1]), int(found[2]), num_classes)
    raise InputError(f"the model for {kind} must be {CHOICES[kind]}, got {name!r}")
