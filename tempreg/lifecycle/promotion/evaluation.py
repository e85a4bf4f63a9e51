"""Scoring a challenger on stored rows, and checking its metrics against the gate's rules."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.lifecycle.promotion.scoring import (
    ScoredVote,
    build_scorecard,
    compare_out_of_sample,
    compute_lookback,
    compute_metrics,
    list_minimums,
    score_votes,
)
from tempreg.registry.model import ModelHandle
from tempreg.registry.records.deployment import Deployment
from tempreg.registry.records.row_digests import is_in
from tempreg.registry.records.state import Lookback, Metrics, State
from tempreg.settings.gate import GateOptions

_MIN_ERROR_REDUCTION = 0.1
"""The fraction of a constant prediction's errors that a model must avoid, or get a warning."""

# Without --max-drop, a drop must be both material and statistically significant.
_MIN_MATERIAL_DROP = 0.02
_STANDARD_ERROR_COUNT = 3
# The lookback period is in-sample for the champion, and labels may have drifted since. So only a
# collapse counts there: a large drop that takes most of the champion's lead over chance.
_MIN_COLLAPSE_DROP = 0.2
_MIN_COLLAPSE_LEAD_FRACTION = 0.75
_NOT_MEASURED = "could not be measured; add --validation FILE to measure it"
_TOLERANCE = 1e-12


@dataclass
class GateEvaluation:
    """A challenger's metrics, and the rules that it violates."""

    scored_on: str | None = None
    metrics: Metrics = field(default_factory=Metrics)
    lookback: Lookback | None = None
    violations: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    scorecard: dict[str, float] = field(default_factory=dict)
    """The metrics to log with the deployment."""


def evaluate_challenger(
    model: ModelHandle,
    state: State,
    challenger: Deployment,
    champion: Deployment | None,
    *,
    has_baseline: bool,
) -> GateEvaluation:
    """Score `challenger`, and check `state.gate`. `has_baseline` is whether `champion` counts."""
    evaluation = _score_challenger(model, state, challenger, champion, has_baseline)
    metrics = evaluation.metrics.replace(untrusted=len(challenger.manifest.untrusted))
    evaluation.metrics = metrics
    evaluation.notes += _check_constant_prediction(metrics)
    is_validated = state.validation and metrics.champion_accuracy is not None
    if champion and has_baseline and not is_validated:
        evaluation.lookback = _score_lookback(model, state, challenger, champion, evaluation.notes)
    evaluation.violations = tuple(
        find_gate_violations(
            state.gate, metrics, has_baseline=has_baseline, lookback=evaluation.lookback
        )
    )
    return evaluation


def _score_challenger(
    model: ModelHandle,
    state: State,
    challenger: Deployment,
    champion: Deployment | None,
    has_baseline: bool,
) -> GateEvaluation:
    """Score on the validation set, or else on the newest period that has usable rows."""
    period = None if state.validation else _find_newest_usable_period(state)
    digest = state.validation or (period and state.get_period_digest(period))
    rows = model.read_rows(challenger.manifest.pinned, digest) if digest else None
    if not digest or rows is None:
        return GateEvaluation(notes=["It was not tested, because no stored rows can score it."])
    notes = []
    champion_rows = model.read_rows(champion.manifest.pinned, digest) if champion else None
    if champion and champion_rows is None:
        notes.append("The champion's encoder has not seen these rows, so it was not compared.")

    is_leaked = np.zeros(len(rows), np.bool_)
    if period is None:
        for deployment in filter(None, [challenger, champion]):
            is_leaked |= _mark_training_rows(model, deployment, rows)
        if leaked_count := is_leaked.sum():
            notes.append(
                f"{leaked_count:,} validation rows are also training rows, and were left out."
            )
    elif challenger.ensemble.mark_covering_columns([period]).any():
        notes.append(
            "The newest head was not tested, because no later rows exist yet. "
            "Add --validation FILE to test it."
        )

    votes = _score_deployments(challenger, rows, champion, champion_rows, ~is_leaked)
    has_same_recipe = champion and champion.manifest.pinned.key == challenger.manifest.pinned.key
    can_impute = has_baseline and bool(has_same_recipe)
    comparison = compare_out_of_sample(*votes, period, can_impute=can_impute)
    metrics = compute_metrics(*votes, comparison, state.gate)
    return GateEvaluation(
        scored_on=str(period or "the validation set"),
        metrics=metrics,
        notes=notes,
        scorecard=build_scorecard(comparison, metrics) if comparison else {},
    )


