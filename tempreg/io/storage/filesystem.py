"""One interface to the local disk, S3, Google Cloud Storage and Azure, through `pyarrow.fs`."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, NamedTuple

from pyarrow import fs

from tempreg.errors import InputError, TempregError
from tempreg.io.storage.urls import format_cause, get_url_scheme, redact_secrets


class Entry(NamedTuple):
    """A file or a directory. `file_type` is ``Unknown`` for one that cannot be read as either."""

    path: PurePath
    file_type: fs.FileType
    mtime_ns: int | None = None


class FileSystem:
    """The file system or bucket of `location`, in which `path` is that location."""

    def __init__(self, location: str) -> None:
        self.scheme = get_url_scheme(location)
        self._listings: dict[PurePath, list[Entry]] = defaultdict(list)
        if not self.scheme:
            self.path = PurePath(os.path.expanduser(location))  # noqa: PTH111 (raises on ~unknown)
            self._arrow = fs.LocalFileSystem()
            self._root = os.curdir
            return
        if redact_secrets(location).lower() != location.lower():
            raise InputError(
                f"The URL {redact_secrets(location)} has a password or parameters. Set "
                "credentials, the region and the endpoint in the store's environment variables."
            )
        authority, _, key = location.partition("://")[2].partition("/")
        self.path = PurePath(key.strip("/"))
        self._bucket_url = f"{self.scheme}://{authority}"
        options = get_storage_options(location)
        with self.translate_errors():
            if endpoint := options.get("aws_endpoint_url"):
                self._arrow = fs.S3FileSystem(endpoint_override=endpoint)
                self._root = authority
            elif options:
                self._root, _, host = authority.rpartition("@")
                self._arrow = fs.AzureFileSystem(host.partition(".")[0], **options)
            else:
                self._arrow, self._root = fs.FileSystem.from_uri(self._bucket_url)

    def format_path(self, path: PurePath) -> str:
        """Return the local path or the URL of `path`."""
        return "/".join([self._bucket_url, *path.parts]) if self.scheme else str(path)

    def resolve(self, path: PurePath) -> PurePath:
        """Return `path` without symbolic links, and absolute if it is local."""
        return path if self.scheme else PurePath(os.path.realpath(path))

    def get_entry(self, path: PurePath) -> Entry:
        """Return the type of `path`. This needs no permission to list its directory."""
        info = self._arrow.get_file_info(self._to_arrow_path(path))
        return Entry(path, info.type, info.mtime_ns)

    def prefetch(self, directory: PurePath) -> None:
        """List all objects below `directory` at once, to save a request for each subdirectory."""
        entries = set(self._list(directory, recursive=True))
        # An object store need not list the directories that its keys imply.
        parents = {parent for entry in entries for parent in entry.path.parents}
        parents -= {directory, *directory.parents}
        entries |= {Entry(parent, fs.FileType.Directory) for parent in parents}
        self._listings[directory] = []
        for entry in entries:
            self._listings[entry.path.parent].append(entry)

    def list_directory(self, directory: PurePath) -> list[Entry]:
        """Return the entries of `directory`, or none if it is not a directory."""
        if any(path in self._listings for path in (directory, *directory.parents)):
            return self._listings.get(directory, [])
        return list(self._list(directory)) if self.scheme or os.path.isdir(directory) else []  # noqa: PTH112

    def open(self, path: PurePath) -> IO[bytes]:
        """Open a file for reading. A local one may be a pipe, which Arrow cannot open."""
        if not self.scheme:
            return Path(path).open("rb")
        stream: IO[bytes] = self._arrow.open_input_file(self._to_arrow_path(path))
        return stream

    def upload(self, source: IO[bytes]) -> None:
        """Store the open file `source` at `path`. The object appears complete or not at all."""
        source.seek(0)
        with self.translate_errors():
            target = self._to_arrow_path(self.path)
            fs.copy_files(f"/dev/fd/{source.fileno()}", target, fs.LocalFileSystem(), self._arrow)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert the errors of Arrow and of the operating system to one-line messages."""
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError) as error:
            message = f"Cannot use {self.format_path(self.path)}: {format_cause(error)}. Check the "
            if self.scheme:
                raise TempregError(
                    f"{message}URL, and the credentials in the environment."
                ) from None
            raise InputError(f"{message}path and its permissions.") from None

    def _list(self, directory: PurePath, *, recursive: bool = False) -> Iterator[Entry]:
        base = self._to_arrow_path(directory)
        for info in self._arrow.get_file_info(fs.FileSelector(base, True, recursive)):
            if recursive and not info.is_file:
                continue
            try:
                yield Entry(
                    directory / info.path[len(base) :].lstrip("/"), info.type, info.mtime_ns
                )
            except UnicodeDecodeError as error:
                name = PurePath(error.object.decode(errors="replace")).name
                yield Entry(directory / name, fs.FileType.Unknown)

    def _to_arrow_path(self, path: PurePath) -> str:
        return str(PurePath(self._root.strip("/"), path) if self.scheme else Path(path).absolute())


def get_storage_options(url: str) -> dict[str, str]:
    """Return the environment's settings that Arrow and delta-rs do not both read themselves."""
    scheme = get_url_scheme(url)
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if scheme == "s3" and endpoint:
        allow_http = get_url_scheme(endpoint) == "http"
        return {"aws_endpoint_url": endpoint, "allow_http": str(allow_http).lower()}
    if scheme in ("abfs", "abfss") and url.split("/")[2].endswith(".core.windows.net"):
        if key := os.environ.get("AZURE_STORAGE_ACCOUNT_KEY") or os.environ.get(
            "AZURE_STORAGE_KEY"
        ):
            return {"account_key": key}
        if token := os.environ.get("AZURE_STORAGE_SAS_TOKEN"):
            return {"sas_token": f"?{token.removeprefix('?')}"}  # Arrow appends it to the URL.
    return {}
