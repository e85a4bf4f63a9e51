"""Checks that refuse an input as a whole, and notes on one that is accepted.

Outsiders can fill a period with anything, and must not be able to block an update that way. So
what they can write counts against the input only if most periods show it, and with source
groups only if most groups do.
"""

from collections.abc import Iterable, Iterator
from itertools import compress

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from tempreg.data.categorical import RawCategoricalColumn, parse_list
from tempreg.data.groups import UNLISTED, split_rows_by_group
from tempreg.data.limits import MAX_CLASSES, MAX_INPUT_PERIODS, MAX_SOURCES
from tempreg.data.parsing import ParsedRows
from tempreg.data.period import Period, split_by_period
from tempreg.data.rejected_rows import RowError
from tempreg.data.schema import FeatureColumns, get_feature_types
from tempreg.data.times import suggest_time_format
from tempreg.errors import InputError
from tempreg.io.cells import format_cells
from tempreg.io.chunk import Chunk
from tempreg.io.columns import has_columns
from tempreg.io.normalization import WHOLE_NUMBER, normalize_label
from tempreg.settings.base import format_flag
from tempreg.settings.dataset import TYPE_OPTIONS, DatasetSchema

_MIN_ID_VALUES = 100
"""A column with no more distinct values than this is not taken for an id."""
_MIN_MISREAD_ROWS = 10
"""Fewer unreadable times in a file do not stop a later run."""


def check_schema(schema: DatasetSchema) -> None:
    """Raise if the options cannot describe any table."""
    if not schema.inputs:
        raise InputError("Name the input columns with --text, --features or both.")
    if schema.label is None:
        raise InputError("Name the column of labels with --label.")
    if has_columns(schema.inputs, [schema.label]):
        raise InputError(
            f"{schema.label!r} is both the label and an input. Remove it from the inputs."
        )
    if schema.source_groups and schema.source is None:
        raise InputError("--source-groups needs the column of sources. Name it with --source.")
    check_features(schema)
    check_declared(schema)


def check_features(schema: DatasetSchema) -> None:
    """Raise if the options on features contradict each other."""
    for name in schema.text:
        if has_columns(schema.features, [name]):
            raise InputError(f"{name!r} is in both --text and --features. Remove it from one.")
    typed = [(option, name) for option in TYPE_OPTIONS for name in getattr(schema, option) or ()]
    options: dict[str, str] = {}
    for option, name in [*typed, ("embedding_column", schema.embedding_column or "")]:
        if name and not has_columns(schema.features, [name]):
            raise InputError(f"{format_flag(option)} {name} is not among --features. Add it there.")
        other = options.setdefault(normalize_label(name), option)
        if option in ("datetime_features", "duration_features") and other != option:
            raise InputError(
                f"{name!r} is in both {format_flag(other)} and {format_flag(option)}. Keep one."
            )
    if schema.embedding_width and len(schema.features) != 1 and not schema.embedding_column:
        raise InputError(
            "Name the one column of embeddings with --embedding-column, and list it in --features."
        )


def check_declared(schema: DatasetSchema) -> None:
    """Raise if the declared labels cannot be used."""
    declared = set(map(normalize_label, schema.labels))
    if schema.labels and (len(declared - {""}) != len(schema.labels) or len(declared) < 2):
        raise InputError("--labels needs two or more labels, each once, and none of them empty.")
    if len(declared) > MAX_CLASSES:
        raise InputError(f"--labels has {len(declared):,} labels. Give at most {MAX_CLASSES:,}.")
    if schema.integer_labels and not all(map(WHOLE_NUMBER.fullmatch, declared)):
        raise InputError("This model's labels are whole numbers. Give only such to --labels.")


def check_rows(
    parsed: ParsedRows, schema: DatasetSchema, chunks: Iterable[Chunk], *, is_first_run: bool
) -> None:
    """Raise if the input is unusable as a whole. `chunks` is read only to quote a rejected row."""
    if ((parsed.errors.codes != RowError.NONE) & ~parsed.is_blank).any():
        _check_errors(parsed, schema, chunks, is_first_run)
    if schema.text and not parsed.has_text.any():
        columns = ", ".join(map(repr, schema.text))
        raise InputError(f"No row has any text in {columns}. Check --text, and the export.")
    if is_first_run:
        _check_limits(parsed, schema)


