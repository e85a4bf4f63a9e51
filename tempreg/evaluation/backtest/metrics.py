"""The counts and scores that a backtest collects, and the metrics that derive from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import isnan, nan
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from tempreg.certifier import AnyCertificates
from tempreg.data.categorical import CategoricalColumn
from tempreg.data.period import Period
from tempreg.ensemble.metrics import (
    POSITIVE_INDEX,
    Mask,
    Scores,
    compute_accuracy,
    compute_balanced_accuracy,
    compute_pr_auc,
    compute_rates,
    count_certified,
    is_certified,
    is_correct,
)
from tempreg.evaluation.backtest.plan import BlockIndices, PeriodSpan, PeriodSplit, Setting
from tempreg.settings.base import ALL_THREATS, TEMPORAL_THREATS

type CountArray = NDArray[np.int64]
type FractionArray = NDArray[np.float64]

MetricName = Literal[
    "accuracy",
    "per_class",
    "certified_accuracy",
    "certified_per_class",
    "pr_auc",
    "recall",
    "precision",
    "false_positive_rate",
    "certified_recall",
]

METRIC_TITLES: dict[MetricName, str] = {
    "accuracy": "accuracy",
    "per_class": "accuracy per class",
    "certified_accuracy": "right and certified",
    "certified_per_class": "right and certified, per class",
    "pr_auc": "PR-AUC",
    "recall": "recall",
    "precision": "precision",
    "false_positive_rate": "false positives",
    "certified_recall": "certified recall",
}


class ModelMetrics(BaseModel):
    """One model's metrics on a span of periods. An undefined metric is None."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    accuracy: float
    per_class: float
    """The mean accuracy over the labels that have rows."""
    certified_accuracy: float
    """The fraction of rows that are correct, and certified to every radius of the threat."""
    certified_per_class: float
    threshold: float | None
    """This and the following fields are None unless the model is a detector."""
    pr_auc: float | None
    recall: float | None
    precision: float | None
    false_positive_rate: float | None
    certified_recall: float | None


def format_metric(metric: MetricName, value: float | None) -> str:
    """Format PR-AUC as a decimal, and any other `metric` as a percentage."""
    if value is None or isnan(value):
        return ""
    return f"{value:.3f}" if metric == "pr_auc" else f"{value:.1%}"


class MetricDifference(NamedTuple):
    """One model's metric minus another's, on the holdout periods."""

    metric: MetricName
    value: float
    margin: float | None
    """Half the width of the 95% interval, if there are enough periods for one."""

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `value`."""
        return None if self.margin is None else (self.value - self.margin, self.value + self.margin)

    def format_value(self, number: float, sign: str = "") -> str:
        """Format `number` as a decimal for PR-AUC, and otherwise in percentage points."""
        scale, digits = (1, 3) if self.metric == "pr_auc" else (100, 1)
        return f"{scale * number:{sign}z.{digits}f}"

    def __str__(self) -> str:
        if isnan(self.value):
            return ""
        ends = " to ".join(self.format_value(end, "+") for end in self.interval or ())
        return self.format_value(self.value, "+") + (ends and f" ({ends})")


@dataclass(frozen=True, eq=False)
class LabelCounts:
    """Row counts by period and label. A detector has two labels, the negative one first."""

    periods: Sequence[Period]
    """The periods that have rows, in order. The last `test_period_count` are predicted."""
    labels: Sequence[str]
    """The normalised labels."""
    spellings: Sequence[str]
    row_counts: CountArray
    """Shape (periods, labels)."""
    true_labels: Sequence[NDArray[np.int32]]
    """For each test period, each row's index in `labels`."""

    @classmethod
    def from_columns(cls, columns: Mapping[Period, CategoricalColumn], test_count: int) -> Self:
        """Count the labels in `columns`, oldest period first. A label's newest spelling wins."""
        by_label = dict(pair for column in columns.values() for pair in column.spellings.items())
        labels = sorted(by_label)
        spellings = [by_label[label] for label in labels]
        by_period = [column.remap_codes(labels) for column in columns.values()]
        row_counts = np.stack([np.bincount(codes, minlength=len(labels)) for codes in by_period])
        return cls(list(columns), labels, spellings, row_counts, by_period[-test_count:])

    @property
    def test_period_count(self) -> int:
        """The number of predicted periods."""
        return len(self.true_labels)

    @cached_property
    def split(self) -> PeriodSplit:
        """The split of the test periods."""
        return PeriodSplit(self.periods[-self.test_period_count :])

    @cached_property
    def by_period(self) -> CountArray:
        """The row count of each test period."""
        return np.asarray(self.row_counts[-self.test_period_count :].sum(axis=1))

    @cached_property
    def by_block(self) -> CountArray:
        """The test row counts, of shape (blocks, labels)."""
        counts = np.zeros((len(self.split.all_tests.blocks), len(self.labels)), np.int64)
        np.add.at(counts, self.split.period_blocks, self.row_counts[-self.test_period_count :])
        return counts

    def count_by_label(self, blocks: BlockIndices) -> CountArray:
        """Return the row count of each label in `blocks`."""
        return np.asarray(self.by_block[list(blocks)].sum(axis=0))

    def concatenate_blocks(
        self, by_period: Sequence[NDArray[np.generic]], blocks: BlockIndices
    ) -> Scores:
        """Concatenate the arrays of `by_period` whose test periods are in `blocks`."""
        # While thresholds are selected, `by_period` has only the validation periods.
        pairs = zip(by_period, self.split.period_blocks, strict=False)
        return np.concatenate([np.empty(0), *(array for array, block in pairs if block in blocks)])

    def mark_positives(self, blocks: BlockIndices) -> Mask:
        """Return the mask of a detector's positive rows among the rows of `blocks`."""
        return np.asarray(self.concatenate_blocks(self.true_labels, blocks) == POSITIVE_INDEX)


