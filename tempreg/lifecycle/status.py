"""`status`: report a model's periods, champion and history."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime

from tempreg.data.period import Period
from tempreg.errors import IntegrityError
from tempreg.formatting import format_count, format_table, format_timestamp, get_period_noun
from tempreg.lifecycle.training import build_slot_record
from tempreg.registry.aliases import ALIAS_EVENT, try_read_manifest
from tempreg.registry.mlflow.versions import Version
from tempreg.registry.model import ModelHandle, open_model
from tempreg.registry.records.base import Record
from tempreg.registry.records.deployment import Manifest, SlotRecord
from tempreg.registry.records.state import (
    CHALLENGER,
    CHAMPION,
    Decision,
    State,
    UnsafeCause,
    describe_unsafe_causes,
)
from tempreg.result import Result

_MAX_SHOWN_PERIODS = 36
_MAX_SHOWN_EVENTS = 6
_MAX_SHOWN_VERSIONS = 6


class PeriodStatus(Record):
    """One period, and the head whose window ends there."""

    period: str
    rows: int
    head: int | None
    in_champion: bool
    trusted: bool | None
    """Whether it resembles most other periods of the challenger. None if it was not compared."""
    open: str | None
    """The reason why it looks incomplete, if it is not sealed yet."""
    amended: bool
    revoked: str | None
    revoked_sources: Mapping[str, str] = {}
    """The reason for each source whose rows are revoked in this period only."""
    abstains: str | None
    dropped_sources: str | None
    """Its head's dropped sources, with reasons. Read for recent periods unless `everything`."""


class ChampionStatus(Record):
    """The deployment that has the champion alias."""

    version: int
    until: str
    since: datetime
    in_mlflow: bool
    """Whether it was promoted manually in MLflow. `since` is then the time of detection."""
    periods_behind: int
    """The number of periods after `until` that an update could ingest now."""
    withdrawn: tuple[UnsafeCause, ...]
    """The causes for which it is unsafe. Empty if it is safe."""

    def format_lines(self, unit: str) -> Iterator[str]:
        """Yield the lines of the summary. `unit` is the noun for a period."""
        staleness = "and is up to date."
        if self.periods_behind:
            staleness = f"{format_count(self.periods_behind, unit)} behind. Run 'tempreg update'."
        since = format_timestamp(self.since)
        start = f", chosen in MLflow before {since}" if self.in_mlflow else f" since {since}"
        yield (
            f"Champion: version {self.version}{start}. It is trained until {self.until}, "
            f"{staleness}"
        )
        if self.withdrawn:
            yield f"  UNSAFE: it {describe_unsafe_causes(self.withdrawn)}."


class HistoryEntry(Record):
    """An event of the log."""

    time: datetime
    event: str
    summary: str
    reason: str | None = None

    def format_summary(self) -> str:
        """Return the summary with the reason."""
        if self.reason and self.reason not in self.summary:
            return f"{self.summary} Reason: {self.reason}"
        return self.summary


