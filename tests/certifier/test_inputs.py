"""Certificates are independent of dtype and memory layout, and errors locate invalid votes."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from tempreg.certifier import certify, could_change, explain
from tempreg.errors import InputError
from tests.certifier.samples import generate_votes, list_rows

INTEGER_DTYPES = [np.dtype(f"{code}{size}") for code in "iu" for size in (1, 2, 4, 8)]
VOTES = generate_votes(np.random.default_rng(0), 150, 19, 7)


def copy_unaligned(votes):
    return np.frombuffer(b"\0" + votes.tobytes(), votes.dtype, offset=1).reshape(votes.shape)


MEMORY_LAYOUTS = {
    "row-major": np.ascontiguousarray,
    "column-major": np.asfortranarray,
    "strided rows": lambda votes: votes.repeat(2, axis=0)[::2],
    "strided heads": lambda votes: votes.repeat(3, axis=1)[:, ::3],
    "column-major, strided": lambda votes: np.asfortranarray(votes.repeat(2, axis=0))[::2],
    "reversed": lambda votes: votes[::-1, ::-1].copy()[::-1, ::-1],
    "reversed heads": lambda votes: votes[:, ::-1].copy()[:, ::-1],
    "unaligned and read-only": copy_unaligned,
    "byte-swapped": lambda votes: votes.astype(votes.dtype.newbyteorder()),
}


@pytest.mark.parametrize("memory_layout", MEMORY_LAYOUTS)
def test_certificates_are_independent_of_dtype_and_strides(memory_layout, instruction_set):
    for dtype in INTEGER_DTYPES:
        votes = VOTES if dtype.kind == "i" else abs(VOTES)
        # The largest scale that the type holds also selects wider lanes.
        for scale in [1, min(np.iinfo(dtype).max, 2**31 - 1) // 6]:
            scaled = np.where(votes > 0, votes * scale, votes)
            converted = MEMORY_LAYOUTS[memory_layout](scaled.astype(dtype))
            assert list_rows(certify(converted, coverage=2)) == list_rows(
                certify(scaled, coverage=2)
            )


@pytest.mark.parametrize("order", ["C", "F"])
def test_out_of_range_vote_is_located_in_every_dtype(order, instruction_set):
    for dtype in INTEGER_DTYPES:
        limits = np.iinfo(dtype)
        invalid_votes = {7, -2, limits.min, limits.max, 256, 2**16, 2**32, 2**32 - 1, -257}
        for vote in [
            vote for vote in invalid_votes if limits.min <= vote <= limits.max and vote != 0
        ]:
            votes = abs(VOTES).astype(dtype, order=order)
            votes[131, 18] = votes[140, 0] = vote
            with pytest.raises(InputError, match=f"row 131, head 18 is {vote}. .* 0 to 6,"):
                certify(votes, 7)


def test_undeclared_label_must_fit_int32():
    with pytest.raises(InputError, match="row 0, head 1 is 2147483648"):
        could_change([[0, 2**31]], [False, True])


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        pd.DataFrame,
        np.ma.array,
        lambda votes: votes.astype(object),
        lambda votes: pd.DataFrame(votes, index=-np.arange(len(votes))).astype({0: "int8"}),
        lambda votes: pd.DataFrame(votes).astype("Int16"),
        lambda votes: pd.DataFrame(votes).astype("int32[pyarrow]"),
        lambda votes: pd.DataFrame(votes).astype("category"),
    ],
)
def test_containers_match_array(convert):
    assert list_rows(certify(convert(VOTES), 7)) == list_rows(certify(VOTES, 7))


def test_tensor_matches_array():
    torch = pytest.importorskip("torch")
    assert list_rows(certify(torch.from_numpy(VOTES), 7)) == list_rows(certify(VOTES, 7))
    with pytest.raises(InputError, match="cannot be converted to an array"):
        certify(torch.zeros((2, 3), dtype=torch.int64, device="meta"))


def test_booleans_are_two_labels():
    assert list_rows(certify(VOTES > 2, 2)) == list_rows(certify(1 * (VOTES > 2), 2))


def test_broadcast_row_matches_single_row():
    assert set(list_rows(certify(np.broadcast_to(VOTES[3], (99, 19))))) == {
        *list_rows(certify(VOTES[3:4]))
    }


@pytest.mark.parametrize("container", ["mapped", "swapped", "frame"])
def test_large_inputs_are_not_copied_whole(container, tmp_path):
    votes = np.tile(VOTES.astype(np.int16), (300, 20))
    if container == "mapped":
        np.save(tmp_path / "votes.npy", votes)
        converted = np.load(tmp_path / "votes.npy", mmap_mode="r")
    elif container == "swapped":
        converted = votes.astype(votes.dtype.newbyteorder())
    else:
        converted = pd.DataFrame(votes, copy=False).astype({0: np.int8})
    tracemalloc.start()
    certificates = certify(converted, 7)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < votes.nbytes / 2
    assert list_rows(certificates) == list_rows(certify(votes[:150], 7)) * 300


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_releasing_mapped_pages_preserves_writes(mode, tmp_path, monkeypatch):
    monkeypatch.setattr("tempreg.certifier.matrix._MAPPED_BYTES", 1000)
    np.save(tmp_path / "votes.npy", np.zeros_like(VOTES))
    mapped = np.load(tmp_path / "votes.npy", mmap_mode=mode)
    mapped[:] = VOTES
    assert list_rows(certify(mapped[5:])) == list_rows(certify(VOTES[5:]))
    assert (mapped == VOTES).all()


def test_errors_count_rows_across_blocks():
    votes = np.zeros((3000, 1000), ">i2")
    votes[2500, 3] = -5
    with pytest.raises(InputError, match="row 2500, head 3 is -5"):
        certify(votes)


@pytest.mark.parametrize(
    "empty", [np.empty((0, 4), np.int8), np.empty((0, 4)), pd.DataFrame(columns=[*"abcd"])]
)
def test_zero_rows_give_empty_outputs(empty):
    assert [(column.shape, column.dtype) for column in certify(empty)] == [((0,), np.int32)] * 4
    assert could_change(empty, [True] * 4).shape == (0,)


@pytest.mark.parametrize(
    ("votes", "message"),
    [
        ([[0, 1], [2, 0.5]], "row 1, head 1 is 0.5, in a matrix of float64"),
        ([[0, np.nan]], "row 0, head 1 is nan"),
        ([[0, np.inf]], "row 0, head 1 is inf"),
        ([[1.0, 1.0]], "row 0, head 0 is 1.0"),
        ([[0, 1], [None, 1]], "row 1, head 0 is None"),
        ([[0, 10**30]], "row 0, head 1 is 1000000"),
        ([["cat"]], "row 0, head 0 is 'cat'"),
        ([[1j]], "row 0, head 0 is 1j"),
        (pd.DataFrame({"a": [0, 1], "b": [1, None]}, dtype="Int8"), "row 1, head 1 is nan"),
        (np.ma.masked_equal([[0, 1]], 1), "masked"),
        ([[0, 1], [0]], "cannot be converted to an array"),
        ([0, 1], r"shape \(2,\)"),
        (None, r"shape \(\)"),
        (pd.Series([0, 1]), r"shape \(2,\)"),
        (np.zeros((2, 2, 2), int), r"shape \(2, 2, 2\)"),
        (np.zeros((2, 0), int), "from 1 to 65,535"),
        (np.zeros((1, 65536), int), "from 1 to 65,535"),
    ],
)
def test_invalid_votes_are_rejected(votes, message):
    with pytest.raises(InputError, match=message):
        certify(votes)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("n_classes", 1),
        ("n_classes", 0),
        ("n_classes", 2**31),
        ("n_classes", 2.0),
        ("coverage", 0),
        ("coverage", "3"),
        ("lag", -1),
        ("lag", 2**31),
        ("threads", 0),
    ],
)
def test_invalid_options_are_rejected(option, value):
    with pytest.raises(InputError, match=f"{option} is {value!r}. Give an integer"):
        certify([[0, 0]], **{option: value})


@pytest.mark.parametrize("lost", [[0, 1], [True], [[True, False]]])
def test_lost_must_be_boolean_mask(lost):
    with pytest.raises(InputError, match="True or False for each of the 2 heads"):
        could_change([[0, 0]], lost)


def test_explain_rejects_matrix():
    with pytest.raises(InputError, match="one row"):
        explain([[0, 0]])
