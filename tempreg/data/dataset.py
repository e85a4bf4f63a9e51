"""Labelled rows by period, from files or a DataFrame."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tempreg.data.categorical import RawCategoricalColumn
from tempreg.data.deduplication import drop_copied_rows, select_latest_rows
from tempreg.data.digests import NO_ID, digest_rows
from tempreg.data.features import Features
from tempreg.data.groups import get_source_groups, split_rows_by_group
from tempreg.data.inference import Batch, infer_schema
from tempreg.data.parsing import ParsedRows, PeriodRange, is_within_range, parse_rows
from tempreg.data.period import Period, split_by_period
from tempreg.data.rejected_rows import RejectedRows, RowError
from tempreg.data.rows import PeriodData, combine_digests
from tempreg.data.schema import create_read_options, resolve_features
from tempreg.data.times import TimeFilter
from tempreg.data.validation import check_rows, check_schema, list_warnings
from tempreg.errors import InputError
from tempreg.io.chunk import Chunk, Origin, ReadOptions
from tempreg.io.columns import MissingColumnError
from tempreg.io.formats.in_memory import materialize_stream
from tempreg.io.reading import Data, create_no_rows_error, read_chunks
from tempreg.settings.dataset import DatasetSchema

UNDATED = Period("index", 0)
"""The period of rows that are read without their times."""

MAX_CACHED_BYTES = 1 << 27
"""A first run makes several passes over its input. One of up to this size is decoded only once."""


class Dataset[S: DatasetSchema]:
    """The usable rows of an input. ``dataset[period]`` gives one period's, not yet encoded.

    `schema` is the complete schema, and `counts` has each period's row count, oldest first.
    `repeats` counts the rows dropped because another export, or a later row with their id, has
    them. `notes` are sentences for the summary, which quote no cell.
    """

    def __init__(self, parsed: ParsedRows, schema: S, held_periods: PeriodRange) -> None:
        self.schema = schema
        self.files = parsed.files
        self.origins: Mapping[str, Origin] = parsed.origins
        self.notes: tuple[str, ...] = (*parsed.notes, *list_warnings(parsed, schema))
        self._parsed = parsed
        self._hold = held_periods
        self._feature_indices = np.cumsum(parsed.is_held) - 1

        labels, sources = (names.take(slice(None)) for names in (parsed.labels, parsed.sources))
        self._digests = digest_rows(parsed.times, labels, sources, parsed.ids, parsed.contents)
        self._ids = self._digests
        usable = np.flatnonzero(parsed.errors.codes == RowError.NONE)
        self._rows = self._distinct_rows = drop_copied_rows(usable, self._digests, parsed, schema)
        if schema.id is not None:
            # An inexact id merges no rows, but it stays in the digests, which are stored.
            ids = np.where(parsed.has_inexact_id, NO_ID, parsed.ids)
            self._ids = np.where(ids == NO_ID, self._digests, ids)
            self._rows, has_conflict = select_latest_rows(self._rows, ids, parsed, schema)
            if not schema.has_legacy_rules:
                parsed.errors.record(RowError.LABEL_CONFLICT, has_conflict, schema.label)
            elif count := np.count_nonzero(has_conflict):
                reason = RowError.LABEL_CONFLICT.reason
                self.notes += (f"{count:,} rows have {reason}. This model keeps one of each id.",)
        self.rejected_rows: RejectedRows = parsed.list_rejected_rows()
        self.repeats = int(np.count_nonzero(parsed.errors.codes == RowError.NONE)) - len(self._rows)
        self._period_rows = split_by_period(self._rows, parsed.ordinals, schema.period)
        self.counts: Mapping[Period, int] = {p: len(r) for p, r in self._period_rows.items()}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, period: Period) -> PeriodData:
        if not is_within_range(self._hold, np.array(period.ordinal)):
            raise KeyError(f"The inputs of {period} were not held.")
        return self.take(self._period_rows.get(period, self._rows[:0]), period)

    @cached_property
    def digest(self) -> str:
        """A digest of all usable rows, whatever files they came in."""
        return combine_digests(self._digests[self._rows])

    def take(self, rows: NDArray[np.intp], period: Period) -> PeriodData:
        """Return the rows that `find_rows` gave, as those of `period`."""
        features = self._parsed.features.take(self._feature_indices[rows])
        return self._select_rows(rows, period, features)

    def get_rows_without_inputs(self, period: Period) -> PeriodData:
        """Return a period's rows without their inputs, which is enough to compare them."""
        rows = self._period_rows.get(period, self._rows[:0])
        no_features = Features.from_embeddings(np.empty((len(rows), 0), np.float32))
        return self._select_rows(rows, period, no_features)

    def find_rows(self, digests: NDArray[np.void]) -> NDArray[np.intp]:
        """Return the index of a held row for each of the sorted `digests`, or -1.

        Superseded and conflicting rows are found too, so that adding rows never hides one.
        """
        rows, sorted_digests = self._digest_index
        ranks = np.arange(len(digests)) - digests.searchsorted(digests)
        indices = sorted_digests.searchsorted(digests) + ranks
        is_found = indices < sorted_digests.searchsorted(digests, "right")
        return np.asarray(np.append(rows, -1)[np.where(is_found, indices, -1)])

    def list_spellings(self, periods: Iterable[Period]) -> list[dict[Period, Mapping[str, str]]]:
        """Return how each source group that has rows in `periods` spells its labels in each."""
        by_group: dict[int, dict[Period, Mapping[str, str]]] = {}
        for period in filter(self.counts.__contains__, periods):
            rows = self._period_rows[period]
            for group, indices in split_rows_by_group(self._parsed.groups[rows]).items():
                labels = self._parsed.labels.take(rows[indices])
                by_group.setdefault(group, {})[period] = labels.spellings
        return list(by_group.values())

    def get_row_location(self, period: Period, row: int) -> tuple[str, int]:
        """Return the file and the line from which a row of ``dataset[period]`` came."""
        index = self._period_rows[period][row]
        return self.files[self._parsed.file_codes[index]], int(self._parsed.lines[index])

    @cached_property
    def _digest_index(self) -> tuple[NDArray[np.intp], NDArray[np.void]]:
        rows = self._distinct_rows[self._parsed.is_held[self._distinct_rows]]
        rows = rows[self._digests[rows].argsort(kind="stable")]
        return rows, self._digests[rows]

    def _select_rows(self, rows: NDArray[np.intp], period: Period, inputs: Features) -> PeriodData:
        parsed = self._parsed
        return PeriodData(
            period,
            inputs,
            parsed.labels.take(rows),
            parsed.sources.take(rows),
            self._ids[rows],
            self._digests[rows],
            parsed.contents[rows],
            parsed.labels.take_spellings(rows) if self.schema.source_groups else None,
        )