class Status(Result):
    """The result of `status`. The summary omits older periods and events unless `everything`."""

    name: str
    settings: Mapping[str, object]
    champion: ChampionStatus | None
    aliases: Mapping[str, int]
    unsafe_versions: Mapping[int, tuple[UnsafeCause, ...]] = {}
    """The deployments that contain revoked, banned, replaced or erased rows."""
    left_behind: Mapping[str, int | None]
    """The current version of each alias that an unfinished command has not moved in MLflow."""
    hold: str | None
    open: Mapping[str, str]
    """The reason for each period that looks incomplete."""
    banned: Mapping[str, str]
    renamed: Mapping[str, str | None]
    decision: Decision | None
    periods: tuple[PeriodStatus, ...]
    history: tuple[HistoryEntry, ...]
    everything: bool

    def summary(self) -> str:
        """Format the overview, and tables of the periods and the events."""
        periods = self.periods if self.everything else self.periods[-_MAX_SHOWN_PERIODS:]
        history = self.history if self.everything else self.history[-_MAX_SHOWN_EVENTS:]
        timeline = format_table(
            ["period", "rows", "head version", "trust", "notes"], map(_format_timeline_row, periods)
        )
        event_rows = (
            [format_timestamp(entry.time), entry.event, entry.format_summary()] for entry in history
        )
        events = format_table(["time", "event", "what happened"], event_rows)
        is_truncated = len(periods) < len(self.periods) or len(history) < len(self.history)
        footer = ["--all shows the earlier periods and events."] if is_truncated else []
        return "\n".join([*self._format_headlines(), "", *timeline, "", *events, *footer])

    def _format_headlines(self) -> Iterator[str]:
        settings = self.settings
        unit = get_period_noun(str(self.settings["period"]))
        size, coverage, lag = (int(str(settings[key])) for key in ("size", "coverage", "lag"))
        skipped = f" The vote skips the newest {format_count(lag, unit)}." if lag else ""
        yield (
            f"{self.name} is a vote of up to {format_count(size, 'head')}, each trained on "
            f"{format_count(coverage, unit)} by the learner {settings['learner']}.{skipped}"
        )
        if self.champion:
            yield from self.champion.format_lines(unit)
        elif number := self.aliases.get(CHAMPION):
            yield f"Champion: version {number}, which cannot be read. 'tempreg verify' says why."
        else:
            yield f"There is no champion to serve yet. Run 'tempreg promote {self.name}'."
        for alias, version in self.aliases.items():
            if alias != CHAMPION:
                yield f"{alias.capitalize()}: version {version}."
        unsafe_versions = sorted(self.unsafe_versions.items(), reverse=True)
        shown_versions = unsafe_versions[: None if self.everything else _MAX_SHOWN_VERSIONS]
        for version, causes in shown_versions:
            yield f"Version {version} is unsafe: it {describe_unsafe_causes(causes)}."
        if hidden_count := len(unsafe_versions) - len(shown_versions):
            yield f"--all shows {format_count(hidden_count, 'older unsafe version')}."
        for alias, number in self.left_behind.items():
            position = "missing" if number is None else f"still on version {number}"
            yield (
                f"In MLflow the alias {alias} is {position}, because a command has not finished. "
                "The next update moves it."
            )
        if self.hold is not None:
            yield (
                f"Promotion is held: {self.hold}. "
                f"Run 'tempreg rollback {self.name} --release' to allow it again."
            )
        yield from (f"{period} looks incomplete: {reason}." for period, reason in self.open.items())
        if self.open:
            yield (
                "  Such a period stays open, and its head votes from the rows that it has. Give "
                "its rows to 'tempreg update', or seal it as it is with 'tempreg update "
                "--allow-partial'."
            )
        yield from (f"Banned: {source} ({reason})." for source, reason in self.banned.items())
        for old, new in self.renamed.items():
            yield f"Label {old} {'is retired' if new is None else f'counts as {new}'}."
        if self.decision:
            yield from self.decision.lines()


def status(name: str, *, everything: bool = False) -> Status:
    """Show the periods, the champion and the history. Writes nothing.

    Parameters
    ----------
    name : str
        The name of the registered model.
    everything : bool, default False
        Show every period and event, not only the recent ones.

    Examples
    --------
    >>> tempreg.status("tickets")
    """
    with open_model(name, "status", {}) as model:
        state = model.state
        champion, challenger = (
            try_read_manifest(model.deployments, state.aliases.get(alias))
            for alias in (CHAMPION, CHALLENGER)
        )
        return Status(
            name=name,
            settings=dict(state.pinned.recipe)
            | dict(state.voting)
            | dict(state.intake)
            | dict(state.gate)
            | {"learner": str(state.pinned.recipe.learner)},
            champion=_describe_champion(state, champion) if champion else None,
            aliases=state.aliases,
            unsafe_versions=_find_unsafe_versions(model),
            left_behind=model.reconciler.unapplied_aliases,
            hold=state.hold_reason,
            open=state.open,
            banned=state.banned,
            renamed=state.renamed,
            decision=state.decision,
            periods=tuple(_describe_periods(model, champion, challenger, everything)),
            history=tuple(_read_history(model)),
            everything=everything,
        )


def _read_history(model: ModelHandle) -> Iterator[HistoryEntry]:
    for event in model.event_log.list_versions():
        reason = None
        with suppress(IntegrityError):  # `verify` reports a damaged event.
            reason = model.event_log.read_reason(event)
        yield HistoryEntry(
            time=event.created, event=event.tags["event"], summary=event.description, reason=reason
        )
    for change in model.reconciler.unlogged_changes:  # The next command that writes logs these.
        yield HistoryEntry(time=datetime.now(UTC), event=ALIAS_EVENT, summary=change.summary)


