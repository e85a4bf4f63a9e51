"""The state that a model keeps between commands, including the gate's latest decision."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Annotated, Final, Literal, get_args

from pydantic import Field

from tempreg.data.period import Period
from tempreg.ensemble.schedule import Schedule
from tempreg.registry.records import migrations
from tempreg.registry.records.base import Record
from tempreg.registry.records.pinned_recipe import StoredRecipe
from tempreg.settings.gate import GateOptions
from tempreg.settings.recipe import LateRowOptions, PackagingOptions, VotingOptions

CHAMPION = "champion"
CHALLENGER = "challenger"

WithdrawalCause = Literal["revoked", "source_revoked", "banned", "forgotten"]
"""Why rows were withdrawn, most severe first. These values are stored."""
UnsafeCause = Literal["revoked", "banned", "replaced", "erased"]
"""Why a version is unsafe, as it completes "rows that have since been ..."."""
REPLACED: Final = "replaced"
"""The only cause that ``--force --reason`` overrides."""
ERASED: Final = "erased"
"""The only cause that does not imply that the rows were bad."""

_UNSAFE_CAUSES: Mapping[WithdrawalCause, UnsafeCause] = {
    "revoked": "revoked",
    "source_revoked": "revoked",
    "banned": "banned",
    "forgotten": ERASED,
}


class Detection(Record):
    """A detector's metrics. A metric is None if it needs a class that has no rows."""

    positives: int
    pr_auc: float | None
    recall: float | None
    certified_recall: float | None
    """The fraction of positive rows that stay detected with any one period poisoned."""
    false_positive_rate: float | None
    champion_pr_auc: float | None = None
    pr_auc_drop_error: float | None = None
    """The standard error of the difference between the two PR-AUCs."""


class Metrics(Record):
    """The gate's metrics. A metric is None if it could not be measured."""

    rows: int = 0
    accuracy: float | None = None
    biggest_class: float | None = None
    """The accuracy of always predicting the most frequent label."""
    champion_accuracy: float | None = None
    drop_error: float | None = None
    """The standard error of the difference between the two accuracies."""
    changed: float | None = None
    untrusted: int = 0
    floors: Mapping[str, float | None] = {}
    """The value of each recall, precision and robust fraction for which the gate has a minimum."""
    detection: Detection | None = None


class Lookback(Record):
    """The challenger's and the champion's scores on one of the champion's training periods."""

    period: str
    rows: int
    metric: str = "accuracy"
    """The metric of the next three fields. A detector uses ROC-AUC, which needs no threshold."""
    accuracy: float
    champion_accuracy: float
    chance: float
    """The challenger's expected accuracy if its predictions were shuffled."""
    drop_error: float
    """The standard error of the difference between the two accuracies."""


class Decision(Record):
    """Whether the gate promoted `version` to `alias`, and the metrics that it used."""

    version: int
    alias: str
    promoted: bool
    incumbent: int | None
    """The champion that it was compared with."""
    scored_on: str | None
    figures: Metrics
    lookback: Lookback | None = None
    objections: tuple[str, ...]
    """The gate's violations. If `promoted` is True in spite of any, promotion was forced."""
    notes: tuple[str, ...]
    reason: str | None

    def lines(self) -> Iterator[str]:
        """Describe the decision."""
        metrics = self.figures
        if not self.promoted:
            yield f"Refused version {self.version} as {self.alias}:"
        elif self.objections:
            yield f"Forced version {self.version} to {self.alias} ({self.reason}), although:"
        else:
            yield f"Promoted version {self.version} to {self.alias}."
        yield from (f"  - {objection}" for objection in self.objections)
        champion_name = "previous champion's" if self.promoted else "champion's"
        fractions = {
            "accuracy": metrics.accuracy,
            f"{champion_name} accuracy": metrics.champion_accuracy,
        }
        if detection := metrics.detection:
            fractions = {
                "PR-AUC": detection.pr_auc,
                f"{champion_name} PR-AUC": detection.champion_pr_auc,
                "recall": detection.recall,
                "recall certified against one poisoned period": detection.certified_recall,
                "false-positive rate": detection.false_positive_rate,
            }
        fractions |= {"predictions changed": metrics.changed, **metrics.floors}
        if formatted := [
            f"{name} {fraction:.1%}" for name, fraction in fractions.items() if fraction is not None
        ]:
            metrics_text = ", ".join(formatted)
            yield f"  Measured on {metrics.rows:,} rows of {self.scored_on}: {metrics_text}."
        yield from (f"  {note}" for note in self.notes)


class Seal(Record):
    """The digest of a sealed period's rows. Later inputs do not change it."""

    digest: str
    row_count: Annotated[int, Field(alias="rows")]
    previous_digests: Annotated[tuple[str, ...], Field(alias="former")] = ()
    """The digests that it had before rows were added or removed."""
    amended: bool = False
    sealed_rows_key: Annotated[str | None, Field(alias="listing")] = None
    """The key under which its `SealedRows` are stored. None in format 1."""
    replaced: tuple[str, ...] | None = None
    """The `previous_digests` with rows that `amend` removed. None before format 3."""

    def is_derived_from(self, digest: str) -> bool:
        """Whether the period had the rows with `digest`, and has since only had rows removed."""
        return digest == self.digest or (digest in self.previous_digests and not self.amended)


class ChampionTerm(Record):
    """The interval in which `version` was the champion. It ends when the next term begins."""

    version: int
    since: datetime
    rolled_back: bool = False
    in_mlflow: bool = False
    """Whether a user moved the alias directly in MLflow."""


