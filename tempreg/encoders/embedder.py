"""A loaded encoder: tokenisation, batching and the forward pass."""

import threading
import warnings
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tempreg.compute.hardware import get_gpu_name, is_int16_fastest
from tempreg.compute.parallel import map_local
from tempreg.encoders.backend import Array, Backend, TokenBatch, pack_sequences, plan_batches
from tempreg.encoders.bert import Bert
from tempreg.encoders.config import EncoderModelConfig
from tempreg.encoders.native_backend import IntegerBackend
from tempreg.encoders.pooling import Pooler
from tempreg.errors import InputError
from tempreg.progress import track_progress
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.runtime import RuntimeOptions

_CHARACTERS_PER_TOKEN = 16
"""Several times what prose needs, so cutting a text there loses nothing that the model reads."""
_MAX_TOKENIZED_TEXTS = 16_384
"""Bounds the memory that tokens take."""
_PROBE_TEXT = " a a"

type _PendingBatches = list[tuple[NDArray[np.intp], NDArray[np.float32]]]


class Network(Protocol):
    """A tokenizer and the layers that read its tokens."""

    truncates_left: bool
    """Whether a long text loses its beginning, and not its end."""
    unknown_token_id: int | None
    """The token that replaces text outside the vocabulary, if there is one."""

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """Return each text's tokens, cut to the model's limit."""

    def compute_states(self, batch: TokenBatch) -> Array:
        """Return the last hidden states, in float32, of shape (tokens, width)."""


