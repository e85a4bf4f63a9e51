"""Each learner against a library's version of the same method."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

from tempreg.heads.linear import adamw, lda, logistic
from tempreg.heads.linear.tensors import TrainingTensors
from tempreg.settings.learner import LearnerOptions
from tests.heads.windows import clusters


def make_tensors(weights):
    features, y = clusters(len(weights), spread=3)
    x = (features.numbers - features.numbers.mean(axis=0)) / 3
    weights = torch.tensor(weights / weights.mean(), dtype=torch.float32)
    return TrainingTensors(torch.tensor(x), torch.tensor(y), weights, 4, seed=5)


def compute_probabilities(learner, data, **options):
    weights, bias = learner.fit(data, LearnerOptions(**options))
    return (data.x @ weights.float() + bias).softmax(1).numpy()


@pytest.fixture
def weighted():
    return make_tensors(np.random.default_rng(0).integers(1, 4, 600).astype(float))


def test_lda_matches_scikit_learn_with_weights_as_repeats(weighted, monkeypatch):
    monkeypatch.setattr(lda, "_BLOCK_ROWS", 250)
    monkeypatch.setattr(lda, "_PANEL_COLUMNS", 5)
    repeats = (weighted.weights / weighted.weights.min()).round().long()
    x, y = (part.repeat_interleave(repeats, 0).numpy() for part in (weighted.x, weighted.y))
    peer = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.3).fit(x, y)
    actual = compute_probabilities(lda, weighted, shrinkage=0.3, prior_weight=1)
    np.testing.assert_allclose(actual, peer.predict_proba(weighted.x.numpy()), atol=1e-4)


def test_logistic_matches_scikit_learn(weighted):
    x = weighted.x.numpy()
    peer = LogisticRegression(alpha=10, tol=1e-8).fit(x, weighted.y, weighted.weights.numpy())
    actual = compute_probabilities(logistic, weighted, regularization=10)
    np.testing.assert_allclose(actual, peer.predict_proba(x), atol=0.01)


def test_adamw_takes_the_steps_of_a_plain_torch_loop(weighted):
    generator = torch.Generator().manual_seed(weighted.seed)
    layer = torch.empty(4, 17).uniform_(-0.25, 0.25, generator=generator).requires_grad_()
    optimizer = torch.optim.AdamW([layer], lr=1e-3)
    for _ in range(50):
        for rows in torch.randperm(600, generator=generator).split(256):
            scores = weighted.x[rows] @ layer[:, :-1].T + layer[:, -1]
            losses = torch.nn.functional.cross_entropy(scores, weighted.y[rows], reduction="none")
            optimizer.zero_grad()
            (losses @ weighted.weights[rows] / weighted.weights[rows].sum()).backward()
            optimizer.step()
    weights, bias = adamw.fit(weighted, LearnerOptions())
    torch.testing.assert_close(torch.column_stack([weights.T, bias]), layer, atol=1e-5, rtol=0)


@pytest.mark.parametrize("learner", [lda, logistic])
def test_a_flood_is_fitted_in_blocks_to_the_same_model(learner, weighted, monkeypatch):
    whole = compute_probabilities(learner, weighted)
    monkeypatch.setattr("tempreg.heads.linear.tensors.MAX_SINGLE_BLOCK_CELLS", 1000)
    monkeypatch.setattr("tempreg.heads.linear.tensors.BLOCK_CELLS", 700)
    np.testing.assert_allclose(compute_probabilities(learner, weighted), whole, atol=1e-3)


class LargestTensor(torch.overrides.TorchFunctionMode):
    cells = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.cells = max(self.cells, result.numel())
        return result


@pytest.mark.parametrize("learner", [lda, logistic, adamw])
def test_no_learner_holds_a_number_for_every_row_and_label_of_a_flood(learner, monkeypatch):
    monkeypatch.setattr("tempreg.heads.linear.tensors.MAX_SINGLE_BLOCK_CELLS", 30_000)
    monkeypatch.setattr("tempreg.heads.linear.tensors.BLOCK_CELLS", 30_000)
    monkeypatch.setattr(adamw, "EPOCH_COUNT", 1)
    x = torch.randn(2000, 3, generator=torch.Generator().manual_seed(0))
    flood = TrainingTensors(x, torch.arange(2000) % 100, torch.ones(2000), 100, seed=0)
    with LargestTensor() as largest:
        learner.fit(flood, LearnerOptions())
    assert 6000 <= largest.cells <= 30_000
