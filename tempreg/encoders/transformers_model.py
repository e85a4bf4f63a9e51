"""Encoders outside the BERT family, through transformers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils import logging

from tempreg.encoders.backend import Backend, TokenBatch, split_into_runs
from tempreg.encoders.config import EncoderModelConfig
from tempreg.encoders.torch_backend import TorchBackend
from tempreg.process_state import share_between_threads

_SAFE_LOADING_OPTIONS: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


class TransformersModel:
    """A model that transformers implements itself. Of an encoder and a decoder, the encoder."""

    def __init__(self, directory: Path, model_config: EncoderModelConfig, backend: Backend) -> None:
        assert isinstance(backend, TorchBackend)
        device = backend.device
        dtype = backend.dtype
        with _suppress_logging(), torch.random.fork_rng(devices=[]):
            config = transformers.AutoConfig.from_pretrained(directory, **_SAFE_LOADING_OPTIONS)
            is_text_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
            auto_class = (
                transformers.AutoModelForTextEncoding if is_text_encoder else transformers.AutoModel
            )
            model, loading_info = auto_class.from_pretrained(
                directory,
                dtype="float32",
                use_safetensors=True,
                output_loading_info=True,
                **_SAFE_LOADING_OPTIONS,
            )
        self._tokenizer = load_tokenizer(directory)
        self.truncates_left = (
            model_config.tokenizer is not None and self._tokenizer.truncation_side == "left"
        )
        self.unknown_token_id: int | None = self._tokenizer.unk_token_id
        # Missing weights are drawn at random, so features would differ from run to run.
        if missing := sorted(key for key in loading_info["missing_keys"] if "pooler" not in key):
            raise ValueError(f"it lacks the weights {missing[0]}")
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise ValueError("its tokenizer has no vocabulary")
        float32_modules = model._keep_in_fp32_modules if dtype == torch.float16 else set()
        if model_config.strict_float32 or dtype == torch.float16:
            float32_modules = float32_modules | model._keep_in_fp32_modules_strict
        model = model.get_encoder() if model.config.is_encoder_decoder else model
        # Only the matrix products use half precision.
        # The residual stream needs its precision.
        for name, module in model.named_modules():
            if any(f".{part}." in f".{name}." for part in float32_modules):
                module.forward = partial(_run_in_float32, module.forward, device)
            elif isinstance(module, torch.nn.Linear):
                module.to(dtype)
        self._model = model.to(device)
        self._precision = partial(torch.autocast, device.type, dtype, dtype != torch.float32)
        self._model.config.use_cache = False
        self._max_tokens = model_config.max_tokens

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """Return each text's tokens, cut to the model's limit."""
        return list(self._tokenizer(texts, truncation=True, max_length=self._max_tokens).input_ids)

    def compute_states(self, batch: TokenBatch) -> Tensor:
        """Return the last hidden states, of shape (tokens, width)."""
        with self._precision():
            outputs = [
                self._model(input_ids=run, attention_mask=torch.ones_like(run))
                for run in split_into_runs(batch.tokens, batch.lengths)
            ]
        return torch.cat([output.last_hidden_state.flatten(0, 1) for output in outputs]).float()


def load_tokenizer(directory: Path) -> Any:
    """Return the model's tokenizer, as transformers builds it."""
    with _suppress_logging():
        return transformers.AutoTokenizer.from_pretrained(directory, **_SAFE_LOADING_OPTIONS)


def _run_in_float32(
    forward: Callable[..., Any], device: torch.device, *inputs: Any, **options: Any
) -> Any:
    """Run a module whose values are too large or too fine for half precision."""
    widened = [x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
    with torch.autocast(device.type, enabled=False):
        return forward(*widened, **options)


@share_between_threads
@contextmanager
def _suppress_logging() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": True})
    )
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
