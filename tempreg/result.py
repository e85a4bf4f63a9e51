"""The base class of every command's result."""

from abc import abstractmethod

from pydantic import BaseModel, ConfigDict


class Result(BaseModel):
    """A result that prints as plain text, in a terminal or a notebook, and serializes to JSON."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, defer_build=True)

    @abstractmethod
    def summary(self) -> str:
        """Describe the result in a few lines of plain text."""

    @property
    def ok(self) -> bool:
        """False if the gate refused or a verification failed. The exit code is then 3."""
        return True

    def __str__(self) -> str:
        return escape_control_characters(self.summary())

    __repr__ = __str__


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that an untrusted label cannot control a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
