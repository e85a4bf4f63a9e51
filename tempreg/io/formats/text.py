"""Text files, transcoded from their declared encoding to UTF-8."""

import codecs
from collections.abc import Iterator
from itertools import islice

import numpy as np

from tempreg.errors import InputError
from tempreg.io.limits import MAX_LINE_BYTES
from tempreg.io.storage.files import DataFile

BLOCK_BYTES = 4 << 20
LONG_LINE = f"is longer than the limit of {MAX_LINE_BYTES >> 20} MB, or has an unclosed quote"
_PIECE_BYTES = 1 << 17  # This much text stays in the CPU cache while it is decoded.


def read_text(file: DataFile, encoding: str, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """Stream a file in blocks of about `size` bytes, without a byte-order mark."""
    pieces = _transcode_pieces(file, encoding, min(size, _PIECE_BYTES))
    while block := b"".join(islice(pieces, max(1, size // _PIECE_BYTES))):
        yield block


def read_whole_lines(file: DataFile, encoding: str) -> Iterator[bytes]:
    """Stream a file in blocks that end with a line feed, except for the last."""
    text = b""
    line = 1
    for block in read_text(file, encoding):
        if end := text.rfind(b"\n") + 1:
            line += _count_lines(text)
            yield text[:end]
        if len(text) - end + len(block.partition(b"\n")[0]) > MAX_LINE_BYTES:
            raise InputError(f"The row on line {line:,} of {file.name} {LONG_LINE}. Remove it.")
        text = text[end:] + block
    yield text


def _transcode_pieces(file: DataFile, encoding: str, size: int) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    prefix = codecs.BOM_UTF8
    is_final = False
    with file.open() as stream:
        while not is_final:
            content = stream.read(size)
            is_final = not content
            try:
                piece = decoder.decode(content, final=is_final).encode()
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    valid_text = error.object[: error.start].decode(encoding, errors="replace")
                    line += _count_lines(valid_text.encode())
                raise InputError(
                    f"Line {line:,} of {file.name} is not text in {encoding}. Name the file's "
                    "encoding with --encoding, such as cp1252 or utf-16, or correct that line."
                ) from None
            if piece:
                line += _count_lines(piece)
                yield from filter(None, [piece.removeprefix(prefix)])
                prefix = b""


def _count_lines(text: bytes) -> int:
    codes = np.frombuffer(text, np.uint8)  # ``bytes.count`` takes ten times as long.
    return int(np.count_nonzero(codes == ord("\n")) or np.count_nonzero(codes == ord("\r")))
