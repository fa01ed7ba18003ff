"""Gets the inliers ready for training: which rows they are, their classes, and their split."""

import warnings
from collections import Counter
from itertools import compress
from typing import NamedTuple

import numpy as np
from torch.utils.data import Subset

from condi.data import Samples, clusters, holdout, lengths
from condi.data.datasets import Data
from condi.data.preprocessed import PreprocessedDataset
from condi.data.preprocessing import Preprocessing
from condi.data.samples import OUTLIER_LABEL, is_whole_number, listed
from condi.settings import Settings


class Inliers(NamedTuple):
    """The inliers, once they have been split. Each part is a data set of (input, label)."""

    given: int  # Their number.
    training: Data
    held_out: Data | None
    training_parts: Data | None = None  # Shortened texts, made from each of those.
    held_out_parts: Data | None = None

    @classmethod
    def of(cls, inliers: Data, rows: holdout.Split) -> "Inliers":
        held_out = Subset(inliers, rows.held_out) if rows.held_out else None
        return cls(len(inliers), Subset(inliers, rows.training), held_out)


def note_rare_classes(inliers: Samples, rows: holdout.Split) -> None:
    """Warns of those that have too few held-out rows."""
    if inliers.labels and rows.held_out:
        sizes, held_out = Counter(inliers.labels), Counter(inliers.labels[i] for i in rows.held_out)
        rare = compress(sizes, holdout.is_rare(np.array(list(sizes.values()))))
        if few := [str(name) for name in rare if held_out[name] < holdout.ENOUGH]:
            warnings.warn(
                f"{inliers.source}: has too few rows of {listed(few)} to promise a rate of false "
                "alarms there, so that is only estimated",
                stacklevel=1,
            )


def for_clusters(inliers: Samples, name: str, rows: int) -> list[str]:
    """The classes' names, which are all the same, where clusters stand in for them."""
    count = clusters.count_for(rows)
    what = f"only the class {name!r}" if inliers.labels else "no labels"
    advice = "" if inliers.labels else inliers.advice_on_labels()
    warnings.warn(
        f"{inliers.source}: has {what}, so the model learns {count} clusters of it{advice}",
        stacklevel=1,
    )
    return [name] * count


def with_parts(
    split: Inliers,
    every: PreprocessedDataset,
    rows: holdout.Split,
    preprocessing: Preprocessing,
    settings: Settings,
) -> tuple[Inliers, list[str]]:
    """Adds shortened texts to the inliers. It also returns all the texts that are trained on."""

    def parts(some: list[int], held_out: bool) -> PreprocessedDataset | None:
        if not (found := lengths.shortened(every.samples, some, settings, held_out)):
            return None
        dataset = PreprocessedDataset(found[0], preprocessing).cached()
        dataset.targets = [every.targets[row] for row in found[1]]
        return dataset

    training, held_out = parts(rows.training, False), parts(rows.held_out, True)
    texts = [every.samples.items[row] for row in rows.training]
    texts += training.samples.items if training else []
    return split._replace(training_parts=training, held_out_parts=held_out), texts


def without_outliers(samples: Samples) -> list[Samples]:
    """The inliers, and then the rows with the label -1, unless that is plainly a class."""
    others = set(samples.labels or ()) - {None}
    if OUTLIER_LABEL not in others:
        return [samples]
    others.remove(OUTLIER_LABEL)
    if len(others) < 2 or any(is_whole_number(x or "") and int(x or 0) < 0 for x in others):
        warnings.warn(f"{samples.source}: the label -1 is taken for a class", stacklevel=1)
        return [samples]
    inliers, outliers = samples.split_off_outliers()
    assert outliers
    warnings.warn(
        f"{samples.source}: its {len(outliers)} row(s) with the label -1 are taken for outliers; "
        "pass --keep-minus-one if that is a class",
        stacklevel=1,
    )
    return [inliers, outliers]
