"""The categories that the heads of a vote know, by which a prediction reports unknown ones."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tempreg.data.conversion import KnownCategories
from tempreg.heads.base import Head
from tempreg.heads.linear.head import LinearHead, compute_key_offsets
from tempreg.heads.trees.head import TreeHead


def collect_known_categories(heads: Sequence[Head], column_count: int) -> KnownCategories:
    """Return the categories that any of `heads` knows, for each categorical column.

    A column is not checked unless most heads use it, since trees store no category of a column
    that is constant. A custom estimator does not expose its categories, so none is checked.
    """
    built_in_heads = [head for head in heads if isinstance(head, LinearHead | TreeHead)]
    if not (built_in_heads and column_count):
        return []
    keys = np.unique(np.concatenate([head.to_arrays()["categories"] for head in built_in_heads]))
    use_counts = np.sum([_find_used_columns(head, column_count) for head in built_in_heads], axis=0)
    return [
        (keys, offset) if 2 * use_count > len(heads) else None
        for offset, use_count in zip(compute_key_offsets(column_count), use_counts, strict=True)
    ]


def _find_used_columns(head: LinearHead | TreeHead, column_count: int) -> NDArray[np.bool_]:
    """Return True for each categorical column that can affect the vote of `head`."""
    arrays = head.to_arrays()
    if isinstance(head, LinearHead) or not len(arrays["categories"]):
        return np.full(column_count, len(arrays["categories"]) > 0)
    # The inputs of a tree are the numbers, and then equally many for each categorical column.
    input_indices = arrays["tests"] // 2 - int(arrays["columns"][0])
    return np.isin(np.arange(column_count), input_indices // arrays["category_inputs"].shape[1])
