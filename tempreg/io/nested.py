"""JSON values, and dotted paths such as ``labels.name`` into them. Each reads one record alone."""

import json
from collections.abc import Iterable, Sequence
from copy import copy
from enum import Enum
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from tempreg.io.cells import format_cell
from tempreg.io.chunk import DecodeError
from tempreg.io.normalization import normalize_label

_parse_strictly = partial(from_json, cache_strings="keys")


class NoValue(Enum):
    """Why a key or a path has no value in a record, and the row's resulting error."""

    MISSING = DecodeError.NONE
    AMBIGUOUS = DecodeError.AMBIGUOUS_KEY
    UNREADABLE = DecodeError.UNREADABLE_VALUE


class _RepeatedKeyObject(dict[str, Any]):
    """An object in which `get` returns `NoValue.AMBIGUOUS` for a key with different values."""

    ambiguous_keys: set[str]

    def get(self, key: str, default: Any = None) -> Any:
        return NoValue.AMBIGUOUS if key in self.ambiguous_keys else super().get(key, default)


def create_object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object that records its repeated keys."""
    if len(plain_object := dict(members)) == len(members):
        return plain_object
    result = _RepeatedKeyObject(plain_object)
    texts = {key: format_cell(value) for key, value in plain_object.items()}
    result.ambiguous_keys = {key for key, value in members if format_cell(value) != texts[key]}
    return result


def parse_json_texts(texts: Sequence[bytes]) -> list[Any]:
    """Parse each of `texts`, with `NoValue.UNREADABLE` for one that is invalid."""
    try:
        values = list(map(_parse_strictly, texts))
    except ValueError:
        if len(texts) == 1:
            return [NoValue.UNREADABLE]
    else:
        # The fast parser drops a repeated key, and with it a colon. Only an escape can add one.
        content = b"".join(texts)
        has_escaped_colon = b"\\u003a" in content or b"\\u003A" in content
        if not has_escaped_colon and content.count(b":") == to_json(values).count(b":"):
            return values
        if len(texts) == 1:
            return [json.loads(texts[0].decode(), object_pairs_hook=create_object)]
    return [parse_json_texts([text])[0] for text in texts]


def parse_json_cell(cell: Any) -> Any:
    """Parse `cell` if it is the text of a JSON object or list."""
    is_json = isinstance(cell, str) and cell.lstrip().startswith(("{", "["))
    return parse_json_texts([cell.encode(errors="replace")])[0] if is_json else cell


def split_path(column: str) -> list[tuple[str, list[str]]]:
    """Return each division of `column` into a top-level name and steps, longest name first."""
    parts = column.split(".")
    return [(".".join(parts[:count]), parts[count:]) for count in range(len(parts), 0, -1)]


def read_path(root: Any, steps: Sequence[str], joins_texts: bool) -> Any:
    """Return the value at `steps` in `root`, a list if there are several, or a `NoValue`."""
    matches = [root]
    for step in steps:
        matches = [child for parent in matches for child in _get_children(parent, step)]
    values = _flatten(matches)
    if not values:
        return None if matches else NoValue.MISSING
    for value in values:
        if isinstance(value, NoValue):
            return value
    if not joins_texts:
        return values[0] if len(values) == 1 else values
    if all(isinstance(value, str) for value in values):
        return "\n".join(values)
    return matches[0] if len(matches) == 1 else matches


def _get_children(parent: Any, step: str) -> list[Any]:
    """Take the key `step` from an object or each object of a list, or the item at that index."""
    if isinstance(parent, str):
        parent = parse_json_cell(parent)
    if isinstance(parent, dict):
        return [parent.get(step)] if step in parent else []
    if not isinstance(parent, list):
        return [parent] if parent is NoValue.AMBIGUOUS or parent is NoValue.UNREADABLE else []
    if step.isdecimal():
        return parent[int(step) : int(step) + 1]
    return [item.get(step) for item in parent if isinstance(item, dict) and step in item]


def list_sibling_paths(roots: list[Any], name: str, steps: Sequence[str]) -> list[str]:
    """Return the paths that exist where `steps` fails in all `roots`. Null values have none."""
    for step in steps:
        children = [child for root in roots for child in _get_children(root, step)]
        if not children and not step.isdecimal():
            parents = _flatten(map(parse_json_cell, roots))
            for parent in (parent for parent in parents if not isinstance(parent, NoValue)):
                return [f"{name}.{key}" for key in parent] if isinstance(parent, dict) else [name]
        roots = children
        name = f"{name}.{step}"
    return []


def split_items(value: Any, steps: Sequence[str]) -> list[Any]:
    """Return a copy of `value` for each item of the lists along `steps`, and at least one."""
    value = parse_json_cell(value)
    variants = []
    for item in value if isinstance(value, list) else [value]:
        if steps and isinstance(item, dict) and steps[0] in item:
            for child in split_items(item.get(steps[0]), steps[1:]):
                variants.append(variant := copy(item))
                variant[steps[0]] = child
        else:
            variants.append(item)
    return variants or [value]


def merge_values(values: Iterable[Any]) -> Any:
    """Return the one value on which all the keys that spell a column agree, or a `NoValue`."""
    present = [value for value in values if value is not NoValue.MISSING]
    if len(present) > 1:
        # Text that is not JSON is no rival of a flat key: "user" may stand beside "user.id".
        present = [value for value in present if value is not NoValue.UNREADABLE] or present
        if len(set(map(format_cell, present))) > 1 or NoValue.AMBIGUOUS in present:
            return NoValue.AMBIGUOUS
    return present[0] if present else NoValue.MISSING


def unwrap_label(cell: Any) -> Any:
    """Return the label of a list that holds one, however often, and None for an empty list."""
    values = _flatten([cell])
    if any(isinstance(value, list | dict | NoValue) for value in values):
        return cell
    texts = sorted(text for value in values if (text := format_cell(value)).strip())
    return cell if len(set(map(normalize_label, texts))) > 1 else next(iter(texts), None)


def _flatten(values: Iterable[Any]) -> list[Any]:
    lists = (value if isinstance(value, list) else [value] for value in values)
    return [item for items in lists for item in items if item is not None]
