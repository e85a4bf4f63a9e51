"""Columns of labels and of sources, which keep each row's spelling until a period is selected."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from tempreg.data.features import Selection
from tempreg.io.cells import convert_series, factorize, format_cell
from tempreg.io.limits import MAX_NAME_LENGTH
from tempreg.io.normalization import normalize_label

_REPR_LIST = re.compile(r"\[(?:'[^']*',?\s*)+\]")


@dataclass(frozen=True, eq=False)
class RawCategoricalColumn:
    """A column in which row ``r`` holds ``spellings[codes[r]]``."""

    spellings: list[str]
    normalized: list[str]
    """Each spelling after `normalize_label`."""
    codes: NDArray[np.int32]

    @classmethod
    def from_arrays(cls, arrays: Sequence[pa.Array]) -> Self:
        """Concatenate `arrays`. A name is truncated one character after `MAX_NAME_LENGTH`."""
        indices: dict[str, int] = {}
        pieces = []
        for texts, codes in map(factorize, arrays):
            trimmed = (text.strip()[: MAX_NAME_LENGTH + 1] for text in texts)
            lookup = [indices.setdefault(text, len(indices)) for text in trimmed]
            pieces.append(np.array(lookup, np.int32)[codes])
        return cls(list(indices), list(map(normalize_label, indices)), np.concatenate(pieces))

    def match_names(self, predicate: Callable[[str], object]) -> NDArray[np.bool_]:
        """Return True for each row whose normalised name satisfies `predicate`."""
        return np.array([bool(predicate(name)) for name in self.normalized], np.bool_)[self.codes]

    def find_long_names(self) -> NDArray[np.bool_]:
        """Return True for each row whose name exceeds `MAX_NAME_LENGTH`."""
        return np.array([len(t) > MAX_NAME_LENGTH for t in self.spellings], np.bool_)[self.codes]

    def with_spellings(self, preferred: Iterable[str]) -> Self:
        """Give the names among `preferred` those spellings."""
        by_name = {normalize_label(text): text.strip() for text in preferred}
        pairs = zip(self.normalized, self.spellings, strict=True)
        return replace(self, spellings=[by_name.get(name, text) for name, text in pairs])

    def take(self, rows: Selection) -> CategoricalColumn:
        """Return some rows. Each name gets its most frequent spelling among them."""
        codes = self.codes[rows]
        used, counts = np.unique(codes, return_counts=True)
        ranked = sorted(zip(-counts, (self.spellings[code] for code in used), used, strict=True))
        spellings = {self.normalized[code]: text for _, text, code in reversed(ranked)}
        indices = {name: index for index, name in enumerate(sorted(spellings))}
        lookup = np.empty(len(self.spellings), np.int32)
        lookup[used] = [indices[self.normalized[code]] for code in used]
        return CategoricalColumn(tuple(indices), lookup[codes], spellings)

    def take_spellings(self, rows: Selection) -> CategoricalColumn:
        """Return some rows, with each spelling as a separate name."""
        return replace(self, normalized=self.spellings).take(rows)


def parse_list(text: str) -> list[str] | None:
    """Return the items of a list in JSON, in Python's repr, or in Label Studio's ``choices``."""
    if _REPR_LIST.fullmatch(text):
        return [item.strip() for item in text.split("'")[1::2] if item.strip()]
    with suppress(ValueError, RecursionError):
        value = json.loads(text) if text.startswith(("[", "{")) else None
        value = value["choices"] if isinstance(value, dict) and [*value] == ["choices"] else value
        if isinstance(value, list):
            return [item for item in map(str.strip, map(format_cell, value)) if item]
    return None


def parse_names(values: Any) -> RawCategoricalColumn:
    """Read `values` as labels or sources."""
    return RawCategoricalColumn.from_arrays([convert_series(pd.Series(values))])


def index_classes(labels: Iterable[Any]) -> dict[str, Any]:
    """Return one value for each normalised label, in the sorted order of ``classes_``."""
    classes: dict[str, Any] = {}
    for label in sorted(set(labels)):
        classes.setdefault(normalize_label(format_cell(label)), label)
    return classes


@dataclass(frozen=True, eq=False)
class CategoricalColumn:
    """A column of labels or sources: ``names[codes[row]]``."""

    names: tuple[str, ...]
    """The normalised names that occur, in code point order."""
    codes: NDArray[np.int32]
    spellings: Mapping[str, str]
    """How to show each name."""

    def take(self, rows: Selection) -> Self:
        """Return some rows, and only the names that they use."""
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        names = tuple(self.names[code] for code in used)
        return type(self)(names, codes.astype(np.int32), {n: self.spellings[n] for n in names})

    def remap_codes(self, names: Sequence[str]) -> NDArray[np.int32]:
        """Return each row's index in `names`, or -1."""
        indices = {name: index for index, name in enumerate(names)}
        return np.array([indices.get(name, -1) for name in self.names], np.int32)[self.codes]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Stack columns. The first to use a name spells it."""
        spellings = {n: s for part in reversed(parts) for n, s in part.spellings.items()}
        names = tuple(sorted(spellings))
        return cls(names, np.concatenate([part.remap_codes(names) for part in parts]), spellings)
