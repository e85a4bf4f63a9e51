import threading

import numpy as np
import pytest
import torch

from tempreg.data.features import Features
from tempreg.data.limits import MAX_CLASSES, MAX_SOURCES
from tempreg.ensemble.fitting import fit_head, fit_heads
from tempreg.errors import InputError
from tempreg.heads.linear.design import MAX_CATEGORIES
from tempreg.heads.trees.learner import TreeLearner
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.heads.windows import accuracy, clusters, period_data, table

parametrize_learners = pytest.mark.parametrize("learner", ["lda", "logistic", "adamw"])


def fit_rows(features, labels, sources=None, **options):
    options = {"learner": "lda"} | options
    return fit_head([period_data(features, labels, sources)], Recipe(**options), RuntimeOptions())


@parametrize_learners
def test_learns_embeddings(learner):
    result = fit_rows(*clusters(2000), learner=learner)
    assert result.row_count == 2000
    assert accuracy(result.head, *clusters(seed=1)) > 0.9


@parametrize_learners
def test_weights_do_not_depend_on_threads_or_the_callers_torch_settings(learner):
    data = clusters(600, labels=20, columns=200)
    threads = torch.get_num_threads()
    digests = set()
    try:
        for count, dtype in [(1, torch.float32), (3, torch.float64)]:
            torch.set_num_threads(count)
            torch.set_default_dtype(dtype)
            state = torch.manual_seed(count).get_state()
            digests.add(fit_rows(*data, learner=learner).head.digest)
            assert torch.get_num_threads() == count
            assert torch.equal(torch.get_rng_state(), state)
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(torch.float32)
    assert len(digests) == 1


def test_trees_fit_concurrently_on_gpu_machine(monkeypatch):
    barrier = threading.Barrier(2, timeout=30)
    original_fit = TreeLearner.fit

    def fit_after_barrier(*arguments):
        barrier.wait()
        return original_fit(*arguments)

    monkeypatch.setattr(TreeLearner, "fit", fit_after_barrier)
    monkeypatch.setattr(
        "tempreg.compute.parallel.get_gpu_name", lambda option: option.device != "cpu"
    )
    windows = [[period_data(*clusters(60, seed=seed))] for seed in range(2)]
    assert all(
        result.head
        for result in fit_heads(windows, Recipe(learner="trees"), RuntimeOptions(threads=2))
    )


