"""Scoring a challenger and its champion on the same labelled rows, for the gate and for MLflow."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tempreg.certifier import AnyCertificates
from tempreg.data.categorical import CategoricalColumn
from tempreg.data.period import Period
from tempreg.ensemble.ensemble import ABSTAIN, Detector, Ensemble
from tempreg.ensemble.metrics import (
    POSITIVE_INDEX,
    compute_fraction,
    compute_paired_error,
    compute_pr_auc,
    compute_precision_at_positives,
    compute_roc_placements,
    is_certified,
)
from tempreg.io.normalization import normalize_label
from tempreg.registry.records.state import Detection, Lookback, Metrics
from tempreg.settings.gate import GateOptions, parse_label_minimum, parse_radius_minimum

_POSITIVE_NAME = "the positive label"


_MAX_LABEL_COUNT = 50
"""An attacker can add labels, so only the most frequent ones get metrics of their own."""
_MAX_LABEL_LENGTH = 100


class LabelIndex:
    """Numbers labels by their name in the challenger, so that a renamed label is unchanged.

    The challenger's own labels keep their indices. Any other label gets a higher one.
    """

    def __init__(self, challenger: Ensemble) -> None:
        self._challenger = challenger
        self._indices = {label: index for index, label in enumerate(challenger.labels)}

    def get_index(self, name: str) -> int:
        """Return the index of the label `name`, or `ABSTAIN` if it is retired."""
        if not (current_name := self._challenger.resolve_label(name)):
            return ABSTAIN
        return self._indices.setdefault(normalize_label(current_name), len(self._indices))

    def encode_labels(self, names: Sequence[str], codes: NDArray[np.integer]) -> NDArray[np.intp]:
        """Convert `codes`, which are indices into `names` or `ABSTAIN`."""
        indices: NDArray[np.intp] = np.array([*map(self.get_index, names), ABSTAIN])[codes]
        return indices


@dataclass(frozen=True, eq=False)
class ScoredVote:
    """An ensemble's head outputs on labelled rows, and the vote that results from them."""

    ensemble: Ensemble
    outputs: NDArray[Any]
    """Shape (rows, columns)."""
    true_labels: NDArray[np.intp]
    """Numbered by `label_index`. A row whose label is retired has `ABSTAIN`, and is not scored."""
    label_index: LabelIndex

    @cached_property
    def certificates(self) -> AnyCertificates:
        """Each row's winner and radii."""
        return self.ensemble.certify_votes(self.ensemble.convert_to_votes(self.outputs))

    @cached_property
    def label_indices(self) -> list[int]:
        """The number in `label_index` of each of the ensemble's labels."""
        return [self.label_index.get_index(label) for label in self.ensemble.labels]

    @cached_property
    def predictions(self) -> NDArray[np.intp]:
        """Each row's winner, numbered by `label_index`."""
        return self.label_index.encode_labels(self.ensemble.labels, self.certificates.label)

    @cached_property
    def scores(self) -> NDArray[np.float64]:
        """A detector's score for each row."""
        assert isinstance(self.ensemble, Detector)
        return self.ensemble.certify_scores(self.outputs).score

    @cached_property
    def is_scored(self) -> NDArray[np.bool_]:
        """True for the rows whose label is not retired."""
        return np.not_equal(self.true_labels, ABSTAIN)

    @cached_property
    def is_correct(self) -> NDArray[np.bool_]:
        """True for the scored rows whose prediction is their label."""
        return self.is_scored & np.equal(self.predictions, self.true_labels)

    @cached_property
    def is_positive(self) -> NDArray[np.bool_]:
        """True for the rows that have a detector's positive label."""
        return np.equal(self.true_labels, POSITIVE_INDEX)

    def compute_primary_metric(self) -> float:
        """Return the metric that --max-drop compares: accuracy, or a detector's PR-AUC."""
        if isinstance(self.ensemble, Detector):
            return compute_pr_auc(self.scores, self.is_positive) or 0
        return float(self.is_correct[self.is_scored].mean())

    def replace_outputs(self, columns: NDArray[np.bool_], values: NDArray[Any]) -> ScoredVote:
        """Return the vote in which `columns` output `values`, broadcast to (rows, columns)."""
        if not columns.any():
            return self
        outputs = np.where(columns, values, self.outputs).astype(self.outputs.dtype, copy=False)
        return ScoredVote(self.ensemble, outputs, self.true_labels, self.label_index)

    def exclude_heads(self, columns: NDArray[np.bool_]) -> ScoredVote | None:
        """Return the vote in which `columns` abstain, or None if no head would vote."""
        if columns[self.ensemble.voting_columns].all():
            return None
        return self.replace_outputs(columns, self.ensemble.create_abstentions(1))


