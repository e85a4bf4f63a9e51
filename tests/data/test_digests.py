from hashlib import blake2b

import numpy as np
import pytest

from tempreg.data.digests import digest_contents, digest_texts
from tempreg.data.features import Features

pytestmark = pytest.mark.usefixtures("instruction_set")


def compute_expected_digest(messages):
    return [blake2b(message, digest_size=16).digest() for message in messages]


def test_texts_of_every_length_have_hashlibs_digests():
    lengths = np.random.default_rng(0).permutation(np.arange(1, 402))
    texts = [("ab\0\u00e9"[: 3 + length % 2] * length)[:length] for length in lengths]
    assert digest_texts(texts).tolist() == compute_expected_digest(map(str.encode, texts))
    assert digest_texts(["", "a", ""]).tolist() == [
        bytes(16),
        *compute_expected_digest([b"a"]),
        bytes(16),
    ]
    assert not len(digest_texts([]))


@pytest.mark.parametrize("columns", [1, 31, 32, 33, 64, 9000])
def test_rows_of_numbers_have_hashlibs_digests(columns):
    numbers = np.random.default_rng(0).random((37, columns), np.float32)
    actual = digest_contents(Features.from_embeddings(numbers))
    assert actual.tolist() == compute_expected_digest(row.tobytes() for row in numbers)
