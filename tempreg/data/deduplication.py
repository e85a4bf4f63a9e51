"""The canonical order of rows, and removal of the rows that an input repeats.

Each decision uses the rows of one period and source group alone. Functions take and return row
indices, and their other arrays have an entry for every row of the input.
"""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tempreg.data.digests import NO_ID
from tempreg.data.groups import compute_part_number
from tempreg.data.parsing import ParsedRows
from tempreg.settings.dataset import DatasetSchema

_MIN_COPIED_SHARE = 0.75
_MIN_CHANCE_PAIRS = 20
_PART_FILE = re.compile(
    r"(?<![a-z])part[-_.]?\d+(-.*)?$"  # Spark, Hadoop, Dask, Arrow
    r"|^[0-9a-f]{32}-\d+$"  # pyarrow's write_to_dataset
    r"|^\d{6}_\d+$|\d{4}_part_\d+$"  # Hive, Redshift
    r"|0{6}\d{6}$|\d{5}-of-\d{5}$"  # BigQuery, Beam
    r"|(?<=^data)(_\d{1,3}|(_\d{1,3}){3})$"  # DuckDB, Snowflake
)
_SUFFIXES = re.compile(r"(\.[a-z][a-z0-9]*)+$")
_PARTITION = re.compile(r"(?!.*(month|day|hour|version|run|snapshot|export).*=).+=(?!\d{4}).*")


def drop_copied_rows(
    rows: NDArray[np.intp], digests: NDArray[np.void], parsed: ParsedRows, schema: DatasetSchema
) -> NDArray[np.intp]:
    """Sort by period and digest. A row counts as often as in the table that has it most."""
    keys = (parsed.ordinals[rows], *_split_digests(digests[rows]), parsed.file_codes[rows])
    rows = rows[_argsort(*keys)]
    if len(parsed.files) == 1 or schema.repeats == "keep" or not len(rows):
        return rows
    values = np.cumsum(_find_run_starts(*_split_digests(digests[rows])))
    tables = parsed.file_codes[rows]
    if schema.repeats is None and schema.has_legacy_rules:
        tables = _group_files_by_name(parsed.files)[tables]
    elif schema.repeats is None:
        parts = compute_part_number(parsed.ordinals[rows], parsed.groups[rows], schema)
        tables = np.where(_find_exports(parts, tables, parsed.times[rows], values), tables, -1)
    order = _argsort(values, tables)
    starts = np.flatnonzero(_find_run_starts(values, tables[order]))
    counts = np.diff(starts, append=len(rows))
    is_kept = np.zeros(len(starts), np.bool_)
    is_kept[_argsort(values[starts], -counts)[_find_run_starts(values[starts])]] = True
    return rows[order][np.repeat(is_kept, counts)]


def _find_exports(
    parts: NDArray[Any], files: NDArray[Any], times: NDArray[Any], values: NDArray[Any]
) -> NDArray[np.bool_]:
    """Return True for each row whose file, within the row's part, is an overlapping export.

    Such a file has copies of most of its rows in other files, among the rows whose times other
    files cover. The remaining files form one table. The rows are sorted by `values` and `files`.
    """
    starts = np.flatnonzero(_find_run_starts(values, files))
    if len(starts) == values[-1]:  # No row is in two files.
        return np.zeros(len(values), np.bool_)
    counts = np.diff(starts, append=len(values))
    runs = pd.DataFrame({"part": parts, "file": files, "time": times, "value": values}).iloc[starts]

    def number_groups(*keys: str) -> NDArray[np.intp]:
        return np.asarray(runs.groupby(list(keys)).ngroup())

    def sum_groups(weights: NDArray[Any], groups: NDArray[np.intp]) -> NDArray[Any]:
        return np.bincount(groups, weights)[groups]

    instants = number_groups("part", "time")
    segments = number_groups("part", "file")
    firsts, lasts = np.sort(pd.Series(instants).groupby(segments).agg(["min", "max"]), axis=0).T
    cover_counts = firsts.searchsorted(instants, "right") - lasts.searchsorted(instants) - 1
    copy_counts = sum_groups(counts, values[starts]) - counts
    copied = sum_groups(copy_counts > 0, segments)
    is_export = copied > _MIN_COPIED_SHARE * sum_groups(cover_counts > 0, segments)

    # Rows of few distinct values have copies by chance. Identical pairs are then as frequent within
    # files as between them, whereas each overlapping export adds one pair for each row.
    in_file = sum_groups(counts, number_groups("part", "time", "file"))
    elsewhere = sum_groups(counts, instants) - in_file
    by_chance = (counts - 1) * elsewhere / np.maximum(in_file - 1, 1)
    is_evidence = (in_file > 1) & (copy_counts + counts < in_file + elsewhere)
    observed, expected, added = (
        sum_groups(counts * pairs * is_evidence, number_groups("part"))
        for pairs in (copy_counts, by_chance, np.minimum(elsewhere / in_file, cover_counts))
    )
    is_export &= (expected < _MIN_CHANCE_PAIRS) | (
        observed - expected > np.fmin(observed, added) / 2
    )
    return np.repeat(is_export, counts)


