"""`Schema`: how the user's files are to be read."""

import codecs
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from condi.errors import InputError

_ROLES = "label_column", "text_column", "id_column"


@dataclass(frozen=True)
class Schema:
    """A run stores the one that its inliers were read with. `train_files` explains the options."""

    label_column: str | None = None
    text_column: str | None = None
    id_column: str | None = None
    ignore_columns: Sequence[str] = ()
    encoding: str | None = None
    decimal: str | None = None
    keep_minus_one: bool = False
    # What the run's inliers held, once that is known: their kind, and a table's features.
    kind: str | None = None
    features: Sequence[str] = ()
    # The columns that this file must have. Any other file need not have labels or ids.
    required: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ',', got {self.decimal!r}")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"there is no encoding {self.encoding!r}") from None

    def given(self, **options: Any) -> "Schema":
        """With the options that are not None. The columns that they name are required."""
        options = {name: value for name, value in options.items() if value not in (None, ())}
        for role in options.keys() & _ROLES:
            options[role] = str(options[role])  # The columns of a data frame may be numbers.
        if isinstance(ignored := options.get("ignore_columns", self.ignore_columns), str):
            ignored = [ignored]
        options["ignore_columns"] = tuple(map(str, ignored))
        required = [options[role] for role in _ROLES if role in options]
        if options["ignore_columns"] != self.ignore_columns:
            required += options["ignore_columns"]
        return replace(self, **options, required=tuple(required))

    def for_later_files(self) -> "Schema":
        """They have the same columns, but may have been saved in another way."""
        return replace(self, encoding=None, decimal=None, required=())

    def header_names(self) -> list[str]:
        """What tells a table's header from the lines above it."""
        if self.kind == "text":
            return [self.text_column or "text"]
        return list(self.features or self.required or ["label"])


def folded(name: str) -> str:
    """A column's name or a category, less what people vary without meaning to."""
    return unicodedata.normalize("NFKC", name).strip().casefold()
