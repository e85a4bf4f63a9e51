"""Selecting a setting on the validation periods, and stating the decision in three sentences."""

import csv
import io
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from math import sqrt
from typing import Any, Self

import numpy as np

from tempreg.ensemble.metrics import POSITIVE_INDEX
from tempreg.evaluation.backtest.metrics import (
    METRIC_TITLES,
    BacktestCounts,
    FractionArray,
    MetricDifference,
    MetricName,
    ModelCounts,
    format_metric,
)
from tempreg.evaluation.backtest.plan import BlockIndices, Setting
from tempreg.formatting import format_count, get_period_noun
from tempreg.settings.base import format_flag

_PLACEHOLDER_NAME = "my_model"
_MIN_DOMINANT_FRACTION = 0.8
"""If one label has this fraction of the rows, accuracy says little about the other labels."""
_MIN_SKILL = 0.05
"""The fraction of a constant prediction's errors that a useful model must avoid."""
_LARGE_COST = 0.03
"""A larger cost on tabular data leads to a hint to try trees."""

_CERTIFIED_METRICS: dict[MetricName, MetricName] = {
    "accuracy": "certified_accuracy",
    "per_class": "certified_per_class",
    "pr_auc": "certified_recall",
}


class RejectionReason(Enum):
    """Why no setting is recommended."""

    ONE_PERIOD = auto()
    CONSTANT_ON_VALIDATION = auto()
    CONSTANT_ON_HOLDOUT = auto()
    UNCERTIFIED = auto()


@dataclass(frozen=True, eq=False)
class SelectedSetting:
    """The best setting, which is recommended unless there is a `rejection_reason`."""

    counts: BacktestCounts
    metric: MetricName
    """The metric of `cost`."""
    setting: Setting
    rejection_reason: RejectionReason | None

    @classmethod
    def from_counts(cls, counts: BacktestCounts, requested_metric: str | None = None) -> Self:
        """Select on the validation periods. The holdout periods can only reject the selection."""
        metric = _select_metric(counts, requested_metric)
        split = counts.split
        if not split.validation.periods:
            return cls(counts, metric, next(iter(counts.by_setting)), RejectionReason.ONE_PERIOD)

        def compute_rank_key(setting: Setting) -> tuple[float, ...]:
            model = counts.by_setting[setting]
            blocks = split.validation.blocks
            certified = model.compute_metric(_CERTIFIED_METRICS[metric], blocks)
            # A detector could find every positive row by flagging them all.
            false_positive_rate = model.compute_metric("false_positive_rate", blocks)
            objective = np.nan_to_num(certified) - np.nan_to_num(false_positive_rate)
            tie_breaker = np.nan_to_num(model.compute_metric(metric, blocks))
            return _exceeds_constant(model, metric, blocks), certified > 0, objective, tie_breaker

        setting = max(counts.by_setting, key=compute_rank_key)
        is_useful, is_certified, *_ = compute_rank_key(setting)
        if not is_useful:
            return cls(counts, metric, setting, RejectionReason.CONSTANT_ON_VALIDATION)
        if not is_certified:
            return cls(counts, metric, setting, RejectionReason.UNCERTIFIED)
        if not _exceeds_constant(counts.by_setting[setting], metric, split.holdout.blocks):
            return cls(counts, metric, setting, RejectionReason.CONSTANT_ON_HOLDOUT)
        return cls(counts, metric, setting, None)

    @property
    def model_counts(self) -> ModelCounts:
        """The counts of `setting`."""
        return self.counts.by_setting[self.setting]

    @property
    def certified_metric(self) -> MetricName:
        """The certified counterpart of `metric`."""
        return _CERTIFIED_METRICS[self.metric]

    @cached_property
    def cost(self) -> MetricDifference:
        """The pooled baseline's `metric` minus that of `setting`."""
        return self.counts.pooled.compute_lead(self.model_counts, self.metric)

    def compute_robust_curve(self, model_counts: ModelCounts, threat: str) -> FractionArray:
        """Return the holdout fraction that is correct and certified, for each radius from 0."""
        holdout = self.counts.split.holdout
        if self.metric == "accuracy":
            return model_counts.compute_robust_fractions(threat, holdout)
        if self.metric == "per_class":
            return model_counts.compute_robust_per_class(threat, holdout)
        return model_counts.compute_robust_by_label(threat, holdout)[:, POSITIVE_INDEX]

    def compute_mean_radius(self, model_counts: ModelCounts, threat: str) -> float:
        """Return the mean radius of the correct predictions in the holdout periods."""
        if threat not in model_counts.threats:
            return 0
        fractions = self.compute_robust_curve(model_counts, threat)
        return float(fractions[1:].sum() / fractions[0]) if fractions[0] else 0

    def compute_median_radius(self, threat: str) -> int:
        """Return the largest radius that half of the correct holdout predictions reach."""
        if threat not in self.model_counts.threats:
            return 0
        fractions = self.compute_robust_curve(self.model_counts, threat)
        return int(np.count_nonzero((fractions[1:] > 0) & (fractions[1:] >= fractions[0] / 2)))

    def format_update_command(self, paths: Sequence[str], options: Mapping[str, Any]) -> str:
        """Return the ``tempreg update`` line that deploys the setting."""
        options = {**options, **self.setting.update_options}
        options["threshold"] = self.model_counts.threshold
        options["until"] = self.counts.split.periods[-1]
        prefix = shlex.join(["tempreg", "update", _PLACEHOLDER_NAME, "--data", *paths])
        return f"{prefix} {format_options(options)}"


