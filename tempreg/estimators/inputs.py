"""scikit-learn's `X` and `y` as the input of heads.

For built-in learners, inference, conversion and encoding are those of `update`. A custom estimator
gets the rows unchanged.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, column_or_1d, validate_data

from tempreg.data.categorical import RawCategoricalColumn, parse_names
from tempreg.data.conversion import KnownCategories, convert_matrix, read_features, read_request
from tempreg.data.digests import digest_contents, digest_rows
from tempreg.data.features import Features
from tempreg.data.in_memory import infer_table_schema
from tempreg.data.period import Period
from tempreg.data.rows import DIGEST, PeriodData
from tempreg.data.schema import FeatureColumns
from tempreg.encoders import Encoder, encode_period
from tempreg.errors import InputError, format_suggestions
from tempreg.heads.base import Head
from tempreg.heads.categories import collect_known_categories
from tempreg.heads.custom.inputs import UserRows
from tempreg.io.cells import convert_series, factorize, format_cell
from tempreg.io.columns import find_column_indices, has_columns
from tempreg.io.formats.in_memory import extract_nested_columns, get_column_names
from tempreg.io.normalization import MISSING_MARKERS, normalize_label
from tempreg.settings.dataset import TYPE_OPTIONS, DatasetSchema
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

type RowOrigins = tuple[Any, NDArray[np.int32]]
"""Each row's time and source group."""


_MAX_NUMBER_LENGTH = 100


def infer_positional_schema[S: DatasetSchema](
    X: Any, schema: S, *, embeddings: bool = False, origins: RowOrigins | None = None
) -> S:
    """Infer the schema of `X`, whose columns are identified by position.

    One dimension of strings is text. A matrix is measurements, or else `embeddings`. The columns of
    a DataFrame are typed as a file's are, except that the ``category`` dtype declares a category.
    """
    if schema.text or is_texts(X):
        return schema.replace(text=schema.text or "text")
    if embeddings:
        return schema.replace(embedding_width=np.shape(X)[-1])
    if not isinstance(X, pd.DataFrame) and not any(getattr(schema, o) for o in TYPE_OPTIONS):
        return schema
    frame = pd.DataFrame(X)
    names = name_columns(frame)
    declared = {
        option: [names[index] for index in find_listed_columns(frame, schema, option)]
        for option in TYPE_OPTIONS
        if getattr(schema, option)
    }
    if schema.categorical is not None:  # Here the list adds to the columns that are plainly text.
        declared["categorical"] = declared.get("categorical", []) + [
            name
            for index, name in enumerate(names)
            if name not in declared.get("categorical", ())
            and is_category(frame.iloc[:, [index]].set_axis([name], axis=1), schema, origins)
        ]
    categories = [
        name
        for name, dtype in zip(names, frame.dtypes, strict=True)
        if isinstance(dtype, pd.CategoricalDtype) and name not in declared.get("categorical", ())
    ]
    schema = schema.replace(features=[name for name in names if name not in categories], **declared)
    schema = infer_feature_types(frame.set_axis(names, axis=1), schema, origins)
    return schema.replace(features=names, categorical=[*(schema.categorical or ()), *categories])


def infer_named_schema[S: DatasetSchema](
    X: Any, schema: S, origins: RowOrigins | None, arguments: Iterable[Any]
) -> S:
    """Type the columns that `schema` names. `features_except` also excludes the `arguments`."""
    header = get_column_names(_require_frame(X))
    if schema.features_except is not None:
        names = (str(series.name) for series in arguments if isinstance(series, pd.Series))
        excluded = [name for name in names if has_columns(header, [name])]
        schema = schema.replace(features_except=[*schema.features_except, *excluded])
    # `sources` is an argument, and need not be a column of X.
    typed = infer_feature_types(
        extract_nested_columns(X, schema.inputs), schema.replace(source=None), origins
    )
    return typed.replace(source=schema.source)


def infer_feature_types[S: DatasetSchema](
    frame: pd.DataFrame, schema: S, origins: RowOrigins | None
) -> S:
    """Complete `schema` from `frame`. Without `origins`, all rows are one period and one group."""
    if origins is not None:
        return infer_table_schema(frame, schema, *origins)
    zeros = np.zeros(len(frame), np.int32)
    typed = infer_table_schema(frame, schema.replace(period="index"), zeros, zeros)
    return typed.replace(period=schema.period)


def is_category(column: pd.DataFrame, schema: DatasetSchema, origins: RowOrigins | None) -> bool:
    """Infer whether a frame's only `column` is a category.

    If periods disagree, it is none where `schema` lists the categories, and else that is an error.
    """
    untyped_schema = schema.replace(features=list(column.columns), **dict.fromkeys(TYPE_OPTIONS))
    try:
        return bool(infer_feature_types(column, untyped_schema, origins).categorical)
    except InputError:
        if schema.categorical is None:
            raise
        return False


def name_columns(frame: pd.DataFrame) -> list[str]:
    """Return the column names if they are distinct, and otherwise the column indices."""
    names = [str(name).strip() for name in frame.columns]
    are_distinct = len(set(map(normalize_label, names)) - {""}) == len(names)
    return names if are_distinct else [str(index) for index in range(len(names))]


