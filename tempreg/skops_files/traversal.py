"""Traversal of the objects that an estimator refers to."""

from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np

_LEAF_TYPES = (str, bytes, int, float, NoneType, np.generic, type, FunctionType, ModuleType)


def iterate_references(root: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yield ``(owner, attribute, value)`` for each reference to an object, `root` included.

    Containers are transparent: the owner of a list's item is the object that holds the list.
    Scalars, classes and functions are skipped. The owner of `root` is None.
    """
    pending: list[tuple[Any, str, Any]] = [(None, "", root)]
    visited_references = set[tuple[int, str, int]]()
    visited_objects = set[int]()
    while pending:
        owner, attribute, value = pending.pop()
        key = (id(owner), attribute, id(value))
        if isinstance(value, _LEAF_TYPES) or key in visited_references:
            continue
        visited_references.add(key)
        yield owner, attribute, value
        pending += ((owner, attribute, item) for item in _get_items(value))
        # Reading a partial's `__dict__` would create it, and so change the bytes that are stored.
        if id(value) not in visited_objects and not isinstance(value, partial):
            visited_objects.add(id(value))
            pending += ((value, *item) for item in getattr(value, "__dict__", {}).items())


def _get_items(container: Any) -> Iterable[Any]:
    match container:
        case dict():
            return [*container, *container.values()]
        case list() | tuple() | set() | frozenset():
            return container
        case np.ndarray() if container.dtype == object:
            return np.asarray(container).flat
        case partial():
            namespace = container.__reduce__()[2][-1]
            return [container.func, container.args, container.keywords, namespace]
        case MethodType():
            return [container.__self__]
    return ()
