"""The input of the linear solvers, and statistics of it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

MAX_SINGLE_BLOCK_CELLS = 2**26
"""A window with at most this many rows times classes is one block. Stored digests depend on it."""
BLOCK_CELLS = 2**20


@dataclass(frozen=True, eq=False)
class TrainingTensors:
    """One window's rows in their canonical order, on the device to fit on."""

    x: Tensor
    """Shape (rows, columns), float32: centred, and with variances of about 1."""
    y: Tensor
    """Shape (rows,), int64. Every class below `class_count` occurs."""
    weights: Tensor
    """Shape (rows,), float32: positive, with mean 1."""
    class_count: int
    seed: int
    """Derived from these rows, for a randomised solver."""
    embedding_columns: int = 0
    """The number of leading columns that are an embedding."""
    measurement_count: int = 0
    """The number of numeric columns after the embedding. The remaining ones are indicators."""
    is_detector: bool = False
    """Whether the scores are used as log-odds. Otherwise only their argmax matters."""
    relative_tolerance: float = 0
    """L-BFGS stops when a step would reduce the loss by less than this fraction."""

    @property
    def is_mixed(self) -> bool:
        """Whether there are other columns beside an embedding."""
        return 0 < self.embedding_columns < self.x.shape[1]

    @property
    def indicator_columns(self) -> slice:
        """The columns for categories and missing values. Each takes two values, 1 apart."""
        return slice(self.embedding_columns + self.measurement_count, None)

    def split_into_blocks(self) -> list[slice]:
        """Split the rows into blocks whose matrix of rows by classes fits in memory."""
        row_count = len(self.y)
        block_size = (
            row_count
            if row_count * self.class_count <= MAX_SINGLE_BLOCK_CELLS
            else BLOCK_CELLS // self.class_count
        )
        return [slice(start, start + block_size) for start in range(0, row_count, block_size)]

    def encode_one_hot(self, block: slice, values: Tensor) -> Tensor:
        """Return a matrix of shape (rows in `block`, classes), with `values` at each class."""
        y = self.y[block, None]
        return self.x.new_zeros(len(y), self.class_count).scatter_(1, y, values[block, None])

    @cached_property
    def class_weights(self) -> Tensor:
        """Shape (classes,): the total weight of each class."""
        totals = self.x.new_zeros(self.class_count)
        for block in self.split_into_blocks():
            totals += self.encode_one_hot(block, self.weights).sum(0)
        return totals

    def compute_class_means(self) -> Tensor:
        """Return the weighted mean of each class, of shape (classes, columns)."""
        sums = self.x.new_zeros(self.class_count, self.x.shape[1])
        for block in self.split_into_blocks():
            sums += self.encode_one_hot(block, self.weights).T @ self.x[block]
        return sums / self.class_weights[:, None]

    def take(self, rows: Tensor) -> Self:
        """Return the selected `rows`, among which every class must occur."""
        weights = self.weights[rows]
        return replace(self, x=self.x[rows], y=self.y[rows], weights=weights / weights.mean())

    def split_by_column_type(self) -> list[Self]:
        """Return the embedding, the measurements and the indicators that exist, separately."""
        width = self.embedding_columns
        indicators = self.indicator_columns
        parts = (
            replace(self, x=self.x[:, :width], measurement_count=0),
            replace(self, x=self.x[:, width : indicators.start], embedding_columns=0),
            replace(self, x=self.x[:, indicators], embedding_columns=0, measurement_count=0),
        )
        return [part for part in parts if part.x.shape[1]]


_MIN_RELEVANCE = 1e-3


def estimate_relevance(tensors: TrainingTensors, means: Tensor) -> Tensor:
    """Return, for each column, the fraction of its between-class variance that is not noise.

       `means` are from `TrainingTensors.label_means`. The embedding is scored as a whole,
       and each indicator separately.
    Measurements get 1: they are few, and may matter only in combination.
    """
    width = tensors.embedding_columns
    indicators = tensors.indicator_columns
    degrees_of_freedom = tensors.class_count - 1
    row_weights = tensors.weights / len(tensors.x)
    variance = torch.zeros_like(means[0])
    for x, block_weights in zip(tensors.x.split(4096), row_weights.split(4096), strict=True):
        variance += block_weights @ x.square()
    between_class_variance = (
        tensors.class_weights @ (means - tensors.class_weights @ means / len(tensors.x)).square()
    )

    noise_fraction = torch.zeros_like(between_class_variance)
    noise_fraction[:width] = (
        degrees_of_freedom * variance[:width].sum() / between_class_variance[:width].sum()
    )
    # An indicator must exceed the noise by a standard deviation, since there may be a thousand.
    noise_fraction[indicators] = (
        (degrees_of_freedom + (2 * degrees_of_freedom) ** 0.5)
        * variance[indicators]
        / between_class_variance[indicators]
    )
    return (1 - noise_fraction).nan_to_num().clamp(min=_MIN_RELEVANCE)
