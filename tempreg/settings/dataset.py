"""Options for opening an input, parsing its values and assigning roles to its columns."""

import codecs
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo, available_timezones

from pydantic import Field, field_validator

from tempreg.errors import format_suggestions
from tempreg.settings.base import OneOrMany, Settings, TextOrNumber, ensure_list

PeriodUnit = Literal["hour", "day", "week", "month", "quarter", "year", "index"]

MAX_SOURCE_GROUPS = 1_000
_GroupCount = Annotated[int, Field(ge=2, le=MAX_SOURCE_GROUPS)]

TIME_FORMATS = (
    "iso",
    "day-first",
    "month-first",
    "spreadsheet",
    "sas",
    "epoch-s",
    "epoch-ms",
    "epoch-us",
    "epoch-ns",
)

TYPE_OPTIONS = {
    "categorical": "categories",
    "boolean_features": "booleans",
    "datetime_features": "datetimes",
    "duration_features": "durations",
}
"""The options that list the features of one type, and the name of that type."""

LEGACY_READING_RULES = 1
NEWEST_READING_RULES = 2


class DecodingOptions(Settings):
    """How text files are decoded."""

    # Never stored: decoding UTF-8 as cp1252 raises no error, so a stale value could corrupt text.
    encoding: str = Field(
        "utf-8", exclude=True, description="Encoding of this run's text files, such as cp1252."
    )
    quote_escape: Literal["double", "backslash"] | None = Field(
        None,
        description='How a quoted CSV cell escapes a quote: double for "", or backslash for \\" as '
        "Spark writes it. Without it, a row that is valid both ways refuses the file.",
    )
    records: str | None = Field(
        None,
        min_length=1,
        description="The key or dotted path of the list of rows, in a .json file that holds an "
        "object.",
    )

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError, ValueError:
            raise ValueError("Give an encoding such as utf-8, cp1252 or utf-16.") from None
        return codecs.lookup(name).name


class InputOptions(DecodingOptions):
    """How the input is opened."""

    # Never stored: it belongs to this run's --data, and may hold a password.
    query: str | None = Field(
        None,
        exclude=True,
        repr=False,
        description="The SELECT statement that gives the rows, when --data is a database's URL. On "
        "the command line, @FILE reads it from a file.",
    )


class ParseOptions(InputOptions):
    """How times and numbers are written."""

    time_format: str | None = Field(
        None,
        description=f"A pattern such as %d/%m/%Y, or one of {', '.join(TIME_FORMATS)}. "
        "Inferred on the first run.",
    )
    decimal: Literal[".", ","] | None = Field(
        None, description="Decimal mark of the features. Inferred on the first run."
    )

    @field_validator("time_format")
    @classmethod
    def _validate_time_format(cls, pattern: str | None) -> str | None:
        if pattern is None or pattern in TIME_FORMATS:
            return pattern
        sample_time = datetime(2001, 2, 3, tzinfo=UTC)
        try:
            if datetime.strptime(sample_time.strftime(pattern), pattern).year == sample_time.year:
                return pattern
        except Exception:  # strptime lets errors of the re module through
            pass
        raise ValueError(
            f"Give a pattern with a year, such as %d/%m/%Y, or one of {', '.join(TIME_FORMATS)}."
        )


