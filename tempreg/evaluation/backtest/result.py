"""The result of a backtest, as text, as JSON and as results.csv."""

import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tempreg.ensemble.metrics import POSITIVE_INDEX
from tempreg.ensemble.schedule import Schedule
from tempreg.evaluation.backtest.metrics import (
    METRIC_TITLES,
    BacktestCounts,
    MetricName,
    ModelCounts,
    ModelMetrics,
    format_metric,
)
from tempreg.evaluation.backtest.plan import Setting
from tempreg.evaluation.backtest.selection import SelectedSetting, format_decision, generate_hints
from tempreg.formatting import format_table
from tempreg.io.writers.destinations import Destination
from tempreg.io.writers.table import open_table_writer
from tempreg.result import Result

RESULTS_FILE = "results.csv"
REPORT_FILE = "report.html"

_MAX_LISTED_SETTINGS = 30
_LINE_WIDTH = 100
_DETECTOR_COLUMNS = ("threshold", "pr_auc", "recall", "precision", "false_positive_rate")


class SettingMetrics(ModelMetrics):
    """The metrics of one setting."""

    coverage: int
    size: int
    lag: int
    learner: str
    source_groups: int | None
    name: str
    """A description that is unique within the grid."""

    @property
    def setting(self) -> Schedule:
        """The `coverage`, `size` and `lag`."""
        return Schedule(self.coverage, self.size, self.lag)


class SettingResult(SettingMetrics):
    """One setting's metrics and robust fractions on all test rows."""

    by_label: dict[str, float]
    """The accuracy within each label that has test rows."""
    robust: dict[str, list[float]]
    """For each threat, the robust fraction at radius 0, 1, 2 and so on."""
    robust_per_class: dict[str, list[float]]

    @classmethod
    def from_counts(cls, setting: Setting, model_counts: ModelCounts) -> Self:
        """Convert `model_counts` to fractions."""
        span = model_counts.label_counts.split.all_tests
        threats = model_counts.threats
        robust = {t: model_counts.compute_robust_fractions(t, span).tolist() for t in threats}
        per_class = {t: model_counts.compute_robust_per_class(t, span).tolist() for t in threats}
        fractions = model_counts.compute_robust_by_label(threats[0], span)[0]
        labels = zip(model_counts.label_counts.spellings, fractions, strict=True)
        return cls(
            **setting.result_fields,
            **dict(model_counts.compute_metrics(span)),
            name=str(setting),
            by_label={label: fraction for label, fraction in labels if fraction >= 0},
            robust=robust,
            robust_per_class=per_class,
        )

    def to_run_metrics(self) -> dict[str, float | None]:
        """Return the metrics and each nonzero robust fraction, by names such as duration_3."""
        curves = {
            f"{threat}_{tau}": fraction
            for threat, fractions in self.robust.items()
            for tau, fraction in enumerate(fractions)
            if tau and fraction
        }
        return self.model_dump(include=set(ModelMetrics.model_fields)) | curves


class Recommendation(SettingMetrics):
    """The best setting against `threat`. All metrics are from the periods `reported_on`."""

    threat: dict[str, int]
    chosen_on: str
    reported_on: str
    cost: float
    """The pooled baseline's value minus this setting's, in the backtest's `metric`."""
    cost_interval: tuple[float, float] | None
    """A 95% interval for the cost, given at least three periods."""
    pooled: ModelMetrics
    current: ModelMetrics | None
    pooled_accuracy: float
    undefended_accuracy: float
    biggest_class_accuracy: float
    decision: list[str]
    command: str
    """The ``tempreg update`` line that deploys it."""

    @classmethod
    def from_selection(cls, selected: SelectedSetting, command: str) -> Self:
        """Compute the metrics of the holdout periods."""
        counts = selected.counts
        holdout = counts.split.holdout
        undefended = counts.undefended[selected.setting.undefended_setting]
        return cls(
            **selected.setting.result_fields,
            **dict(selected.model_counts.compute_metrics(holdout)),
            name=str(selected.setting),
            threat=dict(counts.threat),
            chosen_on=counts.split.validation.range_text,
            reported_on=holdout.range_text,
            cost=selected.cost.value,
            cost_interval=selected.cost.interval,
            pooled=counts.pooled.compute_metrics(holdout),
            current=counts.current and counts.current.compute_metrics(holdout),
            pooled_accuracy=counts.pooled.compute_metric("accuracy", holdout.blocks),
            undefended_accuracy=undefended.compute_metric("accuracy", holdout.blocks),
            biggest_class_accuracy=counts.majority_baseline.compute_metrics(holdout).accuracy,
            decision=format_decision(selected),
            command=command,
        )

    def __str__(self) -> str:
        return " ".join(self.decision[:2])


