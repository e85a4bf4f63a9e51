"""The ensemble of heads by period: the only module that turns their votes into certificates."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tempreg.certifier import (
    AnyCertificates,
    CertifiedScores,
    certify,
    certify_scores,
    could_change,
)
from tempreg.data.categorical import CategoricalColumn
from tempreg.data.features import Features
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.discrepancy.decisions import mark_untrusted
from tempreg.ensemble.label_votes import ABSTAIN as ABSTAIN
from tempreg.ensemble.label_votes import (
    INTEGER,
    TEXT,
    LabelVote,
    choose_label_type,
    count_spellings,
    get_default_negative_label,
    is_integer_label,
)
from tempreg.ensemble.metrics import POSITIVE_INDEX
from tempreg.heads.base import DETECTOR_LABELS, Head, HeadBatch
from tempreg.io.normalization import normalize_label
from tempreg.settings.runtime import RuntimeOptions

_MAX_WARNINGS = 3

type LimitingVote = tuple[LabelVote, list[int] | slice]
"""A vote on a type or a spelling, and the indices of the labels whose radii it limits."""


@dataclass(frozen=True)
class Slot:
    """The ensemble's entry for the window that ends at `period`."""

    period: Period
    head: Head | None = None
    reason: str | None = None
    """The abstention reason, if `head` is None."""
    groups: tuple[Head | None, ...] = ()
    """With source groups, the head of each group. `head` is then None."""


