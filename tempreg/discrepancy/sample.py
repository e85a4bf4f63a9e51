"""The rows of one source or one window, and their split into two folds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tempreg.data.features import Features

MAX_LABELS = 512
"""A classifier models at most this many labels, the most frequent. All rows are measured."""

MAX_COPIES = 4
"""Rows with equal features are copies of one item up to this many; more are a common value."""

_STRIDE = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Sample:
    """Labelled, encoded rows that a filter evaluates as a unit."""

    table: Features
    labels: NDArray[np.int32]
    """Codes that all the samples of a comparison share, in the order of the labels' names."""
    rows: NDArray[np.intp]
    """The row indices in `table`, which samples share without copying."""

    @classmethod
    def from_features(cls, features: Features, labels: NDArray[np.int32]) -> Self:
        """Wrap all the rows of a table."""
        return cls(features, labels, np.arange(len(labels)))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Merge samples of one table."""
        labels, rows = zip(*((part.labels, part.rows) for part in parts), strict=True)
        return cls(parts[0].table, np.concatenate(labels), np.concatenate(rows))

    @property
    def features(self) -> Features:
        """The rows' features, copied on each access."""
        return self.table.take(self.rows)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: NDArray[np.intp]) -> Self:
        """Return the sample of the selected `rows`."""
        return type(self)(self.table, self.labels[rows], self.rows[rows])

    def subsample_rows(self, max_row_count: int) -> Self:
        """Return at most `max_row_count` rows, evenly spaced."""
        return (
            self
            if len(self) <= max_row_count
            else self.take(np.arange(max_row_count) * len(self) // max_row_count)
        )

    def split_by_group(self, groups: NDArray[np.integer[Any]]) -> list[Self]:
        """Return the rows of group 0, of group 1, and so on."""
        order = np.argsort(groups, kind="stable")
        ends = np.cumsum(np.bincount(groups))
        return [self.take(rows) for rows in np.split(order, ends[:-1])]

    def split_folds(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the row indices of two folds, which depend only on the rows' content.

        A hash of the features selects the fold, so an item is never both fitted and measured, even
        if two sources labelled it. A common value alternates between folds, so that both learn it.
        """
        keys = hash_inputs(self.features)
        order = np.lexsort((self.labels, keys))
        keys = keys[order]
        if (keys[MAX_COPIES:] == keys[:-MAX_COPIES]).any():
            run_starts = keys.searchsorted(keys)
            is_common = keys.searchsorted(keys, "right") - run_starts > MAX_COPIES
            keys += np.where(is_common, np.arange(len(keys)) - run_starts, 0).astype(np.uint64)
        is_first = _mix_bits(keys) % 2 == 0
        return order[is_first], order[~is_first]


def hash_inputs(features: Features) -> NDArray[np.uint64]:
    """Hash each row's features."""
    cells = np.ascontiguousarray(features.numbers).view(np.uint32)
    if features.categories.size:
        cells = np.hstack([cells, features.categories])
    return _mix_bits(np.einsum("ij,j->i", cells, _get_multipliers(cells.shape[1])))


@cache
def _get_multipliers(column_count: int) -> NDArray[np.uint64]:
    return _mix_bits(np.arange(column_count, dtype=np.uint64)) | np.uint64(1)


def _mix_bits(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Mix the bits of `values`, so that every output bit depends on every input bit."""
    for shift in (32, 29):
        values = (values + _STRIDE) * _STRIDE
        values ^= values >> shift
    return values
