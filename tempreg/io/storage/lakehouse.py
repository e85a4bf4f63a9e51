"""Directories whose log says which data files count: Delta, Iceberg, Hudi and Spark's file sink."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import PurePath
from urllib.parse import unquote

from tempreg.errors import InputError
from tempreg.io.storage.filesystem import FileSystem

DELTA = "Delta"
SPARK = "Spark streaming"
_MARKERS = {
    DELTA: "_delta_log/.",
    "Hudi": ".hoodie/.",
    "Iceberg": r"metadata/(v\d+|\d+-[^/]+)(\.gz)?\.metadata\.json(\.gz)?$",
    SPARK: "_spark_metadata/.",
}
"""For each table format, its log's directory and a pattern for a file in it."""


class TableFinder:
    """Detects the tables of one file system, reading each log once."""

    def __init__(self, filesystem: FileSystem) -> None:
        self._filesystem = filesystem
        self.get_format = cache(self._detect_format)
        self._get_committed_files = cache(self._read_spark_log)

    def find_enclosing_table(self, path: PurePath) -> tuple[PurePath, str] | None:
        """Return the root and the format of the outermost table that contains `path`."""
        for directory in reversed(self._filesystem.resolve(path).parents):
            if table_format := self.get_format(directory):
                return directory, table_format
        return None

    def is_committed(self, sink: PurePath, path: PurePath) -> bool:
        """Return True if the log of `sink` lists `path`. The sink may have been moved since."""
        relative_path = f"/{self._filesystem.resolve(path).relative_to(sink)}"
        urls = self._get_committed_files(sink).get(path.name, ())
        return any(url.endswith(relative_path) for url in urls)

    def _detect_format(self, directory: PurePath) -> str | None:
        paths: list[PurePath] = []
        for marker in _MARKERS.values():
            # A role that may read the data need not be allowed to list the directories above it.
            with suppress(*[OSError] if directory in self._filesystem.path.parents else []):
                entries = self._filesystem.list_directory(directory / marker.partition("/")[0])
                paths += (entry.path.relative_to(directory) for entry in entries)
        return detect_table_format(map(str, paths))

    def _read_spark_log(self, sink: PurePath) -> dict[str, set[str]]:
        """Return the committed files' URLs by file name. A compaction replaces older batches."""
        entries = self._filesystem.list_directory(sink / "_spark_metadata")
        logs = [e.path for e in entries if re.fullmatch(r"[0-9]+(\.compact)?", e.path.name)]
        first_batch = max((int(log.stem) for log in logs if log.suffix), default=0)
        urls: dict[str, set[str]] = {}
        for log in sorted(logs, key=lambda log: int(log.stem)):
            if int(log.stem) < first_batch:
                continue
            try:
                with self._filesystem.open(log) as stream:
                    for record in map(json.loads, stream.read().splitlines()[1:]):
                        url = f"/{unquote(record['path'])}"
                        same_name = urls.setdefault(PurePath(url).name, set())
                        (same_name.add if record["action"] == "add" else same_name.discard)(url)
            except ValueError, KeyError, TypeError, RecursionError:
                name = self._filesystem.format_path(log)
                raise InputError(f"Cannot parse Spark's log {name}. Restore it.") from None
        return urls


def detect_table_format(paths: Iterable[str]) -> str | None:
    """Return the format of a table whose log is among `paths`."""
    listing = "\n".join(paths)
    return next(
        (f for f, marker in _MARKERS.items() if re.search(f"(?m)(^|/){marker}", listing)), None
    )


def create_table_error(table_format: str, location: str, remedy: str) -> InputError:
    """Explain why a table's data files are not read. `remedy` applies to the supported formats."""
    if table_format not in (DELTA, SPARK):
        remedy = "Export its current rows to Parquet elsewhere, or pass them as a DataFrame."
    return InputError(
        f"{location} holds a table in {table_format} format, whose data files may contain deleted "
        f"or uncommitted rows. {remedy}"
    )
