"""What a backtest evaluates: the settings of its grid, and the test periods with their split."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tempreg.data.dataset import Dataset
from tempreg.data.features import Selection
from tempreg.data.parsing import PeriodRange
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.ensemble.fitting import mark_rows_outside_reference
from tempreg.ensemble.schedule import Schedule
from tempreg.errors import InputError
from tempreg.settings.base import format_flag
from tempreg.settings.evaluation import BacktestGrid, BacktestPeriodOptions
from tempreg.settings.learner import CustomEstimator
from tempreg.settings.recipe import Recipe, VotingOptions

type BlockIndices = Sequence[int]

_T_QUANTILES = {3: 4.303, 4: 3.182, 5: 2.776, 6: 2.571, 7: 2.447, 8: 2.365}
"""Student's t quantile for a two-sided 95% interval, by the number of blocks."""


@dataclass(frozen=True)
class Setting:
    """One point of the grid: an ensemble configuration that `update` could deploy."""

    schedule: Schedule
    learner: str
    """The learner's name, which is unique within the grid."""
    group_count: int | None
    recipe: Recipe = field(compare=False)
    has_other_learners: bool = field(compare=False)
    """Whether the grid has several learners, so that `str` includes `learner`."""

    @property
    def undefended_setting(self) -> Self:
        """The setting of its newest head alone, trained on the rows of all sources."""
        recipe = self.recipe.replace(source=None, source_groups=None)
        schedule = Schedule(self.schedule.coverage)
        return replace(self, schedule=schedule, group_count=None, recipe=recipe)

    @property
    def result_fields(self) -> dict[str, Any]:
        """The fields that identify it in a `SettingMetrics`."""
        return dict(self.schedule._asdict(), learner=self.learner, source_groups=self.group_count)

    @property
    def update_options(self) -> dict[str, Any]:
        """The options of ``update`` that deploy it."""
        learner = self.recipe.learner
        has_no_factory = isinstance(learner, CustomEstimator) and ":" not in learner.name
        return self.schedule._asdict() | {
            "learner": "package.module:factory" if has_no_factory else str(learner),
            "source_groups": self.recipe.source_groups,
        }

    def __str__(self) -> str:
        groups = [f"{self.group_count} source groups"] if self.group_count else []
        return ", ".join([*[self.learner] * self.has_other_learners, str(self.schedule), *groups])


def expand_grid(grid: BacktestGrid, recipe: Recipe) -> list[Setting]:
    """Return every combination of the values in `grid`, with the schema of `recipe`."""
    learners = grid.learner or (recipe.with_default_learner().learner,)
    settings = []
    for learner, name in zip(learners, _name_learners(learners), strict=True):
        for variant in _expand_group_counts(grid, recipe.replace(learner=learner)):
            group_count = variant.group_count if variant.source_groups else None
            for schedule in map(Schedule._make, grid.combinations):
                settings.append(Setting(schedule, name, group_count, variant, len(learners) > 1))
    return settings


def validate_grid(grid: BacktestGrid, recipe: Recipe) -> None:
    """Raise `InputError` for incompatible options, before any row is read."""
    detector_options = sorted(
        grid.get_explicit_options().keys() & {"threshold", "false_positive_rate"}
    )
    if detector_options and recipe.positive is None:
        flag = format_flag(detector_options[0])
        raise InputError(f"{flag} is for a detector. Name the rare label with --positive.")
    if len(detector_options) > 1:
        raise InputError("--false-positive-rate selects the --threshold. Give one of the two.")
    if grid.metric and recipe.positive is not None:
        raise InputError("With --positive, the metrics are recall and PR-AUC. Omit --metric.")
    if grid.group_counts and recipe.source_groups:
        raise InputError("Give --source-groups to test one grouping, or else --group-counts.")
    if grid.group_counts and recipe.source is None:
        raise InputError("--group-counts needs the column of sources. Name it with --source.")
    recipes = _expand_group_counts(grid, recipe)
    if "sources" in grid.required_radii and not any(variant.source_groups for variant in recipes):
        raise InputError("--want sources=N needs --source, and --source-groups or --group-counts.")
    for variant in recipes:
        variant.check_compatibility(
            VotingOptions(size=max(grid.size), filter_periods=grid.filter_periods)
        )


def _expand_group_counts(grid: BacktestGrid, recipe: Recipe) -> list[Recipe]:
    group_counts = [count if count > 1 else None for count in grid.group_counts]
    return [recipe.replace(source_groups=count) for count in group_counts] or [recipe]


