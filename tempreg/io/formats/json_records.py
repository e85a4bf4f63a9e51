"""JSON and JSON Lines. Arrow's reader would let one record's type fail a whole column."""

import codecs
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import batched, chain
from typing import Any

import numpy as np

from tempreg.errors import InputError
from tempreg.io.cells import convert_cells, format_cell
from tempreg.io.chunk import Chunk, DecodeError, ReadOptions
from tempreg.io.columns import has_columns, normalize_name
from tempreg.io.formats.text import read_text, read_whole_lines
from tempreg.io.nested import NoValue, create_object, merge_values, parse_json_texts, split_path
from tempreg.io.projection import Projection, list_required_names
from tempreg.io.storage.files import DataFile

BATCH_RECORDS = 8_192
_MAX_COPIED_KEYS = 4_096  # Records that each invent a key would fill the memory with nulls.


def read_json_lines(file: DataFile, options: ReadOptions) -> Iterator[Chunk]:
    """Stream a file with one object on each line."""
    blocks = read_whole_lines(file, options.decoding.encoding)
    return _project_records(_parse_lines(blocks), options, file.name)


def _parse_lines(blocks: Iterable[bytes]) -> Iterator[tuple[Sequence[int], list[Any]]]:
    """Yield the line numbers and the values of batches of non-blank lines."""
    first_line = 1
    for block in blocks:
        # Concatenated files have a byte-order mark at the start of each.
        texts = block.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        lines = texts.split(b"\n")
        numbers = [number for number, line in enumerate(lines, first_line) if line.strip()]
        for batch in batched(numbers, BATCH_RECORDS, strict=False):
            yield batch, parse_json_texts([lines[number - first_line] for number in batch])
        first_line += len(lines) - 1


def read_json(file: DataFile, options: ReadOptions) -> Iterator[Chunk]:
    """Read a list of objects, an object that holds such a list, or JSON Lines."""
    content = b"".join(read_text(file, options.decoding.encoding)).strip()
    (document,) = parse_json_texts([content])
    try:
        if document is NoValue.UNREADABLE:  # One record may have a control character, for example.
            document = json.loads(
                content.decode(),
                strict=False,
                parse_int=_parse_int,
                object_pairs_hook=create_object,
            )
    except ValueError, RecursionError:
        first_line, _, other_lines = content.partition(b"\n")
        is_truncated = content and not (other_lines or content.endswith(b"}"))
        if content.startswith(b"[") or first_line.strip() == b"{" or is_truncated:
            raise
        return read_json_lines(file, options)
    records = _select_records(document, options, file.name)
    numbers = batched(range(1, len(records) + 1), BATCH_RECORDS, strict=False)
    batches = ((batch, records[batch[0] - 1 : batch[-1]]) for batch in numbers)
    return _project_records(batches, options, file.name)


def _parse_int(digits: str) -> int | str:
    """Return an integer, or `digits` if they exceed Python's limit."""
    with suppress(ValueError):
        return int(digits)
    return digits


def _select_records(document: Any, options: ReadOptions, file: str) -> list[Any]:
    """Return a document's records. A record can cause a refusal, but never another choice."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if path := options.decoding.records:
        for key in [path] if path in document else path.split("."):
            document = document.get(key, NoValue.MISSING) if isinstance(document, dict) else ()
        if document is None or isinstance(document, list):
            return document or []
        raise InputError(f"{file} has no list at --records {path}. Give the key of its rows.")
    names = list_required_names(document, options)
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if has_columns(document, names):
        return [document]
    if any(has_columns(document, [name]) for name in names):
        is_ambiguous = any(
            isinstance(item, dict) and has_columns(item, list_required_names(item, options))
            for item in chain.from_iterable(lists.values())
        )
    elif len(lists) == 1:
        return lists.popitem()[1]
    else:
        is_ambiguous = bool(lists) or any(isinstance(value, dict) for value in document.values())
    if is_ambiguous:
        keys = ", ".join(repr(key[:60]) for key in list(lists or document)[:12])
        raise InputError(
            f"{file} holds an object, and its rows could be under any of {keys}. Name their list "
            "with --records. If the object is itself a row, give the file the suffix .jsonl."
        )
    return [document]


def _project_records(
    batches: Iterable[tuple[Sequence[int], list[Any]]], options: ReadOptions, file: str
) -> Iterator[Chunk]:
    column_roots = {name: [root for root, _ in split_path(name)] for name in options.columns}
    roots = list(dict.fromkeys(chain.from_iterable(column_roots.values())))
    role_roots = {root for name in options.role_columns for root, _ in split_path(name)}
    projection = Projection(
        roots, replace(options, reads_all_columns=False), file, is_schemaless=True
    )
    for lines, values in batches:
        is_object = np.array([isinstance(value, dict) for value in values])
        records = [value if isinstance(value, dict) else {} for value in values]
        keys = list(dict.fromkeys(chain.from_iterable(records)))
        spellings = _group_keys(keys, roots)
        cells = {
            index: _read_values(records, root, spellings[root], root in role_roots)
            for index, root in enumerate(roots)
            if root in spellings
        }
        errors = DecodeError.NOT_JSON.where(~is_object)
        chunk = projection.project_cells(cells, np.array(lines, np.int64), errors)
        for column in chunk.missing_columns:
            if spellings.keys().isdisjoint(column_roots[column]):
                chunk.missing_columns[column] = keys
        yield _add_other_keys(chunk, records, spellings) if options.reads_all_columns else chunk


def _group_keys(keys: Iterable[str], roots: Sequence[str]) -> dict[str, set[str]]:
    """Group `keys` by the one of `roots` that they spell. Any other key is its own group."""
    roots_by_name = {normalize_name(root): root for root in roots}
    exact_roots = set(roots)
    groups: dict[str, set[str]] = {}
    for key in keys:
        name = key if key in exact_roots else roots_by_name.get(normalize_name(key), key)
        groups.setdefault(name, set()).add(key)
    return groups


def _read_values(
    records: Sequence[dict[str, Any]], name: str, keys: set[str], is_role: bool
) -> list[Any]:
    """Return each record's value of `keys`. The spelling `name` has precedence, except in a role.

    An outsider who can add keys to a record could otherwise replace the exporter's time.
    """
    missing = NoValue.MISSING
    if len(keys) == 1:
        (key,) = keys
        return [record.get(key, missing) for record in records]
    return [
        record.get(name)
        if name in record and not is_role
        else merge_values(record.get(key) for key in record if key in keys)
        for record in records
    ]


def _add_other_keys(
    chunk: Chunk, records: Sequence[dict[str, Any]], spellings: dict[str, set[str]]
) -> Chunk:
    """Add a column for each key that was not requested, in the records' order of keys."""
    columns = {}
    for name, keys in spellings.items():
        if name in chunk.columns:
            columns[name] = chunk.columns[name]
        elif len(columns) < _MAX_COPIED_KEYS:
            key = name if name in keys else min(keys)
            cells = [record[key] if key in record else None for record in records]  # noqa: SIM401
            columns[format_cell(key)] = convert_cells(cells)
    derived = tuple(name for name in chunk.columns if "." in name and name not in spellings)
    return replace(chunk, columns=columns | chunk.columns, derived=derived)
