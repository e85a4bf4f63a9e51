"""Matrices of votes and scores: passed to the kernels in place, or converted block by block."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar, NoReturn, cast

import _tempreg
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tempreg.certifier.arguments import as_array
from tempreg.errors import InputError

_ITEMS_PER_BLOCK = 1 << 21
_MAPPED_BYTES = 1 << 25


class HeadMatrix(ABC):
    """A matrix of shape (rows, heads), from an array, a DataFrame, a list or a CPU tensor.

    Error messages number the rows from `first_row`, for a caller that streams a file.
    """

    name: ClassVar[str]
    """The name of the matrix in error messages."""

    def __init__(self, values: ArrayLike, first_row: int = 0) -> None:
        self.first_row = first_row
        # A DataFrame's columns may be separate arrays, so converting it at once would copy it.
        self._frame: Any = getattr(values, "iloc", None)
        self._source = as_array(self.name, values) if self._frame is None else cast("Any", values)
        self._mapping = _find_large_mapping(values)
        shape = self._source.shape
        if len(shape) != 2:
            raise InputError(
                f"The {self.name} have shape {shape}. Give a matrix of shape (rows, heads); "
                f"for one row, [{self.name}]."
            )
        self.row_count: int = shape[0]
        self.head_count: int = shape[1]
        if not 1 <= self.head_count <= _tempreg.MAX_HEADS:
            raise InputError(
                f"The {self.name} have shape {shape}. Give a column for each head, "
                f"from 1 to {_tempreg.MAX_HEADS:,} of them."
            )

    def iterate_blocks(self) -> Iterator[tuple[slice, NDArray[Any]]]:
        """Yield each block's slice of rows, and its items in a dtype that the kernels read."""
        is_in_place = self._frame is None and self.is_readable(self._source.dtype)
        if is_in_place and self._mapping is None:
            yield slice(0, self.row_count), self._source
            return
        item_count = _MAPPED_BYTES // self._source.itemsize if is_in_place else _ITEMS_PER_BLOCK
        block_row_count = item_count // self.head_count
        for start in range(0, self.row_count, block_row_count):
            rows = slice(start, start + block_row_count)
            block = self._source[rows] if self._frame is None else _convert_frame(self._frame[rows])
            yield rows, self.convert_block(block, self.first_row + start)
            if self._mapping is not None:
                # The pages stay in the page cache, but leave this process's resident set.
                with suppress(OSError):  # The pages may be locked.
                    self._mapping.madvise(mmap.MADV_DONTNEED)

    @staticmethod
    @abstractmethod
    def is_readable(dtype: np.dtype[Any]) -> bool:
        """Return whether the kernels read `dtype` in place."""

    @staticmethod
    @abstractmethod
    def convert_block(block: NDArray[Any], first_row: int) -> NDArray[Any]:
        """Return `block` in a dtype that the kernels read, or raise InputError."""


def _find_large_mapping(values: object) -> mmap.mmap | None:
    """Return the memory mapping of `values`, unless it is small or copy-on-write."""
    if not isinstance(values, np.memmap) or values.mode not in ("r", "r+", "w+"):
        return None
    base = values.base
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, mmap.mmap) and len(base) > _MAPPED_BYTES else None


def _convert_frame(frame: Any) -> NDArray[Any]:
    # Column by column, because nullable integers would otherwise become Python objects.
    if all(isinstance(dtype, np.dtype) for dtype in frame.dtypes):
        return np.asarray(frame)
    return np.array([column.to_numpy() for _, column in frame.items()]).T


class VoteMatrix(HeadMatrix):
    """Integer labels, and -1 to abstain."""

    name = "votes"

    @staticmethod
    def is_readable(dtype: np.dtype[Any]) -> bool:
        """Return whether `dtype` is an integer type in native byte order."""
        return dtype.kind in "iu" and dtype.isnative

    @staticmethod
    def convert_block(block: NDArray[Any], first_row: int) -> NDArray[Any]:
        """Return `block` as native integers. Floats raise InputError."""
        if block.dtype.kind == "b":
            return block.astype(np.int8)
        if block.dtype.kind in "iu":
            return block.astype(block.dtype.newbyteorder("="), copy=False)
        if block.dtype.kind != "O" or not np.vectorize(_is_valid_vote)(block).all():
            _raise_invalid_vote(block, first_row)
        return block.astype(np.int32)


def _raise_invalid_vote(block: NDArray[Any], first_row: int) -> NoReturn:
    """Raise InputError for the first vote that is not an integer, or else for the first vote."""
    with np.errstate(invalid="ignore"):
        is_valid = (
            block % 1 == 0 if block.dtype.kind == "f" else np.vectorize(_is_valid_vote)(block)
        )
    row, head = np.unravel_index(is_valid.argmin(), is_valid.shape)
    raise InputError(
        f"The vote at row {first_row + row}, head {head} is {block.item(row, head)!r:.40}, "
        f"in a matrix of {block.dtype.name}. Give integer labels from 0, and -1 to abstain."
    )


def _is_valid_vote(vote: Any) -> bool:
    return isinstance(vote, int | np.integer) and -1 <= int(vote) <= _tempreg.MAX_LABEL
