"""The compiled kernels of a transformer layer, and a backend that needs no torch.

Activations are float32, or the bits of bfloat16 as uint16. Widths are multiples of `WIDTH_UNIT`.
"""

from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

import _tempreg
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from tempreg.encoders.backend import LinearLayer, Weights
from tempreg.encoders.config import Json
from tempreg.settings.runtime import RuntimeOptions

WIDTH_UNIT = _tempreg.WIDTH_UNIT

_NO_BIAS = np.empty(0, np.float32)


class IntegerLinear:
    """A linear layer that rounds each row of its weights and its inputs to 16-bit integers."""

    def __init__(self, weight: NDArray[Any], bias: NDArray[Any]) -> None:
        self._compiled = _tempreg.IntegerLinear(weight, bias)
        self._output_count = len(bias)

    def __call__(self, values: NDArray[np.float32], gelu: bool = False) -> NDArray[np.float32]:
        """Return ``values @ weight.T + bias``, and GELU of that if asked."""
        results = np.empty((len(values), self._output_count), np.float32)
        self._compiled.apply(values, gelu, results)
        return results


def attend(
    projected: NDArray[Any],
    lengths: NDArray[np.int32],
    head_count: int,
    bias: NDArray[np.float32] | None,
) -> NDArray[Any]:
    """Return self-attention within each text, of shape (tokens, width).

    Parameters
    ----------
    projected : ndarray of shape (tokens, 3 * width)
        Each token's query, key and value.
    lengths : ndarray of shape (texts,)
        The length of each of the concatenated texts.
    bias : ndarray of shape (heads, distances), or None
        ``bias[head, distances // 2 + query - key]`` is added to that score. It must reach
        `WIDTH_UNIT` beyond the longest text each way.
    """
    attended = np.empty((len(projected), projected.shape[1] // 3), projected.dtype)
    _tempreg.compute_attention(
        projected, lengths, head_count, _NO_BIAS if bias is None else bias, attended
    )
    return attended


def add_and_normalize(
    states: NDArray[np.float32],
    update: NDArray[Any],
    scale: NDArray[np.float32],
    shift: NDArray[np.float32],
    epsilon: float,
) -> None:
    """Overwrite `states` and `update`, of shape (tokens, width), with their sum's layer norm."""
    _tempreg.add_and_normalize(states, update, scale, shift, epsilon)


_BATCH_TOKENS = 192
"""The allocator unmaps the arrays of larger batches, which then page-fault at every step."""


class IntegerBackend:
    """A `Backend` on the CPU, for the BERT family."""

    xp: ModuleType = np
    is_exact = False
    attend = staticmethod(attend)
    add_and_normalize = staticmethod(add_and_normalize)

    def __init__(self, runtime: RuntimeOptions) -> None:
        self.batch_tokens = runtime.batch_tokens or _BATCH_TOKENS

    @staticmethod
    def supports_config(config: Json) -> bool:
        """Whether the kernels take the widths of a model with this configuration."""
        match config:
            case {
                "hidden_size": int(width),
                "intermediate_size": int(wider),
                "num_attention_heads": int(heads),
            } if heads > 0:
                return not (width % (heads * WIDTH_UNIT) or wider % WIDTH_UNIT)
        return False

    def use_deterministic_mode(self) -> AbstractContextManager[object]:
        """Suppress NumPy's warnings. The caller checks for vectors that are not finite."""
        return np.errstate(all="ignore")

    def load_weights(self, path: Path) -> Weights:
        """Read a safetensors file."""
        try:
            return safetensors.numpy.load_file(path)
        except TypeError:  # NumPy has no bfloat16.
            from safetensors.torch import load_file

            return {name: values.float().numpy() for name, values in load_file(path).items()}

    def copy_to_device(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the array itself."""
        return values

    copy_to_host = copy_to_device

    def synchronize(self) -> None:
        """Nothing runs in the background."""

    def create_linear(self, weight: NDArray[Any], bias: NDArray[Any]) -> LinearLayer:
        """Quantise and reorder the weights of a linear layer."""
        return IntegerLinear(weight, bias)

    def create_rounded_zeros(self, states: NDArray[np.float32]) -> NDArray[np.float32]:
        """Products round their own inputs, so these are floats."""
        return np.zeros_like(states)