def _score_lookback(
    model: ModelHandle, state: State, challenger: Deployment, champion: Deployment, notes: list[str]
) -> Lookback | None:
    """Compare the complete votes on the middle one of the champion's periods.

    An attacker who wrote the newest rows controls both the newest heads and the labels that score
    them, but not the older rows.
    """
    first, last = champion.manifest.period_range
    periods = [period for period in first.through(last) if state.get_period_digest(period)]
    middle_index = max(len(periods) - 1, 0) // 2
    for period in periods[middle_index:] + periods[:middle_index]:
        digest = state.get_period_digest(period) or ""
        rows = model.read_rows(challenger.manifest.pinned, digest)
        champion_rows = model.read_rows(champion.manifest.pinned, digest)
        if rows is None:
            continue
        vote, champion_vote = _score_deployments(challenger, rows, champion, champion_rows)
        if champion_vote:
            return compute_lookback(vote, champion_vote, period)
    notes.append("It was not tested on the champion's periods, because its encoder lacks them.")
    return None


def _score_deployments(
    challenger: Deployment,
    rows: PeriodData,
    champion: Deployment | None,
    champion_rows: PeriodData | None,
    selection: NDArray[np.bool_] | slice = slice(None),
) -> tuple[ScoredVote, ScoredVote | None]:
    """Run each deployment's heads once, on the `selection` of the rows as it encodes them."""
    outputs = challenger.ensemble.compute_outputs(rows.features.take(selection))
    champion_outputs = None
    if champion and champion_rows is not None:
        features = champion_rows.features.take(selection)
        champion_outputs = (champion.ensemble, champion.ensemble.compute_outputs(features))
    labels = rows.labels.take(selection)
    return score_votes(labels, (challenger.ensemble, outputs), champion_outputs)


def _check_constant_prediction(metrics: Metrics) -> Iterator[str]:
    """Yield a warning if the accuracy is near the majority class's, as with a rare label."""
    if metrics.detection or metrics.accuracy is None or metrics.biggest_class is None:
        return
    lead = metrics.accuracy - metrics.biggest_class
    if lead <= _MIN_ERROR_REDUCTION * (1 - metrics.biggest_class):
        yield (
            f"Warning: it is {'hardly' if lead > 0 else 'no'} better than always answering the "
            f"biggest class ({metrics.biggest_class:.1%}). To find a rare label, train a detector: "
            "give a new model's first update --positive LABEL."
        )


def _find_newest_usable_period(state: State) -> Period | None:
    return max(
        filter(state.get_period_digest, map(state.pinned.parse_period, state.seals)), default=None
    )


def _mark_training_rows(
    model: ModelHandle, deployment: Deployment, rows: PeriodData
) -> NDArray[np.bool_]:
    """Mark the `rows` that `deployment` trained on: by id if they have one, else by input."""
    pinned = deployment.manifest.pinned
    column = "contents" if np.array_equal(rows.ids, rows.digests) else "ids"
    weighting_digest = None if pinned.recipe.train_on_reference else pinned.reference
    digests = deployment.manifest.inputs - {weighting_digest}
    training_sets = (model.read_rows(pinned, digest) for digest in digests)
    training_keys = [getattr(data, column) for data in training_sets if data is not None]
    return is_in(getattr(rows, column), rows.ids[:0], *training_keys)


def find_gate_violations(
    gate: GateOptions, metrics: Metrics, *, has_baseline: bool, lookback: Lookback | None = None
) -> Iterator[str]:
    """Yield a message for each violated rule. A rule that is set and not measured is violated.

    The rules that compare with the champion apply only if `has_baseline` is true.
    """
    yield from _check_minimums(gate, metrics)
    yield from _check_maximums(gate, metrics)
    if has_baseline:
        yield from _check_drop(gate, metrics)
        yield from _check_changed_fraction(gate, metrics)
        if lookback:
            yield from _check_lookback(gate, lookback)