@dataclass(eq=False)
class ModelCounts:
    """One model's correct predictions, counted by block, label and certified radius."""

    label_counts: LabelCounts
    max_radius: int = 0
    threats: Sequence[str] = TEMPORAL_THREATS
    threshold: float | None = None
    """None, and `scores` is empty, unless the model is a detector."""
    scores: list[Scores] = field(default_factory=list)
    """For each test period, each row's score."""
    worst_case_scores: list[Scores] = field(default_factory=list)
    """The same under the requested threat: a positive row's minimum, a negative row's maximum."""
    is_ranking: bool = True
    """False if the `scores` are only labels, as 0 and 1."""

    def __post_init__(self) -> None:
        block_count, label_count = self.label_counts.by_block.shape
        self.correct = np.zeros((block_count, label_count), np.int64)
        self.certified = np.zeros_like(self.correct)
        """The correct rows that are certified against the requested threat."""
        self.correct_by_period = np.zeros(self.label_counts.test_period_count, np.int64)
        self.certified_by_period = np.zeros_like(self.correct_by_period)
        shape = (2, len(self.threats), label_count, self.max_radius + 1)
        self.radius_counts = np.zeros(shape, np.int64)
        """For the validation and the holdout half, the correct rows with at least each radius."""

    @classmethod
    def from_setting(cls, label_counts: LabelCounts, setting: Setting) -> Self:
        """Return zero counts, sized for every radius that `setting` can certify."""
        _, size, lag = setting.schedule
        threats = ALL_THREATS if setting.group_count else TEMPORAL_THREATS
        return cls(label_counts, max(size + lag, setting.group_count or 0), threats)

    @classmethod
    def from_constant_label(cls, label_counts: LabelCounts, label: int) -> Self:
        """Return the counts of a model that always predicts `label`."""
        model_counts = cls(label_counts)
        for period_index, true_labels in enumerate(label_counts.true_labels):
            model_counts.add_uncertified_period(period_index, true_labels == label)
        return model_counts

    def add_period(
        self,
        period_index: int,
        certificates: AnyCertificates,
        true_labels: NDArray[np.int32],
        threat: Mapping[str, int],
    ) -> None:
        """Count one test period. `true_labels` index the model's labels, as `certificates` do."""
        correct_rows = is_correct(certificates, true_labels)
        labels = self.label_counts.true_labels[period_index]
        block = self.label_counts.split.period_blocks[period_index]
        label_count = self.correct.shape[1]
        self.add_uncertified_period(period_index, correct_rows)
        counts = count_certified(
            certificates, correct_rows, self.max_radius + 1, labels, label_count
        )
        self.radius_counts[min(block, 1), ..., 1:] += counts[..., 1:]
        if set(threat) <= set(self.threats):
            certified_rows = correct_rows & is_certified(certificates, threat)
            self.certified[block] += np.bincount(labels[certified_rows], minlength=label_count)
            self.certified_by_period[period_index] = certified_rows.sum()

    def add_uncertified_period(self, period_index: int, correct_rows: Mask) -> None:
        """Count one test period for a model without certificates."""
        block = self.label_counts.split.period_blocks[period_index]
        labels = self.label_counts.true_labels[period_index]
        counts = np.bincount(labels[correct_rows], minlength=self.correct.shape[1])
        self.correct[block] += counts
        self.radius_counts[min(block, 1), ..., 0] += counts
        self.correct_by_period[period_index] = counts.sum()

    def compute_metric(self, metric: MetricName, blocks: BlockIndices) -> float:
        """Return `metric` on the rows of `blocks`, or NaN if it is undefined."""
        row_counts = self.label_counts.count_by_label(blocks)
        by_block = self.certified if metric.startswith("certified") else self.correct
        correct_counts = by_block[list(blocks)].sum(axis=0)
        if not row_counts.any():
            return nan
        if metric.endswith("accuracy"):
            return compute_accuracy(correct_counts, row_counts)
        if metric.endswith("per_class"):
            return compute_balanced_accuracy(correct_counts, row_counts)
        if self.threshold is None:
            return nan
        if metric.endswith("recall"):
            positive_count = row_counts[POSITIVE_INDEX]
            return float(correct_counts[POSITIVE_INDEX] / positive_count) if positive_count else nan
        scores = self.label_counts.concatenate_blocks(self.scores, blocks)
        is_positive = self.label_counts.mark_positives(blocks)
        if metric == "pr_auc":
            return (self.is_ranking and compute_pr_auc(scores, is_positive)) or nan
        return float(getattr(compute_rates(scores, is_positive, self.threshold), metric))

    def compute_metrics(self, span: PeriodSpan) -> ModelMetrics:
        """Return every metric on the rows of `span`."""
        values = {str(name): self.compute_metric(name, span.blocks) for name in METRIC_TITLES}
        fields = {name: None if isnan(value) else value for name, value in values.items()}
        fields["threshold"] = self.threshold if self.is_ranking else None
        return ModelMetrics.model_validate(fields)

    def compute_lead(self, other: ModelCounts, metric: MetricName) -> MetricDifference:
        """Return this model's `metric` minus that of `other`, on the holdout periods."""

        def compute_difference(blocks: BlockIndices) -> float:
            return self.compute_metric(metric, blocks) - other.compute_metric(metric, blocks)

        split = self.label_counts.split
        value = compute_difference(split.holdout.blocks)
        return MetricDifference(metric, value, split.estimate_margin(compute_difference))

    def compute_robust_fractions(self, threat: str, span: PeriodSpan) -> FractionArray:
        """Return, for each radius, the fraction of rows that are correct and certified to it."""
        row_count = self.label_counts.count_by_label(span.blocks).sum()
        return np.asarray(self._sum_radius_counts(threat, span).sum(axis=1) / row_count)

    def compute_robust_by_label(self, threat: str, span: PeriodSpan) -> FractionArray:
        """Return each label's robust fractions, of shape (radii, labels). NaN if it has no rows."""
        row_counts = self.label_counts.count_by_label(span.blocks)
        with np.errstate(invalid="ignore"):
            return self._sum_radius_counts(threat, span) / row_counts

    def compute_robust_per_class(self, threat: str, span: PeriodSpan) -> FractionArray:
        """Return the robust fractions, averaged over the labels that have rows."""
        return np.asarray(np.nanmean(self.compute_robust_by_label(threat, span), axis=1))

    def _sum_radius_counts(self, threat: str, span: PeriodSpan) -> CountArray:
        halves = sorted({min(block, 1) for block in span.blocks})
        return np.asarray(self.radius_counts[halves, self.threats.index(threat)].sum(axis=0).T)


