import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import KFold, cross_validate
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from tempreg.errors import InputError
from tempreg.estimators.trusted import TrustedSourcesClassifier
from tests.discrepancy.populations import draw_rows


def make_vendor_rows(shifts, input_type="embeddings", row_count=400):
    features, truth = draw_rows(np.random.default_rng(0), row_count * len(shifts), input_type)
    X = features.numbers
    if input_type == "table":
        X = pd.DataFrame(X, columns=list("abcd")).assign(hint=features.categories[:, 0].astype(str))
    sources = np.repeat(list("vwxyz"[: len(shifts)]), row_count)
    return X, (truth + np.repeat(shifts, row_count)) % 4, sources, truth


@pytest.mark.filterwarnings("ignore:fit got no")
def test_scikit_learn_conventions():
    check_estimator(TrustedSourcesClassifier(threads=1), on_skip=None)


@pytest.mark.parametrize("input_type", ["embeddings", "table"])
def test_estimator_is_fitted_to_trusted_sources_only(input_type):
    X, y, sources, truth = make_vendor_rows([0, 1, 0, 1, 0], input_type)
    model = TrustedSourcesClassifier().fit(X, y, sources=sources)
    assert model.trusted_.to_dict() == {"v": True, "w": False, "x": True, "y": False, "z": True}
    assert model.scores_["w"] > 0.5 > model.scores_["v"]
    assert list(model.reasons_) == ["w", "y"]
    assert model.score(X, truth) > 0.8


def test_sources_are_routed_through_a_pipeline_and_cross_validation():
    X, y, sources, _ = make_vendor_rows([0, 0, 0, 1])
    pipeline = make_pipeline(StandardScaler(), TrustedSourcesClassifier(KNeighborsClassifier()))
    with config_context(enable_metadata_routing=True):
        folds = KFold(2, shuffle=True, random_state=0)
        runs = cross_validate(
            pipeline, X, y, cv=folds, params={"sources": sources}, return_estimator=True
        )
    for fitted in runs["estimator"]:
        assert fitted[-1].trusted_.tolist() == [True, True, True, False]
        assert not hasattr(fitted[-1], "decision_function")


@pytest.mark.filterwarnings("ignore:The source filter left out most")
def test_reference_weights_or_subsamples_rows():
    X, y, sources, truth = make_vendor_rows([0, 0, 1, 1, 1])
    reference = X[-300:], truth[-300:]
    weighted = TrustedSourcesClassifier(DummyClassifier()).fit(X, y, sources, reference)
    assert weighted.trusted_.tolist() == [True, True, False, False, False]
    shares = np.bincount(y, weighted.weights_[sources])
    np.testing.assert_allclose(weighted.estimator_.class_prior_, shares / shares.sum())

    subsampled = TrustedSourcesClassifier(KNeighborsClassifier()).fit(X, y, sources, reference)
    assert subsampled.estimator_.n_samples_fit_ == np.ceil(400 * subsampled.weights_).sum() < 800


def test_dropping_most_rows_warns():
    X, y, sources, truth = make_vendor_rows([0, 1, 1])
    with pytest.warns(UserWarning, match="left out most of the rows: 800 of 1,200"):
        TrustedSourcesClassifier(DummyClassifier()).fit(X, y, sources, (X[:400], truth[:400]))


def test_no_trusted_source_raises_and_missing_sources_warn():
    X, y, sources, _ = make_vendor_rows([0, 1, 2, 3])
    with pytest.raises(InputError, match=r"no trusted majority.*reference"):
        TrustedSourcesClassifier(source_filter="pairwise").fit(X, y, sources=sources)
    undecided = TrustedSourcesClassifier().fit(X, y, sources=sources)
    assert undecided.trusted_.all()
    assert "all sources are kept" in undecided.note_
    with pytest.warns(UserWarning, match="no row is left out"):
        TrustedSourcesClassifier().fit(X, y)
