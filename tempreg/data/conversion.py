"""Conversion of input cells to features by the stored schema, for training and for prediction."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from tempreg.data import numbers
from tempreg.data.digests import digest_texts
from tempreg.data.features import Features
from tempreg.data.limits import MAX_TEXT_LENGTH
from tempreg.data.rejected_rows import RowError
from tempreg.data.schema import FeatureColumns, get_feature_types
from tempreg.data.times import read_datetimes
from tempreg.errors import InputError
from tempreg.io.cells import factorize, format_cells, is_text
from tempreg.io.chunk import find_invalid_utf8
from tempreg.io.columns import find_column_indices
from tempreg.io.formats.in_memory import (
    IN_MEMORY,
    extract_nested_columns,
    get_column,
    get_column_names,
)
from tempreg.io.normalization import normalize_label
from tempreg.settings.dataset import DatasetSchema

type Table = pd.DataFrame | pa.Table
type CellErrors = list[tuple[str, RowError, NDArray[np.bool_]]]
"""For each column with invalid cells: its name, the error, and a mask of those cells."""
type KnownCategories = Sequence[tuple[NDArray[np.uint64], np.uint64] | None]
"""For each column of `Features.categories`: the sorted, non-empty keys that any voting head knows,
and the offset that turns the column's digests into keys. None is not checked."""

_MIN_UNKNOWN_CELLS = 20
"""Fewer unknown categories than this may be one new value, and are not refused."""
_MAX_UNKNOWN_VALUES = 100
"""More distinct unknown categories than this are ids, and are not refused."""

_log = logging.getLogger(__name__)


def convert_columns(
    columns: Mapping[str, pa.Array], schema: DatasetSchema
) -> tuple[Features, CellErrors]:
    """Convert the `columns` of `schema.inputs`. Every cell gets a value, whatever it holds.

    A text past the limit is truncated, an invalid number is NaN, and an invalid embedding is zeros.
    """
    row_count = len(columns[schema.inputs[0]])
    errors: CellErrors = []
    quantities: list[NDArray[np.float32]] = []
    categories: list[NDArray[np.uint64]] = []
    embeddings = None
    for name, feature_type in get_feature_types(schema).items():
        if feature_type == "embedding":
            width = schema.embedding_width or 0
            embeddings = numbers.read_embeddings(
                columns[name], width, is_legacy=schema.has_legacy_rules
            )
            is_invalid = ~np.isfinite(embeddings).all(axis=1)
            embeddings[is_invalid] = 0
            errors.append((name, RowError.NOT_EMBEDDING, is_invalid))
        elif feature_type in ("category", "boolean"):
            categories.append(_read_categories(columns[name], feature_type, schema))
        else:
            quantities.append(values := _read_quantities(columns[name], feature_type, schema))
            errors.append((name, RowError.NOT_NUMBER, is_invalid := np.isinf(values)))
            values[is_invalid] = np.nan
    features = Features(
        np.array(quantities, np.float32).reshape(len(quantities), row_count).T.copy(),
        np.array(categories, np.uint64).reshape(len(categories), row_count).T.copy(),
        embedded=not (quantities or categories),
    )
    if embeddings is not None:
        features = features.with_embeddings(embeddings)
    if schema.text:
        texts, is_long = _read_texts([columns[name] for name in schema.text])
        features = replace(features, texts=texts)
        errors.append((",".join(schema.text), RowError.LONG_TEXT, is_long))
    return features, [error for error in errors if error[2].any()]


def convert_matrix(matrix: NDArray[Any], *, embedded: bool) -> Features:
    """Return the features in a matrix of numbers. Those that overflow float32 are missing."""
    quantities = numbers.to_float32(matrix)
    quantities[np.isinf(quantities)] = np.nan
    return Features(quantities, np.empty((len(quantities), 0), np.uint64), embedded)


def read_features(table: Table, schema: DatasetSchema) -> Features:
    """Apply `convert_columns` to a table, and ignore the errors."""
    return _convert_table(extract_nested_columns(table, schema.inputs), schema)[0]


