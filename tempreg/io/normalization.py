"""Normalisation of column names, labels, sources and categories."""

import re
import unicodedata

from tempreg.io.limits import MAX_NAME_LENGTH

WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
"""Text that comes back the same from a 64-bit integer, as ``007`` would not."""
MISSING_MARKERS = frozenset(
    {
        "-",
        "?",
        "\\n",
        "na",
        "n/a",
        "<na>",
        "nan",
        "nat",
        "nil",
        "none",
        "null",
        "(null)",
        "undefined",
    }
    | {"#n/a", "#name?", "#null!", "#num!", "#ref!", "#value!"}
)
"""What exports write for a missing id or time, in lower case."""


def normalize_label(label: str) -> str:
    """Return the text by which a label or a source is known, however it was spelled."""
    name = _normalize(label)
    # Normalising can carry a name across the limit, and stored names are normalised again.
    while not name.isascii() and (again := _normalize(name)) != name:
        name = again
    return name


def _normalize(label: str) -> str:
    name = label.strip().casefold()
    if len(name) > MAX_NAME_LENGTH:  # normalising can take quadratic time
        return name
    return strip_zero_fraction(unicodedata.normalize("NFC", name))


def strip_zero_fraction(text: str) -> str:
    """Turn ``7.0`` into ``7``: one empty cell makes many tools write whole numbers that way."""
    return text[:-2] if text.endswith(".0") and WHOLE_NUMBER.fullmatch(text[:-2]) else text
