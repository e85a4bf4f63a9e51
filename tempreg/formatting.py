"""Formats counts, lists, timestamps and tables for summaries and error messages."""

from collections.abc import Iterable, Sequence
from datetime import datetime

_MAX_LISTED_ITEMS = 6
RESTART_NOTICE = (
    "'tempreg serve' follows the alias by itself. Other model servers load a version only when "
    "they start, so restart them."
)
POISONED_PERIODS_BY_THREAT = {
    "earliness": "the most recent ones",
    "duration": "any in a row",
    "periods": "any at all",
}
"""Which periods each certified radius allows an attacker to poison."""


def get_period_noun(unit: str) -> str:
    """Return the noun for one period: `unit`, such as "month", or "period" for numbered ones."""
    return "period" if unit == "index" else unit


def format_count(count: int, noun: str) -> str:
    """Return, for example, ``1 head`` or ``1,200 heads``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Iterable[object]) -> str:
    """Join the first `_MAX_LISTED_ITEMS` of `items`, and append the count of the others."""
    texts = list(map(str, items))
    suffix = (
        f" and {len(texts) - _MAX_LISTED_ITEMS:,} more" if len(texts) > _MAX_LISTED_ITEMS else ""
    )
    return ", ".join(texts[:_MAX_LISTED_ITEMS]) + suffix


def format_timestamp(timestamp: datetime) -> str:
    """Format a UTC `timestamp` to the minute."""
    return f"{timestamp:%Y-%m-%d %H:%M} UTC"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Return `header` and `rows` as lines with left-aligned columns."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines]
