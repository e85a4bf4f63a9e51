"""Options of the promotion gate and of the alias change."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from tempreg.settings.base import THREAT_PATTERN, Alias, OneOrMany, Settings

Proportion = Annotated[float, Field(ge=0, le=1)]

_PROPORTION_PATTERN = r"(0?\.\d+|0|1|1\.0*)"
_LABEL_MINIMUM = re.compile(rf"(?:(.+)=)?\s*{_PROPORTION_PATTERN}")
_RADIUS_MINIMUM = re.compile(rf"{THREAT_PATTERN}=(\d+):{_PROPORTION_PATTERN}")


def parse_label_minimum(text: str) -> tuple[str, float]:
    """Parse ``LABEL=SHARE``. A missing label is returned as "": a detector's positive label."""
    if not (match := _LABEL_MINIMUM.fullmatch(text)):
        raise ValueError("write a label and a share from 0 to 1, as in spam=0.9")
    return match[1] or "", float(match[2])


def parse_radius_minimum(text: str) -> tuple[str, int, float]:
    """Parse ``THREAT=RADIUS:SHARE``."""
    if not (match := _RADIUS_MINIMUM.fullmatch(text)):
        raise ValueError("write earliness, duration, periods or sources, as in earliness=3:0.4")
    return match[1], int(match[2]), float(match[3])


LabelMinimum = Annotated[str, AfterValidator(lambda text: parse_label_minimum(text) and text)]
RadiusMinimum = Annotated[str, AfterValidator(lambda text: parse_radius_minimum(text) and text)]


class GateOptions(Settings):
    """The gate: checks before promotion, stored with the model."""

    min_accuracy: Proportion = Field(
        0, description="Promote only with at least this accuracy, from 0 to 1."
    )
    min_recall: OneOrMany[LabelMinimum] = Field(
        (),
        description="Promote only with at least this recall of a label, such as spam=0.9. "
        "A detector needs only the share.",
    )
    min_precision: OneOrMany[LabelMinimum] = Field(
        (), description="Promote only with at least this precision of a label, such as spam=0.9."
    )
    require: OneOrMany[RadiusMinimum] = Field(
        (),
        description="Promote only if enough rows are both right and certified. earliness=3:0.4 "
        "asks that 40% survive poisoning of the last 3 periods.",
    )
    min_pr_auc: Proportion = Field(
        0,
        description="For a detector: promote only with at least this area under the "
        "precision-recall curve.",
    )
    max_false_positive_rate: Proportion = Field(
        1, description="For a detector: the largest allowed share of negative rows that it flags."
    )
    min_certified_recall: OneOrMany[RadiusMinimum] = Field(
        (),
        description="For a detector: periods=2:0.2 asks that 20% of the positive rows are found "
        "and would be found with any 2 periods poisoned.",
    )
    max_drop: Proportion | None = Field(
        None,
        description="The largest allowed drop from the champion's accuracy, or a detector's "
        "PR-AUC, from 0 to 1. By "
        "default 0.02 plus three standard errors.",
    )
    max_changed: Proportion = Field(
        1,
        description="The largest allowed share of predictions that differ from the champion's, "
        "from 0 to 1.",
    )
    max_untrusted: int | None = Field(
        None,
        ge=0,
        description="The largest allowed number of heads whose periods differ from most others. "
        "By default, no limit.",
    )

    @property
    def needs_detector(self) -> bool:
        """Whether any of its rules can only be checked on a detector."""
        labels = [
            parse_label_minimum(minimum)[0] for minimum in (*self.min_recall, *self.min_precision)
        ]
        has_detector_rule = (
            self.min_pr_auc or self.max_false_positive_rate < 1 or self.min_certified_recall
        )
        return bool(has_detector_rule) or "" in labels

    @property
    def needs_source_groups(self) -> bool:
        """Whether any of its rules requires a certificate against sources."""
        minimums = (*self.require, *self.min_certified_recall)
        return any(parse_radius_minimum(minimum)[0] == "sources" for minimum in minimums)


class PromotionOptions(Settings):
    """Promotion."""

    alias: Alias = Field(
        "champion",
        description="The MLflow alias that a promoted version gets.",
    )
    force: bool = Field(False, description="Promote even if the gate refuses. Needs --reason.")
    reason: str | None = Field(None, description="Why, for the model's history.")

    @model_validator(mode="after")
    def _check_reason_and_alias(self) -> Self:
        if self.force and not (self.reason or "").strip():
            raise ValueError("--force needs a --reason, which goes into the model's history.")
        if self.alias.lower() == "challenger":
            raise ValueError(f"--alias {self.alias} is reserved. Choose another, such as staging.")
        return self
