"""The results that all filters share, and the majority rule. Importing it is cheap."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tempreg.certifier import trust_set

MIN_MAJORITY_SIZE = 3
"""Of two samples that differ, neither has a majority."""


MAJORITY_DROPPED = "The source filter left out most of the rows"


@dataclass(frozen=True, eq=False)
class Comparison:
    """Two symmetric matrices of shape (samples, samples)."""

    distances: NDArray[np.float64]
    """From 0 to 1, or +inf where a pair was not or could not be measured. The diagonal is 0."""
    thresholds: NDArray[np.float64]

    @property
    def is_near(self) -> NDArray[np.bool_]:
        """Whether each pair's distance is below its threshold. The diagonal is True."""
        return self.distances < self.thresholds


@dataclass(frozen=True, eq=False)
class FilterDecisions:
    """A filter's decision for each sample."""

    scores: NDArray[np.float64]
    """From 0 (like the others, or the reference) to 1. +inf if unmeasurable."""
    weights: NDArray[np.float64]
    """The weight of each of a sample's rows. 0 drops it."""
    reasons: dict[int, str]
    """The reason for each dropped sample."""
    note: str | None
    """A caveat on the decisions as a whole."""
    comparison: Comparison | None = None
    """The distances, if the decisions are based on any."""
    examples: Mapping[int, Mapping[int, int]] = field(default_factory=dict)
    """For a dropped sample, rows of its table that show the reason, and their expected labels."""
    unknown: Mapping[int, str] = field(default_factory=dict)
    """The samples that are kept for lack of evidence, with the cause."""

    @classmethod
    def keep_all(
        cls,
        scores: NDArray[np.float64],
        note: str,
        cause: str,
        comparison: Comparison | None = None,
    ) -> Self:
        """Return decisions that keep every sample as unknown, for one `cause`."""
        unknown = dict.fromkeys(range(len(scores)), cause)
        return cls(scores, np.ones(len(scores)), {}, note, comparison, unknown=unknown)


def mark_untrusted(
    distances: NDArray[np.float64],
    thresholds: NDArray[np.float64],
    is_present: NDArray[np.bool_] | None = None,
    *,
    certified: bool = False,
) -> NDArray[np.bool_]:
    """Mark the `is_present` samples, by default all, that are near fewer than half of the others.

    If the result decides which heads vote, it is `certified`, and empty slots count among the
    others, since an attacker could fill them. A report excludes them, since many empty slots alone
    would determine the result.
    """
    is_present = np.ones(len(distances), np.bool_) if is_present is None else is_present
    if certified:
        return is_present & ~trust_set(distances, thresholds)
    is_untrusted = np.zeros_like(is_present)
    if is_present.sum() >= MIN_MAJORITY_SIZE:
        pairs = np.s_[:] if is_present.all() else np.ix_(is_present, is_present)
        is_untrusted[is_present] = ~trust_set(distances[pairs], thresholds[pairs])
    return is_untrusted


def prepend_dropped_rows(note: str | None, dropped_count: int, row_count: int) -> str | None:
    """Prefix `note` with `dropped_count`, if that is more than half of `row_count`."""
    if 2 * dropped_count <= row_count:
        return note
    return f"{MAJORITY_DROPPED}: {dropped_count:,} of {row_count:,}. {note or ''}".rstrip()


def reports_majority_dropped(note: str | None) -> bool:
    """Return whether `note` reports that most rows were dropped. A summary shows that first."""
    return note is not None and note.startswith(MAJORITY_DROPPED)
