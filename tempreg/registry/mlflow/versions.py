"""A registered model whose versions are immutable directories, looked up by tag."""

import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from operator import methodcaller
from pathlib import Path
from typing import Self

from mlflow.entities import LoggedModel, Metric
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from tempreg.compute.parallel import map_pipelined
from tempreg.errors import IntegrityError
from tempreg.registry.mlflow.artifacts import (
    ArtifactDirectory,
    NotDeletedError,
    PendingVersion,
    extract_model_id,
    format_logged_model_name,
)
from tempreg.registry.mlflow.connection import (
    NOT_FOUND,
    MlflowConnection,
    is_store_failure,
    suppress_mlflow_errors,
)
from tempreg.registry.mlflow.tags import format_description, format_tag, tag_matches
from tempreg.registry.records.migrations import SOURCE_NAME_TAGS

PAGE_SIZE = 200
_EXTRA_PREFETCH_COUNT = 8
_MAX_PREFETCH_COUNT = 1000
_MAX_ATTEMPTS = 5
_METRICS_TAG = "tempreg_metrics"
"""On a logged model: its metrics as JSON. ``mlflow gc`` deletes metrics with their run."""


class TagError(IntegrityError):
    """A version's files are intact, and one of its tags disagrees with them."""


class NoFilesError(IntegrityError):
    """All files of a version are missing, for example because their storage is not mounted."""


@dataclass(frozen=True)
class Version:
    """One model version."""

    number: int
    tags: Mapping[str, str]
    source: str
    description: str
    created: datetime

    @classmethod
    def from_mlflow(cls, version: ModelVersion) -> Self:
        """Convert MLflow's entity, whose version number is a string over HTTP."""
        created = datetime.fromtimestamp(version.creation_timestamp / 1000, UTC)
        return cls(
            int(version.version),
            version.tags,
            str(version.source),
            version.description or "",
            created,
        )

    @property
    def model_id(self) -> str:
        """The logged model that owns its files."""
        return self.source.removeprefix("models:/")

    def require_tags(self, expected: Mapping[str, object]) -> None:
        """Raise `TagError` unless it has the `expected` tags, which are derived from its files."""
        for name, value in expected.items():
            actual = self.tags.get(name)
            if actual is None or not tag_matches(actual, str(value)):
                raise TagError(f"Its tag {name} is {actual}, and its files say {value}.")