@dataclass(frozen=True, eq=False)
class Ensemble:
    """A plurality vote of one slot per period, oldest first.

    Each head has one column of the vote matrix. With source groups, a slot's columns are adjacent.
    """

    slots: Sequence[Slot]
    coverage: int = 1
    lag: int = 0
    declared_labels: Sequence[str] = ()
    """Every possible label, in tie order. Without it, an attacker can invent labels."""
    distances: NDArray[np.float64] | None = None
    """Shape (slots, slots). With `thresholds`, only the trusted heads vote."""
    thresholds: NDArray[np.float64] | None = None
    label_renames: Mapping[str, str | None] = field(default_factory=dict)
    """The label that a vote for each normalised label counts as. None abstains."""
    runtime: RuntimeOptions = field(default_factory=RuntimeOptions)
    declared_spellings: Mapping[str, str] = field(default_factory=dict)
    """The declared spellings of normalised labels. The heads vote on any other's."""
    group_count: int | None = None
    """With source groups, the number of heads in each slot."""
    declared_integer_labels: bool | None = None
    """Whether predictions are integers. With None, `declared_labels` or else the heads decide."""

    def __post_init__(self) -> None:
        periods = [slot.period for slot in self.slots]
        if periods != periods[0].through(periods[-1]):
            raise ValueError("`slots` must have one slot for each period, oldest first.")

    @cached_property
    def spellings(self) -> tuple[str, ...]:
        """The labels' display spellings, in tie order."""
        if self.declared_labels:
            names = self._resolve_labels(self.declared_labels)
            return tuple({normalize_label(name): name for name in names}.values())
        if self.integer_labels:
            return tuple(sorted(self._spelling_results))
        return tuple(
            self.declared_spellings.get(label, result if isinstance(result, str) else result.winner)
            for label, result in sorted(self._spelling_results.items())
        )

    @cached_property
    def integer_labels(self) -> bool:
        """Whether predictions are integers rather than text."""
        if self._type_vote is not None:
            return self._type_vote.winner == INTEGER
        if self.declared_integer_labels is None:
            return all(map(is_integer_label, self.declared_labels))
        return self.declared_integer_labels

    @property
    def label_disputes(self) -> tuple[str, ...]:
        """Warnings about the types and spellings on which the voting heads disagree."""
        warnings = [
            vote.describe(
                f"the spelling of {label!r}", "Declare it with 'tempreg relabel NAME OLD=NEW'."
            )
            for label, vote in self._spelling_votes.items()
            if len(vote.tally) > 1
        ]
        if len(warnings) > _MAX_WARNINGS:
            warnings[_MAX_WARNINGS:] = [f"So they do on {len(warnings) - _MAX_WARNINGS:,} more."]
        if self._type_vote is not None and len(self._type_vote.tally) > 1:
            remedy = "Declare it with --integer-labels or --no-integer-labels."
            warnings.append(self._type_vote.describe("the labels' type", remedy))
        return tuple(warnings)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The normalised labels, in tie order. Votes and certificates index these."""
        return tuple(map(normalize_label, self.spellings))

    @property
    def class_count(self) -> int | None:
        """The number of declared labels, or None if the set is open."""
        return len(self.labels) if self.declared_labels else None

    @property
    def decision_threshold(self) -> float | None:
        """A detector's threshold, or None for a classifier."""
        return None

    @property
    def max_radii(self) -> dict[str, int]:
        """The radii of a unanimous vote: for the first label, or a detector's positive one."""
        label = 0 if self.decision_threshold is None else POSITIVE_INDEX
        votes = [label if head and self.labels else ABSTAIN for head in self.columns]
        radii = self.certify_votes(np.array([votes], np.int32))._asdict()
        return {name: int(radius[0]) for name, radius in radii.items() if name != "label"}

    def resolve_label(self, label: str) -> str | None:
        """Return `label` after renames, or None if it is retired or has the wrong type."""
        name = self.label_renames.get(normalize_label(label), label)
        return None if name and self.integer_labels and not is_integer_label(name) else name

    def get_label_indices(self, head: Head) -> list[int]:
        """Return the index in `labels` of each label of `head`, or `ABSTAIN`."""
        names = map(self.resolve_label, head.labels)
        return [
            ABSTAIN if name is None else self._label_indices[normalize_label(name)]
            for name in names
        ]

    def encode_labels(self, labels: CategoricalColumn) -> NDArray[np.int32]:
        """Return the index in `self.labels` of each row's resolved label, or -1."""
        names = (normalize_label(self.resolve_label(name) or "") for name in labels.names)
        indices = np.array([self._label_indices.get(name, -1) for name in names], np.int32)
        return indices[labels.codes]

    def compute_outputs(self, features: Features) -> NDArray[Any]:
        """Return each head's output, here its vote, for each row: shape (rows, columns)."""
        votes = self.create_abstentions(len(features))
        if self.heads:
            starts, table = self._label_table
            votes[:, self.head_columns] = table[self.head_batch.vote(features) + starts]
        return votes

    @staticmethod
    def evaluate_batch(batch: HeadBatch, features: Features) -> NDArray[Any]:
        """Return the input of `assemble_outputs`: votes that index each head's labels."""
        return batch.vote(features)

    def assemble_outputs(
        self, head_outputs: Mapping[Head, NDArray[Any]], row_count: int
    ) -> NDArray[Any]:
        """Return the result of `compute_outputs`, from the precomputed `head_outputs`."""
        votes = np.full((len(self.columns), row_count), ABSTAIN, np.int32)
        starts, table = self._label_table
        for column, start, head in zip(self.head_columns, starts, self.heads, strict=True):
            votes[column] = table[start + head_outputs[head]]
        return votes.T

    def create_abstentions(self, row_count: int) -> NDArray[Any]:
        """Return the outputs for `row_count` rows on which all heads abstain."""
        return np.full((row_count, len(self.columns)), ABSTAIN, np.int32)

    def convert_to_votes(
        self, outputs: NDArray[Any], threshold: float | None = None
    ) -> NDArray[np.int32]:
        """Convert `outputs` to votes. Only a detector uses `threshold`."""
        return outputs

    def compute_votes(self, features: Features) -> NDArray[np.int32]:
        """Return each head's vote on each row, of shape (rows, columns)."""
        return self.convert_to_votes(self.compute_outputs(features))

    def certify_votes(self, votes: NDArray[np.int32], lost_sources: int = 0) -> AnyCertificates:
        """Return the winner of each row of `votes`, and the radii of its value and spelling."""
        certificates = self._certify(votes, self.class_count, lost_sources)
        if self._limiting_votes:
            label_certificates = self._certify(*self._limiting_matrix, lost_sources)
            for radii, vote_radii in zip(certificates[1:], label_certificates[1:], strict=True):
                np.minimum(radii, self._reduce_by_label(vote_radii)[certificates.label], out=radii)
        return certificates

    def certify(self, features: Features) -> AnyCertificates:
        """Return each row's prediction, as an index into `labels`, and its radii."""
        return self.certify_votes(self.compute_votes(features))

    def mark_changeable_rows(
        self, votes: NDArray[np.int32], is_compromised: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Mark the rows whose prediction can change if the `is_compromised` columns do."""
        mark_changeable = partial(
            could_change,
            distances=self.distances,
            threshold=self.thresholds,
            threads=self.runtime.threads,
        )
        is_changeable = mark_changeable(votes, is_compromised, self.class_count)
        if self._limiting_votes:
            label_votes, value_count = self._limiting_matrix
            is_stable = ~mark_changeable(label_votes, is_compromised, value_count)
            winners = self._certify(votes, self.class_count, 0).label
            is_changeable |= self._reduce_by_label(is_stable)[winners] == 0
        return is_changeable

    def compute_vote_shares(self, votes: NDArray[np.int32]) -> NDArray[np.float64]:
        """Return each label's share of the votes that count, of shape (rows, labels)."""
        width = len(self.labels) + 1
        cells = votes[:, self.voting_columns] + 1 + width * np.arange(len(votes))[:, None]
        counts = np.bincount(cells.ravel(), minlength=width * len(votes)).reshape(-1, width)[:, 1:]
        shares: NDArray[np.float64] = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        return shares

    @cached_property
    def voting_columns(self) -> NDArray[np.intp]:
        """The columns whose votes count."""
        if self.distances is None or self.thresholds is None:
            return self.head_columns
        has_head = np.array([slot.head is not None for slot in self.slots])
        return np.flatnonzero(
            has_head & ~mark_untrusted(self.distances, self.thresholds, has_head, certified=True)
        )

    def mark_covering_columns(self, periods: Iterable[Period]) -> NDArray[np.bool_]:
        """Mark the columns whose windows contain any of `periods`."""
        is_covered = np.zeros(len(self.slots), np.bool_)
        for period in periods:
            offset = period - self.slots[0].period
            is_covered[max(offset, 0) : max(offset + self.coverage, 0)] = True
        return is_covered.repeat(self.group_count or 1)

    def _certify(
        self, votes: NDArray[np.int32], class_count: int | None, lost_sources: int
    ) -> AnyCertificates:
        return certify(
            votes,
            class_count,
            self.coverage,
            self.lag,
            groups=self.group_count,
            lost_sources=lost_sources,
            distances=self.distances,
            threshold=self.thresholds,
            threads=self.runtime.threads,
        )

    @cached_property
    def _type_vote(self) -> LabelVote | None:
        if self.declared_labels or self.declared_integer_labels is not None:
            return None
        choices = []
        for head in self.columns:
            names = (
                self.label_renames.get(label, label) for label in (head.labels if head else ())
            )
            choices.append(choose_label_type(list(filter(None, names))))
        return LabelVote.from_choices(choices, TEXT, self.voting_columns)

    @cached_property
    def _spelling_results(self) -> dict[str, LabelVote | str]:
        columns = [self._resolve_labels(head.spellings) if head else [] for head in self.columns]
        return count_spellings(columns, self.voting_columns)

    @cached_property
    def _spelling_votes(self) -> dict[str, LabelVote]:
        """The vote on each label whose spelling is undeclared and differs between heads."""
        if self.declared_labels or self.integer_labels:
            return {}
        return {
            label: result
            for label, result in self._spelling_results.items()
            if isinstance(result, LabelVote) and label not in self.declared_spellings
        }

    @cached_property
    def _limiting_votes(self) -> list[LimitingVote]:
        """The votes that can limit a radius.

        A unanimous one cannot. A label survives an invented rival only if the heads that still
        vote for it outnumber the attacker's, and all of those heads vote for its type and spelling.
        """
        votes: list[LimitingVote] = [
            (vote, [self._label_indices[label]]) for label, vote in self._spelling_votes.items()
        ]
        if self._type_vote is not None and not self._type_vote.is_unanimous:
            votes.append((self._type_vote, slice(None)))
        return votes

    @cached_property
    def _limiting_matrix(self) -> tuple[NDArray[np.int32], int]:
        """The `_limiting_votes` as a matrix of shape (votes, columns), and its class count."""
        votes = [vote for vote, _ in self._limiting_votes]
        return np.array([vote.votes for vote in votes]), max(len(vote.values) for vote in votes)

    def _reduce_by_label(self, vote_values: NDArray[Any]) -> NDArray[np.int32]:
        """Return the minimum over the `_limiting_votes` of each label, and last of label -1."""
        minima = np.full(len(self.labels) + 1, np.iinfo(np.int32).max, np.int32)
        for value, (_, indices) in zip(vote_values, self._limiting_votes, strict=True):
            minima[indices] = np.minimum(minima[indices], value)
        return minima

    def _resolve_labels(self, labels: Iterable[str]) -> list[str]:
        return [name for name in map(self.resolve_label, labels) if name is not None]

    @cached_property
    def _label_indices(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels)}

    @cached_property
    def columns(self) -> list[Head | None]:
        """The head of each column of the vote matrix."""
        empty = (None,) * (self.group_count or 1)
        heads_by_slot = (
            slot.groups or ((slot.head,) if slot.head else empty) for slot in self.slots
        )
        return [head for heads in heads_by_slot for head in heads]

    @cached_property
    def head_columns(self) -> NDArray[np.intp]:
        """The columns that have a head."""
        return np.flatnonzero([head is not None for head in self.columns])

    @cached_property
    def heads(self) -> list[Head]:
        """The heads of `head_columns`, oldest first."""
        return [head for head in self.columns if head is not None]

    @property
    def voting_heads(self) -> list[Head]:
        """The heads whose votes count."""
        return [
            head for column in self.voting_columns if (head := self.columns[column]) is not None
        ]

    @cached_property
    def head_batch(self) -> HeadBatch:
        """The `heads`, prepared to vote together."""
        return self.heads[0].stack(self.heads, self.runtime)

    @cached_property
    def _label_table(self) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
        """Each head's offset into the concatenated `get_label_indices`, and that table.

        The entry before each offset maps the head's vote of -1.
        """
        table = [index for head in self.heads for index in (ABSTAIN, *self.get_label_indices(head))]
        starts = np.cumsum([1, *(len(head.labels) + 1 for head in self.heads)])[:-1]
        return starts, np.array(table, np.int32)


