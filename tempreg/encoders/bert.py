"""The BERT family's forward pass on packed batches, straight from the weights.

These are nearly all sentence encoders. Not importing transformers saves seconds at every start,
and texts of all lengths share matrix products whose weights are reordered in advance.
"""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from tempreg.encoders.backend import (
    Array,
    Backend,
    LinearLayer,
    TokenBatch,
    Weights,
    cast_to_float32,
)
from tempreg.encoders.config import EncoderModelConfig, Json
from tempreg.encoders.native_backend import WIDTH_UNIT

_MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "mpnet")
_WEIGHT_NAME_REPLACEMENTS = {
    "attention.attn.q.": "attention.self.query.",
    "attention.attn.k.": "attention.self.key.",
    "attention.attn.v.": "attention.self.value.",
    "attention.attn.o.": "attention.output.dense.",
    "attention.LayerNorm.": "attention.output.LayerNorm.",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
}
_BUCKET_STARTS = [*range(1, 9), 12, 16, 23, 32, 46, 64, 91]
"""MPNet's 16 buckets of distance each way: 8 for the nearest, then 8 that widen up to 128."""


class Bert:
    """BERT, RoBERTa, XLM-RoBERTa or MPNet.

    Only the products are rounded. The residual stream stays in float32: RoBERTa's first token
    varies by about as little from text to text as bfloat16 resolves.
    """

    def __init__(self, directory: Path, model_config: EncoderModelConfig, backend: Backend) -> None:
        config = model_config.config
        self._backend = backend
        weights = _rename_weights(
            backend.load_weights(directory / "model.safetensors"), config["model_type"]
        )
        self._words = weights["embeddings.word_embeddings.weight"]
        first_position = 0 if config["model_type"] == "bert" else config.get("pad_token_id", 1) + 1
        positions = weights["embeddings.position_embeddings.weight"]
        self._positions = cast_to_float32(positions[first_position:], backend)
        if (type_embeddings := weights.get("embeddings.token_type_embeddings.weight")) is not None:
            self._positions = self._positions + type_embeddings[0]
        epsilon = config.get("layer_norm_eps", 1e-12)
        head_count = config["num_attention_heads"]
        self._norm = ResidualLayerNorm(weights, "embeddings.LayerNorm", epsilon, backend)
        self._layers = [
            TransformerLayer(weights, f"encoder.layer.{index}", head_count, epsilon, backend)
            for index in range(config["num_hidden_layers"])
        ]
        max_tokens = min(model_config.max_tokens, len(self._positions))
        table = weights.get("encoder.relative_attention_bias.weight")
        max_distance = max_tokens + WIDTH_UNIT
        self._bias = None if table is None else _build_distance_bias(table, max_distance, backend)
        self._tokenizer, side = _read_tokenizer(directory, model_config.tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(max_tokens, direction=side)
        self.truncates_left = side == "left"
        # A Unigram model does not expose its unknown token, which is <unk> by convention.
        unknown_token = getattr(self._tokenizer.model, "unk_token", None) or "<unk>"
        self.unknown_token_id: int | None = self._tokenizer.token_to_id(unknown_token)

    @staticmethod
    def supports_model(directory: Path, model_config: EncoderModelConfig) -> bool:
        """Return True if the model in `directory` is a standard one of the BERT family."""
        config = model_config.config
        return (
            config.get("model_type") in _MODEL_TYPES
            and config.get("hidden_act") == "gelu"
            and config.get("position_embedding_type", "absolute") == "absolute"
            and "quantization_config" not in config
            and not config.get("is_decoder")
            and (directory / "tokenizer.json").exists()
            and (directory / "model.safetensors").exists()
        )

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """Return each text's tokens, cut to the model's limit."""
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]

    def compute_states(self, batch: TokenBatch) -> Array:
        """Return the last hidden states, of shape (tokens, width)."""
        states = self._positions[batch.positions]
        states += self._words[batch.tokens]
        rounded = self._norm(states, self._backend.create_rounded_zeros(states))
        for layer in self._layers:
            rounded = layer(states, rounded, batch, self._bias)
        return states


