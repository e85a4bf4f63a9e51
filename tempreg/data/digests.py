"""Digests of rows and of ids. They are stored with models, so none of this may change."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

import _tempreg
import numpy as np
from numpy.typing import NDArray

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.features import Features
from tempreg.data.rows import DIGEST
from tempreg.io.cells import format_cell
from tempreg.io.normalization import strip_zero_fraction

NO_ID = np.zeros((), DIGEST)

_SLICE_BYTES = 1 << 20

_EMPTY_TEXT = np.void(blake2b(digest_size=DIGEST.itemsize).digest())


def digest_texts(texts: Iterable[str]) -> NDArray[np.void]:
    """Return the 128-bit BLAKE2b digest of each text, and zeros for ''."""
    digests = _digest_utf8(texts)
    digests[digests == _EMPTY_TEXT] = NO_ID
    return digests


def digest_ids(values: Iterable[object]) -> NDArray[np.void]:
    """Return what `PeriodData.ids` holds for these ids. Case matters; padding and type do not."""
    return digest_texts(strip_zero_fraction(format_cell(value).strip()) for value in values)


def digest_contents(features: Features) -> NDArray[np.void]:
    """Digest each row's inputs, before encoding: its text, its numbers and its categories."""
    fields = [np.asarray(features.numbers, "<f4"), np.asarray(features.categories, "<u8")]
    if features.texts is None:
        return _digest_fields(*fields)
    texts = _digest_utf8(features.texts.tolist())
    is_mixed = any(field.shape[1] for field in fields)
    return _digest_fields(texts[:, None], *fields) if is_mixed else texts


def digest_rows(
    times: NDArray[np.int64],
    labels: CategoricalColumn,
    sources: CategoricalColumn,
    ids: NDArray[np.void],
    contents: NDArray[np.void],
) -> NDArray[np.void]:
    """Digest each row's time, with the digests of its label, source, id and contents."""
    return _digest_fields(
        times.astype("<i8")[:, None],
        digest_texts(labels.names)[labels.codes, None],
        digest_texts(sources.names)[sources.codes, None],
        ids[:, None],
        contents[:, None],
    )


def _digest_fields(*fields: NDArray[Any]) -> NDArray[np.void]:
    """Digest the bytes of each row of the horizontally concatenated `fields`."""
    width = sum(field.shape[1] * field.itemsize for field in fields)
    step = max(1, _SLICE_BYTES // width)
    digests = np.empty(len(fields[0]), DIGEST)
    for start in range(0, len(digests), step):
        rows = slice(start, start + step)
        concatenated = np.hstack([np.ascontiguousarray(f[rows]).view(np.uint8) for f in fields])
        _tempreg.digest_rows(concatenated, digests[rows].view(np.uint8))
    return digests


def _digest_utf8(texts: Iterable[str]) -> NDArray[np.void]:
    messages = tuple(texts)
    digests = np.empty(len(messages), DIGEST)
    _tempreg.digest_texts(messages, digests.view(np.uint8))
    return digests
