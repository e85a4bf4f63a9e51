import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from tempreg.certifier import trust_set
from tempreg.discrepancy.pairwise import estimates, scorers
from tempreg.discrepancy.sample import Sample
from tempreg.errors import InputError
from tempreg.estimators.discrepancy_matrix import discrepancy_matrix
from tests.discrepancy.populations import draw_rows


def make_arrays(sizes=(300, 120, 700, 300), seed=0):
    """Return X, y and sources. The last source has shifted labels."""
    features, y = draw_rows(np.random.default_rng(seed), sum(sizes))
    sources = np.repeat([2, 10, 1, 30], sizes)
    return features.numbers, np.where(sources == 30, (y + 1) % 4, y), sources


def test_matrix_is_sorted_by_source_and_independent_of_row_order():
    X, y, sources = make_arrays()
    distances, thresholds = discrepancy_matrix(X, y, sources, return_thresholds=True)
    assert distances.index.tolist() == distances.columns.tolist() == [1, 2, 10, 30]
    assert thresholds.loc[1, 10] == pytest.approx(0.05 + 3 * np.sqrt(0.25 / 700 + 0.25 / 120))
    assert trust_set(distances, thresholds).tolist() == [True, True, True, False]
    order = np.random.default_rng(0).permutation(len(y))
    pd.testing.assert_frame_equal(discrepancy_matrix(X[order], y[order], sources[order]), distances)


@pytest.mark.parametrize("compare", ["joint", "matched"])
@pytest.mark.parametrize("min_torch_operations", [0, np.inf], ids=["torch", "numpy"])
def test_cross_fitting_agrees_with_its_definition(compare, min_torch_operations, monkeypatch):
    monkeypatch.setattr(estimates, "MIN_TORCH_OPERATIONS", min_torch_operations)
    monkeypatch.setattr(estimates, "BLOCK_ROWS", 100)
    monkeypatch.setattr(scorers, "MAX_BATCH_COLUMNS", 6)
    X, y, sources = make_arrays()
    actual = discrepancy_matrix(X, y, sources, embeddings=True, compare=compare)

    def fit_and_score(rows):
        weights = 1 / np.bincount(y[rows])[y[rows]] if compare == "matched" else None
        centre = np.average(X[rows].astype(float), axis=0, weights=weights)
        length = np.average(((X[rows] - centre) ** 2).sum(axis=1), weights=weights)
        weights = None if weights is None else weights / weights.mean()
        return Ridge(3 * length).fit(X[rows], np.eye(4)[y[rows]], weights).predict(X)

    sample = Sample.from_features(
        draw_rows(np.random.default_rng(0), len(y))[0], y.astype(np.int32)
    )
    first = np.isin(np.arange(len(y)), sample.split_folds()[0])
    strata = y if compare == "matched" else np.zeros_like(y)
    for pair in [(1, 2), (10, 30), (1, 30)]:
        members = [sources == source for source in pair]
        a, b = (
            np.where(first[:, None], fit_and_score(m & ~first), fit_and_score(m & first))
            for m in members
        )
        n_a, n_b = (np.bincount(strata[m]) for m in members)
        stratum_weights = n_a * n_b / (n_a + n_b)
        signed_weights = (
            members[0] * (stratum_weights / n_a)[strata]
            - members[1] * (stratum_weights / n_b)[strata]
        ) / stratum_weights.sum()
        gaps = [
            abs(signed_weights @ (scores.argmax(axis=1) == y)) for scores in (a - b, b - a, a, b)
        ]
        assert actual.loc[pair] == pytest.approx(max(gaps), abs=1e-9)


def test_flip_and_fit_agrees_with_exhaustive_search_in_one_dimension():
    rng = np.random.default_rng(1)
    for _ in range(40):
        sizes = rng.integers(5, 30, 2)
        sources = np.repeat([0, 1], sizes)
        x = rng.normal(size=sizes.sum()).round(1)
        y = (x + rng.normal(size=len(x)) > sources * rng.normal()).astype(int)
        rules = [(x > cut) ^ flip for cut in [-np.inf, *x] for flip in (False, True)]
        errors = [[(rule != y)[sources == s].mean() for s in (0, 1)] for rule in rules]
        actual = discrepancy_matrix(x[:, None], y, sources, discrepancy="flip")
        assert actual.loc[0, 1] == pytest.approx(np.abs(np.diff(errors)).max())


def test_flip_and_fit_handles_more_than_two_labels():
    distances = discrepancy_matrix(*make_arrays((2000,) * 4), discrepancy="flip")
    assert distances.loc[1, 2] < 0.1 < 0.9 < distances.loc[1, 30]


@pytest.mark.parametrize("offset", [0, 1e7])
def test_distances_are_invariant_to_column_scale(offset, monkeypatch):
    X, y, sources = make_arrays()
    X = np.round(X * 10)
    plain = discrepancy_matrix(X, y, sources)
    monkeypatch.setattr(estimates, "MIN_TORCH_OPERATIONS", 0)
    rescaled = (X + offset) * 2.0 ** np.arange(-24, 24, 2)
    # Other bits make other folds, so the estimate moves by its sampling noise.
    np.testing.assert_allclose(discrepancy_matrix(rescaled, y, sources), plain, atol=0.12)


def test_sources_of_the_wrong_length_and_unknown_options_are_refused():
    X, y, sources = make_arrays()
    with pytest.raises(InputError, match="one source for each of the 1,420 rows"):
        discrepancy_matrix(X, y, sources[1:])
    with pytest.raises(InputError, match="Did you mean 'compare'"):
        discrepancy_matrix(X, y, sources, compar="matched")
