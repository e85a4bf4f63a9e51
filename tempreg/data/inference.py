"""Inference of the schema on a first run, by each period and source group separately."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tempreg.data import times
from tempreg.data.consensus import Ordinals, decide_by_group, decide_by_period, format_periods
from tempreg.data.groups import UNLISTED, compute_part_number, split_rows_by_group
from tempreg.data.numbers import BOOLEAN_SPELLINGS, read_durations, read_numbers, read_vectors
from tempreg.data.period import compute_ordinals
from tempreg.data.rejected_rows import RowError
from tempreg.data.schema import FeatureColumns, get_feature_types
from tempreg.errors import InputError
from tempreg.io.cells import apply_by_type, factorize, format_cells, is_list, is_numeric, is_text
from tempreg.io.chunk import Chunk
from tempreg.io.columns import has_columns
from tempreg.io.normalization import normalize_label
from tempreg.settings.base import format_flag
from tempreg.settings.dataset import NEWEST_READING_RULES, TYPE_OPTIONS, DatasetSchema

type Batch = tuple[Chunk, NDArray[np.int32]]
"""Some rows, and the source group of each."""

_NUMERIC_FORMATS = ("spreadsheet", *times.TICKS_PER_SECOND)
_SPREADSHEET_DAYS = range(10_959, 54_789)  # 1930 to 2049
_SPREADSHEET_1990 = 32_874
_CLOCK = r"[ T,]+\d\d?:\d\d.*"
_FULL_SAMPLE_SIZE = 32
"""A period's first cells are all sampled. Each doubling of its size adds about 22."""
_MIN_CONSTANT_CELLS = 10
"""In fewer cells, a single value such as 'F' does not show whether a column is boolean."""
_TIME_REMEDY = "Say which with --time-format."
_WIDTH_REMEDY = "Give their length with --embedding-width, or 0 if the column holds none."
_DECIMAL_REMEDY = "Add --decimal , or --decimal . to say which."


def infer_schema[S: DatasetSchema](read_batches: Callable[[], Iterable[Batch]], schema: S) -> S:
    """Infer the time format and the feature types. Each `read_batches()` yields the whole input."""
    schema = schema.replace(reading_rules=schema.reading_rules or NEWEST_READING_RULES)
    if schema.time_format is None:
        has_dates = schema.time is not None and schema.period != "index"
        time_format = _infer_time_format(read_batches(), schema) if has_dates else "iso"
        schema = schema.replace(time_format=time_format)
    return schema if schema.has_feature_types else _infer_feature_types(read_batches(), schema)


class _TimeEvidence(NamedTuple):
    """One source group's cells: the periods of typed or ISO 8601 batches, and the other texts."""

    iso_periods: set[int]
    texts: set[str]


def _infer_time_format(batches: Iterable[Batch], schema: DatasetSchema) -> str:
    """Weight each notation by the periods that its cells would fill, never by their number."""
    evidence = defaultdict[int, _TimeEvidence](lambda: _TimeEvidence(set(), set()))
    for chunk, groups in batches:
        for group, rows in split_rows_by_group(groups).items():
            cells = chunk.columns[str(schema.time)].take(rows)
            if (typed := times.cast_timestamps(cells)) is None:
                evidence[group].texts.update(_get_coarse_texts(cells))
            else:
                evidence[group].iso_periods.update(_find_periods(typed, "iso", schema).tolist())
    evidence.pop(UNLISTED, None)
    question = f"how column {schema.time!r} writes times"
    decide = partial(_decide_time_format, schema)
    return decide_by_group(decide, evidence, schema, question, _TIME_REMEDY) or "iso"