@dataclass(frozen=True, eq=False)
class BacktestCounts:
    """The counts of every setting and baseline."""

    label_counts: LabelCounts
    by_setting: Mapping[Setting, ModelCounts]
    undefended: Mapping[Setting, ModelCounts]
    """The newest head alone, for each learner and coverage."""
    pooled: ModelCounts
    pooled_name: str
    pooled_span: int | None
    current: ModelCounts | None
    """The counts of --current-predictions, if that option is set."""
    threat: Mapping[str, int]
    """The radii that `ModelCounts.certified` requires."""
    false_positive_rate: float | None
    """The target for a detector's thresholds. None with an explicit --threshold."""
    notes: Sequence[str]
    """Sentences on abstentions, rejected sources and the like."""

    @property
    def split(self) -> PeriodSplit:
        """The split of the test periods."""
        return self.label_counts.split

    @property
    def is_detector(self) -> bool:
        """Whether the models have scores."""
        return self.pooled.threshold is not None

    @cached_property
    def majority_label(self) -> int:
        """The index of the most frequent label of the test rows."""
        return int(self.label_counts.count_by_label(self.split.all_tests.blocks).argmax())

    @cached_property
    def majority_baseline(self) -> ModelCounts:
        """The counts of a model that always predicts `majority_label`."""
        return ModelCounts.from_constant_label(self.label_counts, self.majority_label)