def test_gpu_out_of_memory_raises_instead_of_abstaining(monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("tempreg.heads.linear.lda.fit", raise_out_of_memory)
    with pytest.raises(InputError, match=r"200 rows\. Run again with --device cpu"):
        fit_rows(*clusters(200))


def test_head_is_independent_of_split_into_periods():
    whole = period_data(*clusters())
    parts = [whole.take(slice(1, None, 2)), whole.take(slice(0)), whole.take(slice(0, None, 2))]
    heads = [fit_head(window, Recipe(), RuntimeOptions()).head for window in ([whole], parts)]
    assert heads[0].digest == heads[1].digest


@pytest.mark.parametrize("learner", ["lda", "logistic"])
def test_units_and_offsets_of_measurements_do_not_matter(learner):
    features, labels = clusters(columns=3)
    numbers = np.round(features.numbers * 8)
    plain = table(numbers)
    rescaled = table(numbers * [2.0**-60, 2.0**70, 256] + [0, 0, 2.0**31])
    scores = [
        fit_rows(x, labels, learner=learner).head.compute_scores(x) for x in (plain, rescaled)
    ]
    np.testing.assert_allclose(*scores, atol=1e-2)


def test_standardizing_tolerates_constant_dimensions():
    features, labels = clusters()
    features.numbers[:, 0] *= 1e-33
    assert accuracy(fit_rows(features, labels, standardize=True).head, features, labels) > 0.9


def test_missing_value_is_imputed_with_window_mean():
    features, labels = clusters(columns=2)
    numbers = features.numbers + 50
    head = fit_rows(table(numbers), labels).head
    missing, mean = head.compute_scores(table([[np.nan, 50], [numbers[:, 0].mean(), 50]]))
    np.testing.assert_allclose(missing, mean, atol=1e-3)


@parametrize_learners
def test_missingness_can_be_learned(learner):
    labels = np.arange(6000) % 2
    features = table(np.where(labels, np.nan, 7.3)[:, None])
    assert accuracy(fit_rows(features, labels, learner=learner).head, features, labels) == 1


def test_equal_values_in_different_columns_are_different_categories():
    categories = np.random.default_rng(0).integers(3, size=(200, 2))
    features = table(categories=categories)
    labels = categories[:, 1]
    head = fit_rows(features, labels).head
    assert accuracy(head, features, labels) == 1
    assert head.vote(table(categories=[[99, 2], [99, 0]])).tolist() == [2, 0]
    assert np.array_equal(head.compute_scores(table(categories=[[98, 99]]))[0], head.bias)


def test_the_vocabulary_is_bounded_and_keeps_the_common_values():
    rows = np.arange(2 * MAX_CATEGORIES + 100)
    features = table(categories=np.stack([rows, rows // 2, rows % 2], axis=1))
    head = fit_rows(features, rows % 2).head
    assert len(head.categories) == MAX_CATEGORIES
    assert accuracy(head, features, rows % 2) == 1


@pytest.mark.parametrize("class_count", [2, 8])
def test_lda_keeps_a_label_with_few_rows_in_many_dimensions(class_count):
    features, labels = clusters(2400, labels=class_count, columns=300, spread=3)
    is_held_out = (labels == 0) & (np.cumsum(labels == 0) > 8)
    head = fit_rows(features.take(~is_held_out), labels[~is_held_out]).head
    assert accuracy(head, features.take(is_held_out), labels[is_held_out]) > 0.5


def test_solver_tolerates_collinear_columns():
    rng = np.random.default_rng(0)
    categories = rng.integers(5, size=(200_000, 1))
    numbers = rng.normal(size=(200_000, 1))
    features = table(numbers * [1, 3, -7], categories.repeat(2, axis=1))
    labels = (numbers + categories > 2)[:, 0].astype(int)
    assert accuracy(fit_rows(features, labels).head, features, labels) > 0.9


def test_balance_helps_a_rare_label():
    features, labels = clusters(3000, labels=2, columns=2, spread=3)
    is_kept = (labels == 0) | (np.arange(3000) % 10 == 0)
    rare = features.take(labels == 1)
    plain, balanced = (
        fit_rows(features.take(is_kept), labels[is_kept], balance=option).head.vote(rare).mean()
        for option in (False, True)
    )
    assert plain < 0.3 < 0.55 < balanced


def make_distinct_features(row_count):
    return Features.from_embeddings(np.arange(row_count, dtype=np.float32)[:, None])


@pytest.mark.parametrize(
    ("features", "labels", "sources", "reason"),
    [
        (make_distinct_features(0), [], None, "no rows"),
        (make_distinct_features(4), [0, 1, 0, 1], None, "fewer than 5 rows"),
        (make_distinct_features(9), [1] * 9, None, "only one label"),
        (
            make_distinct_features(MAX_CLASSES + 1),
            range(MAX_CLASSES + 1),
            None,
            "labels, past the limit",
        ),
        (table(np.ones((8, 2))), [0, 1] * 4, None, "same features"),
        (table(np.full((8, 2), np.nan)), [0, 1] * 4, None, "same features"),
        (table(categories=np.arange(8)[:, None]), [0, 1] * 4, None, "same features"),
    ],
)
def test_abstains_with_a_reason(features, labels, sources, reason):
    result = fit_rows(features, labels, sources)
    assert result.head is None
    assert reason in result.reason


def test_abstains_past_the_limit_on_sources():
    rows = np.arange(MAX_SOURCES + 1)
    assert (
        "sources, past"
        in fit_rows(make_distinct_features(len(rows)), rows % 2, rows, source="vendor").reason
    )


@parametrize_learners
@pytest.mark.parametrize("embedded", [True, False])
@pytest.mark.filterwarnings("error")
def test_extreme_values_give_finite_weights_or_abstention(learner, embedded):
    extremes = np.array([0, 1, np.nan, 1e-45, -1e-30, 1e19, 3e38, -3e38], np.float32)
    rng = np.random.default_rng(0)
    for _ in range(15):
        numbers = rng.choice(rng.choice(extremes, 3), size=(8, 3))
        features = Features.from_embeddings(numbers) if embedded else table(numbers)
        result = fit_rows(features, np.arange(8) % rng.integers(2, 9), learner=learner)
        if result.head is None:
            assert result.reason in ("values too extreme to fit", "the same features in every row")
        else:
            assert all(np.isfinite(array).all() for array in result.head.to_arrays().values())


def test_untrusted_source_does_not_affect_head():
    features, labels = clusters(1500)
    sources = np.arange(1500) % 5
    is_honest = sources > 0
    result = fit_rows(
        features, np.where(is_honest, labels, (labels + 1) % 4), sources, source="vendor"
    )
    assert list(result.dropped) == ["0"]
    assert result.row_count == 1200
    assert result.head.digest == fit_rows(features.take(is_honest), labels[is_honest]).head.digest


def test_abstains_when_all_sources_disagree():
    features, labels = clusters(1200)
    sources = np.arange(1200) % 4
    result = fit_rows(
        features, (labels + sources) % 4, sources, source="vendor", source_filter="pairwise"
    )
    assert (result.head, result.reason, len(result.dropped)) == (None, "no source is trusted", 4)


def test_a_reference_outweighs_a_dishonest_majority():
    features, labels = clusters(1500)
    sources = np.arange(1500) % 3
    data = period_data(features, np.where(sources == 0, labels, (labels + 1) % 4), sources)
    result = fit_head(
        [data], Recipe(source="vendor"), RuntimeOptions(), period_data(*clusters(seed=2))
    )
    assert accuracy(result.head, *clusters(seed=1)) > 0.9


def fit_with_reference(reference, features, labels, sources=None, **options):
    window = [period_data(features, labels, sources)]
    options = {"learner": "lda"} | options
    return fit_head(window, Recipe(**options), RuntimeOptions(), period_data(*reference))


def test_reference_is_trained_on_only_with_option():
    features, labels = clusters(600)
    old = (features.take(labels > 0), labels[labels > 0])
    reference = clusters(100, seed=2)
    assert fit_with_reference(reference, *old).head.digest == fit_rows(*old).head.digest
    result = fit_with_reference(reference, *old, train_on_reference=True)
    assert result.row_count == len(old[1])
    assert accuracy(result.head, *clusters(seed=1)) > 0.95


@pytest.mark.parametrize("learner", ["lda", "logistic"])
def test_head_learns_label_frequencies_of_reference(learner):
    def draw_noise(row_count, share, seed):
        numbers = np.random.default_rng(seed).normal(size=(row_count, 1))
        return table(numbers), (np.arange(row_count) < share * row_count).astype(int)

    reference = draw_noise(1000, 0.8, 0)
    window = draw_noise(3000, 0.1, 1)
    head = fit_with_reference(reference, *window, learner=learner, train_on_reference=True).head
    odds = np.exp(np.diff(head.compute_scores(table([[0]]))).item())
    assert odds / (1 + odds) == pytest.approx(0.79, abs=0.01)


def test_detector_learns_positives_absent_from_reference():
    features, labels = clusters(seed=2)
    reference = features.take(labels > 0), labels[labels > 0]
    head = fit_with_reference(reference, *clusters(), positive="0", train_on_reference=True).head
    assert head.digest != fit_rows(*clusters(), positive="0").head.digest
    assert np.mean(head.vote(features) == (labels == 0)) > 0.95


def test_reference_does_not_prevent_abstention():
    features, labels = clusters()
    result = fit_with_reference(clusters(seed=2), features, labels * 0, train_on_reference=True)
    assert (result.head, result.reason) == (None, "only one label")


@pytest.mark.parametrize(
    ("options", "columns", "learner"),
    [
        ({"features": ["a", "b"]}, 0, "trees"),
        ({}, 128, "trees"),
        ({}, 129, "lda"),
        ({"features": [f"x{n}" for n in range(129)]}, 0, "lda"),
        ({"features": ["a"], "balance": True}, 0, "lda"),
        ({"text": "body"}, 0, "lda"),
        ({"learner": "trees"}, 500, "trees"),
    ],
)
def test_the_default_learner_suits_the_inputs_and_options(options, columns, learner):
    assert Recipe(**options).with_default_learner(columns).learner == learner