def _group_files_by_name(files: Sequence[str]) -> NDArray[np.intp]:
    """Return each file's table by the legacy rules, under which part files are known by name."""
    tables: dict[object, int] = {}
    codes = []
    for file in map(PurePath, files):
        key: object = file
        if part := _PART_FILE.search(stem := _SUFFIXES.sub("", file.name.lower())):
            directories = (name for name in file.parent.parts if not _PARTITION.fullmatch(name))
            key = (*directories, stem[: part.start()], file.name[len(stem) :])
        codes.append(tables.setdefault(key, len(tables)))
    return np.array(codes, np.intp)


def select_latest_rows(
    rows: NDArray[np.intp], ids: NDArray[np.void], parsed: ParsedRows, schema: DatasetSchema
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Return the rows to keep, and mark those where one source labels an id and time two ways.

    Each source keeps one row with the latest time of an id. Periods are not compared, or a row in
    one could remove a row from another; with source groups, neither are sources.
    """
    labels, sources = (names.take(slice(None)).codes for names in (parsed.labels, parsed.sources))
    candidates = rows[ids[rows] != NO_ID]
    keys = [parsed.ordinals[candidates], *_split_digests(ids[candidates])]
    keys += [sources[candidates]] if schema.source_groups else []
    annotators = np.zeros_like(sources) if schema.has_legacy_rules else sources
    order = _argsort(*keys, -parsed.times[candidates], annotators[candidates])
    candidates = candidates[order]
    is_first = _find_run_starts(*(key[order] for key in keys))
    entities = np.cumsum(is_first) - 1
    is_latest = parsed.times[candidates] == parsed.times[candidates[is_first]][entities]
    latest = candidates[is_latest]
    is_first = _find_run_starts(entities[is_latest], annotators[latest])
    annotations = np.cumsum(is_first) - 1
    has_other_label = labels[latest] != labels[latest[is_first]][annotations]
    is_conflict = np.bincount(annotations, has_other_label) > 0
    is_kept: NDArray[np.bool_] = ids == NO_ID
    # The legacy rules keep the first row by digest, and their sealed periods contain it.
    is_kept[latest[is_first]] = ~is_conflict | schema.has_legacy_rules
    has_conflict = np.zeros_like(is_kept)
    has_conflict[latest] = is_conflict[annotations]
    return rows[is_kept[rows]], has_conflict


def _split_digests(digests: NDArray[np.void]) -> NDArray[np.uint64]:
    """Return two keys that sort as the digests' bytes do, and much faster."""
    return digests.view(">u8").reshape(-1, 2).T.astype(np.uint64, order="C")


def _argsort(*keys: NDArray[Any]) -> NDArray[np.intp]:
    """Sort stably by several keys, the first of which is the most significant."""
    table = pa.table({str(rank): key for rank, key in enumerate(keys)})
    order = pc.sort_indices(table, [(name, "ascending") for name in table.column_names])
    return np.asarray(order, np.intp)


def _find_run_starts(*keys: NDArray[Any]) -> NDArray[np.bool_]:
    """Return True for the first entry, and for each that differs from the previous one."""
    return np.append(True, np.any([key[1:] != key[:-1] for key in keys], axis=0))[: len(keys[0])]
