"""Reading a file of votes as integer matrices, each with a mapping back to its labels."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import partial
from itertools import pairwise
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tempreg.certifier.matrix import VoteMatrix
from tempreg.data.rejected_rows import RowError
from tempreg.errors import InputError, format_suggestions
from tempreg.io.cells import factorize, format_cells
from tempreg.io.chunk import Chunk, ReadOptions
from tempreg.io.columns import find_column_indices
from tempreg.io.normalization import normalize_label
from tempreg.io.reading import read_chunks
from tempreg.settings.evaluation import CertifyOptions

type Label = int | str
"""An integer, an index into the declared labels, or a normalised name."""

_INTEGER_LIMIT = 2**63
_MISSING_VALUE_MARKERS = {"na", "n/a", "#n/a", "<na>", "nan", "null"}
_VOTES_PER_BATCH = 1 << 23
_UNNAMED_COLUMN = re.compile(r"\s*(\.\d+)?|Unnamed: \d+|__index_level_\d+__")


class LabelParser:
    """Parses votes and true labels. The result for one cell never depends on another cell."""

    def __init__(self, options: CertifyOptions) -> None:
        self._class_count = options.classes
        self._declared = options.labels
        self._declared_indices = {
            normalize_label(name): index for index, name in enumerate(self._declared)
        }
        if self._declared and (
            "" in self._declared_indices
            or len(self._declared_indices) < max(2, len(self._declared))
        ):
            raise InputError("--labels needs two or more names, none blank and none repeated.")

    def parse_label(self, text: str) -> Label | None:
        """Return the label, or None for an abstention. Raise `ValueError` with a remedy."""
        name = normalize_label(text)
        number = _parse_number(name)
        for spelling in (name, str(number)) if isinstance(number, int) else (name,):
            if spelling in self._declared_indices:
                return self._declared_indices[spelling]
        if not name or number == -1:
            return None
        if self._declared:
            raise ValueError(f"Add it to --labels.{format_suggestions(name, self._declared)}")
        if isinstance(number, int) and 0 <= number < (self._class_count or _INTEGER_LIMIT):
            return number
        if self._class_count:
            raise ValueError(f"Give a label from 0 to {self._class_count - 1}, or -1 to abstain.")
        if name in _MISSING_VALUE_MARKERS:
            raise ValueError("Leave the cell blank to abstain, or declare it in --labels.")
        if number is not None:
            raise ValueError("Give whole numbers from 0 or names, or declare it in --labels.")
        return name

    def encode_labels(self, labels: Sequence[Label | None]) -> list[int]:
        """Return codes in tie order: numbers by value, then names by code point.

        Undeclared labels are renumbered in each call. A certificate depends only on their order.
        """
        if self._declared or self._class_count:
            return [-1 if label is None else int(label) for label in labels]
        distinct = {label for label in labels if label is not None}
        ranked = sorted(distinct, key=lambda label: (isinstance(label, str), label))
        ranks: dict[Label | None, int] = {label: rank for rank, label in enumerate(ranked)}
        return [ranks.get(label, -1) for label in labels]

    def format_label(self, label: Label | None, text: str) -> Label | None:
        """Return the output value for a `label` that was parsed from `text`."""
        if isinstance(label, str):
            return text.strip()
        return self._declared[label] if self._declared and label is not None else label


def _parse_number(text: str) -> int | Decimal | None:
    """Parse a number, as an int if it is whole: pandas may write 3 as 3.0, and NumPy as 3e+00."""
    try:
        number = Decimal(text)
        if "_" in text:
            return None
        return (
            int(number) if number.copy_abs() < _INTEGER_LIMIT and number == int(number) else number
        )
    except InvalidOperation:
        return None


@dataclass(frozen=True, eq=False)
class VoteBatch:
    """Consecutive rows of a file."""

    heads: Sequence[str]
    votes: NDArray[Any]
    decode_winners: Callable[[NDArray[np.int32]], pa.Array]
    """Converts winning codes to the file's labels, and -1 to null."""
    kept_columns: dict[str, pa.Array]
    true_labels: NDArray[np.int32] | None = None
    """In the codes of `votes`; -1 where it is blank or not a declared label."""


def read_votes(path: Path, options: CertifyOptions) -> Iterator[VoteBatch]:
    """Yield the votes of a .npy matrix, or of a table with a header."""
    parser = LabelParser(options)
    if path.suffix.lower() == ".npy":
        return _read_matrix(path, options)
    return _read_table(path, options, parser)


def map_array(path: Path) -> NDArray[Any]:
    """Memory-map the .npy file at `path`."""
    try:
        return np.lib.format.open_memmap(path.expanduser(), mode="r")
    except (OSError, ValueError, TokenError) as error:
        cause = getattr(error, "strerror", None) or str(error)[:200]
        raise InputError(f"Cannot read {path}: {cause}. Give a file from numpy.save.") from None


def _read_matrix(path: Path, options: CertifyOptions) -> Iterator[VoteBatch]:
    if options.heads or options.keep or options.truth:
        raise InputError(f"{path} has no column names. Leave out --heads, --keep and --truth.")

    def decode_winners(codes: NDArray[np.int32]) -> pa.Array:
        numbers = pa.array(codes, mask=codes < 0)
        return pa.array(options.labels).take(numbers) if options.labels else numbers

    matrix = map_array(path)
    heads = [str(head) for head in range(VoteMatrix(matrix).head_count)]
    batch_size = _VOTES_PER_BATCH // len(heads)
    for start in range(0, max(len(matrix), 1), batch_size):
        yield VoteBatch(heads, matrix[start : start + batch_size], decode_winners, {})