def read_request(
    table: Table, schema: DatasetSchema, known_categories: KnownCategories | None = None
) -> Features:
    """Convert rows to predict. Log invalid and unknown values, and refuse a column of them.

    Training must not use this, or one period's cells could stop it.
    """
    features, unreadable = read_batch(table, schema, known_categories)
    unreadable.check(schema, "the input")
    for sentence in unreadable.describe():
        _log.warning(sentence)
    return features


def read_batch(
    table: Table, schema: DatasetSchema, known_categories: KnownCategories | None = None
) -> tuple[Features, UnreadableCells]:
    """Like `read_request`, for part of an input. The caller sums the counts and checks them."""
    table = extract_nested_columns(table, schema.inputs)
    features, errors = _convert_table(table, schema)
    embedding, numeric, categorical = FeatureColumns.from_schema(schema)
    has_value = ~np.isnan(features.numbers[:, schema.embedding_width or 0 :]).all(axis=0)
    unreadable = UnreadableCells(readable={*compress(numeric, has_value)})
    unreadable.readable.update(embedding if len(features) else ())

    def format_rows(name: str, rows: NDArray[np.intp]) -> list[str]:
        (index,) = find_column_indices(get_column_names(table), [name], IN_MEMORY)
        return format_cells(get_column(table, index).take(rows))

    for name, error, is_invalid in errors:
        if is_invalid.all():
            unreadable.readable.discard(name)
        texts = [] if error == RowError.LONG_TEXT else format_rows(name, np.flatnonzero(is_invalid))
        if values := [text for text in texts if not numbers.is_missing(text)]:
            unreadable.counts[name] = len(values)
            unreadable.examples[name] = values[0]
    for index, column_vocabulary in enumerate(known_categories or ()):
        if column_vocabulary is None:
            continue
        name = categorical[index]
        digests = features.categories[:, index]
        known_keys, offset = column_vocabulary
        keys = digests + offset
        is_known = known_keys.take(known_keys.searchsorted(keys), mode="clip") == keys
        if (is_known & (digests != 0)).any():
            unreadable.readable.add(name)
        if len(rows := np.flatnonzero(~is_known & (digests != 0))):
            unreadable.unknown_counts[name] = len(rows)
            unreadable.unknown_digests[name] = np.unique(digests[rows])[: _MAX_UNKNOWN_VALUES + 1]
            unreadable.examples[name] = format_rows(name, rows[:1])[0]
    return features, unreadable


def _convert_table(table: Table, schema: DatasetSchema) -> tuple[Features, CellErrors]:
    indices = find_column_indices(get_column_names(table), schema.inputs, IN_MEMORY)
    is_numeric = not schema.text and set(get_feature_types(schema).values()) == {"number"}
    if is_numeric and isinstance(table, pd.DataFrame):
        # Column by column, a request of many numbers would spend its time in pandas.
        is_whole = indices == list(range(table.shape[1]))
        matrix = (table if is_whole else table.take(indices, axis=1)).to_numpy()
        if (
            matrix.dtype.kind in "fiu"
            and not np.isinf(quantities := numbers.to_float32(matrix)).any()
        ):
            return Features(
                quantities, np.empty((len(quantities), 0), np.uint64), embedded=False
            ), []
    columns = {n: get_column(table, index) for n, index in zip(schema.inputs, indices, strict=True)}
    for name, column in columns.items():
        if not is_text(column) and find_invalid_utf8(column).any():
            raise InputError(
                f"Column {name!r} holds bytes that are not UTF-8. Decode them into text first."
            )
    return convert_columns(columns, schema)


def _read_quantities(column: pa.Array, feature_type: str, schema: DatasetSchema) -> NDArray[Any]:
    if feature_type == "datetime":
        return read_datetimes(column, schema)
    if feature_type == "duration":
        return numbers.read_durations(column)
    return numbers.read_numbers(column, schema.decimal or ".", is_legacy=schema.has_legacy_rules)


