"""A fitted linear head in plain arrays. Voting does not import torch."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import _tempreg
import numpy as np
from numpy.typing import NDArray

from tempreg.compute.hardware import get_gpu_name
from tempreg.data.features import Features
from tempreg.errors import InputError
from tempreg.heads.base import FloatArray
from tempreg.settings.runtime import RuntimeOptions

_BLOCK_CELLS = 2**20
_MIN_GPU_ROWS = 256
_COLUMN_STRIDE = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class LinearHead:
    """Scores each label as ``inputs @ weights + bias``, plus a term for each category.

    Scaling and the filling of missing values are folded into the weights. The four arrays are
    the stored format, with `build_inputs` and `compute_category_keys`, which give them their
    meaning.
    """

    labels: tuple[str, ...]
    """The identities of the labels in its window, in code point order."""
    spellings: tuple[str, ...]
    weights: FloatArray
    """Shape (inputs, labels): float32 for embeddings alone, else float64.

    A detector's head may have several columns for its negative label, one for each
    subclass, whose odds are summed. The positive label's column is the last.
    """
    bias: FloatArray
    """Shape (labels,)."""
    categories: NDArray[np.uint64]
    """Shape (category_count,): the sorted keys of the known categories. Others add 0."""
    category_weights: FloatArray
    """Shape (category_count, labels)."""

    @classmethod
    def from_arrays(
        cls, labels: Sequence[str], spellings: Sequence[str], arrays: Mapping[str, NDArray[Any]]
    ) -> Self:
        """Rebuild a head from the result of `to_arrays`."""
        return cls(tuple(labels), tuple(spellings), **arrays)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the fitted parameters, as contiguous arrays."""
        names = ("weights", "bias", "categories", "category_weights")
        return {name: np.ascontiguousarray(getattr(self, name)) for name in names}

    @cached_property
    def digest(self) -> str:
        """A digest of all parameters that determine its votes."""
        arrays = self.to_arrays()
        shapes = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
        digest = hashlib.sha256(json.dumps([self.labels, shapes]).encode())
        for array in arrays.values():
            digest.update(array.tobytes())
        return digest.hexdigest()[:32]

    @property
    def has_subclasses(self) -> bool:
        """Whether this is a detector's head with several subclasses of the negative label."""
        return len(self.bias) > len(self.labels) > 0

    def compute_scores(self, features: Features) -> FloatArray:
        """Return each label's score, of shape (rows, labels). The highest gets the vote."""
        with np.errstate(all="ignore"):
            scores = self.score_inputs(build_inputs(features), compute_category_keys(features))
            if self.has_subclasses:
                return np.column_stack([np.logaddexp.reduce(scores[:, :-1], 1), scores[:, -1]])
        return scores

    def vote(self, features: Features) -> NDArray[np.int16]:
        """Return an index into `labels` for each row."""
        return self.stack([self]).vote(features)[:, 0]

    @classmethod
    def stack(
        cls, heads: Sequence[LinearHead], runtime: RuntimeOptions | None = None
    ) -> LinearHeadBatch:
        """Prepare heads to vote in one matrix product."""
        return LinearHeadBatch(heads, runtime)

    def score_inputs(self, inputs: FloatArray, keys: NDArray[np.uint64]) -> FloatArray:
        """Score the results of `build_inputs` and `compute_category_keys`, which heads share."""
        scores: FloatArray = inputs.dot(self.weights)
        scores += self._compute_offsets(keys)
        return scores

    def _compute_offsets(self, keys: NDArray[np.uint64]) -> FloatArray:
        """Return the bias plus the categories' terms, in a shape that adds to (rows, labels)."""
        offsets = self.bias[None]
        if len(self.categories):
            for column in find_key_indices(self.categories, keys).T:
                offsets = offsets + self._category_terms[column]
        return offsets

    @cached_property
    def _category_terms(self) -> FloatArray:
        return np.pad(self.category_weights, [(0, 1), (0, 0)])


