"""Turns samples into tensors, by rules that are fitted on the inliers and applied to all data."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from condi import models
from condi.data import Samples, arrays, holdout, images, scaling, signs, tokens
from condi.data.tables import encoding
from condi.errors import InputError
from condi.settings import Settings


class Preprocessing(ABC):
    """The base class of the preprocessing for one kind of data.

    Each subclass is a dataclass, whose fields are stored in the checkpoint under their names.
    """

    kind: ClassVar[str]
    device = torch.device("cpu")  # Where a frozen backbone runs.

    @classmethod
    @abstractmethod
    def fit(cls, inliers: Samples, settings: Settings) -> "Preprocessing":
        """Measures what it needs on the inliers, such as their mean or their vocabulary."""

    @abstractmethod
    def __call__(self, item: Any) -> Tensor:
        """Turns one item of Samples into the tensor that the model takes."""

    @abstractmethod
    def model(self, name: str | None, num_classes: int) -> models.Classifier:
        """Builds the named model for these tensors, or the default one for this kind of data."""

    def all_at_once(
        self, samples: Samples, refuse: Callable[[int, InputError], None]
    ) -> Tensor | None:
        """All items' tensors, where that is the way to make them. It reports those that fail."""
        return None

    def extra(self) -> int:
        """The number of columns that `models.WithSigns` takes for this kind of data."""
        return 0

    def samples(self, inputs: Any) -> Samples:
        """Wraps inputs that are in memory, as a reader does those in a file."""
        return arrays.from_array("the input", self.kind, arrays.to_numpy(inputs))

    def prepared(self, samples: Samples) -> Samples:
        """The samples with the items that calling this takes. It refuses those of another kind."""
        if (samples.kind, self.kind) == ("table", "features"):
            samples = encoding.as_numbers(samples)
        self.check(samples)
        return samples

    def check(self, samples: Samples) -> None:
        """Raises an InputError if the samples are not of the same kind and shape as the inliers."""
        if samples.kind != self.kind:
            raise InputError(
                f"{samples.source}: holds {samples.kind}, but the inliers are {self.kind}"
            )


@dataclass
class Features(Preprocessing):
    """Gives each feature vector as (d,) in float64, or a batch of them as (n, d).

    The model's first layer standardises it before rounding to float32, so that a large offset costs
    no digits.
    """

    mean: Tensor
    spread: Tensor
    codes: Tensor | None = None  # None in runs of format 1, which leave wild values as they are.
    often_wild: bool = False
    kind = "features"

    @classmethod
    def fit(cls, inliers: Samples, settings: Settings) -> "Features":
        held_out = holdout.of_samples(inliers, settings).held_out
        *found, often_wild = scaling.fit(inliers.items, held_out)
        mean, spread, codes = map(torch.from_numpy, found)
        return cls(mean, spread, codes, often_wild)

    def __call__(self, item: Any) -> Tensor:
        return torch.from_numpy(np.array(item, np.float64))

    def model(self, name: str | None, num_classes: int) -> models.Classifier:
        model = models.build(name or "mlp", self.kind, len(self.mean), num_classes)
        model.embed = (
            models.Standardise(self.mean, self.spread)
            if self.codes is None
            else models.StandardiseAndTame(self.mean, self.spread, self.codes, self.often_wild)
        )
        return model

    def check(self, samples: Samples) -> None:
        super().check(samples)
        if (width := samples.items.shape[1]) != len(self.mean):
            raise InputError(
                f"{samples.source}: has {width} features, but the inliers have {len(self.mean)}"
            )


@dataclass
class Images(Preprocessing):
    """Gives each image as (3, size, size) in uint8. The model scales and standardises it."""

    size: int
    mean: Tensor
    spread: Tensor
    any_depth: bool = False  # False in runs of format 1. See `images.decode`.
    usual: tuple[float, float] | None = None  # The inliers' range, if they have over 8 bits.
    kind = "images"

    @classmethod
    def fit(cls, inliers: Samples, settings: Settings) -> "Images":
        rows = _some_rows(inliers)
        sides = (images.short_side(inliers.items[i]) for i in rows[::5])
        size = settings.image_size or int(np.clip(np.median(list(sides)), 8, 64))
        usual = cls.usual_range(inliers)
        pixels = torch.stack([_square(inliers.items[i], size, usual, True) for i in rows]) / 255
        spread, mean = torch.std_mean(pixels, (0, 2, 3), keepdim=True)
        return cls(size, mean, spread.clamp(min=1 / 255), any_depth=True, usual=usual)

    @staticmethod
    def usual_range(inliers: Samples) -> tuple[float, float] | None:
        return images.usual_range(inliers.items[i] for i in _some_rows(inliers))

    def extra(self) -> int:
        return signs.OF_IMAGES + 1

    def __call__(self, item: Any) -> Tensor:
        return _square(item, self.size, self.usual, self.any_depth)

    def network(self, name: str | None, num_classes: int) -> models.Classifier:
        name = name or ("wrn-40-2" if self.size < 48 else "resnet-18")
        return models.build(name, self.kind, self.size, num_classes)

    def model(self, name: str | None, num_classes: int) -> models.Classifier:
        model = self.network(name, num_classes)
        model.encoder = nn.Sequential(models.Standardise(self.mean, self.spread), model.encoder)
        return model

    def samples(self, inputs: Any) -> Samples:
        if isinstance(inputs, list | tuple) and all(isinstance(x, Image.Image) for x in inputs):
            return Samples("the input", self.kind, list(inputs))
        if np.ndim(inputs) == 3:  # One colour image would pass for a batch of grey ones.
            raise InputError("the input must be a batch with an axis for channels, even if grey")
        return super().samples(inputs)


