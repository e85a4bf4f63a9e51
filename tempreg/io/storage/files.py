"""Expansion of locations (files, directories, globs, archives, URLs) into byte streams."""

import io
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePath
from typing import IO
from urllib.parse import unquote

from pyarrow.fs import FileType

from tempreg.errors import InputError, format_suggestions
from tempreg.formatting import format_list
from tempreg.io.chunk import Origin
from tempreg.io.columns import has_columns
from tempreg.io.storage.compression import check_zip, open_gzip
from tempreg.io.storage.filesystem import Entry, FileSystem
from tempreg.io.storage.lakehouse import (
    DELTA,
    SPARK,
    TableFinder,
    create_table_error,
    detect_table_format,
)
from tempreg.io.storage.urls import get_url_scheme, is_database_url, redact_secrets

FORMATS = {
    ".csv": "delimited",
    ".tsv": "delimited",
    ".jsonl": "json lines",
    ".ndjson": "json lines",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".xlsx": "workbook",
    ".xlsm": "workbook",
    ".xls": "workbook",
    ".ods": "workbook",
}
_EXPORT_SUFFIXES = {*FORMATS, ".txt", ".zip"} - {".parquet", ".json"}
"""A file with one of these suffixes is not part of a lakehouse table, even in its directory."""
_HIDDEN_PREFIXES = (".", "_", "~$")
"""Operating systems, Spark and Excel write such files beside the data."""


@dataclass(frozen=True)
class DataFile:
    """A file, an object, an archive member, the directory of a Delta table, or a database."""

    name: str
    """Its path or URL, without secrets."""
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    """Return its bytes from the start, decompressed."""
    format: str
    location: str = field(default="", repr=False)
    """The location that it was found through. A database's URL may contain a password."""
    origin: Origin | None = None
    partitions: dict[str, str | None] = field(default_factory=dict)
    """The columns that its directories supply, such as ``vendor=oak``, outermost first."""
    notes: tuple[str, ...] = ()
    """Sentences for the summary about the files that were skipped at its location."""

    @property
    def discovered_partitions(self) -> set[str]:
        """The keys of `partitions` whose directory is not spelled out in `location`."""
        literal_parts = (part for part in PurePath(self.location).parts if "*" not in part)
        return self.partitions.keys() - _add_partitions({}, literal_parts).keys()

    @property
    def can_skip(self) -> bool:
        """Whether a reader can skip old rows. An unpartitioned local file is read in full."""
        is_dataset = bool(self.partitions or get_url_scheme(self.name))
        return self.format in ("delta", "sql") or (self.format == "parquet" and is_dataset)


def get_table_suffix(name: str) -> str:
    """Return the suffix of `name` in lower case, ignoring a final ``.gz``."""
    return PurePath(name.lower().removesuffix(".gz")).suffix


def is_hidden(path: PurePath) -> bool:
    """Return True if a directory search skips the relative `path`."""
    return any(part.startswith(_HIDDEN_PREFIXES) for part in path.parts)


def find_files(locations: Iterable[str | os.PathLike[str]]) -> Iterator[DataFile]:
    """Yield the files of `list_files`, with each archive replaced by its members."""
    return expand_archives(list_files(locations))


def list_files(locations: Iterable[str | os.PathLike[str]]) -> list[DataFile]:
    """Return each file once: in the order of `locations`, and by path within each."""
    files: dict[str, DataFile] = {}
    for location in (os.fspath(location) for location in locations):
        if is_database_url(location):
            files[location] = DataFile(redact_secrets(location), io.BytesIO, "sql", location)
        else:
            for file in FileSearch(location).list_files():
                files.setdefault(file.name, file)
    return list(files.values())


def expand_archives(files: Iterable[DataFile]) -> Iterator[DataFile]:
    """Yield `files`, with each archive replaced by its members."""
    for file in files:
        yield from _list_members(file) if file.format == "zip" else [file]


