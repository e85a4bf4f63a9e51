"""Texts to embeddings, by a frozen and pinned model. The model loads with the first text."""

from tempreg.encoders.encoder import Encoder, encode_period
from tempreg.encoders.pinning import pin

__all__ = ["Encoder", "encode_period", "pin"]
