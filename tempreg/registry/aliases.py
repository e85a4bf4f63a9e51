"""Reconciling a model's event log with MLflow's aliases, whichever of the two changes first.

A command logs an event that lists the aliases that it will set, sets them, and then marks the event
as applied. So an alias that still has its value from before an unapplied event indicates a crash,
and is repaired. Any other alias that differs from the log was changed by a user in MLflow, and that
change is logged.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tempreg.errors import IntegrityError
from tempreg.registry.deployment_store import DeploymentStore
from tempreg.registry.event_log import CommitConflictError, Event, EventLog
from tempreg.registry.feature_store import FeatureStore, migrate_replaced_rows
from tempreg.registry.mlflow.connection import NOT_FOUND, suppress_mlflow_errors
from tempreg.registry.mlflow.versions import Version
from tempreg.registry.records.deployment import Manifest
from tempreg.registry.records.state import (
    CHALLENGER,
    CHAMPION,
    REPLACED,
    State,
    describe_unsafe_causes,
)

ALIAS_EVENT = "alias"
"""The type of event that records an `AliasChange`."""


@dataclass(frozen=True)
class AliasChange:
    """A user's change of `alias` in MLflow, and the state after it. None means unset."""

    alias: str
    old_number: int | None
    new_number: int | None
    state: State
    summary: str


def accept_alias_change(
    deployments: DeploymentStore, state: State, alias: str, new_number: int | None
) -> AliasChange:
    """Apply a user's change to `state`. Promotion is held if the next update would undo it."""
    old_number = state.aliases.get(alias)
    if new_number is None:
        description = f"the alias {alias} was removed from version {old_number} in MLflow"
        remaining = {name: number for name, number in state.aliases.items() if name != alias}
        state = state.replace(aliases=remaining)
    else:
        origin = "" if old_number is None else f" from version {old_number}"
        description = f"the alias {alias} was moved{origin} to version {new_number} in MLflow"
        state = state.replace(aliases={**state.aliases, alias: new_number})
    if alias == CHAMPION:
        state = _accept_champion_change(deployments, state, old_number, new_number, description)
    summary = f"{description[0].upper()}{description[1:]}."
    manifest = try_read_manifest(deployments, new_number)
    if manifest and (causes := state.find_unsafe_causes(manifest.inputs)):
        summary += f" That version {describe_unsafe_causes(causes)}."
    return AliasChange(alias, old_number, new_number, state, summary)


def adopt_champion_recipe(state: State, champion: Manifest) -> State | None:
    """Return `state` with the recipe of `champion`, so that updates continue with it.

    Return None if `champion` has another recipe and lacks the newest periods.
    """
    pinned = champion.pinned
    if pinned.key == state.pinned.key and pinned.reference == state.pinned.reference:
        return state
    if champion.until != state.until:
        return None
    declared = state.pinned.recipe  # A later update may have declared these.
    recipe = pinned.recipe.replace(
        labels=declared.labels, negative=declared.negative, integer_labels=declared.integer_labels
    )
    return state.replace(pinned=pinned.replace(recipe=recipe), voting=champion.voting)


def _accept_champion_change(
    deployments: DeploymentStore,
    state: State,
    old_number: int | None,
    new_number: int | None,
    description: str,
) -> State:
    old_manifest = try_read_manifest(deployments, old_number)
    new_manifest = try_read_manifest(deployments, new_number)
    parse_period = state.pinned.parse_period
    ends_earlier = (
        old_manifest
        and new_manifest
        and parse_period(new_manifest.until) < parse_period(old_manifest.until)
    )
    if new_number is None or new_number < (old_number or 0) or ends_earlier:
        state = _hold_promotion(mark_rolled_back(state), description)
    elif new_manifest is None:
        state = _hold_promotion(state, f"{description}, and tempreg cannot read that version")
    elif state.find_unsafe_causes(new_manifest.inputs) in ([], [REPLACED]):
        # Otherwise its recipe may name withdrawn reference rows.
        reason = f"{description}, and updates would go on with another recipe than that version's"
        state = adopt_champion_recipe(state, new_manifest) or _hold_promotion(state, reason)
    if new_number is None:
        return state
    *earlier_terms, term = state.promote_version(new_number).terms
    return state.replace(terms=(*earlier_terms, term.replace(in_mlflow=True)))


def _hold_promotion(state: State, reason: str) -> State:
    return state.replace(hold_reason=state.hold_reason or reason)


def mark_rolled_back(state: State) -> State:
    """Mark the latest champion as one that a later rollback should not return to."""
    *earlier_terms, term = state.terms
    return state.replace(terms=(*earlier_terms, term.replace(rolled_back=True)))


def try_read_manifest(deployments: DeploymentStore, number: int | None) -> Manifest | None:
    """Return the manifest of version `number`, or None if it is deleted, damaged or foreign."""
    if number and (version := deployments.version_store.get_version(number)):
        with suppress(IntegrityError):
            return deployments.read_manifest(version)
    return None