def find_listed_columns(frame: pd.DataFrame, schema: DatasetSchema, option: str) -> list[int]:
    """Return the indices of the columns that a type `option` lists by name or by index."""
    names = list(map(str, frame.columns))
    indices = {str(index): index for index in range(len(names))}
    indices |= {name: index for index, name in enumerate(names)}
    for name in (listed_names := getattr(schema, option) or ()):
        if name not in indices:
            hint = format_suggestions(name, names) or " Give a column's name or position."
            raise InputError(f"`{option}` lists {name!r}, which is no column of X.{hint}")
    return [indices[name] for name in listed_names]


def select_inputs(X: Any, schema: DatasetSchema) -> pd.DataFrame:
    """Return the columns of `schema.inputs`, in that order. A name may be a nested path."""
    table = extract_nested_columns(_require_frame(X), schema.inputs)
    frame = (
        table if isinstance(table, pd.DataFrame) else table.to_pandas(types_mapper=pd.ArrowDtype)
    )
    indices = find_column_indices(get_column_names(frame), schema.inputs, "X")
    return frame.take(indices, axis=1).set_axis(list(schema.inputs), axis=1)


def convert_rows(
    estimator: Any,
    X: Any,
    schema: DatasetSchema,
    *,
    reset: bool,
    known_categories: KnownCategories | None = None,
) -> Features:
    """Convert `X` row for row. `reset` records its columns on `estimator`; else they are checked.

    Rows to predict come with `known_categories`. Only then is an unreadable column refused, since
    one period could otherwise stop a fit.
    """
    if not schema.inputs:
        matrix = validate_data(estimator, X, reset=reset, ensure_all_finite=False)
        return convert_matrix(matrix, embedded=bool(schema.embedding_width))
    if not schema.text:
        validate_data(estimator, X, reset=reset, skip_check_array=True)
        X = pd.DataFrame(X).set_axis(list(schema.features), axis=1)
    elif not isinstance(X, pd.DataFrame):
        if not is_texts(X):
            raise InputError("This estimator reads text. Give it a list of texts.")
        X = pd.Series(list(X), dtype=object).to_frame(schema.text[0])
    if known_categories is None:
        return read_features(X, schema)
    return read_request(X, schema, known_categories)


def check_targets(X: Any, y: Any) -> NDArray[Any]:
    """Check `y` as scikit-learn's classifiers do, and return it as an array."""
    if y is None:
        raise InputError("This estimator requires y to be passed, but the target y is None.")
    labels: NDArray[Any] = column_or_1d(y, warn=True)
    check_consistent_length(X, labels)
    if pd.isna(labels).any():
        raise InputError("y contains NaN or None. Leave out the rows that have no label.")
    check_classification_targets(labels)
    return labels


def is_texts(X: Any) -> bool:
    """Return whether `X` is one dimension of strings."""
    is_flat = isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1
    return is_flat and any(isinstance(cell, str) for cell in X)


def _require_frame(X: Any) -> pd.DataFrame:
    if not isinstance(X, pd.DataFrame):
        raise InputError("This estimator finds its features by name. Give it a DataFrame.")
    return X


class FeatureEncoder:
    """Converts and encodes rows for the built-in learners, exactly as ``tempreg update`` does."""

    def __init__(self, recipe: Recipe, runtime: RuntimeOptions) -> None:
        self._recipe = recipe
        self._encoder = Encoder(recipe, runtime)
        self._known_categories: KnownCategories = ()

    def prepare_input(self, X: Any, *, is_request: bool) -> Any:
        """Return `X`, whose dtypes do not matter here."""
        return X

    def set_heads(self, heads: Sequence[Head]) -> None:
        """Record the categories that `heads` know, so that requests with others are reported."""
        column_count = len(FeatureColumns.from_schema(self._recipe).categorical)
        self._known_categories = collect_known_categories(heads, column_count)

    def encode_period(self, period: Period, rows: UserRows, times: NDArray[np.int64]) -> PeriodData:
        """Return a period's rows, in the canonical order."""
        features = convert_rows(BaseEstimator(), rows.X, self._recipe, reset=True)
        data = _build_period(period, rows, times, features)
        return encode_period(data.take(data.digests.argsort(kind="stable")), self._encoder)

    def encode_request(self, X: Any) -> Features:
        """Return rows to predict."""
        features = convert_rows(
            BaseEstimator(), X, self._recipe, reset=True, known_categories=self._known_categories
        )
        return self._encoder.encode(features)


