"""Column names, which match in any case or padding, and the detection of header rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tempreg.errors import InputError, format_suggestions
from tempreg.io.normalization import normalize_label

HEADER_LINES = 1_000
"""The last line on which a header may start."""


class MissingColumnError(InputError):
    """A table lacks a requested column."""


def normalize_name(name: str) -> str:
    """Return the form in which column names are compared. A line break equals a space."""
    return normalize_label(" ".join(name.split()) if "\n" in name or "\r" in name else name)


def has_columns(header: Iterable[str], columns: Iterable[str]) -> bool:
    """Return whether `header` has all of `columns`."""
    return set(map(normalize_name, columns)) <= set(map(normalize_name, header))


def find_column_indices(header: Sequence[str], columns: Sequence[str], location: str) -> list[int]:
    """Return the index of each of `columns` in `header`. An exact spelling has precedence."""
    exact_indices = {name: index for index, name in enumerate(header)}
    if len(exact_indices) == len(header) and all(column in exact_indices for column in columns):
        return [exact_indices[column] for column in columns]
    indices_by_name = defaultdict[str, list[int]](list)
    for index, name in enumerate(header):
        indices_by_name[normalize_name(name)].append(index)
    indices = []
    for column in columns:
        matches = indices_by_name[normalize_name(column)]
        matches = [index for index in matches if header[index] == column] or matches
        if not matches:
            raise create_missing_column_error([header], columns, location)
        if len(matches) > 1:
            raise InputError(f"{location} has {len(matches)} columns named {column!r}. Rename one.")
        indices.append(matches[0])
    return indices


def create_missing_column_error(
    rows: Iterable[Sequence[str]], columns: Sequence[str], location: str
) -> MissingColumnError:
    """Name a column that is absent from the one of `rows` that has most of `columns`."""
    header = max(rows, key=lambda row: (_count_matches(row, columns), len(row)))
    names = [name.strip()[:60] for name in header if name.strip()]
    column = next(column for column in columns if not has_columns(header, [column]))
    listing = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
    hint = format_suggestions(column, names) or f" Choose among its columns: {listing or 'none'}."
    return MissingColumnError(f"{location} has no column {column!r}.{hint}")


def could_be_header(earlier_row: Sequence[str], row: Sequence[str], columns: Sequence[str]) -> bool:
    """Return whether `earlier_row` is more like the header of `row` than like a title.

    If so, `row` is data, even if its cells spell the names of `columns`.
    """
    if 2 * _count_matches(earlier_row, columns) > _count_matches(columns, columns):
        return True
    last_index = max((index for index, cell in enumerate(row) if cell.strip()), default=0)
    names = earlier_row[1 : max(last_index, 1) + 1]  # An index column has no name.
    is_sentence = all(name.startswith(" ") for name in names)
    return len(earlier_row) == len(row) and all(map(str.strip, names)) and not is_sentence


def create_late_header_error(
    earlier_rows: Iterable[Sequence[str]], columns: Sequence[str], location: str, line: int
) -> MissingColumnError:
    """Describe a table in which only the apparent data row on `line` names `columns`."""
    return MissingColumnError(
        f"{create_missing_column_error(earlier_rows, columns, location)} "
        f"If line {line:,} is the header and not a row, remove the lines above it."
    )


def _count_matches(row: Iterable[str], columns: Iterable[str]) -> int:
    return len(set(map(normalize_name, row)) & set(map(normalize_name, columns)))


def deduplicate_names(header: Iterable[str]) -> list[str]:
    """Add a suffix to each repeated name: ``note``, ``note.1``."""
    names: dict[str, None] = {}
    repeat_counts = Counter[str]()
    for name in header:
        unique_name = name
        while unique_name in names:
            repeat_counts[name] += 1
            unique_name = f"{name}.{repeat_counts[name]}"
        names[unique_name] = None
    return list(names)