@dataclass(frozen=True)
class Comparison:
    """The out-of-sample votes that the metrics are computed from."""

    challenger: ScoredVote
    """The estimate of the challenger's predictions."""
    held_out: ScoredVote
    """The challenger's heads that did not train on the rows. All radii are theirs."""
    champion: ScoredVote | None

    def mark_certified(self, threat: Mapping[str, int]) -> NDArray[np.bool_]:
        """Mark the rows that are correct, and certified against `threat`."""
        is_correct = self.challenger.is_correct & self.held_out.is_correct
        return is_correct & is_certified(self.held_out.certificates, threat)


def score_votes(
    labels: CategoricalColumn,
    challenger: tuple[Ensemble, NDArray[Any]],
    champion: tuple[Ensemble, NDArray[Any]] | None,
) -> tuple[ScoredVote, ScoredVote | None]:
    """Pair each (ensemble, head outputs) with `labels`, under one numbering."""
    label_index = LabelIndex(challenger[0])
    true_labels = label_index.encode_labels(labels.names, labels.codes)
    challenger_vote = ScoredVote(*challenger, true_labels, label_index)
    return challenger_vote, ScoredVote(*champion, true_labels, label_index) if champion else None


def compare_out_of_sample(
    challenger: ScoredVote, champion: ScoredVote | None, period: Period | None, *, can_impute: bool
) -> Comparison | None:
    """Exclude the heads that trained on `period`. Return None if no row or no head remains.

    Excluding a head changes the vote: of three heads two remain, and one poisoned head then ties
    with the other. So if `can_impute`, which requires a champion with the challenger's recipe, the
    excluded heads of both keep their votes, which are imputed: with the champion's prediction or
    with the best remaining head's, whichever scores higher.
    """
    periods = [period] if period else []
    in_sample = challenger.ensemble.mark_covering_columns(periods)
    held_out = challenger.exclude_heads(in_sample)
    if held_out is None or not challenger.is_scored.any():
        return None
    if champion is None:
        return Comparison(held_out, held_out, None)

    excluded = champion.ensemble.mark_covering_columns(periods)
    if not can_impute and in_sample.any() and not excluded.any():
        # Both votes lose one period, and keep the periods that they have in common.
        excluded = _mark_oldest_period(champion.ensemble)
    baseline = champion.exclude_heads(excluded)
    if baseline is None or not can_impute:
        return Comparison(held_out, held_out, baseline)
    baseline = _estimate_vote(champion, excluded, baseline, baseline)
    return Comparison(_estimate_vote(challenger, in_sample, held_out, baseline), held_out, baseline)


def _estimate_vote(
    vote: ScoredVote, in_sample: NDArray[np.bool_], held_out: ScoredVote, baseline: ScoredVote
) -> ScoredVote:
    """Return `vote` with the columns `in_sample` imputed from `baseline` or from `held_out`."""
    is_imputed = in_sample & np.isin(np.arange(len(in_sample)), vote.ensemble.head_columns)
    if not is_imputed.any():
        return vote
    # The first alone understates a challenger whose champion is stale, and the second alone
    # reduces a vote of three to one head.
    imputations = (_convert_to_head_output(baseline, vote), _find_best_head_output(held_out))
    estimates = (vote.replace_outputs(is_imputed, output[:, None]) for output in imputations)
    estimate = max(estimates, key=ScoredVote.compute_primary_metric)
    # In-sample heads favour the complete vote, so it is an upper bound.
    return min(estimate, vote, key=ScoredVote.compute_primary_metric)


def _mark_oldest_period(ensemble: Ensemble) -> NDArray[np.bool_]:
    """Mark the columns of the oldest period that votes, unless it is the only one."""
    slot_indices = np.arange(len(ensemble.columns)) // (ensemble.group_count or 1)
    voting_slots = np.unique(slot_indices[ensemble.voting_columns])
    return np.isin(slot_indices, voting_slots[:1] if len(voting_slots) > 1 else [])


