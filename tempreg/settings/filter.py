"""Options of the source filter and the period filter."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from tempreg.settings.base import Settings


def _parse_threshold(value: Any) -> Any:
    if value in ("sampling", "theory"):
        return value
    try:
        if 0 < float(value) <= 1:
            return float(value)
    except TypeError, ValueError:
        pass
    raise ValueError("Give 'sampling', 'theory', or a distance above 0 and at most 1.")


Threshold = Annotated[Literal["sampling", "theory"] | float, BeforeValidator(_parse_threshold)]

PAIRWISE_OPTIONS = frozenset(
    {"discrepancy", "compare", "source_tolerance", "source_threshold", "min_source_rows"}
)
"""The options that only the pairwise filter reads."""


class FilterOptions(Settings):
    """How sources and periods are compared."""

    uses_format_2_rules: ClassVar[bool] = False
    """See `Recipe.with_format_2_rules`."""

    source_filter: Literal["consensus", "pairwise"] = Field(
        "consensus",
        description="How sources are judged. consensus drops those whose labels the others "
        "contradict. pairwise drops those that are far from most others, even honest specialists."
        " It is implied by --discrepancy, --compare, --source-tolerance, --source-threshold and "
        "--min-source-rows.",
    )
    discrepancy: Literal["cross-fitted", "flip"] = Field(
        "cross-fitted",
        description="How the distance between two sources or periods is estimated. flip needs far"
        " more rows than features.",
    )
    compare: Literal["joint", "matched"] = Field(
        "joint",
        description="What counts as a difference. joint includes a different mix of labels. "
        "matched ignores the mix, and so misses more attacks.",
    )
    source_tolerance: float = Field(
        0.05,
        ge=0,
        le=1,
        description="How far apart honest sources may be beyond sampling noise, from 0 to 1.",
    )
    period_tolerance: float = Field(
        0.2,
        ge=0,
        le=1,
        description="How far apart honest periods may be beyond sampling noise, from 0 to 1.",
    )
    source_threshold: Threshold = Field(
        "sampling",
        description="The distance below which two sources count as alike: sampling (the tolerance"
        " plus three standard errors), theory (the VC bound), or a number.",
    )
    period_threshold: Threshold = Field(
        "sampling",
        description="The distance below which two periods count as alike, written as for "
        "--source-threshold.",
    )
    min_source_rows: int = Field(
        100,
        ge=1,
        description="Sources with fewer rows are judged together, and their likeness to another "
        "source does not help it to be trusted.",
    )
    reference_penalty: float = Field(
        6.0,
        gt=0,
        description="With --reference, a larger value spreads the weight over more sources.",
    )

    @model_validator(mode="before")
    @classmethod
    def _infer_pairwise_filter(cls, options: Any) -> Any:
        """Default to the pairwise filter if one of its options is set, as in a format 1 recipe."""
        is_implied = isinstance(options, dict) and PAIRWISE_OPTIONS & options.keys()
        return {"source_filter": "pairwise"} | options if is_implied else options
