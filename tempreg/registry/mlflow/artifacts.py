"""Uploading, reading and deleting a version's files in an artifact store.

Files are uploaded before their version is registered, so that no version lacks them. Artifact
stores can fail silently, so deletions are verified.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from mlflow.entities import LoggedModel
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from tempreg.errors import TempregError
from tempreg.io.storage.urls import redact_secrets
from tempreg.registry.mlflow.connection import (
    NOT_FOUND,
    MlflowConnection,
    allow_transfer,
    suppress_mlflow_errors,
)

DELETING_TAG = "tempreg_deleting"
"""On a logged model: its deletion has begun, so `delete_orphaned_artifacts` may finish it."""
_MODEL_ID_PATTERN = re.compile(r"(?<=/)m-[0-9a-f]{32}(?=/|$)")


class NotDeletedError(TempregError):
    """The artifact store reported no error for a deletion, but still has the files."""


@dataclass(frozen=True)
class ArtifactDirectory:
    """A directory in an artifact store, and the logged model that it belongs to, if any."""

    connection: MlflowConnection
    location: str
    model_id: str | None

    @classmethod
    def from_logged_model(cls, connection: MlflowConnection, model: LoggedModel) -> Self:
        """Return the artifact directory of `model`."""
        return cls(connection, model.artifact_location, model.model_id)

    def __str__(self) -> str:
        return redact_secrets(self.location)

    def list_files(self) -> list[str]:
        """Return the paths of all files, recursively."""
        return list(_list_file_sizes(self.connection.get_repository(self.location)))

    def upload(self, directory: Path) -> None:
        """Store the contents of the local `directory`."""
        with allow_transfer(sum(path.stat().st_size for path in directory.rglob("*"))):
            self.connection.get_repository(self.location).log_artifacts(str(directory))

    @contextmanager
    def open(self, names: Sequence[str] = ()) -> Iterator[Path]:
        """Yield a read-only directory with all files, or the top-level `names` that exist."""
        repository = self.connection.get_repository(self.location)
        if isinstance(repository, LocalArtifactRepository):
            try:
                yield Path(repository.artifact_dir)
            except OSError as error:
                if not str(error.filename).startswith(repository.artifact_dir):
                    raise
                raise MlflowException(str(error)) from error  # The store's own file failed.
            return
        # Downloading a missing file gives the error code of an outage, so list them first.
        sizes = _list_file_sizes(repository, is_recursive=not names)
        if names:
            sizes = {name: sizes[name] for name in names if name in sizes}
        with TemporaryDirectory() as directory:
            with allow_transfer(sum(sizes.values())):
                for name in sizes if names else [""]:
                    repository.download_artifacts(name, directory)
            yield Path(directory)

    def mark_deleting(self) -> None:
        """Tag the logged model as being deleted. Call this before deleting its version."""
        if self.model_id:
            with suppress_mlflow_errors(NOT_FOUND):
                self.connection.client.set_logged_model_tags(self.model_id, {DELETING_TAG: "true"})

    def delete(self) -> None:
        """Delete the files, verify that none remains, and only then delete the logged model."""
        self.connection.get_repository(self.location).delete_artifacts()
        if remaining := self.list_files():
            raise NotDeletedError(
                f"The deletion is not complete: {self} still holds {remaining[0]}, although the "
                "store reported no error. Get permission to delete there, and run the command "
                "again."
            )
        if self.model_id:
            with suppress_mlflow_errors(NOT_FOUND):
                self.connection.client.delete_logged_model(self.model_id)


@dataclass(frozen=True)
class PendingVersion:
    """The files and metadata of a version that is not registered yet."""

    write_files: Callable[[Path], object]
    """Writes the version's files to a directory."""
    tags: Mapping[str, Any]
    """Tags whose value is None are omitted."""
    description: str
    run_id: str | None
    params: dict[str, str] | None = None
    """The logged model's parameters. Only deployments, which users browse, have them."""

    def upload(self, connection: MlflowConnection, experiment_id: str, name: str) -> LoggedModel:
        """Store the files as a logged model, which stays pending until it has a version."""
        with TemporaryDirectory() as directory:
            self.write_files(Path(directory))
            logged_model = connection.client.create_logged_model(
                experiment_id, name, self.run_id, params=self.params
            )
            ArtifactDirectory.from_logged_model(connection, logged_model).upload(Path(directory))
        return logged_model


def extract_model_id(location: str) -> str | None:
    """Return the id of the logged model that contains `location`, if any."""
    return next(reversed(_MODEL_ID_PATTERN.findall(location)), None)


def format_logged_model_name(name: str) -> str:
    """Return the name of the logged models of the registered model `name`. Dots are invalid."""
    return name.replace(".", "_")


def _list_file_sizes(
    repository: ArtifactRepository, directory: str | None = None, *, is_recursive: bool = True
) -> dict[str, int]:
    """Return the size in bytes of each file in `directory`, by path."""
    sizes = {}
    for entry in repository.list_artifacts(directory):
        if not entry.is_dir:
            sizes[entry.path] = entry.file_size or 0
        elif is_recursive:
            sizes |= _list_file_sizes(repository, entry.path)
    return sizes