def _convert_to_head_output(source: ScoredVote, target: ScoredVote) -> NDArray[Any]:
    """Return the output of a head of `target` that agrees with the vote `source` on every row."""
    if isinstance(target.ensemble, Detector):
        return source.scores
    codes = {index: code for code, index in enumerate(target.label_indices)} | {ABSTAIN: ABSTAIN}
    table = [codes.get(index, ABSTAIN) for index in source.label_indices]
    return np.array([*table, ABSTAIN]).take(source.certificates.label)


def _find_best_head_output(vote: ScoredVote) -> NDArray[Any]:
    """Return the output of the voting head that has the highest primary metric."""
    outputs = vote.outputs[:, vote.ensemble.voting_columns]
    if isinstance(vote.ensemble, Detector):
        values = [compute_pr_auc(scores, vote.is_positive) or 0 for scores in outputs.T]
    else:
        votes = vote.label_index.encode_labels(vote.ensemble.labels, outputs)
        values = (votes == vote.true_labels[:, None])[vote.is_scored].sum(axis=0).tolist()
    return outputs[:, np.argmax(values)]


def list_minimums(gate: GateOptions) -> list[tuple[str, float]]:
    """Return the gate's minimums for labels and radii, by their keys in `Metrics.floors`."""
    return [
        *(
            (f"recall of {label or _POSITIVE_NAME}", minimum)
            for label, minimum in map(parse_label_minimum, gate.min_recall)
        ),
        *(
            (f"precision of {label or _POSITIVE_NAME}", minimum)
            for label, minimum in map(parse_label_minimum, gate.min_precision)
        ),
        *(
            (f"robust fraction at {threat} {radius}", minimum)
            for threat, radius, minimum in map(parse_radius_minimum, gate.require)
        ),
        *(
            (f"certified recall at {threat} {radius}", minimum)
            for threat, radius, minimum in map(parse_radius_minimum, gate.min_certified_recall)
        ),
    ]


def compute_metrics(
    challenger: ScoredVote,
    champion: ScoredVote | None,
    comparison: Comparison | None,
    gate: GateOptions,
) -> Metrics:
    """Return the changed fraction of the complete votes, and the metrics of `comparison`."""
    is_scored = challenger.is_scored
    changed = compute_fraction(challenger.predictions != champion.predictions) if champion else None
    metrics = Metrics(rows=int(is_scored.sum()), changed=changed)
    if comparison is None:
        return metrics
    is_correct = comparison.challenger.is_correct[is_scored]
    metrics = metrics.replace(
        accuracy=float(is_correct.mean()),
        biggest_class=float(np.bincount(challenger.true_labels[is_scored]).max() / metrics.rows),
        floors=_measure_minimums(comparison, gate),
    )
    if isinstance(challenger.ensemble, Detector):
        metrics = metrics.replace(detection=_compute_detection_metrics(comparison))
    if comparison.champion is None:
        return metrics
    is_champion_correct = comparison.champion.is_correct[is_scored]
    return metrics.replace(
        champion_accuracy=float(is_champion_correct.mean()),
        drop_error=compute_paired_error(is_champion_correct, is_correct),
    )


def _measure_minimums(comparison: Comparison, gate: GateOptions) -> dict[str, float | None]:
    """Return the measured value for each entry of `list_minimums`."""
    vote = comparison.challenger

    def compute_label_accuracy(labels: NDArray[np.intp], rule: str) -> float | None:
        index = vote.label_index.get_index(parse_label_minimum(rule)[0] or vote.ensemble.labels[-1])
        if index == ABSTAIN:
            return None
        return compute_fraction(vote.is_correct[vote.is_scored & (labels == index)])

    def compute_certified_fraction(rows: NDArray[np.bool_], rule: str) -> float | None:
        threat, radius, _ = parse_radius_minimum(rule)
        return compute_fraction(comparison.mark_certified({threat: radius})[rows])

    values = [
        *(compute_label_accuracy(vote.true_labels, rule) for rule in gate.min_recall),
        *(compute_label_accuracy(vote.predictions, rule) for rule in gate.min_precision),
        *(compute_certified_fraction(vote.is_scored, rule) for rule in gate.require),
        *(compute_certified_fraction(vote.is_positive, rule) for rule in gate.min_certified_recall),
    ]
    return {name: value for (name, _), value in zip(list_minimums(gate), values, strict=True)}


