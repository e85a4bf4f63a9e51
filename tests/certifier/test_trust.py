import numpy as np
import pytest

from tempreg.certifier import certify, source_scores, trust_set
from tempreg.errors import InputError
from tests.certifier.samples import generate_distances, mark_near


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("source_count", [0, 1, 2, 3, 4, 63, 64, 65, 512, 513, 700])
def test_trust_set_and_scores_match_definitions(source_count, dtype):
    rng = np.random.default_rng(source_count)
    distances = generate_distances(rng, source_count).round(2).astype(dtype)
    distances[distances > 9] = np.inf
    np.fill_diagonal(distances, np.nan)
    threshold_matrices = [generate_distances(rng, source_count), distances + 0.01]
    for threshold in [0.3, 0.7, np.float64(0.7), np.inf, *threshold_matrices]:
        expected = mark_near(distances, threshold).sum(axis=1) >= source_count // 2
        assert trust_set(distances, threshold).tolist() == expected.tolist()
        assert (
            trust_set(distances.repeat(2, axis=1)[:, ::2].T, threshold, threads=1).tolist()
            == expected.tolist()
        )
    if source_count > 1:
        assert (
            source_scores(distances).tolist()
            == np.sort(distances)[:, source_count // 2 - 1].tolist()
        )
        assert ((source_scores(distances) < 0.25) == trust_set(distances, 0.25)).all()


def test_single_source_is_trusted():
    assert (trust_set([[5]], 0).tolist(), source_scores([[5]]).tolist()) == ([True], [0])


def test_threshold_is_strict_in_dtype_of_distances():
    distances = np.full((2, 2), 0.7, np.float32)
    assert not trust_set(distances, 0.7).any()
    assert trust_set(distances, 0.70001).all()


@pytest.mark.parametrize(("i", "j"), [(0, 1), (1, 0), (64, 63), (2, 599), (599, 598)])
def test_invalid_entries_are_located(i, j):
    valid = np.ones((600, 600))
    invalid = np.ones((600, 600), np.float32)
    calls_by_name = {
        "distance": [
            lambda: trust_set(invalid, 1),
            lambda: source_scores(invalid),
            lambda: certify([[0] * 600], distances=invalid, threshold=valid),
        ],
        "threshold": [lambda: trust_set(valid, invalid)],
    }
    for value, message in [(np.nan, rf"\[{i}, {j}\] is NaN"), (2, rf".*\[{i}, {j}\].*symmetric")]:
        invalid[i, j] = value
        for name, calls in calls_by_name.items():
            for call in calls:
                with pytest.raises(InputError, match=f"The {name} at {message}"):
                    call()


@pytest.mark.parametrize(
    ("distances", "threshold", "message"),
    [
        (np.zeros((2, 3)), 1, "square"),
        (np.zeros(2), 1, "square"),
        (np.zeros((3, 3)), 1, "there are 2 heads"),
        (np.zeros((2, 2)), np.zeros(2), r"threshold has shape \(2,\)"),
        (np.zeros((2, 2)), np.nan, "threshold is NaN"),
        (np.zeros((2, 2)), "0.3", "real numbers"),
        (np.zeros((2, 2), complex), 1, "real numbers"),
        (np.zeros((2, 2)), None, "both or neither"),
        (None, 1, "both or neither"),
    ],
)
def test_invalid_filters_are_rejected(distances, threshold, message):
    with pytest.raises(InputError, match=message):
        certify([[0, 0]], distances=distances, threshold=threshold)
