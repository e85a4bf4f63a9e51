"""Which versions share artifacts, and which artifacts no version refers to."""

from collections import defaultdict
from datetime import datetime
from functools import partial

from mlflow.entities import LoggedModel, LoggedModelStatus

from tempreg.registry.mlflow.artifacts import (
    DELETING_TAG,
    ArtifactDirectory,
    extract_model_id,
    format_logged_model_name,
)
from tempreg.registry.mlflow.connection import (
    NOT_FOUND,
    MlflowConnection,
    iterate_pages,
    suppress_mlflow_errors,
)
from tempreg.registry.mlflow.versions import VersionStore

type VersionId = tuple[str, int]
"""A registered model's name, and the number of one of its versions."""

_PAGE_SIZE = 1000


class ArtifactReferences:
    """A snapshot of the artifact location of every version that the caller may read."""

    def __init__(self, connection: MlflowConnection) -> None:
        self._versions_by_location: defaultdict[str, list[VersionId]] = defaultdict(list)
        self._locations_by_version: dict[VersionId, list[str]] = {}
        client = connection.reader
        order = ["name ASC", "version_number ASC"]
        search = partial(client.search_model_versions, None, _PAGE_SIZE, order)
        for version in iterate_pages(search):
            version_id = (version.name, int(version.version))
            location = str(version.source)
            # A copy's source is its original, which may be deleted. The registry resolves it.
            if location.startswith("models:") and not extract_model_id(location):
                with suppress_mlflow_errors(NOT_FOUND):
                    location = client.get_model_version_download_uri(version.name, version.version)
            key = extract_model_id(location) or location.removeprefix("file://").rstrip("/")
            self._versions_by_location[key].append(version_id)
            # MLflow also finds a logged model by its run and its name.
            run_uri = f"runs:/{version.run_id}/{format_logged_model_name(version.name)}"
            self._locations_by_version[version_id] = [key, run_uri]

    def is_referenced(self, model_id: str) -> bool:
        """Whether any version has the files of the logged model `model_id`."""
        return model_id in self._versions_by_location

    def find_other_versions(self, name: str, number: int) -> list[VersionId]:
        """Return the other versions that share files with version `number` of `name`."""
        keys = dict.fromkeys(self._locations_by_version.get((name, number), ()))
        version_ids = (
            version_id for key in keys for version_id in self._versions_by_location.get(key, ())
        )
        return [version_id for version_id in version_ids if version_id != (name, number)]

    def delete_orphaned_artifacts(self, version_store: VersionStore, before: datetime) -> int:
        """Delete the orphaned logged models of `version_store`, and return their count.

        Those are the ones whose deletion was interrupted, and the ones that were created before
        `before` and never got a version.
        """
        cutoff = before.timestamp() * 1000
        orphans = [
            model
            for model in _list_unregistered_models(version_store)
            if DELETING_TAG in model.tags
            or (
                model.status == LoggedModelStatus.PENDING
                and model.creation_timestamp < cutoff
                and not self.is_referenced(model.model_id)
            )
        ]
        for model in orphans:
            ArtifactDirectory.from_logged_model(version_store.connection, model).delete()
        return len(orphans)

    def find_orphaned_artifacts(self, version_store: VersionStore) -> list[ArtifactDirectory]:
        """Return the files of versions that were deleted in MLflow, which does not delete files."""
        return [
            ArtifactDirectory.from_logged_model(version_store.connection, model)
            for model in _list_unregistered_models(version_store)
            if model.status != LoggedModelStatus.PENDING
            and DELETING_TAG not in model.tags
            and not self.is_referenced(model.model_id)
        ]


def _list_unregistered_models(version_store: VersionStore) -> list[LoggedModel]:
    client = version_store.connection.reader
    if (experiment := client.get_experiment_by_name(version_store.experiment_name)) is None:
        return []
    condition = f"name = '{format_logged_model_name(version_store.name)}'"
    search = partial(client.search_logged_models, [experiment.experiment_id], condition)
    models = list(iterate_pages(search))
    registered_ids = {version.model_id for version in version_store.list_versions()}
    return [model for model in models if model.model_id not in registered_ids]