def _decide_time_format(schema: DatasetSchema, evidence: _TimeEvidence) -> str | None:
    cells: defaultdict[str, list[str]] = defaultdict(list)
    for text in sorted(evidence.texts):
        cells[_classify_text(text)].append(text)

    def find_periods(time_format: str, *forms: str) -> Ordinals:
        column = pa.array([text for form in forms for text in cells[form]], pa.large_string())
        return _find_periods(column, time_format, schema)

    filled = {form: find_periods(form, form) for form in _NUMERIC_FORMATS}
    filled |= {order: find_periods(order, order, "either") for order in times.DATE_ORDERS}
    best = max(filled, key=lambda form: (len(filled[form]), bool(cells[form])))
    total = len({*evidence.iso_periods, *find_periods("iso", "iso"), *filled[best]})
    if len(filled[best]) * 10 <= total:  # So few cells are errors, and their rows are rejected.
        return "iso" if total else None

    example = (cells[best] or cells["either"])[0]
    if best in _NUMERIC_FORMATS and len(find_periods(best, "number")) * 10 > total:
        raise InputError(
            f"Column {schema.time!r} holds numbers such as {example} and {cells['number'][0]}, "
            "which are not all dates. If they count from a start, add --time-format epoch-s for "
            "seconds or --period index for period numbers. For days, add --time-format spreadsheet."
        )
    if best == "spreadsheet":
        days = (float(text.replace(",", ".")) for text in cells[best])
        recent = pa.array([day for day in days if day >= _SPREADSHEET_1990])
        if len(_find_periods(recent, best, schema)) * 2 <= len(filled[best]):
            raise InputError(
                f"Column {schema.time!r} holds day numbers such as {example}, whose origin is "
                "ambiguous. Add --time-format sas for days since 1960, as in SAS and Stata, or "
                "--time-format spreadsheet for days since 1900."
            )
    rivals = np.unique(np.concatenate([find_periods(f, f) for f in filled if f != best]))
    proof_count = len(find_periods(best, best))
    if best in times.DATE_ORDERS and proof_count * 2 <= total and proof_count < max(2, total / 20):
        raise InputError(
            f"Column {schema.time!r} does not show whether the day or the month comes first, as in "
            f"{(cells['either'] or cells[best])[0]!r} "
            f"({format_periods(filled[best], schema.period)}). "
            "Add --time-format day-first, --time-format month-first, or a pattern."
        )
    claim = f"Column {schema.time!r} has {best} times such as {example!r}"
    decide_by_period(filled[best], rivals, total, schema.period, claim, _TIME_REMEDY)
    return best


def _find_periods(column: pa.Array, time_format: str, schema: DatasetSchema) -> Ordinals:
    if not len(column):
        return np.empty(0, np.int64)
    seconds, errors = times.read_times(column, schema.replace(time_format=time_format))
    return np.unique(compute_ordinals(seconds[errors == RowError.NONE], schema.period))


