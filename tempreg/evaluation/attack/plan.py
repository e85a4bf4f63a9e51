"""The attack's options, resolved and validated against the dataset before any training."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self, get_args

import numpy as np

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.dataset import Dataset
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.ensemble.schedule import Schedule
from tempreg.errors import InputError, format_suggestions
from tempreg.evaluation.attack.poisoning import ATTACKS, AttackGoal, select_vendors
from tempreg.io.normalization import normalize_label
from tempreg.settings.evaluation import (
    MAX_ATTACK_BUDGET,
    AttackName,
    AttackOptions,
    AttackPeriodOptions,
)
from tempreg.settings.recipe import Recipe, VotingOptions

MAX_FLOOD_BYTES = 2 * 2**30
"""The limit for one window's features. Fitting needs a few times as much memory."""
MAX_PERIODS = 2 * MAX_ATTACK_BUDGET


class Scenario(NamedTuple):
    """The rows that the attacker controls. `threat` names the radius that covers them."""

    threat: str
    poisoned_periods: tuple[Period, ...]
    vendor_count: int = 0
    """The number of malicious sources. With 0, the attacker controls all rows of the periods."""

    @property
    def budget(self) -> int:
        """The number of controlled sources, or else of controlled periods."""
        return self.vendor_count or len(self.poisoned_periods)


@dataclass(frozen=True)
class AttackPlan:
    """The periods, attacks and scenarios to evaluate."""

    periods: list[Period]
    """The training periods, oldest first. The next period is predicted."""
    attacks: tuple[str, ...]
    scenarios: list[Scenario]
    """The scenarios of the attacks that are limited in time."""
    goal: AttackGoal
    vendors: tuple[str, ...]
    """The sources that become malicious, in the order in which the budget adds them."""

    @property
    def until(self) -> Period:
        """The last period that is trained on."""
        return self.periods[-1]

    @classmethod
    def from_options(
        cls,
        dataset: Dataset[Recipe],
        options: AttackOptions,
        range_options: AttackPeriodOptions,
        voting: VotingOptions,
    ) -> Self:
        """Apply the defaults, and raise `InputError` for options that `dataset` does not allow."""
        dataset.schema.check_compatibility(voting.replace(filter_periods=False))
        schedule = Schedule.from_settings(dataset.schema, voting)
        period_count = schedule.length
        if period_count > MAX_PERIODS:
            raise InputError(
                f"The deployment spans {period_count:,} periods, and the limit is {MAX_PERIODS:,}. "
                "Lower --size, --lag or --coverage."
            )
        until = _resolve_until(dataset, range_options)
        periods = schedule.list_periods(until)
        if not any(period in dataset.counts for period in periods[: period_count - voting.lag]):
            raise InputError(
                f"No head has rows: the vote trains on {periods[0]}..{until - voting.lag}. "
                "Use a finer --period, or another --until, --size or --lag."
            )
        if not (options.earliness or options.duration):
            max_radius = (voting.size - 1) // 2 + voting.lag
            options = options.replace(earliness=min(max(max_radius, 1), MAX_ATTACK_BUDGET))
        schema = dataset.schema
        outlines = [dataset.get_rows_without_inputs(p) for p in periods if p in dataset.counts]
        labels = CategoricalColumn.join([data.labels for data in outlines])
        sources = CategoricalColumn.join([data.sources for data in outlines])
        goal = AttackGoal(
            _resolve_target(labels, options, schema.positive),
            labels.names,
            options.phrase,
            options.flood_factor,
            keeps_sources=bool(schema.source_groups),
        )
        vendors = select_vendors(sources, schema, options.vendors)
        scenarios = list(generate_scenarios(options, periods))
        return cls(periods, _resolve_attacks(schema, options), scenarios, goal, vendors)

    def get_scenarios(self, attack: str) -> list[Scenario]:
        """Return the scenarios in which `attack` is evaluated."""
        if attack in ATTACKS:
            return self.scenarios
        return [Scenario("sources", tuple(self.periods), n + 1) for n in range(len(self.vendors))]

    def check_memory(self, clean: Mapping[Period, PeriodData], coverage: int) -> None:
        """Raise `InputError` if a flooded window would exceed `MAX_FLOOD_BYTES`."""
        if "flood" not in self.attacks:
            return
        flooded = {period for scenario in self.scenarios for period in scenario.poisoned_periods}
        sizes = [_count_bytes(clean[p]) if p in flooded and p in clean else 0 for p in self.periods]
        max_bytes = int(np.convolve(sizes, np.ones(coverage, np.int64)).max())
        if max_bytes * self.goal.flood_factor > MAX_FLOOD_BYTES:
            max_factor = MAX_FLOOD_BYTES // max_bytes
            remedy = "Remove flood from --attack"
            if max_factor:
                remedy = f"Give --flood-factor {max_factor} or less"
            raise InputError(
                f"A flooded window would take over {MAX_FLOOD_BYTES >> 30} GB. {remedy}."
            )


def _count_bytes(data: PeriodData) -> int:
    features = data.features
    arrays = (features.numbers, features.categories, data.ids, data.digests, data.contents)
    return sum(array.nbytes for array in arrays)


def _resolve_until(dataset: Dataset[Recipe], range_options: AttackPeriodOptions) -> Period:
    schema = dataset.schema
    periods = list(dataset.counts)
    if range_options.until is not None:
        until = Period.parse(range_options.until, schema.period)
    elif schema.period == "index":
        until = periods[-1] - 1
    else:
        finished = Period.last_finished(schema.period, schema.timezone)
        until = max((period for period in periods if period <= finished), default=finished) - 1
    if until + 1 not in dataset.counts:
        raise InputError(
            f"There are no rows in {until + 1} to predict. The rows span "
            f"{periods[0]}..{periods[-1]}: give an --until just before a period that has some."
        )
    return until


def _resolve_attacks(schema: Recipe, options: AttackOptions) -> tuple[str, ...]:
    required = {"backdoor": "text", "vendor": "source", "adaptive": "source"}
    missing = {name: option for name, option in required.items() if not getattr(schema, option)}
    for name in options.attack:
        if name in missing:
            raise InputError(f"The {name} attack needs --{missing[name]}. Remove it from --attack.")
    allowed = [name for name in get_args(AttackName) if name not in missing]
    return tuple(dict.fromkeys(options.attack or allowed))


def _resolve_target(labels: CategoricalColumn, options: AttackOptions, positive: str | None) -> str:
    if options.target is None:
        by_frequency = np.argsort(-np.bincount(labels.codes), kind="stable")
        ranked = [labels.names[index] for index in by_frequency]
        # An attack on a detector aims at evasion, so its target is a negative label.
        unflagged = [name for name in ranked if name != normalize_label(positive or "")]
        return labels.spellings[unflagged[0] if positive and unflagged else ranked[:2][-1]]
    if normalize_label(options.target) not in labels.names:
        raise InputError(
            f"--target {options.target!r} is not a label of the training rows. Name one that is."
            + format_suggestions(options.target, labels.spellings.values())
        )
    return labels.spellings[normalize_label(options.target)]


def generate_scenarios(options: AttackOptions, periods: list[Period]) -> Iterator[Scenario]:
    """Yield ranges of the consecutive `periods` to poison, by increasing budget."""
    period_count = len(periods)
    for budget in range(1, min(options.earliness or 0, period_count) + 1):
        yield Scenario("earliness", tuple(periods[-budget:]))
    for budget in range(1, min(options.duration or 0, period_count) + 1):
        for start in sorted({0, (period_count - budget) // 2, period_count - budget}):
            yield Scenario("duration", tuple(periods[start : start + budget]))
