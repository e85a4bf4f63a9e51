"""The heads' votes on the type and the spelling of predictions, which are certified as labels are.

Whatever is not declared is voted on again in each deployment, by the heads that vote in it. A
stored value could not be certified, since an attacker may have written the periods that it is from.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.errors import InputError, format_suggestions
from tempreg.formatting import format_list
from tempreg.io.normalization import WHOLE_NUMBER, normalize_label
from tempreg.settings.dataset import DatasetSchema

ABSTAIN = -1
TEXT = "text"
INTEGER = "whole numbers"

type PeriodLabels = Mapping[Period, Mapping[str, str]]
"""The spelling of each normalised label in each period of one source group."""

_COMPLEMENTS = {"1": "0", "0": "1", "true": "false", "True": "False", "TRUE": "FALSE"}
_FIRST_CANDIDATE = 2
"""Index 0 is the default. Index 1 is a value that an attacker invents, which wins other ties."""


@dataclass(frozen=True, eq=False)
class LabelVote:
    """One plurality vote on a type or a spelling. Ties go to the default, then by code point."""

    values: tuple[str, ...]
    """The value for each index in `votes`."""
    votes: NDArray[np.int32]
    """Shape (columns,)."""
    winner: str
    tally: Mapping[str, int]
    """The number of voting heads for each value that has any, in descending order."""

    @classmethod
    def from_choices(
        cls, choices: Sequence[str | None], default: str, voting_columns: NDArray[np.intp]
    ) -> Self:
        """Count the `choices` of the columns in `voting_columns`. None abstains."""
        candidates = sorted({choice for choice in choices if choice is not None} - {default})
        indices: dict[str | None, int] = {None: ABSTAIN, default: 0}
        indices |= {value: index for index, value in enumerate(candidates, _FIRST_CANDIDATE)}
        values = (default, "", *candidates)
        votes = np.array([indices[choice] for choice in choices], np.int32)
        counts = np.bincount(votes[voting_columns] + 1, minlength=len(values) + 1)[1:]
        ranking = np.argsort(-counts, kind="stable")
        tally = {values[index]: int(counts[index]) for index in ranking if counts[index]}
        return cls(values, votes, values[ranking[0]], tally)

    @property
    def is_unanimous(self) -> bool:
        """Whether all heads that do not abstain agree, including those that are filtered out."""
        return len(set(self.votes.tolist()) - {ABSTAIN}) < 2

    def describe(self, subject: str, remedy: str) -> str:
        """Return a warning for a summary that the heads disagree on `subject`."""
        counts = format_list(f"{count:,} for {value!r}" for value, count in self.tally.items())
        return f"The heads disagree on {subject} ({counts}), which limits the radii. {remedy}"


def count_spellings(
    columns: Sequence[Iterable[str]], voting_columns: NDArray[np.intp]
) -> dict[str, LabelVote | str]:
    """Return each normalised label's only spelling in `columns`, or the vote among several."""
    choices: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for column, spellings in enumerate(columns):
        for spelling in spellings:
            choices[normalize_label(spelling)][column] = spelling
    results: dict[str, LabelVote | str] = {}
    for label, by_column in choices.items():
        if len(distinct := set(by_column.values())) == 1:
            results[label] = distinct.pop()
        else:
            column_choices = [by_column.get(column) for column in range(len(columns))]
            results[label] = LabelVote.from_choices(column_choices, label, voting_columns)
    return results


def is_integer_label(label: str) -> bool:
    """Return whether `label` can be returned as a 64-bit integer."""
    return WHOLE_NUMBER.fullmatch(normalize_label(label)) is not None


def choose_label_type(labels: Sequence[str]) -> str | None:
    """Return the type that a head with `labels` votes for, or None if it has none."""
    if not labels:
        return None
    return INTEGER if all(map(is_integer_label, labels)) else TEXT


def choose_negative_label(spellings: Iterable[str], positive: str) -> str:
    """Return the only one of `spellings` besides `positive`, and otherwise "not" `positive`."""
    other_labels = [
        text for text in spellings if normalize_label(text) != normalize_label(positive)
    ]
    if len(other_labels) != 1:
        return f"not {positive}"
    return (
        normalize_label(other_labels[0]) if is_integer_label(other_labels[0]) else other_labels[0]
    )


def get_default_negative_label(positive: str) -> str:
    """Return the negative label that wins ties, which depends on no row."""
    return _COMPLEMENTS.get(positive, f"not {positive}")


def respell_labels(data: PeriodData) -> PeriodData:
    """Give each label in one source group's `data` its most frequent spelling."""
    if (column := data.label_spellings) is None:
        return data
    ranking = np.argsort(-np.bincount(column.codes), kind="stable")
    modal_spellings = {
        normalize_label(column.names[code]): column.names[code] for code in ranking[::-1]
    }
    spellings = {label: modal_spellings.get(label, label) for label in data.labels.names}
    return replace(data, labels=replace(data.labels, spellings=spellings))


def check_labels(schema: DatasetSchema, groups: Sequence[PeriodLabels]) -> None:
    """Raise `InputError` if the labels of a first run's voting periods do not fit `schema`."""
    parts = [(period, labels) for group in groups for period, labels in group.items()]
    if schema.positive is not None:
        observed = [text for _, labels in parts for text in labels.values()]
        _check_detector_labels(schema.positive, schema.negative, schema.labels or observed)
    elif schema.integer_labels is None and not schema.labels:
        periods: defaultdict[str | None, set[Period]] = defaultdict(set)
        for period, labels in parts:
            periods[choose_label_type(list(labels))].add(period)
        if periods[INTEGER] and periods[TEXT]:
            raise InputError(
                f"The labels in {schema.label!r} are all whole numbers in "
                f"{format_list(sorted(periods[INTEGER]))}, but not in "
                f"{format_list(sorted(periods[TEXT]))}. "
                "Give --integer-labels to reject the other rows, or --no-integer-labels."
            )


def _check_detector_labels(positive: str, negative: str | None, labels: Sequence[str]) -> None:
    name = normalize_label(positive)
    if labels and name not in map(normalize_label, labels):
        raise InputError(
            f"--positive {positive!r} is not among the labels of the periods to train on."
            f"{format_suggestions(name, set(labels)) or ' Name one that is.'}"
        )
    if negative is not None and normalize_label(negative) == name:
        raise InputError("--negative and --positive name the same label. Give two names.")
