"""Turns samples into tensors, by rules that are fitted on the inliers and applied to all data."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset

from condi import models
from condi.data import Samples, arrays, images, scaling, tokens
from condi.data.datasets import hold_out
from condi.data.tables import encoding
from condi.errors import InputError
from condi.settings import Settings

_MAX_CACHED_BYTES = 1 << 30


class Preprocessing(ABC):
    """The base class of the preprocessing for one kind of data.

    Each subclass is a dataclass, whose fields are stored in the checkpoint under their names.
    """

    kind: ClassVar[str]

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
    """Gives each feature vector as (d,) in float64.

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
        held_out = _hold_out(inliers, settings)[1] if inliers.labels else []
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
        rows = range(0, len(inliers), len(inliers) // 1000 + 1)
        sides = (images.short_side(inliers.items[i]) for i in rows[::5])
        size = settings.image_size or int(np.clip(np.median(list(sides)), 8, 64))
        usual = images.usual_range(inliers.items[i] for i in rows)
        pixels = torch.stack([_square(inliers.items[i], size, usual, True) for i in rows]) / 255
        spread, mean = torch.std_mean(pixels, (0, 2, 3), keepdim=True)
        return cls(size, mean, spread.clamp(min=1 / 255), any_depth=True, usual=usual)

    def __call__(self, item: Any) -> Tensor:
        return _square(item, self.size, self.usual, self.any_depth)

    def model(self, name: str | None, num_classes: int) -> models.Classifier:
        name = name or ("wrn-40-2" if self.size < 48 else "resnet-18")
        model = models.build(name, self.kind, self.size, num_classes)
        model.encoder = nn.Sequential(models.Standardise(self.mean, self.spread), model.encoder)
        return model

    def samples(self, inputs: Any) -> Samples:
        if isinstance(inputs, list | tuple) and all(isinstance(x, Image.Image) for x in inputs):
            return Samples("the input", self.kind, list(inputs))
        if np.ndim(inputs) == 3:  # One colour image would pass for a batch of grey ones.
            raise InputError("the input must be a batch with an axis for channels, even if grey")
        return super().samples(inputs)


def _square(item: Any, size: int, usual: tuple[float, float] | None, any_depth: bool) -> Tensor:
    return torch.from_numpy(np.array(images.decode(item, size, usual, any_depth))).permute(2, 0, 1)


@dataclass
class Text(Preprocessing):
    """Gives each text as (length,) token ids: 0 pads on the left, and 1 is an unknown word."""

    tokens: str
    length: int
    words: list[str]
    any_script: bool = False  # False in runs of format 1. See `tokens.split`.
    kind = "text"

    @classmethod
    def fit(cls, inliers: Samples, settings: Settings) -> "Text":
        # New inliers will have unknown words, so the training and the held-out rows need some too.
        # The vocabulary therefore leaves out the held-out rows, and words that occur only once.
        rows, _ = _hold_out(inliers, settings)
        counts = Counter(
            word for i in rows for word in tokens.split(inliers.items[i], settings.tokens)
        )
        words = [word for word, count in counts.most_common(settings.vocabulary) if count > 1]
        if not words:
            raise InputError(f"{inliers.source}: has no word that occurs twice")
        return cls(settings.tokens, settings.max_tokens, words, any_script=True)

    @cached_property
    def _token_ids(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words, 2)}

    def __call__(self, item: Any) -> Tensor:
        words = tokens.split(item, self.tokens, self.any_script)[: self.length]
        ids = [self._token_ids.get(word, 1) for word in words]
        return torch.from_numpy(np.array([0] * (self.length - len(ids)) + ids, np.int32))

    def model(self, name: str | None, num_classes: int) -> models.Classifier:
        return models.build(name or "gru", self.kind, len(self.words) + 2, num_classes)

    def samples(self, inputs: Any) -> Samples:
        if isinstance(inputs, str) or not all(isinstance(text, str) for text in inputs):
            raise InputError("the input must be a list of strings, or a pathlib.Path")
        return Samples("the input", self.kind, list(inputs))


def _hold_out(inliers: Samples, settings: Settings) -> tuple[list[int], list[int]]:
    return hold_out(inliers.targets(inliers.classes()), settings)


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


class PreprocessedDataset(Dataset[tuple[Tensor, int]]):
    """A Dataset of (input, class index) over Samples. Without `classes`, every index is -1."""

    def __init__(
        self, samples: Samples, preprocessing: Preprocessing, classes: Sequence[str] | None = None
    ) -> None:
        self.samples, self._preprocessing = preprocessing.prepared(samples), preprocessing
        self.targets = [-1] * len(samples) if classes is None else samples.targets(classes)
        self._cache: list[Tensor] | None = None
        for index, cause in sorted(self.samples.faults.items()):
            self.refuse(index, cause)

    def refuse(self, index: int, cause: str) -> None:
        """Is told of an item that cannot be used."""
        raise InputError(f"{self.samples.describe_location(index)}: {cause}")

    def cached(self) -> "PreprocessedDataset":
        """Preprocesses all images or texts now if they fit in 1 GiB, and returns the data set.

        That also finds any damaged image before training starts.
        """
        if self.samples.kind != "features" and len(self) * self[0][0].nbytes < _MAX_CACHED_BYTES:
            self._cache = [self[index][0] for index in range(len(self))]
        return self

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        x = self._cache[index] if self._cache else self._preprocessing(self.samples.items[index])
        return x, self.targets[index]


class TolerantDataset(PreprocessedDataset):
    """Notes the items that cannot be used in `faults`, and gives a usable one in their place."""

    def __init__(self, samples: Samples, preprocessing: Preprocessing) -> None:
        self.faults: dict[int, str] = {}
        super().__init__(samples, preprocessing)
        usable = (x for x in map(self._usable, range(len(self))) if x is not None)
        self._stand_in = next(usable, None)

    def refuse(self, index: int, cause: str) -> None:
        self.faults.setdefault(index, cause)

    def _usable(self, index: int) -> Tensor | None:
        try:
            return None if index in self.faults else super().__getitem__(index)[0]
        except InputError as error:
            self.refuse(index, str(error).removeprefix(f"{self.samples.items[index]}: "))
            return None

    def __getitem__(self, index: int) -> tuple[Any, int]:
        x = self._usable(index)
        return self._stand_in if x is None else x, -1
