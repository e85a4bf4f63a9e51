import numpy as np
import pytest

from tempreg.heads.linear.head import compute_argmax

pytestmark = pytest.mark.usefixtures("instruction_set")


def run_argmax(counts, weights, inputs, products, offsets):
    lengths = np.linalg.norm(weights.astype(np.float64), axis=1)
    longest = np.maximum.reduceat(lengths, counts.cumsum() - counts)
    return compute_argmax(counts, longest, weights, inputs, products, offsets)


def compute_reference_argmax(counts, weights, inputs, offsets):
    terms = weights.astype(np.float64)[:, None] * inputs
    scores = terms.cumsum(axis=2)[:, :, -1] + offsets
    return [head_scores.argmax(axis=0) for head_scores in np.split(scores, counts.cumsum()[:-1])]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [0, 1, 3, 4, 7, 8, 15, 16, 17, 100])
@pytest.mark.parametrize("by_row", [False, True])
def test_the_order_of_a_products_sums_changes_no_vote(dtype, rows, by_row):
    rng = np.random.default_rng(rows)
    counts = np.array([2, 37, 1, 5], np.int32)
    width = 50
    for scale_factor in (0, np.finfo(dtype).eps, 100 * np.finfo(dtype).eps, 1):
        weights = (rng.normal(size=width) + scale_factor * rng.normal(size=(45, width))).astype(
            dtype
        )
        inputs = rng.normal(size=(rows, width)).astype(dtype)
        offsets = (1 + scale_factor * rng.normal(size=(45, rows if by_row else 1))).astype(dtype)
        expected = compute_reference_argmax(counts, weights, inputs, offsets)
        for order in (rng.permutation(width) for _ in range(3)):
            products = (weights[:, None] * inputs)[:, :, order].cumsum(axis=2)[:, :, -1]
            assert np.array_equal(run_argmax(counts, weights, inputs, products, offsets), expected)


def test_a_product_that_overflows_is_scored_again():
    weights = np.float32([[4, -4], [1, 0], [8, -6]])
    inputs = np.float32([[3e38, 3e38]])
    products = np.float32([[np.inf], [3e38], [np.nan]])
    offsets = np.zeros((3, 1), np.float32)
    assert run_argmax(np.int32([3]), weights, inputs, products, offsets).tolist() == [[2]]


def test_shapes_that_do_not_fit_are_refused():
    weights = np.ones((3, 2))
    inputs = np.ones((5, 2))
    with pytest.raises(ValueError, match="Shape mismatch"):
        run_argmax(np.int32([3]), weights, inputs, np.ones((3, 4)), np.ones((3, 1)))
