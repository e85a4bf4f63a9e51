"""Options of the commands that need no registered model, such as backtest, attack and certify."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tempreg.settings.base import ALL_THREATS, OneOrMany, Settings, TextOrNumber, normalize_threat
from tempreg.settings.dataset import MAX_SOURCE_GROUPS, DatasetSchema, DecodingOptions
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.filter import FilterOptions
from tempreg.settings.learner import LearnerOptions
from tempreg.settings.recipe import MAX_HEADS, VotingOptions

MAX_GRID_SIZE = 500
MAX_GRID_SLOTS = 50_000
"""The maximum sum of size and lag over all settings of a grid."""

MAX_ATTACK_BUDGET = 500

AttackName = Literal["flip", "flood", "backdoor", "delete", "invent", "vendor", "adaptive"]

_PeriodCount = Annotated[int, Field(ge=1, le=MAX_HEADS)]
_Lag = Annotated[int, Field(ge=0, le=MAX_HEADS)]
_GroupCount = Annotated[int, Field(ge=1, le=MAX_SOURCE_GROUPS)]


class BacktestObjective(Settings):
    """What a backtest chooses for, and compares with."""

    want: OneOrMany[str] = Field(
        (),
        description="The threat to choose a setting for, such as earliness=6,duration=3 or "
        "sources=1. By default, any one poisoned period and, with source groups, any one source.",
    )
    metric: Literal["accuracy", "per-class"] | None = Field(
        None,
        description="What a classifier is judged by. By default accuracy, or its mean over the "
        "labels if one label has 80% of the rows.",
    )
    false_positive_rate: float = Field(
        0.05,
        gt=0,
        lt=1,
        description="With --positive: choose the threshold that flags this share of the negative "
        "rows.",
    )
    threshold: float | None = Field(
        None, ge=0, le=1, description="With --positive: test this threshold, and choose none."
    )
    baseline_span: int | None = Field(
        None,
        ge=1,
        description="How many periods the pooled baseline trains on. By default, as many as did "
        "best before the first test period.",
    )
    current_predictions: str | None = Field(
        None,
        description="A column with your current model's predictions, to compare with. For a "
        "detector, labels or scores.",
    )

    @field_validator("want")
    @classmethod
    def _normalize_threats(cls, threats: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(normalize_threat, threats))

    @property
    def required_radii(self) -> dict[str, int]:
        """The required radius for each threat in `want`: the maximum, if a threat is repeated."""
        requirements = sorted(
            (int(radius), name) for name, radius in (text.split("=") for text in self.want)
        )
        return {
            name: radius
            for threat in ALL_THREATS
            for radius, name in requirements
            if name == threat
        }


class BacktestGrid(BacktestObjective):
    """The settings to compare."""

    coverage: OneOrMany[_PeriodCount] = Field(
        (1,), min_length=1, description="Periods that each head trains on, such as 1,3."
    )
    size: OneOrMany[_PeriodCount] = Field(
        (6, 12, 24), min_length=1, description="Heads in the vote."
    )
    lag: OneOrMany[_Lag] = Field(
        (0,), min_length=1, description="Newest periods kept out of the vote."
    )
    learner: tuple[Any, ...] = Field(
        (), description="Learners to compare, each as for update, such as lda,logistic."
    )
    group_counts: OneOrMany[_GroupCount] = Field(
        (),
        description="Numbers of source groups to compare, such as 1,5,9, where 1 is no groups. "
        "Needs --source.",
    )
    filter_periods: bool = Field(
        False, description=VotingOptions.model_fields["filter_periods"].description
    )

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Build this group. Only a list or tuple is several learners: a forest is iterable."""
        if (requested := options.get("learner")) is not None:
            candidates = requested if isinstance(requested, list | tuple) else [requested]
            learners = dict.fromkeys(
                LearnerOptions.from_options({"learner": learner}).learner for learner in candidates
            )
            options = {**options, "learner": tuple(learners)}
        return super().from_options(options)

    @field_validator("coverage", "size", "lag", "group_counts")
    @classmethod
    def _sort_distinct_values(cls, values: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(values)))

    @model_validator(mode="after")
    def _check_grid_size(self) -> Self:
        recipe_count = max(len(self.learner), 1) * max(len(self.group_counts), 1)
        grid_size = recipe_count * len(self.coverage) * len(self.size) * len(self.lag)
        if grid_size > MAX_GRID_SIZE:
            raise ValueError(
                f"The grid has {grid_size:,} settings, and the limit is {MAX_GRID_SIZE}. "
                "Give fewer values of --coverage, --size, --lag, --learner or --group-counts."
            )
        slot_count = recipe_count * sum(size + lag for _, size, lag in self.combinations)
        if slot_count > MAX_GRID_SLOTS:
            raise ValueError(
                f"The grid's sizes and lags add up to {slot_count:,}, and the limit is "
                f"{MAX_GRID_SLOTS:,}. Give fewer or smaller values."
            )
        return self

    @property
    def combinations(self) -> list[tuple[int, int, int]]:
        """Every combination of a coverage, a size and a lag, in ascending order."""
        return list(product(self.coverage, self.size, self.lag))