class FileSearch:
    """The search of one location: the directory `root`, and the glob segments `pattern` below it.

    What a directory contains decides only how that directory is read.
    """

    def __init__(self, location: str) -> None:
        if not location:
            raise InputError("The path of the data is empty. Give a file, a directory or a glob.")
        self._location = location
        self._skipped: set[PurePath] = set()
        self.filesystem = FileSystem(location)
        self._tables = TableFinder(self.filesystem)
        path = self.filesystem.path
        self._entry = Entry(path, FileType.NotFound)
        with suppress(OSError, ValueError):  # If the cause matters, listing reports it.
            self._entry = self.filesystem.get_entry(path)
        depth = len(path.parts)
        if self._entry.file_type == FileType.NotFound:  # An existing path is never a glob.
            depth = next(
                (i for i, part in enumerate(path.parts) if re.search(r"[*?[]", part)), depth
            )
        self.root = PurePath(*path.parts[:depth])
        self.pattern = path.parts[depth:]

    def list_files(self) -> list[DataFile]:
        """Return the files and Delta tables at the location, or raise if there are none."""
        with self.filesystem.translate_errors():
            entries = {entry.path: entry for entry in self._walk()}
            roots = {self.filesystem.resolve(p) for p, e in entries.items() if _is_directory(e)}
            paths = [path for path in sorted(entries) if self._is_readable(entries[path], roots)]
            if not paths:
                raise self._create_empty_error()
        files = [self._create_file(entries[path]) for path in paths]
        skipped = (str(path.relative_to(self.root)) for path in self._skipped - set(paths))
        name = self.filesystem.format_path(self.root)
        return [replace(files[0], notes=_describe_skipped(skipped, name)), *files[1:]]

    def _walk(self) -> Iterator[Entry]:
        """Yield the matching files, and the root of each table that is matched as a whole."""
        if self._entry.file_type in (FileType.File, FileType.Unknown):
            yield self._entry
            return
        if self.filesystem.scheme and (self.pattern or self._tables.get_format(self.root) != DELTA):
            self.filesystem.prefetch(self.root)
        pending = [(self.root, self.pattern)]
        while pending:
            directory, pattern = pending.pop()
            segment, *remainder = pattern or ("**",)
            is_recursive = segment == "**"
            if is_recursive and remainder:
                pending.append((directory, tuple(remainder)))
            elif is_recursive and self._tables.get_format(directory) not in (None, SPARK):
                yield Entry(directory, FileType.Directory)
                continue
            for entry in self.filesystem.list_directory(directory):
                name = entry.path.name
                if not fnmatchcase(name, segment):
                    continue
                if name.startswith(_HIDDEN_PREFIXES) and not segment.startswith(_HIDDEN_PREFIXES):
                    if name.startswith("_") and ("=" in name or _has_table_suffix(name)):
                        self._skipped.add(entry.path)
                elif _is_directory(entry):
                    if not is_recursive:
                        pending.append((entry.path, tuple(remainder)))
                    elif self.filesystem.scheme or not Path(entry.path).is_symlink():
                        pending.append((entry.path, pattern))
                    else:
                        self._skipped.add(entry.path)
                elif remainder:
                    continue
                elif entry.file_type == FileType.File and (
                    _has_table_suffix(name) or not is_recursive
                ):
                    yield entry
                else:
                    self._skipped.add(entry.path)

    def _is_readable(self, entry: Entry, table_roots: set[PurePath]) -> bool:
        """Return False for a file that a table's log excludes or covers. Raise if it may."""
        enclosing_table = self._tables.find_enclosing_table(entry.path)
        if enclosing_table is None:
            if (
                _is_directory(entry)
                and (table_format := self._tables.get_format(entry.path)) != DELTA
            ):
                raise create_table_error(
                    str(table_format), self.filesystem.format_path(entry.path), ""
                )
            return True
        root, table_format = enclosing_table
        if table_format == SPARK:
            if not (is_committed := self._tables.is_committed(root, entry.path)):
                self._skipped.add(entry.path)
            return is_committed
        if root in table_roots:
            return False
        if _is_directory(entry) or get_table_suffix(entry.path.name) not in _EXPORT_SUFFIXES:
            name = self.filesystem.format_path(root)
            raise create_table_error(table_format, name, f"Give the table's directory, {name}.")
        return True

    def _create_file(self, entry: Entry) -> DataFile:
        name = self.filesystem.format_path(entry.path)
        if _is_directory(entry):
            file = DataFile(name, io.BytesIO, "delta")
        else:
            file = _create_data_file(name, partial(self.filesystem.open, entry.path))
        if (scheme := self.filesystem.scheme) and entry.mtime_ns:
            modified_at = datetime.fromtimestamp(entry.mtime_ns / 1e9, UTC)
            file = replace(file, origin=Origin(scheme, modified_at.isoformat()))
        directory = entry.path if _is_directory(entry) else entry.path.parent
        partitions = _add_partitions({}, PurePath(os.path.normpath(directory)).parts)
        return replace(file, location=self._location, partitions=partitions)

    def _create_empty_error(self) -> InputError:
        path = self.filesystem.path
        name = redact_secrets(self.filesystem.format_path(path))
        if self._skipped or _is_directory(self._entry):
            return _create_no_table_error(name, (path.name for path in self._skipped))
        siblings: list[Entry] = []
        with suppress(OSError):
            siblings = self.filesystem.list_directory(path.parent)
        hint = format_suggestions(path.name, (entry.path.name for entry in siblings))
        return InputError(f"There is no file {name!r}.{hint or ' Check the path.'}")


