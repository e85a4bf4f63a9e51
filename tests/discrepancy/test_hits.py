import numpy as np
import pytest

from tempreg.discrepancy.pairwise.estimates import CANDIDATE_COUNT, MIRRORED_CANDIDATES, count_hits


def draw_scorer(rng, row_count, class_count):
    """Coarse scores, so that ties are common."""
    labels = np.sort(rng.choice(class_count, rng.integers(1, class_count + 1), replace=False))
    return rng.integers(-2, 3, (row_count, len(labels))).astype(np.float32), labels.astype(np.int32)


def run_kernel(scorer, others, truth, strata):
    hits = np.zeros((len(others), CANDIDATE_COUNT, 3), np.int32)
    scores, labels = zip(*others, strict=True)
    widths = np.array([len(scorer_labels) for scorer_labels in labels], np.int32)
    count_hits(*scorer, np.hstack(scores), np.concatenate(labels), widths, truth, strata, hits)
    return hits


def predict_candidates(scorer, other):
    labels = np.union1d(scorer[1], other[1])
    difference = np.zeros((len(scorer[0]), len(labels)))
    difference[:, labels.searchsorted(scorer[1])] += scorer[0]
    difference[:, labels.searchsorted(other[1])] -= other[0]
    candidates = [(difference, labels), (-difference, labels), scorer, other]
    return [column_labels[scores.argmax(axis=1)] for scores, column_labels in candidates]


@pytest.mark.usefixtures("instruction_set")
def test_counts_match_numpy_in_both_directions():
    rng = np.random.default_rng(0)
    for _ in range(60):
        row_count = rng.integers(0, 70)
        class_count = rng.choice([1, 2, 5, 45])
        scorer, *others = (
            draw_scorer(rng, row_count, class_count) for _ in range(rng.integers(2, 7))
        )
        truth, strata = (rng.integers(0, bound, row_count, np.int32) for bound in (class_count, 3))
        expected = [
            [
                np.bincount(strata[predicted == truth], minlength=3)
                for predicted in predict_candidates(scorer, other)
            ]
            for other in others
        ]
        hits = run_kernel(scorer, others, truth, strata)
        np.testing.assert_array_equal(hits, expected)
        mirrored_hits = run_kernel(others[0], [scorer], truth, strata)
        np.testing.assert_array_equal(mirrored_hits[0, MIRRORED_CANDIDATES], hits[0])


@pytest.mark.usefixtures("instruction_set")
def test_nan_never_wins():
    labels = np.arange(2, dtype=np.int32)
    zeros = np.zeros(2, np.int32)
    scorer = np.array([[np.nan, -5], [np.nan, np.nan]], np.float32), labels
    other = np.zeros((2, 2), np.float32), labels
    assert run_kernel(scorer, [other], zeros + 1, zeros)[0, :, 0].tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(("truth", "strata"), [([0], [0]), ([0, 0], [0, 3]), ([0, 0], [0, -1])])
def test_mismatched_shapes_are_rejected(truth, strata):
    scorer = draw_scorer(np.random.default_rng(0), 2, 3)
    with pytest.raises(ValueError, match="Shape mismatch"):
        run_kernel(scorer, [scorer], np.array(truth, np.int32), np.array(strata, np.int32))
