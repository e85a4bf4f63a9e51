"""The matrix product for a large block of votes, on a GPU."""

from collections.abc import Callable

import torch

from tempreg.compute.device import use_deterministic_torch
from tempreg.heads.base import FloatArray
from tempreg.settings.runtime import RuntimeOptions


def create_multiplier(
    runtime: RuntimeOptions, weights: FloatArray
) -> Callable[[FloatArray], FloatArray]:
    """Return a function from `inputs` to ``weights @ inputs.T``, on `runtime`'s device.

    It keeps to full single precision, for which a vote's bound on rounding error holds.
    """
    with use_deterministic_torch(runtime) as device:
        device_weights = torch.tensor(weights, device=device)

    def multiply(inputs: FloatArray) -> FloatArray:
        with use_deterministic_torch(runtime):
            return (device_weights @ torch.tensor(inputs, device=device).T).cpu().numpy()

    return multiply
