"""Which columns are features, and their types."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Literal, NamedTuple, Self

from tempreg.errors import InputError
from tempreg.io.chunk import ReadOptions
from tempreg.io.columns import find_column_indices, has_columns
from tempreg.io.normalization import normalize_label
from tempreg.io.reading import Data, create_no_rows_error, read_chunks
from tempreg.io.storage.files import FORMATS, get_table_suffix
from tempreg.settings.dataset import DatasetSchema

type FeatureType = Literal["number", "datetime", "duration", "category", "boolean", "embedding"]

_REMEDY = "List the columns with --features instead of --features-except."


def get_feature_types(schema: DatasetSchema) -> Mapping[str, FeatureType]:
    """Return the type of each feature, in the order of `schema.features`."""
    embedding = (schema.embedding_column,) if schema.embedding_column else schema.features[:1]
    return _map_feature_types(
        schema.features,
        ("category", schema.categorical),
        ("boolean", schema.boolean_features),
        ("datetime", schema.datetime_features),
        ("duration", schema.duration_features),
        ("embedding", embedding if schema.embedding_width else None),
    )


@lru_cache  # Every request needs the result.
def _map_feature_types(
    features: tuple[str, ...], *lists: tuple[FeatureType, tuple[str, ...] | None]
) -> Mapping[str, FeatureType]:
    types = {normalize_label(name): listed for listed, names in lists for name in names or ()}
    return {name: types.get(normalize_label(name), "number") for name in features}


class FeatureColumns(NamedTuple):
    """The names of a schema's features, in the order in which `Features` holds them."""

    embedding: list[str]
    """At most one."""
    numeric: list[str]
    categorical: list[str]

    @classmethod
    def from_schema(cls, schema: DatasetSchema) -> Self:
        """Group the features of a schema whose types are known."""
        columns = cls([], [], [])
        by_type = dict.fromkeys(("category", "boolean"), columns.categorical)
        by_type["embedding"] = columns.embedding
        for name, feature_type in get_feature_types(schema).items():
            by_type.get(feature_type, columns.numeric).append(name)
        return columns


def resolve_features[S: DatasetSchema](data: Data, schema: S) -> S:
    """Turn --features-except into a list of features, from the headers alone."""
    if schema.features_except is None or schema.is_inferred:
        return schema
    options = create_read_options(schema, _get_other_columns(schema), everything=True)
    by_header: dict[tuple[str, ...], tuple[str, S]] = {}
    for chunk in read_chunks(data, options):
        if FORMATS.get(get_table_suffix(chunk.file), "").startswith("json"):
            raise InputError(
                f"{chunk.file} has no header, so any one row could add a column. {_REMEDY}"
            )
        resolved = with_remaining_columns(chunk.columns, schema, chunk.file)
        by_header.setdefault(tuple(map(normalize_label, resolved.features)), (chunk.file, resolved))
        if len(by_header) > 1:
            files = " and ".join(file for file, _ in by_header.values())
            raise InputError(f"{files} differ in their columns, or in their order. {_REMEDY}")
    if not by_header:
        raise create_no_rows_error(data)
    return by_header.popitem()[1][1]


def create_read_options(
    schema: DatasetSchema, columns: list[str], *, everything: bool
) -> ReadOptions:
    """Return the options with which `io` reads `columns` in the roles that `schema` gives them."""
    return ReadOptions(
        columns,
        reads_all_columns=everything,
        decoding=schema,
        query=schema.query,
        label=schema.label,
        time=schema.time,
        source=schema.source,
        id=schema.id,
        has_source_groups=bool(schema.source_groups),
        has_legacy_rules=schema.has_legacy_rules,
    )


def with_remaining_columns[S: DatasetSchema](header: Iterable[str], schema: S, location: str) -> S:
    """Return `schema` with every named column as a feature that is not excepted and has no role."""
    if schema.features:
        raise InputError("Give --features or --features-except, and not both.")
    names = list(header)
    others = _get_other_columns(schema)
    # The column `labels` holds `labels.name`, so it is no feature either.
    roots = [name[:index] for name in others for index, mark in enumerate(name) if mark == "."]
    for name in others:  # A misspelled exception would make its column a feature.
        if not any(has_columns(names, [root]) and name.startswith(root) for root in roots):
            find_column_indices(names, [name], location)
    features = [n.strip() for n in names if n.strip() and not has_columns([*others, *roots], [n])]
    if not features:
        raise InputError(f"--features-except leaves no column of {location}. Except fewer of them.")
    return schema.replace(features=features)


def _get_other_columns(schema: DatasetSchema) -> list[str]:
    roles = (*schema.text, schema.label, schema.time, schema.source, schema.id)
    return [name for name in dict.fromkeys((*roles, *(schema.features_except or ()))) if name]
