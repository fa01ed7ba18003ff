"""Turns the columns of a table into numbers, by rules that are fitted on the inliers.

A rule is a plain dictionary, so that a checkpoint can hold it:

    {"name": ..., "fill": median or None}    A number. If some inliers lack it, it has a flag too.
    {"name": ..., "categories": [...]}       A flag for each of them, and one for any other.
    {"name": ..., "width": ...}              A list of that many numbers.
"""

import warnings
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from condi.data.arrays import LARGEST
from condi.data.samples import Samples
from condi.errors import InputError

Rule = dict[str, Any]
MOST_CATEGORIES = 200  # For each column. Rarer ones count as "any other".
_FEW = 20  # Up to so many distinct values are categories, whatever they look like.


def fit(inliers: Samples) -> list[Rule]:
    return [
        {"name": name} | _fit_column(inliers, place)
        for place, name in enumerate(inliers.items.names)
    ]


def _fit_column(inliers: Samples, place: int) -> Rule:
    table, name = inliers.items, inliers.items.names[place]
    if table.is_vector(place):
        return {"width": table.vectors(place)[0].shape[1]}
    if not table.is_categorical(place):
        values, foreign, ambiguous = table.numbers(place)
        known = values[~np.isnan(values)]
        # Among many numbers, a word is a mistake, which `encode` then points at.
        if not foreign.any() or ambiguous.any() or len(np.unique(known)) > max(_FEW, foreign.sum()):
            if len(known) > _FEW and (np.diff(known) == 1).all():
                message = f"{inliers.source}: {name!r} counts the rows; name it with --id-column"
                warnings.warn(message, stacklevel=1)
            gaps = (np.isnan(values) & ~foreign & ~ambiguous).any()
            return {"fill": (float(np.median(known)) if len(known) else 0.0) if gaps else None}
        if len(known) > foreign.sum():
            row = int(foreign.argmax())
            warnings.warn(
                f"{inliers.describe_location(row)}: {table.cell(place, row)!r} is no number, so "
                f"all of {name!r} is taken for categories",
                stacklevel=1,
            )
    names, places = table.categories(place)
    counts: Counter[str] = Counter()
    for category, count in zip(names, np.bincount(places).tolist(), strict=True):
        counts[category] += count
    if len(counts) > max(_FEW, len(table) // 2):
        raise InputError(
            f"{inliers.source}: {name!r} has {len(counts)} different values, such as "
            f"{max(counts, key=bool)[:50]!r}, which are neither numbers nor categories; name it "
            "with --text-column, --id-column or --ignore-column"
        )
    # New inliers will bring categories that these lack, so some of these must count as others.
    common = sorted(counts, key=lambda category: (-counts[category], category))[:MOST_CATEGORIES]
    return {"categories": sorted(category for category in common if counts[category] > 1)}


def is_plain(rule: Rule) -> bool:
    """Whether it leaves the column's numbers as they are."""
    return "categories" not in rule and rule.get("fill") is None


def encode(samples: Samples, rules: list[Rule]) -> Samples:
    """Returns the same rows as features, with a fault for each that cannot be used."""
    table, faults, parts = samples.items, dict(samples.faults), []

    def refuse(place: int, rows: Any, cause: str) -> None:
        for row in np.flatnonzero(rows).tolist():
            about = cause.format(repr(table.cell(place, row)))
            faults.setdefault(row, f"{rules[place]['name']!r} {about}")

    for place, rule in enumerate(rules):
        if "categories" in rule:
            names, places = table.categories(place)
            known = {category: i for i, category in enumerate(rule["categories"])}
            chosen = np.array([known.get(name, len(known)) for name in names])[places]
            parts.append(chosen[:, None] == np.arange(len(known) + 1))
            continue
        if "width" in rule:
            values, misfits = np.zeros((len(table), rule["width"])), np.ones(len(table), bool)
            if table.is_vector(place):
                values, misfits = table.vectors(place, rule["width"])
            refuse(
                place, misfits | np.isnan(values).any(1), f"is no list of {rule['width']} numbers"
            )
            parts.append(values)
        else:
            values, foreign, ambiguous = table.numbers(place)
            refuse(place, foreign, "holds {}, which is no number")
            refuse(
                place,
                ambiguous,
                "holds {}, which can be read in two ways; pass --decimal . or --decimal ,",
            )
            gaps = np.isnan(values)
            if rule["fill"] is None:
                refuse(place, gaps, "is empty, which it never is in the training inliers")
            parts.append((values := np.where(gaps, rule["fill"] or 0, values))[:, None])
            parts += [] if rule["fill"] is None else [gaps[:, None]]
        refuse(place, (abs(values) > LARGEST).reshape(len(table), -1).any(1), "holds infinity")
    # Columns are written one at a time, so they lie apart until the last step.
    by_column = np.concatenate([part.T for part in parts], dtype=np.float64)
    return replace(samples, kind="features", items=np.ascontiguousarray(by_column.T), faults=faults)


def as_numbers(samples: Samples) -> Samples:
    """For a run on arrays, which know their columns only by their order."""
    table = samples.items
    rules = [
        {"name": name}
        | ({"width": table.vectors(i)[0].shape[1]} if table.is_vector(i) else {"fill": None})
        for i, name in enumerate(table.names)
    ]
    return encode(samples, rules)
