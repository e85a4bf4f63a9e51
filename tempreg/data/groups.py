"""Source groups: with them, each period trains a head on each group's rows alone."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tempreg.data.categorical import CategoricalColumn, RawCategoricalColumn
from tempreg.data.digests import digest_texts
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.io.normalization import normalize_label
from tempreg.settings.dataset import DatasetSchema

UNLISTED = -1
"""The group of a source that a declared list lacks."""


class Part(NamedTuple):
    """One source group's rows in one period. Without groups, all rows are in group 0."""

    period: Period
    group: int


def get_source_groups(
    sources: CategoricalColumn | RawCategoricalColumn, schema: DatasetSchema
) -> NDArray[np.int32]:
    """Return each row's group, which depends on its source's name alone."""
    if not schema.source_groups:
        return np.zeros(len(sources.codes), np.int32)
    names = sources.names if isinstance(sources, CategoricalColumn) else sources.normalized
    return get_digest_groups(digest_texts(names), schema)[sources.codes]


def get_digest_groups(sources: NDArray[np.void], schema: DatasetSchema) -> NDArray[np.int32]:
    """Return the group of each digest of a source's normalised name.

    Stored models rely on this hash, so it must never change.
    """
    if isinstance(schema.source_groups, tuple):
        listed = digest_texts(map(normalize_label, schema.source_groups))
        order = listed.argsort()
        nearest = order[listed.searchsorted(sources, sorter=order) % len(listed)]
        return np.where(listed[nearest] == sources, nearest, UNLISTED).astype(np.int32)
    hashes: NDArray[np.uint64] = np.ascontiguousarray(sources).view("<u8")[::2]
    return (hashes % np.uint64(schema.group_count)).astype(np.int32)


def split_rows_by_group(groups: NDArray[np.int32]) -> dict[int, NDArray[np.intp]]:
    """Return the indices of the rows of each group that has any, in their order."""
    order = groups.argsort(kind="stable")
    present, starts = np.unique(groups[order], return_index=True)
    return dict(zip(present.tolist(), np.split(order, starts)[1:], strict=True))


def compute_part_number(ordinal: Any, group: Any, schema: DatasetSchema) -> Any:
    """Return a part's number, or an array of them. ``divmod`` by the group count undoes it."""
    return ordinal * schema.group_count + group


def split_by_group(data: PeriodData, schema: DatasetSchema) -> list[PeriodData]:
    """Return each group's rows, in the canonical order."""
    # A period spells a label as most of its rows do, and those may be another group's.
    labels = replace(data.labels, spellings={name: name for name in data.labels.names})
    data = replace(data, labels=labels)
    groups = get_source_groups(data.sources, schema)
    return [data.take(groups == group) for group in range(schema.group_count)]


def describe_group(group: int, schema: DatasetSchema) -> str:
    """Name a group in a message."""
    if isinstance(schema.source_groups, tuple):
        return f"source {schema.source_groups[group]!r}"
    return f"source group {group + 1} of {schema.group_count}"