class DatasetSchema(ParseOptions):
    """Columns and periods."""

    text: OneOrMany[str] = Field((), description="The column or columns of text to classify.")
    features: OneOrMany[str] = Field(
        (),
        description="Columns of numbers or categories, and at most one of embeddings. They may "
        "stand beside --text.",
    )
    features_except: OneOrMany[str] | None = Field(
        None,
        description="Take as features all columns except these, or '' for all. The text, label, "
        "time, source and id are never taken. The first run stores the list.",
    )
    label: str | None = Field(None, description="The column of labels to learn.")
    time: str | None = Field(
        None,
        description="The column of dates or times. Use the last moment at which an outsider could"
        " write the row or its label, such as when a ticket was closed.",
    )
    source: str | None = Field(
        None,
        description="The column that says where each row came from. Sources that differ from most"
        " others are left out of training.",
    )
    id: str | None = Field(
        None,
        description="The column that identifies a row. Repeated rows count once, and 'tempreg "
        "forget' needs it.",
    )
    labels: OneOrMany[TextOrNumber] = Field(
        (),
        description="Every possible label. The earlier one wins a tied vote, and rows with any "
        "other label are set aside.",
    )
    positive: TextOrNumber | None = Field(
        None,
        min_length=1,
        description="Train a detector of this label, against all others. Each prediction then has "
        "a score from 0 to 1.",
    )
    negative: TextOrNumber | None = Field(
        None,
        min_length=1,
        description="What a detector calls all other rows. By default the only other label, or "
        "else 'not' and the positive label.",
    )
    source_groups: _GroupCount | OneOrMany[str] | None = Field(
        None,
        description="Train each period's heads on this many separate groups of sources, and "
        "certify each prediction against dishonest sources. A list of sources gives each its own "
        "group, and sets the rows of any other aside.",
    )
    period: PeriodUnit = Field(
        "month", description="The length of a period. One small model, a head, is trained for each."
    )
    timezone: str = Field("UTC", description="Time zone in which periods begin and end.")
    categorical: OneOrMany[str] | None = Field(
        None,
        description="The features that are categories, or '' for none. Inferred on the first run.",
    )
    boolean_features: OneOrMany[str] | None = Field(
        None,
        description="The categories in which true, t, yes, y and 1 are one value, as are their "
        "opposites, or '' for none. Inferred on the first run.",
    )
    datetime_features: OneOrMany[str] | None = Field(
        None,
        description="The features that are dates or timestamps, or '' for none. Inferred on the "
        "first run.",
    )
    duration_features: OneOrMany[str] | None = Field(
        None,
        description="The features that are durations or times of day, or '' for none. Inferred on "
        "the first run.",
    )
    embedding_width: int | None = Field(
        None, ge=0, description="Length of each embedding, or 0. Inferred on the first run."
    )
    embedding_column: str | None = Field(
        None,
        description="Which of several features holds the embeddings. Inferred on the first run.",
    )
    integer_labels: bool | None = Field(
        None, description="Whether labels are whole numbers. By default, the heads vote on it."
    )
    skip_multi_label: bool = Field(
        False,
        description="Train on the rows that have one label, however many rows have several.",
    )
    repeats: Literal["drop", "keep"] | None = Field(
        None,
        description="What to do with a row that several files contain: drop the copies, for "
        "overlapping exports, or keep them, for the parts of one table. By default the rows of "
        "each period and source group decide.",
    )
    reading_rules: int | None = Field(
        None,
        ge=LEGACY_READING_RULES,
        le=NEWEST_READING_RULES,
        description="The version of the rules that turn cells into rows. Pinned to the newest on "
        "the first run. Models of formats 1 and 2 keep version 1, which recognises their rows.",
    )

    @property
    def inputs(self) -> tuple[str, ...]:
        """The input columns of a prediction."""
        return self.text + self.features

    @property
    def group_count(self) -> int:
        """The number of heads in each period."""
        groups = self.source_groups
        return len(groups) if isinstance(groups, tuple) else groups or 1

    @property
    def has_feature_types(self) -> bool:
        """Whether the type of every feature is declared or inferred."""
        names = ("decimal", "embedding_width", *TYPE_OPTIONS)
        return not self.features or all(getattr(self, name) is not None for name in names)

    @property
    def is_inferred(self) -> bool:
        """Whether every option that the first run infers from the rows is set."""
        has_features = self.features_except is None or bool(self.features)
        is_pinned = None not in (self.time_format, self.reading_rules)
        return has_features and is_pinned and self.has_feature_types

    @property
    def has_legacy_rules(self) -> bool:
        """Whether cells are read as the models of formats 1 and 2 read them."""
        return self.reading_rules == LEGACY_READING_RULES

    def describe_reading(self) -> str:
        """Describe in one line what the first run inferred."""
        clauses = [f"times as {'period numbers' if self.period == 'index' else self.time_format}"]
        if self.integer_labels is not None:
            clauses.append(f"labels as {'whole numbers' if self.integer_labels else 'text'}")
        if self.features_except is not None:
            clauses.append(f"the features {', '.join(self.features)}")
        if self.embedding_width:
            location = f" in {self.embedding_column}" if self.embedding_column else ""
            clauses.append(f"embeddings of {self.embedding_width} numbers{location}")
        if len(self.features) > bool(self.embedding_width):
            clauses.append(f"numbers with a decimal {'comma' if self.decimal == ',' else 'point'}")
        for option, type_name in TYPE_OPTIONS.items():
            if names := getattr(self, option):
                clauses.append(f"{type_name} in {', '.join(names)}")
        return f"Reading {'; '.join(clauses)}."

    @field_validator(*TYPE_OPTIONS, "features_except")
    @classmethod
    def _drop_empty_names(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return None if names is None else tuple(filter(None, names))

    @field_validator("source_groups", mode="before")
    @classmethod
    def _parse_source_groups(cls, value: Any) -> Any:
        items = [] if value is None else ensure_list(value)
        if (
            len(items) == 1
            and str(items[0]).isdecimal()
            and 2 <= int(items[0]) <= MAX_SOURCE_GROUPS
        ):
            return int(items[0])
        distinct = {str(item).strip().casefold() for item in items}
        if items and not 2 <= len(distinct) == len(items) <= MAX_SOURCE_GROUPS:
            raise ValueError(
                f"Give a number of groups from 2 to {MAX_SOURCE_GROUPS:,}, or as many "
                "different sources."
            )
        return items or None

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except KeyError, ValueError, OSError:
            hint = format_suggestions(name, available_timezones())
            raise ValueError(f"Give a time zone such as UTC or Europe/Paris.{hint}") from None
        return name