def _find_unsafe_versions(model: ModelHandle) -> dict[int, tuple[UnsafeCause, ...]]:
    state = model.state
    if not (state.withdrawn or any(seal.replaced for seal in state.seals.values())):
        return {}
    unsafe_versions = {}
    for version in model.deployments.version_store.list_versions():
        with suppress(IntegrityError):
            if causes := state.find_unsafe_causes(model.deployments.read_manifest(version).inputs):
                unsafe_versions[version.number] = tuple(causes)
    return unsafe_versions


def _describe_champion(state: State, manifest: Manifest) -> ChampionStatus:
    recipe = state.pinned.recipe
    due_period = state.last_sealed_period
    if recipe.period != "index":
        due_period = Period.last_finished(recipe.period, recipe.timezone) - state.intake.settle
    return ChampionStatus(
        version=state.aliases[CHAMPION],
        until=manifest.until,
        since=state.terms[-1].since,
        in_mlflow=state.terms[-1].in_mlflow,
        periods_behind=max(due_period - state.pinned.parse_period(manifest.until), 0),
        withdrawn=tuple(state.find_unsafe_causes(manifest.inputs)),
    )


def _describe_periods(
    model: ModelHandle, champion: Manifest | None, challenger: Manifest | None, everything: bool
) -> Iterator[PeriodStatus]:
    state = model.state
    heads: dict[str | None, Version] = {}
    for version in model.heads.version_store.list_versions():
        heads.setdefault(version.tags.get("key", ""), version)
    champion_keys = {slot.key for slot in champion.slots if not slot.reason} if champion else set()
    manifests = filter(None, (champion, challenger))
    slots = {slot.key: slot for manifest in manifests for slot in manifest.slots}
    first_period = state.pinned.parse_period(state.since)
    is_trusted = {}
    if challenger:
        first_period = min(first_period, challenger.period_range[0])
        voting_slots = (slot for slot in challenger.slots if not slot.reason)
        is_trusted = {slot.key: slot.period not in challenger.untrusted for slot in voting_slots}
    for period in first_period.through(state.last_sealed_period):
        key = build_slot_record(state, period).key
        seal = state.seals.get(str(period))
        head = heads.get(key)
        slot = slots.get(key)
        is_shown = everything or state.last_sealed_period - period < _MAX_SHOWN_PERIODS
        if head and not slot and is_shown and state.pinned.recipe.source:
            slot = _read_slot(model, head)
        dropped = [f"{name}: {reason}" for name, reason in slot.dropped.items()] if slot else []
        yield PeriodStatus(
            period=str(period),
            rows=seal.row_count if seal else 0,
            head=head.number if head else None,
            in_champion=key in champion_keys,
            trusted=is_trusted.get(key),
            open=state.open.get(str(period)),
            amended=bool(seal and seal.amended),
            revoked=state.revoked.get(str(period)),
            revoked_sources=state.revoked_sources.get(str(period), {}),
            abstains=head.tags.get("abstains") if head else None,
            dropped_sources="; ".join(dropped) or None,
        )


def _read_slot(model: ModelHandle, head: Version) -> SlotRecord | None:
    with suppress(IntegrityError):
        return model.heads.read_manifest(head).slots[0]
    return None


def _format_timeline_row(period: PeriodStatus) -> list[str]:
    notes = [
        "in champion" if period.in_champion else None,
        "open" if period.open else None if period.rows else "no rows",
        "amended" if period.amended else None,
        period.revoked and f"revoked: {period.revoked}",
        *(f"revoked {source}: {reason}" for source, reason in period.revoked_sources.items()),
        period.abstains and f"abstains: {period.abstains}",
        period.dropped_sources and f"left out {period.dropped_sources[:80]}",
    ]
    trust = {True: "trusted", False: "STANDS OUT", None: "-"}[period.trusted]
    return [
        period.period,
        f"{period.rows:,}",
        str(period.head or "-"),
        trust,
        "; ".join(filter(None, notes)),
    ]
