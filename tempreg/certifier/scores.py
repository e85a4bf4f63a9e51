"""The median of the heads' scores, and the bounds that it is proved to stay within."""

from numbers import Real
from typing import Any, NamedTuple

import _tempreg
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tempreg.certifier.arguments import (
    Timeline,
    build_timeline,
    call_kernel,
    validate_integer,
    validate_thread_count,
)
from tempreg.certifier.matrix import HeadMatrix
from tempreg.certifier.trust import build_near_matrix
from tempreg.errors import InputError


class CertifiedScores(NamedTuple):
    """Arrays of shape (rows,)."""

    score: NDArray[np.float64]
    """The lower median, or NaN if every head abstains."""
    low: NDArray[np.float64]
    """No attack takes the score below this. It is minus infinity if there is no such bound."""
    high: NDArray[np.float64]
    """No attack takes the score above this. It is infinity if there is no such bound."""


class ScoreMatrix(HeadMatrix):
    """Real numbers, and NaN to abstain."""

    name = "scores"

    @staticmethod
    def is_readable(dtype: np.dtype[Any]) -> bool:
        """Return whether `dtype` is float32 or float64 in native byte order."""
        return dtype.char in "fd" and dtype.isnative

    @staticmethod
    def convert_block(block: NDArray[Any], first_row: int) -> NDArray[Any]:
        """Return `block` as native floats."""
        if block.dtype.kind not in "biuf":
            for (row, head), score in np.ndenumerate(block):
                if not isinstance(score, Real):
                    raise InputError(
                        f"The score at row {first_row + row}, head {head} is "
                        f"{block.item(row, head)!r:.40}, in a matrix of {block.dtype.name}. "
                        "Give real numbers, and NaN to abstain."
                    )
        return block if ScoreMatrix.is_readable(block.dtype) else block.astype(np.float64)


def certify_scores(
    scores: ArrayLike,
    *,
    earliness: int = 0,
    duration: int = 0,
    periods: int = 0,
    sources: int = 0,
    coverage: int = 1,
    lag: int = 0,
    groups: int | None = None,
    distances: ArrayLike | None = None,
    threshold: ArrayLike | None = None,
    threads: int | None = None,
) -> CertifiedScores:
    """Return the median of each row's scores, and the bounds that no attack can take it past.

    Of ``m`` scores, the median is the ``ceil(m / 2)``-th smallest. The bounds agree with `certify`
    on the votes ``scores > t``, for any ``t``: a positive row has the radius exactly if
    ``low > t``, and a negative one exactly if ``high <= t``. They are exact where the radii are.

    Parameters
    ----------
    scores : real array of shape (rows, heads)
        One head for each period, oldest first. NaN abstains, and infinities count as scores.
        Arrays of float32 and float64 are read in place.
    earliness, duration, periods : int
        The number of poisoned periods: the newest, any consecutive ones, or any at all. Give at
        most one of the three.
    sources : int
        With `groups`, the number of sources that the attacker controls besides those periods.
    coverage, lag, groups, distances, threshold, threads
        As for `certify`. `threshold` is the filter's limit on distances, not one on scores.

    Examples
    --------
    >>> bounds = certify_scores([[0.1, 0.9, 0.6, 0.7, 0.8]], duration=1)
    >>> bounds.low.tolist(), bounds.score.tolist(), bounds.high.tolist()
    ([0.6], [0.7], [0.8])
    """
    matrix = ScoreMatrix(scores)
    timeline = build_timeline(
        matrix.head_count,
        coverage,
        lag,
        groups=groups,
        lost_argument=("sources", sources),
        is_filtered=distances is not None,
    )
    near = build_near_matrix(distances, threshold, matrix.head_count, threads)
    threat = _build_time_threat(timeline, earliness, duration, periods)
    arguments = near, timeline, threat, validate_thread_count(threads)
    score, low, high = (np.empty(matrix.row_count) for _ in CertifiedScores._fields)
    for rows, block in matrix.iterate_blocks():
        call_kernel(_tempreg.bound_scores, block, *arguments, score[rows], low[rows], high[rows])
    return CertifiedScores(score, low, high)


def _build_time_threat(
    timeline: Timeline, earliness: int, duration: int, periods: int
) -> tuple[int, int, int]:
    """Return the lost heads, in periods: a suffix length, a window length and a run count."""
    suffix_length = validate_integer("earliness", earliness, 0)
    window_length = validate_integer("duration", duration, 0)
    run_count = validate_integer("periods", periods, 0)
    if (suffix_length, window_length, run_count).count(0) < 2:
        raise InputError(
            "Bounds are for one threat in time. Give only one of earliness, duration and periods."
        )
    return (
        min(max(suffix_length - timeline.lag, 0), timeline.period_count),
        min(window_length + timeline.coverage - 1, timeline.period_count) if window_length else 0,
        min(run_count, timeline.period_count),
    )
