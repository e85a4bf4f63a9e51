"""An encoder's configuration, read from its JSON files."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tempreg.errors import InputError
from tempreg.settings.encoder import LEGACY_ENCODER_RULES, EncoderOptions, Pooling

type Json = dict[str, Any]

MAX_TOKENS = 512
"""Outsiders write the texts, and attention is quadratic in their length."""

_POOLINGS: dict[str, Pooling] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "first",
    "cls_token": "first",
    "lasttoken": "last",
    "max": "max",
    "max_tokens": "max",
}
_SENTENCE_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_TRANSFORMER_DEFAULTS = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    "tokenizer_name_or_path": None,
}
_ENCODER_CLASSES = ("AutoConfig", "AutoModel", "AutoModelForTextEncoding", "AutoModelForMaskedLM")
_UPSTREAMED_MODEL_TYPES = ("eurobert", "gte", "jina_embeddings_v3", "nomic_bert")
"""Architectures that transformers adopted from remote code, which their checkpoints still name."""
_MODULE_DEFAULTS = dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding")


@dataclass(frozen=True)
class OutputModule:
    """A module that follows the pooling."""

    module_type: str
    directory: Path
    has_residual: bool = False


@dataclass(frozen=True)
class EncoderModelConfig:
    """A model's own settings, from transformers' files and sentence-transformers' if present.

    `LEGACY_ENCODER_RULES` do not read the fields that have defaults.
    """

    config: Json
    max_tokens: int
    lowercase: bool
    prompt: str
    """Put before every text."""
    pooling_modes: list[str]
    output_modules: list[OutputModule]
    tokenizer: Json | None = None
    """The tokenizer's settings, which take precedence over those in ``tokenizer.json``."""
    pools_prompt: bool = True
    dimension_count: int | None = None
    """How many of the leading dimensions are kept."""
    strict_float32: bool = False
    """Whether the modules that ask for float32 even under bfloat16 get it."""

    @classmethod
    def read(cls, directory: Path, options: EncoderOptions) -> Self:
        """Read the files in `directory`, with the rules and the prompt of `options`."""
        reads_all_settings = options.encoder_rules != LEGACY_ENCODER_RULES
        try:
            model_config = cls._parse(directory, reads_all_settings)
            unsupported = (
                next(_find_unsupported_settings(directory), None) if reads_all_settings else None
            )
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(
                f"The encoder's files in {directory} cannot be read ({error}). Restore them."
            ) from None
        if _needs_remote_code(model_config.config):
            raise InputError("The encoder brings remote code, which is never run. Choose another.")
        if unsupported:
            raise InputError(
                f"The encoder declares {unsupported}, which is not supported. Choose another."
            )
        return (
            model_config if options.prompt is None else replace(model_config, prompt=options.prompt)
        )

    @classmethod
    def _parse(cls, directory: Path, reads_all_settings: bool) -> Self:
        config = read_json(directory / "config.json")
        tokenizer = read_json(directory / "tokenizer_config.json")
        sentence = (
            _read_sentence_config(directory)
            if reads_all_settings
            else read_json(directory / _SENTENCE_FILES[0])
        )
        model_settings = read_json(directory / "config_sentence_transformers.json")
        limits = [
            sentence.get("max_seq_length") or tokenizer.get("model_max_length"),
            config.get("max_position_embeddings"),
            MAX_TOKENS,
        ]
        modules = _read_modules(directory)
        pooling: Json = next(
            (read_json(p / "config.json") for k, p in modules if k == "Pooling"), {}
        )
        model_config = cls(
            config,
            int(min(limit for limit in limits if limit and limit > 0)),
            sentence.get("do_lower_case", False),
            model_settings.get("prompts", {}).get(model_settings.get("default_prompt_name")) or "",
            _get_pooling_modes(pooling),
            [
                OutputModule(
                    module_type,
                    path,
                    reads_all_settings
                    and read_json(path / "config.json").get("use_residual", False),
                )
                for module_type, path in modules
                if module_type not in ("Transformer", "Pooling")
            ],
        )
        if not reads_all_settings:
            return model_config
        return replace(
            model_config,
            tokenizer=tokenizer,
            pools_prompt=pooling.get("include_prompt", True),
            dimension_count=model_settings.get("truncate_dim"),
            strict_float32=True,
        )

    def get_pooling(self) -> Pooling:
        """Return the declared pooling; the mean if there is none."""
        mode = "+".join(self.pooling_modes) or "mean"
        if mode not in _POOLINGS:
            raise InputError(
                f"The encoder declares the pooling {mode!r}, which is not supported. "
                "Choose --pooling mean, first, last or max."
            )
        return _POOLINGS[mode]


def read_json(path: Path) -> Any:
    """Return the file's content, or an empty mapping if the model has no such file."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def _needs_remote_code(config: Json) -> bool:
    """Return True if `config` names classes for the encoder that transformers does not have.

    Equal class names prove nothing: some models subclass BERT or Qwen2 under the same name.
    """
    overrides_encoder = any(name in (config.get("auto_map") or ()) for name in _ENCODER_CLASSES)
    return overrides_encoder and config.get("model_type") not in _UPSTREAMED_MODEL_TYPES


def _read_sentence_config(directory: Path) -> Json:
    return next(filter(None, (read_json(directory / name) for name in _SENTENCE_FILES)), {})


def _read_modules(directory: Path) -> list[tuple[str, Path]]:
    return [
        (module["type"].rpartition(".")[2], directory / Path(module["path"]).name)
        for module in read_json(directory / "modules.json")
    ]


def _find_unsupported_settings(directory: Path) -> Iterator[str]:
    """Describe each setting that sentence-transformers applies and tempreg does not."""
    if (directory / "adapter_config.json").exists():
        yield "an adapter that is not merged into its weights"
    for module in read_json(directory / "modules.json"):
        if not module["type"].startswith("sentence_transformers."):
            yield f"the module {module['type']}"
    sentence = _read_sentence_config(directory)
    yield from _find_nondefault_settings(sentence, _TRANSFORMER_DEFAULTS)
    for name, arguments in sentence.items():
        if name.endswith(("_args", "_kwargs")) and set(arguments or ()) - {"trust_remote_code"}:
            yield f"{name} = {arguments!r}"
    modules = _read_modules(directory)
    for index, (module_type, path) in enumerate(modules):
        settings = read_json(path / "config.json")
        if module_type == "Transformer" and path != directory and settings:
            yield f"a second model in {path.name}"
        if module_type == "Pooling" and {earlier for earlier, _ in modules[:index]} - {
            "Transformer"
        }:
            yield "a module between the model and its pooling"
        yield from _find_nondefault_settings(settings, _MODULE_DEFAULTS)


def _find_nondefault_settings(settings: Json, defaults: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} = {settings[name]!r}"
        for name, default in defaults.items()
        if settings.get(name) not in (None, default)
    ]


def _get_pooling_modes(pooling: Json) -> list[str]:
    prefix = "pooling_mode_"
    enabled_modes = [key.removeprefix(prefix) for key in pooling if prefix in key and pooling[key]]
    modes = pooling.get("pooling_mode", enabled_modes)
    return [modes] if isinstance(modes, str) else list(modes)
