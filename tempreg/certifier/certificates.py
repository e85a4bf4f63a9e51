"""Each row's plurality vote, its certified radii, and the cheapest attack beyond them."""

from typing import NamedTuple, overload

import _tempreg
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tempreg.certifier.arguments import (
    as_array,
    build_timeline,
    call_kernel,
    validate_class_count,
    validate_thread_count,
)
from tempreg.certifier.matrix import VoteMatrix
from tempreg.certifier.trust import build_near_matrix
from tempreg.errors import InputError


class Certificates(NamedTuple):
    """Arrays of shape (rows,). A radius is a number of poisoned periods that the label survives."""

    label: NDArray[np.int32]
    """The winner, or -1 if every head abstained. Then every radius is 0."""
    earliness: NDArray[np.int32]
    """The radius for the newest periods."""
    duration: NDArray[np.int32]
    """The radius for any consecutive periods."""
    periods: NDArray[np.int32]
    """The radius for any periods, and so also for inserted or removed rows."""


class SourceCertificates(NamedTuple):
    """`Certificates` of a vote with source groups."""

    label: NDArray[np.int32]
    earliness: NDArray[np.int32]
    duration: NDArray[np.int32]
    periods: NDArray[np.int32]
    sources: NDArray[np.int32]
    """The radius for any sources, in every period and with any number of rows."""


type AnyCertificates = Certificates | SourceCertificates


@overload
def certify(
    votes: ArrayLike | VoteMatrix,
    n_classes: int | None = ...,
    coverage: int = ...,
    lag: int = ...,
    *,
    groups: None = ...,
    lost_sources: int = ...,
    distances: ArrayLike | None = ...,
    threshold: ArrayLike | None = ...,
    threads: int | None = ...,
) -> Certificates: ...
@overload
def certify(
    votes: ArrayLike | VoteMatrix,
    n_classes: int | None = ...,
    coverage: int = ...,
    lag: int = ...,
    *,
    groups: int,
    lost_sources: int = ...,
    distances: ArrayLike | None = ...,
    threshold: ArrayLike | None = ...,
    threads: int | None = ...,
) -> SourceCertificates: ...
def certify(
    votes: ArrayLike | VoteMatrix,
    n_classes: int | None = None,
    coverage: int = 1,
    lag: int = 0,
    *,
    groups: int | None = None,
    lost_sources: int = 0,
    distances: ArrayLike | None = None,
    threshold: ArrayLike | None = None,
    threads: int | None = None,
) -> AnyCertificates:
    """Return each row's plurality vote, and how many poisoned periods cannot change it.

    Parameters
    ----------
    votes : integer array of shape (rows, heads)
        One head for each period, oldest first. -1 abstains, and ties go to the smaller label.
        An array of any layout is read in place, also when it is memory-mapped.
    n_classes : int, optional
        The number of labels, if they were declared before any data was seen. Without it, an
        attacker may invent a label that wins ties.
    coverage : int
        The number of periods on which each head was trained, ending with its own.
    lag : int
        The number of periods that have passed since the newest head's.
    groups : int, optional
        The number of adjacent heads in each period, one for each group of sources. The result
        then has `sources` too. It cannot be combined with `distances`.
    lost_sources : int
        With `groups`, the three time radii also hold with this number of sources lost. They
        are 0 where `sources` is smaller. They are exact if the groups can be chosen in at most
        256 ways, and otherwise never too large.
    distances : array of shape (heads, heads), optional
    threshold : number, or array of shape (heads, heads), optional
        With these, only the heads in their `trust_set` vote, and the radii also hold against an
        attacker who forges the distances to the heads that they control.
    threads : int, optional
        The maximum number of threads. By default, one for each allowed core.

    Examples
    --------
    >>> certify([[2, 2, 2, 2, 2, 2, 2, 0, 1]], n_classes=3).earliness.tolist()
    [4]
    >>> certify([[0, 0, 0, 0, 0, 1]], n_classes=2, groups=3).sources.tolist()
    [1]
    """
    matrix = votes if isinstance(votes, VoteMatrix) else VoteMatrix(votes)
    timeline = build_timeline(
        matrix.head_count,
        coverage,
        lag,
        groups=groups,
        lost_argument=("lost_sources", lost_sources),
        is_filtered=distances is not None,
    )
    near = build_near_matrix(distances, threshold, matrix.head_count, threads)
    arguments = validate_class_count(n_classes), near, timeline, validate_thread_count(threads)
    result_type = Certificates if groups is None else SourceCertificates
    # Separate arrays, so that a caller who keeps one does not keep them all.
    columns = [np.empty(matrix.row_count, np.int32) for _ in result_type._fields]
    for rows, block in matrix.iterate_blocks():
        outputs = [column[rows] for column in columns]
        call_kernel(_tempreg.certify, block, matrix.first_row + rows.start, *arguments, outputs)
    return result_type(*columns)


