"""The result of the commands that deploy: input row counts, the challenger and the decision."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Self

from pydantic import Field

from tempreg.data.rejected_rows import describe_reasons
from tempreg.discrepancy.decisions import reports_majority_dropped
from tempreg.ensemble.ensemble import ABSTAIN, Detector, Ensemble
from tempreg.formatting import format_count, format_list, get_period_noun
from tempreg.registry.records.base import Record
from tempreg.registry.records.deployment import Deployment
from tempreg.registry.records.state import Decision
from tempreg.result import Result
from tempreg.settings.base import TEMPORAL_THREATS

_UNUSED_LABEL_TEXT = "a label that no usable row has"
_FINER_PERIODS = dict(pairwise(["year", "quarter", "month", "week", "day", "hour"]))


class RowDifference(Record):
    """The difference between an input's rows of a sealed period and the sealed rows."""

    new: int
    """The number of rows that were added or changed."""
    absent: int
    exact: bool = True
    """False if only the period's digest and size are stored. The counts are then net."""


class InputReport(Record):
    """The number of input rows with each disposition."""

    read: int
    used: int
    encoded: tuple[str, ...]
    set_aside: Mapping[str, int]
    set_aside_labels: Mapping[str, int]
    """The rejected row count by label. '' counts the labels that no usable row has."""
    set_aside_columns: Mapping[str, Mapping[str, int]] = {}
    """For each reason, the rejected row count by the column that caused it."""
    repeats: int = 0
    pending: int = 0
    outside: int = 0
    too_old: int = 0
    excluded: int = 0
    went_missing: int = 0
    counted_on_arrival: int = 0
    differences: Mapping[str, RowDifference] = {}
    open: Mapping[str, str] = {}
    """The reason for each period that looks incomplete and is not sealed yet."""
    newly_open: tuple[str, ...] = ()
    """The periods in `open` that this run added."""
    notes: tuple[str, ...] = ()
    settled: str | None = None
    """The settings that the first run inferred from the data, and stored."""

    def format_lines(self) -> Iterator[str]:
        """Yield the lines of the summary."""
        rejected_count = sum(self.set_aside.values())
        periods = format_count(len(self.encoded), "new period")
        usage = f"used {self.used:,} for {periods}" if self.encoded else "found no new period"
        yield f"Read {format_count(self.read, 'row')}, and {usage}."
        if rejected_count:
            reasons = describe_reasons(self.set_aside, self.set_aside_columns)
            yield f"  {rejected_count:,} cannot be used, and were set aside: {reasons}."
        if any(self.set_aside_labels):
            labels = (
                f"{count:,} with {f'the label {label!r}' if label else _UNUSED_LABEL_TEXT}"
                for label, count in self.set_aside_labels.items()
            )
            yield f"  Those set aside, by label: {format_list(labels)}."
        row_counts = {
            "repeat other rows, and count once": self.repeats,
            "are in periods that this vote does not need": self.outside,
            "are older than the model's first period; to train on them, give --since": self.too_old,
            "are after the last period, and wait for a later run": self.pending,
            "are revoked, replaced, banned or erased": self.excluded,
            "from earlier inputs were missing when their period was sealed": self.went_missing,
            "came late, and count in the newest period": self.counted_on_arrival,
        }
        yield from (f"  {count:,} {predicate}." for predicate, count in row_counts.items() if count)
        if self.differences:
            changes = (
                f"{period} ({change.new:,} new or changed, {change.absent:,} absent)"
                if change.exact
                else f"{period} (other rows, {change.new - change.absent:+,} in number)"
                for period, change in self.differences.items()
            )
            yield f"  Trained periods whose rows differ in this input: {format_list(changes)}."
            yield "  Those changes are ignored. If you trust them, apply them with 'tempreg amend'."
        if self.settled:
            yield f"  {self.settled}"
        yield from (f"  {note}" for note in self.notes)
        if self.open:
            periods = format_list(f"{period} ({reason})" for period, reason in self.open.items())
            yield f"These periods look incomplete, so they are not sealed yet: {periods}."
            yield (
                "  Their heads use the rows that have arrived. Give the missing rows to a later "
                "update, or seal the periods as they are with --allow-partial."
            )