class Embedder:
    """The model in `directory`, loaded onto `runtime`'s device."""

    def __init__(self, directory: Path, options: EncoderOptions, runtime: RuntimeOptions) -> None:
        self._directory = directory
        self._options = options
        self._runtime = runtime
        self._model_config = model_config = EncoderModelConfig.read(directory, options)
        self._lock = threading.Lock()
        self._backend = backend = _choose_backend(directory, model_config, runtime)
        with backend.use_deterministic_mode():
            try:
                self._network = _load_network(directory, model_config, backend)
                self._skipped_token_count = (
                    0 if model_config.pools_prompt else self._count_prompt_tokens()
                )
                pooling = options.pooling or model_config.get_pooling()
                self._pooler = Pooler(model_config, pooling, self._skipped_token_count, backend)
                prompt_tokens, probe = self._network.tokenize(
                    [self._prepare_text(""), self._prepare_text(_PROBE_TEXT)]
                )
                self._dimension_count = self._start_batch([probe]).shape[1]
            except Exception as error:  # Tokenizers raises nothing more specific.
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                raise InputError(
                    f"--encoder {options.encoder} cannot encode text: {reason}. Choose a text "
                    "model that transformers loads without remote code."
                ) from error
        if model_config.prompt and len(prompt_tokens) == len(probe):
            raise InputError(
                f"The prompt fills all {len(prompt_tokens)} tokens that the encoder reads, so "
                "no text would count. Give a shorter --prompt."
            )

    def embed(self, texts: list[str]) -> NDArray[np.float32]:
        """Return shape (texts, dimensions). Repeats are encoded once; no tokens give zeros."""
        text_indices: dict[str, int] = {}
        rows = [
            text_indices.setdefault(self._truncate_text(text), len(text_indices)) for text in texts
        ]
        distinct = list(text_indices)
        vectors = np.zeros((len(distinct), self._dimension_count), np.float32)
        with track_progress("Encoding", len(distinct)) as advance:
            pending: _PendingBatches = []
            for first_row in range(0, len(distinct), _MAX_TOKENIZED_TEXTS):
                # Meanwhile, a GPU encodes the previous texts.
                sequences = self._tokenize(distinct[first_row : first_row + _MAX_TOKENIZED_TEXTS])
                self._collect_batches(pending, vectors)
                pending = self._start_batches(sequences, first_row, advance)
            self._collect_batches(pending, vectors)
        if len(failed := np.flatnonzero(~np.isfinite(vectors).all(axis=1))):
            vectors[failed] = self._embed_overflowed([distinct[row] for row in failed])
        return vectors if len(distinct) == len(rows) else vectors[rows]

    def measure_unknown_share(self, texts: list[str]) -> float:
        """Return the share of the tokens of `texts` that are the unknown token.

        The prompt and the special tokens that surround every text are not counted.
        """
        prepared = [self._prepare_text(self._truncate_text(text)) for text in ["", *texts]]
        empty, *sequences = self._network.tokenize(prepared)
        unknown = self._network.unknown_token_id
        if unknown is None:
            return 0
        unknown_count = sum(tokens.count(unknown) - empty.count(unknown) for tokens in sequences)
        return unknown_count / max(1, sum(len(tokens) - len(empty) for tokens in sequences))

    def _truncate_text(self, text: str) -> str:
        max_length = self._model_config.max_tokens * _CHARACTERS_PER_TOKEN
        return text[-max_length:] if self._network.truncates_left else text[:max_length]

    def _embed_overflowed(self, texts: list[str]) -> NDArray[np.float32]:
        """Return vectors for texts that overflowed. An outsider's text must stop no update."""
        if not self._backend.is_exact:
            with self._lock:
                exact = self._float32_embedder
            return exact.embed(texts)
        probe_vector = np.zeros((1, self._dimension_count), np.float32)
        self._collect_batches(
            self._start_batches(self._tokenize([_PROBE_TEXT]), 0, lambda _: None), probe_vector
        )
        if not np.isfinite(probe_vector).all():
            raise InputError(
                f"--encoder {self._options.encoder} gives no finite vector even for plain text. "
                "Its weights are damaged; choose another."
            )
        warnings.warn(
            f"The encoder gives no finite vector for {len(texts):,} of the texts, even in float32. "
            "They get vectors of zeros. If this keeps happening, choose another --encoder.",
            stacklevel=2,
        )
        return np.zeros((len(texts), self._dimension_count), np.float32)

    @cached_property
    def _float32_embedder(self) -> Embedder:
        return Embedder(self._directory, self._options, self._runtime.replace(precision="full"))

    def _count_prompt_tokens(self) -> int:
        """Count the tokens up to the prompt's end, which leaves out one that closes every text."""
        if not self._model_config.prompt:
            return 0
        tokens, empty = self._network.tokenize([self._prepare_text(""), ""])
        return len(tokens) - (bool(empty) and tokens[-1] == empty[-1])

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        """Return each text's tokens, or none if none would be pooled."""
        sequences = self._network.tokenize([self._prepare_text(text) for text in texts])
        return [tokens if len(tokens) > self._skipped_token_count else [] for tokens in sequences]

    def _start_batches(
        self, sequences: list[list[int]], first_row: int, advance: Callable[[int], None]
    ) -> _PendingBatches:
        def encode_rows(rows: list[int]) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
            with self._backend.use_deterministic_mode():
                result = self._start_batch([sequences[row] for row in rows])
            advance(len(rows))
            return np.add(rows, first_row), result

        batches = list(plan_batches(sequences, self._backend.batch_tokens))
        return list(map_local(encode_rows, batches, self._runtime))

    def _collect_batches(self, pending: _PendingBatches, vectors: NDArray[np.float32]) -> None:
        self._backend.synchronize()
        for rows, result in pending:
            vectors[rows] = result

    def _prepare_text(self, text: str) -> str:
        text = (self._model_config.prompt + text).encode(errors="replace").decode()
        return text.lower() if self._model_config.lowercase else text

    def _start_batch(self, sequences: list[list[int]]) -> NDArray[np.float32]:
        """Start one batch. Its vectors are valid after the backend has synchronised."""
        batch = pack_sequences(sequences, self._backend)
        return self._backend.copy_to_host(self._pooler(self._network.compute_states(batch), batch))


def _choose_backend(
    directory: Path, model_config: EncoderModelConfig, runtime: RuntimeOptions
) -> Backend:
    suits_runtime = runtime.precision == "auto" and is_int16_fastest()
    suits_model = Bert.supports_model(directory, model_config) and IntegerBackend.supports_config(
        model_config.config
    )
    if suits_runtime and suits_model and not get_gpu_name(runtime):
        return IntegerBackend(runtime)
    from tempreg.encoders.torch_backend import TorchBackend

    return TorchBackend(runtime)


def _load_network(directory: Path, model_config: EncoderModelConfig, backend: Backend) -> Network:
    if Bert.supports_model(directory, model_config):
        return Bert(directory, model_config, backend)
    from tempreg.encoders.transformers_model import TransformersModel

    return TransformersModel(directory, model_config, backend)
