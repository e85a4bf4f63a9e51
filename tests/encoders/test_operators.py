"""Torch does not promise to keep the operators by which the encoder is fastest."""

import numpy as np
import pytest
import torch

from tempreg.compute import linear
from tempreg.data.features import Features
from tempreg.encoders import Encoder
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.runtime import RuntimeOptions


def raise_missing_operator(*_):
    raise AttributeError("no such operator")


def embed_sample(directory):
    linear._has_onednn_operators.cache_clear()
    none = np.empty((2, 0))
    texts = np.array(["a b c", "b"], object)
    encoder = Encoder(EncoderOptions(encoder=str(directory)), RuntimeOptions(precision="full"))
    return encoder.encode(Features(none, none, True, texts)).numbers


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize(
    "changed", [raise_missing_operator, lambda values, *_: torch.zeros(len(values), 32)]
)
def test_missing_or_wrong_private_operators_fall_back_to_public_ones(
    bert, monkeypatch, request, changed
):
    request.addfinalizer(linear._has_onednn_operators.cache_clear)
    usual = embed_sample(bert)
    assert linear._has_onednn_operators(torch.float32)
    monkeypatch.setattr(linear, "_apply_fused_linear", changed)
    assert np.allclose(embed_sample(bert), usual, atol=1e-5)
