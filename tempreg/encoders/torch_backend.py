"""Torch, on a GPU or the CPU.

On a CPU, oneDNN multiplies where torch offers that, and the compiled kernels do the rest.
Elsewhere torch does all of it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from tempreg.compute.device import choose_device, get_half_dtype, use_deterministic_torch
from tempreg.compute.linear import Linear
from tempreg.encoders.backend import LinearLayer, Weights, split_into_runs
from tempreg.encoders.native_backend import WIDTH_UNIT, add_and_normalize, attend
from tempreg.errors import InputError
from tempreg.settings.runtime import RuntimeOptions

_BATCH_TOKENS = {"cpu": 512, "cuda": 32_768}


class TorchBackend:
    """A `Backend` on `runtime`'s device, with products in `dtype`."""

    xp: ModuleType = torch

    def __init__(self, runtime: RuntimeOptions) -> None:
        self._single_thread_runtime = runtime.replace(threads=1)
        self.device = choose_device(runtime)
        self.batch_tokens = runtime.batch_tokens or _BATCH_TOKENS[self.device.type]
        half_dtype = get_half_dtype(self.device) if runtime.precision == "auto" else None
        self.dtype = half_dtype or torch.float32
        self.is_exact = half_dtype is None

    @contextmanager
    def use_deterministic_mode(self) -> Iterator[None]:
        """Run on the calling thread only, with settings that make results reproducible."""
        try:
            with use_deterministic_torch(self._single_thread_runtime), torch.inference_mode():
                yield
        except torch.OutOfMemoryError:
            raise InputError(
                f"The GPU ran out of memory on {self.batch_tokens} tokens. Lower --batch-tokens."
            ) from None

    def load_weights(self, path: Path) -> Weights:
        """Read a safetensors file onto the device."""
        return {name: values.to(self.device) for name, values in load_file(path).items()}

    def copy_to_device(self, values: NDArray[np.int64]) -> Tensor:
        """Start copying an array to the device."""
        tensor = torch.from_numpy(values)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor

    def copy_to_host(self, values: Tensor) -> NDArray[np.float32]:
        """Start copying a tensor from the device."""
        return values.to("cpu", non_blocking=True).numpy()

    def synchronize(self) -> None:
        """Block until the GPU has finished all started work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def create_linear(self, weight: Tensor, bias: Tensor) -> LinearLayer:
        """Cast the weights of a linear layer to `dtype`, and reorder them."""
        return Linear(weight.to(self.dtype), bias.to(self.dtype))

    def create_rounded_zeros(self, states: Tensor) -> Tensor:
        """Return zeros of the same shape, in `dtype`."""
        return torch.zeros_like(states, dtype=self.dtype)

    def attend(
        self, projected: Tensor, lengths: NDArray[np.int32], head_count: int, bias: Tensor | None
    ) -> Tensor:
        """Return self-attention within each text, of shape (tokens, width)."""
        if _has_native_kernel(projected, projected.shape[1] // (3 * head_count)):
            table = None if bias is None else bias.numpy()
            attended = attend(_view_as_numpy(projected), lengths, head_count, table)
            return torch.from_numpy(attended).view(projected.dtype)
        runs = split_into_runs(projected.unflatten(1, (3, head_count, -1)), lengths)
        return torch.cat([_attend_in_torch(run, bias) for run in runs])

    def add_and_normalize(
        self, states: Tensor, update: Tensor, scale: Tensor, shift: Tensor, epsilon: float
    ) -> None:
        """Overwrite `states` and `update` with the layer norm of their sum."""
        if _has_native_kernel(states, len(scale)):
            add_and_normalize(
                states.numpy(), _view_as_numpy(update), scale.numpy(), shift.numpy(), epsilon
            )
        else:
            states.copy_(functional.layer_norm(states + update, scale.shape, scale, shift, epsilon))
            update.copy_(states)


def _attend_in_torch(run: Tensor, bias: Tensor | None) -> Tensor:
    """Turn (texts, length, 3, heads, head width) into (tokens, width)."""
    query, key, value = run.permute(2, 0, 3, 1, 4)
    if bias is not None:
        positions = torch.arange(run.shape[1], device=run.device)
        bias = bias[None, :, bias.shape[1] // 2 + positions[:, None] - positions].to(run.dtype)
    attended = functional.scaled_dot_product_attention(query, key, value, bias)
    return attended.transpose(1, 2).flatten(2).flatten(0, 1)


def _has_native_kernel(values: Tensor, width: int) -> bool:
    return values.is_cpu and width % WIDTH_UNIT == 0


def _view_as_numpy(values: Tensor) -> NDArray[Any]:
    return (values.view(torch.uint16) if values.dtype == torch.bfloat16 else values).numpy()
