"""Values past float16's range, as on GPUs that lack bfloat16."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from tempreg.encoders.embedder import Embedder
from tempreg.errors import InputError
from tests.encoders.models import (
    WORDS,
    compute_cosines,
    create_encoder,
    embed_texts,
    generate_texts,
    save_model,
)

TEXTS = generate_texts([3, 20, 7])


@pytest.fixture(autouse=True)
def float16(monkeypatch):
    monkeypatch.setattr("tempreg.encoders.torch_backend.get_half_dtype", lambda _: torch.float16)


def scale_weights(directory, ending, factor, rows=slice(None)):
    weights = load_file(directory / "model.safetensors")
    for name in weights:
        if name.endswith(ending):
            weights[name][rows] *= factor
    save_file(weights, directory / "model.safetensors", {"format": "pt"})


def test_modules_declared_in_float32_stay_so(tmp_path, monkeypatch):
    save_model(tmp_path, "t5")
    scale_weights(tmp_path, "wo.weight", 1e5)
    monkeypatch.delattr(Embedder, "_embed_overflowed")
    exact = embed_texts(create_encoder(tmp_path, precision="full"), TEXTS)
    assert compute_cosines(embed_texts(create_encoder(tmp_path), TEXTS), exact).min() > 0.999


def test_texts_that_overflow_are_encoded_again_in_float32(tmp_path):
    save_model(tmp_path, "t5")
    scale_weights(tmp_path, "wi.weight", 1e5)
    exact = embed_texts(create_encoder(tmp_path, precision="full"), TEXTS)
    np.testing.assert_array_equal(embed_texts(create_encoder(tmp_path), TEXTS), exact)


def test_a_text_too_large_for_integers_is_encoded_again_and_alone(bert, monkeypatch):
    monkeypatch.setattr("tempreg.encoders.embedder.is_int16_fastest", lambda: True)
    usual = embed_texts(create_encoder(bert), ["a b", "c"])
    scale_weights(bert, "word_embeddings.weight", np.inf, WORDS.index("z"))
    with pytest.warns(UserWarning, match="no finite vector for 1 of the texts") as caught:
        vectors = embed_texts(create_encoder(bert), ["a b", "a z", "c"])
    assert len(caught) == 1
    np.testing.assert_array_equal(vectors, [usual[0], 0 * usual[0], usual[1]])


def test_a_text_that_fails_even_in_float32_is_reported_and_stops_no_other(tmp_path):
    save_model(tmp_path, "t5")
    scale_weights(tmp_path, "shared.weight", np.nan, WORDS.index("z"))
    with pytest.warns(UserWarning, match="no finite vector for 1 of the texts"):
        vectors = embed_texts(create_encoder(tmp_path), ["a b", "a z", "c"])
    assert np.isfinite(vectors).all()
    assert vectors.any(axis=1).tolist() == [True, False, True]


def test_a_model_that_fails_on_plain_text_is_refused(tmp_path):
    save_model(tmp_path, "t5")
    scale_weights(tmp_path, "wo.weight", np.nan)
    with pytest.raises(InputError, match="weights are damaged"):
        embed_texts(create_encoder(tmp_path), TEXTS)
