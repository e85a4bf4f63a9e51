"""One period's labelled rows, in the canonical order."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.features import Features, Selection
from tempreg.data.period import Period

DIGEST = np.dtype("V16")


def combine_digests(digests: NDArray[np.void]) -> str:
    """Return one digest of the row `digests`, which are in the canonical order."""
    return hashlib.sha256(digests.tobytes()).hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class PeriodData:
    """One period's labelled rows, in the canonical order: sorted by their digests."""

    period: Period
    features: Features
    labels: CategoricalColumn
    sources: CategoricalColumn
    """Without a source column, every row has the source ''."""
    ids: NDArray[np.void]
    """A digest of each row's id. Without an id column, the same as `digests`."""
    digests: NDArray[np.void]
    """A digest of each row as it was read, before encoding."""
    contents: NDArray[np.void] = field(default_factory=lambda: np.empty(0, DIGEST))
    """A digest of each row's inputs alone, by which it is known in any file. Else `digests`."""
    label_spellings: CategoricalColumn | None = None
    """With source groups: each row's label as that row spells it. Its names are not normalised."""

    def __post_init__(self) -> None:
        if not len(self.contents):
            object.__setattr__(self, "contents", self.digests)

    def __len__(self) -> int:
        return len(self.digests)

    @cached_property
    def digest(self) -> str:
        """A digest of the rows, whichever encoder has seen them."""
        return combine_digests(self.digests)

    def take(self, rows: Selection) -> Self:
        """Return some rows."""
        return type(self)(
            self.period,
            self.features.take(rows),
            self.labels.take(rows),
            self.sources.take(rows),
            self.ids[rows],
            self.digests[rows],
            self.contents[rows],
            self.label_spellings and self.label_spellings.take(rows),
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Merge rows into the canonical order, under the last part's period."""
        if len(parts) == 1:
            return parts[0]
        spellings = [part.label_spellings for part in parts if part.label_spellings]
        joined = cls(
            parts[-1].period,
            Features.join([part.features for part in parts]),
            CategoricalColumn.join([part.labels for part in parts]),
            CategoricalColumn.join([part.sources for part in parts]),
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.digests for part in parts]),
            np.concatenate([part.contents for part in parts]),
            CategoricalColumn.join(spellings) if len(spellings) == len(parts) else None,
        )
        return joined.take(np.argsort(joined.digests, kind="stable"))
