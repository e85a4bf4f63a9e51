"""Classification of URLs, and redaction of their secrets."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tempreg.errors import InputError

OBJECT_STORES = ("s3", "gs", "abfs", "abfss")

_MAX_CAUSE_LENGTH = 600
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+._:-]+)://")
_TABLE = re.compile(r"[?&](table=[^&]*)")


def get_url_scheme(location: object) -> str | None:
    """Return a URL's scheme in lower case, and None for anything else."""
    match = _SCHEME.match(location) if isinstance(location, str) else None
    return match[1].lower() if match else None


def is_database_url(location: object) -> bool:
    """Return True for any URL that is not an object store's."""
    return get_url_scheme(location) not in (None, *OBJECT_STORES)


def redact_secrets(text: str) -> str:
    """Return a path or URL without its password and its parameters, other than ``table``."""
    text = re.sub(r"^([\w+]{2,}):/(?!/)", r"\1://", text)  # as pathlib leaves a URL
    if not (scheme := get_url_scheme(text)):
        return re.sub(r"(?i)\b(password|pwd)=[^\s;]+", r"\1=...", text)
    # Passmessage are often not escaped, so any character may be part of one.
    login, separator, rest = text.partition("://")[2].rpartition("@")
    if scheme in OBJECT_STORES and ":" not in login.partition("/")[0]:
        rest = login + separator + rest  # An Azure container, or a part of a key.
        login = ""
    if "?" in login:
        return f"{scheme}://..."
    is_user = ":" in login and scheme not in OBJECT_STORES  # A name alone may be a token.
    user = f"{login.partition(':')[0]}@" if is_user else ""
    table = _TABLE.search(rest)
    rest = re.sub(r"[?;][\w.-]+=.*", "", rest, flags=re.DOTALL)
    return f"{scheme}://{user}{rest}" + (f"?{table[1]}" if table else "")


def format_cause(error: object) -> str:
    """Return a library's message as a short clause, without the secrets of any URL in it."""
    # The statement that follows a database's message says nothing about the cause.
    message = " ".join(str(error).partition("\n[SQL")[0].split())
    message = re.sub(r"\w[\w+]+://\S+", lambda url: redact_secrets(url[0]), message)
    return message[:_MAX_CAUSE_LENGTH].rstrip(".")


_EXTRAS = {"deltalake": "delta", "psycopg2": "postgres", "xlsxwriter": "xlsx"}


@contextmanager
def translate_import_error(location: str) -> Iterator[None]:
    """Convert a failed import to a message that names the package."""
    try:
        yield
    except ImportError as error:
        package = (error.name or str(error)).partition(".")[0]
        hint = f" with pip install 'tempreg[{_EXTRAS[package]}]'" if package in _EXTRAS else ""
        raise InputError(f"{location} needs the package {package}. Install it{hint}.") from None