class BacktestResult(Result):
    """The decision, and the metrics of each setting and baseline on all test rows."""

    decision: list[str]
    """One sentence each on the best setting's cost, its protection, and the next step."""
    recommendation: Recommendation | None
    metric: MetricName
    """The metric of the cost: accuracy, per_class or pr_auc."""
    start: str
    until: str
    rows: int
    """The number of predicted rows."""
    settings: list[SettingResult]
    pooled: ModelMetrics
    """The baseline: a strong learner on pooled history."""
    pooled_accuracy: float
    pooled_name: str
    pooled_span: int | None
    """The number of periods that it trains on. None means all earlier periods."""
    current: ModelMetrics | None
    """The metrics of --current-predictions."""
    undefended: list[SettingResult]
    """The newest head alone, with no filter, for each learner and coverage."""
    biggest_class: str
    biggest_class_accuracy: float
    threat: dict[str, int]
    """The radii that the certified metrics require."""
    notes: list[str]
    results: Path | str
    report: Path | str
    run_id: str

    @classmethod
    def from_selection(
        cls, selected: SelectedSetting, command: str, directory: Destination, run_id: str
    ) -> Self:
        """Compute the metrics of all test periods."""
        counts = selected.counts
        all_tests = counts.split.all_tests
        pooled = counts.pooled.compute_metrics(all_tests)
        is_usable = selected.rejection_reason is None
        return cls(
            decision=format_decision(selected),
            recommendation=Recommendation.from_selection(selected, command) if is_usable else None,
            metric=selected.metric,
            start=str(all_tests.periods[0]),
            until=str(all_tests.periods[-1]),
            rows=counts.label_counts.by_period.sum(),
            settings=[SettingResult.from_counts(*item) for item in counts.by_setting.items()],
            pooled=pooled,
            pooled_accuracy=pooled.accuracy,
            pooled_name=counts.pooled_name,
            pooled_span=counts.pooled_span,
            current=counts.current and counts.current.compute_metrics(all_tests),
            undefended=[SettingResult.from_counts(*item) for item in counts.undefended.items()],
            biggest_class=counts.label_counts.spellings[counts.majority_label],
            biggest_class_accuracy=counts.majority_baseline.compute_metrics(all_tests).accuracy,
            threat=dict(counts.threat),
            notes=[*generate_hints(selected), *counts.notes],
            results=directory.join(RESULTS_FILE).location,
            report=directory.join(REPORT_FILE).location,
            run_id=run_id,
        )

    @property
    def table_metrics(self) -> list[MetricName]:
        """The metrics that tables show for this task."""
        if self.metric == "pr_auc":
            return ["pr_auc", "recall", "precision", "false_positive_rate", "certified_recall"]
        if self.metric == "per_class":
            return ["accuracy", "per_class", "certified_per_class"]
        return ["accuracy", "per_class", "certified_accuracy"]

    @property
    def baselines(self) -> Mapping[str, ModelMetrics]:
        """The metrics of the models that the settings are compared with, by name."""
        has_several_learners = len({result.learner for result in self.undefended}) > 1
        undefended = {
            f"newest head alone, {f'{s.learner}, ' * has_several_learners}coverage {s.coverage}": s
            for s in self.undefended
        }
        current = {"your current model": self.current} if self.current else {}
        return {"pooled baseline": self.pooled, **current, **undefended}

    def get_baseline_metrics(self) -> dict[str, float | None]:
        """Return the pooled and the current model's metrics, by names such as pooled_accuracy."""
        names = ("accuracy", "per_class", *(_DETECTOR_COLUMNS if self.metric == "pr_auc" else ()))
        return {
            f"{prefix}_{name}": getattr(metrics, name)
            for prefix, metrics in (("pooled", self.pooled), ("current", self.current))
            if metrics
            for name in names
        }

    def summary(self) -> str:
        """Show the decision, then a line for each setting, and the files."""
        wrapper = textwrap.TextWrapper(
            _LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
        )
        headings = ["", *(METRIC_TITLES[metric] for metric in self.table_metrics)]
        lines = [
            *map(wrapper.fill, self.decision),
            *([f"  {self.recommendation.command}"] if self.recommendation else []),
            "",
            f"All {self.rows:,} test rows, {self.start}..{self.until}, each predicted from earlier "
            "periods:",
            *format_table(headings, self._format_rows()),
            f"Always answering {self.biggest_class!r} scores {self.biggest_class_accuracy:.1%}.",
            *self.notes,
            "",
            f"Wrote {self.report} and {self.results}.",
        ]
        return "\n".join(lines)

    def _format_rows(self) -> Iterator[list[str]]:
        listed_settings = {result.name: result for result in self.settings[:_MAX_LISTED_SETTINGS]}
        for name, metrics in {**listed_settings, **self.baselines}.items():
            cells = (format_metric(key, getattr(metrics, key)) for key in self.table_metrics)
            yield [name, *cells]
        if omitted_count := len(self.settings) - len(listed_settings):
            yield [f"... and {omitted_count} more in the report", *[""] * len(self.table_metrics)]


def write_results(counts: BacktestCounts, result: BacktestResult, path: Path) -> None:
    """Write a row for each setting, threat and radius. Radius 0 is accuracy."""
    with open_table_writer(path) as write:
        for setting, metrics in zip(counts.by_setting, result.settings, strict=True):
            for threat in metrics.robust:
                write(_build_result_table(counts, result, setting, metrics, threat))


def _build_result_table(
    counts: BacktestCounts,
    result: BacktestResult,
    setting: Setting,
    metrics: SettingResult,
    threat: str,
) -> pa.Table:
    span = counts.split.all_tests
    undefended = counts.undefended[setting.undefended_setting]
    max_radius = (setting.group_count or 0) if threat == "sources" else metrics.size + metrics.lag
    radius_count = max_radius + 1
    columns: dict[str, Any] = {
        **setting.schedule._asdict(),
        "threat": threat,
        "tau": np.arange(radius_count),
        "robust_fraction": metrics.robust[threat][:radius_count],
        "robust_fraction_per_class": metrics.robust_per_class[threat][:radius_count],
        "undefended_accuracy": undefended.compute_metric("accuracy", span.blocks),
        "biggest_class_accuracy": result.biggest_class_accuracy,
        "rows": result.rows,
        "learner": setting.learner,
        "source_groups": setting.group_count,
        **result.get_baseline_metrics(),
    }
    if counts.is_detector:
        columns |= {name: getattr(metrics, name) for name in _DETECTOR_COLUMNS}
        by_label = counts.by_setting[setting].compute_robust_by_label(threat, span)
        columns["certified_recall"] = by_label[:radius_count, POSITIVE_INDEX]
    return pa.table({name: np.broadcast_to(value, radius_count) for name, value in columns.items()})
