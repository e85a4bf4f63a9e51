"""Connecting to and reading from SQL databases. ``?table=NAME`` in a URL names a table."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from tempreg.errors import InputError, TempregError
from tempreg.io.cells import JSON, convert_cells
from tempreg.io.chunk import CHUNK_ROWS, Chunk, Origin, ReadOptions
from tempreg.io.projection import Projection
from tempreg.io.storage.files import DataFile
from tempreg.io.storage.urls import (
    OBJECT_STORES,
    format_cause,
    redact_secrets,
    translate_import_error,
)

_ARROW_TYPES = {float: pa.float64(), bool: pa.bool_(), date: pa.date32()}
_JSON_OIDS = (114, 3802)
_DATETIME_OIDS = (1082, 1114, 1184)
_TIME_AND_RANGE_OIDS = (1083, 1186, 1266, 3908, 3910, 3912)
_ARRAY_OIDS = (199, 1115, 1182, 1183, 1185, 1187, 1270, 3807, 3909, 3911, 3913)
_FALLIBLE_OIDS = (*_JSON_OIDS, *_DATETIME_OIDS, *_TIME_AND_RANGE_OIDS, *_ARRAY_OIDS)
"""PostgreSQL types with values that Python lacks. psycopg2 would fail the whole result for one."""


class _RawValue(NamedTuple):
    """The text of a PostgreSQL value, with its type."""

    text: str
    oid: int


class Database:
    """A database, and the table that its URL names, if any."""

    def __init__(self, location: str) -> None:
        self.name = redact_secrets(location)
        try:
            # With a second @, the end of a password would be looked up as a host.
            if location.count("@") > 1 or self.name.endswith("..."):
                raise ValueError
            url = sa.make_url(location)
            if url.drivername in ("postgres", "postgresql"):
                url = url.set(drivername="postgresql+psycopg2")
            schema, _, self.table = str(url.query.get("table", "")).rpartition(".")
            self.schema = schema or None
            with translate_import_error(self.name):
                url = url.difference_update_query(["table"])
                self.engine = sa.create_engine(url, poolclass=sa.NullPool)
        except InputError:
            raise
        except sa.exc.NoSuchModuleError:
            stores = ", ".join(f"{scheme}://" for scheme in OBJECT_STORES)
            raise InputError(
                f"No driver supports {self.name}. Give a path, a URL that starts with {stores}, or "
                "that of a database whose SQLAlchemy dialect is installed."
            ) from None
        except ValueError, TypeError, sa.exc.ArgumentError:
            raise InputError(
                f"{self.name} is not a connection URL. Write postgresql://user@host/database, "
                "with %40 for an @ and %3F for a ? in a name or a password."
            ) from None

    def get_table_key(self) -> tuple[object, ...]:
        """Return a value that is equal for different spellings of one table's URL."""
        url = self.engine.url
        if self.engine.name == "sqlite":
            return Path(url.database or "").resolve(), self.table.lower()
        return url.host, url.port or 5432, url.database, self.schema or "public", self.table

    @contextmanager
    def connect(self, failure: str, query: str | None = None) -> Iterator[sa.Connection]:
        """Yield a connection that rolls back unless committed. `failure` is an error's template."""
        try:
            connection = self.engine.connect()
        except sa.exc.SQLAlchemyError as error:
            raise TempregError(
                f"Cannot connect to {self.name}: {_describe_error(error)}. Check the URL, the "
                "password and the server."
            ) from None
        try:
            with connection:
                yield connection
        except InputError:
            raise
        except (
            sa.exc.SQLAlchemyError,
            self.engine.dialect.loaded_dbapi.Error,
            ValueError,
        ) as error:
            is_disconnected = getattr(error, "connection_invalidated", False)
            message = failure.format(name=self.name, cause=_describe_error(error, query))
            raise (TempregError if is_disconnected else InputError)(message) from None

    def build_from_clause(self, query: str | None) -> sa.FromClause:
        """Return the URL's table, or else `query`."""
        file = self.engine.url.database
        if self.engine.name == "sqlite" and not (file and Path(file).is_file()):
            raise InputError(f"There is no file {file!r}. Check the path in {self.name}.")
        if self.table:
            return sa.table(self.table, schema=self.schema)
        if not query:
            raise InputError(
                f"Say which rows of {self.name} to read: end the URL with ?table=NAME or, for "
                "--data, give a SELECT statement to --query."
            )
        # A subquery is a single statement. The line break ends a comment on its last line.
        statement = query.strip().rstrip(";").replace(":", r"\:") + "\n"
        return sa.text(statement).columns().subquery("tempreg_rows")


def _describe_error(error: Exception, query: str | None = None) -> str:
    """Return the first line of the driver's message, up to where it may quote `query`."""
    cause = getattr(error, "orig", None) or error
    if not query:
        return format_cause(str(cause).strip().partition("\n")[0])
    query_words = set(re.findall(r"\w+", query.casefold()))
    words = takewhile(lambda word: word.rstrip(":").isalpha(), str(cause).split())
    words = takewhile(lambda word: word.rstrip(":").casefold() not in query_words, words)
    return " ".join([f"{type(cause).__name__}:", *words, "(the rest may quote --query)"])


