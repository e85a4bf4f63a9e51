"""The features of some rows, as the heads receive them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

type Selection = NDArray[np.bool_] | NDArray[np.intp] | slice


class OriginalRows(Protocol):
    """Rows in whatever form the caller gave them."""

    def take(self, rows: NDArray[np.intp]) -> Self:
        """Return some rows."""

    @classmethod
    def join(cls, parts: Sequence[Any]) -> Self:
        """Stack rows."""


@dataclass(frozen=True, eq=False)
class Features:
    """What a model sees of some rows."""

    numbers: NDArray[np.float32]
    """Shape (rows, columns). NaN is missing; nothing is infinite."""
    categories: NDArray[np.uint64]
    """Shape (rows, columns): a digest of each normalised value. 0 is missing."""
    embedded: bool
    """Whether all there is are embeddings, whose `numbers` share one scale."""
    texts: NDArray[np.object_] | None = None
    """Shape (rows,). Encoding replaces these with leading `numbers`; they are never stored."""
    original: OriginalRows | None = None
    """For a head that reads the caller's own rows. These are never stored either."""
    embedding_columns: int = 0
    """Unless `embedded`: how many leading `numbers` are embeddings. The rest are measurements."""

    @classmethod
    def from_embeddings(cls, embeddings: NDArray[np.float32]) -> Self:
        """Wrap a matrix of shape (rows, dimensions)."""
        return cls(embeddings, np.empty((len(embeddings), 0), np.uint64), embedded=True)

    def with_embeddings(self, embeddings: NDArray[np.float32]) -> Self:
        """Return it with `embeddings` before its numbers, in place of any texts."""
        numbers = np.hstack([embeddings, self.numbers]) if self.numbers.shape[1] else embeddings
        leading = 0 if self.embedded else embeddings.shape[1] + self.embedding_columns
        return replace(self, numbers=numbers, texts=None, embedding_columns=leading)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Selection) -> Self:
        """Return some rows."""
        texts = None if self.texts is None else self.texts[rows]
        original = self.original and self.original.take(np.arange(len(self))[rows])
        numbers = self.numbers[rows]
        categories = self.categories[rows]
        return replace(self, numbers=numbers, categories=categories, texts=texts, original=original)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Stack rows."""
        texts = [part.texts for part in parts if part.texts is not None]
        return cls(
            np.concatenate([part.numbers for part in parts]),
            np.concatenate([part.categories for part in parts]),
            parts[0].embedded,
            np.concatenate(texts) if texts else None,
            parts[0].original and parts[0].original.join([part.original for part in parts]),
            parts[0].embedding_columns,
        )