def _check_errors(
    parsed: ParsedRows, schema: DatasetSchema, chunks: Iterable[Chunk], is_first_run: bool
) -> None:
    errors = parsed.errors.codes
    is_row = ~parsed.is_blank
    is_lenient = not is_first_run and schema.time is not None
    rows = np.flatnonzero(is_row & (parsed.groups != UNLISTED))
    groups = [rows[indices] for indices in split_rows_by_group(parsed.groups[rows]).values()]
    is_misread = np.array([_find_misread_files(parsed, g, is_first_run) for g in groups], np.bool_)
    if is_misread.any() and (is_first_run or _is_majority(is_misread.any(axis=1))):
        is_row &= parsed.file_codes == is_misread.sum(axis=0).argmax()
        raise _create_error(
            parsed, schema, chunks, is_row & (errors == RowError.UNREADABLE_TIME), is_row
        )

    # A relabelled export causes conflicts in every period, which must not stop the schedule.
    is_error = (errors != RowError.NONE) & ((errors != RowError.LABEL_CONFLICT) | (not is_lenient))
    skipped = [RowError.NO_LABEL, *([RowError.NESTED_LABEL] if schema.skip_multi_label else [])]
    is_counted = ~np.isin(errors, skipped)
    groups = [group[parsed.is_dated[group] & is_counted[group]] for group in groups]
    is_widespread = [_is_widespread(parsed, group, is_error, is_lenient) for group in groups]
    if (is_error | parsed.is_blank).all() or _is_majority(is_widespread):
        if groups:  # The user asked for unlisted sources to be left out.
            is_row &= errors != RowError.UNLISTED_SOURCE
        is_row &= is_counted | (not (is_counted & is_row & parsed.is_dated).any())
        raise _create_error(parsed, schema, chunks, is_error & is_row, is_row)
    has_several = is_counted & (errors == RowError.NESTED_LABEL)
    groups = groups if has_several.any() and not schema.has_legacy_rules else []
    if _is_majority([_is_multi_label(parsed, g, schema, is_lenient) for g in groups]):
        raise _create_error(parsed, schema, chunks, has_several, is_row & is_counted)


def _is_widespread(
    parsed: ParsedRows, rows: NDArray[np.intp], is_error: NDArray[np.bool_], is_lenient: bool
) -> bool:
    """Return True if most of `rows` have an error, both in total and in most periods."""
    periods = np.unique(parsed.ordinals[rows], return_inverse=True)[1]
    error_counts = np.bincount(periods, is_error[rows])
    if is_lenient and len(rows):  # The worst period cannot block a later run by itself.
        rows = rows[periods != error_counts.argmax()]
    return _is_majority(is_error[rows]) and _is_majority(error_counts * 2 > np.bincount(periods))


def _is_multi_label(
    parsed: ParsedRows, rows: NDArray[np.intp], schema: DatasetSchema, is_lenient: bool
) -> bool:
    """Return True if most periods lose a quarter of their rows, or half of their classes."""
    labels = parsed.labels
    rows = rows[parsed.ordinals[rows].argsort(kind="stable")]
    is_lossy = []
    for period_rows in split_by_period(rows, parsed.ordinals, schema.period).values():
        is_list = parsed.errors.codes[period_rows] == RowError.NESTED_LABEL
        codes = labels.codes[period_rows]
        lists = (parse_list(labels.spellings[code]) for code in np.unique(codes[is_list]))
        kept = {labels.normalized[code] for code in np.unique(codes[~is_list])}
        lost = {normalize_label(item) for items in lists for item in items or ()} - kept
        is_lossy.append(is_list.mean() > (0.05 if len(lost) >= len(kept) else 0.25))
    return _is_majority(sorted(is_lossy)[:-1] if is_lenient else is_lossy)


