"""Small models with random weights, saved as transformers saves them."""

import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tempreg.data.features import Features
from tempreg.encoders import Encoder
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.runtime import RuntimeOptions

WORDS = ["<s>", "<pad>", "</s>", "<unk>", *"abcdefghijklmnopqrstuvwxyz"]
MAX_TOKENS = 160

_BERT = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": MAX_TOKENS + 2,
}
_SHAPES = {
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 2},
    "t5": {"d_model": 32, "num_layers": 2, "num_heads": 4, "d_kv": 8, "d_ff": 48},
}


def save_model(directory, model_type="bert", auto=None, **changes):
    """Save a model and its tokenizer, and return the part of it that encodes."""
    shape = _SHAPES.get(model_type, _BERT) | changes
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(WORDS), pad_token_id=1, **shape
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = (auto or transformers.AutoModel).from_config(config).eval()
        # Biases start at 0 and scales at 1, which would hide a mix-up among them.
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(directory)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if model_type != "gpt2":
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_max_length=MAX_TOKENS, unk_token="<unk>"
    ).save_pretrained(directory)
    return model.get_encoder() if model_type == "t5" else model.base_model


def write_module_configs(directory, modules, files):
    """Add sentence-transformers' files."""
    listed = [
        {"type": f"sentence_transformers.models.{model_type}", "path": model_type}
        for model_type in modules
    ]
    for name, content in ({"modules.json": listed} | files).items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(json.dumps(content))


def create_encoder(name, **options):
    options["encoder"] = str(name)
    return Encoder(EncoderOptions.from_options(options), RuntimeOptions.from_options(options))


def embed_texts(encoder, texts):
    none = np.empty((len(texts), 0))
    features = Features(none.astype(np.float32), none.astype(np.uint64), True, np.array(texts, "O"))
    return encoder.encode(features).numbers


def generate_texts(lengths):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(WORDS[4:], length)) for length in lengths]


def compute_cosines(actual, expected):
    norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
    return (actual * expected).sum(axis=1) / norms
