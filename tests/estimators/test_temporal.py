import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_array_equal
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from tempreg.data.period import Period
from tempreg.errors import InputError
from tempreg.estimators.temporal import TemporalAggregationClassifier as Temporal
from tempreg.evaluation.tickets import generate_tickets


def make_stream(period_count=6, row_count=40, seed=0, labels=(2, 10, 33)):
    rng = np.random.default_rng(seed)
    codes = rng.integers(len(labels), size=period_count * row_count)
    X = 3 * np.eye(4)[codes] + rng.normal(size=(len(codes), 4))
    return X, np.array(labels)[codes], np.repeat(np.arange(period_count), row_count)


def get_head_weights(model):
    if model.estimator is None:
        return [slot.head and slot.head.digest for slot in model.ensemble_.slots]
    return [slot.head and slot.head.estimator.coef_.tobytes() for slot in model.ensemble_.slots]


parametrize_estimators = pytest.mark.parametrize(
    "estimator", [None, SGDClassifier(max_iter=5, tol=None)]
)


@parametrize_with_checks([Temporal(size=2), Temporal(GaussianNB(), size=2)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@parametrize_estimators
def test_a_poisoned_period_changes_only_the_heads_that_cover_it(estimator):
    X, y, time = make_stream()
    model = Temporal(estimator, size=6, coverage=2, until=5)
    clean = get_head_weights(model.fit(X, y, time=time))
    before = model.certify(X)
    order = np.random.default_rng(1).permutation(
        np.r_[: len(y), np.flatnonzero(time == 3).repeat(5)]
    )
    model.fit(X[order], np.where(time == 3, y % 7, y)[order], time=time[order])
    assert [a == b for a, b in zip(clean, get_head_weights(model), strict=True)] == [
        1,
        1,
        1,
        0,
        0,
        1,
    ]
    certified = before["certified_periods"] >= 1
    assert certified.mean() > 0.5
    assert_array_equal(model.predict(X)[certified], before["prediction"][certified])


@parametrize_estimators
def test_partial_fit_gives_the_heads_of_one_fit(estimator):
    X, y, time = make_stream(8)
    X = X[time != 6]
    y = y[time != 6]
    time = time[time != 6]
    options = {"size": 4, "coverage": 2, "lag": 1}
    expected = Temporal(estimator, until=7, **options).fit(X, y, time=time)
    incremental = Temporal(estimator, until=4, **options).fit(X, y, time=time)
    incremental.partial_fit(
        X, np.where(time < 5, 2, y), time=time
    )  # rewriting the past does nothing
    assert incremental.unused_rows_ == len(y) - 40
    with pytest.raises(InputError, match="next period is 6"):
        incremental.partial_fit(X, y, time=time)
    incremental.partial_fit(X[:0], y[:0]).partial_fit(X[time == 7], y[time == 7])
    assert get_head_weights(incremental) == get_head_weights(expected)
    assert incremental.certify(X).equals(expected.certify(X))


def test_only_declared_labels_close_label_set():
    X, y, time = make_stream(labels=(0, 1))
    typical = 3 * np.eye(4)[:2]
    open_set = Temporal(size=6, until=5).partial_fit(X, y, classes=[0, 1], time=time)
    closed = Temporal(size=6, until=5, labels=[0, 1]).fit(X, np.r_[9, y[1:]], time=time)
    assert open_set.certify(typical)["certified_earliness"].tolist() == [2, 2]
    assert closed.certify(typical)["certified_earliness"].tolist() == [3, 2]
    assert (closed.classes_.tolist(), closed.unused_rows_) == ([0, 1], 1)


def test_vote_ends_at_last_finished_period_and_archive_requires_until():
    X, y, age = make_stream(4)
    last = Period.last_finished("month", "UTC")
    dates = np.array([str(last - int(months)) for months in age])
    assert Temporal(size=4).fit(X[40:], y[40:], time=dates[40:]).until_ == last
    with pytest.warns(UserWarning, match="most rows are left out"):
        Temporal(size=4).fit(X, y, time=[str(last - 3 - int(months)) for months in age])
    old = pd.to_datetime(["2190-01", *(f"2001-0{months + 1}" for months in age[1:])])
    archive = Temporal(size=4).fit(X, y, time=old)
    assert str(archive.until_) == "2001-04"
    with pytest.raises(InputError, match="until='2001-04'"):
        archive.certify(X)


def test_probabilities_are_shares_of_the_vote_and_agree_in_ties():
    X, y, time = make_stream(2, labels=(2, 10))
    model = Temporal(size=2, until=1).fit(X, np.where(time == 0, y, 12 - y), time=time)
    shares = model.predict_proba(3 * np.eye(4)[:2])
    assert np.allclose(shares, 0.5)
    assert model.classes_[shares.argmax(axis=1)].tolist() == [10, 10]
    assert model.predict(3 * np.eye(4)[:2]).tolist() == [10, 10]


def test_one_period_cannot_respell_a_class():
    X, y, time = make_stream(labels=("ham", "spam"))
    model = Temporal(size=6, until=5).fit(X, np.where(time == 5, np.char.upper(y), y), time=time)
    assert model.classes_.tolist() == ["ham", "spam"]


def test_pipelines_get_raw_texts_or_sparse_rows():
    rows = generate_tickets(3, 100)
    hashed = HashingVectorizer(n_features=512, alternate_sign=False).transform(rows["text"])
    pipeline = make_pipeline(TfidfVectorizer(), MultinomialNB())
    for estimator, X in ((pipeline, list(rows["text"])), (MultinomialNB(), hashed)):
        model = Temporal(estimator, size=3, until="2023-03").fit(X, rows["team"], time=rows["date"])
        assert model.score(X, rows["team"]) > 0.7


def test_built_in_learners_read_texts_and_mixed_columns():
    rows = generate_tickets(2, 60)
    mixed = pd.DataFrame({"n": np.nan, "team": rows["team"].astype("category")}, rows.index)
    for X, text in ((rows, "text"), (mixed, None)):
        model = Temporal(size=2, until="2023-02", text=text).fit(X, rows["team"], time=rows["date"])
        result = pickle.loads(pickle.dumps(model)).certify(X[::-2])
        assert (result["prediction"] == rows["team"][::-2]).mean() > 0.8


def test_failing_clone_abstains_and_global_rng_is_unchanged():
    X, y, time = make_stream(3)
    X[0, 0] = np.inf
    state = np.random.get_state()[1:3]
    model = Temporal(ExtraTreesClassifier(2), size=3, until=2).fit(X, y, time=time)
    assert "infinity" in model.ensemble_.slots[0].reason
    assert len({slot.head.estimator.random_state for slot in model.ensemble_.slots[1:]}) == 2
    assert pickle.dumps(np.random.get_state()[1:3]) == pickle.dumps(state)


def test_time_and_sources_are_routed_as_metadata():
    X, y, time = make_stream(2, 1500, labels=(0, 1))
    sources = np.arange(len(y)) % 5
    search = GridSearchCV(
        make_pipeline(Temporal(size=2, until=1)), {}, cv=[(np.arange(len(y)),) * 2]
    )
    with sklearn.config_context(enable_metadata_routing=True):
        search.fit(X, np.where(sources == 0, 1 - y, y), time=time, sources=sources)
    is_honest = sources > 0
    honest = Temporal(size=2, until=1).fit(
        X[is_honest], y[is_honest], time=time[is_honest], sources=sources[is_honest]
    )
    assert get_head_weights(search.best_estimator_[-1]) == get_head_weights(honest)


@pytest.mark.parametrize(
    ("options", "time", "message"),
    [
        ({"until": 99}, 0, "abstains .no rows"),
        ({"size": 0}, 0, "size"),
        ({"options": {"timezon": "CET"}}, 0, "Did you mean 'timezone'"),
        ({}, "soon", "unreadable time, such as 'soon'"),
    ],
)
def test_invalid_input_error_names_cause(options, time, message):
    X, y, _ = make_stream(1)
    with pytest.raises(InputError, match=message):
        Temporal(**options).fit(X, y, time=[time] * len(y))


def make_frame():
    X, y, time = make_stream(labels=(0, 1))
    return pd.DataFrame(X.round(3), columns=[*"abcd"]).assign(flag=y == 1), y, time


@parametrize_estimators
def test_non_numeric_cell_does_not_change_column_type(estimator):
    X, y, time = make_frame()
    clean = Temporal(estimator, size=6, until=5).fit(X, y, time=time)
    with_text_cell = X.astype({"a": str, "flag": str})
    with_text_cell.loc[len(X) - 1, ["a", "flag"]] = "oops"
    first = Temporal(estimator, size=6, until=5).fit(with_text_cell, y, time=time)
    later = Temporal(estimator, size=6, until=4).fit(X, y, time=time)
    later.partial_fit(with_text_cell[-40:], y[-40:])
    assert get_head_weights(first) == get_head_weights(later)
    assert get_head_weights(first)[:5] == get_head_weights(clean)[:5]
    with pytest.raises(InputError, match=r"'a'.*'3 kWh'"):
        first.predict(X.assign(a="3 kWh"))


def test_text_period_in_numeric_column_raises_unless_type_is_declared():
    X, y, time = make_frame()
    flooded = X.assign(a=X["a"].astype(str).where(time < 5, "oops"))
    with pytest.raises(InputError, match=r"'a' are not numbers in 5.*categorical"):
        Temporal(size=6, until=5).fit(flooded, y, time=time)
    model = Temporal(size=6, until=5, options={"categorical": []})
    assert (
        get_head_weights(model.fit(flooded, y, time=time))[:5]
        == get_head_weights(model.fit(X, y, time))[:5]
    )
    with pytest.raises(InputError, match=r"numbers in 0, .*, but not in 5.*`labels`"):
        model.fit(X, np.r_[y[:-1].astype(str), ["oops"]], time=time)


def test_listed_categories_and_booleans_are_used():
    X, y, time = make_frame()
    codes = pd.DataFrame({"zip": np.where(y, 2, 1 + 2 * (np.arange(len(y)) % 2))})
    for rows, categorical in (
        (codes, ["zip"]),
        (codes.to_numpy(), [0]),
        (X[["flag"]].assign(k="k"), []),
    ):
        model = Temporal(size=6, until=5, options={"categorical": categorical}).fit(
            rows, y, time=time
        )
        assert model.score(rows, y) == 1
    with pytest.raises(InputError, match="Did you mean 'zip'"):
        Temporal(options={"categorical": ["zips"]}).fit(codes, y)


def test_coverage_can_be_given_among_the_options():
    X, y, time = make_stream()
    assert Temporal(until=5, options={"coverage": 3}).fit(X, y, time=time).ensemble_.coverage == 3


@parametrize_estimators
def test_minority_of_later_periods_changes_neither_spelling_nor_type(estimator):
    X, y, time = make_stream(labels=("Ham", "Spam"))
    model = Temporal(estimator, size=6, until=5).fit(X, y, time=time)
    for respelled in (np.char.upper(y), np.char.lower(y), np.char.add(" ", y)):
        assert model.partial_fit(X, respelled).classes_.tolist() == ["Ham", "Spam"]
    X, y, time = make_stream()
    model = Temporal(estimator, size=2, coverage=2, until=2).fit(X, y, time=time)
    model.partial_fit(X, y.astype(float)).partial_fit(X, np.r_[y[2:].astype(str), ["oops", "7"]])
    assert (model.classes_.tolist(), model.unused_rows_) == ([2, 7, 10, 33], 1)
    assert model.predict(X).dtype == y.dtype


def test_disputed_spelling_is_uncertified_until_declared():
    X, y, time = make_stream(labels=("Ham", "Spam"))
    y = np.where(time < 3, np.char.upper(y), y)
    disputed = Temporal(size=6, until=5).fit(X, y, time=time)
    assert disputed.certify(X).certified_periods.max() == 0
    declared = Temporal(size=6, until=5, labels=["Ham", "Spam"]).fit(X, y, time=time)
    assert declared.certify(X).certified_periods.max() == 3


def test_oversized_labels_and_outlier_times_do_not_block_fit():
    X, y, time = make_stream(labels=("ham", "spam"))
    y = y.astype(object)
    y[-2:] = "x" * 2000, "\u01f0" + "\u0958" * 600
    assert Temporal(size=6, until=5).fit(X, y, time=time).unused_rows_ == 1
    for flood in (np.nan, 1e9):
        model = Temporal(size=2, until=1).fit(X, y, time=np.where(time < 2, time, flood))
        assert all(slot.head for slot in model.ensemble_.slots)
