"""A model of the default encoder's shape with random weights, for checks that reach no hub."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tempreg.encoders.backend import Weights

_WIDTH = 384
_LAYER_COUNT = 6
_HEAD_COUNT = 12
_POSITION_COUNT = 256
_LINEAR_SHAPES = {
    "attention.self.query": (_WIDTH, _WIDTH),
    "attention.self.key": (_WIDTH, _WIDTH),
    "attention.self.value": (_WIDTH, _WIDTH),
    "attention.output.dense": (_WIDTH, _WIDTH),
    "intermediate.dense": (4 * _WIDTH, _WIDTH),
    "output.dense": (_WIDTH, 4 * _WIDTH),
}


def save_synthetic_model(directory: Path, texts: Iterable[str]) -> None:
    """Write a model to `directory` whose vocabulary is the words of `texts`."""
    words = sorted({word for text in texts for word in text.split() if word.isalpha()})
    vocabulary = {word: index for index, word in enumerate(["[UNK]", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(directory / "tokenizer.json"))

    shapes = {
        "embeddings.word_embeddings.weight": (len(vocabulary), _WIDTH),
        "embeddings.position_embeddings.weight": (_POSITION_COUNT, _WIDTH),
    }
    norms = ["embeddings.LayerNorm"]
    for layer in (f"encoder.layer.{index}" for index in range(_LAYER_COUNT)):
        shapes |= {f"{layer}.{name}.weight": shape for name, shape in _LINEAR_SHAPES.items()}
        norms += [f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm"]
    rng = np.random.default_rng(0)
    weights: Weights = {
        name: 0.02 * rng.standard_normal(s, np.float32) for name, s in shapes.items()
    }
    weights |= {f"{norm}.weight": np.ones(_WIDTH, np.float32) for norm in norms}
    biases = {n.replace("weight", "bias"): np.zeros(len(w), np.float32) for n, w in weights.items()}
    save_file(weights | biases, directory / "model.safetensors")

    config = {
        "model_type": "bert",
        "hidden_act": "gelu",
        "hidden_size": _WIDTH,
        "intermediate_size": 4 * _WIDTH,
        "num_hidden_layers": _LAYER_COUNT,
        "num_attention_heads": _HEAD_COUNT,
    }
    (directory / "config.json").write_text(json.dumps(config))
