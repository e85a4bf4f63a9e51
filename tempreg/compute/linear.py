"""A linear layer, by oneDNN where torch offers that.

oneDNN uses the widest vectors on any maker's processor. The BLAS does so on Intel's alone.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

_TYPICAL_ROWS = 512
_TOLERANCE = 16
"""The allowed difference between two implementations of a product, in machine epsilons."""


class Linear:
    """``values @ weight.T + bias``, for any number of rows of `values`."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        # With reordered weights, oneDNN's result for a row is independent of the batch.
        if weight.is_cpu and _has_onednn_operators(weight.dtype):
            weight = _reorder_weight(weight)
        self._weight = weight
        self._bias = bias

    def __call__(self, values: Tensor, gelu: bool = False) -> Tensor:
        """Apply it, and then GELU if asked."""
        if not self._weight.is_mkldnn:
            values = functional.linear(values, self._weight, self._bias)
            return functional.gelu(values) if gelu else values
        return _apply_fused_linear(values, self._weight, self._bias, gelu)


def _reorder_weight(weight: Tensor) -> Tensor:
    reorder: Callable[..., Tensor] = torch.ops.mkldnn._reorder_linear_weight
    return reorder(weight, _TYPICAL_ROWS)


def _apply_fused_linear(values: Tensor, weight: Tensor, bias: Tensor, gelu: bool) -> Tensor:
    fused: Callable[..., Tensor] = torch.ops.mkldnn._linear_pointwise.default
    return fused(values, weight, bias, "gelu" if gelu else "none", [], "none")


@cache
def _has_onednn_operators(dtype: torch.dtype) -> bool:
    """Whether torch has these two private operators, and they agree with the public ones."""
    weight = torch.linspace(-1, 1, 32 * 16, dtype=dtype).view(32, 16)
    values = weight[::4].contiguous()
    bias = weight[:, 0].contiguous()
    expected = functional.linear(values, weight, bias)
    try:
        return all(
            torch.allclose(
                _apply_fused_linear(values, _reorder_weight(weight), bias, gelu),
                functional.gelu(expected) if gelu else expected,
                rtol=_TOLERANCE * torch.finfo(dtype).eps,
                atol=_TOLERANCE * torch.finfo(dtype).eps,
            )
            for gelu in (False, True)
        )
    except AttributeError, RuntimeError:
        return False
