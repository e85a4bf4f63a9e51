"""The rounds of the consensus filter, and its decisions with reasons that a user can check."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tempreg.data.features import Features
from tempreg.discrepancy.consensus.checks import (
    AGREEMENT_TOLERANCE,
    Agreement,
    ConfusionStatistics,
    ConstantLabelResult,
    Float64Array,
    LabelFlipResult,
    compute_median_deficits,
    find_constant_sources,
)
from tempreg.discrepancy.consensus.predictions import (
    ConsensusClassifier,
    ConsensusPredictions,
    SharedInputVote,
    SourceAnnotations,
    encode_pairs,
)
from tempreg.discrepancy.decisions import MIN_MAJORITY_SIZE, FilterDecisions
from tempreg.settings.filter import FilterOptions

MAX_FINAL_ROUNDS = 4
MIN_FLIP_SUSPICION = 3.5
"""In standard errors."""


MAX_EXAMPLES = 3
"""The maximum number of example rows for one source."""

_TOO_FEW_SOURCES = "fewer than three sources cannot form a majority"
_TOO_FEW_ROWS = "too few rows can be checked"
_FEW_SHARED_INPUTS = (
    "the inputs predict the labels too weakly, and too few inputs have several sources"
)
_WEAK_AGREEMENT = (
    "the inputs predict the labels too weakly, and sources agree too little on the same inputs"
)


@dataclass(frozen=True, eq=False)
class Evidence:
    """The test results for each source, from one set of `predictions`."""

    annotations: SourceAnnotations
    predictions: ConsensusPredictions
    trusted: NDArray[np.bool_]

    @cached_property
    def agreement(self) -> Agreement:
        """The counts of plausible labels."""
        return Agreement.from_predictions(self.annotations, self.predictions, self.trusted)

    @cached_property
    def failing_group(self) -> NDArray[np.bool_]:
        """The small sources that fail as a group."""
        return self.agreement.find_failing_group(self.annotations.row_counts)

    @cached_property
    def group_agreement(self) -> Agreement:
        """The agreement of `failing_group`, counted as one source."""
        return self.agreement.sum_sources(self.failing_group)

    @cached_property
    def flips(self) -> LabelFlipResult:
        """The flips among the rows whose label is implausible."""
        is_counted = ~self.predictions.is_plausible
        confusion = ConfusionStatistics(
            self.annotations, self.predictions, self.trusted, is_counted
        )
        return confusion.find_strongest_flips(self.agreement.failed)

    @cached_property
    def confusion(self) -> ConfusionStatistics:
        """The confusion statistics of all rows."""
        is_counted = np.ones_like(self.predictions.is_plausible)
        return ConfusionStatistics(self.annotations, self.predictions, self.trusted, is_counted)

    @property
    def failed(self) -> NDArray[np.bool_]:
        """The sources that fail any check."""
        return self.agreement.failed | self.failing_group | self.flips.failed


@dataclass(frozen=True, eq=False)
class ConsensusRound:
    """One evaluation of all sources against the consensus of the trusted ones."""

    annotations: SourceAnnotations
    learned: Evidence
    """From the classifier."""
    direct: Evidence
    """From the inputs that several sources labelled."""

    @cached_property
    def outvoted(self) -> NDArray[np.bool_]:
        """The sources that the direct evidence rejects.

        Two sources could copy a third one's inputs only to outvote it. The classifier then agrees
        with the third source, which is therefore not rejected.
        """
        annotations = self.annotations
        direct = self.direct.predictions
        rows = direct.rows[~direct.is_plausible]
        predicted = self.learned.predictions.predicted[rows]
        supported_counts, contradicted_counts = (
            np.bincount(annotations.sources[rows], predicted == side_labels, len(annotations.votes))
            for side_labels in (annotations.labels[rows], direct.predicted[~direct.is_plausible])
        )
        max_support = 2 * contradicted_counts + 2 * np.sqrt(contradicted_counts + 1)
        return np.asarray(self.direct.failed & (supported_counts <= max_support))

    @property
    def confirmed_by_classifier(self) -> NDArray[np.bool_]:
        """The sources whose labels are plausible significantly more often than random ones."""
        agreement = self.learned.agreement
        midpoints = (agreement.random_counts + agreement.expected_counts) / 2
        return agreement.would_fail_if_random & (agreement.plausible_counts > midpoints)

    @property
    def rejected(self) -> NDArray[np.bool_]:
        """The sources that fail any check."""
        return self.learned.failed | self.outvoted

    @property
    def disputed(self) -> NDArray[np.bool_]:
        """The `rejected` sources, and trusted ones whose plausible labels contradict each other."""
        flips = self.learned.confusion.find_strongest_flips(self.learned.agreement.failed)
        return self.rejected | flips.failed

    def score_deficits(self) -> Float64Array:
        """Return suspicions for the sources that agree less than the median source."""
        deficits = compute_median_deficits(self.annotations, self.learned.predictions)
        return deficits + compute_median_deficits(self.annotations, self.direct.predictions)

    def score_low_agreement(self) -> Float64Array:
        """Return a suspicion of 1 for the sources with significantly too few plausible labels."""
        is_low = self.learned.agreement.failed | self.learned.failing_group | self.outvoted
        return is_low.astype(np.float64)

    def score_flips(self) -> Float64Array:
        """Return suspicions that include plausible flips, which the classifier may have learned."""
        has_low_agreement = self.score_low_agreement() > 0
        scores = self.learned.confusion.compute_suspicion_scores(has_low_agreement)
        return np.where(has_low_agreement, np.inf, scores - MIN_FLIP_SUSPICION)


def find_consensus(
    features: Features, annotations: SourceAnnotations
) -> tuple[ConsensusRound, NDArray[np.bool_]]:
    """Return the last round, and the sources that it rejects. Each round takes linear time.

    Bad sources bias a consensus that includes them. So the first rounds exclude a minority on
    suspicion, large faults before small ones, and the last rounds only those that fail a check.
    Every round checks every source, so suspicion alone rejects none.
    """
    classifier = ConsensusClassifier(features, annotations)
    shared_vote = SharedInputVote(annotations)

    def run_round(
        excluded: NDArray[np.bool_], previous: ConsensusRound | None = None
    ) -> ConsensusRound:
        trusted = ~excluded
        if previous and np.array_equal(previous.learned.trusted, trusted):
            return previous
        evidence = (
            Evidence(annotations, predictor.predict(trusted), trusted)
            for predictor in (classifier, shared_vote)
        )
        return ConsensusRound(annotations, *evidence)

    result = run_round(np.zeros(len(annotations.votes), np.bool_))
    for compute_suspicions in (
        *[ConsensusRound.score_deficits] * 2,
        ConsensusRound.score_low_agreement,
        *[ConsensusRound.score_flips] * 3,
    ):
        result = run_round(annotations.select_worst_minority(compute_suspicions(result)), result)
    for _ in range(MAX_FINAL_ROUNDS):
        if not annotations.is_minority(result.rejected):
            break
        result = run_round(result.rejected, result)
    # Two sources that contradict only each other alternately fail and pass. Both are kept.
    return result, result.rejected & ~result.learned.trusted


def filter_by_consensus(
    features: Features,
    annotations: SourceAnnotations,
    labels: Sequence[str],
    options: FilterOptions,
) -> FilterDecisions:
    """Drop the sources that the others' consensus rejects. `labels` spells each label's code."""
    source_count = len(annotations.votes)
    if source_count < MIN_MAJORITY_SIZE:
        note = f"{_TOO_FEW_SOURCES.capitalize()}, so all are kept."
        return FilterDecisions.keep_all(np.full(source_count, np.inf), note, _TOO_FEW_SOURCES)
    consensus, rejected = find_consensus(features, annotations)
    agreements = consensus.learned.agreement, consensus.direct.agreement
    scores = np.maximum(
        *(item.divide_by_rows(item.expected_counts - item.plausible_counts) for item in agreements)
    ).clip(0)
    if not annotations.is_minority(disputed := consensus.disputed):
        note = (
            f"There is no trusted majority, so all sources are kept: {disputed.sum():,} of "
            f"{source_count:,} contradict the others. Trusted rows, given with --reference, can "
            "tell which are right."
        )
        return FilterDecisions.keep_all(scores, note, "there is no trusted majority")

    reasons = {}
    examples = {}
    rows_by_source = {
        item: _split_rows_by_source(item) for item in (consensus.learned, consensus.direct)
    }
    for source in np.flatnonzero(rejected).tolist():
        evidence = consensus.direct if consensus.outvoted[source] else consensus.learned
        reasons[source] = _describe_rejection(
            evidence, source, labels, evidence is consensus.direct
        )
        examples[source] = _select_examples(evidence, source, rows_by_source[evidence][source])

    constant = find_constant_sources(annotations, ~rejected)
    is_constant = constant.failed & ~consensus.confirmed_by_classifier
    if not options.uses_format_2_rules and annotations.is_minority(rejected | is_constant):
        rejected = rejected | is_constant
        for source in np.flatnonzero(is_constant).tolist():
            reasons[source] = _describe_constant_source(constant, annotations, source, labels)
            rows = rows_by_source[consensus.direct][source]
            examples[source] = _select_examples(consensus.direct, source, rows)
            scores[source] = max(
                scores[source], constant.expected[source] - constant.confirmed[source]
            )
    unknown = _find_unknown_sources(consensus, ~rejected)
    unknown_note = _describe_unknown_sources(unknown, annotations.row_counts, ~rejected)
    weights = (~rejected).astype(np.float64)
    return FilterDecisions(
        scores, weights, reasons, unknown_note, examples=examples, unknown=unknown
    )


def _describe_constant_source(
    constant: ConstantLabelResult,
    annotations: SourceAnnotations,
    source: int,
    labels: Sequence[str],
) -> str:
    return (
        f"labels {constant.label_counts[source]:,} of its {annotations.row_counts[source]:,} rows "
        f"as {labels[constant.labels[source]]!r}; on {constant.shared_counts[source]:,.0f} of the "
        f"same inputs, {constant.confirmed[source]:.0%} of the other sources' labels agree, where "
        f"{constant.expected[source]:.0%} do if a trusted source gives that label"
    )


def _describe_rejection(
    evidence: Evidence, source: int, labels: Sequence[str], is_direct: bool
) -> str:
    agreement = evidence.agreement
    flips = evidence.flips
    if _is_explained_by_flip(evidence, source):
        predicted_label = labels[flips.predicted[source]]
        label = labels[flips.labels[source]]
        count = flips.counts[source]
        row_count = flips.row_counts[source]
        subject = "what others call" if is_direct else "its rows that look like"
        return (
            f"labels {count / row_count:.0%} of {subject} {predicted_label!r} as {label!r} "
            f"({count:,.0f} of {row_count:,.0f} rows), where trusted sources do so for "
            f"{flips.trusted_rates[source]:.0%}"
        )
    if agreement.failed[source]:
        return _describe_low_agreement(agreement, source, "its", is_direct)
    return (
        f"one of {evidence.failing_group.sum():,} small sources that do no better than chance; "
        + _describe_low_agreement(evidence.group_agreement, 0, "their", is_direct)
    )


def _is_explained_by_flip(evidence: Evidence, source: int) -> bool:
    """Return whether a flip is the only failure of `source`, or explains half of its deficit."""
    agreement = evidence.agreement
    flips = evidence.flips
    explains_deficit = (
        2 * flips.counts[source]
        >= agreement.expected_counts[source] - agreement.plausible_counts[source]
    )
    return bool(flips.failed[source] and (explains_deficit or not agreement.failed[source]))


def _describe_low_agreement(
    agreement: Agreement, index: int, possessive: str, is_direct: bool
) -> str:
    plausible_count = agreement.plausible_counts[index]
    row_count = agreement.row_counts[index]
    expected = agreement.expected_counts[index]
    criterion = (
        "match what most others gave the same input"
        if is_direct
        else "are plausible to a classifier trained on the trusted sources"
    )
    return (
        f"{plausible_count / row_count:.0%} of {possessive} labels {criterion} "
        f"({plausible_count:,.0f} of {row_count:,.0f} rows), where a "
        f"trusted source would reach {expected / row_count:.0%}"
    )


def _split_rows_by_source(evidence: Evidence) -> list[NDArray[np.intp]]:
    """Return the indices of each source's predictions, by descending margin."""
    sources = evidence.annotations.sources[evidence.predictions.rows]
    order = np.lexsort((-evidence.predictions.margins, sources))
    return np.split(order, np.cumsum(np.bincount(sources, minlength=len(evidence.trusted)))[:-1])