def _name_learners(learners: Sequence[Any]) -> list[str]:
    """Return unique names: several estimators of one class get a numeric suffix."""
    names = list(map(str, learners))
    return [
        f"{name} {names[:index].count(name) + 1}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


@dataclass(frozen=True)
class PeriodSpan:
    """Consecutive test periods, and the blocks of a `PeriodSplit` that contain them."""

    periods: Sequence[Period]
    blocks: BlockIndices

    @property
    def range_text(self) -> str:
        """The periods in option syntax, such as ``2017-01..2017-06``."""
        return f"{self.periods[0]}..{self.periods[-1]}"

    def __str__(self) -> str:
        first = self.periods[0]
        last = self.periods[-1]
        if first.unit == "index":
            return f"period {first}" if first == last else f"periods {first} to {last}"
        return str(first) if first == last else f"{first} to {last}"


@dataclass(frozen=True)
class PeriodSplit:
    """Test `periods` in blocks: block 0 is the validation half, and up to 8 more the holdout."""

    periods: Sequence[Period]

    @cached_property
    def period_blocks(self) -> NDArray[np.intp]:
        """The block index of each period."""
        validation_count = len(self.periods) // 2
        holdout_count = len(self.periods) - validation_count
        block_count = min(holdout_count, max(_T_QUANTILES))
        holdout_blocks = 1 + np.arange(holdout_count) * block_count // holdout_count
        return np.concatenate([np.zeros(validation_count, np.intp), holdout_blocks])

    @cached_property
    def all_tests(self) -> PeriodSpan:
        """All test periods."""
        return PeriodSpan(self.periods, range(self.period_blocks[-1] + 1))

    @cached_property
    def validation(self) -> PeriodSpan:
        """The earlier half, which selects the setting. Empty if only one period is tested."""
        return PeriodSpan(self.periods[: len(self.periods) // 2], [0])

    @cached_property
    def holdout(self) -> PeriodSpan:
        """The later half, whose metrics are reported, free of selection bias."""
        return PeriodSpan(self.periods[len(self.periods) // 2 :], self.all_tests.blocks[1:])

    def estimate_margin(self, statistic: Callable[[BlockIndices], float]) -> float | None:
        """Return half the width of a 95% interval for `statistic` on the holdout blocks.

        Rows of the same and of adjacent periods are correlated, so this is a block jackknife.
        With fewer than three blocks, the result is None.
        """
        blocks = self.holdout.blocks
        if len(blocks) not in _T_QUANTILES:
            return None
        estimates = [statistic([b for b in blocks if b != omitted]) for omitted in blocks]
        margin = _T_QUANTILES[len(blocks)] * np.sqrt((len(blocks) - 1) * np.var(estimates))
        return None if np.isnan(margin) else float(margin)


@dataclass(frozen=True)
class Timeline:
    """The periods that have rows and are within --since and --until."""

    periods: Sequence[Period]
    test_periods: Sequence[Period]
    """The suffix of `periods` from --start on. At least one period precedes it."""
    _scored_rows: Mapping[Period, Selection] = field(default_factory=dict)

    def get_scored_rows(self, period: Period) -> Selection:
        """Return the selection of the rows of `period` that the metrics include."""
        return self._scored_rows.get(period, slice(None))

    def exclude_reference(self, reference: PeriodData, dataset: Dataset[Recipe]) -> Self:
        """Return a timeline that scores no test row whose inputs occur in `reference`."""
        scored_rows = {
            p: mark_rows_outside_reference(dataset.get_rows_without_inputs(p), reference)
            for p in self.test_periods
        }
        return replace(self, _scored_rows=scored_rows)

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset[Recipe],
        range_options: BacktestPeriodOptions,
        period_range: PeriodRange,
    ) -> Self:
        """Split the periods of `dataset` in `period_range` into history and test periods."""
        schema = dataset.schema
        since, until = period_range
        periods = [p for p in dataset.counts if (since or p) <= p <= (until or p)]
        if len(periods) < 2:
            raise InputError(
                f"A backtest needs rows in two finished periods, and has {len(periods)}. The rows "
                f"span {min(dataset.counts)}..{max(dataset.counts)}: use a finer --period, or "
                "widen --since and --until."
            )
        default_start = periods[(len(periods) + 1) // 2]
        start = _parse_optional_period(range_options.start, schema) or default_start
        if not periods[0] < start <= periods[-1]:
            raise InputError(
                f"--start {start} leaves nothing to train on or nothing to predict. "
                f"Choose a period in {periods[1]}..{periods[-1]}."
            )
        return cls(periods, [period for period in periods if period >= start])


def resolve_period_range(range_options: BacktestPeriodOptions, schema: Recipe) -> PeriodRange:
    """Return the first and the last period to use. None means unbounded."""
    until = _parse_optional_period(range_options.until, schema)
    if until is None and schema.period != "index":
        until = Period.last_finished(schema.period, schema.timezone)
    return _parse_optional_period(range_options.since, schema), until


def _parse_optional_period(text: str | None, schema: Recipe) -> Period | None:
    return None if text is None else Period.parse(text, schema.period)
