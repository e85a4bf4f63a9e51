"""A model's append-only event log, with one model version for each event.

Each event has the version number of its parent. Of concurrent events with the same parent, the
lowest version is committed and the others are void.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from tempreg.errors import IntegrityError
from tempreg.registry.mlflow.artifacts import PendingVersion
from tempreg.registry.mlflow.connection import NOT_FOUND, suppress_mlflow_errors
from tempreg.registry.mlflow.versions import Version, VersionStore
from tempreg.registry.records import migrations
from tempreg.registry.records.base import FORMAT_VERSION, Document
from tempreg.registry.records.state import State

_EVENT_FILE = "event.json"
_APPLIED_TAG = "aliases_moved"
_HAS_REASON_TAG = "has_reason"


class CommitConflictError(Exception):
    """Another command committed an event first. Read the state again, and retry."""


class Event(Document):
    """A change, and the complete state after it, so that reading needs no replay."""

    event_type: Annotated[str, Field(alias="kind")]
    parent_number: Annotated[int, Field(alias="follows")]
    summary: str
    reason: str | None = None
    """The command's --reason. `EventLog.read_reason` also finds it in events before format 3."""
    details: Mapping[str, Any] = {}
    state: State
    pending_aliases: Annotated[Mapping[str, int | None] | None, Field(alias="moving")] = None
    """The aliases that its command sets next, with their versions before. None in format 1."""


@dataclass(frozen=True)
class EventLog:
    """The events of one model."""

    version_store: VersionStore

    def get_latest_version(self) -> Version | None:
        """Return the version of the latest committed event."""
        if (newest := self.version_store.get_latest_version()) is None:
            return None
        # The parent of any event is committed, so the traversal can start there.
        chain = list(self.list_versions(_get_parent_number(newest)))
        return chain[-1] if chain else None

    def list_versions(self, after: int = 0) -> Iterator[Version]:
        """Yield the committed versions after `after`, which is 0 or a committed version."""
        for version in self.version_store.list_versions(after=after):
            if _get_parent_number(version) == after:
                after = version.number
                yield version

    def read_event(self, version: Version) -> Event:
        """Return the event of `version`, after verifying its tags."""
        with self.version_store.open_files(version, _EVENT_FILE) as directory:
            event = Event.read(directory / _EVENT_FILE)
            version.require_tags({"event": event.event_type, "follows": event.parent_number})
        return event

    def read_reason(self, version: Version) -> str | None:
        """Return the --reason of an event, without reading the file of one that has none."""
        may_have_reason = version.tags.get("event") in migrations.EVENT_TYPES_WITH_REASON
        if version.tags.get(_HAS_REASON_TAG, str(may_have_reason)) != "True":
            return None
        event = self.read_event(version)
        if event.event_type in migrations.GATE_EVENT_TYPES and event.state.decision:
            return event.state.decision.reason
        return event.reason or event.details.get("reason")

    def append_event(self, event: Event, run_id: str) -> Version:
        """Commit `event`, or raise `CommitConflictError` if its parent already has a child."""
        if next(self.list_versions(event.parent_number), None):
            raise CommitConflictError
        tags = {"event": event.event_type, "follows": event.parent_number, "format": FORMAT_VERSION}
        tags[_HAS_REASON_TAG] = bool(event.reason)
        pending_version = PendingVersion(
            lambda directory: event.write(directory / _EVENT_FILE), tags, event.summary, run_id
        )
        added = self.version_store.add_version(pending_version)
        winner = next(self.list_versions(event.parent_number))
        if winner.source != added.source:
            self.version_store.set_tag(added, "void", f"version {winner.number} came first")
            raise CommitConflictError
        return winner

    def mark_applied(self, version: Version) -> None:
        """Tag `version` to record that its pending aliases have been set in MLflow."""
        self.version_store.set_tag(version, _APPLIED_TAG, "true")

    def is_applied(self, number: int) -> bool:
        """Whether any command has called `mark_applied` on version `number`."""
        version = self.version_store.get_version(number)
        return version is not None and _APPLIED_TAG in version.tags

    def get_pending_aliases(self, version: Version, event: Event) -> Mapping[str, int | None]:
        """Return the aliases that `event` may not have set yet, with their versions before."""
        if _APPLIED_TAG in version.tags:
            return {}
        if event.pending_aliases is not None:
            return event.pending_aliases
        # Format 1 has no such tag, but a command that crashed never finished its run.
        previous = self.version_store.get_version(event.parent_number)
        if previous is None or not self._was_interrupted(version):
            return {}
        previous_aliases = self.read_event(previous).state.aliases
        return migrations.infer_pending_aliases(previous_aliases, event.state.aliases)

    def _was_interrupted(self, version: Version) -> bool:
        client = self.version_store.connection.reader
        with suppress_mlflow_errors(NOT_FOUND, "PERMISSION_DENIED"):
            model_version = client.get_model_version(self.version_store.name, str(version.number))
            if run_id := model_version.run_id:
                return bool(client.get_run(run_id).info.status != "FINISHED")
        return False


def _get_parent_number(version: Version) -> int:
    tag = version.tags.get("follows", "")
    if not tag.isdigit() or int(tag) >= version.number:
        raise IntegrityError(
            f"Version {version.number} of the model's log has lost its tag 'follows'. "
            f"Set it to the value in its {_EVENT_FILE}."
        )
    return int(tag)