class LinearHeadBatch:
    """One or more heads, stacked so that a single matrix product scores them all.

    A vote depends on its head and its row alone: not on other heads, other rows or threads. The
    last bits of a matrix product do, so labels that are within rounding error of a row's best
    score are compared again by arithmetic that does not. So a GPU, which `runtime` may offer for
    large blocks of embeddings, gives the very same votes.
    """

    def __init__(self, heads: Sequence[LinearHead], runtime: RuntimeOptions | None = None) -> None:
        self._heads = heads
        self._runtime = runtime
        self._weights: FloatArray = np.concatenate(
            [head.weights for head in heads], axis=1
        ).T.copy()
        self._bias = np.concatenate([head.bias for head in heads])[:, None]
        self._label_counts = np.array([len(head.bias) for head in heads], np.int32)
        self._starts = self._label_counts.cumsum() - self._label_counts
        self._is_categorical = any(len(head.categories) for head in heads)
        self._subclass_head_indices = [
            index for index, head in enumerate(heads) if head.has_subclasses
        ]
        norms = np.linalg.norm(self._weights.astype(np.float64), axis=1)
        self._max_norms = np.maximum.reduceat(norms, self._starts)
        self._block_row_count = max(_BLOCK_CELLS // max(self._weights.shape), 1)

    def vote(self, features: Features) -> NDArray[np.int16]:
        """Return each head's vote, as an index into its own labels, of shape (rows, heads)."""
        votes = np.empty((len(self._heads), len(features)), np.int16)
        with np.errstate(all="ignore"):  # A row that overflows leaves every label in contention.
            for start in range(0, len(features), self._block_row_count):
                rows = slice(start, start + self._block_row_count)
                votes[:, rows] = self._vote_block(features.take(rows))
        if self._subclass_head_indices:
            votes[self._subclass_head_indices] = (
                self.compute_positive_scores(features).T[self._subclass_head_indices] > 0.5
            )
        return votes.T

    def compute_positive_scores(self, features: Features) -> NDArray[np.float64]:
        """Return each detector head's score, of shape (rows, heads)."""
        scores = np.empty((len(features), len(self._heads)))
        for start in range(0, len(features), self._block_row_count):
            block = slice(start, start + self._block_row_count)
            rows = features.take(block)
            offsets = (
                self._compute_offsets(compute_category_keys(rows))
                if self._is_categorical
                else self._bias
            )
            probabilities = np.empty((len(rows), len(self._bias) - len(self._heads)))
            probabilities[:] = self._compute_log_odds(offsets)
            _tempreg.compute_linear_probabilities(
                self._build_checked_inputs(rows), self._log_odds_weights, probabilities
            )
            scores[block] = self._combine_subclasses(probabilities)
        return scores

    def _compute_log_odds(self, terms: FloatArray) -> NDArray[np.float64]:
        """Return each head's last row of `terms` minus each of its other rows, as columns."""
        positives = self._starts + self._label_counts - 1
        head_terms = terms[positives.repeat(self._label_counts - 1)].astype(np.float64)
        return np.ascontiguousarray((head_terms - np.delete(terms, positives, axis=0)).T)

    @cached_property
    def _log_odds_weights(self) -> NDArray[np.float64]:
        return self._compute_log_odds(self._weights)

    def _combine_subclasses(self, probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
        """Combine the `probabilities` against each subclass into one score for each head."""
        if not self._subclass_head_indices:
            return probabilities
        first_columns = self._starts - np.arange(len(self._heads))
        scores = probabilities[:, first_columns]
        with np.errstate(divide="ignore", over="ignore"):
            for head in self._subclass_head_indices:
                odds = (
                    1 / probabilities[:, first_columns[head] :][:, : self._label_counts[head] - 1]
                    - 1
                )
                # Unlike a sum, cumsum adds in a fixed order for any array shape.
                scores[:, head] = 1 / (1 + odds.cumsum(axis=1)[:, -1])
        return scores

    def _build_checked_inputs(self, features: Features) -> FloatArray:
        inputs = build_inputs(features)
        if inputs.shape[1] != self._weights.shape[1]:
            raise InputError(
                f"The input has {inputs.shape[1]} values in each row, but the model expects "
                f"{self._weights.shape[1]} features. Pass the training columns, or "
                " embeddings from the same encoder."
            )
        return inputs

    def _vote_block(self, features: Features) -> NDArray[np.int16]:
        inputs = self._build_checked_inputs(features)
        products = self._multiply(inputs, features)
        offsets = (
            self._compute_offsets(compute_category_keys(features))
            if self._is_categorical
            else self._bias
        )
        return compute_argmax(
            self._label_counts, self._max_norms, self._weights, inputs, products, offsets
        )

    def _multiply(self, inputs: FloatArray, features: Features) -> FloatArray:
        if features.embedded and len(inputs) >= _MIN_GPU_ROWS and self._gpu_multiplier:
            return self._gpu_multiplier(inputs)
        number_count = features.numbers.shape[1]
        # Where no value is missing, the flags are all 0: up to half of the work.
        used_columns = slice(None if inputs[:, number_count:].any() else number_count)
        products: FloatArray = self._weights[:, used_columns] @ inputs[:, used_columns].T
        return products

    @cached_property
    def _gpu_multiplier(self) -> Callable[[FloatArray], FloatArray] | None:
        if self._runtime is None or not get_gpu_name(self._runtime):
            return None
        from tempreg.heads.linear.gpu import create_multiplier

        return create_multiplier(self._runtime, self._weights)

    def _compute_offsets(self, keys: NDArray[np.uint64]) -> FloatArray:
        offsets = self._bias.repeat(len(keys), axis=1)
        for head, head_terms in zip(self._heads, np.split(offsets, self._starts[1:]), strict=True):
            head_terms[:] = head._compute_offsets(keys).T
        return offsets


def build_inputs(features: Features) -> FloatArray:
    """Return what the weights multiply, of shape (rows, inputs), with 0 where a value is missing.

    The numbers are followed by a flag for each measurement, set where it is missing. Unless all
    are an embedding they are widened to float64, since folded weights must cancel offsets as
    large as a timestamp.
    """
    numbers = features.numbers
    is_missing = np.isnan(numbers)
    filled = np.where(is_missing, np.float32(0), numbers) if is_missing.any() else numbers
    if features.embedded:
        return np.ascontiguousarray(filled)
    flags = is_missing[:, features.embedding_columns :]
    return np.concatenate([filled, flags], axis=1, dtype=np.float64)


def get_embedding_width(features: Features) -> int:
    """Return how many leading numbers are an embedding, alone or beside other features."""
    return features.numbers.shape[1] if features.embedded else features.embedding_columns


def compute_category_keys(features: Features) -> NDArray[np.uint64]:
    """Return a key for each categorical cell, derived from its column and its value."""
    return features.categories + compute_key_offsets(features.categories.shape[1])


def compute_key_offsets(column_count: int) -> NDArray[np.uint64]:
    """Return what `compute_category_keys` adds to the digests of each categorical column."""
    return np.arange(column_count, dtype=np.uint64) * _COLUMN_STRIDE


def find_key_indices(sorted_keys: NDArray[np.uint64], keys: NDArray[np.uint64]) -> NDArray[np.intp]:
    """Return the index of each of `keys` in the non-empty `sorted_keys`, or -1."""
    indices = sorted_keys.searchsorted(keys)
    return np.where(sorted_keys.take(indices, mode="clip") == keys, indices, -1)


def compute_argmax(
    label_counts: NDArray[np.int32],
    max_norms: NDArray[np.float64],
    weights: NDArray[np.floating[Any]],
    inputs: NDArray[np.floating[Any]],
    products: NDArray[np.floating[Any]],
    offsets: NDArray[np.floating[Any]],
) -> NDArray[np.int16]:
    """Return an index into each head's labels, of shape (heads, rows).

    Labels within rounding error of a row's best score are scored again from `weights` and
    `inputs`, in double precision and a fixed order. A tie goes to the first.

    Parameters
    ----------
    label_counts, max_norms : ndarray of shape (heads,)
        Each head's number of labels, and the largest Euclidean norm of their weights.
    weights : ndarray of shape (labels, width)
        The weights of all heads, concatenated.
    inputs : ndarray of shape (rows, width)
    products : ndarray of shape (labels, rows)
        ``weights @ inputs.T``, in the precision of `weights`.
    offsets : ndarray of shape (labels, 1) or (labels, rows)
        Added to the products.
    """
    votes = np.empty((len(label_counts), len(inputs)), np.int16)
    _tempreg.compute_argmax(label_counts, max_norms, weights, inputs, products, offsets, votes)
    return votes
