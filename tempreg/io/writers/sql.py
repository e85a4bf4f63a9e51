"""Appending rows to a SQL table in one transaction, without changing a value."""

import io
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa
from pyarrow import csv, types

from tempreg.io.cells import is_bytes, is_text, to_plain_array
from tempreg.io.serialization import to_text_array
from tempreg.io.storage.casting import cast_table, get_type_family
from tempreg.io.storage.sql import Database

_SQLITE_NUMBER = r"^\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\s*$"
_FAILURE = (
    "Cannot add the rows to {name}: {cause}. None were added. Give a table with matching "
    "columns, or a new one."
)


def append_to_database(
    database: Database, schema: pa.Schema, tables: Iterable[pa.Table]
) -> list[str]:
    """Append `tables` of `schema`, creating a missing SQL table. Return warnings for the user."""
    dialect = database.engine.name
    nul_count = 0
    with database.connect(_FAILURE) as connection:
        if dialect == "sqlite":  # Its driver would commit CREATE TABLE at once.
            connection.exec_driver_sql("BEGIN")
        columns = (sa.Column(field.name, _get_sql_type(field.type, dialect)) for field in schema)
        target = sa.Table(database.table, sa.MetaData(), *columns, schema=database.schema)
        target.create(connection, checkfirst=True)
        declared: dict[str, Any]
        if dialect == "sqlite":
            statement = "SELECT lower(name), upper(type) FROM pragma_table_info(?)"
            declared = dict(connection.exec_driver_sql(statement, (database.table,)).all())
        else:
            reflected = sa.inspect(connection).get_columns(database.table, database.schema)
            declared = {column["name"]: column["type"] for column in reflected}
        for table in filter(len, tables):
            values = {}
            for name in table.column_names:
                column = to_plain_array(table[name])
                if dialect == "sqlite":
                    values[name] = _cast_for_sqlite(name, column, declared.get(name.lower(), ""))
                    continue
                column = _cast_for_sql_type(name, column, declared.get(name))
                if dialect == "postgresql" and is_text(column):
                    if isinstance(declared[name], sa.JSON):  # Unescape NUL, but not after \\.
                        column = pc.replace_substring(column, r"\\", r"\u005c")
                        column = pc.replace_substring(column, r"\u0000", "\0")
                    nul_count += pc.sum(pc.count_substring(column, "\0"), min_count=0).as_py()
                    column = pc.replace_substring(column, "\0", "\ufffd")
                values[name] = column
            _insert_rows(connection, target, pa.table(values))
        connection.commit()
    warning = f"PostgreSQL cannot store NUL characters: {nul_count:,} were replaced with U+FFFD."
    return [warning] if nul_count else []


def _get_sql_type(data_type: pa.DataType, dialect: str) -> sa.types.TypeEngine[Any]:
    if types.is_decimal(data_type) or data_type == pa.uint64():
        return sa.Numeric() if dialect == "postgresql" else sa.Text()
    if types.is_date(data_type):
        return sa.Date()
    sql_types: dict[str, sa.types.TypeEngine[Any]] = {
        "number": sa.BigInteger() if types.is_integer(data_type) else sa.Double(),
        "bool": sa.Boolean(),
        "binary": sa.LargeBinary(),
        "datetime": sa.DateTime(),
        "instant": sa.DateTime(timezone=True),
    }
    return sql_types.get(get_type_family(data_type), sa.Text())


def _cast_for_sql_type(name: str, column: pa.Array, sql_type: Any) -> pa.Array:
    if isinstance(sql_type, sa.JSON):
        return to_text_array(column)
    data_type = _get_arrow_type(sql_type, column.type)
    is_narrowed = data_type == pa.float32() != column.type
    column_types = {name: pa.float64() if is_narrowed else data_type} if data_type else {}
    column = to_plain_array(cast_table(pa.table({name: column}), column_types)[name])
    if is_narrowed:  # A server returns a real's shortest text, so it keeps 0.1.
        restored = column.cast(pa.float32()).cast(pa.string()).cast(pa.float64())
        if pc.any(pc.and_not(pc.not_equal(restored, column), pc.is_nan(column))).as_py():
            raise ValueError(f"column {name!r} has a value that the type real would round")
    max_length = getattr(sql_type, "length", None) if is_text(column) else None
    # A server drops the spaces past the limit without an error.
    if max_length and pc.any(pc.greater(pc.utf8_length(column), max_length)).as_py():
        raise ValueError(f"column {name!r} has a text of more than {max_length} characters")
    return column