def _compute_detection_metrics(comparison: Comparison) -> Detection:
    vote = comparison.challenger
    is_positive = vote.is_positive
    is_flagged = vote.predictions == POSITIVE_INDEX
    detection = Detection(
        positives=int(is_positive.sum()),
        pr_auc=compute_pr_auc(vote.scores, is_positive),
        recall=compute_fraction(is_flagged[is_positive]),
        certified_recall=compute_fraction(comparison.mark_certified({"periods": 1})[is_positive]),
        false_positive_rate=compute_fraction(is_flagged[~is_positive]),
    )
    if comparison.champion is None or not detection.positives:
        return detection
    champion_precisions = compute_precision_at_positives(comparison.champion.scores, is_positive)
    challenger_precisions = compute_precision_at_positives(vote.scores, is_positive)
    paired_error = compute_paired_error(champion_precisions, challenger_precisions)
    return detection.replace(
        champion_pr_auc=float(champion_precisions.mean()),
        # With few positive rows, the rank of a single one dominates the variance.
        pr_auc_drop_error=max(paired_error, 1 / detection.positives),
    )


def compute_lookback(
    challenger: ScoredVote, champion: ScoredVote, period: Period
) -> Lookback | None:
    """Compare the complete votes on `period`. Return None if its labels cannot score them."""
    is_scored = challenger.is_scored
    if not is_scored.any():
        return None
    challenger_values: NDArray[Any]
    champion_values: NDArray[Any]
    if isinstance(challenger.ensemble, Detector):
        is_positive = challenger.is_positive
        if is_positive.all() or not is_positive.any():
            return None
        metric = "ROC-AUC"  # It does not depend on the threshold.
        challenger_values = compute_roc_placements(challenger.scores, is_positive)
        champion_values = compute_roc_placements(champion.scores, is_positive)
        random_baseline = 0.5
    else:
        metric = "accuracy"
        challenger_values = challenger.is_correct[is_scored]
        champion_values = champion.is_correct[is_scored]
        label_counts = np.bincount(
            challenger.true_labels[is_scored], minlength=len(challenger.ensemble.labels)
        )
        frequencies = np.append(label_counts, 0) / is_scored.sum()  # `ABSTAIN` indexes the 0.
        random_baseline = float(frequencies[challenger.predictions[is_scored]].mean())
    return Lookback(
        period=str(period),
        rows=int(is_scored.sum()),
        metric=metric,
        accuracy=float(challenger_values.mean()),
        champion_accuracy=float(champion_values.mean()),
        chance=random_baseline,
        drop_error=compute_paired_error(champion_values, challenger_values),
    )


def build_scorecard(comparison: Comparison, metrics: Metrics) -> dict[str, float]:
    """Return the metrics that MLflow shows for a deployment. No decision depends on them."""
    vote = comparison.challenger
    is_scored = vote.is_scored
    scorecard = {"rows_scored": metrics.rows, **metrics.model_dump(include={"accuracy"})}
    if metrics.detection:
        names = {"pr_auc", "recall", "certified_recall", "false_positive_rate"}
        scorecard |= metrics.detection.model_dump(include=names, exclude_none=True)
    certificates = comparison.held_out.certificates
    for threat, radii in zip(certificates._fields[1:], certificates[1:], strict=True):
        scorecard[f"share_certified_{threat}"] = float(np.mean(radii[is_scored] >= 1))

    spellings = vote.ensemble.spellings
    certified = comparison.mark_certified({"periods": 1})
    row_counts = np.bincount(vote.true_labels[is_scored], minlength=len(spellings))
    for index in np.argsort(-row_counts[: len(spellings)], kind="stable")[:_MAX_LABEL_COUNT]:
        masks = {
            "recall": vote.is_correct[vote.true_labels == index],
            "precision": vote.is_correct[is_scored & (vote.predictions == index)],
            "certified_recall": certified[vote.true_labels == index],
        }
        label = _format_label(spellings[index], int(index))
        for metric, mask in masks.items():
            if len(mask):
                scorecard[f"{metric}/{label}"] = float(mask.mean())
    return scorecard


def _format_label(label: str, index: int) -> str:
    """Return `label` as part of a metric's name, with `index` appended if it had to be altered."""
    sanitized = re.sub(r"[^\w -]", "_", label[:_MAX_LABEL_LENGTH])
    return label if sanitized == label else f"{sanitized}.{index}"