def _check_minimums(gate: GateOptions, metrics: Metrics) -> Iterator[str]:
    pr_auc = metrics.detection.pr_auc if metrics.detection else None
    rules = [
        ("accuracy", metrics.accuracy, gate.min_accuracy),
        ("PR-AUC", pr_auc, gate.min_pr_auc),
        *((name, metrics.floors.get(name), minimum) for name, minimum in list_minimums(gate)),
    ]
    for name, value, minimum in rules:
        if value is None and minimum:
            yield f"{name} {_NOT_MEASURED}"
        elif value is not None and value < minimum:
            yield f"{name} is {value:.1%}, below {minimum:.1%}, the lowest allowed"


def _check_maximums(gate: GateOptions, metrics: Metrics) -> Iterator[str]:
    rate = metrics.detection.false_positive_rate if metrics.detection else None
    if rate is None and gate.max_false_positive_rate < 1:
        yield f"the false-positive rate {_NOT_MEASURED}"
    elif rate is not None and rate > gate.max_false_positive_rate:
        yield (
            f"the false-positive rate is {rate:.1%}, above {gate.max_false_positive_rate:.1%}, the "
            "highest allowed; a higher --threshold lowers it"
        )
    if gate.max_untrusted is not None and metrics.untrusted > gate.max_untrusted:
        yield (
            f"the number of periods unlike the others is {metrics.untrusted}, and --max-untrusted "
            f"allows {gate.max_untrusted}"
        )


def _check_drop(gate: GateOptions, metrics: Metrics) -> Iterator[str]:
    if detection := metrics.detection:  # For a rare label, flagging nothing maximises accuracy.
        name = "PR-AUC"
        challenger_value = detection.pr_auc
        champion_value = detection.champion_pr_auc
        standard_error = detection.pr_auc_drop_error
    else:
        name = "accuracy"
        challenger_value = metrics.accuracy
        champion_value = metrics.champion_accuracy
        standard_error = metrics.drop_error
    max_drop = gate.max_drop
    if challenger_value is None or champion_value is None:
        if max_drop is not None and max_drop < 1:
            yield f"the drop in {name} {_NOT_MEASURED}"
        return
    if max_drop is None:
        max_drop = _MIN_MATERIAL_DROP + _STANDARD_ERROR_COUNT * (standard_error or 0)
    if (drop := champion_value - challenger_value) > max_drop + _TOLERANCE:
        yield (
            f"{name} drops {100 * drop:.1f} points from the champion's, and at most "
            f"{100 * max_drop:.1f} are allowed"
        )


def _check_changed_fraction(gate: GateOptions, metrics: Metrics) -> Iterator[str]:
    if metrics.changed is None and gate.max_changed < 1:
        yield f"the share of predictions that changed {_NOT_MEASURED}"
    elif metrics.changed is not None and metrics.changed > gate.max_changed:
        yield (
            f"{metrics.changed:.1%} of predictions differ from the champion's, and --max-changed "
            f"allows {gate.max_changed:.1%}"
        )


def _check_lookback(gate: GateOptions, lookback: Lookback) -> Iterator[str]:
    lead = lookback.champion_accuracy - lookback.chance
    collapse_drop = max(_MIN_COLLAPSE_DROP, _MIN_COLLAPSE_LEAD_FRACTION * lead)
    max_drop = max(collapse_drop + _STANDARD_ERROR_COUNT * lookback.drop_error, gate.max_drop or 0)
    if lookback.champion_accuracy - lookback.accuracy > max_drop:
        yield (
            f"it contradicts what the champion learned: on the {lookback.rows:,} rows of "
            f"{lookback.period} its {lookback.metric} is {lookback.accuracy:.1%}, and the "
            f"champion's is {lookback.champion_accuracy:.1%}. Check the labels of the periods "
            "since then. If they are right, promote it with --force and --reason"
        )
