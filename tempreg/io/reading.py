"""Reading tables of any format and from any source, one chunk at a time."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from tempreg.errors import InputError, TempregError
from tempreg.io.chunk import Chunk, ReadOptions
from tempreg.io.columns import has_columns
from tempreg.io.formats.columnar import read_arrow, read_parquet
from tempreg.io.formats.delimited import read_delimited
from tempreg.io.formats.in_memory import IN_MEMORY, ArrowStream, is_in_memory, read_in_memory
from tempreg.io.formats.json_records import read_json, read_json_lines
from tempreg.io.formats.workbook import read_workbook
from tempreg.io.projection import check_columns
from tempreg.io.storage.delta import read_delta
from tempreg.io.storage.files import DataFile, expand_archives, list_files
from tempreg.io.storage.urls import format_cause, get_url_scheme, redact_secrets

type Location = str | os.PathLike[str]
type Data = Location | Sequence[Location] | pd.DataFrame | ArrowStream
"""A file, a directory, a glob, a URL, a list of those, or a table in memory."""


def _read_sql(file: DataFile, options: ReadOptions) -> Iterator[Chunk]:
    from tempreg.io.storage.sql import read_sql  # SQLAlchemy is slow to import.

    return read_sql(file, options)


_READERS = {
    "arrow": read_arrow,
    "delimited": read_delimited,
    "delta": read_delta,
    "json lines": read_json_lines,
    "json": read_json,
    "parquet": read_parquet,
    "sql": _read_sql,
    "workbook": read_workbook,
}
# What the libraries raise for a file that is truncated, encrypted or of another format.
_CORRUPT_FILE_ERRORS = (
    ValueError,
    OSError,
    EOFError,
    RuntimeError,
    zlib.error,
    zipfile.BadZipFile,
    CalamineError,
    pa.ArrowException,
)


def read_chunks(data: Data, options: ReadOptions) -> Iterator[Chunk]:
    """Stream the cells of `data`, with the file and line of each row."""
    files = [] if is_in_memory(data) else list_files(_list_locations(data))
    if options.query and not any(file.format == "sql" and "?" not in file.name for file in files):
        raise InputError("--query needs --data to be a database's URL, without ?table=.")
    yield from read_files(files, options) if files else check_columns(read_in_memory(data, options))


def read_files(files: Sequence[DataFile], options: ReadOptions) -> Iterator[Chunk]:
    """Stream `files`. The cutoff applies to all or to none, so no period is read in part."""
    cutoff = options.row_filter if all(file.can_skip for file in files) else None
    options = replace(options, row_filter=cutoff)
    notes = [note for file in files for note in file.notes] + ([cutoff.note] if cutoff else [])
    chunks = (chunk for file in expand_archives(files) for chunk in _read_file(file, options))
    for chunk in check_columns(chunks):
        recent = chunk.take(~cutoff.is_older(chunk.columns[cutoff.column])) if cutoff else chunk
        yield replace(recent, notes=(*chunk.notes, *notes))


def _read_file(file: DataFile, options: ReadOptions) -> Iterator[Chunk]:
    copied_keys = file.discovered_partitions if options.reads_all_columns else set()
    try:
        for chunk in _READERS[file.format](file, replace(options, partitions=file.partitions)):
            copied_partitions = {
                key: pa.repeat(pa.scalar(value, pa.large_string()), len(chunk))
                for key, value in file.partitions.items()
                if key in copied_keys and not has_columns(chunk.columns, [key])
            }
            columns = chunk.columns | copied_partitions
            yield replace(chunk, columns=columns, origin=chunk.origin or file.origin)
    except InputError:
        raise
    except PermissionError:
        raise InputError(f"{file.name} may not be read. Check its permissions.") from None
    except _CORRUPT_FILE_ERRORS as error:
        message = f"Cannot read {file.name}: {format_cause(error)}."
        if isinstance(error, OSError) and get_url_scheme(file.name):
            raise TempregError(
                f"{message} Check the connection and the credentials in the environment, or "
                "export it again."
            ) from None
        raise InputError(f"{message} Check its suffix, or export it again.") from None


def create_no_rows_error(data: Data) -> InputError:
    """Describe an input without rows."""
    where = ", ".join(format_locations(data)) or IN_MEMORY
    return InputError(f"There are no rows in {where}. Give a table with a header and rows.")


def format_locations(data: Data) -> list[str]:
    """Return the paths and URLs of `data`, without secrets. A table in memory has none."""
    locations = [] if is_in_memory(data) else _list_locations(data)
    return [redact_secrets(os.fspath(location)) for location in locations]


def _list_locations(data: Any) -> Sequence[Location]:
    locations: Sequence[Any] = data if isinstance(data, list | tuple) else [data]
    if not locations or not all(isinstance(item, str | os.PathLike) for item in locations):
        raise InputError(
            "--data must be a DataFrame, a table that offers an Arrow stream, or the paths or "
            "URLs of files, directories or globs."
        )
    return locations
