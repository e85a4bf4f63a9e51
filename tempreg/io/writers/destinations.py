"""The outputs of every command: resolved and checked first, and then replaced atomically."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path, PurePath
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING

from tempreg.errors import InputError
from tempreg.io.storage.files import FileSearch, get_table_suffix, is_hidden
from tempreg.io.storage.filesystem import FileSystem
from tempreg.io.storage.lakehouse import DELTA, TableFinder
from tempreg.io.storage.urls import (
    get_url_scheme,
    is_database_url,
    redact_secrets,
    translate_import_error,
)

if TYPE_CHECKING:
    from tempreg.io.storage.sql import Database

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".feather", ".xlsx", ".jsonl", ".json")
DELTA_SUFFIX = ".delta"


class OutputKind(Enum):
    """What a command writes to a location."""

    TABLE = auto()
    FILE = auto()
    DIRECTORY = auto()


@dataclass(frozen=True)
class Destination:
    """A checked output. `resolve_destination` creates it."""

    name: str
    """Its path or URL, without secrets."""
    suffix: str = ""
    """The file's format, or `DELTA_SUFFIX` for any Delta table."""
    database: Database | None = None
    inputs: Sequence[str] = field(default=(), repr=False)
    warnings: list[str] = field(default_factory=list)
    """Sentences for the summary about what was written."""

    @property
    def location(self) -> Path | str:
        """The local path, or else the URL."""
        return self.name if get_url_scheme(self.name) else Path(self.name)

    def join(self, name: str) -> Destination:
        """Return the file `name` in this directory."""
        return resolve_destination(
            f"{self.name.rstrip('/')}/{name}", OutputKind.FILE, inputs=self.inputs
        )

    def with_suffix(self, suffix: str) -> Destination:
        """Return the file beside this one that has `suffix`."""
        return resolve_destination(
            self.name.removesuffix(PurePath(self.name).suffix) + suffix,
            OutputKind.FILE,
            inputs=self.inputs,
        )

    def create_temporary_file(self) -> IO[bytes]:
        """Return a private file without a name, so that no signal can leave its rows behind."""
        is_local = isinstance(self.location, Path)
        return TemporaryFile(dir=_find_existing_parent(Path(self.name)) if is_local else None)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yield a binary stream, which replaces the file if the block raises no exception."""
        with self.create_temporary_file() as stream:
            yield stream
            stream.flush()
            filesystem = FileSystem(self.name)
            if filesystem.scheme:
                filesystem.upload(stream)
            else:
                with filesystem.translate_errors():
                    _replace_file(Path(self.name), stream)


def resolve_destination(
    location: str | os.PathLike[str] | Destination,
    output_kind: OutputKind = OutputKind.TABLE,
    *,
    inputs: Iterable[object] = (),
    suffixes: Sequence[str] = (),
) -> Destination:
    """Check that `location` can be written and is no part of `inputs`. Nothing is created.

    Each of `inputs` is a location, a list of them, or another object, which is ignored. A file's
    name must end in one of `suffixes`, if any are given.
    """
    if isinstance(location, Destination):
        return location
    location = _to_location_text(location)
    groups = (data if isinstance(data, list | tuple) else [data] for data in inputs)
    sources = [os.fspath(s) for group in groups for s in group if isinstance(s, str | os.PathLike)]
    if is_database_url(location):
        return _resolve_database(location, output_kind, sources)
    filesystem = FileSystem(location)
    path = filesystem.path
    name = filesystem.format_path(path)
    suffix = get_table_suffix(path.name)
    tables = TableFinder(filesystem)
    with filesystem.translate_errors():
        is_directory = not filesystem.scheme and Path(path).is_dir()
        if output_kind == OutputKind.TABLE:
            suffixes = (*TABLE_SUFFIXES, DELTA_SUFFIX)
            if (is_directory or suffix not in suffixes) and tables.get_format(path) == DELTA:
                suffix = DELTA_SUFFIX
            with translate_import_error(f"Writing {name}"):
                if package := {".xlsx": "xlsxwriter", DELTA_SUFFIX: "deltalake"}.get(suffix):
                    __import__(package)
        if suffixes and suffix not in suffixes:
            raise InputError(
                f"Cannot write {redact_secrets(name)}. "
                f"Give a name that ends in {', '.join(suffixes)}."
            )
        if not filesystem.scheme:
            _check_writable(
                Path(path), output_kind == OutputKind.DIRECTORY or suffix == DELTA_SUFFIX
            )
        is_scanned = output_kind != OutputKind.FILE
        if any(_is_part_of(filesystem, source, is_scanned) for source in sources):
            raise _create_overlap_error(name)
        if suffix in (".parquet", ".json", DELTA_SUFFIX) and (
            table := tables.find_enclosing_table(path)
        ):
            raise InputError(
                f"Cannot write {name} inside the {table[1]} table {table[0]}. Write elsewhere."
            )
    return Destination(name, suffix, inputs=sources)


def _to_location_text(location: str | os.PathLike[str]) -> str:
    """Return `location` as text. Raise if it is a URL whose ``//`` pathlib has collapsed."""
    text = os.fspath(location)
    if not text or (not get_url_scheme(text) and get_url_scheme(redact_secrets(text))):
        raise InputError(f"Cannot write {redact_secrets(text)!r}. Give a path, or a URL as a str.")
    return text