def compute_outputs_by_head(
    ensembles: Sequence[Ensemble], features: Features, skipped_heads: Container[Head] = ()
) -> dict[Head, NDArray[Any]]:
    """Evaluate each distinct head of `ensembles` once, for `Ensemble.assemble_outputs`."""
    heads_by_type = defaultdict[tuple[type[Ensemble], type[Head]], dict[Head, None]](dict)
    for ensemble in ensembles:
        for head in ensemble.heads:
            if head not in skipped_heads:
                heads_by_type[type(ensemble), type(head)][head] = None
    outputs: dict[Head, NDArray[Any]] = {}
    for (ensemble_type, head_type), heads in heads_by_type.items():
        batch = head_type.stack(list(heads), ensembles[0].runtime)
        outputs |= zip(heads, ensemble_type.evaluate_batch(batch, features).T, strict=True)
    return outputs


@dataclass(frozen=True, eq=False)
class Detector(Ensemble):
    """An ensemble for one rare label: it compares the median of the heads' scores to `threshold`.

    That decision equals the plurality of the votes ``score > threshold``, with ties going to the
    negative label, so the radii of a vote hold for it at any threshold.

    `declared_labels` are the negative and then the positive label. The outputs are the heads'
    scores in [0, 1], and NaN where a head abstains.
    """

    threshold: float = 0.5
    """A row is positive if its score is above this."""
    is_negative_declared: bool = True
    """If False, the heads vote on the negative label, and ``declared_labels[0]`` is ignored."""

    @cached_property
    def spellings(self) -> tuple[str, ...]:
        """The display spellings of the negative and the positive label."""
        negative, positive = self.declared_labels
        return (self._negative_vote.winner if self._negative_vote else negative, positive)

    @cached_property
    def integer_labels(self) -> bool:
        """Whether predictions are integers, which a label such as "not 3" rules out."""
        are_integers = all(map(is_integer_label, self.spellings))
        return are_integers and self.declared_integer_labels is not False

    @property
    def label_disputes(self) -> tuple[str, ...]:
        """A warning if the voting heads disagree on the negative label."""
        if self._negative_vote is None or len(self._negative_vote.tally) < 2:
            return ()
        return (self._negative_vote.describe("the negative label", "Declare it with --negative."),)

    @property
    def decision_threshold(self) -> float:
        """The `threshold`."""
        return self.threshold

    def resolve_label(self, label: str) -> str:
        """Return the positive spelling if `label` is the positive label, and else the negative."""
        negative, positive = self.spellings
        return positive if normalize_label(label) == normalize_label(positive) else negative

    def compute_outputs(self, features: Features) -> NDArray[Any]:
        """Return each head's score for each row, of shape (rows, columns)."""
        scores = self.create_abstentions(len(features))
        if self.heads:
            scores[:, self.head_columns] = self.head_batch.compute_positive_scores(features)
        return scores

    @staticmethod
    def evaluate_batch(batch: HeadBatch, features: Features) -> NDArray[Any]:
        """Return the input of `assemble_outputs`: the heads' scores."""
        return batch.compute_positive_scores(features)

    def assemble_outputs(
        self, head_outputs: Mapping[Head, NDArray[Any]], row_count: int
    ) -> NDArray[Any]:
        """Return the result of `compute_outputs`, from the precomputed `head_outputs`."""
        scores = self.create_abstentions(row_count)
        for column, head in zip(self.head_columns, self.heads, strict=True):
            scores[:, column] = head_outputs[head]
        return scores

    def create_abstentions(self, row_count: int) -> NDArray[Any]:
        """Return the outputs for `row_count` rows on which all heads abstain."""
        return np.full((row_count, len(self.columns)), np.nan)

    def convert_to_votes(
        self, outputs: NDArray[Any], threshold: float | None = None
    ) -> NDArray[np.int32]:
        """Convert scores to votes at `threshold`, by default `self.threshold`."""
        votes = (outputs > (self.threshold if threshold is None else threshold)).astype(np.int32)
        votes[np.isnan(outputs)] = ABSTAIN
        return votes

    def certify_scores(self, outputs: NDArray[Any], **threat: int) -> CertifiedScores:
        """Return each row's median score, and its certified bounds under `threat`."""
        return certify_scores(
            outputs,
            coverage=self.coverage,
            lag=self.lag,
            groups=self.group_count,
            distances=self.distances,
            threshold=self.thresholds,
            threads=self.runtime.threads,
            **threat,
        )

    def compute_worst_case_scores(
        self, outputs: NDArray[Any], is_positive: NDArray[np.bool_], threat: Mapping[str, int]
    ) -> NDArray[np.float64]:
        """Return the lowest score of a positive row under any one `threat`, or else the highest."""
        if "sources" in threat and self.group_count is None:
            return (~is_positive).astype(np.float64)
        bounds = [self.certify_scores(outputs, **{name: radius}) for name, radius in threat.items()]
        low = np.nan_to_num(np.min([bound.low for bound in bounds], axis=0), nan=0)
        high = np.nan_to_num(np.max([bound.high for bound in bounds], axis=0), nan=1)
        return np.asarray(np.where(is_positive, low, high).clip(0, 1))

    @cached_property
    def _negative_vote(self) -> LabelVote | None:
        if self.is_negative_declared:
            return None
        choices = [head.spellings[0] if head else None for head in self.columns]
        default = get_default_negative_label(self.declared_labels[POSITIVE_INDEX])
        return LabelVote.from_choices(choices, default, self.voting_columns)

    @cached_property
    def _limiting_votes(self) -> list[LimitingVote]:
        """The vote on the negative label, which also decides the type of a numeric positive one.

        The negative label wins a tied row, so even a unanimous vote on its name can limit a radius,
        unless that name wins ties too.
        """
        vote = self._negative_vote
        if vote is None or vote.votes.max() <= 0:
            return []
        positive = self.declared_labels[POSITIVE_INDEX]
        decides_type = is_integer_label(positive) and self.declared_integer_labels is not False
        return [(vote, slice(None) if decides_type else [0])]


def binarize_labels(data: PeriodData, positive: str) -> PeriodData:
    """Return `data` with `DETECTOR_LABELS`: `positive` against all other labels."""
    codes = data.labels.remap_codes([normalize_label(positive)]) + 1
    labels = CategoricalColumn(DETECTOR_LABELS, codes, {name: name for name in DETECTOR_LABELS})
    return replace(data, labels=labels.take(slice(None)))
