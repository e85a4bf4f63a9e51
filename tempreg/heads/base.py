"""The protocols that every head and learner implements. Other packages rely on nothing more."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.features import Features
from tempreg.data.rows import PeriodData
from tempreg.settings.runtime import RuntimeOptions

type FloatArray = NDArray[np.floating[Any]]

DETECTOR_LABELS = ("negative", "positive")
"""The labels of every head of a detector."""


class HeadBatch(Protocol):
    """Several heads of one type, prepared to vote together."""

    def vote(self, features: Features) -> NDArray[np.int16]:
        """Return each head's vote, as an index into its own labels, of shape (rows, heads).

        A vote must depend on its head and its row alone: not on other heads, rows or threads.
        It is -1 where a head cannot answer.
        """

    def compute_positive_scores(self, features: Features) -> NDArray[np.float64]:
        """Return each detector head's score from 0 to 1, of shape (rows, heads).

        That is the probability of the positive label if both labels were equally common, so that
        windows with different base rates agree. Its bits depend on its head and its row alone.
        It is NaN where a head cannot answer.
        """


class Head(Protocol):
    """A model fitted to one window. It has only the labels of that window."""

    @property
    def labels(self) -> tuple[str, ...]:
        """Its normalised labels, in code point order."""

    @property
    def spellings(self) -> tuple[str, ...]:
        """How its rows spelled each label."""

    @property
    def digest(self) -> str:
        """A digest of all parameters that determine its votes."""

    def __hash__(self) -> int:
        """Hash by identity, so that a head shared by several ensembles is evaluated once."""

    def compute_scores(self, features: Features) -> FloatArray:
        """Return each label's score, of shape (rows, labels). Higher is likelier."""

    def vote(self, features: Features) -> NDArray[np.int16]:
        """Return an index into `labels` for each row."""

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the fitted parameters as plain arrays, which are stored without pickle."""

    @classmethod
    def from_arrays(
        cls, labels: Sequence[str], spellings: Sequence[str], arrays: Mapping[str, NDArray[Any]]
    ) -> Self:
        """Rebuild a head from the result of `to_arrays`."""

    @classmethod
    def stack(cls, heads: Sequence[Any], runtime: RuntimeOptions | None = None) -> HeadBatch:
        """Prepare `heads`, all of this type, to vote together."""


class CannotFitError(Exception):
    """No head can be fitted to a window, which then abstains. The message is the reason."""


class Learner(Protocol):
    """Fits heads."""

    @property
    def is_thread_safe(self) -> bool:
        """Whether several windows may be fitted at once without changing any head."""

    @property
    def uses_gpu(self) -> bool:
        """Whether it fits on a GPU where there is one."""

    @property
    def filters_sources(self) -> bool:
        """Whether it leaves out untrusted sources itself."""

    def fit(self, data: PeriodData, weights: NDArray[np.float64], runtime: RuntimeOptions) -> Head:
        """Return a head that depends on these weighted rows alone, or raise `CannotFitError`."""


@runtime_checkable
class SubclassLearner(Protocol):
    """A learner whose detectors can model the original labels of the negative rows."""

    def fit_with_subclasses(
        self,
        data: PeriodData,
        subclasses: CategoricalColumn,
        weights: NDArray[np.float64],
        runtime: RuntimeOptions,
    ) -> Head:
        """Fit a detector as `Learner.fit` does. `subclasses` are the rows' original labels."""


def compute_votes(
    heads: Sequence[Head], features: Features, runtime: RuntimeOptions | None = None
) -> NDArray[np.int16]:
    """Return the votes of any number of `heads` of one type, of shape (rows, heads)."""
    if not heads:
        return np.empty((len(features), 0), np.int16)
    return heads[0].stack(heads, runtime).vote(features)