def _some_rows(samples: Samples) -> range:
    return range(0, len(samples), len(samples) // 1000 + 1)


def _square(item: Any, size: int, usual: tuple[float, float] | None, any_depth: bool) -> Tensor:
    return torch.from_numpy(np.array(images.decode(item, size, usual, any_depth))).permute(2, 0, 1)


@dataclass
class Text(Preprocessing):
    """Gives each text as `length` token ids, followed by its signs. 0 pads on the left, and 1 is an
    unknown word."""

    tokens: str
    length: int
    words: list[str]
    any_script: bool = False  # False in runs of format 1. See `tokens.split`.
    moments: list[list[float]] | None = None  # Of `signs.Spelling`. Runs of format 1 have no signs.
    kind = "text"

    @classmethod
    def fit(cls, inliers: Samples, settings: Settings) -> "Text":
        # New inliers will have unknown words, so the training and the held-out rows need some too.
        # The vocabulary therefore leaves out the held-out rows, and words that occur only once.
        rows = holdout.of_samples(inliers, settings).training
        counts = Counter(
            word for i in rows for word in tokens.split(inliers.items[i], settings.tokens)
        )
        words = [word for word, count in counts.most_common(settings.vocabulary) if count > 1]
        if not words:
            raise InputError(f"{inliers.source}: has no word that occurs twice")
        text = Text(settings.tokens, settings.max_tokens, words, any_script=True)
        some = [text._split(inliers.items[row]) for row in _some_rows(inliers)]
        text.moments = signs.Spelling.fit(words, some).moments
        return text

    @cached_property
    def _spelling(self) -> signs.Spelling:
        return signs.Spelling(self.words, self.moments or [])

    def _split(self, text: str) -> list[str]:
        return tokens.split(text, self.tokens, self.any_script)[: self.length]

    @cached_property
    def _token_ids(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words, 2)}

    def ids(self, text: str, words: list[str]) -> list[int]:
        return [0] * (self.length - len(words)) + [self._token_ids.get(word, 1) for word in words]

    def extra(self) -> int:
        return signs.OF_TEXT + 1 if self.moments else 0

    def __call__(self, item: Any) -> Tensor:
        ids = torch.from_numpy(np.array(self.ids(item, words := self._split(item)), np.int32))
        if not self.moments:
            return ids
        found = torch.from_numpy(self._spelling(words))
        return torch.cat([ids, models.WithSigns.columns(found, len(words))])

    def network(self, name: str | None, num_classes: int) -> models.Classifier:
        return models.build(name or "gru", self.kind, len(self.words) + 2, num_classes)

    def model(self, name: str | None, num_classes: int) -> models.Classifier:
        model = self.network(name, num_classes)
        if self.moments:
            model.embed = models.WithSigns(model.embed, self.extra())
        return model

    def samples(self, inputs: Any) -> Samples:
        if isinstance(inputs, str) or not all(isinstance(text, str) for text in inputs):
            raise InputError("the input must be a list of strings, or a pathlib.Path")
        return Samples("the input", self.kind, list(inputs))


@dataclass
class Tabular(Preprocessing):
    """Turns a table's columns into a feature vector, which then goes the way of any other."""

    rules: list[dict[str, Any]]  # One for each column. tables/encoding.py explains them.
    scaling: dict[str, Any]  # The fields of Features.
    kind = "table"

    @classmethod
    def fit(cls, inliers: Samples, settings: Settings) -> "Tabular":
        rules = encoding.fit(inliers)
        features = Features.fit(encoding.encode(inliers, rules).without_faults(), settings)
        return cls(rules, asdict(features))

    @cached_property
    def _features(self) -> Features:
        return Features(**self.scaling)

    def __call__(self, item: Any) -> Tensor:
        return self._features(item)

    def model(self, name: str | None, num_classes: int) -> models.Classifier:
        return self._features.model(name, num_classes)

    def samples(self, inputs: Any) -> Samples:
        return self._features.samples(inputs)

    def prepared(self, samples: Samples) -> Samples:
        if samples.kind == "table":
            return encoding.encode(samples, self.rules)
        # An array has no names, so it can stand only for a table of nothing but numbers.
        if samples.kind == "features" and all(map(encoding.is_plain, self.rules)):
            return self._features.prepared(samples)
        raise InputError(f"{samples.source}: holds {samples.kind}, but the inliers are a table")


PREPROCESSING_BY_KIND: dict[str, type[Preprocessing]] = {
    kind.kind: kind for kind in (Features, Tabular, Images, Text)
}
