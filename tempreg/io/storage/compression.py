"""Decompression, bounded by the limit on expansion."""

import gzip
import io
import zipfile
from typing import IO, Any

from tempreg.errors import InputError
from tempreg.io.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION


def check_zip(archive: zipfile.ZipFile, size: int, name: str, remedy: str) -> None:
    """Raise if `archive`, of `size` bytes, expands too far. No member exceeds its declared size."""
    _check_expansion(sum(member.file_size for member in archive.infolist()), size, name, remedy)


def open_gzip(raw: IO[bytes], name: str, ratio: float) -> IO[bytes]:
    """Decompress `raw`, each byte of which occupies `ratio` bytes on disk."""
    # With this read-ahead, a file that exceeds the limit is refused before any of it is parsed.
    return io.BufferedReader(_BoundedGzipFile(raw, name, ratio), 2 * FREE_EXPANSION_BYTES)


class _BoundedGzipFile(gzip.GzipFile):
    def __init__(self, raw: IO[bytes], name: str, ratio: float) -> None:
        super().__init__(name, "rb", fileobj=raw)
        self._raw = raw
        self._ratio = ratio

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self.readinto(bytearray(FREE_EXPANSION_BYTES)):
            pass
        return super().seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        byte_count = super().readinto(buffer)
        size = self._raw.tell() * self._ratio
        _check_expansion(self.tell(), size, self.name, "unpack it and give the result")
        return byte_count


def _check_expansion(decompressed_size: int, size: float, name: str, remedy: str) -> None:
    if decompressed_size > FREE_EXPANSION_BYTES + MAX_EXPANSION * size:
        raise InputError(
            f"{name} unpacks to more than the limit of {MAX_EXPANSION} times its size. "
            f"If that is expected, {remedy}."
        )