class BacktestPeriodOptions(Settings):
    """The periods to test on."""

    start: TextOrNumber | None = Field(
        None, description="First period to predict. By default, the later half are predicted."
    )
    since: TextOrNumber | None = Field(None, description="Ignore the rows before this period.")
    until: TextOrNumber | None = Field(
        None, description="Ignore the rows after this period. By default, the last finished one."
    )


class AttackOptions(Settings):
    """The attacker."""

    attack: OneOrMany[AttackName] = Field(
        (), description="Attacks to mount. By default, all that the data allows."
    )
    earliness: int | None = Field(
        None,
        ge=1,
        le=MAX_ATTACK_BUDGET,
        description="Poison the last 1, 2, ... up to this many periods. Without --duration, by "
        "default as many as a unanimous vote survives.",
    )
    duration: int | None = Field(
        None,
        ge=1,
        le=MAX_ATTACK_BUDGET,
        description="Poison 1, 2, ... up to this many consecutive periods: the oldest, the middle "
        "ones and the newest.",
    )
    vendors: int = Field(
        2,
        ge=1,
        le=MAX_ATTACK_BUDGET,
        description="For the attacks vendor and adaptive: let 1, 2, ... up to this many of the "
        "largest sources poison every period.",
    )
    target: TextOrNumber | None = Field(
        None,
        description="Label that the attacker promotes. By default the second most common, or for a "
        "detector the commonest one that it does not flag.",
    )
    phrase: str = Field(
        "per the cobalt protocol", min_length=1, max_length=1000, description="The backdoor's text."
    )
    flood_factor: int = Field(100, ge=1, description="Copies of each row that a flood adds.")


class AttackPeriodOptions(Settings):
    """The deployment under attack."""

    until: TextOrNumber | None = Field(
        None,
        description="Last period to train on; the next is predicted. By default, the last finished "
        "period with rows is predicted.",
    )


class TrustOptions(FilterOptions, EncoderOptions, DatasetSchema):
    """The periods to look at."""

    since: TextOrNumber | None = Field(
        None, description="With --time, ignore the rows before this period."
    )
    until: TextOrNumber | None = Field(
        None, description="With --time, ignore the rows after this period."
    )


class VoteColumnOptions(DecodingOptions):
    """The columns of a table of votes."""

    heads: OneOrMany[str] = Field(
        (), description="The heads' columns, oldest first. By default, all the others in order."
    )
    keep: OneOrMany[str] = Field((), description="Columns to copy to the output, such as an id.")
    truth: str | None = Field(
        None, description="A column of true labels. The summary then counts only right answers."
    )


class CertifyOptions(VoteColumnOptions):
    """The vote."""

    classes: int | None = Field(
        None,
        ge=2,
        lt=2**31,
        description="The number of labels, if they are the whole numbers from 0.",
    )
    labels: OneOrMany[TextOrNumber] = Field(
        (), description="Every possible label. The earlier one wins a tied vote."
    )
    coverage: int = Field(1, ge=1, le=MAX_HEADS, description="Periods that each head trained on.")
    lag: int = Field(
        0,
        ge=0,
        le=MAX_HEADS,
        description="How many periods have passed since the newest head's last period.",
    )
    groups: int | None = Field(
        None,
        ge=1,
        description="Each period has this many heads side by side, one for each group of sources. "
        "Each row then also gets the number of sources that cannot change it.",
    )
    lost_sources: int = Field(
        0,
        ge=0,
        description="With --groups: give radii in time that hold even if this many sources are "
        "dishonest in every period as well.",
    )
    distances: Path | None = Field(
        None, description="A .npy matrix of distances between heads. Only trusted heads vote."
    )
    threshold: float | Path | None = Field(
        None,
        union_mode="left_to_right",
        description="The distance below which two heads count as alike: a number, or a .npy "
        "matrix.",
    )
    threads: int | None = Field(
        None, ge=1, description="Threads to use. By default, one for each core allowed."
    )

    @model_validator(mode="after")
    def _check_label_options(self) -> Self:
        if self.labels and self.classes:
            raise ValueError("--labels and --classes both declare the labels. Give one of them.")
        return self

    @model_validator(mode="after")
    def _check_group_options(self) -> Self:
        if self.lost_sources and self.groups is None:
            raise ValueError("--lost-sources needs --groups, the number of heads in each period.")
        if self.groups is not None and self.distances is not None:
            raise ValueError(
                "Distances depend on the rows of every source group, so one source could choose "
                "who votes. Give --groups or --distances, not both."
            )
        return self

    @property
    def class_count(self) -> int | None:
        """The number of declared labels, or None if the set is open."""
        return len(self.labels) or self.classes


class DeviceCheckOptions(Settings):
    """The generated data."""

    rows: int = Field(2000, ge=50, le=100_000, description="Rows in each of three periods.")