class Challenger(Record):
    """A deployment, its heads and its largest certified radii."""

    version: int
    new: bool
    period_start: str
    period_end: str
    size: int
    live: int
    trained: tuple[str, ...]
    abstaining: Mapping[str, str]
    dropped_sources: Mapping[str, tuple[str, ...]]
    """The sources that the filter dropped, for each head in `trained`."""
    source_notes: Mapping[str, str] = {}
    """The source filter's note on the whole window, for each head in `trained`."""
    highest: Mapping[str, int]
    """The radii of a prediction on which all heads agree."""
    untrusted: tuple[str, ...]
    young_labels: Mapping[str, str]
    """For each label that only recent heads have, the period from which a majority can."""
    finer_period: str | None
    threshold: float | None = None
    """A detector flags the rows whose score is above this."""
    label_disputes: tuple[str, ...] = ()
    """Sentences on the labels whose type or spelling the heads disagree on."""
    unit: str = Field("period", exclude=True)
    """The noun for a period in the summary, such as ``month``."""

    @classmethod
    def from_deployment(
        cls, deployment: Deployment, version: int, *, new: bool, trained: Sequence[str]
    ) -> Self:
        """Summarise `deployment`, which is registered as `version`."""
        manifest = deployment.manifest
        ensemble = deployment.ensemble
        max_radii = ensemble.max_radii
        period_unit = manifest.pinned.recipe.period
        trained_slots = [slot for slot in manifest.slots if slot.period in trained]
        return cls(
            version=version,
            new=new,
            period_start=str(manifest.period_range[0]),
            period_end=str(manifest.period_range[1]),
            size=len(ensemble.columns),
            threshold=ensemble.decision_threshold,
            live=len(ensemble.voting_columns),
            trained=tuple(trained),
            abstaining={slot.period: slot.reason for slot in manifest.slots if slot.reason},
            dropped_sources={
                slot.period: tuple(slot.dropped) for slot in trained_slots if slot.dropped
            },
            source_notes={slot.period: slot.note for slot in trained_slots if slot.note},
            highest=max_radii,
            untrusted=manifest.untrusted,
            young_labels=_find_recent_labels(ensemble),
            label_disputes=ensemble.label_disputes,
            finer_period=None if max_radii["duration"] else _FINER_PERIODS.get(period_unit),
            unit=get_period_noun(period_unit),
        )

    def format_lines(self) -> Iterator[str]:
        """Yield the lines of the summary."""
        latest_note = None
        for period, note in self.source_notes.items():
            if reports_majority_dropped(note):
                yield f"Warning, {period}: {note}"
            else:
                latest_note = f"  Sources in {period}: {note}"
        heads = format_count(self.size, "head")
        yield f"{_format_trained_count(self.trained)} The vote has {self.live:,} of its {heads}."
        for reason in dict.fromkeys(self.abstaining.values()):
            periods = [period for period, cause in self.abstaining.items() if cause == reason]
            yield f"  Not voting ({reason}): {format_list(periods)}."
        if self.dropped_sources:
            dropped = (
                f"{period} ({format_list(names)})" for period, names in self.dropped_sources.items()
            )
            yield f"  Untrusted sources left out: {format_list(dropped)}."
        if latest_note:
            yield latest_note
        if self.untrusted:
            yield f"  These {self.unit}s differ from most others: {format_list(self.untrusted)}."
            yield "  Check their rows. If they are poisoned, withdraw them with 'tempreg revoke'."
        if self.young_labels:
            labels = format_list(f"{name} (from {end})" for name, end in self.young_labels.items())
            yield f"  New labels, which too few heads know to win a majority yet: {labels}."
        yield from (f"  {sentence}" for sentence in self.label_disputes)
        yield (
            f"Version {self.version} ({'new' if self.new else 'unchanged'}) covers "
            f"{self.period_start} to {self.period_end}."
        )
        if self.threshold is not None:
            yield f"  It flags scores above the --threshold of {self.threshold:g}."
        yield from self._format_radii()
        if (source_radius := self.highest.get("sources")) is not None:
            advice = (
                "" if source_radius else " More --source-groups, each with rows, would raise that."
            )
            dishonest = format_count(source_radius, "source")
            yield f"  They survive {dishonest} being dishonest in every {self.unit}.{advice}"

    def _format_radii(self) -> Iterator[str]:
        """Yield the certified radii of a unanimous prediction, as sentences."""
        earliness, duration, any_periods = (self.highest[name] for name in TEMPORAL_THREATS)
        poisoned = format_count(earliness, f"poisoned {self.unit}")
        if earliness and earliness == duration == any_periods:
            yield f"  Its strongest predictions survive {poisoned}, whichever they are."
        elif earliness:
            yield (
                f"  Its strongest predictions survive {poisoned} if they are the most recent "
                f"(earliness), {duration} in a row (duration), or any {any_periods} (periods)."
            )
        if not duration:
            finer = (
                f", or a new model with --period {self.finer_period}" if self.finer_period else ""
            )
            yield (
                f"  Too few heads vote to outvote any one poisoned {self.unit}. That takes more "
                f"{self.unit}s in the vote{finer}."
            )


