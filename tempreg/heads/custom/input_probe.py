"""Finding the columns in which a custom estimator rejects missing values or unknown categories.

Each column is tested once, on a synthetic row, so any number of such rows costs no further call.
The result depends on the estimator alone, and so no row can affect another row's vote.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from tempreg.data.features import Features
from tempreg.skops_files.traversal import iterate_references

_REJECTION = re.compile(r"\bnan\b|unknown categor", re.IGNORECASE)
_CATEGORY = re.compile(r"[0-9a-f]{16}")
_MISSING_KEY = 0
_UNKNOWN_KEY = 1


class InputProbe:
    """Tests `predict`, a method of the fitted `estimator`, on rows with the columns of `sample`."""

    def __init__(
        self,
        estimator: Any,
        predict: Callable[[Features], Any],
        categorical_names: Sequence[str],
        sample: Features,
    ) -> None:
        self._predict = predict
        known_keys = _find_known_keys(estimator) if categorical_names else {}
        self._known_keys = [known_keys.get(name, []) for name in categorical_names]
        keys = [next(iter(column_keys), _UNKNOWN_KEY) for column_keys in self._known_keys]
        self._control_row = replace(
            sample.take(slice(1)),
            numbers=np.ones((1, sample.numbers.shape[1]), np.float32),
            categories=np.array([keys], np.uint64),
        )
        self._results: dict[tuple[str, int | slice, float], bool] = {}

    def find_rejected_rows(self, features: Features) -> NDArray[np.bool_]:
        """Mark the rows with a missing value or an unknown category that the estimator rejects."""
        is_missing = features.categories == _MISSING_KEY
        is_unknown = np.zeros_like(is_missing)
        for column, keys in enumerate(self._known_keys):
            if keys:
                is_known = np.isin(features.categories[:, column], np.array(keys, np.uint64))
                is_unknown[:, column] = ~is_known & ~is_missing[:, column]
        is_rejected = np.zeros(len(features), np.bool_)
        for field, value, mask in [
            ("numbers", np.nan, np.isnan(features.numbers)),
            ("categories", _MISSING_KEY, is_missing),
            ("categories", _UNKNOWN_KEY, is_unknown),
        ]:
            if not (mask.any() and self._rejects(field, slice(None), value)):
                continue  # One test suffices for an estimator that accepts it in every column.
            for column in np.flatnonzero(mask.any(axis=0)).tolist():
                rows = mask[:, column]
                if not is_rejected[rows].all() and self._rejects(field, column, value):
                    is_rejected |= rows
        return is_rejected

    def _rejects(self, field: str, column: int | slice, value: float) -> bool:
        """Return True if `value` in `column`, and nothing else, makes the control row fail."""
        key = (field, column, value)
        if key not in self._results:
            values = getattr(self._control_row, field).copy()
            values[0, column] = value
            row = replace(self._control_row, **{field: values})
            self._results[key] = self._is_rejected(row) and not self._is_rejected(self._control_row)
        return self._results[key]

    def _is_rejected(self, row: Features) -> bool:
        try:
            self._predict(row)
        except Exception as error:
            return bool(_REJECTION.search(str(error)))
        return False


def _find_known_keys(estimator: Any) -> dict[str, list[int]]:
    """Return, by column name, the categories of the encoders that raise for any other."""
    return {
        name: [int(value, 16) for value in values if _CATEGORY.fullmatch(str(value))]
        for _, _, encoder in iterate_references(estimator)
        if isinstance(encoder, OneHotEncoder | OrdinalEncoder)
        and encoder.handle_unknown == "error"
        and hasattr(encoder, "feature_names_in_")
        for name, values in zip(encoder.feature_names_in_, encoder.categories_, strict=True)
    }
