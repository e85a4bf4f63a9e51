"""Conversion of an input's chunks to rows, each of which is usable or has an error."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from tempreg.data.categorical import RawCategoricalColumn, parse_list
from tempreg.data.conversion import convert_columns
from tempreg.data.digests import digest_contents, digest_ids
from tempreg.data.features import Features
from tempreg.data.groups import UNLISTED, compute_part_number, get_source_groups
from tempreg.data.ids import IdForm, classify_ids, find_inexact_ids
from tempreg.data.period import Period
from tempreg.data.rejected_rows import RejectedRows, RowError
from tempreg.data.rows import DIGEST
from tempreg.data.times import find_swapped_dates, read_chunk_times
from tempreg.io.cells import factorize, format_cells, is_nested
from tempreg.io.chunk import Chunk, Origin
from tempreg.io.normalization import WHOLE_NUMBER, normalize_label
from tempreg.settings.dataset import DatasetSchema

type PeriodRange = tuple[Period | None, Period | None]
"""A first and a last period. None is no bound."""

_OBJECT_TEXT = re.compile(r"""\[?\s*\{\s*["'][^"']*["']\s*:""")


@dataclass(frozen=True, eq=False)
class RowErrors:
    """Each row's `RowError`, and the name of the column that caused it, or ''."""

    codes: NDArray[np.uint8]
    columns: NDArray[np.object_]

    def record(self, error: RowError, is_affected: NDArray[np.bool_], column: str | None) -> None:
        """Give `error` to the rows with `is_affected`, unless they have one that ranks earlier."""
        rows = np.flatnonzero(is_affected)
        rows = rows[(self.codes[rows] == RowError.NONE) | (self.codes[rows] > error)]
        self.codes[rows] = error
        self.columns[rows] = column or ""


@dataclass(frozen=True, eq=False)
class ParsedRows:
    """Every row of an input, in the order read. Each array has an entry for each row."""

    files: tuple[str, ...]
    origins: Mapping[str, Origin]
    notes: tuple[str, ...]
    features: Features
    """Only of the rows with `is_held`."""
    labels: RawCategoricalColumn
    sources: RawCategoricalColumn
    errors: RowErrors
    file_codes: NDArray[np.intp]
    lines: NDArray[np.int64]
    times: NDArray[np.int64]
    ordinals: NDArray[np.int64]
    groups: NDArray[np.int32]
    ids: NDArray[np.void]
    """The digest of each row's id, or zeros."""
    contents: NDArray[np.void]
    is_dated: NDArray[np.bool_]
    has_swapped_date: NDArray[np.bool_]
    has_inexact_id: NDArray[np.bool_]
    has_text: NDArray[np.bool_]
    is_held: NDArray[np.bool_]
    is_blank: NDArray[np.bool_]
    """Rows with nothing in any column that was read. They are neither used nor counted."""

    def list_rejected_rows(self) -> RejectedRows:
        """Return the rows that have an error."""
        is_usable = self.errors.codes == RowError.NONE
        rows = np.flatnonzero(~is_usable & ~self.is_blank)
        labels = self.labels.take(rows)
        spellings = self.labels.take(is_usable).spellings if len(rows) else {}
        columns = {
            "file": np.array(self.files, object)[self.file_codes[rows]],
            "line": self.lines[rows],
            "reason": np.array([e and e.reason for e in RowError], object)[self.errors.codes[rows]],
            "label": np.array([spellings.get(n, "") for n in labels.names], object)[labels.codes],
            "column": self.errors.columns[rows],
        }
        return RejectedRows(pd.DataFrame(columns))


def parse_rows(
    chunks: Iterable[Chunk], schema: DatasetSchema, held_periods: PeriodRange
) -> ParsedRows:
    """Convert the rows of one or more `chunks`. Keep the inputs only of `held_periods`."""
    files: dict[str, int] = {}
    notes: dict[str, None] = {}
    origins: dict[str, Origin] = {}
    pieces = []
    features = []
    label_arrays = []
    source_arrays = []
    for chunk in chunks:
        notes |= dict.fromkeys(chunk.notes)
        origins |= {chunk.file: chunk.origin} if chunk.origin else {}
        piece, held_features = _parse_chunk(chunk, schema, held_periods)
        piece["file_codes"] = np.full(len(chunk), files.setdefault(chunk.file, len(files)))
        pieces.append(piece)
        features.append(held_features)
        label_arrays.append(chunk.columns[str(schema.label)])
        no_source = pa.nulls(len(chunk), pa.int8())
        source_arrays.append(chunk.columns[schema.source] if schema.source else no_source)
    arrays: dict[str, Any] = {k: np.concatenate([p[k] for p in pieces]) for k in pieces[0]}
    errors = RowErrors(arrays.pop("error_codes"), arrays.pop("error_columns"))

    sources = RawCategoricalColumn.from_arrays(source_arrays)
    groups = get_source_groups(sources, schema)
    errors.record(RowError.UNLISTED_SOURCE, groups == UNLISTED, schema.source)
    if not schema.has_legacy_rules:
        is_list = sources.match_names(lambda name: len(parse_list(name) or ()) > 1)
        errors.record(RowError.LIST_VALUE, is_list, schema.source)
    errors.record(RowError.LONG_NAME, sources.find_long_names(), schema.source)
    labels = _read_labels(label_arrays, arrays.pop("has_nested_label"), errors, schema)
    parts = compute_part_number(arrays["ordinals"], groups, schema)

    # A row without a time or a group is in no part, so its id says nothing about any part's.
    has_part = arrays["is_dated"] & (groups != UNLISTED)
    forms = np.where(has_part, arrays.pop("id_forms"), IdForm.EXACT)
    return ParsedRows(
        files=tuple(files),
        origins=origins,
        notes=tuple(notes),
        features=Features.join(features),
        labels=labels,
        sources=sources,
        errors=errors,
        groups=groups,
        has_inexact_id=find_inexact_ids(forms, parts),
        **arrays,
    )


def is_within_range(bounds: PeriodRange, ordinals: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return True for each of `ordinals` that is within `bounds`."""
    first, last = bounds
    is_after_first = ordinals >= (first.ordinal if first else -np.inf)
    return is_after_first & (ordinals <= (last.ordinal if last else np.inf))


def _parse_chunk(
    chunk: Chunk, schema: DatasetSchema, held_periods: PeriodRange
) -> tuple[dict[str, NDArray[Any]], Features]:
    """Return a chunk's arrays for `ParsedRows`, and the features of those in `held_periods`."""
    errors = RowErrors(chunk.errors.copy(), np.full(len(chunk), "", object))
    for row in np.flatnonzero(chunk.errors):
        errors.columns[row] = chunk.error_columns.get(int(chunk.lines[row]), "")
    times, ordinals, time_errors = read_chunk_times(chunk, schema)
    for code in np.unique(time_errors[time_errors != RowError.NONE]).tolist():
        errors.record(RowError(code), time_errors == code, schema.time)
    features, cell_errors = convert_columns(chunk.columns, schema)
    for name, error, is_invalid in cell_errors:
        errors.record(error, is_invalid, name)
    no_rows = np.zeros(len(chunk), np.bool_)
    arrays = {
        "error_codes": errors.codes,
        "error_columns": errors.columns,
        "lines": chunk.lines,
        "times": times,
        "ordinals": ordinals,
        "ids": np.zeros(len(chunk), DIGEST),
        "id_forms": np.zeros(len(chunk), np.uint8),
        "contents": digest_contents(features),
        "is_dated": time_errors == RowError.NONE,
        "has_swapped_date": no_rows,
        "has_nested_label": is_nested(chunk.columns[str(schema.label)]),
        "has_text": no_rows if features.texts is None else features.texts.astype(bool),
        "is_held": (is_held := is_within_range(held_periods, ordinals)),
        "is_blank": _find_blank_rows(chunk, str(schema.label)),
    }
    if schema.time:
        time_cells = chunk.columns[schema.time]
        arrays["has_swapped_date"] = find_swapped_dates(time_cells, time_errors, schema)
    if schema.id:
        texts = format_cells(ids := chunk.columns[schema.id])
        arrays |= {"ids": digest_ids(texts), "id_forms": classify_ids(ids, texts)}
        if not schema.has_legacy_rules and (has_nested_id := is_nested(ids)).any():
            is_list = np.array([text.startswith("[") for text in texts])
            errors.record(RowError.LIST_VALUE, has_nested_id & is_list, schema.id)
    return arrays, features if is_held.all() else features.take(is_held)


def _read_labels(
    arrays: list[pa.Array],
    has_nested_type: NDArray[np.bool_],
    errors: RowErrors,
    schema: DatasetSchema,
) -> RawCategoricalColumn:
    """Read the label column and record its errors. A list of one label is that label."""
    labels = RawCategoricalColumn.from_arrays(arrays)
    declared = set(map(normalize_label, schema.labels))
    is_structured = has_nested_type
    if not schema.has_legacy_rules:
        for code, text in enumerate(labels.spellings):
            items = None if labels.normalized[code] in declared else parse_list(text)
            if items is not None and len(set(map(normalize_label, items))) < 2:
                labels.spellings[code] = min(items, default="")
                labels.normalized[code] = normalize_label(labels.spellings[code])
        is_structured = has_nested_type & labels.match_names(lambda n: n.startswith(("[", "{")))
        is_structured |= labels.match_names(
            lambda name: name not in declared and (parse_list(name) or _OBJECT_TEXT.match(name))
        )
    errors.record(RowError.NO_LABEL, ~labels.match_names(bool), schema.label)
    errors.record(RowError.NESTED_LABEL, is_structured, schema.label)
    errors.record(RowError.LONG_NAME, labels.find_long_names(), schema.label)
    if declared:
        errors.record(
            RowError.UNDECLARED_LABEL, ~labels.match_names(declared.__contains__), schema.label
        )
    if schema.integer_labels:
        errors.record(
            RowError.NOT_INTEGER_LABEL, ~labels.match_names(WHOLE_NUMBER.fullmatch), schema.label
        )
    return labels.with_spellings(labels.normalized if schema.integer_labels else schema.labels)


def _find_blank_rows(chunk: Chunk, label: str) -> NDArray[np.bool_]:
    is_blank: NDArray[np.bool_] = chunk.errors == RowError.NONE
    for name in (label, *chunk.columns):  # The label comes first: it cheaply rules out most rows.
        if not (rows := np.flatnonzero(is_blank)).size:
            break
        column = chunk.columns[name]
        texts, codes = factorize(column if len(rows) == len(column) else column.take(rows))
        is_blank[rows] = np.array([not text.strip() for text in texts])[codes]
    return is_blank
