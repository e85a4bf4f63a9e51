"""Formatting arbitrary values for MLflow's length-limited text fields."""

import unicodedata

_MAX_TAG_LENGTH = 4000
_MAX_DESCRIPTION_LENGTH = 5000
_UNASSIGNED = "Cn"


def format_tag(value: object, max_length: int = _MAX_TAG_LENGTH) -> str:
    """Return `value` truncated, and without control characters. PostgreSQL refuses a NUL."""
    return "".join(
        character
        for character in str(value)[:max_length]
        if character.isprintable() or unicodedata.category(character) == _UNASSIGNED
    )


def format_description(text: str) -> str:
    """Return `text` as a version's description: like `format_tag`, but with its line breaks."""
    if len(text) > _MAX_DESCRIPTION_LENGTH:
        text = text[: _MAX_DESCRIPTION_LENGTH - 1] + "…"
    return "\n".join(format_tag(line, _MAX_DESCRIPTION_LENGTH) for line in text.split("\n"))


def tag_matches(tag: str, text: str) -> bool:
    """Whether the stored `tag` matches `text`.

    Which characters a tag keeps depends on the Unicode version of the Python that wrote it. So
    only those of Unicode 3.2, which every Python knows, are compared in text that is not ASCII.
    """
    return tag == text or (not text.isascii() and _keep_unicode_3_2(tag) == _keep_unicode_3_2(text))


def _keep_unicode_3_2(text: str) -> list[str]:
    return [char for char in text if unicodedata.ucd_3_2_0.category(char) != _UNASSIGNED]