def _find_misread_files(
    parsed: ParsedRows, rows: NDArray[np.intp], is_first_run: bool
) -> NDArray[np.bool_]:
    """Return True for each file whose `rows` have times in another format than the schema's.

    A first run suspects any file whose times are mostly unreadable. A later run needs more: that
    no time in the file is readable, or that most have the day and the month exchanged, in which
    case the readable ones would be assigned to the wrong periods.
    """
    errors = parsed.errors.codes[rows]

    def count_by_file(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
        return np.bincount(parsed.file_codes[rows[mask]], minlength=len(parsed.files))

    # Rows with no time do not count: they may be open tickets, of which anyone can file any number.
    is_unreadable = errors == RowError.UNREADABLE_TIME
    limits = count_by_file(~is_unreadable & (errors != RowError.NO_TIME))
    if is_first_run:
        return count_by_file(is_unreadable) > limits
    is_undated = count_by_file(parsed.is_dated[rows])[parsed.file_codes[rows]] == 0
    counts = count_by_file(is_unreadable & (is_undated | parsed.has_swapped_date[rows]))
    return np.asarray((counts > limits) & (counts >= _MIN_MISREAD_ROWS))


def _create_error(
    parsed: ParsedRows,
    schema: DatasetSchema,
    chunks: Iterable[Chunk],
    is_error: NDArray[np.bool_],
    is_counted: NDArray[np.bool_],
) -> InputError:
    """Describe the most frequent error among the rows with `is_error`, and quote its first cell."""
    error = RowError(int(np.bincount(parsed.errors.codes[is_error]).argmax()))
    rows = np.flatnonzero(is_error & (parsed.errors.codes == error))
    column = parsed.errors.columns[rows[0]]
    message = (
        f"{len(rows):,} of {is_counted.sum():,} rows have {error.reason}, such as line "
        f"{parsed.lines[rows[0]]} of {parsed.files[parsed.file_codes[rows[0]]]}"
    )
    remedy = error.remedy
    if (feature_type := get_feature_types(schema).get(column)) in ("datetime", "duration"):
        remedy = f"Check --{feature_type}-features and --time-format."
    for chunk in chunks:
        if rows[0] < len(chunk):
            column = column if column in chunk.columns else schema.inputs[0]
            texts = format_cells(chunk.columns[column].take(rows[rows < len(chunk)][:100]))
            if error == RowError.UNREADABLE_TIME and (pattern := suggest_time_format(texts)):
                remedy = f"If that is the pattern, add --time-format '{pattern}'."
            message += f", where {column} is {texts[0][:60]!r}"
            break
        rows = rows - len(chunk)
    return InputError(f"{message}. {remedy}")


def _check_limits(parsed: ParsedRows, schema: DatasetSchema) -> None:
    rows = np.flatnonzero(parsed.errors.codes == RowError.NONE)
    ordinals, periods = np.unique(parsed.ordinals[rows], return_inverse=True)
    if len(ordinals) > MAX_INPUT_PERIODS:
        raise InputError(
            f"Column {schema.time!r} gives {len(ordinals):,} periods, and the limit is "
            f"{MAX_INPUT_PERIODS:,}. Check --time, or choose a longer --period."
        )
    checks = [] if schema.labels else [("label", parsed.labels, MAX_CLASSES)]
    for option, names, limit in [*checks, ("source", parsed.sources, MAX_SOURCES)]:
        if count := _count_excess_names(names, rows, periods, limit):
            cause = f"the limit is {limit:,}" if count > limit else "most have a single row"
            raise InputError(
                f"Column {getattr(schema, option)!r} has {count:,} different values in "
                f"{len(rows):,} rows, and {cause}. Is it an ID? Give --{option} the column of "
                f"{option}s."
            )


def _count_excess_names(
    names: RawCategoricalColumn, rows: NDArray[np.intp], periods: NDArray[np.intp], limit: int
) -> int:
    """Return the number of names if there are too many in total and in most periods; else 0."""
    if len(names.spellings) <= _MIN_ID_VALUES:
        return 0
    merged = pd.factorize(np.array(names.normalized, object))[0]
    codes = merged[names.codes[rows]]
    count = int(np.count_nonzero(np.bincount(codes)))
    if count <= min(limit, max(_MIN_ID_VALUES, len(rows) // 2)):
        return 0
    counts = np.bincount(pd.unique(periods * len(merged) + codes) // len(merged))
    return count if _is_majority(counts > np.minimum(limit, np.bincount(periods) // 2)) else 0


def _is_majority(flags: ArrayLike) -> bool:
    return bool(np.count_nonzero(flags) * 2 > np.size(flags))


def list_warnings(parsed: ParsedRows, schema: DatasetSchema) -> Iterator[str]:
    """Report inexact ids, and features without a value in the newest held period."""
    if count := np.count_nonzero(parsed.has_inexact_id & (parsed.errors.codes == RowError.NONE)):
        yield (
            f"In {count:,} of the rows, {schema.id!r} is a marker for no value or a number that "
            "was rounded. Those rows are kept as rows without an id, so 'tempreg forget' cannot "
            "find them by it. Export the ids as text."
        )
    _, numeric, categorical = FeatureColumns.from_schema(schema)
    is_dated = parsed.is_dated[parsed.is_held]
    if not (numeric or categorical) or schema.time is None or not is_dated.any():
        return
    ordinals = parsed.ordinals[parsed.is_held]
    newest = Period(schema.period, int(ordinals[is_dated].max()))
    features = parsed.features.take(is_dated & (ordinals == newest.ordinal))
    numbers = features.numbers[:, features.embedding_columns :]
    is_empty = np.append(np.isnan(numbers).all(axis=0), ~features.categories.any(axis=0))
    names = set(compress(numeric + categorical, is_empty))
    if empty := [repr(name) for name in schema.features if name in names]:
        subject = f"features {', '.join(empty)} are" if empty[1:] else f"feature {empty[0]} is"
        yield f"The {subject} empty or unreadable in every row of {newest}. Check the export."