def _resolve_database(
    location: str, output_kind: OutputKind, sources: Iterable[str]
) -> Destination:
    from tempreg.io.storage.sql import Database  # SQLAlchemy is slow to import.

    if output_kind != OutputKind.TABLE:
        raise InputError(
            f"Cannot write a {output_kind.name.lower()} to {redact_secrets(location)}. "
            "Give a path or an object store's URL."
        )
    database = Database(location)
    if not database.table:
        raise InputError(
            f"Say which table of {database.name} to write: add ?table=NAME to the URL."
        )
    if database.get_table_key() in [
        Database(s).get_table_key() for s in sources if is_database_url(s)
    ]:
        raise _create_overlap_error(database.name)
    with database.connect("Cannot use {name}: {cause}."):
        return Destination(database.name, database=database)


def _is_part_of(output: FileSystem, source: str, is_scanned: bool) -> bool:
    """Return True if `output` is read for `source`, or with `is_scanned` would be next time."""
    if not source or get_url_scheme(source) != output.scheme:
        return False
    search = FileSearch(source)
    if output.format_path(PurePath()) != search.filesystem.format_path(PurePath()):
        return False  # another bucket
    path = output.resolve(output.path)
    root = output.resolve(search.root)
    if is_scanned and path.is_relative_to(root) and not is_hidden(path.relative_to(root)):
        parents = (
            parent.relative_to(root) for parent in path.parents if parent.is_relative_to(root)
        )
        if not search.pattern or any(
            p.parts and p.full_match("/".join(search.pattern)) for p in parents
        ):
            return True
    with suppress(InputError):  # The reader reports a missing input.
        names = (file.name for file in search.list_files())
        if output.scheme:
            return output.format_path(path) in names
        return Path(path).exists() and any(map(Path(path).samefile, names))
    return False


def _create_overlap_error(name: str) -> InputError:
    return InputError(f"{name} is among the inputs, or inside one of them. Write elsewhere.")


def _find_existing_parent(path: Path) -> Path:
    return next(parent for parent in path.absolute().parents if parent.exists())


def _check_writable(path: Path, is_directory: bool) -> None:
    if path.exists() and not (path.is_dir() if is_directory else path.is_file()):
        raise InputError(
            f"Cannot write {path}: it is not a {'directory' if is_directory else 'file'}."
        )
    directory = path if path.is_dir() else _find_existing_parent(path)
    if not (directory.is_dir() and os.access(directory, os.W_OK | os.X_OK)):
        raise InputError(f"Cannot write {path}: {directory} is not a writable directory.")


def _replace_file(path: Path, source: IO[bytes]) -> None:
    """Give the unnamed file `source` the name `path`, and the permissions of a file there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = path.with_name(f".tempreg-{uuid.uuid4().hex}")
    try:
        staging.touch(exist_ok=False)  # It gets a new file's default permissions.
        status = (path if path.exists() else staging).stat()
        staging.unlink()
        try:
            os.link(f"/proc/self/fd/{source.fileno()}", staging, follow_symlinks=True)
        except OSError:  # Only some of Linux's file systems can link an unnamed file.
            staging.touch(0o600, exist_ok=False)
            source.seek(0)
            with staging.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        mode = stat.S_IMODE(status.st_mode)
        try:
            os.chown(staging, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG  # Another group must not inherit the old group's access.
        staging.chmod(mode)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)