class PassThroughEncoder:
    """Passes rows unchanged to clones of a custom estimator.

    pandas types a whole column as text because of one non-numeric cell, which would change every
    head. So such a column is converted back to the numbers that it would hold without those cells.
    """

    def __init__(self, X: Any, schema: DatasetSchema, origins: RowOrigins | None) -> None:
        is_table = isinstance(X, pd.DataFrame) and not schema.text
        self._numeric_indices = _find_numeric_columns(X, schema, origins) if is_table else []

    def prepare_input(self, X: Any, *, is_request: bool) -> Any:
        """Return `X` with NaN for non-numeric cells. Reject a request's column with only those."""
        dtypes = list(X.dtypes) if isinstance(X, pd.DataFrame) else []
        for index in self._numeric_indices:
            if index < len(dtypes) and _is_text_dtype(dtypes[index]):
                numbers, is_unparsed = parse_as_pandas(column := X.iloc[:, index])
                if is_request and is_unparsed.any() and np.isnan(numbers).all():
                    raise InputError(
                        f"Column {column.name!r} held numbers in training, and now holds only "
                        f"values such as {str(column[is_unparsed].iloc[0])[:60]!r}. Give numbers."
                    )
                X = X.copy(deep=False)
                X.isetitem(index, numbers)
        return X

    def set_heads(self, heads: Sequence[Head]) -> None:
        """Do nothing: the user's estimator handles unknown categories itself."""

    def encode_period(self, period: Period, rows: UserRows, times: NDArray[np.int64]) -> PeriodData:
        """Return a period's rows, in the canonical order."""
        data = _build_period(period, rows, times, _compute_fingerprints(rows.X))
        return replace(data, features=rows.as_features()).take(data.digests.argsort(kind="stable"))

    def encode_request(self, X: Any) -> Features:
        """Return rows to predict."""
        return UserRows(X).as_features()


def parse_as_pandas(column: pd.Series[Any]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the numbers that pandas reads in `column`, and a mask of its other values."""
    texts, codes = factorize(convert_series(column))
    cells = pd.Series([text[:_MAX_NUMBER_LENGTH].strip().lower() for text in texts], dtype=object)
    digits = cells.replace({"true": "1", "false": "0"})
    numbers = pd.to_numeric(digits, errors="coerce").to_numpy(np.float64)
    is_unparsed = np.isnan(numbers) & ~cells.isin({"", *MISSING_MARKERS}).to_numpy()
    return numbers[codes], is_unparsed[codes]


def _find_numeric_columns(
    frame: pd.DataFrame, schema: DatasetSchema, origins: RowOrigins | None
) -> list[int]:
    """Return the indices of the columns that are numeric, apart from a few unparsed cells."""
    declared = find_listed_columns(frame, schema, "categorical")
    dtypes = {index: dtype for index, dtype in enumerate(frame.dtypes) if index not in declared}
    names = name_columns(frame)
    return [
        index
        for index, dtype in dtypes.items()
        if pd.api.types.is_numeric_dtype(dtype)
        or (
            _is_text_dtype(dtype)
            and _is_mostly_numeric(frame.iloc[:, index], names[index], schema, origins)
        )
    ]


def _is_mostly_numeric(
    column: pd.Series[Any], name: str, schema: DatasetSchema, origins: RowOrigins | None
) -> bool:
    """Infer whether `column` holds numbers that pandas parses. $5 is the estimator's to read."""
    numbers, is_unparsed = parse_as_pandas(column)
    cells = pd.DataFrame({name: np.select([is_unparsed, np.isnan(numbers)], ["text", ""], "2")})
    return not is_category(cells, schema, origins)


def _is_text_dtype(dtype: Any) -> bool:
    return pd.api.types.is_object_dtype(dtype) or isinstance(dtype, pd.StringDtype)


def _build_period(
    period: Period, rows: UserRows, times: NDArray[np.int64], features: Features
) -> PeriodData:
    """Digest unencoded rows as those of a file are digested, and leave them in their order."""
    all_rows = slice(None)
    # Unlike a file's, these spellings keep their padding: predictions must equal values of `y`.
    codes, values = pd.factorize(np.asarray(rows.y))
    spellings = list(map(format_cell, values))
    normalized = list(map(normalize_label, spellings))
    raw_labels = RawCategoricalColumn(spellings, normalized, codes.astype(np.int32))
    labels = raw_labels.take(all_rows)
    sources = parse_names([""] * len(features) if rows.sources is None else rows.sources)
    source_column = sources.take(all_rows)
    contents = digest_contents(features)
    digests = digest_rows(times, labels, source_column, np.zeros(len(features), DIGEST), contents)
    label_spellings = None if rows.sources is None else raw_labels.take_spellings(all_rows)
    return PeriodData(
        period, features, labels, source_column, digests, digests, contents, label_spellings
    )


def _compute_fingerprints(X: Any) -> Features:
    """Return features that distinguish the rows of any `X` that a pipeline may take."""
    if sparse.issparse(X):
        return convert_matrix(X @ np.sin(np.arange(1, X.shape[1] + 1))[:, None], embedded=False)
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "biuf":
        return convert_rows(BaseEstimator(), X, DatasetSchema(), reset=True)
    frame = pd.DataFrame(X).infer_objects()
    frame = frame.set_axis([str(index) for index in range(frame.shape[1])], axis=1)
    numeric = frame.select_dtypes(["number", "bool", "boolean"], exclude="timedelta").columns
    schema = DatasetSchema(
        features=tuple(frame.columns), categorical=tuple(frame.columns.difference(numeric))
    )
    return read_features(frame.astype(dict.fromkeys(numeric, np.float64)), schema)