class State(Record):
    """The state of a model after one event."""

    pinned: StoredRecipe
    voting: VotingOptions
    intake: LateRowOptions
    packaging: PackagingOptions
    gate: GateOptions
    validation: str | None = None
    """The digest of the validation rows."""

    since: str | None = None
    until: str | None = None
    """Every period from `since` to `until` is sealed: as empty, unless it is in `seals`."""
    seals: Mapping[str, Seal] = {}
    open: Mapping[str, str] = {}
    """Periods up to `until` that appear incomplete, with the reason. They still accept rows."""
    ledger_key: Annotated[str | None, Field(alias="memory")] = None
    """The key of its `RowLedger`."""

    revoked: Mapping[str, str] = {}
    """The reason for each revoked period."""
    banned: Mapping[str, str] = {}
    """The reason for each banned source."""
    revoked_sources: Mapping[str, Mapping[str, str]] = {}
    """For each period, the sources whose rows are revoked in that period alone, and why."""
    withdrawn: Mapping[str, WithdrawalCause] = {}
    """The cause for each withdrawn row set, by digest. No version trained on one is promoted."""
    renamed: Mapping[str, str | None] = {}
    spellings: Mapping[str, str] = {}
    """The label spellings that format 2 stored. It is now left empty: heads vote on them."""

    aliases: Mapping[str, int] = {}
    terms: tuple[ChampionTerm, ...] = Field((), validation_alias=migrations.CHAMPION_TERMS_KEYS)
    """Each champion's term, oldest first."""
    hold_reason: Annotated[str | None, Field(alias="hold")] = None
    """Why promotion is held, or None if it is not."""
    decision: Decision | None = None

    @property
    def last_sealed_period(self) -> Period:
        """The newest sealed period."""
        return self.pinned.parse_period(self.until)

    @property
    def schedule(self) -> Schedule:
        """The size, lag and coverage of its next deployment."""
        return Schedule.from_settings(self.pinned.recipe, self.voting)

    def is_sealed(self, period: Period) -> bool:
        """Whether `period` is at or before `last_sealed_period`."""
        return self.until is not None and period <= self.last_sealed_period

    def get_period_digest(self, period: Period) -> str | None:
        """Return the digest of the rows that heads may use in `period`, if there are any."""
        seal = self.seals.get(str(period))
        return seal.digest if seal and seal.row_count and str(period) not in self.revoked else None

    def find_unsafe_causes(self, digests: Iterable[str]) -> list[UnsafeCause]:
        """Return why a version with these input `digests` is unsafe, or [] if it is safe.

        `digests` are the ``inputs`` of a manifest or of one of its slots.
        """
        digests = set(digests)
        withdrawn_digests = digests & self.withdrawn.keys()
        causes = {_UNSAFE_CAUSES[self.withdrawn[digest]] for digest in withdrawn_digests}
        if any(digests.intersection(seal.replaced or ()) for seal in self.seals.values()):
            causes.add(REPLACED)
        return [cause for cause in get_args(UnsafeCause) if cause in causes]

    def has_revoked_rows(self, digests: Iterable[str]) -> bool:
        """Whether any of these row sets is unsafe because of `revoke`."""
        return not {"revoked", "banned"}.isdisjoint(self.find_unsafe_causes(digests))

    def get_excluded_sources(self, period: Period | str) -> set[str]:
        """Return the sources whose rows `period` must not have."""
        return {*self.banned, *self.revoked_sources.get(str(period), ())}

    def promote_version(self, version: int) -> State:
        """Return the state in which `version` is the champion."""
        return self.replace(
            aliases={**self.aliases, CHAMPION: version},
            terms=(*self.terms, ChampionTerm(version=version, since=datetime.now(UTC))),
        )

    def withdraw_digests(self, digests: Iterable[str], cause: WithdrawalCause) -> State:
        """Return the state in which no version trained on `digests` may be promoted."""
        # The most severe cause is kept.
        get_severity_rank = get_args(WithdrawalCause).index
        causes = {
            digest: min(cause, self.withdrawn.get(digest, cause), key=get_severity_rank)
            for digest in digests
        }
        return self.replace(withdrawn={**self.withdrawn, **causes})

    def accepts_late_rows(self, period: Period) -> bool:
        """Whether late rows of the sealed `period` count in the period in which they arrive."""
        seal = self.seals.get(str(period))
        # An attacker may have continued to write to a poisoned period after it was sealed.
        was_revoked = seal and "revoked" in map(self.withdrawn.get, seal.previous_digests)
        # Without `SealedRows`, a replaced row is indistinguishable from a new one.
        is_ambiguous = seal and seal.amended and not seal.sealed_rows_key
        return self.intake.late_rows == "arrival" and not (was_revoked or is_ambiguous)

    def reseal_periods(
        self, rows: Mapping[Period, tuple[str, int]], *, amended: bool = False
    ) -> State:
        """Return the state in which each period in `rows` has that digest and row count."""
        seals = dict(self.seals)
        for period, (digest, row_count) in rows.items():
            seal = seals.get(str(period), Seal(digest=digest, row_count=row_count))
            seals[str(period)] = seal.replace(
                digest=digest,
                row_count=row_count,
                previous_digests=_exclude_digest((*seal.previous_digests, seal.digest), digest),
                amended=amended or seal.amended,
                replaced=seal.replaced and _exclude_digest(seal.replaced, digest),
            )
        return self.replace(seals=seals)


def describe_unsafe_causes(causes: Iterable[UnsafeCause]) -> str:
    """Return the predicate of a sentence about an unsafe version."""
    return f"holds rows that have since been {' or '.join(causes)}"


def _exclude_digest(digests: Iterable[str], excluded: str) -> tuple[str, ...]:
    return tuple(digest for digest in digests if digest != excluded)
