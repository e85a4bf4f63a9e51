"""Multinomial logistic regression with a squared penalty, solved by L-BFGS."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from tempreg.heads.linear.tensors import TrainingTensors, estimate_relevance
from tempreg.settings.learner import LearnerOptions

STANDARDIZE_AND_BALANCE = False

MAX_ITERATIONS = 200
HISTORY_SIZE = 8
TOLERANCE = 1e-5


def fit(tensors: TrainingTensors, options: LearnerOptions) -> tuple[Tensor, Tensor]:
    """Minimise the summed cross-entropy plus ``regularization / 2`` times the squared weights."""
    penalty = options.regularization or tensors.embedding_columns / 2 or 1.0
    if not tensors.is_mixed:
        return _fit_penalized(tensors, penalty)
    # The penalty is the embedding's. Scaling a column up lowers its penalty, so the other columns
    # get the penalty of a table, and irrelevant ones a higher one.
    column_scales = estimate_relevance(tensors, tensors.compute_class_means()).sqrt()
    column_scales[tensors.embedding_columns :] *= (tensors.embedding_columns / 2) ** 0.5
    weights, bias = _fit_penalized(replace(tensors, x=tensors.x * column_scales), penalty)
    return weights * column_scales[:, None], bias


def _fit_penalized(tensors: TrainingTensors, strength: float) -> tuple[Tensor, Tensor]:
    row_count, column_count = tensors.x.shape
    x = torch.cat([tensors.x, tensors.x.new_ones(row_count, 1)], dim=1)
    penalty = x.new_full((column_count + 1,), strength / row_count)
    penalty[-1] = 0
    row_weights = tensors.weights / row_count
    blocks = tensors.split_into_blocks()

    @lru_cache(maxsize=1)  # Most windows are one block, whose targets are then made once.
    def build_targets(index: int) -> Tensor:
        return tensors.encode_one_hot(blocks[index], row_weights).T.contiguous()

    def evaluate_objective(parameters: Tensor) -> tuple[float, Tensor]:
        gradient = parameters * penalty
        terms = [(gradient * parameters).sum() / 2]
        for index, block in enumerate(blocks):
            log_probabilities = (parameters @ x[block].T).log_softmax(0)
            targets = build_targets(index)
            terms.append(-(log_probabilities * targets).sum())
            gradient.addmm_(
                log_probabilities.exp_().mul_(row_weights[block]).sub_(targets), x[block]
            )
        return torch.stack(terms).sum().item(), gradient

    # The curvature if each class were an independent Bernoulli variable. As the initial Hessian,
    # it cuts the number of iterations severalfold.
    frequency = x.new_zeros(tensors.class_count, 1)
    for index in range(len(blocks)):
        frequency += build_targets(index).sum(1, keepdim=True)
    eigenvalues, eigenvectors = torch.linalg.eigh((x * row_weights[:, None]).T @ x)
    curvature = frequency * (1 - frequency) * eigenvalues.clamp(min=0) / 2 + penalty[0]
    start = torch.cat([x.new_zeros(tensors.class_count, column_count), frequency.log()], dim=1)
    parameters = _minimize_lbfgs(
        evaluate_objective,
        start,
        lambda gradient: (gradient @ eigenvectors / curvature) @ eigenvectors.T,
        tensors.relative_tolerance,
    )
    return parameters[:, :-1].T, parameters[:, -1]


def _minimize_lbfgs(
    evaluate_objective: Callable[[Tensor], tuple[float, Tensor]],
    point: Tensor,
    precondition: Callable[[Tensor], Tensor],
    relative_tolerance: float,
) -> Tensor:
    """Run L-BFGS from `point` until convergence. Torch's L-BFGS takes no preconditioner."""
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=HISTORY_SIZE)
    loss, gradient = evaluate_objective(point)
    for _ in range(MAX_ITERATIONS):
        direction = gradient.clone()
        coefficients = []
        for step, gradient_delta, curvature in reversed(history):
            coefficients.append(_compute_dot_product(step, direction) / curvature)
            direction.sub_(gradient_delta, alpha=coefficients[-1])
        direction = precondition(direction)
        for step, gradient_delta, curvature in history:
            direction.add_(
                step,
                alpha=coefficients.pop()
                - _compute_dot_product(gradient_delta, direction) / curvature,
            )

        expected_decrease = _compute_dot_product(gradient, direction)
        while expected_decrease > max(TOLERANCE, relative_tolerance * loss):
            new_loss, new_gradient = evaluate_objective(point - direction)
            if new_loss <= loss - 1e-4 * expected_decrease:
                break
            direction = direction / 2
            expected_decrease = expected_decrease / 2
        else:
            return point
        gradient_delta = new_gradient - gradient
        if (curvature := -_compute_dot_product(direction, gradient_delta)) > 0:
            history.append((-direction, gradient_delta, curvature))
        point = point - direction
        loss = new_loss
        gradient = new_gradient
    return point


def _compute_dot_product(a: Tensor, b: Tensor) -> float:
    return a.flatten().dot(b.flatten()).item()