@dataclass
class VersionStore:
    """The versions of the registered model `name`."""

    connection: MlflowConnection
    name: str
    description: str
    experiment_name: str
    """The experiment of the logged models. Unlike run artifacts, these survive ``mlflow gc``."""

    _versions_by_key: dict[str, Version] = field(default_factory=dict)
    _prefetched_count: float = 0
    """How many of the newest versions are in `_versions_by_key`: infinity if all are."""
    _latest_number: int = 0
    """The highest version number. Valid only if all versions are cached."""
    _added_numbers: set[int] = field(default_factory=set)

    def add_version(self, pending_version: PendingVersion) -> Version:
        """Register a version."""
        return next(self._add_versions([pending_version]))

    def add_unique_versions(self, pending_versions: Iterable[PendingVersion]) -> Iterator[Version]:
        """Register each in order, and yield the lowest version that has its ``key`` tag.

        A new version that is not the lowest is deleted as a duplicate.
        """
        for added in self._add_versions(pending_versions):
            key = added.tags["key"]
            if self._prefetched_count == math.inf and added.number == self._latest_number + 1:
                self._latest_number = added.number  # No other writer since the prefetch.
                first = self._versions_by_key.setdefault(key, added)
            else:
                first = self._search_by_key(key) or added
            if first.source != added.source:
                self._delete_duplicate(added)
            yield first

    def has_added(self, version: Version) -> bool:
        """Whether this object registered `version`, as opposed to another command."""
        return version.number in self._added_numbers

    def find_by_key(self, key: str) -> Version | None:
        """Return the lowest version whose tag ``key`` is the digest `key`."""
        if key in self._versions_by_key or self._prefetched_count == math.inf:
            return self._versions_by_key.get(key)
        return self._search_by_key(key)

    def prefetch_versions(self, lookup_count: int) -> None:
        """Cache the newest versions with one search, for `lookup_count` calls of `find_by_key`."""
        limit = min(lookup_count + _EXTRA_PREFETCH_COUNT, _MAX_PREFETCH_COUNT)
        if self._prefetched_count < limit:
            latest_versions = self._search_versions("", "DESC", limit)
            prefetched = {version.tags.get("key", ""): version for version in latest_versions}
            self._versions_by_key = prefetched | self._versions_by_key
            self._latest_number = latest_versions[0].number if latest_versions else 0
            self._prefetched_count = limit if len(latest_versions) == limit else math.inf

    def clear_cache(self) -> None:
        """Discard the cached versions, after another command has written."""
        self._versions_by_key = {}
        self._prefetched_count = 0

    def get_latest_version(self) -> Version | None:
        """Return the highest version."""
        return next(iter(self._search_versions("", "DESC", 1)), None)

    def list_versions(self, after: int = 0) -> Iterator[Version]:
        """Yield the versions above `after`. Paging by number skips none while others write."""
        while True:
            page = self._search_versions(f" AND version_number > {after}", "ASC", PAGE_SIZE)
            yield from page
            if len(page) < PAGE_SIZE:
                return
            after = page[-1].number

    def get_version(self, number: int) -> Version | None:
        """Return version `number`, or None if it does not exist."""
        return next(iter(self._search_versions(f" AND version_number = {number}", "ASC", 1)), None)

    def get_version_without_search(self, number: int) -> Version | None:
        """Like `get_version`, but slower: the registry loads all versions to answer."""
        with suppress_mlflow_errors(NOT_FOUND):
            model_version = self.connection.reader.get_model_version(self.name, str(number))
            return Version.from_mlflow(model_version)
        return None

    def get_registered_model(self) -> RegisteredModel | None:
        """Return the registered model, if there is one."""
        if self.connection.exists:
            with suppress_mlflow_errors(NOT_FOUND):
                return self.connection.reader.get_registered_model(self.name)
        return None

    def get_aliases(self) -> dict[str, int]:
        """Return the version that each of MLflow's aliases points at."""
        aliases = registered.aliases if (registered := self.get_registered_model()) else {}
        return {alias: int(number) for alias, number in aliases.items()}

    def set_alias(self, alias: str, number: int) -> None:
        """Set `alias` to version `number`."""
        set_alias = self.connection.client.set_registered_model_alias
        # The database rejects one of two concurrent creations. The retry is then an update.
        with suppress_mlflow_errors("BAD_REQUEST"):
            set_alias(self.name, alias, str(number))
            return
        set_alias(self.name, alias, str(number))

    def set_tag(self, version: Version, key: str, value: str) -> None:
        """Set the tag `key` of `version` to `value`."""
        self.connection.client.set_model_version_tag(
            self.name, str(version.number), key, format_tag(value)
        )

    def log_metrics(self, version: Version, metrics: Mapping[str, float], run_id: str) -> None:
        """Attach `metrics` to the logged model that holds the files of `version`."""
        if not metrics or not (model_id := extract_model_id(version.source)):
            return
        self.connection.client.set_logged_model_tags(model_id, {_METRICS_TAG: json.dumps(metrics)})
        timestamp = int(time.time() * 1000)
        batch = [Metric(name, value, timestamp, 0, model_id) for name, value in metrics.items()]
        self.connection.client.log_batch(run_id, batch)

    def get_metrics(self, version: Version) -> dict[str, float]:
        """Return the metrics that were last logged for `version`."""
        with suppress_mlflow_errors(NOT_FOUND):
            logged_model = self.connection.reader.get_logged_model(version.model_id)
            if _METRICS_TAG in logged_model.tags:
                return dict(json.loads(logged_model.tags[_METRICS_TAG]))
            metrics = sorted(logged_model.metrics or [], key=lambda metric: metric.timestamp)
            return {metric.key: metric.value for metric in metrics}  # Formats 1 and 2.
        return {}

    def get_artifacts(self, version: Version) -> ArtifactDirectory:
        """Return the artifact directory of `version`."""
        if self.connection.is_hosted:  # Only the registry can grant access to its storage.
            return ArtifactDirectory(self.connection, f"models:/{self.name}/{version.number}", None)
        reader = self.connection.reader
        location = None
        # The registry loads all versions to answer, so it is queried only for copies.
        if "/" not in version.model_id:
            with suppress_mlflow_errors(NOT_FOUND):
                location = reader.get_logged_model(version.model_id).artifact_location
        location = location or reader.get_model_version_download_uri(self.name, str(version.number))
        return ArtifactDirectory(self.connection, location, extract_model_id(location))

    @contextmanager
    def open_files(self, version: Version, *file_names: str) -> Iterator[Path]:
        """Yield a read-only directory with the `file_names` of `version`, or with all files."""
        artifacts = self.get_artifacts(version)
        version_name = f"{self.name} version {version.number}"
        with artifacts.open(file_names) as directory:
            try:
                yield directory
            except IntegrityError as error:
                if not artifacts.list_files():
                    raise NoFilesError(
                        f"{version_name}: There are no files at {artifacts}."
                    ) from error
                raise type(error)(f"{version_name}: {error}") from error

    def delete_version(self, version: Version) -> None:
        """Delete `version` and then its files, so that no version is ever without them.

        A directory that a user registered, and that belongs to no logged model, is not deleted.
        """
        self._versions_by_key = {
            key: cached for key, cached in self._versions_by_key.items() if cached != version
        }
        artifacts = self.get_artifacts(version)
        artifacts.mark_deleting()
        # MLflow keeps the tags of a deleted version.
        for key in version.tags.keys() & SOURCE_NAME_TAGS:
            with suppress_mlflow_errors(NOT_FOUND):
                self.connection.client.delete_model_version_tag(self.name, str(version.number), key)
        with suppress_mlflow_errors(NOT_FOUND):
            self.connection.client.delete_model_version(self.name, str(version.number))
        if artifacts.model_id:
            artifacts.delete()

    def _add_versions(self, pending_versions: Iterable[PendingVersion]) -> Iterator[Version]:
        """Register `pending_versions` in order. Uploads to a server run concurrently."""
        upload = methodcaller(
            "upload", self.connection, self.experiment_id, format_logged_model_name(self.name)
        )
        return map_pipelined(
            upload, self._register_version, pending_versions, self.connection.concurrency
        )

    def _register_version(
        self, pending_version: PendingVersion, logged_model: LoggedModel
    ) -> Version:
        client = self.connection.client
        model_id = logged_model.model_id
        tags = {
            key: format_tag(value)
            for key, value in pending_version.tags.items()
            if value is not None
        }
        for remaining_attempts in reversed(range(_MAX_ATTEMPTS)):
            try:
                version = client.create_model_version(
                    self.name,
                    self.connection.get_version_source(logged_model),
                    pending_version.run_id,
                    tags,
                    description=format_description(pending_version.description),
                    await_creation_for=0,
                    model_id=model_id,
                )
                break
            except MlflowException as error:
                # MLflow tries only three times when other writers take the next version number.
                if not remaining_attempts or "Giving up" not in error.message:
                    raise
        # The status PENDING identifies orphaned files that never had a version.
        client.finalize_logged_model(model_id, "READY")
        if pending_version.params:  # Without this tag, the UI shows it as not registered.
            link = [{"name": self.name, "version": int(version.version)}]
            client.set_logged_model_tags(model_id, {"mlflow.modelVersions": json.dumps(link)})
        self._added_numbers.add(int(version.version))
        return Version.from_mlflow(version)

    def _delete_duplicate(self, duplicate: Version) -> None:
        try:
            self.delete_version(duplicate)
        except Exception as error:
            # A writer may lack permission to delete. The next cleanup deletes the duplicate.
            if not (isinstance(error, NotDeletedError) or is_store_failure(error)):
                raise

    def _search_by_key(self, key: str) -> Version | None:
        for version in self._search_versions(f" AND tags.key = '{key}'", "ASC", 1):
            self._versions_by_key[key] = version
        return self._versions_by_key.get(key)

    def _search_versions(self, condition: str, direction: str, limit: int) -> list[Version]:
        if not self.connection.exists:
            return []
        matches = self.connection.reader.search_model_versions(
            f"name = '{self.name}'{condition}", limit, [f"version_number {direction}"]
        )
        return [Version.from_mlflow(version) for version in matches]

    @cached_property
    def experiment_id(self) -> str:
        """The experiment's id. Only writes need it, so it also creates the registered model."""
        with suppress_mlflow_errors("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            self.connection.client.create_registered_model(self.name, description=self.description)
        return self.connection.ensure_experiment(self.experiment_name)