def _select_metric(counts: BacktestCounts, requested_metric: str | None) -> MetricName:
    if counts.is_detector:
        return "pr_auc"
    if requested_metric:
        return "per_class" if requested_metric == "per-class" else "accuracy"
    return "accuracy" if _find_rare_label(counts) is None else "per_class"


def _find_rare_label(counts: BacktestCounts) -> str | None:
    """Return a classifier's second most frequent label, if the first dominates before holdout."""
    row_counts = counts.label_counts.row_counts[: -len(counts.split.holdout.periods)].sum(axis=0)
    is_imbalanced = row_counts.max() >= _MIN_DOMINANT_FRACTION * row_counts.sum()
    if counts.is_detector or len(row_counts) < 2 or not is_imbalanced:
        return None
    return counts.label_counts.spellings[int(np.argsort(-row_counts, kind="stable")[1])]


def _exceeds_constant(model_counts: ModelCounts, metric: MetricName, blocks: BlockIndices) -> bool:
    """Return True if `metric` exceeds a constant prediction's by `_MIN_SKILL` and by 2 sigma."""
    row_counts = model_counts.label_counts.count_by_label(blocks)
    if np.count_nonzero(row_counts) < 2:
        return False
    if metric == "pr_auc":
        # Flagging rows at random gives a recall equal to the false-positive rate.
        baseline = model_counts.compute_metric("false_positive_rate", blocks)
        recall = model_counts.compute_metric("recall", blocks)
        flagged_fraction = float(np.average([baseline, recall], weights=row_counts))
        noise_margin = 2 * sqrt(flagged_fraction * (1 - flagged_fraction) * np.sum(1 / row_counts))
        return recall > baseline + max(noise_margin, _MIN_SKILL * baseline)
    if metric == "accuracy":
        baseline = row_counts.max() / row_counts.sum()
        effective_row_count = float(row_counts.sum())
    else:
        nonzero_counts = row_counts[row_counts > 0]
        baseline = 1 / len(nonzero_counts)
        effective_row_count = len(nonzero_counts) ** 2 / np.sum(1 / nonzero_counts)
    noise_margin = 2 * sqrt(baseline * (1 - baseline) / effective_row_count)
    minimum = baseline + max(noise_margin, _MIN_SKILL * (1 - baseline))
    return bool(model_counts.compute_metric(metric, blocks) > minimum)


def format_options(options: Mapping[str, Any]) -> str:
    """Return `options` as quoted shell arguments, omitting those that are None."""
    return shlex.join(
        argument for name, value in options.items() for argument in _format_option(name, value)
    )


def _format_option(name: str, value: Any) -> list[str]:
    if value is None:
        return []
    if isinstance(value, bool):
        return [format_flag(name if value else f"no_{name}")]
    if isinstance(value, tuple):
        csv.writer(line := io.StringIO(), lineterminator="").writerow(value)
        value = line.getvalue()
    # The statement may hold a password, so the command reads it from a file.
    text = "@query.sql" if name == "query" else str(value)
    return [f"{format_flag(name)}={text}"] if text.startswith("-") else [format_flag(name), text]


def format_decision(selected: SelectedSetting) -> list[str]:
    """Return one sentence each on the cost, the protection and the next step."""
    return [_describe_cost(selected), _describe_protection(selected), _describe_action(selected)]


def generate_hints(selected: SelectedSetting) -> Iterator[str]:
    """Yield sentences that suggest other options to try."""
    counts = selected.counts
    recipe = selected.setting.recipe
    if (rare_label := _find_rare_label(counts)) is not None:
        option = format_options({"positive": rare_label})
        yield (
            f"One label has most of the rows. To find the rare {rare_label!r}, add {option}, "
            "which gives each row a score and chooses a threshold."
        )
    is_table = not (recipe.text or recipe.embedding_width)
    has_trees = any(setting.learner == "trees" for setting in counts.by_setting)
    if is_table and not has_trees and selected.cost.value > _LARGE_COST:
        yield "Part of the cost may come from the learner. Try --learner trees."