def could_change(
    votes: ArrayLike,
    lost: ArrayLike,
    n_classes: int | None = None,
    *,
    distances: ArrayLike | None = None,
    threshold: ArrayLike | None = None,
    threads: int | None = None,
) -> NDArray[np.bool_]:
    """Mark the rows whose prediction an attacker who controls the `lost` heads could change.

    The result also holds in hindsight: if those heads were poisoned when they cast `votes`, every
    unmarked row has the prediction that it would have had without the poison.

    Parameters
    ----------
    votes, n_classes, distances, threshold, threads
        As for `certify`.
    lost : bool array of shape (heads,)
        The heads that cover a poisoned period. Head ``j`` covers the periods from
        ``j - coverage + 1`` to ``j``. With source groups, the heads ``k::groups`` are those
        that a source of group ``k`` can reach.

    Returns
    -------
    ndarray of bool, of shape (rows,)

    Examples
    --------
    >>> could_change([[0, 0, 0], [0, 1, 0]], [False, False, True], n_classes=2).tolist()
    [False, True]
    """
    matrix = VoteMatrix(votes)
    lost_mask = as_array("lost heads", lost)
    if lost_mask.dtype != np.bool_ or lost_mask.shape != (matrix.head_count,):
        raise InputError(
            f"The lost heads are {lost_mask.dtype.name} of shape {lost_mask.shape}. "
            f"Give True or False for each of the {matrix.head_count} heads."
        )
    near = build_near_matrix(distances, threshold, matrix.head_count, threads)
    arguments = validate_class_count(n_classes), near, lost_mask, validate_thread_count(threads)
    changed = np.empty(matrix.row_count, np.bool_)
    for rows, block in matrix.iterate_blocks():
        call_kernel(_tempreg.mark_changeable, block, rows.start, *arguments, changed[rows])
    return changed


class Explanation(NamedTuple):
    """An attack on one row. Heads and periods are each numbered from the oldest, which is 0."""

    label: int
    """The prediction, or -1 if every head abstained."""
    rival: int | None
    """The prediction after the attack. None is a label that the attacker invents."""
    heads: range
    """The shortest window of heads whose loss changes the prediction; of several, the newest."""
    periods: range
    """The fewest periods to poison to control those heads: one more than the certified duration."""


def explain(
    row: ArrayLike,
    n_classes: int | None = None,
    coverage: int = 1,
    *,
    groups: int | None = None,
    distances: ArrayLike | None = None,
    threshold: ArrayLike | None = None,
) -> Explanation:
    """Return the rival and the cheapest window that would change one prediction.

    With a filter, this is the cheapest window that cannot be proved harmless.

    Parameters
    ----------
    row : integer array of shape (heads,)
        One row of votes.
    n_classes, coverage, groups, distances, threshold
        As for `certify`. With `groups`, the window holds whole periods' heads.

    Examples
    --------
    >>> explain([2, 2, 2, 2, 2, 2, 2, 0, 1], n_classes=3)
    Explanation(label=2, rival=0, heads=range(4, 7), periods=range(4, 7))
    """
    votes = as_array("votes", row)
    if votes.ndim != 1:
        raise InputError(f"The votes have shape {votes.shape}. Give one row, of shape (heads,).")
    certificates = certify(
        votes[None], n_classes, coverage, groups=groups, distances=distances, threshold=threshold
    )
    label = int(certificates.label[0])
    group_count = groups or 1
    if label < 0:
        start = len(votes) // group_count - 1
        stop = len(votes) // group_count
        rival = None
    else:
        near = build_near_matrix(distances, threshold, len(votes), None)
        start, stop, rival = _tempreg.find_cheapest_attack(
            votes.astype(np.int32), label, n_classes, group_count, near
        )
    if rival is None and n_classes is not None:
        rival = 1 if label == 0 else 0
    periods = range(start, start + int(certificates.duration[0]) + 1)
    return Explanation(label, rival, range(start * group_count, stop * group_count), periods)