def _is_directory(entry: Entry) -> bool:
    return bool(entry.file_type == FileType.Directory)


def _has_table_suffix(name: str) -> bool:
    return get_table_suffix(name) in (*FORMATS, ".zip")


def _add_partitions(outer: dict[str, str | None], names: Iterable[str]) -> dict[str, str | None]:
    """Return `outer` plus the keys of the directory `names`. The outermost value of a key wins."""
    partitions = dict(outer)
    for name in names:
        key, separator, value = map(unquote, name.partition("="))
        if key and separator and not has_columns(partitions, [key]):
            partitions[key] = None if value == "__HIVE_DEFAULT_PARTITION__" else value
    return partitions


def _describe_skipped(names: Iterable[str], location: str) -> tuple[str, ...]:
    listing = format_list(sorted(repr(name[-100:]) for name in names))
    reasons = "unknown suffix, hidden, a link to a directory, or not committed by Spark"
    return (f"Skipped in {location} ({reasons}): {listing}.",) if listing else ()


def _create_no_table_error(location: str, skipped: Iterable[str]) -> InputError:
    remedy = f"Add {', '.join(FORMATS)} files, or name other files by a glob such as '*.txt'."
    return InputError(
        " ".join([f"{location} holds no table.", *_describe_skipped(skipped, "it"), remedy])
    )


def _list_members(file: DataFile) -> Iterator[DataFile]:
    with ExitStack() as stack:
        try:
            stream = stack.enter_context(file.open())
            archive_size = stream.seek(0, io.SEEK_END)
            archive = stack.enter_context(zipfile.ZipFile(stream))
        except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
            raise InputError(f"Cannot open {file.name}: {error}. Export it again.") from None
        if table_format := detect_table_format(n.replace("\\", "/") for n in archive.namelist()):
            raise create_table_error(table_format, file.name, "Unpack it and give the directory.")
        check_zip(archive, archive_size, file.name, "unpack it and give the files")
        names = {n for n in archive.namelist() if not (n.endswith("/") or is_hidden(PurePath(n)))}
        tables = names if len(names) == 1 else {n for n in names if get_table_suffix(n) in FORMATS}
        if not tables:
            raise _create_no_table_error(file.name, names)
        notes = file.notes + _describe_skipped(names - tables, file.name)
        for name in sorted(tables):
            info = archive.getinfo(name)
            ratio = info.compress_size / max(info.file_size, 1)
            member = _create_data_file(f"{file.name}/{name}", partial(archive.open, name), ratio)
            yield replace(
                file,
                name=member.name,
                open=member.open,
                format=FORMATS.get(get_table_suffix(name), "delimited"),  # Archives do not nest.
                partitions=_add_partitions(file.partitions, PurePath(name).parent.parts),
                notes=notes,
            )
            notes = ()


def _create_data_file(name: str, open_raw: Callable[[], IO[bytes]], ratio: float = 1) -> DataFile:
    @contextmanager
    def open_decompressed() -> Iterator[IO[bytes]]:
        with open_raw() as raw:
            yield open_gzip(raw, name, ratio) if name.lower().endswith(".gz") else raw

    file_format = FORMATS.get(get_table_suffix(name), "delimited")
    return DataFile(
        name, open_decompressed, "zip" if name.lower().endswith(".zip") else file_format
    )