def read_sql(file: DataFile, options: ReadOptions) -> Iterator[Chunk]:
    """Stream a table or a query. Only the needed columns and times leave the server."""
    database = Database(file.location)
    source = database.build_from_clause(options.query)
    origin = Origin("sql", datetime.now(UTC).isoformat(timespec="seconds"))
    failure = "Cannot read {name}: {cause}. Check the table or the query."
    with database.connect(failure, options.query) as connection:
        decoder = _ColumnDecoder(connection)
        header = connection.execute(sa.select(sa.text("*")).select_from(source).limit(0)).keys()
        projection = Projection(list(header), options, file.name)
        statement: Any = sa.select(*map(sa.column, projection.names)).select_from(source)
        cutoff = options.row_filter
        if cutoff and (index := projection.find_index(cutoff.column)) is not None:
            time: sa.ColumnClause[Any] = sa.column(list(header)[index])
            sample = sa.select(time).select_from(source).where(time.is_not(None)).limit(1)
            time_type = _convert_values(decoder.parse_cells([connection.scalar(sample)])).type
            if (lower_bound := cutoff.get_lower_bound(time_type)) is not None:
                statement = statement.where(sa.or_(time >= lower_bound, time.is_(None)))
        first_line = 1
        for rows in connection.execute(
            statement.execution_options(yield_per=CHUNK_ROWS)
        ).partitions():
            columns = {}
            unreadable = {}
            originals = {}
            for name, cells in zip(projection.names, zip(*rows, strict=True), strict=True):
                values = decoder.parse_cells(cells)
                columns[name] = _convert_values(values)
                if values is not cells and values.count(None) > cells.count(None):
                    pairs = zip(cells, values, strict=True)
                    unreadable[name] = np.array([v is None and _has_value(c) for c, v in pairs])
                if (
                    options.reads_all_columns
                    and (exact := _convert_exactly(cells, values)) is not None
                ):
                    originals[name] = exact
            batch = pa.record_batch(columns)
            for chunk in projection.project_batch(first_line, batch, unreadable, originals):
                yield replace(chunk, origin=origin)
            first_line += len(rows)


class _ColumnDecoder:
    """Takes over the conversions with which a driver would fail a whole result for one cell."""

    def __init__(self, connection: sa.Connection) -> None:
        driver: Any = connection.connection.driver_connection
        if connection.dialect.driver == "pysqlite":
            driver.text_factory = _decode_text
        elif connection.dialect.driver == "psycopg2":
            from psycopg2 import extensions  # type: ignore[import-untyped]

            self._cursor = driver.cursor()
            self._parsers = extensions.string_types
            for oid in self._parsers.keys() & _FALLIBLE_OIDS:
                caster = extensions.new_type(
                    (oid,), "RAW", lambda text, _, oid=oid: text and _RawValue(text, oid)
                )
                extensions.register_type(caster, driver)
                extensions.register_type(self._parsers[oid], self._cursor)  # for a range's bounds

    def parse_cells(self, cells: Sequence[Any]) -> Sequence[Any]:
        """Return the Python values of one column, with None for those that Python lacks."""
        if not isinstance(next((cell for cell in cells if cell is not None), None), _RawValue):
            return cells
        return [cell and self._parse_cell(cell) for cell in cells]

    def _parse_cell(self, cell: _RawValue) -> object:
        try:
            return self._parsers[cell.oid](cell.text, self._cursor)
        except ValueError, OverflowError, RecursionError, self._cursor.connection.DataError:
            return None


def _has_value(cell: _RawValue | None) -> bool:
    return cell is not None and cell.text != "null"


def _decode_text(raw: bytes) -> str | bytes:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def _convert_values(values: Sequence[Any]) -> pa.Array:
    """Return a column as models read it. Stored digests depend on this conversion."""
    value_types = set(map(type, values)) - {type(None)}
    if value_types == {datetime}:
        is_instant = next(filter(None, values)).tzinfo is not None  # A column has one type.
        return pa.array(values, pa.timestamp("us", "UTC" if is_instant else None))
    if len(value_types) == 1 and (data_type := _ARROW_TYPES.get(next(iter(value_types)))):
        return pa.array(values, data_type, from_pandas=True)
    if memoryview in value_types:
        values = [bytes(value) if isinstance(value, memoryview) else value for value in values]
    return convert_cells(values)


def _convert_exactly(cells: Sequence[Any], values: Sequence[Any]) -> pa.Array | None:
    """Return a column for copying to an output, or None if `_convert_values` keeps its values."""
    first = next((cell for cell in cells if cell is not None), None)
    if isinstance(first, Decimal):
        with suppress(ValueError, TypeError):  # NaN, infinity, or more than 76 digits
            return pa.array(cells)
        return pa.array([None if cell is None else str(cell) for cell in cells])
    if not isinstance(first, _RawValue):
        return None
    texts = [cell and cell.text for cell in cells]
    is_finite = {"infinity", "-infinity"}.isdisjoint(texts)
    if first.oid in _DATETIME_OIDS and is_finite and values.count(None) == cells.count(None):
        return None
    return pa.array(texts, JSON if first.oid in _JSON_OIDS else pa.large_string())
