"""The preprocessing for a pretrained backbone, which is either fine-tuned or frozen."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from condi import backbones, models
from condi.data import Samples, progress, signs
from condi.data.preprocessing import Images, Preprocessing, Text
from condi.errors import InputError, reading
from condi.settings import Settings

_BATCH_SIZE = 32
_SCALING_ROWS = 256


def _on_backbone(name: str, kind: str, example: Tensor, num_classes: int) -> models.Classifier:
    backbone = backbones.Backbone(name, kind)
    with torch.no_grad(), reading(name, f"a model of such {kind}"):
        return models.Classifier(backbone, backbone(example).shape[1], num_classes)


@dataclass
class BackboneImages(Images):
    """Images in the size and the scale that the backbone was trained on."""

    backbone: str = ""

    @classmethod
    def fit(cls, inliers: Samples, settings: Settings) -> "BackboneImages":
        name = backbones.full_name(settings.model or "", cls.kind)
        size, mean, spread = backbones.pixel_format(name)
        return cls(settings.image_size or size, mean, spread, True, cls.usual_range(inliers), name)

    def network(self, name: str | None, num_classes: int) -> models.Classifier:
        example = torch.zeros(1, 3, self.size, self.size)
        model = _on_backbone(self.backbone, self.kind, example, num_classes)
        model.embed = models.FromBytes()
        return model


@dataclass
class BackboneText(Text):
    """Gives each text as the ids of the backbone's tokenizer, followed by its signs."""

    backbone: str = ""

    @classmethod
    def fit(cls, inliers: Samples, settings: Settings) -> "BackboneText":
        name = backbones.full_name(settings.model or "", cls.kind)
        return cls(**vars(Text.fit(inliers, settings)), backbone=name)

    @cached_property
    def _tokenizer(self) -> Any:
        return backbones.tokenizer(self.backbone)

    def ids(self, text: str, words: list[str]) -> list[int]:
        most = min(self.length, self._tokenizer.model_max_length)
        # Tokenizers take no lone surrogates, and are slow on text that would be cut off anyway.
        text = text[: 50 * most].encode(errors="replace").decode()
        ids: list[int] = self._tokenizer(text, truncation=True, max_length=most)["input_ids"][:most]
        return ids + [backbones.PADDING] * (most - len(ids))

    def network(self, name: str | None, num_classes: int) -> models.Classifier:
        return _on_backbone(
            self.backbone, self.kind, torch.tensor([self.ids("a", [])]), num_classes
        )


FINE_TUNED: dict[str, type[Preprocessing]] = {"images": BackboneImages, "text": BackboneText}


@dataclass
class Frozen(Preprocessing):
    """Gives each item as the backbone's embedding, followed by its signs. The model is an MLP.

    The run holds the backbone's name and a checksum of its weights, and not the weights.
    """

    of: str  # "images" or "text"
    inputs: dict[str, Any]  # The fields of BackboneImages or BackboneText.
    precision: str | None
    checksum: int | None = None
    mean: Tensor | None = None
    spread: Tensor | None = None

    def __post_init__(self) -> None:
        self.kind = self.of  # type: ignore[misc]
        self._inputs = FINE_TUNED[self.of](**self.inputs)

    @classmethod
    def fit(cls, inliers: Samples, settings: Settings) -> "Frozen":
        inputs = FINE_TUNED[inliers.kind].fit(inliers, settings)
        frozen = cls(inliers.kind, asdict(inputs), settings.precision)  # type: ignore[call-overload]
        rows = range(0, len(inliers), len(inliers) // _SCALING_ROWS + 1)
        some = frozen.embed(torch.stack([inputs(inliers.items[row]) for row in rows]))
        frozen.mean, spread = some.mean(0), some.std(0, correction=0)
        # A unit that is seldom active may be quiet in all of these rows.
        frozen.spread = spread.clamp(min=max(float(spread.median()) / 2, 1e-6))
        return frozen

    @cached_property
    def _network(self) -> models.Classifier:
        with torch.random.fork_rng([]):
            network = self._inputs.model(None, 1).eval()
        (backbone,) = (x for x in network.modules() if isinstance(x, backbones.Backbone))
        if self.checksum not in (None, checksum := backbone.checksum()):
            raise InputError(
                f"{self.inputs['backbone']}: has other weights than when the run was trained"
            )
        self.checksum = checksum
        return network

    @torch.no_grad()
    def embed(self, batch: Tensor) -> Tensor:
        network, dtype = self._network.to(self.device), getattr(torch, self.precision or "float32")
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            embeddings: Tensor = network.encoder(network.embed(batch.to(self.device)))
        return embeddings.float().cpu()

    def _with_signs(self, inputs: list[Tensor]) -> Tensor:
        batch = torch.stack(inputs)
        if self.of == "text":
            rest = batch[:, -self.extra() :]
        else:
            rest = models.WithSigns.columns(signs.of_images(batch))
        return torch.cat([self.embed(batch), rest.float()], 1)

    def extra(self) -> int:
        return self._inputs.extra()

    def __call__(self, item: Any) -> Tensor:
        return self._with_signs([self._inputs(item)])[0]

    def all_at_once(self, samples: Samples, refuse: Callable[[int, InputError], None]) -> Tensor:
        assert self.mean is not None
        rows = [row for row in range(len(samples)) if row not in samples.faults]
        if self.of == "text":  # Batches of like lengths need little padding.
            rows.sort(key=lambda row: len(samples.items[row]))
        found = torch.zeros(len(samples), len(self.mean) + self.extra())
        starts = range(0, len(rows), _BATCH_SIZE)
        for start in progress.track(starts, samples.source, len(starts)):
            inputs = {}
            for row in rows[start : start + _BATCH_SIZE]:
                try:
                    inputs[row] = self._inputs(samples.items[row])
                except InputError as error:
                    refuse(row, error)
            if inputs:
                found[list(inputs)] = self._with_signs(list(inputs.values()))
        return found

    def model(self, name: str | None, num_classes: int) -> models.Classifier:
        assert self.mean is not None
        assert self.spread is not None
        model = models.build("mlp", "features", len(self.mean), num_classes)
        model.embed = models.WithSigns(models.Standardise(self.mean, self.spread), self.extra())
        return model

    def samples(self, inputs: Any) -> Samples:
        return self._inputs.samples(inputs)