def read_dataset[S: DatasetSchema](
    data: Data,
    schema: S,
    held_periods: PeriodRange = (None, None),
    *,
    skip_before: Period | None = None,
) -> Dataset[S]:
    """Read labelled rows and split them into periods. Raise `InputError` if most are unusable.

    Once `schema` is complete, how a row is read depends on that row and its file's header alone.
    Every row is counted and digested, but only the periods within `held_periods` keep their inputs.
    An input that can skip old rows leaves out those before `skip_before`.
    """
    check_schema(schema := resolve_features(data := materialize_stream(data), schema))
    if schema.time is None:
        raise InputError("Name the column of times with --time.")
    if skip_before:
        # Whether an input is unusable is judged on all of it, so skipping never stops a run.
        with suppress(InputError):
            return _read_rows(data, schema, held_periods, TimeFilter(skip_before, schema))
    return _read_rows(data, schema, held_periods)


def read_undated[S: DatasetSchema](data: Data, schema: S) -> Dataset[S]:
    """Read labelled rows that need no time column, all into the period `UNDATED`."""
    check_schema(schema := resolve_features(data := materialize_stream(data), schema))
    return _read_rows(data, schema.replace(time=None, period=UNDATED.unit), (None, None))


def read_labelled(data: Data, schema: DatasetSchema) -> PeriodData:
    """Read a validation or reference set: its inputs, labels and, if the column exists, ids."""
    data = materialize_stream(data)
    schema = schema.replace(source=None, source_groups=None, query=None)  # --query is for --data.
    try:
        return read_undated(data, schema)[UNDATED]
    except MissingColumnError:
        return read_undated(data, schema.replace(id=None))[UNDATED]


class _ChunkCache:
    """The chunks of an input, for several passes. The last pass releases them."""

    def __init__(self, data: Data, options: ReadOptions) -> None:
        self._data = data
        self._options = options
        self._chunks: list[Chunk] = []

    def read_chunks(self, *, is_last_pass: bool = False) -> Iterator[Chunk]:
        """Yield every chunk that has rows, or raise if there is none."""
        cached = self._chunks
        self._chunks = []
        released = (cached.pop(0) for _ in range(len(cached)))
        byte_count = row_count = 0
        for chunk in filter(len, released if cached else read_chunks(self._data, self._options)):
            row_count += len(chunk)
            byte_count += sum(column.nbytes for column in chunk.columns.values())
            self._chunks.append(chunk)
            if is_last_pass or byte_count > MAX_CACHED_BYTES:
                self._chunks.clear()
            yield chunk
        if not row_count:
            raise create_no_rows_error(self._data)


def _read_rows[S: DatasetSchema](
    data: Data, declared: S, held_periods: PeriodRange, cutoff: TimeFilter | None = None
) -> Dataset[S]:
    def create_batch(chunk: Chunk) -> Batch:
        if not declared.source_groups:
            return chunk, np.zeros(len(chunk), np.int32)
        sources = RawCategoricalColumn.from_arrays([chunk.columns[str(declared.source)]])
        return chunk, get_source_groups(sources, declared)

    roles = (*declared.inputs, declared.label, declared.time, declared.source, declared.id)
    columns = [name for name in dict.fromkeys(roles) if name is not None]
    options = replace(create_read_options(declared, columns, everything=False), row_filter=cutoff)
    cache = _ChunkCache(data, options)
    schema = infer_schema(lambda: map(create_batch, cache.read_chunks()), declared)
    parsed = parse_rows(cache.read_chunks(is_last_pass=True), schema, held_periods)
    if parsed.is_blank.all():
        raise create_no_rows_error(data)
    dataset = Dataset(parsed, schema, held_periods)
    check_rows(parsed, schema, read_chunks(data, options), is_first_run=not declared.is_inferred)
    return dataset
