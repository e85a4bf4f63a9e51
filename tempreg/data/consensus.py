"""The rule by which periods and source groups agree on how an input is read.

Rows are never counted across periods, since one period can supply any number of them. Periods that
disagree cause an error, so a minority of them can stop a first run but cannot change its result.
A source can write to every period, so each source group decides alone, and all must decide alike.
"""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from tempreg.data.groups import describe_group
from tempreg.data.period import Period
from tempreg.errors import InputError
from tempreg.settings.dataset import DatasetSchema, PeriodUnit

type Ordinals = NDArray[np.int64]


def decide_by_period(
    supporting: Ordinals,
    opposing: Ordinals,
    period_count: int,
    unit: PeriodUnit,
    claim: str,
    remedy: str,
) -> bool:
    """Return True if over half of `period_count` periods are `supporting` and none is `opposing`.

    Return False if none is `supporting`, and raise `InputError` otherwise.
    """
    if not len(supporting):
        return False
    if len(supporting) * 2 > period_count and not len(opposing):
        return True
    others = "most periods do not show it"
    if len(opposing):
        others = f"not in {format_periods(opposing, unit)}"
    raise InputError(f"{claim} in {format_periods(supporting, unit)}, but {others}. {remedy}")


def decide_by_group[E, T](
    decide: Callable[[E], T | None],
    evidence: Mapping[int, E],
    schema: DatasetSchema,
    question: str,
    remedy: str,
) -> T | None:
    """Return what every source group decides from its `evidence`. A group abstains with None.

    Raises `InputError` if a group cannot decide, or two answer the `question` differently.
    """
    answers: dict[T, int] = {}
    for group, group_evidence in evidence.items():
        try:
            answer = decide(group_evidence)
        except InputError as error:
            if not schema.source_groups:
                raise
            raise InputError(f"In the rows of {describe_group(group, schema)}: {error}") from None
        if answer is not None:
            answers.setdefault(answer, group)
        if len(answers) > 1:
            both = " and of ".join(describe_group(group, schema) for group in answers.values())
            raise InputError(f"The rows of {both} disagree on {question}. {remedy}")
    return next(iter(answers), None)


def format_periods(ordinals: Ordinals, unit: PeriodUnit) -> str:
    """List the newest three of some sorted periods, and count the rest."""
    names = ", ".join(str(Period(unit, ordinal)) for ordinal in ordinals[-3:])
    return f"{names} and {len(ordinals) - 3:,} more" if len(ordinals) > 3 else names
