import numpy as np
import pytest
from safetensors.numpy import load, save
from threadpoolctl import threadpool_limits

from tempreg.data.features import Features
from tempreg.ensemble.fitting import fit_head
from tempreg.errors import InputError
from tempreg.heads.base import compute_votes
from tempreg.heads.linear.head import LinearHead, LinearHeadBatch
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.heads.windows import clusters, period_data, table


def make_head(features, labels):
    return fit_head([period_data(features, labels)], Recipe(learner="lda"), RuntimeOptions()).head


def make_mixed_features():
    features, labels = clusters(columns=3)
    numbers = np.where(features.numbers > 2, np.nan, features.numbers)
    return table(numbers, labels[:, None] // 2), labels


def test_stored_array_format_is_stable():
    arrays = {
        "weights": np.array([[1.0, 0], [0, 10]]),
        "bias": np.array([0.5, 0]),
        "categories": np.array([7, 7 + 0x9E3779B97F4A7C15], np.uint64),
        "category_weights": np.array([[100.0, 0], [0, 1000]]),
    }
    head = LinearHead.from_arrays(["a", "b"], ["A", "B"], arrays)
    rows = table([[2], [np.nan], [0]], [[7, 1], [1, 1], [1, 7]])
    assert head.compute_scores(rows).tolist() == [[102.5, 0], [0.5, 10], [0.5, 1000]]


@pytest.mark.parametrize("make", [clusters, make_mixed_features])
def test_survives_storage_bit_for_bit(make):
    features, labels = make()
    head = make_head(features, labels)
    loaded = LinearHead.from_arrays(head.labels, head.spellings, load(save(head.to_arrays())))
    assert loaded.digest == head.digest
    assert np.array_equal(loaded.compute_scores(features), head.compute_scores(features))


def test_the_digest_covers_labels_and_every_array():
    head = make_head(*make_mixed_features())
    arrays = head.to_arrays()
    variants = [(head.labels, arrays), (head.labels[::-1], arrays)]
    variants += [(head.labels, arrays | {name: array + 1}) for name, array in arrays.items()]
    digests = {LinearHead.from_arrays(labels, labels, held).digest for labels, held in variants}
    assert len(digests) == len(variants)


def test_votes_do_not_depend_on_other_heads_rows_or_threads_even_in_near_ties():
    rng = np.random.default_rng(0)
    weights = (rng.normal(size=(384, 1)) + 1e-7 * rng.normal(size=(384, 30))).astype(np.float32)
    labels = tuple(map(str, range(30)))
    head = LinearHead(labels, labels, weights, weights[0] * 0, np.empty(0, np.uint64), weights[:0])
    other = make_head(*clusters(labels=37, columns=384))
    features, _ = clusters(3000, columns=384)
    with threadpool_limits(1):
        alone = head.vote(features)
    with threadpool_limits(2):
        assert np.array_equal(compute_votes([other, head, other], features)[:, 1], alone)
    assert [head.vote(features.take(slice(i, i + 1)))[0] for i in range(50)] == list(alone[:50])
    exact = features.numbers.astype(np.longdouble) @ weights.astype(np.longdouble)
    assert np.array_equal(alone, exact.argmax(axis=1))


def test_heads_with_and_without_categories_vote_together_as_alone():
    features, labels = make_mixed_features()
    unique = table(features.numbers, np.arange(len(labels))[:, None])
    heads = [
        make_head(unique, labels),
        make_head(features, labels % 3),
        make_head(features, labels),
    ]
    assert [len(head.categories) for head in heads] == [0, 2, 2]
    alone = [head.compute_scores(features).argmax(axis=1) for head in heads]
    assert np.array_equal(compute_votes(heads, features).T, alone)


def test_votes_are_independent_of_block_size():
    head = make_head(*clusters())
    features, _ = clusters(100_000)
    assert np.array_equal(head.vote(features), head.compute_scores(features).argmax(axis=1))
    assert compute_votes([head, head], features.take(slice(0))).shape == (0, 2)
    assert compute_votes([], features).shape == (len(features), 0)


@pytest.mark.filterwarnings("error")
def test_any_row_gets_a_vote_and_disturbs_no_other():
    features, labels = clusters()
    head = make_head(features, labels)
    numbers = features.numbers.copy()
    numbers[0] = np.nan
    numbers[1] = 3e38
    votes = head.vote(Features.from_embeddings(numbers))
    assert votes[0] == head.bias.argmax()
    assert np.array_equal(votes[2:], head.vote(features)[2:])


def test_embeddings_of_another_width_are_refused():
    with pytest.raises(InputError, match="same encoder"):
        make_head(*clusters()).vote(clusters(columns=5)[0])


def test_the_gpus_product_gives_the_same_votes_even_in_near_ties(monkeypatch):
    """It runs on the CPU where there is no GPU."""
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((64, 1)) + 1e-6 * rng.standard_normal((64, 3))
    none = np.empty(0, np.uint64), np.empty((0, 3), np.float32)
    head = LinearHead(
        ("a", "b", "c"), ("a", "b", "c"), np.float32(weights), np.zeros(3, np.float32), *none
    )
    rows = Features.from_embeddings(rng.standard_normal((500, 64), np.float32))
    monkeypatch.setattr("tempreg.heads.linear.head.get_gpu_name", lambda _: "any")
    panel = LinearHeadBatch([head], RuntimeOptions())
    assert np.array_equal(panel.vote(rows), LinearHeadBatch([head]).vote(rows))
    assert panel._gpu_multiplier is not None
