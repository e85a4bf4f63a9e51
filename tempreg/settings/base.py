"""The base class of option groups, and the types and parsers that several groups share."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tempreg.errors import InputError, format_suggestions

T = TypeVar("T")

TEMPORAL_THREATS = ("earliness", "duration", "periods")
ALL_THREATS = (*TEMPORAL_THREATS, "sources")
"""The threats that a certificate has a radius against. "sources" requires source groups."""
THREAT_PATTERN = f"({'|'.join(ALL_THREATS)})"


def ensure_list(value: Any) -> list[Any]:
    """Return the items of an iterable `value`, or else ``[value]``. A string is one value."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _validate_alias(alias: str) -> str:
    if re.fullmatch(r"latest|v\d+", alias.lower()):
        raise ValueError("MLflow has reserved that name. Choose another, such as staging")
    return alias


OneOrMany = Annotated[tuple[T, ...], BeforeValidator(ensure_list)]
"""One value or a list of them; ``a,b`` on a command line."""

ColumnNames = str | Iterable[str]
"""The name of a column, or of several."""

Alias = Annotated[
    str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,99}$"), AfterValidator(_validate_alias)
]
"""The name of an alias in MLflow."""

TextOrNumber = Annotated[str, "or a whole number"]
"""A label or a period. Python callers may give a whole number, which is read as its text."""


class Settings(BaseModel):
    """An immutable group of options that distinguishes explicit values from defaults."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Build this group from its entries in `options`. A value of None selects the default."""
        values = {
            name: value
            for name, value in options.items()
            if name in cls.model_fields and value is not None
        }
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(_format_validation_error(error)) from None

    def get_explicit_options(self) -> dict[str, Any]:
        """Return the options that were set explicitly, even to their default value."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes`."""
        return self.from_options(self.get_explicit_options() | changes)


def check_option_names(options: Mapping[str, Any], *groups: type[Settings]) -> None:
    """Raise InputError if a key of `options` is not a field of any of `groups`."""
    valid_names = [name for group in groups for name in group.model_fields]
    for name in options:
        if name not in valid_names:
            suggestions = format_suggestions(name, valid_names)
            raise InputError(f"There is no option {name!r} here.{suggestions}")


def format_flag(name: str) -> str:
    """Return the command-line flag of the option `name`."""
    return "--" + name.replace("_", "-")


def _format_validation_error(error: ValidationError) -> str:
    detail = error.errors()[0]
    message = detail["msg"].removeprefix("Value error, ")
    if not detail["loc"]:
        return message
    return f"{format_flag(str(detail['loc'][0]))} {detail['input']}: {message}"


def normalize_threat(text: str) -> str:
    """Validate ``THREAT=RADIUS``, and return it in lower case and without spaces."""
    normalized = text.replace(" ", "").lower()
    if not re.fullmatch(f"{THREAT_PATTERN}=[0-9]{{1,6}}", normalized):
        raise ValueError("write earliness=N, duration=N, periods=N or sources=N")
    return normalized