class AliasReconciler:
    """A model's latest event, and users' alias changes since. Reading writes nothing."""

    state: State
    """The state after the latest event and `unlogged_changes`."""
    unlogged_changes: list[AliasChange]
    """The users' alias changes that are not in the log yet."""
    aliases: dict[str, int]
    """MLflow's aliases when they were last read or written."""
    _event_version: Version
    _pending_aliases: Mapping[str, int | None]
    """The aliases that tempreg has yet to set, with their versions before."""

    def __init__(
        self,
        event_log: EventLog,
        deployments: DeploymentStore,
        get_run_id: Callable[[], str],
        feature_store: FeatureStore,
    ) -> None:
        self._event_log = event_log
        self._deployments = deployments
        self._get_run_id = get_run_id
        self._feature_store = feature_store
        self._stale_writes: dict[str, int] = {}
        """The aliases that this command set while another was committing a newer event."""
        self.logged_aliases: list[str] = []
        """The aliases whose changes this command has logged, in order."""
        self._read_latest_state()

    def _read_latest_state(self) -> None:
        """Read the log, and then the aliases."""
        self.unlogged_changes = []
        self.aliases = {}
        self._pending_aliases = {}
        self._wrote_event = False
        self.exists = False
        while version := self._event_log.get_latest_version():
            event = self._event_log.read_event(version)
            self.exists = True
            self.unlogged_changes = []
            self._event_version = version
            self.state = migrate_replaced_rows(self._feature_store, event.state)
            self._pending_aliases = self._event_log.get_pending_aliases(version, event)
            try:
                self._compare_aliases()
            except CommitConflictError:
                continue
            return

    @property
    def unapplied_aliases(self) -> dict[str, int | None]:
        """The aliases that an unfinished command has yet to set, with their current versions."""
        expected = self.state.aliases
        return {
            alias: number
            for alias, number in self._pending_aliases.items()
            if alias in expected and number != expected[alias]
        }

    def append_event(
        self,
        event_type: str,
        summary: str,
        state: State,
        details: Mapping[str, Any],
        *,
        always: bool,
    ) -> None:
        """Log `unlogged_changes` and an event, or raise `CommitConflictError` for a stale state."""
        if not self.exists:
            self._write_event(event_type, summary, state, details, dict.fromkeys(state.aliases))
            return
        base_state = self.state.model_dump()
        self.sync_aliases()
        previous_aliases = self.state.aliases
        changed_aliases = {
            alias
            for alias, number in state.aliases.items()
            if previous_aliases.get(alias) != number
        }
        if changed_aliases - {CHALLENGER}:  # A user may have changed one in the meantime.
            self._compare_aliases()
        if self.state.model_dump() != base_state:
            raise CommitConflictError
        if always or state.model_dump() != base_state:
            pending_aliases = {alias: self.aliases.get(alias) for alias in changed_aliases}
            self._write_event(event_type, summary, state, details, pending_aliases)

    def sync_aliases(self) -> None:
        """Log `unlogged_changes` and set the pending aliases, retrying on conflict."""
        while self.unlogged_changes or self._pending_aliases:
            try:
                self._sync_once()
            except CommitConflictError:
                self._read_latest_state()
        self._stale_writes = {}

    def _sync_once(self) -> None:
        if self._pending_aliases:
            if not self._wrote_event and self._event_log.is_applied(self._event_version.number):
                self._pending_aliases = {}
            self._compare_aliases()
        while self.unlogged_changes:
            change = self.unlogged_changes.pop(0)
            details = {"alias": change.alias, "old": change.old_number, "new": change.new_number}
            self._write_event(
                ALIAS_EVENT, change.summary, change.state, details, self._pending_aliases
            )
            self.logged_aliases.append(change.alias)
        if self._pending_aliases:
            written = {alias: self.state.aliases[alias] for alias in self.unapplied_aliases}
            for alias, number in written.items():
                with suppress_mlflow_errors(NOT_FOUND):  # The version has been deleted.
                    self._deployments.version_store.set_alias(alias, number)
            self._event_log.mark_applied(self._event_version)
            self.aliases = self.aliases | written
            self._pending_aliases = {}
            self._stale_writes = written
            self._require_latest_event()

    def _compare_aliases(self) -> None:
        """Read the aliases, and classify each that differs as pending or as a user's change."""
        version_store = self._deployments.version_store
        self.aliases = version_store.get_aliases()
        pending_aliases = {}
        for alias in sorted({CHAMPION, *self.state.aliases}):
            actual = self.aliases.get(alias)
            expected = self.state.aliases.get(alias)
            # A new deployment always becomes the challenger, whatever that alias's value.
            if alias in self._pending_aliases and (
                actual in (expected, self._pending_aliases[alias]) or alias == CHALLENGER
            ):
                pending_aliases[alias] = actual
            elif actual == expected:
                continue
            elif actual and actual == self._stale_writes.get(alias):
                pending_aliases[alias] = actual
            # An alias that is missing may have been deleted with its version.
            elif actual or (expected and version_store.get_version(expected)):
                self._require_latest_event()
                change = accept_alias_change(self._deployments, self.state, alias, actual)
                self.unlogged_changes.append(change)
                self.state = change.state
        self._pending_aliases = pending_aliases

    def _require_latest_event(self) -> None:
        if next(self._event_log.list_versions(self._event_version.number), None):
            raise CommitConflictError

    def _write_event(
        self,
        event_type: str,
        summary: str,
        state: State,
        details: Mapping[str, Any],
        pending_aliases: Mapping[str, int | None],
    ) -> None:
        event = Event(
            event_type=event_type,
            parent_number=self._event_version.number if self.exists else 0,
            summary=summary,
            reason=details.get("reason"),
            details={key: value for key, value in details.items() if key != "reason"},
            state=state,
            pending_aliases=pending_aliases,
        )
        self._event_version = self._event_log.append_event(event, self._get_run_id())
        self.exists = True
        self.state = state
        self._pending_aliases = pending_aliases
        self._wrote_event = True
