import numpy as np
import pytest
from scipy.special import ndtr

from tempreg.encoders.native_backend import WIDTH_UNIT, IntegerLinear, add_and_normalize, attend

pytestmark = pytest.mark.usefixtures("instruction_set")

LENGTHS = np.array([1, 7, 8, 9, 16, 17, 40, 2], np.int32)


def to_bfloat16_bits(values, half):
    values = values.astype(np.float32)
    return (values.view(np.uint32) >> 16).astype(np.uint16) if half else values


def from_bfloat16_bits(values):
    return (values.astype(np.uint32) << 16).view(np.float32) if values.itemsize == 2 else values


def plain_attention(text, heads, bias):
    query, key, value = (
        from_bfloat16_bits(text).astype(float).reshape(len(text), 3, heads, -1).swapaxes(0, 1)
    )
    scores = np.einsum("qhd,khd->hqk", query, key) / np.sqrt(key.shape[-1])
    if bias is not None:
        positions = np.arange(len(text))
        scores += bias[:, bias.shape[1] // 2 + positions[:, None] - positions]
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    weights /= weights.sum(axis=2, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, value).reshape(len(text), -1)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(("heads", "width", "scale_factor"), [(1, 16, 1), (3, 32, 1), (2, 64, 8)])
@pytest.mark.parametrize("biased", [False, True])
def test_attention_is_correct_and_independent_of_batch(half, heads, width, scale_factor, biased):
    rng = np.random.default_rng(0)
    projected = to_bfloat16_bits(
        rng.normal(0, scale_factor, (LENGTHS.sum(), 3 * heads * width)), half
    )
    distances = 2 * (LENGTHS.max() + WIDTH_UNIT)
    bias = rng.normal(size=(heads, distances)).astype(np.float32) if biased else None
    cuts = np.cumsum(LENGTHS)[:-1]
    mixed = np.split(attend(projected, LENGTHS, heads, bias), cuts)
    for text, result in zip(np.split(projected, cuts), mixed, strict=True):
        expected = plain_attention(text, heads, bias)
        np.testing.assert_allclose(
            from_bfloat16_bits(result), expected, rtol=2**-8 * half, atol=1e-4 * scale_factor
        )
        np.testing.assert_array_equal(attend(text, [len(text)], heads, bias), result)


@pytest.mark.parametrize("half", [False, True])
def test_the_sum_is_normalized_into_both_arrays(half):
    rng = np.random.default_rng(0)
    states = rng.normal(100, 1, (5, 48)).astype(np.float32)
    update = to_bfloat16_bits(rng.normal(size=(5, 48)), half)
    scale, shift = rng.normal(size=(2, 48)).astype(np.float32)
    sums = states.astype(float) + from_bfloat16_bits(update)
    deviation = np.sqrt(sums.var(axis=1, keepdims=True) + 0.5)
    expected = (sums - sums.mean(axis=1, keepdims=True)) / deviation * scale + shift
    add_and_normalize(states, update, scale, shift, 0.5)
    np.testing.assert_allclose(states, expected, atol=1e-4)
    np.testing.assert_allclose(from_bfloat16_bits(update), states, rtol=2**-8 * half)


@pytest.mark.parametrize(
    ("lengths", "heads", "bias"),
    [([3], 1, []), ([5], 1, []), ([5, -1], 1, []), ([4], 2, []), ([4], 1, np.zeros((1, 39)))],
)
def test_shapes_that_do_not_fit_are_refused(lengths, heads, bias):
    with pytest.raises(ValueError, match="Shape mismatch"):
        attend(np.zeros((4, 48), np.float32), lengths, heads, bias)


@pytest.mark.parametrize(("inputs", "outputs"), [(16, 16), (48, 80), (1536, 32)])
def test_integer_products_are_accurate_and_independent_of_batch(inputs, outputs):
    rng = np.random.default_rng(0)
    weight = rng.standard_t(2, (outputs, inputs)).astype(np.float32)
    values = rng.standard_t(2, (61, inputs)) * 10.0 ** rng.integers(-9, 9, (61, 1))
    values = values.astype(np.float32)
    layer = IntegerLinear(weight, np.zeros(outputs))
    results = layer(values)
    lengths = np.outer(np.linalg.norm(values, axis=1), np.linalg.norm(weight, axis=1))
    assert (abs(results - values.astype(float) @ weight.T) < 1e-4 * lengths).all()
    for count in range(14):
        np.testing.assert_array_equal(layer(values[40 : 40 + count]), results[40 : 40 + count])


def test_no_sum_of_integers_overflows_however_the_rows_align():
    rows = np.array([np.ones(4096), -np.ones(4096), np.eye(1, 4096)[0], np.zeros(4096)], np.float32)
    weight = rows.repeat(4, axis=0)
    results = IntegerLinear(weight, np.full(16, 7))(np.vstack([rows, rows * 1e-25]))
    np.testing.assert_allclose(results[:4], rows @ weight.T + 7, rtol=1e-5)
    np.testing.assert_array_equal(results[4:], 7)


@pytest.mark.parametrize("value", [np.nan, np.inf, -3e38])
@pytest.mark.parametrize("gelu", [False, True])
def test_out_of_range_row_affects_no_other_row(value, gelu):
    values = np.ones((3, 16), np.float32)
    values[1, 5] = value
    results = IntegerLinear(np.eye(16), np.zeros(16))(values, gelu)
    assert np.isfinite(results).sum(axis=1).tolist() == [16, 0, 16]


def test_gelu_is_that_of_the_normal_distribution():
    points = np.append(np.linspace(-9, 9, 1598), [-1e30, 1e30]).astype(np.float32)
    results = IntegerLinear(np.zeros((1600, 16)), points)(np.ones((1, 16)), gelu=True)
    np.testing.assert_allclose(results[0], points * ndtr(points.astype(float)), 1e-7, 3e-6)


@pytest.mark.parametrize(
    ("weight", "outputs", "inputs"),
    [((16, 8), 16, 8), ((8, 16), 8, 16), ((16, 16), 0, 16), ((16, 16), 16, 32)],
)
def test_a_linear_layer_that_does_not_fit_is_refused(weight, outputs, inputs):
    with pytest.raises(ValueError, match="Shape mismatch"):
        IntegerLinear(np.ones(weight), np.ones(outputs))(np.ones((2, inputs)))
