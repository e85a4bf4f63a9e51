"""Options for training: the recipe of a head, the periods of a run, and the deployed vote."""

from typing import ClassVar, Literal, Self

from pydantic import Field

from tempreg.errors import InputError
from tempreg.settings.base import Settings, TextOrNumber
from tempreg.settings.dataset import DatasetSchema
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.filter import FilterOptions
from tempreg.settings.learner import MAX_TREE_COLUMNS, TABLE_LEARNER, TEXT_LEARNER, LearnerOptions

MAX_HEADS = 65_535
DEFAULT_THRESHOLD = 0.5


class TrainingOptions(FilterOptions, LearnerOptions, EncoderOptions):
    """The rows that a head trains on.

    With its base classes, this is the part of a recipe that `rebuild` can change.
    """

    coverage: int = Field(
        1,
        ge=1,
        le=MAX_HEADS,
        description="How many consecutive periods each head trains on. With more, heads see more "
        "rows, and one poisoned period affects more heads.",
    )
    train_on_reference: bool = Field(
        False,
        description="With --reference: every head also trains on those rows, and takes on their "
        "mix of labels. They must be a recent, random sample.",
    )

    def check_reference(self, reference: object) -> None:
        """Raise InputError if `train_on_reference` is set and `reference` is None."""
        if self.train_on_reference and reference is None:
            raise InputError("--train-on-reference needs trusted rows. Give them with --reference.")


class Recipe(TrainingOptions, DatasetSchema):
    """Everything that determines a head, other than its rows. A model's first run stores it."""

    def with_default_learner(self, column_count: int = 0) -> Self:
        """Return this recipe with `learner`, if it is unset, chosen from the input columns.

        `column_count` is the width of a matrix whose columns the recipe does not list.
        """
        if self.learner:
            return self
        # A very wide table is mostly an embedding, of which a tree sees too little.
        is_wide = max(column_count, len(self.features)) > MAX_TREE_COLUMNS
        linear_options = (self.standardize, self.balance, self.shrinkage, self.prior_weight)
        is_tuned = any(option is not None for option in linear_options)
        is_linear = self.text or self.embedding_width or is_wide or is_tuned
        return self.replace(learner=TEXT_LEARNER if is_linear else TABLE_LEARNER)

    def with_format_2_rules(self) -> Recipe:
        """Return a recipe that reproduces the heads that formats 1 and 2 stored, to verify them.

        Their pipelines got no row weights, and their source filter kept a constant source.
        """
        return _Format2Recipe.from_options(self.get_explicit_options())

    def check_compatibility(self, voting: VotingOptions) -> None:
        """Raise InputError if options of this recipe and of `voting` conflict."""
        if self.positive is None and (self.negative or voting.threshold != DEFAULT_THRESHOLD):
            option = "--negative" if self.negative else "--threshold"
            raise InputError(f"{option} is for a detector. Name the rare label with --positive.")
        if self.source_groups and self.source is None:
            raise InputError("--source-groups needs the column of sources. Name it with --source.")
        if self.source_groups and voting.filter_periods:
            raise InputError(
                "--filter-periods compares whole periods, so one source could push other groups' "
                "heads out of the vote. Use it or --source-groups, not both."
            )
        if voting.size * self.group_count > MAX_HEADS:
            raise InputError(
                f"That makes {voting.size * self.group_count:,} heads, and the limit is "
                f"{MAX_HEADS:,}. Lower --size or --source-groups."
            )


class _Format2Recipe(Recipe):
    uses_format_2_rules: ClassVar[bool] = True


class VotingOptions(Settings):
    """Which heads vote.

    These may change from one deployment to the next.
    """

    size: int = Field(
        12,
        ge=1,
        le=MAX_HEADS,
        description="How many of the newest heads vote. A larger vote survives more poisoned "
        "periods, and follows change more slowly.",
    )
    lag: int = Field(
        0,
        ge=0,
        le=MAX_HEADS,
        description="How many of the newest periods to keep out of the vote, so that fresh poison"
        " has no effect yet.",
    )
    filter_periods: bool = Field(
        False, description="Leave out of the vote the heads whose periods differ from most others."
    )
    threshold: float = Field(
        DEFAULT_THRESHOLD,
        ge=0,
        le=1,
        description="With --positive: a row is positive if its score is above this. A row as "
        "risky as the average scores about 0.5. Changing it retrains nothing.",
    )


class PackagingOptions(Settings):
    """What a deployment carries."""

    bundle_encoder: bool = Field(
        False, description="Copy the encoder into each deployment, for hosts with no model hub."
    )


class PeriodRangeOptions(Settings):
    """The periods of this run."""

    until: TextOrNumber | None = Field(
        None, description="Last period to train on. By default, the last finished one."
    )
    since: TextOrNumber | None = Field(
        None,
        description="Also train heads for the older periods from this one on. You vouch that "
        "their rows were not backdated.",
    )
    allow_partial: bool = Field(
        False,
        description="Seal periods that look incomplete, instead of waiting for more rows. Later "
        "updates do not change a sealed period.",
    )
    full_scan: bool = Field(
        False,
        description="Read the rows from before the vote's first period too, where the source "
        "could skip them, and report how they differ from the sealed ones.",
    )


class LateRowOptions(Settings):
    """Late rows."""

    settle: int = Field(
        0,
        ge=0,
        description="How many periods to wait for late rows and labels before training on a "
        "finished period.",
    )
    late_rows: Literal["report", "arrival"] = Field(
        "report",
        description="What to do with new rows of periods that are already sealed: report only "
        "counts them, and arrival trains on them in the period in which they arrive.",
    )