def describe_threat(threat: Mapping[str, int], unit: str) -> str:
    """Describe `threat`, such as ``the last 3 months, or any 2 months in a row``."""
    noun = get_period_noun(unit)
    phrases = []
    for name, radius in threat.items():
        if name == "earliness":
            phrases.append(f"the last {noun if radius == 1 else format_count(radius, noun)}")
        else:
            unit_noun = "source" if name == "sources" else noun
            amount = f"one {unit_noun}" if radius == 1 else format_count(radius, unit_noun)
            phrases.append(f"any {amount}{' in a row' * (name == 'duration' and radius > 1)}")
    return ", or ".join(phrases)


def get_primary_threat(threat: Mapping[str, int]) -> str:
    """Return the name of the radius by which settings are compared."""
    is_default = next(iter(threat.items())) == ("periods", 1)
    return "duration" if is_default else next(iter(threat))


def _describe_cost(selected: SelectedSetting) -> str:
    counts = selected.counts
    cost = selected.cost
    word, sign = ("cost", 1) if cost.value >= 0 else ("gain", -1)
    ends = " to ".join(map(cost.format_value, sorted(sign * end for end in cost.interval or ())))
    interval = f"95% interval {ends}" if ends else "too few periods for an interval"
    amount = cost.format_value(abs(cost.value)) + ("" if counts.is_detector else " points")
    value = _format_holdout_value(selected.model_counts, selected.metric)
    pooled = _format_holdout_value(counts.pooled, selected.metric)
    current = counts.current and _format_holdout_value(counts.current, selected.metric)
    current_clause = f" and {current} for your current model" if current else ""
    return (
        f"On {counts.split.holdout}, tempreg's {METRIC_TITLES[selected.metric]} is {value}, "
        f"against {pooled} for the baseline ({counts.pooled_name}){current_clause}: "
        f"a {word} of {amount} {'against the baseline ' * bool(current)}({interval})."
    )


def _describe_protection(selected: SelectedSetting) -> str:
    counts = selected.counts
    model_counts = selected.model_counts
    unit = selected.setting.recipe.period
    attack = f"whatever an attacker writes into {describe_threat(counts.threat, unit)}"
    certified = _format_holdout_value(model_counts, selected.certified_metric)
    if counts.is_detector:
        positive = counts.label_counts.spellings[POSITIVE_INDEX]
        recall = _format_holdout_value(model_counts, "recall")
        false_positive_rate = _format_holdout_value(model_counts, "false_positive_rate")
        return (
            f"It finds {recall} of the {positive!r} rows at {false_positive_rate} false positives, "
            f"and is proved to still find {certified} {attack}."
        )
    threat = get_primary_threat(counts.threat)
    radius = selected.compute_median_radius(threat)
    median_clause = ""
    if radius > counts.threat.get(threat, 1):
        median_attack = describe_threat({threat: radius}, unit)
        median_clause = f", and half of its right answers survive {median_attack}"
    rows = "rows" if selected.metric == "accuracy" else "a label's rows, on average,"
    return f"It is proved to stay right on {certified} of {rows} {attack}{median_clause}."


def _describe_action(selected: SelectedSetting) -> str:
    setting = selected.setting
    counts = selected.counts
    validation = counts.split.validation
    remedy = "try other features, another --learner or a larger --coverage"
    if (rare_label := _find_rare_label(counts)) is not None:
        remedy = f"run the backtest again with {format_options({'positive': rare_label})}"
    match selected.rejection_reason:
        case RejectionReason.ONE_PERIOD:
            return (
                f"These metrics are for {setting}, and nothing is recommended, because one test "
                "period cannot both choose a setting and report on it: give an earlier --start."
            )
        case RejectionReason.CONSTANT_ON_VALIDATION:
            return (
                f"Do not deploy it, because on {validation} no setting did clearly better than "
                f"a constant answer: {remedy}."
            )
        case RejectionReason.CONSTANT_ON_HOLDOUT:
            return (
                f"Do not deploy it, because on {counts.split.holdout} the best setting did not do "
                f"clearly better than a constant answer: {remedy}."
            )
        case RejectionReason.UNCERTIFIED:
            return (
                f"Nothing is recommended, because on {validation} no useful setting was "
                "certified against that threat, which takes over twice as many heads as the "
                "attacker reaches: try a larger --size"
                f"{', more source groups' * ('sources' in counts.threat)} or a later --start."
            )
    suffix = ""
    if counts.is_detector and (rate := counts.false_positive_rate):
        suffix = f" with a threshold that gave at most {100 * rate:g}% false positives there"
    return f"To deploy this setting ({setting}), chosen on {validation}{suffix}, run:"


def _format_holdout_value(model_counts: ModelCounts, metric: MetricName) -> str:
    holdout = model_counts.label_counts.split.holdout
    return format_metric(metric, model_counts.compute_metric(metric, holdout.blocks))
