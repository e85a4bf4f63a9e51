"""Custom estimators as heads: which ones work, their row weights, and the rows that they reject."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import loguniform
from sklearn import config_context, ensemble, model_selection, neighbors, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import FeatureAgglomeration, KMeans
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.feature_selection import RFE, RFECV, SelectFromModel, SelectKBest, mutual_info_classif
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.random_projection import SparseRandomProjection
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import all_estimators

from tempreg.ensemble.fitting import fit_head
from tempreg.errors import InputError
from tempreg.heads.custom.estimator import EstimatorHead
from tempreg.heads.custom.row_errors import RetryTimeoutError, limit_retry_time
from tempreg.heads.factory import create_learner
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.heads.windows import period_data, table

pytestmark = pytest.mark.filterwarnings("ignore")
RUNTIME = RuntimeOptions(allow_types=[__name__])
LINEAR = LogisticRegression()
SCALED = make_pipeline(preprocessing.StandardScaler(), LINEAR)
GRID = {"C": [0.1, 1]}


def make_period(row_count=120, class_count=2, *, has_categories=False):
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=row_count)
    numbers = abs(2 * np.eye(3)[labels] + rng.normal(size=(row_count, 3)))
    categories = 10 + rng.integers(4, size=(row_count, 1)) if has_categories else None
    return period_data(table(numbers, categories), labels)


def make_recipe(estimator, data):
    categorical = ["c"] * data.features.categories.shape[1]
    features = ["x", "y", "z", *categorical]
    return Recipe.from_options(
        {"learner": estimator, "features": features, "categorical": categorical}
    )


def fit_estimator(estimator, data, runtime=RUNTIME):
    return fit_head([data], make_recipe(estimator, data), runtime)


def create_classifier(classifier_type):
    parameters = inspect.signature(classifier_type).parameters
    members = [("linear", LINEAR), ("tree", DecisionTreeClassifier())]
    arguments = {"estimator": LINEAR, "estimators": members, "n_estimators": 3, "radius": 9}
    arguments |= {"max_iter": 5, "thresholds": 3}
    return classifier_type(**{name: arguments[name] for name in arguments.keys() & parameters})


def prepend(transformer):
    return make_pipeline(transformer, LINEAR)


def encode_categories(encoder, classifier=LINEAR):
    numeric = make_column_selector(dtype_include=np.number)
    return make_pipeline(
        make_column_transformer((encoder, ["c"]), (preprocessing.StandardScaler(), numeric)),
        classifier,
    )


# These two need a y with several columns.
MULTI_OUTPUT = {"ClassifierChain", "MultiOutputClassifier"}
CLASSIFIERS = {
    name: create_classifier(classifier_type)
    for name, classifier_type in all_estimators("classifier")
    if name not in MULTI_OUTPUT
}
SPLITTERS = [
    model_selection.KFold(2, shuffle=True),
    model_selection.RepeatedStratifiedKFold(n_splits=2, n_repeats=1),
    model_selection.StratifiedShuffleSplit(2),
    model_selection.TimeSeriesSplit(2),
]
TRANSFORMERS = [
    FeatureAgglomeration(),
    IterativeImputer(max_iter=1),
    KMeans(3),
    KNNImputer(),
    Nystroem(n_components=5),
    PCA(2),
    RFE(LINEAR),
    RFECV(LINEAR, cv=2),
    SelectFromModel(LinearSVC()),
    SelectKBest(k=2),
    SelectKBest(mutual_info_classif, k=2),
    SimpleImputer(add_indicator=True),
    SparseRandomProjection(2),
    TruncatedSVD(),
    ensemble.RandomTreesEmbedding(2),
    neighbors.NeighborhoodComponentsAnalysis(max_iter=2),
    preprocessing.FunctionTransformer(np.log1p),
    preprocessing.KBinsDiscretizer(),
    preprocessing.PolynomialFeatures(),
    preprocessing.PowerTransformer(),
    preprocessing.QuantileTransformer(n_quantiles=9),
    preprocessing.SplineTransformer(),
]
COMPOSITES = {
    **{f"{step}": prepend(step) for step in TRANSFORMERS},
    **{type(cv).__name__: model_selection.GridSearchCV(LINEAR, GRID, cv=cv) for cv in SPLITTERS},
    "random search": model_selection.RandomizedSearchCV(LINEAR, GRID, n_iter=2, scoring="f1_macro"),
    "halving search": model_selection.HalvingGridSearchCV(LINEAR, GRID, cv=2),
    "two metrics": model_selection.GridSearchCV(
        LINEAR, GRID, scoring=["f1", "roc_auc"], refit="f1"
    ),
    "isotonic": CalibratedClassifierCV(LinearSVC(), method="isotonic"),
    "temperature": CalibratedClassifierCV(SCALED, method="temperature"),
    "ball tree": neighbors.KNeighborsClassifier(algorithm="ball_tree", p=3),
    "brute force": neighbors.KNeighborsClassifier(algorithm="brute"),
    "sparse SVC": make_pipeline(preprocessing.KBinsDiscretizer(), SVC()),
    "best-first tree": DecisionTreeClassifier(max_leaf_nodes=5, ccp_alpha=0.01),
    "boosted stumps": ensemble.AdaBoostClassifier(n_estimators=3),
    "bagged trees": ensemble.BaggingClassifier(n_estimators=3, max_features=2),
}
QUICK = {"CalibratedClassifierCV", "KNeighborsClassifier", "SVC", "VotingClassifier", "KFold"}


@pytest.mark.parametrize(
    "estimator",
    [
        pytest.param(estimator, id=name, marks=() if name in QUICK else pytest.mark.system)
        for name, estimator in (CLASSIFIERS | COMPOSITES).items()
    ],
)
def test_estimator_needs_no_allow_list_and_refits_to_same_digest(estimator):
    data = make_period()
    first, second = (fit_estimator(estimator, data, RuntimeOptions()) for _ in range(2))
    assert first.reason is None, repr(first.error)
    assert first.head.digest == second.head.digest
    assert (EstimatorHead.stack([first.head]).vote(data.features) >= 0).all()


@pytest.mark.system
@pytest.mark.parametrize(
    "estimator",
    [
        encode_categories(preprocessing.OneHotEncoder(min_frequency=2), SVC()),
        encode_categories(preprocessing.OrdinalEncoder(), CLASSIFIERS["GaussianProcessClassifier"]),
        encode_categories(preprocessing.TargetEncoder(), CLASSIFIERS["GradientBoostingClassifier"]),
        ensemble.HistGradientBoostingClassifier(max_iter=3),
        ensemble.ExtraTreesClassifier(2, categorical_features=["c"]),
        DecisionTreeClassifier(splitter="random", categorical_features=["c"]),
    ],
)
def test_categories_and_three_classes_need_no_allow_list(estimator):
    fit = fit_estimator(
        estimator, make_period(class_count=3, has_categories=True), RuntimeOptions()
    )
    assert fit.reason is None, repr(fit.error)


def test_scipy_distribution_needs_allow_list():
    search = model_selection.RandomizedSearchCV(LINEAR, {"C": loguniform(0.1, 1)}, n_iter=1, cv=2)
    with pytest.raises(InputError, match=r"--allow-types scipy\.stats"):
        fit_estimator(search, make_period())


class TensorClassifier(LogisticRegression):
    """Holds a tensor once it has more than 100 rows."""

    def fit(self, X, y):
        self.table_ = torch.zeros(1) if len(X) > 100 else None
        return super().fit(X, y)


class StatelessClassifier(LogisticRegression):
    def __getstate__(self):
        return self.get_params()


@pytest.mark.parametrize(
    ("estimator", "reason"),
    [
        (TensorClassifier(), "cannot be stored: TensorClassifier holds torch tensors"),
        (
            neighbors.KNeighborsClassifier(
                algorithm="ball_tree", metric="seuclidean", metric_params={"V": np.ones(3)}
            ),
            "--allow-types sklearn.metrics._dist_metrics.SEuclideanDistance64",
        ),
        (StatelessClassifier(), "predicts differently once stored"),
        (LinearRegression(), "predicts none of its own rows"),
    ],
)
def test_head_that_cannot_be_reloaded_abstains(estimator, reason):
    fit = fit_estimator(estimator, make_period())
    assert fit.head is None
    assert reason in fit.reason


def fit_with_weights(estimator, recipe_for=lambda recipe: recipe):
    """Return the share of rows predicted as label 1, which has 100 times the weight."""
    data = make_period()
    learner = create_learner(recipe_for(make_recipe(estimator, data)), RUNTIME)
    head = learner.fit(data, np.where(data.labels.codes == 1, 100.0, 1.0), RUNTIME)
    return head.vote(data.features).mean()


@pytest.mark.parametrize(
    "estimator",
    [
        SCALED,
        make_pipeline(PCA(), SCALED),
        model_selection.GridSearchCV(SCALED, {"logisticregression__C": [1]}, cv=2),
        make_pipeline(PCA(), model_selection.GridSearchCV(LINEAR, {"C": [1]}, cv=2)),
        CalibratedClassifierCV(SCALED, cv=2),
        ensemble.VotingClassifier([("linear", LINEAR)]),
        ensemble.StackingClassifier([("linear", LINEAR)], cv=2),
    ],
)
def test_weights_reach_nested_classifier(estimator, caplog):
    assert fit_with_weights(estimator) > 0.8
    assert not caplog.text


def test_calibrated_pipeline_is_weighted_like_its_bare_classifier():
    data = make_period()
    weights = np.linspace(0.1, 9, len(data))
    scores = [
        create_learner(make_recipe(CalibratedClassifierCV(estimator, cv=2), data), RUNTIME)
        .fit(data, weights, RUNTIME)
        .compute_scores(data.features)
        for estimator in (LINEAR, make_pipeline(LINEAR))
    ]
    np.testing.assert_array_equal(*scores)


def test_weights_reach_pipeline_with_metadata_routing_enabled():
    with config_context(enable_metadata_routing=True):
        assert fit_with_weights(SCALED) > 0.8


def test_format_2_rules_reproduce_unweighted_pipeline():
    assert fit_with_weights(SCALED, Recipe.with_format_2_rules) < 0.6
    assert fit_with_weights(LINEAR, Recipe.with_format_2_rules) > 0.8


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(neighbors.KNeighborsClassifier()),
        ensemble.VotingClassifier([("pipeline", SCALED)]),
        model_selection.GridSearchCV(
            SCALED, {"logisticregression": [neighbors.KNeighborsClassifier()]}, cv=2
        ),
    ],
)
def test_estimator_without_weights_is_reported(estimator, caplog):
    assert fit_with_weights(estimator) < 0.7
    assert caplog.text.count("cannot pass sample_weight") == 1


def test_rejected_rows_cost_no_calls_and_change_no_other_vote(monkeypatch):
    data = make_period(2000, has_categories=True)
    head = fit_estimator(encode_categories(preprocessing.OneHotEncoder()), data).head
    expected_votes = head.vote(data.features)
    numbers = data.features.numbers.copy()
    categories = data.features.categories.copy()
    numbers[0::5, 0] = np.nan
    numbers[1::5, 2] = np.nan
    categories[2::5, 0] = 0
    categories[3::5, 0] = 100 + np.arange(400)
    expected_votes[np.arange(2000) % 5 < 4] = -1
    calls = []
    predict = head.estimator.predict
    monkeypatch.setattr(head.estimator, "predict", lambda X: calls.append(1) or predict(X))
    with limit_retry_time(0):
        votes = EstimatorHead.stack([head]).vote(table(numbers, categories))
    np.testing.assert_array_equal(votes[:, 0], expected_votes)
    assert len(calls) < 20


def test_imputed_rows_keep_their_votes():
    data = make_period()
    head = fit_estimator(prepend(SimpleImputer()), data).head
    numbers = np.where(np.eye(3), np.nan, 1)
    assert (EstimatorHead.stack([head]).vote(table(numbers)) >= 0).all()


@pytest.mark.parametrize("outlier_label", [None, -1])
def test_other_row_errors_are_isolated(outlier_label):
    data = make_period()
    estimator = neighbors.RadiusNeighborsClassifier(outlier_label=outlier_label)
    head = fit_estimator(estimator, data).head
    expected_votes = head.vote(data.features)
    numbers = data.features.numbers.copy()
    numbers[[3, 77]] = 99
    expected_votes[[3, 77]] = -1
    votes = EstimatorHead.stack([head]).vote(replace(data.features, numbers=numbers))
    np.testing.assert_array_equal(votes[:, 0], expected_votes)


def test_retry_timeout_fails_whole_batch_but_never_single_row():
    head = fit_estimator(neighbors.RadiusNeighborsClassifier(), make_period()).head
    voters = EstimatorHead.stack([head])
    with limit_retry_time(0):
        assert voters.vote(table([[99, 99, 99]])).tolist() == [[-1]]
        with pytest.raises(RetryTimeoutError, match="too many of these rows"):
            voters.vote(table([[99, 99, 99], [1, 1, 1]]))
