"""The recipe of Wang and Feizi (2023): a linear layer trained by minibatch AdamW."""

import math

import torch
from torch import Tensor

from tempreg.heads.linear.tensors import TrainingTensors
from tempreg.settings.learner import LearnerOptions

STANDARDIZE_AND_BALANCE = True

EPOCH_COUNT = 50
BATCH_SIZE = 256
LEARNING_RATE = 1e-3
# The paper leaves these at torch's defaults.
BETA1 = 0.9
BETA2 = 0.999
EPSILON = 1e-8
WEIGHT_DECAY = 0.01


def fit(tensors: TrainingTensors, options: LearnerOptions) -> tuple[Tensor, Tensor]:
    """Take the steps of `torch.optim.AdamW` on a `Linear` layer, with the gradient written out.

    The bias is one more column, and labels run along the first axis, where both products are
    twice as fast.
    """
    row_count, column_count = tensors.x.shape
    x = torch.cat([tensors.x, tensors.x.new_ones(row_count, 1)], dim=1)
    generator = torch.Generator().manual_seed(tensors.seed)
    bound = 1 / math.sqrt(column_count)
    parameters = torch.empty(tensors.class_count, column_count + 1, dtype=x.dtype, device="cpu")
    parameters = parameters.uniform_(-bound, bound, generator=generator).to(x.device)
    first_moment = torch.zeros_like(parameters)
    second_moment = torch.zeros_like(parameters)

    step = 0
    for _ in range(EPOCH_COUNT):
        order = torch.randperm(row_count, generator=generator, device="cpu").to(x.device)
        targets = tensors.y[order][None]
        weights = tensors.weights[order][None]
        batches = (part.split(BATCH_SIZE, dim=-1) for part in (order, targets, weights))
        for row_indices, target, weight in zip(*batches, strict=True):
            batch = x.index_select(0, row_indices)
            normalized_weight = weight / weight.sum()
            errors = (
                (parameters @ batch.T)
                .softmax(0)
                .mul_(normalized_weight)
                .scatter_add_(0, target, -normalized_weight)
            )
            gradient = errors @ batch

            step += 1
            first_moment.lerp_(gradient, 1 - BETA1)
            second_moment.lerp_(gradient.square_(), 1 - BETA2)
            bias_correction = math.sqrt(1 - BETA2**step)
            denominator = second_moment.sqrt().add_(EPSILON * bias_correction)
            parameters.mul_(1 - LEARNING_RATE * WEIGHT_DECAY)
            parameters.addcdiv_(
                first_moment,
                denominator,
                value=-LEARNING_RATE * bias_correction / (1 - BETA1**step),
            )
    return parameters[:, :-1].T, parameters[:, -1]