class GateResult(Record):
    """The gate's `decision`, which is None if `version` already had `alias`."""

    version: int
    alias: str
    decision: Decision | None

    def format_lines(self) -> Iterator[str]:
        """Yield the lines of the summary."""
        if self.decision:
            yield from self.decision.lines()
        else:
            yield f"Version {self.version} is already the {self.alias}."


class Update(Result):
    """The result of a command that changes a model. Steps that did not run are None."""

    name: str
    changes: tuple[str, ...] = ()
    intake: InputReport | None = None
    trained: tuple[str, ...] = ()
    """The periods whose heads were registered."""
    deployment: Challenger | None = None
    gate: GateResult | None = None

    @property
    def ok(self) -> bool:
        """False if the gate rejected the deployment, or this run detected an incomplete period."""
        if self.intake and self.intake.newly_open:
            return False
        return not (self.gate and self.gate.decision) or self.gate.decision.promoted

    def summary(self) -> str:
        """Format the result of each step."""
        parts = (self.intake, self.deployment, self.gate)
        lines = [*self.changes, *(line for part in parts if part for line in part.format_lines())]
        if self.intake and not self.deployment:
            trained = _format_trained_count(self.trained)
            lines.append(f"{trained} Next, run 'tempreg deploy {self.name}'.")
        elif self.deployment and self.deployment.new and not self.gate:
            lines.append(f"It is the challenger. To serve it, run 'tempreg promote {self.name}'.")
        return "\n".join(lines)

    def get_metrics(self) -> dict[str, float | None]:
        """Return the metrics to log with the run."""
        metrics: dict[str, float | None] = {"heads_registered": len(self.trained)}
        if intake := self.intake:
            metrics |= {
                "rows_used": intake.used,
                "rows_set_aside": sum(intake.set_aside.values()),
                "rows_pending": intake.pending,
                "rows_changed": sum(change.new for change in intake.differences.values()),
            }
        if self.deployment:
            metrics["live_heads"] = self.deployment.live
            metrics |= {f"highest_{name}": tau for name, tau in self.deployment.highest.items()}
        if self.gate and self.gate.decision:
            gate_metrics = self.gate.decision.figures
            metrics |= gate_metrics.model_dump(exclude={"floors", "rows", "detection"})
            metrics |= gate_metrics.detection.model_dump() if gate_metrics.detection else {}
            metrics["promoted"] = self.gate.decision.promoted
        return metrics


def _format_trained_count(periods: Sequence[str]) -> str:
    heads = format_count(len(periods), "head")
    return f"Trained {heads}." if periods else "No head needed training."


def _find_recent_labels(ensemble: Ensemble) -> dict[str, str]:
    """Return the newest head's labels that at least half the heads predate.

    Each maps to the first period in which a majority of the heads can have it.
    """
    if isinstance(ensemble, Detector):
        return {}
    label_sets = [
        {index for head in heads for index in ensemble.get_label_indices(head)} - {ABSTAIN}
        for slot in ensemble.slots
        if (heads := list(filter(None, slot.groups or [slot.head])))
    ]
    voting_count = len(label_sets)
    majority_periods = {}
    for label in sorted(label_sets[-1] if label_sets else ()):
        has_label = [label in labels for labels in label_sets]
        if 2 * has_label.index(True) >= voting_count:
            # Each new head has the label and, until the ensemble is full, also raises the majority.
            delay = next(
                added
                for added in range(1, len(ensemble.slots) + 1)
                if 2 * (sum(has_label) + added) > min(voting_count + added, len(ensemble.slots))
            )
            period = ensemble.slots[-1].period + ensemble.lag + delay
            majority_periods[ensemble.spellings[label]] = str(period)
    return majority_periods
