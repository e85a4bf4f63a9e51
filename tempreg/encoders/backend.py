"""The array backend of an encoder, torch or the compiled kernels, and its token batches."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

type Array = Any
"""A NumPy array or a tensor. Code for both keeps to NumPy's names, which torch accepts too."""
type Weights = dict[str, Array]


class LinearLayer(Protocol):
    """A linear layer."""

    def __call__(self, values: Array, gelu: bool = False) -> Array:
        """Return ``values @ weight.T + bias``, and GELU of that if asked."""


class Backend(Protocol):
    """The steps of a forward pass. States are float32, and products take *rounded* values."""

    xp: ModuleType
    """The library of its arrays."""
    batch_tokens: int
    is_exact: bool
    """Whether products are taken in float32, and not in 16 bits."""

    def use_deterministic_mode(self) -> AbstractContextManager[object]:
        """Run on the calling thread only, with settings that make results reproducible."""

    def load_weights(self, path: Path) -> Weights:
        """Read a safetensors file."""

    def copy_to_device(self, values: NDArray[np.int64]) -> Array:
        """Start copying an array to the device."""

    def copy_to_host(self, values: Array) -> NDArray[np.float32]:
        """Start copying `values` from the device. The copy is valid after `synchronize`."""

    def synchronize(self) -> None:
        """Block until all started work has finished."""

    def create_linear(self, weight: Array, bias: Array) -> LinearLayer:
        """Prepare a linear layer."""

    def create_rounded_zeros(self, states: Array) -> Array:
        """Return zeros of the same shape, in the type that products take."""

    def attend(
        self, projected: Array, lengths: NDArray[np.int32], head_count: int, bias: Array
    ) -> Array:
        """Return self-attention within each text, as `native_backend.attend` does."""

    def add_and_normalize(
        self, states: Array, update: Array, scale: Array, shift: Array, epsilon: float
    ) -> None:
        """Overwrite `states` and `update` with the layer norm of their sum."""


def cast_to_float32(values: Array, backend: Backend) -> Array:
    """Widen weights that were saved in half precision."""
    return backend.xp.asarray(values, dtype=backend.xp.float32)


@dataclass(frozen=True)
class TokenBatch:
    """Concatenated token sequences. Those of equal length are adjacent, and form a run."""

    lengths: NDArray[np.int32]
    tokens: Array
    """Shape (tokens,)."""
    positions: Array
    """Shape (tokens,): each token's index in its text."""


def split_into_runs(values: Array, lengths: NDArray[np.int32]) -> Iterator[Array]:
    """View a batch's values, of shape (tokens, ...), as one (texts, length, ...) for each run."""
    stop = 0
    for length, run in groupby(lengths.tolist()):
        start = stop
        stop = stop + sum(run)
        yield values[start:stop].reshape(-1, length, *values.shape[1:])


def plan_batches(sequences: Sequence[list[int]], max_tokens: int) -> Iterator[list[int]]:
    """Group the non-empty `sequences`, longest first, into lists of at most `max_tokens`.

    A longer sequence is a batch by itself.
    """
    rows: list[int] = []
    token_count = 0
    for row in sorted(range(len(sequences)), key=lambda row: -len(sequences[row])):
        if rows and token_count + len(sequences[row]) > max_tokens:
            yield rows
            rows = []
            token_count = 0
        if sequences[row]:
            rows.append(row)
            token_count += len(sequences[row])
    if rows:
        yield rows


def pack_sequences(sequences: Sequence[list[int]], backend: Backend) -> TokenBatch:
    """Concatenate `sequences` without padding, and start copying them to the device."""
    lengths = np.array([len(tokens) for tokens in sequences], np.int32)
    tokens = np.fromiter(chain.from_iterable(sequences), np.int64)
    positions = np.arange(len(tokens)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    device_array = backend.copy_to_device(np.stack([tokens, positions]))
    return TokenBatch(lengths, device_array[0], device_array[1])
