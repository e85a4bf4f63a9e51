"""The trust set of sources, computed from their pairwise distances."""

from typing import Any

import _tempreg
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tempreg.certifier.arguments import as_array, call_kernel, validate_thread_count
from tempreg.errors import InputError

type FloatMatrix = NDArray[np.floating[Any]]


def trust_set(
    d: ArrayLike, threshold: ArrayLike, *, threads: int | None = None
) -> NDArray[np.bool_]:
    """Mark the sources that have ``d < threshold`` to at least ``sources // 2`` others.

    Parameters
    ----------
    d : array of shape (sources, sources)
        Symmetric distances; ``inf`` where one cannot be measured. The diagonal is ignored.
        Arrays of float32 and float64 are read in place.
    threshold : number, or array of shape (sources, sources)
        Symmetric too.
    threads : int, optional
        The maximum number of threads. By default, one for each allowed core.

    Returns
    -------
    ndarray of bool, of shape (sources,)
    """
    distances = _as_distances(d)
    thresholds = _as_thresholds(threshold, distances)
    trusted = np.empty(len(distances), np.bool_)
    call_kernel(
        _tempreg.mark_trusted, distances, thresholds, validate_thread_count(threads), trusted
    )
    return trusted


def source_scores(d: ArrayLike, *, threads: int | None = None) -> NDArray[np.float64]:
    """Return each source's ``sources // 2``-th smallest distance to another.

    A source is trusted under any one threshold above its score. A single source scores 0.

    Parameters
    ----------
    d, threads
        As for `trust_set`.

    Returns
    -------
    ndarray of shape (sources,)
    """
    distances = _as_distances(d)
    scores = np.empty(len(distances), np.float64)
    call_kernel(_tempreg.score_sources, distances, validate_thread_count(threads), scores)
    return scores


def build_near_matrix(
    distance_values: ArrayLike | None,
    threshold: ArrayLike | None,
    head_count: int,
    threads: int | None,
) -> NDArray[np.bool_] | None:
    """Return the (heads, heads) mask of ``distance < threshold``, or None without a filter."""
    if distance_values is None and threshold is None:
        return None
    if distance_values is None or threshold is None:
        raise InputError("The filter needs both distances and a threshold. Give both or neither.")
    distances = _as_distances(distance_values)
    if len(distances) != head_count:
        raise InputError(
            f"The distances have shape {distances.shape}, but there are {head_count} heads. "
            "Give a row and a column for each."
        )
    thresholds = _as_thresholds(threshold, distances)
    near = np.empty(distances.shape, np.bool_)
    call_kernel(_tempreg.mark_near, distances, thresholds, validate_thread_count(threads), near)
    return near


def _as_distances(values: ArrayLike) -> FloatMatrix:
    distances = _as_float_array("distances", values)
    if distances.ndim != 2 or distances.shape[0] != distances.shape[1]:
        raise InputError(f"The distances have shape {distances.shape}. Give a square matrix.")
    return distances


def _as_thresholds(threshold: ArrayLike, distances: FloatMatrix) -> FloatMatrix:
    thresholds = _as_float_array("thresholds", threshold)
    if thresholds.shape == distances.shape:
        return thresholds
    if thresholds.ndim:
        raise InputError(
            f"The threshold has shape {thresholds.shape}. "
            f"Give one number, or a matrix of the distances' shape, {distances.shape}."
        )
    if np.isnan(thresholds):
        raise InputError("The threshold is NaN. Give a number.")
    if type(threshold) in (int, float):
        # As in NumPy's `d < 0.3`, a Python number takes the precision of the distances.
        thresholds = thresholds.astype(distances.dtype)
    return np.broadcast_to(thresholds, distances.shape)


def _as_float_array(name: str, values: ArrayLike) -> FloatMatrix:
    array = as_array(name, values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"The {name} have dtype {array.dtype.name}. Give real numbers.")
    return array.astype(np.float32 if array.dtype.char in "ef" else np.float64, copy=False)
