"""Options of the encoder that converts text to embeddings."""

from typing import Literal

from pydantic import Field

from tempreg.settings.base import Settings

Pooling = Literal["mean", "first", "last", "max"]

LEGACY_ENCODER_RULES = 1
NEWEST_ENCODER_RULES = 2


class EncoderOptions(Settings):
    """The frozen text encoder."""

    encoder: str = Field(
        "sentence-transformers/all-MiniLM-L6-v2",
        min_length=1,
        description="A transformers text model, by name or directory.",
    )
    revision: str | None = Field(
        None, description="The encoder's revision. Pinned on the first run."
    )
    encoder_digest: str | None = Field(
        None,
        pattern="^([0-9a-f]{40})?$",  # Models of formats 1 and 2 have the empty string.
        description="The digest of the encoder's files, which every host checks before it loads "
        "them. Pinned on the first run.",
    )
    pooling: Pooling | None = Field(
        None,
        description="How a text's tokens become one vector. By default, as the model declares.",
    )
    prompt: str | None = Field(
        None,
        description="Put before every text, such as 'query: ' for E5. "
        "By default, as the model declares.",
    )
    encoder_rules: int | None = Field(
        None,
        ge=LEGACY_ENCODER_RULES,
        le=NEWEST_ENCODER_RULES,
        description="Which of the encoder's own settings are followed: 2 follows or refuses each, "
        "and 1 ignores some, as models of format 1 do. Pinned to the newest on the first run.",
    )
