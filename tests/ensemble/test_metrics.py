import doctest

import numpy as np
import pytest

from tempreg.certifier import certificates, certify
from tempreg.ensemble import metrics
from tempreg.ensemble.metrics import robust_fractions
from tempreg.errors import InputError
from tempreg.settings.base import TEMPORAL_THREATS
from tests.certifier.samples import generate_votes


@pytest.mark.parametrize("max_tau", [None, 0, 3, 30])
def test_curves_count_correct_and_certified_rows(max_tau):
    rng = np.random.default_rng(0)
    votes = generate_votes(rng, 500, 12, 4)
    result = certify(votes, 4, coverage=2, lag=1)
    truth = np.where(rng.random(500) < 0.9, votes[:, 0], 9)
    fractions = robust_fractions(result, truth, max_tau)
    assert fractions.classes.tolist() == [-1, 0, 1, 2, 3, 9]
    assert fractions.rows.tolist() == [(truth == label).sum() for label in fractions.classes]
    taus = np.arange((result.earliness.max() if max_tau is None else max_tau) + 1)
    is_correct = (result.label == truth) & (truth >= 0)
    for name in TEMPORAL_THREATS:
        is_robust = is_correct[:, None] & (getattr(result, name)[:, None] >= taus)
        assert fractions.overall[name].tolist() == is_robust.mean(axis=0).tolist()
        by_class = [is_robust[truth == label].mean(axis=0).tolist() for label in fractions.classes]
        assert fractions.per_class[name].tolist() == by_class


def test_empty_input_gives_zero_curves():
    fractions = robust_fractions(certify(np.empty((0, 3), int)), [], 1)
    assert fractions.overall["duration"].tolist() == [0, 0]
    assert fractions.per_class["duration"].shape == (0, 2)


@pytest.mark.parametrize("truth", [[0], [0.0, 1.0], ["a", "b"]])
def test_truth_is_an_integer_for_each_row(truth):
    with pytest.raises(InputError, match="each of the 2 rows"):
        robust_fractions(certify([[0], [1]]), truth)


def test_oversized_curve_is_rejected():
    with pytest.raises(InputError, match="Lower max_tau"):
        robust_fractions(certify([[0]], lag=10**9), [0])


@pytest.mark.parametrize("module", [certificates, metrics])
def test_examples_in_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted > failed == 0
