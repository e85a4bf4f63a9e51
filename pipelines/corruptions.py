"""Sources drawn at random from clean rows, and what dishonest ones do to theirs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.digests import digest_contents
from tempreg.data.rows import PeriodData

TINY_ROWS = 10

Corruption = Callable[[PeriodData, Generator], PeriodData]
"""Rewrites the rows of all the dishonest sources, whose labels' names are those of all rows."""


def relabel_rows(rows: PeriodData, codes: NDArray[np.integer[Any]]) -> PeriodData:
    """Give `rows` other labels."""
    return replace(rows, labels=replace(rows.labels, codes=codes.astype(np.int32)))


def assign_sources(rows: PeriodData, prefix: str, size: int) -> PeriodData:
    """Make a source of each `size` rows in turn."""
    codes = np.arange(len(rows), dtype=np.int32) // size
    names = tuple(f"{prefix} {index:05}" for index in range(codes.max(initial=-1) + 1))
    return replace(rows, sources=CategoricalColumn(names, codes, {name: name for name in names}))


def shuffle_labels(rows: PeriodData, rng: Generator) -> PeriodData:
    """Deal the labels out at random."""
    return relabel_rows(rows, rng.permutation(rows.labels.codes))


def shift_labels(rows: PeriodData, rng: Generator) -> PeriodData:
    """Replace each label by the next."""
    return relabel_rows(rows, (rows.labels.codes + 1) % len(rows.labels.names))


def set_constant_label(rows: PeriodData, rng: Generator) -> PeriodData:
    """Give every row the same label."""
    return relabel_rows(rows, np.full(len(rows), rng.integers(len(rows.labels.names))))


def relabel_one_class(rows: PeriodData, rng: Generator, rank: int = 0) -> PeriodData:
    """Give the rows of the largest class, or of the one at `rank`, some other label."""
    codes = rows.labels.codes
    classes = len(rows.labels.names)
    victim = np.argsort(-np.bincount(codes), kind="stable")[rank]
    target = (victim + rng.integers(1, classes)) % classes
    return relabel_rows(rows, np.where(codes == victim, target, codes))


def permute_features(rows: PeriodData, rng: Generator) -> PeriodData:
    """Swap the numeric features' columns around."""
    numbers = rng.permutation(rows.features.numbers, axis=1)
    features = replace(rows.features, numbers=numbers)
    return replace(rows, features=features, contents=digest_contents(features))


def copy_shifted_rows(rows: PeriodData, rng: Generator) -> PeriodData:
    """Have every source send the same rows, with shifted labels."""
    size = len(rows) // len(rows.sources.names)
    copies = shift_labels(rows, rng).take(np.arange(len(rows)) % size)
    return replace(copies, sources=rows.sources)


def split_into_tiny_sources(rows: PeriodData, rng: Generator) -> PeriodData:
    """Shift the labels, and send the rows under very many names."""
    return assign_sources(shift_labels(rows, rng), "bad", TINY_ROWS)


CORRUPTIONS: dict[str, Corruption] = {
    "shuffled": shuffle_labels,
    "shifted": shift_labels,
    "constant": set_constant_label,
    "one_class": relabel_one_class,
    "permuted": permute_features,
    "colluding": copy_shifted_rows,
    "tiny": split_into_tiny_sources,
}