def _read_tokenizer(directory: Path, settings: Json | None) -> tuple[Tokenizer, str]:
    """Return the tokenizer, and the side from which it cuts long texts."""
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    if settings is None:
        return tokenizer, "right"
    if _is_overridden(tokenizer, settings):
        # Which of the two files wins depends on the tokenizer's class, so transformers decides.
        from tempreg.encoders.transformers_model import load_tokenizer

        loaded = load_tokenizer(directory)
        return loaded.backend_tokenizer, loaded.truncation_side
    saved_side = (tokenizer.truncation or {}).get("direction", "right")
    return tokenizer, settings.get("truncation_side", saved_side)


def _is_overridden(tokenizer: Tokenizer, settings: Json) -> bool:
    """Whether `settings` ask for something other than what `tokenizer` does."""
    normalizer = tokenizer.normalizer
    actual = {
        "do_lower_case": getattr(normalizer, "lowercase", False),
        "strip_accents": getattr(normalizer, "strip_accents", None),
        "tokenize_chinese_chars": getattr(normalizer, "handle_chinese_chars", True),
        "split_special_tokens": False,
    }
    if isinstance(tokenizer.pre_tokenizer, ByteLevel):
        actual["add_prefix_space"] = tokenizer.pre_tokenizer.add_prefix_space
    return any(settings.get(name, value) != value for name, value in actual.items())


def _build_distance_bias(table: Array, max_distance: int, backend: Backend) -> Array:
    """Return MPNet's attention bias, for each head and each offset up to `max_distance`."""
    offsets = np.arange(-max_distance, max_distance + 1)
    buckets = np.digitize(abs(offsets), _BUCKET_STARTS) + 16 * (offsets < 0)
    bucket_indices = backend.copy_to_device(buckets)
    return backend.xp.stack(
        [head_bias[bucket_indices] for head_bias in cast_to_float32(table, backend).T]
    )


def _rename_weights(stored: Weights, model_type: str) -> Weights:
    """Give the weights BERT's names, whichever task's model saved them."""
    weights = {}
    for name, value in stored.items():
        name = name.removeprefix(model_type.removeprefix("xlm-") + ".")
        for stored_name, bert_name in _WEIGHT_NAME_REPLACEMENTS.items():
            name = name.replace(stored_name, bert_name)
        weights[name] = value
    return weights


class TransformerLayer:
    """Self-attention and a feed-forward block, each added to the states and normalised."""

    def __init__(
        self, weights: Weights, name: str, head_count: int, epsilon: float, backend: Backend
    ) -> None:
        def load_linear(*parts: str) -> LinearLayer:
            weight, bias = (
                backend.xp.concatenate([weights[f"{name}.{part}.{suffix}"] for part in parts])
                for suffix in ("weight", "bias")
            )
            return backend.create_linear(weight, bias)

        def load_norm(part: str) -> ResidualLayerNorm:
            return ResidualLayerNorm(weights, f"{name}.{part}.LayerNorm", epsilon, backend)

        self._head_count = head_count
        self._backend = backend
        self._qkv_projection = load_linear(
            *(f"attention.self.{part}" for part in ("query", "key", "value"))
        )
        self._attention_output = load_linear("attention.output.dense")
        self._intermediate = load_linear("intermediate.dense")
        self._output = load_linear("output.dense")
        self._attention_norm = load_norm("attention.output")
        self._output_norm = load_norm("output")

    def __call__(
        self, states: Array, rounded: Array, batch: TokenBatch, bias: Array | None
    ) -> Array:
        """Advance `states` in place. Take and return them `rounded` to the products' type."""
        attended = self._backend.attend(
            self._qkv_projection(rounded), batch.lengths, self._head_count, bias
        )
        rounded = self._attention_norm(states, self._attention_output(attended))
        return self._output_norm(states, self._output(self._intermediate(rounded, gelu=True)))


class ResidualLayerNorm:
    """A residual connection and its layer norm."""

    def __init__(self, weights: Weights, name: str, epsilon: float, backend: Backend) -> None:
        self._scale = cast_to_float32(weights[f"{name}.weight"], backend)
        self._shift = cast_to_float32(weights[f"{name}.bias"], backend)
        self._epsilon = epsilon
        self._backend = backend

    def __call__(self, states: Array, update: Array) -> Array:
        """Add `update` to `states` and normalise them in place. Return them in `update`'s type."""
        self._backend.add_and_normalize(states, update, self._scale, self._shift, self._epsilon)
        return update
