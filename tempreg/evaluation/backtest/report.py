"""The backtest's report: one self-contained HTML file, and the data of its charts."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from tempreg.ensemble.metrics import (
    POSITIVE_INDEX,
    Scores,
    choose_threshold,
    compute_pr_auc,
    compute_rates,
)
from tempreg.evaluation.backtest.metrics import (
    METRIC_TITLES,
    CountArray,
    LabelCounts,
    ModelCounts,
    format_metric,
)
from tempreg.evaluation.backtest.plan import Setting
from tempreg.evaluation.backtest.result import BacktestResult
from tempreg.evaluation.backtest.selection import (
    SelectedSetting,
    describe_threat,
    format_options,
    get_primary_threat,
)
from tempreg.evaluation.charts import Chart, ChartAxis, Marker, Series
from tempreg.formatting import format_count, get_period_noun
from tempreg.settings.base import TEMPORAL_THREATS

_MAX_LISTED_LABELS = 200
_MAX_PLOTTED_SETTINGS = 40
_MAX_LEGEND_SETTINGS = 6
_CURVE_POINT_COUNT = 200
_MIN_FLAGGED_ROWS = 20
"""The precision of fewer rows is noise."""
_MAX_PLOTTED_FALSE_POSITIVE_RATE = 0.25
_FALSE_POSITIVE_RATES = (0.001, 0.01, 0.02, 0.05, 0.1, 0.2)
_CERTIFIED_LABEL = "tempreg, certified"


def write_report(
    selected: SelectedSetting, result: BacktestResult, options: Mapping[str, Any], path: Path
) -> None:
    """Write the page to `path`. All its text is escaped, in the charts too."""
    counts = selected.counts
    label_counts = counts.label_counts
    unit = selected.setting.recipe.period
    holdout_counts = label_counts.count_by_label(counts.split.holdout.blocks)
    label_order = np.lexsort([-label_counts.row_counts.sum(axis=0), -holdout_counts])
    environment = Environment(
        loader=PackageLoader("tempreg.evaluation.backtest"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": partial(format_metric, "accuracy"),
        "format_count": format_count,
        "presence_path": _format_presence_path,
    }
    page = environment.get_template("backtest.html").render(
        selected=selected,
        result=result,
        noun=get_period_noun(unit),
        threat=describe_threat(counts.threat, unit),
        options=format_options(options),
        charts=_build_charts(selected),
        titles=METRIC_TITLES,
        format_metric=format_metric,
        thresholds=list(_evaluate_thresholds(selected.model_counts)) if counts.is_detector else [],
        holdout_counts=holdout_counts,
        listed_labels=label_order[:_MAX_LISTED_LABELS],
    )
    path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _evaluate_thresholds(detector: ModelCounts) -> Iterator[tuple[float, float, list[float]]]:
    """Yield target rates, their thresholds from the validation periods, and the holdout rates."""
    label_counts = detector.label_counts
    validation = label_counts.split.validation.blocks
    holdout = label_counts.split.holdout.blocks
    validation_scores = label_counts.concatenate_blocks(detector.scores, validation)
    scores = label_counts.concatenate_blocks(detector.scores, holdout)
    worst_case_scores = label_counts.concatenate_blocks(detector.worst_case_scores, holdout)
    is_positive = label_counts.mark_positives(holdout)
    for rate in _FALSE_POSITIVE_RATES:
        threshold = choose_threshold(
            validation_scores, label_counts.mark_positives(validation), rate
        )
        if threshold is not None:
            rates = compute_rates(scores, is_positive, threshold)
            certified_recall = compute_rates(worst_case_scores, is_positive, threshold).recall
            yield rate, threshold, [*map(float, (*rates, certified_recall))]


def _format_presence_path(row_counts: CountArray) -> str:
    """Return an SVG path, one unit wide per period, that fills the periods which have rows."""
    edges = np.flatnonzero(np.diff(row_counts > 0, prepend=False, append=False))
    return "".join(f"M{start} 0H{stop}V1H{start}z" for start, stop in edges.reshape(-1, 2))


def _build_charts(selected: SelectedSetting) -> dict[str, Chart]:
    charts = {
        "cost": _build_cost_chart(selected),
        "temporal_robustness": _build_robustness_chart(selected, TEMPORAL_THREATS),
        "periods": _build_period_chart(selected),
        "row_counts": _build_row_count_chart(selected.counts.label_counts),
    }
    if selected.setting.group_count:
        charts["source_robustness"] = _build_robustness_chart(selected, ["sources"])
    if selected.counts.is_detector:
        charts["precision"], charts["recall"] = _build_detector_charts(selected)
    return charts


def _build_cost_chart(selected: SelectedSetting) -> Chart:
    """Plot each setting's cost against its mean radius. A large grid is sampled evenly."""
    counts = selected.counts
    threat = get_primary_threat(counts.threat)
    others = [setting for setting in counts.by_setting if setting != selected.setting]
    settings = [*others[:: len(others) // _MAX_PLOTTED_SETTINGS + 1], selected.setting]
    scale, unit = (1, "") if counts.is_detector else (100, "points of ")
    markers = []
    for setting, name in zip(settings, _abbreviate_settings(settings), strict=True):
        is_selected = setting == selected.setting
        label = name if is_selected or len(settings) <= _MAX_LEGEND_SETTINGS else ""
        radius = selected.compute_mean_radius(counts.by_setting[setting], threat)
        cost = counts.pooled.compute_lead(counts.by_setting[setting], selected.metric)
        margin = scale * (cost.margin or 0)
        markers.append(Marker(label, str(setting), radius, scale * cost.value, margin, is_selected))
    subject = "a true positive" if counts.is_detector else "a correct prediction"
    x_title = f"Mean radius of {subject}: {_get_threat_title(selected, threat).lower()}"
    y_title = f"Cost: {unit}{METRIC_TITLES[selected.metric]}"
    max_radius = max(1, *(marker.x for marker in markers))
    baseline = Series("pooled baseline", "pooled", [0, max_radius], [0, 0])
    return Chart(ChartAxis(x_title), ChartAxis(y_title), [baseline], markers)


def _abbreviate_settings(settings: Sequence[Setting]) -> Iterator[str]:
    """Name each of `settings` by only the fields that differ among them."""
    records = [setting.result_fields for setting in settings]
    varying = [key for key in records[0] if len({record[key] for record in records}) > 1]
    prefixes = {"learner": "", "source_groups": "groups "}
    for record in records:
        yield ", ".join(
            f"{prefixes.get(key, f'{key} ')}{1 if record[key] is None else record[key]}"
            for key in varying or ["size"]
        )


def _build_robustness_chart(selected: SelectedSetting, threats: Sequence[str]) -> Chart:
    """Plot the selected setting's robust fraction against the radius, for each of `threats`."""
    series = []
    for threat in threats:
        fractions = selected.compute_robust_curve(selected.model_counts, threat)
        curve = np.append(fractions[fractions > 0], 0)
        series.append(Series(_get_threat_title(selected, threat), threat, range(len(curve)), curve))
    noun = "source" if "sources" in threats else get_period_noun(selected.setting.recipe.period)
    y_axis = ChartAxis(METRIC_TITLES[selected.certified_metric].capitalize(), "fraction")
    return Chart(ChartAxis(f"Poisoned {noun}s", "count"), y_axis, series)


def _build_detector_charts(selected: SelectedSetting) -> tuple[Chart, Chart]:
    """Plot precision against recall, and recall against the clean false-positive rate."""
    label_counts = selected.counts.label_counts
    holdout = label_counts.split.holdout.blocks
    is_positive = label_counts.mark_positives(holdout)
    precision_series = []
    recall_series = []
    for name, model_style, model in _list_models(selected):
        if not model.is_ranking:
            continue
        scores = label_counts.concatenate_blocks(model.scores, holdout)
        thresholds = _sample_thresholds(scores)
        clean = compute_rates(scores, is_positive, thresholds)
        curves = [(name, model_style, clean)]
        if model.worst_case_scores:
            worst_case_scores = label_counts.concatenate_blocks(model.worst_case_scores, holdout)
            certified = compute_rates(worst_case_scores, is_positive, thresholds)
            curves.append((_CERTIFIED_LABEL, "certified", certified))
        is_plotted = clean.false_positive_rate <= _MAX_PLOTTED_FALSE_POSITIVE_RATE
        clean_rates = clean.false_positive_rate[is_plotted]
        for label, style, rates in curves:
            precision_series.append(Series(label, style, rates.recall, rates.precision))
            recall_series.append(Series(label, style, clean_rates, rates.recall[is_plotted]))
    recall_axis = ChartAxis("Recall", "fraction")
    return (
        Chart(recall_axis, ChartAxis("Precision", "fraction"), precision_series),
        Chart(ChartAxis("False positives", "fraction"), recall_axis, recall_series),
    )


def _sample_thresholds(scores: Scores) -> Scores:
    """Return descending thresholds, densest among the highest `scores`."""
    descending = np.sort(scores[~np.isnan(scores)])[::-1]
    if not (row_count := len(descending)):
        return descending
    flagged_counts = np.geomspace(min(_MIN_FLAGGED_ROWS, row_count), row_count, _CURVE_POINT_COUNT)
    return np.asarray(descending[np.unique(flagged_counts.round().astype(np.intp)) - 1])


def _build_period_chart(selected: SelectedSetting) -> Chart:
    """Plot each model's accuracy or PR-AUC in each test period."""
    counts = selected.counts
    indices = range(counts.label_counts.test_period_count)
    x_axis = ChartAxis("", tick_names=counts.split.periods)
    models = _list_models(selected)
    if counts.is_detector:
        series = [
            Series(label, style, indices, _compute_period_pr_aucs(model))
            for label, style, model in models
            if model.is_ranking
        ]
        return Chart(x_axis, ChartAxis("PR-AUC"), series)
    models.append(("constant prediction", "constant", counts.majority_baseline))
    row_counts = counts.label_counts.by_period
    series = [
        Series(label, style, indices, model.correct_by_period / row_counts)
        for label, style, model in models
    ]
    certified = selected.model_counts.certified_by_period / row_counts
    series.insert(1, Series(_CERTIFIED_LABEL, "certified", indices, certified))
    return Chart(x_axis, ChartAxis("Accuracy", "fraction"), series)


def _compute_period_pr_aucs(detector: ModelCounts) -> list[float]:
    by_period = zip(detector.scores, detector.label_counts.true_labels, strict=True)
    return [
        compute_pr_auc(scores, labels == POSITIVE_INDEX) or np.nan for scores, labels in by_period
    ]


def _build_row_count_chart(label_counts: LabelCounts) -> Chart:
    row_counts = label_counts.row_counts.sum(axis=1)
    indices = range(len(row_counts))
    start = len(row_counts) - label_counts.test_period_count
    series = [
        Series("history", "constant", indices[: start + 1], row_counts[: start + 1]),
        Series("test periods", "vote", indices[start:], row_counts[start:]),
    ]
    return Chart(ChartAxis("", tick_names=label_counts.periods), ChartAxis("Rows", "count"), series)


def _list_models(selected: SelectedSetting) -> list[tuple[str, str, ModelCounts]]:
    """Return the legend label, the line style and the counts of each plotted model."""
    models = [
        ("tempreg", "vote", selected.model_counts),
        ("pooled baseline", "pooled", selected.counts.pooled),
    ]
    if selected.counts.current:
        models.append(("your current model", "current", selected.counts.current))
    return models


def _get_threat_title(selected: SelectedSetting, threat: str) -> str:
    noun = get_period_noun(selected.setting.recipe.period)
    return {
        "earliness": f"Most recent {noun}s",
        "duration": f"{noun.capitalize()}s in a row",
        "periods": f"Scattered {noun}s",
        "sources": "Sources",
    }[threat]
