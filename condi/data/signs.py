"""Signs: a few plain measurements of an input, by which anyone could tell that it is alien.

A network has no reason to treat noise, a blank image or gibberish in any one way, as training shows
it none. The score `joint` therefore also flags an input with a sign outside the inliers' range.
Each sign is in units where a change of 0.25 means little.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from condi.data.arrays import Array

OF_IMAGES, OF_TEXT = 5, 3  # Their numbers.
_PRIOR = 4  # A context's own counts outweigh those of a shorter one once it has occurred so often.
_LETTERS = 256  # An unseen character counts as one of so many.
_LONGEST_WORD = 40  # Characters that are looked at.


def of_vectors(raw: Tensor, standardised: Tensor) -> Tensor:
    """For (n, d): the length and the largest value, as logarithms, and whether all are equal."""
    x = standardised.double()
    sizes = torch.stack([x.square().mean(1).sqrt(), x.abs().amax(1)], 1)
    is_constant = raw.amax(1, keepdim=True) == raw.amin(1, keepdim=True)
    return torch.cat([(sizes + 0.1).log(), is_constant.double()], 1)


def of_images(images: Tensor) -> Tensor:
    """For (n, channels, height, width): contrast, roughness, clipping, brightness and colour."""
    x = images / 255 if images.dtype == torch.uint8 else images.float()
    variance = x.var((2, 3), correction=0).mean(1) + 1e-5
    # Neighbouring pixels differ little in a photograph, and in noise as much as any two do.
    steps = sum(x.diff(dim=axis).square().mean((1, 2, 3)).nan_to_num() for axis in (2, 3))
    is_clipped = (x == x.amin((2, 3), keepdim=True)) | (x == x.amax((2, 3), keepdim=True))
    found = [
        variance.log() / 2,
        (steps / variance + 1e-3).log(),
        (0.02 + 0.96 * is_clipped.float().mean((1, 2, 3))).logit(),
        4 * x.mean((1, 2, 3)),
        10 * (x - x.mean(1, keepdim=True)).square().mean((1, 2, 3)).sqrt(),
    ]
    return torch.stack(found, 1).double()


@dataclass
class Spelling:
    """The signs of a text: how oddly its words are spelt, and the shares that are unknown words and
    numbers. A short text says less, so each is counted in standard errors for its length."""

    words: list[str]  # Common among the inliers.
    # For each of the three: a text's usual mean, its variance between texts, and that within one.
    moments: list[list[float]]

    @classmethod
    def fit(cls, words: list[str], texts: Sequence[Sequence[str]]) -> "Spelling":
        """`texts` are some of the inliers, as tokens."""
        spelling = cls(words, [])
        each = [spelling._measure(text) for text in texts if text] or [np.zeros((1, 3))]
        means, sizes = np.array([x.mean(0) for x in each]), np.array(list(map(len, each)))
        variances = np.array([x.var(0) for x in each])
        within = sizes @ variances / max(sum(sizes - 1), 1)
        if (sizes >= 10).any():  # A few inliers that hold gibberish must not hide that of others.
            within[0] = np.median(variances[sizes >= 10, 0])
        # The upper tail is long, so the spread between texts is taken from there.
        usual, high = np.quantile(means, [0.5, 0.975], 0)
        between = ((high - usual) / 1.3) ** 2 - within / np.median(sizes) ** 0.5
        spelling.moments = [x.tolist() for x in (usual, between.clip(1e-4), within.clip(0.01))]
        return spelling

    def __call__(self, tokens: Sequence[str]) -> Array:
        usual, between, within = np.array(self.moments)
        # A text with no token at all is like one word of a foreign script, and a strange one.
        means = self._measure(tokens).mean(0) if tokens else np.array([20.0, 1, 0])
        # Odd words come in runs, as in an address, so n words count as √n independent ones.
        errors = (means - usual) / np.sqrt(between + within / max(len(tokens), 1) ** 0.5)
        return np.asarray(errors.clip(min=0) / 12)  # So three of them mean little.

    def _measure(self, tokens: Sequence[str]) -> Array:
        known = self._known
        return np.array([known.get(word) or self._of_word(word, 1) for word in tokens])

    @cached_property
    def _known(self) -> dict[str, tuple[float, int, bool]]:
        return {word: self._of_word(word, 0) for word in self.words}

    @cached_property
    def _counts(self) -> Counter[str]:
        """Of all runs of up to three characters. Spaces mark the ends of a word."""
        marked = [f"  {word[:_LONGEST_WORD]} " for word in self.words]
        counts = Counter(
            x[i : i + n] for x in marked for n in (1, 2, 3) for i in range(len(x) - n + 1)
        )
        counts[""] = sum(map(len, marked))
        return counts

    def _of_word(self, word: str, unknown: int) -> tuple[float, int, bool]:
        """The first is the bits for each character, under a model of the known words' trigrams."""
        counts, marked, bits = self._counts, f"  {word[:_LONGEST_WORD]} ", 0.0
        for end in range(3, len(marked) + 1):
            chance = 1 / _LETTERS
            for start in end - 1, end - 2, end - 3:
                run = marked[start:end]
                chance = (counts.get(run, 0) + _PRIOR * chance) / (counts.get(run[:-1], 0) + _PRIOR)
            bits -= math.log2(chance)
        return bits / (len(marked) - 2), unknown, any(map(str.isdigit, word))