def _read_table(path: Path, options: CertifyOptions, parser: LabelParser) -> Iterator[VoteBatch]:
    other_columns = [*options.keep, *filter(None, [options.truth])]
    read_options = ReadOptions(
        [*options.heads, *other_columns],
        reads_all_columns=not options.heads,
        decoding=options,
        copied_columns=options.keep,
    )
    heads: list[str] = []
    for chunk in read_chunks(path, read_options):
        names = list(chunk.columns)
        # A separator at the end of each line makes a column with neither name nor votes.
        while (
            names
            and _UNNAMED_COLUMN.fullmatch(names[-1])
            and not any(format_cells(chunk.columns[names[-1]]))
        ):
            names.pop()
        indices = find_column_indices(names, other_columns, chunk.file)
        header_names = {
            other: names[index] for other, index in zip(other_columns, indices, strict=True)
        }
        chunk_heads = list(options.heads) or [
            name for name in names if name not in header_names.values()
        ]
        if not heads:
            _validate_head_columns(chunk_heads, options, chunk.file)
        elif chunk_heads != heads:
            raise InputError(f"The columns change within {path}. Name the heads with --heads.")
        heads = chunk_heads
        kept_columns = {name: chunk.columns[header_names[name]] for name in options.keep}
        truth_name = None if options.truth is None else header_names[options.truth]
        # Without --heads, only the header shows which columns must be UTF-8 text.
        for name in (*heads, *filter(None, [truth_name])):
            chunk.columns[name] = chunk.decode_column(name, chunk.columns[name])
        yield _encode_chunk(
            chunk,
            heads,
            None if truth_name is None else chunk.columns[truth_name],
            kept_columns,
            parser,
        )


def _validate_head_columns(heads: Sequence[str], options: CertifyOptions, file: str) -> None:
    """Raise `InputError` for a header that suggests that `heads` are not the intended ones."""
    if not heads:
        raise InputError(f"{file} has no column left for the heads. Give one for each.")
    if options.heads:
        column_names = [*heads, *filter(None, [options.truth])]
        if len(set(map(normalize_label, column_names))) < len(column_names):
            raise InputError("A column is named twice in --heads and --truth. Name each once.")
        return
    if any(map(_UNNAMED_COLUMN.fullmatch, heads)):
        raise InputError(
            f"{file} has a column without a name: an index, or a title above the header. "
            "Remove it, or give --heads."
        )
    # Reading makes repeated names distinct, as in cat, cat.1.
    has_duplicates = not {f"{head}.1" for head in heads}.isdisjoint(heads)
    numbers = [int(head) for head in heads if re.fullmatch(r"-?[0-9]{1,18}", head)]
    if has_duplicates or (len(numbers) == len(heads) and any(a > b for a, b in pairwise(numbers))):
        raise InputError(
            f"The header of {file} looks like a row of votes. Add a line that names the heads."
        )


def _encode_chunk(
    chunk: Chunk,
    heads: Sequence[str],
    truth_column: pa.Array | None,
    kept_columns: dict[str, pa.Array],
    parser: LabelParser,
) -> VoteBatch:
    for row in np.flatnonzero(chunk.errors)[:1].tolist():
        row_error = RowError(chunk.errors[row])
        raise InputError(
            f"{chunk.file}, line {chunk.lines[row]} has {row_error.reason}. {row_error.remedy}"
        )

    columns = [chunk.columns[head] for head in heads] + (
        [] if truth_column is None else [truth_column]
    )
    text_indices: dict[str, int] = {}
    cells = np.empty((len(columns), len(chunk)), np.int32)
    for column, column_cells in zip(columns, cells, strict=True):
        texts, indices = factorize(column)
        column_text_indices = [text_indices.setdefault(text, len(text_indices)) for text in texts]
        np.take(np.array(column_text_indices, np.int32), indices, out=column_cells, mode="clip")

    labels: list[Label | None] = []
    for text, text_index in text_indices.items():
        try:
            labels.append(parser.parse_label(text))
        except ValueError as remedy:
            for row, head in np.argwhere(np.equal(cells[: len(heads)].T, text_index))[:1].tolist():
                location = f"{chunk.file}, line {chunk.lines[row]}, column {heads[head]!r}"
                raise InputError(f"The vote at {location} is {text[:40]!r}. {remedy}") from None
            labels.append(None)  # A true label only, so no prediction can match it.

    codes = np.array(parser.encode_labels(labels), np.int32)[cells]
    votes = codes[: len(heads)].T
    output_labels = list(map(parser.format_label, labels, text_indices, strict=True))
    decode_winners = partial(_decode_winners, votes, cells.T, output_labels)
    return VoteBatch(
        heads, votes, decode_winners, kept_columns, None if truth_column is None else codes[-1]
    )


def _decode_winners(
    votes: NDArray[np.int32],
    cells: NDArray[np.int32],
    output_labels: Sequence[Label | None],
    winners: NDArray[np.int32],
) -> pa.Array:
    """Spell each winner as the oldest head that voted for it did."""
    oldest_heads = (votes == winners[:, None]).argmax(axis=1)
    text_indices = pa.array(cells[np.arange(len(winners)), oldest_heads], mask=winners < 0)
    if any(isinstance(label, str) for label in output_labels):
        output_labels = [None if label is None else str(label) for label in output_labels]
    return pa.array(output_labels).take(text_indices)
