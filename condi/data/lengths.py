"""Makes the length of a text say nothing about whether it is an outlier.

Otherwise a model that is trained on long inliers and short outliers learns just that. So some
inliers are also given in part, and the outliers are joined or cut to the inliers' lengths.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from condi.data.arrays import Array
from condi.data.samples import Samples
from condi.data.seeds import LENGTHS
from condi.settings import Settings

_CHARACTERS_A_TOKEN = 7  # A generous mean, for how much of a text the model can see.
_SHORTEST = 20  # Characters.
_SHORTENED_SHARE = 0.25
_MOST_HELD_OUT_PARTS = 1500


def _part(text: str, size: int, start: int = 0) -> str:
    """About so many characters, as whole words if the text has spaces."""
    start = max(text.rfind(" ", max(start - _SHORTEST, 0), start + 1) + 1, 0) or start
    end = text.find(" ", start + size, start + size + _SHORTEST)
    return text[start : start + size if end < 0 else end]


def _seen(texts: Sequence[str], settings: Settings) -> Array:
    return np.minimum(list(map(len, texts)), _CHARACTERS_A_TOKEN * settings.max_tokens)


def shortened(
    inliers: Samples, rows: Sequence[int], settings: Settings, held_out: bool = False
) -> tuple[Samples, list[int]] | None:
    """Random parts of some of these rows, and the row that each is from. A part is as likely to
    have 20 to 40 characters as 200 to 400."""
    random = np.random.default_rng([LENGTHS, settings.seed, held_out])
    sizes = _seen(inliers.items, settings)
    if not (long := [row for row in rows if sizes[row] >= 2 * _SHORTEST]):
        return None
    count = min(3 * len(long), _MOST_HELD_OUT_PARTS) if held_out else _SHORTENED_SHARE * len(long)
    chosen, parts = np.resize(random.permutation(long), max(int(count), 1)).tolist(), []
    for row in chosen:
        size = int(_SHORTEST * (sizes[row] / _SHORTEST) ** random.random())
        start = random.integers(len(inliers.items[row]) - size + 1)
        parts.append(_part(inliers.items[row], size, int(start)))
    return Samples(inliers.source, "text", parts), chosen


def matched(outliers: Samples, inliers: Sequence[str], settings: Settings) -> Samples:
    """As many texts as there are outliers. Each starts with one of them, and is cut, or goes on
    with the following ones, to about the length of a random inlier."""
    random, texts, joined = np.random.default_rng([LENGTHS, settings.seed, 2]), outliers.items, []
    for row, size in enumerate(random.choice(_seen(inliers, settings), len(texts)).tolist()):
        text = texts[row]
        while len(text) < 0.7 * size:
            text += " " + texts[(row := row + 1) % len(texts)]
        joined.append(_part(text, size) if len(text) > 1.4 * size > 0 else text)
    return replace(outliers, items=joined)
