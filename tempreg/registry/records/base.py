"""Immutable records that are stored as JSON, with a format version and a digest."""

import hashlib
import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from tempreg.errors import InputError, IntegrityError

FORMAT_VERSION = 3


class Record(BaseModel):
    """A stored value. A field's alias, if it has one, is its key in the JSON."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`."""
        assert changes.keys() <= type(self).model_fields.keys()  # pydantic would not check
        return self.model_copy(update=changes)


class Document(Record):
    """A record that is stored as a file, together with the format version and its digest."""

    def write(self, path: Path) -> None:
        """Write the record to `path`."""
        content = self.model_dump(mode="json")
        stored = {"format": FORMAT_VERSION, "digest": compute_digest(content), "content": content}
        path.write_text(json.dumps(stored))

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the record at `path`, and verify its format version and digest."""
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] <= FORMAT_VERSION:
                if compute_digest(stored["content"]) != stored["digest"]:
                    raise IntegrityError(f"{path.name} does not match its digest.")
                return cls.model_validate(stored["content"])
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise IntegrityError(f"{path.name} is missing or damaged.") from error
        raise InputError(
            f"This model is stored in format {stored['format']}, and this tempreg reads formats "
            f"up to {FORMAT_VERSION}. Upgrade tempreg."
        )


def compute_digest(*values: Any) -> str:
    """Return a digest of JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, or "" if it does not exist."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