def _select_examples(evidence: Evidence, source: int, rows: NDArray[np.intp]) -> dict[int, int]:
    """Return the window's rows that show the reason best, and the label expected for each."""
    annotations = evidence.annotations
    predictions = evidence.predictions
    flips = evidence.flips
    labels = annotations.labels[predictions.rows[rows]]
    predicted = predictions.predicted[rows]
    is_example = labels != predicted
    if _is_explained_by_flip(evidence, source):
        is_example = (labels == flips.labels[source]) & (predicted == flips.predicted[source])
    rows = rows[is_example][:MAX_EXAMPLES]
    return {
        int(annotations.rows[predictions.rows[row]]): int(predictions.predicted[row])
        for row in rows
    }


def _find_unknown_sources(consensus: ConsensusRound, kept: NDArray[np.bool_]) -> dict[int, str]:
    """Return the `kept` sources that would have passed with random labels too, and the cause."""
    annotations = consensus.annotations
    agreements = consensus.learned.agreement, consensus.direct.agreement
    is_tested = np.logical_or(*(item.would_fail_if_random for item in agreements))
    inputs_predict, sources_agree = (
        total.divide_by_rows(total.expected_counts - total.random_counts)[0]
        > 2 * AGREEMENT_TOLERANCE
        for total in (item.sum_sources(kept) for item in agreements)
    )
    _, source_input_rows = encode_pairs(annotations.inputs, annotations.sources)
    is_shared = np.bincount(annotations.inputs[source_input_rows])[annotations.inputs] > 1
    shares_inputs = 2 * np.bincount(annotations.sources, is_shared) > annotations.row_counts

    def get_cause(source: int) -> str:
        if inputs_predict or (sources_agree and shares_inputs[source]):
            return _TOO_FEW_ROWS
        return _WEAK_AGREEMENT if shares_inputs[source] else _FEW_SHARED_INPUTS

    return {source: get_cause(source) for source in np.flatnonzero(kept & ~is_tested).tolist()}


def _describe_unknown_sources(
    unknown: Mapping[int, str], source_row_counts: NDArray[np.intp], kept: NDArray[np.bool_]
) -> str | None:
    """Return a note with the main cause, if the `unknown` sources have most of the kept rows."""
    row_counts = Counter[str]()
    for source, cause in unknown.items():
        row_counts[cause] += int(source_row_counts[source])
    if 2 * row_counts.total() <= source_row_counts[kept].sum():
        return None
    return (
        f"The filter cannot tell good from bad for {len(unknown):,} of {len(kept):,} sources, "
        f"because {row_counts.most_common(1)[0][0]}. Those sources are kept."
    )