def _get_arrow_type(sql_type: Any, source_type: pa.DataType) -> pa.DataType | None:
    """Return a type all of whose values `sql_type` stores exactly, or None if none is known."""
    precision = getattr(sql_type, "precision", None)
    unit = "us" if precision is None else ("s", "ms", "us")[min(precision // 3, 2)]
    is_instant = getattr(sql_type, "timezone", False)
    if isinstance(sql_type, sa.Numeric) and not isinstance(sql_type, sa.Float):
        if precision:
            return pa.decimal256(min(precision, 76), sql_type.scale or 0)
        is_exact = types.is_decimal(source_type) or types.is_integer(source_type)
        return source_type if is_exact else pa.float64()
    arrow_types = {  # Each subclass comes before its base class.
        sa.Boolean: pa.bool_(),
        sa.SmallInteger: pa.int16(),
        sa.BigInteger: pa.int64(),
        sa.Integer: pa.int32(),
        sa.Double: pa.float64(),
        sa.Float: pa.float32(),
        sa.DateTime: pa.timestamp(unit, "UTC" if is_instant else None),
        sa.Date: pa.date32(),
        sa.LargeBinary: pa.large_binary(),
        sa.String: pa.large_string(),
        sa.Uuid: pa.large_string(),
    }
    return next((arrow_types[base] for base in arrow_types if isinstance(sql_type, base)), None)


def _cast_for_sqlite(name: str, column: pa.Array, declared_type: str) -> pa.Array:
    """Return the values to bind. Raise if the affinity of `declared_type` would change one."""
    family = get_type_family(column.type)
    if family == "binary":
        return column
    if family == "instant":
        column = column.cast(pa.timestamp(column.type.unit, "UTC"))
    is_integer = "INT" in declared_type
    if not is_integer and any(word in declared_type for word in ("CHAR", "CLOB", "TEXT")):
        return to_text_array(column)
    if (
        family not in ("number", "bool")
        or types.is_decimal(column.type)
        or column.type == pa.uint64()
    ):
        column = to_text_array(column)
    if family == "bool" or not (is_integer or (declared_type and "BLOB" not in declared_type)):
        return column
    # Any other affinity converts text that looks like a number, and REAL converts integers.
    is_real = not is_integer and any(word in declared_type for word in ("REAL", "FLOA", "DOUB"))
    numbers = (
        column.filter(pc.match_substring_regex(column, _SQLITE_NUMBER))
        if is_text(column)
        else column
    )
    if is_text(column) and not is_real:
        numbers = numbers.filter(pc.invert(pc.match_substring_regex(numbers, r"^-?[1-9]\d{0,17}$")))
    if is_real or is_text(column):
        cast_table(pa.table({name: numbers}), {name: pa.float64()})
    return column


def _insert_rows(connection: sa.Connection, target: sa.Table, table: pa.Table) -> None:
    quoter = connection.dialect.identifier_preparer
    names = ", ".join(map(quoter.quote_identifier, table.column_names))
    clause = f"{quoter.format_table(target)} ({names})"
    if connection.dialect.driver == "psycopg2":
        columns = [
            _encode_bytea(column) if is_bytes(column) else column for column in table.columns
        ]
        content = io.BytesIO()
        csv.write_csv(
            pa.table(columns, table.column_names), content, csv.WriteOptions(include_header=False)
        )
        content.seek(0)
        statement = f"COPY {clause.replace('%%', '%')} FROM STDIN (FORMAT csv, ENCODING 'UTF8')"
        connection.connection.cursor().copy_expert(statement, content)
        return
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    keys = [f"c{index}" for index in range(table.num_columns)]
    insert = sa.text(f"INSERT INTO {clause.replace(':', r'\:')} VALUES (:{', :'.join(keys)})")
    connection.execute(insert, [dict(zip(keys, row, strict=True)) for row in rows])


def _encode_bytea(column: pa.ChunkedArray) -> pa.Array:
    cells = column.to_pylist()
    return pa.array([None if cell is None else rf"\x{cell.hex()}" for cell in cells], pa.string())
