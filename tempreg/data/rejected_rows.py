"""Rows that cannot be used, with the reason, column and location of each."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum, auto

import pandas as pd

from tempreg.data.limits import MAX_TEXT_LENGTH, YEARS
from tempreg.formatting import format_list
from tempreg.io.chunk import DecodeError
from tempreg.io.limits import MAX_NAME_LENGTH


class RowError(IntEnum):
    """Why a row is rejected. Of several errors, the first here is reported."""

    NONE = DecodeError.NONE
    RAGGED = DecodeError.RAGGED
    NOT_JSON = DecodeError.NOT_JSON
    NOT_UTF8 = DecodeError.NOT_UTF8
    PARTITION_MISMATCH = DecodeError.PARTITION_MISMATCH
    AMBIGUOUS_KEY = DecodeError.AMBIGUOUS_KEY
    UNREADABLE_VALUE = DecodeError.UNREADABLE_VALUE
    UNLISTED_SOURCE = auto()
    NO_TIME = auto()
    UNREADABLE_TIME = auto()
    STRAY_TIME = auto()
    NO_LABEL = auto()
    NESTED_LABEL = auto()
    LIST_VALUE = auto()
    LONG_NAME = auto()
    UNDECLARED_LABEL = auto()
    NOT_INTEGER_LABEL = auto()
    NOT_EMBEDDING = auto()
    LONG_TEXT = auto()
    NOT_NUMBER = auto()
    LABEL_CONFLICT = auto()

    @property
    def reason(self) -> str:
        """What the rows have, in a few words. These texts are keys of ``--json``."""
        return _MESSAGES[self][0]

    @property
    def remedy(self) -> str:
        """What to do when most rows have this error."""
        return _MESSAGES[self][1]


_MESSAGES = {
    RowError.RAGGED: ("more cells than the header", "Quote the cells that hold a separator."),
    RowError.NOT_JSON: ("no JSON object", "Write one object on each line, in UTF-8."),
    RowError.NOT_UTF8: ("bytes that are not UTF-8", "Save the file as UTF-8."),
    RowError.PARTITION_MISMATCH: (
        "a value that contradicts its partition",
        "Remove the column from the files, or write each row to its own partition.",
    ),
    RowError.AMBIGUOUS_KEY: ("two keys for one column", "Write each column once in a record."),
    RowError.UNREADABLE_VALUE: ("a value that cannot be decoded", "Correct the value, or cast it."),
    RowError.UNLISTED_SOURCE: ("an unlisted source", "Check --source and --source-groups."),
    RowError.NO_TIME: ("no time", "Check --time, or leave those rows out."),
    RowError.UNREADABLE_TIME: (
        "an unreadable time",
        "Give a --time-format such as %d/%m/%Y or epoch-s, or --period index for period numbers.",
    ),
    RowError.STRAY_TIME: (
        f"a time outside the years {YEARS[0]} to {YEARS[-1]}",
        "Check --time and --time-format.",
    ),
    RowError.NO_LABEL: ("no label", "Check --label, or leave those rows out."),
    RowError.NESTED_LABEL: (
        "several labels, or an object for a label",
        "Give --label a column with one label in each row, or add --skip-multi-label.",
    ),
    RowError.LONG_NAME: (
        f"a label or source of over {MAX_NAME_LENGTH:,} characters",
        "Check --label and --source.",
    ),
    RowError.UNDECLARED_LABEL: ("an undeclared label", "Add it to --labels."),
    RowError.NOT_INTEGER_LABEL: ("a label that is not a whole number", "Check --integer-labels."),
    RowError.LONG_TEXT: (f"a text of over {MAX_TEXT_LENGTH:,} characters", "Shorten the texts."),
    RowError.NOT_NUMBER: ("a feature that is not a number", "Check --decimal and --categorical."),
    RowError.NOT_EMBEDDING: (
        "no embedding of the model's width",
        "Give every row a list of finite numbers, all of one length.",
    ),
    RowError.LIST_VALUE: ("a list for a source or id", "Write one row for each of its items."),
    RowError.LABEL_CONFLICT: (
        "conflicting labels for one id and time",
        "Give --time the column that records when the label last changed, or keep one export.",
    ),
}


@dataclass(frozen=True, eq=False)
class RejectedRows:
    """The rows of an input that were not used."""

    table: pd.DataFrame
    """Columns ``file``, ``line``, ``reason``, ``label`` and ``column``.

    A malformed row may hold anything in its label's cell, and this table is logged. So a label is
    given only if usable rows have it too, as they spell it, and is otherwise ''.
    """

    def __len__(self) -> int:
        return len(self.table)

    @property
    def by_reason(self) -> dict[str, int]:
        """The row count of each reason, largest first."""
        return _count_values(self.table["reason"])

    @property
    def by_label(self) -> dict[str, int]:
        """The row count of each label, largest first. '' stands for the labels not named."""
        return _count_values(self.table["label"])

    @property
    def by_column(self) -> dict[str, dict[str, int]]:
        """For each reason, the row count of each column that caused it, largest first."""
        groups = self.table[self.table["column"] != ""].groupby("reason")["column"]
        return {str(reason): _count_values(columns) for reason, columns in groups}

    def summary(self) -> str:
        """Count the rows by reason, and name their columns and labels, in one line."""
        if not len(self):
            return "No rows set aside."
        labels = format_list(
            f"{name[:40]!r} {count:,}" for name, count in self.by_label.items() if name
        )
        reasons = describe_reasons(self.by_reason, self.by_column)
        return f"Set aside {reasons}{labels and f' (by label: {labels})'}."


def describe_reasons(counts: Mapping[str, int], columns: Mapping[str, Mapping[str, int]]) -> str:
    """List the row count of each reason, with the columns that caused it."""
    names = {reason: f" in {format_list(map(repr, columns[reason]))}" for reason in columns}
    return ", ".join(f"{n:,} with {reason}{names.get(reason, '')}" for reason, n in counts.items())


def _count_values(values: pd.Series[str]) -> dict[str, int]:
    return {str(value): int(count) for value, count in values.value_counts().items()}
