"""Options for predicting, serving and publishing."""

from pydantic import Field, field_validator

from tempreg.settings.base import ALL_THREATS, Alias, Settings, normalize_threat


class PredictOptions(Settings):
    """What is returned."""

    min_earliness: int = Field(
        0,
        ge=0,
        description="Withhold a prediction unless it survives poisoning of this many of the most "
        "recent periods.",
    )
    min_duration: int = Field(
        0,
        ge=0,
        description="Withhold a prediction unless it survives poisoning of any this many periods "
        "in a row.",
    )
    min_periods: int = Field(
        0,
        ge=0,
        description="Withhold a prediction unless it survives poisoning of any this many periods.",
    )
    min_sources: int = Field(
        0,
        ge=0,
        description="With source groups: withhold a prediction unless it survives any this many "
        "dishonest sources.",
    )
    lost_sources: int = Field(
        0,
        ge=0,
        description="With source groups: give radii in time and score bounds that hold even if "
        "this many sources are dishonest in every period as well.",
    )
    threshold: float | None = Field(
        None, ge=0, le=1, description="For a detector: use this threshold and not the stored one."
    )
    score_bounds: str | None = Field(
        None,
        description="For a detector: add score_low and score_high, between which the score stays "
        "under a threat such as duration=2, earliness=3, periods=2 or sources=1.",
    )
    details: bool = Field(
        False, description="Add vote share, runner-up and class scores, which are not certified."
    )

    @field_validator("score_bounds")
    @classmethod
    def _normalize_score_bounds(cls, text: str | None) -> str | None:
        return normalize_threat(text) if text and text.strip(" ") else None

    @property
    def min_radii(self) -> dict[str, int]:
        """The minimum radius for each threat, below which a prediction is withheld."""
        return {name: radius for name in ALL_THREATS if (radius := getattr(self, f"min_{name}"))}

    @property
    def score_threat(self) -> dict[str, int]:
        """The keywords of `certify_scores`. `lost_sources` are lost in addition to the threat."""
        if not self.score_bounds:
            return {}
        name, _, radius = self.score_bounds.partition("=")
        threat = {name: int(radius)}
        if self.lost_sources:
            threat["sources"] = threat.get("sources", 0) + self.lost_sources
        return threat


class AliasOptions(Settings):
    """Publishing and serving."""

    alias: Alias = Field(
        "champion",
        description="The MLflow alias that a published copy gets, or that a server follows.",
    )


class ServeOptions(AliasOptions):
    """The server."""

    host: str = Field(
        "127.0.0.1",
        min_length=1,
        description="The address to listen on. The server has no authentication, so put a proxy "
        "in front of any other.",
    )
    port: int = Field(5001, ge=1, le=65_535, description="The port to listen on.")
    max_request_bytes: int = Field(
        8_000_000, ge=1, description="Refuse a request whose body is larger than this."
    )
    max_request_rows: int = Field(
        10_000, ge=1, description="Refuse a request that has more rows than this."
    )
    max_unpacked_bytes: int = Field(
        32_000_000,
        ge=1,
        description="Refuse a request whose numbers, categories and texts take more memory than "
        "this once decoded. Decoding may use 8 times as much.",
    )
    max_response_bytes: int = Field(
        64_000_000, ge=1, description="Refuse a request whose response would be larger than this."
    )
    max_request_seconds: float = Field(
        120, gt=0, description="Refuse a request that takes longer than this to decode or compute."
    )
