"""Shrinkage linear discriminant analysis: one Gram matrix and one Cholesky solve."""

from functools import partial

import torch
from torch import Tensor

from tempreg.heads.linear.blending import fit_blended_model
from tempreg.heads.linear.tensors import TrainingTensors, estimate_relevance
from tempreg.settings.learner import LearnerOptions

STANDARDIZE_AND_BALANCE = False

_BLOCK_ROWS = 1024
_PANEL_COLUMNS = 96
_MIN_SHRINKAGE = 1e-4
"""Collinear columns, such as category indicators, are singular in float32 below this."""
_MIN_VARIANCE = 1e-6
"""The minimum variance, for features that separate the classes exactly."""

# Chosen on HuffPost's months before the paper's test rows.
_ROWS_PER_DIMENSION = 10
_DETECTOR_ROWS_PER_DIMENSION = 1
"""With this many rows for each dimension, an embedding's covariance is shrunk by half."""
_OVERCONFIDENCE = 2.0
_DETECTOR_OVERCONFIDENCE = 4.0
"""An embedding's log-likelihoods count this many times less than the labels' log-priors."""


def fit(tensors: TrainingTensors, options: LearnerOptions) -> tuple[Tensor, Tensor]:
    """Model each label as a Gaussian, all with one covariance that is shrunk toward a sphere.

    With mixed inputs, the embedding and the measurements each get such a model, the indicators
    get naive Bayes, and their scores are blended.
    """
    prior_weight = 1.0
    if tensors.is_mixed:
        weights, bias, factors, shares = fit_blended_model(
            tensors, partial(_fit_part, options=options)
        )
        if not tensors.is_detector:
            # Beside a small factor, the whole prior would cost small labels their votes. As far as
            # the embedding decides, keep the balance between the two that it has alone.
            prior_weight -= shares[0].item() * max(1 - _OVERCONFIDENCE * factors[0].item(), 0)
    else:
        weights, bias = _fit_gaussians(tensors, options)
        if tensors.embedding_columns and tensors.is_detector:
            weights = weights / _DETECTOR_OVERCONFIDENCE
            bias = bias / _DETECTOR_OVERCONFIDENCE
        elif tensors.embedding_columns:
            prior_weight = (
                _OVERCONFIDENCE  # Raising the prior gives the same votes as lowering the rest.
            )
    prior_weight = prior_weight if options.prior_weight is None else options.prior_weight
    return weights, prior_weight * (tensors.class_weights / len(tensors.x)).log() + bias


def _fit_part(part: TrainingTensors, options: LearnerOptions) -> tuple[Tensor, Tensor]:
    if part.embedding_columns or part.measurement_count:
        return _fit_gaussians(part, options)
    # A Gaussian model gives a rare indicator a score in the hundreds, which outweighs any text.
    return _fit_naive_bayes(part)


def _fit_gaussians(tensors: TrainingTensors, options: LearnerOptions) -> tuple[Tensor, Tensor]:
    """Return the weights and bias of the labels' log-likelihoods, for an embedding or a table."""
    row_count, column_count = tensors.x.shape
    class_weights = tensors.class_weights
    means = tensors.compute_class_means()
    covariance = _compute_scatter(tensors, means) / row_count
    within_variance = covariance.trace().clamp(min=_MIN_VARIANCE)

    if tensors.embedding_columns:
        rows_per_dimension = (
            _DETECTOR_ROWS_PER_DIMENSION if tensors.is_detector else _ROWS_PER_DIMENSION
        )
        shrinkage = (
            rows_per_dimension * column_count / (rows_per_dimension * column_count + row_count)
        )
        # The mean of few rows in many dimensions is mostly noise, which would cost a small label
        # its votes. Pull it toward the centre by the ratio of noise to signal (empirical Bayes).
        # The cap is for imbalanced classes, whose signal this underestimates.
        between_variance = class_weights @ means.square().sum(1) / row_count
        means *= (
            class_weights / (class_weights + (within_variance / between_variance).clamp(max=10))
        )[:, None]
    else:
        shrinkage = (column_count / (column_count + row_count)) ** 2
    shrinkage = max(options.shrinkage or shrinkage, _MIN_SHRINKAGE)
    covariance.mul_(1 - shrinkage).diagonal().add_(shrinkage * within_variance / column_count)

    centers = means.T.double()
    directions = torch.cholesky_solve(centers, torch.linalg.cholesky(covariance))
    return directions, -(centers * directions).sum(0) / 2


def _compute_scatter(tensors: TrainingTensors, means: Tensor) -> Tensor:
    """Return the residuals' Gram matrix on and below the diagonal, which is all that is read."""
    scatter = means.new_zeros((means.shape[1],) * 2, dtype=torch.float64)
    blocks = (part.split(_BLOCK_ROWS) for part in (tensors.x, tensors.y, tensors.weights))
    for x, y, weights in zip(*blocks, strict=True):
        residuals = means.index_select(0, y).sub_(x).mul_(weights.sqrt()[:, None])
        for start in range(0, len(scatter), _PANEL_COLUMNS):
            stop = start + _PANEL_COLUMNS
            scatter[start:stop, :stop] += residuals[:, start:stop].T @ residuals[:, :stop]
    return scatter


_PSEUDO_COUNT = 0.15
"""The smoothing adds average rows to each class, of which this many have the indicator set."""
_MIN_RATE = 1e-6


def _fit_naive_bayes(indicators: TrainingTensors) -> tuple[Tensor, Tensor]:
    """Return the weights and bias of the classes' log-likelihoods, for independent `indicators`."""
    means = indicators.compute_class_means()
    class_weights = indicators.class_weights.double()
    unset_values = indicators.x.amin(0).double()
    rates = (means - unset_values).clamp(0, 1)
    overall_rates = (class_weights @ rates / class_weights.sum()).clamp(_MIN_RATE, 1 - _MIN_RATE)
    credibility = class_weights[:, None] / (
        class_weights[:, None] + _PSEUDO_COUNT / (overall_rates * (1 - overall_rates))
    )
    rates = overall_rates + credibility * estimate_relevance(indicators, means) * (
        rates - overall_rates
    )
    weights = rates.logit()
    return weights.T, (1 - rates).log().sum(1) - weights @ unset_values
