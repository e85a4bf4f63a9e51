"""A fitted head of decision trees in plain arrays. Voting imports no tree library."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import _tempreg
import numpy as np
from numpy.typing import NDArray

from tempreg.data.features import Features
from tempreg.errors import InputError
from tempreg.heads.linear.head import compute_category_keys
from tempreg.settings.runtime import RuntimeOptions

LEAF = -1
"""The test of a node that has no children."""

_ARRAY_DTYPES = {
    "columns": np.uint32,
    "categories": np.uint64,
    "category_inputs": np.float32,
    "tree_sizes": np.int32,
    "tests": np.int32,
    "values": np.float32,
    "targets": np.uint16,
    "bias": np.float32,
}


class TreeHead:
    """Scores each label as its bias plus the values of the leaves for it that a row ends in.

    The trees test a row's *inputs*: its numbers, and then a few for each of its categories.
    These arrays are the stored format:

    columns : (2,)
        How many numbers and how many categories a row has.
    categories : (known,), category_inputs : (known, width)
        The sorted `compute_category_keys` that it knows, and the inputs for each. Any other gives
        zeros.
    tree_sizes : (trees,)
        How many nodes each tree has. The trees are concatenated, each with its root first.
    tests, values, targets : (nodes,)
        A node whose test is `LEAF` adds its value to the score of the label `target`. Any other
        sends a row to its tree's node `target`, or to the next if input ``test // 2`` is above its
        value. A missing input counts as infinite if the test is odd, and else is above nothing.
    bias : (labels,)

    Arrays that do not fit this raise `KeyError`, `TypeError` or `ValueError`.
    """

    def __init__(
        self, labels: Sequence[str], spellings: Sequence[str], arrays: Mapping[str, NDArray[Any]]
    ) -> None:
        self.labels = tuple(labels)
        self.spellings = tuple(spellings)
        self._arrays: dict[str, NDArray[Any]] = {
            name: arrays[name].astype(dtype, order="C", casting="no", copy=False)
            for name, dtype in _ARRAY_DTYPES.items()
        }
        if arrays["bias"].shape != (len(labels),):
            raise ValueError(f"bias has shape {arrays['bias'].shape}, expected ({len(labels)},).")
        self._kernel = _tempreg.Trees(*self._arrays.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.labels, self.spellings, self._arrays)

    @classmethod
    def from_arrays(
        cls, labels: Sequence[str], spellings: Sequence[str], arrays: Mapping[str, NDArray[Any]]
    ) -> Self:
        """Rebuild a head from the result of `to_arrays`."""
        return cls(labels, spellings, arrays)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the fitted parameters, as contiguous arrays."""
        return dict(self._arrays)

    @cached_property
    def digest(self) -> str:
        """A digest of all parameters that determine its votes."""
        shapes = {name: array.shape for name, array in self._arrays.items()}
        content = b"".join(array.tobytes() for array in self._arrays.values())
        return hashlib.sha256(json.dumps([self.labels, shapes]).encode() + content).hexdigest()[:32]

    def compute_scores(self, features: Features) -> NDArray[np.float64]:
        """Return each label's score, of shape (rows, labels). The highest gets the vote."""
        scores = np.empty((len(features), len(self.labels)))
        return _run_kernel(
            _tempreg.compute_tree_scores, self._kernel, features, scores, thread_count=1
        )

    def vote(self, features: Features) -> NDArray[np.int16]:
        """Return an index into `labels` for each row."""
        return self.stack([self]).vote(features)[:, 0]

    @classmethod
    def stack(
        cls, heads: Sequence[TreeHead], runtime: RuntimeOptions | None = None
    ) -> TreeHeadBatch:
        """Prepare heads to vote in one pass over the rows."""
        return TreeHeadBatch(heads, (runtime.threads if runtime else None) or 0)


@dataclass(frozen=True)
class TreeHeadBatch:
    """One or more heads, scored on `thread_count` threads. 0 means every core."""

    heads: Sequence[TreeHead]
    thread_count: int

    def vote(self, features: Features) -> NDArray[np.int16]:
        """Return each head's vote, as an index into its own labels, of shape (rows, heads)."""
        return self._evaluate_heads(_tempreg.compute_tree_votes, features, np.int16)

    def compute_positive_scores(self, features: Features) -> NDArray[np.float64]:
        """Return each detector head's score, of shape (rows, heads)."""
        return self._evaluate_heads(_tempreg.compute_tree_probabilities, features, np.float64)

    def _evaluate_heads(
        self, kernel: Callable[..., None], features: Features, dtype: type
    ) -> NDArray[Any]:
        out: NDArray[Any] = np.empty((len(features), len(self.heads)), dtype)
        return _run_kernel(
            kernel, [head._kernel for head in self.heads], features, out, self.thread_count
        )


def _run_kernel[Out: NDArray[Any]](
    kernel: Callable[..., None], trees: Any, features: Features, out: Out, thread_count: int
) -> Out:
    try:
        kernel(trees, features.numbers, compute_category_keys(features), out, thread_count)
    except ValueError:
        raise InputError(
            "These rows have other columns than the model's trees were grown on. "
            "Give it the same columns, or embeddings from the same encoder."
        ) from None
    return out
