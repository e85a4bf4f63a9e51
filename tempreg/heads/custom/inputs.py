"""The ``X`` that a user's own estimator is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import _safe_indexing

from tempreg.data.features import Features
from tempreg.data.schema import FeatureColumns
from tempreg.settings.dataset import DatasetSchema


class EstimatorColumns(NamedTuple):
    """The names of a recipe's features."""

    numeric: Sequence[str]
    categorical: Sequence[str]

    @classmethod
    def from_schema(cls, schema: DatasetSchema) -> Self:
        """Name the columns that `Features` holds, after those of any embedding."""
        _, numeric, categorical = FeatureColumns.from_schema(schema)
        return cls(numeric, categorical)


def build_estimator_input(
    features: Features, columns: EstimatorColumns, *, is_fitting: bool = False
) -> Any:
    """Return the caller's own rows if they are at hand, and else a DataFrame of stored features.

    That has the dimensions of any embedding, as ``embedding_0`` and so on, then the numbers, then
    the categories. Raw text is never stored, so a category's value is a digest of its text.
    """
    if isinstance(features.original, UserRows):
        return _without_other_periods(features.original.X) if is_fitting else features.original.X
    embedded = features.numbers.shape[1] - len(columns.numeric)
    names = [*(f"embedding_{index}" for index in range(embedded)), *columns.numeric]
    frame = pd.DataFrame(features.numbers.astype(np.float64), columns=names)
    for name, keys in zip(columns.categorical, features.categories.T, strict=True):
        codes, values = pd.factorize(keys, sort=True)
        column = pd.Categorical.from_codes(codes, pd.Index([f"{key:016x}" for key in values]))
        frame[name] = column if keys.all() else column.remove_categories("0" * 16)
    return frame


def _without_other_periods(X: Any) -> Any:
    """Drop a DataFrame's index and unused categories, which tell of the other periods."""
    if isinstance(X, pd.DataFrame | pd.Series):
        X = X.reset_index(drop=True)
    if isinstance(X, pd.DataFrame):
        for name in X.select_dtypes("category"):
            X[name] = X[name].cat.remove_unused_categories()
    return X


@dataclass(frozen=True, eq=False)
class UserRows:
    """The arguments of scikit-learn's ``fit``. Rows to predict have only `X`."""

    X: Any
    y: NDArray[Any] | None = None
    sources: NDArray[Any] | None = None

    def as_features(self) -> Features:
        """Return features that consist of these rows alone."""
        none = np.empty((self.X.shape[0], 0))
        return Features(none.astype(np.float32), none.astype(np.uint64), False, original=self)

    def take(self, rows: NDArray[np.intp]) -> Self:
        """Return some rows."""
        y, sources = (None if part is None else part[rows] for part in (self.y, self.sources))
        return type(self)(_safe_indexing(self.X, rows), y, sources)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Stack rows."""
        return cls(*map(_stack, zip(*((p.X, p.y, p.sources) for p in parts), strict=True)))


def _stack(parts: Sequence[Any]) -> Any:
    if parts[0] is None:
        return None
    if sparse.issparse(parts[0]):
        return sparse.vstack(parts, format="csr")
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return pd.concat(parts, ignore_index=True)