def _read_categories(column: pa.Array, feature_type: str, schema: DatasetSchema) -> NDArray[Any]:
    aliases = numbers.BOOLEAN_SPELLINGS if feature_type == "boolean" else numbers.BOOLEAN_WORDS
    aliases = {} if schema.has_legacy_rules else aliases
    texts, codes = factorize(column)
    names = (aliases.get(name, name) for name in map(normalize_label, texts))
    return np.asarray(digest_texts(names).view("<u8")[::2][codes])


def _read_texts(columns: Sequence[pa.Array]) -> tuple[NDArray[np.object_], NDArray[np.bool_]]:
    """Return each row's joined text, and whether it was truncated."""
    texts, *others = (list(map(str.strip, format_cells(column))) for column in columns)
    if others:
        texts = ["\n".join(filter(None, row)) for row in zip(texts, *others, strict=True)]
    texts = [t.replace("\r\n", "\n").replace("\r", "\n") if "\r" in t else t for t in texts]
    is_long = np.fromiter(map(len, texts), np.intp, len(texts)) > MAX_TEXT_LENGTH
    texts = [text[:MAX_TEXT_LENGTH] for text in texts] if is_long.any() else texts
    return np.array(texts, object), is_long


@dataclass
class UnreadableCells:
    """The invalid values and unknown categories in some rows to predict, by column."""

    counts: Counter[str] = field(default_factory=Counter)
    unknown_counts: Counter[str] = field(default_factory=Counter)
    unknown_digests: dict[str, NDArray[np.uint64]] = field(default_factory=dict)
    examples: dict[str, str] = field(default_factory=dict)
    readable: set[str] = field(default_factory=set)
    """The columns in which some value is valid, or is a known category."""

    def add(self, other: UnreadableCells) -> None:
        """Count further rows."""
        self.counts += other.counts
        self.unknown_counts += other.unknown_counts
        self.examples = other.examples | self.examples
        self.readable |= other.readable
        for name, digests in other.unknown_digests.items():
            merged = np.union1d(self.unknown_digests.get(name, digests), digests)
            self.unknown_digests[name] = merged[: _MAX_UNKNOWN_VALUES + 1]

    def describe(self) -> list[str]:
        """Return the sentences that report the counts. They quote no cell."""
        sentences = [describe_unreadable(self.counts)] if self.counts else []
        return sentences + ([describe_unknown(self.unknown_counts)] if self.unknown_counts else [])

    def check(self, schema: DatasetSchema, location: str) -> None:
        """Raise `InputError` if a column has values, and none is valid or known."""
        refused = list(self.counts)
        for name, count in self.unknown_counts.items():
            is_id = len(self.unknown_digests[name]) > min(count // 2, _MAX_UNKNOWN_VALUES)
            refused += [name] if count >= _MIN_UNKNOWN_CELLS and not is_id else []
        for name in (name for name in refused if name not in self.readable):
            mark = schema.decimal or "."
            expected = {
                "embedding": f"a list of {schema.embedding_width or 0:,} finite numbers",
                "number": f"a finite number, with no unit and {mark!r} as the decimal mark",
                "datetime": "a date or timestamp, such as 2024-03-05 14:30",
                "duration": "a duration, such as 1:30:00 or PT90M",
            }.get(get_feature_types(schema)[name], "a category that the model was trained on")
            raise InputError(
                f"No value in column {name!r} of {location} can be read, such as "
                f"{self.examples[name][:60]!r}. Write each as {expected}, or leave the cell empty."
            )


def describe_unreadable(counts: Mapping[str, int]) -> str:
    """Report the number of invalid cells in each column."""
    return f"Cells that could not be read were taken as missing: {_format_counts(counts)}."


def describe_unknown(counts: Mapping[str, int]) -> str:
    """Report the number of unknown categories in each column."""
    return f"Cells hold categories that no voting head knows: {_format_counts(counts)}."


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} in column {name!r}" for name, count in counts.items())
