"""User-facing exceptions. Each message is one line that names the cause and the fix."""

import difflib
from collections.abc import Iterable


class TempregError(Exception):
    """A dependency failed, such as the registry or the disk. The base of all tempreg errors."""

    exit_code = 1


class InputError(TempregError, ValueError):
    """The data or the options are invalid."""

    exit_code = 2


class IntegrityError(TempregError):
    """A stored artifact does not match its digest."""

    exit_code = 3


def format_suggestions(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the `valid_names` closest to `name`, or "" if none is."""
    names_by_casefold = {candidate.casefold(): candidate for candidate in valid_names}
    matches = difflib.get_close_matches(name.casefold(), names_by_casefold)
    suggestions = " or ".join(repr(names_by_casefold[match]) for match in matches)
    return f" Did you mean {suggestions}?" if matches else ""
