"""Weighting the parts of mixed inputs by how well each predicts the window's held-out rows.

Each part's model is too confident by a factor that depends on the data, and parts may be
correlated. In an unweighted sum, the part with the largest scores would dominate.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tempreg.heads.linear.tensors import BLOCK_CELLS, TrainingTensors

type LikelihoodFitter = Callable[[TrainingTensors], tuple[Tensor, Tensor]]

_PRIOR_FACTOR = 0.5
_PRIOR_STRENGTH = 1.0
"""The Gaussian prior on each factor has about the weight of a few rows."""
_MAX_ITERATIONS = 30
_MAX_BACKTRACKS = 30
_TOLERANCE = 1e-3


class BlendedModel(NamedTuple):
    """The sum of the parts' log-likelihoods, each multiplied by its factor."""

    weights: Tensor
    bias: Tensor
    factors: Tensor
    """Shape (parts,)."""
    shares: Tensor
    """Shape (parts,): how much of the evidence for the right labels comes from each."""


def fit_blended_model(tensors: TrainingTensors, fit_likelihoods: LikelihoodFitter) -> BlendedModel:
    """Apply `fit_likelihoods` to each part, and calibrate their factors on held-out rows."""
    rows, margins = _compute_held_out_margins(tensors, fit_likelihoods)
    class_frequencies = tensors.class_weights.double() / len(tensors.x)
    row_weights = tensors.weights[rows].double()
    factors = _fit_factors(
        margins, (class_frequencies / class_frequencies[tensors.y[rows], None]).log(), row_weights
    )
    evidence = (-factors * (margins @ class_frequencies @ row_weights)).clamp(min=0)

    weights, biases = zip(*map(fit_likelihoods, tensors.split_by_column_type()), strict=True)
    scaled = torch.cat(
        [factor * part_weights for factor, part_weights in zip(factors, weights, strict=True)]
    )
    shares = evidence / evidence.sum().clamp(min=_TOLERANCE)
    return BlendedModel(scaled, factors @ torch.stack(biases), factors, shares)


def _compute_held_out_margins(
    tensors: TrainingTensors, fit_likelihoods: LikelihoodFitter
) -> tuple[Tensor, Tensor]:
    """Score each of two folds with models fitted to the other.

    Return the rows that were scored, and each label's score minus that of the true label, of
    shape (parts, rows, labels).
    """
    folds = _assign_folds(tensors.y)
    scored_rows = []
    margins = []
    for fold in (0, 1):
        rows = (folds == fold).nonzero()[: BLOCK_CELLS // tensors.class_count, 0]
        part_margins = []
        for training_part, part in zip(
            tensors.take(folds != fold).split_by_column_type(),
            tensors.split_by_column_type(),
            strict=True,
        ):
            weights, bias = fit_likelihoods(training_part)
            scores = part.x[rows].double() @ weights + bias
            part_margins.append(scores - scores.gather(1, tensors.y[rows, None]))
        scored_rows.append(rows)
        margins.append(torch.stack(part_margins))
    return torch.cat(scored_rows), torch.cat(margins, 1)


def _assign_folds(y: Tensor) -> Tensor:
    """Assign the rows of each class to folds 0 and 1. A class's only row gets 2: it is in both."""
    order = y.argsort(stable=True)
    folds = torch.empty_like(y)
    folds[order] = torch.arange(len(y), device=y.device) % 2
    return folds.where(y.bincount()[y] > 1, 2)


def _fit_factors(margins: Tensor, prior: Tensor, weights: Tensor) -> Tensor:
    """Return the factors, none negative, that minimise cross-entropy, by Newton's method."""

    def compute_logits(factors: Tensor) -> Tensor:
        blended: Tensor = torch.tensordot(factors, margins, 1)
        return blended + prior

    def compute_loss(factors: Tensor) -> Tensor:
        penalty: Tensor = _PRIOR_STRENGTH * (factors - _PRIOR_FACTOR).square().sum() / 2
        return torch.dot(weights, compute_logits(factors).logsumexp(1)) + penalty

    factors = margins.new_zeros(len(margins))
    for _ in range(_MAX_ITERATIONS):
        probabilities = compute_logits(factors).softmax(1)
        expected = (margins * probabilities).sum(2)
        gradient = expected @ weights + _PRIOR_STRENGTH * (factors - _PRIOR_FACTOR)
        deviations = (
            (margins - expected[..., None]) * (probabilities * weights[:, None]).sqrt()
        ).flatten(1)
        is_free = (factors > 0) | (gradient < 0)
        hessian = deviations @ deviations.T * is_free * is_free[:, None]
        hessian.diagonal().add_(_PRIOR_STRENGTH)
        step = torch.linalg.solve(hessian, gradient * is_free)
        if not gradient @ step > _TOLERANCE:
            break
        current_loss = compute_loss(factors)
        trials = (
            (factors - step / 2**backtrack_count).clamp(min=0)
            for backtrack_count in range(_MAX_BACKTRACKS)
        )
        factors = next((trial for trial in trials if compute_loss(trial) < current_loss), factors)
    return factors
