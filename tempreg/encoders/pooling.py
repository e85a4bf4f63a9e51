"""Pooling the states of a text's tokens into one vector."""

from collections.abc import Callable

from tempreg.encoders.backend import Array, Backend, TokenBatch, cast_to_float32, split_into_runs
from tempreg.encoders.config import EncoderModelConfig, OutputModule, read_json
from tempreg.settings.encoder import Pooling

type Transform = Callable[[Array], Array]

_MIN_NORM = 1e-12


class Pooler:
    """Pooling, then the projections, normalisation and truncation that the model declares.

    The first `skipped_token_count` tokens of each text stay out of the pooling.
    """

    def __init__(
        self,
        model_config: EncoderModelConfig,
        pooling: Pooling,
        skipped_token_count: int,
        backend: Backend,
    ) -> None:
        self._xp = xp = backend.xp
        pools: dict[Pooling, Transform] = {
            "mean": lambda run: run.mean(axis=1),
            "first": lambda run: run[:, 0],
            "last": lambda run: run[:, -1],
            "max": lambda run: xp.amax(run, axis=1),
        }
        self._pool = pools[pooling]
        self._skipped_token_count = skipped_token_count
        self._output_modules = [
            _load_output_module(module, backend) for module in model_config.output_modules
        ]
        self._dimension_count = model_config.dimension_count

    def __call__(self, states: Array, batch: TokenBatch) -> Array:
        """Turn states of shape (tokens, width) into vectors of shape (texts, dimensions)."""
        runs = split_into_runs(states, batch.lengths)
        vectors = self._xp.concatenate(
            [self._pool(run[:, self._skipped_token_count :]) for run in runs]
        )
        for module in self._output_modules:
            vectors = module(vectors)
        return vectors[:, : self._dimension_count]


def _load_output_module(module: OutputModule, backend: Backend) -> Transform:
    xp = backend.xp

    def normalize(vectors: Array) -> Array:
        return vectors / xp.linalg.vector_norm(vectors, axis=1)[:, None].clip(min=_MIN_NORM)

    if module.module_type == "Normalize":
        return normalize
    if module.module_type != "Dense":
        raise ValueError(f"its {module.module_type} module is not supported")
    activation = read_json(module.directory / "config.json")["activation_function"].rpartition(".")[
        2
    ]
    if activation not in ("Identity", "Tanh"):
        raise ValueError(f"its {activation} activation is not supported")
    stored = backend.load_weights(module.directory / "model.safetensors")
    weights = {key: cast_to_float32(value, backend) for key, value in stored.items()}
    weight = weights["linear.weight"]
    bias = weights.get("linear.bias", 0)
    residual_weight = weights.get("residual.weight")  # There only if the module changes the width.

    def multiply(vectors: Array, matrix: Array) -> Array:
        # Unlike ``@``, this starts none of NumPy's threads, on whose number the bits would depend.
        return xp.einsum("ti,oi->to", vectors, matrix)

    def apply_dense(vectors: Array) -> Array:
        result = multiply(vectors, weight) + bias
        if activation == "Tanh":
            result = xp.tanh(result)
        if not module.has_residual:
            return result
        return result + (vectors if residual_weight is None else multiply(vectors, residual_weight))

    return apply_dense