def _get_coarse_texts(column: pa.Array) -> list[str]:
    """Return a column's distinct cells, without times of day and the last digits of numbers."""
    if not (is_text(column) or is_numeric(column)):
        column = pa.array(format_cells(column), pa.large_string())
    texts = pc.utf8_trim_whitespace(column.drop_null().cast(pa.large_string()))
    is_number = pc.match_substring_regex(texts, f"^{times.NUMBER.pattern}$")
    numbers = pc.replace_substring(texts.filter(is_number), ",", ".").cast(pa.float64()).to_numpy()
    # 0 and -1 stand for no time, and a spreadsheet may write midnight slightly too small.
    numbers = numbers[numbers >= 1] + 1e-6
    step = np.where(numbers < 1e8, 1, 10 ** (np.floor(np.log10(numbers)) - 5))
    dates = pc.replace_substring_regex(texts.filter(pc.invert(is_number)), _CLOCK, "")
    rounded = np.unique(numbers // step * step)
    return [*format_cells(pc.unique(dates)), *(f"{number:.0f}" for number in rounded)]


def _classify_text(text: str) -> str:
    """Return the format that `text` needs, 'either' order, 'number' for no date, or ''."""
    if times.parse_time(text, "iso"):
        return "iso"
    if times.NUMBER.fullmatch(text):
        number = int(float(text.replace(",", ".")))  # "1.5 10:30" leaves a fraction.
        epochs = (
            name for name, ticks in times.TICKS_PER_SECOND.items() if 1e8 <= number / ticks < 1e10
        )
        return "spreadsheet" if number in _SPREADSHEET_DAYS else next(epochs, "number")
    orders = [order for order in times.DATE_ORDERS if times.parse_time(text, order)]
    return "either" if len(orders) == 2 else "".join(orders)


def _infer_feature_types[S: DatasetSchema](batches: Iterable[Batch], schema: S) -> S:
    """Infer each of the options on feature types that `schema` leaves as None."""
    samples = _sample_features(batches, schema)
    if schema.embedding_width is None:
        schema = _infer_embedding(samples, schema)
    inferred = {option: list[str]() for option in TYPE_OPTIONS if getattr(schema, option) is None}
    for name, declared_type in get_feature_types(schema).items():
        candidates = {
            "number": ["datetime_features", "duration_features"]
            + (["boolean_features", "categorical"] if "categorical" in inferred else []),
            "category": ["boolean_features"],
        }.get(declared_type, [])
        for option in filter(inferred.__contains__, candidates):
            flag = format_flag(option)
            remedy = f"List all {TYPE_OPTIONS[option]} with {flag}, or give it '' for none."
            decide = partial(_has_type, schema, name, option, remedy)
            if decide_by_group(decide, samples, schema, f"what {name!r} holds", remedy):
                inferred[option].append(name)
                break
    schema = schema.replace(**inferred)
    types = get_feature_types(schema)
    if "categorical" in inferred:
        schema = schema.replace(categorical=FeatureColumns.from_schema(schema).categorical)
    if schema.decimal:
        return schema
    decide_mark = partial(_decide_decimal_mark, schema, [n for n in types if types[n] == "number"])
    mark = decide_by_group(decide_mark, samples, schema, "the decimal mark", _DECIMAL_REMEDY)
    return schema.replace(decimal=mark or ".")


class _GroupSample(NamedTuple):
    """One source group's sampled, non-missing cells of each feature, and its number of periods."""

    cells: Mapping[str, pd.DataFrame]
    period_count: int


def _sample_features(batches: Iterable[Batch], schema: DatasetSchema) -> dict[int, _GroupSample]:
    """Sample each cell by its rank in its period and source group, which no other can change."""
    cell_counts = {name: Counter[int]() for name in schema.features}
    pieces: dict[str, list[dict[str, NDArray[Any]]]] = {name: [] for name in schema.features}
    all_parts = set[int]()
    for chunk, groups in batches:
        _, ordinals, errors = times.read_chunk_times(chunk, schema)
        parts = compute_part_number(ordinals, groups, schema)
        valid_rows = np.flatnonzero(((chunk.errors | errors) == 0) & (groups != UNLISTED))
        valid_rows = valid_rows[parts[valid_rows].argsort(kind="stable")]
        all_parts.update(pd.unique(parts[valid_rows]).tolist())
        for name in pieces:
            rows = valid_rows[np.asarray(chunk.columns[name].is_valid())[valid_rows]]
            ranks = _rank_cells(parts[rows], cell_counts[name])
            weights = np.maximum(1, ranks / _FULL_SAMPLE_SIZE)
            # Even steps could coincide with a pattern in the rows. The golden ratio's cannot.
            turns = ranks * 0.6180339887498949
            is_sampled = (turns - np.floor(turns)) * weights < 1
            piece = _classify_cells(chunk.columns[name].take(rows[is_sampled]), schema)
            piece["period"], piece["group"] = np.divmod(parts[rows[is_sampled]], schema.group_count)
            piece["weight"] = weights[is_sampled] * piece.pop("has_value")
            pieces[name].append(piece)
    frames = {
        name: pd.DataFrame({key: np.concatenate([p[key] for p in parts]) for key in parts[0]})
        for name, parts in pieces.items()
    }
    period_counts = Counter(part % schema.group_count for part in all_parts)
    return {
        group: _GroupSample(
            {n: f[(f["group"] == group) & (f["weight"] > 0)] for n, f in frames.items()}, count
        )
        for group, count in sorted(period_counts.items())
    }


def _rank_cells(parts: NDArray[np.int64], cell_counts: Counter[int]) -> NDArray[np.int64]:
    """Return each cell's rank within its entry of the sorted `parts`, and update `cell_counts`."""
    starts = np.flatnonzero(np.diff(parts, prepend=parts[:1] - 1))
    counts = np.diff(starts, append=len(parts))
    previous = np.array([cell_counts[part] for part in parts[starts].tolist()], np.int64)
    cell_counts.update(dict(zip(parts[starts].tolist(), counts.tolist(), strict=True)))
    return np.arange(len(parts)) + np.repeat(previous - starts, counts)


def _classify_cells(cells: pa.Array, schema: DatasetSchema) -> dict[str, NDArray[Any]]:
    """Return each cell's evidence: 1 for and -1 against each of `TYPE_OPTIONS` and the comma."""
    evidence = {option: np.full(len(cells), -1) for option in TYPE_OPTIONS}
    widths = np.zeros(len(cells), np.int64)
    values = np.zeros(len(cells), np.int64)
    if is_list(cells):  # No list is a number, and formatting embeddings as text is slow.
        point = comma = np.full(len(cells), np.inf, np.float32)
    else:
        point, comma = (read_numbers(cells, m, is_legacy=schema.has_legacy_rules) for m in ".,")
    is_other = np.isinf(point) & np.isinf(comma)
    is_boolean = (point == 0) | (point == 1)
    if (rows := np.flatnonzero(is_other | is_boolean)).size and not is_numeric(cells):
        others = cells.take(rows)
        widths[rows] = apply_by_type(others, partial(_measure_vectors, schema))[0]
        if not is_list(cells):
            texts, codes = factorize(others)
            names = np.array(list(map(normalize_label, texts)), object)
            values[rows] = pd.util.hash_array(names).view(np.int64)[codes]
            is_word = np.array([name.isalpha() and name in BOOLEAN_SPELLINGS for name in names])
            evidence["boolean_features"][rows[is_word[codes]]] = 1
            for option, seconds in (
                ("datetime_features", times.read_datetimes(others, schema)),
                ("duration_features", read_durations(others)),
            ):
                evidence[option][rows] = np.isfinite(seconds).astype(int) - np.isinf(seconds)
    evidence["categorical"][is_other | (evidence["boolean_features"] > 0)] = 1
    return evidence | {
        "has_value": ~(np.isnan(point) & np.isnan(comma)),
        "is_boolean": is_boolean,
        "value": np.where(is_boolean, point == 1, np.where(is_other, values, point.view(np.int32))),
        "comma": np.isfinite(comma).astype(int) - np.isfinite(point),
        "is_ambiguous": np.isfinite(point) & (np.abs(point) > np.abs(comma)),
        "width": widths,
    }


def _measure_vectors(schema: DatasetSchema, part: pa.Array) -> tuple[NDArray[np.int64]]:
    """Return the length of each cell that is a list of finite numbers, and 0 for any other."""
    if is_numeric(part) or not len(part):
        return (np.zeros(len(part), np.int64),)
    vectors, lengths = read_vectors(part, is_legacy=schema.has_legacy_rules)
    is_invalid = ~np.isfinite(vectors.flatten().to_numpy(zero_copy_only=False))
    lengths[np.repeat(np.arange(len(lengths)), lengths)[is_invalid]] = 0
    return (lengths,)


def _split_periods(cells: pd.DataFrame, key: str) -> tuple[Ordinals, Ordinals]:
    """Return the periods in which the weighted evidence `key` is positive, and negative."""
    periods, codes = np.unique(cells["period"].to_numpy(), return_inverse=True)
    sums = np.bincount(codes, cells["weight"].to_numpy() * cells[key].to_numpy())
    return periods[sums > 0], periods[sums < 0]


def _has_type(
    schema: DatasetSchema, name: str, option: str, remedy: str, sample: _GroupSample
) -> bool:
    cells = sample.cells[name]
    if not (cells[option] > 0).any():
        return False
    supporting, opposing = _split_periods(cells, option)
    if option == "boolean_features":
        # Distinct values count here, so that the share of "maybe" or of "M" beside "F" does not.
        distinct = cells.drop_duplicates(["period", "is_boolean", "value"])
        signs = distinct.assign(weight=1, sign=np.where(distinct["is_boolean"], 1, -1))
        supporting, outnumbered = _split_periods(signs, "sign")
        periods = cells.groupby("period")
        is_decisive = (periods.size() >= _MIN_CONSTANT_CELLS) | (periods["value"].nunique() > 1)
        decisive = is_decisive.index[is_decisive].to_numpy()
        has_words = np.isin(supporting, cells["period"][cells[option] > 0])
        supporting = np.intersect1d(supporting[has_words], decisive)
        opposing = np.intersect1d(np.intersect1d(opposing, outnumbered), decisive)
    type_name = "not numbers" if option == "categorical" else TYPE_OPTIONS[option]
    claim = f"Most values of column {name!r} are {type_name}"
    return decide_by_period(supporting, opposing, sample.period_count, schema.period, claim, remedy)


def _infer_embedding[S: DatasetSchema](samples: Mapping[int, _GroupSample], schema: S) -> S:
    def decide_width(name: str, sample: _GroupSample) -> int:
        if not (cells := sample.cells[name])["width"].any():
            return 0
        weights = cells.groupby(["period", "width"], as_index=False)[["weight"]].sum()
        modes = weights.loc[weights.groupby("period")["weight"].idxmax()]
        ordinals, widths = modes[["period", "width"]].to_numpy().T
        width = int(np.bincount(widths[widths > 0], minlength=1).argmax())
        claim = f"Column {name!r} holds embeddings of {width:,} numbers"
        periods = ordinals[(widths == width) & (widths > 0)], ordinals[widths != width]
        return width * decide_by_period(
            *periods, sample.period_count, schema.period, claim, _WIDTH_REMEDY
        )

    widths = {}
    for name in (n for n in schema.features if has_columns([n], [schema.embedding_column or n])):
        decide = partial(decide_width, name)
        if width := decide_by_group(decide, samples, schema, f"what {name!r} holds", _WIDTH_REMEDY):
            widths[name] = width
    if len(widths) > 1:
        raise InputError(
            f"Columns {' and '.join(map(repr, list(widths)[:2]))} both hold embeddings, and a "
            "model takes one such column. Join them, or leave one out."
        )
    if schema.embedding_column and not widths:
        raise InputError(
            f"Column {schema.embedding_column!r} holds no embeddings. Write each as a list of "
            "numbers, or leave out --embedding-column."
        )
    column = next(iter(widths), None) if len(schema.features) > 1 else schema.embedding_column
    return schema.replace(embedding_width=sum(widths.values()), embedding_column=column)


def _decide_decimal_mark(schema: DatasetSchema, names: list[str], sample: _GroupSample) -> str:
    if not names:
        return "."
    commas, points = _split_periods(pd.concat(sample.cells[name] for name in names), "comma")
    claim = "Numbers have a decimal comma"
    if decide_by_period(commas, points, sample.period_count, schema.period, claim, _DECIMAL_REMEDY):
        return ","
    for name in names:
        ambiguous = np.setdiff1d(_split_periods(sample.cells[name], "is_ambiguous")[0], points)
        if len(ambiguous) >= max(1, len(points)):
            raise InputError(
                f"In column {name!r}, numbers written like '1,234' may have a decimal comma or a "
                f"comma between thousands ({format_periods(ambiguous, schema.period)}). "
                + _DECIMAL_REMEDY
            )
    return "."
